package colicuda_test

import (
	"math"
	"testing"

	"colicuda"
)

const (
	deltaHeads, deltaKeyHeads, deltaKeyDim, deltaValueDim, taps = 4, 2, 5, 3, 3

	deltaKeys, deltaValues = deltaKeyHeads * deltaKeyDim, deltaHeads * deltaValueDim
	channels               = 2*deltaKeys + deltaValues
)

// deltaCase is a layer's configuration with its exact weights and state.
type deltaCase struct {
	colicuda.DeltaConfig
	input, output   matrix
	history, memory []float64
}

// deltaCase has SiLU and one input matrix or, if split, a sigmoid and a matrix for the gate.
func (f fixture) deltaCase(split bool) deltaCase {
	d := deltaCase{
		DeltaConfig: colicuda.DeltaConfig{
			ValueHeads: deltaHeads, KeyHeads: deltaKeyHeads, KeyDim: deltaKeyDim, ValueDim: deltaValueDim,
			Conv: f.values(channels * taps), Norm: f.values(deltaValueDim), Eps: 1e-3, SigmoidGate: split,
		},
		output:  f.matrix(colicuda.Q8, deltaValues, width),
		history: make([]float64, channels*(taps-1)), memory: make([]float64, deltaValues*deltaKeyDim),
	}
	if split {
		gate := f.matrix(colicuda.Q4, width, deltaValues)
		d.input = f.matrix(colicuda.Q8, width, channels)
		d.Gate, d.input.rows = gate.Tensor, append(d.input.rows, gate.rows...)
	} else {
		d.input = f.matrix(colicuda.Q8, width, channels+deltaValues)
	}
	d.Input, d.Output = d.input.Tensor, d.output.Tensor
	return d
}

func (d deltaCase) step(x, decay, rate []float32) []float64 {
	mixed := d.input.apply(widen(x))
	for c := 0; c < channels; c++ {
		past := d.history[c*(taps-1):][: taps-1 : taps-1]
		window := append(past, mixed[c])
		copy(past, window[1:])
		mixed[c] = silu(dot(window, widen(d.Conv[c*taps:])))
	}
	gate := map[bool]func(float64) float64{false: silu, true: sigmoid}[d.SigmoidGate]
	var gated []float64
	for h := 0; h < deltaHeads; h++ {
		key := h / (deltaHeads / deltaKeyHeads) * deltaKeyDim
		q, k := normed(mixed[key:][:deltaKeyDim], 1, 1e-6), normed(mixed[deltaKeys+key:][:deltaKeyDim], 1, 1e-6)
		row := func(i int) []float64 { return d.memory[(h*deltaKeyDim+i)*deltaValueDim:][:deltaValueDim] }
		miss, read := mixed[2*deltaKeys+h*deltaValueDim:][:deltaValueDim], make([]float64, deltaValueDim)
		for i := range k {
			addScaled(row(i), float64(decay[h])-1, row(i))
			addScaled(miss, -k[i], row(i))
		}
		for i := range k {
			addScaled(row(i), k[i]*float64(rate[h]), miss)
			addScaled(read, q[i]/math.Sqrt(deltaKeyDim), row(i))
		}
		for i, value := range rmsNormed(read, d.Norm, float64(d.Eps)) {
			gated = append(gated, value*gate(mixed[channels+h*deltaValueDim+i]))
		}
	}
	return d.output.apply(gated)
}

func TestDeltaStepsAndState(t *testing.T) {
	const tolerance = 1e-4
	f := newFixture(t)
	decay, rate := []float32{0.9, 0.5, 1, 0.7}, []float32{0.3, 1, 0.6, 0.8}
	for _, split := range []bool{false, true} {
		d := f.deltaCase(split)
		layer, err := colicuda.NewDelta(d.DeltaConfig)
		succeeds(t, err)
		closeLater(t, layer)
		steps := func() {
			for token := 0; token < 3; token++ {
				x, out := f.values(width), poisoned(width)
				succeeds(t, layer.Step(out, x, decay, rate))
				near(t, out, d.step(x, decay, rate), tolerance)
			}
		}
		steps()
		saved, err := layer.State()
		succeeds(t, err)
		near(t, saved.History, d.history, tolerance)
		near(t, saved.Memory, d.memory, tolerance)

		succeeds(t, layer.SetState(colicuda.DeltaState{}))
		d.history, d.memory = make([]float64, len(d.history)), make([]float64, len(d.memory))
		steps()
		succeeds(t, layer.SetState(saved))
		d.history, d.memory = widen(saved.History), widen(saved.Memory)
		steps()
	}
}

func TestDeltaRefusals(t *testing.T) {
	f := newFixture(t)
	good := f.deltaCase(true).DeltaConfig
	for text, spoil := range map[string]func(*colicuda.DeltaConfig){
		"Input is nil":           func(c *colicuda.DeltaConfig) { c.Input = nil },
		"2*KeyHeads*KeyDim must": func(c *colicuda.DeltaConfig) { c.KeyDim = 1 << 30 },
		"Conv has length 95":     func(c *colicuda.DeltaConfig) { c.Conv = c.Conv[1:] },
		"Norm has length 0":      func(c *colicuda.DeltaConfig) { c.Norm = nil },
		"dn_create: ":            func(c *colicuda.DeltaConfig) { c.Conv = c.Conv[:channels] },
	} {
		config := good
		spoil(&config)
		fails(t, errorOf(colicuda.NewDelta(config)), text)
	}

	layer, err := colicuda.NewDelta(good)
	succeeds(t, err)
	x, perHead := f.values(width), f.values(deltaHeads)
	fails(t, layer.Step(perHead, x, perHead, perHead), "out has length 4, want 40")
	fails(t, layer.Step(x, perHead, perHead, perHead), "x has length 4, want 40")
	fails(t, layer.Step(x, x, nil, perHead), "decay has length 0, want 4")
	fails(t, layer.Step(x, x, perHead, nil), "rate has length 0, want 4")
	fails(t, layer.SetState(colicuda.DeltaState{History: x}), "History has length 40, want 64")
	fails(t, layer.SetState(colicuda.DeltaState{Memory: x}), "Memory has length 40, want 60")
	succeeds(t, good.Gate.Close())
	failsAs(t, layer.Step(x, x, perHead, perHead), colicuda.ErrClosed)
	succeeds(t, layer.Close())
	failsAs(t, errorOf(layer.State()), colicuda.ErrClosed)
	fails(t, new(colicuda.Delta).SetState(colicuda.DeltaState{}), "does not come from NewDelta")
}

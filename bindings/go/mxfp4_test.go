package colicuda_test

import (
	"math"
	"testing"

	"colicuda"
)

func (f fixture) mxfp4(in, out int) (colicuda.MXFP4Matrix, matrix) {
	rowBytes, rowScales := (in+1)/2, (in+31)/32
	m := colicuda.MXFP4Matrix{In: in, Out: out, Weights: f.bytes(out * rowBytes), Scales: f.bytes(out * rowScales)}
	for i := range m.Scales {
		m.Scales[i] = 123 + m.Scales[i]%4
	}
	levels := []float64{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}
	return m, decoded(in, out, func(o, i int) float64 {
		nibble := m.Weights[o*rowBytes+i/2] >> (i % 2 * 4) & 15
		return math.Ldexp(levels[nibble], int(m.Scales[o*rowScales+i/32])-127)
	})
}

func TestMXFP4OnTheHostAndResident(t *testing.T) {
	f := newFixture(t)
	m, exact := f.mxfp4(67, 5)
	f.checkProduct(exact, m.MatMul)
	tensor, err := device.UploadMXFP4(m)
	succeeds(t, err)
	closeLater(t, tensor)
	f.checkProduct(exact, tensor.MatMul)
	m, exact = f.mxfp4(67, 5)
	succeeds(t, tensor.UpdateMXFP4(m))
	f.checkProduct(exact, tensor.MatMul)

	narrow, _ := f.mxfp4(3, 5)
	fails(t, tensor.UpdateMXFP4(narrow), "but the tensor is")
	fails(t, tensor.Update(m.Weights, f.values(15)), "the scales of MXFP4 are bytes")
	fails(t, m.MatMul(poisoned(4), f.values(67)), "y has length 4, want 1 x 5")
	m.Scales = m.Scales[1:]
	fails(t, m.MatMul(poisoned(5), f.values(67)), "scales has length 14, want 5 x 3")
	fails(t, errorOf(device.UploadMXFP4(m)), "scales has length 14")
}

func TestMXFP4Expert(t *testing.T) {
	f := newFixture(t)
	e := colicuda.MXFP4Expert{GateLimit: 2, UpLimit: 3}
	var gate, up, down matrix
	e.Gate, gate = f.mxfp4(width, hidden)
	e.Up, up = f.mxfp4(width, hidden)
	e.Down, down = f.mxfp4(hidden, width)
	x, y := f.values(2*width), poisoned(2*width)
	succeeds(t, e.Forward(y, x))
	near(t, y, mapRows(x, width, func(row []float64) []float64 {
		values := up.apply(row)
		for i, g := range gate.apply(row) {
			values[i] = 2 * math.Tanh(g/2) * sigmoid(g) * 3 * math.Tanh(values[i]/3)
		}
		return down.apply(values)
	}), productTolerance)

	e.UpLimit = 0
	fails(t, e.Forward(y, x), "expert_mxfp4: ")
	e.Down = e.Up
	fails(t, e.Forward(y, x), "Down the opposite one")
}

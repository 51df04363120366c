package colicuda_test

import (
	"math"
	"math/rand"
	"testing"

	"colicuda"
)

const (
	productTolerance   = 1e-5
	attentionTolerance = 5e-5
)

var allFormats = []colicuda.Format{
	colicuda.F32, colicuda.Q8, colicuda.Q4, colicuda.Q2, colicuda.Q4Grouped,
}

// fixture makes seeded data, and tensors that are closed when its test ends.
type fixture struct {
	t      *testing.T
	random *rand.Rand
	device colicuda.Device
}

func newFixture(t *testing.T) fixture {
	open(t)
	return fixtureOn(t, device)
}

func fixtureOn(t *testing.T, d colicuda.Device) fixture {
	return fixture{t: t, random: rand.New(rand.NewSource(int64(d))), device: d}
}

func (f fixture) values(count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = 2*f.random.Float32() - 1
	}
	return values
}

// matrix is a tensor together with its exact values.
type matrix struct {
	*colicuda.Tensor
	rows [][]float64
}

func (f fixture) matrix(format colicuda.Format, in, out int) matrix {
	f.t.Helper()
	m := matrix{rows: make([][]float64, out)}
	var err error
	if format == colicuda.F32 {
		weights := f.values(in * out)
		for o := range m.rows {
			m.rows[o] = widen(weights[o*in:][:in])
		}
		m.Tensor, err = f.device.UploadF32(in, weights)
	} else {
		spec := colicuda.Spec{Format: format, In: in, Out: out}
		if format == colicuda.Q4Grouped {
			spec.GroupSize = 16
		}
		var weights []byte
		var scales []float32
		for o := range m.rows {
			packed, rowScales, exact := f.quantizedRow(spec)
			weights, scales, m.rows[o] = append(weights, packed...), append(scales, rowScales...), exact
		}
		m.Tensor, err = f.device.Upload(spec, weights, scales)
	}
	succeeds(f.t, err)
	closeLater(f.t, m.Tensor)
	return m
}

func (f fixture) quantizedRow(spec colicuda.Spec) (packed []byte, scales []float32, row []float64) {
	bits := map[colicuda.Format]int{
		colicuda.Q8: 8, colicuda.Q4: 4, colicuda.Q2: 2, colicuda.Q4Grouped: 4,
	}[spec.Format]
	half := 1 << (bits - 1)
	for i := 0; i < spec.In; i++ {
		if i == 0 || spec.GroupSize > 0 && i%spec.GroupSize == 0 {
			scales = append(scales, (0.5+f.random.Float32())/float32(4*half))
		}
		if i*bits%8 == 0 {
			packed = append(packed, 0)
		}
		level := f.random.Intn(2*half) - half
		field := level + half
		if spec.Format == colicuda.Q8 {
			field = level
		}
		packed[len(packed)-1] |= byte(field) << (i * bits % 8)
		row = append(row, float64(level)*float64(scales[len(scales)-1]))
	}
	return packed, scales, row
}

func (m matrix) apply(x []float64) []float64 {
	y := make([]float64, len(m.rows))
	for o, row := range m.rows {
		y[o] = dot(row, x)
	}
	return y
}

// mlp is an expert together with its exact weights.
type mlp struct {
	colicuda.Expert
	gate, up, down matrix
}

const width, hidden = 40, 33

// mlps returns experts that mix the formats.
func (f fixture) mlps(count int) []mlp {
	mlps := make([]mlp, count)
	for i := range mlps {
		format := func(part int) colicuda.Format { return allFormats[(i+part)%len(allFormats)] }
		gate, up := f.matrix(format(0), width, hidden), f.matrix(format(1), width, hidden)
		down := f.matrix(format(2), hidden, width)
		expert := colicuda.Expert{Gate: gate.Tensor, Up: up.Tensor, Down: down.Tensor}
		mlps[i] = mlp{expert, gate, up, down}
	}
	return mlps
}

func (m mlp) apply(x []float64) []float64 {
	values := m.up.apply(x)
	for i, gate := range m.gate.apply(x) {
		values[i] *= silu(gate)
	}
	return m.down.apply(values)
}

func sigmoid(v float64) float64 { return 1 / (1 + math.Exp(-v)) }

func silu(v float64) float64 { return v * sigmoid(v) }

// normed returns x / sqrt(sum(x²)/divisor + eps).
func normed(x []float64, divisor int, eps float64) []float64 {
	y := make([]float64, len(x))
	addScaled(y, 1/math.Sqrt(dot(x, x)/float64(divisor)+eps), x)
	return y
}

func rmsNormed(x []float64, weight []float32, eps float64) []float64 {
	y := normed(x, len(x), eps)
	for i := range y {
		y[i] *= float64(weight[i])
	}
	return y
}

func mapRows(x []float32, in int, apply func([]float64) []float64) (y []float64) {
	for ; len(x) > 0; x = x[in:] {
		y = append(y, apply(widen(x[:in]))...)
	}
	return y
}

func widen(values []float32) []float64 {
	wide := make([]float64, len(values))
	for i, value := range values {
		wide[i] = float64(value)
	}
	return wide
}

func dot(a, b []float64) (sum float64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

func addScaled(sum []float64, factor float64, values []float64) {
	for i, value := range values {
		sum[i] += factor * value
	}
}

// poisoned returns an output array in which any value left unwritten fails a comparison.
func poisoned(count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(math.NaN())
	}
	return values
}

// near checks the norm of the error against the norm of the reference.
func near(t *testing.T, got []float32, want []float64, tolerance float64) {
	t.Helper()
	equal(t, len(got), len(want))
	difference := widen(got)
	addScaled(difference, -1, want)
	if relative := math.Sqrt(dot(difference, difference) / dot(want, want)); !(relative <= tolerance) {
		t.Errorf("the relative error is %g, want at most %g", relative, tolerance)
	}
}

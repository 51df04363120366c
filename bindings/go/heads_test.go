package colicuda_test

import "testing"

func TestNormsOfHeads(t *testing.T) {
	const eps = 0.01
	f := newFixture(t)
	x, z, w := f.values(heads*valueDim), f.values(heads*valueDim), f.values(valueDim)
	xView, gate, weight := resident(t, device, x), resident(t, device, z), resident(t, device, w)
	y := resident(t, device, poisoned(len(x)))
	succeeds(t, y.L2Norm(xView, valueDim, eps))
	near(t, download(t, y), mapRows(x, valueDim, func(head []float64) []float64 { return normed(head, 1, eps) }),
		productTolerance)

	for useSigmoid, function := range map[bool]func(float64) float64{false: silu, true: sigmoid} {
		want := mapRows(x, valueDim, func(head []float64) []float64 { return rmsNormed(head, w, eps) })
		for i, value := range widen(z) {
			want[i] *= function(value)
		}
		succeeds(t, y.GatedRMSNorm(xView, gate, weight, eps, useSigmoid))
		near(t, download(t, y), want, productTolerance)
	}
	fails(t, y.GatedRMSNorm(xView, weight, weight, eps, false), "gate has length 7, want 21")
	fails(t, weight.L2Norm(xView, valueDim, eps), "the output has length 7, want 21")
}

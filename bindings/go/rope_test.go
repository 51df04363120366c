package colicuda_test

import (
	"math"
	"testing"

	"colicuda"
)

const ropeTheta = 100

// pairing gives the two columns of pair j, within the rotated ones.
type pairing func(j int) (int, int)

func neighbours(j int) (int, int) { return 2 * j, 2*j + 1 }
func halves(j int) (int, int)     { return j, ropeDim/2 + j }

// checkRoPE rotates ropeDim columns from low of a token of heads for each position.
func (f fixture) checkRoPE(rotate func(colicuda.Rows) error, low int, from, to pairing, positions ...int) {
	f.t.Helper()
	const headWidth = keyDim + ropeDim
	x, row := f.values(len(positions)*heads*headWidth), 0
	want := mapRows(x, headWidth, func(in []float64) []float64 {
		out := append([]float64(nil), in...)
		for j := 0; j < ropeDim/2; j++ {
			sin, cos := math.Sincos(float64(positions[row/heads]) * math.Pow(ropeTheta, -2*float64(j)/ropeDim))
			a, b := from(j)
			first, second := to(j)
			out[low+first], out[low+second] = in[low+a]*cos-in[low+b]*sin, in[low+b]*cos+in[low+a]*sin
		}
		row++
		return out
	})
	view := resident(f.t, f.device, x)
	succeeds(f.t, rotate(view.Columns(headWidth, low, low+ropeDim)))
	near(f.t, download(f.t, view), want, productTolerance)
}

func TestDeinterleavingRoPE(t *testing.T) {
	f := newFixture(t)
	counted := colicuda.RoPE{Heads: heads, Theta: ropeTheta, First: 5}
	listed := colicuda.RoPE{Heads: heads, Theta: ropeTheta, Positions: residentInts(t, 9, 0, 4)}
	f.checkRoPE(counted.Deinterleave, keyDim, neighbours, halves, 5, 6)
	f.checkRoPE(listed.Deinterleave, keyDim, neighbours, halves, 9, 0, 4)

	x := resident(t, device, f.values(12))
	fails(t, listed.Deinterleave(x.Rows(2)), "Positions has length 3, want 2")
	fails(t, counted.Deinterleave(x.Rows(6)), "x has length 12, want a positive multiple of 18")
	fails(t, counted.Deinterleave(x.Columns(4, 0, 3)), "R must be even")
	counted.First = 1 << 31
	fails(t, counted.Deinterleave(x.Rows(2)), "First must fit 32 bits")
}

func TestOrdinaryRoPE(t *testing.T) {
	f := newFixture(t)
	rope := colicuda.RoPE{Heads: heads, Theta: ropeTheta, First: 3, Period: 2}
	f.checkRoPE(rope.RotateHalves, 0, halves, halves, 3, 4, 3, 4)
	listed := colicuda.RoPE{Heads: heads, Theta: ropeTheta, Positions: residentInts(t, 8, 1)}
	f.checkRoPE(listed.RotateInterleaved, 0, neighbours, neighbours, 8, 1)

	x := resident(t, device, f.values(12))
	fails(t, rope.RotateHalves(x.Columns(4, 2, 4)), "must start at 0, got 2")
	fails(t, rope.Deinterleave(x.Rows(4)), "takes no Period")
	rope.Period = 1 << 32
	fails(t, rope.RotateHalves(x.Rows(4)), "Period must fit 32 bits")
}

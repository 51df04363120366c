package colicuda_test

import (
	"testing"

	"colicuda"
)

func TestExpertForward(t *testing.T) {
	f := newFixture(t)
	for _, m := range f.mlps(len(allFormats)) {
		x := f.values(2 * width)
		want := mapRows(x, width, m.apply)
		succeeds(t, m.Forward(x, x))
		near(t, x, want, productTolerance)
	}
}

// group returns three members with six rows in all, their input and their exact output.
func (f fixture) group() (group colicuda.Group, x []float32, want []float64) {
	for i, m := range f.mlps(3) {
		rows := f.values((i + 1) * width)
		group = append(group, colicuda.Member{Expert: m.Expert, Rows: i + 1})
		x, want = append(x, rows...), append(want, mapRows(rows, width, m.apply)...)
	}
	return group, x, want
}

func TestPinnedRowsKeepTheirBits(t *testing.T) {
	const rows = 40
	f := newFixture(t)
	// Without pinning, this setting rounds the activations of large groups of Q4 to four bits.
	setOption(t, "COLI_CUDA_TC_INT4", "1")
	for _, format := range []colicuda.Format{colicuda.F32, colicuda.Q4} {
		square := f.matrix(format, 32, 32).Tensor
		e := colicuda.Expert{Gate: square, Up: square, Down: square}
		x, y, alone := f.values(rows*32), poisoned(rows*32), poisoned(32)
		succeeds(t, colicuda.Group{{Expert: e, Rows: rows}}.ForwardPinned(y, x))
		succeeds(t, colicuda.Group{{Expert: e, Rows: 1}}.Forward(alone, x[len(x)-32:]))
		same(t, y[len(y)-32:], alone)
	}
}

func TestGroupForwardAndItsStats(t *testing.T) {
	group, x, want := newFixture(t).group()
	setOption(t, "COLI_CUDA_PROFILE", "1")
	deviceBefore := device.GroupStats()
	y, before := poisoned(len(x)), colicuda.TotalGroupStats()
	succeeds(t, group.Forward(y, x))
	near(t, y, want, productTolerance)

	after := colicuda.TotalGroupStats()
	equal(t, after.Calls, before.Calls+1)
	equal(t, after.Experts, before.Experts+3)
	equal(t, after.Rows, before.Rows+6)
	equal(t, device.GroupStats().Rows, deviceBefore.Rows+6)
	equal(t, colicuda.Device(1<<32).GroupStats(), colicuda.GroupStats{})
	if after.Compute <= before.Compute {
		t.Errorf("the compute time stayed at %v under profiling", after.Compute)
	}
}

func TestExpertAndGroupRefusals(t *testing.T) {
	f := newFixture(t)
	e, x := f.mlps(1)[0].Expert, f.values(2*width)
	turned := colicuda.Expert{Gate: e.Down, Up: e.Down, Down: e.Gate}
	before := colicuda.TotalGroupStats()

	fails(t, colicuda.Expert{Gate: e.Gate, Up: e.Up}.Forward(x, x), "Down is nil")
	fails(t, e.Forward(x[1:], x), "y has length 79")
	fails(t, colicuda.Expert{Gate: e.Gate, Up: e.Up, Down: e.Up}.Forward(x, x),
		"expert_mlp: the expert's shapes do not match")
	for text, group := range map[string]colicuda.Group{
		"the member count must be":     {},
		"Rows must be 1 to":            {{Expert: e, Rows: 3}, {Expert: e, Rows: -1}},
		"x has length 80, want 3 x 40": {{Expert: e, Rows: 3}},
		"expert 1 has width 33":        {{Expert: e, Rows: 1}, {Expert: turned, Rows: 1}},
		"Gate is nil":                  {{Rows: 2}},
	} {
		fails(t, group.Forward(x, x), text)
	}
	equal(t, colicuda.TotalGroupStats(), before)
}

package colicuda_test

import (
	"testing"

	"colicuda"
)

func TestCopyingColumns(t *testing.T) {
	open(t)
	src, dst := resident(t, device, []float32{1, 2, 3, 4, 5, 6}), resident(t, device, make([]float32, 8))
	succeeds(t, dst.Columns(4, 2, 4).CopyFrom(src.Columns(3, 1, 3)))
	same(t, download(t, dst), []float32{0, 0, 2, 3, 0, 0, 5, 6})

	for text, rows := range map[string]colicuda.Rows{
		"the row width must be":  {},
		"the columns [-1:1] are": src.Columns(3, -1, 1),
		"the columns [2:4] are":  src.Columns(3, 2, 4),
		"the columns [1:1] are":  src.Columns(3, 1, 1),
		"src has length 6":       src.Columns(4, 0, 2),
		"src is 3 x 2, want 2 x": src.Rows(2),
		"src is 2 x 3, want 2 x": src.Rows(3),
	} {
		fails(t, dst.Columns(4, 0, 2).CopyFrom(rows), text)
	}
}

func TestRMSNorm(t *testing.T) {
	const eps, low = 0.01, 7
	f := newFixture(t)
	x, w := f.values(3*width), f.values(hidden)
	xView, weight, y := resident(t, device, x), resident(t, device, w), resident(t, device, poisoned(3*hidden))
	columns := xView.Columns(width, low, low+hidden)
	norm := func(row []float64) []float64 { return rmsNormed(row[low:], w, eps) }

	succeeds(t, y.Rows(hidden).RMSNorm(columns, weight, eps))
	near(t, download(t, y), mapRows(x, width, norm), productTolerance)
	succeeds(t, columns.RMSNorm(columns, weight, eps))
	near(t, download(t, xView), mapRows(x, width, func(row []float64) []float64 {
		return append(row[:low:low], norm(row)...)
	}), productTolerance)

	fails(t, columns.RMSNorm(columns, y, eps), "weight has length 99, want 33")
	fails(t, columns.RMSNorm(columns, weight, -1), "eps must be")
}

package colicuda_test

import (
	"math"
	"testing"

	"colicuda"
)

func softmax(x []float64) []float64 {
	shares, total := make([]float64, len(x)), 0.0
	for _, value := range x {
		total += math.Exp(value)
	}
	for i, value := range x {
		shares[i] = math.Exp(value) / total
	}
	return shares
}

func TestSoftmax(t *testing.T) {
	x := newFixture(t).values(3 * width)
	xView, y := resident(t, device, x), resident(t, device, poisoned(len(x)))
	succeeds(t, y.Softmax(xView, width))
	near(t, download(t, y), mapRows(x, width, softmax), productTolerance)
	fails(t, y.Softmax(xView, 0), "width must be 1 to")
	fails(t, y.Softmax(xView, 7), "x has length 120")
	fails(t, y.Softmax(slice(t, xView, 0, width), width), "the output has length 120, want 40")
}

func TestTopK(t *testing.T) {
	open(t)
	x := resident(t, device, []float32{1, 7, 3, 7, -4, -1, -3, -2})
	values, indices, got := resident(t, device, poisoned(6)), residentInts(t, make([]int32, 6)...), make([]int32, 6)
	succeeds(t, values.TopK(indices, x, 4))
	succeeds(t, indices.Download(got))
	same(t, got, []int32{1, 3, 2, 1, 3, 2})
	same(t, download(t, values), []float32{7, 7, 3, -1, -2, -3})
	fails(t, values.TopK(indices, x, 2), "the output has length 6, want a positive multiple of 4")
	fails(t, values.TopK(residentInts(t, 0), x, 4), "indices has length 1, want 6")
}

func TestConfidence(t *testing.T) {
	open(t)
	logits, stats := resident(t, device, []float32{0, 3, 1, 0}), resident(t, device, poisoned(2))
	succeeds(t, stats.Confidence(logits, 2))
	near(t, download(t, stats), []float64{sigmoid(1) - 0.5, (sigmoid(3) - sigmoid(1)) / 2}, productTolerance)
	succeeds(t, stats.Confidence(colicuda.View{}, 2))
	same(t, download(t, stats), []float32{0, 0})
	fails(t, logits.Confidence(stats, 2), "the output has length 4, want 2")
	fails(t, stats.Confidence(logits, 3), "logits has length 4")
}

package colicuda_test

import (
	"testing"

	"colicuda"
)

func TestRouter(t *testing.T) {
	open(t)
	// The logits are 0, 3, -1 and 1, and the bias lifts expert 2 to the top.
	x := resident(t, device, []float32{1, 2})
	router := colicuda.Router{
		Weights: resident(t, device, []float32{2, -1, 1, 1, 1, -1, 1, 0}),
		Bias:    resident(t, device, []float32{0, 0, 1, 0}),
		TopK:    3,
	}
	picks, err := router.Route(x)
	succeeds(t, err)
	same(t, picks.IDs, []int32{2, 1, 3})
	near(t, picks.Weights, []float64{sigmoid(-1), sigmoid(3), sigmoid(1)}, productTolerance)

	router.TopP, router.Normalize, router.Scale = 0.8, true, 2.5
	picks, err = router.Route(x)
	succeeds(t, err)
	share := 2.5 / (sigmoid(3) + sigmoid(1))
	equal(t, picks.TopK, 3)
	same(t, picks.IDs, []int32{1, 3, colicuda.Skip})
	near(t, picks.Weights, []float64{share * sigmoid(3), share * sigmoid(1), 0}, productTolerance)

	fails(t, errorOf(router.Route(router.Bias)), "Weights has length 8, want 4 x 4")
	fails(t, errorOf(router.Route(colicuda.View{})), "the length of x must be")
	fails(t, errorOf(router.Route(resident(t, device, poisoned(2)))), "pipe_router: too few candidates")
	router.TopK = 5
	fails(t, errorOf(router.Route(x)), "TopK must be 1 to 4, got 5")
}

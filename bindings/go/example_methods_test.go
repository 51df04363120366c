package colicuda_test

import (
	"fmt"
	"log"

	"colicuda"
)

const gpu = colicuda.Device(0)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// The host is free between Issue and Take.
func ExampleGroup_Issue() {
	check(colicuda.Init(gpu))
	identity := must(gpu.UploadF32(2, []float32{1, 0, 0, 1}))
	defer identity.Close()
	expert := colicuda.Expert{Gate: identity, Up: identity, Down: identity}

	pending := must(colicuda.Group{{Expert: expert, Rows: 1}}.Issue([]float32{1, 2}))
	defer pending.Close()
	y := make([]float32, 2)
	check(pending.Take(y))
	fmt.Printf("%.2f\n", y)
	// Output: [0.73 3.52]
}

// This normalises a token, routes it, runs its expert and adds the residual, all on the device.
func ExampleRouter_Route() {
	check(colicuda.Init(gpu))
	identity := must(gpu.UploadF32(2, []float32{1, 0, 0, 1}))
	defer identity.Close()
	swap := must(gpu.UploadF32(2, []float32{0, 1, 1, 0}))
	defer swap.Close()
	layer := must(colicuda.NewLayer([]colicuda.Expert{
		{Gate: identity, Up: identity, Down: identity},
		{Gate: identity, Up: identity, Down: swap},
	}))

	arena := must(gpu.Alloc(14))
	defer arena.Close()
	used := 0
	place := func(values ...float32) colicuda.View {
		view := must(arena.View().Slice(used, used+len(values)))
		used += len(values)
		check(view.Upload(values))
		return view
	}
	x, normed, y, normWeight := place(0, 4), place(0, 0), place(0, 0), place(1, 1)
	router := colicuda.Router{Weights: place(1, 0, 0, 1), Bias: place(0, 0), TopK: 1, Normalize: true}

	check(normed.Rows(2).RMSNorm(x.Rows(2), normWeight, 1e-6))
	routing := must(router.Route(normed))
	check(layer.ForwardDevice(y, normed, routing))
	check(x.Add(y))
	out := make([]float32, 2)
	check(x.Download(out))
	fmt.Printf("expert %d gives %.2f\n", routing.IDs[0], out)
	// Output: expert 1 gives [1.61 4.00]
}

// Two conversations of different lengths take a step together. Queries of zeros see the mean.
func ExampleProjectedAttention_ForwardRagged() {
	check(colicuda.Init(gpu))
	kvb := must(gpu.UploadF32(1, []float32{1, 1}))
	defer kvb.Close()
	output := must(gpu.UploadF32(1, []float32{10}))
	defer output.Close()
	attention := colicuda.ProjectedAttention{
		Attention: colicuda.Attention{KVB: kvb, Heads: 1, KeyDim: 1, RopeDim: 1, ValueDim: 1, Scale: 1},
		Output:    output,
	}

	q, out := make([]float32, 4), make([]float32, 2)
	check(attention.ForwardRagged(out, q, []colicuda.Sequence{
		{Key: 1, Latent: []float32{1, 2, 6}, Rope: []float32{0, 0, 0}},
		{Key: 2, Latent: []float32{5}, Rope: []float32{0}},
	}))
	fmt.Printf("%.1f\n", out)
	// Output: [30.0 50.0]
}

package colicuda_test

import (
	"fmt"
	"log"

	"colicuda"
)

// This multiplies two rows by an int8 matrix. Without a GPU, run it with COLI_CUDA_BACKEND=cpu.
func Example() {
	gpu := colicuda.Device(0)
	if err := colicuda.Init(gpu); err != nil {
		log.Fatal(err)
	}
	defer colicuda.Shutdown()

	spec := colicuda.Spec{Format: colicuda.Q8, In: 3, Out: 2}
	weights, err := gpu.Upload(spec, []byte{1, 2, 3, 4, 5, 6}, []float32{0.5, 2})
	if err != nil {
		log.Fatal(err)
	}
	defer weights.Close()

	x := []float32{1, 1, 2, 0, 1, 0}
	y := make([]float32, 2*spec.Out)
	if err := weights.MatMul(y, x); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.1f\n", y)
	// Output: [4.5 42.0 1.0 10.0]
}

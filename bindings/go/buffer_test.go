package colicuda_test

import (
	"fmt"
	"math"
	"testing"

	"colicuda"
)

func TestViewsAddressTheirOwnRange(t *testing.T) {
	open(t)
	whole := resident(t, device, []float32{0, 1, 2, 3, 4, 5})
	inner := slice(t, slice(t, whole, 1, 5), 1, 3)
	succeeds(t, inner.Upload([]float32{-2, -3}))
	succeeds(t, slice(t, whole, 6, 6).Upload(nil))
	equal(t, fmt.Sprint(download(t, whole)), "[0 1 -2 -3 4 5]")
	equal(t, device.Stats(), colicuda.Stats{})

	for _, bounds := range [][2]int{{-1, 1}, {2, 1}, {0, 3}} {
		fails(t, errorOf(inner.Slice(bounds[0], bounds[1])), "outside a view of length 2")
	}
	fails(t, inner.Upload(make([]float32, 3)), "src has length 3, want 2")
	fails(t, inner.Download(make([]float32, 1)), "dst has length 1, want 2")
	fails(t, colicuda.View{}.Upload(nil), "does not come from Alloc")
}

func TestBufferLifetime(t *testing.T) {
	open(t)
	fails(t, errorOf(device.Alloc(0)), "length must be 1 to")
	fails(t, errorOf(device.Alloc(math.MaxInt)), "length must be 1 to")
	failsAs(t, errorOf(device.Alloc(1<<40)), colicuda.ErrOutOfMemory)

	buffer, err := device.Alloc(1)
	succeeds(t, err)
	equal(t, buffer.Device(), device)
	view := buffer.View()
	succeeds(t, buffer.Close())
	succeeds(t, buffer.Close())
	failsAs(t, view.Upload([]float32{1}), colicuda.ErrClosed)
}

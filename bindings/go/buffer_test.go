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

func TestIntViews(t *testing.T) {
	open(t)
	// As floats, these are a signalling NaN, a subnormal and -0, whose bits a copy must keep.
	values := []int32{0x7f800001, 1, math.MinInt32}
	whole := residentInts(t, 7, 0, 0, 0)
	tail, err := whole.Slice(1, whole.Len())
	succeeds(t, err)
	succeeds(t, tail.CopyFrom(residentInts(t, values...)))
	got := make([]int32, 4)
	succeeds(t, whole.Download(got))
	same(t, got, append([]int32{7}, values...))
	fails(t, tail.Upload(got), "src has length 4, want 3")
	fails(t, tail.CopyFrom(whole), "src has length 4, want 3")
	fails(t, colicuda.IntView{}.CopyFrom(colicuda.IntView{}), "does not come from Alloc")
}

func TestArraysMayLieBesidePointers(t *testing.T) {
	open(t)
	host := &struct {
		pointer *int
		weights [1]byte
		values  [1]float32
	}{new(int), [1]byte{2}, [1]float32{3}}
	tensor, err := device.Upload(colicuda.Spec{Format: colicuda.Q8, In: 1, Out: 1}, host.weights[:], host.values[:])
	succeeds(t, err)
	closeLater(t, tensor)
	view := resident(t, device, host.values[:])
	succeeds(t, view.Add(view))
	succeeds(t, view.Download(host.values[:]))
	equal(t, host.values[0], 6)
}

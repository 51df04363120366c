package colicuda_test

import (
	"testing"

	"colicuda"
)

func TestMappedBuffer(t *testing.T) {
	open(t)
	buffer, err := device.AllocMapped(3)
	succeeds(t, err)
	succeeds(t, buffer.Access(func(values []float32) { values[1] = 5 }))
	succeeds(t, slice(t, buffer.View(), 1, 3).Add(resident(t, device, []float32{1, 2})))
	var got []float32
	succeeds(t, buffer.Access(func(values []float32) {
		succeeds(t, buffer.Close()) // The memory stays until this function returns.
		got = append(got, values...)
	}))
	same(t, got, []float32{0, 6, 2})
	failsAs(t, buffer.Access(nil), colicuda.ErrClosed)

	fails(t, errorOf(colicuda.Device(5).AllocMapped(1)), "mapped_alloc: device 5 is not in")
	plain, err := device.Alloc(1)
	succeeds(t, err)
	closeLater(t, plain)
	fails(t, plain.Access(nil), "does not come from AllocMapped")
}

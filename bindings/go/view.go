package colicuda

// #include "shim.h"
import "C"

// View is a range of a Buffer, as a slice is of an array. It is passed by value and owns nothing:
// once the buffer is closed, operations on the view fail with ErrClosed.
type View struct {
	buffer         *Buffer
	offset, length int
}

// Len returns the number of values in the view.
func (v View) Len() int { return v.length }

// Slice returns the values from low up to but not including high. Unlike a Go slice, a view cannot
// grow past its length.
func (v View) Slice(low, high int) (View, error) {
	if low < 0 || high < low || high > v.length {
		var c checker
		c.fail("the range [%d:%d] is outside a view of length %d", low, high, v.length)
		return View{}, c.err
	}
	return View{buffer: v.buffer, offset: v.offset + low, length: high - low}, nil
}

// Upload queues a copy of src, which has the view's length, to the device. src may be reused on
// return.
func (v View) Upload(src []float32) error {
	return v.transfer("src", len(src), func(device C.int) C.int {
		return C.shim_pipe_upload(device, v.address(), floats(src), C.size_t(v.length))
	})
}

// Download waits for earlier work on the device and copies the view to dst, which has its length.
func (v View) Download(dst []float32) error {
	return v.transfer("dst", len(dst), func(device C.int) C.int {
		return C.shim_pipe_download(device, v.address(), floats(dst), C.size_t(v.length))
	})
}

func (v View) transfer(name string, length int, function func(device C.int) C.int) error {
	var c checker
	if c.view(v); length != v.length {
		c.fail("%s has length %d, want %d", name, length, v.length)
	}
	if c.err != nil {
		return c.err
	}
	return callWithViews(v.buffer.device, []View{v}, func() C.int {
		if length == 0 {
			return 1 // An empty slice has no pointer, and the library refuses NULL.
		}
		return function(C.int(v.buffer.device))
	})
}

// address is meaningful only inside callWithViews.
func (v View) address() C.uintptr_t {
	return v.buffer.address + C.uintptr_t(v.offset*floatBytes)
}

func (c *checker) view(v View) {
	if v.buffer == nil || v.buffer.address == 0 {
		c.fail("the view does not come from Alloc")
	}
}

// callWithViews is call for a function that uses views, which must be open and on the device.
func callWithViews(device Device, views []View, function func() C.int) error {
	var c checker
	for _, v := range views {
		switch c.view(v); {
		case c.err != nil:
		case v.buffer.device != device:
			c.fail("a view is on device %d, but the weights are on device %d", v.buffer.device, device)
		case v.buffer.acquire():
			defer v.buffer.release()
		default:
			c.fail("the buffer is %w", ErrClosed)
		}
	}
	if c.err != nil {
		return c.err
	}
	return call(function)
}

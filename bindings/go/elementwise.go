package colicuda

// #include "shim_views.h"
import "C"

// Add queues v[i] += addend[i].
func (v View) Add(addend View) error {
	var c checker
	c.length("addend", addend.length, v.length)
	return c.callOn([]View{v, addend}, func(device C.int) C.int {
		return C.shim_pipe_add(device, v.address(), addend.address(), C.size_t(v.length))
	})
}

// SiLUMul queues v[i] = silu(v[i]) * up[i].
func (v View) SiLUMul(up View) error {
	var c checker
	c.length("up", up.length, v.length)
	return c.callOn([]View{v, up}, func(device C.int) C.int {
		return C.shim_pipe_silu_mul(device, v.address(), up.address(), C.size_t(v.length))
	})
}

// Scale queues v[i] *= factor.
func (v View) Scale(factor float32) error {
	return new(checker).callOn([]View{v}, func(device C.int) C.int {
		return C.shim_pipe_scale(device, v.address(), C.size_t(v.length), C.float(factor))
	})
}

// Sigmoid queues v[i] = 1 / (1 + exp(-v[i])).
func (v View) Sigmoid() error {
	return new(checker).callOn([]View{v}, func(device C.int) C.int {
		return C.shim_pipe_sigmoid(device, v.address(), C.size_t(v.length))
	})
}

// AddRows queues the addition of row k of partial to row targets[k] of v. The targets are distinct
// rows of v, or negative to skip one.
//
// Only the device sees them, and it knows the end of the Buffer but not that of v: a target past
// the view is skipped only if it is past the buffer too.
func (v View) AddRows(partial View, targets IntView) error {
	var c checker
	c.size("the target count", targets.Len())
	width := c.rows("partial", partial.length, targets.Len())
	c.rows("the view", v.length, width)
	return c.callOn([]View{v, partial, targets.words}, func(device C.int) C.int {
		return C.shim_pipe_rows_add(device, v.address(), partial.address(), targets.words.address(),
			C.int(targets.Len()), C.int(width))
	})
}

package colicuda

// #include "shim_views.h"
import "C"

// Rows is a View read as a matrix, or a range of the columns of that matrix. Operations leave the
// other columns alone, and it is they that report a shape which does not fit the view.
type Rows struct {
	view              View
	stride, low, high int
}

// Rows returns the view as whole rows of width values.
func (v View) Rows(width int) Rows { return v.Columns(width, 0, width) }

// Columns returns the values from low up to but not including high of each row of width values.
func (v View) Columns(width, low, high int) Rows { return Rows{v, width, low, high} }

// CopyFrom queues a copy of src, which has the same shape and device.
func (r Rows) CopyFrom(src Rows) error {
	var c checker
	shape := c.sameShape(r, "src", src)
	return c.callOn([]View{r.view, src.view}, func(device C.int) C.int {
		return C.shim_pipe_copy2d(device, r.address(), shape, src.address(), C.int(src.stride))
	})
}

// RMSNorm queues r[i] = x[i] * weight[i] / sqrt(mean(x²) + eps) for each row. r may be x.
func (r Rows) RMSNorm(x Rows, weight View, eps float32) error {
	var c checker
	shape := c.sameShape(r, "x", x)
	c.length("weight", weight.length, int(shape.width))
	return c.callOn([]View{r.view, x.view, weight}, func(device C.int) C.int {
		return C.shim_pipe_rmsnorm(device, r.address(), shape, x.address(), C.int(x.stride),
			weight.address(), C.float(eps))
	})
}

func (r Rows) address() C.uintptr_t { return r.view.address() + C.uintptr_t(r.low*floatBytes) }

// strided checks that the columns lie within whole rows of the view.
func (c *checker) strided(name string, r Rows) C.shim_rows {
	c.size("the row width", r.stride)
	if r.low < 0 || r.high <= r.low || r.high > r.stride {
		c.fail("the columns [%d:%d] are empty or outside a row of %d", r.low, r.high, r.stride)
	}
	count := c.rows(name, r.view.length, r.stride)
	return C.shim_rows{count: C.int(count), width: C.int(r.high - r.low), stride: C.int(r.stride)}
}

// sameShape checks an output and an input of equally many rows and columns, and describes the output.
func (c *checker) sameShape(output Rows, name string, input Rows) C.shim_rows {
	want, got := c.strided("the output", output), c.strided(name, input)
	if got.count != want.count || got.width != want.width {
		c.fail("%s is %d x %d, want %d x %d", name, got.count, got.width, want.count, want.width)
	}
	return want
}

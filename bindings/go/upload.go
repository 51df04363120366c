package colicuda

// #include "shim.h"
import "C"

import "unsafe"

// Upload copies a matrix to the device: spec.Out rows of spec.RowBytes() bytes in weights, and
// spec.ScaleRows() rows of spec.RowScales() values in scales. For MXFP4, use UploadMXFP4.
func (d Device) Upload(spec Spec, weights []byte, scales []float32) (*Tensor, error) {
	var c checker
	c.ordinal(d)
	return d.upload(&c, c.floatScaled(spec, weights, scales))
}

// UploadF32 copies an unquantized matrix, with rows of in values, to the device.
func (d Device) UploadF32(in int, weights []float32) (*Tensor, error) {
	var c checker
	c.size("in", in)
	out := c.rows("weights", len(weights), in)
	if c.err != nil {
		return nil, c.err
	}
	return d.Upload(Spec{Format: F32, In: in, Out: out}, bytesOf(weights), nil)
}

// UploadMXFP4 copies a matrix of at least 32 columns to the device.
func (d Device) UploadMXFP4(m MXFP4Matrix) (*Tensor, error) {
	var c checker
	c.ordinal(d)
	return d.upload(&c, c.mxfp4(m))
}

// Update replaces the weights by others of the same Spec, given as to Upload, and waits for the
// copy. Everything that refers to the tensor then computes with them.
func (t *Tensor) Update(weights []byte, scales []float32) error {
	var c checker
	return t.update(&c, c.floatScaled(c.tensor("the tensor", t), weights, scales))
}

// UpdateF32 is Update for a tensor of format F32.
func (t *Tensor) UpdateF32(weights []float32) error {
	var c checker
	spec := c.tensor("the tensor", t)
	c.shape("weights", len(weights), spec.Out, spec.In)
	return t.update(&c, c.floatScaled(Spec{Format: F32, In: spec.In, Out: spec.Out}, bytesOf(weights), nil))
}

// UpdateMXFP4 is Update for a tensor of format MXFP4.
func (t *Tensor) UpdateMXFP4(m MXFP4Matrix) error {
	var c checker
	c.tensor("the tensor", t)
	return t.update(&c, c.mxfp4(m))
}

// packed is a matrix on the host whose lengths have been checked against its Spec.
type packed struct {
	spec    Spec
	weights *C.uchar
	scales  *C.uchar
}

func (d Device) upload(c *checker, p packed) (*Tensor, error) {
	if c.err != nil {
		return nil, c.err
	}
	t := &Tensor{spec: p.spec}
	err := call(func() C.uintptr_t {
		t.handle = C.shim_upload(p.spec.toC(), p.weights, p.scales, C.int(d))
		return t.handle
	})
	if err != nil {
		return nil, err
	}
	t.device = Device(C.shim_tensor_device(t.handle))
	t.bytes, t.footprint = int64(C.shim_tensor_bytes(t.handle)), int64(C.shim_tensor_vram(t.handle))
	return t, nil
}

func (t *Tensor) update(c *checker, p packed) error {
	if c.err == nil && p.spec != t.spec {
		c.fail("the weights are %+v, but the tensor is %+v", p.spec, t.spec)
	}
	if c.err != nil {
		return c.err
	}
	return call(func() C.int { return C.shim_tensor_update(t.handle, p.weights, p.scales) })
}

func (c *checker) floatScaled(spec Spec, weights []byte, scales []float32) packed {
	if spec.Format == MXFP4 {
		c.fail("the scales of MXFP4 are bytes: use UploadMXFP4 or UpdateMXFP4")
	}
	return pack(c, spec, weights, scales)
}

func pack[Scale float32 | byte](c *checker, spec Spec, weights []byte, scales []Scale) packed {
	c.spec(spec)
	c.shape("weights", len(weights), spec.Out, spec.RowBytes())
	if perRow := spec.RowScales(); perRow > 0 {
		c.shape("scales", len(scales), spec.ScaleRows(), perRow)
	} else if len(scales) > 0 {
		c.fail("%v takes no scales, got %d", spec.Format, len(scales))
	}
	return packed{spec, start[C.uchar](weights), start[C.uchar](scales)}
}

func bytesOf(values []float32) []byte {
	return unsafe.Slice(start[byte](values), len(values)*floatBytes)
}

package colicuda

import "fmt"

// Format is an encoding of weights. Each row starts on a fresh byte, and low bits come first.
type Format int

// The formats, with the numbers of the C ABI.
const (
	F32       Format = 0 // floats in the machine's byte order, without scales
	Q8        Format = 1 // signed bytes, times one scale per row
	Q4        Format = 2 // nibbles minus 8, times one scale per row
	Q2        Format = 3 // bit pairs minus 2, times one scale per row
	Q4Grouped Format = 4 // nibbles minus 8, times one scale per Spec.GroupSize columns
	E8        Format = 6 // blocks of 98 bytes for 256 columns, without scales; see SetE8Grid
	MXFP4     Format = 7 // 4-bit floats, whose scales are bytes; see MXFP4Matrix
	FP8       Format = 8 // bytes, times one scale per 128 rows and 128 columns; see SetFP8Table
)

const (
	e8BlockColumns, e8BlockBytes = 256, 98
	mxfp4GroupSize               = 32
	fp8BlockSide                 = 128
)

var formats = map[Format]struct {
	name string
	bits int
}{
	F32: {"F32", 32}, Q8: {"Q8", 8}, Q4: {"Q4", 4}, Q2: {"Q2", 2}, Q4Grouped: {"Q4Grouped", 4},
	E8: {name: "E8"}, MXFP4: {"MXFP4", 4}, FP8: {"FP8", 8},
}

func (f Format) String() string {
	if format, known := formats[f]; known {
		return format.name
	}
	return fmt.Sprintf("Format(%d)", int(f))
}

// Spec describes a matrix of Out rows and In columns, which maps In values to Out.
type Spec struct {
	Format  Format
	In, Out int

	// GroupSize is how many columns share a scale in Q4Grouped, where a row's last group may be
	// short. It is zero for the other formats.
	GroupSize int
}

// RowBytes returns the size of one packed row, or 0 if the Spec is invalid.
func (s Spec) RowBytes() int {
	if !s.valid() {
		return 0
	}
	if s.Format == E8 {
		return ceilDiv(s.In, e8BlockColumns) * e8BlockBytes
	}
	return ceilDiv(s.In*formats[s.Format].bits, 8)
}

// RowScales returns how many scales belong to one row, or 0 if the Spec is invalid.
func (s Spec) RowScales() int {
	switch {
	case !s.valid() || s.Format == F32 || s.Format == E8:
		return 0
	case s.Format == Q4Grouped:
		return ceilDiv(s.In, s.GroupSize)
	case s.Format == MXFP4:
		return ceilDiv(s.In, mxfp4GroupSize)
	case s.Format == FP8:
		return ceilDiv(s.In, fp8BlockSide)
	}
	return 1
}

// ScaleRows returns how many rows of RowScales values the matrix has. That is Out, unless the
// format shares scales between rows or has none.
func (s Spec) ScaleRows() int {
	switch {
	case s.RowScales() == 0:
		return 0
	case s.Format == FP8:
		return ceilDiv(s.Out, fp8BlockSide)
	}
	return s.Out
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func (s Spec) valid() bool {
	var c checker
	c.spec(s)
	return c.err == nil
}

func (c *checker) spec(s Spec) {
	if _, known := formats[s.Format]; !known {
		c.fail("unknown weight format %d", int(s.Format))
	}
	c.size("In", s.In)
	c.size("Out", s.Out)
	if s.Format == Q4Grouped {
		c.size("GroupSize", s.GroupSize)
	} else if s.GroupSize != 0 {
		c.fail("%v takes no GroupSize, got %d", s.Format, s.GroupSize)
	}
}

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
)

var formats = map[Format]struct {
	name string
	bits int
}{
	F32: {"F32", 32}, Q8: {"Q8", 8}, Q4: {"Q4", 4}, Q2: {"Q2", 2}, Q4Grouped: {"Q4Grouped", 4},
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
	return (s.In*formats[s.Format].bits + 7) / 8
}

// RowScales returns how many scales belong to one row, or 0 if the Spec is invalid.
func (s Spec) RowScales() int {
	switch {
	case !s.valid() || s.Format == F32:
		return 0
	case s.Format == Q4Grouped:
		return (s.In-1)/s.GroupSize + 1
	}
	return 1
}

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

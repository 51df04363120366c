package colicuda

import (
	"fmt"
	"math"
)

// checker validates the arguments of one call and keeps the first fault. C sees only pointers, so
// these checks are all that keeps it within Go's slices.
type checker struct{ err error }

func (c *checker) fail(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(errorPrefix+format, args...)
	}
}

// size checks that a count is positive and fits a C int.
func (c *checker) size(name string, value int) {
	if value < 1 || value > math.MaxInt32 {
		c.fail("%s must be 1 to %d, got %d", name, math.MaxInt32, value)
	}
}

// integer checks that a value of either sign fits a C int.
func (c *checker) integer(name string, value int) {
	if value != int(int32(value)) {
		c.fail("%s must fit 32 bits, got %d", name, value)
	}
}

// ordinal checks that a device keeps its identity as a C int.
func (c *checker) ordinal(d Device) {
	if !d.inRange() {
		c.fail("device %d is out of range", d)
	}
}

// rows returns how many rows of the given width an array holds, or 0 after a fault.
func (c *checker) rows(name string, length, width int) int {
	if c.err != nil {
		return 0
	}
	if length == 0 || length%width != 0 {
		c.fail("%s has length %d, want a positive multiple of %d", name, length, width)
		return 0
	}
	c.size("the row count", length/width)
	return length / width
}

// shape checks that an array holds exactly so many rows. It divides, as a product could overflow.
func (c *checker) shape(name string, length, rows, width int) {
	if c.err == nil && (length%width != 0 || length/width != rows) {
		c.fail("%s has length %d, want %d x %d", name, length, rows, width)
	}
}

// mapping checks that x holds whole rows of in values and y as many of out, and returns how many.
func (c *checker) mapping(yLen, xLen, out, in int) int {
	rows := c.rows("x", xLen, in)
	c.shape("y", yLen, rows, out)
	return rows
}

// length checks that an array holds exactly so many values.
func (c *checker) length(name string, length, want int) {
	if length != want {
		c.fail("%s has length %d, want %d", name, length, want)
	}
}

// times returns the product of counts, which like each of them must be positive and fit a C int.
func (c *checker) times(name string, counts ...int) int {
	product := 1
	for _, count := range counts {
		c.size("each factor of "+name, count)
		product *= count
		c.size(name, product)
	}
	return product
}

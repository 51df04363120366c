package colicuda

// #include "coli_cuda.h"
import "C"

// Expert is the MLP Down · (silu(Gate · x) ⊙ (Up · x)). Gate and Up map a row to a hidden size and
// Down maps it back. They share a device and may differ in format. An Expert does not own them.
type Expert struct {
	Gate, Up, Down *Tensor
}

// Forward applies the expert to each row of x. Rows of x and y have Gate.Spec().In values.
func (e Expert) Forward(y, x []float32) error {
	var c checker
	width := c.expert(e)
	rows := c.mapping(len(y), len(x), width, width)
	return c.call(func() C.int {
		return C.coli_cuda_expert_mlp(e.Gate.handle.c(), e.Up.handle.c(), e.Down.handle.c(),
			floats(y), floats(x), C.int(rows))
	})
}

// Member is an expert of a Group and the number of rows that it takes.
type Member struct {
	Expert Expert
	Rows   int
}

// Group is 1 to 64 experts of one shape on one device, which run together. Experts may repeat.
type Group []Member

// Forward applies each member to the next Rows rows of x, and writes the same rows of y.
func (g Group) Forward(y, x []float32) error { return g.forward(y, x, false) }

// ForwardPinned is Forward to which COLI_CUDA_TC_INT4 and COLI_CUDA_F16 do not apply. Those lossy
// settings are all that can make a row's bits depend on the other rows.
func (g Group) ForwardPinned(y, x []float32) error { return g.forward(y, x, true) }

func (g Group) forward(y, x []float32, pinned bool) error {
	var c checker
	table, rows := c.group(g, len(x))
	c.mapping(len(y), len(x), table.width, table.width)
	return c.call(func() C.int {
		if pinned {
			return C.coli_cuda_expert_group_pinned(table.gates(), table.ups(), table.downs(),
				&rows[0], C.int(table.count), floats(y), floats(x), 1)
		}
		return C.coli_cuda_expert_group(table.gates(), table.ups(), table.downs(),
			&rows[0], C.int(table.count), floats(y), floats(x))
	})
}

// group checks the members against the length of x, and returns their handles and row counts.
func (c *checker) group(g Group, xLen int) (expertTable, []C.int) {
	c.size("the member count", len(g))
	table, rows := newExpertTable(len(g)), make([]C.int, len(g))
	total := 0
	for i, member := range g {
		table.set(c, i, member.Expert)
		c.size("Rows", member.Rows)
		rows[i] = C.int(member.Rows)
		total += member.Rows
	}
	c.shape("x", xLen, total, table.width)
	return table, rows
}

// expert checks that the three tensors are usable, and returns the length of a row.
// Whether they fit together is the library's to check.
func (c *checker) expert(e Expert) int {
	width := c.tensor("Gate", e.Gate).In
	c.tensor("Up", e.Up)
	c.tensor("Down", e.Down)
	return width
}

// expertTable holds experts of one width.
type expertTable struct {
	handles      []tensorHandle // count gates, then as many ups, then as many downs
	count, width int
}

func newExpertTable(count int) expertTable {
	return expertTable{handles: make([]tensorHandle, 3*count), count: count}
}

func (t *expertTable) gates() **C.ColiCudaTensor { return t.handles[0].slot() }
func (t *expertTable) ups() **C.ColiCudaTensor   { return t.handles[t.count].slot() }
func (t *expertTable) downs() **C.ColiCudaTensor { return t.handles[2*t.count].slot() }

func (t *expertTable) set(c *checker, index int, e Expert) {
	width := c.expert(e)
	if t.width == 0 {
		t.width = width
	}
	if width != t.width {
		c.fail("expert %d has width %d, but the first has %d", index, width, t.width)
	}
	if c.err != nil {
		return
	}
	for column, tensor := range [...]*Tensor{e.Gate, e.Up, e.Down} {
		t.handles[column*t.count+index] = tensor.handle
	}
}

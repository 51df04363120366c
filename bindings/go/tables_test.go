package colicuda_test

import (
	"encoding/binary"
	"math"
	"math/bits"
	"testing"

	"colicuda"
)

func (f fixture) bytes(count int) []byte {
	data := make([]byte, count)
	f.random.Read(data)
	return data
}

// decoded returns the exact values of a matrix, without a tensor.
func decoded(in, out int, weight func(o, i int) float64) matrix {
	m := matrix{rows: make([][]float64, out)}
	for o := range m.rows {
		for i := 0; i < in; i++ {
			m.rows[o] = append(m.rows[o], weight(o, i))
		}
	}
	return m
}

// checkProduct compares multiply with the exact values of m, on three rows.
func (f fixture) checkProduct(m matrix, multiply func(y, x []float32) error) {
	f.t.Helper()
	in := len(m.rows[0])
	x, y := f.values(3*in), poisoned(3*len(m.rows))
	succeeds(f.t, multiply(y, x))
	near(f.t, y, mapRows(x, in, m.apply), productTolerance)
}

func (f fixture) upload(spec colicuda.Spec, weights []byte, scales []float32) *colicuda.Tensor {
	f.t.Helper()
	tensor, err := f.device.Upload(spec, weights, scales)
	succeeds(f.t, err)
	closeLater(f.t, tensor)
	return tensor
}

func TestE8(t *testing.T) {
	const in, out, blockBytes = 300, 5, 98
	f := newFixture(t)
	var grid [256][4]byte
	for i := range grid {
		f.random.Read(grid[i][:])
	}
	weights := f.bytes(out * 2 * blockBytes)
	for end := blockBytes; end <= len(weights); end += blockBytes {
		binary.LittleEndian.PutUint16(weights[end-2:], 0x3800) // 0.5 as a 16-bit float
	}
	exact := decoded(in, out, func(o, i int) float64 {
		block, p := weights[(2*o+i/256)*blockBytes:], i%256
		word := binary.LittleEndian.Uint32(block[64+p/32*4:])
		signs := word >> (p % 32 / 8 * 7) & 127
		signs |= uint32(bits.OnesCount32(signs)%2) << 7
		sign := 1 - 2*float64(signs>>(p%8)&1)
		return sign * 0.5 * (float64(word>>28) + 0.5) * float64(grid[block[p/4]][p%4]) / 4
	})
	succeeds(t, colicuda.SetE8Grid(grid))
	spec := colicuda.Spec{Format: colicuda.E8, In: in, Out: out}
	f.checkProduct(exact, f.upload(spec, weights, nil).MatMul)
	fails(t, errorOf(device.Upload(spec, weights, f.values(out))), "E8 takes no scales")
}

func TestFP8(t *testing.T) {
	const in, out = 257, 130
	f, table := newFixture(t), colicuda.E4M3Table()
	weights, scales := f.bytes(in*out), f.values(2*3)
	for i := range weights {
		weights[i] &^= 0x40 // Leaves out NaN.
	}
	exact := decoded(in, out, func(o, i int) float64 {
		return float64(table[weights[o*in+i]]) * float64(scales[o/128*3+i/128])
	})
	succeeds(t, colicuda.SetFP8Table(table))
	spec := colicuda.Spec{Format: colicuda.FP8, In: in, Out: out}
	f.checkProduct(exact, f.upload(spec, weights, scales).MatMul)
	fails(t, errorOf(device.Upload(spec, weights, scales[:3])), "scales has length 3, want 2 x 3")
}

func TestE4M3Table(t *testing.T) {
	table := colicuda.E4M3Table()
	for code, want := range map[byte]float32{0: 0, 0x07: 7.0 / 512, 0x08: 1.0 / 64, 0x38: 1, 0xc0: -2, 0x7e: 448} {
		equal(t, table[code], want)
	}
	equal(t, math.IsNaN(float64(table[0x7f])) && math.IsNaN(float64(table[0xff])), true)
}

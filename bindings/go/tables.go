package colicuda

// #include "coli_cuda.h"
import "C"

import (
	"math"
	"unsafe"
)

// SetE8Grid gives every open device the magnitudes of four neighbouring E8 weights for each index.
// The format is refused until then, and again after Shutdown.
//
// E8 weights expect rotated inputs. The caller rotates what it passes in, and the library rotates
// the hidden values of an Expert whose Down is E8.
func SetE8Grid(grid [256][4]byte) error {
	return call(func() C.int { return C.coli_cuda_e8_set_grid(unsafe.Pointer(&grid)) })
}

// SetFP8Table gives every open device the value of each FP8 byte, which is usually E4M3Table().
// The format is refused until then, and again after Shutdown.
func SetFP8Table(table [256]float32) error {
	return call(func() C.int { return C.coli_cuda_fp8_set_lut(floats(table[:])) })
}

// E4M3Table returns the values of the FP8 format that has four bits of exponent, three of mantissa
// and no infinities.
func E4M3Table() (table [256]float32) {
	const signBit = 0x80
	for code := 0; code < signBit; code++ {
		exponent, mantissa := code>>3, float64(code&7)
		magnitude := math.Ldexp(8+mantissa, exponent-10)
		if exponent == 0 {
			magnitude = math.Ldexp(mantissa, -9)
		} else if code == signBit-1 {
			magnitude = math.NaN()
		}
		table[code], table[signBit|code] = float32(magnitude), float32(-magnitude)
	}
	return table
}

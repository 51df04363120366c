package colicuda

// #include "coli_cuda.h"
import "C"

import (
	"math"
	"time"
)

// Stats counts live tensors. Buffers and the library's scratch are not included.
type Stats struct {
	Tensors int
	Bytes   int64 // the sum of Tensor.Bytes
}

// Stats returns the counts of one device, which are zero if it is not open.
func (d Device) Stats() Stats {
	if d < 0 || d > math.MaxInt32 {
		return Stats{}
	}
	return readStats(C.int(d))
}

// TotalStats returns the counts over all open devices.
func TotalStats() Stats { return readStats(-1) }

func readStats(device C.int) Stats {
	var count, bytes C.size_t
	C.coli_cuda_stats(device, &count, &bytes)
	return Stats{Tensors: int(count), Bytes: int64(bytes)}
}

// GroupStats sums the successful Group.Forward calls of the process.
type GroupStats struct {
	Calls, Experts, Rows uint64

	// The times grow only while the option COLI_CUDA_PROFILE is 1.
	CopyIn, Compute, CopyOut time.Duration
}

// TotalGroupStats returns the sums so far. Nothing resets them.
func TotalGroupStats() GroupStats {
	var calls, experts, rows C.uint64_t
	var in, compute, out C.double
	C.coli_cuda_group_stats(&calls, &experts, &rows, &in, &compute, &out)
	duration := func(ms C.double) time.Duration { return time.Duration(ms * 1e6) }
	return GroupStats{
		Calls: uint64(calls), Experts: uint64(experts), Rows: uint64(rows),
		CopyIn: duration(in), Compute: duration(compute), CopyOut: duration(out),
	}
}

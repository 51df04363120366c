package colicuda

// #include "coli_cuda.h"
import "C"

import "time"

// Stats counts live tensors. Buffers and the library's scratch are not included.
type Stats struct {
	Tensors int
	Bytes   int64 // the sum of Tensor.Bytes
}

// Stats returns the counts of one device, which are zero if it is not open.
func (d Device) Stats() Stats {
	if !d.inRange() {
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

// GroupStats sums the successful calls of Group methods. Nothing resets the sums.
type GroupStats struct {
	Calls, Experts, Rows uint64

	// The times grow only while the option COLI_CUDA_PROFILE is 1.
	CopyIn, Compute, CopyOut time.Duration
}

// GroupStats returns the sums of one device, which are zero if it is not open.
func (d Device) GroupStats() GroupStats {
	var s rawGroupStats
	if d.inRange() {
		C.coli_cuda_group_stats_device(C.int(d), &s.calls, &s.experts, &s.rows, &s.in, &s.compute, &s.out)
	}
	return s.toGo()
}

// TotalGroupStats returns the sums of the process.
func TotalGroupStats() GroupStats {
	var s rawGroupStats
	C.coli_cuda_group_stats(&s.calls, &s.experts, &s.rows, &s.in, &s.compute, &s.out)
	return s.toGo()
}

type rawGroupStats struct {
	calls, experts, rows C.uint64_t
	in, compute, out     C.double
}

func (s rawGroupStats) toGo() GroupStats {
	duration := func(ms C.double) time.Duration { return time.Duration(ms * 1e6) }
	return GroupStats{
		Calls: uint64(s.calls), Experts: uint64(s.experts), Rows: uint64(s.rows),
		CopyIn: duration(s.in), Compute: duration(s.compute), CopyOut: duration(s.out),
	}
}

// Summary returns a table of the calls, refusals and time of each C function since Init. They are
// counted only if the option COLI_CUDA_SUMMARY was 1 at that time.
func Summary() string {
	// Other goroutines can lengthen the text between two calls.
	for text := []byte{0}; ; {
		length := int(C.coli_cuda_summary(start[C.char](text), C.size_t(len(text))))
		if length < len(text) {
			return string(text[:length])
		}
		text = make([]byte, 2*length)
	}
}

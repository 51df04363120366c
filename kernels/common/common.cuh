// Small helpers that every kernel uses.
#pragma once

#include "arch/pdl.cuh"

constexpr int kLanes = WARP_THREADS;
constexpr unsigned kAllLanes = 0xffffffffu;

DEVICE uint32_t lane_id() { return threadIdx.x % kLanes; }

// Tells the compiler that a value is the same across the warp.
template <class T>
DEVICE T uniform(T value) {
    return __shfl_sync(kAllLanes, value, 0);
}

template <class T>
DEVICE T* uniform(T* pointer) {
    return reinterpret_cast<T*>(uniform(reinterpret_cast<uint64_t>(pointer)));
}

DEVICE uint32_t warp_id() { return uniform(threadIdx.x / kLanes); }

// MMA fragments place a lane by its quad (a row of A and C, a column of B) and its place in it.
DEVICE uint32_t quad_id() { return lane_id() / 4; }
DEVICE uint32_t quad_lane() { return lane_id() % 4; }

__host__ __device__ constexpr uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

DEVICE uint64_t flat_thread() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
DEVICE bool is_aligned(const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(T) == 0;
}

template <class T, class From>
DEVICE const T* as(const From* pointer) {
    return reinterpret_cast<const T*>(pointer);
}

template <class T, class From>
DEVICE T* as(From* pointer) {
    return reinterpret_cast<T*>(pointer);
}

// Sum and maximum over aligned runs of `Width` lanes, given to each of them.
template <int Width = kLanes>
DEVICE float lanes_sum(float value) {
#pragma unroll
    for (int offset = Width / 2; offset > 0; offset /= 2) {
        value += __shfl_xor_sync(kAllLanes, value, offset);
    }
    return value;
}

template <int Width = kLanes>
DEVICE float lanes_max(float value) {
#pragma unroll
    for (int offset = Width / 2; offset > 0; offset /= 2) {
        value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
    }
    return value;
}

DEVICE uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(kAllLanes, value);
#else
    for (int offset = kLanes / 2; offset > 0; offset /= 2) {
        value = max(value, __shfl_xor_sync(kAllLanes, value, offset));
    }
    return value;
#endif
}

DEVICE uint32_t warp_sum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(kAllLanes, value);
#else
    for (int offset = kLanes / 2; offset > 0; offset /= 2) {
        value += __shfl_xor_sync(kAllLanes, value, offset);
    }
    return value;
#endif
}

DEVICE float sigmoid(float v) { return 1.0f / (1.0f + expf(-v)); }
// The division is good to 2 ulp. An exact one has a branch, which makes a thread's values take
// turns.
DEVICE float silu(float v) { return __fdividef(v, 1.0f + expf(-v)); }

// The low half of `bits`.
DEVICE float half_value(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
}

// Picks four of eight bytes by the low nibbles of `indices`. Unlike in `__byte_perm`, an index with
// its top bit set gives the sign of that byte, spread over all eight bits.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t indices) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(indices));
    return bytes;
}

// `(word & mask) ^ flips` in one instruction. With two constants, the compiler would take two.
DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
    return word;
}

// The last of `count` entries whose `first_block` is at most `block`.
template <class Entry>
DEVICE const Entry& entry_of_block(const Entry* entries, uint32_t count, uint32_t block) {
    uint32_t low = 0;
    while (count > 1) {
        const uint32_t half = count / 2;
        low += entries[low + half].first_block <= block ? half : 0;
        count -= half;
    }
    return entries[low];
}

// The same where most entries are one block each. A search takes a load for every step.
template <class Entry>
DEVICE const Entry& likely_entry_of_block(const Entry* entries, uint32_t count, uint32_t block) {
    const Entry& guess = entries[min(block, count - 1)];
    return guess.first_block == block ? guess : entry_of_block(entries, count, block);
}

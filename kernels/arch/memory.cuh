// Cache policies, prefetches, and loads that take them.
#pragma once

#include "common/common.cuh"

// How L2 treats a read. Weights that are read once are evicted first, so that streaming them does
// not push out activations and the kernels' own code.
struct CachePolicy {
    uint64_t bits = 0;

    CachePolicy() = default;

    DEVICE explicit CachePolicy(bool read_once) {
#if __CUDA_ARCH__ >= 800
        if (read_once) {
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
        } else {
            asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
        }
#endif
    }
};

DEVICE void prefetch_line(const void* line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Asks L2 for `bytes` (a multiple of 16) without holding registers. Called by a whole warp.
DEVICE void prefetch_to_l2(const uint8_t* start, uint32_t bytes, CachePolicy policy) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0 && bytes > 0) {
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                     :
                     : "l"(start), "r"(bytes), "l"(policy.bits));
    }
#else
    for (uint32_t offset = lane_id() * LINE_BYTES; offset < bytes; offset += kLanes * LINE_BYTES) {
        prefetch_line(start + offset);
    }
#endif
}

// Reads of constant data that leave L1 to the activations.
#if __CUDA_ARCH__ >= 800
#define LOAD_PAST_L1(operands, policy) "ld.global.nc.L1::no_allocate.L2::cache_hint" operands policy
#else
#define LOAD_PAST_L1(operands, policy) "ld.global.nc" operands ";"
#endif

DEVICE uint4 load_past_l1(const uint4* source, CachePolicy policy) {
    uint4 v;
    asm volatile(LOAD_PAST_L1(".v4.u32 {%0, %1, %2, %3}, [%4]", ", %5;")
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(source), "l"(policy.bits));
    return v;
}

DEVICE uint2 load_past_l1(const uint2* source, CachePolicy policy) {
    uint2 v;
    asm volatile(LOAD_PAST_L1(".v2.u32 {%0, %1}, [%2]", ", %3;")
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(source), "l"(policy.bits));
    return v;
}

DEVICE uint32_t load_past_l1(const uint32_t* source, CachePolicy policy) {
    uint32_t v;
    asm volatile(LOAD_PAST_L1(".u32 %0, [%1]", ", %2;") : "=r"(v) : "l"(source), "l"(policy.bits));
    return v;
}

// One store of 8 bytes. Beside a path for unaligned targets, the compiler would split a plain one
// in two, and each half would cross the bus to a host's memory by itself.
DEVICE void store_pair(float* target, float2 pair) {
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(pair.x), "f"(pair.y)
                 : "memory");
}

// Counts one of `expected` arrivals, and returns how many came before. The last resets the count.
// It releases the thread's earlier writes and acquires those of the others.
DEVICE uint32_t count_arrival(uint32_t* count, uint32_t expected) {
    uint32_t before;
#if __CUDA_ARCH__ >= 700
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(count), "r"(expected - 1)
                 : "memory");
#else
    __threadfence();
    before = atomicInc(count, expected - 1);
    __threadfence();
#endif
    return before;
}

// The same for a whole block, to which the barriers extend one thread's release and acquire.
DEVICE bool block_arrives_last(uint32_t* count, uint32_t expected) {
    __syncthreads();
    const bool last = threadIdx.x == 0 && count_arrival(count, expected) == expected - 1;
    return __syncthreads_or(last);
}

DEVICE uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Unlike `__ldg`, which the assembler delays until its value is needed, this stays before a
// barrier.
template <class T>
DEVICE T load_global(const T* source) {
    __builtin_assume(__isGlobal(source));
    return *source;
}

// For code that takes a `load` of any width: from constant global memory, and from shared memory.
struct ReadOnly {
    template <class T>
    DEVICE T operator()(const T* source) const {
        return __ldg(source);
    }
};

struct PlainLoad {
    template <class T>
    DEVICE T operator()(const T* source) const {
        return *source;
    }
};

// Numbered barriers, which warps may reach at different places in the code.
#pragma once

#include "common/entry.cuh"

// Waits for so many threads. Barrier 0 is left to `__syncthreads`, which all reach at one place.
DEVICE void sync_threads(uint32_t count) {
    asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory");
}

DEVICE void sync_block() { sync_threads(blockDim.x); }

// Waits for the `Threads` threads of one of up to 14 groups.
template <int Threads>
DEVICE void sync_group(uint32_t group) {
    asm volatile("bar.sync %0, %1;" ::"r"(group + 2), "n"(Threads) : "memory");
}

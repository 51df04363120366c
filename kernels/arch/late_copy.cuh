// Words that are asked for early and read late, and hold no register meanwhile.
#pragma once

#include "arch/cp_async.cuh"

// From global to shared memory. Before sm_80 the thread waits for it.
DEVICE void copy_late(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
    copy_word_or_zero(true, target, source);
#else
    *as<uint32_t>(target) = load_global(as<uint32_t>(source));
#endif
}

DEVICE void await_late_copies() {
#if __CUDA_ARCH__ >= 800
    commit_copies();
    await_copies<0>();
#endif
}

// Words that are asked for early and read late, and hold no register meanwhile.
#pragma once

#include "arch/cp_async.cuh"

// From global to shared memory. Before sm_80 the thread waits for it.
template <class T>
DEVICE void copy_late(T* target, const T* source) {
    static_assert(sizeof(T) == sizeof(uint32_t) || sizeof(T) == kPieceBytes);
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == kPieceBytes) {
        copy_piece_or_zeros(true, target, source);
    } else {
        copy_word_or_zero(true, target, source);
    }
#else
    *target = load_global(source);
#endif
}

DEVICE void await_late_copies() {
#if __CUDA_ARCH__ >= 800
    commit_copies();
    await_copies<0>();
#endif
}

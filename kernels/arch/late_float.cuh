// A float for each thread that is asked for early and read late, and holds no register meanwhile.
#pragma once

#include "arch/cp_async.cuh"

// From sm_80 on it waits in shared memory, and before that in L2.
template <int Threads>
class LateFloat {
  public:
    // What a thread reads is undefined if it does not want one.
    DEVICE LateFloat(const float* source, bool wanted) : source_(source), wanted_(wanted) {}

    DEVICE void request() const {
        if (wanted_) {
#if __CUDA_ARCH__ >= 800
            copy_word_or_zero(true, own(), source_);
#else
            prefetch_line(source_);
#endif
        }
    }

    DEVICE float read() const {
#if __CUDA_ARCH__ >= 800
        commit_copies();
        await_copies<0>();
        return *own();
#else
        return wanted_ ? load_global(source_) : 0.0f;
#endif
    }

  private:
    static DEVICE float* own() {
        __shared__ float slots[Threads];
        return slots + threadIdx.x;
    }

    const float* source_;
    bool wanted_;
};

// A float for each thread that is asked for early and read late, and holds no register meanwhile.
#pragma once

#include "arch/cp_async.cuh"

// From sm_80 on it waits in shared memory, and before that in L2.
template <int Threads>
class LateFloat {
  public:
    DEVICE explicit LateFloat(const float* source) : source_(source) {}

    DEVICE void request() const {
#if __CUDA_ARCH__ >= 800
        copy_word_or_zero(true, own(), source_);
        commit_copies();
#else
        prefetch_line(source_);
#endif
    }

    DEVICE float read() const {
#if __CUDA_ARCH__ >= 800
        await_copies<0>();
        return *own();
#else
        return load_global(source_);
#endif
    }

  private:
    static DEVICE float* own() {
        __shared__ float slots[Threads];
        return slots + threadIdx.x;
    }

    const float* source_;
};

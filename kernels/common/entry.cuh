// How device functions and kernels are declared.
#pragma once

#include <stdint.h>

#include "params.h"

#define DEVICE __device__ __forceinline__

// Lets a kernel index its parameter block at run time without copying it to local memory.
#if __CUDA_ARCH__ >= 700
#define PARAMS(Type) const __grid_constant__ Type
#else
#define PARAMS(Type) const Type
#endif

// An entry point that calls its last argument with the parameter block. It has at most `threads` in
// a block and `shared_bytes` of dynamic shared memory, and registers for `blocks` on an SM.
//
// build.rs reads each use that starts a line, and declares the kernel to Rust. So `threads` and
// `shared_bytes` must be made of constants from src/backend/cuda/params, without parentheses.
#define KERNEL(name, Params, threads, shared_bytes, blocks, ...)                           \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(PARAMS(Params) p) { \
        __VA_ARGS__(p);                                                                    \
    }

// The same for a kernel whose blocks run in clusters of `CLUSTER_BLOCKS`.
#define CLUSTER_KERNEL(name, Params, ...)                                               \
    extern "C" __global__ void __cluster_dims__(CLUSTER_BLOCKS) name(PARAMS(Params) p); \
    KERNEL(name, Params, __VA_ARGS__)

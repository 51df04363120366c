// Kernels that do nothing but read memory or multiply, to measure what the hardware allows.
#pragma once

#include "gemm/mma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "arch/sm90.cuh"
#include "arch/wgmma.cuh"
#endif

// Keeps the work from being optimised away. The memory's content does not matter.
DEVICE void keep(const RooflineParams& p, uint32_t result) {
    constexpr uint32_t kUnlikely = 0x9e3779b9u;
    if (result == kUnlikely) {
        *p.memory = 0;
    }
}

// Operands with varied bits, since the power that they draw decides the clock.
DEVICE uint32_t noise(uint32_t index) { return (index + threadIdx.x * 97 + 1) * 2654435761u; }

DEVICE void read_memory(const RooflineParams& p) {
    const uint64_t first = uint64_t{blockIdx.x} * FLAT_THREADS * ROOFLINE_STEPS + threadIdx.x;
    uint32_t result = 0;
    pdl_wait();
#pragma unroll
    for (int step = 0; step < ROOFLINE_STEPS; ++step) {
        const uint64_t index = min(first + step * FLAT_THREADS, p.count - 1);
        const uint4 words = load_past_l1(as<uint4>(p.memory) + index, CachePolicy(true));
        result ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    keep(p, result);
}

// Each step is one 16 x 8 x 32 MMA for each warp.
template <class Mma>
DEVICE void multiply_mma(const RooflineParams& p) {
    const uint32_t a[4] = {noise(0), noise(1), noise(2), noise(3)};
    int sums[ROOFLINE_STEPS][4] = {};
    pdl_wait();
    for (uint32_t round = 0; round < p.count; ++round) {
#pragma unroll
        for (int step = 0; step < ROOFLINE_STEPS; ++step) {
            Mma::multiply(sums[step], a, 0, {noise(step) + round, noise(step + 8)});
        }
    }
    uint32_t result = 0;
#pragma unroll
    for (int i = 0; i < ROOFLINE_STEPS * 4; ++i) {
        result += sums[i / 4][i % 4];
    }
    keep(p, result);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Each step is twelve 16 x 8 x 32 MMAs for each warp.
DEVICE void multiply_wgmma(const RooflineParams& p) {
    constexpr int kAtoms = 12;
    constexpr int kWords = kAtoms * WGMMA_ATOM_BYTES / sizeof(uint32_t);
    __shared__ __align__(WGMMA_ATOM_BYTES) uint32_t planes[kWords];
    for (int word = threadIdx.x; word < kWords; word += FLAT_THREADS) {
        planes[word] = noise(word);
    }
    fence_async_units();
    __syncthreads();
    uint32_t a[4] = {noise(0), noise(1), noise(2), noise(3)};
    int sums[4 * kAtoms] = {};
    pdl_wait();
    for (uint32_t round = 0; round < p.count; ++round) {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < ROOFLINE_STEPS; ++step) {
            wgmma_s8<8 * kAtoms>(sums, a, {planes, WGMMA_ATOM_BYTES}, true);
        }
        wgmma_finish();
    }
    pin(sums);
    keep(p, sums[0]);
}

KERNEL(roofline_wgmma, RooflineParams, FLAT_THREADS, 0, 1, multiply_wgmma)
#endif

KERNEL(roofline_read, RooflineParams, FLAT_THREADS, 0, 1, read_memory)
KERNEL(roofline_dp4a, RooflineParams, FLAT_THREADS, 0, 1, multiply_mma<Dp4aMma>)
#if __CUDA_ARCH__ >= 750
KERNEL(roofline_mma, RooflineParams, FLAT_THREADS, 0, 1, multiply_mma<S8Mma>)
#endif

// The kernels of one weight format. build.rs compiles this for each row of list.h, with
// `THIS_FORMAT`, its `FORMAT_HEADER`, and a `KERNELS_*` and a `WGMMA_LOOP_*` switch.

#include FORMAT_HEADER
#include "formats/repack.cuh"

KERNEL(repack, RepackParams, FLAT_THREADS, 0, 1, repack_word<THIS_FORMAT>)

#ifndef KERNELS_FLOATS
#include "gemm/gemv.cuh"

using Format = THIS_FORMAT;
using GemvFormat = GemvVariant<Format>::Format;
constexpr int kBlocks = kGemvBlocks<Format>;

#ifndef KERNELS_HALVES
KERNEL(gemv_dp4a, GemmParams, GEMV_THREADS, 0, kBlocks, gemv<GemvFormat, 2, Dp4aMma>)
#endif

#if __CUDA_ARCH__ >= 750
#include "gemm/gemv_fused.cuh"
#include "moe/fused_experts.cuh"

#ifdef KERNELS_HALVES
using Mma = HalfMma<Format::kBf16>;
#else
using Mma = S8Mma;
#endif
KERNEL(gemv_fused, FusedGemvParams, FUSED_GEMV_THREADS, FUSED_GEMV_SHARED_BYTES, 1,
       fused_linear<Format, GemvStream<Format, Mma>>)
KERNEL(gemv_experts, FusedExpertsParams, FUSED_GEMV_THREADS, FUSED_GEMV_SHARED_BYTES, 1,
       FusedExperts<Format, GemvStream<Format, Mma>>::run)
KERNEL(gemv_2, GemmParams, GEMV_THREADS, 0, kBlocks, gemv<GemvFormat, 2, Mma>)
KERNEL(gemv_4, GemmParams, GEMV_THREADS, 0, kBlocks, gemv<GemvFormat, 4, Mma>)
#ifdef KERNELS_INT4
KERNEL(gemv_s4, GemmParams, GEMV_THREADS, 0, kBlocks, gemv<Format, 4, S4Mma>)
#endif
#endif

// Two narrow blocks take half of these threads and shared memory each, and the same registers.
#if __CUDA_ARCH__ >= 800
#include "gemm/gemm_sm80.cuh"

KERNEL(gemm_sm80, GemmParams, MMA_THREADS, MMA_SHARED_BYTES, 1,
       GemmSm80<Format, kPlanes<Format>, Mma>::run)
#if defined(KERNELS_TWOLIMBS) || defined(KERNELS_INT4)
KERNEL(gemm_sm80_two_limbs, GemmParams, MMA_THREADS, MMA_SHARED_BYTES, 1,
       GemmSm80<Format, 2, Mma>::run)
#endif
#ifdef KERNELS_INT4
KERNEL(gemm_sm80_s4, GemmParams, MMA_THREADS, MMA_SHARED_BYTES, 1, GemmSm80<Format, 1, S4Mma>::run)
#endif
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(KERNELS_HALVES)
#include "gemm/gemv_ring.cuh"

KERNEL(gemv_fused_sm90, FusedGemvParams, FUSED_GEMV_THREADS, RING_SHARED_BYTES, 2,
       fused_linear<Format, GemvRing<Format, Mma>>)
KERNEL(gemv_experts_sm90, FusedExpertsParams, FUSED_GEMV_THREADS, RING_SHARED_BYTES, 2,
       FusedExperts<Format, GemvRing<Format, Mma>>::run)
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(WGMMA_LOOP_NONE)
#include "gemm/gemm_sm90.cuh"
#include "gemm/sm90_loops.cuh"
#include "gemm/sm90_rounding_loop.cuh"

CLUSTER_KERNEL(gemm_sm90, GemmParams, WGMMA_THREADS, WGMMA_SHARED_BYTES, 1,
               GemmSm90<Format, ExactLoop<Format, 3>>::run)
CLUSTER_KERNEL(gemm_sm90_rounding, GemmParams, WGMMA_THREADS, WGMMA_SHARED_BYTES, 1,
               GemmSm90<Format, RoundingLoop<Format>>::run)
#if defined(KERNELS_TWOLIMBS) || defined(KERNELS_INT4)
CLUSTER_KERNEL(gemm_sm90_two_limbs, GemmParams, WGMMA_THREADS, WGMMA_SHARED_BYTES, 1,
               GemmSm90<Format, ExactLoop<Format, 2>>::run)
#endif
#endif
#endif

// Attention for wide blocks on Hopper: the loop of `attend_sm80.cuh`, with warp specialization.
//
// Eight warps with rows take nearly all registers of an SM, so elsewhere they must also copy and
// prepare the cache, while the tensor cores idle. Here `setmaxnreg` makes room for a third
// warpgroup that does only that. There is also shared memory for the sums of earlier splits, and
// heads of up to 128 columns are multiplied by `wgmma`. The arithmetic is the same, and so are the
// bits, except in the `rounding` kernels of `COLI_CUDA_F16`.
//
// The absorbed form of an f32 or f16 cache is on `wgmma` too, by `latent_products.cuh`. That has
// other bits than `mma.sync`, so it takes decode as well.
#pragma once

#include "arch/sm90.cuh"
#include "attention/attend_sm80.cuh"

template <class Element, int KeyWidth, int ValueWidth = KeyWidth>
DEVICE void attend_sm90(const AttentionParams& p) {
    using Producer = KvPipeline<Element, KeyWidth, ValueWidth, Role::kProducer>;
    constexpr int kHalves = Producer::kLatentOnWgmma && !Operands<Element>::kRounds ? 1 : 2;
    using Consumer = AttendSm80<Element, KeyWidth, ValueWidth, Role::kConsumer, kHalves>;
    constexpr int kRowWarps = ATTEND_THREADS / kLanes;
    // A block starts with 168 for each thread. Splitting f32 takes a producer more than copying.
    constexpr int kProducerRegisters = Operands<Element>::kPlanes > 1 ? 56 : 40;
    constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;
    const Work work(p, Consumer::own_row(), Producer::kTokens);
    if (Consumer::is_idle(p, work)) {
        return;
    }
    const uint32_t warp = warp_id();
    if (warp < kRowWarps) {
        grow_registers<kConsumerRegisters>();
        Consumer::consume(p, work);
    } else {
        shrink_registers<kProducerRegisters>();
        Producer pipeline(p, work, Producer::stages_in(attend_shared), warp, kRowWarps);
        for (uint32_t token = pipeline.first_token; token != pipeline.end_token;
             token += Producer::kTokens) {
            pipeline.next(token);
        }
    }
}

KERNEL(attend_sm90_f32_64, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F32Element, 64>)
KERNEL(attend_sm90_f32_128, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F32Element, 128>)
KERNEL(attend_sm90_f32_256, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F32Element, 256>)
KERNEL(attend_sm90_f32_512, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F32Element, 512>)
KERNEL(attend_sm90_f32_absorbed, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F32Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)
KERNEL(attend_sm90_f16_64, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F16Element, 64>)
KERNEL(attend_sm90_f16_128, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F16Element, 128>)
KERNEL(attend_sm90_f16_256, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F16Element, 256>)
KERNEL(attend_sm90_f16_512, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F16Element, 512>)
KERNEL(attend_sm90_f16_absorbed, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<F16Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)
KERNEL(attend_sm90_rounding_64, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<RoundingF16Element, 64>)
KERNEL(attend_sm90_rounding_128, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<RoundingF16Element, 128>)
KERNEL(attend_sm90_rounding_absorbed, AttentionParams, SPECIALIZED_THREADS,
       SPECIALIZED_SHARED_BYTES, 1, attend_sm90<RoundingF16Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)
KERNEL(attend_sm90_bf16_64, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<Bf16Element, 64>)
KERNEL(attend_sm90_bf16_128, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<Bf16Element, 128>)
KERNEL(attend_sm90_bf16_256, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<Bf16Element, 256>)
KERNEL(attend_sm90_bf16_512, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<Bf16Element, 512>)
KERNEL(attend_sm90_bf16_absorbed, AttentionParams, SPECIALIZED_THREADS, SPECIALIZED_SHARED_BYTES, 1,
       attend_sm90<Bf16Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)

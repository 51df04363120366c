// GEMV, for so few tokens that reading the weights is all that takes time. A block takes up to four
// of them, with split-K among its warps.
//
// A block's warps take the segments of as many row tiles as fit, and meet once, in shared memory,
// to add them. Small blocks without a pipeline keep every SM full of loads whatever the matrix's
// shape.
//
// With programmatic dependent launch, the first weights are requested before the activations exist,
// so the memory bus stays busy while the previous kernel finishes.
#pragma once

#include "arch/late_float.cuh"
#include "gemm/gemv_segment.cuh"
#include "gemm/outliers.cuh"

// Blocks on an SM. Formats that are slow to unpack keep a second round of loads in registers, and
// sm_60 needs more of them for its stand-in for dp4a.
template <class Format>
constexpr int kGemvBlocks = __CUDA_ARCH__ < 610     ? 1
                            : Format::kSlowToUnpack ? GEMV_BLOCKS - 1
                                                    : GEMV_BLOCKS;

template <class Format, int Tokens, class Mma>
DEVICE void gemv(const GemmParams& p) {
    constexpr int kPairs = Tokens / 2;
    __shared__ uint64_t partials[GEMV_WARPS][kLanes][kPairs];
    if (!Format::kSlowToUnpack) {
        pdl_trigger();
    }
    Format::load_tables(p.tables);
    const Work work(p, blockIdx.x, Tokens, 1);
    const uint32_t warp = warp_id();
    const uint32_t segment = warp & ((1 << p.segment_shift) - 1);
    const uint32_t row_tile = (work.row_block * GEMV_WARPS + warp) >> p.segment_shift;
    const uint32_t segment_tiles = p.segment_stages * kStageTiles;
    const uint32_t first = segment * segment_tiles;
    const uint32_t end = min(first + segment_tiles, p.layout.col_tiles);
    const uint32_t row = row_tile * TILE_ROWS + lane_row();
    const bool finishes = segment == 0 && row < p.layout.rows;
    const float* scales = as<float>(Matrix{p.layout, work.weights}.records(row_tile));
    // The main loop has no register for the scale.
    const LateFloat<GEMV_THREADS> row_scale(scales + lane_row(), !kGrouped<Format> && finishes);

    uint64_t* mine = partials[warp][lane_id()];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
        mine[pair] = 0;
    }
    if (row_tile < row_tiles(p.layout) && first < end) {
        GemvSegment<Format, kPairs, Mma, GroupPlanes<kPlanes<Format>, Format::kOffsetCols>> segment(
            {p.layout, work.weights}, row_tile, first, end, p.read_once);
        segment.prefetch(p.prefetch_bytes);
        // A missing token repeats the last one.
        const uint8_t* group =
            p.activations + group_stage_offset(work.first_group(), 0, p.stages, kPlanes<Format>);
        segment.aim(group, [&](uint32_t token) {
            return work.first_slot % GROUP_TOKENS + min(token, work.tokens - 1);
        });
        row_scale.request();
        pdl_wait();
        segment.run(mine);
    }
    // Blocks that start early pile up on the SMs that have room, which costs when arithmetic binds.
    if (Format::kSlowToUnpack) {
        pdl_trigger();
    }
    const float scale = kGrouped<Format> ? 1.0f : row_scale.read();
    float amaxes[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
        const uint32_t token = 2 * pair + quad_lane() / 2;
        amaxes[pair] = finishes && token < work.tokens ? p.amaxes[work.first_slot + token] : 0.0f;
    }
    __syncthreads();
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
        const uint32_t token = 2 * pair + quad_lane() / 2;
        if (finishes && token < work.tokens) {
            Total<kGrouped<Format>> total;
#pragma unroll 1
            for (uint32_t other = 0; other < 1 << p.segment_shift; ++other) {
                total.add(partials[warp + other][lane_id()][pair]);
            }
            float value = result<Mma::template kOperandFactor<Format>>(p.unit, total.in_top_limbs(),
                                                                       scale, amaxes[pair]);
            if (__builtin_expect(has_outliers(amaxes[pair]), false)) {
                float sum[1][1] = {};
                OutlierSummer<Format, 1, 1>().add({p.layout, work.weights, p.tables},
                                                  outlier_list(p, work.first_slot + token), {row},
                                                  sum);
                value = __fadd_rn(value, sum[0][0]);
            }
            *work.output(p, token, row) = value;
        }
    }
}

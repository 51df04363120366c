// GEMV, for so few tokens that reading the weights is all that takes time. A block takes up to four
// of them, with split-K among its warps.
//
// A block's warps take the segments of as many row tiles as fit, and meet in shared memory
// to add them. Small blocks without a pipeline keep every SM full of loads whatever the matrix's
// shape. A block lives for only a few trips to memory, so every dependent load before its first
// weights or after its last shows in the time.
//
// With programmatic dependent launch, the first weights are requested before the activations exist,
// so the memory bus stays busy while the previous kernel finishes.
#pragma once

#include "gemm/gemv_epilogue.cuh"
#include "gemm/gemv_segment.cuh"

// The smallest tiles take more warps to keep as many bytes in flight. Turing has no room for them.
template <class Format>
constexpr bool kTakesMoreWarps = Format::kBits == 2 && !kGrouped<Format> && __CUDA_ARCH__ >= 800;

// Blocks on an SM. Formats that are slow to unpack keep a second round of loads in registers, and
// sm_60 needs more of them for its stand-in for dp4a.
template <class Format>
constexpr int kGemvBlocks = __CUDA_ARCH__ < 610       ? 1
                            : Format::kSlowToUnpack   ? GEMV_BLOCKS - 1
                            : kTakesMoreWarps<Format> ? GEMV_BLOCKS + 1
                                                      : GEMV_BLOCKS;

template <class Format, int Tokens, class Mma>
DEVICE void gemv(const GemmParams& p) {
    constexpr int kPairs = Tokens / 2;
    using Ending = GemvEpilogue<Format, kPairs, Mma::template kOperandFactor<Format>>;
    if (!Format::kSlowToUnpack) {
        pdl_trigger();
    }
    Format::load_tables(p.tables);
    const Work work(p, blockIdx.x, Tokens, 1);
    const GemvPlace at(p, work);
    const uint32_t segment_tiles = p.segment_stages * kStageTiles;
    const uint32_t first = at.segment * segment_tiles;
    const uint32_t end = min(first + segment_tiles, p.layout.col_tiles);
    uint64_t* partials = Ending::clear_partials(at);
    if (at.row_tile < row_tiles(p.layout) && first < end) {
        GemvSegment<Format, kPairs, Mma, GroupPlanes<kPlanes<Format>, Format::kOffsetCols>> segment(
            {p.layout, work.weights}, at.row_tile, first, end, p.read_once);
        segment.prefetch(p.prefetch_bytes);
        // A missing token repeats the last one.
        const uint8_t* group =
            p.activations + group_stage_offset(work.first_group(), 0, p.stages, kPlanes<Format>);
        segment.aim(group, [&](uint32_t token) {
            return work.first_slot % GROUP_TOKENS + min(token, work.tokens - 1);
        });
        Ending::prepare_and_wait(p, work, at);
        segment.run(partials);
    }
    // Blocks that start early pile up on the SMs that have room, which costs when arithmetic binds.
    if (Format::kSlowToUnpack) {
        pdl_trigger();
    }
    Ending::finish(p);
}

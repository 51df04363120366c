// What the two kernels for batches share: the shared-memory stage, and the end of a tile.
#pragma once

#include "tile_sums.cuh"

// A contiguous piece of a stage: where it comes from, where it goes, and how much of it exists.
struct StageCopy {
    const uint8_t* source;
    uint32_t offset;
    uint32_t bytes;
};

// 128 columns of a block's token groups, weights and grouped scales, in that order.
//
// What lies past the matrix's edge is not copied. Stale weights there meet zero activations or feed
// rows that are not stored, and stale activations feed tokens that are not stored.
template <class Format, int Limbs, int RowTiles, int Groups>
struct Stage {
    static constexpr int kGroupBytes = Limbs * kLimbPlaneBytes;
    static constexpr int kCodeBytes = kStageTiles * Format::kTileBytes;
    static constexpr int kScales = kStageTiles * Format::kTileScales;
    static constexpr int kScaleBytes = Format::kGrouped ? kScales * kGroupScaleBytes : 0;
    static constexpr int kCodesOffset = Groups * kGroupBytes;
    static constexpr int kScalesOffset = kCodesOffset + RowTiles * kCodeBytes;
    // The swizzle repeats with the limb plane, so every stage starts on one.
    static constexpr int kBytes =
        ceil_div(kScalesOffset + RowTiles * kScaleBytes, kLimbPlaneBytes) * kLimbPlaneBytes;

    static DEVICE uint32_t row_tile(const Work& work, uint32_t index) {
        return work.row_block * RowTiles + index;
    }

    static DEVICE StageCopy group(const ProductParams& p, const Work& work, uint32_t stage,
                                  uint32_t index) {
        const uint64_t offset = group_stage_offset(work.first_group() + index, stage, p.stages);
        const uint32_t bytes = index < work.groups() ? kGroupBytes : 0;
        return {p.activations + offset, index * kGroupBytes, bytes};
    }

    static DEVICE StageCopy codes(const ProductParams& p, const Work& work, uint32_t stage,
                                  uint32_t index) {
        const uint32_t tile = row_tile(work, index);
        const uint32_t tiles = min(kStageTiles, p.layout.col_tiles - stage * kStageTiles);
        const uint32_t bytes = tile < row_tiles(p.layout) ? tiles * Format::kTileBytes : 0;
        const uint8_t* source = row_tile_codes(p.layout, work.weights, tile);
        return {source + uint64_t{stage} * kCodeBytes, kCodesOffset + index * kCodeBytes, bytes};
    }

    static DEVICE StageCopy scales(const ProductParams& p, const Work& work, uint32_t stage,
                                   uint32_t index) {
        const uint32_t tile = row_tile(work, index);
        const uint32_t count = scale_index(p, stage, kScales - 1) + 1;
        const uint32_t bytes = tile < row_tiles(p.layout) ? count * kGroupScaleBytes : 0;
        const float* source = row_tile_scales(p.layout, work.weights, tile) +
                              (stage * STAGE_COLS >> p.layout.group_shift) * TILE_ROWS;
        return {as<uint8_t>(source), kScalesOffset + index * kScaleBytes, bytes};
    }

    // Which of the stage's copied scales applies to its `part`th exactly summed run of columns.
    static DEVICE uint32_t scale_index(const ProductParams& p, uint32_t stage, uint32_t part) {
        const uint32_t remaining = p.layout.groups - (stage * STAGE_COLS >> p.layout.group_shift);
        return min(part * (STAGE_COLS / kScales) >> p.layout.group_shift, remaining - 1);
    }

    static DEVICE Codes<Format::kBits> read_codes(const uint8_t* base, uint32_t index, int tile) {
        const uint32_t offset = kCodesOffset + index * kCodeBytes + tile * Format::kTileBytes;
        return Codes<Format::kBits>::from_shared(base + offset);
    }

    static DEVICE float2 read_scales(const ProductParams& p, const uint8_t* base, uint32_t stage,
                                     uint32_t index, uint32_t part) {
        const uint32_t offset =
            index * kScaleBytes + scale_index(p, stage, part) * kGroupScaleBytes;
        return as<float2>(base + kScalesOffset + offset)[quad_id()];
    }
};

// Counts a warp's arrival. True for the last of `expected`, which also resets the count.
// One lane's release and acquire cover the whole warp, because of the barriers around them.
DEVICE bool arrives_last(uint32_t* count, uint32_t expected) {
    uint32_t before = 0;
    __syncwarp();
    if (lane_id() == 0) {
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(count), "r"(expected - 1)
                     : "memory");
    }
    __syncwarp();
    return __shfl_sync(kAllLanes, before, 0) == expected - 1;
}

// Writes one row tile's results. `index` is its place among the block's `RowTiles`.
//
// When the columns are split over blocks, each leaves its sums in global memory, and whichever
// finishes last adds them in the order of the splits. No block ever waits for another.
template <class Format, int RowTiles, int BlockGroups, class Sums, int Groups>
DEVICE void finish_row_tile(const ProductParams& p, const Work& work, uint32_t index,
                            const Sums (&sums)[Groups]) {
    constexpr uint32_t kMaxSplits = MAX_SEGMENTS / SPLIT_SEGMENTS;
    const uint32_t row_tile = work.row_block * RowTiles + index;
    if (row_tile >= row_tiles(p.layout)) {
        return;
    }
    const TileWriter<Format> writer(p, work, row_tile);
    float2 peaks[Groups];
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
        peaks[group] = writer.peaks(min(group, work.groups() - 1));
    }
    if (p.splits == 1) {
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            typename TileWriter<Format>::Totals totals;
#pragma unroll
            for (int output = 0; output < kLaneOutputs; ++output) {
                totals[output].add(sums[group].partial(output));
            }
            writer.write(group, peaks[group], totals);
        }
        return;
    }

    const uint32_t meeting = work.tile * RowTiles + index;
    const auto place = [&](uint32_t split, int group, int pair) {
        const uint32_t unit = (meeting * p.splits + split) * BlockGroups + group;
        return as<ulonglong2>(p.partials) + (unit * 2 + pair) * kLanes + lane_id();
    };
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
        if (group < work.groups()) {
            *place(work.split, group, 0) = {sums[group].partial(0), sums[group].partial(1)};
            *place(work.split, group, 1) = {sums[group].partial(2), sums[group].partial(3)};
        }
    }
    if (!arrives_last(p.arrivals + meeting, p.splits)) {
        return;
    }
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
        typename TileWriter<Format>::Totals totals;
#pragma unroll
        for (uint32_t split = 0; split < kMaxSplits; ++split) {
            const bool present = split < p.splits && group < work.groups();
#pragma unroll
            for (int pair = 0; pair < 2; ++pair) {
                const ulonglong2 partials =
                    present ? __ldcg(place(split, group, pair)) : ulonglong2{};
                totals[2 * pair].add(partials.x);
                totals[2 * pair + 1].add(partials.y);
            }
        }
        writer.write(group, peaks[group], totals);
    }
}

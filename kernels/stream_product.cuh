// The product for a few tokens, where reading the weights is all that takes time.
//
// A warp streams one segment of one row tile from global memory straight into MMA operands, against
// one token group. A block's warps take the segments of as many row tiles as fit, and meet once, in
// shared memory, to add them. Small blocks without a pipeline keep every SM full of loads whatever
// the matrix's shape. Activations are small enough to come through L1.
//
// The first weights are requested before the activations exist, so the memory bus stays busy while
// the previous kernel finishes.
#pragma once

#include "integer_mma.cuh"
#include "product.cuh"

// The tiles that a warp loads together: 2 KiB, or 4 KiB of q8.
template <class Format>
constexpr int kBatchTiles = Format::kBits == 2 ? 8 : 4;

template <class Format>
class SegmentReader {
  public:
    static constexpr int kTiles = kBatchTiles<Format>;

    Codes<Format::kBits> codes[kTiles];
    float2 scales[kTiles][Format::kTileScales];

    DEVICE SegmentReader(const ProductParams& p, const Work& work, uint32_t row_tile, uint32_t end)
        : p_(p),
          codes_(row_tile_codes(p.layout, work.weights, row_tile)),
          scales_(as<float2>(row_tile_scales(p.layout, work.weights, row_tile)) + quad_id()),
          end_(end) {}

    // Tiles past the segment's end repeat its last one.
    DEVICE void load(uint32_t first) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
            const uint32_t tile = min(first + i, end_ - 1);
            codes[i] = codes[i].from_global(codes_ + uint64_t{tile} * Format::kTileBytes);
            if constexpr (Format::kGrouped) {
#pragma unroll
                for (int part = 0; part < Format::kTileScales; ++part) {
                    const uint32_t col = tile * TILE_COLS + part * kStepCols;
                    const uint32_t group = min(col >> p_.group_shift, p_.layout.groups - 1);
                    scales[i][part] = __ldg(scales_ + group * (TILE_ROWS / 2));
                }
            }
        }
    }

    DEVICE void prefetch(uint32_t first, uint32_t count) const {
        if (first < end_) {
            const uint32_t tiles = min(count, end_ - first);
            prefetch_to_l2(codes_ + uint64_t{first} * Format::kTileBytes, tiles * Format::kTileBytes);
        }
    }

  private:
    const ProductParams& p_;
    const uint8_t* codes_;
    const float2* scales_;
    uint32_t end_;
};

// Sums tiles `first` to `end` of a row tile.
template <class Format, int Limbs, class Engine>
DEVICE void stream_segment(const ProductParams& p, const Work& work, uint32_t row_tile,
                           uint32_t first, uint32_t end, uint64_t (&partials)[kLaneOutputs]) {
    constexpr int kTiles = kBatchTiles<Format>;
    const uint32_t ahead = p.prefetch_bytes / Format::kTileBytes;
    SegmentReader<Format> reader(p, work, row_tile, end);
    reader.load(first);
    reader.prefetch(first + kTiles, ahead);
    await_earlier_kernels();

    const bool has_token = quad_id() < work.tokens;
    const uint8_t* lines = p.activations + quad_id() * STAGE_COLS + quad_lane() * sizeof(uint4) +
                           group_stage_offset(work.first_group(), first / kStageTiles, p.stages);
    Accumulator<Format, Limbs> sums;
    for (uint32_t tile = first;;) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
            const uint8_t* line =
                lines + i / kStageTiles * kGroupStageBytes + i % kStageTiles * TILE_COLS;
            uint4 b[Limbs] = {};
            if (has_token && tile + i < end) {
#pragma unroll
                for (int limb = 0; limb < Limbs; ++limb) {
                    b[limb] = *as<uint4>(line + limb * kLimbPlaneBytes);
                }
            }
            sums.template add_tile<Engine>(Engine::operands(reader.codes[i]), b, reader.scales[i]);
        }
        tile += kTiles;
        lines += kTiles / kStageTiles * kGroupStageBytes;
        // Moving exact sums to 64 bits this often lets a row have any length.
        constexpr uint32_t kFlushTiles = 1024;
        if (tile >= end || (!Format::kGrouped && (tile - first) % kFlushTiles == 0)) {
#pragma unroll
            for (int output = 0; output < kLaneOutputs; ++output) {
                partials[output] += sums.partial(output);
            }
            sums = {};
        }
        if (tile >= end) {
            return;
        }
        reader.load(tile);
        if (ahead > 0) {
            reader.prefetch(tile + ahead, kTiles);
        }
    }
}

template <class Format, int Limbs, class Engine>
DEVICE void stream_product(const ProductParams& p) {
    __shared__ uint64_t partials[STREAM_WARPS][kLanes][kLaneOutputs];
    let_next_kernel_start();
    const Work work(p, blockIdx.x, GROUP_TOKENS);
    const uint32_t warp = warp_id();
    const uint32_t segment = warp % p.segment_warps;
    const uint32_t row_tile = (work.row_block * STREAM_WARPS + warp) / p.segment_warps;
    const uint32_t segment_tiles = p.segment_stages * kStageTiles;
    const uint32_t first = segment * segment_tiles;
    const uint32_t end = min(first + segment_tiles, p.layout.col_tiles);
    const bool has_rows = row_tile < row_tiles(p.layout);
    const TileWriter<Format> writer(p, work, row_tile);

    uint64_t(&mine)[kLaneOutputs] = partials[warp][lane_id()];
#pragma unroll
    for (int output = 0; output < kLaneOutputs; ++output) {
        mine[output] = 0;
    }
    if (has_rows && first < end) {
        stream_segment<Format, Limbs, Engine>(p, work, row_tile, first, end, mine);
    }
    const bool writes = has_rows && segment == 0;
    const float2 peaks = writes ? writer.peaks(0) : float2{};
    __syncthreads();
    if (writes) {
        typename TileWriter<Format>::Totals totals;
        for (uint32_t other = warp; other < warp + p.segment_warps; ++other) {
#pragma unroll
            for (int output = 0; output < kLaneOutputs; ++output) {
                totals[output].add(partials[other][lane_id()][output]);
            }
        }
        writer.write(0, peaks, totals);
    }
}

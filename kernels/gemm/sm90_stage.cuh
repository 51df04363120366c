// One shared-memory stage of the wgmma GEMM: what is copied into it, and reading it back.
#pragma once

#include "arch/sm90.cuh"
#include "arch/wgmma.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/tile_loader.cuh"

// Equal pieces of a stage that follow each other in shared memory, and where the first comes from.
struct StageCopies {
    const uint8_t* source;
    uint64_t source_stride;
    uint32_t offset;
    uint32_t stride;
    // The pieces that exist, and how much of each does.
    uint32_t count;
    uint32_t bytes;

    DEVICE uint32_t total_bytes() const { return count * bytes; }

    // For one lane. Operands that are the same across the warp make each copy quick to issue.
    DEVICE void start(uint8_t* stage, Barrier& filled, CachePolicy policy) const {
#pragma unroll 4
        for (uint32_t i = 0; i < count; ++i) {
            filled.copy(stage + offset + i * stride, source + i * source_stride, bytes, policy);
        }
    }

    // The same for this block's half of each piece, which goes to both blocks of the cluster.
    DEVICE void multicast_half(uint8_t* stage, Barrier& filled) const {
        const uint32_t half = bytes / CLUSTER_BLOCKS;
        const uint32_t own = cluster_rank() * half;
#pragma unroll 4
        for (uint32_t i = 0; i < count; ++i) {
            filled.multicast(stage + offset + own + i * stride, source + own + i * source_stride,
                             half);
        }
    }
};

// 128 columns of a block's weights, grouped scales, run sums and token groups, in that order.
// It has `Planes` of the activations' `SourcePlanes`.
//
// What lies past the matrix's edge is not copied. Stale weights there meet zero activations or feed
// rows that are not stored, and stale activations feed tokens that are not stored.
template <class Format, int Planes, int SourcePlanes, int Groups>
struct Stage {
    using Loaded = Tile<Format, 2>;
    using Source =
        GroupPlanes<SourcePlanes, SourcePlanes != ROUNDED_PLANES ? Format::kOffsetCols : 0>;

    static constexpr int kGroupBytes = Planes * kLimbPlaneBytes;
    static constexpr int kCodeBytes = kStageTiles * Format::kTileBytes;
    static constexpr int kRecords = Format::kGroupCols >= STAGE_COLS ? 1 : kStageTiles;
    static constexpr int kScaleBytes =
        kGrouped<Format> && !Format::kSharedScale ? kRecords * Format::kRecordBytes : 0;
    static constexpr int kSumsBytes = Source::Sums::kStageBytes;
    static constexpr int kScalesOffset = WGMMA_WARPS * kCodeBytes;
    static constexpr int kSumsOffset = kScalesOffset + WGMMA_WARPS * kScaleBytes;
    static constexpr int kGroupsOffset =
        ceil_div(kSumsOffset + Groups * kSumsBytes, WGMMA_ATOM_BYTES) * WGMMA_ATOM_BYTES;

    const GemmParams& p;
    const Work& work;
    const uint8_t* base;
    // Its number along the row, and the reader's among the block's row tiles.
    uint32_t stage;
    uint32_t row_tile;

    // Tiles of fewer tokens have smaller stages, and so more weights in flight.
    static DEVICE uint32_t bytes(const GemmParams& p) {
        return kGroupsOffset + p.block_tokens / GROUP_TOKENS * kGroupBytes;
    }

    static DEVICE StageCopies planes(const GemmParams& p, const Work& work, uint32_t stage) {
        const uint8_t* source =
            p.activations + group_stage_offset(work.first_group(), stage, p.stages, SourcePlanes);
        const uint64_t stride = group_stage_offset(1, 0, p.stages, SourcePlanes);
        return {source, stride, kGroupsOffset, kGroupBytes, work.groups(), kGroupBytes};
    }

    static DEVICE StageCopies sums(const GemmParams& p, const Work& work, uint32_t stage) {
        const StageCopies groups = planes(p, work, stage);
        return {groups.source + Source::kSumsOffset,
                groups.source_stride,
                kSumsOffset,
                kSumsBytes,
                !kBlockOffsets<Format> || stage % 2 == 1 ? groups.count : 0,
                kSumsBytes};
    }

    static DEVICE StageCopies codes(const GemmParams& p, const Work& work, uint32_t stage) {
        const uint32_t tiles = min(kStageTiles, p.layout.col_tiles - stage * kStageTiles);
        const uint8_t* source =
            Matrix{p.layout, work.weights}.codes(work.first_row_tile(p), Format::kBits);
        return {source + uint64_t{stage} * kCodeBytes,
                codes_offset(p.layout, 1, Format::kBits),
                0,
                kCodeBytes,
                work.row_tiles(p),
                tiles * Format::kTileBytes};
    }

    static DEVICE StageCopies scales(const GemmParams& p, const Work& work, uint32_t stage) {
        const uint32_t first = stage * STAGE_COLS >> Format::group_shift(p.layout);
        const uint32_t records = min(record_index(p, kStageTiles - 1) + 1, p.layout.groups - first);
        const uint8_t* source = Format::records({p.layout, work.weights}, work.first_row_tile(p));
        return {source + first * Format::kRecordBytes,
                uint64_t{p.layout.groups} * Format::kRecordBytes,
                kScalesOffset,
                kScaleBytes,
                work.row_tiles(p),
                records * Format::kRecordBytes};
    }

    // Which of the stage's copied records belongs to one of its tiles.
    static DEVICE uint32_t record_index(const GemmParams& p, uint32_t tile) {
        return tile * TILE_COLS >> Format::group_shift(p.layout);
    }

    DEVICE Codes<Format::kBits> read_codes(int tile) const {
        using LaneCodes = Codes<Format::kBits>;
        const uint32_t offset = row_tile * kCodeBytes + tile * Format::kTileBytes;
        return LaneCodes::read(base + offset + LaneCodes::lane_offset(), PlainLoad{});
    }

    DEVICE bool has_tile(uint32_t tile) const {
        return tile == 0 || stage * kStageTiles + tile < p.layout.col_tiles;
    }

    // Stale halves may not be finite.
    DEVICE Loaded read_tile(int tile) const {
        return {Format::kHalves && !has_tile(tile) ? Codes<Format::kBits>{} : read_codes(tile),
                read_scales(tile)};
    }

    // A tile past the row's end has zeros, since stale ones may not be finite.
    DEVICE TileScales<Format, 2> read_scales(uint32_t tile) const {
        using Scales = TileScales<Format, 2>;
        const uint32_t row = 2 * quad_id();
        const uint32_t col_tile = stage * kStageTiles + tile;
        if constexpr (Format::kSharedScale) {
            // It is too small for a bulk copy.
            const uint32_t own = work.first_row_tile(p) + min(row_tile, work.row_tiles(p) - 1);
            const uint8_t* records = Format::records({p.layout, work.weights}, own);
            return Scales::read(records + stage * Format::kRecordBytes, row, col_tile, ReadOnly{});
        }
        const uint8_t* record = base + kScalesOffset + row_tile * kScaleBytes +
                                record_index(p, tile) * Format::kRecordBytes;
        const bool present = Format::kGroupCols >= STAGE_COLS || has_tile(tile);
        return kGrouped<Format> && present
                   ? Scales::read(record + Scales::row_offset(row), row, col_tile, PlainLoad{})
                   : Scales{};
    }

    DEVICE const uint8_t* groups() const { return base + kGroupsOffset; }
    DEVICE const uint8_t* run_sums(int group) const {
        return base + kSumsOffset + group * kSumsBytes;
    }
};

// What a main loop may do beside `multiply`, for a tile's first `Groups` token groups. `shared` is
// the `kSharedBytes` that it has asked for.
struct Sm90Loop {
    static constexpr int kSharedBytes = 0;

    template <int Groups>
    DEVICE void begin(uint8_t* shared) {}

    template <int Groups, class Sums>
    DEVICE void next_segment(Sums* sums) const {}

    template <int Groups, class Sums>
    DEVICE void finish(Sums* sums) const {}
};

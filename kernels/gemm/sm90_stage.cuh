// One shared-memory stage of the wgmma GEMM: what is copied into it, and reading it back.
#pragma once

#include "arch/wgmma.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/tile_loader.cuh"

// A contiguous piece of a stage: where it comes from, where it goes, and how much of it exists.
struct StageCopy {
    const uint8_t* source;
    uint32_t offset;
    uint32_t bytes;
};

// 128 columns of a block's weights, grouped scales, run sums and token groups, in that order.
// It has `Planes` of the activations' `SourcePlanes`.
//
// What lies past the matrix's edge is not copied. Stale weights there meet zero activations or feed
// rows that are not stored, and stale activations feed tokens that are not stored.
template <class Format, int Planes, int SourcePlanes, int Groups>
struct Stage {
    using Loaded = Tile<Format, 2>;
    using Source = GroupPlanes<SourcePlanes, SourcePlanes == MAX_LIMBS ? Format::kOffsetCols : 0>;

    static constexpr int kGroupBytes = Planes * kLimbPlaneBytes;
    static constexpr int kCodeBytes = kStageTiles * Format::kTileBytes;
    static constexpr int kRecords = Format::kGroupCols >= STAGE_COLS ? 1 : kStageTiles;
    static constexpr int kScaleBytes = kGrouped<Format> ? kRecords * Format::kRecordBytes : 0;
    static constexpr int kSumsBytes = kStageTiles * Source::kSumsTileBytes;
    static constexpr int kScalesOffset = WGMMA_WARPS * kCodeBytes;
    static constexpr int kSumsOffset = kScalesOffset + WGMMA_WARPS * kScaleBytes;
    static constexpr int kGroupsOffset =
        ceil_div(kSumsOffset + Groups * kSumsBytes, kAtomBytes) * kAtomBytes;
    static constexpr int kTokenPieces = kSumsBytes > 0 ? 2 * Groups : Groups;

    const GemmParams& p;
    const uint8_t* base;
    // Its number along the row, and the reader's among the block's row tiles.
    uint32_t stage;
    uint32_t row_tile;

    // Tiles of fewer tokens have smaller stages, and so more weights in flight.
    static DEVICE uint32_t bytes(const GemmParams& p) {
        return kGroupsOffset + p.block_tokens / GROUP_TOKENS * kGroupBytes;
    }

    static DEVICE bool has_row_tile(const GemmParams& p, const Work& work, uint32_t index) {
        return index < p.block_row_tiles && work.first_row_tile(p) + index < row_tiles(p.layout);
    }

    // The planes of each token group, and then the run sums of each.
    static DEVICE StageCopy tokens(const GemmParams& p, const Work& work, uint32_t stage,
                                   uint32_t index) {
        const uint32_t group = index % Groups;
        const uint8_t* source = p.activations + group_stage_offset(work.first_group() + group,
                                                                   stage, p.stages, SourcePlanes);
        const bool present = group < work.groups();
        if (kSumsBytes > 0 && index >= Groups) {
            return {source + Source::kSumsOffset, kSumsOffset + group * kSumsBytes,
                    present ? kSumsBytes : 0u};
        }
        return {source, kGroupsOffset + group * kGroupBytes, present ? kGroupBytes : 0u};
    }

    static DEVICE StageCopy codes(const GemmParams& p, const Work& work, uint32_t stage,
                                  uint32_t index) {
        const uint32_t tile = work.first_row_tile(p) + index;
        const uint32_t tiles = min(kStageTiles, p.layout.col_tiles - stage * kStageTiles);
        const uint32_t bytes = has_row_tile(p, work, index) ? tiles * Format::kTileBytes : 0;
        const uint8_t* source = Matrix{p.layout, work.weights}.codes(tile, Format::kBits);
        return {source + uint64_t{stage} * kCodeBytes, index * kCodeBytes, bytes};
    }

    static DEVICE StageCopy scales(const GemmParams& p, const Work& work, uint32_t stage,
                                   uint32_t index) {
        const uint32_t tile = work.first_row_tile(p) + index;
        const uint32_t first = stage * STAGE_COLS >> Format::group_shift(p.layout);
        const uint32_t count = min(record_index(p, kStageTiles - 1) + 1, p.layout.groups - first);
        const uint32_t bytes = has_row_tile(p, work, index) ? count * Format::kRecordBytes : 0;
        const uint8_t* source = Format::records({p.layout, work.weights}, tile);
        return {source + first * Format::kRecordBytes, kScalesOffset + index * kScaleBytes, bytes};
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

    // A tile past the row's end has zeros for its scales, since stale ones may not be finite.
    DEVICE Loaded read_tile(int tile) const {
        using Scales = TileScales<Format, 2>;
        const uint32_t row = 2 * quad_id();
        const uint32_t col_tile = stage * kStageTiles + tile;
        const uint8_t* record = base + kScalesOffset + row_tile * kScaleBytes +
                                record_index(p, tile) * Format::kRecordBytes;
        const bool present =
            tile == 0 || Format::kGroupCols >= STAGE_COLS || col_tile < p.layout.col_tiles;
        return {read_codes(tile),
                kGrouped<Format> && present
                    ? Scales::read(record + Scales::row_offset(row), row, col_tile, PlainLoad{})
                    : Scales{}};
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

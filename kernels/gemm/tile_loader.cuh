// A tile in registers, and loading it there.
#pragma once

#include "formats/format.cuh"

// A lane's codes of one tile, and the grouped scales of `Rows` of its rows.
template <class Format, int Rows>
struct Tile {
    struct Factors {
        // For each step that a scale follows, and each row.
        float of[Format::kSteps][Rows];
        float offsets[kOffsetRuns<Format> > 0 ? kOffsetRuns<Format> : 1][Rows];
        // With `kBlockOffsets`, the factors of those.
        int minimums[kTileSteps][Rows];
        float minimum_scales[Rows];
    };

    Codes<Format::kBits> codes;
    TileScales<Format, Rows> scales;

    template <class Mma>
    DEVICE auto operands() const {
        return Mma::template operands<Format>(codes, scales.sub_scales());
    }

    // `first_row` is 1 if the lane keeps only the second of its two rows. For a whole warp.
    DEVICE Factors factors(uint32_t first_row = 0) const {
        Factors factors = {};
#pragma unroll
        for (int row = 0; kGrouped<Format> && row < Rows; ++row) {
            const RowScales own =
                scales.of_row(row, Format::sub_scales(codes, scales.sub_scales(), first_row + row));
#pragma unroll
            for (int step = 0; step < Format::kSteps; ++step) {
                factors.of[step][row] =
                    scale_follows<Format>(step) ? Format::scale(own, step) : 0.0f;
            }
            if constexpr (kBlockOffsets<Format>) {
                factors.minimums[0][row] = Format::minimum(own, 0);
                factors.minimums[1][row] = Format::minimum(own, 1);
                factors.minimum_scales[row] = Format::minimum_scale(own);
            }
            if constexpr (Format::kOffsetCols > 0) {
#pragma unroll
                for (int run = 0; run < kOffsetRuns<Format>; ++run) {
                    factors.offsets[run][row] = Format::offset(own, run) * Format::kOperandFactor;
                }
            }
        }
        return factors;
    }
};

// Walks along one row tile, and loads its tiles from global memory straight into registers. Tiles
// are named by how far ahead they lie, so that most addresses are one register plus a constant.
template <class Format, int Rows>
class TileLoader {
    using Loaded = Tile<Format, Rows>;
    using LaneCodes = Codes<Format::kBits>;
    // Whether every tile has a record, so that records advance as codes do.
    static constexpr bool kTileRecords = Format::kGroupCols == TILE_COLS;

  public:
    TileLoader() = default;

    // `row` is the first of the lane's `Rows` within the row tile. Tiles from `end` on are absent.
    DEVICE TileLoader(const Matrix& matrix, uint32_t row_tile, uint32_t row, uint32_t first,
                      uint32_t end)
        : codes_(matrix.codes(row_tile, Format::kBits) + LaneCodes::lane_offset()),
          records_(Format::records(matrix, row_tile) + TileScales<Format, Rows>::row_offset(row)),
          row_(row),
          tile_(0),
          end_(end),
          group_shift_(Format::group_shift(matrix.layout)) {
        advance(first);
    }

    DEVICE void advance(uint32_t tiles) {
        tile_ += tiles;
        codes_ += uint64_t{tiles} * Format::kTileBytes;
        records_ += kTileRecords ? uint64_t{tiles} * Format::kRecordBytes : 0;
    }

    DEVICE int left() const { return end_ - tile_; }
    DEVICE uint32_t tile() const { return tile_; }

    // Promises that a whole record starts here, which lets its tiles share their addresses.
    DEVICE void assume_whole_record() const {
        constexpr int kTiles = Format::kGroupCols / TILE_COLS;
        __builtin_assume(tile_ % kTiles == 0);
        __builtin_assume(left() >= kTiles);
    }

    // Where the codes of a tile start.
    DEVICE const uint8_t* address(int ahead) const {
        return codes_ - LaneCodes::lane_offset() + ahead * Format::kTileBytes;
    }

    // Loads a tile's codes even if it is absent, and so reads whatever follows the row tile.
    DEVICE void load_codes_regardless(Loaded& loaded, int ahead, CachePolicy policy) const {
        loaded.codes = LaneCodes::read(codes_ + ahead * Format::kTileBytes,
                                       [=](auto* at) { return load_past_l1(at, policy); });
    }

    // For a tile of the stage that starts here, which is present and lies in one record.
    DEVICE void load_stage_scales(Loaded& loaded, int tile) const {
        __builtin_assume(tile_ % kStageTiles == 0);
        loaded.scales = TileScales<Format, Rows>::read(record(0), row_, tile_ | tile, ReadOnly{});
    }

    // An absent tile keeps its codes if scales of zero make them nothing.
    DEVICE void load_codes(Loaded& loaded, int ahead, CachePolicy policy) const {
        if (ahead < left()) {
            load_codes_regardless(loaded, ahead, policy);
        } else if (!Format::kHasZeroScale) {
            loaded.codes = {};
        }
    }

    // Those of an absent tile are zeros.
    DEVICE void load_scales(Loaded& loaded, int ahead) const {
        loaded.scales = {};
        if (kGrouped<Format> && ahead < left()) {
            loaded.scales =
                TileScales<Format, Rows>::read(record(ahead), row_, tile_ + ahead, ReadOnly{});
        }
    }

    DEVICE void load(Loaded& loaded, int ahead, CachePolicy policy) const {
        load_codes(loaded, ahead, policy);
        load_scales(loaded, ahead);
    }

    // Asks L2 for a run of tiles and their scales, a line for each lane.
    template <int Tiles>
    DEVICE void prefetch(int ahead) const {
        static_assert(Tiles * Format::kTileBytes <= kLanes * LINE_BYTES);
        const int offset = lane_id() * LINE_BYTES;
        if (offset < min(Tiles, left() - ahead) * Format::kTileBytes) {
            prefetch_line(address(ahead) + offset);
        }
        if constexpr (Format::kSubScaleBits > 0) {
            static_assert(Tiles * TILE_COLS == Format::kGroupCols);
            if (ahead < left() && offset < Format::kRecordBytes) {
                prefetch_line(record(ahead) - TileScales<Format, Rows>::row_offset(row_) + offset);
            }
        } else if (kGrouped<Format> && Format::kRecordBytes > 0 &&
                   static_cast<int>(lane_id()) < min(Tiles, left() - ahead)) {
            prefetch_line(record(ahead + lane_id()));
        }
    }

  private:
    // The lane's first scale in a tile's record.
    DEVICE const uint8_t* record(int ahead) const {
        if constexpr (kTileRecords) {
            return records_ + ahead * Format::kRecordBytes;
        }
        if constexpr (Format::kGroupCols > 0) {
            return records_ + uint64_t{(tile_ + ahead) / (Format::kGroupCols / TILE_COLS)} *
                                  Format::kRecordBytes;
        }
        return records_ +
               uint64_t{(tile_ + ahead) * TILE_COLS >> group_shift_} * Format::kRecordBytes;
    }

    const uint8_t* codes_;
    const uint8_t* records_;
    uint32_t row_;
    uint32_t tile_;
    uint32_t end_;
    uint32_t group_shift_;
};

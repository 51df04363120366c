// The main loop of the GEMVs: a warp streams one segment of one row tile from global memory
// straight into MMA operands.
#pragma once

#include "gemm/gemv_sums.cuh"

template <class Format, int Pairs, class Mma, class Planes>
class GemvSegment {
    // The tiles that a warp loads together. More would cost registers, and so resident warps.
    static constexpr int kTiles = Format::kBits == 16 ? 2 : 4;
    static constexpr bool kSharedPlanes = Planes::kPlaneBytes < kLimbPlaneBytes;
    // Whether a tile's successor is requested as soon as it is unpacked.
    static constexpr bool kRolls = kSharedPlanes ? kGrouped<Format> : Format::kSlowToUnpack;
    // Whether activations too are loaded a round ahead, since too few warps would hide their wait.
    static constexpr bool kHoldsLimbs = kRolls && Pairs == 1 && !kSharedPlanes;
    static_assert((kHoldsLimbs ? 2 : 1) * kTiles <= READ_AHEAD_STAGES * kStageTiles);
    static_assert(!kBlockOffsets<Format> || kTiles * TILE_COLS == kMinimumBlockCols);
    // Exact sums move to 64 bits this often, which lets a row have any length.
    static constexpr uint32_t kFlushTiles = 1024;
    using Sums = GemvSums<Format, Mma, Planes>;

  public:
    GemvSegment() = default;

    // Requests the first weights.
    DEVICE GemvSegment(const Matrix& matrix, uint32_t row_tile, uint32_t first, uint32_t end,
                       bool read_once)
        : source_(matrix, row_tile, lane_row(), first, end), policy_(read_once), first_(first) {
        load_weights();
    }

    // Asks L2 for so many more.
    DEVICE void prefetch(uint32_t bytes) const {
        if (source_.left() > kTiles) {
            const uint32_t remaining = (source_.left() - kTiles) * Format::kTileBytes;
            prefetch_to_l2(source_.address(kTiles), min(remaining, bytes), policy_);
        }
    }

    // `group` is the first stage of a token group, and `token_of` gives a token's place in that.
    template <class TokenOf>
    DEVICE void aim(const uint8_t* group, TokenOf token_of) {
        const uint8_t* stage = group + uint64_t{first_ / kStageTiles} * Planes::kStageBytes;
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            const int line = token_of(2 * pair + quad_id() / 4) * STAGE_COLS + Sums::lane_offset();
            lines_[pair] = stage + line;
            to_sums_[pair] = Planes::kSumsOffset - line +
                             token_of(2 * pair + holds_second()) * sizeof(typename Planes::Sums);
        }
    }

    // Adds the segment to a lane's partial sums, one for each pair.
    DEVICE void run(uint64_t* partials) {
#pragma unroll
        for (int i = 0; kHoldsLimbs && i < kTiles; ++i) {
            limbs_[i] = *as<uint4>(line(0, i));
        }
        for (uint32_t done = kTiles;; done += kTiles) {
            multiply();
            source_.advance(kTiles);
            if (source_.left() <= 0 || (!kGrouped<Format> && done % kFlushTiles == 0)) {
#pragma unroll
                for (int pair = 0; pair < Pairs; ++pair) {
                    sums_[pair].flush(partials[pair]);
                }
            }
            if (source_.left() <= 0) {
                return;
            }
            if (!kRolls) {
                load_weights();
            }
        }
    }

  private:
    // Tiles past the segment's end are zeros, or have zeros for their scales.
    DEVICE void load_weights() {
        if constexpr (Format::kSubScaleBits > 0) {
            source_.assume_whole_record();
        }
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
            tiles_[i].codes = {};
            source_.load(tiles_[i], i, policy_);
        }
    }

    // Loads have no conditions, so that they can all be issued together. Those past the segment's
    // end stay within scratch and meet zero weights.
    DEVICE void multiply() {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
            const auto a = tiles_[i].template operands<Mma>();
            const auto factors = tiles_[i].factors(holds_top());
            if (kRolls) {
                // The next loads start at once, so that they overlap the unpacking of the rest.
                source_.load(tiles_[i], kTiles + i, policy_);
            }
#pragma unroll
            for (int pair = 0; pair < Pairs; ++pair) {
                if constexpr (Format::kHalves) {
                    sums_[pair].add_halves(a, line(pair, i), factors, i < source_.left());
                } else if constexpr (kHoldsLimbs) {
                    sums_[pair].add_limbs(a, limbs_[i], factors, run_sums(pair, i));
                    limbs_[i] = *as<uint4>(line(pair, kTiles + i));
                } else {
                    sums_[pair].add_limbs(a, *as<uint4>(line(pair, i)), factors, run_sums(pair, i));
                }
                if (i == kTiles - 1) {
                    sums_[pair].end_block(factors);
                }
            }
        }
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            lines_[pair] += kTiles / kStageTiles * Planes::kStageBytes;
        }
    }

    // The lane's fragments for the tile that lies `ahead`.
    DEVICE const uint8_t* line(int pair, int ahead) const {
        return lines_[pair] + ahead / kStageTiles * Planes::kStageBytes +
               ahead % kStageTiles * Planes::kTileBytes;
    }

    // Those past the segment's end could read as NaN. Segments of whole records have none.
    DEVICE auto run_sums(int pair, int ahead) const {
        using TileSums = typename Planes::Sums;
        const uint8_t* sums = lines_[pair] + to_sums_[pair] +
                              ahead / kStageTiles * Planes::kStageBytes +
                              ahead % kStageTiles * Planes::kSumsTileBytes;
        return Format::kSubScaleBits > 0 || ahead < source_.left() ? *as<TileSums>(sums)
                                                                   : TileSums{};
    }

    TileLoader<Format, 1> source_;
    CachePolicy policy_;
    uint32_t first_;

    const uint8_t* lines_[Pairs];
    int to_sums_[Pairs];
    uint4 limbs_[kTiles];
    Tile<Format, 1> tiles_[kTiles];
    Sums sums_[Pairs];
};

// The terms of a row's activation outliers, which are summed in f32 and added in the epilogue.
//
// A list is cut into rounds of four, which are dealt to a few chains in turn. Each chain is summed
// from zero, and the chains are added in order. Their count depends on the row's length alone, so a
// kernel may give them to different threads and keep the bits.
//
// The weights are a gather that waits for the list, which makes two trips to memory. So a round is
// loaded before the count of outliers is known.
#pragma once

#include "formats/format.cuh"
#include "gemm/scheduler.cuh"

// The chains for each warp that shares a row tile in the GEMV: one for each lane of a quad. Every
// list has room for a round of each chain, so that can be loaded whatever the count.
constexpr uint32_t kWarpChains = 4;

// A round of a slot's outliers, as they are loaded.
struct OutlierRound {
    // The outliers from its first one on.
    int left;
    uint4 pairs[OUTLIER_ROUND / 2];

    static DEVICE OutlierRound load(const Outlier* list, uint32_t first) {
        const uint4* pairs = as<uint4>(list + OUTLIER_HEADER + first);
        static_assert(OUTLIER_ROUND == 4);
        return {static_cast<int>(list->col - first), {pairs[0], pairs[1]}};
    }

    DEVICE OutlierRound of_lane(uint32_t lane) const {
        const auto word = [&](auto own) { return __shfl_sync(kAllLanes, own, lane); };
        const auto pair = [&](uint4 own) {
            return uint4{word(own.x), word(own.y), word(own.z), word(own.w)};
        };
        return {word(left), {pair(pairs[0]), pair(pairs[1])}};
    }

    // An absent outlier has the first column.
    DEVICE uint32_t col(int place) const {
        return place >= left ? 0 : place % 2 ? pairs[place / 2].z : pairs[place / 2].x;
    }

    DEVICE float value(int place) const {
        return __uint_as_float(place % 2 ? pairs[place / 2].w : pairs[place / 2].y);
    }
};

// Sums outliers for `Rows` rows, which are one or an aligned pair, in each of `Tiles` row tiles.
//
// A gather's time goes with the cache lines that it touches. Trained models have their outliers in
// a few fixed columns, so with `Keeps` a round's weights are kept for the next.
template <class Format, int Tiles, int Rows, bool Keeps = false>
class OutlierSummer {
  public:
    struct Sums {
        float of[Tiles][Rows] = {};
    };

    // `row` is the first within a tile.
    DEVICE OutlierSummer(const Matrix& matrix, uint32_t segment_shift,
                         const uint32_t (&tiles)[Tiles], uint32_t row)
        : matrix_(matrix),
          stride_(kWarpChains * OUTLIER_ROUND << segment_shift),
          row_(row % TILE_ROWS / Rows * Rows) {
        memcpy(tiles_, tiles, sizeof tiles_);
    }

    // Of the chain that starts with `round`, at outlier `first`.
    DEVICE Sums sum_chain(const Outlier* list, uint32_t first, OutlierRound round) {
        Sums sums;
        for (;; round = OutlierRound::load(list, first += stride_)) {
            if (!knows(round)) {
                gather(round);
            }
            each_term([&](int place, int tile, int row) {
                float& sum = sums.of[tile][row];
                const float weight = weights_[place][tile][row];
                sum = place < round.left ? fmaf(weight, round.value(place), sum) : sum;
            });
            if (round.left <= static_cast<int>(stride_)) {
                return sums;
            }
        }
    }

    // Calls `use` with each chain's sums, and whether it is the first. `round` starts the list.
    template <class Use>
    DEVICE void each_chain(const Outlier* list, OutlierRound round, Use use) {
        const uint32_t end = min(static_cast<uint32_t>(round.left), stride_);
#pragma unroll 1
        for (uint32_t first = 0;; round = OutlierRound::load(list, first)) {
            use(sum_chain(list, first, round), first == 0);
            first += OUTLIER_ROUND;
            if (first >= end) {
                return;
            }
        }
    }

    // For a single row.
    DEVICE float sum_list(const Outlier* list) {
        static_assert(Tiles * Rows == 1);
        float sum = 0.0f;
        each_chain(list, OutlierRound::load(list, 0),
                   [&](Sums chain, bool) { sum += chain.of[0][0]; });
        return sum;
    }

  private:
    template <class Use>
    static DEVICE void each_term(Use use) {
#pragma unroll
        for (int i = 0; i < OUTLIER_ROUND * Tiles * Rows; ++i) {
            use(i / Rows / Tiles, i / Rows % Tiles, i % Rows);
        }
    }

    // Whether the weights are those of the round's columns, which it notes.
    DEVICE bool knows(const OutlierRound& round) {
        bool known = Keeps;
#pragma unroll
        for (int place = 0; place < OUTLIER_ROUND; ++place) {
            known &= round.col(place) == cols_[place];
            cols_[place] = round.col(place);
        }
        return known;
    }

    DEVICE void gather(const OutlierRound& round) {
        // In this form the compiler sees that a pair shares its loads, and the tiles their offsets.
        const auto row_of = [&](int tile, int row) {
            return tiles_[tile] * TILE_ROWS | row_ | row;
        };
        typename Format::Raw raw[OUTLIER_ROUND][Tiles][Rows];
        each_term([&](int place, int tile, int row) {
            raw[place][tile][row] = Format::fetch(matrix_, row_of(tile, row), round.col(place));
        });
        each_term([&](int place, int tile, int row) {
            const uint32_t col = round.col(place);
            weights_[place][tile][row] =
                Format::dequant(matrix_, raw[place][tile][row], row_of(tile, row), col, col % 4);
        });
    }

    const Matrix matrix_;
    // From one round of a chain to the next.
    const uint32_t stride_;
    const uint32_t row_;
    uint32_t tiles_[Tiles];
    uint32_t cols_[OUTLIER_ROUND] = {~0u};
    float weights_[OUTLIER_ROUND][Tiles][Rows] = {};
};

// The sums of a tiled GEMM's block, for each of its tokens and pairs of rows.
template <class Format, int RowTiles, int Tokens>
class BlockOutliers {
    static constexpr int kTilePairs = TILE_ROWS / 2;
    static constexpr int kPairs = RowTiles * kTilePairs;
    static constexpr int kRuns = kPairs / kLanes;

  public:
    using Room = float2[Tokens][kPairs];

    // The splits of a tile share a room in scratch instead, after all their partial sums.
    DEVICE BlockOutliers(const GemmParams& p, const Work& work, Room* room)
        : p_(p),
          work_(work),
          room_(p.splits == 1 ? *room
                              : as<Room>(p.partials + p.blocks * Tokens * kPairs * 2)[work.tile]) {}

    // A warp takes a token at a time, with its lanes across the rows. The tile's tokens are shared
    // among `warps` of each split, which have a lane for each. That lane first loads the start of
    // its list, which leaves a token one trip to memory.
    DEVICE void gather(uint32_t warp, uint32_t warps) const {
        const auto token = [&](uint32_t lane) {
            return (lane * warps + warp) * p_.splits + work_.split;
        };
        const auto list = [&](uint32_t lane) {
            return outlier_list(p_, work_.first_slot + token(lane));
        };
        const OutlierRound own = token(lane_id()) < work_.tokens
                                     ? OutlierRound::load(list(lane_id()), 0)
                                     : OutlierRound{};
        uint32_t lanes = __ballot_sync(kAllLanes, own.left > 0);
        if (__builtin_expect(lanes == 0, true)) {
            return;
        }
        uint32_t tiles[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const uint32_t tile = (run * kLanes + lane_id()) / kTilePairs;
            tiles[run] = work_.first_row_tile(p_) + min(tile, work_.row_tiles(p_) - 1);
        }
        OutlierSummer<Format, kRuns, 2, true> summer({p_.layout, work_.weights, p_.tables},
                                                     p_.segment_shift, tiles, 2 * lane_id());
        for (; lanes != 0; lanes &= lanes - 1) {
            const uint32_t lane = __ffs(lanes) - 1;
            summer.each_chain(list(lane), own.of_lane(lane), [&](const auto& chain, bool is_first) {
#pragma unroll
                for (int run = 0; run < kRuns; ++run) {
                    float2& sum = room_[token(lane)][run * kLanes + lane_id()];
                    const float2 before = is_first ? float2{} : sum;
                    sum = {before.x + chain.of[run][0], before.y + chain.of[run][1]};
                }
            });
        }
    }

    // For a lane's two rows of the block's `index`th row tile.
    DEVICE float2 of(uint32_t token, uint32_t index) const {
        return room_[token][index * kTilePairs + quad_id()];
    }

  private:
    const GemmParams& p_;
    const Work& work_;
    Room& room_;
};

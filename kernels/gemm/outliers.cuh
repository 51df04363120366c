// The terms of a row's activation outliers, which are summed in f32 and added in the epilogue.
#pragma once

#include "formats/format.cuh"
#include "gemm/scheduler.cuh"

// A round of a slot's outliers, as they are loaded, and the count of all that it has.
struct OutlierRound {
    uint32_t count;
    uint4 pairs[OUTLIER_ROUND / 2];

    static DEVICE OutlierRound load(const Outlier* list, uint32_t first) {
        const uint4* pairs = as<uint4>(list + OUTLIER_HEADER + first);
        static_assert(OUTLIER_ROUND == 4);
        return {list->col, {pairs[0], pairs[1]}};
    }

    DEVICE OutlierRound of_lane(uint32_t lane) const {
        const auto word = [&](uint32_t own) { return __shfl_sync(kAllLanes, own, lane); };
        const auto pair = [&](uint4 own) {
            return uint4{word(own.x), word(own.y), word(own.z), word(own.w)};
        };
        return {word(count), {pair(pairs[0]), pair(pairs[1])}};
    }
};

// Sums slots' outliers for `Runs` aligned runs of `Rows` rows.
//
// The weights are a gather that waits for the list, which makes two trips to memory. So a round
// takes several outliers, and loads them before it knows how many there are. The gather's time goes
// with the cache lines that it touches. Trained models have their outliers in a few fixed columns,
// so a round's weights are kept for the next slot.
template <class Format, int Runs, int Rows>
class OutlierSummer {
  public:
    // `runs` has a row of each, and `round` is the first of the list.
    DEVICE void add(const Matrix& matrix, const Outlier* list, OutlierRound round,
                    const uint32_t (&runs)[Runs], float (&sums)[Runs][Rows]) {
        const uint32_t count = round.count;
        for (uint32_t first = 0;; round = OutlierRound::load(list, first)) {
            float values[OUTLIER_ROUND];
            bool known = true;
#pragma unroll
            for (int place = 0; place < OUTLIER_ROUND; ++place) {
                const uint4 two = round.pairs[place / 2];
                const uint32_t col = first + place >= count ? 0 : place % 2 ? two.z : two.x;
                values[place] = __uint_as_float(place % 2 ? two.w : two.y);
                known &= col == cols_[place];
                cols_[place] = col;
            }
            if (!known) {
                gather(matrix, runs);
            }
            each_term([&](int place, int run, int row) {
                const float sum = fmaf(weights_[place][run][row], values[place], sums[run][row]);
                sums[run][row] = first + place < count ? sum : sums[run][row];
            });
            first += OUTLIER_ROUND;
            if (first >= count) {
                return;
            }
        }
    }

    DEVICE void add(const Matrix& matrix, const Outlier* list, const uint32_t (&runs)[Runs],
                    float (&sums)[Runs][Rows]) {
        add(matrix, list, OutlierRound::load(list, 0), runs, sums);
    }

  private:
    template <class Use>
    static DEVICE void each_term(Use use) {
#pragma unroll
        for (int i = 0; i < OUTLIER_ROUND * Runs * Rows; ++i) {
            use(i / Rows / Runs, i / Rows % Runs, i % Rows);
        }
    }

    DEVICE void gather(const Matrix& matrix, const uint32_t (&runs)[Runs]) {
        // In this form the compiler sees that neighbouring rows share a load.
        const auto row_of = [&](int run, int row) { return (runs[run] & ~(Rows - 1u)) | row; };
        typename Format::Raw raw[OUTLIER_ROUND][Runs][Rows];
        each_term([&](int place, int run, int row) {
            raw[place][run][row] = Format::fetch(matrix, row_of(run, row), cols_[place]);
        });
        each_term([&](int place, int run, int row) {
            weights_[place][run][row] = Format::dequant(
                matrix, raw[place][run][row], row_of(run, row), cols_[place], cols_[place] % 4);
        });
    }

    uint32_t cols_[OUTLIER_ROUND] = {~0u};
    float weights_[OUTLIER_ROUND][Runs][Rows] = {};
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
        uint32_t lanes = __ballot_sync(kAllLanes, own.count > 0);
        if (__builtin_expect(lanes == 0, true)) {
            return;
        }
        uint32_t rows[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const uint32_t tile =
                min((run * kLanes + lane_id()) / kTilePairs, work_.row_tiles(p_) - 1);
            rows[run] = (work_.first_row_tile(p_) + tile) * TILE_ROWS + lane_id() % kTilePairs * 2;
        }
        OutlierSummer<Format, kRuns, 2> summer;
        for (; lanes != 0; lanes &= lanes - 1) {
            const uint32_t lane = __ffs(lanes) - 1;
            float sums[kRuns][2] = {};
            summer.add({p_.layout, work_.weights, p_.tables}, list(lane), own.of_lane(lane), rows,
                       sums);
#pragma unroll
            for (int run = 0; run < kRuns; ++run) {
                room_[token(lane)][run * kLanes + lane_id()] = {sums[run][0], sums[run][1]};
            }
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

// The outliers' sums of a tiled GEMM's block, for each of its tokens and pairs of rows.
//
// A warp has a lane for each of its tokens, and those load a round of their lists together. It then
// takes a token at a time, with its lanes across the rows. That leaves each one trip to memory.
//
// A gather's time goes with the cache lines that it touches. Trained models have their outliers in
// a few fixed columns, and tokens that agree in those share one gather.
#pragma once

#include "arch/opaque.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/outliers.cuh"
#include "gemm/scheduler.cuh"

template <class Format, int RowTiles, int Tokens>
class BlockOutliers {
    static constexpr int kTilePairs = TILE_ROWS / 2;
    static constexpr int kPairs = RowTiles * kTilePairs;
    static constexpr int kRuns = kPairs / kLanes;
    using Summer = OutlierSummer<Format, kRuns, 2>;
    using Column = typename Summer::Column;

  public:
    using Room = float2[Tokens][kPairs];

    // The splits of a tile share a room in scratch instead, after all their partial sums.
    DEVICE BlockOutliers(const GemmParams& p, const Work& work, Room* room)
        : p_(p),
          work_(work),
          room_(p.splits == 1 ? *room
                              : as<Room>(p.partials + p.blocks * Tokens * kPairs * 2)[work.tile]) {}

    // The tile's tokens are shared among `warps` of each split.
    DEVICE void gather(uint32_t warp, uint32_t warps) const {
        const uint32_t own_lane = late_lane_id();
        const auto token = [&](uint32_t lane) {
            return (lane * warps + warp) * p_.splits + work_.split;
        };
        const Outlier* list = outlier_list(p_, work_.first_slot + token(own_lane));
        const bool present = token(own_lane) < work_.tokens;
        const uint32_t count = present ? list->col : 0;
        OutlierRound own = present ? OutlierRound::load(list, 0) : OutlierRound{};
        uint32_t lanes = __ballot_sync(kAllLanes, count > 0);
        if (__builtin_expect(lanes == 0, true)) {
            return;
        }
        uint32_t tiles[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const uint32_t tile = (run * kLanes + own_lane) / kTilePairs;
            tiles[run] = work_.first_row_tile(p_) + min(tile, work_.row_tiles(p_) - 1);
        }
        const Summer summer({p_.layout, work_.weights, p_.tables}, tiles, 2 * own_lane);
        const Column scales = summer.fetch_row_scales();
#pragma unroll 1
        for (uint32_t first = 0; lanes != 0; lanes = __ballot_sync(kAllLanes, first < count)) {
            sum_rounds(summer, own, lanes, [&](uint32_t lane, const Column& sums) {
                float2* pairs = room_[token(lane)] + own_lane;
                store(pairs, Summer::add_round(first > 0 ? load(pairs) : Column{}, sums, scales));
            });
            first += OUTLIER_ROUND;
            if (first < count) {
                own = OutlierRound::load(list, first);
            }
        }
    }

    // Calls `use` with the number of each of a lane's tokens, and its sums for the lane's two rows
    // of the block's `index`th row tile.
    template <int Groups, class Use>
    DEVICE void each_sum(uint32_t index, const RowScalePair&, Use use) const {
#pragma unroll
        for (int i = 0; i < 2 * Groups; ++i) {
            use(i, room_[lane_token(i)][index * kTilePairs + quad_id()]);
        }
    }

    DEVICE Room& room() const { return room_; }

  private:
    static DEVICE uint32_t first_of(uint32_t lanes) { return __ffs(lanes) - 1; }

    // With the columns of another lane. Its values come later, which saves registers.
    static DEVICE OutlierRound cols_of_lane(OutlierRound own, uint32_t lane) {
#pragma unroll
        for (Outlier& outlier : own.of) {
            outlier.col = __shfl_sync(kAllLanes, outlier.col, lane);
        }
        return own;
    }

    static DEVICE uint32_t lanes_that_differ(const OutlierRound& own, const OutlierRound& round) {
        bool differs = false;
#pragma unroll
        for (int place = 0; place < OUTLIER_ROUND; ++place) {
            differs |= own.of[place].col != round.of[place].col;
        }
        return __ballot_sync(kAllLanes, differs);
    }

    // Calls `use` with each of `lanes` and the sums of its `own` round.
    template <class Use>
    static DEVICE void sum_rounds(const Summer& summer, const OutlierRound& own, uint32_t lanes,
                                  Use use) {
#pragma unroll 1
        do {
            const OutlierRound round = cols_of_lane(own, first_of(lanes));
            typename Summer::Fetched fetched[OUTLIER_ROUND];
            summer.fetch(fetched, round);
            Column weights[OUTLIER_ROUND];
#pragma unroll
            for (int place = 0; place < OUTLIER_ROUND; ++place) {
                weights[place] = summer.dequant(fetched[place], round.of[place].col);
            }
            const uint32_t later = lanes & lanes_that_differ(own, round);
            lanes ^= later;
#pragma unroll 1
            do {
                const uint32_t lane = first_of(lanes);
                Column sums;
#pragma unroll
                for (int place = 0; place < OUTLIER_ROUND; ++place) {
                    sums.add(weights[place], __shfl_sync(kAllLanes, own.of[place].value, lane));
                }
                use(lane, sums);
                lanes &= lanes - 1;
            } while (lanes != 0);
            lanes = later;
        } while (lanes != 0);
    }

    static DEVICE Column load(const float2* pairs) {
        Column sums;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const float2 pair = pairs[run * kLanes];
            sums.of[2 * run] = pair.x;
            sums.of[2 * run + 1] = pair.y;
        }
        return sums;
    }

    static DEVICE void store(float2* pairs, const Column& sums) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            pairs[run * kLanes] = {sums.of[2 * run], sums.of[2 * run + 1]};
        }
    }

    const GemmParams& p_;
    const Work& work_;
    Room& room_;
};

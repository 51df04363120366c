// The epilogue of the GEMV: the sum of the segments, scaling, outliers, and the stores.
//
// The main loop is as fast as it has registers for loads, so all that the epilogue needs waits in
// shared memory. The first warp of each row tile finishes it, a lane for each row and token of a
// pair. That lane also sums a few outliers. For more, the tile's other warps stay and share them.
#pragma once

#include "arch/late_copy.cuh"
#include "gemm/gemv_sums.cuh"
#include "gemm/outliers.cuh"
#include "gemm/scheduler.cuh"

// What a warp of the GEMV takes.
struct GemvPlace {
    uint32_t warp;
    uint32_t segment;
    uint32_t row_tile;

    DEVICE GemvPlace(const GemmParams& p, const Work& work)
        : warp(warp_id()),
          segment(warp & ((1 << p.segment_shift) - 1)),
          row_tile((work.row_block * GEMV_WARPS + warp) >> p.segment_shift) {}
};

template <class Format, int Pairs, int OperandFactor>
class GemvEpilogue {
    static constexpr int kTokens = 2 * Pairs;
    // A lane takes a trip to memory for each round.
    static constexpr uint32_t kMostLaneOutliers = 2 * OUTLIER_ROUND;
    // With more, a lane sums one round for a vec4 of rows.
    static constexpr int kLaneRows = 4;
    static constexpr int kRoundLanes = TILE_ROWS / kLaneRows;
    static constexpr int kWarpRounds = kLanes / kRoundLanes;

  public:
    // Returns the lane's, one for each pair.
    static DEVICE uint64_t* clear_partials(const GemvPlace& at) {
        uint64_t* own = parked().partials[at.warp][lane_id()];
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            own[pair] = 0;
        }
        return own;
    }

    // For the warps that have a segment, which the first always does.
    static DEVICE void prepare_and_wait(const GemmParams& p, const Work& work,
                                        const GemvPlace& at) {
        if (!kGrouped<Format> && at.segment == 0 && lane_id() < TILE_ROWS) {
            const float* scales = as<float>(Matrix{p.layout, work.weights}.records(at.row_tile));
            copy_late(&parked().scales[at.warp][lane_id()], scales + lane_id());
        }
        if (at.warp != 0) {
            return pdl_wait();
        }
        parked().work = work;
        // A missing token repeats the last one.
        constexpr int kListPieces = sizeof(ListStart) / sizeof(uint4);
        const uint32_t slot = work.first_slot + min(lane_id() / kListPieces, work.tokens - 1);
        const uint4* source = as<uint4>(outlier_list(p, slot)) + lane_id() % kListPieces;
        pdl_wait();
        if (lane_id() < kTokens * kListPieces) {
            copy_late(as<uint4>(parked().lists) + lane_id(), source);
        }
    }

    // For the whole block.
    static DEVICE void finish(const GemmParams& p) {
        await_late_copies();
        __syncthreads();
        const Work work = parked().work;
        const GemvPlace at(p, work);
        uint32_t most_outliers = 0;
#pragma unroll
        for (const ListStart& list : parked().lists) {
            most_outliers = max(most_outliers, list.count);
        }
        const bool shares_outliers = most_outliers > kMostLaneOutliers;
        if (at.segment != 0 && !shares_outliers) {
            return;
        }
        const uint32_t row = at.row_tile * TILE_ROWS + lane_row();
        const bool finishes = at.segment == 0 && row < p.layout.rows;
        float values[Pairs] = {};
        if (finishes) {
            add_segments(p, at, values);
        }
        if (__builtin_expect(shares_outliers, false)) {
            share_outliers(p, work, at, values);
        }
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            if (!finishes || token(pair) >= work.tokens) {
                return;
            }
            const ListStart& start = parked().lists[token(pair)];
            if (__builtin_expect(!shares_outliers && start.count > 0, false)) {
                const OutlierSummer<Format, 1, 1> summer({p.layout, work.weights, p.tables},
                                                         {at.row_tile}, lane_row());
                const Outlier* list = outlier_list(p, work.first_slot + token(pair));
                const float sum = summer.sum_list(list, start.count, start.round, row_scale(at));
                values[pair] = with_outliers(values[pair], sum, row_scale(at));
            }
            *work.output(p, token(pair), row) = values[pair];
        }
    }

  private:
    struct ListStart {
        uint32_t count;
        float amax;
        OutlierRound round;
    };
    static_assert(offsetof(ListStart, round) == OUTLIER_HEADER * sizeof(Outlier));

    struct Parked {
        union {
            uint64_t partials[GEMV_WARPS][kLanes][Pairs];
            // Of outliers.
            float round_sums[GEMV_WARPS * kWarpRounds][TILE_ROWS];
        };
        float scales[GEMV_WARPS][TILE_ROWS];
        ListStart lists[kTokens];
        Work work;
    };

    static DEVICE Parked& parked() {
        __shared__ Parked shared;
        return shared;
    }

    static DEVICE uint32_t token(int pair) { return 2 * pair + holds_second(); }

    // For the first warp of a row tile.
    static DEVICE WeightScale row_scale(const GemvPlace& at) {
        return kGrouped<Format> ? 1.0f : parked().scales[at.warp][lane_row()];
    }

    static DEVICE void add_segments(const GemmParams& p, const GemvPlace& at,
                                    float (&values)[Pairs]) {
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            const float sum = sum_segments<kGrouped<Format>>(1 << p.segment_shift, [&](uint32_t i) {
                return parked().partials[at.warp + i][lane_id()][pair];
            });
            const float amax = parked().lists[token(pair)].amax;
            values[pair] = result<OperandFactor>(p.unit, sum, row_scale(at), amax);
        }
    }

    // The warps of a row tile take consecutive rounds, whose sums its first warp then adds. For the
    // whole block.
    static DEVICE void share_outliers(const GemmParams& p, const Work& work, const GemvPlace& at,
                                      float (&values)[Pairs]) {
        using Summer = OutlierSummer<Format, 1, kLaneRows>;
        const uint32_t first_row = lane_id() % kRoundLanes * kLaneRows;
        const uint32_t round = lane_id() / kRoundLanes;
        const uint32_t own = (at.segment * kWarpRounds + round) * OUTLIER_ROUND;
        const uint32_t at_once = kWarpRounds * OUTLIER_ROUND << p.segment_shift;
        const auto round_sums = parked().round_sums + at.warp * kWarpRounds;
        const Summer summer({p.layout, work.weights, p.tables},
                            {min(at.row_tile, row_tiles(p.layout) - 1)}, first_row);
        const WeightScale scale = at.segment == 0 ? row_scale(at) : 1.0f;
        pdl_wait();
#pragma unroll 1
        for (uint32_t listed = 0; listed < work.tokens; ++listed) {
            const uint32_t count = parked().lists[listed].count;
            const Outlier* list = outlier_list(p, work.first_slot + listed);
            float total = 0.0f;
#pragma unroll 1
            for (uint32_t first = 0; first < count; first += at_once) {
                typename Summer::Column sums;
                if (first + own < count) {
                    sums = summer.sum_round(OutlierRound::load(list, first + own));
                }
                __syncthreads();
                *as<float4>(round_sums[round] + first_row) = {sums.of[0], sums.of[1], sums.of[2],
                                                              sums.of[3]};
                __syncthreads();
                const uint32_t summed = at.segment == 0 ? min(count - first, at_once) : 0;
#pragma unroll kWarpRounds
                for (uint32_t i = 0; i < ceil_div(summed, OUTLIER_ROUND); ++i) {
                    total = Summer::add_round(total, round_sums[i][lane_row()], scale);
                }
            }
#pragma unroll
            for (int pair = 0; pair < Pairs; ++pair) {
                if (token(pair) == listed && count > 0) {
                    values[pair] = with_outliers(values[pair], total, scale);
                }
            }
        }
    }
};

// The epilogue of the GEMV: the sum of the segments, scaling, outliers, and the stores.
//
// The main loop is as fast as it has registers for loads, so all that the epilogue needs waits in
// shared memory. The first warp of each row tile finishes it, a lane for each row and token of a
// pair. That lane also sums a few outliers. For more, the tile's other warps stay and share them.
#pragma once

#include "arch/late_copy.cuh"
#include "gemm/gemv_sums.cuh"
#include "gemm/outliers.cuh"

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
        // The first lanes copy the tokens' amaxes, and the next their counts. A missing token
        // repeats the last one.
        const uint32_t token = lane_id() % kTokens;
        const uint32_t slot = work.first_slot + min(token, work.tokens - 1);
        const bool counts = lane_id() >= kTokens;
        const void* source =
            counts ? static_cast<const void*>(outlier_list(p, slot)) : p.amaxes + slot;
        void* target =
            counts ? static_cast<void*>(parked().counts + token) : parked().amaxes + token;
        pdl_wait();
        if (lane_id() < 2 * kTokens) {
            copy_late(target, source);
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
        for (const uint32_t count : parked().counts) {
            most_outliers = max(most_outliers, count);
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
            if (__builtin_expect(!shares_outliers && parked().counts[token(pair)] > 0, false)) {
                OutlierSummer<Format, 1, 1> summer({p.layout, work.weights, p.tables},
                                                   p.segment_shift, {at.row_tile}, lane_row());
                const Outlier* list = outlier_list(p, work.first_slot + token(pair));
                values[pair] = __fadd_rn(values[pair], summer.sum_list(list));
            }
            *work.output(p, token(pair), row) = values[pair];
        }
    }

  private:
    struct alignas(sizeof(float4)) Parked {
        uint64_t partials[GEMV_WARPS][kLanes][Pairs];
        float scales[GEMV_WARPS][TILE_ROWS];
        // Of outliers.
        uint32_t counts[kTokens];
        float amaxes[kTokens];
        Work work;
    };

    static DEVICE Parked& parked() {
        __shared__ Parked shared;
        return shared;
    }

    static DEVICE uint32_t token(int pair) { return 2 * pair + holds_second(); }

    static DEVICE void add_segments(const GemmParams& p, const GemvPlace& at,
                                    float (&values)[Pairs]) {
        Total<kGrouped<Format>> totals[Pairs];
#pragma unroll
        for (uint32_t segment = 0; segment < MAX_SEGMENTS; ++segment) {
            const bool present = segment >> p.segment_shift == 0;
#pragma unroll
            for (int pair = 0; pair < Pairs; ++pair) {
                totals[pair].add_segment(
                    present ? parked().partials[at.warp + segment][lane_id()][pair] : 0);
            }
        }
        const float scale = kGrouped<Format> ? 1.0f : parked().scales[at.warp][lane_row()];
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
            values[pair] = result<OperandFactor>(p.unit, totals[pair].in_top_limbs(), scale,
                                                 parked().amaxes[token(pair)]);
        }
    }

    // Each quad of a row tile's warps takes a pair of rows, and each of its lanes a chain. The
    // chains meet where the partial sums were. For the whole block.
    static DEVICE void share_outliers(const GemmParams& p, const Work& work, const GemvPlace& at,
                                      float (&values)[Pairs]) {
        const auto chains = [](uint32_t warp) { return as<float4>(parked().partials[warp]); };
        const uint32_t first = (kWarpChains * at.segment + quad_lane()) * OUTLIER_ROUND;
        OutlierSummer<Format, 1, 2> summer({p.layout, work.weights, p.tables}, p.segment_shift,
                                           {min(at.row_tile, row_tiles(p.layout) - 1)},
                                           2 * quad_id());
        pdl_wait();
#pragma unroll 1
        for (uint32_t listed = 0; listed < work.tokens; ++listed) {
            if (parked().counts[listed] == 0) {
                continue;
            }
            const Outlier* list = outlier_list(p, work.first_slot + listed);
            const auto own = summer.sum_chain(list, first, OutlierRound::load(list, first));
            __syncthreads();
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                as<float>(chains(at.warp) + 2 * quad_id() + row)[quad_lane()] = own.of[0][row];
            }
            __syncthreads();
            const uint32_t warps = at.segment == 0 ? 1 << p.segment_shift : 0;
            float sum = 0.0f;
#pragma unroll 1
            for (uint32_t other = 0; other < warps; ++other) {
                const float4 four = chains(at.warp + other)[lane_row()];
                sum = sum + four.x + four.y + four.z + four.w;
            }
#pragma unroll
            for (int pair = 0; pair < Pairs; ++pair) {
                values[pair] = token(pair) == listed ? __fadd_rn(values[pair], sum) : values[pair];
            }
        }
    }
};

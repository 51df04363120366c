// The epilogue of the tiled GEMMs: the split-K reduction, scaling, outliers, and the stores.
//
// With split-K, each block leaves its sums in global memory, and whichever finishes last adds them
// in the order of the splits. No split ever waits for another.
#pragma once

#include "gemm/accumulator.cuh"
#include "gemm/block_outliers.cuh"

// Counts a warp's arrival. True for the last of `expected`, which also resets the count.
// One lane's release and acquire cover the whole warp, because of the barriers around them.
DEVICE bool arrives_last(uint32_t* count, uint32_t expected) {
    uint32_t before = 0;
    __syncwarp();
    if (lane_id() == 0) {
        before = count_arrival(count, expected);
    }
    __syncwarp();
    return __shfl_sync(kAllLanes, before, 0) == expected - 1;
}

// Ends one row tile. `index` is its place among the block's, which are at most `RowTiles`.
template <class Format, int RowTiles, int BlockGroups, int OperandFactor, int MostSplits>
class Epilogue {
  public:
    using Outliers = BlockOutliers<Format, RowTiles, BlockGroups * GROUP_TOKENS>;

    // Issues its loads, so that nothing waits for them if it is made before the main loop.
    DEVICE Epilogue(const GemmParams& p, const Work& work, uint32_t index)
        : p_(p), work_(work), index_(index) {
        if (!kGrouped<Format> && index < work.row_tiles(p)) {
            const uint8_t* record = Matrix{p.layout, work.weights}.records(row_tile());
            scales_ = __ldg(as<float2>(record) + quad_id());
        }
        pdl_wait();
#pragma unroll
        for (int i = 0; i < kAmaxPairs; ++i) {
            if (2 * (i * kLanes + lane_id()) < work.tokens) {
                amaxes_[i] = as<float2>(p.amaxes + work.first_slot)[i * kLanes + lane_id()];
            }
        }
    }

    // If any token of the tile has outliers, every warp calls `gather`, while it holds few
    // registers. `outliers` has the `each_sum` of `Outliers`.
    template <class Sums, int Groups, class Gathered, class Gather>
    DEVICE void finish(const Sums (&sums)[Groups], const Gathered& outliers, Gather gather) const {
        const bool present = index_ < work_.row_tiles(p_);
        float totals[Groups][kLaneOutputs] = {};
        if (p_.splits == 1) {
#pragma unroll
            for (int i = 0; i < Groups * kLaneOutputs; ++i) {
                Total<Sums::kFloats> total;
                total.add(sums[i / kLaneOutputs].partial(i % kLaneOutputs));
                totals[i / kLaneOutputs][i % kLaneOutputs] = total.in_top_limbs();
            }
        } else if (present) {
            leave_partials(sums);
        }
        const bool any_outliers = has_any_outliers();
        if (__builtin_expect(any_outliers, false)) {
            gather();
        }
        if (!present || (p_.splits > 1 && !add_splits<Sums>(totals))) {
            return;
        }
        const RowScalePair scales = {scales_.x, scales_.y};
        float2 outputs[2 * Groups];
#pragma unroll
        for (int i = 0; i < 2 * Groups; ++i) {
            outputs[i] = {
                result<OperandFactor>(p_.unit, totals[i / 2][i % 2], scales[0], amax(i)),
                result<OperandFactor>(p_.unit, totals[i / 2][2 + i % 2], scales[1], amax(i))};
        }
        if (any_outliers) {
            outliers.template each_sum<Groups>(index_, scales, [&](int i, float2 sum) {
                const bool listed = has_outliers(amax(i));
                float2& pair = outputs[i];
                pair.x = listed ? with_outliers(pair.x, sum.x, scales[0]) : pair.x;
                pair.y = listed ? with_outliers(pair.y, sum.y, scales[1]) : pair.y;
            });
        }
        store(outputs);
    }

  private:
    static constexpr int kAmaxPairs = ceil_div(BlockGroups * GROUP_TOKENS, 2 * kLanes);

    DEVICE uint32_t row_tile() const { return work_.first_row_tile(p_) + index_; }
    DEVICE uint32_t meeting() const { return work_.tile * RowTiles + index_; }

    // Of a lane's `i`th token. For a whole warp.
    DEVICE float amax(int i) const {
        const float2 pair = amaxes_[i / 2 * GROUP_TOKENS / (2 * kLanes)];
        return __shfl_sync(kAllLanes, i % 2 ? pair.y : pair.x, lane_token(i) / 2 % kLanes);
    }

    DEVICE bool has_any_outliers() const {
        bool any = false;
#pragma unroll
        for (const float2 pair : amaxes_) {
            any |= has_outliers(pair.x) || has_outliers(pair.y);
        }
        return __any_sync(kAllLanes, any);
    }

    // For each split, token group and row of a lane: the sums of its two tokens.
    DEVICE auto* partials() const {
        using Partials = ulonglong2[BlockGroups][2][kLanes];
        return as<Partials>(as<ulonglong2>(p_.partials) + lane_id()) + meeting() * p_.splits;
    }

    template <class Sums, int Groups>
    DEVICE void leave_partials(const Sums (&sums)[Groups]) const {
#pragma unroll
        for (int i = 0; i < 2 * Groups; ++i) {
            if (i / 2 < work_.groups()) {
                *partials()[work_.split][i / 2][i % 2] = {sums[i / 2].partial(i % 2 * 2),
                                                          sums[i / 2].partial(i % 2 * 2 + 1)};
            }
        }
    }

    // True for the split that finishes last, which gets the totals.
    template <class Sums, int Groups>
    DEVICE bool add_splits(float (&totals)[Groups][kLaneOutputs]) const {
        if (!arrives_last(p_.arrivals + meeting(), p_.splits)) {
            return false;
        }
#pragma unroll
        for (int i = 0; i < 2 * Groups; ++i) {
            // An absent group repeats the first, so that no load has a condition of its own.
            const uint32_t group = i / 2 < work_.groups() ? i / 2 : 0;
            Total<Sums::kFloats> pair[2];
#pragma unroll
            for (uint32_t split = 0; split < MostSplits; ++split) {
                const ulonglong2 two = split < 2 || split < p_.splits
                                           ? __ldcg(partials()[split][group][i % 2])
                                           : ulonglong2{};
                pair[0].add(two.x);
                pair[1].add(two.y);
            }
            totals[i / 2][i % 2 * 2] = pair[0].in_top_limbs();
            totals[i / 2][i % 2 * 2 + 1] = pair[1].in_top_limbs();
        }
        return true;
    }

    template <int Count>
    DEVICE void store(const float2 (&outputs)[Count]) const {
        const uint32_t row = row_tile() * TILE_ROWS + 2 * quad_id();
        float* first = work_.output(p_, lane_token(0), row);
        const int tokens_left = row < p_.layout.rows ? work_.tokens - lane_token(0) : 0;
        const auto each_token = [&](auto use) {
#pragma unroll
            for (int i = 0; i < Count; ++i) {
                const int offset = i / 2 * GROUP_TOKENS + i % 2;
                if (offset < tokens_left) {
                    use(first + uint64_t{p_.layout.rows} * offset, outputs[i]);
                }
            }
        };
        if (p_.layout.rows % 2 == 0 && is_aligned<float2>(p_.output)) {
            return each_token([](float* target, float2 pair) { store_pair(target, pair); });
        }
        each_token([&](float* target, float2 pair) {
            target[0] = pair.x;
            if (row + 1 < p_.layout.rows) {
                target[1] = pair.y;
            }
        });
    }

    const GemmParams& p_;
    const Work& work_;
    uint32_t index_;
    float2 scales_ = {1.0f, 1.0f};
    // Of tokens `2 * lane` and the next, in each 64.
    float2 amaxes_[kAmaxPairs] = {};
};

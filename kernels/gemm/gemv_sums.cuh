// The arithmetic of the GEMVs: a warp's sums for one row tile and a pair of tokens.
//
// The eight columns of an MMA hold two tokens as (middle, low, top, top) limbs, so one load brings
// all that a tile needs for the pair. Neighbouring lanes then hold the lower and the top sums of
// the same two rows, and trade so that each finishes one row. For f16 operands the columns are
// (high, low, high, low) halves, and each lane has both sums of its row already.
#pragma once

#include "gemm/mma.cuh"
#include "gemm/partial_sums.cuh"
#include "gemm/tile_loader.cuh"

// A lane's output is row `2 * quad + holds_top` of the tile, for token `quad_lane / 2` of a pair.
DEVICE bool holds_top() { return lane_id() % 2; }
DEVICE uint32_t lane_row() { return 2 * quad_id() + holds_top(); }

// What a run's sums of top and of low limbs start from. Together that is zero. Digits have the bits
// of limbs only if `group_sum` rounds once, for which `lower` must lie within 2^24 codes of zero.
// With large runs it would reach from 2^16 less than that below, to 2^16 more above.
template <class Format>
constexpr int kTopStart = Format::kLargeRuns ? Format::kOperandFactor : 0;

template <class Format>
constexpr int kLowStart = -kTopLimbWeight*(kTopStart<Format>);

template <class Sum>
struct RowSums {
    Sum top;
    Sum lower;

    DEVICE explicit RowSums(const int (&c)[4]) {
        const int even_weight = holds_top() ? 0 : 256;
        const Sum first = Sum{c[0]} * even_weight + c[1];
        const Sum second = Sum{c[2]} * even_weight + c[3];
        const Sum received = __shfl_xor_sync(kAllLanes, holds_top() ? first : second, 1);
        top = holds_top() ? second : received;
        lower = holds_top() ? received : first;
    }
};

// Whether the lane's outputs are those of the second token.
DEVICE bool holds_second() { return quad_lane() >= 2; }

template <class Format, class Mma, class Planes>
class GemvSums {
  public:
    using Factors = typename Tile<Format, 1>::Factors;
    using TileSums = typename Planes::Sums;

    // From the first plane of a token's tile to the lane's fragments.
    static DEVICE uint32_t lane_offset() {
        const uint32_t column = quad_id() % 4;
        const uint32_t limb = column < 2 ? column + 1 : 0;
        const uint32_t plane = Format::kHalves ? column % 2 * 2 : limb;
        return plane * Planes::kPlaneBytes + quad_lane() * sizeof(uint4);
    }

    DEVICE void add_limbs(const Fragments<Format::kSteps>& a, uint4 b, const Factors& factors,
                          TileSums run_sums) {
        int group[4];
        start_run(group);
#pragma unroll
        for (int step = 0; step < Format::kSteps; ++step) {
            Mma::multiply(kGrouped<Format> ? group : exact_, a.step[step], step, b);
            if (scale_follows<Format>(step)) {
                const RowSums<int> sums(group);
                scaled_ = add_group(scaled_, sums.top, sums.lower, factors.of[step][0]);
                start_run(group);
            }
        }
        scaled_ = add_run_sums(scaled_, run_sums, factors.offsets, 0);
        add_minimums(factors, run_sums);
    }

    // After the last tile of a record, whose `factors` these are.
    DEVICE void end_block(const Factors& factors) {
        if constexpr (kBlockOffsets<Format>) {
            scaled_ = fmaf(static_cast<float>(minimums_) * kTopLimbUnit, factors.minimum_scales[0],
                           scaled_);
            minimums_ = 0;
        }
    }

    // A single token leaves the second's columns free. They take the second half of a round of
    // tiles, so that one instruction scales two groups. `a_of` gives a tile's operands, and `b_of`
    // its limbs in the columns of its half and zeros in the others. `factors_of` and `sums_of` are
    // for a tile of the lane's own half.
    template <int Tiles, class A, class B, class FactorsOf, class SumsOf>
    DEVICE void add_round(A a_of, B b_of, FactorsOf factors_of, SumsOf sums_of) {
        constexpr int kHalf = Tiles / 2;
        float values[kHalf][Format::kSteps];
        Factors factors[kHalf];
        TileSums run_sums[kHalf];
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
            const Fragments<Format::kSteps> a[2] = {a_of(i), a_of(kHalf + i)};
            const uint4 b[2] = {b_of(i), b_of(kHalf + i)};
            factors[i] = factors_of(i);
            run_sums[i] = sums_of(i);
            add_minimums(factors[i], run_sums[i]);
            int group[4];
            start_run(group);
#pragma unroll
            for (int step = 0; step < Format::kSteps; ++step) {
                Mma::multiply(group, a[0].step[step], step, b[0]);
                Mma::multiply(group, a[1].step[step], step, b[1]);
                if (scale_follows<Format>(step)) {
                    const RowSums<int> sums(group);
                    values[i][step] = group_sum(sums.top, sums.lower);
                    start_run(group);
                }
            }
        }
        // The halves take turns, which keeps the order of the additions.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int i = 0; i < kHalf * Format::kSteps; ++i) {
                const int tile = i / Format::kSteps;
                const int step = i % Format::kSteps;
                if (scale_follows<Format>(step)) {
                    scaled_ = fmaf(values[tile][step], factors[tile].of[step][0], scaled_);
                }
                if (step == Format::kSteps - 1) {
                    scaled_ = add_run_sums(scaled_, run_sums[tile], factors[tile].offsets, 0);
                }
            }
            scaled_ = __shfl_sync(kAllLanes, scaled_, 2 * half + holds_top(), 4);
        }
        if constexpr (kBlockOffsets<Format>) {
            static_assert(Tiles * TILE_COLS == kMinimumBlockCols);
            minimums_ += __shfl_xor_sync(kAllLanes, minimums_, 2);
            end_block(factors[0]);
        }
    }

    // What lies past the segment's end could read as NaN, which zero weights would not stop.
    DEVICE void add_halves(const HalfFragments& a, const uint8_t* line, const Factors& factors,
                           bool present) {
        const uint4 b[2] = {*as<uint4>(line), *as<uint4>(line + Planes::kPlaneBytes)};
        float c[4] = {};
        Mma::multiply(c, a, b);
        const float high = holds_top() ? c[2] : c[0];
        const float low = holds_top() ? c[3] : c[1];
        scaled_ = present ? add_group(scaled_, high, low, factors.of[1][0]) : scaled_;
    }

    // Brings the lane's partial sum up to date.
    DEVICE void flush(uint64_t& partial) {
        if constexpr (kGrouped<Format>) {
            partial = __float_as_uint(scaled_);
        } else {
            const RowSums<long long> sums(exact_);
            partial += sums.top * kTopLimbWeight + sums.lower;
            exact_[0] = exact_[1] = exact_[2] = exact_[3] = 0;
        }
    }

  private:
    static DEVICE void start_run(int (&c)[4]) {
        c[0] = c[2] = 0;
        c[1] = c[3] = holds_top() ? kTopStart<Format> : kLowStart<Format>;
    }

    DEVICE void add_minimums(const Factors& factors, TileSums run_sums) {
        if constexpr (kBlockOffsets<Format>) {
#pragma unroll
            for (int step = 0; step < kTileSteps; ++step) {
                minimums_ += static_cast<long long>(factors.minimums[step][0]) * run_sums.of[step];
            }
        }
    }

    int exact_[4] = {};
    long long minimums_ = 0;
    float scaled_ = 0.0f;
};

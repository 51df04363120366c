// The arithmetic that every GEMM and GEMV kernel shares.
//
// Why a row has the same bits in every kernel, batch and tier:
// - With one scale per row, the sum is an exact integer whatever its segments, and is rounded once.
// - With grouped scales, each 32 or 64 columns are summed exactly and then added in f32, in column
//   order within a segment. Segments are added in order too, and depend only on the row's length.
//   A tile's offsets follow its scales. Integer minimums times their run sums are summed exactly
//   instead, over a block, and follow its last tile as one term.
// - f16 operands are grouped in the same way. Their 64 columns are one fixed chain of f16 MMAs.
#pragma once

#include "gemm/activations.cuh"

// A partial sum travels as 64 bits: an exact integer, or the floats of two consecutive segments.
template <bool Grouped>
struct Total;

template <>
struct Total<false> {
    int64_t sum = 0;

    DEVICE void add(uint64_t partial) { sum += static_cast<int64_t>(partial); }
    DEVICE void add_segment(uint64_t partial) { add(partial); }
    DEVICE float in_top_limbs() const { return static_cast<float>(sum) * kTopLimbUnit; }
};

template <>
struct Total<true> {
    float sum = 0.0f;

    DEVICE void add(uint64_t partial) {
        add_segment(partial);
        add_segment(partial >> 32);
    }

    // For a partial sum of one segment.
    DEVICE void add_segment(uint64_t partial) {
        sum += __uint_as_float(static_cast<uint32_t>(partial));
    }

    DEVICE float in_top_limbs() const { return sum; }
};

// In top limbs. `partial` gives the sum of each of the first `count`.
template <bool Grouped, class Partial>
DEVICE float sum_segments(uint32_t count, Partial partial) {
    Total<Grouped> total;
#pragma unroll
    for (uint32_t segment = 0; segment < MAX_SEGMENTS; ++segment) {
        total.add_segment(segment < count ? partial(segment) : 0);
    }
    return total.in_top_limbs();
}

// The exact sums of one scaled run of columns. `lower` joins the middle and the low limb.
DEVICE float group_sum(int top, int lower) {
    return fmaf(static_cast<float>(lower), kTopLimbUnit, static_cast<float>(top));
}

DEVICE float add_group(float sum, int top, int lower, float scale) {
    return fmaf(group_sum(top, lower), scale, sum);
}

// The same for the sums of an activation's high and low halves.
DEVICE float add_group(float sum, float high, float low, float scale) {
    return fmaf(high + low, scale, sum);
}

// Adds a tile's offsets of one row, times a token's run sums.
template <int Cols, class Offsets>
DEVICE float add_run_sums(float sum, const RunSums<Cols>& sums, const Offsets& offsets, int row) {
    if constexpr (Cols > 0 && Cols != kMinimumBlockCols) {
#pragma unroll
        for (int run = 0; run < TILE_COLS / Cols; ++run) {
            sum = fmaf(sums.of[run], offsets[run][row], sum);
        }
    }
    return sum;
}

// A row's scale as two factors. One near either end of the f32 range leaves a power of two for the
// very end, so that no product on the way overflows or vanishes. Grouped formats have a scale of 1.
struct WeightScale {
    float moderate;
    float rest;

    DEVICE WeightScale(float scale) {
        constexpr float kExtreme = 0x1p90f;
        constexpr float kShift = 0x1p40f;
        const bool huge = fabsf(scale) > kExtreme;
        const bool tiny = fabsf(scale) < 1 / kExtreme;
        moderate = scale * (huge ? 1 / kShift : tiny ? kShift : 1.0f);
        rest = huge ? kShift : tiny ? 1 / kShift : 1.0f;
    }
};

// The amax comes late, since it too may lie near either end of the range.
template <int OperandFactor>
DEVICE float result(float unit, float in_top_limbs, WeightScale scale, float amax) {
    const float product = in_top_limbs * (unit / OperandFactor) * scale.moderate;
    return __fmul_rn(__fmul_rn(product, fabsf(amax)), scale.rest);
}

// `outliers` is the total of their rounds.
DEVICE float with_outliers(float result, float outliers, WeightScale scale) {
    return fmaf(outliers, scale.rest, result);
}

// Finds a row's activation outliers.
//
// Limbs keep 24 bits of a row's amax, so a few huge values would leave the others none. Enough
// values must therefore lie near the amax, which is within a factor of 64. What is left above it
// are the outliers. They are zero in the limbs and go into a list, whose terms the GEMM adds in
// f32.
//
// The choice, and the order of the list, depend on the row alone, so batches do not change a bit.
// src/backend/cpu/quantize.rs is the same rule in plain Rust.
#pragma once

#include "gemm/input_row.cuh"

constexpr uint32_t kNearBits = 6;
// If at most this many vec4s hold near values, those all leave, without a count of the others.
constexpr uint32_t kFewVec4s = OUTLIER_COUNT / 4;

// How many values must be near. Sparse rows ask for fewer, or they would be all outliers.
DEVICE uint32_t required_values(uint32_t cols, uint32_t nonzero) {
    return min(nonzero, OUTLIER_COUNT + min(cols / OUTLIER_SHARE, nonzero / 2) + 1);
}

// The least magnitude that is near `amax`, which is never zero.
DEVICE uint32_t least_near(uint32_t amax) {
    return max(static_cast<int>(amax - (kNearBits << kMantissaBits)), 1);
}

// The thread's vec4s that hold a value near `amax`.
template <class Row>
DEVICE uint32_t count_near_vec4s(uint32_t amax, Row& row) {
    const uint32_t near = least_near(amax);
    uint32_t count = 0;
    row.each_vec4([&](int, uint32_t, float4, uint32_t magnitude) { count += magnitude >= near; });
    return count;
}

// Floats compare without a mask for their sign, and add up on another pipe than integers.
template <class Row>
DEVICE uint32_t count_values_from(uint32_t lowest, Row& row) {
    float4 counts = {};
    const auto reaches = [&](float value) {
        return fabsf(value) >= __uint_as_float(lowest) ? 1.0f : 0.0f;
    };
    row.each_vec4([&](int, uint32_t, float4 vec4, uint32_t) {
        add_scaled(counts, each_of(vec4, reaches), 1.0f);
    });
    return __float2int_rn((counts.x + counts.y) + (counts.z + counts.w));
}

template <class Row>
DEVICE uint32_t largest_below(uint32_t limit, Row& row, BlockReducer& block) {
    uint32_t largest = 0;
    row.each_vec4([&](int, uint32_t, float4 vec4, uint32_t magnitude) {
        if (__any_sync(kAllLanes, magnitude >= limit)) {
            magnitude = magnitude_bits(without(vec4, limit));
        }
        largest = max(largest, magnitude);
    });
    return block.largest(largest);
}

// A bound on the amax, from the largest power of two that the required values all reach. The search
// gallops down from one that would leave `amax` as it is, and then bisects. A histogram would cost
// the fused GEMV registers.
template <class Row>
DEVICE uint32_t highest_amax(uint32_t amax, Row& row, BlockReducer& block) {
    const uint32_t required = required_values(row.cols(), block.sum(count_values_from(1, row)));
    // Exponents: one that they reach, and one that they do not or need not.
    uint32_t low = 0;
    uint32_t high = (least_near(amax) >> kMantissaBits) + 2;
#pragma unroll 1
    for (uint32_t step = 1; high - low > 1; step *= 2) {
        const uint32_t tried = high - min(step, (high - low) / 2);
        const bool reached = block.sum(count_values_from(tried << kMantissaBits, row)) >= required;
        low = reached ? tried : low;
        high = reached ? high : tried;
    }
    return (low + kNearBits) << kMantissaBits;
}

// `near_vec4s` is the row's count for `amax`. It nearly always settles the matter, with a quarter
// of the work of counting values. Both cases share a `largest_below`, since a second copy of it
// makes the fused GEMV spill.
template <class Row>
DEVICE uint32_t amax_without_outliers(uint32_t amax, uint32_t near_vec4s, Row& row,
                                      BlockReducer& block) {
    while (__builtin_expect(near_vec4s < required_values(row.cols(), row.cols()), false)) {
        const bool few = near_vec4s <= kFewVec4s;
        const uint32_t limit =
            __builtin_expect(few, true) ? least_near(amax) : highest_amax(amax, row, block) + 1;
        const uint32_t next = limit > amax ? 0 : largest_below(limit, row, block);
        if (next == 0) {
            return amax;
        }
        if (!few) {
            return next;
        }
        amax = next;
        near_vec4s = block.sum(count_near_vec4s(amax, row));
    }
    return amax;
}

// Lists a line's magnitudes above `amax`, times `factor`, and returns their count. For a whole
// warp.
DEVICE uint32_t list_line(Outlier* list, uint32_t amax, float factor, uint32_t col, float4 vec4) {
    const uint32_t earlier_lanes = (1u << lane_id()) - 1;
    uint32_t index = 0;
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t lanes = __ballot_sync(kAllLanes, magnitude_bits(place_of(vec4, i)) > amax);
        index += __popc(lanes & earlier_lanes);
        count += __popc(lanes);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        // One store, and no branch.
        const uint2 outlier = {col + i, __float_as_uint(place_of(vec4, i) * factor)};
        const bool leaves = magnitude_bits(place_of(vec4, i)) > amax;
        if (leaves) {
            as<uint2>(list)[index] = outlier;
        }
        index += leaves;
    }
    return count;
}

// Lists the magnitudes above `amax` in the order of their columns, and returns their count.
template <class Row>
DEVICE uint32_t list_outliers(Outlier* list, uint32_t amax, Row& row, BlockReducer& block) {
    uint32_t listed = 0;
    row.each_round([&](const auto& round) {
        uint32_t total;
        const uint32_t own = count_values_from(amax + 1, round);
        uint32_t index = OUTLIER_HEADER + listed + block.prefix_sum(own, total);
        if (__any_sync(kAllLanes, own > 0)) {
            const float factor = row.norm_factor();
            round.each_vec4([&](int, uint32_t col, float4 vec4, uint32_t magnitude) {
                if (__any_sync(kAllLanes, magnitude > amax)) {
                    index += list_line(list + index, amax, factor, col, vec4);
                }
            });
        }
        listed += total;
    });
    return listed;
}

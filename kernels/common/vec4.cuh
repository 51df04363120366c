// Arithmetic on vec4s, which are four neighbouring floats, and loading and storing them.
#pragma once

#include "common/common.cuh"

// `apply` on each place of two vec4s.
template <class Apply>
DEVICE float4 zip_vec4(float4 a, float4 b, Apply apply) {
    return {apply(a.x, b.x), apply(a.y, b.y), apply(a.z, b.z), apply(a.w, b.w)};
}

// Rounded, and so never fused with a later addition.
DEVICE float4 times(float4 a, float4 b) {
    return zip_vec4(a, b, [](float first, float second) { return __fmul_rn(first, second); });
}

DEVICE float max_magnitude(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

// `sum + a . b` as one chain, so that every kernel that uses it rounds alike.
DEVICE float add_dot(float sum, float4 a, float4 b) {
    sum = fmaf(a.x, b.x, sum);
    sum = fmaf(a.y, b.y, sum);
    sum = fmaf(a.z, b.z, sum);
    return fmaf(a.w, b.w, sum);
}

DEVICE void add_scaled(float4& sums, float4 values, float factor) {
    sums.x = fmaf(values.x, factor, sums.x);
    sums.y = fmaf(values.y, factor, sums.y);
    sums.z = fmaf(values.z, factor, sums.z);
    sums.w = fmaf(values.w, factor, sums.w);
}

// Floats `col` to `col + 3` of a row of `cols`, with zeros past its end. `whole` promises that the
// row is aligned and made of whole float4s.
DEVICE float4 load_vec4(const float* row, uint32_t col, uint32_t cols, bool whole) {
    float4 vec4 = {};
    if (whole) {
        return col < cols ? *as<float4>(row + col) : vec4;
    }
    vec4.x = col + 0 < cols ? row[col + 0] : 0.0f;
    vec4.y = col + 1 < cols ? row[col + 1] : 0.0f;
    vec4.z = col + 2 < cols ? row[col + 2] : 0.0f;
    vec4.w = col + 3 < cols ? row[col + 3] : 0.0f;
    return vec4;
}

// The same for a row of which nothing is promised.
DEVICE float4 load_vec4(const float* row, uint32_t col, uint32_t cols) {
    return load_vec4(row, col, cols, col + 4 <= cols && is_aligned<float4>(row + col));
}

// Stores what of `vec4` lies within a row of `cols`, from `col` on.
DEVICE void store_vec4(float* row, uint32_t col, uint32_t cols, float4 vec4) {
    if (col + 4 <= cols && is_aligned<float4>(row + col)) {
        *as<float4>(row + col) = vec4;
        return;
    }
    const float values[4] = {vec4.x, vec4.y, vec4.z, vec4.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (col + i < cols) {
            row[col + i] = values[i];
        }
    }
}

template <class Apply>
DEVICE float4 each_of(float4 vec4, Apply apply) {
    return {apply(vec4.x), apply(vec4.y), apply(vec4.z), apply(vec4.w)};
}

// `place` must be known at compile time, or this is a chain of selects.
DEVICE float place_of(float4 vec4, int place) {
    return place == 0 ? vec4.x : place == 1 ? vec4.y : place == 2 ? vec4.z : vec4.w;
}

// The arguments of `load_vec4`.
struct Vec4Place {
    const float* row;
    uint32_t col;
    uint32_t cols;
};

// Loads vec4 `i` from `locate(i)`. With one branch for all, the loads are issued back to back.
template <int Count, class Locate>
DEVICE void load_vec4s(float4 (&vec4s)[Count], bool whole, Locate locate) {
    const auto load = [&](bool as_vectors) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            const Vec4Place place = locate(i);
            vec4s[i] = load_vec4(place.row, place.col, place.cols, as_vectors);
        }
    };
    if (whole) {
        load(true);
    } else {
        load(false);
    }
}

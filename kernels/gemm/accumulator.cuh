// The accumulators of the tiled GEMMs.
//
// The unit of work is a row tile times a token group, with one MMA for each limb. A lane holds four
// of its outputs: tokens 0 and 1 of its first row, and then those of its second.
#pragma once

#include "gemm/partial_sums.cuh"
#include "gemm/tile_loader.cuh"

constexpr int kLaneOutputs = 4;

// A lane's `i`th token in its block.
DEVICE uint32_t lane_token(int i) { return i / 2 * GROUP_TOKENS + 2 * quad_lane() + i % 2; }

// Those of a lane's two rows.
using RowScalePair = WeightScale[2];

// The grouped scales of a tile for a lane's two rows.
template <class Format>
using RowFactors = typename Tile<Format, 2>::Factors;

// The sum of one limb, or zero for a limb that is left out.
template <int Limbs>
DEVICE int limb_sum(const int (&sums)[Limbs][kLaneOutputs], int limb, int output) {
    return limb < Limbs ? sums[limb][output] : 0;
}

// Saves a conversion where a run's sum is exact until it is rounded once, however its limbs are
// joined. The low limb's sum starts from the bits of a float whose last place is that limb's unit,
// and so is a float. The middle one starts from as much less.
struct FloatStart {
    static constexpr int kBits = 0x43400000;
    static constexpr int kLowLimbs = 3 << 22;

    static DEVICE int of_limb(int limb) {
        return limb == 0 ? 0 : limb == 1 ? -kLowLimbs / 256 : kBits;
    }

    static DEVICE float sum(int top, int middle, int low) {
        return fmaf(static_cast<float>(top * 256 + middle), 1.0f / 256, __int_as_float(low));
    }
};

template <class Format, int Limbs, bool Grouped = kGrouped<Format>>
struct Accumulator;

// Good for 131,071 columns, after which the 32-bit sums could overflow.
template <class Format, int Limbs>
struct Accumulator<Format, Limbs, false> {
    static constexpr bool kFloats = false;

    int limb[Limbs][kLaneOutputs] = {};

    template <class Mma>
    DEVICE void add_tile(const Fragments<Format::kSteps>& a, const uint4 (&b)[Limbs],
                         const RowFactors<Format>&) {
#pragma unroll
        for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
            for (int index = 0; index < Limbs; ++index) {
                Mma::multiply(limb[index], a.step[step], step, b[index]);
            }
        }
    }

    DEVICE void next_segment() {}

    DEVICE uint64_t partial(int output) const {
        return int64_t{limb_sum(limb, 0, output)} * kTopLimbWeight +
               int64_t{limb_sum(limb, 1, output)} * 256 + limb_sum(limb, 2, output);
    }
};

template <class Format, int Limbs>
struct Accumulator<Format, Limbs, true> {
    static constexpr bool kFloats = true;

    float earlier[kLaneOutputs] = {};
    float segment[kLaneOutputs] = {};

    // `scales` are those of the lane's two rows.
    template <bool LowAsFloat = false>
    DEVICE void add_scaled(const int (&sums)[Limbs][kLaneOutputs], const float (&scales)[2]) {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            const int top = limb_sum(sums, 0, output);
            const int middle = limb_sum(sums, 1, output);
            const int low = limb_sum(sums, 2, output);
            const float sum =
                LowAsFloat ? FloatStart::sum(top, middle, low) : group_sum(top, middle * 256 + low);
            segment[output] = fmaf(sum, scales[output / 2], segment[output]);
        }
    }

    // The same for the sums of high and of low halves or digits.
    DEVICE void add_scaled(const float (&sums)[2][kLaneOutputs], const float (&scales)[2]) {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            segment[output] =
                add_group(segment[output], sums[0][output], sums[1][output], scales[output / 2]);
        }
    }

    // `group_sums` are the token group's run sums for a stage.
    DEVICE void add_offsets(const uint8_t* group_sums, int tile,
                            const RowFactors<Format>& factors) {
        using Sums = RunSums<Format::kOffsetCols>;
        struct alignas(sizeof(uint4)) TokenPair {
            Sums tokens[2];
        };
        if constexpr (Format::kOffsetCols > 0 && !kBlockOffsets<Format>) {
            const TokenPair pair =
                as<TokenPair>(group_sums + tile * Sums::kGroupBytes)[quad_lane()];
#pragma unroll
            for (int output = 0; output < kLaneOutputs; ++output) {
                segment[output] = add_run_sums(segment[output], pair.tokens[output % 2],
                                               factors.offsets, output / 2);
            }
        }
    }

    template <class Mma>
    DEVICE void add_tile(const HalfFragments& a, const uint4 (&b)[HALF_PLANES],
                         const RowFactors<Format>& factors) {
        float sums[2][kLaneOutputs] = {};
        Mma::multiply(sums[0], a, b);
        Mma::multiply(sums[1], a, b + 2);
        add_scaled(sums, factors.of[1]);
    }

    template <class Mma>
    DEVICE void add_tile(const Fragments<Format::kSteps>& a, const uint4 (&b)[Limbs],
                         const RowFactors<Format>& factors) {
        // The formats that can take digits are those with exact runs.
        constexpr bool kLowAsFloat = Format::kWgmmaLoop == WgmmaLoop::Digits && Limbs == MAX_LIMBS;
        int sums[Limbs][kLaneOutputs];
        const auto start_run = [&] {
#pragma unroll
            for (int i = 0; i < Limbs * kLaneOutputs; ++i) {
                sums[i / kLaneOutputs][i % kLaneOutputs] =
                    kLowAsFloat ? FloatStart::of_limb(i / kLaneOutputs) : 0;
            }
        };
        start_run();
#pragma unroll
        for (int step = 0; step < Format::kSteps; ++step) {
#pragma unroll
            for (int index = 0; index < Limbs; ++index) {
                if constexpr (Format::kSteps > kTileSteps) {
                    Mma::multiply_half(sums[index], a.step[step], step, b[index]);
                } else {
                    Mma::multiply(sums[index], a.step[step], step, b[index]);
                }
            }
            if (scale_follows<Format>(step)) {
                add_scaled<kLowAsFloat>(sums, factors.of[step]);
                start_run();
            }
        }
    }

    DEVICE void next_segment() {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            earlier[output] += segment[output];
            segment[output] = 0.0f;
        }
    }

    DEVICE uint64_t partial(int output) const {
        return uint64_t{__float_as_uint(segment[output])} << 32 | __float_as_uint(earlier[output]);
    }
};

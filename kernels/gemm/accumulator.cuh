// The accumulators of the tiled GEMMs.
//
// The unit of work is a row tile times a token group, with one MMA for each limb. A lane holds four
// of its outputs: tokens 0 and 1 of its first row, and then those of its second.
#pragma once

#include "gemm/partial_sums.cuh"
#include "gemm/tile_loader.cuh"

constexpr int kLaneOutputs = 4;

// The grouped scales of a tile for a lane's two rows.
template <class Format>
using RowFactors = typename Tile<Format, 2>::Factors;

// The sum of one limb, or zero for a limb that is left out.
template <int Limbs>
DEVICE int limb_sum(const int (&sums)[Limbs][kLaneOutputs], int limb, int output) {
    return limb < Limbs ? sums[limb][output] : 0;
}

// With a narrow format's codes as they are, a run's whole sum stays below 32 x 8 x 127 x 2^16 <
// 2^31, and is converted to a float once instead of in two parts. Both ways round the same exact
// sum.
struct NarrowCodes {
    static constexpr int kShift = 4;

    // Makes operands of the codes themselves.
    static DEVICE void lower(Fragments<kTileSteps>& a) {
        constexpr uint32_t kZeros = kByteSigns - (kByteSigns >> kShift);
        a = each_fragment<kTileSteps>([&](int fragment) {
            const uint32_t offset_codes =
                (a.step[fragment / 4][fragment % 4] ^ kByteSigns) >> kShift;
            return (offset_codes + kZeros) ^ kByteSigns;
        });
    }

    // Moves the operands' factor and the limbs' unit to the scales.
    template <class Factors>
    static DEVICE void raise(Factors& factors) {
#pragma unroll
        for (int i = 0; i < 2 * kTileSteps; ++i) {
            factors.of[i / 2][i % 2] *= (1 << kShift) * kTopLimbUnit;
        }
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

    // `scales` are those of the lane's two rows. `Lowered` is for `NarrowCodes`.
    template <bool Lowered = false>
    DEVICE void add_scaled(const int (&sums)[Limbs][kLaneOutputs], const float (&scales)[2]) {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            const int top = limb_sum(sums, 0, output);
            const int lower = limb_sum(sums, 1, output) * 256 + limb_sum(sums, 2, output);
            const int whole = static_cast<uint32_t>(top) * kTopLimbWeight + lower;
            const float sum = Lowered ? static_cast<float>(whole) : group_sum(top, lower);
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
        if constexpr (Format::kOffsetCols > 0) {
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
        int sums[Limbs][kLaneOutputs];
        const auto start_run = [&] {
            constexpr int kStarts[MAX_LIMBS] = {kTopStart<Format>, 0, kLowStart<Format>};
#pragma unroll
            for (int i = 0; i < Limbs * kLaneOutputs; ++i) {
                sums[i / kLaneOutputs][i % kLaneOutputs] = kStarts[i / kLaneOutputs];
            }
        };
        start_run();
#pragma unroll
        for (int step = 0; step < Format::kSteps; ++step) {
#pragma unroll
            for (int index = 0; index < Limbs; ++index) {
                Mma::multiply(sums[index], a.step[step], step, b[index]);
            }
            if (scale_follows<Format>(step)) {
                add_scaled<Format::kNarrow>(sums, factors.of[step]);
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

// The two ways in which a warpgroup sums a run of columns exactly. Both round the same sum once.
//
// On Hopper the times of `wgmma` and of other instructions add up, since they share the registers.
// So it pays to give the tensor cores a third more work, as f16, for half the scalar work.
#pragma once

#include "common/split_half.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/sm90_stage.cuh"

constexpr int kExactGroups = WGMMA_BLOCK_TOKENS / GROUP_TOKENS;

// On int8 tensor cores, with the limbs of some token groups as N.
template <class Format, int Limbs>
struct LimbMma {
    using Block = Stage<Format, Limbs, MAX_LIMBS, kExactGroups>;
    using Sums = Accumulator<Format, Limbs>;
    using GroupSums = int[Limbs][kLaneOutputs];
    using Operands = Fragments<Format::kSteps>;

    static constexpr int kGroupColumns = Limbs * GROUP_TOKENS;
    // There are registers for the sums of this many token groups.
    static constexpr int kOpenGroups = 4;

    static __host__ __device__ constexpr int width(int groups) {
        return groups % 4 == 0 ? 4 : groups % 2 == 0 ? 2 : 1;
    }

    static DEVICE Operands operands(Operands bytes) { return bytes; }

    // B for one step of a stage, from a token group on.
    static DEVICE SharedOperand operand(const Block& stage, int group, int step) {
        return SharedOperand(stage.groups(), WGMMA_ATOM_BYTES) + group * Block::kGroupBytes +
               step * kStepCols;
    }

    template <int Width>
    static DEVICE void multiply(GroupSums (&sums)[Width], uint32_t (&a)[4], SharedOperand b,
                                bool accumulate, bool in_place) {
        wgmma_s8<Width * kGroupColumns>(**sums, a, b, accumulate, in_place);
    }
};

// On f16 tensor cores, with the high and the low digits as N. For narrow formats, whose sums of
// either have at most 19 bits. They need no conversion, and one addition joins them.
template <class Format>
struct DigitMma {
    static_assert(Format::kNarrow);
    using Block = Stage<Format, HALF_PLANES, HALF_PLANES, kExactGroups>;
    using Sums = Accumulator<Format, MAX_LIMBS>;
    using GroupSums = float[2][kLaneOutputs];

    // For each step, and each pair of a vec4's columns.
    struct Operands {
        uint32_t step[kTileSteps][2][4];
    };

    static constexpr int kOpenGroups = 8;

    static __host__ __device__ constexpr int width(int groups) {
        return groups > 4 ? groups / 2 : groups;
    }

    static DEVICE Operands operands(const Fragments<kTileSteps>& bytes) {
        const uint32_t unit = pack_halves(kDigitUnit, kDigitUnit);
        const uint32_t bias = pack_halves(-kByteBias * kDigitUnit, -kByteBias * kDigitUnit);
        Operands a;
#pragma unroll
        for (int i = 0; i < 2 * kTileFragments; ++i) {
            const int fragment = i / 2;
            const uint32_t halves = biased_halves(bytes.step[fragment / 4][fragment % 4], i % 2);
            a.step[fragment / 4][i % 2][fragment % 4] = fma_halves(halves, unit, bias);
        }
        return a;
    }

    static DEVICE SharedOperand operand(const Block& stage, int group, int step) {
        return SharedOperand(stage.groups(), 2 * WGMMA_ATOM_BYTES) + group * Block::kGroupBytes +
               step * kStepCols;
    }

    template <int Width>
    static DEVICE void multiply(GroupSums (&sums)[Width], uint32_t (&a)[2][4], SharedOperand b,
                                bool accumulate, bool in_place) {
        wgmma_halves<2 * Width * GROUP_TOKENS>(**sums, a[0], b, accumulate, in_place);
        wgmma_halves<2 * Width * GROUP_TOKENS>(**sums, a[1], b + WGMMA_ATOM_BYTES, true);
    }
};

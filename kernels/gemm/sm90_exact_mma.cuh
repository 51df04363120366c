// The ways in which a warpgroup sums a run of columns. Each has the bits of the GEMV.
//
// As measured on an H100, the times of `wgmma` and of the instructions that scale its sums add up.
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

    static DEVICE Operands operands(const Tile<Format, 2>& tile) {
        return Format::unpack(tile.codes, tile.scales.sub_scales());
    }

    // B for one step of a stage's tile, from a token group on.
    static DEVICE SharedOperand operand(const Block& stage, int group, int tile, int step) {
        return SharedOperand(stage.groups(), WGMMA_ATOM_BYTES) + group * Block::kGroupBytes +
               tile * TILE_COLS + step % kTileSteps * kStepCols;
    }

    template <int Width>
    static DEVICE void multiply(GroupSums (&sums)[Width], uint32_t (&a)[4], SharedOperand b,
                                bool accumulate, bool in_place) {
        wgmma_s8<Width * kGroupColumns>(**sums, a, b, accumulate, in_place);
    }
};

// On f16 tensor cores, with the high and the low parts of some token groups as N. A tile is four
// slices of 16 terms, which its steps share.
template <class Format>
struct F16Mma {
    static constexpr int kSlices = 4;
    static constexpr int kStepSlices = kSlices / Format::kSteps;
    static constexpr uint32_t kSliceBytes = 16 * sizeof(uint16_t);

    using Block = Stage<Format, HALF_PLANES, HALF_PLANES, kExactGroups>;
    using Sums = Accumulator<Format, MAX_LIMBS>;
    using GroupSums = float[2][kLaneOutputs];

    struct Operands {
        uint32_t step[Format::kSteps][kStepSlices][4];
    };

    // Codes of 16 bits leave fewer registers.
    static constexpr int kOpenGroups = Format::kBits == 16 ? 6 : 8;

    static __host__ __device__ constexpr int width(int groups) {
        return groups > 4 ? groups / 2 : groups;
    }

    // From a slice of the first or the second plane of the high parts on.
    static DEVICE SharedOperand slices(const Block& stage, int group, int plane, int slice) {
        return SharedOperand(stage.groups(), 2 * WGMMA_ATOM_BYTES) + group * Block::kGroupBytes +
               plane * kLimbPlaneBytes + slice * kSliceBytes;
    }

    template <int Width>
    static DEVICE void multiply(GroupSums (&sums)[Width], uint32_t (&a)[kStepSlices][4],
                                SharedOperand b, bool accumulate, bool in_place) {
#pragma unroll
        for (int i = 0; i < kStepSlices; ++i) {
            wgmma_halves<2 * Width * GROUP_TOKENS>(**sums, a[i], b + i * kSliceBytes,
                                                   accumulate || i > 0, in_place);
        }
    }
};

// For formats of f16 operands. A step is a pair of each vec4's columns, as in the chain of
// `HalfMma`.
template <class Format>
struct HalvesMma : F16Mma<Format> {
    using typename F16Mma<Format>::Block;
    using typename F16Mma<Format>::Operands;

    static DEVICE Operands operands(const Tile<Format, 2>& tile) {
        const HalfFragments halves = Format::unpack(tile.codes, {});
        Operands a;
        memcpy(&a, &halves, sizeof a);
        return a;
    }

    static DEVICE SharedOperand operand(const Block& stage, int group, int tile, int step) {
        return F16Mma<Format>::slices(stage, group, step, tile * kTileSteps);
    }
};

// For small integers, whose sums of either digit have at most 21 bits. They need no conversion, and
// one addition joins them. A slice is 16 neighbouring columns.
template <class Format>
class DigitMma : public F16Mma<Format> {
    using Base = F16Mma<Format>;

  public:
    using typename Base::Block;
    using typename Base::Operands;

    static DEVICE Operands operands(const Tile<Format, 2>& tile) {
        const auto bytes = Format::unpack(tile.codes, tile.scales.sub_scales());
        Operands a;
#pragma unroll
        for (int i = 0; i < 4 * Base::kSlices; ++i) {
            const int step = i / 4 / Base::kStepSlices;
            const int slice = i / 4 % Base::kStepSlices;
            const int fragment = 2 * (first_slice(step) + slice) + i % 2;
            const int parity = i / 2 % 2;
            const uint32_t word = tile.codes.words[fragment % 4];
            a.step[step][slice][i % 4] =
                kSubnormal ? word >> (8 * parity) & kLowNibbles << (4 * step)
                : kNibbles ? of_nibbles(word, fragment / 4, parity)
                           : of_bytes(bytes.step[step][fragment % 4], parity);
        }
        return a;
    }

    static DEVICE SharedOperand operand(const Block& stage, int group, int tile, int step) {
        return Base::slices(stage, group, tile, first_slice(step));
    }

    // What a step's sums are worth, in top limbs.
    static DEVICE float sum_unit(int step) {
        return kSubnormal ? kDigitUnit * 0x1p24f / (1 << (4 * step)) : 1.0f;
    }

  private:
    static constexpr uint32_t kLowNibbles = 0x000f000f;
    // Unsigned nibbles are subnormal f16s where they lie, in units that the scales make up for.
    static constexpr bool kSubnormal = Format::kBits == 4 && Format::kOffsetCols > 0;
    // Whether operands are the codes themselves, at the top of a byte.
    static constexpr bool kNibbles = Format::kBits == 4 && Format::kOperandFactor == 16;

    static DEVICE int first_slice(int step) { return step % kTileSteps * 2 + step / kTileSteps; }

    // The even or the odd bytes of a word, times `kDigitUnit`. Each goes into the mantissa of an
    // f16 where its lowest bit is worth that. 4.5 is what a zero becomes.
    static DEVICE uint32_t of_bytes(uint32_t bytes, int parity, uint32_t mask = 0x00ff00ff) {
        static_assert(kDigitUnit == 0x1p-8f);
        constexpr uint32_t kZeros = 0x44804480;
        return subtract_halves(mask_and_flip(bytes >> (8 * parity), mask, kZeros), kZeros);
    }

    // A low nibble needs no shift, if it goes into 64.5.
    static DEVICE uint32_t of_nibbles(uint32_t word, bool high, int parity) {
        constexpr uint32_t kZeros = 0x54085408;
        return high ? of_bytes(word, parity, kLowNibbles << 4)
                    : subtract_halves(mask_and_flip(word >> (8 * parity), kLowNibbles, kZeros),
                                      kZeros);
    }
};

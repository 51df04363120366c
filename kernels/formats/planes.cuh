// Codes of 2 to 8 bits, as a plane of low bits and, for 3, 5 and 6, another of high ones.
//
// Each plane lies in a lane's words as the codes of a format of its width would.
#pragma once

#include "formats/format.cuh"

template <Coding C>
struct PlanarFormat : TiledFormat<C>, AffineWeights {
    using TiledFormat<C>::kBits;

    static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
    static constexpr int kHighBits = kBits - kLowBits;

    template <class Format>
    static DEVICE uint32_t repack(const SourceLane& source, uint32_t word) {
        const uint32_t first = word < kLowBits ? 0 : kLowBits;
        const uint32_t bits = word < kLowBits ? kLowBits : kHighBits;
        uint32_t packed = 0;
#pragma unroll 1
        for (uint32_t bit = 0; bit < 8; bit += bits) {
            const uint32_t codes = source.codes<Format>(bit + word - first, 8);
            packed |= (codes >> first & byte_mask(bits)) << bit;
        }
        return packed;
    }

    // A fragment's four codes, from bit `Shift` of each byte on.
    template <int Shift = 0>
    static DEVICE uint32_t bytes(const Codes<kBits>& codes, int fragment) {
        uint32_t joined = field<kLowBits>(codes.words[fragment % kLowBits], fragment, Shift);
        if constexpr (kHighBits > 0) {
            const uint32_t word = codes.words[kLowBits + fragment % kHighBits];
            joined |= field<kHighBits>(word, fragment, Shift + kLowBits);
        }
        return joined;
    }

    // The same for the vec4 around a weight.
    template <int Shift = 0>
    static DEVICE uint32_t fetch_bytes(const Matrix& matrix, uint32_t row, uint32_t col) {
        const Vec4Position at = {matrix, kBits, row, col};
        const uint32_t even = at.even_fragment();
        const uint32_t low = at.row_word(even % kLowBits, kLowBits < 4 ? kLowBits : 4);
        uint32_t joined = field<kLowBits>(low, even, 0);
        if constexpr (kHighBits > 0) {
            const uint32_t high = at.word(kLowBits + at.fragment() % kHighBits, kHighBits);
            joined |= field<kHighBits>(high, at.fragment(), 0) << kLowBits;
        }
        return joined << Shift;
    }

  private:
    static DEVICE uint32_t byte_mask(uint32_t bits) { return ((1u << bits) - 1) * kEachByte; }

    // A fragment's part of a plane, moved to bit `to` of each byte.
    template <int Bits>
    static DEVICE uint32_t field(uint32_t word, int fragment, int to) {
        const int from = fragment / Bits * Bits;
        return (from >= to ? word >> (from - to) : word << (to - from)) & byte_mask(Bits) << to;
    }
};

// Unsigned codes with a scale and an offset for every 32 columns, which `Self` gives as `scale` and
// `source_offset`. Five-bit ones are centred, so that their sums stay exact in a float, and the
// offset makes up for that.
template <class Self, class Planar>
struct OffsetCodes : Planar {
    using Planar::kBits;

    static constexpr uint32_t kScaledSteps = 0b11;
    static constexpr bool kCentred = kBits == 5;
    static constexpr bool kLargeRuns = kCentred;
    static constexpr int kShift = kCentred ? 8 - kBits : 0;
    static constexpr int kOperandFactor = 1 << kShift;
    // Flipping this bit of a code subtracts it, in two's complement.
    static constexpr uint32_t kCentre = kCentred ? 1 << (kBits - 1) : 0;

    static DEVICE Fragments<kTileSteps> unpack(const Codes<kBits>& codes, uint2) {
        return each_fragment<kTileSteps>(
            [&](int fragment) { return Planar::template bytes<kShift>(codes, fragment); });
    }

    static DEVICE float offset(RowScales scales, int step) {
        const float given = Self::source_offset(scales, step);
        return kCentred ? fmaf(Self::scale(scales, step), kCentre, given) : given;
    }

    static DEVICE AffineWeights::Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const RowScales scales = fetch_scales<Self>(matrix, row, col);
        const int step = col / kStepCols % 2;
        return {Planar::fetch_bytes(matrix, row, col) ^ kCentre * kEachByte,
                Self::scale(scales, step), Self::source_offset(scales, step)};
    }
};

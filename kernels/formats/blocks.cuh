// GGUF's blocks of 32 integers: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.
//
// A block opens with an f16 scale and maybe an f16 offset, and a record holds those of a tile's two
// blocks. Five-bit types go on with the 32 high bits. Nibbles or bytes come last.
#pragma once

#include "formats/planes.cuh"

template <Coding C>
struct BlockFormat : PlanarFormat<C> {
    using PlanarFormat<C>::kBits;

    static constexpr uint32_t kHeaderBytes = PlanarFormat<C>::kScaleBytes / kTileSteps;
    static constexpr uint64_t kBlockBytes = kHeaderBytes + kStepCols * kBits / 8;

    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        const uint64_t codes = col / kStepCols * kBlockBytes + kHeaderBytes;
        const uint32_t index = col % kStepCols;
        if constexpr (kBits == 5) {
            return row.field(codes, index, 1) << 4 | row.striped(codes + 4, index, 4, 16);
        }
        return row.striped(codes, index, kBits, 16);
    }

    static DEVICE uint32_t source_scale(const SourceRow& row, uint32_t group, uint32_t byte) {
        return row[(group * kTileSteps + byte / kHeaderBytes) * kBlockBytes + byte % kHeaderBytes];
    }
};

// Without offsets. Codes are held in two's complement, and are operands at the top of a byte.
template <Coding C>
struct SymmetricBlocks : BlockFormat<C> {
    using Base = BlockFormat<C>;
    using Base::kBits;

    static constexpr uint32_t kScaledSteps = 0b11;
    static constexpr int kOperandFactor = 1 << (8 - kBits);
    static constexpr bool kLargeRuns = kBits == 5;

    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        return Base::source_code(row, col) ^ (kBits < 8 ? 1u << (kBits - 1) : 0);
    }

    static DEVICE Fragments<kTileSteps> unpack(const Codes<kBits>& codes, uint2) {
        return each_fragment<kTileSteps>(
            [&](int fragment) { return Base::template bytes<8 - kBits>(codes, fragment); });
    }

    static DEVICE float scale(RowScales scales, int step) {
        return half_value(scales.first >> (16 * step));
    }

    static DEVICE AffineWeights::Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const RowScales scales = fetch_scales<SymmetricBlocks>(matrix, row, col);
        return {Base::template fetch_bytes<8 - kBits>(matrix, row, col),
                scale(scales, col / kStepCols % 2) / kOperandFactor};
    }
};

// With offsets.
template <Coding C>
struct OffsetBlocks : OffsetCodes<OffsetBlocks<C>, BlockFormat<C>> {
    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        return BlockFormat<C>::source_code(row, col) ^ OffsetBlocks::kCentre;
    }

    static DEVICE float scale(RowScales scales, int step) {
        return half_value(step ? scales.second : scales.first);
    }

    static DEVICE float source_offset(RowScales scales, int step) {
        return half_value((step ? scales.second : scales.first) >> 16);
    }
};

using Q4_0 = SymmetricBlocks<Coding::Q4_0>;
using Q5_0 = SymmetricBlocks<Coding::Q5_0>;
using Q8_0 = SymmetricBlocks<Coding::Q8_0>;
using Q4_1 = OffsetBlocks<Coding::Q4_1>;
using Q5_1 = OffsetBlocks<Coding::Q5_1>;

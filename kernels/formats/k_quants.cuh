// GGUF's K-quants: blocks of 256 with an f16 scale, and small integer scales for every 16 or 32.
//
// Where a code times its sub-scale fits a byte, that is the operand, and one scale covers the tile.
// An offset is a small integer minimum times the block's second f16, negated.
#pragma once

#include "formats/planes.cuh"

// `HalvesOffset` is where a block has its f16s.
template <Coding C, uint64_t BlockBytes, uint32_t HalvesOffset>
struct KQuant : PlanarFormat<C> {
    static constexpr uint32_t kBlockCols = PlanarFormat<C>::kGroupCols;
    // The columns of a fragment, across a quad.
    static constexpr uint32_t kRunCols = 16;

    static DEVICE uint64_t block(uint32_t col) { return col / kBlockCols * BlockBytes; }

    static DEVICE uint32_t source_scale(const SourceRow& row, uint32_t group, uint32_t byte) {
        return row[group * BlockBytes + HalvesOffset + byte];
    }

    // A fragment's row of the sub-scales, and which of the tile's four runs it lies in.
    static DEVICE uint32_t of_row(uint2 sub_scales, int fragment) {
        return fragment % 2 ? sub_scales.y : sub_scales.x;
    }
    static DEVICE int run(int fragment) { return fragment % kTileFragments / 2; }
    static DEVICE uint32_t run_of_col(uint32_t col) { return col % TILE_COLS / kRunCols; }

    static DEVICE float block_scale(RowScales scales) { return half_value(scales.first); }
    static DEVICE float minimum_scale(RowScales scales) { return -half_value(scales.first >> 16); }
};

// A byte for every 16 columns: the sub-scale in its low nibble, and the minimum in its high one.
struct Q2K : KQuant<Coding::Q2K, 84, 80> {
    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        return row.striped(block(col) + 16, col % kBlockCols, 2, 32);
    }

    static DEVICE uint32_t source_sub_scales(const SourceRow& row, uint32_t col) {
        return row.u32(block(col) + col % kBlockCols / kRunCols);
    }

    static DEVICE Fragments<kSteps> unpack(const Codes<kBits>& codes, uint2 sub_scales) {
        constexpr uint32_t kNibbles = 0xf * kEachByte;
        return each_fragment<kSteps>([&](int fragment) {
            return bytes(codes, fragment) *
                   byte_of(of_row(sub_scales, fragment) & kNibbles, run(fragment));
        });
    }

    static DEVICE float scale(RowScales scales, int) { return block_scale(scales); }

    static DEVICE float offset(RowScales scales, int run) {
        return minimum_scale(scales) * field_value<4>(scales.sub_scales, 2 * run + 1, 0);
    }

    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const RowScales scales = fetch_scales<Q2K>(matrix, row, col);
        const uint32_t run = run_of_col(col);
        return {fetch_bytes(matrix, row, col),
                block_scale(scales) * field_value<4>(scales.sub_scales, 2 * run, 0),
                offset(scales, run)};
    }

  private:
    static DEVICE uint32_t byte_of(uint32_t word, int byte) {
        return __byte_perm(word, 0, 0x4440 + byte);
    }
};

// Codes less 4, times six bits less 32 for every 16 columns. That product runs from -124 to 128, so
// the operand is its negative.
struct Q3K : KQuant<Coding::Q3K, 110, 108> {
    static constexpr int kFieldBits = 6;
    static constexpr int kFieldZero = 32;
    static constexpr uint32_t kCodeZeros = 4 * kEachByte;

    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        const uint32_t index = col % kBlockCols;
        return row.striped(block(col), index, 1, 32) << 2 |
               row.striped(block(col) + 32, index, 2, 32);
    }

    static DEVICE uint32_t source_sub_scales(const SourceRow& row, uint32_t col) {
        uint32_t fields = 0;
        for (uint32_t i = 0; i < TILE_COLS / kRunCols; ++i) {
            const uint32_t index = col % kBlockCols / kRunCols + i;
            const uint32_t high = row.striped(block(col) + 104, index, 2, 4);
            fields |= (high << 4 | row.striped(block(col) + 96, index, 4, 8)) << (i * kFieldBits);
        }
        return fields;
    }

    // Borrows between the bytes cancel, since each ends within its range once 128 is added.
    static DEVICE Fragments<kTileSteps> unpack(const Codes<kBits>& codes, uint2 sub_scales) {
        return each_fragment<kTileSteps>([&](int fragment) {
            const uint32_t field =
                bit_field<kFieldBits>(of_row(sub_scales, fragment), run(fragment));
            return ((field - kFieldZero) * (kCodeZeros - bytes(codes, fragment)) + kByteSigns) ^
                   kByteSigns;
        });
    }

    static DEVICE float scale(RowScales scales, int) { return -block_scale(scales); }

    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const RowScales scales = fetch_scales<Q3K>(matrix, row, col);
        const float field = field_value<kFieldBits>(scales.sub_scales, run_of_col(col), kFieldZero);
        return {(fetch_bytes(matrix, row, col) + kByteSigns - kCodeZeros) ^ kByteSigns,
                block_scale(scales) * field};
    }
};

// Q4_K and Q5_K: six bits of sub-scale and six of minimum for every 32 columns. A tile's fields are
// its two sub-scales, and then its two minimums.
template <Coding C, uint64_t BlockBytes>
struct KQuantOf32 : OffsetCodes<KQuantOf32<C, BlockBytes>, KQuant<C, BlockBytes, 0>> {
    using Base = KQuant<C, BlockBytes, 0>;
    using Base::kBits;
    using Base::kBlockCols;

    static constexpr int kFieldBits = 6;

    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        const uint32_t index = col % kBlockCols;
        const uint32_t low =
            row.striped(Base::block(col) + BlockBytes - kBlockCols / 2, index, 4, 32);
        const uint32_t high = kBits == 5 ? row.striped(Base::block(col) + 16, index, 1, 32) : 0;
        return (high << 4 | low) ^ KQuantOf32::kCentre;
    }

    // Four bytes hold the first four sub-scales, and four the minimums. The last four of each have
    // their top bits there too, and their nibbles in four more bytes.
    static DEVICE uint32_t source_sub_scales(const SourceRow& row, uint32_t col) {
        uint32_t fields = 0;
        for (uint32_t i = 0; i < 2 * kTileSteps; ++i) {
            const uint32_t index = col % kBlockCols / kStepCols + i % 2;
            const uint64_t first = Base::block(col) + 4 + index % 4;
            const uint32_t byte = row[first + i / 2 * 4];
            const uint32_t nibble = bit_field<4>(row[first + 8], i / 2);
            fields |= (index < 4 ? byte & 0x3fu : byte >> 6 << 4 | nibble) << (i * kFieldBits);
        }
        return fields;
    }

    static DEVICE float scale(RowScales scales, int step) {
        return Base::block_scale(scales) * field(scales, step);
    }

    static DEVICE float source_offset(RowScales scales, int step) {
        return Base::minimum_scale(scales) * field(scales, kTileSteps + step);
    }

    static DEVICE uint32_t minimum(RowScales scales, int step) {
        return bit_field<kFieldBits>(scales.sub_scales, kTileSteps + step);
    }

  private:
    static DEVICE float field(RowScales scales, uint32_t index) {
        return field_value<kFieldBits>(scales.sub_scales, index, 0);
    }
};

using Q4K = KQuantOf32<Coding::Q4K, 144>;
using Q5K = KQuantOf32<Coding::Q5K, 176>;

// Codes less 32, times a signed byte for every 16 columns. A step spans two of those, so each is
// taken twice, with zeros for the other half of its columns.
struct Q6K : KQuant<Coding::Q6K, 210, 208> {
    static constexpr int kSteps = 2 * kTileSteps;
    static constexpr uint32_t kScaledSteps = 0b1111;
    static constexpr bool kLargeRuns = true;
    static constexpr int kShift = 8 - kBits;
    static constexpr int kOperandFactor = 1 << kShift;

    // In two's complement.
    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        const uint32_t index = col % kBlockCols;
        const uint32_t high = row.striped(block(col) + 128, index, 2, 32);
        return (high << 4 | row.striped(block(col), index, 4, 64)) ^ 1u << (kBits - 1);
    }

    // In offset binary.
    static DEVICE uint32_t source_sub_scales(const SourceRow& row, uint32_t col) {
        return row.u32(block(col) + 192 + col % kBlockCols / kRunCols) ^ kByteSigns;
    }

    static DEVICE Fragments<kSteps> unpack(const Codes<kBits>& codes, uint2) {
        return each_fragment<kSteps>([&](int fragment) {
            return run(fragment) % 2 == fragment / kTileFragments
                       ? bytes<kShift>(codes, fragment % kTileFragments)
                       : 0;
        });
    }

    static DEVICE float scale(RowScales scales, int step) {
        return scale_of_run(scales, step % 2 * 2 + step / 2);
    }

    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        return {
            fetch_bytes<kShift>(matrix, row, col),
            scale_of_run(fetch_scales<Q6K>(matrix, row, col), run_of_col(col)) / kOperandFactor};
    }

  private:
    static DEVICE float scale_of_run(RowScales scales, uint32_t run) {
        return block_scale(scales) * field_value<8>(scales.sub_scales, run, 128);
    }
};

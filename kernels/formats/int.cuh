// Signed integers of 2, 4 or 8 bits, with an f32 scale for each row or group of columns.
//
// Codes are in two's complement. Shifting one to the top of its byte and masking gives a signed
// operand that is the weight times a power of two, so no zero point is needed.
#pragma once

#include "formats/format.cuh"

DEVICE uint32_t top_bits(uint32_t bits) { return (0xff00u >> bits & 0xffu) * kEachByte; }

// Field `field` of each byte as a signed byte: the code times 2^(8 - bits).
DEVICE uint32_t top_aligned(uint32_t word, uint32_t bits, uint32_t field) {
    return (word << (8 - bits * (field + 1))) & top_bits(bits);
}

// The same for the field that holds a column, in offset binary.
DEVICE uint32_t to_offset_bytes(uint32_t word, uint32_t bits, uint32_t col) {
    const uint32_t to_top = ~col / 8 & (8 - bits);
    return mask_and_flip(word << to_top, top_bits(bits), kByteSigns);
}

// One such byte's signed value over 2^`shift`. It goes into a float's mantissa, since I2F runs at a
// quarter rate.
DEVICE float offset_byte_value(uint32_t bytes, uint32_t place, uint32_t shift) {
    const uint32_t exponent = (127 + 23 - shift) << 23;
    const uint32_t offset = __byte_perm(bytes, exponent, 0x7640 + place);
    return __uint_as_float(offset) - __uint_as_float(exponent | 0x80);
}

// Reads single weights. `Sizes` gives the bits of a code, and where a column's scale is.
template <class Sizes>
struct IntegerWeights {
    struct Raw {
        uint32_t word;
        float scale;
    };

    // Where a row has one scale in a record, a pair shares the load.
    static DEVICE float fetch_scale(const Matrix& matrix, uint32_t row, uint32_t col) {
        const float* scales = as<float>(matrix.records(row / TILE_ROWS));
        if constexpr (Sizes::kRowScales > 1) {
            return __ldg(scales + Sizes::scale_index(matrix.layout, row % TILE_ROWS, col));
        }
        const uint64_t even = Sizes::scale_index(matrix.layout, row % TILE_ROWS & ~1u, col);
        const float2 pair = __ldg(as<float2>(scales + even));
        return row % 2 ? pair.y : pair.x;
    }

    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const uint32_t bits = Sizes::bits(matrix.layout);
        const Vec4Position position = {matrix, bits, row, col};
        return {position.row_word(position.even_fragment() & (bits - 1), min(bits, 4)),
                fetch_scale(matrix, row, col)};
    }

    // For an even row and the next. These loads stay on their side of a `pdl_wait`.
    static DEVICE void fetch_pair(Raw* pair, const Matrix& matrix, uint32_t row, uint32_t col) {
        const uint32_t bits = Sizes::bits(matrix.layout);
        const Vec4Position at = {matrix, bits, row, col};
        const uint2 words = load_global(
            as<uint2>(at.address(at.quad_lane(), at.even_fragment() & (bits - 1), min(bits, 4))));
        const float* scales = as<float>(matrix.records(row / TILE_ROWS)) +
                              Sizes::scale_index(matrix.layout, row % TILE_ROWS, col);
        pair[0] = {words.x, load_global(scales)};
        pair[1] = {words.y, load_global(scales + Sizes::kRowScales)};
    }

    static DEVICE float dequant(const Matrix& matrix, Raw raw, uint32_t, uint32_t col,
                                uint32_t place) {
        const uint32_t bits = Sizes::bits(matrix.layout);
        return offset_byte_value(to_offset_bytes(raw.word, bits, col), place, 8 - bits) * raw.scale;
    }
};

template <Coding C, uint32_t ScaledSteps>
struct IntegerFormat : TiledFormat<C>, IntegerWeights<IntegerFormat<C, ScaledSteps>> {
    using TiledFormat<C>::kBits;

    static constexpr uint32_t kScaledSteps = ScaledSteps;
    static constexpr int kOperandFactor = 1 << (8 - kBits);
    static constexpr int kRowScales = TiledFormat<C>::kScaleBytes / sizeof(float);
    static constexpr bool kFetchesFourRows = kBits == 2;

    // The narrow integers arrive in offset binary.
    static DEVICE uint32_t source_code(const SourceRow& row, uint32_t col) {
        return row.field(0, col, kBits) ^ (kBits < 8 ? 1u << (kBits - 1) : 0);
    }

    static DEVICE Fragments<kTileSteps> unpack(const Codes<kBits>& codes, uint2) {
        return each_fragment<kTileSteps>(
            [&](int f) { return top_aligned(codes.words[f % kBits], kBits, f / kBits); });
    }

    static DEVICE float scale(RowScales scales, int step) {
        return __uint_as_float(kRowScales == 2 && step == 1 ? scales.second : scales.first);
    }

    // One code over 2^`Shift`, for a column that is known only at run time. A multiplication
    // brings it to the top, which spares the integer pipe. One instruction then extends its sign
    // and adds it to the bits of a float whose last place is that unit.
    template <int Shift>
    static DEVICE float code(uint32_t word, uint32_t col) {
        constexpr float kBias = 0x1.8p23f / (1 << Shift);
        const uint32_t position = (col * 8 & 24) | (col / 8 & (8 - kBits));
        const int code = static_cast<int>(word * (1u << (32 - kBits) >> position)) >> (32 - kBits);
        return __int_as_float(__float_as_int(kBias) + code) - kBias;
    }

    // The bytes from a row tile's codes to the two words that hold a column of a quad's rows. The
    // quad only flips bits of that.
    static DEVICE uint32_t pair_offset(uint32_t quad, uint32_t col) {
        const uint32_t place = lane_place(quad, col % 16 / 4);
        const uint32_t word = word_position(kBits, place, col % TILE_COLS / 16 * 2 % kBits);
        return col / TILE_COLS * tile_bytes(kBits) + word * sizeof(uint32_t);
    }

    // That column's four codes in two such pairs, top aligned and in offset binary.
    static DEVICE uint32_t offset_bytes(uint2 first, uint2 second, uint32_t col) {
        const uint32_t both = 0x40 + 0x11 * (col % 4);
        const uint32_t bytes = __byte_perm(__byte_perm(first.x, first.y, both),
                                           __byte_perm(second.x, second.y, both), 0x5410);
        return to_offset_bytes(bytes, kBits, col);
    }

    // One of those as `code` gives it.
    template <int Shift>
    static DEVICE float byte_code(uint32_t bytes, uint32_t place) {
        return offset_byte_value(bytes, place, 8 - kBits + Shift);
    }

    // The codes of four aligned rows. Their two pairs lie side by side, and one load for both
    // halves the work of L1.
    template <class Raw>
    static DEVICE void fetch_four_rows(Raw* rows, const Matrix& matrix, uint32_t row,
                                       uint32_t col) {
        const Vec4Position at = {matrix, kBits, row, col};
        const uint4 words = __ldg(as<uint4>(at.address<uint2, uint32_t>(at.quad_lane(), 0, kBits)));
        rows[0].word = words.x;
        rows[1].word = words.y;
        rows[2].word = words.z;
        rows[3].word = words.w;
    }

    static DEVICE uint32_t bits(const Layout&) { return kBits; }

    static DEVICE uint64_t scale_index(const Layout& layout, uint32_t row, uint32_t col) {
        const uint64_t group = ScaledSteps == 0 ? 0 : col >> TiledFormat<C>::group_shift(layout);
        return (group * TILE_ROWS + row) * kRowScales + col / kStepCols % kRowScales;
    }
};

using Q8 = IntegerFormat<Coding::Q8, 0>;
using Q4 = IntegerFormat<Coding::Q4, 0>;
using Q2 = IntegerFormat<Coding::Q2, 0>;
using Q4Group32 = IntegerFormat<Coding::Q4Group32, 0b11>;
// For every power-of-two group size from 64 on.
using Q4Group64 = IntegerFormat<Coding::Q4Group64, 0b10>;

// Groups that cut across MMA steps, and maybe across a vec4. Only the f32 kernels read these.
struct Q4AnyGroup : IntegerFormat<Coding::Q4AnyGroup, 0> {
    using Weights = IntegerWeights<Q4AnyGroup>;

    static DEVICE uint64_t scale_index(const Layout& layout, uint32_t row, uint32_t col) {
        return uint64_t{min(col / layout.group_cols, layout.groups - 1)} * TILE_ROWS + row;
    }

    static DEVICE float dequant(const Matrix& matrix, Raw raw, uint32_t row, uint32_t col,
                                uint32_t place) {
        const float scale = Weights::fetch_scale(matrix, row, (col & ~3u) + place);
        return Weights::dequant(matrix, {raw.word, scale}, row, col, place);
    }
};

// Any of the above whose groups are a power of two from 4 on, told apart at run time.
struct AnyInteger : IntegerWeights<AnyInteger> {
    static DEVICE uint32_t bits(const Layout& layout) { return layout.bits; }

    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const Layout& layout = matrix.layout;
        const Vec4Position position = {matrix, layout.bits, row, col};
        const uint32_t word = position.fragment() & (layout.bits - 1);
        const uint32_t two_scales = layout.coding == static_cast<uint32_t>(Coding::Q4Group32);
        const uint8_t* record =
            matrix.records(row / TILE_ROWS) +
            uint64_t{min(col >> layout.group_shift, layout.groups - 1)} * layout.group_bytes;
        const uint32_t scale = (row % TILE_ROWS << two_scales) + (col / kStepCols & two_scales);
        const uint32_t* words = position.address(position.quad_lane(), 0, min(layout.bits, 4));
        return {load_global(words + word / 4 * 4 * kLanes + word % 4),
                load_global(as<float>(record) + scale)};
    }
};

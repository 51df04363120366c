// The one resident weight layout, which every kernel tier reads.
//
// f32 weights stay row-major. All others are cut into tiles of 16 rows by 64 columns, stored row
// tile after row tile, so that a warp streams its 16 rows from consecutive addresses. A tile is
// stored as the A operands of two m16n8k32 steps: eight fragments of four weights for each lane.
//
//   lane     = 4 * (row / 2) + (col % 16) / 4
//   fragment = 2 * (col / 16) + row % 2
//   byte     = col % 4
//
// The hardware pairs rows g and g + 8 in a lane. We give it rows 2g and 2g + 1 instead, so a lane's
// outputs, and its scales, are neighbours. Padding is zero.
//
// Lanes lie in the order of `lane_place`.
// A lane has `bits` words. Fragment f is field f / bits of each byte of word f % bits, so a shift
// and a mask make it an operand. A format may pack its lanes in another way.
//
// Scales follow the tiles, in a record for each row tile and group of columns: the scales of 16
// rows, and then any sub-scales, tile after tile.
#pragma once

#include <type_traits>

#include "arch/memory.cuh"

constexpr int kStepCols = 32;
constexpr int kTileSteps = TILE_COLS / kStepCols;
constexpr int kStageTiles = STAGE_COLS / TILE_COLS;
constexpr int kTileFragments = 8;
constexpr int kMinimumBlockCols = 2 * STAGE_COLS;

// A byte times this is a word of four of them.
constexpr uint32_t kEachByte = 0x01010101u;
// Flipping these turns signed bytes into offset ones, whose sums carry into no neighbour.
constexpr uint32_t kByteSigns = 0x80808080u;

enum class Coding : uint32_t {
#define FORMAT(name, ...) name,
#include "formats/list.h"
#undef FORMAT
};

// A format's row of the list.
template <Coding C>
struct Listed;

#define FORMAT(name, header, kernels, wgmma, bits, group_cols, scale_bytes, sub_scale_bits, \
               offset_cols)                                                                 \
    template <>                                                                             \
    struct Listed<Coding::name> {                                                           \
        static constexpr WgmmaLoop kWgmmaLoop = WgmmaLoop::wgmma;                           \
        static constexpr int kBits = bits;                                                  \
        static constexpr int kGroupCols = group_cols;                                       \
        static constexpr int kScaleBytes = scale_bytes;                                     \
        static constexpr int kOffsetCols = offset_cols;                                     \
        static constexpr int kSubScaleBits = sub_scale_bits;                                \
    };
#include "formats/list.h"
#undef FORMAT

__host__ __device__ constexpr uint32_t tile_bytes(uint32_t bits) {
    return TILE_ROWS * TILE_COLS * bits / 8;
}

DEVICE uint32_t row_tiles(const Layout& layout) { return ceil_div(layout.rows, TILE_ROWS); }

// Where a row tile's codes and its records start in a resident matrix.
DEVICE uint64_t codes_offset(const Layout& layout, uint32_t row_tile, uint32_t bits) {
    return uint64_t{row_tile} * layout.col_tiles * tile_bytes(bits);
}

DEVICE uint64_t records_offset(const Layout& layout, uint32_t row_tile) {
    return layout.scales_offset + uint64_t{row_tile} * layout.groups * layout.group_bytes;
}

// A resident matrix.
struct Matrix {
    const Layout& layout;
    const uint8_t* weights;
    const DeviceTables* tables;

    DEVICE const uint8_t* codes(uint32_t row_tile, uint32_t bits) const {
        return weights + codes_offset(layout, row_tile, bits);
    }

    DEVICE const uint8_t* records(uint32_t row_tile) const {
        return weights + records_offset(layout, row_tile);
    }
};

// A lane's place among those of a tile. The eight that hold the same columns are neighbours, so
// that a column lies in one cache line. The swizzle keeps reads of shared memory free of bank
// conflicts.
__host__ __device__ constexpr uint32_t lane_place(uint32_t quad, uint32_t quad_lane) {
    return quad_lane * 8 + (quad ^ 2 * quad_lane);
}

// Among a tile's words, where a word of the lane in `place` lies. Lanes load four words at once
// while they can, then two, then one, and each such load covers consecutive addresses.
__host__ __device__ constexpr uint32_t word_position(uint32_t bits, uint32_t place, uint32_t word) {
    const uint32_t run = word < (bits & ~3u) ? 4 : word < (bits & ~1u) ? 2 : 1;
    return (word & ~(run - 1)) * kLanes + place * run + (word & (run - 1));
}

// Where the vec4 around a row and column lies.
struct Vec4Position {
    const Matrix& matrix;
    uint32_t bits;
    uint32_t row;
    uint32_t col;

    DEVICE uint32_t quad_lane() const { return col % 16 / 4; }
    DEVICE uint32_t even_fragment() const { return col % TILE_COLS / 16 * 2; }
    DEVICE uint32_t fragment() const { return even_fragment() + row % 2; }

    // A word of one of the lanes that hold the row, each of which loads `lane_words` with it.
    // `Index` counts the `T`s of a row tile. A `lane_place` is a multiple of the quad lane, with
    // the quad's bits flipped. That comes last, so that rows share the rest.
    template <class T = uint32_t, class Index = uint64_t>
    DEVICE const T* address(uint32_t quad_lane, uint32_t index, uint32_t lane_words) const {
        static_assert(lane_place(5, 3) == (3 * lane_place(0, 1) ^ 5));
        constexpr uint32_t kWords = sizeof(T) / sizeof(uint32_t);
        const uint32_t lane_size = lane_words / kWords;
        const uint32_t within = (index & -lane_words) * (kLanes / kWords) +
                                quad_lane * lane_place(0, 1) * lane_size +
                                (index & (lane_words - 1)) / kWords;
        const Index first_row = Index{col / TILE_COLS} * (bits * kLanes / kWords) + within;
        return as<T>(matrix.codes(row / TILE_ROWS, bits)) +
               (first_row ^ row % TILE_ROWS / 2 * lane_size);
    }

    // For constant `bits`. Row tiles can share an index of 32 bits, where that is enough.
    template <class T>
    DEVICE T load(uint32_t index, uint32_t lane_words) const {
        return __ldg(bits <= sizeof(T) ? address<T, uint32_t>(quad_lane(), index, lane_words)
                                       : address<T>(quad_lane(), index, lane_words));
    }

    DEVICE uint32_t word(uint32_t index, uint32_t lane_words) const {
        return load<uint32_t>(index, lane_words);
    }

    // Word `even + row % 2`, in a load that a lane's two rows can share.
    DEVICE uint32_t row_word(uint32_t even, uint32_t lane_words) const {
        const uint2 both = load<uint2>(even, lane_words);
        return row % 2 ? both.y : both.x;
    }
};

// One lane's share of a tile.
template <int Bits>
struct Codes {
    uint32_t words[Bits];

    static DEVICE int place() { return lane_place(quad_id(), quad_lane()); }

    // The bytes from a tile's start to a lane's first word.
    static DEVICE uint32_t lane_offset() {
        return word_position(Bits, place(), 0) * sizeof(uint32_t);
    }

    // `mine` is a tile plus `lane_offset`, and `load` reads a word, a uint2 or a uint4.
    template <class Load>
    static DEVICE Codes read(const uint8_t* mine, Load load) {
        Codes codes;
        const auto at = [&](int word) {
            const int lane_words = word_position(Bits, 1, word) - word_position(Bits, 0, word);
            const int first_words = word_position(Bits, 1, 0);
            return as<uint32_t>(mine) + word * kLanes + place() * (lane_words - first_words);
        };
#pragma unroll
        for (int word = 0; word < (Bits & ~3); word += 4) {
            const uint4 four = load(as<uint4>(at(word)));
            memcpy(codes.words + word, &four, sizeof four);
        }
        if constexpr (Bits % 4 >= 2) {
            const uint2 two = load(as<uint2>(at(Bits & ~3)));
            memcpy(codes.words + (Bits & ~3), &two, sizeof two);
        }
        if constexpr (Bits % 2 == 1) {
            codes.words[Bits - 1] = load(at(Bits - 1));
        }
        return codes;
    }
};

// A tile as A operands. Step `s` meets the activations of columns `32 * (s % 2)` on.
template <int Steps>
struct Fragments {
    uint32_t step[Steps][4];
};

template <int Steps, class Operand>
DEVICE Fragments<Steps> each_fragment(Operand operand) {
    Fragments<Steps> fragments;
#pragma unroll
    for (int fragment = 0; fragment < 4 * Steps; ++fragment) {
        fragments.step[fragment / 4][fragment % 4] = operand(fragment);
    }
    return fragments;
}

// A tile as f16 A operands: for the first and the last two columns of every vec4, and for each
// step.
struct HalfFragments {
    uint4 of[2][kTileSteps];
};

// `Bytes` bytes, as they lie in memory. They stay packed until they are used, so that nothing waits
// for their load.
template <int Bytes>
struct Packed {
    uint32_t words[Bytes > 4 ? Bytes / 4 : 1];

    // `load` reads a value of any width.
    template <class Load>
    static DEVICE Packed read(const uint8_t* source, Load load) {
        Packed packed = {};
        if constexpr (Bytes == 1) {
            packed.words[0] = load(source);
        } else if constexpr (Bytes == 2) {
            packed.words[0] = load(as<uint16_t>(source));
        } else if constexpr (Bytes > 0) {
            using Wide = std::conditional_t<Bytes == 4, uint32_t,
                                            std::conditional_t<Bytes == 8, uint2, uint4>>;
            const Wide wide = load(as<Wide>(source));
            memcpy(packed.words, &wide, Bytes);
        }
        return packed;
    }

    // The bytes from `offset` on, which must not cross a word.
    DEVICE uint32_t from(int offset) const {
        return offset < Bytes ? words[offset / 4] >> (offset % 4 * 8) : 0;
    }
};

// Field `index` of a word, from its low bits on.
template <int Bits>
DEVICE uint32_t bit_field(uint32_t word, uint32_t index) {
    return word >> (index * Bits) & ((1u << Bits) - 1);
}

// The same less `zero`, as a float. It goes into the mantissa of 2^23, since I2F is slow.
template <int Bits>
DEVICE float field_value(uint32_t word, uint32_t index, int zero) {
    constexpr uint32_t kTwoToThe23 = 0x4b000000;
    const uint32_t biased = mask_and_flip(word >> (index * Bits), (1u << Bits) - 1, kTwoToThe23);
    return __uint_as_float(biased) - (0x1p23f + zero);
}

// What a record, and the codes themselves, hold for one row of one tile.
struct RowScales {
    // The scale bytes.
    uint32_t first;
    uint32_t second;
    uint32_t sub_scales;
};

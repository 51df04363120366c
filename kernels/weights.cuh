// The one resident weight layout, which every kernel tier reads.
//
// f32 weights stay row-major, with rows padded to whole float4s.
//
// Integer weights are cut into tiles of 16 rows by 64 columns, stored row tile after row tile, so
// that a warp streams its 16 rows from consecutive addresses. A tile is stored as the A operands of
// two m16n8k32 steps: eight fragments of four bytes for each lane.
//
//   lane     = 4 * (row / 2) + (col % 16) / 4
//   fragment = 2 * (col / 16) + row % 2
//   byte     = col % 4
//
// A lane has `bits` words. Fragment f is field f / bits of each byte of word f % bits, in two's
// complement. Shifting a field to the top of its byte and masking gives a signed 8-bit operand that
// is the weight times a power of two, so no format needs a zero point. Padding is zero.
//
// The hardware pairs rows g and g + 8 in a lane. We give it rows 2g and 2g + 1 instead, so a lane's
// outputs, and its scales, are neighbours. Scales follow the tiles as [row tile][group][16 rows].
#pragma once

#include "common.cuh"

constexpr int kStepCols = 32;
constexpr int kTileSteps = TILE_COLS / kStepCols;
constexpr int kStageTiles = STAGE_COLS / TILE_COLS;
constexpr int kTileFragments = 8;
constexpr int kGroupScaleBytes = TILE_ROWS * sizeof(float);

__host__ __device__ constexpr uint32_t tile_bytes(uint32_t bits) {
    return TILE_ROWS * TILE_COLS * bits / 8;
}

// Lanes load at most four words at once, so q8 keeps a tile as two halves of four words per lane.
__host__ __device__ constexpr uint32_t words_per_load(uint32_t bits) { return bits < 4 ? bits : 4; }

DEVICE uint32_t row_tiles(const Layout& layout) { return ceil_div(layout.rows, TILE_ROWS); }

DEVICE const uint8_t* row_tile_codes(const Layout& layout, const uint8_t* weights, uint32_t tile) {
    return weights + uint64_t{tile} * layout.col_tiles * tile_bytes(layout.bits);
}

DEVICE const float* row_tile_scales(const Layout& layout, const uint8_t* weights, uint32_t tile) {
    return as<float>(weights + layout.scales_offset) + uint64_t{tile} * layout.groups * TILE_ROWS;
}

// Field `field` of each byte as a signed byte: the weight times 2^(8 - bits).
DEVICE uint32_t top_aligned(uint32_t word, uint32_t bits, uint32_t field) {
    const uint32_t byte_mask = (0xff00u >> bits) & 0xffu;
    return (word << (8 - bits * (field + 1))) & (byte_mask * 0x01010101u);
}

// An integer format. `ScaledSteps` MMA steps are summed exactly before a scale applies; 0 means
// that one scale covers the row.
template <int Bits, int ScaledSteps>
struct IntegerFormat {
    static constexpr int kBits = Bits;
    static constexpr bool kGrouped = ScaledSteps > 0;
    static constexpr int kScaledSteps = kGrouped ? ScaledSteps : kTileSteps;
    static constexpr int kTileScales = kTileSteps / kScaledSteps;
    static constexpr int kTileBytes = tile_bytes(Bits);
};

using Q8 = IntegerFormat<8, 0>;
using Q4 = IntegerFormat<4, 0>;
using Q2 = IntegerFormat<2, 0>;
// For every power-of-two group size from 64 on.
using Q4Group64 = IntegerFormat<4, 2>;
using Q4Group32 = IntegerFormat<4, 1>;

// One lane's share of a tile.
template <int Bits>
struct Codes {
    uint32_t words[Bits];

    // `load` reads a uint2 or a uint4.
    template <class Load>
    static DEVICE Codes read(const uint8_t* tile, Load load) {
        if constexpr (Bits == 2) {
            const uint2 v = load(as<uint2>(tile) + lane_id());
            return {{v.x, v.y}};
        } else if constexpr (Bits == 4) {
            const uint4 v = load(as<uint4>(tile) + lane_id());
            return {{v.x, v.y, v.z, v.w}};
        } else {
            const uint4 v = load(as<uint4>(tile) + lane_id());
            const uint4 w = load(as<uint4>(tile) + kLanes + lane_id());
            return {{v.x, v.y, v.z, v.w, w.x, w.y, w.z, w.w}};
        }
    }

    static DEVICE Codes from_global(const uint8_t* tile, CachePolicy policy) {
        return read(tile, [=](auto* source) { return load_past_l1(source, policy); });
    }

    static DEVICE Codes from_shared(const uint8_t* tile) {
        return read(tile, [](auto* source) { return *source; });
    }
};

// A tile as A operands.
struct Fragments {
    uint32_t step[kTileSteps][4];
};

template <int Bits>
DEVICE Fragments unpack(const Codes<Bits>& codes) {
    Fragments fragments;
#pragma unroll
    for (int f = 0; f < kTileFragments; ++f) {
        fragments.step[f / 4][f % 4] = top_aligned(codes.words[f % Bits], Bits, f / Bits);
    }
    return fragments;
}

// The readers below give any four neighbouring weights as floats, for the kernels that work in f32.
// `fetch` only issues loads, so other work can go between it and `decode`. `col` is a multiple
// of 4. Columns past the row's end give filler.

struct FloatReader {
    using Raw = float4;

    const Layout& layout;
    const uint8_t* weights;

    DEVICE const float4* address(uint32_t row, uint32_t col) const {
        const uint32_t quads = ceil_div(layout.cols, 4);
        return as<float4>(weights) + uint64_t{row} * quads + min(col / 4, quads - 1);
    }

    DEVICE Raw fetch(uint32_t row, uint32_t col) const { return __ldg(address(row, col)); }

    DEVICE float4 decode(Raw raw, uint32_t, uint32_t) const { return raw; }
};

// `SharedScale` promises that `group_shift` applies, and that a quad never straddles two groups.
template <bool SharedScale>
struct CodeReader {
    struct Raw {
        uint32_t word;
        float scale;
    };

    const Layout& layout;
    const uint8_t* weights;

    DEVICE Raw fetch(uint32_t row, uint32_t col) const {
        const uint32_t bits = layout.bits;
        const uint32_t lane = row % TILE_ROWS / 2 * 4 + col % 16 / 4;
        const uint32_t word = fragment(row, col) & (bits - 1);
        const uint32_t index = (word / 4 * kLanes + lane) * words_per_load(bits) + word % 4;
        const uint8_t* tile =
            row_tile_codes(layout, weights, row / TILE_ROWS) +
            uint64_t{min(col / TILE_COLS, layout.col_tiles - 1)} * tile_bytes(bits);
        return {__ldg(as<uint32_t>(tile) + index), scale(row, col)};
    }

    DEVICE float4 decode(Raw raw, uint32_t row, uint32_t col) const {
        const uint32_t field = fragment(row, col) >> (__ffs(layout.bits) - 1);
        const uint32_t bytes = top_aligned(raw.word, layout.bits, field);
        float4 quad;
        quad.x = code(bytes, 0) * raw.scale;
        quad.y = code(bytes, 1) * (SharedScale ? raw.scale : scale(row, col + 1));
        quad.z = code(bytes, 2) * (SharedScale ? raw.scale : scale(row, col + 2));
        quad.w = code(bytes, 3) * (SharedScale ? raw.scale : scale(row, col + 3));
        return quad;
    }

  private:
    static DEVICE uint32_t fragment(uint32_t row, uint32_t col) {
        return col % TILE_COLS / 16 * 2 + row % 2;
    }

    DEVICE float scale(uint32_t row, uint32_t col) const {
        const uint32_t group = SharedScale ? col >> layout.group_shift : col / layout.group_cols;
        const float* scales = row_tile_scales(layout, weights, row / TILE_ROWS);
        return __ldg(scales + uint64_t{min(group, layout.groups - 1)} * TILE_ROWS +
                     row % TILE_ROWS);
    }

    // Converts by placing the offset byte in a float's mantissa, since I2F runs at a quarter rate.
    // The exponent undoes the top alignment.
    DEVICE float code(uint32_t bytes, int index) const {
        const uint32_t exponent = (127 + 23 - 8 + layout.bits) << 23;
        const uint32_t offset = __byte_perm(bytes ^ 0x80808080u, exponent, 0x7640 + index);
        return __uint_as_float(offset) - __uint_as_float(exponent | 0x80);
    }
};

// Calls `body` with the reader for a matrix, so that its loops hold no test of the format.
template <class Body>
DEVICE void with_reader(const Layout& layout, const uint8_t* weights, Body body) {
    if (layout.bits == 32) {
        body(FloatReader{layout, weights});
    } else if (layout.group_shift >= 2) {
        body(CodeReader<true>{layout, weights});
    } else {
        body(CodeReader<false>{layout, weights});
    }
}

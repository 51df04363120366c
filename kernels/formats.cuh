// What the tensor-core kernels know about each format: its operands and its scales.
#pragma once

#include "weights.cuh"

// The scales of `Rows` neighbouring rows as they lie in memory. They stay packed until they are
// used, so that nothing waits for their load.
template <class Scale, int Rows>
struct PackedScales {
    static constexpr int kBytes = Rows * sizeof(Scale);

    uint32_t words[ceil_div(kBytes, sizeof(uint32_t))];

    // `load` reads a value of any width.
    template <class Load>
    static DEVICE PackedScales read(const Scale* source, Load load) {
        if constexpr (kBytes == 1) {
            return {{load(as<uint8_t>(source))}};
        } else if constexpr (kBytes == 2) {
            return {{load(as<uint16_t>(source))}};
        } else if constexpr (kBytes == 4) {
            return {{load(as<uint32_t>(source))}};
        } else {
            const uint2 v = load(as<uint2>(source));
            return {{v.x, v.y}};
        }
    }

    // A row's scale in the low bits.
    DEVICE uint32_t bits(int row) const {
        return words[row * sizeof(Scale) / 4] >> (row * sizeof(Scale) % 4 * 8);
    }
};

// `ScaledSteps` MMA steps are summed before a scale applies; 0 means that one scale covers the row.
// The other formats start from this one, and replace what differs.
template <int Bits, int ScaledSteps>
struct IntegerFormat {
    using Scale = float;

    static constexpr int kBits = Bits;
    static constexpr bool kGrouped = ScaledSteps > 0;
    static constexpr int kScaledSteps = kGrouped ? ScaledSteps : kTileSteps;
    static constexpr int kTileScales = kTileSteps / kScaledSteps;
    static constexpr int kTileBytes = tile_bytes(Bits);
    // Whether it multiplies activations that are halves, and has one scale for all rows of a tile.
    static constexpr bool kHalves = false;
    // Planes in a stage of prepared activations.
    static constexpr int kPlanes = MAX_LIMBS;

    // Called by the whole block, before it unpacks.
    static DEVICE void load_tables(const DeviceTables*) {}

    static DEVICE Fragments unpack(const Codes<Bits>& codes) {
        Fragments fragments;
#pragma unroll
        for (int f = 0; f < kTileFragments; ++f) {
            fragments.step[f / 4][f % 4] = top_aligned(codes.words[f % Bits], Bits, f / Bits);
        }
        return fragments;
    }

    // What a tile's codes add to the scales of the lane's first or second row. For a whole warp.
    static DEVICE uint32_t inner_scales(const Codes<Bits>&, uint32_t) { return 0; }

    // The factor on the `part`th run of a tile's columns.
    static DEVICE float scale(uint32_t stored, uint32_t, int) { return __uint_as_float(stored); }
};

using Q8 = IntegerFormat<8, 0>;
using Q4 = IntegerFormat<4, 0>;
using Q2 = IntegerFormat<2, 0>;
// For every power-of-two group size from 64 on.
using Q4Group64 = IntegerFormat<4, 2>;
using Q4Group32 = IntegerFormat<4, 1>;

// Flipping these turns signed bytes into offset ones, whose sums carry into no neighbour.
constexpr uint32_t kByteSigns = 0x80808080u;

// Four-bit floats, doubled so that they are integers. Fragment f is the four nibbles of half f % 2
// of word f / 2, which is how `prmt` takes its indices.
struct Mxfp4 : IntegerFormat<4, 1> {
    using Scale = uint8_t;

    static DEVICE uint32_t fragment(uint32_t nibbles) {
        constexpr uint32_t kNibbleSigns = 0x8888;
        return (kByteSigns + if_positive(nibbles) - if_positive(nibbles ^ kNibbleSigns)) ^
               kByteSigns;
    }

    static DEVICE Fragments unpack(const Codes<4>& codes) {
        Fragments fragments;
#pragma unroll
        for (int f = 0; f < kTileFragments; ++f) {
            fragments.step[f / 4][f % 4] = fragment(codes.words[f / 2] >> (f % 2 * 16));
        }
        return fragments;
    }

    static DEVICE float scale(uint32_t stored, uint32_t, int) {
        return __uint_as_float((stored & 0xffu) << 23);
    }

  private:
    // The magnitudes of four nibbles. An index with its top bit set makes `prmt` spread the sign of
    // the entry, which gives zero.
    static DEVICE uint32_t if_positive(uint32_t nibbles) {
        constexpr uint32_t kSmall = 0x03020100;
        constexpr uint32_t kLarge = 0x0c080604;
        uint32_t bytes;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(kSmall), "r"(kLarge), "r"(nibbles));
        return bytes;
    }
};

// Indices into a grid of four magnitudes, with a sign for each. Operands are four times the weight
// before its scale, and the grid's values must be below 128.
//
// Words 0 and 1 hold a byte for each fragment's index. Bit 8 * byte + fragment of word 2 is a sign.
// Two neighbouring lanes share runs of eight signs with even parity, so the odd lane's top byte is
// free. In a quad's lane 1 it holds the first row's two four-bit scales, and in lane 3 the
// second's.
struct E8 : IntegerFormat<3, 1> {
    using Scale = uint16_t;

    static constexpr int kSignWord = 2;
    static constexpr int kScaleShift = 24;
    static constexpr int kGridEntries = 256;

    // The signs of an odd lane, given its word and its neighbour's.
    static DEVICE uint32_t odd_lane_signs(uint32_t odd, uint32_t even) {
        constexpr uint32_t kStored = (1u << kScaleShift) - 1;
        uint32_t parity = (odd & kStored) ^ even;
        parity ^= parity << 16;
        parity ^= parity << 8;
        return (odd & kStored) | (parity & ~kStored);
    }

    static DEVICE void load_tables(const DeviceTables* tables) {
        for (uint32_t entry = threadIdx.x; entry < kGridEntries; entry += blockDim.x) {
            grid()[entry] = __ldg(tables->e8_grid + entry) | kByteSigns;
        }
        __syncthreads();
    }

    static DEVICE Fragments unpack(const Codes<3>& codes) {
        const uint32_t word = codes.words[kSignWord];
        const uint32_t neighbour = __shfl_xor_sync(kAllLanes, word, 1);
        const uint32_t signs = lane_id() % 2 ? odd_lane_signs(word, neighbour) : word;
        Fragments fragments;
#pragma unroll
        for (int f = 0; f < kTileFragments; ++f) {
            const uint32_t offset_bytes = grid()[codes.words[f / 4] >> (f % 4 * 8) & 0xffu];
            const uint32_t negative = signs >> f & 0x01010101u;
            // -v is ~(v - 1).
            fragments.step[f / 4][f % 4] =
                (offset_bytes - negative) ^ (negative * 0xffu) ^ kByteSigns;
        }
        return fragments;
    }

    static DEVICE uint32_t inner_scales(const Codes<3>& codes, uint32_t row) {
        return __shfl_sync(kAllLanes, codes.words[kSignWord], 2 * row + 1, 4);
    }

    // The block's half times the part's nibble plus a half. The nibble goes into the mantissa
    // of 16.
    static DEVICE float scale(uint32_t stored, uint32_t inner, int part) {
        constexpr uint32_t kSixteen = 0x41800000;
        constexpr int kUnitBit = 19;
        const uint32_t nibble = inner >> (kScaleShift + 4 * part - kUnitBit) & 0xfu << kUnitBit;
        return half_value(stored) * (__uint_as_float(kSixteen | nibble) - 15.5f);
    }

  private:
    static DEVICE uint32_t* grid() {
        __shared__ uint32_t entries[kGridEntries];
        return entries;
    }
};

// E4M3 bytes, which half_mma.cuh widens to halves.
struct Fp8 : IntegerFormat<8, 2> {
    static constexpr bool kHalves = true;
    static constexpr int kPlanes = HALF_PLANES;
};

// A lane's codes of one tile, and the grouped scales of `Rows` of its rows.
template <class Format, int Rows>
struct Tile {
    static constexpr int kScaledRows = Format::kHalves ? 1 : Rows;
    using Scales = PackedScales<typename Format::Scale, kScaledRows>;
    // For each run of columns, and each row.
    struct Factors {
        float of[Format::kTileScales][Rows];
    };

    Codes<Format::kBits> codes;
    Scales scales[Format::kTileScales];

    // `first_row` is 1 if the lane keeps only the second of its two rows. For a whole warp.
    DEVICE Factors factors(uint32_t first_row = 0) const {
        Factors factors;
#pragma unroll
        for (int row = 0; Format::kGrouped && row < Rows; ++row) {
            const uint32_t inner = Format::inner_scales(codes, first_row + row);
#pragma unroll
            for (int part = 0; part < Format::kTileScales; ++part) {
                factors.of[part][row] =
                    Format::scale(scales[part].bits(row % kScaledRows), inner, part);
            }
        }
        return factors;
    }
};

// Loads the tiles of one row tile from global memory straight into registers.
template <class Format, int Rows>
class TileSource {
    using Scale = typename Format::Scale;
    using Loaded = Tile<Format, Rows>;
    static constexpr int kGroupStride = Format::kHalves ? 1 : TILE_ROWS;

  public:
    TileSource() = default;

    // `row` is the first of the lane's `Rows` within the tile.
    DEVICE TileSource(const Layout& layout, const uint8_t* weights, uint32_t row_tile, uint32_t row)
        : codes_(row_tile_codes(layout, weights, row_tile)) {
        if constexpr (Format::kHalves) {
            scales_ = fp8_scales(layout, weights, row_tile);
        } else {
            scales_ = row_tile_scales<Scale>(layout, weights, row_tile) + row;
        }
    }

    DEVICE const uint8_t* address(uint32_t tile) const {
        return codes_ + uint64_t{tile} * Format::kTileBytes;
    }

    // A tile that is not `present` has zeros for its codes and its scales.
    DEVICE Loaded load(const Layout& layout, uint32_t tile, bool present,
                       CachePolicy policy) const {
        Loaded loaded = {};
        if (present) {
            loaded.codes = loaded.codes.from_global(address(tile), policy);
        }
#pragma unroll
        for (int part = 0; Format::kGrouped && part < Format::kTileScales; ++part) {
            const uint32_t col = tile * TILE_COLS + part * kStepCols;
            const uint32_t group = min(col >> layout.group_shift, layout.groups - 1);
            if (present) {
                loaded.scales[part] = Loaded::Scales::read(scales_ + uint64_t{group} * kGroupStride,
                                                           [](auto* at) { return __ldg(at); });
            }
        }
        return loaded;
    }

  private:
    const uint8_t* codes_;
    const Scale* scales_;
};

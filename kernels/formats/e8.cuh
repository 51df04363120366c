// E8: indices into a grid of four magnitudes, with a sign for each. Operands are four times the
// weight before its scale, and the grid's values must be below 128.
//
// Words 0 and 1 hold a byte for each fragment's index. Bit 8 * byte + fragment of word 2 is a sign.
// Two neighbouring lanes share runs of eight signs with even parity, so the odd lane's top byte is
// free. In a quad's lane 1 it holds the first row's two four-bit scales, and in lane 3 the
// second's.
//
// The grid lies in shared memory `Copies` times, side by side. With a copy for each lane, lookups
// never meet in a bank. That pays where every lookup serves only a token or two.
#pragma once

#include "formats/format.cuh"

// The caller's block that holds a weight.
struct E8Block {
    static constexpr uint32_t kCols = 256;
    static constexpr uint32_t kBytes = 98;
    static constexpr uint32_t kWordsOffset = 64;
    static constexpr uint32_t kScaleOffset = 96;

    SourceRow row;
    uint32_t col;

    DEVICE uint64_t start() const { return uint64_t{col / kCols} * kBytes; }
    DEVICE uint32_t index() const { return row[start() + col % kCols / 4]; }
    DEVICE uint32_t word() const {
        return row.u32(start() + kWordsOffset + col % kCols / kStepCols * 4);
    }
    DEVICE uint32_t sub_scale() const { return word() >> 28; }

    // Of the four weights from this one on. The last of a run of eight is not stored.
    DEVICE uint32_t signs() const {
        return (word() >> (col % kStepCols / 8 * 7) & 0x7fu) >> (col % 8) & 0xfu;
    }

    // colibri's CPU code reads a subnormal half as if its exponent were 1, and so must we.
    DEVICE uint32_t scale() const {
        constexpr uint32_t kLowestExponent = 0x400;
        const uint32_t half = row.u16(start() + kScaleOffset);
        const uint32_t magnitude = half & 0x7fffu;
        return magnitude > 0 && magnitude < kLowestExponent ? half | kLowestExponent : half;
    }
};

template <int Copies>
struct E8With : TiledFormat<Coding::E8> {
    struct Raw {
        // A byte for each weight, of which `signs` uses the lowest bit.
        uint32_t magnitudes;
        uint32_t signs;
        float scale;
    };

    static constexpr uint32_t kScaledSteps = 0b11;
    static constexpr int kOperandFactor = 4;
    static constexpr int kSignWord = 2;
    static constexpr int kScaleShift = 24;
    static constexpr int kGridEntries = 256;
    static constexpr bool kScalesInCodes = true;
    static constexpr bool kSlowToUnpack = true;

    template <class>
    static DEVICE uint32_t repack(const SourceLane& source, uint32_t word) {
        const auto block = [&](uint32_t f) { return E8Block{source.row(f), source.col(f)}; };
        uint32_t packed = 0;
        for (uint32_t byte = 0; word < kSignWord && byte < 4; ++byte) {
            packed |= block(word * 4 + byte).index() << (8 * byte);
        }
        for (uint32_t fragment = 0; word == kSignWord && fragment < kTileFragments; ++fragment) {
            // The product moves bit i to byte i.
            packed |= (block(fragment).signs() * 0x00204081u & kEachByte) << fragment;
        }
        for (uint32_t step = 0; word == kSignWord && source.lane % 2 && step < kTileSteps; ++step) {
            packed |= block(4 * step + source.lane % 4 / 2).sub_scale() << (kScaleShift + 4 * step);
        }
        return packed;
    }

    static DEVICE uint32_t source_scale(const SourceRow& row, uint32_t group, uint32_t byte) {
        return E8Block{row, group * kGroupCols}.scale() >> (8 * byte) & 0xffu;
    }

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
            const uint32_t bytes = __ldg(tables->e8_grid + entry) | kByteSigns;
            if constexpr (Copies == 1) {
                grid()[entry] = bytes;
            } else {
                // Neighbouring threads start at different copies, and so in different banks.
#pragma unroll
                for (uint32_t vec4 = 0; vec4 < Copies / 4; ++vec4) {
                    as<uint4>(grid() + entry * Copies)[(vec4 + entry) % (Copies / 4)] = {
                        bytes, bytes, bytes, bytes};
                }
            }
        }
        __syncthreads();
    }

    // Half of these steps are multiplications, which leaves the logic unit to the other half.
    static DEVICE Fragments<kTileSteps> unpack(const Codes<3>& codes, uint2) {
        const uint32_t word = codes.words[kSignWord];
        const uint32_t neighbour = __shfl_xor_sync(kAllLanes, word, 1);
        const uint32_t signs = lane_id() % 2 ? odd_lane_signs(word, neighbour) : word;
        return each_fragment<kTileSteps>([&](int f) {
            const uint32_t offset_bytes = look_up(codes.words[f / 4], f % 4);
            const uint32_t negative = permute_bytes(signs << (7 - f), 0, kSpreadSigns);
            // -v is ~(v - 1), and this product is -1 in each byte that `negative` fills.
            const uint32_t lowered = offset_bytes + negative * kEachByte;
            return lowered ^ negative ^ kByteSigns;
        });
    }

    static DEVICE uint32_t sub_scales(const Codes<3>& codes, uint2, uint32_t row) {
        return __shfl_sync(kAllLanes, codes.words[kSignWord], 2 * row + 1, 4);
    }

    // The block's half times the step's nibble plus a half. The nibble goes into the mantissa
    // of 16.
    static DEVICE float scale(RowScales scales, int step) {
        constexpr uint32_t kSixteen = 0x41800000;
        constexpr int kUnitBit = 19;
        const uint32_t nibble =
            scales.sub_scales >> (kScaleShift + 4 * step - kUnitBit) & 0xfu << kUnitBit;
        return half_value(scales.first) * (__uint_as_float(kSixteen | nibble) - 15.5f);
    }

    // With any grid.
    static DEVICE Raw fetch(const Matrix& matrix, uint32_t row, uint32_t col) {
        const Vec4Position at = {matrix, kBits, row, col};
        const auto signs = [&](uint32_t lane) { return __ldg(at.address(lane, kSignWord, 1)); };
        const uint32_t even = signs(at.quad_lane() & ~1u);
        const uint32_t odd = odd_lane_signs(signs(at.quad_lane() | 1u), even);
        const uint32_t step = at.even_fragment() / 4;
        const uint32_t index = at.word(step, 2) >> (at.fragment() % 4 * 8) & 0xffu;
        RowScales scales = fetch_scales<E8With>(matrix, row, col);
        scales.sub_scales = signs(2 * (row % 2) + 1);
        return {__ldg(matrix.tables->e8_grid + index),
                (at.quad_lane() % 2 ? odd : even) >> at.fragment(),
                scale(scales, step) / kOperandFactor};
    }

    static DEVICE float dequant(const Matrix&, Raw raw, uint32_t, uint32_t, uint32_t place) {
        const uint32_t shift = place * 8;
        const float magnitude = raw.magnitudes >> shift & 0xffu;
        return magnitude * (raw.signs >> shift & 1 ? -raw.scale : raw.scale);
    }

  private:
    // For `permute_bytes`: each byte's sign, spread over it.
    static constexpr uint32_t kSpreadSigns = 0xba98;

    // The entry that one byte of `indices` names. A dot product makes its address in one step.
    static DEVICE uint32_t look_up(uint32_t indices, int byte) {
        constexpr uint32_t kStride = Copies * sizeof(uint32_t);
        const uint32_t copy = lane_id() % Copies * sizeof(uint32_t);
#if __CUDA_ARCH__ >= 610
        const uint32_t offset = __dp4a(indices, kStride << (8 * byte), copy);
#else
        const uint32_t offset = (indices >> (8 * byte) & 0xffu) * kStride + copy;
#endif
        return *as<uint32_t>(as<uint8_t>(grid()) + offset);
    }

    static DEVICE uint32_t* grid() {
        __shared__ __align__(16) uint32_t entries[kGridEntries * Copies];
        return entries;
    }
};

using E8 = E8With<1>;

template <>
struct GemvVariant<E8> {
    using Format = E8With<kLanes>;
};

// The warp-wide multiply of one step of a tile with eight columns of activations, on each kind of
// hardware. The integer ones all compute the same sums.
//
// `b` holds a lane's four B fragments for the tile, of which a step takes the half that it meets.
#pragma once

#include "arch/mma_s8.cuh"
#include "common/mma_bf16.cuh"
#include "formats/format.cuh"

DEVICE uint32_t step_fragment(uint4 b, int step, int index) {
    return index == 0 ? (step % 2 ? b.z : b.x) : (step % 2 ? b.w : b.y);
}

struct UnpackingMma {
    template <class Format>
    static constexpr int kOperandFactor = Format::kOperandFactor;

    template <class Format>
    static DEVICE auto operands(const Codes<Format::kBits>& codes, uint2 sub_scales) {
        return Format::unpack(codes, sub_scales);
    }
};

// Without tensor cores: shuffles bring each lane the rows and columns of its four outputs.
struct Dp4aMma : UnpackingMma {
    static DEVICE void multiply(int (&c)[4], const uint32_t (&a)[4], int step, uint4 b) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t own = step_fragment(b, step, half);
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                const int row0 = __shfl_sync(kAllLanes, a[2 * half], k, 4);
                const int row1 = __shfl_sync(kAllLanes, a[2 * half + 1], k, 4);
                const int col0 = __shfl_sync(kAllLanes, own, quad_lane() * 8 + k);
                const int col1 = __shfl_sync(kAllLanes, own, quad_lane() * 8 + 4 + k);
                c[0] = dot4(row0, col0, c[0]);
                c[1] = dot4(row0, col1, c[1]);
                c[2] = dot4(row1, col0, c[2]);
                c[3] = dot4(row1, col1, c[3]);
            }
        }
    }

    static DEVICE int dot4(int a, int b, int sum) {
#if __CUDA_ARCH__ >= 610
        return __dp4a(a, b, sum);
#else
        for (int shift = 0; shift < 32; shift += 8) {
            sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
        }
        return sum;
#endif
    }
};

struct S8Mma : UnpackingMma {
    static DEVICE void multiply(int (&c)[4], const uint32_t (&a)[4], int step, uint4 b) {
        mma_s8(c, a, step_fragment(b, step, 0), step_fragment(b, step, 1));
    }

    // For a format of four steps, each of which has zeros for half its columns. From sm_80 on.
    static DEVICE void multiply_half(int (&c)[4], const uint32_t (&a)[4], int step, uint4 b) {
        const int half = step / kTileSteps;
        mma_s8(c, {a[2 * half], a[2 * half + 1]}, step_fragment(b, step, half));
    }
};

// For q4 weights and 4-bit activations: the whole tile in one instruction, with no unpacking.
struct S4Mma {
    template <class Format>
    static constexpr int kOperandFactor = 1;

    template <class Format>
    static DEVICE Fragments<kTileSteps> operands(const Codes<4>& codes, uint2) {
        return {{{codes.words[0], codes.words[1], codes.words[2], codes.words[3]}}};
    }

    static DEVICE void multiply(int (&c)[4], const uint32_t (&a)[4], int step, uint4 b) {
        if (step == 0) {
            mma_s4(c, a, interleave(b.x, b.z), interleave(b.y, b.w));
        }
    }

    // Packs the two steps' activations as the weights are packed: the first in the low nibbles.
    static DEVICE uint32_t interleave(uint32_t first, uint32_t second) {
        return (first & 0x0f0f0f0fu) | (second << 4 & 0xf0f0f0f0u);
    }
};

// A whole tile of f16 or bf16 operands. `b` is a lane's fragments from the two planes of the high
// halves, or of the low ones.
template <bool Bf16>
struct HalfMma : UnpackingMma {
    static DEVICE void multiply(float (&c)[4], const HalfFragments& a, const uint4* b) {
        const auto mma = [&](uint4 operands, uint32_t b0, uint32_t b1) {
            Bf16 ? mma_bf16_f16(c, operands, b0, b1) : mma_f16(c, operands, b0, b1);
        };
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
            mma(a.of[pair][0], b[pair].x, b[pair].y);
            mma(a.of[pair][1], b[pair].z, b[pair].w);
        }
    }
};

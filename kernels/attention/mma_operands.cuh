// f32-grade products with a cache on 16-bit tensor cores, for each type of cache, from sm_80 on.
//
// A 16-bit cache is an operand as it stands, so only queries and softmax weights are split into
// parts. An f32 cache is split too, into a high and a low plane.
//
//   cache  parts   MMAs  range
//   f16    2 f16   2     queries and weights are scaled by a power of two
//   bf16   3 bf16  3     that of f32
//   f32    2 f16   3     each token is scaled as well
//
// Under `COLI_CUDA_F16`, an f16 cache may meet only the high parts, in one MMA.
#pragma once

#include <type_traits>

#include "arch/mma_bf16.cuh"
#include "attention/kv_view.cuh"

struct RoundingF16Element : F16Element {};

template <class Element>
struct Operands {
    static constexpr bool kRounds = std::is_same_v<Element, RoundingF16Element>;
    static constexpr bool kBf16 = std::is_same_v<Element, Bf16Element>;
    static constexpr int kParts = kBf16 ? 3 : kRounds ? 1 : 2;
    static constexpr int kPlanes = sizeof(typename Element::Bits) / sizeof(uint16_t);

    // 16 rows by 16 terms, largest part first.
    struct A {
        uint32_t parts[kParts][4];

        // Sets one of the fragment's four registers in each part.
        DEVICE void set(int index, float first, float second, float factor) {
            if constexpr (kBf16) {
#pragma unroll
                for (int part = 0; part < kParts; ++part) {
                    parts[part][index] = pack_bf16(first, second);
                    const float2 rounded = Bf16Element::unpack(parts[part][index]);
                    first = __fsub_rn(first, rounded.x);
                    second = __fsub_rn(second, rounded.y);
                }
            } else if constexpr (kRounds) {
                parts[0][index] = pack_halves(first * factor, second * factor);
            } else {
                const SplitPair pair(first, second, factor);
                parts[0][index] = pair.high;
                parts[1][index] = pair.low;
            }
        }
    };

    // Two fragments of 16 terms by 8 columns.
    struct B {
        uint4 planes[kPlanes];
    };

    // Adds to two results each: the product of the largest parts to `major`, and the rest to
    // `minor`, which may be the same.
    static DEVICE void multiply(float (*major)[4], float (*minor)[4], const A& a, const B& b) {
#pragma unroll
        for (int part = kParts - 1; part > 0; --part) {
            multiply_pair(minor, a.parts[part], b.planes[0]);
        }
        if constexpr (kPlanes > 1) {
            multiply_pair(minor, a.parts[0], b.planes[1]);
        }
        multiply_pair(major, a.parts[0], b.planes[0]);
    }

  private:
    static DEVICE void multiply_pair(float (*c)[4], const uint32_t (&part)[4], uint4 b) {
        const uint4 a = {part[0], part[1], part[2], part[3]};
        if constexpr (kBf16) {
            mma_bf16(c[0], a, b.x, b.y);
            mma_bf16(c[1], a, b.z, b.w);
        } else {
            mma_f16(c[0], a, b.x, b.y);
            mma_f16(c[1], a, b.z, b.w);
        }
    }
};

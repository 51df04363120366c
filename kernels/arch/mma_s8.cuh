// The 8-bit and 4-bit integer `mma.sync` instructions, from sm_75 on.
#pragma once

#include "common/common.cuh"

#if __CUDA_ARCH__ >= 800
#define DEFINE_INTEGER_MMA(name, shape, turing_shape, type)                         \
    DEVICE void name(int(&c)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) { \
        asm("mma.sync.aligned." shape ".row.col.s32." type "." type                 \
            ".s32 "                                                                 \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                        \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));        \
    }
#else
// Turing's instruction covers half the rows and half the depth.
#define DEFINE_INTEGER_MMA(name, shape, turing_shape, type)                         \
    DEVICE void name(int(&c)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) { \
        _Pragma("unroll") for (int i = 0; i < 4; ++i) {                             \
            asm("mma.sync.aligned." turing_shape ".row.col.s32." type "." type      \
                ".s32 "                                                             \
                "{%0, %1}, {%2}, {%3}, {%0, %1};"                                   \
                : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])                        \
                : "r"(a[i]), "r"(i < 2 ? b0 : b1));                                 \
        }                                                                           \
    }
#endif

DEFINE_INTEGER_MMA(mma_s8, "m16n8k32", "m8n8k16", "s8")
DEFINE_INTEGER_MMA(mma_s4, "m16n8k64", "m8n8k32", "s4")

// The same for 16 terms, from sm_80 on.
DEVICE void mma_s8(int (&c)[4], uint2 a, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
}

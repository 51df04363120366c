// f32-grade multiplication on f16 tensor cores.
//
// A value is scaled by a power of two into the top of the f16 range and split into a high and a low
// part, which keeps 22 bits. A product is then three MMAs: low * high, high * low, high * high.
#pragma once

#include "arch/mma_f16.cuh"
#include "common/vec4.cuh"

// The power of two that brings a set of values below 2^15, held as the biased exponent of their
// amax.
struct HalfScale {
    // Below this the factor would leave the f32 range. Such values just keep fewer bits.
    static constexpr uint32_t kMinExponent = 16;
    static constexpr uint32_t kAmaxBits = 14;
    static constexpr uint32_t kBias = 127;
    static constexpr uint32_t kMantissaBits = 23;

    uint32_t exponent = kMinExponent;

    // Widens the scale, if need be, to take this magnitude.
    DEVICE HalfScale including(float magnitude) const {
        return {max(exponent, __float_as_uint(magnitude) >> kMantissaBits)};
    }

    DEVICE float factor() const {
        return __uint_as_float((2 * kBias + kAmaxBits - exponent) << kMantissaBits);
    }

    DEVICE float inverse() const {
        return __uint_as_float((exponent - kAmaxBits) << kMantissaBits);
    }
};

DEVICE uint32_t pack_halves(float first, float second) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
    asm("{\n"
        ".reg .f16 first, second;\n"
        "cvt.rn.f16.f32 first, %1;\n"
        "cvt.rn.f16.f32 second, %2;\n"
        "mov.b32 %0, {first, second};\n"
        "}"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
}

DEVICE float2 unpack_halves(uint32_t pair) {
    float2 values;
    asm("{\n"
        ".reg .f16 first, second;\n"
        "mov.b32 {first, second}, %2;\n"
        "cvt.f32.f16 %0, first;\n"
        "cvt.f32.f16 %1, second;\n"
        "}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    uint32_t difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

DEVICE uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t sum;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
}

// Bytes `2 * pair` and the next of four signed ones, as halves of `kByteBias` more. A byte in
// offset binary becomes that under a high byte of 0x64.
constexpr float kByteBias = 1152;

DEVICE uint32_t biased_halves(uint32_t bytes, int pair) {
    return __byte_perm(bytes ^ 0x80808080u, 0x64646464u, pair == 0 ? 0x4140 : 0x4342);
}

// Two values, as a register of high halves and one of low halves.
struct SplitPair {
    uint32_t high;
    uint32_t low;

    DEVICE SplitPair(float first, float second, float factor) {
        first *= factor;
        second *= factor;
        high = pack_halves(first, second);
        const float2 rounded = unpack_halves(high);
        low = pack_halves(first - rounded.x, second - rounded.y);
    }
};

// Four pairs, grouped as MMAs take their operands: in consecutive registers.
struct SplitVec4 {
    uint4 high;
    uint4 low;

    static DEVICE SplitVec4 of(SplitPair a, SplitPair b, SplitPair c, SplitPair d) {
        return {{a.high, b.high, c.high, d.high}, {a.low, b.low, c.low, d.low}};
    }
};

// c[16 x 8] += a[16 x 16] * b[16 x 8]. `b` is two high registers and then two low ones.
DEVICE void split_mma(float (&c)[4], const SplitVec4& a, uint4 b) {
    mma_f16(c, a.low, b.x, b.y);
    mma_f16(c, a.high, b.z, b.w);
    mma_f16(c, a.high, b.x, b.y);
}

// The same parts for tf32, which has f32's range.
DEVICE float tf32_high(float value) {
    constexpr uint32_t kTf32Bits = 0xffffe000;
    return __uint_as_float(__float_as_uint(value) & kTf32Bits);
}

DEVICE float tf32_low(float value) { return value - tf32_high(value); }

// c[16 x 8] += a[16 x 8] * b[8 x 8].
DEVICE void split_mma_tf32(float (&c)[4], float4 a, float2 b) {
    const float4 high = each_of(a, [](float value) { return tf32_high(value); });
    const float4 low = each_of(a, [](float value) { return tf32_low(value); });
    mma_tf32(c, low, {tf32_high(b.x), tf32_high(b.y)});
    mma_tf32(c, high, {tf32_low(b.x), tf32_low(b.y)});
    mma_tf32(c, high, {tf32_high(b.x), tf32_high(b.y)});
}

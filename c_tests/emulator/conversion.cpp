// Moves, conversions, and arithmetic on pairs of f16.
#include <algorithm>
#include <cmath>

#include "decoder.hpp"
#include "floats.hpp"

using u32 = uint32_t;
using u64 = uint64_t;

// `mov` between a register and a vector of its parts.
static Action decode_packing(Decoder &d, bool packs) {
    const std::vector<Operand> pieces = d.elements(packs);
    const int bits = d.types[0].bits / pieces.size();
    const Operand whole = d.operand(!packs, d.types[0].bits == 64);
    const u64 mask = (u64(1) << bits) - 1;
    return [=](Warp &warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
            u64 value = packs ? 0 : warp.get(whole, lane);
            for (size_t p = 0; p < pieces.size(); p++) {
                if (packs) {
                    value |= (warp.get(pieces[p], lane) & mask) << p * bits;
                } else {
                    warp.set(pieces[p], lane, value >> p * bits & mask);
                }
            }
            if (packs) {
                warp.set(whole, lane, value);
            }
        });
    };
}

static Action decode_move(Decoder &d) {
    if (d.operands[0][0] == '{' || d.operands[1][0] == '{') {
        return decode_packing(d, d.operands[1][0] == '{');
    }
    const u32 mask = d.has("pred") ? 1 : ~0u;
    return d.types[0].bits == 64 ? lanewise<u64, u64>(d, [](u64 a) { return a; })
                                 : lanewise<u32, u32>(d, [=](u32 a) { return a & mask; });
}

static float from_e4m3(u32 byte) {
    return (byte & 0x7f) == 0x7f ? NAN : from_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
}

static Action decode_halves(Decoder &d) {
    auto pair = [&](auto round) {
        return lanewise<u32, float, float>(
            d, [=](float high, float low) { return round(high) << 16 | round(low); });
    };
    const auto each_half = [&](auto function) {
        return lanewise<u32, u32, u32>(d, [=](u32 a, u32 b) {
            return to_f16(function(from_f16(a >> 16), from_f16(b >> 16))) << 16 |
                   to_f16(function(from_f16(a), from_f16(b)));
        });
    };
    if ((d.is("mul") || d.is("sub")) && d.has("f16x2")) {
        return d.is("mul") ? each_half(std::multiplies()) : each_half(std::minus());
    }
    if (d.is("fma") && d.has("bf16x2")) {
        return lanewise<u32, u32, u32, u32>(d, [](u32 a, u32 b, u32 c) {
            const auto half = [&](int shift) {
                return to_bf16(
                    std::fma(from_bf16(a >> shift), from_bf16(b >> shift), from_bf16(c >> shift)));
            };
            return half(16) << 16 | half(0);
        });
    }
    if (d.is("fma") && d.has("f16x2")) {
        return lanewise<u32, u32, u32, u32>(d, [](u32 a, u32 b, u32 c) {
            const auto half = [&](int shift) -> u32 {
                const double exact =
                    double(from_f16(a >> shift)) * from_f16(b >> shift) + from_f16(c >> shift);
                return std::bit_cast<uint16_t>(_Float16(exact));
            };
            return half(16) << 16 | half(0);
        });
    }
    if (d.is("cvt") && d.has("e4m3x2")) {
        return lanewise<u32, u32>(
            d, [](u32 a) { return to_f16(from_e4m3(a >> 8)) << 16 | to_f16(from_e4m3(a)); });
    }
    if (!d.is("cvt") || !d.has("f32")) {
        return {};
    }
    return d.parts[1] == "f32"  ? lanewise<float, u32>(d, d.has("f16") ? from_f16 : from_bf16)
           : d.parts[1] != "rn" ? Action()
           : d.has("f16x2")     ? pair(to_f16)
           : d.has("bf16x2")    ? pair(to_bf16)
                                : lanewise<u32, float>(d, d.has("f16") ? to_f16 : to_bf16);
}

// An integer's low bits, extended as its type says.
static auto extender(Type type) {
    return [unused = 64 - type.bits, is_signed = type.kind == 's'](u64 value) -> u64 {
        return is_signed ? u64(int64_t(value << unused) >> unused) : value << unused >> unused;
    };
}

// Integers may stand in registers wider than their type.
template <class Result, class F> static Action from_integer(Decoder &d, F function) {
    return d.operand(1, true).is_wide ? lanewise<Result, u64>(d, function)
                                      : lanewise<Result, u32>(d, function);
}

template <class Result, class F> static Action from_float(Decoder &d, F function) {
    return d.types[1].bits == 64 ? lanewise<Result, double>(d, function)
                                 : lanewise<Result, float>(d, function);
}

template <class Result> static Action to_float(Decoder &d) {
    const Type source = d.types[1];
    if (d.has("rz") || d.has("rm") || d.has("rp")) {
        return {};
    }
    if (source.kind != 'f') {
        return from_integer<Result>(d, [=, extend = extender(source)](u64 a) {
            return source.kind == 's' ? Result(int64_t(extend(a))) : Result(extend(a));
        });
    }
    if (d.has("sat")) {
        return from_float<Result>(d, [](double a) { return a > 0 ? std::min(a, 1.0) : 0; });
    }
    return d.has("rzi")   ? from_float<Result>(d, [](double a) { return std::trunc(a); })
           : d.has("rni") ? from_float<Result>(d, [](double a) { return std::nearbyint(a); })
           : d.has("rmi") ? from_float<Result>(d, [](double a) { return std::floor(a); })
           : d.has("rpi") ? from_float<Result>(d, [](double a) { return std::ceil(a); })
                          : from_float<Result>(d, [](double a) { return a; });
}

template <class Result> static Action to_integer(Decoder &d) {
    if (d.types[1].kind != 'f') {
        return from_integer<Result>(d, [outer = extender(d.types[0]), inner = extender(d.types[1])](
                                           u64 a) { return outer(inner(a)); });
    }
    if (!d.has("s32") || !(d.has("rni") || d.has("rzi"))) {
        return {};
    }
    return from_float<Result>(d, [nearest = d.has("rni")](double a) -> int32_t {
        const double whole = nearest ? std::nearbyint(a) : std::trunc(a);
        return a != a ? 0 : std::clamp<double>(whole, INT32_MIN, INT32_MAX);
    });
}

Action decode_conversion(Decoder &d) {
    if (d.is("mov")) {
        return decode_move(d);
    }
    if (d.is("cvta")) {
        const u64 tag = u64(d.space()) << SPACE_SHIFT;
        return lanewise<u64, u64>(d, [by = d.has("to") ? -tag : tag](u64 a) { return a + by; });
    }
    if (d.has("f16") || d.has("f16x2") || d.has("bf16") || d.has("bf16x2")) {
        return decode_halves(d);
    }
    if (!d.is("cvt")) {
        return {};
    }
    const bool wide = d.operand(0).is_wide;
    if (d.types[0].kind == 'f') {
        return wide ? to_float<double>(d) : to_float<float>(d);
    }
    return wide ? to_integer<u64>(d) : to_integer<u32>(d);
}

// Instructions on integers, bits, predicates and floats. No multiply is fused with an add unless
// the PTX says so, and approximate functions are the host's exact ones.
#include <bit>
#include <cmath>
#include <limits>

#include "decoder.hpp"

using u32 = uint32_t;

template <class T> static Action decode_comparison(Decoder &d) {
    // A comparison is the set of outcomes for which it holds.
    enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8, ORDERED = LESS | EQUAL | GREATER };
    static const std::map<std::string, u32> OUTCOMES = {
        {"lt", LESS},         {"eq", EQUAL},           {"gt", GREATER},
        {"le", LESS | EQUAL}, {"ge", GREATER | EQUAL}, {"ne", LESS | GREATER},
        {"num", ORDERED},     {"nan", UNORDERED}};
    const std::string &name = d.parts[1];
    const bool or_unordered = name.ends_with('u');
    const u32 outcomes =
        OUTCOMES.at(name.substr(0, name.size() - or_unordered)) | (or_unordered ? UNORDERED : 0);
    if (d.operands.size() != 3) {
        return {};
    }
    return lanewise<u32, T, T>(d, [=](T a, T b) {
        const u32 outcome = a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
        return (outcomes & outcome) != 0;
    });
}

static u32 permute(u32 low, u32 high, u32 selectors) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        const u32 selector = selectors >> 4 * i;
        const u32 byte = bytes >> 8 * (selector & 7) & 0xff;
        result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

template <class Byte> static u32 dot_of_bytes(u32 a, u32 b, u32 sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += Byte(a >> shift) * Byte(b >> shift);
    }
    return sum;
}

static u32 reverse_bits(u32 a) {
    u32 result = 0;
    for (int bit = 0; bit < 32; bit++) {
        result |= (a >> bit & 1) << (31 - bit);
    }
    return result;
}

static Action decode_word(Decoder &d) {
    auto ternary = [&](auto function) { return lanewise<u32, u32, u32, u32>(d, function); };
    if (d.is("prmt") && d.parts.size() == 2) {
        return ternary([](u32 a, u32 b, u32 c) { return permute(a, b, c); });
    }
    if (d.is("lop3")) {
        return ternary([table = std::stoul(d.operands.at(4), nullptr, 0)](u32 a, u32 b, u32 c) {
            u32 result = 0;
            for (int row = 0; row < 8; row++) {
                const u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
                result |= table >> row & 1 ? matches : 0;
            }
            return result;
        });
    }
    if (d.is("dp4a") && d.types[0].kind == d.types[1].kind) {
        return ternary(d.types[0].kind == 's' ? dot_of_bytes<int8_t> : dot_of_bytes<uint8_t>);
    }
    if (d.is("shf") && d.has("wrap")) {
        return ternary([left = d.has("l")](u32 low, u32 high, u32 by) {
            const uint64_t both = uint64_t(high) << 32 | low;
            return left ? both << (by & 31) >> 32 : both >> (by & 31);
        });
    }
    if (d.is("bfind") && d.has("shiftamt") && d.has("u32")) {
        return lanewise<u32, u32>(d, [](u32 a) { return a ? std::countl_zero(a) : -1; });
    }
    if (d.is("brev") && d.has("b32")) {
        return lanewise<u32, u32>(d, reverse_bits);
    }
    return {};
}

template <class T> static Action decode_product(Decoder &d) {
    constexpr int BITS = 8 * sizeof(T);
    using Signed = std::conditional_t<BITS == 16, int32_t, int64_t>;
    using Wide = std::conditional_t<std::is_signed_v<T>, Signed, std::make_unsigned_t<Signed>>;
    using Wrapping = std::make_unsigned_t<Slot<T>>;
    if (d.is("mad")) {
        return d.has("lo") ? lanewise<T, T, T, T>(d, [](Wrapping a, T b, T c) { return a * b + c; })
               : d.has("wide")
                   ? lanewise<Wide, T, T, Wide>(d, [](Wide a, T b, Wide c) { return a * b + c; })
                   : Action();
    }
    return d.has("lo")     ? lanewise<T, T, T>(d, [](Wrapping a, T b) { return a * b; })
           : d.has("wide") ? lanewise<Wide, T, T>(d, [](Wide a, T b) { return a * b; })
                           : lanewise<T, T, T>(d, [](__int128 a, T b) { return a * b >> BITS; });
}

template <class T> static Action decode_integer(Decoder &d) {
    using U = std::make_unsigned_t<T>;
    constexpr u32 BITS = 8 * sizeof(T);
    auto unary = [&](auto function) { return lanewise<T, T>(d, function); };
    auto binary = [&](auto function) { return lanewise<T, T, T>(d, function); };
    auto shift = [&](auto function) { return lanewise<T, T, u32>(d, function); };
    auto field = [](u32 length) { return length < BITS ? U((U(1) << length) - 1) : U(-1); };
    if (d.is("add")) return binary([](U a, U b) { return a + b; });
    if (d.is("sub")) return binary([](U a, U b) { return a - b; });
    if (d.is("neg")) return unary([](U a) { return -a; });
    if (d.is("abs")) return unary([](T a) { return a > 0 ? U(a) : -U(a); });
    if (d.is("min")) return binary([](T a, T b) { return a < b ? a : b; });
    if (d.is("max")) return binary([](T a, T b) { return a < b ? b : a; });
    if (d.is("div")) return binary([](__int128 a, T b) { return b ? a / b : -1; });
    if (d.is("rem")) return binary([](__int128 a, T b) { return b ? a % b : -1; });
    if (d.is("and")) return binary([](T a, T b) { return a & b; });
    if (d.is("or")) return binary([](T a, T b) { return a | b; });
    if (d.is("xor")) return binary([](T a, T b) { return a ^ b; });
    if (d.is("not"))
        return d.has("pred") ? unary([](T a) { return a ^ 1; }) : unary([](T a) { return ~a; });
    if (d.is("shl")) return shift([](U a, u32 by) { return by < BITS ? a << by : 0; });
    if (d.is("shr"))
        return shift([](T a, u32 by) { return by < BITS ? a >> by : a >> (BITS - 1) >> 1; });
    if (d.is("popc")) return lanewise<u32, U>(d, [](U a) { return std::popcount(a); });
    if (d.is("clz")) return lanewise<u32, U>(d, [](U a) { return std::countl_zero(a); });
    if (d.is("selp"))
        return lanewise<U, U, U, u32>(d, [](U a, U b, u32 first) { return first ? a : b; });
    if (d.is("setp")) return decode_comparison<T>(d);
    if (d.is("mul") || d.is("mad")) return decode_product<T>(d);
    if (d.is("bfe")) {
        return lanewise<T, T, u32, u32>(d, [=](T a, u32 start, u32 length) {
            const U bits = a >> start % BITS & field(length);
            const bool is_negative = std::is_signed_v<T> && (bits & ~(field(length) >> 1));
            return is_negative ? bits | ~field(length) : bits;
        });
    }
    if (d.is("bfi")) {
        return lanewise<U, U, U, u32, u32>(d, [=](U part, U whole, u32 start, u32 length) {
            const U mask = field(length) << start % BITS;
            return (whole & ~mask) | (part << start % BITS & mask);
        });
    }
    return decode_word(d);
}

// A GPU's f32 results have one NaN.
template <class T> static T canonical(T value) {
    return sizeof(T) == 4 && value != value ? std::bit_cast<float>(0x7fffffff) : value;
}

template <class T> static T flushed(T value) {
    return std::abs(value) < std::numeric_limits<T>::min() ? std::copysign(T(0), value) : value;
}

template <class T> static T extreme(T a, T b, bool larger, bool spreads_nan) {
    if (a != a || b != b) {
        return spreads_nan ? NAN : a != a ? b : a;
    }
    return (a < b || (a == b && std::signbit(a))) == larger ? b : a;
}

static float fma_rounding_down(double a, double b, double c) {
    const double exact = std::fma(a, b, c);
    return float(exact) > exact ? std::nextafter(float(exact), -INFINITY) : float(exact);
}

template <class T> static Action decode_float(Decoder &d) {
    const bool ftz = d.has("ftz");
    auto unary = [&](auto function) {
        return lanewise<T, T>(d, [=](T a) {
            return canonical(ftz ? flushed<T>(function(flushed(a))) : function(a));
        });
    };
    auto binary = [&](auto function) {
        return ftz ? Action()
                   : lanewise<T, T, T>(d, [=](T a, T b) { return canonical<T>(function(a, b)); });
    };
    auto ternary = [&](auto function) {
        return lanewise<T, T, T, T>(d,
                                    [=](T a, T b, T c) { return canonical<T>(function(a, b, c)); });
    };
    if (d.has("rm") || d.has("rp") || d.has("rz") || d.has("sat")) {
        return d.is("fma") && d.has("rm") ? ternary(fma_rounding_down) : Action();
    }
    const bool spreads_nan = d.has("NaN");
    if (d.is("add")) return binary([](T a, T b) { return a + b; });
    if (d.is("sub")) return binary([](T a, T b) { return a - b; });
    if (d.is("mul")) return binary([](T a, T b) { return a * b; });
    if (d.is("div")) return binary([](T a, T b) { return a / b; });
    if (d.is("fma")) return ternary([](T a, T b, T c) { return std::fma(a, b, c); });
    if (d.is("min")) return binary([=](T a, T b) { return extreme(a, b, false, spreads_nan); });
    if (d.is("max")) return binary([=](T a, T b) { return extreme(a, b, true, spreads_nan); });
    if (d.is("copysign")) return binary([](T sign, T a) { return std::copysign(a, sign); });
    if (d.is("neg")) return unary([](T a) { return -a; });
    if (d.is("abs")) return unary([](T a) { return std::abs(a); });
    if (d.is("rcp")) return unary([](T a) { return 1 / a; });
    if (d.is("sqrt")) return unary([](T a) { return std::sqrt(a); });
    if (d.is("rsqrt")) return unary([](T a) { return 1 / std::sqrt(a); });
    if (d.is("ex2")) return unary([](T a) { return std::exp2(a); });
    if (d.is("lg2")) return unary([](T a) { return std::log2(a); });
    if (d.is("setp")) return decode_comparison<T>(d);
    return {};
}

Action decode_arithmetic(Decoder &d) {
    const auto [kind, bits] = d.types.at(0);
    if (kind == 'f' && !d.is("selp")) {
        return bits == 64   ? decode_float<double>(d)
               : bits == 32 ? decode_float<float>(d)
                            : Action();
    }
    if (kind == 's') {
        return bits == 64   ? decode_integer<int64_t>(d)
               : bits == 16 ? decode_integer<int16_t>(d)
                            : decode_integer<int32_t>(d);
    }
    return bits == 64   ? decode_integer<uint64_t>(d)
           : bits == 16 ? decode_integer<uint16_t>(d)
                        : decode_integer<uint32_t>(d);
}

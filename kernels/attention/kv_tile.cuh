// The keys or the values of a run of tokens in shared memory, as the B operands of MMAs.
//
// A few lanes copy each token with `cp.async`, in octets of eight columns. Whatever must be done to
// a token before the MMAs is done by those same lanes, in place, so it needs no barrier. f32 is
// split into a high and a low plane of f16. Each token has its own scale, so an outlier costs no
// other token any bits.
//
// For `ldmatrix` a token is one padded row. For `wgmma` the tile is `Swizzled`: panels of 64
// columns, in which each token has a line of 128 bytes.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/ldmatrix.cuh"
#include "arch/wgmma.cuh"
#include "attention/mma_operands.cuh"

// Aligned runs of this many octets hold the columns that their numbers suggest.
constexpr int kRunOctets = 4;
constexpr int kPanelOctets = 8;

// Unlike `fmaxf`, this keeps a NaN.
DEVICE float max_or_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

template <class Element, int Width, int Tokens, bool Swizzled>
class alignas(Swizzled ? WGMMA_ATOM_BYTES : kPieceBytes) KvTile {
    using Bits = typename Element::Bits;
    using B = typename Operands<Element>::B;
    static constexpr int kPlanes = Operands<Element>::kPlanes;

  public:
    static constexpr int kOctets = Width / 8;
    static constexpr int kTokenLanes = ATTEND_THREADS / Tokens;

    // An octet of f32 is two vec4s that lie 16 columns apart, so that each copy takes whole
    // sectors.
    static DEVICE uint32_t column(uint32_t octet, uint32_t index) {
        if constexpr (kPlanes == 1) {
            return octet * 8 + index;
        }
        return octet / kRunOctets * 32 + index / 4 * 16 + octet % kRunOctets * 4 + index % 4;
    }

    // Starts the copy of a head of `width` elements. The other columns become zeros. `Aligned`
    // promises that the head is made of aligned pieces.
    template <bool Aligned>
    DEVICE void load(uint32_t token, const uint8_t* head, uint32_t width) {
        if constexpr (Aligned) {
            load_aligned(token, head, width);
        } else {
            load_unaligned(token, head, width);
        }
    }

    // For f32, once the token has arrived. Returns the amax that its scale follows, which keeps a
    // NaN.
    DEVICE float split(uint32_t token) {
        float4 vec4s[kLaneOctets][2];
        float amax = 0.0f;
        each_octet([&](int i, uint32_t octet) {
#pragma unroll
            for (int plane = 0; plane < 2; ++plane) {
                const float4 vec4 = *as<float4>(&piece(token, plane, octet));
                amax = max_or_nan(amax, max_or_nan(max_or_nan(fabsf(vec4.x), fabsf(vec4.y)),
                                                   max_or_nan(fabsf(vec4.z), fabsf(vec4.w))));
                vec4s[i][plane] = vec4;
            }
        });
#pragma unroll
        for (int offset = kTokenLanes / 2; offset > 0; offset /= 2) {
            amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, offset));
        }
        const float factor = HalfScale{}.including(amax).factor();
        each_octet([&](int i, uint32_t octet) {
            const float4 front = vec4s[i][0];
            const float4 back = vec4s[i][1];
            const SplitVec4 halves =
                SplitVec4::of({front.x, front.y, factor}, {front.z, front.w, factor},
                              {back.x, back.y, factor}, {back.z, back.w, factor});
            piece(token, 0, octet) = halves.high;
            piece(token, 1, octet) = halves.low;
        });
        return amax;
    }

    // For 16 bits, once the token has arrived.
    DEVICE bool is_finite(uint32_t token) {
        constexpr uint32_t kExponents = Element::kExponentBits * 0x10001;
        constexpr uint32_t kSigns = 0x80008000;
        // Adding one to an exponent of all ones carries into the sign.
        const auto carry = [](uint32_t pair) {
            return (pair & kExponents) + (kSigns - kExponents);
        };
        uint32_t carries = 0;
        each_octet([&](int, uint32_t octet) {
            const uint4 pairs = piece(token, 0, octet);
            carries |= carry(pairs.x) | carry(pairs.y) | carry(pairs.z) | carry(pairs.w);
        });
        return lanes_max<kTokenLanes>(carries & kSigns ? 1.0f : 0.0f) == 0.0f;
    }

    DEVICE void clear(uint32_t token) {
        each_octet([&](int, uint32_t octet) {
            piece(token, 0, octet) = {};
            piece(token, kPlanes - 1, octet) = {};
        });
    }

    DEVICE void set_factor(uint32_t token, float factor) {
        if (threadIdx.x % kTokenLanes == 0) {
            factors_[token] = factor;
        }
    }

    // As keys: 16 columns from an octet on, for two runs of 8 tokens.
    DEVICE B as_keys(uint32_t token, uint32_t octet) const {
        const uint32_t row = token + lane_id() / 16 * 8 + lane_id() % 8;
        B b;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
            b.planes[plane] =
                load_matrices(&rows_[row][plane * kOctets + octet + lane_id() / 8 % 2]);
        }
        return b;
    }

    // As values: 16 tokens, for two octets.
    DEVICE B as_values(uint32_t token, uint32_t octet) const {
        const uint32_t row = token + lane_id() % 16;
        B b;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
            b.planes[plane] =
                load_transposed(&rows_[row][plane * kOctets + octet + lane_id() / 16]);
        }
        return b;
    }

    // For `wgmma`: a plane from a token and an octet on.
    DEVICE SharedOperand operand(int plane, int token, int octet) const {
        const int index = plane * kOctets + octet;
        return SharedOperand(rows_, WGMMA_ATOM_BYTES, Tokens * sizeof(Row)) +
               (index / kPanelOctets * Tokens + token) * sizeof(Row) +
               index % kPanelOctets * kPieceBytes;
    }

    // Of the lane's token in place `index` of an MMA's result for 8 tokens from `token` on.
    DEVICE float factor(uint32_t token, int index) const {
        const float2 pair = as<float2>(factors_ + token)[quad_lane()];
        return index % 2 ? pair.y : pair.x;
    }

  private:
    static constexpr int kLaneOctets = ceil_div(kOctets, kTokenLanes);

    template <class Body>
    static DEVICE void each_octet(Body body) {
#pragma unroll
        for (int i = 0; i < kLaneOctets; ++i) {
            const uint32_t octet = i * kTokenLanes + threadIdx.x % kTokenLanes;
            if (kOctets >= kTokenLanes || octet < kOctets) {
                body(i, octet);
            }
        }
    }

    DEVICE uint4& piece(uint32_t token, int plane, uint32_t octet) {
        const uint32_t index = plane * kOctets + octet;
        if constexpr (Swizzled) {
            return rows_[index / kPanelOctets * Tokens + token][(index ^ token) % kPanelOctets];
        }
        return rows_[token][index];
    }

    DEVICE void load_aligned(uint32_t token, const uint8_t* head, uint32_t width) {
        each_octet([&](int, uint32_t octet) {
#pragma unroll
            for (int plane = 0; plane < kPlanes; ++plane) {
                const uint32_t col = column(octet, 4 * plane);
                copy_piece_or_zeros(col < width, &piece(token, plane, octet), as<Bits>(head) + col);
            }
        });
    }

    DEVICE void load_unaligned(uint32_t token, const uint8_t* head, uint32_t width) {
#pragma unroll 1
        for (uint32_t octet = threadIdx.x % kTokenLanes; octet < kOctets; octet += kTokenLanes) {
            if constexpr (kPlanes == 1) {
                const uint2 front = gather_vec4<Element>(head, column(octet, 0), width);
                const uint2 back = gather_vec4<Element>(head, column(octet, 4), width);
                piece(token, 0, octet) = {front.x, front.y, back.x, back.y};
            } else {
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const uint32_t col = column(octet, i);
                    float* target = as<float>(&piece(token, i / 4, octet)) + i % 4;
                    copy_word_or_zero(col < width, target, as<Bits>(head) + col);
                }
            }
        }
    }

    // Without the swizzle, a spare piece puts neighbouring tokens in different banks.
    using Row = uint4[Swizzled ? kPanelOctets : kPlanes * kOctets + 1];

    Row rows_[Swizzled ? kPlanes * kOctets / kPanelOctets * Tokens : Tokens];
    float factors_[Tokens];
};

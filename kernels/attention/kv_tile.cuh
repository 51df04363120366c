// The keys or the values of a run of tokens in shared memory, as the B operands of MMAs.
//
// A few lanes copy each token with `cp.async`, in octets of eight columns. Whatever must be done to
// a token before the MMAs is done by those same lanes, in place, so it needs no barrier. f32 is
// split into a high and a low plane of f16. Each token has its own scale, so an outlier costs no
// other token any bits. Only the rotary part of a `kLatent` stage stays f32.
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

enum class TileForm {
    // For `ldmatrix`: a token is one padded row.
    kPadded,
    // For `wgmma`: panels of 64 columns, in which each token has a line of 128 bytes, plane after
    // plane.
    kSwizzled,
    // The same for the absorbed form, whose four producers take 16 tokens in one turn.
    kLatent,
};

template <class Element, int Width, int Tokens, TileForm Form>
class alignas(Form != TileForm::kPadded ? WGMMA_ATOM_BYTES : kPieceBytes) KvTile {
    static constexpr bool kSwizzled = Form != TileForm::kPadded;
    using Bits = typename Element::Bits;
    using B = typename Operands<Element>::B;
    static constexpr int kPlanes = Operands<Element>::kPlanes;

  public:
    static constexpr int kOctets = Width / 8;
    static constexpr int kTokenLanes =
        Form == TileForm::kLatent ? kPanelOctets : ATTEND_THREADS / Tokens;

    // An octet of f32 is a vec4 from each half of its run, so that each copy takes whole sectors,
    // or lines. The order of columns reaches the bits, so only the absorbed form has longer runs.
    static DEVICE uint32_t column(uint32_t octet, uint32_t index) {
        if constexpr (kPlanes == 1) {
            return octet * 8 + index;
        }
        constexpr uint32_t kRun = Form == TileForm::kLatent ? kPanelOctets : kRunOctets;
        return (octet / kRun * 2 + index / 4) * kRun * 4 + octet % kRun * 4 + index % 4;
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
        each_octet([&](int i) {
#pragma unroll
            for (int plane = 0; plane < 2; ++plane) {
                const float4 vec4 = *as<float4>(&piece(token, plane, i));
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
        // More are read again, since a producer has no registers to hold them.
        constexpr bool kHeld = kLaneOctets <= 4;
        if constexpr (!kHeld) {
            __syncwarp();
        }
        each_octet([&](int i) {
            const float4 front = kHeld ? vec4s[i][0] : *as<float4>(&piece(token, 0, i));
            const float4 back = kHeld ? vec4s[i][1] : *as<float4>(&piece(token, 1, i));
            const SplitVec4 halves =
                SplitVec4::of({front.x, front.y, factor}, {front.z, front.w, factor},
                              {back.x, back.y, factor}, {back.z, back.w, factor});
            piece(token, 0, i) = halves.high;
            piece(token, 1, i) = halves.low;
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
        each_octet([&](int i) {
            const uint4 pairs = piece(token, 0, i);
            carries |= carry(pairs.x) | carry(pairs.y) | carry(pairs.z) | carry(pairs.w);
        });
        return lanes_max<kTokenLanes>(carries & kSigns ? 1.0f : 0.0f) == 0.0f;
    }

    DEVICE void clear(uint32_t token) {
        each_octet([&](int i) {
            piece(token, 0, i) = {};
            piece(token, kPlanes - 1, i) = {};
        });
    }

    DEVICE void set_factor(uint32_t token, float factor) {
        if (token_lane() == 0) {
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

    // For swizzled f32 that has not been split: the lane's two columns of an octet.
    DEVICE float2 unsplit_pair(uint32_t token, uint32_t octet) const {
        static_assert(kSwizzled && kOctets == kPanelOctets);
        const uint4& vec4 = rows_[quad_lane() / 2 * Tokens + token][(octet ^ token) % kPanelOctets];
        return as<float2>(&vec4)[quad_lane() % 2];
    }

    // For `wgmma`: a plane from a token and an octet on.
    DEVICE SharedOperand operand(int plane, int token, uint32_t octet) const {
        return SharedOperand(rows_, WGMMA_ATOM_BYTES, kPanelBytes) +
               (plane * Tokens + token) * sizeof(Row) + octet_offset(octet);
    }

    // From an operand to the one that starts so many octets later.
    static DEVICE uint32_t octet_offset(uint32_t octet) {
        return octet / kPanelOctets * kPanelBytes + octet % kPanelOctets * kPieceBytes;
    }

    // Of the lane's token in place `index` of an MMA's result for 8 tokens from `token` on.
    DEVICE float factor(uint32_t token, int index) const {
        const float2 pair = as<float2>(factors_ + token)[quad_lane()];
        return index % 2 ? pair.y : pair.x;
    }

  private:
    static constexpr int kLaneOctets = ceil_div(kOctets, kTokenLanes);
    static constexpr uint32_t kPanelBytes = kPlanes * Tokens * kPanelOctets * kPieceBytes;

    static DEVICE uint32_t token_lane() { return threadIdx.x % kTokenLanes; }

    // A lane has every `kTokenLanes`th octet. `body` gets their count so far.
    template <int Unrolled = kLaneOctets, class Body>
    static DEVICE void each_octet(Body body) {
#pragma unroll Unrolled
        for (int i = 0; i < kLaneOctets; ++i) {
            if (kOctets >= kTokenLanes || token_lane() < kOctets) {
                body(i);
            }
        }
    }

    // Of the lane's `i`th octet. Both are the first one's plus a constant.
    static DEVICE uint32_t lane_column(int i, int index) {
        return column(token_lane(), 0) + column(i * kTokenLanes, index);
    }

    DEVICE uint4& piece(uint32_t token, int plane, int i) {
        if constexpr (kSwizzled) {
            const auto line = [](uint32_t octet) {
                return octet / kPanelOctets * kPlanes * Tokens;
            };
            uint4* first =
                &rows_[line(token_lane()) + token][(token_lane() ^ token) % kPanelOctets];
            return first[(line(i * kTokenLanes) + plane * Tokens) * kPanelOctets];
        }
        return (rows_[token] + token_lane())[plane * kOctets + i * kTokenLanes];
    }

    DEVICE void load_aligned(uint32_t token, const uint8_t* head, uint32_t width) {
        const Bits* own = as<Bits>(head) + lane_column(0, 0);
        const int32_t left = width - lane_column(0, 0);
        each_octet([&](int i) {
#pragma unroll
            for (int plane = 0; plane < kPlanes; ++plane) {
                const int32_t col = column(i * kTokenLanes, 4 * plane);
                copy_piece_or_zeros(col < left, &piece(token, plane, i), own + col);
            }
        });
    }

    DEVICE void load_unaligned(uint32_t token, const uint8_t* head, uint32_t width) {
        each_octet<1>([&](int i) {
            if constexpr (kPlanes == 1) {
                const uint2 front = gather_vec4<Element>(head, lane_column(i, 0), width);
                const uint2 back = gather_vec4<Element>(head, lane_column(i, 4), width);
                piece(token, 0, i) = {front.x, front.y, back.x, back.y};
            } else {
#pragma unroll
                for (int index = 0; index < 8; ++index) {
                    const uint32_t col = lane_column(i, index);
                    float* target = as<float>(&piece(token, index / 4, i)) + index % 4;
                    copy_word_or_zero(col < width, target, as<Bits>(head) + col);
                }
            }
        });
    }

    // Without the swizzle, a spare piece puts neighbouring tokens in different banks.
    using Row = uint4[kSwizzled ? kPanelOctets : kPlanes * kOctets + 1];

    Row rows_[kSwizzled ? kPlanes * kOctets / kPanelOctets * Tokens : Tokens];
    float factors_[Tokens];
};

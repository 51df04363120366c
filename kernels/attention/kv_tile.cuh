// The keys or the values of a run of tokens in shared memory, as the B operands of MMAs.
//
// A few lanes copy each token with `cp.async`, in octets of eight columns. Whatever must be done to
// a token before the MMAs is done by those same lanes, in place, so it needs no block barrier. f32
// is split into a high and a low plane of f16. Each token has its own scale, so an outlier costs no
// other token any bits. Only the rotary part of a `kLatent` stage stays f32.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/ldmatrix.cuh"
#include "arch/wgmma.cuh"
#include "attention/mma_operands.cuh"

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
    static_assert(kOctets % kTokenLanes == 0);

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
        const auto read = [&](int i) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                vec4s[i][half] = unsplit_vec4(token, i, 2 * token_lane() + half);
            }
        };
        float amax = 0.0f;
        __syncwarp();
        each_octet([&](int i) {
            read(i);
#pragma unroll
            for (const float4 vec4 : vec4s[i]) {
                amax = max_or_nan(amax, max_or_nan(max_or_nan(fabsf(vec4.x), fabsf(vec4.y)),
                                                   max_or_nan(fabsf(vec4.z), fabsf(vec4.w))));
            }
        });
#pragma unroll
        for (int offset = kTokenLanes / 2; offset > 0; offset /= 2) {
            amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, offset));
        }
        const float factor = HalfScale{}.including(amax).factor();
        // More are read again, one ahead, since a producer has no registers to hold them.
        constexpr bool kHeld = kLaneOctets <= 2;
        __syncwarp();
        if constexpr (!kHeld) {
            read(0);
        }
        each_octet([&](int i) {
            if constexpr (!kHeld) {
                __syncwarp();
                if (i + 1 < kLaneOctets) {
                    read(i + 1);
                }
            }
            const auto [front, back] = vec4s[i];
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

    // For f32 that has not been split: the lane's two columns of an octet.
    DEVICE float2 unsplit_pair(uint32_t token, uint32_t octet) const {
        static_assert(kLaneOctets == 1);
        return as<float2>(&unsplit_vec4(token, 0, 2 * octet + quad_lane() / 2))[quad_lane() % 2];
    }

    // For `wgmma`: a plane from a token and an octet on.
    DEVICE SharedOperand operand(int plane, int token, uint32_t octet) const {
        return SharedOperand(rows_, WGMMA_ATOM_BYTES, kPanelBytes) +
               (plane * Tokens + token) * sizeof(Row) + octet_offset(octet);
    }

    static DEVICE uint32_t octet_offset(uint32_t octet) {
        return ::octet_offset(octet, kPanelBytes);
    }

    // Of the lane's token in place `index` of an MMA's result for 8 tokens from `token` on.
    DEVICE float factor(uint32_t token, int index) const {
        const float2 pair = as<float2>(factors_ + token)[quad_lane()];
        return index % 2 ? pair.y : pair.x;
    }

  private:
    static constexpr int kLaneOctets = kOctets / kTokenLanes;
    static constexpr int kPieceCols = kPieceBytes / sizeof(Bits);
    static constexpr uint32_t kPanelBytes = kPlanes * Tokens * kPanelOctets * kPieceBytes;

    static DEVICE uint32_t token_lane() { return threadIdx.x % kTokenLanes; }

    // A lane has an octet of each run of `kTokenLanes`. `body` gets the number of the run.
    template <int Unrolled = kLaneOctets, class Body>
    static DEVICE void each_octet(Body body) {
#pragma unroll Unrolled
        for (int run = 0; run < kLaneOctets; ++run) {
            body(run);
        }
    }

    // The address is that of the first run plus a constant.
    template <class Rows>
    static DEVICE auto& piece_of(Rows& rows, uint32_t token, uint32_t plane, int run,
                                 uint32_t octet) {
        if constexpr (kSwizzled) {
            const auto line = [](uint32_t at) { return at / kPanelOctets * kPlanes * Tokens; };
            auto* first =
                &rows[line(octet) + plane * Tokens + token][(octet ^ token) % kPanelOctets];
            return first[line(run * kTokenLanes) * kPanelOctets];
        }
        return (rows[token] + plane * kOctets + octet)[run * kTokenLanes];
    }

    DEVICE uint4& piece(uint32_t token, int plane, int run) {
        return piece_of(rows_, token, plane, run, token_lane());
    }

    // Where a run's `index`th piece is copied to. An f32 run fills its room in both planes, so that
    // each copy takes whole lines. Neighbours trade places in every other line, which lets a lane
    // read the two of its octet without bank conflicts.
    template <class Rows>
    static DEVICE auto& landing(Rows& rows, uint32_t token, int run, uint32_t index) {
        const uint32_t octet = index % kTokenLanes ^ index / kPanelOctets % kPlanes;
        return piece_of(rows, token, index / kTokenLanes, run, octet);
    }

    DEVICE const float4& unsplit_vec4(uint32_t token, int run, uint32_t index) const {
        return *as<float4>(&landing(rows_, token, run, index));
    }

    // `copy` gets each of the lane's pieces, and its column less that of the lane's first.
    template <int Unrolled, class Copy>
    DEVICE void each_piece(uint32_t token, Copy copy) {
        each_octet<Unrolled>([&](int run) {
#pragma unroll
            for (int plane = 0; plane < kPlanes; ++plane) {
                copy(&landing(rows_, token, run, plane * kTokenLanes + token_lane()),
                     (run * kPlanes + plane) * kTokenLanes * kPieceCols);
            }
        });
    }

    DEVICE void load_aligned(uint32_t token, const uint8_t* head, uint32_t width) {
        const Bits* own = as<Bits>(head) + token_lane() * kPieceCols;
        const int32_t left = width - token_lane() * kPieceCols;
        each_piece<kLaneOctets>(token, [&](uint4* target, int32_t col) {
            copy_piece_or_zeros(col < left, target, own + col);
        });
    }

    DEVICE void load_unaligned(uint32_t token, const uint8_t* head, uint32_t width) {
        each_piece<1>(token, [&](uint4* target, uint32_t offset) {
            const uint32_t col = token_lane() * kPieceCols + offset;
            if constexpr (kPlanes == 1) {
                const uint2 front = gather_vec4<Element>(head, col, width);
                const uint2 back = gather_vec4<Element>(head, col + 4, width);
                *target = {front.x, front.y, back.x, back.y};
            } else {
#pragma unroll
                for (int i = 0; i < kPieceCols; ++i) {
                    copy_word_or_zero(col + i < width, as<float>(target) + i,
                                      as<Bits>(head) + col + i);
                }
            }
        });
    }

    // Without the swizzle, a spare piece puts neighbouring tokens in different banks.
    using Row = uint4[kSwizzled ? kPanelOctets : kPlanes * kOctets + 1];

    Row rows_[kSwizzled ? kPlanes * kOctets / kPanelOctets * Tokens : Tokens];
    float factors_[Tokens];
};

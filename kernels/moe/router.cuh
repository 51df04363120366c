// The router in one launch: an RMS norm, the f32 logits, and each token's picks.
//
// A block takes a tile of experts and tokens, and its threads split the columns. For a few tokens a
// tile is one of each, so that even a few dozen experts spread over the GPU. The order of a sum
// does not depend on the tile, so a token has the same bits in any batch. The norm's factor is
// applied to the finished sums, which lets one pass over the row find both.
//
// The blocks of the same tokens leave their logits in global memory, and whichever finishes last
// picks. For a few tokens the fence and the count would take as long as the logits. There a further
// block for each token polls for them instead, and is the only one that waits for another.
#pragma once

#include "arch/memory.cuh"
#include "common/vec4.cuh"
#include "moe/picks.cuh"

template <int Experts, int Tokens>
class RouterTile {
    static constexpr int kWarps = ROUTER_THREADS / kLanes;
    static constexpr uint32_t kRoundCols = ROUTER_THREADS * 4;
    // A token's sums are its logits, and then its squares.
    static constexpr int kSums = Experts + 1;
    static constexpr int kRoundsInFlight = Tokens == 1 ? 4 : 1;

  public:
    DEVICE explicit RouterTile(const RouterParams& p)
        : p_(p),
          parts_(p.matrix != nullptr ? ceil_div(p.experts, Experts) : 1),
          part_(blockIdx.x % parts_),
          tile_(blockIdx.x / parts_) {}

    DEVICE void run() const {
        extern __shared__ uint32_t router_keys[];
        pdl_trigger();
        const bool polled = Tokens == 1 && p_.matrix != nullptr;
        if (polled && tile_ >= p_.tokens) {
            return rehearse_and_run(p_.rehearsals, [&](bool live) {
                poll_and_pick(blockIdx.x - p_.tokens * parts_, router_keys, live);
            });
        }
        if (polled) {
            prefetch();
        }
        rehearse_and_run(polled ? p_.rehearsals : 0, [&](bool live) {
            if (p_.matrix != nullptr) {
                write_logits(live);
            }
        });
        if (p_.matrix != nullptr && (polled || !block_arrives_last(p_.arrivals + tile_, parts_))) {
            return;
        }
        const uint32_t warp = warp_id();
        const uint64_t token = tile_ * Tokens + warp;
        if (warp < Tokens && token < p_.tokens) {
            const float* logits = p_.matrix != nullptr ? p_.logits : p_.input;
            pick_experts(p_, token, logits + token * p_.experts, router_keys + warp * p_.experts,
                         true);
        }
    }

  private:
    // Experts and tokens past the last repeat it, and are not stored.
    DEVICE const float* weights(int index) const {
        return p_.matrix + uint64_t{min(part_ * Experts + index, p_.experts - 1)} * p_.width;
    }

    DEVICE const float* input(int index) const {
        return p_.input + uint64_t{min(tile_ * Tokens + index, p_.tokens - 1)} * p_.width;
    }

    // A logit travels as its key, which is never zero, in a word that is otherwise a zeroed count.
    DEVICE volatile uint32_t& mailbox(uint64_t token, uint32_t expert) const {
        return p_.arrivals[token * p_.experts + expert];
    }

    DEVICE void poll_and_pick(uint32_t token, uint32_t* keys, bool live) const {
        float* logits = as<float>(keys + p_.experts);
        for (uint32_t expert = threadIdx.x; expert < p_.experts; expert += ROUTER_THREADS) {
            uint32_t key;
            do {
                key = mailbox(token, expert);
            } while (live && key == kNoKey);
            logits[expert] = live ? score_of(key) : expert;
            if (live) {
                mailbox(token, expert) = kNoKey;
            }
        }
        __syncthreads();
        if (warp_id() == 0) {
            pick_experts(p_, token, logits, keys, live);
        }
    }

    DEVICE void prefetch() const {
        constexpr uint32_t kLineCols = LINE_BYTES / sizeof(float);
        for (uint32_t col = threadIdx.x * kLineCols; col < p_.width;
             col += ROUTER_THREADS * kLineCols) {
            prefetch_line(weights(0) + col);
            if (p_.norm != nullptr && blockIdx.x == 0) {
                prefetch_line(p_.norm + col);
            }
        }
    }

    template <bool Whole>
    DEVICE void multiply(float (&sums)[Tokens][kSums]) const {
        for (uint32_t first = 0; first < p_.width; first += kRoundsInFlight * kRoundCols) {
            float4 rows[kRoundsInFlight][Tokens];
            float4 matrix[kRoundsInFlight][Experts];
            float4 norm[kRoundsInFlight];
#pragma unroll
            for (int round = 0; round < kRoundsInFlight; ++round) {
                const uint32_t col = first + round * kRoundCols + threadIdx.x * 4;
#pragma unroll
                for (int token = 0; token < Tokens; ++token) {
                    rows[round][token] = load_vec4(input(token), col, p_.width, Whole);
                }
#pragma unroll
                for (int expert = 0; expert < Experts; ++expert) {
                    matrix[round][expert] = load_vec4(weights(expert), col, p_.width, Whole);
                }
                norm[round] = p_.norm != nullptr ? load_vec4(p_.norm, col, p_.width, Whole)
                                                 : float4{1.0f, 1.0f, 1.0f, 1.0f};
            }
#pragma unroll
            for (int i = 0; i < kRoundsInFlight * Tokens; ++i) {
                const float4 row = rows[i / Tokens][i % Tokens];
                const float4 weighted =
                    zip_vec4(row, norm[i / Tokens], [](float a, float b) { return a * b; });
                float(&own)[kSums] = sums[i % Tokens];
                own[Experts] = add_dot(own[Experts], row, row);
#pragma unroll
                for (int expert = 0; expert < Experts; ++expert) {
                    own[expert] = add_dot(own[expert], matrix[i / Tokens][expert], weighted);
                }
            }
        }
    }

    // A logit, and the norm's factor as a product of two.
    struct Normed {
        float logit;
        float factors[2];
    };

    // In f64, for a row whose squares come near either end of the range of f32.
    DEVICE Normed norm_widely(int token, int expert, float bias) const {
        double squares = 0.0;
        double sum = 0.0;
#pragma unroll 1
        for (uint32_t col = 0; col < p_.width; ++col) {
            const double value = input(token)[col];
            squares = fma(value, value, squares);
            sum = fma(value * p_.norm[col], double{weights(expert)[col]}, sum);
        }
        const double factor = rsqrt(squares / p_.width + p_.eps);
        const float root = sqrt(factor);
        return {static_cast<float>(sum * factor + bias), {root, static_cast<float>(factor / root)}};
    }

    DEVICE void write_logits(bool live) const {
        __shared__ float warp_sums[Tokens][kSums][kWarps];
        float sums[Tokens][kSums] = {};
        const bool whole = p_.width % 4 == 0 && is_aligned<float4>(p_.input) &&
                           is_aligned<float4>(p_.matrix) && is_aligned<float4>(p_.norm);
        whole ? multiply<true>(sums) : multiply<false>(sums);
#pragma unroll
        for (int i = 0; i < Tokens * kSums; ++i) {
            const float sum = lanes_sum(sums[i / kSums][i % kSums]);
            if (lane_id() == 0) {
                warp_sums[i / kSums][i % kSums][threadIdx.x / kLanes] = sum;
            }
        }
        __syncthreads();

        // From here on a warp has a token, and its first lanes an expert each.
        const uint32_t index = threadIdx.x / kLanes % Tokens;
        const uint64_t token = tile_ * Tokens + index;
        const auto total = [&](uint32_t sum) {
            static_assert(kWarps == 4);
            const float* parts = warp_sums[index][sum];
            return (parts[0] + parts[1]) + (parts[2] + parts[3]);
        };
        const uint32_t own = min(lane_id(), Experts - 1);
        const uint32_t expert = min(part_ * Experts + own, p_.experts - 1);
        if (token >= p_.tokens) {
            return;
        }
        const float bias = p_.logit_bias != nullptr ? p_.logit_bias[expert] : 0.0f;
        const float squares = total(Experts);
        const float factor = p_.norm != nullptr ? __frsqrt_rn(fmaf(squares, share_, p_.eps)) : 1.0f;
        Normed normed = {fmaf(total(own), factor, bias), {1.0f, factor}};
        if (__builtin_expect(
                live && p_.norm && !(squares + p_.eps > 0x1p-80f && squares < 0x1p100f), false)) {
            normed = norm_widely(index, own, bias);
        }
        if (threadIdx.x / kLanes < Tokens && part_ * Experts + lane_id() == expert) {
            store(token, expert, normed.logit, live);
        }
        if (live && p_.normed != nullptr && threadIdx.x / kLanes + Tokens >= kWarps) {
            for (uint32_t col = part_ * kLanes + lane_id(); col < p_.width;
                 col += parts_ * kLanes) {
                const float value = input(index)[col] * normed.factors[0] * normed.factors[1];
                p_.normed[token * p_.width + col] = value * p_.norm[col];
            }
        }
    }

    DEVICE void store(uint64_t token, uint32_t expert, float logit, bool live) const {
        if (Tokens > 1) {
            p_.logits[token * p_.experts + expert] = logit;
        } else if (p_.score_pairs == nullptr) {
            const uint32_t key = key_of(logit);
            if (live) {
                mailbox(token, expert) = key;
            }
        } else {
            const float score = sigmoid(logit);
            as<float2>(p_.score_pairs)[expert] = {score,
                                                  __fadd_rn(score, p_.selection_bias[expert])};
        }
    }

    const RouterParams& p_;
    uint32_t parts_;
    uint32_t part_;
    uint32_t tile_;
    const float share_ = 1.0f / p_.width;
};

template <int Experts, int Tokens>
DEVICE void route(const RouterParams& p) {
    RouterTile<Experts, Tokens>(p).run();
}

KERNEL(router_one, RouterParams, ROUTER_THREADS, ROUTER_SHARED_BYTES, 4, route<1, 1>)
KERNEL(router_tile, RouterParams, ROUTER_THREADS, ROUTER_SHARED_BYTES, 3,
       route<ROUTER_TILE_EXPERTS, ROUTER_TILE_TOKENS>)

// The products of absorbed attention on Hopper, where each of two warpgroups takes half the
// columns.
//
// The sums of 64 rows by 512 columns would leave no registers for those of earlier splits. So the
// 64 rows of a `wgmma` are the high and the low parts of 32 queries or weights, and a lane adds its
// two results. Rounded operands have one part and merge no splits, and do take 64 rows.
//
// Those leave no registers for the queries, which then wait in shared memory. Both planes of an f32
// cache meet the queries in one MMA.
#pragma once

#include "attention/tile_products.cuh"

// The queries that meet a tile, in panels as that has.
template <class Tile>
class alignas(WGMMA_ATOM_BYTES) SharedQueries {
  public:
    // One warp's A operand for 16 columns from an even octet on.
    DEVICE void store(uint32_t octet, const uint32_t (&a)[4]) {
        const uint32_t first_row = threadIdx.x / kLanes % WARPGROUP_WARPS * TILE_ROWS + quad_id();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t piece = (octet + i / 2 ^ quad_id()) % kPanelOctets;
            words_[octet / kPanelOctets][first_row + i % 2 * 8][piece][quad_lane()] = a[i];
        }
    }

    DEVICE SharedOperand operand(uint32_t octet) const {
        return SharedOperand(words_, WGMMA_ATOM_BYTES) + octet_offset(octet);
    }

    static DEVICE uint32_t octet_offset(uint32_t octet) {
        return ::octet_offset(octet, sizeof *words_);
    }

  private:
    uint32_t words_[Tile::kOctets / kPanelOctets][WARPGROUP_WARPS * TILE_ROWS][kPanelOctets][4];
};

template <class Element>
struct LatentProducts {
    using Mma = Operands<Element>;

    // The upper rows have the high parts, and the lower rows the low ones.
    struct StackedA {
        uint32_t parts[1][4];

        DEVICE void set(int index, float first, float second, float factor) {
            const SplitPair pair(first, second, factor);
            parts[0][index] = pair.high;
            parts[0][index + 1] = pair.low;
        }
    };

    using A = std::conditional_t<Mma::kRounds, typename Mma::A, StackedA>;
    // A lane's results for 32 tokens, or for both planes of 16.
    using Sums = float[4][4];

    // As many as there are registers for.
    static constexpr int kValueOctets = 2 * kPanelOctets / Mma::kPlanes;

    // For the warpgroup's half of a tile, which starts at `octet`.
    template <class Tile>
    static DEVICE void start_scores(Sums& sums, const SharedQueries<Tile>& queries,
                                    const Tile& keys, uint32_t octet) {
#pragma unroll
        for (int i = 0; i < Tile::kOctets / 2; i += 2) {
            wgmma_shared_halves(*sums, queries.operand(octet) + queries.octet_offset(i),
                                keys.operand(0, 0, octet) + Tile::octet_offset(i), i > 0);
        }
    }

    template <class Tile, int Steps>
    static DEVICE void start_scores(Sums& sums, A (&queries)[Steps], const Tile& keys,
                                    uint32_t octet) {
#pragma unroll
        for (int i = 0; i < Tile::kOctets / 2; i += 2) {
            wgmma_halves<32>(*sums, queries[i / 2].parts[0],
                             keys.operand(0, 0, octet) + Tile::octet_offset(i), i > 0);
        }
    }

    // The rotary part of an f32 cache is where hosts put masks. A scale for each token would cost
    // its other columns their bits, so a warp multiplies these as tf32.
    template <int Tiles, int Octets, class Tile>
    static DEVICE void rope_scores(float (&major)[Tiles][4], float (&minor)[Tiles][4],
                                   const float2 (&query)[Octets], const Tile& keys,
                                   uint32_t octet) {
        float sums[Tiles][4] = {};
#pragma unroll
        for (int i = 0; i < Octets * Tiles; ++i) {
            const float2 q = query[i / Tiles];
            const float4 a = {tf32_high(q.x), tf32_low(q.x), tf32_high(q.y), tf32_low(q.y)};
            const float2 key = keys.unsplit_pair(i % Tiles * 8 + quad_id(), octet + i / Tiles);
            mma_tf32(sums[i % Tiles], a, {tf32_low(key.x), tf32_low(key.y)});
            mma_tf32(sums[i % Tiles], a, {tf32_high(key.x), tf32_high(key.y)});
        }
#pragma unroll
        for (int i = 0; i < 4 * Tiles; ++i) {
            major[i / 4][i % 4] = sums[i / 4][i % 2];
            minor[i / 4][i % 4] = sums[i / 4][2 + i % 2];
        }
    }

    // Once they have arrived.
    template <int Tiles>
    static DEVICE void take_scores(float (&major)[Tiles][4], float (&minor)[Tiles][4], Sums& sums) {
        pin(sums);
#pragma unroll
        for (int i = 0; i < 4 * Tiles; ++i) {
            const float* high_keys = sums[i / 4];
            const float* low_keys = sums[(Mma::kPlanes - 1) * Tiles + i / 4];
            const float low = high_keys[2 + i % 2];
            major[i / 4][i % 4] = high_keys[i % 4];
            minor[i / 4][i % 4] = Mma::kPlanes > 1 ? low + low_keys[i % 2] : low;
        }
    }

    template <int Octets, int Steps, class Tile>
    static DEVICE void mix(float (&sums)[Octets][4], A (&weights)[Steps], const Tile& values,
                           uint32_t octet) {
        if constexpr (Mma::kRounds) {
            WarpgroupProducts<Element>::mix(sums, weights, values, octet);
        } else {
#pragma unroll
            for (A& step : weights) {
                pin(step.parts);
            }
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < Steps * Mma::kPlanes; ++i) {
                const SharedOperand b =
                    values.operand(Mma::kPlanes - 1 - i / Steps, 16 * (i % Steps), octet);
                wgmma_halves<8 * Octets, Lines::kAlongN>(*sums, weights[i % Steps].parts[0], b,
                                                         i > 0);
            }
            wgmma_finish();
            pin(sums);
#pragma unroll
            for (int i = 0; i < 2 * Octets; ++i) {
                sums[i / 2][i % 2] = __fadd_rn(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
            }
        }
    }
};

// The two products of attention with a tile of the cache: queries by keys, and weights by values.
//
// A warp makes them with `mma.sync`, or on Hopper four warps with `wgmma`. Each sum is the same
// chain of 16-term steps in both, and so has the same bits.
#pragma once

#include "attention/kv_tile.cuh"

template <class Element>
struct WarpProducts {
    using Mma = Operands<Element>;
    using A = typename Mma::A;

    // Several chains of MMAs at a time hide each other's latency.
    static constexpr int kValueOctets = 4;

    // For the tile's columns from an octet on. Both functions set their sums.
    template <int Tiles, int Steps, class Tile>
    static DEVICE void score(float (&major)[Tiles][4], float (&minor)[Tiles][4],
                             A (&queries)[Steps], const Tile& keys, uint32_t octet) {
        memset(major, 0, sizeof major);
        memset(minor, 0, sizeof minor);
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
#pragma unroll
            for (int i = 0; i < Tiles; i += 2) {
                Mma::multiply(major + i, minor + i, queries[step],
                              keys.as_keys(8 * i, octet + 2 * step));
            }
        }
    }

    template <int Octets, int Steps, class Tile>
    static DEVICE void mix(float (&sums)[Octets][4], A (&weights)[Steps], const Tile& values,
                           uint32_t octet) {
        memset(sums, 0, sizeof sums);
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
#pragma unroll
            for (int i = 0; i < Octets; i += 2) {
                Mma::multiply(sums + i, sums + i, weights[step],
                              values.as_values(16 * step, octet + i));
            }
        }
    }
};

template <class Element>
struct WarpgroupProducts {
    using Mma = Operands<Element>;
    using A = typename Mma::A;

    static constexpr int kValueOctets = kPanelOctets;

    template <int Tiles, int Steps, class Tile>
    static DEVICE void score(float (&major)[Tiles][4], float (&minor)[Tiles][4],
                             A (&queries)[Steps], const Tile& keys, uint32_t) {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
            const auto b = [&](int plane) { return keys.operand(plane, 0, 2 * step); };
            if constexpr (!Mma::kRounds) {
                add_minor<8 * Tiles, Lines::kAlongK>(*minor, queries[step], b, step > 0);
            }
            add<8 * Tiles, Lines::kAlongK>(*major, queries[step].parts[0], b(0), step > 0);
        }
        wgmma_finish();
        pin(major);
        if constexpr (!Mma::kRounds) {
            pin(minor);
        }
    }

    // Rounded weights add to the sums instead.
    template <int Octets, int Steps, class Tile>
    static DEVICE void mix(float (&sums)[Octets][4], A (&weights)[Steps], const Tile& values,
                           uint32_t octet) {
        constexpr int kWidth = Octets < kWidestOctets ? Octets : kWidestOctets;
#pragma unroll
        for (A& step : weights) {
            pin(step.parts);
        }
        if constexpr (Mma::kRounds) {
            pin(sums);
        }
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < Steps * Octets / kWidth; ++i) {
            const int step = i % Steps;
            const int first = i / Steps * kWidth;
            const auto b = [&](int plane) {
                return values.operand(plane, 16 * step, octet) + Tile::octet_offset(first);
            };
            add_minor<8 * kWidth, Lines::kAlongN>(sums[first], weights[step], b, step > 0);
            add<8 * kWidth, Lines::kAlongN>(sums[first], weights[step].parts[0], b(0), true);
        }
        wgmma_finish();
        pin(sums);
    }

  private:
    static constexpr int kWidestOctets = 16;

    template <int N, Lines B>
    static DEVICE void add(float* sums, uint32_t (&a)[4], SharedOperand b, bool accumulate) {
        wgmma_halves<N, B, Mma::kBf16>(sums, a, b, accumulate);
    }

    // In the order of `Operands::multiply`.
    template <int N, Lines B, class Planes>
    static DEVICE void add_minor(float* sums, A& a, Planes planes, bool accumulate) {
#pragma unroll
        for (int part = Mma::kParts - 1; part > 0; --part) {
            add<N, B>(sums, a.parts[part], planes(0), accumulate || part < Mma::kParts - 1);
        }
        if constexpr (Mma::kPlanes > 1) {
            add<N, B>(sums, a.parts[0], planes(1), true);
        }
    }
};

// The main loops of the wgmma GEMM: how a warpgroup multiplies one stage.
//
// Each has the weights as the register operand, and the planes of some token groups as N.
// `multiply<Groups>` takes a tile's first so many groups. `kFewGroups` is the least that it is
// compiled for.
#pragma once

#include "gemm/quad_factors.cuh"
#include "gemm/sm90_exact_mma.cuh"

// With one scale for the row, the sums stay in the tensor cores' registers from end to end.
template <class Format, int Limbs>
struct RowScaleLoop : Sm90Loop {
    using Mma = LimbMma<Format, Limbs>;
    using Block = typename Mma::Block;
    using Sums = Accumulator<Format, Limbs>;

    static constexpr int kGroups = kExactGroups;
    static constexpr int kFewGroups = 2;

    template <int Groups>
    static DEVICE void multiply(const Block& stage, Sums* sums) {
        // The most token groups that one MMA covers.
        constexpr int kWidest = 4;
        Fragments<kTileSteps> a[kStageTiles];
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
            a[tile] = Format::unpack(stage.read_codes(tile), {});
            pin(a[tile].step);
        }
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < kStageTiles * kTileSteps; ++step) {
            uint32_t(&operands)[4] = a[step / kTileSteps].step[step % kTileSteps];
            wgmma_s8<(Groups < kWidest ? Groups : kWidest) * Mma::kGroupColumns>(
                *sums[0].limb, operands, Mma::operand(stage, 0, step / kTileSteps, step), true);
            if constexpr (Groups > kWidest) {
                wgmma_s8<(Groups - kWidest) * Mma::kGroupColumns>(
                    *sums[kWidest].limb, operands,
                    Mma::operand(stage, kWidest, step / kTileSteps, step), true);
            }
        }
        wgmma_finish();
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            pin(sums[group].limb);
        }
    }
};

// A stage with grouped scales. Each scaled run of columns has exact sums of its own, which are then
// scaled in f32. A piece is one run for a few token groups. As many are under way as there are
// registers for, so that a narrow tile does not wait for the tensor cores after each.
template <class Format, class Mma, int Groups>
class PiecePipeline {
    // The runs that end before a step of a tile.
    static __host__ __device__ constexpr int runs_before(int step) {
        static_assert(Format::kSteps <= 4);
        const uint32_t ends = Format::kScaledSteps & ((1 << step) - 1);
        return (ends & 1) + (ends >> 1 & 1) + (ends >> 2 & 1) + (ends >> 3);
    }

    static constexpr int kWidth = Mma::width(Groups);
    static constexpr int kRunPieces = Groups / kWidth;
    static constexpr int kTilePieces = runs_before(Format::kSteps) * kRunPieces;
    static constexpr int kPieces = kStageTiles * kTilePieces;
    using Exact = typename Mma::GroupSums[kWidth];

  public:
    DEVICE PiecePipeline(const typename Mma::Block& stage, QuadFactors<Format>& quad,
                         typename Mma::Sums* sums)
        : stage_(stage), quad_(quad), sums_(sums) {}

    // Takes the pieces from `Next` on. `open` are the sums of those under way, oldest first.
    template <int Next = 0, class... Open>
    DEVICE void run(Open&... open) {
        if constexpr (Next < kPieces && (sizeof...(Open) + 1) * kWidth <= Mma::kOpenGroups) {
            Exact exact;
            start<Next>(exact, false);
            run<Next + 1>(open..., exact);
        } else if constexpr (sizeof...(Open) > 0) {
            finish_oldest<Next>(open...);
        }
    }

  private:
    static __host__ __device__ constexpr bool has_step(int piece, int step) {
        return step >= 0 && runs_before(step) == piece % kTilePieces / kRunPieces;
    }

    template <int Piece>
    DEVICE void start(Exact& exact, bool in_place) {
        constexpr int kTile = Piece / kTilePieces;
        if constexpr (Piece % kTilePieces == 0) {
            const auto tile = stage_.read_tile(kTile);
            a_[kTile] = Mma::operands(tile);
            if constexpr (!QuadFactors<Format>::kUsed) {
                factors_[kTile] = tile.factors();
            }
            pin(a_[kTile].step);
        }
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < Format::kSteps; ++step) {
            if (has_step(Piece, step)) {
                const SharedOperand b =
                    Mma::operand(stage_, Piece % kRunPieces * kWidth, kTile, step);
                Mma::multiply(exact, a_[kTile].step[step], b, has_step(Piece, step - 1), in_place);
            }
        }
        wgmma_commit();
    }

    // The next piece takes over the registers of the oldest.
    template <int Next, class... Later>
    DEVICE void finish_oldest(Exact& exact, Later&... later) {
        constexpr int kPiece = Next - 1 - sizeof...(Later);
        constexpr int kTile = kPiece / kTilePieces;
        if constexpr (QuadFactors<Format>::kUsed && kPiece % kTilePieces == 0) {
            if constexpr (kPiece == 0) {
                const float unit = quad_.step() == 0 ? Mma::sum_unit(0) : Mma::sum_unit(1);
                quad_.decode(stage_.read_scales(quad_.tile()), unit);
            }
            factors_[kTile] = quad_.of_tile(kTile);
        }
        wgmma_await<sizeof...(Later)>();
        pin(exact);
#pragma unroll
        for (int i = 0; i < kWidth * Format::kSteps; ++i) {
            const int group = kPiece % kRunPieces * kWidth + i % kWidth;
            const int step = i / kWidth;
            if (has_step(kPiece, step) && scale_follows<Format>(step)) {
                sums_[group].add_scaled(exact[i % kWidth], factors_[kTile].of[step]);
                if (step == Format::kSteps - 1) {
                    sums_[group].add_offsets(stage_.run_sums(group), kTile, factors_[kTile]);
                }
            }
        }
        if constexpr (Next < kPieces) {
            // With one variable for all pieces, nvcc 13.0 put the sums in local memory.
            Exact successor;
#pragma unroll
            for (int i = 0; i < sizeof exact / sizeof ***exact; ++i) {
                (**successor)[i] = (**exact)[i];
            }
            start<Next>(successor, true);
            run<Next + 1>(later..., successor);
        } else {
            run<Next>(later...);
        }
    }

    const typename Mma::Block& stage_;
    QuadFactors<Format>& quad_;
    typename Mma::Sums* sums_;
    typename Mma::Operands a_[kStageTiles];
    RowFactors<Format> factors_[kStageTiles];
};

template <class Format, class Mma>
struct GroupScaleLoop : Sm90Loop {
    using Block = typename Mma::Block;
    using Sums = typename Mma::Sums;

    static constexpr int kGroups = kExactGroups;
    static constexpr int kFewGroups = 1;

    static constexpr int kEarlierBytes = kGroups * WGMMA_WARPS * kLanes * sizeof(float4);
    static constexpr int kSharedBytes =
        kEarlierBytes + WGMMA_WARPS * QuadFactors<Format>::kWarpBytes;

    // The sums of earlier segments wait in shared memory, which leaves their registers to pieces.
    float4* earlier;
    QuadFactors<Format> quad;

    template <int Groups>
    DEVICE void begin(uint8_t* shared) {
        quad = QuadFactors<Format>(shared + kEarlierBytes);
        earlier = as<float4>(shared) + threadIdx.x / kLanes * kGroups * kLanes + lane_id();
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            earlier[group * kLanes] = {};
        }
    }

    template <int Groups>
    DEVICE void next_segment(Sums* sums) const {
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            float(&segment)[kLaneOutputs] = sums[group].segment;
            const float4 before = earlier[group * kLanes];
            earlier[group * kLanes] = {before.x + segment[0], before.y + segment[1],
                                       before.z + segment[2], before.w + segment[3]};
            memset(segment, 0, sizeof segment);
        }
    }

    template <int Groups>
    DEVICE void finish(Sums* sums) const {
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            const float4 before = earlier[group * kLanes];
            memcpy(sums[group].earlier, &before, sizeof before);
        }
    }

    template <int Groups>
    DEVICE void multiply(const Block& stage, Sums* sums) {
        PiecePipeline<Format, Mma, Groups>(stage, quad, sums).run();
        if constexpr (kBlockOffsets<Format>) {
            if (stage.stage % 2 == 1) {
                add_minimums<Groups>(stage, sums);
            }
        }
    }

  private:
    template <int Groups>
    DEVICE void add_minimums(const Block& stage, Sums* sums) {
        constexpr int kMatrixBytes = RunSums<kMinimumBlockCols>::kMatrixBytes;
        constexpr int kWidth = Mma::width(Groups);
        float exact[Groups][2][kLaneOutputs];
        pin(quad.minimums.a);
        wgmma_begin();
#pragma unroll
        for (int first = 0; first < Groups; first += kWidth) {
            const auto b =
                SharedOperand::of_matrices(stage.run_sums(first), kMatrixBytes, 2 * kMatrixBytes);
            wgmma_halves<2 * kWidth * GROUP_TOKENS>(*exact[first], quad.minimums.a, b, false);
        }
        wgmma_finish();
        pin(exact);
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            sums[group].add_scaled(exact[group], quad.minimums.scales);
        }
    }
};

// Two limbs take less time than digits.
template <class Format, int Limbs>
using RunMma = std::conditional_t<
    Format::kWgmmaLoop == WgmmaLoop::Halves, HalvesMma<Format>,
    std::conditional_t<Format::kWgmmaLoop == WgmmaLoop::Digits && Limbs == MAX_LIMBS,
                       DigitMma<Format>, LimbMma<Format, Limbs>>>;

template <class Format, int Limbs>
using ExactLoop =
    std::conditional_t<Format::kWgmmaLoop == WgmmaLoop::RowScale, RowScaleLoop<Format, Limbs>,
                       GroupScaleLoop<Format, RunMma<Format, Limbs>>>;

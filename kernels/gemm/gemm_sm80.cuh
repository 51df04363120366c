// GEMM on `mma.sync` tensor cores, with a `cp.async` pipeline and split-K, from sm_80 on.
//
// A warp takes two row tiles against four token groups, which is 96 sums a lane with three limbs.
// That shape reads each activation fragment once for two MMAs and unpacks each weight once for
// twelve.
//
// No other warp needs a warp's weights, so they go from global memory straight into registers, a
// round of two stages ahead. That leaves shared memory, within the 99 KiB of consumer cards, to a
// ring of activations, and the warps meet only once a round. A round is shorter than the way from
// DRAM, so L2 is asked for the weights earlier still.
//
// q4 and q2 are bound by the tensor cores alone, and run as one wide block of eight warps, which
// halves the activations' traffic. Its ring is deep enough for the warps to meet in the middle of a
// round, with operands in hand. The other formats pause to scale or to load, so they run as two
// blocks of four warps, which drift apart and fill each other's gaps.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/ldmatrix.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mma.cuh"
#include "gemm/quad_factors.cuh"

// The four B fragments of one tile, from a swizzled limb plane, in one ldmatrix.
DEVICE uint4 load_limb_fragments(const uint8_t* plane, int tile) {
    const uint32_t token = lane_id() % GROUP_TOKENS;
    const uint32_t col = tile * TILE_COLS + lane_id() / GROUP_TOKENS * kSwizzleBytes;
    return load_matrices(as<uint4>(plane + token * STAGE_COLS + swizzled_position(token, col)));
}

// `Planes` is how many of the activations' planes it reads.
template <class Format, int Planes, class Mma>
struct GemmSm80 {
    static constexpr bool kWide = !kGrouped<Format> && Format::kBits < 8;
    static constexpr int kBlocks = kWide ? 1 : MMA_NARROW_BLOCKS;
    static constexpr int kThreads = MMA_WARPS / kBlocks * kLanes;
    static constexpr int kWarpTiles = MMA_WARP_TILES;
    static constexpr int kRowTiles = MMA_WARPS / kBlocks * kWarpTiles;
    static constexpr int kGroups = MMA_BLOCK_TOKENS / GROUP_TOKENS;
    // Two stages of wider codes, or of more scales, would take too many registers.
    static constexpr int kRoundStages =
        Format::kBits > 4 || Format::kSubScaleBits > 0 || Format::kOffsetCols > 0 ? 1 : 2;
    static constexpr int kRoundTiles = kRoundStages * kStageTiles;
    // How many tiles ahead of its loads a warp asks L2 for weights.
    static constexpr int kPrefetchLead = 4 * kStageTiles;
    // In shared memory, a round is [stage][token group][plane], with any run sums after a group's
    // planes.
    using Source = GroupPlanes<kPlanes<Format>, Format::kOffsetCols>;
    static constexpr int kPlaneBytes = Planes * kLimbPlaneBytes;
    static constexpr int kGroupBytes = kPlaneBytes + Source::Sums::kStageBytes;
    static constexpr int kStageBytes = kGroups * kGroupBytes;
    static constexpr int kRoundBytes = kRoundStages * kStageBytes;
    // After the ring comes room for the factors of each of a warp's row tiles.
    using Quad = QuadFactors<Format>;
    static constexpr int kQuadBytes = kThreads / kLanes * Quad::kWarpBytes;
    static constexpr int kRounds =
        (MMA_SHARED_BYTES / kBlocks - kWarpTiles * kQuadBytes) / kRoundBytes;
    // The rounds that have landed once the warps have met: a wide block also awaits the next.
    static constexpr int kLandedRounds = kWide ? 2 : 1;
    static_assert(kRounds > kLandedRounds, "one round must load while those are read");
    static_assert(!kWide || kRoundTiles == MMA_WIDE_ROUND_TILES);
    // The tiles of a round after which a wide block meets, and after which any block refills the
    // ring. Measured: moving either by one costs up to a fifth.
    static constexpr int kMeetingPlace = 1;
    static constexpr int kRefillPlace = kWide ? 2 : 0;
    using TileEnd =
        Epilogue<Format, kRowTiles, kGroups, Mma::template kOperandFactor<Format>, MAX_SEGMENTS>;
    using Outliers = typename TileEnd::Outliers;

    // Requests the block's activations round after round, without a branch. What lies past the last
    // stage or token group is zeros.
    class Producer {
        static constexpr int kGroupThreads = kThreads / kGroups;
        static constexpr int kSourceStride = Source::kStageBytes;
        static constexpr int kTurnBytes = kGroupThreads * kPieceBytes;
        static_assert(kPlaneBytes % kTurnBytes == 0);

      public:
        DEVICE Producer(const GemmParams& p, const Work& work, uint8_t* shared) {
            const uint32_t group = threadIdx.x / kGroupThreads;
            const uint32_t offset = threadIdx.x % kGroupThreads * kPieceBytes;
            const uint32_t first = work.first_stage(p);
            source_ =
                p.activations + offset +
                group_stage_offset(work.first_group() + group, first, p.stages, kPlanes<Format>);
            target_ = shared + group * kGroupBytes + offset;
            stages_left_ = group < work.groups() ? work.end_stage(p) - first : 0;
        }

        DEVICE void request_into(uint32_t slot) {
#pragma unroll
            for (int stage = 0; stage < kRoundStages; ++stage) {
                uint8_t* target = target_ + slot * kRoundBytes + stage * kStageBytes;
#pragma unroll
                for (int done = 0; done < kGroupBytes; done += kTurnBytes) {
                    if (threadIdx.x % kGroupThreads * kPieceBytes < kGroupBytes - done) {
                        const int gap = done < kPlaneBytes ? 0 : Source::Sums::kStart;
                        copy_piece_or_zeros(stage < stages_left_, target + done,
                                            source_ + stage * kSourceStride + done + gap);
                    }
                }
            }
            source_ += kRoundStages * kSourceStride;
            stages_left_ -= kRoundStages;
            commit_copies();
        }

      private:
        const uint8_t* source_;
        uint8_t* target_;
        int stages_left_;
    };

    // A warp's weights for one round. Each tile is replaced by the next round's once it is
    // unpacked.
    class Weights {
        static_assert(!Quad::kUsed || kRoundStages == 1);
        // Loads need no condition if rounds are whole, or padded by the layout. The loads for the
        // round after the last then repeat that.
        static constexpr bool kWholeRounds = kWide || Format::kSubScaleBits > 0;
        // L2 is asked for whole records.
        static constexpr int kPrefetchTiles =
            Format::kSubScaleBits > 0 ? Format::kGroupCols / TILE_COLS : kRoundTiles;

      public:
        DEVICE Weights(const GemmParams& p, const Work& work, uint32_t warp, uint8_t* shared)
            : policy_(p.read_once) {
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                quads_[i] = Quad(shared + kRounds * kRoundBytes + i * kQuadBytes);
                // A row tile past the last repeats it, and is not stored.
                const uint32_t row_tile = work.row_block * kRowTiles + warp * kWarpTiles + i;
                sources_[i] = {{p.layout, work.weights},
                               min(row_tile, row_tiles(p.layout) - 1),
                               2 * quad_id(),
                               work.first_stage(p) * kStageTiles,
                               min(work.end_stage(p) * kStageTiles, p.layout.col_tiles)};
            }
#pragma unroll
            for (int place = 0; place < kRoundTiles; ++place) {
                load(place);
            }
            for (int ahead = kPrefetchTiles; ahead <= kPrefetchLead; ahead += kPrefetchTiles) {
                prefetch(ahead);
            }
            next_round();
        }

        DEVICE auto operands(int place, int i) const {
            return tiles_[place][i].template operands<Mma>();
        }

        // For a whole warp, before each round.
        DEVICE void decode_factors() {
            if constexpr (Quad::kUsed) {
#pragma unroll
                for (int i = 0; i < kWarpTiles; ++i) {
                    quads_[i].decode(tiles_[0][i].scales);
                }
            }
        }

        // For a whole warp.
        DEVICE RowFactors<Format> factors(int place, int i) const {
            if constexpr (Quad::kUsed) {
                return quads_[i].of_tile(place);
            } else {
                return tiles_[place][i].factors();
            }
        }

        DEVICE const BlockMinimums& minimums(int i) const { return quads_[i].minimums; }

        DEVICE void load(int place) {
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                Tile<Format, 2>& tile = tiles_[place][i];
                const int scales_place = Quad::kUsed ? Quad::tile() : place;
                const bool has_scales = !kWide && (!Quad::kUsed || place == 0);
                if constexpr (kWholeRounds) {
                    sources_[i].load_codes_regardless(tile, place, policy_);
                } else {
                    sources_[i].load_codes(tile, place, policy_);
                }
                if (has_scales && kWholeRounds) {
                    // The row tiles then share their offsets.
                    __builtin_assume(sources_[i].tile() == sources_[0].tile());
                    sources_[i].load_stage_scales(tile, scales_place);
                } else if (has_scales) {
                    sources_[i].load_scales(tile, scales_place);
                }
            }
        }

        DEVICE void next_round() {
            const uint32_t tiles =
                !kWholeRounds || sources_[0].left() > kRoundTiles ? kRoundTiles : 0;
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                sources_[i].advance(tiles);
            }
            if (kPrefetchTiles == kRoundTiles || sources_[0].tile() % kPrefetchTiles == 0) {
                prefetch(kPrefetchLead);
            }
        }

      private:
        DEVICE void prefetch(int ahead) {
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                sources_[i].template prefetch<kPrefetchTiles>(ahead);
            }
        }

        const CachePolicy policy_;
        Quad quads_[kWarpTiles];
        TileLoader<Format, 2> sources_[kWarpTiles];
        // With `Quad`, the first place has the scales of the lane's own tile, and the second none.
        Tile<Format, 2> tiles_[kRoundTiles][kWarpTiles] = {};
    };

    // Multiplies the round's `place`th tile.
    template <int Groups>
    static DEVICE void multiply(Weights& weights, int place, const uint8_t* round,
                                Accumulator<Format, Planes> (&sums)[kWarpTiles][Groups]) {
        decltype(weights.operands(0, 0)) a[kWarpTiles];
        RowFactors<Format> factors[kWarpTiles];
#pragma unroll
        for (int i = 0; i < kWarpTiles; ++i) {
            a[i] = weights.operands(place, i);
            factors[i] = weights.factors(place, i);
        }
        if (!kWide) {
            weights.load(place);
        }
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            const uint8_t* planes = round + place / kStageTiles * kStageBytes + group * kGroupBytes;
            uint4 b[Planes];
#pragma unroll
            for (int plane = 0; plane < Planes; ++plane) {
                b[plane] =
                    load_limb_fragments(planes + plane * kLimbPlaneBytes, place % kStageTiles);
            }
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                sums[i][group].template add_tile<Mma>(a[i], b, factors[i]);
                if constexpr (Format::kOffsetCols > 0) {
                    sums[i][group].add_offsets(planes + kPlaneBytes, place % kStageTiles,
                                               factors[i]);
                }
            }
        }
        if (kWide) {
            weights.load(place);
        }
    }

    // After a block's second stage.
    template <int Groups>
    static DEVICE void add_minimums(const Weights& weights, const uint8_t* round,
                                    Accumulator<Format, Planes> (&sums)[kWarpTiles][Groups]) {
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            const uint4 b =
                load_matrices(as<uint4>(round + group * kGroupBytes + kPlaneBytes) + lane_id());
#pragma unroll
            for (int i = 0; i < kWarpTiles; ++i) {
                const auto& [a, scales] = weights.minimums(i);
                float exact[2][kLaneOutputs] = {};
                mma_f16(exact[0], {a[0], a[1], a[2], a[3]}, b.x, b.y);
                mma_f16(exact[1], {a[0], a[1], a[2], a[3]}, b.z, b.w);
                sums[i][group].add_scaled(exact, scales);
            }
        }
    }

    // Waits for the copies of `Landed` rounds, and for every warp.
    template <int Landed>
    static DEVICE void meet() {
        await_copies<kRounds - 1 - Landed>();
        __syncthreads();
    }

    // Computes the block's first `Groups` token groups.
    template <int Groups>
    static DEVICE void compute(const GemmParams& p, const Work& work, uint8_t* shared,
                               uint32_t warp) {
        const uint32_t end = work.end_stage(p);
        Weights weights(p, work, warp, shared);
        Producer producer(p, work, shared);
        pdl_wait();
        for (uint32_t slot = 0; slot < kRounds - 1; ++slot) {
            producer.request_into(slot);
        }
        Accumulator<Format, Planes> sums[kWarpTiles][Groups];
        uint32_t segment_end = work.first_stage(p) + p.segment_stages;
        if (kWide) {
            meet<1>();
        }
        uint32_t slot = 0;
        uint32_t drained = kRounds - 1;
        for (uint32_t first = work.first_stage(p); first < end; first += kRoundStages) {
            weights.decode_factors();
            if (!kWide) {
                meet<kLandedRounds>();
            }
#pragma unroll
            for (int place = 0; place < kRoundTiles; ++place) {
                // A stage past the end has zeros for activations, so it adds nothing.
                const uint32_t stage = first + place / kStageTiles;
                if (kGrouped<Format> && place % kStageTiles == 0 && stage == segment_end &&
                    stage < end) {
                    segment_end += p.segment_stages;
#pragma unroll
                    for (int i = 0; i < kWarpTiles * Groups; ++i) {
                        sums[i / Groups][i % Groups].next_segment();
                    }
                }
                multiply(weights, place, shared + slot * kRoundBytes, sums);
                if (kWide && place == kMeetingPlace) {
                    meet<kLandedRounds>();
                }
                if (place == kRefillPlace) {
                    producer.request_into(drained);
                }
            }
            if constexpr (kBlockOffsets<Format>) {
                if (first % 2 == 1) {
                    add_minimums(weights, shared + slot * kRoundBytes, sums);
                }
            }
            weights.next_round();
            drained = slot;
            slot = slot + 1 == kRounds ? 0 : slot + 1;
        }
        // The zeros past the end must land while the shared memory is still this block's.
        await_copies<0>();
        static_assert(kWarpTiles == 2);
        const TileEnd epilogues[] = {{p, work, warp * kWarpTiles},
                                     {p, work, warp * kWarpTiles + 1}};
        // The outliers' sums take the place of the ring.
        const Outliers outliers(p, work, as<typename Outliers::Room>(shared));
        __syncthreads();
        // Asking for the warp again spares it a register across the main loop.
        outliers.gather(warp_id(), kThreads / kLanes);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kWarpTiles; ++i) {
            epilogues[i].finish(sums[i], outliers, [] {});
        }
    }

    static DEVICE void run(const GemmParams& p) {
        extern __shared__ __align__(128) uint8_t mma_shared[];
        pdl_trigger();
        Format::load_tables(p.tables);
        const Work work(p, blockIdx.x, MMA_BLOCK_TOKENS, p.splits);
        const uint32_t warp = warp_id();
        if (work.groups() <= kGroups / 2) {
            compute<kGroups / 2>(p, work, mma_shared, warp);
        } else {
            compute<kGroups>(p, work, mma_shared, warp);
        }
    }
};

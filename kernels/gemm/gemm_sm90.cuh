// GEMM on Hopper's `wgmma`: a persistent kernel with warp specialization, TMA and split-K.
//
// A block computes up to 192 rows by 64 tokens, or 128 in f16, and loops over such tiles so that
// the next one's loads overlap this one's stores. The host chooses the shape that fills the last
// wave best, and may make the last tiles shorter. Two or three warpgroups multiply, 64 rows each,
// by the `Loop` that they are given. While one unpacks or applies grouped scales, the others keep
// the tensor cores busy.
//
// A fourth, the producer, fills a ring of stages by bulk copies, one warp each for activations,
// weights, scales and run sums. Weights and scales do not wait for the previous kernel.
//
// A tile's activations are more bytes than its weights, and L2 cannot feed every SM with them. So
// the two blocks of a cluster may be paired: they take neighbouring rows for the same tokens, and
// each multicasts half of the activations to both.
//
// Outliers need a gather of weights, which the multiplying warps make after the main loop. Where
// that loop's sums are integers, the producer's two spare warps save them that for short lists.
#pragma once

#include "arch/named_barrier.cuh"
#include "arch/opaque.cuh"
#include "arch/sm90.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90_outlier_picker.cuh"
#include "gemm/sm90_stage.cuh"

template <class Format, class Loop>
struct GemmSm90 {
    using Block = typename Loop::Block;
    static constexpr int kGroups = Loop::kGroups;
    static constexpr int kMostStages = 12;
    static constexpr int kRingBytes = WGMMA_SHARED_BYTES - WGMMA_ATOM_BYTES - Loop::kSharedBytes;
    static constexpr int kProducers = 2 + (Block::kScaleBytes > 0) + (Block::kSumsBytes > 0);
    // Sums in f32 leave no registers for pickers.
    static constexpr bool kPicks = !Loop::Sums::kFloats;
    static constexpr int kProducerRegisters = kPicks ? 56 : 32;
    static constexpr int kConsumerRegisters = kPicks ? 152 : 160;
    using TileEnd = Epilogue<Format, WGMMA_WARPS, kGroups, Format::kOperandFactor,
                             MAX_SEGMENTS / SPLIT_SEGMENTS>;
    using Outliers = typename TileEnd::Outliers;
    using Picked = PickedOutliers<Format, Block>;
    static constexpr int kPickers = kPicks ? Picked::kWarps : 0;
    static_assert(kProducers + kPickers <= WARPGROUP_WARPS);

    struct Barriers {
        Barrier filled[kMostStages];
        Barrier drained[kMostStages];
        // In a pair: the other block has drained this stage.
        Barrier peer_drained[kMostStages];
        // Like `filled` and `drained`, for a tile's picked outliers.
        Barrier picked;
        Barrier taken;
    };

    // One warp's position in the ring.
    struct Ring {
        Barriers& barriers;
        uint8_t* stages;
        uint32_t stage_bytes;
        uint32_t index = 0;
        uint32_t parity = 0;

        DEVICE uint8_t* base() const { return stages + index * stage_bytes; }
        DEVICE Barrier& filled() const { return barriers.filled[index]; }
        DEVICE Barrier& drained() const { return barriers.drained[index]; }
        DEVICE Barrier& peer_drained() const { return barriers.peer_drained[index]; }

        DEVICE void advance() {
            if (++index == kMostStages || (index + 1) * stage_bytes > kRingBytes) {
                index = 0;
                parity ^= 1;
            }
        }

        // For a warp that has read the stage.
        DEVICE void release() {
            fence_async_units();
            drained().arrive();
            advance();
        }
    };

    // The tiles of this block, in turn. A block that only completes its cluster has none.
    struct Tiles {
        const GemmParams& p;
        uint32_t block = blockIdx.x < p.looping_blocks ? blockIdx.x : p.blocks;
        uint32_t parity = 0;

        DEVICE bool remain() const { return block < p.blocks; }
        DEVICE Work work() const { return {p, block, p.block_tokens, p.splits, p.paired}; }

        DEVICE void advance() {
            block += p.looping_blocks;
            parity ^= 1;
        }
    };

    // Copies one kind of piece into every stage. Every warp works out its addresses before it waits
    // for the previous kernel, since the first run of code is slow. `Pieces` is no run-time
    // argument, since a call through a pointer would take the address of `p`.
    //
    // A multicast overwrites both blocks' stages, so each first tells the other that its own is
    // free. Neither can get a phase ahead, or exit too soon, since both need the other's half.
    template <bool Waits, auto Pieces>
    static DEVICE void produce(const GemmParams& p, Ring ring, bool read_once,
                               bool multicasts = false) {
        const CachePolicy policy(read_once);
        if (multicasts) {
            await_cluster_barriers();
        }
        for (Tiles tiles = {p}; tiles.remain(); tiles.advance()) {
            const Work work = tiles.work().uniform();
            const uint32_t end = work.end_stage(p);
            for (uint32_t stage = work.first_stage(p); stage < end; ++stage) {
                const StageCopies copies = Pieces(p, work, stage);
                ring.drained().wait(ring.parity ^ 1);
                if (multicasts) {
                    if (elect_lane()) {
                        ring.peer_drained().arrive_at_peer();
                    }
                    ring.peer_drained().wait(ring.parity);
                }
                if (Waits) {
                    pdl_wait();
                }
                if (elect_lane()) {
                    ring.filled().arrive_expecting(copies.total_bytes());
                    if (multicasts) {
                        copies.multicast_half(ring.base(), ring.filled());
                    } else {
                        copies.start(ring.base(), ring.filled(), policy);
                    }
                }
                __syncwarp();
                ring.advance();
            }
        }
    }

    // Takes the narrowest main loop from `Groups` to `Room` that covers the tile's token groups.
    template <int Groups, int Room>
    static DEVICE void multiply(const GemmParams& p, const Work& work, Ring& ring, uint32_t warp,
                                typename Loop::Sums (&sums)[Room]) {
        if constexpr (Groups < Room) {
            constexpr int kWider = Groups < kGroups / 4 ? 2 * Groups : Groups + kGroups / 4;
            if (work.groups() > Groups) {
                return multiply<kWider>(p, work, ring, warp, sums);
            }
        }
        Loop loop;
        loop.template begin<Groups>(ring.stages + kRingBytes);
        const uint32_t end = work.end_stage(p);
        uint32_t segment_end = work.first_stage(p) + p.segment_stages;
        for (uint32_t stage = work.first_stage(p); stage < end; ++stage) {
            if (kGrouped<Format> && stage == segment_end) {
                segment_end += p.segment_stages;
                loop.template next_segment<Groups>(sums);
            }
            ring.filled().wait(ring.parity);
            loop.template multiply<Groups>({p, work, ring.base(), stage, warp}, sums);
            ring.release();
        }
        loop.template finish<Groups>(sums);
    }

    // For a warpgroup that has no rows in the tile.
    static DEVICE void pass_stages(const GemmParams& p, const Work& work, Ring& ring) {
#pragma unroll 1
        for (uint32_t stage = work.first_stage(p); stage < work.end_stage(p); ++stage) {
            ring.filled().wait(ring.parity);
            ring.drained().arrive();
            ring.advance();
        }
    }

    static DEVICE Outliers outliers(const GemmParams& p, const Work& work) {
        return {p, work, as<typename Outliers::Room>(p.partials) + blockIdx.x};
    }

    static DEVICE typename Picked::Lists& picked_lists() {
        __shared__ typename Picked::Lists lists;
        return lists;
    }

    // Picked codes take the place of the sums.
    static DEVICE typename Picked::Room& picked_room(const Outliers& outliers) {
        static_assert(sizeof(typename Picked::Room) <= sizeof(typename Outliers::Room));
        return *as<typename Picked::Room>(&outliers.room());
    }

    // A tile's outliers, whichever way they have come.
    struct TileOutliers {
        Outliers gathered;

        static DEVICE bool are_picked() { return kPicks && picked_lists().listed_in_either() != 0; }

        template <int Groups, class Use>
        DEVICE void each_sum(uint32_t index, const RowScalePair& scales, Use use) const {
            if constexpr (kPicks) {
                if (are_picked()) {
                    return Picked::template each_sum<Groups>(picked_room(gathered), picked_lists(),
                                                             index, scales, use);
                }
            }
            gathered.template each_sum<Groups>(index, scales, use);
        }
    };

    // Computes a tile of `Least` to `Room` token groups. `parity` alternates from tile to tile.
    template <int Least, int Room>
    static DEVICE void compute(const GemmParams& p, const Work& work, Ring& ring, uint32_t warp,
                               uint32_t parity) {
        typename Loop::Sums sums[Room];
        const TileEnd epilogue(p, work, warp);
        if (warp / WARPGROUP_WARPS * WARPGROUP_WARPS < work.row_tiles(p)) {
            multiply<Least>(p, work, ring, warp, sums);
        } else {
            pass_stages(p, work, ring);
        }
        if constexpr (kPicks) {
            ring.barriers.picked.wait(parity);
        }
        epilogue.finish(sums, TileOutliers{outliers(p, work)}, [&] {
            if (!TileOutliers::are_picked()) {
                sync_threads(p.block_row_tiles * kLanes);
                outliers(p, work).gather(warp, p.block_row_tiles);
                sync_threads(p.block_row_tiles * kLanes);
            }
        });
        if constexpr (kPicks) {
            ring.barriers.taken.arrive();
        }
    }

    static DEVICE void consume(const GemmParams& p, Ring ring, uint32_t warp) {
        for (Tiles tiles = {p}; tiles.remain(); tiles.advance()) {
            const Work work = tiles.work();
            if (work.groups() <= kGroups / 2) {
                compute<Loop::kFewGroups, kGroups / 2>(p, work, ring, warp, tiles.parity);
            } else {
                compute<kGroups * 3 / 4, kGroups>(p, work, ring, warp, tiles.parity);
            }
        }
    }

    static DEVICE void pick_outliers(const GemmParams& p, Ring ring, uint32_t warp) {
        for (Tiles tiles = {p}; tiles.remain(); tiles.advance()) {
            const Work work = tiles.work();
            typename Picked::Picker picker(p, work, warp);
            typename Picked::Room& room = picked_room(outliers(p, work));
            ring.barriers.taken.wait(tiles.parity ^ 1);
            picker.publish(picked_lists());
            const uint32_t end = work.end_stage(p);
            for (uint32_t stage = work.first_stage(p); stage < end; ++stage) {
                ring.filled().wait(ring.parity);
                picker.pick(room, ring.base(), stage);
                ring.release();
            }
            ring.barriers.picked.arrive();
        }
    }

    static DEVICE void run(const GemmParams& p) {
        extern __shared__ uint8_t wgmma_shared[];
        __shared__ Barriers barriers;
        pdl_trigger();
        Format::load_tables(p.tables);
        if (threadIdx.x < kMostStages) {
            barriers.filled[threadIdx.x].init(kProducers);
            barriers.drained[threadIdx.x].init((p.block_row_tiles + kPickers) * kLanes);
            barriers.peer_drained[threadIdx.x].init(1);
            fence_async_units();
        } else if (threadIdx.x == kMostStages) {
            barriers.picked.init(Picked::kWarps * kLanes);
            barriers.taken.init(p.block_row_tiles * kLanes);
        }
        __syncthreads();
        if (p.paired) {
            publish_barriers_to_cluster();
        }
        const Ring ring{*held_in_register(&barriers), held_in_register(first_atom(wgmma_shared)),
                        Block::bytes(p)};
        const uint32_t warp = warp_id();
        if (warp < WGMMA_WARPS) {
            grow_registers<kConsumerRegisters>();
            if (warp < p.block_row_tiles) {
                consume(p, ring, warp);
            }
        } else {
            shrink_registers<kProducerRegisters>();
            if (warp == WGMMA_WARPS) {
                produce<true, Block::planes>(p, ring, false, p.paired);
            } else if (warp == WGMMA_WARPS + 1) {
                produce<false, Block::codes>(p, ring, p.read_once);
            } else if (warp == WGMMA_WARPS + 2 && Block::kScaleBytes > 0) {
                produce<false, Block::scales>(p, ring, p.read_once);
            } else if constexpr (Block::kSumsBytes > 0) {
                produce<true, Block::sums>(p, ring, false);
            } else if constexpr (kPicks) {
                pick_outliers(p, ring, warp - WGMMA_WARPS - kProducers);
            }
        }
    }
};

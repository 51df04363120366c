// The product for batches on `mma.sync` tensor cores, from sm_80 on.
//
// A block computes 256 rows by 32 tokens. Each of its eight warps takes two row tiles against all
// four token groups, which is 96 sums a lane with three limbs. That shape reads each activation
// fragment once for two MMAs and unpacks each weight once for twelve, and its stages fit the 99 KiB
// of consumer cards.
//
// Only two warps share a scheduler, and barriers keep them in step, so neither hides the other's
// waits. Each therefore reads the next tile's operands while it multiplies the current one. The
// barrier falls in the middle of a stage, when the stage has been read and can be refilled at once.
//
// Grouped formats alternate between MMAs and scaling, so they run as two blocks of 128 rows, which
// drift apart and fill each other's gaps. The others gain more from one block's third stage.
#pragma once

#include "async_copy.cuh"
#include "integer_mma.cuh"
#include "tiled_product.cuh"

// A thread's part in copying one piece of every stage. `Threads` threads share a piece of `Bytes`,
// and the pieces of consecutive stages lie `Stride` apart.
template <int Bytes, int Stride, int Threads>
class PieceFeed {
  public:
    PieceFeed() = default;

    // `first` is the first stage's piece, and `length` how far the source reaches from there.
    DEVICE PieceFeed(StageCopy first, uint32_t length, uint32_t thread)
        : source_(first.source + thread * kPieceBytes),
          offset_(first.offset + thread * kPieceBytes),
          left_(first.bytes > 0 && thread * kPieceBytes < Bytes ? length - thread * kPieceBytes
                                                                : 0) {}

    DEVICE void copy_next(uint8_t* stage) {
#pragma unroll
        for (int done = 0; done < Bytes; done += Threads * kPieceBytes) {
            copy_piece_if(done < left_, stage + offset_ + done, source_ + done);
        }
        source_ += Stride;
        left_ -= Stride;
    }

  private:
    static_assert(Bytes <= Threads * kPieceBytes || Bytes % (Threads * kPieceBytes) == 0);

    const uint8_t* source_;
    uint32_t offset_;
    int left_;
};

// The four B fragments of one tile, from a swizzled limb plane, in one ldmatrix.
DEVICE uint4 load_limb_fragments(const uint8_t* plane, int tile) {
    const uint32_t token = lane_id() % GROUP_TOKENS;
    const uint32_t col = tile * TILE_COLS + lane_id() / GROUP_TOKENS * kSwizzleBytes;
    uint4 b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                 : "r"(shared_address(plane + token * STAGE_COLS + swizzled_position(token, col)))
                 : "memory");
    return b;
}

template <class Format, int Limbs, class Engine>
struct MmaProduct {
    static constexpr int kBlocks = Format::kGrouped ? MMA_GROUPED_BLOCKS : 1;
    static constexpr int kThreads = MMA_WARPS / kBlocks * kLanes;
    static constexpr int kRowTiles = MMA_WARPS / kBlocks * MMA_WARP_TILES;
    static constexpr int kGroups = MMA_BLOCK_TOKENS / GROUP_TOKENS;
    using Block = Stage<Format, Limbs, kRowTiles, kGroups>;
    static constexpr int kStages = MMA_SHARED_BYTES / kBlocks / Block::kBytes;
    static_assert(kStages >= 2, "one stage must load while another is read");

    // Requests a block's stages one after another, without a branch, so that it can go between
    // MMAs. A stage past the last copies nothing, but still counts as a batch.
    class Feed {
        static constexpr int kGroupThreads = kThreads / kGroups;

      public:
        DEVICE Feed(const ProductParams& p, const Work& work, uint32_t warp)
            : p_(p),
              work_(work),
              warp_(warp),
              stage_(work.first_stage(p)),
              end_(work.end_stage(p)) {
            const uint32_t tiles =
                min(end_ * kStageTiles, p.layout.col_tiles) - stage_ * kStageTiles;
            group_ = {Block::group(p, work, stage_, warp * kLanes / kGroupThreads),
                      (end_ - stage_) * kGroupStageBytes, threadIdx.x % kGroupThreads};
#pragma unroll
            for (int i = 0; i < MMA_WARP_TILES; ++i) {
                codes_[i] = {Block::codes(p, work, stage_, warp * MMA_WARP_TILES + i),
                             tiles * Format::kTileBytes, lane_id()};
            }
        }

        DEVICE void request_next(uint8_t* base) {
            group_.copy_next(base);
#pragma unroll
            for (int i = 0; i < MMA_WARP_TILES; ++i) {
                codes_[i].copy_next(base);
            }
            if constexpr (Format::kGrouped) {
                // Each half of the warp brings one row tile's scales.
                constexpr int kTileLanes = kLanes / MMA_WARP_TILES;
                static_assert(Block::kScaleBytes <= kTileLanes * kPieceBytes);
                const uint32_t index = warp_ * MMA_WARP_TILES + lane_id() / kTileLanes;
                const uint32_t offset = lane_id() % kTileLanes * kPieceBytes;
                const StageCopy scales = Block::scales(p_, work_, stage_, index);
                copy_piece_if(stage_ < end_ && offset < scales.bytes, base + scales.offset + offset,
                              scales.source + offset);
                ++stage_;
            }
            commit_copies();
        }

      private:
        const ProductParams& p_;
        const Work& work_;
        const uint32_t warp_;
        uint32_t stage_;
        const uint32_t end_;
        PieceFeed<Block::kGroupBytes, kGroupStageBytes, kGroupThreads> group_;
        PieceFeed<Block::kCodeBytes, Block::kCodeBytes, kLanes> codes_[MMA_WARP_TILES];
    };

    // A warp's operands for one tile of columns.
    template <int Groups>
    struct Operands {
        Codes<Format::kBits> codes[MMA_WARP_TILES];
        float2 scales[MMA_WARP_TILES][Format::kTileScales];
        uint4 limbs[Groups][Limbs];

        DEVICE void read(const ProductParams& p, uint32_t stage, int tile, const uint8_t* base,
                         uint32_t warp) {
#pragma unroll
            for (int i = 0; i < MMA_WARP_TILES; ++i) {
                const uint32_t index = warp * MMA_WARP_TILES + i;
                codes[i] = Block::read_codes(base, index, tile);
#pragma unroll
                for (int part = 0; Format::kGrouped && part < Format::kTileScales; ++part) {
                    const uint32_t stage_part = tile * Format::kTileScales + part;
                    scales[i][part] = Block::read_scales(p, base, stage, index, stage_part);
                }
            }
#pragma unroll
            for (int plane = 0; plane < Groups * Limbs; ++plane) {
                limbs[plane / Limbs][plane % Limbs] =
                    load_limb_fragments(base + plane * kLimbPlaneBytes, tile);
            }
        }

        DEVICE void multiply(Accumulator<Format, Limbs> (&sums)[MMA_WARP_TILES][Groups]) const {
#pragma unroll
            for (int i = 0; i < MMA_WARP_TILES; ++i) {
                const Fragments a = Engine::operands(codes[i]);
#pragma unroll
                for (int group = 0; group < Groups; ++group) {
                    sums[i][group].template add_tile<Engine>(a, limbs[group], scales[i]);
                }
            }
        }
    };

    // Computes the block's first `Groups` token groups.
    template <int Groups>
    static DEVICE void compute(const ProductParams& p, const Work& work, uint8_t* shared,
                               uint32_t warp) {
        const uint32_t first = work.first_stage(p);
        const uint32_t end = work.end_stage(p);
        const auto base = [&](uint32_t stage) { return shared + stage % kStages * Block::kBytes; };
        Feed feed(p, work, warp);
        for (uint32_t stage = first; stage < first + kStages; ++stage) {
            feed.request_next(base(stage));
        }
        Accumulator<Format, Limbs> sums[MMA_WARP_TILES][Groups];
        uint32_t segment_end = first + p.segment_stages;
        static_assert(kStageTiles == 2);
        Operands<Groups> tiles[kStageTiles];
        await_copies<kStages - 1>();
        __syncthreads();
        tiles[0].read(p, first, 0, base(first), warp);
        tiles[1].read(p, first, 1, base(first), warp);
        tiles[0].multiply(sums);
        // The barrier opens the loop, or the compiler would move the MMAs after it in front of it.
        for (uint32_t stage = first + 1; stage < end; ++stage) {
            await_copies<kStages - 2>();
            __syncthreads();
            tiles[0].read(p, stage, 0, base(stage), warp);
            feed.request_next(base(stage - 1));
            tiles[1].multiply(sums);
            if (Format::kGrouped && stage == segment_end) {
                segment_end += p.segment_stages;
#pragma unroll
                for (int i = 0; i < MMA_WARP_TILES * Groups; ++i) {
                    sums[i / Groups][i % Groups].next_segment();
                }
            }
            tiles[1].read(p, stage, 1, base(stage), warp);
            tiles[0].multiply(sums);
        }
        tiles[1].multiply(sums);
#pragma unroll
        for (int i = 0; i < MMA_WARP_TILES; ++i) {
            finish_row_tile<Format, kRowTiles, kGroups>(p, work, warp * MMA_WARP_TILES + i,
                                                        sums[i]);
        }
    }

    static DEVICE void run(const ProductParams& p) {
        extern __shared__ __align__(128) uint8_t mma_shared[];
        let_next_kernel_start();
        const Work work(p, blockIdx.x, MMA_BLOCK_TOKENS, p.splits);
        const uint32_t warp = warp_id();
        await_earlier_kernels();
        if (work.groups() <= kGroups / 2) {
            compute<kGroups / 2>(p, work, mma_shared, warp);
        } else {
            compute<kGroups>(p, work, mma_shared, warp);
        }
    }
};

// How the warps of a tensor-core attention block divide its rows and columns.
//
// A warp has 8 or 16 rows, and up to 128 columns of them, or 256 in `latent_products.cuh`. The
// warps of a team divide a wider head among them, and add up their partial scores. A block is one
// team in decode and up to eight warps in a prompt, and they share each tile of the cache.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "attention/latent_products.cuh"

extern __shared__ uint4 attend_shared[];

// `Halves` is how many runs of 8 rows a warp has.
template <class Element, int KeyWidth, int ValueWidth, Role Part, int Halves>
struct AttendTeam {
    using Mma = Operands<Element>;
    using Pipeline = KvPipeline<Element, KeyWidth, ValueWidth, Part, (Halves > 1)>;
    using Products = std::conditional_t<
        Pipeline::kLatentOnWgmma, LatentProducts<Element>,
        std::conditional_t<Pipeline::kOnWgmma, WarpgroupProducts<Element>, WarpProducts<Element>>>;

    // Only the absorbed form has tiles of different widths.
    static constexpr bool kAbsorbed = KeyWidth != ValueWidth;
    static constexpr int kWarps =
        Pipeline::kLatentOnWgmma ? LATENT_TEAM_WARPS : ceil_div(ValueWidth, ATTEND_WARP_COLS);
    static constexpr int kHalves = Halves;
    static constexpr int kRows = 8 * Halves;
    // MMA results of 8 tokens.
    static constexpr int kScoreTiles = Pipeline::kTokens / 8;
    static constexpr int kScoreVec4s = kScoreTiles * Halves / 2;

    // Of a result tile, a lane has two tokens of its upper row and then two of its lower one.
    using Scores = float[kScoreTiles][4];
    using WarpScores = float4[kScoreVec4s][kLanes];

    // A warpgroup multiplies the same columns, so there a team has a warp of each.
    static DEVICE uint32_t team(uint32_t warp = threadIdx.x / kLanes) {
        return Pipeline::kLatentOnWgmma ? warp % WARPGROUP_WARPS : warp / kWarps;
    }

    static DEVICE uint32_t member(uint32_t warp = threadIdx.x / kLanes) {
        return (Pipeline::kLatentOnWgmma ? warp / WARPGROUP_WARPS : warp) % kWarps;
    }

    static DEVICE uint32_t lane_row(int half) { return team() * kRows + half * 8 + quad_id(); }

    // The first of the lane's two columns in the warp's first octet.
    template <class Tile>
    static DEVICE uint32_t lane_col() {
        return member() * (Tile::kOctets / kWarps) * 8 + quad_lane() * 2;
    }

    // Shared memory has the stages, the teams' partial scores, and then in a specialized block its
    // merged splits or its queries.
    static DEVICE WarpScores* partial_scores(const AttentionParams& p) {
        return as<WarpScores>(Pipeline::stages_in(attend_shared) + p.stages);
    }

    template <class T>
    static DEVICE T* after_scores(const AttentionParams& p) {
        return as<T>(partial_scores(p) + (kWarps > 1 ? ATTEND_THREADS / kLanes : 0));
    }
};

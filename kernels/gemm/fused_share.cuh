// A block's share of a fused GEMV: a run of row tiles, of one matrix or of a gate and up pair.
//
// A unit is one segment of one row tile. Units go by row tile, then by gate and up, then by
// segment, and the warps take them in turn (split-K). Every other turn runs backwards, which
// shares out the short last segments.
#pragma once

#include "gemm/gemv_sums.cuh"

// The most that a warp asks L2 for while the row is rounded.
constexpr uint32_t kFusedPrefetchBytes = 4096;

// Something of a gate and of its up. Other matrices have only the first.
template <class T>
struct Sides {
    T first;
    T second;

    DEVICE T operator[](uint32_t side) const { return side ? second : first; }
};

struct FusedUnit {
    uint32_t side;
    uint32_t row_tile;
    // Its tiles along the row.
    uint32_t first;
    uint32_t end;
};

struct FusedShare {
    const FusedGemvParams& p;
    // That of a gate is followed by its up.
    const FusedMatrix* matrices;
    uint32_t first_tile;
    uint32_t tiles;

    // `block` counts among those of the matrix.
    DEVICE FusedShare(const FusedGemvParams& p, const FusedMatrix* matrices, uint32_t block)
        : p(p),
          matrices(matrices),
          first_tile(block * matrices->block_tiles + min(block, matrices->longer_blocks)),
          tiles(matrices->block_tiles + (block < matrices->longer_blocks)) {}

    // A warp's first unit has its own index.
    static DEVICE uint32_t next_unit(uint32_t index) {
        return (index + FUSED_GEMV_WARPS) ^ (FUSED_GEMV_WARPS - 1);
    }

    DEVICE uint32_t units() const { return (tiles << p.gated) * p.segments; }

    // An index past the last gives the last.
    DEVICE FusedUnit unit(uint32_t index) const {
        index = min(index, units() - 1);
        const uint32_t tile = index * p.segments_inverse >> FUSED_GEMV_INVERSE_BITS;
        const uint32_t first = (index - tile * p.segments) * p.segment_tiles;
        const uint32_t end = min(first + p.segment_tiles, matrices->layout.col_tiles);
        return {tile & p.gated, first_tile + (tile >> p.gated), first, end};
    }

    DEVICE Matrix matrix(uint32_t side, const uint8_t* weights) const {
        return {matrices[side].layout, weights, p.tables};
    }

    // Shared memory holds the row's planes, the units' partial sums, and on Hopper the rings.
    static DEVICE uint8_t* shared() {
        extern __shared__ __align__(128) uint8_t fused_shared[];
        return fused_shared;
    }

    DEVICE uint64_t& partial(uint32_t unit, uint32_t row) const {
        return as<uint64_t>(shared() + p.partials_offset)[unit * TILE_ROWS + row];
    }

    // For a whole warp, whose first two lanes in each quad have the token.
    DEVICE void store_partial(uint32_t unit, uint64_t sum) const {
        if (quad_lane() < 2) {
            partial(unit, lane_row()) = sum;
        }
    }
};

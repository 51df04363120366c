// A block's share of one of MLA's two projections.
#pragma once

#include "common/vec4.cuh"
#include "gemm/f32_tile.cuh"

// Which outputs, head and queries a block projects.
struct Projection {
    uint32_t first_output;
    uint32_t head;
    uint32_t first_query;
    uint32_t queries;

    DEVICE Projection(const AbsorbParams& p, uint32_t outputs, uint32_t block_outputs,
                      uint32_t block_queries) {
        const uint32_t output_blocks = ceil_div(outputs, block_outputs);
        first_output = blockIdx.x % output_blocks * block_outputs;
        head = blockIdx.x / output_blocks % p.heads;
        first_query = blockIdx.x / output_blocks / p.heads * block_queries;
        queries = min(block_queries, p.queries - first_query);
    }

    DEVICE uint64_t row(const AbsorbParams& p, uint32_t query) const {
        return uint64_t{first_query + query} * p.heads + head;
    }

    DEVICE const float* q(const AbsorbParams& p, uint32_t query) const {
        return p.q + (first_query + query) * p.q_token_stride + head * p.q_head_stride;
    }

    DEVICE float* absorbed(const AbsorbParams& p, uint32_t query) const {
        return p.absorbed + row(p, query) * (p.padded_rope + p.padded_latent);
    }

    DEVICE const float* attended(const AbsorbParams& p, uint32_t query) const {
        return p.attended + row(p, query) * p.padded_latent;
    }

    DEVICE uint32_t first_key_row(const AbsorbParams& p) const {
        return head * (p.nope_dim + p.value);
    }
    DEVICE uint32_t first_value_row(const AbsorbParams& p) const {
        return first_key_row(p) + p.nope_dim;
    }

    // The block's part of `absorb_q`, and of `project_v`.
    DEVICE F32Tile key_tile(const AbsorbParams& p) const {
        return {first_key_row(p), p.nope_dim,       p.nope_dim, first_output,
                q(p, 0),          p.q_token_stride, queries};
    }

    DEVICE F32Tile value_tile(const AbsorbParams& p) const {
        const uint64_t stride = uint64_t{p.heads} * p.padded_latent;
        return {first_value_row(p), p.value, p.latent, first_output,
                attended(p, 0),     stride,  queries};
    }

    DEVICE void store_absorbed(const AbsorbParams& p, uint32_t query, uint32_t col,
                               float4 sums) const {
        if (col < p.padded_latent) {
            *as<float4>(absorbed(p, query) + p.padded_rope + col) = sums;
        }
    }

    // Copies a query's rotated values to its absorbed row. `threads` threads share the work.
    DEVICE void copy_rope(const AbsorbParams& p, uint32_t query, uint32_t thread,
                          uint32_t threads) const {
        float4* target = as<float4>(absorbed(p, query));
        const float* source = q(p, query) + p.nope_dim;
        const bool whole = p.rope % 4 == 0 && is_aligned<float4>(source);
        for (uint32_t col = thread * 4; first_output == 0 && col < p.rope; col += threads * 4) {
            target[col / 4] = load_vec4(source, col, p.rope, whole);
        }
    }

    DEVICE float* context(const AbsorbParams& p, uint32_t query) const {
        return p.context + row(p, query) * p.value;
    }
};

// Asks L2 for a run of rows, so that the loads that follow need no unrolling to overlap.
DEVICE void prefetch_rows(const AbsorbParams& p, uint32_t first_row, uint32_t rows) {
    constexpr uint32_t kMaxTileBytes = 16 << 10;
    const uint32_t tile = first_row / TILE_ROWS + warp_id();
    if (p.layout.bits < 32 && tile * TILE_ROWS < first_row + rows) {
        const CachePolicy policy(false);
        const uint32_t bytes = min(p.layout.col_tiles * tile_bytes(p.layout.bits), kMaxTileBytes);
        const uint64_t scale_bytes = uint64_t{p.layout.groups} * p.layout.group_bytes;
        const Matrix matrix = {p.layout, p.weights};
        prefetch_to_l2(matrix.codes(tile, p.layout.bits), bytes, policy);
        prefetch_to_l2(matrix.records(tile), min(scale_bytes, uint64_t{kMaxTileBytes}), policy);
    }
}

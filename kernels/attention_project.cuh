// Attention's two products with `kv_b`: fold before the softmax, unfold after it.
//
// Each has a tiled kernel for batches and a kernel for single queries. The latter give every chunk of
// 32 terms its own thread and add the chunks in order, which is the tiled kernel's arithmetic exactly.
#pragma once

#include "attention_state.cuh"
#include "dense_tile.cuh"

// Which outputs, head and queries a block projects.
struct Projection {
    uint32_t first_output;
    uint32_t head;
    uint32_t first_query;
    uint32_t queries;

    DEVICE Projection(const AttentionParams& p, uint32_t outputs, uint32_t block_outputs,
                      uint32_t block_queries) {
        const uint32_t output_blocks = ceil_div(outputs, block_outputs);
        first_output = blockIdx.x % output_blocks * block_outputs;
        head = blockIdx.x / output_blocks % p.heads;
        first_query = blockIdx.x / output_blocks / p.heads * block_queries;
        queries = min(block_queries, p.queries - first_query);
    }

    DEVICE uint64_t row(const AttentionParams& p, uint32_t query) const {
        return uint64_t{first_query + query} * p.heads + head;
    }

    DEVICE const float* q(const AttentionParams& p, uint32_t query) const {
        return p.q + row(p, query) * (p.plain + p.rope);
    }

    DEVICE uint32_t first_key_row(const AttentionParams& p) const { return head * (p.plain + p.value); }
    DEVICE uint32_t first_value_row(const AttentionParams& p) const { return first_key_row(p) + p.plain; }

    DEVICE void store_folded(const AttentionParams& p, uint32_t query, uint32_t col, float sum) const {
        if (col < p.padded_latent) {
            folded_row(p, row(p, query))[col] = col < p.latent ? sum : 0.0f;
        }
    }

    // Appends the queries' rotated values to their folded rows, `stride` threads from `thread` on.
    DEVICE void copy_rope(const AttentionParams& p, uint32_t thread, uint32_t stride) const {
        for (uint64_t i = thread; first_output == 0 && i < uint64_t{queries} * p.padded_rope; i += stride) {
            const uint32_t query = i / p.padded_rope;
            const uint32_t col = i % p.padded_rope;
            const float value = col < p.rope ? q(p, query)[p.plain + col] : 0.0f;
            folded_row(p, row(p, query))[p.padded_latent + col] = value;
        }
    }

    DEVICE void store_context(const AttentionParams& p, uint32_t query, uint32_t output,
                              float sum) const {
        if (output < p.value) {
            const float total = SoftmaxStats::of(p.state, row(p, query)).total;
            p.context[row(p, query) * p.value + output] = sum / total;
        }
    }
};

DEVICE void fold_batch(const AttentionParams& p) {
    let_next_kernel_start();
    const Projection work(p, p.padded_latent, DENSE_TILE_OUTPUTS, DENSE_TILE_TOKENS);
    DenseTile tile;
    tile.first_row = work.first_key_row(p);
    tile.rows = p.plain;
    tile.depth = p.plain;
    tile.first_output = work.first_output;
    tile.input = work.q(p, 0);
    tile.input_stride = uint64_t{p.heads} * (p.plain + p.rope);
    tile.tokens = work.queries;
    await_earlier_kernels();
    work.copy_rope(p, threadIdx.x, DENSE_TILE_THREADS);
    dense_tile<true>(p.layout, p.weights, tile, [&](uint32_t query, uint32_t col, float sum) {
        work.store_folded(p, query, col, sum);
    });
}

DEVICE void unfold_batch(const AttentionParams& p) {
    let_next_kernel_start();
    const Projection work(p, p.value, DENSE_TILE_OUTPUTS, DENSE_TILE_TOKENS);
    DenseTile tile;
    tile.first_row = work.first_value_row(p);
    tile.rows = p.value;
    tile.depth = p.latent;
    tile.first_output = work.first_output;
    tile.input = mixed_row(p, p.state, work.row(p, 0));
    tile.input_stride = uint64_t{p.heads} * p.padded_latent;
    tile.tokens = work.queries;
    await_earlier_kernels();
    dense_tile<false>(p.layout, p.weights, tile, [&](uint32_t query, uint32_t output, float sum) {
        work.store_context(p, query, output, sum);
    });
}

// Adds, in order, the chunks of one round that lie within `depth`.
template <int Chunks, int Outputs>
DEVICE float add_chunks(float total, const float (&sums)[Chunks][Outputs], uint32_t first_term,
                        uint32_t depth) {
    for (int chunk = 0; chunk < Chunks && first_term + chunk * kChunkTerms < depth; ++chunk) {
        total += sums[chunk][threadIdx.x % Outputs];
    }
    return total;
}

// A thread sums one chunk of key rows for four columns.
DEVICE void fold_single(const AttentionParams& p) {
    constexpr int kQuads = FOLD_BLOCK_OUTPUTS / 4;
    constexpr int kChunks = FOLD_THREADS / kQuads;
    constexpr int kRoundTerms = kChunks * kChunkTerms;
    __shared__ float inputs[kRoundTerms];
    __shared__ __align__(16) float sums[kChunks][FOLD_BLOCK_OUTPUTS];
    let_next_kernel_start();
    const Projection work(p, p.padded_latent, FOLD_BLOCK_OUTPUTS, 1);
    const uint32_t chunk = threadIdx.x / kQuads;
    const uint32_t col = threadIdx.x % kQuads * 4;
    float total = 0.0f;
    for (uint32_t round = 0; round < p.plain; round += kRoundTerms) {
        const uint32_t first_term = round + chunk * kChunkTerms;
        await_earlier_kernels();
        // q may lie in host memory: both of its parts cross the bus once, and at the same time.
        if (threadIdx.x < kRoundTerms) {
            const uint32_t term = round + threadIdx.x;
            inputs[threadIdx.x] = term < p.plain ? work.q(p, 0)[term] : 0.0f;
        } else if (round == 0) {
            work.copy_rope(p, threadIdx.x - kRoundTerms, FOLD_THREADS - kRoundTerms);
        }
        __syncthreads();
        float4 sum = {};
        if (first_term < p.plain) {
            with_reader(p.layout, p.weights, [&](auto reader) {
#pragma unroll
                for (int i = 0; i < kChunkTerms; ++i) {
                    const uint32_t row = work.first_key_row(p) + min(first_term + i, p.plain - 1);
                    const float4 weights = reader.quad(row, work.first_output + col);
                    const float x = inputs[chunk * kChunkTerms + i];
                    sum.x = fmaf(weights.x, x, sum.x);
                    sum.y = fmaf(weights.y, x, sum.y);
                    sum.z = fmaf(weights.z, x, sum.z);
                    sum.w = fmaf(weights.w, x, sum.w);
                }
            });
        }
        *as<float4>(&sums[chunk][col]) = sum;
        __syncthreads();
        total = add_chunks(total, sums, round, p.plain);
    }
    if (threadIdx.x < FOLD_BLOCK_OUTPUTS) {
        work.store_folded(p, 0, work.first_output + threadIdx.x, total);
    }
}

// A thread sums one chunk of one value row, whose weights it decodes before its input exists.
DEVICE void unfold_single(const AttentionParams& p) {
    constexpr int kChunks = FOLD_THREADS / UNFOLD_BLOCK_OUTPUTS;
    constexpr int kQuads = kChunkTerms / 4;
    __shared__ float sums[kChunks][UNFOLD_BLOCK_OUTPUTS];
    let_next_kernel_start();
    const Projection work(p, p.value, UNFOLD_BLOCK_OUTPUTS, 1);
    const uint32_t chunk = threadIdx.x / UNFOLD_BLOCK_OUTPUTS;
    const uint32_t output = work.first_output + threadIdx.x % UNFOLD_BLOCK_OUTPUTS;
    const uint32_t row = work.first_value_row(p) + min(output, p.value - 1);
    const float* input = mixed_row(p, p.state, work.row(p, 0));
    float total = 0.0f;
    for (uint32_t round = 0; round < p.latent; round += kChunks * kChunkTerms) {
        const uint32_t first_term = round + chunk * kChunkTerms;
        float4 weights[kQuads];
        with_reader(p.layout, p.weights, [&](auto reader) {
#pragma unroll
            for (int i = 0; i < kQuads; ++i) {
                weights[i] = reader.quad(row, first_term + 4 * i);
            }
        });
        await_earlier_kernels();
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            sum = add_dot(sum, weights[i], load_quad(input, first_term + 4 * i, p.padded_latent, true));
        }
        __syncthreads();
        sums[chunk][threadIdx.x % UNFOLD_BLOCK_OUTPUTS] = sum;
        __syncthreads();
        total = add_chunks(total, sums, round, p.latent);
    }
    if (chunk == 0) {
        work.store_context(p, 0, output, total);
    }
}

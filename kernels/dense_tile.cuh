// A tiled f32 matrix product, for f32 weights, unusual group sizes, and attention's projections.
//
// A block computes 128 outputs by 64 tokens, 8 by 4 in each thread. Weights are decoded to floats on
// their way into shared memory, so one loop serves every format and both orientations. Each chunk of
// 32 terms is summed from zero and then added to the total, which keeps long sums accurate and lets
// the one-query kernels in attention_project.cuh give the same bits with their chunks in parallel.
#pragma once

#include "weights.cuh"

constexpr int kChunkTerms = 32;

// The part of a matrix, and the input rows, that one block works on.
struct DenseTile {
    // The matrix rows in use.
    uint32_t first_row;
    uint32_t rows;
    // Terms in each sum.
    uint32_t depth;
    uint32_t first_output;
    const float* input;
    uint64_t input_stride;
    uint32_t tokens;
};

struct DenseShared {
    // The padding spreads a warp's transposing stores over the banks.
    static constexpr int kInputStride = DENSE_TILE_TOKENS + 4;

    float weights[kChunkTerms][DENSE_TILE_OUTPUTS];
    float inputs[kChunkTerms][kInputStride];
};

// One thread's share of a chunk, on its way from global to shared memory. With `Transposed`, the
// sums run down the matrix's columns instead of along its rows.
template <bool Transposed>
struct DenseChunk {
    static constexpr int kQuads = kChunkTerms * DENSE_TILE_OUTPUTS / 4 / DENSE_TILE_THREADS;
    static constexpr int kInputs = kChunkTerms * DENSE_TILE_TOKENS / DENSE_TILE_THREADS;

    float4 weights[kQuads];
    float inputs[kInputs];

    // The first term and output of this thread's `i`th quad of weights.
    static DEVICE uint2 quad_place(int i) {
        constexpr int kOutputQuads = DENSE_TILE_OUTPUTS / 4;
        if (Transposed) {
            return {threadIdx.x / kOutputQuads * kQuads + i, threadIdx.x % kOutputQuads * 4};
        }
        return {(threadIdx.x / DENSE_TILE_OUTPUTS * kQuads + i) * 4, threadIdx.x % DENSE_TILE_OUTPUTS};
    }

    // The term and token of this thread's `i`th input.
    static DEVICE uint2 input_place(int i) {
        constexpr int kRun = 8;
        constexpr int kRuns = kChunkTerms / kRun;
        return {i % kRuns * kRun + threadIdx.x % kRun,
                i / kRuns * (DENSE_TILE_THREADS / kRun) + threadIdx.x / kRun};
    }

    template <class Reader>
    DEVICE void load(const Reader& reader, const DenseTile& tile, uint32_t first_term) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const uint32_t term = first_term + quad_place(i).x;
            const uint32_t output = tile.first_output + quad_place(i).y;
            const uint32_t row = min(Transposed ? term : output, tile.rows - 1);
            weights[i] = reader.quad(tile.first_row + row, Transposed ? output : term);
        }
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
            const uint32_t term = first_term + input_place(i).x;
            const uint32_t token = input_place(i).y;
            const bool present = term < tile.depth && token < tile.tokens;
            inputs[i] = present ? tile.input[token * tile.input_stride + term] : 0.0f;
        }
    }

    DEVICE void store(DenseShared& shared) const {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const uint2 place = quad_place(i);
            if (Transposed) {
                *as<float4>(&shared.weights[place.x][place.y]) = weights[i];
            } else {
                shared.weights[place.x + 0][place.y] = weights[i].x;
                shared.weights[place.x + 1][place.y] = weights[i].y;
                shared.weights[place.x + 2][place.y] = weights[i].z;
                shared.weights[place.x + 3][place.y] = weights[i].w;
            }
        }
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
            shared.inputs[input_place(i).x][input_place(i).y] = inputs[i];
        }
    }
};

// Calls `emit(token, output, sum)` for the tile's tokens. Outputs past the matrix are its to drop.
template <bool Transposed, class Emit>
DEVICE void dense_tile(const Layout& layout, const uint8_t* weights, const DenseTile& tile,
                       Emit emit) {
    constexpr int kTokens = 4;
    constexpr int kOutputs = 8;
    constexpr int kOutputThreads = DENSE_TILE_OUTPUTS / kOutputs;
    // A thread's two quads of outputs lie half a tile apart, so a warp reads whole lines.
    constexpr int kHalf = DENSE_TILE_OUTPUTS / 2;
    __shared__ __align__(16) DenseShared shared;
    const uint32_t token = threadIdx.x / kOutputThreads * kTokens;
    const uint32_t output = threadIdx.x % kOutputThreads * 4;

    float totals[kTokens][kOutputs] = {};
    for (uint32_t first_term = 0; first_term < tile.depth; first_term += kChunkTerms) {
        DenseChunk<Transposed> chunk;
        with_reader(layout, weights, [&](auto reader) { chunk.load(reader, tile, first_term); });
        __syncthreads();
        chunk.store(shared);
        __syncthreads();
        float sums[kTokens][kOutputs] = {};
#pragma unroll
        for (int term = 0; term < kChunkTerms; ++term) {
            const float4 x = *as<float4>(&shared.inputs[term][token]);
            const float4 low = *as<float4>(&shared.weights[term][output]);
            const float4 high = *as<float4>(&shared.weights[term][kHalf + output]);
            const float xs[kTokens] = {x.x, x.y, x.z, x.w};
            const float ws[kOutputs] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int i = 0; i < kTokens * kOutputs; ++i) {
                float& sum = sums[i / kOutputs][i % kOutputs];
                sum = fmaf(ws[i % kOutputs], xs[i / kOutputs], sum);
            }
        }
#pragma unroll
        for (int i = 0; i < kTokens * kOutputs; ++i) {
            totals[i / kOutputs][i % kOutputs] += sums[i / kOutputs][i % kOutputs];
        }
    }
#pragma unroll
    for (int i = 0; i < kTokens * kOutputs; ++i) {
        const int j = i % kOutputs;
        if (token + i / kOutputs < tile.tokens) {
            const uint32_t column = tile.first_output + j / 4 * kHalf + output + j % 4;
            emit(token + i / kOutputs, column, totals[i / kOutputs][j]);
        }
    }
}

// The tiled f32 GEMM, for f32 weights, unusual group sizes, and MLA's projections.
//
// A block computes 128 outputs by 64 tokens, 8 by 4 in each thread. Weights are dequantized
// on their way into shared memory, so one loop serves every format and both orientations. Each
// chunk of 32 terms is summed from zero and then added to the total, which keeps long sums accurate
// and lets the one-query kernels in attention/mla_absorb.cuh give the same bits with their chunks
// in parallel.
#pragma once

#include "formats/dequant.cuh"

// The part of a matrix, and the input rows, that one block works on.
struct F32Tile {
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

struct F32Shared {
    // The padding spreads a warp's transposing stores over the banks.
    static constexpr int kInputStride = F32_TILE_TOKENS + 4;

    float weights[CHUNK_TERMS][F32_TILE_OUTPUTS];
    float inputs[CHUNK_TERMS][kInputStride];
};

// One thread's share of a chunk, on its way from global to shared memory. With `Transposed`, the
// sums run down the matrix's columns instead of along its rows.
template <bool Transposed, class Reader>
struct F32Chunk {
    static constexpr int kVec4s = CHUNK_TERMS * F32_TILE_OUTPUTS / 4 / F32_TILE_THREADS;
    static constexpr int kInputs = CHUNK_TERMS * F32_TILE_TOKENS / F32_TILE_THREADS;

    typename Reader::Raw weights[kVec4s];
    float inputs[kInputs];

    // The first term and output of this thread's `i`th vec4 of weights.
    static DEVICE uint2 vec4_place(int i) {
        constexpr int kOutputVec4s = F32_TILE_OUTPUTS / 4;
        if (Transposed) {
            return {threadIdx.x / kOutputVec4s * kVec4s + i, threadIdx.x % kOutputVec4s * 4};
        }
        return {(threadIdx.x / F32_TILE_OUTPUTS * kVec4s + i) * 4, threadIdx.x % F32_TILE_OUTPUTS};
    }

    // The term and token of this thread's `i`th input.
    static DEVICE uint2 input_place(int i) {
        constexpr int kRun = 8;
        constexpr int kRuns = CHUNK_TERMS / kRun;
        return {i % kRuns * kRun + threadIdx.x % kRun,
                i / kRuns * (F32_TILE_THREADS / kRun) + threadIdx.x / kRun};
    }

    // The matrix row and column of that vec4.
    static DEVICE uint2 vec4_source(const F32Tile& tile, uint32_t first_term, int i) {
        const uint32_t term = first_term + vec4_place(i).x;
        const uint32_t output = tile.first_output + vec4_place(i).y;
        const uint32_t row = tile.first_row + min(Transposed ? term : output, tile.rows - 1);
        return {row, Transposed ? output : term};
    }

    DEVICE void fetch(const Reader& reader, const F32Tile& tile, uint32_t first_term) {
#pragma unroll
        for (int i = 0; i < kVec4s; ++i) {
            const uint2 source = vec4_source(tile, first_term, i);
            weights[i] = reader.fetch(source.x, source.y);
        }
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
            const uint32_t term = first_term + input_place(i).x;
            const uint32_t token = input_place(i).y;
            const bool present = term < tile.depth && token < tile.tokens;
            inputs[i] = present ? tile.input[token * tile.input_stride + term] : 0.0f;
        }
    }

    DEVICE void store(const Reader& reader, const F32Tile& tile, uint32_t first_term,
                      F32Shared& shared) const {
#pragma unroll
        for (int i = 0; i < kVec4s; ++i) {
            const uint2 place = vec4_place(i);
            const uint2 source = vec4_source(tile, first_term, i);
            const float4 vec4 = reader.decode(weights[i], source.x, source.y);
            if (Transposed) {
                *as<float4>(&shared.weights[place.x][place.y]) = vec4;
            } else {
                shared.weights[place.x + 0][place.y] = vec4.x;
                shared.weights[place.x + 1][place.y] = vec4.y;
                shared.weights[place.x + 2][place.y] = vec4.z;
                shared.weights[place.x + 3][place.y] = vec4.w;
            }
        }
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
            shared.inputs[input_place(i).x][input_place(i).y] = inputs[i];
        }
    }
};

// A thread's share of the tile: four tokens by two vec4s of outputs. The vec4s lie half a tile
// apart, so that a warp reads whole lines.
struct F32Sums {
    static constexpr int kTokens = 4;
    static constexpr int kHalf = F32_TILE_OUTPUTS / 2;

    float4 vec4s[kTokens][2] = {};

    static DEVICE uint32_t first_token() { return threadIdx.x / (kHalf / 4) * kTokens; }
    static DEVICE uint32_t output(int half) { return half * kHalf + threadIdx.x % (kHalf / 4) * 4; }

    DEVICE void add_chunk(const F32Shared& shared) {
        F32Sums chunk;
#pragma unroll
        for (int term = 0; term < CHUNK_TERMS; ++term) {
            const float4 x = *as<float4>(&shared.inputs[term][first_token()]);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float4 weights = *as<float4>(&shared.weights[term][output(half)]);
                add_scaled(chunk.vec4s[0][half], weights, x.x);
                add_scaled(chunk.vec4s[1][half], weights, x.y);
                add_scaled(chunk.vec4s[2][half], weights, x.z);
                add_scaled(chunk.vec4s[3][half], weights, x.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * kTokens; ++i) {
            add_scaled(vec4s[i / 2][i % 2], chunk.vec4s[i / 2][i % 2], 1.0f);
        }
    }
};

// Calls `emit(token, first output, four sums)` for the tile's tokens. Outputs past the matrix are
// its to drop. The next chunk is on its way while this one is summed.
template <bool Transposed, class Params, class Emit>
DEVICE void f32_tile(const Params& p, const uint8_t* weights, const F32Tile& tile, Emit emit) {
    __shared__ __align__(16) F32Shared shared;
    F32Sums sums;
    with_reader(p, weights, [&](auto reader) {
        F32Chunk<Transposed, decltype(reader)> chunk;
        chunk.fetch(reader, tile, 0);
        for (uint32_t first_term = 0; first_term < tile.depth; first_term += CHUNK_TERMS) {
            __syncthreads();
            chunk.store(reader, tile, first_term, shared);
            chunk.fetch(reader, tile, first_term + CHUNK_TERMS);
            __syncthreads();
            sums.add_chunk(shared);
        }
    });
#pragma unroll
    for (int i = 0; i < 2 * F32Sums::kTokens; ++i) {
        const uint32_t token = F32Sums::first_token() + i / 2;
        if (token < tile.tokens) {
            emit(token, tile.first_output + F32Sums::output(i % 2), sums.vec4s[i / 2][i % 2]);
        }
    }
}

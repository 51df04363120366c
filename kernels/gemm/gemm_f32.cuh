// GEMV and GEMM in f32 arithmetic: for f32 weights, and for group sizes that cut across MMA steps.
#pragma once

#include "gemm/f32_tile.cuh"
#include "gemm/scheduler.cuh"

// The padding spreads the lanes' chunks over the banks.
constexpr int kPaddedChunk = CHUNK_TERMS + 4;
constexpr int kRoomFloats = kLanes * kPaddedChunk;

DEVICE const float* float_slot(const GemmParams& p, uint32_t slot) {
    return as<float>(p.activations + float_slot_offset(slot, p.stages));
}

// Packed rows share their lines with their neighbours, so they go through L1. f32 rows do not.
template <class Reader>
DEVICE auto stream_vec4(const Reader& reader, uint32_t row, uint32_t col, CachePolicy) {
    return reader.fetch(row, col);
}

DEVICE float4 stream_vec4(const Reader<F32, false>& reader, uint32_t row, uint32_t col,
                          CachePolicy policy) {
    const uint4 bits =
        load_past_l1(as<uint4>(F32::address(reader.matrix, row, reader.within(col))), policy);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
}

// For a few tokens, where memory binds, with the order of `f32_tile` and so with its bits.
//
// A block takes eight rows, and each warp one stage of them in a round. The warp reads whole lines,
// and transposes them in shared memory so that each lane has one chunk of one row. The chunks' sums
// go back through the same memory, to a thread for each output that adds them in order.
template <class Reader>
DEVICE void f32_rows(const GemmParams& p, const Work& work, const Reader& reader,
                     float (*rooms)[kRoomFloats]) {
    constexpr int kChunkVec4s = CHUNK_TERMS / 4;
    constexpr int kStageChunks = STAGE_COLS / CHUNK_TERMS;
    static_assert(F32_GEMV_ROWS * kStageChunks == kLanes &&
                  F32_GEMV_TOKENS * kLanes <= kRoomFloats);
    const uint32_t first_row = work.row_block * F32_GEMV_ROWS;
    const uint32_t warp = warp_id();
    const CachePolicy policy(p.read_once);
    float* room = rooms[warp];
    typename Reader::Raw raw[F32_GEMV_ROWS];
    const auto row = [&](int i) { return min(first_row + i, p.layout.rows - 1); };
    const auto fetch = [&](uint32_t stage) {
#pragma unroll
        for (int i = 0; i < F32_GEMV_ROWS; ++i) {
            raw[i] = stream_vec4(reader, row(i), stage * STAGE_COLS + lane_id() * 4, policy);
        }
    };
    fetch(warp);
    pdl_wait();
    const uint32_t output_token = threadIdx.x / F32_GEMV_ROWS;
    const uint32_t output_row = threadIdx.x % F32_GEMV_ROWS;
    float total = 0.0f;
    for (uint32_t first = 0; first < p.stages; first += F32_GEMV_WARPS) {
        const uint32_t stage = first + warp;
#pragma unroll
        for (int i = 0; i < F32_GEMV_ROWS; ++i) {
            const uint32_t chunk = lane_id() / kChunkVec4s * F32_GEMV_ROWS + i;
            as<float4>(room + chunk * kPaddedChunk)[lane_id() % kChunkVec4s] =
                reader.decode(raw[i], row(i), stage * STAGE_COLS + lane_id() * 4);
        }
        if (stage + F32_GEMV_WARPS < p.stages) {
            fetch(stage + F32_GEMV_WARPS);
        }
        __syncwarp();
        float4 weights[kChunkVec4s];
#pragma unroll
        for (int i = 0; i < kChunkVec4s; ++i) {
            weights[i] = as<float4>(room + lane_id() * kPaddedChunk)[i];
        }
        __syncwarp();
        // Neighbouring lanes share a chunk, so that each load of inputs meets few lines at a time.
        const uint32_t chunk = lane_id() / F32_GEMV_ROWS;
        const uint32_t col = stage * STAGE_COLS + chunk * CHUNK_TERMS;
        float* sums = room + lane_id() % F32_GEMV_ROWS * kStageChunks + chunk;
        const float* inputs = float_slot(p, work.first_slot) + (col < p.layout.cols ? col : 0);
#pragma unroll 2
        for (uint32_t token = 0; token < work.tokens; ++token) {
            const float4* input = as<float4>(inputs + uint64_t{token} * p.stages * STAGE_COLS);
            float sum = 0.0f;
#pragma unroll
            for (int i = 0; i < kChunkVec4s; ++i) {
                sum = add_dot(sum, weights[i], load_global(input + i));
            }
            sums[token * kLanes] = col < p.layout.cols ? sum : 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (uint32_t other = 0; other < F32_GEMV_WARPS && output_token < work.tokens; ++other) {
            const float4 four = as<float4>(rooms[other])[threadIdx.x];
            total = total + four.x + four.y + four.z + four.w;
        }
        __syncthreads();
    }
    if (output_token < work.tokens && first_row + output_row < p.layout.rows) {
        *work.output(p, output_token, first_row + output_row) = total;
    }
}

DEVICE void gemv_f32_block(const GemmParams& p) {
    __shared__ __align__(16) float rooms[F32_GEMV_WARPS][kRoomFloats];
    pdl_trigger();
    const Work work(p, blockIdx.x, F32_GEMV_TOKENS, 1);
    with_reader(p, work.weights, [&](auto reader) { f32_rows(p, work, reader, rooms); });
}

DEVICE void gemm_f32_block(const GemmParams& p) {
    pdl_trigger();
    const Work work(p, blockIdx.x, F32_TILE_TOKENS, 1);
    const uint32_t rows = p.layout.rows;
    F32Tile tile;
    tile.first_row = 0;
    tile.rows = rows;
    tile.depth = p.layout.cols;
    tile.first_output = work.row_block * F32_TILE_OUTPUTS;
    tile.input = float_slot(p, work.first_slot);
    tile.input_stride = p.stages * STAGE_COLS;
    tile.tokens = work.tokens;
    pdl_wait();
    f32_tile<false>(p, work.weights, tile, [&](uint32_t token, uint32_t row, float4 sums) {
        store_vec4(work.output(p, token, 0), row, rows, sums);
    });
}

KERNEL(gemv_f32, GemmParams, F32_GEMV_THREADS, 0, 2, gemv_f32_block)
KERNEL(gemm_f32, GemmParams, F32_TILE_THREADS, 0, 2, gemm_f32_block)

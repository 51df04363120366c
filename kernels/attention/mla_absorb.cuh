// The two GEMMs of absorbed attention (MLA) with `kv_b`. `absorb_q` multiplies q by the key
// weights, after which all heads score against the one latent cache. `project_v` multiplies the
// weighted latent rows by the value weights.
//
// Each has a tiled kernel for batches and a kernel for single queries. The latter give every chunk
// of 32 terms its own thread or warp and add the chunks in order, which is the tiled kernel's
// arithmetic exactly. That is either f32 or the one of `code_chunk.cuh`.
#pragma once

#include "arch/named_barrier.cuh"
#include "attention/code_chunk.cuh"
#include "attention/projection.cuh"

template <bool Transposed, bool OnTensorCores, class Emit>
DEVICE void project_tile(const AbsorbParams& p, const F32Tile& tile, Emit emit) {
    if constexpr (OnTensorCores) {
        code_tile<Transposed>(p, tile, emit);
    } else {
        f32_tile<Transposed>(p, p.weights, tile, emit);
    }
}

template <bool OnTensorCores>
DEVICE void absorb_q_batch(const AbsorbParams& p) {
    pdl_trigger();
    const Projection work(p, p.padded_latent, F32_TILE_OUTPUTS, p.block_queries);
    const F32Tile tile = work.key_tile(p);
    pdl_wait();
    constexpr uint32_t kQueryThreads =
        (OnTensorCores ? CODE_TILE_THREADS : F32_TILE_THREADS) / F32_TILE_TOKENS;
    if (threadIdx.x / kQueryThreads < work.queries) {
        work.copy_rope(p, threadIdx.x / kQueryThreads, threadIdx.x % kQueryThreads, kQueryThreads);
    }
    project_tile<true, OnTensorCores>(p, tile, [&](uint32_t query, uint32_t col, float4 sums) {
        work.store_absorbed(p, query, col, sums);
    });
}

template <bool OnTensorCores>
DEVICE void project_v_batch(const AbsorbParams& p) {
    pdl_trigger();
    const Projection work(p, p.value, F32_TILE_OUTPUTS, p.block_queries);
    const F32Tile tile = work.value_tile(p);
    pdl_wait();
    project_tile<false, OnTensorCores>(p, tile, [&](uint32_t query, uint32_t output, float4 sums) {
        store_vec4(work.context(p, query), output, p.value, sums);
    });
}

// Adds `Count` rows of weights, times their inputs, to four columns.
template <int Count, class Reader, class Row>
DEVICE void add_rows(float4& sum, const Reader& reader, Row row, uint32_t col,
                     const float* inputs) {
    typename Reader::Raw raw[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
        raw[i] = reader.fetch(row(i), col);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
        add_scaled(sum, reader.decode(raw[i], row(i), col), inputs[i]);
    }
}

// A thread sums one chunk of key rows for four columns. On tensor cores, its warp does, and loads
// its weights before its input exists.
DEVICE void absorb_q_single(const AbsorbParams& p) {
    constexpr int kVec4s = ABSORB_Q_BLOCK_OUTPUTS / 4;
    constexpr int kChunks = PROJECTION_THREADS / kVec4s;
    constexpr int kRoundTerms = kChunks * CHUNK_TERMS;
    constexpr int kBatch = 8;
    __shared__ __align__(16) float inputs[kRoundTerms];
    __shared__ float4 sums[kChunks][kVec4s];
    pdl_trigger();
    const Projection work(p, p.padded_latent, ABSORB_Q_BLOCK_OUTPUTS, 1);
    const uint32_t chunk = warp_id() / (kVec4s / kLanes);
    const uint32_t vec4 = threadIdx.x % kVec4s;
    const uint32_t col = work.first_output + 4 * vec4;
    prefetch_rows(p, work.first_key_row(p), p.nope_dim);
    float4 total = {};
#pragma unroll 1
    for (uint32_t round = 0; round < p.nope_dim; round += kRoundTerms) {
        float input;
        const auto request_inputs = [&] {
            pdl_wait();
            const uint32_t term = round + threadIdx.x;
            const bool has_term = threadIdx.x < kRoundTerms && term < p.nope_dim;
            input = has_term ? load_global(work.q(p, 0) + term) : 0.0f;
            // The last warps are the likeliest to have no chunk.
            if (threadIdx.x >= kRoundTerms && round == 0) {
                work.copy_rope(p, 0, PROJECTION_THREADS - 1 - threadIdx.x,
                               PROJECTION_THREADS - kRoundTerms);
            }
        };
        // The bus takes longer than the weights do, and no kernel is to be waited for.
        if (p.q_on_host) {
            request_inputs();
        }
        // `between` runs while they arrive.
        const auto load_inputs = [&](auto between) {
            if (!p.q_on_host) {
                request_inputs();
            }
            between();
            if (threadIdx.x < kRoundTerms) {
                inputs[threadIdx.x] = input;
            }
            sync_block();
        };
        const uint32_t first = round + chunk * CHUNK_TERMS;
        if (kHasBf16Mma && p.on_tensor_cores && first < p.nope_dim) {
            CodeChunk<true> parts[2];
            with_code_format(p, [&](const Matrix& matrix, auto format) {
                const F32Tile front = {work.first_key_row(p), p.nope_dim, p.nope_dim, uniform(col)};
                F32Tile back = front;
                back.first_output += kChunkOutputs;
                const CodeChunk<true>::Fetched<decltype(format)> fetched[] = {
                    {matrix, front, first}, {matrix, back, first}};
                load_inputs([&] {
                    parts[0].decode(fetched[0], matrix, front, first);
                    parts[1].decode(fetched[1], matrix, back, first);
                });
            });
            float* target = as<float>(&sums[chunk][vec4 - lane_id()]);
            const float* chunk_inputs = inputs + first - round;
            const float4 own[] = {*as<float4>(chunk_inputs + lane_term(0)),
                                  *as<float4>(chunk_inputs + lane_term(1))};
            parts[0].sum_query(own, target);
            parts[1].sum_query(own, target + kChunkOutputs);
        } else {
            float4 sum = {};
            load_inputs([] {});
            with_reader(p, p.weights, [&](auto reader) {
#pragma unroll 1
                for (uint32_t term = first; term < min(first + CHUNK_TERMS, p.nope_dim);
                     term += kBatch) {
                    const auto row = [&](int i) {
                        return work.first_key_row(p) + min(term + i, p.nope_dim - 1);
                    };
                    add_rows<kBatch>(sum, reader, row, col, inputs + term - round);
                }
            });
            sums[chunk][vec4] = sum;
        }
        __syncthreads();
#pragma unroll
        for (int other = 0; other < kChunks; ++other) {
            add_scaled(total, sums[other][vec4], 1.0f);
        }
    }
    if (chunk == 0) {
        work.store_absorbed(p, 0, col, total);
    }
    prefetch_rows(p, work.first_value_row(p), work.first_output == 0 ? p.value : 0);
}

// One chunk of a value row times the input.
template <class Reader>
DEVICE float sum_chunk(const Reader& reader, uint32_t row, uint32_t first_term,
                       const float* input) {
    constexpr int kVec4s = CHUNK_TERMS / 4;
    typename Reader::Raw raw[kVec4s];
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
        raw[i] = reader.fetch(row, first_term + 4 * i);
    }
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
        sum = add_dot(sum, reader.decode(raw[i], row, first_term + 4 * i), as<float4>(input)[i]);
    }
    return sum;
}

// A thread sums one chunk of two value rows.
DEVICE void project_v_single(const AbsorbParams& p) {
    constexpr int kPairs = PROJECT_V_BLOCK_OUTPUTS / 2;
    constexpr int kChunks = PROJECTION_THREADS / kPairs;
    constexpr int kRoundTerms = kChunks * CHUNK_TERMS;
    constexpr int kTilePairs = TILE_ROWS / 2;
    static_assert(kRoundTerms == PROJECTION_THREADS);
    // The padding puts a warp's chunks in different banks.
    __shared__ __align__(16) float inputs[kChunks][CHUNK_TERMS + 4];
    __shared__ __align__(16) float sums[kChunks][PROJECT_V_BLOCK_OUTPUTS];
    pdl_trigger();
    const Projection work(p, p.value, PROJECT_V_BLOCK_OUTPUTS, 1);
    // A warp stays within one row tile, so that its loads share lines.
    const uint32_t chunk = threadIdx.x / kTilePairs % kChunks;
    const uint32_t pair =
        threadIdx.x / (kTilePairs * kChunks) * kTilePairs + threadIdx.x % kTilePairs;
    const uint32_t output = work.first_output + 2 * pair;
    float total = 0.0f;
#pragma unroll 1
    for (uint32_t round = 0; round * kRoundTerms < p.latent; ++round) {
        pdl_wait();
        const uint32_t term = round * kRoundTerms + threadIdx.x;
        inputs[threadIdx.x / CHUNK_TERMS][threadIdx.x % CHUNK_TERMS] =
            term < p.latent ? work.attended(p, 0)[term] : 0.0f;
        __syncthreads();
        const uint32_t first_term = (round * kChunks + chunk) * CHUNK_TERMS;
        with_reader(p, p.weights, [&](auto reader) {
#pragma unroll 1
            for (uint32_t i = 0; i < 2; ++i) {
                const uint32_t row = work.first_value_row(p) + min(output + i, p.value - 1);
                sums[chunk][2 * pair + i] = sum_chunk(reader, row, first_term, inputs[chunk]);
            }
        });
        __syncthreads();
#pragma unroll
        for (int other = 0; other < kChunks && threadIdx.x < PROJECT_V_BLOCK_OUTPUTS; ++other) {
            total += sums[other][threadIdx.x];
        }
    }
    if (threadIdx.x < PROJECT_V_BLOCK_OUTPUTS && work.first_output + threadIdx.x < p.value) {
        work.context(p, 0)[work.first_output + threadIdx.x] = total;
    }
}

// The same on tensor cores, where a warp sums two chunks of all the block's rows. It fetches its
// weights before its input exists.
DEVICE void project_v_single_mma(const AbsorbParams& p) {
    constexpr int kWarpChunks = 2;
    constexpr int kChunks = kWarpChunks * PROJECT_V_MMA_THREADS / kLanes;
    static_assert(PROJECT_V_BLOCK_OUTPUTS == kChunkOutputs);
    __shared__ __align__(16) float sums[kChunks][kChunkOutputs];
    __shared__ __align__(16) float scales[kChunks][kChunkOutputs];
    pdl_trigger();
    const Projection work(p, p.value, kChunkOutputs, 1);
    const F32Tile tile = work.value_tile(p);
    const uint32_t own = warp_id() * kWarpChunks;
    float total = 0.0f;
#pragma unroll 1
    for (uint32_t round = 0; round < p.latent; round += kChunks * CHUNK_TERMS) {
        const auto term = [&](int chunk) { return round + (own + chunk) * CHUNK_TERMS; };
        with_code_format(p, [&](const Matrix& matrix, auto format) {
            const CodeChunk<false>::Fetched<decltype(format)> fetched[kWarpChunks] = {
                {matrix, tile, term(0)}, {matrix, tile, term(1)}};
            pdl_wait();
            float4 inputs[kWarpChunks * kChunkSteps];
            load_vec4s(inputs, true, [&](int i) {
                const uint32_t col = term(i / kChunkSteps) + lane_term(i % kChunkSteps);
                return Vec4Place{work.attended(p, 0), col, p.padded_latent};
            });
#pragma unroll
            for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
                CodeChunk<false> codes;
                codes.decode(fetched[chunk], matrix, tile, term(chunk));
                codes.sum_query(inputs + chunk * kChunkSteps, sums[own + chunk],
                                scales[own + chunk]);
            }
        });
        __syncthreads();
#pragma unroll
        for (int other = 0; other < kChunks && threadIdx.x < kChunkOutputs; ++other) {
            total = fmaf(sums[other][threadIdx.x], scales[other][threadIdx.x], total);
        }
        __syncthreads();
    }
    if (threadIdx.x < kChunkOutputs && work.first_output + threadIdx.x < p.value) {
        work.context(p, 0)[work.first_output + threadIdx.x] = total;
    }
}

KERNEL(absorb_q_one, AbsorbParams, PROJECTION_THREADS, 0, 1, absorb_q_single)
KERNEL(absorb_q_many, AbsorbParams, F32_TILE_THREADS, 0, 2, absorb_q_batch<false>)
KERNEL(project_v_one, AbsorbParams, PROJECTION_THREADS, 0, 2, project_v_single)
KERNEL(project_v_many, AbsorbParams, F32_TILE_THREADS, 0, 2, project_v_batch<false>)
#if __CUDA_ARCH__ >= 800
KERNEL(absorb_q_mma, AbsorbParams, CODE_TILE_THREADS, 0, 2, absorb_q_batch<true>)
KERNEL(project_v_one_mma, AbsorbParams, PROJECT_V_MMA_THREADS, 0, 2, project_v_single_mma)
KERNEL(project_v_mma, AbsorbParams, CODE_TILE_THREADS, 0, 2, project_v_batch<true>)
#endif

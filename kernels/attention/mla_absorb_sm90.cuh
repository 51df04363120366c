// MLA's projections for a batch on Hopper's `wgmma`, with the arithmetic of `code_chunk.cuh`.
//
// A block decodes a panel of one head's weights to bf16 once, into shared memory, and streams all
// its queries past that. Queries are the rows of the MMAs, 64 for each of two warpgroups. So a code
// is decoded once for hundreds of queries, and an input is split once for 128 outputs. While one
// warpgroup splits, the other multiplies.
#pragma once

#include "arch/sm90.cuh"
#include "arch/wgmma.cuh"
#include "attention/input_stream.cuh"
#include "attention/projection.cuh"

// A tile's weights as the B operand. Each row of the matrix has a swizzled line for every 64
// columns, so with `Transposed` lines run along N. Rows and columns are both in `mma_order`.
template <bool Transposed>
class alignas(WGMMA_ATOM_BYTES) WeightPanel {
    static constexpr int kRows = Transposed ? PANEL_TERMS : PANEL_OUTPUTS;
    static constexpr int kCols = Transposed ? PANEL_OUTPUTS : PANEL_TERMS;

  public:
    // For a whole block. A warp takes 64 rows by 32 columns at a time.
    DEVICE void decode(const AbsorbParams& p, F32Tile tile) {
        const uint32_t first_row = Transposed ? 0 : tile.first_output;
        const uint32_t first_col = Transposed ? tile.first_output : 0;
        const uint32_t col_chunks = ceil_div(Transposed ? kCols : tile.depth, CHUNK_TERMS);
        const uint32_t chunks =
            ceil_div(Transposed ? tile.depth : kRows, kChunkOutputs) * col_chunks;
        with_code_format(p, [&](const Matrix& matrix, auto format) {
#pragma unroll 1
            for (uint32_t index = warp_id(); index < chunks; index += PANEL_THREADS / kLanes) {
                const uint32_t row = index / col_chunks * kChunkOutputs;
                const uint32_t col = index % col_chunks * CHUNK_TERMS;
                tile.first_output = first_row + row;
                const CodeChunk<false>::Fetched<decltype(format)> fetched(matrix, tile,
                                                                          first_col + col);
                CodeChunk<false> chunk;
                chunk.decode(fetched, matrix, tile, first_col + col);
                chunk.each_vec4([&](uint32_t own_row, uint32_t own_col, uint2 codes, float scale) {
                    store(row + own_row, col + own_col, codes, scale);
                });
            }
        });
        fence_async_units();
        __syncthreads();
    }

    // 16 terms, for the outputs from one on.
    DEVICE SharedOperand operand(uint32_t term, uint32_t output) const {
        const uint32_t row = Transposed ? term : output;
        const uint32_t col = Transposed ? output : term;
        return SharedOperand(words_, WGMMA_ATOM_BYTES, sizeof *words_) +
               (row * sizeof **words_ + octet_offset(col / 8, sizeof *words_));
    }

    // Of four terms from one on with `Transposed`, and otherwise of four outputs.
    DEVICE float4 scales(uint32_t term, uint32_t output) const {
        return *as<float4>(Transposed ? &scales_[output / kStepCols][term]
                                      : &scales_[term / kStepCols][output]);
    }

  private:
    // Of 16 terms or outputs, an MMA gives a lane two from each half. This order makes them a vec4.
    static DEVICE uint32_t mma_order(uint32_t index) {
        return index / 16 * 16 + index % 4 / 2 * 8 + index % 16 / 4 * 2 + index % 2;
    }

    DEVICE void store(uint32_t row, uint32_t col, uint2 codes, float scale) {
        const uint32_t line = mma_order(row);
        const uint32_t piece = (col / 16 * 2 ^ line) % kPanelOctets;
        words_[col / TILE_COLS][line][piece][quad_lane()] = codes.x;
        words_[col / TILE_COLS][line][piece ^ 1][quad_lane()] = codes.y;
        if (col % kStepCols == 0) {
            scales_[col / kStepCols][row] = scale;
        }
    }

    uint32_t words_[kCols / TILE_COLS][kRows][kPanelOctets][4];
    float scales_[kCols / kStepCols][kRows];
};

// A warp's 16 queries times a panel.
template <bool Transposed>
class PanelSums {
    using Panel = WeightPanel<Transposed>;

  public:
    // `Width` outputs share the scales that go into their inputs.
    template <int Width>
    DEVICE void multiply(const Panel& panel, InputStream& inputs, uint32_t depth) {
#pragma unroll 1
        for (uint32_t term = 0; term < depth; term += CHUNK_TERMS) {
            LaneChunk chunk;
            inputs.take(chunk);
#pragma unroll
            for (int output = 0; output < PANEL_OUTPUTS; output += Width) {
                add_chunk<Width>(panel, chunk, term, output);
            }
        }
    }

    // Calls `emit` as `f32_tile` does, given the first of the queries.
    template <class Emit>
    DEVICE void finish(const F32Tile& tile, uint32_t first, Emit emit) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t query = first + 8 * half + quad_id();
            if (query < tile.tokens) {
#pragma unroll
                for (int run = 0; run < PANEL_OUTPUTS / 16; ++run) {
                    emit(query, tile.first_output + lane_outputs(run), sums_[run][half]);
                }
            }
        }
    }

  private:
    // The first of the lane's four in a run of 16.
    static DEVICE uint32_t lane_outputs(int run) { return 16 * run + 4 * quad_lane(); }

    template <int Width>
    DEVICE void add_chunk(const Panel& panel, const LaneChunk& chunk, uint32_t term, int output) {
        uint32_t a[Bf16Parts::kCount][kChunkSteps][4];
#pragma unroll
        for (int i = 0; i < kChunkSteps * 2; ++i) {
            const Bf16Parts parts(
                Transposed ? times(chunk[i], panel.scales(term + lane_term(i / 2), output))
                           : chunk[i]);
#pragma unroll
            for (int part = 0; part < Bf16Parts::kCount; ++part) {
                a[part][i / 2][i % 2] = parts.of[part].x;
                a[part][i / 2][2 + i % 2] = parts.of[part].y;
            }
        }
        float c[Width / 8][4];
        pin(a);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < Bf16Parts::kCount * kChunkSteps; ++i) {
            const int step = i % kChunkSteps;
            wgmma_halves<Width, Transposed ? Lines::kAlongN : Lines::kAlongK, true>(
                *c, a[i / kChunkSteps][step], panel.operand(term + 16 * step, output), i > 0);
        }
        wgmma_finish();
        pin(c);
#pragma unroll
        for (int i = 0; i < Width / 8; ++i) {
            const int run = output / 16 + i / 2;
            const float* front = c[i / 2 * 2] + i % 2 * 2;
            const float* back = c[i / 2 * 2 + 1] + i % 2 * 2;
            const float4 sums = {front[0], front[1], back[0], back[1]};
            add_chunk_sums<Transposed>(
                sums_[run][i % 2], sums,
                Transposed ? float4{} : panel.scales(term, lane_outputs(run)));
        }
    }

    float4 sums_[PANEL_OUTPUTS / 16][2] = {};
};

// Calls `project` with the panel, the warp's inputs, and the first of its queries in each turn.
template <bool Transposed, class Project>
DEVICE void stream_queries(const AbsorbParams& p, const F32Tile& tile, InputStream::Chunks chunks,
                           Project project) {
    struct Shared {
        WeightPanel<Transposed> panel;
        InputStream::Ring rings[PANEL_QUERIES / TILE_ROWS];
    };
    static_assert(sizeof(Shared) + WGMMA_ATOM_BYTES == PANEL_SHARED_BYTES);
    static_assert(PANEL_QUERIES == PANEL_THREADS / kLanes * TILE_ROWS);
    extern __shared__ uint8_t panel_shared[];
    Shared& shared = *as<Shared>(first_atom(panel_shared));
    const uint32_t warp = warp_id();
    pdl_trigger();
    const uint32_t skipped = Transposed ? 0 : tile.first_output;
    prefetch_rows(p, tile.first_row + skipped, tile.rows - skipped);
    // Most blocks start after the kernel before has ended, and their inputs arrive as they decode.
    pdl_wait();
    InputStream inputs(tile, chunks, warp * TILE_ROWS, shared.rings[warp]);
    shared.panel.decode(p, tile);
    // A warpgroup's warps multiply together, even those without queries.
    const uint32_t within = warp % WARPGROUP_WARPS * TILE_ROWS;
#pragma unroll 1
    for (uint32_t first = warp * TILE_ROWS; first - within < tile.tokens; first += PANEL_QUERIES) {
        project(shared.panel, inputs, first);
    }
    await_copies<0>();
}

DEVICE void absorb_q_panel(const AbsorbParams& p) {
    const Projection work(p, p.padded_latent, PANEL_OUTPUTS, p.block_queries);
    const F32Tile tile = work.key_tile(p);
    // A head's blocks share out the chunks of the rotary part, which they only copy.
    const InputStream::Chunks chunks = {
        p.nope_dim, p.nope_dim + p.rope,
        p.nope_dim + work.first_output / PANEL_OUTPUTS * CHUNK_TERMS,
        ceil_div(p.padded_latent, PANEL_OUTPUTS) * CHUNK_TERMS};
    stream_queries<true>(
        p, tile, chunks, [&](const auto& panel, InputStream& inputs, uint32_t first) {
            PanelSums<true> sums;
            if (p.layout.group_cols >= PANEL_OUTPUTS) {
                sums.multiply<PANEL_OUTPUTS>(panel, inputs, p.nope_dim);
            } else if (static_cast<Coding>(p.layout.coding) != Coding::Q4Group32) {
                sums.multiply<TILE_COLS>(panel, inputs, p.nope_dim);
            } else {
                sums.multiply<kStepCols>(panel, inputs, p.nope_dim);
            }
#pragma unroll 1
            for (uint32_t start = chunks.resume; start < chunks.width; start += chunks.stride) {
                LaneChunk rope;
                inputs.take(rope);
#pragma unroll
                for (int i = 0; i < kChunkSteps * 2; ++i) {
                    const uint32_t query = first + i % 2 * 8 + quad_id();
                    const uint32_t col = start - p.nope_dim + lane_term(i / 2);
                    if (query < tile.tokens && col < p.rope) {
                        *as<float4>(work.absorbed(p, query) + col) = rope[i];
                    }
                }
            }
            sums.finish(tile, first, [&](uint32_t query, uint32_t col, float4 vec4) {
                work.store_absorbed(p, query, col, vec4);
            });
        });
}

DEVICE void project_v_panel(const AbsorbParams& p) {
    const Projection work(p, p.value, PANEL_OUTPUTS, p.block_queries);
    const F32Tile tile = work.value_tile(p);
    // The attended rows lie in scratch, padded with zeros.
    const InputStream::Chunks chunks = {p.latent, p.padded_latent, p.padded_latent};
    stream_queries<false>(
        p, tile, chunks, [&](const auto& panel, InputStream& inputs, uint32_t first) {
            PanelSums<false> sums;
            sums.multiply<PANEL_OUTPUTS>(panel, inputs, p.latent);
            sums.finish(tile, first, [&](uint32_t query, uint32_t output, float4 vec4) {
                store_vec4(work.context(p, query), output, p.value, vec4);
            });
        });
}

KERNEL(absorb_q_sm90, AbsorbParams, PANEL_THREADS, PANEL_SHARED_BYTES, 1, absorb_q_panel)
KERNEL(project_v_sm90, AbsorbParams, PANEL_THREADS, PANEL_SHARED_BYTES, 1, project_v_panel)

// MLA's projections on tensor cores, for the integer formats that `kv_b` usually has, from sm_80
// on.
//
// A code is exactly a bf16, and an f32 input is exactly three. So no product is rounded, and no
// input costs another its bits. A warp takes 64 outputs by a chunk of 32 terms. Its sums start from
// zero, and take the smallest parts first. A single query fills every column of N.
//
// With `Transposed` the sums run down the matrix's columns, and the rows' scales go into the
// inputs. Otherwise they follow the chunk's sums.
#pragma once

#include "arch/mma_bf16.cuh"
#include "gemm/f32_tile.cuh"

constexpr bool kHasBf16Mma = __CUDA_ARCH__ >= 800;
constexpr int kChunkOutputs = 64;
constexpr int kChunkSteps = 2;

// A lane has a vec4 of outputs from each half of the 64, and a vec4 of terms from each step.
DEVICE uint32_t lane_output(int half) { return half * kChunkOutputs / 2 + 4 * quad_id(); }
DEVICE uint32_t lane_term(int step) { return step * CHUNK_TERMS / kChunkSteps + 4 * quad_lane(); }

DEVICE uint32_t upper_halves(float first, float second) {
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

// The lowest nibble of each half, in two's complement. It goes into the mantissa of 136.
DEVICE uint32_t nibbles_as_bf16s(uint32_t halves) {
    constexpr uint32_t kZeros = 0x43084308;
    constexpr uint32_t kOnes = 0x3f803f80;
    constexpr uint32_t kSigns = 0x80008000;
    return fma_bf16s(mask_and_flip(halves, 0x000f000f, kZeros), kOnes, kZeros ^ kSigns);
}

// A vec4 of inputs as B operands, smallest part first.
struct Bf16Parts {
    static constexpr int kCount = 3;

    uint2 of[kCount];

    DEVICE explicit Bf16Parts(float4 rest) {
#pragma unroll
        for (int part = kCount - 1; part >= 0; --part) {
            of[part] = {upper_halves(rest.x, rest.y), upper_halves(rest.z, rest.w)};
            rest = each_of(rest, [](float value) {
                return __fsub_rn(value, __uint_as_float(__float_as_uint(value) & 0xffff0000u));
            });
        }
    }
};

// Adds a chunk's sums to those before it. Only transposed ones have their `scales` already.
template <bool Transposed>
DEVICE void add_chunk_sums(float4& totals, float4 sums, float4 scales) {
    const auto add = [](float total, float sum, float scale) {
        return fmaf(sum, Transposed ? 1.0f : scale, total);
    };
    totals = {add(totals.x, sums.x, scales.x), add(totals.y, sums.y, scales.y),
              add(totals.z, sums.z, scales.z), add(totals.w, sums.w, scales.w)};
}

// `ScaledHalves` may be 1 if it is transposed and all 64 columns share their scales.
template <bool Transposed, int ScaledHalves = 2>
class CodeChunk {
  public:
    // A vec4 from each of four rows, for each step and half. It only issues loads.
    template <class Format>
    struct Fetched {
        typename Format::Raw raw[kChunkSteps * 2][4];

        // The tile's first row is a multiple of 16. With `Transposed`, it has whole chunks.
        DEVICE Fetched(const Matrix& matrix, const F32Tile& tile, uint32_t first_term) {
            // Columns past the row's end repeat its last ones.
            const uint32_t first_col =
                min(Transposed ? tile.first_output : first_term, matrix.layout.cols - 1);
#pragma unroll
            for (int i = 0; i < kChunkSteps * 2; ++i) {
                const Place at(tile, first_term, i);
                const uint32_t col = (first_col & -TILE_COLS) | at.col % TILE_COLS;
                Format::fetch_pair(raw[i], matrix, at.row & ~3u, col);
                Format::fetch_pair(raw[i] + 2, matrix, (at.row & ~3u) | 2, col);
            }
        }
    };

    template <class Format>
    DEVICE void decode(const Fetched<Format>& fetched, const Matrix& matrix, const F32Tile& tile,
                       uint32_t first_term) {
#pragma unroll
        for (int i = 0; i < kChunkSteps * 2; ++i) {
            decode_rows<Format>(fetched.raw[i], matrix, Place(tile, first_term, i), i / 2, i % 2);
        }
    }

    // Adds to the sums of tokens `2 * quad_lane` and the next, given the inputs of token `quad`.
    DEVICE void add_tokens(const float4* inputs, float4 (&sums)[2][2]) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float c[2][4] = {};
            multiply(c, inputs, half);
#pragma unroll
            for (int token = 0; token < 2; ++token) {
                add_chunk_sums<Transposed>(sums[token][half], outputs(c, token),
                                           scales_of(0, half));
            }
        }
    }

    // For one query, given a vec4 of each step. Leaves the 64 sums at `sums`, and unless it is
    // transposed their scales at `scales`.
    DEVICE void sum_query(const float4* inputs, float* sums, float* scales = nullptr) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float c[2][4] = {};
            multiply(c, inputs, half);
            if (quad_lane() == 0) {
                *as<float4>(sums + lane_output(half)) = outputs(c, 0);
            }
            if (!Transposed && quad_lane() == 1) {
                *as<float4>(scales + lane_output(half)) = scales_of(0, half);
            }
        }
    }

    // Calls `use` with each of the lane's vec4s: its row and column in the chunk, its codes as
    // bf16s, and its scale.
    template <class Use>
    DEVICE void each_vec4(Use use) const {
        static_assert(!Transposed);
#pragma unroll
        for (int i = 0; i < kChunkSteps * 2 * 4; ++i) {
            const int step = i / 8;
            const int half = i / 4 % 2;
            const uint32_t* a = a_[step][half][i % 4 / 2] + i % 2;
            use(lane_output(half) + i % 4, lane_term(step), uint2{a[0], a[2]},
                scales_[0][half][i % 4]);
        }
    }

  private:
    static constexpr int kScaledSteps = Transposed ? kChunkSteps : 1;

    // The first of four rows, and their column. `index` counts halves, and then steps.
    struct Place {
        uint32_t row;
        uint32_t col;

        DEVICE Place(const F32Tile& tile, uint32_t first_term, int index) {
            const uint32_t term = first_term + lane_term(index / 2);
            const uint32_t output = tile.first_output + lane_output(index % 2);
            row = tile.first_row + (Transposed ? term : min(output, tile.rows - 4));
            col = Transposed ? output : term;
        }
    };

    template <class Format>
    DEVICE void decode_rows(const typename Format::Raw (&raw)[4], const Matrix& matrix, Place at,
                            int step, int half) {
#pragma unroll
        for (int i = 0; step < kScaledSteps && half < ScaledHalves && i < 4; ++i) {
            scales_[step][half][i] = raw[i].scale;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            // An operand is two terms of one output.
            const int output = i / 4 * 2 + i % 2;
            const int term = i / 2 % 2 * 2;
            const int rows[] = {Transposed ? term : output, Transposed ? term + 1 : output};
            const int places[] = {Transposed ? output : term, Transposed ? output : term + 1};
            uint32_t& operand = a_[step][half][i / 4][i % 4];
            if constexpr (Format::kBits == 4) {
                const uint32_t shift = at.col / kStepCols % kTileSteps * 4;
                operand = nibbles_as_bf16s(__byte_perm(raw[rows[0]].word >> shift,
                                                       raw[rows[1]].word >> shift,
                                                       places[0] | (4 + places[1]) << 8));
            } else {
                const auto code = [&](int index) {
                    return Format::dequant(matrix, {raw[rows[index]].word, 1.0f}, at.row, at.col,
                                           places[index]);
                };
                operand = upper_halves(code(0), code(1));
            }
        }
    }

    DEVICE Bf16Parts split(float4 inputs, int step, int half) const {
        if constexpr (Transposed) {
            inputs = times(inputs, scales_of(step, half));
        }
        return Bf16Parts(inputs);
    }

    DEVICE void multiply(float (&c)[2][4], const float4* inputs, int half) const {
        const Bf16Parts parts[kChunkSteps] = {split(inputs[0], 0, half), split(inputs[1], 1, half)};
#pragma unroll
        for (int i = 0; i < Bf16Parts::kCount * kChunkSteps * 2; ++i) {
            const int step = i / 2 % kChunkSteps;
            const uint32_t* a = a_[step][half][i % 2];
            const uint2 b = parts[step].of[i / 2 / kChunkSteps];
            mma_bf16(c[i % 2], {a[0], a[1], a[2], a[3]}, b.x, b.y);
        }
    }

    // Of the lane's first or second token.
    static DEVICE float4 outputs(const float (&c)[2][4], int token) {
        return {c[0][token], c[0][2 + token], c[1][token], c[1][2 + token]};
    }

    // Of the lane's four rows.
    DEVICE float4 scales_of(int step, int half) const {
        const float* scales = scales_[step][half % ScaledHalves];
        return {scales[0], scales[1], scales[2], scales[3]};
    }

    // For each step and half: two MMAs, whose rows are the lane's four outputs.
    uint32_t a_[kChunkSteps][2][2][4];
    float scales_[kScaledSteps][ScaledHalves][4];
};

// Calls `body` with the matrix and a value of its format.
template <class Body>
DEVICE void with_code_format(const AbsorbParams& p, Body body) {
    const Matrix matrix = {p.layout, p.weights, p.tables};
    switch (static_cast<Coding>(p.layout.coding)) {
        case Coding::Q8:
            return body(matrix, Q8{});
        case Coding::Q4:
            return body(matrix, Q4{});
        case Coding::Q4Group32:
            return body(matrix, Q4Group32{});
        default:
            return body(matrix, Q4Group64{});
    }
}

// As `f32_tile`. A warp takes 64 outputs and 32 tokens, with its inputs straight from global
// memory.
template <bool Transposed, class Emit>
DEVICE void code_tile(const AbsorbParams& p, F32Tile tile, Emit emit) {
    constexpr int kOutputWarps = F32_TILE_OUTPUTS / kChunkOutputs;
    constexpr int kWarpTokens = F32_TILE_TOKENS * kOutputWarps * kLanes / CODE_TILE_THREADS;
    constexpr int kGroups = kWarpTokens / GROUP_TOKENS;
    const uint32_t first_token = warp_id() / kOutputWarps * kWarpTokens;
    if (first_token >= tile.tokens) {
        return;
    }
    tile.first_output += warp_id() % kOutputWarps * kChunkOutputs;
    // The attended rows lie in scratch, padded with zeros.
    const bool whole =
        !Transposed || (tile.input_stride % 4 == 0 && is_aligned<float4>(tile.input));
    const auto input_row = [&](uint32_t token) {
        return tile.input + min(first_token + token, tile.tokens - 1) * tile.input_stride;
    };
    const auto prefetch_chunk = [&](uint32_t term) {
        static_assert(kWarpTokens == kLanes && CHUNK_TERMS * sizeof(float) == LINE_BYTES);
        prefetch_line(input_row(lane_id()) + min(term, tile.depth - 1));
    };
    prefetch_chunk(CHUNK_TERMS);
    float4 sums[kGroups][2][2] = {};
    with_code_format(p, [&](const Matrix& matrix, auto format) {
        using Format = decltype(format);
        using Chunk =
            CodeChunk<Transposed, !Transposed || std::is_same_v<Format, Q4Group32> ? 2 : 1>;
#pragma unroll 1
        for (uint32_t term = 0; term < tile.depth; term += CHUNK_TERMS) {
            const typename Chunk::template Fetched<Format> fetched(matrix, tile, term);
            float4 inputs[kGroups * kChunkSteps];
            load_vec4s(inputs, whole, [&](int i) {
                return Vec4Place{input_row(i / kChunkSteps * GROUP_TOKENS + quad_id()),
                                 term + lane_term(i % kChunkSteps), tile.depth};
            });
            prefetch_chunk(term + 2 * CHUNK_TERMS);
            Chunk codes;
            codes.decode(fetched, matrix, tile, term);
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                codes.add_tokens(inputs + group * kChunkSteps, sums[group]);
            }
        }
    });
#pragma unroll
    for (int i = 0; i < kGroups * 4; ++i) {
        const uint32_t token = first_token + i / 4 * GROUP_TOKENS + 2 * quad_lane() + i / 2 % 2;
        if (token < tile.tokens) {
            emit(token, tile.first_output + lane_output(i % 2), sums[i / 4][i / 2 % 2][i % 2]);
        }
    }
}

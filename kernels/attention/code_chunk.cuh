// MLA's projections on tensor cores, for the integer formats that `kv_b` usually has, from sm_80
// on.
//
// A code is exactly a bf16, and an f32 input is exactly three. So no product is rounded, and no
// input costs another its bits. A warp takes 64 outputs by a chunk of 32 terms. Each part has a sum
// of its own: a batch has tokens as N, and a single query its three parts, with the same bits.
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

// A vec4 of inputs as B operands, smallest part first.
struct Bf16Parts {
    static constexpr int kCount = 3;

    uint2 of[kCount];

    Bf16Parts() = default;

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

// `ScaledHalves` may be 1 if it is transposed and all 64 columns share their scales.
template <bool Transposed, int ScaledHalves = 2>
class CodeChunk {
  public:
    // The tile's first row is a multiple of 16. With `Transposed`, it has whole chunks.
    template <class Format>
    DEVICE void load(const Matrix& matrix, const F32Tile& tile, uint32_t first_term) {
#pragma unroll
        for (int i = 0; i < kChunkSteps * 2; ++i) {
            load_rows<Format>(matrix, tile, first_term + lane_term(i / 2), i / 2, i % 2);
        }
    }

    // Adds to the sums of tokens `2 * quad_lane` and the next, given the inputs of token `quad`.
    DEVICE void add_tokens(const float4* inputs, float4 (&sums)[2][2]) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float c[Bf16Parts::kCount][2][4] = {};
#pragma unroll
            for (int step = 0; step < kChunkSteps; ++step) {
                const Bf16Parts parts = split(inputs[step], step, half);
#pragma unroll
                for (int part = 0; part < Bf16Parts::kCount; ++part) {
                    multiply(c[part], step, half, parts.of[part]);
                }
            }
#pragma unroll
            for (int token = 0; token < 2; ++token) {
                const float4 chunk = joined(half, [&](int part, int output) {
                    return c[part][output / 2][output % 2 * 2 + token];
                });
                add_scaled(sums[token][half], chunk, 1.0f);
            }
        }
    }

    // For one query, whose chunk starts at `inputs`. Leaves the 64 sums at `sums`.
    DEVICE void sum_query(const float* inputs, float* sums) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float c[2][4] = {};
#pragma unroll
            for (int step = 0; step < kChunkSteps; ++step) {
                const Bf16Parts parts = split(*as<float4>(inputs + lane_term(step)), step, half);
                const uint32_t part = quad_id();
                multiply(c, step, half,
                         part == 0   ? parts.of[0]
                         : part == 1 ? parts.of[1]
                                     : parts.of[2]);
            }
            // A quad's first lane has the first two parts, and its second the third.
            const float4 chunk = joined(half, [&](int part, int output) {
                const float sum = c[output / 2][output % 2 * 2 + part % 2];
                return part < 2 ? sum : __shfl_down_sync(kAllLanes, sum, 1);
            });
            if (quad_lane() == 0) {
                *as<float4>(sums + lane_output(half)) = chunk;
            }
        }
    }

  private:
    static constexpr int kScaledSteps = Transposed ? kChunkSteps : 1;

    // A vec4 from each of four rows.
    template <class Format>
    DEVICE void load_rows(const Matrix& matrix, const F32Tile& tile, uint32_t term, int step,
                          int half) {
        const uint32_t output = tile.first_output + lane_output(half);
        const uint32_t row = tile.first_row + (Transposed ? term : min(output, tile.rows - 4));
        const uint32_t col = Transposed ? output : term;
        // By output and term.
        float codes[4][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const auto raw = Reader<Format, false>{matrix}.fetch(row / 4 * 4 + i, col);
            if (step < kScaledSteps && half < ScaledHalves) {
                scales_[step][half][i] = raw.scale;
            }
#pragma unroll
            for (int place = 0; place < 4; ++place) {
                (Transposed ? codes[place][i] : codes[i][place]) =
                    Format::dequant(matrix, {raw.word, 1.0f}, row, col, place);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float* pair = codes[i / 4 * 2 + i % 2] + i / 2 % 2 * 2;
            a_[step][half][i / 4][i % 4] = upper_halves(pair[0], pair[1]);
        }
    }

    DEVICE Bf16Parts split(float4 inputs, int step, int half) const {
        if constexpr (Transposed) {
            const float* scales = scales_[step][half % ScaledHalves];
            inputs = {__fmul_rn(inputs.x, scales[0]), __fmul_rn(inputs.y, scales[1]),
                      __fmul_rn(inputs.z, scales[2]), __fmul_rn(inputs.w, scales[3])};
        }
        return Bf16Parts(inputs);
    }

    DEVICE void multiply(float (&c)[2][4], int step, int half, uint2 b) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const uint32_t* a = a_[step][half][i];
            mma_bf16(c[i], {a[0], a[1], a[2], a[3]}, b.x, b.y);
        }
    }

    template <class PartSum>
    DEVICE float4 joined(int half, PartSum part_sum) const {
        const auto sum = [&](int output) {
            const float parts = part_sum(0, output) + part_sum(1, output) + part_sum(2, output);
            return Transposed ? parts : __fmul_rn(parts, scales_[0][half][output]);
        };
        return {sum(0), sum(1), sum(2), sum(3)};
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
    const bool whole = (tile.depth | tile.input_stride) % 4 == 0 && is_aligned<float4>(tile.input);
    float4 sums[kGroups][2][2] = {};
    with_code_format(p, [&](const Matrix& matrix, auto format) {
#pragma unroll 1
        for (uint32_t chunk = 0; chunk * CHUNK_TERMS < tile.depth; ++chunk) {
            float4 inputs[kGroups * kChunkSteps];
            load_vec4s(inputs, whole, [&](int i) {
                const uint32_t token = first_token + i / kChunkSteps * GROUP_TOKENS + quad_id();
                return Vec4Place{tile.input + min(token, tile.tokens - 1) * tile.input_stride,
                                 chunk * CHUNK_TERMS + lane_term(i % kChunkSteps), tile.depth};
            });
            using Format = decltype(format);
            CodeChunk<Transposed, !Transposed || std::is_same_v<Format, Q4Group32> ? 2 : 1> codes;
            codes.template load<Format>(matrix, tile, chunk * CHUNK_TERMS);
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

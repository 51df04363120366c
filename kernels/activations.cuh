// Prepares activation rows for the product kernels: gathers them, applies the SiLU gate, and
// rounds.
//
// A row is scaled by its largest magnitude to a 24-bit integer and split into three signed bytes,
// its limbs, top limb first. Coarser precisions leave the low limbs zero. Each row has a slot, and
// eight slots form a token group. Limbs are stored in lines of 128 columns:
//
//   [token group][stage][limb][8 tokens][128 bytes]
//
// Within a line, `SwizzledLimbs` is the 128-byte swizzle that wgmma and ldmatrix read without bank
// conflicts, so tiled kernels copy lines to shared memory unchanged. `LaneLimbs` puts the four B
// fragments that one lane needs for a tile side by side, for one load straight from global memory.
// `Floats` is one plain row for each slot.
//
// FP8 weights meet halves instead: the scaled value as a high and a low one. The `Halves` orders
// have four planes in the place of the three limbs. Where a limb's word holds four columns, theirs
// hold the high halves of the first two, those of the last two, and then the low halves likewise.
//
// A block takes one row and holds it in registers between finding the peak and rounding, because
// the row may lie in host memory, where a second read would cross the bus again. Device memory
// would idle during that read, so further blocks ask L2 for the first weights.
#pragma once

#include "split_half.cuh"
#include "weights.cuh"

constexpr int kLimbPlaneBytes = GROUP_TOKENS * STAGE_COLS;
constexpr int kSwizzleBytes = 16;
constexpr int kTopLimbWeight = 65536;
constexpr float kTopLimbUnit = 1.0f / kTopLimbWeight;

DEVICE uint64_t group_stage_offset(uint32_t group, uint32_t stage, uint32_t stages,
                                   uint32_t planes) {
    return (uint64_t{group} * stages + stage) * (planes * kLimbPlaneBytes);
}

DEVICE uint64_t float_slot_offset(uint32_t slot, uint32_t stages) {
    return uint64_t{slot} * stages * STAGE_COLS * sizeof(float);
}

// Where column `col` of a stage lies in a token's line.
DEVICE uint32_t swizzled_position(uint32_t token, uint32_t col) {
    return col ^ (token * kSwizzleBytes);
}

DEVICE uint32_t lane_position(uint32_t col) {
    return col / TILE_COLS * TILE_COLS + col % 16 / 4 * 16 + col % TILE_COLS / 16 * 4;
}

struct SourceRow {
    const float* input;
    const float* gate;
    uint32_t cols;
    bool whole;

    DEVICE SourceRow(const PrepareParams& p, uint64_t row)
        : input(p.input + row * p.cols),
          gate(p.gate ? p.gate + row * p.cols : nullptr),
          cols(p.cols),
          whole(cols % 4 == 0 && is_aligned<float4>(input) && is_aligned<float4>(gate)) {}

    // Quads `col`, `col + stride`, and so on. All loads are issued before the first is used.
    template <int Count>
    DEVICE void read(float4 (&quads)[Count], uint32_t col, uint32_t stride) const {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            quads[i] = load_quad(input, col + i * stride, cols, whole);
        }
        if (gate == nullptr) {
            return;
        }
        float4 gates[Count];
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            gates[i] = load_quad(gate, col + i * stride, cols, whole);
        }
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            quads[i].x *= silu(gates[i].x);
            quads[i].y *= silu(gates[i].y);
            quads[i].z *= silu(gates[i].z);
            quads[i].w *= silu(gates[i].w);
        }
    }
};

// Magnitudes compare as integers, where NaN ranks above infinity and so is never lost.
DEVICE uint32_t magnitude_bits(float4 v) {
    const auto bits = [](float value) { return __float_as_uint(value) & 0x7fffffffu; };
    return max(max(bits(v.x), bits(v.y)), max(bits(v.z), bits(v.w)));
}

DEVICE float block_peak(uint32_t thread_bits) {
    __shared__ uint32_t warp_bits[PREPARE_MAX_THREADS / kLanes];
    const uint32_t mine = warp_max(thread_bits);
    if (lane_id() == 0) {
        warp_bits[threadIdx.x / kLanes] = mine;
    }
    __syncthreads();
    return __uint_as_float(warp_max(lane_id() < blockDim.x / kLanes ? warp_bits[lane_id()] : 0));
}

// A thread's columns lie whole stages apart, so its place within a line is fixed.
template <int Planes>
class PlaneWriter {
  public:
    DEVICE PlaneWriter(const PrepareParams& p, uint32_t slot, float peak) : shift_(p.code_shift) {
        // The reciprocal of a tiny peak would overflow, so such a row is scaled up first.
        boost_ = peak < 0x1p-64f ? 0x1p64f : 1.0f;
        factor_ = peak > 0.0f && isfinite(peak) ? p.peak_code / (peak * boost_) : 0.0f;
        const uint32_t token = slot % GROUP_TOKENS;
        const uint32_t col = lane_id() * 4;
        const bool swizzled = p.order == Order::SwizzledLimbs || p.order == Order::SwizzledHalves;
        start_ = p.activations + group_stage_offset(slot / GROUP_TOKENS, 0, p.stages, Planes) +
                 token * STAGE_COLS +
                 (swizzled ? swizzled_position(token, col) : lane_position(col));
    }

    DEVICE void write(uint32_t col, float4 quad) const {
        uint32_t words[Planes];
        split(quad, words);
        uint8_t* target = start_ + group_stage_offset(0, col / STAGE_COLS, 0, Planes);
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane) {
            *as<uint32_t>(target + plane * kLimbPlaneBytes) = words[plane];
        }
    }

  private:
    DEVICE void split(float4 quad, uint32_t (&words)[MAX_LIMBS]) const {
        const uint32_t a = limbs(quad.x);
        const uint32_t b = limbs(quad.y);
        const uint32_t c = limbs(quad.z);
        const uint32_t d = limbs(quad.w);
#pragma unroll
        for (int limb = 0; limb < MAX_LIMBS; ++limb) {
            const uint32_t pick = 0x40 + 0x11 * (MAX_LIMBS - 1 - limb);
            words[limb] = __byte_perm(__byte_perm(a, b, pick), __byte_perm(c, d, pick), 0x5410);
        }
    }

    // In units of the top limb, so that results are scaled back as those of limbs are.
    DEVICE void split(float4 quad, uint32_t (&words)[HALF_PLANES]) const {
        const SplitPair first(quad.x * boost_ * factor_, quad.y * boost_ * factor_, kTopLimbUnit);
        const SplitPair second(quad.z * boost_ * factor_, quad.w * boost_ * factor_, kTopLimbUnit);
        words[0] = first.high;
        words[1] = second.high;
        words[2] = first.low;
        words[3] = second.low;
    }

    // Three signed digits in the low bytes. Adding 128 to the lower two carries what each borrows.
    DEVICE uint32_t limbs(float value) const {
        const uint32_t code = __float2int_rn(value * boost_ * factor_);
        return ((code << shift_) + 0x8080u) ^ 0x8080u;
    }

    uint8_t* start_;
    uint32_t shift_;
    float boost_;
    float factor_;
};

// `block` counts from the first that has no row.
DEVICE void make_head_start(const HeadStart& start, uint32_t block) {
    const CachePolicy policy(false);
    const uint32_t requests = start.matrices * start.pieces;
    const uint32_t warps = HEAD_START_BLOCKS * (blockDim.x / kLanes);
    for (uint32_t i = warp_id() * HEAD_START_BLOCKS + block; i < requests; i += warps) {
        const uint32_t offset = i % start.pieces * HEAD_START_PIECE_BYTES;
        prefetch_to_l2(start.weights[i / start.pieces] + offset, HEAD_START_PIECE_BYTES, policy);
    }
}

DEVICE void prepare_row(const PrepareParams& p) {
    constexpr int kQuads = PREPARE_THREAD_COLS / 4;
    let_next_kernel_start();
    if (blockIdx.x >= p.rows) {
        return make_head_start(p.head_start, blockIdx.x - p.rows);
    }
    const PrepareRun& run = entry_of_block(p.runs, p.run_count, blockIdx.x);
    const uint32_t index = blockIdx.x - run.first_block;
    const uint32_t slot = run.first_group * GROUP_TOKENS + index;
    const uint32_t row = run.input_row + index;
    const SourceRow source(p, p.gather ? p.gather[row] : row);
    const uint32_t padded_cols = p.stages * STAGE_COLS;
    const uint32_t stride = blockDim.x * 4;
    const uint32_t round_cols = stride * kQuads;
    await_earlier_kernels();

    float4 quads[kQuads];
    // Hands each quad of the row to `use`. With `cached`, the registers hold the whole row already.
    const auto sweep = [&](bool cached, auto use) {
        for (uint32_t col = threadIdx.x * 4; col < padded_cols; col += round_cols) {
            if (!cached) {
                source.read(quads, col, stride);
            }
#pragma unroll
            for (int i = 0; i < kQuads; ++i) {
                if (col + i * stride < padded_cols) {
                    use(col + i * stride, quads[i]);
                }
            }
        }
    };

    if (p.order == Order::Floats) {
        float4* target = as<float4>(p.activations + float_slot_offset(slot, p.stages));
        sweep(false, [&](uint32_t col, float4 quad) { target[col / 4] = quad; });
        return;
    }
    uint32_t bits = 0;
    sweep(false, [&](uint32_t, float4 quad) { bits = max(bits, magnitude_bits(quad)); });
    const float peak = block_peak(bits);
    if (threadIdx.x == 0) {
        // The limbs of a row with NaN or infinity are zeros, and zero times this peak is NaN.
        p.peaks[slot] = peak;
    }
    const auto write_with = [&](auto writer) {
        sweep(padded_cols <= round_cols,
              [&](uint32_t col, float4 quad) { writer.write(col, quad); });
    };
    if (p.order == Order::LaneLimbs || p.order == Order::SwizzledLimbs) {
        write_with(PlaneWriter<MAX_LIMBS>(p, slot, peak));
    } else {
#if __CUDA_ARCH__ >= 750
        write_with(PlaneWriter<HALF_PLANES>(p, slot, peak));
#endif
    }
}

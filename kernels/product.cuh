// What the product kernels share: finding a block's work, summing, and writing results.
//
// The unit of work is a row tile times a token group. A lane holds four of its outputs, in the order
// (row 0, token 0), (row 0, token 1), (row 1, token 0), (row 1, token 1).
//
// Why a row has the same bits in every kernel, batch and tier:
// - With one scale per row, the sum is an exact integer and is rounded once.
// - With grouped scales, each 32 or 64 columns are summed exactly and then added in f32, in column
//   order within a segment. Segments are added in order too, and depend only on the row's length.
#pragma once

#include "activations.cuh"

constexpr int kLaneOutputs = 4;
constexpr float kTopLimbUnit = 1.0f / 65536;

// One block's share of a launch. Token blocks vary fastest, so that blocks which run at the same
// time read the same weights and meet in L2.
struct Work {
    const uint8_t* weights;
    uint32_t row_block;
    uint32_t first_slot;
    uint32_t output_row;
    uint32_t tokens;
    uint32_t split;
    // Numbers the output tile, which all its splits share.
    uint32_t tile;

    DEVICE Work(const ProductParams& p, uint32_t block, uint32_t block_tokens) {
        const uint32_t per_token_block = p.row_blocks * p.splits;
        const ProductJob& job = entry_of_block(p.jobs, p.job_count, block / per_token_block);
        const uint32_t token_blocks = ceil_div(job.tokens, block_tokens);
        const uint32_t within = block - job.first_block * per_token_block;
        const uint32_t token_block = within % token_blocks;
        const uint32_t first_token = token_block * block_tokens;
        weights = job.weights;
        row_block = within / token_blocks / p.splits;
        split = within / token_blocks % p.splits;
        first_slot = job.first_group * GROUP_TOKENS + first_token;
        output_row = job.output_row + first_token;
        tokens = min(block_tokens, job.tokens - first_token);
        tile = (job.first_block + token_block) * p.row_blocks + row_block;
    }

    DEVICE uint32_t first_group() const { return first_slot / GROUP_TOKENS; }
    DEVICE uint32_t groups() const { return ceil_div(tokens, GROUP_TOKENS); }

    DEVICE uint32_t first_stage(const ProductParams& p) const {
        return split * SPLIT_SEGMENTS * p.segment_stages;
    }

    DEVICE uint32_t end_stage(const ProductParams& p) const {
        const uint32_t split_end = first_stage(p) + SPLIT_SEGMENTS * p.segment_stages;
        return p.splits == 1 ? p.stages : min(p.stages, split_end);
    }
};

// A partial sum travels as 64 bits: an exact integer, or the floats of two consecutive segments.
template <bool Grouped>
struct Total;

template <>
struct Total<false> {
    int64_t sum = 0;

    DEVICE void add(uint64_t partial) { sum += static_cast<int64_t>(partial); }
    DEVICE float in_top_limbs() const { return static_cast<float>(sum) * kTopLimbUnit; }
};

template <>
struct Total<true> {
    float sum = 0.0f;

    DEVICE void add(uint64_t partial) {
        sum += __uint_as_float(static_cast<uint32_t>(partial));
        sum += __uint_as_float(static_cast<uint32_t>(partial >> 32));
    }

    DEVICE float in_top_limbs() const { return sum; }
};

template <int Limbs>
struct LimbSums {
    int limb[Limbs][kLaneOutputs] = {};

    DEVICE int at(int index, int output) const { return index < Limbs ? limb[index][output] : 0; }
};

template <class Format, int Limbs, bool Grouped = Format::kGrouped>
struct Accumulator;

// Good for 131,071 columns, after which the 32-bit sums could overflow.
template <class Format, int Limbs>
struct Accumulator<Format, Limbs, false> : LimbSums<Limbs> {
    template <class Engine>
    DEVICE void add_tile(const Fragments& a, const uint4 (&b)[Limbs], const float2*) {
#pragma unroll
        for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
            for (int index = 0; index < Limbs; ++index) {
                Engine::multiply(this->limb[index], a, step, b[index]);
            }
        }
    }

    DEVICE void next_segment() {}

    DEVICE uint64_t partial(int output) const {
        return int64_t{this->at(0, output)} * 65536 + int64_t{this->at(1, output)} * 256 +
               this->at(2, output);
    }
};

template <class Format, int Limbs>
struct Accumulator<Format, Limbs, true> {
    float earlier[kLaneOutputs] = {};
    float segment[kLaneOutputs] = {};

    // `scales` are those of the lane's two rows.
    DEVICE void add_scaled(const LimbSums<Limbs>& sums, float2 scales) {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            const float lower = static_cast<float>(sums.at(1, output) * 256 + sums.at(2, output));
            const float sum = fmaf(lower, kTopLimbUnit, static_cast<float>(sums.at(0, output)));
            segment[output] = fmaf(sum, output < 2 ? scales.x : scales.y, segment[output]);
        }
    }

    template <class Engine>
    DEVICE void add_tile(const Fragments& a, const uint4 (&b)[Limbs], const float2* scales) {
#pragma unroll
        for (int part = 0; part < Format::kTileScales; ++part) {
            LimbSums<Limbs> sums;
#pragma unroll
            for (int step = 0; step < Format::kScaledSteps; ++step) {
#pragma unroll
                for (int index = 0; index < Limbs; ++index) {
                    Engine::multiply(sums.limb[index], a, part + step, b[index]);
                }
            }
            add_scaled(sums, scales[part]);
        }
    }

    DEVICE void next_segment() {
#pragma unroll
        for (int output = 0; output < kLaneOutputs; ++output) {
            earlier[output] += segment[output];
            segment[output] = 0.0f;
        }
    }

    DEVICE uint64_t partial(int output) const {
        return uint64_t{__float_as_uint(segment[output])} << 32 | __float_as_uint(earlier[output]);
    }
};

// Scales and stores the outputs of one row tile.
template <class Format>
class TileWriter {
  public:
    using Totals = Total<Format::kGrouped>[kLaneOutputs];

    DEVICE TileWriter(const ProductParams& p, const Work& work, uint32_t row_tile)
        : p_(p), work_(work), row_(row_tile * TILE_ROWS + 2 * quad_id()) {
        if (!Format::kGrouped && row_ < p.layout.rows) {
            scales_ = __ldg(as<float2>(row_tile_scales(p.layout, work.weights, row_tile)) + quad_id());
        }
    }

    // The peaks of the lane's two tokens. Apart from `write`, so that it can be issued early.
    DEVICE float2 peaks(uint32_t group) const {
        return as<float2>(p_.peaks + work_.first_slot + group * GROUP_TOKENS)[quad_lane()];
    }

    DEVICE void write(uint32_t group, float2 peaks, const Totals& totals) const {
        const uint32_t token = group * GROUP_TOKENS + 2 * quad_lane();
        write_pair(token, peaks.x, totals[0].in_top_limbs(), totals[2].in_top_limbs());
        write_pair(token + 1, peaks.y, totals[1].in_top_limbs(), totals[3].in_top_limbs());
    }

  private:
    DEVICE void write_pair(uint32_t token, float peak, float first, float second) const {
        const uint32_t rows = p_.layout.rows;
        if (token >= work_.tokens || row_ >= rows) {
            return;
        }
        // The peak comes last, since it alone may lie near either end of the f32 range.
        const float2 pair = {first * p_.unit * scales_.x * peak, second * p_.unit * scales_.y * peak};
        float* target = p_.output + uint64_t{work_.output_row + token} * rows + row_;
        if (row_ + 1 == rows) {
            target[0] = pair.x;
        } else if (is_aligned<float2>(target)) {
            *as<float2>(target) = pair;
        } else {
            target[0] = pair.x;
            target[1] = pair.y;
        }
    }

    const ProductParams& p_;
    const Work& work_;
    uint32_t row_;
    float2 scales_ = {1.0f, 1.0f};
};

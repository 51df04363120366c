// A block's view of an input row: reading it, holding it, and reducing over it.
//
// A line is the 128 columns of one vec4 in each lane. A warp holds a few consecutive lines, and the
// block a round of them. Whatever depends on order goes line by line, so that blocks of any shape
// give the same bits.
#pragma once

#include "common/vec4.cuh"

constexpr uint32_t kMantissaBits = 23;

// Magnitudes compare as integers, where NaN ranks above infinity and so is never lost.
DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffffu; }

DEVICE uint32_t magnitude_bits(float4 v) {
    return max(max(magnitude_bits(v.x), magnitude_bits(v.y)),
               max(magnitude_bits(v.z), magnitude_bits(v.w)));
}

// With zeros for the magnitudes from `limit` on.
DEVICE float4 without(float4 vec4, uint32_t limit) {
    return each_of(vec4, [=](float value) { return magnitude_bits(value) < limit ? value : 0.0f; });
}

// Reductions over the block, with one barrier each: they take turns at two buffers.
class BlockReducer {
  public:
    DEVICE uint32_t largest(uint32_t value) { return warp_max(exchange({warp_max(value)}).x); }
    DEVICE uint32_t sum(uint32_t value) { return warp_sum(exchange({warp_sum(value)}).x); }

    DEVICE uint2 largest(uint2 values) {
        const uint2 warps = exchange({warp_max(values.x), warp_max(values.y)});
        return {warp_max(warps.x), warp_max(warps.y)};
    }

    // The sum over the warps before this one.
    DEVICE uint32_t prefix_sum(uint32_t value, uint32_t& total) {
        const uint32_t warps = exchange({warp_sum(value)}).x;
        total = warp_sum(warps);
        return warp_sum(lane_id() < threadIdx.x / kLanes ? warps : 0);
    }

  private:
    // Gives lane `i` what warp `i` brought, and zero past the last warp.
    DEVICE uint2 exchange(uint2 mine) {
        __shared__ uint2 buffers[2][QUANTIZE_MAX_THREADS / kLanes];
        uint2* buffer = buffers[turn_++ % 2];
        if (lane_id() == 0) {
            buffer[threadIdx.x / kLanes] = mine;
        }
        __syncthreads();
        return lane_id() < blockDim.x / kLanes ? buffer[lane_id()] : uint2{};
    }

    uint32_t turn_ = 0;
};

// The sum of a row's squares, for an RMS norm. There is a slot for each line of a round.
class SquareSums {
    static constexpr uint32_t kSlots = QUANTIZE_MAX_THREADS * QUANTIZE_THREAD_COLS / STAGE_COLS;
    static_assert(kSlots == 4 * kLanes);

  public:
    // For a whole warp, whose lanes all have the same `squares`.
    static DEVICE void add(uint32_t line, float squares, bool is_first_round) {
        if (lane_id() == 0) {
            slots()[line] = is_first_round ? squares : slots()[line] + squares;
        }
    }

    // For a whole warp, after a barrier.
    static DEVICE float total(uint32_t cols) {
        const float4 own = as<float4>(slots())[lane_id()];
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sum += (4 * lane_id() + i) * STAGE_COLS < cols ? place_of(own, i) : 0.0f;
        }
        return lanes_sum(sum);
    }

  private:
    static DEVICE float* slots() {
        __shared__ __align__(16) float sums[kSlots];
        return sums;
    }
};

// With its prologue: the SiLU of a gate, or an RMS norm. A row is read times the norm's weights,
// and the norm's factor goes into its amax later, which saves a pass.
struct InputRow {
    const float* input;
    const float* gate;
    const float* norm;
    float eps;
    uint32_t cols;
    // Whether all three are aligned and made of whole vec4s.
    bool whole;
};

// A thread's share of one round. Columns past the row's end are zeros.
template <int Lines>
struct RoundShare {
    // Lines go in batches, whose latencies overlap.
    static constexpr int kBatch = Lines > 4 ? 2 : Lines;

    uint32_t first_col;
    // The batches that reach past this many lines are absent. It is the same across a warp.
    uint32_t lines;
    float4 vec4s[Lines];

    DEVICE uint32_t col(int line) const { return first_col + line * STAGE_COLS; }

    template <class Use>
    DEVICE void each_batch(Use use) const {
#pragma unroll
        for (int first = 0; first < Lines; first += kBatch) {
            if (kBatch < Lines && first >= lines) {
                break;
            }
            use(first);
        }
    }

    // Calls `use` with each vec4's place in the round, its column, itself and its largest
    // magnitude that is not NaN.
    template <class Use>
    DEVICE void each_vec4(Use use) const {
        each_batch([&](int first) {
#pragma unroll
            for (int i = first; i < first + kBatch; ++i) {
                use(i, col(i), vec4s[i], __float_as_uint(max_magnitude(vec4s[i])));
            }
        });
    }
};

// A thread's share of a row. If `Held`, that is one round, which stays in registers. A row of
// several rounds is read again by each pass.
template <int Lines, bool Held>
class RowShare {
    using Round = RoundShare<Lines>;
    static constexpr int kBatch = Round::kBatch;

  public:
    // Each warp takes `warp_lines`, which are whole batches.
    DEVICE RowShare(const InputRow& input, uint32_t warp_lines = Lines)
        : input_(input), first_line_(warp_id() * warp_lines) {
        const uint32_t row_lines = ceil_div(input.cols, STAGE_COLS);
        round_.lines = min(warp_lines, row_lines - min(row_lines, first_line_));
    }

    DEVICE uint32_t cols() const { return input_.cols; }
    DEVICE bool has_lines() const { return round_.lines > 0; }

    // The first pass. Returns the bits of the largest magnitude. `between` runs while a held row
    // loads, and may run again if there is a norm.
    template <class Between>
    DEVICE uint32_t find_largest(BlockReducer& block, Between between) {
#pragma unroll 1
        for (bool rescaled = false;; rescaled = true) {
            if (Held) {
                load(0);
            }
            between();
            uint32_t own = 0;
            largest_squares_ = 0;
            each_vec4<true>([&](int, uint32_t, float4 vec4, uint32_t) {
                own = max(own, magnitude_bits(vec4));
            });
            const uint2 largest = block.largest(uint2{own, largest_squares_});
            const float squares = __uint_as_float(largest.y);
            const bool in_range =
                input_.norm == nullptr || (squares > 0x1p-60f && squares < 0x1p60f);
            if (__builtin_expect(in_range || rescaled, true)) {
                return largest.x;
            }
            rescale(block);
        }
    }

    // For a whole warp, after the first pass.
    DEVICE float norm_factor() const {
        if (input_.norm == nullptr) {
            return 1.0f;
        }
        const float mean = SquareSums::total(cols()) / cols();
        return __frsqrt_rn(fmaf(input_.eps * prescale_, prescale_, mean));
    }

    template <bool FirstPass = false, class Use>
    DEVICE void each_round(Use use) {
        uint32_t start = 0;
#pragma unroll 1
        do {
            if (!Held) {
                load(start);
            }
            if (FirstPass || !Held) {
                round_.each_batch([&](int first) { apply_prologue<FirstPass>(first); });
            }
            if (!Held && limit_ != 0) {
                apply_adjustment();
            }
            use(round_);
            start += blockDim.x * Lines * 4;
        } while (!Held && start < cols());
    }

    template <bool FirstPass = false, class Use>
    DEVICE void each_vec4(Use use) {
        each_round<FirstPass>([&](const Round& round) { round.each_vec4(use); });
    }

    // From now on, magnitudes above `amax` read as zeros, and the others times `boost`.
    DEVICE void adjust(uint32_t amax, float boost) {
        limit_ = amax + 1;
        boost_ = boost;
        apply_adjustment();
    }

  private:
    DEVICE void load_batch(float4* target, const float* source, int first) const {
        const float* own = source + round_.first_col;
        const int32_t left = cols() - round_.first_col;
        const auto load = [&](bool whole) {
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                const int32_t col = (first + i) * STAGE_COLS;
                target[i] = !whole       ? load_vec4(source, round_.first_col + col, cols(), false)
                            : col < left ? *as<float4>(own + col)
                                         : float4{};
            }
        };
        input_.whole ? load(true) : load(false);
    }

    DEVICE void load(uint32_t start) {
        start_ = start;
        round_.first_col = start + first_line_ * STAGE_COLS + lane_id() * 4;
        // Otherwise an absent batch would hold registers for what it had before.
#pragma unroll
        for (float4& vec4 : round_.vec4s) {
            vec4 = {};
        }
        round_.each_batch(
            [&](int first) { load_batch(round_.vec4s + first, input_.input, first); });
    }

    template <bool FirstPass>
    DEVICE void apply_prologue(int first) {
        float4* vec4s = round_.vec4s + first;
        const float* other = input_.gate != nullptr ? input_.gate : input_.norm;
        if (other != nullptr) {
            float4 factors[kBatch];
            load_batch(factors, other, first);
            if (input_.gate != nullptr) {
#pragma unroll
                for (float4& factor : factors) {
                    factor = each_of(factor, [](float value) { return silu(value); });
                }
            } else {
                prescale_and_square<FirstPass>(first);
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                vec4s[i] = times(vec4s[i], factors[i]);
            }
        }
    }

    template <bool FirstPass>
    DEVICE void prescale_and_square(int first) {
        float squares[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            float4& vec4 = round_.vec4s[first + i];
            vec4 = each_of(vec4, [&](float value) { return __fmul_rn(value, prescale_); });
            squares[i] = FirstPass ? lanes_sum(add_dot(0.0f, vec4, vec4)) : 0.0f;
        }
#pragma unroll
        for (int i = 0; FirstPass && i < kBatch; ++i) {
            largest_squares_ = max(largest_squares_, magnitude_bits(squares[i]));
            SquareSums::add(first_line_ + first + i, squares[i], Held || start_ == 0);
        }
    }

    // A norm's row whose squares are far from 1 is scaled by a power of two, which the norm undoes.
    DEVICE void rescale(BlockReducer& block) {
        constexpr uint32_t kBias = 127;
        uint32_t largest = magnitude_bits(sqrtf(input_.eps));
#pragma unroll 1
        for (uint32_t col = threadIdx.x; col < cols(); col += blockDim.x) {
            largest = max(largest, magnitude_bits(input_.input[col]));
        }
        const uint32_t exponent = min(block.largest(largest) >> kMantissaBits, 2 * kBias - 1);
        prescale_ = __uint_as_float((2 * kBias - exponent) << kMantissaBits);
    }

    DEVICE void apply_adjustment() {
        round_.each_vec4([&](int i, uint32_t, float4 vec4, uint32_t) {
            round_.vec4s[i] =
                each_of(without(vec4, limit_), [&](float value) { return value * boost_; });
        });
    }

    const InputRow input_;
    const uint32_t first_line_;
    Round round_;
    // The first column of the round.
    uint32_t start_;
    float prescale_ = 1.0f;
    // Of any line that the warp has met.
    uint32_t largest_squares_;
    uint32_t limit_ = 0;
    float boost_ = 1.0f;
};

// The `attend` step on tensor cores, for K up to 512 and R up to 64, from sm_80 on.
//
// A block takes one query and 16 or 32 heads, as the rows of its MMAs. Its eight warps divide the
// cache by columns, 64 latent and 8 rope each. A warp multiplies its slice of 16 tokens with the same
// slice of the queries, and later adds those tokens into the same slice of the weighted sums. So the
// cache goes from global memory to registers once, is split into halves once, and never touches
// shared memory, which only adds up the warps' partial scores and hands back the softmax weights.
//
// Each step's MMAs start from zero and are added in f32, because tensor cores truncate their sums and
// a long chain would drift.
#pragma once

#include "attention_state.cuh"
#include "split_half.cuh"

constexpr int kAttendWarps = ATTEND_THREADS / kLanes;
constexpr int kSliceQuads = ATTEND_MAX_LATENT / kAttendWarps / 16;
// Softmax weights are at most 1, and are scaled by this before they are split.
constexpr float kWeightFactor = 1 << HalfScale::kPeakBits;

// A lane's share of one row in its warp's slice. Queries and cache use the same order of columns, so
// it need not be the natural one, and a lane can take whole float4s.
struct Slice {
    float4 latent[kSliceQuads];
    float2 rope;

    static DEVICE uint32_t latent_col(int quad) {
        return (threadIdx.x / kLanes * kSliceQuads + quad) * 16 + quad_lane() * 4;
    }

    // Widths of zero give zeros. `whole` is as in `load_quad`, for both rows.
    DEVICE void load(const float* latent_row, uint32_t latent_width, const float* rope_row,
                     uint32_t rope_width, bool whole) {
#pragma unroll
        for (int quad = 0; quad < kSliceQuads; ++quad) {
            latent[quad] = load_quad(latent_row, latent_col(quad), latent_width, whole);
        }
        const uint32_t col = threadIdx.x / kLanes * (ATTEND_MAX_ROPE / kAttendWarps) + quad_lane() * 2;
        if (whole) {
            rope = col < rope_width ? *as<float2>(rope_row + col) : float2{};
        } else {
            rope.x = col < rope_width ? rope_row[col] : 0.0f;
            rope.y = col + 1 < rope_width ? rope_row[col + 1] : 0.0f;
        }
    }

    DEVICE float rope_peak() const { return fmaxf(fabsf(rope.x), fabsf(rope.y)); }

    DEVICE float latent_peak() const {
        float peak = 0.0f;
#pragma unroll
        for (int quad = 0; quad < kSliceQuads; ++quad) {
            peak = fmaxf(peak, max_magnitude(latent[quad]));
        }
        return peak;
    }
};

struct SplitSlice {
    SplitPair latent[kSliceQuads][2];
    SplitPair rope;

    // The two parts are scaled apart, since nothing ties their magnitudes together.
    DEVICE void assign(const Slice& slice, HalfScale latent_scale, HalfScale rope_scale) {
        const float factor = latent_scale.factor();
#pragma unroll
        for (int quad = 0; quad < kSliceQuads; ++quad) {
            latent[quad][0] = SplitPair::of(slice.latent[quad].x, slice.latent[quad].y, factor);
            latent[quad][1] = SplitPair::of(slice.latent[quad].z, slice.latent[quad].w, factor);
        }
        rope = SplitPair::of(slice.rope.x, slice.rope.y, rope_scale.factor());
    }
};

template <int Heads>
class AttendBlock {
    // A lane holds every eighth head, from its quad's number on.
    static constexpr int kLaneHeads = Heads / 8;
    // In the softmax, a thread takes two tokens of one head.
    static constexpr int kHeadThreads = kStepTokens / 2;
    static constexpr int kSoftmaxThreads = Heads * kHeadThreads;

    struct Shared {
        float2 scores[kAttendWarps][kSoftmaxThreads];
        SplitPair weights[kSoftmaxThreads];
        float kept[Heads];
        Blend blends[Heads];
        // What undoes the scaling of the latent and rope parts of each warp's slice of the queries.
        float2 query_inverses[kAttendWarps][Heads];
    };

  public:
    static DEVICE void run(const AttentionParams& p) {
        __shared__ __align__(16) Shared shared;
        // Present only when the block merges its own splits: each thread's running sums.
        extern __shared__ float4 merged_sums[];
        let_next_kernel_start();
        AttendBlock block(p, shared, merged_sums + threadIdx.x);
        await_earlier_kernels();
        block.attend();
    }

  private:
    DEVICE AttendBlock(const AttentionParams& p, Shared& shared, float4* merged)
        : p_(p), shared_(shared), merged_(merged), work_(p, Heads) {}

    DEVICE void attend() {
        const Splits splits(p_, work_.query);
        const bool merges = p_.splits == 0;
        const uint32_t end = merges ? splits.visible : splits.end(work_.split);
        uint32_t token = splits.start(work_.split);
        if (token >= end) {
            return;
        }
        load_tokens(token, end);
        load_queries();
        if (merges) {
            resume();
        }
        while (token < end) {
            const uint32_t split_end = min(end, token + splits.length);
            begin_split();
            for (; token < split_end; token += kStepTokens) {
                const float rescale = split_tokens();
                load_tokens(token + kStepTokens, end);
                score();
                __syncthreads();
                softmax(split_end - token);
                __syncthreads();
                mix(rescale);
            }
            if (runs_softmax()) {
                stats_.total = lanes_sum<kHeadThreads>(stats_.total);
            }
            if (merges) {
                merge_split();
            }
        }
        if (merges) {
            const auto row = [&](uint32_t head) { return work_.row(p_, head); };
            store(p_.state, row, merged_stats_, [&](int i, int quad) { return merged(i, quad); });
        } else {
            const auto row = [&](uint32_t head) { return work_.piece(p_, head); };
            store(p_.pieces, row, stats_, [&](int i, int quad) { return unscaled(i, quad); });
        }
    }

    static DEVICE uint32_t lane_head(int i) { return i * 8 + quad_id(); }
    static DEVICE uint32_t softmax_head() { return threadIdx.x / kHeadThreads; }
    static DEVICE bool runs_softmax() { return threadIdx.x < kSoftmaxThreads; }
    static DEVICE bool leads_head() { return runs_softmax() && threadIdx.x % kHeadThreads == 0; }

    // Where the lane's two pairs of tokens for a head lie among the softmax threads.
    static DEVICE uint32_t exchange_index(int i) { return lane_head(i) * kHeadThreads + quad_lane() * 2; }

    DEVICE float4& merged(int i, int quad) const {
        return merged_[(i * kSliceQuads + quad) * ATTEND_THREADS];
    }

    DEVICE float2& query_inverses(int i) const {
        return shared_.query_inverses[threadIdx.x / kLanes][lane_head(i)];
    }

    DEVICE void load_queries() {
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            const bool present = work_.has_head(p_, lane_head(i));
            const float* row = folded_row(p_, work_.row(p_, lane_head(i)));
            Slice slice;
            slice.load(row, present ? p_.padded_latent : 0, row + p_.padded_latent,
                       present ? p_.padded_rope : 0, true);
            const HalfScale latent = HalfScale{}.including(lanes_max<4>(slice.latent_peak()));
            const HalfScale rope = HalfScale{}.including(lanes_max<4>(slice.rope_peak()));
            queries_[i].assign(slice, latent, rope);
            if (quad_lane() == 0) {
                query_inverses(i) = {latent.inverse(), rope.inverse()};
            }
        }
        __syncwarp();
    }

    DEVICE void load_tokens(uint32_t first, uint32_t end) {
        const auto load = [&](bool whole) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const uint32_t token = first + half * 8 + quad_id();
                next_[half].load(p_.latent_cache + uint64_t{token} * p_.latent, token < end ? p_.latent : 0,
                                 p_.rope_cache + token * p_.rope, token < end ? p_.rope : 0, whole);
            }
        };
        if (p_.latent % 4 == 0 && p_.rope % 2 == 0 && is_aligned<float4>(p_.latent_cache) &&
            is_aligned<float2>(p_.rope_cache)) {
            load(true);
        } else {
            load(false);
        }
    }

    DEVICE void begin_split() {
        stats_ = SoftmaxStats::empty();
        latent_scale_ = {};
#pragma unroll
        for (int i = 0; i < kLaneHeads * kSliceQuads; ++i) {
            sums_[i / kSliceQuads][i % kSliceQuads] = {};
        }
    }

    // Splits the loaded tokens into halves. Returns what the sums so far must be multiplied by, if
    // these tokens needed a wider scale.
    DEVICE float split_tokens() {
        const float before = latent_scale_.inverse();
        const auto peak = [](float first, float second) {
            return __uint_as_float(warp_max(__float_as_uint(fmaxf(first, second))));
        };
        latent_scale_ = latent_scale_.including(peak(next_[0].latent_peak(), next_[1].latent_peak()));
        rope_scale_ = HalfScale{}.including(peak(next_[0].rope_peak(), next_[1].rope_peak()));
        tokens_[0].assign(next_[0], latent_scale_, rope_scale_);
        tokens_[1].assign(next_[1], latent_scale_, rope_scale_);
        return before * latent_scale_.factor();
    }

    DEVICE void score() {
#pragma unroll
        for (int tile = 0; tile < kLaneHeads / 2; ++tile) {
            const SplitSlice& upper = queries_[2 * tile];
            const SplitSlice& lower = queries_[2 * tile + 1];
            float latent[2][4] = {};
            float rope[2][4] = {};
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const SplitSlice& keys = tokens_[half];
                split_mma(rope[half], {upper.rope, lower.rope}, keys.rope);
#pragma unroll
                for (int quad = 0; quad < kSliceQuads; ++quad) {
                    const SplitPair a[4] = {upper.latent[quad][0], lower.latent[quad][0],
                                            upper.latent[quad][1], lower.latent[quad][1]};
                    split_mma(latent[half], a, keys.latent[quad][0], keys.latent[quad][1]);
                }
            }
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const float2 inverses = query_inverses(2 * tile + row);
                const float latent_factor = inverses.x * latent_scale_.inverse();
                const float rope_factor = inverses.y * rope_scale_.inverse();
                const auto sum = [&](int half, int token) {
                    const float rope_part = __fmul_rn(rope[half][2 * row + token], rope_factor);
                    return fmaf(latent[half][2 * row + token], latent_factor, rope_part);
                };
                float2* scores = &shared_.scores[threadIdx.x / kLanes][exchange_index(2 * tile + row)];
                *as<float4>(scores) = {sum(0, 0), sum(0, 1), sum(1, 0), sum(1, 1)};
            }
        }
    }

    // `remaining` tokens are left in the split, counting this step's.
    DEVICE void softmax(uint32_t remaining) {
        if (!runs_softmax()) {
            return;
        }
        float2 sum = {};
#pragma unroll
        for (int warp = 0; warp < kAttendWarps; ++warp) {
            sum.x += shared_.scores[warp][threadIdx.x].x;
            sum.y += shared_.scores[warp][threadIdx.x].y;
        }
        const uint32_t token = threadIdx.x % 2 * 8 + threadIdx.x % kHeadThreads / 2 * 2;
        const float first = token < remaining ? __fmul_rn(sum.x, p_.scale) : -INFINITY;
        const float second = token + 1 < remaining ? __fmul_rn(sum.y, p_.scale) : -INFINITY;
        const float largest = fmaxf(stats_.largest, lanes_max<kHeadThreads>(fmaxf(first, second)));
        const float kept = power_of_two(stats_.largest - largest);
        const float2 weights = {power_of_two(first - largest), power_of_two(second - largest)};
        // Each thread totals its own tokens until the split ends.
        stats_ = {largest, fmaf(stats_.total, kept, weights.x + weights.y)};
        shared_.weights[threadIdx.x] = SplitPair::of(weights.x, weights.y, kWeightFactor);
        if (leads_head()) {
            shared_.kept[softmax_head()] = kept;
        }
    }

    DEVICE void mix(float rescale) {
        SplitPair a[kLaneHeads / 2][4];
        float kept[kLaneHeads];
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            const uint4 pairs = *as<uint4>(&shared_.weights[exchange_index(i)]);
            a[i / 2][i % 2] = {pairs.x, pairs.y};
            a[i / 2][i % 2 + 2] = {pairs.z, pairs.w};
            kept[i] = shared_.kept[lane_head(i)] * rescale;
        }
#pragma unroll
        for (int pair = 0; pair < 2 * kSliceQuads; ++pair) {
            const SplitPair first = tokens_[0].latent[pair / 2][pair % 2].transposed();
            const SplitPair second = tokens_[1].latent[pair / 2][pair % 2].transposed();
#pragma unroll
            for (int tile = 0; tile < kLaneHeads / 2; ++tile) {
                float c[4] = {};
                split_mma(c, a[tile], first, second);
#pragma unroll
                for (int i = 2 * tile; i < 2 * tile + 2; ++i) {
                    float4& sum = sums_[i][pair / 2];
                    float& left = pair % 2 == 0 ? sum.x : sum.z;
                    float& right = pair % 2 == 0 ? sum.y : sum.w;
                    left = fmaf(left, kept[i], c[i % 2 * 2]);
                    right = fmaf(right, kept[i], c[i % 2 * 2 + 1]);
                }
            }
        }
    }

    DEVICE float4 unscaled(int i, int quad) const {
        const float factor = latent_scale_.inverse() / kWeightFactor;
        const float4 sum = sums_[i][quad];
        return {__fmul_rn(sum.x, factor), __fmul_rn(sum.y, factor), __fmul_rn(sum.z, factor),
                __fmul_rn(sum.w, factor)};
    }

    // Starts the running sums from the earlier windows, if any.
    DEVICE void resume() {
        merged_stats_ = SoftmaxStats::empty();
        if (p_.resume && runs_softmax() && work_.has_head(p_, softmax_head())) {
            merged_stats_ = SoftmaxStats::of(p_.state, work_.row(p_, softmax_head()));
        }
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            const uint32_t width = p_.resume && work_.has_head(p_, lane_head(i)) ? p_.padded_latent : 0;
            const float* row = mixed_row(p_, p_.state, work_.row(p_, lane_head(i)));
#pragma unroll
            for (int quad = 0; quad < kSliceQuads; ++quad) {
                merged(i, quad) = load_quad(row, Slice::latent_col(quad), width, true);
            }
        }
    }

    DEVICE void merge_split() {
        const Blend blend = merged_stats_.merge(stats_);
        if (leads_head()) {
            shared_.blends[softmax_head()] = blend;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            const Blend head_blend = shared_.blends[lane_head(i)];
#pragma unroll
            for (int quad = 0; quad < kSliceQuads; ++quad) {
                merged(i, quad) = head_blend(merged(i, quad), unscaled(i, quad));
            }
        }
    }

    template <class Row, class Sum>
    DEVICE void store(const SoftmaxState& target, Row row, SoftmaxStats stats, Sum sum) const {
        if (leads_head() && work_.has_head(p_, softmax_head())) {
            SoftmaxStats::of(target, row(softmax_head())) = stats;
        }
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            float* mixed = mixed_row(p_, target, row(lane_head(i)));
#pragma unroll
            for (int quad = 0; quad < kSliceQuads; ++quad) {
                if (work_.has_head(p_, lane_head(i)) && Slice::latent_col(quad) < p_.padded_latent) {
                    *as<float4>(mixed + Slice::latent_col(quad)) = sum(i, quad);
                }
            }
        }
    }

    const AttentionParams& p_;
    Shared& shared_;
    float4* merged_;
    const AttendWork work_;

    SplitSlice queries_[kLaneHeads];
    // Tokens 0 to 7 and 8 to 15 of this step, and of the next as they arrive.
    SplitSlice tokens_[2];
    Slice next_[2];
    // The latent scale only widens within a split, because the sums are kept in it.
    HalfScale latent_scale_;
    HalfScale rope_scale_;
    // The current split's weighted sums, times the factors of the cache and the weights.
    float4 sums_[kLaneHeads][kSliceQuads];
    // Meaningful in the softmax threads: the current split, and all before it.
    SoftmaxStats stats_;
    SoftmaxStats merged_stats_;
};

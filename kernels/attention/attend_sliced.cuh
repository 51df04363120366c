// Absorbed attention over an f32 cache on `mma.sync` tensor cores, with online softmax and
// split-KV, from sm_80 on. An f32 latent row serves only 32 heads at a time, so splitting it into
// halves is a large part of the work, and is done in registers. The `wgmma` tier takes
// `attend_sm90.cuh` instead.
//
// A block takes one query and 16 or 32 heads, as the rows of its MMAs. Its eight warps divide the
// cache by columns, 64 latent and 8 rope each. A warp multiplies its slice of 16 tokens with the
// same slice of the queries, and later adds those tokens into the same slice of the weighted sums.
// So a value of the cache is loaded and split into halves by one warp only, and queries and sums
// stay in registers: in shared memory they would not fit a consumer card. The warps meet twice a
// step, to add up their partial scores and to share the softmax weights.
//
// Each step's MMAs start from zero and are added in f32, because tensor cores truncate their sums
// and a long chain would drift.
//
// No key may cost another its bits. Rope columns, where hosts put masks, use tf32, which needs no
// scale. The latent columns of a step share one, so a split with tokens that differ too much in
// size is taken again, a token at a time.
#pragma once

#include <type_traits>

#include "attention/latent_slice.cuh"
#include "attention/split_kv.cuh"

// Softmax weights are at most 1, and are scaled by this before they are split.
constexpr float kWeightFactor = 1 << HalfScale::kAmaxBits;
// Two halves keep 22 bits of a value that is this many powers of two below its scale.
constexpr uint32_t kMaxSpread = 16;
// The weighted sums follow the latent scale, and stay finite if it falls by no more than this.
constexpr uint32_t kMaxScaleFall = 86;
constexpr uint32_t kStepTokens = 16;
constexpr uint32_t kPrefetchTokens = 2 * kStepTokens;

// Stands in for the rows of a page outside the cache.
__device__ __align__(16) float zero_row[MAX_HEAD_WIDTH];

// Whether a cache's rows are aligned and made of whole slices, and how they are found.
enum RowLayout { kContiguousSlices, kPagedSlices, kAnyRows };

template <int Heads>
class AttendSliced {
    // Whether the sums of earlier splits fit shared memory. Otherwise they wait in local memory.
    static constexpr bool kSharedSums = Heads == 16;
    // MMA tiles of 16 heads. A lane holds every eighth head, from its quad's number on.
    static constexpr int kTiles = Heads / 16;
    static constexpr int kLaneHeads = Heads / 8;
    // MMA tiles of 8 columns in the weighted sums.
    static constexpr int kColumnTiles = kSliceLatent / 8;
    // In the softmax, a thread takes two tokens of one head.
    static constexpr int kHeadThreads = kStepTokens / 2;
    static constexpr int kSoftmaxThreads = Heads * kHeadThreads;

    struct Shared {
        // The softmax weights as A operands: high halves, then low ones.
        uint32_t weights[2][kTiles][kLanes][4];
        // The queries' rope columns, which would be in registers if there were room.
        float4 query_ropes[kTiles][ATTEND_THREADS];
        float2 scores[kAttendWarps][kSoftmaxThreads];
        // What undoes the scaling of each slice of the queries.
        float query_inverses[kAttendWarps][Heads];
        SoftmaxStats merged_stats[Heads];
        Blend blends[Heads];
        float kept[Heads];
    };

    // For each of a lane's heads, the sums of its splits so far.
    struct Merged {
        float4 heads[kLaneHeads][kColumnTiles / 2];
        // Puts neighbouring threads in different banks.
        float4 spare;
    };
    static_assert(sizeof(Merged) * ATTEND_THREADS ==
                  SLICED_SUMS_BYTES * kTiles + SUMS_PADDING_BYTES);

    struct Rows {
        const float* latent;
        const float* rope;
    };

  public:
    static DEVICE void run(const AttentionParams& p) {
        __shared__ __align__(16) Shared shared;
        extern __shared__ ParkedTokens parked[];
        const Work work(p, 0);
        if (p.pieces_per_row > 0 && work.any.end == 0) {
            return;
        }
        Merged local;
        Merged* merged =
            kSharedSums ? as<Merged>(parked + kAttendWarps) + threadIdx.x : in_local_memory(&local);
        AttendSliced block(p, work, shared, parked[threadIdx.x / kLanes], *merged);
        block.attend();
        if (p.pieces_per_row == 0) {
            block.store_rows();
        }
    }

  private:
    DEVICE AttendSliced(const AttentionParams& p, const Work& work, Shared& shared,
                        ParkedTokens& parked, Merged& merged)
        : p_(p), work_(work), shared_(shared), parked_(parked), merged_(merged) {
        if (p.pieces_per_row == 0) {
            each_pair_of_columns([&](int head, int pair) { merged_.heads[head][pair] = {}; });
            if (leads_head()) {
                shared_.merged_stats[softmax_head()] = initial_stats(p, work.head(softmax_head()));
            }
        }
    }

    DEVICE void attend() {
        const uint32_t end = work_.any.end;
        if (end == 0) {
            return;
        }
        // All rows have the same run. As the result of a reduction, it is known to be uniform.
        const uint32_t length = warp_max(work_.own.length);
        uint32_t split_end = warp_max(work_.own.split_end);
        uint32_t split = warp_max(work_.own.split);
        with_layout([&](auto layout) { load_tokens<layout.value>(work_.any.begin, split_end); });
        load_queries();
        choose_scale(true);
        for (uint32_t first = work_.any.begin; first < end; ++split) {
            bool uneven = false;
            with_layout([&](auto layout) {
                uneven = attend_split<layout.value, kStepTokens>(first, split_end, end);
            });
            if (__syncthreads_or(uneven)) {
                load_tokens<kAnyRows>(first, first + 1);
                choose_scale(true);
                attend_split<kAnyRows, 1>(first, split_end, end);
            }
            end_split(split);
            first = split_end;
            split_end = min(end, split_end + length);
        }
    }

    // Each layout has a loop of its own, so that the common one holds no branch.
    template <class Body>
    DEVICE void with_layout(Body body) const {
        const bool whole_slices =
            p_.cache.values.width % kSliceLatent == 0 && p_.cache.keys.width % kSliceRope == 0;
        if (!p_.cache.aligned || !whole_slices) {
            body(std::integral_constant<RowLayout, kAnyRows>{});
        } else if (p_.page_table != nullptr) {
            body(std::integral_constant<RowLayout, kPagedSlices>{});
        } else {
            body(std::integral_constant<RowLayout, kContiguousSlices>{});
        }
    }

    // Takes `Step` tokens at a time, and returns whether the lane met one too small for its scale.
    template <RowLayout Form, uint32_t Step>
    DEVICE bool attend_split(uint32_t first, uint32_t split_end, uint32_t end) {
        bool uneven = false;
        begin_split();
        for (uint32_t token = first; token < split_end; token += Step) {
            const uint32_t next = min(token + Step, split_end);
            uneven |= uneven_;
            score();
            __syncthreads();
            softmax(Step == 1 ? 1 : split_end - token);
            prefetch_tokens<Form>(token + kPrefetchTokens, end);
            // Any earlier, and the softmax's reads of shared memory would queue behind these.
            const uint32_t step_end = Step == 1 ? next + 1 : split_end;
            load_tokens<Form>(next, next == split_end ? end : step_end);
            __syncthreads();
            mix();
            choose_scale(next >= split_end);
        }
        return uneven;
    }

    static DEVICE uint32_t lane_head(int i) { return i * 8 + quad_id(); }
    static DEVICE uint32_t softmax_head() { return threadIdx.x / kHeadThreads; }
    static DEVICE bool leads_head() { return runs_softmax() && threadIdx.x % kHeadThreads == 0; }

    static DEVICE bool runs_softmax() {
        return kSoftmaxThreads == ATTEND_THREADS || threadIdx.x < kSoftmaxThreads;
    }

    DEVICE float& query_inverse(int i) const {
        return shared_.query_inverses[threadIdx.x / kLanes][lane_head(i)];
    }

    DEVICE void load_queries() {
        Slice rows[kLaneHeads];
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            const bool present = work_.has_row(lane_head(i));
            const float* rope = work_.q(lane_head(i));
            rows[i].load(rope + padded_to_vec4s(p_.cache.keys.width),
                         present ? p_.cache.values.width : 0, rope,
                         present ? p_.cache.keys.width : 0, p_.q_aligned);
        }
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
            HalfScale latent[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                latent[i] = latent[i].including(lanes_max<4>(rows[2 * tile + i].latent_amax()));
                if (quad_lane() == 0) {
                    query_inverse(2 * tile + i) = latent[i].inverse();
                }
            }
#pragma unroll
            for (int step = 0; step < 2 * kSliceBlocks; ++step) {
                const auto pair = [&](int i, int index) {
                    return rows[2 * tile + i].latent_pair(step / 2, step % 2 * 2 + index,
                                                          latent[i]);
                };
                queries_[tile][step] =
                    SplitVec4::of(pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1));
            }
            const float2 upper = rows[2 * tile].rope;
            const float2 lower = rows[2 * tile + 1].rope;
            shared_.query_ropes[tile][threadIdx.x] = {upper.x, lower.x, upper.y, lower.y};
        }
        __syncwarp();
    }

    // Without a rotary part, the latent row stands in for it.
    template <RowLayout Form>
    DEVICE Rows rows_of(uint32_t token) const {
        const auto rows = [&](Slot slot) {
            const auto& rope = p_.cache.keys.width > 0 ? p_.cache.keys : p_.cache.values;
            return Rows{as<float>(slot.head(p_.cache.values, 0)), as<float>(slot.head(rope, 0))};
        };
        if (Form == kContiguousSlices) {
            return rows({work_.sequence(), token});
        }
        const Slot slot = work_.checked(work_.look_up<true>(token));
        const Rows found = slot.exists() ? rows(slot) : Rows{zero_row, zero_row};
        __builtin_assume(__isGlobal(found.latent));
        __builtin_assume(__isGlobal(found.rope));
        return found;
    }

    // In decode, tokens come from DRAM, which is further than a step away. A thread asks for a
    // line.
    template <RowLayout Form>
    DEVICE void prefetch_tokens(uint32_t first, uint32_t end) const {
        constexpr int kTokenThreads = ATTEND_THREADS / kStepTokens;
        constexpr int kLineFloats = LINE_BYTES / sizeof(float);
        if (Form != kAnyRows && p_.pieces_per_row > 0 && first < end) {
            const Rows rows = rows_of<Form>(min(first + threadIdx.x / kTokenThreads, end - 1));
            const uint32_t col = threadIdx.x % kTokenThreads * kLineFloats;
            prefetch_line(rows.latent + (col < p_.cache.values.width ? col : 0));
            prefetch_line(rows.rope + (col < p_.cache.keys.width ? col : 0));
        }
    }

    // Tokens from `end` on are never read: the last one before it stands in, with a weight of zero.
    template <RowLayout Form>
    DEVICE void load_tokens(uint32_t first, uint32_t end) {
        const uint32_t latent = p_.cache.values.width;
        const uint32_t rope = p_.cache.keys.width;
        const Rows rows[2] = {rows_of<Form>(min(first + quad_id(), end - 1)),
                              rows_of<Form>(min(first + 8 + quad_id(), end - 1))};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (Form != kAnyRows) {
                tokens_[half].load_aligned(rows[half].latent, latent, rows[half].rope, rope);
            } else {
                tokens_[half].load(rows[half].latent, latent, rows[half].rope, rope, false);
            }
        }
    }

    // For the loaded tokens.
    DEVICE void choose_scale(bool starts_split) {
        const uint32_t first = __float_as_uint(tokens_[0].latent_amax());
        const uint32_t second = __float_as_uint(tokens_[1].latent_amax());
        const HalfScale own = HalfScale{}.including(__uint_as_float(warp_max(max(first, second))));
        widest_ = starts_split ? own.exponent : max(widest_, own.exponent);
        latent_scale_ = {max(own.exponent + kMaxScaleFall, widest_) - kMaxScaleFall};
        // Zeros need no bits: subtracting one makes them the largest.
        const uint32_t smallest = min(first - 1, second - 1) >> HalfScale::kMantissaBits;
        uneven_ = smallest + kMaxSpread < own.exponent;
    }

    DEVICE void begin_split() {
        stats_ = SoftmaxStats::empty();
        sums_scale_ = latent_scale_;
#pragma unroll
        for (int i = 0; i < kLaneHeads * kColumnTiles; ++i) {
            sums_[i / kColumnTiles][i % kColumnTiles] = {};
        }
    }

    // Splits the loaded tokens, parks them, and leaves this warp's partial scores in shared memory.
    DEVICE void score() {
        float latent[kTiles][2][4] = {};
        __syncwarp();
#pragma unroll
        for (int block = 0; block < kSliceBlocks; ++block) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const auto pair = [&](int i) {
                    return tokens_[half].latent_pair(block, i, latent_scale_);
                };
                const SplitVec4 keys = SplitVec4::of(pair(0), pair(1), pair(2), pair(3));
                parked_.store(block, half, keys);
#pragma unroll
                for (int tile = 0; tile < kTiles; ++tile) {
                    const SplitVec4* queries = &queries_[tile][2 * block];
                    split_mma(latent[tile][half], queries[0],
                              {keys.high.x, keys.high.y, keys.low.x, keys.low.y});
                    split_mma(latent[tile][half], queries[1],
                              {keys.high.z, keys.high.w, keys.low.z, keys.low.w});
                }
            }
        }
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
            float rope[2][4] = {};
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                split_mma_tf32(rope[half], shared_.query_ropes[tile][threadIdx.x],
                               tokens_[half].rope);
            }
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const float factor = query_inverse(2 * tile + row) * latent_scale_.inverse();
                const auto sum = [&](int half, int token) {
                    return fmaf(latent[tile][half][2 * row + token], factor,
                                rope[half][2 * row + token]);
                };
                const uint32_t thread = lane_head(2 * tile + row) * kHeadThreads + quad_lane() * 2;
                *as<float4>(&shared_.scores[threadIdx.x / kLanes][thread]) = {sum(0, 0), sum(0, 1),
                                                                              sum(1, 0), sum(1, 1)};
            }
        }
    }

    // Of the step's tokens, only the first `remaining` count.
    DEVICE void softmax(uint32_t remaining) {
        if (!runs_softmax()) {
            return;
        }
        const auto scores = [&](int warp) {
            const float2 first = shared_.scores[warp][threadIdx.x];
            const float2 second = shared_.scores[warp + 1][threadIdx.x];
            return float2{first.x + second.x, first.y + second.y};
        };
        static_assert(kAttendWarps == 8);
        const float2 sum = {(scores(0).x + scores(2).x) + (scores(4).x + scores(6).x),
                            (scores(0).y + scores(2).y) + (scores(4).y + scores(6).y)};
        const uint32_t head = softmax_head();
        const uint32_t half = threadIdx.x % 2;
        const uint32_t pair = threadIdx.x % kHeadThreads / 2;
        const uint32_t token = half * 8 + pair * 2;
        float2 scaled = {__fmul_rn(sum.x, p_.scale), __fmul_rn(sum.y, p_.scale)};
        if (p_.soft_cap > 0.0f) {
            scaled = {soft_capped(p_, scaled.x), soft_capped(p_, scaled.y)};
        }
        const float first = token < remaining ? scaled.x : -INFINITY;
        const float second = token + 1 < remaining ? scaled.y : -INFINITY;
        const float largest = fmaxf(stats_.largest, lanes_max<kHeadThreads>(fmaxf(first, second)));
        const float kept = power_of_two(stats_.largest - largest);
        const float2 weights = {power_of_two(first - largest), power_of_two(second - largest)};
        // Each thread totals its own tokens until the split ends.
        stats_ = {largest, fmaf(stats_.total, kept, weights.x + weights.y)};
        const SplitPair split(weights.x, weights.y, kWeightFactor);
        const uint32_t lane = head % 8 * 4 + pair;
        const uint32_t fragment = half * 2 + head / 8 % 2;
        shared_.weights[0][head / 16][lane][fragment] = split.high;
        shared_.weights[1][head / 16][lane][fragment] = split.low;
        if (leads_head()) {
            shared_.kept[head] = kept;
        }
    }

    // Adds the parked tokens, times their weights, to the sums.
    DEVICE void mix() {
        const float rescale = sums_scale_.inverse() * latent_scale_.factor();
        sums_scale_ = latent_scale_;
        SplitVec4 weights[kTiles];
        float kept[kLaneHeads];
#pragma unroll
        for (int i = 0; i < kLaneHeads; ++i) {
            weights[i / 2].high = *as<uint4>(shared_.weights[0][i / 2][lane_id()]);
            weights[i / 2].low = *as<uint4>(shared_.weights[1][i / 2][lane_id()]);
            kept[i] = shared_.kept[lane_head(i)] * rescale;
        }
#pragma unroll
        for (int column = 0; column < kColumnTiles; ++column) {
            const uint4 values = parked_.load(column);
#pragma unroll
            for (int tile = 0; tile < kTiles; ++tile) {
                float c[4] = {};
                split_mma(c, weights[tile], values);
#pragma unroll
                for (int row = 0; row < 2; ++row) {
                    float2& sum = sums_[2 * tile + row][column];
                    sum.x = fmaf(sum.x, kept[2 * tile + row], c[2 * row]);
                    sum.y = fmaf(sum.y, kept[2 * tile + row], c[2 * row + 1]);
                }
            }
        }
    }

    // Leaves the split as a piece, or merges it into those before it.
    DEVICE void end_split(uint32_t split) {
        const bool merges = p_.pieces_per_row == 0;
        if (runs_softmax()) {
            stats_.total = lanes_sum<kHeadThreads>(stats_.total);
        }
        if (leads_head() && merges) {
            shared_.blends[softmax_head()] = shared_.merged_stats[softmax_head()].merge(stats_);
        } else if (leads_head() && work_.has_row(softmax_head())) {
            piece_stats(p_, work_.output_row(softmax_head()), split) = stats_;
        }
        const float factor = sums_scale_.inverse() / kWeightFactor;
        const auto unscaled = [&](int head, int pair) {
            const float2 front = sums_[head][2 * pair];
            const float2 back = sums_[head][2 * pair + 1];
            return each_of({front.x, front.y, back.x, back.y},
                           [&](float sum) { return __fmul_rn(sum, factor); });
        };
        if (merges) {
            __syncthreads();
            each_pair_of_columns([&](int head, int pair) {
                float4& merged = merged_.heads[head][pair];
                merged = zip_vec4(merged, unscaled(head, pair), shared_.blends[lane_head(head)]);
            });
            return;
        }
#pragma unroll
        for (int head = 0; head < kLaneHeads; ++head) {
            float* piece = piece_sums(p_, work_.output_row(lane_head(head)), split, lane_col());
            store_head(piece, head, [&](int pair) { return unscaled(head, pair); });
        }
    }

    DEVICE void store_rows() const {
        __syncthreads();
#pragma unroll 1
        for (int head = 0; head < kLaneHeads; ++head) {
            const float factor = normalizer(shared_.merged_stats[lane_head(head)]);
            float* row = p_.output + work_.output_row(lane_head(head)) * p_.output_width;
            store_head(row + lane_col(), head, [&](int pair) {
                return each_of(merged_.heads[head][pair], [&](float sum) { return sum * factor; });
            });
        }
    }

    // The first of the lane's two columns in the first tile of the sums.
    static DEVICE uint32_t lane_col() { return slice_start() + quad_lane() * 2; }

    // `target` is at `lane_col`, and `sums_of` gives the lane's columns of two tiles.
    template <class Sums>
    DEVICE void store_head(float* target, int head, Sums sums_of) const {
        const int32_t left = (work_.has_row(lane_head(head)) ? p_.output_width : 0) - lane_col();
#pragma unroll
        for (int pair = 0; pair < kColumnTiles / 2; ++pair) {
            const float4 sums = sums_of(pair);
            if (16 * pair < left) {
                *as<float2>(target + 16 * pair) = {sums.x, sums.y};
            }
            if (16 * pair + 8 < left) {
                *as<float2>(target + 16 * pair + 8) = {sums.z, sums.w};
            }
        }
    }

    template <class Body>
    static DEVICE void each_pair_of_columns(Body body) {
#pragma unroll
        for (int i = 0; i < kLaneHeads * kColumnTiles / 2; ++i) {
            body(i / (kColumnTiles / 2), i % (kColumnTiles / 2));
        }
    }

    const AttentionParams& p_;
    const Work& work_;
    Shared& shared_;
    ParkedTokens& parked_;
    Merged& merged_;

    // A operands, for each tile of heads and each 16 latent columns.
    SplitVec4 queries_[kTiles][2 * kSliceBlocks];
    // Tokens 0 to 7 and 8 to 15 of the step to be scored next, and their scale.
    Slice tokens_[2];
    HalfScale latent_scale_;
    // Whether the lane has a token that is too small for that scale.
    bool uneven_;
    // The largest exponent of a scale in this split.
    uint32_t widest_ = 0;
    // The current split's weighted sums, times the factors of this scale and of the weights.
    float2 sums_[kLaneHeads][kColumnTiles];
    HalfScale sums_scale_;
    // The current split's, in the softmax threads.
    SoftmaxStats stats_;
};

KERNEL(attend_sliced_16, AttentionParams, ATTEND_THREADS,
       SLICED_SHARED_BYTES + SLICED_SUMS_BYTES + SUMS_PADDING_BYTES, 1, AttendSliced<16>::run)
KERNEL(attend_sliced_32, AttentionParams, ATTEND_THREADS, SLICED_SHARED_BYTES, 1,
       AttendSliced<32>::run)

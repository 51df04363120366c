// Attention in f32 with online softmax and split-KV, for any GPU and any width.
//
// A warp takes 4 rows and 8 tokens at a time, with its lanes across the columns. That makes 32
// scores, and one transposing reduction leaves each in its own lane for the softmax. The cache goes
// straight to registers and nothing waits at a barrier. A block's warps have the same tokens, which
// they share through L1. Values wider than a warp's registers take several blocks.
#pragma once

#include "attention/split_kv.cuh"

template <class Element, int Width>
class AttendSimt {
    static constexpr int kRows = SIMT_WARP_ROWS;
    static constexpr int kTokens = kLanes / kRows;
    // The columns that a warp loads at once.
    static constexpr int kRoundCols = 4 * kLanes;
    static constexpr int kRounds = Width / kRoundCols;

  public:
    static DEVICE void run(const AttentionParams& p) {
        const Work work(p, block_row(own_row()));
        if (__any_sync(kAllLanes, work.has_row(block_row(0)))) {
            AttendSimt(p, work).attend();
        }
    }

  private:
    DEVICE AttendSimt(const AttentionParams& p, const Work& work)
        : p_(p),
          work_(work),
          run_(work.own),
          merged_stats_(initial_stats(p, work.head(block_row(own_row())))) {}

    static DEVICE uint32_t block_row(int row) { return threadIdx.x / kLanes * kRows + row; }
    // The row whose softmax this lane helps with.
    static DEVICE uint32_t own_row() { return lane_id() / kTokens; }

    template <class T>
    static DEVICE T of_row(T value, int row) {
        return __shfl_sync(kAllLanes, value, row * kTokens);
    }

    DEVICE uint32_t value_col(int round) const {
        return work_.value_block * Width + round * kRoundCols + 4 * lane_id();
    }

    DEVICE void attend() {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            queries_[row] = work_.has_row(block_row(row)) ? work_.q(block_row(row)) : nullptr;
        }
        const Tokens seen = Tokens{run_.begin, run_.end}.across_warp();
        for (uint32_t first = seen.begin / kTokens * kTokens; first < seen.end; first += kTokens) {
            const uint32_t token = first + lane_id() % kTokens;
            const Slot slot = work_.checked(work_.look_up<true>(token));
            prefetch_value(slot);
            mix(score(slot), run_.sees(token), slot);
            end_splits(first + kTokens);
        }
        if (p_.pieces_per_row == 0) {
            store_rows();
        }
    }

    // So that the values are on their way while the keys are scored. A lane asks for one line.
    DEVICE void prefetch_value(Slot slot) const {
        const uint32_t offset = own_row() * LINE_BYTES;
        const uint32_t bytes = p_.cache.values.width * sizeof(typename Element::Bits);
        if (p_.pieces_per_row > 0 && slot.exists() && offset < bytes) {
            prefetch_line(slot.head(p_.cache.values, work_.kv_head) + offset);
        }
    }

    // Four columns of each token. Lane `i` has the slot of token `i`.
    DEVICE void load(float4 (&vec4s)[kTokens], const CacheArrayParams& array, Slot slot,
                     uint32_t col) const {
        using Vec4 = typename Element::Vec4;
        Vec4 raw[kTokens] = {};
        const Slot first = {__shfl_sync(kAllLanes, slot.page, 0), slot.token - lane_id() % kTokens};
        if (p_.cache.aligned && __all_sync(kAllLanes, slot.exists() && slot.page == first.page &&
                                                          slot.token >= lane_id() % kTokens)) {
            // All are in one page.
            const uint8_t* head = first.head(array, work_.kv_head);
#pragma unroll
            for (int i = 0; i < kTokens && col < array.width; ++i) {
                raw[i] = as<Vec4>(head + i * array.token_stride)[col / 4];
            }
        } else {
            const uint8_t* own = slot.exists() ? slot.head(array, work_.kv_head) : nullptr;
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                const uint8_t* head = pointer_of_lane(own, i);
                raw[i] = gather_vec4<Element>(head, col, head ? array.width : 0);
            }
        }
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
            vec4s[i] = Element::widen(raw[i]);
        }
    }

    DEVICE void add_products(float (&sums)[kLanes], const CacheArrayParams& array, Slot slot,
                             uint32_t q_offset) const {
#pragma unroll 1
        for (uint32_t first = 0; first < array.width; first += kRoundCols) {
            const uint32_t col = first + 4 * lane_id();
            float4 keys[kTokens];
            load(keys, array, slot, col);
            float4 queries[kRows];
            load_vec4s(queries, p_.q_aligned, [&](int row) {
                return Vec4Place{queries_[row] + q_offset, col, queries_[row] ? array.width : 0};
            });
#pragma unroll
            for (int i = 0; i < kLanes; ++i) {
                sums[i] = add_dot(sums[i], queries[i / kTokens], keys[i % kTokens]);
            }
        }
    }

    // Lane `i` gets the sum over all lanes of `values[i]`. Each step halves the values that are
    // left.
    template <int Count>
    static DEVICE float transposing_sum(const float (&values)[Count]) {
        if constexpr (Count == 1) {
            return values[0];
        } else {
            constexpr int kHalf = Count / 2;
            const bool upper = lane_id() & kHalf;
            float kept[kHalf];
#pragma unroll
            for (int i = 0; i < kHalf; ++i) {
                const float sent = upper ? values[i] : values[kHalf + i];
                kept[i] = upper ? values[kHalf + i] : values[i];
                kept[i] += __shfl_xor_sync(kAllLanes, sent, kHalf);
            }
            return transposing_sum(kept);
        }
    }

    // Of the lane's own row and token.
    DEVICE float score(Slot slot) const {
        float sums[kLanes] = {};
#pragma unroll 1
        for (uint32_t latent = 0; latent <= p_.absorbed; ++latent) {
            add_products(sums, latent ? p_.cache.values : p_.cache.keys, slot,
                         latent * padded_to_vec4s(p_.cache.keys.width));
        }
        const float scaled = __fmul_rn(transposing_sum(sums), p_.scale);
        return p_.soft_cap > 0.0f ? soft_capped(p_, scaled) : scaled;
    }

    DEVICE void mix(float score, bool sees, Slot slot) {
        score = sees ? score : -INFINITY;
        const float largest = fmaxf(stats_.largest, lanes_max<kTokens>(score));
        const float own_kept = power_of_two(stats_.largest - largest);
        const float own_weight = power_of_two(score - largest);
        stats_ = {largest, fmaf(stats_.total, own_kept, own_weight)};
        const uint32_t seen = __ballot_sync(kAllLanes, sees);
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            if (round > 0 &&
                work_.value_block * Width + round * kRoundCols >= p_.cache.values.width) {
                break;
            }
            float4 values[kTokens];
            load(values, p_.cache.values, slot, value_col(round));
#pragma unroll
            for (int row = 0; row < kRows; ++row) {
                float4 added = {};
#pragma unroll
                for (int i = row * kTokens; i < (row + 1) * kTokens; ++i) {
                    const float weight = __shfl_sync(kAllLanes, own_weight, i);
                    // A weight of zero would still let another token's NaN through.
                    if (seen >> i & 1) {
                        add_scaled(added, values[i % kTokens], weight);
                    }
                }
                add_scaled(added, sums_[row][round], of_row(own_kept, row));
                sums_[row][round] = added;
            }
        }
    }

    // Sets aside the split of each row that has one ending by `token`, and starts the next.
    DEVICE void end_splits(uint32_t token) {
        const bool ends = run_.split_end <= token;
        if (!__any_sync(kAllLanes, ends)) {
            return;
        }
        const SoftmaxStats stats = {stats_.largest, lanes_sum<kTokens>(stats_.total)};
        const uint32_t split = run_.split;
        Blend blend = {};
        if (ends) {
            blend = merged_stats_.merge(stats);
            if (p_.pieces_per_row > 0 && work_.value_block == 0 && lane_id() % kTokens == 0) {
                piece_stats(p_, work_.output_row(block_row(own_row())), split) = stats;
            }
            run_.next_split();
            stats_ = SoftmaxStats::empty();
        }
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            if (of_row(ends, row)) {
                const Blend row_blend = {of_row(blend.kept, row), of_row(blend.added, row)};
                set_sums_aside(row, of_row(split, row), row_blend);
            }
        }
    }

    DEVICE void set_sums_aside(int row, uint32_t split, Blend blend) {
        const uint64_t output_row = work_.output_row(block_row(row));
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            if (p_.pieces_per_row == 0) {
                merged_[row][round] = zip_vec4(merged_[row][round], sums_[row][round], blend);
            } else if (value_col(round) < p_.cache.values.width) {
                *as<float4>(piece_sums(p_, output_row, split, value_col(round))) =
                    sums_[row][round];
            }
            sums_[row][round] = {};
        }
    }

    DEVICE void store_rows() const {
        const uint32_t width = p_.output_width;
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            const float factor = of_row(normalizer(merged_stats_), row);
            const uint32_t cols = work_.has_row(block_row(row)) ? width : 0;
            float* target = p_.output + work_.output_row(block_row(row)) * width;
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                store_vec4(target, value_col(round), cols,
                           each_of(merged_[row][round], [&](float sum) { return sum * factor; }));
            }
        }
    }

    const AttentionParams& p_;
    const Work& work_;
    // NULL for a row that the block does not have.
    const float* queries_[kRows];
    // Of the lane's own row. Each lane keeps its own part of a split's total.
    Run run_;
    SoftmaxStats merged_stats_;
    SoftmaxStats stats_ = SoftmaxStats::empty();
    // The current split's sums, and those of the splits before it.
    float4 sums_[kRows][kRounds] = {};
    float4 merged_[kRows][kRounds] = {};
};

KERNEL(attend_simt_f32_128, AttentionParams, SIMT_THREADS, 0, 3,
       AttendSimt<F32Element, ATTEND_WARP_COLS>::run)
KERNEL(attend_simt_f32_512, AttentionParams, SIMT_THREADS, 0, 2,
       AttendSimt<F32Element, MAX_HEAD_WIDTH>::run)
KERNEL(attend_simt_f16_128, AttentionParams, SIMT_THREADS, 0, 3,
       AttendSimt<F16Element, ATTEND_WARP_COLS>::run)
KERNEL(attend_simt_f16_512, AttentionParams, SIMT_THREADS, 0, 2,
       AttendSimt<F16Element, MAX_HEAD_WIDTH>::run)
KERNEL(attend_simt_bf16_128, AttentionParams, SIMT_THREADS, 0, 3,
       AttendSimt<Bf16Element, ATTEND_WARP_COLS>::run)
KERNEL(attend_simt_bf16_512, AttentionParams, SIMT_THREADS, 0, 2,
       AttendSimt<Bf16Element, MAX_HEAD_WIDTH>::run)

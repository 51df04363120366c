// Split-KV: which tokens a query sees, how they are cut into splits, and how blocks share them.
//
// The queries of all heads that use one key head are the rows of one problem, ordered by position,
// so those heads share each read of the cache. In absorbed attention that is every head.
//
// A split is the visible tokens between two multiples of a length that follows from their count
// alone. Each split starts a fresh softmax, and splits are merged in order by one arithmetic. In a
// prompt, a block takes all splits of its rows and merges them as it goes. In decode, a block takes
// a run of them and leaves each in scratch as a piece, for `merge.cuh`. Tokens that a row does not
// see change nothing in it. So a query has the same bits alone and in any batch.
//
// Lengths, query starts and pages are read here, on the device. The grid covers the most that they
// could ask for, and a block with nothing to do leaves.
#pragma once

#include "arch/memory.cuh"
#include "attention/kv_view.cuh"
#include "common/alarm.cuh"
#include "common/online_softmax.cuh"

constexpr float kLog2E = 1.44269504f;
constexpr uint32_t kNever = UINT32_MAX;

// Reads past L1, so that a look before `pdl_wait` leaves no stale line behind.
DEVICE int32_t read_index(const int32_t* array, uint64_t index) {
    return static_cast<const volatile int32_t*>(array)[index];
}

// The queries after those of the last sequence form one more, which has no tokens.
struct Sequence {
    uint32_t index;
    // Among the queries of the whole call.
    uint32_t start;
    uint32_t queries;
    int32_t given_length;

    Sequence() = default;

    DEVICE Sequence(const AttentionParams& p, uint32_t sequence) : index(sequence) {
        start = start_of(p, index);
        queries = max(start, start_of(p, index + 1)) - start;
        given_length = read_length(p);
    }

    DEVICE int32_t read_length(const AttentionParams& p) const {
        if (index >= p.sequences) {
            return 0;
        }
        return p.lengths ? read_index(p.lengths, index) : p.tokens;
    }

    static DEVICE uint32_t start_of(const AttentionParams& p, uint32_t index) {
        if (p.query_starts == nullptr || index == 0) {
            return index * p.sequence_queries.value;
        }
        const uint32_t start = index > p.sequences ? kNever : read_index(p.query_starts, index);
        return min(start, p.all_queries);
    }

    // The last sequence whose `key`, which must not decrease, is at most `target`.
    template <class Key>
    static DEVICE uint32_t search(const AttentionParams& p, uint32_t target, Key key) {
        uint32_t low = 0;
#pragma unroll 1
        for (uint32_t count = p.sequences + 1; count > 1; count -= count / 2) {
            low += key(low + count / 2) <= target ? count / 2 : 0;
        }
        return low;
    }

    static DEVICE Sequence of_query(const AttentionParams& p, uint32_t query) {
        if (p.query_starts == nullptr) {
            return {p, query / p.sequence_queries};
        }
        return {p, search(p, query, [&](uint32_t index) { return start_of(p, index); })};
    }

    // Zero in place of a bad one.
    DEVICE uint32_t length(const AttentionParams& p) const {
        const uint32_t least = p.causal || p.window > 0 ? queries : 0;
        const uint32_t length = given_length;
        return least <= length && length <= p.tokens ? length : 0;
    }
};

// The tokens that one query sees.
struct Splits {
    uint32_t begin = 0;
    uint32_t end;
    uint32_t length;
    // The multiple of `length` at or before `begin`, and the splits from there to `end`.
    uint32_t origin = 0;
    uint32_t count;

    // `query` counts through the whole call.
    DEVICE Splits(const AttentionParams& p, const Sequence& sequence, uint32_t query) {
        const uint32_t later = sequence.start + sequence.queries - 1 - query;
        end = later < sequence.queries ? sequence.length(p) : 0;
        if (end > 0 && (p.causal || p.window > 0)) {
            const uint32_t after_own = end - later;
            end = p.causal ? after_own : min(end, after_own + p.window - 1);
            begin = p.window > 0 ? after_own - min(after_own, p.window) : 0;
        }
        const uint32_t steps = max(1, ceil_div(end - begin, SPLIT_STEP_TOKENS));
        const uint32_t least = min(p.usual_split_steps, ceil_div(steps, p.short_splits));
        length = max(least, ceil_div(steps, p.max_splits)) * SPLIT_STEP_TOKENS;
        if (begin > 0) {
            origin = begin - begin % length;
        }
        count = ceil_div(end - origin, length);
    }

    DEVICE uint32_t count_in_launch(const AttentionParams& p) const {
        return max(p.first_split, min(count, p.last_split)) - p.first_split;
    }
};

// The splits of one row that a block takes, and its progress through them.
struct Run {
    uint32_t begin = kNever;
    uint32_t end = 0;
    uint32_t split_end = kNever;
    uint32_t length = 0;
    // Among those of the launch.
    uint32_t split = 0;

    Run() = default;

    DEVICE Run(const AttentionParams& p, const Splits& splits, uint32_t run) {
        const uint32_t count = splits.count_in_launch(p);
        const uint32_t share = ceil_div(count, p.runs);
        split = run * share;
        length = splits.length;
        if (split < count) {
            const uint32_t origin = splits.origin + p.first_split * length;
            begin = max(splits.begin, origin + split * length);
            end = min(splits.end, origin + min(count, split + share) * length);
            split_end = min(end, origin + (split + 1) * length);
        }
    }

    DEVICE Run of_lane(uint32_t lane) const {
        Run run;
        run.begin = __shfl_sync(kAllLanes, begin, lane);
        run.end = __shfl_sync(kAllLanes, end, lane);
        run.split_end = __shfl_sync(kAllLanes, split_end, lane);
        run.length = __shfl_sync(kAllLanes, length, lane);
        run.split = __shfl_sync(kAllLanes, split, lane);
        return run;
    }

    DEVICE bool sees(uint32_t token) const { return begin <= token && token < end; }

    DEVICE void next_split() {
        split += 1;
        split_end = split_end == end ? kNever : min(end, split_end + length);
    }
};

// A range of tokens, empty unless `begin < end`.
struct Tokens {
    uint32_t begin = kNever;
    uint32_t end = 0;

    DEVICE Tokens including(uint32_t first, uint32_t last) const {
        return {min(begin, first), max(end, last)};
    }

    DEVICE bool covers(uint32_t first, uint32_t count) const {
        return begin <= first && first + count <= end;
    }

    DEVICE Tokens across_warp() const { return {~warp_max(~begin), warp_max(end)}; }
};

// One block's share: some rows of one sequence and key head, and a run of their splits. The rows
// that see most start first.
class Work {
    struct NoLoads {
        DEVICE void operator()(const Work&) const {}
    };

  public:
    uint32_t kv_head;
    // Which of the SIMT kernel's blocks for the same rows this is.
    uint32_t value_block;
    // What any of the rows sees, and what all of them see.
    Tokens any;
    Tokens all;

    // The run of the row that this thread asked for.
    Run own;
    // In a kernel with tiles, `look_up` of the lane's token in the first.
    Slot first_slot;

    // How every attend kernel starts. The share is worked out while the kernel before still runs,
    // and again only if that may have changed it. The next kernel starts after the wait, so the
    // merge may read lengths at once. `start_loads` gets the work whenever its rows are known and
    // the wait is over.
    template <class StartLoads = NoLoads>
    DEVICE Work(const AttentionParams& p, uint32_t own_row, uint32_t tile_tokens = 0,
                StartLoads start_loads = {})
        : p_(p) {
        const uint32_t per_head = blockIdx.x / p.cache.heads;
        kv_head = blockIdx.x % p.cache.heads;
        value_block = per_head % p.value_blocks;
        run_ = per_head / p.value_blocks / p.row_blocks;
        const uint32_t row_block =
            p.row_blocks.value - 1 - per_head / p.value_blocks % p.row_blocks;
#pragma unroll 1
        for (bool waited = false;; waited = true) {
            find_rows(row_block);
            find_tokens(own_row);
            if (!waited) {
                prefetch();
                pdl_wait();
                pdl_trigger();
            }
            // These loads are in flight together.
            const int32_t length = sequence_.read_length(p);
            start_loads(*this);
            if (tile_tokens > 0) {
                first_slot =
                    look_up(any.begin / tile_tokens * tile_tokens + lane_id() % tile_tokens);
            }
            const bool same = !p.query_starts && length == sequence_.given_length;
            if (waited || __all_sync(kAllLanes, same)) {
                break;
            }
        }
        report_bad_batch();
    }

    DEVICE uint32_t sequence() const { return sequence_.index; }
    DEVICE bool has_row(uint32_t row) const { return row < rows_; }
    DEVICE bool has_several_queries() const {
        return first_row_ % p_.query_rows + rows_ > p_.query_rows.value;
    }
    DEVICE uint32_t head(uint32_t row) const {
        return kv_head * p_.group + min((first_row_ + row) % p_.query_rows, p_.group - 1);
    }

    DEVICE const float* q(uint32_t row) const {
        return p_.q + query(row) * p_.q_token_stride + head(row) * p_.q_head_stride;
    }

    // Its number among the rows of the launch's output.
    DEVICE uint64_t output_row(uint32_t row) const {
        return query(row) * p_.cache.heads.value * p_.group + head(row);
    }

    // The page as the table gives it. A token that no row sees has none, and is not looked up.
    // `Cached` may use L1, and is for after the constructor.
    template <bool Cached = false>
    DEVICE Slot look_up(uint32_t token) const {
        if (token < any.begin || token >= any.end) {
            return {Slot::kNoPage, kNever};
        }
        if (p_.page_table == nullptr) {
            return {sequence_.index, token};
        }
        const uint64_t entry = sequence_.index * p_.table_stride + token / p_.cache.page_tokens;
        const uint32_t page = Cached ? p_.page_table[entry] : read_index(p_.page_table, entry);
        return {page, token % p_.cache.page_tokens};
    }

    // Reports a page outside the cache. Its tokens then read as zeros.
    DEVICE Slot checked(Slot slot) const {
        if (slot.token != kNever && slot.page >= p_.cache.pages) {
            raise_alarm(p_.bad_page, slot.page);
            slot.page = Slot::kNoPage;
        }
        return slot;
    }

  private:
    DEVICE void report_bad_batch() const {
        const bool bad_length = sequence_.length(p_) != sequence_.given_length;
        if (bad_length && rows_ > 0 && run_ == 0 && threadIdx.x == 0) {
            raise_alarm(p_.bad_length, sequence_.given_length);
        }
        if (p_.query_starts == nullptr || blockIdx.x > 0) {
            return;
        }
#pragma unroll 1
        for (uint32_t index = threadIdx.x; index <= p_.sequences; index += blockDim.x) {
            const int32_t start = p_.query_starts[index];
            const bool in_order = index == 0 ? start == 0 : start >= p_.query_starts[index - 1];
            if (!in_order || static_cast<uint32_t>(start) > p_.all_queries) {
                raise_alarm(p_.bad_start, start);
            }
        }
    }

    // Asks L2 for the block's first tokens. That is only a hint, so it may follow lengths and pages
    // that an earlier kernel has yet to write.
    DEVICE void prefetch() const {
        const uint32_t element_bytes =
            p_.cache.element == CACHE_F32 ? sizeof(float) : sizeof(uint16_t);
        const uint32_t end = min(any.end, any.begin + p_.prefetch_tokens);
#pragma unroll 1
        for (uint32_t offset = threadIdx.x; any.begin < end && offset < end - any.begin;
             offset += blockDim.x) {
            const Slot slot = look_up(any.begin + offset);
            if (slot.page < p_.cache.pages) {
                prefetch_head(slot, p_.cache.keys, element_bytes);
                prefetch_head(slot, p_.cache.values, element_bytes);
            }
        }
    }

    // The first of the launch's rows that belongs to this query of the call, or to a later one.
    DEVICE uint32_t row_at(uint32_t query) const {
        return min(query - min(query, p_.first_query), p_.queries) * p_.query_rows.value;
    }

    // With query starts, each sequence has one block more than the whole ones that its rows fill.
    // So its first block follows from its start, and no prefix sum is needed.
    DEVICE uint32_t first_block(uint32_t index) const {
        return row_at(Sequence::start_of(p_, index)) / p_.block_rows + index;
    }

    DEVICE void find_rows(uint32_t row_block) {
        uint32_t index = p_.first_query / p_.sequence_queries + row_block / p_.sequence_blocks;
        uint32_t earlier_blocks = row_block % p_.sequence_blocks;
        if (p_.query_starts != nullptr) {
            index = Sequence::search(p_, row_block, [&](uint32_t at) { return first_block(at); });
            earlier_blocks = row_block - first_block(index);
        }
        sequence_ = {p_, index};
        const uint32_t end = row_at(sequence_.start + sequence_.queries);
        first_row_ = min(end, row_at(sequence_.start) + earlier_blocks * p_.block_rows.value);
        rows_ = min(p_.block_rows.value, end - first_row_);
        if (p_.query_rows.value > p_.group) {
            rows_ = min(rows_, p_.group - first_row_ % p_.query_rows);
        }
    }

    DEVICE uint32_t query(uint32_t row) const { return (first_row_ + row) / p_.query_rows; }
    DEVICE Run run_at(uint32_t query) const {
        return {p_, Splits(p_, sequence_, p_.first_query + query), run_};
    }

    DEVICE void find_tokens(uint32_t own_row) {
        own = has_row(own_row) ? run_at(query(own_row)) : Run{};
        any = {};
        // The same reduction gives the intersection, from complements.
        Tokens complement;
        const uint32_t end = rows_ > 0 ? query(rows_ - 1) + 1 : 0;
#pragma unroll 1
        for (uint32_t index = query(0) + lane_id(); index < end; index += kLanes) {
            const Run run = run_at(index);
            any = any.including(run.begin, run.end);
            complement = complement.including(~run.begin, ~run.end);
        }
        any = any.across_warp();
        complement = complement.across_warp();
        all = {~complement.begin, ~complement.end};
    }

    DEVICE void prefetch_head(Slot slot, const CacheArrayParams& array,
                              uint32_t element_bytes) const {
        const uint8_t* head = slot.head(array, kv_head);
#pragma unroll 1
        for (uint32_t offset = 0; offset < array.width * element_bytes; offset += LINE_BYTES) {
            prefetch_line(head + offset);
        }
    }

    const AttentionParams& p_;
    Sequence sequence_;
    uint32_t run_;
    // Among the launch's rows for one key head.
    uint32_t first_row_;
    uint32_t rows_;
};

// For sums that are used once a split, and fit neither the registers nor a consumer card's shared
// memory. An offset that is always 0, unknown to the compiler, keeps a variable in local memory.
template <class T>
DEVICE T* in_local_memory(T* variable) {
    variable += blockIdx.y;
    asm volatile("" : "+l"(variable));
    __builtin_assume(__isLocal(variable));
    return variable;
}

// From a dot product times `p.scale` to a score in bits.
DEVICE float soft_capped(const AttentionParams& p, float score) {
    return __fmul_rn(tanhf(score), p.soft_cap);
}

// What a row's first split is merged into. A sink is a token with a value of zeros.
DEVICE SoftmaxStats initial_stats(const AttentionParams& p, uint32_t head) {
    SoftmaxStats stats = SoftmaxStats::empty();
    if (p.sinks != nullptr) {
        stats.merge({__fmul_rn(p.sinks[head], kLog2E), 1.0f});
    }
    return stats;
}

// The factor from merged sums to the output. A query that sees nothing gets zeros.
DEVICE float normalizer(SoftmaxStats stats) {
    return stats.total == 0.0f ? 0.0f : 1.0f / stats.total;
}

DEVICE uint32_t padded_to_vec4s(uint32_t width) { return ceil_div(width, 4) * 4; }

DEVICE SoftmaxStats& piece_stats(const AttentionParams& p, uint64_t output_row, uint32_t split) {
    return SoftmaxStats::of(p.pieces, output_row * p.pieces_per_row + split);
}

// A row's sums lie in blocks of `PIECE_COLS` columns, each with all of its pieces in a run.
DEVICE float* piece_sums(const AttentionParams& p, uint64_t output_row, uint32_t split,
                         uint32_t col) {
    const uint64_t block = output_row * ceil_div(p.output_width, PIECE_COLS) + col / PIECE_COLS;
    return p.pieces.o_accum + (block * p.pieces_per_row + split) * PIECE_COLS + col % PIECE_COLS;
}

// The scheduler of a routed layer: a counting sort of the picks by expert, and from that the tables
// of the quantize kernel and the GEMMs, for one window of the sorted picks.
//
// One block does it all, with its counters in shared memory: even a long prompt has few picks
// beside the work that they cause. Atomics decide where a pick lands among its expert's, which
// changes no bit of its result.
#pragma once

#include "arch/memory.cuh"
#include "common/alarm.cuh"

// Calls `use` with each index below `count` and the sum of the values before it, and returns the
// sum of all. Called by the whole block, which sees afterwards what `use` wrote.
template <class Value, class Use>
DEVICE uint32_t exclusive_scan(uint32_t count, Value value, Use use) {
    __shared__ uint32_t warp_sums[SCHEDULE_THREADS / kLanes];
    const uint32_t warp = threadIdx.x / kLanes;
    uint32_t total = 0;
    for (uint32_t first = 0; first < count; first += blockDim.x) {
        const uint32_t index = first + threadIdx.x;
        const uint32_t own = index < count ? value(index) : 0;
        uint32_t through = own;
#pragma unroll
        for (int offset = 1; offset < kLanes; offset *= 2) {
            const uint32_t before = __shfl_up_sync(kAllLanes, through, offset);
            through += lane_id() >= offset ? before : 0;
        }
        if (lane_id() == kLanes - 1) {
            warp_sums[warp] = through;
        }
        __syncthreads();
        const uint32_t sum = lane_id() < blockDim.x / kLanes ? warp_sums[lane_id()] : 0;
        const uint32_t earlier_warps = warp_sum(lane_id() < warp ? sum : 0);
        if (index < count) {
            use(index, total + earlier_warps + through - own);
        }
        total += warp_sum(sum);
        __syncthreads();
    }
    return total;
}

class Scheduler {
  public:
    // Both arrays are in shared memory, with an entry for each expert. `starts` has one more.
    DEVICE Scheduler(const ScheduleParams& p, uint32_t* starts, uint32_t* counters)
        : p_(p), starts_(starts), counters_(counters) {}

    DEVICE void sort() {
        each(p_.experts, [&](uint32_t expert) { counters_[expert] = 0; });
        __syncthreads();
        each(p_.picks, [&](uint32_t pick) {
            const int32_t id = p_.ids[pick];
            if (is_valid(id)) {
                atomicAdd(counters_ + id, 1);
            } else if (id != -1) {
                raise_alarm(p_.outside, id);
            }
        });
        __syncthreads();
        const uint32_t total = exclusive_scan(
            p_.experts, [&](uint32_t expert) { return counters_[expert]; },
            [&](uint32_t expert, uint32_t start) {
                p_.starts[expert] = starts_[expert] = counters_[expert] = start;
            });
        if (threadIdx.x == 0) {
            p_.starts[p_.experts] = starts_[p_.experts] = total;
        }
        each(p_.picks, [&](uint32_t pick) { p_.adds_by_id ? place_by_id(pick) : place(pick); });
    }

    DEVICE void load_starts() {
        each(p_.experts + 1, [&](uint32_t expert) { starts_[expert] = p_.starts[expert]; });
    }

    // Each expert's slots start a token group, whose number is its counter from here on.
    DEVICE void write_places() {
        exclusive_scan(
            p_.experts, [&](uint32_t expert) { return ceil_div(rows(expert), GROUP_TOKENS); },
            [&](uint32_t expert, uint32_t group) { counters_[expert] = group; });
        each(p_.rows, [&](uint32_t row) {
            RowPlace place = {0, NO_ROW};
            if (row < first_row(p_.experts)) {
                const SortedPick pick = p_.sorted[p_.first_row + row];
                const uint32_t index = row - first_row(pick.expert);
                place = {pick.token, counters_[pick.expert] * GROUP_TOKENS + index};
            }
            p_.places[row] = place;
            p_.places[p_.rows + row] = {row, place.slot};
        });
    }

    DEVICE void write_jobs(const JobTable& table) const {
        const auto blocks = [&](uint32_t expert, uint32_t matrix) {
            const bool belongs = p_.entries[expert].kinds[matrix] == table.kind;
            return belongs ? ceil_div(rows(expert), table.block_tokens) : 0;
        };
        const uint32_t used = exclusive_scan(
            p_.experts,
            [&](uint32_t expert) {
                return blocks(expert, GATE) + blocks(expert, UP) + blocks(expert, DOWN);
            },
            [&](uint32_t expert, uint32_t first) {
                for (uint32_t matrix = 0; matrix < MATRICES; ++matrix) {
                    const uint32_t count = blocks(expert, matrix);
                    for (uint32_t block = 0; block < count; ++block) {
                        table.jobs[first + block] = job(table, expert, matrix, first, block);
                    }
                    first += count;
                }
            });
        each(table.token_blocks - used, [&](uint32_t spare) { table.jobs[used + spare] = {}; });
    }

  private:
    template <class Use>
    static DEVICE void each(uint32_t count, Use use) {
        for (uint32_t index = threadIdx.x; index < count; index += blockDim.x) {
            use(index);
        }
    }

    DEVICE bool is_valid(uint32_t id) const { return id < p_.experts; }

    // An expert's share of the window.
    DEVICE uint32_t first_row(uint32_t expert) const {
        return min(max(starts_[expert], p_.first_row) - p_.first_row, p_.rows);
    }
    DEVICE uint32_t rows(uint32_t expert) const {
        return first_row(expert + 1) - first_row(expert);
    }

    // Gives a pick the next row of its expert.
    DEVICE CombineTerm term_of(uint32_t pick, uint32_t id) {
        if (!is_valid(id)) {
            return {NO_ROW, 0.0f};
        }
        const uint32_t row = atomicAdd(counters_ + id, 1);
        p_.sorted[row] = {pick / p_.top_k, id};
        return {row, p_.weights[pick]};
    }

    DEVICE void place(uint32_t pick) { p_.terms[pick] = term_of(pick, p_.ids[pick]); }

    // Rows must rise along a token's terms, so the first of equal ids places them all, in order.
    DEVICE void place_by_id(uint32_t pick) {
        const uint32_t first = pick / p_.top_k * p_.top_k;
        const uint32_t id = p_.ids[pick];
        uint32_t term = first;
        uint32_t earliest = pick;
        uint32_t latest = pick;
        for (uint32_t other = first; other < first + p_.top_k; ++other) {
            const uint32_t other_id = p_.ids[other];
            term += other_id < id;
            earliest = other_id == id ? min(earliest, other) : earliest;
            latest = other_id == id ? other : latest;
        }
        for (uint32_t other = pick; earliest == pick && other <= latest; ++other) {
            if (static_cast<uint32_t>(p_.ids[other]) == id) {
                p_.terms[term++] = term_of(other, id);
            }
        }
    }

    // The job of a matrix's `block`th token block, whose first has the entry `first`.
    DEVICE GemmJob job(const JobTable& table, uint32_t expert, uint32_t matrix, uint32_t first,
                       uint32_t block) const {
        // Whole blocks, so that cutting an expert's rows into jobs takes no more of them.
        const uint32_t job_tokens = MAX_JOB_TOKENS / table.block_tokens * table.block_tokens;
        const uint32_t start = block * table.block_tokens / job_tokens * job_tokens;
        GemmJob job;
        job.weights = p_.entries[expert].weights[matrix];
        job.first_block = first + start / table.block_tokens;
        job.first_group = counters_[expert] + start / GROUP_TOKENS;
        job.output_row = (matrix == UP ? p_.rows : 0) + first_row(expert) + start;
        job.tokens = min(job_tokens, rows(expert) - start);
        return job;
    }

    const ScheduleParams& p_;
    uint32_t* starts_;
    uint32_t* counters_;
};

DEVICE void schedule_window(const ScheduleParams& p) {
    __shared__ uint32_t starts[MAX_EXPERTS + 1];
    __shared__ uint32_t counters[MAX_EXPERTS];
    pdl_trigger();
    // These may lie in host memory, and are needed last.
    prefetch_line(p.entries + min(threadIdx.x, p.experts - 1));
    prefetch_line(p.weights + min(threadIdx.x, p.picks - 1));
    pdl_wait();
    Scheduler scheduler(p, starts, counters);
    p.ids != nullptr ? scheduler.sort() : scheduler.load_starts();
    __syncthreads();
    scheduler.write_places();
    for (uint32_t table = 0; table < p.table_count; ++table) {
        scheduler.write_jobs(p.tables[table]);
    }
}

KERNEL(schedule, ScheduleParams, SCHEDULE_THREADS, 0, 1, schedule_window)

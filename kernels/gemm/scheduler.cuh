// The tile scheduler: which job, rows, tokens and split-K range a block of a GEMM computes.
#pragma once

#include "common/divisor.cuh"
#include "gemm/activations.cuh"

// In one load. The compiler would wait for one field before it asked for the others.
DEVICE GemmJob table_job(const GemmParams& p, uint32_t index) {
    const uint4 words = load_global(as<uint4>(p.job_table) + index);
    GemmJob job;
    static_assert(sizeof job == sizeof words);
    memcpy(&job, &words, sizeof job);
    return job;
}

// The first jobs travel in the parameter block. A longer table is written by the kernel before, so
// it can be read only after waiting.
DEVICE GemmJob job_of(const GemmParams& p, uint32_t token_block) {
    if (token_block < p.inline_blocks) {
        return likely_entry_of_block(p.jobs, min(p.job_count, uint32_t{INLINE_JOBS}), token_block);
    }
    pdl_wait();
    if (p.job_count == 0) {
        // The grid is for the worst case. Spare entries come last, so a block that meets one is
        // done.
        const GemmJob job = table_job(p, token_block);
        if (job.tokens == 0) {
            asm volatile("exit;");
        }
        return job;
    }
    // In decode, every job is one token block.
    const GemmJob guess = table_job(p, min(token_block, p.job_count - 1));
    if (guess.first_block == token_block) {
        return guess;
    }
    // Each lane counts among its share of the table, so that the search is one trip to memory.
    uint32_t before = 0;
#pragma unroll
    for (uint32_t i = lane_id(); i < MAX_JOBS; i += kLanes) {
        before += i < p.job_count && p.job_table[i].first_block <= token_block;
    }
    return table_job(p, warp_sum(before) - 1);
}

// One block's share of a launch. Token blocks vary fastest, so that blocks which run at the same
// time read the same weights and meet in L2. Only the two row blocks of a pair vary faster.
struct Work {
    const uint8_t* weights;
    uint32_t row_block;
    uint32_t first_slot;
    uint32_t output_row;
    uint32_t tokens;
    uint32_t split;
    // Numbers the output tile, which all its splits share.
    uint32_t tile;

    Work() = default;

    // `paired` is 0 or 1.
    DEVICE Work(const GemmParams& p, uint32_t block, uint32_t block_tokens, uint32_t splits,
                uint32_t paired = 0) {
        const GemmJob job = job_of(p, block / p.blocks_per_token_block);
        const uint32_t token_blocks = ceil_div(job.tokens, block_tokens);
        const uint32_t within =
            (block - job.first_block * p.blocks_per_token_block.value) >> paired;
        // A division would be much of what a GEMV's block does before its first load.
        const uint32_t part = job.tokens <= block_tokens ? within : within / token_blocks;
        const uint32_t token_block = within - part * token_blocks;
        const uint32_t first_token = token_block * block_tokens;
        weights = reinterpret_cast<const uint8_t*>(job.weights);
        row_block = (part / splits << paired) + (block & paired);
        split = part % splits;
        first_slot = job.first_group * GROUP_TOKENS + first_token;
        output_row = job.output_row + first_token;
        tokens = min(block_tokens, job.tokens - first_token);
        tile = (job.first_block + token_block) * p.row_blocks + row_block;
    }

    // Tells the compiler that it is the same across the warp.
    DEVICE Work uniform() const {
        Work same = *this;
        same.weights = ::uniform(weights);
        same.row_block = ::uniform(row_block);
        same.first_slot = ::uniform(first_slot);
        same.tokens = ::uniform(tokens);
        same.split = ::uniform(split);
        return same;
    }

    // In a tiled kernel.
    DEVICE uint32_t first_row_tile(const GemmParams& p) const {
        const uint32_t short_blocks = row_block - min(row_block, p.full_row_blocks);
        return row_block * p.block_row_tiles - short_blocks * WARPGROUP_WARPS;
    }

    DEVICE uint32_t row_tiles(const GemmParams& p) const {
        const uint32_t missing = row_block < p.full_row_blocks ? 0 : WARPGROUP_WARPS;
        return min(p.block_row_tiles - missing, ::row_tiles(p.layout) - first_row_tile(p));
    }

    DEVICE uint32_t first_group() const { return first_slot / GROUP_TOKENS; }
    DEVICE uint32_t groups() const { return ceil_div(tokens, GROUP_TOKENS); }

    DEVICE float* output(const GemmParams& p, uint32_t token, uint32_t row) const {
        return p.output + uint64_t{output_row + token} * p.layout.rows + row;
    }

    DEVICE uint32_t first_stage(const GemmParams& p) const { return split * p.split_stages; }

    DEVICE uint32_t end_stage(const GemmParams& p) const {
        return min(p.stages, first_stage(p) + p.split_stages);
    }
};

// A routed layer for a few picks in two launches of the fused GEMV: gate and up with the
// activation, and then down with the weighted sum. A gate and an up of different formats take a
// launch each.
//
// Each pick has a run of blocks, which look up its expert. Nothing is sorted. The first launch lets
// the next start only once the ids are known, so the others request their weights early, as a dense
// layer does.
//
// The first launch also marks down's outputs as unwritten. The blocks of a token's last pick
// poll for those of all its picks, which is quicker than a fence and a count, and add them. They
// wait only for blocks that start before them. The bits are those of the scheduler's kernels.
#pragma once

#include "common/alarm.cuh"
#include "common/divisor.cuh"
#include "gemm/gemv_fused.cuh"

template <class Format, class MainLoop>
class FusedExperts {
  public:
    static DEVICE void run(const FusedExpertsParams& p) {
        __shared__ Shared shared;
        FusedExperts(p, shared).run();
    }

  private:
    // A NaN that no arithmetic gives.
    static constexpr uint32_t kUnwritten = 0xffffffffu;
    static constexpr uint32_t kHeldExperts = 256;
    using Weights = Sides<const uint8_t*>;

    union Shared {
        // In the first launch. It saves a trip to memory once the id is known.
        Weights weights[kHeldExperts];
        // In the last: the token's terms in the order of their addition.
        CombineTerm terms[MAX_TOP_K];
    };

    DEVICE FusedExperts(const FusedExpertsParams& p, Shared& shared) : p_(p), shared_(shared) {}

    DEVICE bool is_first_launch() const { return p_.matrix == GATE; }
    DEVICE uint32_t pick() const { return blockIdx.x / p_.pick_blocks; }
    DEVICE uint32_t part() const { return blockIdx.x % p_.pick_blocks; }
    DEVICE uint32_t token() const { return pick() / p_.top_k; }
    DEVICE uint32_t rows() const { return p_.gemv.matrices[0].layout.rows; }
    DEVICE uint32_t input_row() const { return p_.matrix == DOWN ? pick() : token(); }

    DEVICE bool combines() const {
        return p_.matrix == DOWN && pick() % p_.top_k == p_.top_k.value - 1;
    }

    DEVICE void run() const {
        const FusedShare share(p_.gemv, p_.gemv.matrices, part());
        const float* input = p_.gemv.input + uint64_t{input_row()} * p_.gemv.cols;
        FusedGemv<Format, MainLoop> gemv(share, input, nullptr);
        if (is_first_launch()) {
            if (threadIdx.x < min(p_.experts, kHeldExperts)) {
                shared_.weights[threadIdx.x] = listed_weights(threadIdx.x);
            }
            __syncthreads();
            pdl_wait();
        }
        uint32_t id = __ldcg(p_.ids + pick());
        const auto request_weights = [&] {
            id = uniform(id);
            if (id < p_.experts) {
                gemv.request_weights(weights_of(id));
            }
        };
        if (!is_first_launch()) {
            request_weights();
            order_terms();
            gemv.await_input();
        }
        const RowScale scale = gemv.round_row(outlier_list(p_.gemv, input_row()), [&] {
            if (is_first_launch()) {
                request_weights();
                mark_unwritten();
            }
        });
        if (id < p_.experts) {
            gemv.multiply(scale, operands(id));
        } else {
            pdl_wait();
            if (id != ~0u && threadIdx.x == 0) {
                raise_alarm(p_.outside, id);
            }
        }
        if (combines()) {
            combine(share);
        }
    }

    DEVICE Weights listed_weights(uint32_t expert) const {
        const auto* weights = as<const uint8_t*>(p_.entries[expert].weights);
        return {load_global(weights + p_.matrix), load_global(weights + UP)};
    }

    DEVICE Weights weights_of(uint32_t expert) const {
        const bool held = is_first_launch() && expert < kHeldExperts;
        const Weights weights = held ? shared_.weights[expert] : listed_weights(expert);
        return {uniform(weights.first), uniform(weights.second)};
    }

    DEVICE FusedOperands operands(uint64_t expert) const {
        const auto bias = [&](int side) {
            const float* biases = p_.gemv.matrices[side].bias;
            return biases != nullptr ? biases + expert * rows() : nullptr;
        };
        const uint64_t first_output = uint64_t{pick()} * rows();
        return {weights_of(expert),
                {bias(0), bias(1)},
                p_.gemv.gates != nullptr ? p_.gemv.gates + first_output : nullptr,
                p_.gemv.output + first_output,
                outlier_list(p_.gemv, input_row())};
    }

    DEVICE void mark_unwritten() const {
        const uint32_t step = p_.pick_blocks.value * FUSED_GEMV_THREADS;
        uint32_t* row = as<uint32_t>(p_.outputs) + uint64_t{pick()} * p_.gemv.cols;
#pragma unroll 1
        for (uint32_t col = part() * FUSED_GEMV_THREADS + threadIdx.x; col < p_.gemv.cols;
             col += step) {
            row[col] = kUnwritten;
        }
    }

    DEVICE void order_terms() const {
        const uint32_t top_k = p_.top_k.value;
        const uint32_t first = token() * top_k;
        if (!combines() || threadIdx.x >= top_k) {
            return;
        }
        const uint32_t id = __ldcg(p_.ids + first + threadIdx.x);
        const float weight = __ldcg(p_.weights + first + threadIdx.x);
        uint32_t place = 0;
#pragma unroll 8
        for (uint32_t k = 0; k < top_k; ++k) {
            const uint32_t other = __ldcg(p_.ids + first + k);
            place += other < id || (other == id && k < threadIdx.x);
        }
        shared_.terms[place] = {id < p_.experts ? first + threadIdx.x : NO_ROW, weight};
    }

    DEVICE void combine(const FusedShare& share) const {
        const uint32_t width = rows();
        const uint32_t top_k = p_.top_k.value;
        const uint32_t block_cols = share.tiles * TILE_ROWS;
        const uint32_t col = share.first_tile * TILE_ROWS + threadIdx.x;
        const uint64_t place = uint64_t{token()} * width + col;
        const bool present = threadIdx.x < block_cols && col < width;
        float sum = present && p_.residual != nullptr ? p_.residual[place] : 0.0f;
        __syncthreads();
        if (!present) {
            return;
        }
        const volatile uint32_t* column = as<uint32_t>(p_.outputs) + col;
        constexpr uint32_t kRound = 8;
        for (uint32_t first = 0; first < top_k; first += kRound) {
            CombineTerm terms[kRound];
            uint32_t values[kRound];
#pragma unroll
            for (uint32_t i = 0; i < kRound; ++i) {
                terms[i] = first + i < top_k ? shared_.terms[first + i] : CombineTerm{NO_ROW};
            }
            for (bool missing = true; missing;) {
#pragma unroll
                for (uint32_t i = 0; i < kRound; ++i) {
                    values[i] = terms[i].row != NO_ROW ? column[uint64_t{terms[i].row} * width] : 0;
                }
                missing = false;
#pragma unroll
                for (const uint32_t value : values) {
                    missing |= value == kUnwritten;
                }
            }
#pragma unroll
            for (uint32_t i = 0; i < kRound; ++i) {
                const float value = __uint_as_float(values[i]);
                sum = terms[i].row != NO_ROW ? fmaf(terms[i].weight, value, sum) : sum;
            }
        }
        p_.sums[place] = sum;
    }

    const FusedExpertsParams& p_;
    Shared& shared_;
};

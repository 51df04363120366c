// A whole linear layer for one token in one launch: RMS norm, quantizing, GEMV, and the epilogue.
//
// About one block on each SM takes a share of the rows. Every block rounds the row itself, into
// shared memory, while its first weights are in flight. That costs less than a kernel of its own
// would. One thread for each output then adds the warps' partial sums. The bits are those of the
// separate kernels.
//
// A small matrix takes as long as one warp's chain of instructions after `pdl_wait`. So all warps
// share the rounding, which goes ahead as if the row had no outliers and is repeated if it has, and
// the scales, biases and residuals are loaded before the main loop.
//
// Matrices of different formats take a launch each. The first has waited for the input when it lets
// the next start, so its siblings run beside it, and wait only before they store.
#pragma once

#include "gemm/fused_share.cuh"
#include "gemm/gemv_segment.cuh"
#include "gemm/linear_output.cuh"
#include "gemm/outliers.cuh"
#include "gemm/round_row.cuh"

// The main loop with weights that go straight to registers. gemv_ring.cuh has Hopper's.
template <class Format, class Mma>
class GemvStream {
    using Segment = GemvSegment<Format, 1, Mma, FusedPlanes<Format>>;

  public:
    DEVICE explicit GemvStream(const FusedShare& share) : share_(share) {}

    // Requests the first weights.
    DEVICE void start(Sides<const uint8_t*> weights) {
        weights_ = weights;
        open(warp_id());
    }

    DEVICE void prefetch() const { segment_.prefetch(kFusedPrefetchBytes); }

    DEVICE void run() {
        for (uint32_t index = warp_id(); index < share_.units();) {
            uint64_t partial = 0;
            segment_.aim(FusedShare::shared(), [](uint32_t) { return 0; });
            segment_.run(&partial);
            share_.store_partial(index, partial);
            index = share_.next_unit(index);
            if (index < share_.units()) {
                open(index);
            }
        }
    }

  private:
    DEVICE void open(uint32_t index) {
        const FusedUnit unit = share_.unit(index);
        const Matrix matrix = share_.matrix(unit.side, weights_[unit.side]);
        segment_ = {matrix, unit.row_tile, unit.first, unit.end, true};
    }

    const FusedShare& share_;
    Sides<const uint8_t*> weights_;
    Segment segment_;
};

// The addresses that differ from one pick of a routed layer to the next, beside the input.
struct FusedOperands {
    Sides<const uint8_t*> weights;
    Sides<const float*> biases;
    // NULL, or the outputs of a gate whose up this is.
    const float* gates;
    float* output;
    const Outlier* outliers;
};

// Its user calls `request_weights` as early as it can, `round_row` after `await_input`, and
// `multiply`.
template <class Format, class MainLoop>
class FusedGemv {
    using Planes = FusedPlanes<Format>;

  public:
    DEVICE FusedGemv(const FusedShare& share, const float* input, const float* norm)
        : p_(share.p),
          share_(share),
          loop_(share),
          row_({input, nullptr, norm, p_.rounding.eps, p_.cols, true}, p_.warp_lines) {
        Format::load_tables(p_.tables);
        Output::prepare();
    }

    DEVICE void request_weights(Sides<const uint8_t*> weights) { loop_.start(weights); }

    // Asks L2 for the weights after those, which keeps DRAM busy while the row is rounded. Before
    // the wait they would only be taken from the previous kernel's share.
    DEVICE void prefetch_weights() const { loop_.prefetch(); }

    DEVICE void await_input() const {
        if (p_.follows_sibling) {
            // Drops what L1 may hold from before the input was written.
            __threadfence();
        } else {
            pdl_wait();
        }
    }

    // `between` runs while the row loads. The blocks that read one row all write its list of
    // outliers, and write the same.
    template <class Between>
    DEVICE RowScale round_row(Outlier* outliers, Between between) {
        BlockReducer block;
        RowScale scale = {row_.find_largest(block, [&] {
            between();
            // Any sooner, and the next kernel would find room on the SMs unevenly.
            pdl_trigger();
        })};
        const uint32_t own_near = count_near_vec4s(scale.amax, row_);
        // A warp with hardly a value near the largest expects outliers, and saves itself the work.
        const bool defers =
            row_.has_lines() && __popc(__ballot_sync(kAllLanes, own_near > 0)) <= kFewLanes;
        if (!defers) {
            write_planes(scale);
        }
        const uint32_t counts = block.sum(own_near + (defers ? kDeferred : 0));
        if (scale.settle(p_.rounding, counts % kDeferred, row_, block, outliers) ||
            counts >= kDeferred) {
            if (threadIdx.x == 0 && scale.outliers > 0) {
                outliers->col = scale.outliers;
            }
            write_planes(scale);
            __syncthreads();
        }
        return scale;
    }

    DEVICE void multiply(RowScale scale, const FusedOperands& operands) {
        const Output output(share_, operands, scale, row_);
        loop_.run();
        if (__builtin_expect(scale.outliers > 0, false)) {
            Output::sum_outliers(share_, operands);
        }
        if (p_.follows_sibling) {
            pdl_wait();
        }
        __syncthreads();
        output.finish(share_, operands);
    }

  private:
    using Row = RowShare<FUSED_GEMV_WARP_LINES, true>;

    static constexpr int kFewLanes = 4;
    // More than a row has vec4s.
    static constexpr uint32_t kDeferred = 1 << 16;

    // What a thread adds to the sums of its output. Neighbours take a gate and its up. The last
    // warps come first, since a small matrix leaves them idle.
    class Output {
      public:
        // Before any barrier.
        static DEVICE void prepare() {
            if (threadIdx.x == 0) {
                parked().summed = 0;
            }
        }

        DEVICE Output(const FusedShare& share, const FusedOperands& operands, RowScale scale,
                      const Row& row) {
            if (!warp_has_outputs(share)) {
                return;
            }
            const Place at(share, rank());
            const Matrix matrix = share.matrix(at.side, operands.weights[at.side]);
            const float* scales = as<float>(matrix.records(at.row / TILE_ROWS));
            scale_ = kGrouped<Format> ? 1.0f : __ldg(scales + at.row % TILE_ROWS);
            bias_ = bias_of(operands.biases[at.side], at.row);
            residual_ = residual_of(share.p.accumulates, operands.output + at.row);
            const float amax = scale.stored_amax(row.norm_factor());
            if (rank() == 0) {
                parked().amax = amax;
            }
        }

        // The warps that finish first do this while the others still multiply.
        static DEVICE void sum_outliers(const FusedShare& share, const FusedOperands& operands) {
            for (;;) {
                const uint32_t first =
                    uniform(lane_id() == 0 ? atomicAdd(&parked().summed, kLanes) : 0);
                if (first >= outputs(share)) {
                    return;
                }
                const Place at(share, first + lane_id());
                const Matrix matrix = share.matrix(at.side, operands.weights[at.side]);
                const OutlierSummer<Format, 1, 1> summer(matrix, {at.row / TILE_ROWS}, at.row);
                const Outlier* list = operands.outliers;
                parked().outliers[first + lane_id()] = summer.sum_list(
                    list, list->col, OutlierRound::load(list, 0), summer.fetch_row_scales().of[0]);
            }
        }

        DEVICE void finish(const FusedShare& share, const FusedOperands& operands) const {
            if (!warp_has_outputs(share)) {
                return;
            }
            const FusedGemvParams& p = share.p;
            const Place at(share, rank());
            const float gate = operands.gates != nullptr ? operands.gates[at.row] : 0.0f;
            const uint32_t tile = at.row / TILE_ROWS - share.first_tile;
            const uint32_t first_unit = ((tile << p.gated) + at.side) * p.segments;
            const float sum = sum_segments<kGrouped<Format>>(p.segments, [&](uint32_t segment) {
                return share.partial(first_unit + segment, at.row % TILE_ROWS);
            });
            const float amax = parked().amax;
            float value = result<Format::kOperandFactor>(p.unit, sum, scale_, amax);
            if (has_outliers(amax)) {
                value = with_outliers(value, parked().outliers[rank()], scale_);
            }
            value = __fadd_rn(value, bias_);
            if (p.gated || p.gates != nullptr) {
                const float neighbour = __shfl_xor_sync(kAllLanes, value, 1);
                value = gated(p.gate, p.gated ? value : gate, p.gated ? neighbour : value);
            }
            if (at.present && at.side == 0) {
                operands.output[at.row] = __fadd_rn(value, residual_);
            }
        }

      private:
        // What the main loop has no registers for.
        struct Parked {
            float amax;
            // The outputs whose outliers a warp has taken on.
            uint32_t summed;
            float outliers[FUSED_GEMV_THREADS];
        };

        static DEVICE Parked& parked() {
            __shared__ Parked shared;
            return shared;
        }

        static DEVICE uint32_t rank() { return threadIdx.x ^ (FUSED_GEMV_THREADS - kLanes); }

        static DEVICE uint32_t outputs(const FusedShare& share) {
            return share.tiles * TILE_ROWS << share.p.gated;
        }

        static DEVICE bool warp_has_outputs(const FusedShare& share) {
            return rank() - lane_id() < outputs(share);
        }

        // A thread without an output repeats the block's last.
        struct Place {
            uint32_t side;
            uint32_t row;
            bool present;

            DEVICE Place(const FusedShare& share, uint32_t index) : side(index & share.p.gated) {
                const uint32_t end =
                    min((share.first_tile + share.tiles) * TILE_ROWS, share.matrices->layout.rows);
                row = share.first_tile * TILE_ROWS + (index >> share.p.gated);
                present = row < end;
                row = min(row, end - 1);
            }
        };

        float scale_;
        float bias_;
        float residual_;
    };

    DEVICE void write_planes(RowScale scale) {
        const uint32_t col = lane_id() * 4;
        uint8_t* start =
            share_.shared() + col / TILE_COLS * Planes::kTileBytes + lane_position(col % TILE_COLS);
        const PlaneWriter<Planes> writer(p_.rounding, scale.limit(), start);
        row_.each_vec4([&](int, uint32_t col, float4 vec4, uint32_t) {
            writer.write(col, vec4);
            if constexpr (Format::kOffsetCols > 0) {
                writer.template write_run_sums<Planes>(col, vec4,
                                                       share_.shared() + Planes::kSumsOffset);
            }
        });
    }

    const FusedGemvParams& p_;
    const FusedShare& share_;
    MainLoop loop_;
    Row row_;
};

template <class Format, class MainLoop>
DEVICE void fused_linear(const FusedGemvParams& p) {
    const FusedMatrix* first =
        &entry_of_block(p.matrices, p.gated ? 1 : p.matrix_count, blockIdx.x);
    const FusedShare share(p, first, blockIdx.x - first->first_block);
    const FusedMatrix& second = first[p.gated];
    const FusedOperands operands = {{first->weights, second.weights},
                                    {first->bias, second.bias},
                                    p.gates,
                                    p.output + first->output_col,
                                    p.outliers};
    FusedGemv<Format, MainLoop> gemv(share, p.input, p.rounding.norm);
    gemv.request_weights(operands.weights);
    // The streams of a whole step may have pushed the norm's weights out of L2.
    const uint32_t norm_col = threadIdx.x * (LINE_BYTES / sizeof(float));
    if (p.rounding.norm != nullptr && blockIdx.x == 0 && norm_col < p.cols) {
        prefetch_line(p.rounding.norm + norm_col);
    }
    gemv.await_input();
    gemv.multiply(gemv.round_row(p.outliers, [&] { gemv.prefetch_weights(); }), operands);
}

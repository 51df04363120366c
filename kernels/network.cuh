// A small dense network in one launch.
//
// A block takes 8 or 32 points through all layers, and their activations never leave shared memory.
// Its four warps divide a layer's outputs, eight at a time, so each warp stages its own weights and
// the products need no block barrier. A lane sums up to eight outputs for a quarter of the points,
// and loads the next 16 columns of weights while it multiplies. Columns are summed in order, so a
// point's bits do not depend on its batch.
#pragma once

#include "quads.cuh"

template <int Points>
class NetworkBlock {
    static constexpr int kWarps = NETWORK_THREADS / kLanes;
    // A band is the outputs of which each quad of lanes in the block has one.
    static constexpr int kBandOutputs = NETWORK_THREADS / 4;
    static constexpr int kMaxBands = NETWORK_MAX_WIDTH / kBandOutputs;
    static constexpr int kLanePoints = Points / 4;
    static constexpr int kStepCols = 16;

    struct Shared {
        float4 activations[NETWORK_MAX_WIDTH / 4][Points];
        float4 weights[kWarps][kMaxBands][kLanes];
    };

  public:
    static DEVICE void run(const NetworkParams& p) {
        __shared__ Shared shared;
        let_next_kernel_start();
        const NetworkBlock block(shared);
        const uint64_t first = uint64_t{blockIdx.x} * Points;
        const uint32_t points = min(p.points - first, uint64_t{Points});
        uint32_t width = p.inputs;
        await_earlier_kernels();
        for (uint32_t i = threadIdx.x; i < Points * width; i += NETWORK_THREADS) {
            block.at(i / width, i % width) = i < points * width ? p.input[first * width + i] : 0.0f;
        }
        for (uint32_t index = 0; index < p.layer_count; ++index) {
            const NetworkLayer& layer = p.layers[index];
            block.pad(width);
            __syncthreads();
            block.multiply(layer, width);
            __syncthreads();
            block.activate(layer);
            width = layer.outputs * (layer.function == LayerFunction::SineCosine ? 2 : 1);
        }
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < points * width; i += NETWORK_THREADS) {
            p.output[first * width + i] = block.at(i / width, i % width);
        }
    }

  private:
    DEVICE explicit NetworkBlock(Shared& shared) : shared_(shared) {}

    DEVICE float& at(uint32_t point, uint32_t col) const {
        return as<float>(&shared_.activations[col / 4][point])[col % 4];
    }

    // Zeros up to a whole step, since zero weights would not cancel a stale NaN.
    DEVICE void pad(uint32_t width) const {
        const uint32_t cols = ceil_div(width, kStepCols) * kStepCols - width;
        for (uint32_t i = threadIdx.x; i < Points * cols; i += NETWORK_THREADS) {
            at(i % Points, width + i / Points) = 0.0f;
        }
    }

    DEVICE void multiply(const NetworkLayer& layer, uint32_t width) const {
        if (layer.outputs <= kBandOutputs) {
            multiply_bands<1>(layer, width);
        } else if (layer.outputs <= 2 * kBandOutputs) {
            multiply_bands<2>(layer, width);
        } else if (layer.outputs <= 4 * kBandOutputs) {
            multiply_bands<4>(layer, width);
        } else {
            multiply_bands<kMaxBands>(layer, width);
        }
    }

    static DEVICE uint32_t lane_output(int band) { return band * kBandOutputs + threadIdx.x / 4; }
    static DEVICE uint32_t lane_point(int i) { return i * 4 + quad_lane(); }

    // Swizzled, so that the warp's eight outputs have each quad of columns in different banks.
    DEVICE float4& staged(int band, uint32_t quad) const {
        return shared_.weights[threadIdx.x / kLanes][band][quad_id() * 4 + (quad ^ quad_id() / 2)];
    }

    // Replaces the activations by the layer's outputs before their function.
    template <int Bands>
    DEVICE void multiply_bands(const NetworkLayer& layer, uint32_t width) const {
        const bool whole = width % 4 == 0 && is_aligned<float4>(layer.weights);
        float4 next[Bands];
        const float* rows[Bands];
#pragma unroll
        for (int band = 0; band < Bands; ++band) {
            // The last output stands in for those past it, whose sums nothing uses.
            rows[band] = layer.weights + min(lane_output(band), layer.outputs - 1) * width;
        }
        const auto load_step = [&](uint32_t col) {
            load_quads(next, whole, [&](int band) {
                return QuadPlace{rows[band], col + quad_lane() * 4, width};
            });
        };
        load_step(0);
        float sums[Bands][kLanePoints] = {};
        for (uint32_t col = 0; col < width; col += kStepCols) {
            __syncwarp();
#pragma unroll
            for (int band = 0; band < Bands; ++band) {
                staged(band, quad_lane()) = next[band];
            }
            __syncwarp();
            load_step(col + kStepCols);
#pragma unroll
            for (int quad = 0; quad < kStepCols / 4; ++quad) {
                add_quad(sums, quad, shared_.activations[col / 4 + quad]);
            }
        }
        float biases[Bands];
#pragma unroll
        for (int band = 0; band < Bands; ++band) {
            const bool biased = layer.bias != nullptr && lane_output(band) < layer.outputs;
            biases[band] = biased ? layer.bias[lane_output(band)] : 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < Bands * kLanePoints; ++i) {
            const int band = i / kLanePoints;
            at(lane_point(i % kLanePoints), lane_output(band)) =
                fmaf(sums[band][i % kLanePoints], layer.scale, biases[band]);
        }
    }

    template <int Bands>
    DEVICE void add_quad(float (&sums)[Bands][kLanePoints], int quad, const float4* inputs) const {
        float4 weights[Bands];
#pragma unroll
        for (int band = 0; band < Bands; ++band) {
            weights[band] = staged(band, quad);
        }
#pragma unroll
        for (int i = 0; i < kLanePoints; ++i) {
            const float4 input = inputs[lane_point(i)];
#pragma unroll
            for (int band = 0; band < Bands; ++band) {
                sums[band][i] = add_dot(sums[band][i], weights[band], input);
            }
        }
    }

    // Calls `apply` with the point and column of each of the thread's share of the outputs.
    template <class Apply>
    static DEVICE void each_output(const NetworkLayer& layer, Apply apply) {
        const uint32_t point = threadIdx.x / 4 % Points;
        const uint32_t first = threadIdx.x / 4 / Points * 4 + quad_lane();
#pragma unroll 4
        for (uint32_t col = first; col < layer.outputs; col += NETWORK_THREADS / Points) {
            apply(point, col);
        }
    }

    template <class Function>
    DEVICE void replace_outputs(const NetworkLayer& layer, Function function) const {
        each_output(layer, [&](uint32_t point, uint32_t col) {
            at(point, col) = function(at(point, col));
        });
    }

    DEVICE void activate(const NetworkLayer& layer) const {
        switch (layer.function) {
            case LayerFunction::Identity:
                return;
            case LayerFunction::Tanh:
                return replace_outputs(layer, [](float z) { return tanhf(z); });
            case LayerFunction::Silu:
                return replace_outputs(layer, [](float z) { return silu(z); });
            case LayerFunction::Relu:
                return replace_outputs(layer, [](float z) { return z < 0.0f ? 0.0f : z; });
            case LayerFunction::SineCosine:
                return each_output(layer, [&](uint32_t point, uint32_t col) {
                    sincosf(at(point, col), &at(point, col), &at(point, layer.outputs + col));
                });
        }
    }

    Shared& shared_;
};

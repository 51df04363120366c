// The wgmma GEMM's main loop under `COLI_CUDA_F16`: weights are dequantized to f16 in registers,
// and meet activations that are one f16 each. No sum is touched between the MMAs.
//
// Scales may lie anywhere in the f32 range, so a row's weights are multiplied by a power of two
// that keeps the largest so far below 2^15. As in an online softmax, its sums follow when that
// changes.
#pragma once

#include "common/split_half.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/sm90_stage.cuh"

template <class Format>
class RoundingLoop : public Sm90Loop {
  public:
    static constexpr int kGroups = WGMMA_ROUNDING_TOKENS / GROUP_TOKENS;
    static constexpr int kFewGroups = 4;
    using Block = Stage<Format, ROUNDED_PLANES, ROUNDED_PLANES, kGroups>;

    struct Sums {
        static constexpr bool kFloats = true;

        float outputs[kLaneOutputs] = {};

        DEVICE uint64_t partial(int output) const { return __float_as_uint(outputs[output]); }
    };

    template <int Groups>
    DEVICE void finish(Sums* sums) const {
        if constexpr (kScales) {
            multiply_rows<Groups>(sums, {scales_[0].inverse(), scales_[1].inverse()});
        }
    }

    template <int Groups>
    DEVICE void multiply(const Block& stage, Sums* sums) {
        Tile<Format, 2> tiles[kStageTiles];
        Affine runs[kStageTiles][kTileRuns][2];
        HalfScale wider[2] = {scales_[0], scales_[1]};
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
            tiles[tile] = stage.read_tile(tile);
            const RowFactors<Format> factors = tiles[tile].factors();
#pragma unroll
            for (int i = 0; i < 2 * kTileRuns; ++i) {
                runs[tile][i / 2][i % 2] = affine_of(factors, i / 2, i % 2);
                wider[i % 2] = wider[i % 2].including(runs[tile][i / 2][i % 2].bound());
            }
        }
        const auto widens = [&](int row) { return wider[row].exponent != scales_[row].exponent; };
        if (kScales && __any_sync(kAllLanes, widens(0) || widens(1))) {
            multiply_rows<Groups>(sums, {wider[0].factor() * scales_[0].inverse(),
                                         wider[1].factor() * scales_[1].inverse()});
            scales_[0] = wider[0];
            scales_[1] = wider[1];
        }

        // For each tile, pair of a vec4's columns, and step.
        uint32_t a[kStageTiles][2][kTileSteps][4];
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
            const auto operands =
                Format::unpack(tiles[tile].codes, tiles[tile].scales.sub_scales());
#pragma unroll
            for (int fragment = 0; fragment < kTileFragments; ++fragment) {
                const int run = fragment / 2;
                const int row = fragment % 2;
                const uint2 halves =
                    runs[tile][run][row].dequantize(operands, fragment, wider[row].factor());
                a[tile][0][fragment / 4][fragment % 4] = halves.x;
                a[tile][1][fragment / 4][fragment % 4] = halves.y;
            }
            pin(a[tile]);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 2 * kTileSteps; ++i) {
                const int pair = i / kTileSteps;
                const int step = i % kTileSteps;
                const SharedOperand b = SharedOperand(stage.groups(), Block::kGroupBytes) +
                                        pair * kLimbPlaneBytes + tile * TILE_COLS +
                                        step * kStepCols;
                wgmma_halves<Groups * GROUP_TOKENS>(sums[0].outputs, a[tile][pair][step], b, true);
            }
        }
        wgmma_finish();
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            pin(sums[group].outputs);
        }
    }

  private:
    // The runs of 16 columns in a tile.
    static constexpr int kTileRuns = kTileFragments / 2;
    // F16 has none.
    static constexpr bool kScales = Format::kRecordBytes > 0;
    // Unsigned codes are centred first, so that an offset cancels less of a rounded product.
    static constexpr int kCentre =
        Format::kOffsetCols > 0 && Format::kOperandFactor == 1 ? 1 << (Format::kBits - 1) : 0;

    // A weight is its operand less `kCentre`, times `scale`, plus `offset`.
    struct Affine {
        float scale;
        float offset;

        DEVICE float bound() const {
            constexpr float kLargestOperand = Format::kHalves ? 512 : 128;
            return fmaf(fabsf(scale), kLargestOperand, fabsf(offset));
        }

        DEVICE uint2 dequantize(const HalfFragments& operands, int fragment, float factor) const {
            const auto pair = [&](int index) {
                const uint32_t halves = as<uint32_t>(operands.of[index])[fragment];
                const uint32_t scales = pack_halves(scale * factor, scale * factor);
                return kScales ? fma_halves(halves, scales, 0) : halves;
            };
            return {pair(0), pair(1)};
        }

        DEVICE uint2 dequantize(const Fragments<Format::kSteps>& operands, int fragment,
                                float factor) const {
            const uint32_t bytes = operands.step[operand_step(fragment / 2)][fragment % 4];
            const uint32_t zeros = pack_halves(kByteBias + kCentre, kByteBias + kCentre);
            const uint32_t scales = pack_halves(scale * factor, scale * factor);
            const uint32_t offsets =
                Format::kOffsetCols > 0 ? pack_halves(offset * factor, offset * factor) : 0;
            const auto pair = [&](int index) {
                return fma_halves(subtract_halves(biased_halves(bytes, index), zeros), scales,
                                  offsets);
            };
            return {pair(0), pair(1)};
        }
    };

    // The step that holds a run's operands. A format of four steps has one for each run.
    static DEVICE int operand_step(int run) {
        return run / 2 + (Format::kSteps > kTileSteps ? run % 2 * 2 : 0);
    }

    static DEVICE Affine affine_of(const RowFactors<Format>& factors, int run, int row) {
        const int step = scale_follows<Format>(operand_step(run)) ? operand_step(run) : 1;
        const float scale = kGrouped<Format> ? factors.of[step][row] : 1.0f;
        if constexpr (Format::kOffsetCols > 0) {
            const int index = run * kOffsetRuns<Format> / kTileRuns;
            return {scale, fmaf(scale, kCentre, factors.offsets[index][row])};
        }
        return {scale, 0.0f};
    }

    template <int Groups>
    static DEVICE void multiply_rows(Sums* sums, float2 factors) {
#pragma unroll
        for (int i = 0; i < Groups * kLaneOutputs; ++i) {
            sums[i / kLaneOutputs].outputs[i % kLaneOutputs] *= i / 2 % 2 ? factors.y : factors.x;
        }
    }

    // Of the lane's two rows.
    HalfScale scales_[2];
};

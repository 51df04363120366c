// The scales and offsets of a stage, for formats that have one of each for every step. Decoding
// them is much work, so a quad's lanes take a step each, and trade through shared memory.
#pragma once

#include "common/split_half.cuh"
#include "gemm/accumulator.cuh"

// A block's minimums as the A operand that meets the digits of its run sums. The products' sums
// have at most 23 bits, and so are exact.
struct BlockMinimums {
    // For each stage and row, the minimum of the lane's step, twice.
    uint32_t a[4];
    float scales[2];

    // Each stage moves the one before it to the front.
    DEVICE void push(int row, uint32_t minimum, float scale) {
        constexpr uint32_t kEachHalf = 0x00010001;
        constexpr uint32_t kUnitMantissas = 0x64006400;
        a[row] = a[2 + row];
        a[2 + row] = subtract_halves(minimum * kEachHalf + kUnitMantissas, kUnitMantissas);
        scales[row] = scale;
    }
};

template <class Format>
class QuadFactors {
  public:
    static constexpr bool kUsed = kOffsetRuns<Format> == kTileSteps;
    static constexpr int kWarpBytes = kUsed ? kLanes * sizeof(float4) : 0;

    QuadFactors() = default;

    // `shared` has `kWarpBytes` for each warp.
    DEVICE explicit QuadFactors(uint8_t* shared)
        : quad_(as<float4>(shared) + threadIdx.x / 4 * 4) {}

    // The lane's own.
    static DEVICE uint32_t tile() { return quad_lane() / kTileSteps; }
    static DEVICE uint32_t step() { return quad_lane() % kTileSteps; }

    // For a whole warp. `scales` are those of the lane's tile, and `unit` goes into its step's.
    DEVICE void decode(const TileScales<Format, 2>& scales, float unit = 1.0f) {
        static_assert(kStageTiles * kTileSteps == 4);
        const RowScales first = scales.of_row(0, scales.sub_scales().x);
        const RowScales second = scales.of_row(1, scales.sub_scales().y);
        __syncwarp();
        float2* own = as<float2>(quad_ + quad_lane());
        own[0] = {Format::scale(first, step()) * unit, Format::scale(second, step()) * unit};
        if constexpr (kBlockOffsets<Format>) {
            minimums.push(0, Format::minimum(first, step()), Format::minimum_scale(first));
            minimums.push(1, Format::minimum(second, step()), Format::minimum_scale(second));
        } else {
            own[1] = {Format::offset(first, step()) * Format::kOperandFactor,
                      Format::offset(second, step()) * Format::kOperandFactor};
        }
        __syncwarp();
    }

    // With `kBlockOffsets`, its offsets are undefined.
    DEVICE RowFactors<Format> of_tile(int tile) const {
        const float4 first = quad_[tile * kTileSteps];
        const float4 second = quad_[tile * kTileSteps + 1];
        return {{{first.x, first.y}, {second.x, second.y}},
                {{first.z, first.w}, {second.z, second.w}}};
    }

    // With `kBlockOffsets`, those of the last two stages.
    BlockMinimums minimums = {};

  private:
    float4* quad_;
};

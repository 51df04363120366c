// Quantized activations, as the quantize kernel leaves them for a GEMM.
//
// A row is scaled by its amax (its largest magnitude, outliers aside) to a 24-bit integer, and
// split into three signed bytes, its limbs, top limb first. Coarser precisions leave the low limbs
// zero. Each row has a slot, and eight slots form a token group. Limbs are stored in lines of 128
// columns:
//
//   [token group][stage]([limb][8 tokens][128 bytes], run sums)
//
// Within a line, `SwizzledLimbs` is the 128-byte swizzle that wgmma and ldmatrix read without bank
// conflicts, so tiled kernels copy lines to shared memory unchanged. `LaneLimbs` puts the four B
// fragments that one lane needs for a tile side by side, for one load straight from global memory.
// `Floats` is one plain row for each slot.
//
// f16 operands meet halves instead: the scaled value as a high and a low one. The `Halves` orders
// have four planes in the place of the three limbs. Where a limb's word holds four columns, theirs
// hold the high halves of the first two, those of the last two, and then the low halves likewise.
// `RoundedHalves` has only the first two. `Digits` has the limbs' integer as two f16s of 12 bits,
// in units of `kDigitUnit` top limbs. Its two planes of each digit are the stage's tiles, and
// every 16 columns have the even ones first.
//
// A format's offsets meet run sums: those of a token's rounded values over 32 or 16 columns, as
// floats in top limbs. A stage has the longer runs and then the shorter, each as
// [tile][token][run]. Those for a block's integer minimums come last. A GEMV has them likewise, as
// integers. A tiled kernel has those of a block in its second stage, as the B operands of two f16
// MMAs, with four digits of 7 bits: [upper or lower two][stage][token][run][digit].
#pragma once

#include "formats/layout.cuh"

constexpr int kLimbPlaneBytes = GROUP_TOKENS * STAGE_COLS;
constexpr int kSwizzleBytes = 16;
constexpr int kLongRunCols = 32;
constexpr int kShortRunCols = 16;
constexpr int kTopLimbWeight = 65536;
constexpr float kTopLimbUnit = 1.0f / kTopLimbWeight;
constexpr int kHighDigitWeight = 4096;
// Keeps both digits among the normal f16s.
constexpr float kDigitUnit = 0x1p-8f;

DEVICE uint64_t group_stage_offset(uint32_t group, uint32_t stage, uint32_t stages,
                                   uint32_t planes) {
    return (uint64_t{group} * stages + stage) * (planes * kLimbPlaneBytes + RUN_SUM_BYTES);
}

DEVICE uint64_t float_slot_offset(uint32_t slot, uint32_t stages) {
    return uint64_t{slot} * stages * STAGE_COLS * sizeof(float);
}

// Where column `col` of a stage lies in a token's line.
DEVICE uint32_t swizzled_position(uint32_t token, uint32_t col) {
    return col ^ (token * kSwizzleBytes);
}

DEVICE uint32_t lane_position(uint32_t col) {
    return col / TILE_COLS * TILE_COLS + col % 16 / 4 * 16 + col % TILE_COLS / 16 * 4;
}

// Of the four digits that a vec4's lane stores, from the token's line in the first plane. An even
// lane has the even columns of 8, and an odd lane the odd ones.
DEVICE uint32_t digit_position(uint32_t token, uint32_t col) {
    const uint32_t piece = col % TILE_COLS / 16 * 2 + col / 4 % 2;
    return col / TILE_COLS * kLimbPlaneBytes +
           swizzled_position(token, piece * kSwizzleBytes + col % 16 / 8 * 8);
}

// A token's run sums for one tile.
template <int Cols>
struct alignas(TILE_COLS / Cols * sizeof(float)) RunSums {
    float of[TILE_COLS / Cols];

    // The bytes of a token group's for one tile, and where the first tile's start among a stage's.
    static constexpr int kGroupBytes = GROUP_TOKENS * sizeof of;
    static constexpr int kStart = Cols == kLongRunCols ? 0 : kStageTiles * kGroupBytes / 2;
    // What a tiled kernel reads of a stage's.
    static constexpr int kStageBytes = kStageTiles * kGroupBytes;
};

template <>
struct alignas(sizeof(int2)) RunSums<kMinimumBlockCols> {
    int of[kTileSteps];

    static constexpr int kGroupBytes = GROUP_TOKENS * sizeof of;
    static constexpr int kStart =
        RunSums<kShortRunCols>::kStart + RunSums<kShortRunCols>::kStageBytes;
    // An 8 x 8 matrix of digits.
    static constexpr int kMatrixBytes = GROUP_TOKENS * sizeof(uint4);
    static constexpr int kStageBytes = 4 * kMatrixBytes;
    static_assert(kStart + kStageBytes == RUN_SUM_BYTES);
};

template <>
struct RunSums<0> {
    static constexpr int kGroupBytes = 0;
    static constexpr int kStart = 0;
    static constexpr int kStageBytes = 0;
};

// The strides of a token's planes and run sums: in a token group, and alone in the fused GEMV's
// shared memory, where a tile's planes are neighbours so that they lie in different banks.
template <int Count, int OffsetCols = 0>
struct GroupPlanes {
    using Sums = RunSums<OffsetCols>;

    static constexpr int kCount = Count;
    static constexpr int kPlaneBytes = kLimbPlaneBytes;
    static constexpr int kTileBytes = TILE_COLS;
    static constexpr int kStageBytes = Count * kLimbPlaneBytes + RUN_SUM_BYTES;
    // From the start of a stage to the first token's sums, and from there to the next tile's.
    static constexpr int kSumsOffset = Count * kLimbPlaneBytes + Sums::kStart;
    static constexpr int kSumsTileBytes = Sums::kGroupBytes;
};

struct DigitPlanes : GroupPlanes<HALF_PLANES> {};

template <int Count, int OffsetCols>
struct TokenPlanes {
    using Sums = RunSums<OffsetCols>;

    static constexpr int kCount = Count;
    static constexpr int kPlaneBytes = TILE_COLS;
    static constexpr int kTileBytes =
        Count * TILE_COLS + (OffsetCols > 0 ? TOKEN_RUN_SUM_BYTES : 0);
    static constexpr int kStageBytes = kStageTiles * kTileBytes;
    static constexpr int kSumsOffset = Count * TILE_COLS;
    static constexpr int kSumsTileBytes = kTileBytes;
};

// The planes that a format multiplies.
template <class Format>
constexpr int kPlanes = Format::kHalves ? HALF_PLANES : MAX_LIMBS;

template <class Format>
using FusedPlanes = TokenPlanes<kPlanes<Format>, Format::kOffsetCols>;

// A slot's amax is stored negated if it has outliers, so that the epilogue of a tiled or fused
// kernel needs no other word to tell.
DEVICE bool has_outliers(float stored_amax) { return stored_amax < 0.0f; }

// A slot's outliers: a header, and then they themselves. The header's `col` is their count. The
// quantize kernel repeats the amax in its `value`, so that a GEMV has it all in one copy.
template <class Params>
DEVICE auto* outlier_list(const Params& p, uint32_t slot) {
    return p.outliers + uint64_t{slot} * p.outlier_stride;
}

// Rounds one activation row to limbs or halves, for the quantize kernel and for the fused GEMV.
#pragma once

#include "common/split_half.cuh"
#include "gemm/activations.cuh"
#include "gemm/outlier_search.cuh"

// The sign of a stored amax counts only if that is not zero.
constexpr float kLeastFloat = 0x1p-149f;

// A thread's columns lie whole stages apart, so its place within a line is fixed.
template <class Planes>
class PlaneWriter {
  public:
    // `start` is that place in the first plane of the first stage.
    DEVICE PlaneWriter(const Rounding& rounding, float amax, uint8_t* start)
        : unit_(1u << rounding.code_shift),
          factor_(amax > 0.0f && isfinite(amax) ? rounding.amax_code / amax : 0.0f),
          start_(start) {}

    // For a whole warp.
    DEVICE void write(uint32_t col, float4 vec4) const {
        uint8_t* target = start_ + uint64_t{col / STAGE_COLS} * Planes::kStageBytes;
        if constexpr (std::is_same_v<Planes, DigitPlanes>) {
            write_digits(target, vec4);
        } else {
            uint32_t words[Planes::kCount];
            split(vec4, words);
#pragma unroll
            for (int plane = 0; plane < Planes::kCount; ++plane) {
                *as<uint32_t>(target + plane * Planes::kPlaneBytes) = words[plane];
            }
        }
    }

    // For a whole warp. `token_sums` are those of the token's first tile, as `Where` lays them out.
    template <class Where>
    DEVICE void write_run_sums(uint32_t col, float4 vec4, uint8_t* token_sums) const {
        using Sums = typename Where::Sums;
        constexpr uint32_t kRuns = sizeof(Sums) / sizeof(float);
        constexpr uint32_t kRunLanes = TILE_COLS / kRuns / 4;
        const int sum = run_sum<kRunLanes>(vec4);
        const uint32_t run = lane_id() / kRunLanes;
        Sums* sums = as<Sums>(token_sums + uint64_t{col / STAGE_COLS} * Where::kStageBytes +
                              run / kRuns * Where::kSumsTileBytes);
        if (lane_id() % kRunLanes == 0) {
            if constexpr (std::is_same_v<Sums, RunSums<kMinimumBlockCols>>) {
                sums->of[run % kRuns] = sum;
            } else {
                sums->of[run % kRuns] = static_cast<float>(sum) * kTopLimbUnit;
            }
        }
    }

    // The same as digits, of which each of a run's first four lanes stores one.
    template <class Where>
    DEVICE void write_sum_digits(uint32_t col, float4 vec4, uint8_t* token_sums) const {
        constexpr uint32_t kRunLanes = kStepCols / 4;
        constexpr int kDigitBits = 7;
        const uint32_t digit = lane_id() % kRunLanes;
        const uint32_t stage = col / STAGE_COLS;
        const int mask = (digit == 0 ? ~0u : (1u << kDigitBits) - 1)
                         << (3 - digit % 4) * kDigitBits;
        const float value = static_cast<float>(run_sum<kRunLanes>(vec4) & mask) * kTopLimbUnit;
        uint8_t* line = token_sums + uint64_t{stage | 1} * Where::kStageBytes +
                        (digit / 2 * 2 + stage % 2) * Where::Sums::kMatrixBytes;
        if (digit < 4) {
            as<uint16_t>(line)[lane_id() / kRunLanes * 2 + digit % 2] = pack_halves(value, 0.0f);
        }
    }

  private:
    template <int RunLanes>
    DEVICE int run_sum(float4 vec4) const {
        int sum = code(vec4.x) + code(vec4.y) + code(vec4.z) + code(vec4.w);
#pragma unroll
        for (int distance = 1; distance < RunLanes; distance *= 2) {
            sum += __shfl_xor_sync(kAllLanes, sum, distance);
        }
        return sum;
    }

    DEVICE void split(float4 vec4, uint32_t (&words)[MAX_LIMBS]) const {
        const uint32_t a = limbs(vec4.x);
        const uint32_t b = limbs(vec4.y);
        const uint32_t c = limbs(vec4.z);
        const uint32_t d = limbs(vec4.w);
        const uint32_t lower[2] = {__byte_perm(a, b, 0x5140), __byte_perm(c, d, 0x5140)};
        words[0] = __byte_perm(__byte_perm(a, b, 0x62), __byte_perm(c, d, 0x62), 0x5410);
        words[1] = __byte_perm(lower[0], lower[1], 0x7632) ^ kLimbSigns;
        words[2] = __byte_perm(lower[0], lower[1], 0x5410) ^ kLimbSigns;
    }

    // In units of the top limb, so that results are scaled back as those of limbs are.
    DEVICE void split(float4 vec4, uint32_t (&words)[HALF_PLANES]) const {
        const SplitPair first(vec4.x * factor_, vec4.y * factor_, kTopLimbUnit);
        const SplitPair second(vec4.z * factor_, vec4.w * factor_, kTopLimbUnit);
        words[0] = first.high;
        words[1] = second.high;
        words[2] = first.low;
        words[3] = second.low;
    }

    DEVICE void split(float4 vec4, uint32_t (&words)[ROUNDED_PLANES]) const {
        const float4 tops =
            each_of(vec4, [&](float value) { return value * factor_ * kTopLimbUnit; });
        words[0] = pack_halves(tops.x, tops.y);
        words[1] = pack_halves(tops.z, tops.w);
    }

    // An even lane stores the even columns of two lanes, and its neighbour the odd ones, so that
    // every store fills its sectors.
    DEVICE void write_digits(uint8_t* target, float4 vec4) const {
        constexpr float kUnit = kTopLimbUnit / kDigitUnit;
        const auto digits = [&](float value) {
            const int high = (code(value) + kHighDigitWeight / 2) & -kHighDigitWeight;
            return float2{high * kUnit, (code(value) - high) * kUnit};
        };
        const bool odd = lane_id() % 2;
        const float first = __shfl_xor_sync(kAllLanes, odd ? vec4.x : vec4.y, 1);
        const float second = __shfl_xor_sync(kAllLanes, odd ? vec4.z : vec4.w, 1);
        const float2 all[] = {digits(odd ? first : vec4.x), digits(odd ? second : vec4.z),
                              digits(odd ? vec4.y : first), digits(odd ? vec4.w : second)};
        *as<uint2>(target) = {pack_halves(all[0].x, all[1].x), pack_halves(all[2].x, all[3].x)};
        *as<uint2>(target + 2 * Planes::kPlaneBytes) = {pack_halves(all[0].y, all[1].y),
                                                        pack_halves(all[2].y, all[3].y)};
    }

    DEVICE int code(float value) const { return __float2int_rn(value * factor_) * unit_; }

    // Three digits in the low bytes. Adding 128 to the lower two carries what each borrows, and
    // leaves them in offset binary.
    DEVICE uint32_t limbs(float value) const { return code(value) + 0x8080u; }

    static constexpr uint32_t kLimbSigns = 0x80808080u;

    uint32_t unit_;
    float factor_;
    uint8_t* start_;
};

// What a row is rounded against. It starts as the largest magnitude.
struct RowScale {
    // As bits.
    uint32_t amax;
    // The reciprocal of a tiny amax would overflow, so such a row is scaled up first.
    float boost = 1.0f;
    uint32_t outliers = 0;

    // The amax for a `PlaneWriter`.
    DEVICE float limit() const { return __uint_as_float(amax) * boost; }

    DEVICE float stored_amax(float norm_factor) const {
        const float stored = __uint_as_float(amax) * norm_factor;
        return outliers > 0 ? -fmaxf(stored, kLeastFloat) : stored;
    }

    // Moves the row's outliers to `list`, unless that is NULL, and leaves its header alone. Returns
    // whether the row has changed.
    template <class Row>
    DEVICE bool settle(const Rounding& rounding, uint32_t near_vec4s, Row& row, BlockReducer& block,
                       Outlier* list) {
        const uint32_t largest = amax;
        // The limbs of a row with NaN or infinity are zeros, and zero times its amax is NaN.
        if (rounding.keeps_outliers && isfinite(__uint_as_float(largest))) {
            amax = amax_without_outliers(largest, near_vec4s, row, block);
        }
        const bool tiny = __uint_as_float(amax) < 0x1p-64f;
        if (__builtin_expect(amax == largest && !tiny, true)) {
            return false;
        }
        if (list != nullptr) {
            outliers = list_outliers(list, amax, row, block);
            if (threadIdx.x < -outliers % OUTLIER_ROUND) {
                list[OUTLIER_HEADER + outliers + threadIdx.x] = {};
            }
        }
        boost = tiny ? 0x1p64f : 1.0f;
        row.adjust(amax, boost);
        return true;
    }
};

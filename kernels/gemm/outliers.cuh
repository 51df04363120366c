// The terms of a row's activation outliers, which are summed in f32 and added in the epilogue.
//
// A list is cut into rounds of four, of which the last is filled up with zeros. Each round is
// summed by itself, and the rounds are added in order. So a kernel may give them to different
// threads and keep the bits. A scale for the whole row comes after a round's sum.
//
// The weights are a gather that waits for the list, which makes two trips to memory. So the first
// round is loaded before the count of outliers is known.
#pragma once

#include "formats/format.cuh"
#include "gemm/partial_sums.cuh"

struct alignas(sizeof(uint4)) OutlierRound {
    Outlier of[OUTLIER_ROUND];

    // `first` counts outliers.
    static DEVICE OutlierRound load(const Outlier* list, uint32_t first) {
        return *as<OutlierRound>(list + OUTLIER_HEADER + first);
    }
};

// Sums outliers for a thread's rows: `Rows` aligned neighbours in each of `Tiles` row tiles.
template <class Format, int Tiles, int Rows>
class OutlierSummer {
    static constexpr int kCount = Tiles * Rows;
    static_assert(OUTLIER_ROUND <= 4);

  public:
    // Without their scale, codes are made so much smaller, and a round's sum cannot overflow.
    static constexpr int kHeadroomBits = Format::kBits + 1;

    // A column's weights, as they are loaded.
    struct Fetched {
        typename Format::Raw of[kCount];
    };

    // The same as floats, or sums.
    struct Column {
        float of[kCount] = {};

        // The zeros that fill a round must not meet an infinite weight, which a code never is.
        DEVICE void add(const Column& weights, float value) {
            const bool counts = !kGrouped<Format> || value != 0.0f;
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
                of[i] = counts ? fmaf(weights.of[i], value, of[i]) : of[i];
            }
        }
    };

    // `first_row` counts within a tile.
    DEVICE OutlierSummer(const Matrix& matrix, const uint32_t (&tiles)[Tiles], uint32_t first_row)
        : matrix_(matrix), first_row_(first_row % TILE_ROWS / Rows * Rows) {
        memcpy(tiles_, tiles, sizeof tiles_);
    }

    // Only a format with a scale for each row has any.
    DEVICE Column fetch_row_scales() const {
        Column scales;
        if constexpr (!kGrouped<Format>) {
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
                scales.of[i] = Format::fetch_scale(matrix_, row(i), 0);
            }
        }
        return scales;
    }

    DEVICE Fetched fetch(uint32_t col) const {
        Fetched fetched;
        if constexpr (Tiles == 1 && Rows == 4 && Format::kFetchesFourRows) {
            Format::fetch_four_rows(fetched.of, matrix_, row(0), col);
        } else {
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
                fetched.of[i] = Format::fetch(matrix_, row(i), col);
            }
        }
        return fetched;
    }

    DEVICE void fetch(Fetched (&fetched)[OUTLIER_ROUND], const OutlierRound& round) const {
#pragma unroll
        for (int place = 0; place < OUTLIER_ROUND; ++place) {
            fetched[place] = fetch(round.of[place].col);
        }
    }

    DEVICE Column dequant(const Fetched& fetched, uint32_t col) const {
        Column weights;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            if constexpr (kGrouped<Format>) {
                weights.of[i] = Format::dequant(matrix_, fetched.of[i], row(i), col, col % 4);
            } else {
                weights.of[i] = Format::template code<kHeadroomBits>(fetched.of[i].word, col);
            }
        }
        return weights;
    }

    DEVICE Column sum_round(const OutlierRound& round) const {
        Fetched fetched[OUTLIER_ROUND];
        fetch(fetched, round);
        Column sums;
#pragma unroll
        for (int place = 0; place < OUTLIER_ROUND; ++place) {
            sums.add(dequant(fetched[place], round.of[place].col), round.of[place].value);
        }
        return sums;
    }

    // Only a format with a scale for each row reads `scale`. A total starts from plus zero, which
    // hides the sign that a round's filling may give to a zero.
    static DEVICE float add_round(float total, float sum, WeightScale scale) {
        return kGrouped<Format> ? __fadd_rn(total, sum)
                                : fmaf(sum, scale.moderate * (1 << kHeadroomBits), total);
    }

    static DEVICE Column add_round(Column totals, const Column& sums, const Column& row_scales) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            totals.of[i] = add_round(totals.of[i], sums.of[i], row_scales.of[i]);
        }
        return totals;
    }

    // For a single row. `round` is the list's first.
    DEVICE float sum_list(const Outlier* list, uint32_t count, OutlierRound round,
                          WeightScale scale) const {
        static_assert(kCount == 1);
        float total = 0.0f;
#pragma unroll 1
        for (uint32_t next = OUTLIER_ROUND;; next += OUTLIER_ROUND) {
            total = add_round(total, sum_round(round).of[0], scale);
            if (next >= count) {
                return total;
            }
            round = OutlierRound::load(list, next);
        }
    }

  private:
    // In this form the compiler sees that a pair shares its loads, and the tiles their offsets.
    DEVICE uint32_t row(int index) const {
        return tiles_[index / Rows] * TILE_ROWS | first_row_ | index % Rows;
    }

    const Matrix matrix_;
    const uint32_t first_row_;
    uint32_t tiles_[Tiles];
};

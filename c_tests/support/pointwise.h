/* Data and comparisons for the operations whose tolerance is on each value. */
#ifndef POINTWISE_H
#define POINTWISE_H

#include "support.h"

/* Value i is ((i * step + shift) % modulus) / divisor + offset. */
typedef struct {
    int step;
    int shift;
    int modulus;
    float divisor;
    float offset;
} Pattern;

float *patterned(size_t count, Pattern pattern);

/* Each value must be within `absolute + relative * |want|`, and NaN exactly where `want` is. */
void check_each(const float *got, const double *want, size_t rows, size_t width, double absolute,
                double relative);

/* In place. A row with NaN or infinity, or with only minus infinity, becomes NaN. */
void reference_softmax(double *row, size_t count);

/* Runs `check` on aligned device arrays, and then on ones that are aligned to only 4 bytes. */
void in_both_alignments(void (*check)(void));

/* Whether to run the cases that would take the CPU backend or a sanitizer too long. */
bool full_size_run(void);

#endif

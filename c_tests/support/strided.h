/* Rows that lie apart in a device array, and the reference for rotating them. */
#ifndef STRIDED_H
#define STRIDED_H

#include "arrays.h"

/* All in floats. The array ends with the last row. */
typedef struct {
    int rows;
    int width;
    int stride;
    int offset;
} Strided;

size_t row_start(Strided layout, int row);
size_t strided_floats(Strided layout);

/* Collects the array. Its rows must be close to the dense `want`, and the rest still `before`. */
void check_strided(Placed array, Strided layout, const float *before, const double *want);

/* The angle is made in f32, as the engine's CPU code does; its cosine and sine are accurate. */
void reference_rope(const float *row, int R, int position, float theta, double *rotated);

#endif

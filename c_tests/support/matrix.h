/* Random weight matrices in every format, and their f64 product. */
#ifndef MATRIX_H
#define MATRIX_H

#include <stdbool.h>

#include "coli_cuda.h"

enum { FMT_F32, FMT_Q8, FMT_Q4, FMT_Q2, FMT_Q4_GROUPED };

typedef struct {
    const char *name;
    int fmt;
    int gs;
    int bits;
    /* Summed in integers, so a row's bits depend on neither its batch nor the kernel tier. */
    bool exact;
} Format;

typedef enum {
    F32,
    Q8,
    Q4,
    Q2,
    Q4_G1,
    Q4_G2,
    Q4_G24,
    Q4_G32,
    Q4_G64,
    Q4_G96,
    Q4_G128,
    Q4_G256,
    /* One group, longer than any row. */
    Q4_G_LONG,
    FORMAT_COUNT
} FormatId;

extern const Format FORMATS[FORMAT_COUNT];

typedef struct {
    const Format *format;
    int I;
    int O;
    int device;
    unsigned char *weights;
    float *scales;
    ColiCudaTensor *tensor;
} Matrix;

/* Not uploaded yet. The weights are scaled so that outputs are about as large as inputs. */
Matrix random_matrix(FormatId format, int I, int O, int device);

/* Uploads `matrix` into `*tensor`, and returns what the library does. */
int upload_into(ColiCudaTensor **tensor, const Matrix *matrix);
void upload(Matrix *matrix);
void free_matrix(Matrix *matrix);

size_t weight_bytes(const Matrix *matrix);
size_t scale_count(const Matrix *matrix);
size_t matrix_bytes(const Matrix *matrix);

void decode_row(const Matrix *matrix, int row, double *values);
double dot(const double *a, const double *b, int count);
double *widen(const float *values, size_t count);

/* x W^T for every `stride`th output and the last one. The others are NaN. */
double *reference_product(const Matrix *matrix, const double *x, int rows, int stride);

#endif

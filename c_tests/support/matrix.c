#include "support.h"

const Format FORMATS[FORMAT_COUNT] = {
    [F32] = {"f32", FMT_F32, 0, 32, false},
    [Q8] = {"q8", FMT_Q8, 0, 8, true},
    [Q4] = {"q4", FMT_Q4, 0, 4, true},
    [Q2] = {"q2", FMT_Q2, 0, 2, true},
    [Q4_G1] = {"q4g1", FMT_Q4_GROUPED, 1, 4, false},
    [Q4_G2] = {"q4g2", FMT_Q4_GROUPED, 2, 4, false},
    [Q4_G24] = {"q4g24", FMT_Q4_GROUPED, 24, 4, false},
    [Q4_G32] = {"q4g32", FMT_Q4_GROUPED, 32, 4, true},
    [Q4_G64] = {"q4g64", FMT_Q4_GROUPED, 64, 4, true},
    [Q4_G96] = {"q4g96", FMT_Q4_GROUPED, 96, 4, false},
    [Q4_G128] = {"q4g128", FMT_Q4_GROUPED, 128, 4, true},
    [Q4_G256] = {"q4g256", FMT_Q4_GROUPED, 256, 4, true},
    [Q4_G_LONG] = {"q4g5000", FMT_Q4_GROUPED, 5000, 4, false},
};

static size_t row_bytes(const Matrix *matrix) {
    return ((size_t)matrix->I * matrix->format->bits + 7) / 8;
}

static int columns_per_scale(const Matrix *matrix) {
    return matrix->format->gs ? matrix->format->gs : matrix->I;
}

static size_t scales_per_row(const Matrix *matrix) {
    return matrix->format->fmt == FMT_F32 ? 0 : (matrix->I - 1) / columns_per_scale(matrix) + 1;
}

size_t weight_bytes(const Matrix *matrix) {
    return matrix->O * row_bytes(matrix);
}

size_t scale_count(const Matrix *matrix) {
    return matrix->O * scales_per_row(matrix);
}

size_t matrix_bytes(const Matrix *matrix) {
    return weight_bytes(matrix) + scale_count(matrix) * sizeof(float);
}

Matrix random_matrix(FormatId format, int I, int O, int device) {
    Matrix matrix = {.format = &FORMATS[format], .I = I, .O = O, .device = device};
    double largest_weight = sqrt(3.0 / I);
    if (format == F32) {
        float *weights = random_floats((size_t)I * O);
        multiply(weights, (size_t)I * O, largest_weight);
        matrix.weights = (unsigned char *)weights;
        return matrix;
    }
    /* The bits past a row's last column are random too, and must be ignored. */
    matrix.weights = allocate(weight_bytes(&matrix), 1);
    fill_random_bytes(matrix.weights, weight_bytes(&matrix));
    matrix.scales = random_floats(scale_count(&matrix));
    double step = largest_weight / (1 << (matrix.format->bits - 1));
    for (size_t i = 0; i < scale_count(&matrix); i++) {
        /* Either sign, and half a step to one and a half. */
        matrix.scales[i] = (matrix.scales[i] + copysign(0.5, matrix.scales[i])) * step;
    }
    return matrix;
}

int upload_into(ColiCudaTensor **tensor, const Matrix *matrix) {
    return coli_cuda_tensor_upload_g(tensor, matrix->weights, matrix->scales, matrix->format->fmt,
                                     matrix->I, matrix->O, matrix->device, matrix->format->gs);
}

void upload(Matrix *matrix) {
    CHECK_OK(upload_into(&matrix->tensor, matrix));
}

void free_matrix(Matrix *matrix) {
    coli_cuda_tensor_free(matrix->tensor);
    free(matrix->weights);
    free(matrix->scales);
}

static int code_at(const unsigned char *packed, int bits, size_t column) {
    if (bits == 8) {
        return (int8_t)packed[column];
    }
    size_t bit = column * bits;
    int field = (packed[bit / 8] >> (bit % 8)) & ((1 << bits) - 1);
    return field - (1 << (bits - 1));
}

void decode_row(const Matrix *matrix, int row, double *values) {
    const unsigned char *packed = matrix->weights + row * row_bytes(matrix);
    if (matrix->format->fmt == FMT_F32) {
        for (int i = 0; i < matrix->I; i++) {
            values[i] = ((const float *)packed)[i];
        }
        return;
    }
    const float *scale = matrix->scales + row * scales_per_row(matrix);
    int group = columns_per_scale(matrix);
    for (int start = 0; start < matrix->I; start += group, scale++) {
        for (int i = start; i < start + group && i < matrix->I; i++) {
            values[i] = code_at(packed, matrix->format->bits, i) * (double)*scale;
        }
    }
}

double dot(const double *a, const double *b, int count) {
    /* Independent sums let the compiler use vector instructions. */
    enum { LANES = 8 };
    double sums[LANES] = {0};
    int whole = count - count % LANES;
    for (int i = 0; i < whole; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    double total = 0;
    for (int i = whole; i < count; i++) {
        total += a[i] * b[i];
    }
    for (int lane = 0; lane < LANES; lane++) {
        total += sums[lane];
    }
    return total;
}

double *widen(const float *values, size_t count) {
    double *wide = allocate(count, sizeof(double));
    for (size_t i = 0; i < count; i++) {
        wide[i] = values[i];
    }
    return wide;
}

double *reference_product(const Matrix *matrix, const double *x, int rows, int stride) {
    double *y = allocate((size_t)rows * matrix->O, sizeof(double));
    double *weights = allocate(matrix->I, sizeof(double));
    for (int o = 0; o < matrix->O; o++) {
        bool sampled = o % stride == 0 || o == matrix->O - 1;
        if (sampled) {
            decode_row(matrix, o, weights);
        }
        for (size_t s = 0; s < (size_t)rows; s++) {
            y[s * matrix->O + o] = sampled ? dot(weights, x + s * matrix->I, matrix->I) : NAN;
        }
    }
    free(weights);
    return y;
}

/* MXFP4: the two calls on host weights, and the scale bytes at the ends of their range. */
#include "support/support.h"

enum { COLUMNS = 330, OUTPUTS = 72, BLOCKS_PER_ROW = (COLUMNS + MXFP4_BLOCK - 1) / MXFP4_BLOCK };

static const int ROW_COUNTS[] = {1, 5, 16, 70};

static int call_matmul_mxfp4(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_matmul_mxfp4(y, x, m->weights, m->scales, S, m->I, m->O);
}

static const Entry FROM_HOST = {"matmul_mxfp4", GEMM, false, call_matmul_mxfp4, 0};

static Layer host_gemm(int I, int O) {
    return (Layer){GEMM, {random_matrix(MXFP4, I, O, 0)}, I, O, 1};
}

SECTION(worked_example) {
    static const double WANT = 33;
    SCOPED(free_layer) Layer layer = host_gemm(3, 1);
    Matrix *matrix = layer.matrices;
    memcpy(matrix->weights, (unsigned char[]){0xA1, 0x07}, weight_bytes(matrix));
    memset(matrix->scales, 0x80, 1);
    AUTO_FREE float *got = run_entry(&FROM_HOST, &layer, (float[]){1, 2, 3}, 1);
    AUTO_FREE double *reference = reference_layer(&layer, (float[]){1, 2, 3}, 1);
    check_close(got, &WANT, 1, 1, GEMM_TOLERANCE);
    CHECK(*reference == WANT);
}

SECTION(gemms_of_any_width) {
    static const int SHAPES[][2] = {{1, 40},   {3, 17},    {31, 33},  {32, 16},
                                    {33, 160}, {330, 200}, {4160, 72}};
    Counters before = read_counters(ALL_DEVICES);
    for (int s = 0; s < COUNT_OF(SHAPES); s++) {
        SCOPED(free_workload)
        Workload workload = random_workload(host_gemm(SHAPES[s][0], SHAPES[s][1]));
        for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
            misalign_arrays(r % 2);
            /* The weights are new at the same address, so a cached copy would be wrong. */
            redraw(workload.layer.matrices);
            refresh_workload(&workload);
            check_entry(&FROM_HOST, &workload, ROW_COUNTS[r]);
        }
        misalign_arrays(false);
        check_tensor_stats(ALL_DEVICES, before.tensors, before.bytes);
    }
}

SECTION(resident_from_one_block) {
    Matrix narrow = random_matrix(MXFP4, MXFP4_BLOCK - 1, OUTPUTS, 0);
    CHECK_REFUSED(upload_into(&narrow.tensor, &narrow), "32");
    free_matrix(&narrow);
    SCOPED(free_workload)
    Workload workload = random_workload(gemm_of(random_matrix(MXFP4, MXFP4_BLOCK, OUTPUTS, 0)));
    check_entries(&workload, 2, 0);
}

static double soft_cap(double value, double limit) {
    return limit * tanh(value / limit);
}

static double *reference_capped(const Matrix *m, const float *x, int S, float b1, float b2) {
    AUTO_FREE double *input = widen(x, S * m[GATE].I);
    AUTO_FREE double *gate = reference_gemm(&m[GATE], input, S, 1);
    AUTO_FREE double *hidden = reference_gemm(&m[UP], input, S, 1);
    for (int i = 0; i < S * m[UP].O; i++) {
        hidden[i] = soft_cap(gate[i], b1) * sigmoid(gate[i]) * soft_cap(hidden[i], b2);
    }
    double *y = reference_gemm(&m[DOWN], hidden, S, 1);
    return y;
}

static void check_expert(int S, int D, int I, float b1, float b2, double magnitude) {
    describe_call("expert_mxfp4 S=%d D=%d I=%d b1=%g b2=%g x=%g", S, D, I, b1, b2, magnitude);
    Matrix m[] = {random_matrix(MXFP4, D, I, 0), random_matrix(MXFP4, D, I, 0),
                  random_matrix(MXFP4, I, D, 0)};
    float *x = random_between(S * D, -magnitude, magnitude);
    Placed y = place_output(HOST, S * D);
    Counters before = read_counters(ALL_DEVICES);
    CHECK_OK(coli_cuda_expert_mxfp4(y.pointer, x, m[GATE].weights, m[GATE].scales, m[UP].weights,
                                    m[UP].scales, m[DOWN].weights, m[DOWN].scales, S, D, I, b1,
                                    b2));
    check_group_growth(before, 0, 0, 0);
    check_tensor_stats(ALL_DEVICES, before.tensors, before.bytes);
    double *want = reference_capped(m, x, S, b1, b2);
    check_placed(y, want, S);
    free(x);
    free(want);
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        free_matrix(&m[i]);
    }
}

SECTION(capped_experts) {
    static const int SHAPES[][2] = {{COLUMNS, OUTPUTS}, {31, 17}, {256, 128}};
    /* Caps that bite, that differ, and that are so wide that tanh must be accurate near zero. */
    static const float CAPS[][2] = {{4, 25}, {0.25f, 0.5f}, {1e4f, 1e6f}};
    for (int s = 0; s < COUNT_OF(SHAPES); s++) {
        for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
            const float *caps = CAPS[(s + r) % COUNT_OF(CAPS)];
            check_expert(ROW_COUNTS[r], SHAPES[s][0], SHAPES[s][1], caps[0], caps[1], 3);
        }
    }
    describe_case("gates whose exponential overflows");
    check_expert(2, COLUMNS, OUTPUTS, 40, 250, 200);
    if (!quick_run()) {
        describe_case("the most rows that the engine passes");
        check_expert(65535, 8, 32, 4, 25, 3);
    }
}

SECTION(scales_far_from_one) {
    static const int SHIFTS[] = {-60, 60};
    for (int n = 0; n < COUNT_OF(SHIFTS); n++) {
        describe_case("scales times 2^%d, every third one zero", SHIFTS[n]);
        Matrix matrix = random_matrix(MXFP4, COLUMNS, OUTPUTS, 0);
        unsigned char *scales = matrix.scales;
        for (size_t i = 0; i < scale_bytes(&matrix); i++) {
            scales[i] = i % 3 ? scales[i] + SHIFTS[n] : 0;
        }
        SCOPED(free_workload) Workload workload = random_workload(gemm_of(matrix));
        for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
            check_entry(&ENTRIES[MATMUL], &workload, ROW_COUNTS[r]);
            check_entry(&FROM_HOST, &workload, ROW_COUNTS[r]);
        }
    }
}

/* With inputs this large, a scale of 2^-127 in place of 0 would show. */
SECTION(scale_byte_0_is_zero) {
    Matrix matrix = random_matrix(MXFP4, COLUMNS, OUTPUTS, 0);
    memset(matrix.scales, 0, scale_bytes(&matrix));
    float *x = random_between(POOL_ROWS * COLUMNS, -1e30, 1e30);
    SCOPED(free_workload) Workload workload = workload_of(gemm_of(matrix), x, POOL_ROWS);
    for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
        check_entry(&ENTRIES[MATMUL], &workload, ROW_COUNTS[r]);
        check_entry(&FROM_HOST, &workload, ROW_COUNTS[r]);
    }
}

/* The block holds weights of both signs and zeros, so infinity times each would make NaN. Every
 * third token has an outlier in the next block, whose round must not meet this one. */
static void check_infinite_block(const Entry *entry, int S, int row, int block) {
    enum { SIX_AND_ZERO = 0x07, MINUS_HALF_AND_ONE = 0x29, INFINITE_SCALE = 255 };
    describe_case("scale 255 in block %d of row %d", block, row);
    Matrix matrix = random_matrix(MXFP4, COLUMNS, OUTPUTS, 0);
    AUTO_FREE float *x = random_floats(S * COLUMNS);
    for (int i = block * MXFP4_BLOCK; i < (block + 1) * MXFP4_BLOCK && i < COLUMNS; i++) {
        matrix.weights[row * row_bytes(&matrix) + i / 2] =
            i / 2 % 2 ? MINUS_HALF_AND_ONE : SIX_AND_ZERO;
        for (int s = 0; s < S; s++) {
            x[s * COLUMNS + i] = s % 2 ? -0.7f : 0.7f;
        }
    }
    for (int s = 0; s < S; s += 3) {
        x[s * COLUMNS + (block + 1) % BLOCKS_PER_ROW * MXFP4_BLOCK] = 1e4f;
    }
    ((unsigned char *)matrix.scales)[row * BLOCKS_PER_ROW + block] = INFINITE_SCALE;
    SCOPED(free_layer) Layer layer = gemm_of(matrix);
    AUTO_FREE double *want = reference_layer(&layer, x, S);
    AUTO_FREE float *got = run_entry(entry, &layer, x, S);
    for (int s = 0; s < S; s++) {
        float *output = &got[s * OUTPUTS + row];
        CHECK_THAT(*output == (s % 2 ? -INFINITY : INFINITY), "row %d has %g", s, *output);
        want[s * OUTPUTS + row] = *output = 0;
    }
    check_close(got, want, S, OUTPUTS, GEMM_TOLERANCE);
}

SECTION(scale_byte_255_is_infinite_on_the_sum) {
    for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
        check_infinite_block(&ENTRIES[MATMUL], ROW_COUNTS[r], 19, 3);
        check_infinite_block(&ENTRIES[MATMUL], ROW_COUNTS[r], 2, 0);
        check_infinite_block(&FROM_HOST, ROW_COUNTS[r], OUTPUTS - 1, BLOCKS_PER_ROW - 1);
    }
}

typedef struct {
    float *y;
    const float *x;
    const unsigned char *weights[EXPERT_MATRICES];
    const unsigned char *scales[EXPERT_MATRICES];
    int S, D, I;
    float b1, b2;
} Call;

static int gemm(Call a) {
    return coli_cuda_matmul_mxfp4(a.y, a.x, a.weights[GATE], a.scales[GATE], a.S, a.D, a.I);
}

static int expert(Call a) {
    return coli_cuda_expert_mxfp4(a.y, a.x, a.weights[GATE], a.scales[GATE], a.weights[UP],
                                  a.scales[UP], a.weights[DOWN], a.scales[DOWN], a.S, a.D, a.I,
                                  a.b1, a.b2);
}

static void check_bad_arrays(int (*call)(Call), Call good, int matrices) {
    CHECK_BAD_FIELD(call(bad), y, NULL, "y is NULL");
    CHECK_BAD_FIELD(call(bad), x, NULL, "x is NULL");
    for (int m = 0; m < matrices; m++) {
        CHECK_BAD_FIELD(call(bad), weights[m], NULL, "is NULL");
        CHECK_BAD_FIELD(call(bad), scales[m], NULL, "is NULL");
    }
    CHECK_BAD_FIELD(call(bad), S, 0, "S must");
    CHECK_BAD_FIELD(call(bad), D, 0, "positive");
    CHECK_BAD_FIELD(call(bad), I, -1, "positive");
    /* Terabytes from small arrays: reading them before the refusal would crash. */
    good.D = 1 << 20;
    CHECK_BAD_FIELD(call(bad), I, 1 << 24, "memory");
}

SECTION(bad_input) {
    static const float BAD_CAPS[] = {0, -1, NAN, INFINITY};
    static const unsigned char ZEROS[MXFP4_BLOCK * MXFP4_BLOCK];
    set_option("COLI_CUDA_LOG", "off");
    place_sentinels();
    Call good = {outputs[false],
                 inputs[false],
                 {ZEROS, ZEROS, ZEROS},
                 {ZEROS, ZEROS, ZEROS},
                 1,
                 MXFP4_BLOCK,
                 MXFP4_BLOCK,
                 4,
                 25};
    check_bad_arrays(gemm, good, 1);
    check_bad_arrays(expert, good, EXPERT_MATRICES);
    for (int c = 0; c < COUNT_OF(BAD_CAPS); c++) {
        CHECK_BAD_FIELD(expert(bad), b1, BAD_CAPS[c], "b1");
        CHECK_BAD_FIELD(expert(bad), b2, BAD_CAPS[c], "b2");
    }
    CHECK_OK(gemm(good) && expert(good));
}

SECTION(mxfp4_calls_need_no_ordinal_0) {
    /* One weight of 1 at a scale of 1, in every matrix. */
    static const unsigned char W = 0x02;
    static const unsigned char S = 127;
    static const float X = 0.5;
    const double want[] = {X, 4 * tanh(X / 4) * sigmoid(X) * 25 * tanh(X / 25.0)};
    CHECK_OK(reopen_as((int[]){1}, 1));
    Placed y = place_output(HOST, COUNT_OF(want));
    CHECK_OK(coli_cuda_matmul_mxfp4(y.pointer, &X, &W, &S, 1, 1, 1));
    CHECK_OK(coli_cuda_expert_mxfp4(y.pointer + 1, &X, &W, &S, &W, &S, &W, &S, 1, 1, 1, 4, 25));
    check_placed(y, want, 1);
    CHECK_OK(reopen_devices());
}

TEST_MAIN(1)

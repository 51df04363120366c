/* Activations far larger than the rest of their row, on weights that all but ignore them. */
#include "support/support.h"

enum { OUTPUTS = 72, ROWS = 5, MAX_OUTLIERS = 32, MAX_COLUMNS = 20000 };

static const double LARGE_SHARE_TOLERANCE = 3e-5;
static const int ROW_COUNTS[] = {1, 3, 16, 70};
static const FormatId ROW_SCALED[] = {Q8, Q4, Q2};

/* The columns that may be large. E8 and some GGUF types have no zero weight, so in formats of
 * blocks they fill whole blocks. */
typedef struct {
    int count;
    int of[MAX_COLUMNS];
} Columns;

static Columns muted;

static void mute_column(Matrix *matrix, int col) {
    int fmt = matrix->format->fmt;
    size_t bits = matrix->format->bits;
    const GgufType *type = gguf_type(matrix->format);
    for (int row = 0; row < matrix->O; row++) {
        unsigned char *packed = matrix->weights + row * row_bytes(matrix);
        if (type) {
            memset(packed + col / type->cols * type->bytes, 0, type->bytes);
        } else if (fmt == FMT_F32) {
            ((float *)packed)[col] = 0;
        } else if (fmt == FMT_E8) {
            memset(packed + col / E8_BLOCK * E8_BLOCK_BYTES + E8_SCALE_AT, 0, sizeof(uint16_t));
        } else {
            int zero = bits == 8 || fmt == FMT_MXFP4 ? 0 : 1 << (bits - 1);
            int shift = col * bits % 8;
            packed[col * bits / 8] &= ~(((1 << bits) - 1) << shift);
            packed[col * bits / 8] |= zero << shift;
        }
    }
}

/* Uploaded, with zero weights on `count` columns, which become `muted`. */
static Matrix muted_matrix(FormatId format, int I, int O, int count) {
    Matrix matrix = random_matrix(format, I, O, 0);
    int block = format == E8 ? E8_BLOCK : whole_blocks(format, 1);
    int span = block > 1 ? (count + block - 1) / block * block : I;
    muted.count = count;
    for (int i = 0; i < count; i++) {
        muted.of[i] = i * (span / count) + random_below(span / count);
        mute_column(&matrix, muted.of[i]);
    }
    upload(&matrix);
    return matrix;
}

static Layer muted_layer(Kind kind, FormatId format, int I, int count) {
    seed_random(I + count);
    Layer layer = {kind, {muted_matrix(format, I, OUTPUTS, count)}, I, OUTPUTS, 1};
    if (kind == EXPERT) {
        layer.matrices[UP] = random_matrix(format, I, OUTPUTS, 0);
        for (int i = 0; i < count; i++) {
            mute_column(&layer.matrices[UP], muted.of[i]);
        }
        upload(&layer.matrices[UP]);
        FormatId down = whole_blocks(format, OUTPUTS) == OUTPUTS ? format : Q4;
        layer.matrices[DOWN] = resident_matrix(down, OUTPUTS, I, 0);
        layer.outputs = I;
    }
    return layer;
}

/* One row has no outlier, and the others more and more, of sizes spread up to `largest`. */
static float *rows_with_outliers(int I, double largest) {
    float *x = random_floats(ROWS * I);
    for (int row = 1; row < ROWS; row++) {
        int count = row == 1 ? 1 : muted.count * (row - 1) / (ROWS - 2);
        for (int i = 0; i < count; i++) {
            double size = i % 2 == 0 ? largest : pow(largest, random_below(100) / 100.0);
            x[row * I + muted.of[i]] = i % 3 ? size : -size;
        }
    }
    return x;
}

/* Checks every row against f64, and that no batch or entry point changes its bits. */
static void check_layer(Layer layer, float *x, double tolerance, int turn) {
    size_t in = layer.inputs, out = layer.outputs;
    AUTO_FREE double *want = reference_layer(&layer, x, ROWS);
    AUTO_FREE float *alone = allocate(ROWS * out, sizeof(float));
    for (int row = 0; row < ROWS; row++) {
        AUTO_FREE float *got = run_entry(host_entry(layer.kind), &layer, x + row * in, 1);
        memcpy(alone + row * out, got, out * sizeof(float));
    }
    check_close(alone, want, ROWS, out, tolerance);
    for (int i = 0; i < ENTRY_COUNT * COUNT_OF(ROW_COUNTS); i++) {
        const Entry *entry = &ENTRIES[i % ENTRY_COUNT];
        int S = ROW_COUNTS[i / ENTRY_COUNT];
        bool sampled = on_cpu_backend() || quick_run();
        if (entry->kind != layer.kind || !takes_rows(entry, S) || (sampled && (i + turn) % 7)) {
            continue;
        }
        AUTO_FREE float *batch = allocate(S * in, sizeof(float));
        for (int s = 0; s < S; s++) {
            memcpy(batch + s * in, x + (s + i) % ROWS * in, in * sizeof(float));
        }
        AUTO_FREE float *got = run_entry(entry, &layer, batch, S);
        for (int s = 0; s < S; s++) {
            check_close(got + s * out, want + (s + i) % ROWS * out, 1, out, tolerance);
            check_same_bits(got + s * out, alone + (s + i) % ROWS * out, 1, out);
        }
    }
    free(x);
    free_layer(&layer);
}

static void check_muted(int I, int count, double largest, double tolerance) {
    for (int f = Q8; f < FORMAT_COUNT; f++) {
        for (Kind kind = 0; kind < KIND_COUNT; kind++) {
            if ((f != E8 || I > 2 * E8_BLOCK) && !quick_skips(f + kind + count, 5)) {
                describe_case("%d of %d columns up to %g", count, I, largest);
                Layer layer = muted_layer(kind, f, I, count);
                check_layer(layer, rows_with_outliers(I, largest), tolerance, f);
            }
        }
    }
}

SECTION(few_outliers_on_zero_weights) {
    check_muted(4096, 1, 1e4, GEMM_TOLERANCE);
    check_muted(1100, 4, 1e9, GEMM_TOLERANCE);
    check_muted(576, MAX_OUTLIERS, 3e38, GEMM_TOLERANCE);
    check_muted(65, MAX_OUTLIERS, 1e9, GEMM_TOLERANCE);
    /* Just too small to leave the limbs. */
    check_muted(330, MAX_OUTLIERS, 45, GEMM_TOLERANCE);
}

SECTION(an_eighth_of_the_columns) {
    check_muted(1024, 1024 / 8, 1e12, LARGE_SHARE_TOLERANCE);
    check_muted(1024, 1024 / 8, 55, LARGE_SHARE_TOLERANCE);
}

SECTION(gguf_types) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        int I = whole_blocks(f, 1100);
        Layer layer = muted_layer(f % 2 ? GEMM : EXPERT, f, I, MAX_OUTLIERS);
        check_layer(layer, rows_with_outliers(I, 3e38), GEMM_TOLERANCE, f);
        if (!quick_run()) {
            layer = muted_layer(GEMM, f, I, I / 8);
            check_layer(layer, rows_with_outliers(I, 1e9), LARGE_SHARE_TOLERANCE, f);
        }
    }
}

/* Longer than the quantize kernel holds in registers. */
SECTION(long_rows) {
    Layer layer = muted_layer(GEMM, Q4, MAX_COLUMNS, MAX_COLUMNS / 8);
    check_layer(layer, rows_with_outliers(MAX_COLUMNS, 1e7), LARGE_SHARE_TOLERANCE, 0);
}

static void check_ordinary(FormatId format, int I, int count) {
    describe_case("%d of %d columns", count, I);
    I = whole_blocks(format, I);
    muted.count = count;
    for (int i = 0; i < count; i++) {
        muted.of[i] = i == 0 ? I - 1 : random_below(I);
    }
    check_layer(random_layer(GEMM, format, I, OUTPUTS + 1), rows_with_outliers(I, 1e5),
                GEMM_TOLERANCE, format);
}

SECTION(outliers_on_ordinary_weights) {
    for (int f = Q8; f < ALL_FORMAT_COUNT; f++) {
        check_ordinary(f, 1100, MAX_OUTLIERS);
    }
}

/* Ordinary values times `unit`, and in each row so many of up to `size` times that. */
static float *rows_with_own_outliers(int I, const int counts[ROWS], double unit, double size) {
    float *x = random_floats(ROWS * I);
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < counts[row]; i++) {
            x[row * I + random_below(I)] = size * (i % 3 ? 1 : -0.7);
        }
    }
    multiply(x, ROWS * I, unit);
    return x;
}

/* Neighbours in a batch share no gather, and lists end at every place of a round. */
SECTION(short_lists_in_their_own_columns) {
    static const int COUNTS[][ROWS] = {{4, 3, 0, 2, 4}, {5, 8, 1, 6, 7}};
    for (int f = Q8; f < ALL_FORMAT_COUNT; f++) {
        for (int c = 0; c < COUNT_OF(COUNTS); c++) {
            if (!quick_skips(f + c, 5)) {
                int I = whole_blocks(f, 1100);
                Layer layer = random_layer(GEMM, f, I, 3 * OUTPUTS);
                check_layer(layer, rows_with_own_outliers(I, COUNTS[c], 1, 1e4), GEMM_TOLERANCE, f);
            }
        }
    }
}

/* Hopper picks the codes for a tile of short lists out of shared memory, and gathers those of any
 * other. Tiles of both kinds follow each other here, whole or split, in pairs of blocks or alone.
 */
SECTION(short_and_long_lists_in_neighbouring_tiles) {
    enum { TILE_TOKENS = 64, S = 3 * TILE_TOKENS + 3, STRIDE = 5 };
    static const struct {
        int I;
        int O;
    } SHAPES[] = {{330, 760}, {4200, 130}, {700, 570}, {1100, 9000}};
    bool small = quick_run() || on_cpu_backend();
    for (int c = 0; c < (small ? 3 : COUNT_OF(SHAPES) * COUNT_OF(ROW_SCALED)); c++) {
        int I = SHAPES[c % COUNT_OF(SHAPES)].I, O = SHAPES[c % COUNT_OF(SHAPES)].O;
        FormatId format = ROW_SCALED[c % COUNT_OF(ROW_SCALED)];
        SCOPED(free_layer) Layer layer = random_layer(GEMM, format, I, O);
        AUTO_FREE float *x = random_floats(S * I);
        for (int s = 0; s < S; s++) {
            int count = s == TILE_TOKENS + 7 ? 6 : s / 8 % 3 == 1 ? 0 : random_below(5);
            /* Some rows have theirs in a few columns, which they share. */
            int span = s % 3 ? I : 6;
            for (int i = 0; i < count; i++) {
                x[s * I + I - 1 - random_below(span)] = i % 2 ? 1e4f : -3e5f;
            }
        }
        describe_case("%s, %d to %d", FORMATS[format].name, I, O);
        check_batch_against_rows(&layer, x, S, STRIDE);
    }
}

/* Codes meet outliers before their row's scale does, and must neither overflow nor vanish. */
SECTION(outliers_at_the_ends_of_the_range) {
    enum { I = 4096 };
    static const int COUNTS[ROWS] = {1, 4, 7, 9, 32};
    for (int f = 0; f < COUNT_OF(ROW_SCALED); f++) {
        check_layer(random_layer(GEMM, ROW_SCALED[f], I, OUTPUTS),
                    rows_with_own_outliers(I, COUNTS, 1, 3e38), GEMM_TOLERANCE, f);
        check_layer(random_layer(GEMM, ROW_SCALED[f], I, OUTPUTS),
                    rows_with_own_outliers(I, COUNTS, 0x1p-124, 200), GEMM_TOLERANCE, f);
    }
}

/* Inputs that are as small as the scales are large, and the reverse. */
SECTION(row_scales_at_the_ends_of_the_range) {
    enum { I = 1100 };
    static const int COUNTS[ROWS] = {0, 1, 4, 9, 32};
    static const double SCALES[] = {0x1p127, 0x1p120, 0x1p-124};
    for (int f = 0; f < COUNT_OF(ROW_SCALED); f++) {
        for (int s = 0; s < COUNT_OF(SCALES); s++) {
            describe_case("scales of %g", SCALES[s]);
            Matrix matrix = random_matrix(ROW_SCALED[f], I, OUTPUTS, 0);
            for (int row = 0; row < OUTPUTS; row++) {
                ((float *)matrix.scales)[row] = SCALES[s] * (row % 2 ? 1.3 : -0.7);
            }
            double unit = SCALES[s] > 1 ? 0x1p-100 : 0x1p100;
            check_layer(gemm_of(matrix), rows_with_own_outliers(I, COUNTS, unit, 1e4),
                        GEMM_TOLERANCE, f + s);
        }
    }
}

/* Under scales of either sign, so that a zero that only one kernel adds shows in the bits. */
SECTION(rows_of_zero_weights) {
    enum { I = 1100 };
    static const int COUNTS[ROWS] = {0, 3, 9, 20, 32};
    Matrix matrix = random_matrix(Q8, I, OUTPUTS, 0);
    memset(matrix.weights, 0, OUTPUTS / 2 * row_bytes(&matrix));
    check_layer(gemm_of(matrix), rows_with_own_outliers(I, COUNTS, 1, 1e4), GEMM_TOLERANCE, 0);
}

/* The order of their terms shows in the bits. Each width shares them among other warps. */
SECTION(long_lists_on_ordinary_weights) {
    static const int WIDTHS[] = {512, 1024, 1280, 2560};
    for (int f = Q8; f < ALL_FORMAT_COUNT; f++) {
        for (int w = 0; w < COUNT_OF(WIDTHS); w++) {
            if (!quick_skips(f + w, 7)) {
                check_ordinary(f, WIDTHS[w], WIDTHS[w] / 8);
            }
        }
    }
}

/* Large columns meet group scales that are as much smaller, in an input and in a hidden row. */
SECTION(large_groups_with_small_scales) {
    enum { I = 4096, FIRST = 1024, COUNT = 128, FACTOR = 1 << 10 };
    static const FormatId GROUPED[] = {Q4_G32, Q4_G64, Q4_G128, FP8};
    for (int f = 0; f < COUNT_OF(GROUPED); f++) {
        for (Kind kind = 0; kind < KIND_COUNT; kind++) {
            Matrix matrix = random_matrix(GROUPED[f], I, OUTPUTS, 0);
            int group = GROUPED[f] == FP8 ? FP8_BLOCK : matrix.format->gs;
            for (size_t i = 0; i < scale_bytes(&matrix) / sizeof(float); i += I / group) {
                multiply((float *)matrix.scales + i + FIRST / group, COUNT / group, 1.0 / FACTOR);
            }
            Layer layer = gemm_of(matrix);
            if (kind == EXPERT) {
                Matrix up = random_matrix(F32, OUTPUTS, I, 0);
                multiply((float *)up.weights + FIRST * OUTPUTS, COUNT * OUTPUTS, FACTOR);
                upload(&up);
                Matrix gate = resident_matrix(Q4_G24, OUTPUTS, I, 0);
                layer = (Layer){EXPERT, {gate, up, layer.matrices[GATE]}, OUTPUTS, OUTPUTS, 1};
            }
            float *x = random_floats(ROWS * layer.inputs);
            for (int row = 0; kind == GEMM && row < ROWS; row++) {
                multiply(x + row * I + FIRST, COUNT, FACTOR);
            }
            check_layer(layer, x, GEMM_TOLERANCE, f);
        }
    }
}

/* Its folder describes it. */
EMBED_FILE(TRAINED_FILE, "benchmarks/data/massive-activations.safetensors");

/* Output by output: a few huge ones dominate the L2 norm, and would hide the others' error. */
SECTION(massive_activations_of_a_trained_model) {
    enum { S = 4, I = 1536, O = 128 };
    static struct {
        double y[S][O];
        float scales[O][I / 32];
        float x[S][I];
        unsigned char weights[O][I / 2];
    } data;
    uint64_t header_bytes;
    memcpy(&header_bytes, TRAINED_FILE, sizeof header_bytes);
    memcpy(&data, TRAINED_FILE + sizeof header_bytes + header_bytes, sizeof data);
    Matrix matrix = random_matrix(Q4_G32, I, O, 0);
    memcpy(matrix.weights, data.weights, sizeof data.weights);
    memcpy(matrix.scales, data.scales, sizeof data.scales);
    SCOPED(free_layer) Layer layer = gemm_of(matrix);
    AUTO_FREE float *got = run_entry(&ENTRIES[MATMUL], &layer, data.x[0], S);
    for (int s = 0; s < S; s++) {
        int close = 0;
        for (int o = 0; o < O; o++) {
            close += relative_error(got + s * O + o, &data.y[s][o], 1) <= GEMM_TOLERANCE;
        }
        CHECK_THAT(close >= O * 9 / 10, "only %d outputs of row %d are accurate", close, s);
    }
}

/* An identity matrix gives back the rounded rows. */
static float *rounded_rows(FormatId format, const float *x, int S, int I) {
    enum { E4M3_ONE = 0x38 };
    Matrix identity = random_matrix(format, I, I, 0);
    memset(identity.weights, 0, weight_bytes(&identity));
    for (size_t i = 0; i < (size_t)I; i++) {
        identity.weights[i * I + i] = format == FP8 ? E4M3_ONE : 1;
    }
    fill_with(identity.scales, scale_bytes(&identity) / sizeof(float), 1);
    SCOPED(free_layer) Layer layer = gemm_of(identity);
    return run_entry(&ENTRIES[MATMUL], &layer, x, S);
}

/* Heavy tails put small values on few steps, where another choice of outliers would show. */
SECTION(kernels_round_as_the_reference_backend) {
    enum { S = 60, I = 1500 };
    if (on_cpu_backend()) {
        report_skip("the kernels against the model of the quantizer", "it needs a GPU");
        return;
    }
    AUTO_FREE float *x = random_floats(S * I);
    for (int i = 0; i < S * I; i++) {
        int s = i / I;
        x[i] /= pow((1 + random_below(1 << 20)) / (double)(1 << 20), s % 10 * 0.3);
        x[i] = s < S / 2 || random_below(1 + s % 7 * 12) == 0 ? x[i] : 0;
    }
    for (FormatId format = Q8; format <= FP8; format += FP8 - Q8) {
        float *got = rounded_rows(format, x, S, I);
        if (format == FP8 && memcmp(got, x, S * I * sizeof(float)) == 0) {
            report_skip("the rounding for FP8", "this tier multiplies it in f32");
            free(got);
            continue;
        }
        set_option("COLI_CUDA_BACKEND", "cpu");
        CHECK(reopen_devices());
        AUTO_FREE float *want = rounded_rows(format, x, S, I);
        set_option("COLI_CUDA_BACKEND", NULL);
        CHECK(reopen_devices());
        int differing = 0, changed = 0;
        for (int i = 0; i < S * I; i++) {
            differing += fabs(got[i] - want[i]) > 4e-7 * fabs(want[i]);
            changed += fabs(x[i] - want[i]) > 4e-7 * fabs(want[i]);
        }
        CHECK_THAT(differing == 0 && changed > 0, "%d of %d rounded values differ", differing,
                   changed);
        free(got);
    }
}

TEST_MAIN(1)

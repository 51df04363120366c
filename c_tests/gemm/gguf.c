/* GGUF's types through every entry point, at the edges of their blocks and of their scales. */
#include "support/support.h"

static const int ROW_COUNTS[] = {1, 2, 4, 5, 9, 16, 17, 33, 70, 130};

/* Rows that are odd multiples of 32 where the type allows, and a GEMM's last tile is not full. */
static Layer ragged_layer(Kind kind, FormatId format) {
    if (kind == GEMM) {
        return random_layer(GEMM, format, whole_blocks(format, 590), 77);
    }
    return random_layer(EXPERT, format, whole_blocks(format, 210), whole_blocks(format, 91));
}

SECTION(every_entry_point) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        for (Kind kind = 0; kind < KIND_COUNT; kind++) {
            SCOPED(free_workload) Workload workload = random_workload(ragged_layer(kind, f));
            for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
                /* The reference backend has the same loop for any number of rows. */
                int entries = quick_run() || (on_cpu_backend() && r > 0) ? 1 : ENTRY_COUNT;
                if (!quick_skips(r + kind, 3)) {
                    check_some_entries(&workload, ROW_COUNTS[r], f + r, entries);
                }
            }
        }
    }
}

static void check_gemm(FormatId format, int I, int O, int most_rows) {
    SCOPED(free_workload) Workload workload = random_workload(random_layer(GEMM, format, I, O));
    check_every_weight(workload.layer.matrices);
    const int rows[] = {1, 7, most_rows};
    for (int r = 0; r < COUNT_OF(rows); r++) {
        check_entry(&ENTRIES[r % 2 ? MATMUL : PIPE_GEMM], &workload, rows[r]);
    }
}

SECTION(shapes) {
    /* I, O and the most rows: from one block to rows that are split. */
    static const int SHAPES[][3] = {{32, 17, 40},    {96, 1, 40},    {160, 200, 40}, {256, 16, 513},
                                    {1024, 272, 65}, {4128, 50, 40}, {14336, 19, 20}};
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        for (int s = 0; s < COUNT_OF(SHAPES); s++) {
            if (!quick_skips(f + s, 4)) {
                check_gemm(f, whole_blocks(f, SHAPES[s][0]), SHAPES[s][1], SHAPES[s][2]);
            }
        }
    }
}

SECTION(floats_in_rows_of_any_length) {
    static const int COLUMNS[] = {1, 2, 3, 7, 31, 33, 63, 65, 127, 129, 333, 4099};
    for (int i = 0; i < COUNT_OF(COLUMNS); i++) {
        check_gemm(F16, COLUMNS[i], 17 + i, 40);
        check_gemm(BF16, COLUMNS[i], 17 + i, 40);
    }
}

SECTION(rows_alone_and_in_batches) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        for (Kind kind = 0; kind < KIND_COUNT; kind++) {
            SCOPED(free_layer) Layer layer = ragged_layer(kind, f);
            for (int r = 1; r < COUNT_OF(ROW_COUNTS); r++) {
                int S = ROW_COUNTS[r];
                int e = kind == GEMM ? r % 2 : EXPERT_MLP + r % (GROUP_ISSUE - EXPERT_MLP);
                if (ENTRIES[e].kind == kind && !quick_skips(f + r, 5)) {
                    check_rows_alone(&ENTRIES[e], &layer, S, 1 + S / 3);
                }
            }
        }
        if (!quick_run()) {
            SCOPED(free_layer) Layer split = random_layer(GEMM, f, whole_blocks(f, 4128), 24);
            check_rows_alone(&ENTRIES[PIPE_GEMM], &split, 3, 1);
            check_rows_alone(&ENTRIES[PIPE_GEMM], &split, 70, 23);
        }
    }
}

/* 31 formats are coprime to an expert's three matrices, so each format takes every place. */
SECTION(mixed_with_every_other_format) {
    enum { SIDE = 256 };
    FormatId formats[ALL_FORMAT_COUNT];
    int rows[ALL_FORMAT_COUNT], ones[ALL_FORMAT_COUNT];
    for (int f = 0; f < ALL_FORMAT_COUNT; f++) {
        formats[f] = 7 * f % ALL_FORMAT_COUNT;
        rows[f] = ROW_COUNTS[f % 8];
        ones[f] = 1;
    }
    int count = quick_run() ? 11 : ALL_FORMAT_COUNT;
    SCOPED(free_table)
    Table table = random_table((TablePlan){count, count, SIDE, SIDE, formats, ALL_FORMAT_COUNT, 0});
    check_group(&table, ones, count);
    check_group(&table, rows, count);
    SCOPED(free_routing) Routing routing = random_routing(&table, 40, 6);
    check_moe(&table, &routing, 0);
}

SECTION(attention_weights) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        /* S, H, Q, R, V, K, T. The projection's rows are H x V long. */
        const Shape shapes[] = {{3, 2, 19, 6, whole_blocks(f, 96) / 2, whole_blocks(f, 150), 20},
                                {18, 4, 32, 64, 64, 512, 24}};
        for (int s = 0; s < COUNT_OF(shapes); s++) {
            if (!quick_skips(f + s, COUNT_OF(shapes))) {
                SCOPED(free_mla) Mla problem = random_mla(f, shapes[s]);
                check_mla(&problem);
            }
        }
    }
}

SECTION(delta_weights) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        DeltaShape shape = {4, 2, 20, whole_blocks(f, 72) / 4, 4, whole_blocks(f, 130)};
        SCOPED(free_delta) Delta layer = random_delta((DeltaPlan){shape, f, .split = f % 2});
        load_random_state(&layer, true, true);
        check_delta_steps(&layer, 2);
    }
}

SECTION(updates) {
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        SCOPED(free_layer) Layer layer = ragged_layer(GEMM, f);
        Matrix *matrix = layer.matrices;
        redraw(matrix);
        CHECK_OK((f % 2 ? coli_cuda_tensor_update
                        : coli_cuda_tensor_overwrite)(matrix->tensor, matrix->weights, NULL));
        check_every_weight(matrix);
    }
}

/* More than one staging slot holds, in rows of an odd number of bytes where the type has them. */
SECTION(an_upload_in_several_pieces) {
    static const FormatId CHOICES[] = {GGUF_MXFP4, Q6_K, BF16};
    for (int c = 0; c < (quick_run() ? 1 : COUNT_OF(CHOICES)); c++) {
        Matrix row = {&FORMATS[CHOICES[c]], .I = whole_blocks(CHOICES[c], 4321)};
        int O = (17 << 20) / row_bytes(&row), ids[300];
        SCOPED(free_matrix) Matrix matrix = resident_matrix(CHOICES[c], row.I, O, 0);
        for (int s = 0; s < COUNT_OF(ids); s++) {
            ids[s] = s * (O - 1) / (COUNT_OF(ids) - 1);
        }
        check_embedded(&matrix, ids, COUNT_OF(ids));
    }
}

enum { INPUTS = 40, OUTPUTS = 43 };

/* Takes over the matrix and `x`. Each row of weights is measured by itself, over all inputs, so
 * that large rows cannot hide the error of small ones. */
static void check_each_output(Matrix matrix, float *x) {
    static const int BATCHES[] = {1, 4, 10, INPUTS};
    SCOPED(free_layer) Layer layer = gemm_of(matrix);
    check_every_weight(layer.matrices);
    AUTO_FREE double *reference = reference_layer(&layer, x, INPUTS);
    for (int b = quick_run(); b < COUNT_OF(BATCHES); b++) {
        float got[OUTPUTS * INPUTS];
        double want[OUTPUTS * INPUTS];
        for (int first = 0, S = BATCHES[b]; first < INPUTS; first += S) {
            AUTO_FREE float *y = run_entry(&ENTRIES[MATMUL], &layer, x + first * matrix.I, S);
            for (int i = 0; i < S * OUTPUTS; i++) {
                int at = i % OUTPUTS * INPUTS + first + i / OUTPUTS;
                got[at] = y[i];
                want[at] = reference[first * OUTPUTS + i];
            }
        }
        check_close(got, want, OUTPUTS, INPUTS, GEMM_TOLERANCE);
    }
    free(x);
}

static unsigned char *block_at(const Matrix *matrix, int row, int col) {
    const GgufType *type = gguf_type(matrix->format);
    return matrix->weights + row * row_bytes(matrix) + col / type->cols * type->bytes;
}

/* Even rows have one of the values throughout, and odd rows mix them. */
static int pick_for(int row, const int *values, int count) {
    return values[row % 2 ? random_below(count) : row / 2 % count];
}

SECTION(extreme_f16_scales) {
    /* Zero, subnormal, the least normal, one and the largest, with both signs. */
    static const int HALVES[] = {0, 0x8000, 1, 0x83FF, 0x400, 0xBC00, 0x7BFF, 0xFBFF};
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        const GgufType *type = gguf_type(&FORMATS[f]);
        if (type->half_count == 0) {
            continue;
        }
        Matrix matrix = random_matrix(f, whole_blocks(f, 600), OUTPUTS, 0);
        for (int row = 0; row < OUTPUTS; row++) {
            for (int col = 0; col < matrix.I; col += type->cols) {
                for (int h = 0; h < type->half_count; h++) {
                    store_16_bits(block_at(&matrix, row, col) + type->halves_at[h],
                                  pick_for(row, HALVES, COUNT_OF(HALVES)));
                }
            }
        }
        check_each_output(matrix, random_floats(INPUTS * matrix.I));
    }
}

/* Offsets then cancel most of what the unsigned codes add up to. */
SECTION(inputs_of_one_sign) {
    static const FormatId CHOICES[] = {Q4_K, Q4_1, Q5_1, Q2_K, Q5_K};
    enum { I = 4096 };
    for (int c = 0; c < (quick_run() ? 1 : COUNT_OF(CHOICES)); c++) {
        float *x = random_floats(INPUTS * I);
        for (int i = 0; i < INPUTS * I; i++) {
            x[i] = fabsf(x[i]);
        }
        check_each_output(random_matrix(CHOICES[c], I, OUTPUTS, 0), x);
    }
}

/* The inputs are as far to the other side, so that every result is a normal float. */
static void check_exponents(const int *exponents, int count, double input_size) {
    enum { I = 352 };
    describe_case("exponents from %d", exponents[0]);
    Matrix matrix = random_matrix(GGUF_MXFP4, I, OUTPUTS, 0);
    for (int row = 0; row < OUTPUTS; row++) {
        for (int col = 0; col < I; col += MXFP4_BLOCK) {
            *block_at(&matrix, row, col) = pick_for(row, exponents, count);
        }
    }
    float *x = random_floats(INPUTS * I);
    multiply(x, INPUTS * I, input_size);
    check_each_output(matrix, x);
}

SECTION(extreme_mxfp4_exponents) {
    check_exponents((int[]){0, 1, 2}, 3, 0x1p60);
    check_exponents((int[]){0, 127}, 2, 0x1p60);
    /* Up to the largest weights that GEMMs are good for. */
    check_exponents((int[]){214, 213, 200, 127}, 4, 0x1p-60);
}

typedef enum { ACROSS_ROWS, WITHIN_ROWS, BESIDE_ZERO_INPUTS } Spread;

/* Weights whose exponents go from `low` to `high`. */
static void check_spread(FormatId format, Spread spread, int low, int high) {
    enum { I = 333, LARGE_STRIDE = 5 };
    describe_case("spread %d from 2^%d to 2^%d", spread, low, high);
    Matrix matrix = random_matrix(format, I, OUTPUTS, 0);
    AUTO_FREE float *fractions = random_floats(OUTPUTS * I);
    for (int i = 0; i < OUTPUTS * I; i++) {
        const int exponents[] = {
            [ACROSS_ROWS] = low + i / I * 11 % OUTPUTS * (high - low) / (OUTPUTS - 1),
            [WITHIN_ROWS] = low + random_below(high - low + 1),
            [BESIDE_ZERO_INPUTS] = i % I % LARGE_STRIDE ? low : high,
        };
        double weight = ldexp(0.999 * fractions[i], exponents[spread]);
        store_16_bits(matrix.weights + 2 * i, (format == F16 ? half_bits : bf16_bits)(weight));
    }
    float *x = random_floats(INPUTS * I);
    for (int i = 0; i < INPUTS * I && spread == BESIDE_ZERO_INPUTS; i++) {
        x[i] = i % I % LARGE_STRIDE ? x[i] : 0;
    }
    check_each_output(matrix, x);
}

SECTION(floats_of_widely_different_sizes) {
    for (Spread spread = ACROSS_ROWS; spread <= BESIDE_ZERO_INPUTS; spread++) {
        check_spread(F16, spread, -22, 16);
        check_spread(BF16, spread, -16, 4);
        check_spread(BF16, spread, -90, 90);
    }
}

SECTION(memory) {
    /* I, O, and whether the shape is whole tiles. */
    static const int SHAPES[][3] = {{64, 16, true},   {192, 48, true}, {1280, 80, true},
                                    {4096, 32, true}, {31, 3, false},  {330, 72, false}};
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        for (int s = 0; s < COUNT_OF(SHAPES); s++) {
            SCOPED(free_matrix)
            Matrix matrix = resident_matrix(f, whole_blocks(f, SHAPES[s][0]), SHAPES[s][1], 0);
            describe_case("%s I=%d O=%d", matrix.format->name, matrix.I, matrix.O);
            size_t bytes = matrix_bytes(&matrix), vram = coli_cuda_tensor_vram(matrix.tensor);
            CHECK(coli_cuda_tensor_bytes(matrix.tensor) == bytes);
            check_tensor_stats(0, 1, bytes);
            CHECK_THAT(SHAPES[s][2] ? vram == coli_cuda_alloc_footprint(bytes) : vram >= bytes,
                       "%zu bytes take %zu", bytes, vram);
        }
    }
}

SECTION(refusals) {
    static const struct {
        int fmt;
        const char *cause;
    } OTHERS[] = {{116, "IQ2_XXS"}, {117, "IQ2_XS"}, {118, "IQ3_XXS"}, {119, "IQ1_S"},
                  {121, "IQ3_S"},   {122, "IQ2_S"},  {129, "IQ1_M"},   {134, "TQ1_0"},
                  {135, "TQ2_0"},   {140, "NVFP4"},  {141, "Q1_0"},    {142, "Q2_0"},
                  {104, "unknown"}, {200, "unknown"}};
    static const unsigned char ZEROS[1024];
    ColiCudaTensor *t = NULL;
    for (int i = 0; i < COUNT_OF(OTHERS); i++) {
        CHECK_REFUSED(coli_cuda_tensor_upload(&t, ZEROS, NULL, OTHERS[i].fmt, 256, 1, 0),
                      OTHERS[i].cause);
    }
    for (int f = F16; f < ALL_FORMAT_COUNT; f++) {
        int fmt = FORMATS[f].fmt, block = whole_blocks(f, 1);
        CHECK_REFUSED(coli_cuda_tensor_upload(&t, NULL, NULL, fmt, 256, 1, 0), "weights is NULL");
        if (block > 1) {
            CHECK_REFUSED(coli_cuda_tensor_upload(&t, ZEROS, NULL, fmt, block * 3 / 2, 1, 0),
                          "I must be a multiple of");
        }
    }
    CHECK(t == NULL);
}

TEST_MAIN(1)

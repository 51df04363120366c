/* A row's bits depend on neither the run, nor its batch, nor the entry point. */
#include "support/support.h"

enum { COLUMNS = 576, OUTPUTS = 72, MAX_ROWS = 513 };

static const int ROW_COUNTS[] = {1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 130, MAX_ROWS};

/* A batch that repeats a few rows, and the output of each row in a call of its own. */
typedef struct {
    float *x;
    float *y;
} LoneRows;

static LoneRows run_alone(const Layer *layer, int rows) {
    int distinct = quick_run() ? 3 : 11;
    LoneRows alone = {random_floats(rows * layer->inputs), random_floats(rows * layer->outputs)};
    for (int s = 0; s < rows; s++) {
        float *x = alone.x + s * layer->inputs;
        float *y = alone.y + s * layer->outputs;
        if (s < distinct) {
            /* Rows of different sizes expose a scale that is shared between them. */
            multiply(x, layer->inputs, 1 + s);
            float *result = run_entry(host_entry(layer->kind), layer, x, 1);
            memcpy(y, result, layer->outputs * sizeof(float));
            free(result);
        } else {
            memcpy(x, x - distinct * layer->inputs, layer->inputs * sizeof(float));
            memcpy(y, y - distinct * layer->outputs, layer->outputs * sizeof(float));
        }
    }
    return alone;
}

static void check_batches(Kind kind, FormatId format) {
    enum { QUICK_STRIDE = 11 };
    SCOPED(free_layer) Layer layer = random_layer(kind, format, COLUMNS, OUTPUTS);
    LoneRows alone = run_alone(&layer, MAX_ROWS + ENTRY_COUNT);
    for (int r = 0; r < COUNT_OF(ROW_COUNTS); r++) {
        int S = ROW_COUNTS[r];
        for (int e = 0; e < ENTRY_COUNT; e++) {
            if (ENTRIES[e].kind == kind && takes_rows(&ENTRIES[e], S) &&
                !quick_skips(format + r + e, QUICK_STRIDE)) {
                AUTO_FREE float *got =
                    run_entry(&ENTRIES[e], &layer, alone.x + e * layer.inputs, S);
                check_same_bits(got, alone.y + e * layer.outputs, S, layer.outputs);
            }
        }
    }
    free(alone.x);
    free(alone.y);
}

SECTION(rows_alone_and_in_batches) {
    for (int f = 0; f < FORMAT_COUNT; f++) {
        check_batches(GEMM, f);
        check_batches(EXPERT, f);
    }
}

/* On an H100 these take tiles of fewer rows or tokens, to fill their last wave. */
SECTION(smaller_tiles) {
    static const struct {
        FormatId format;
        int O;
        int S;
    } CASES[] = {{Q4_0, 4096, 512}, {Q4_K, 3300, 503}, {Q4_G64, 13000, 97}, {Q4, 4096, 512},
                 {Q6_K, 3300, 190}, {FP8, 4000, 503},  {F16, 13000, 97}};
    for (int c = 0; c < (quick_run() || on_cpu_backend() ? 1 : COUNT_OF(CASES)); c++) {
        SCOPED(free_layer) Layer layer = random_layer(GEMM, CASES[c].format, 512, CASES[c].O);
        check_rows_alone(&ENTRIES[PIPE_GEMM], &layer, quick_run() ? 9 : CASES[c].S, 13);
    }
}

/* On an H100, or in a quick run on four SMs, the last tiles are a warpgroup shorter. Every input
 * has an outlier. */
SECTION(tiles_of_two_heights) {
    enum { I = 256, STRIDE = 13 };
    static const FormatId CHOICES[] = {Q4_K, Q4, Q8_0, FP8};
    bool small = quick_run() || on_cpu_backend();
    int O = small ? 1200 : 14300, S = small ? 64 : 512;
    for (int c = 0; c < (small ? 2 : COUNT_OF(CHOICES)); c++) {
        SCOPED(free_layer) Layer layer = random_layer(GEMM, CHOICES[c], I, O);
        AUTO_FREE float *x = random_floats(S * I);
        for (int s = 0; s < S; s++) {
            x[s * I + random_below(I)] = 1e3f;
        }
        describe_case("%s", FORMATS[CHOICES[c]].name);
        check_batch_against_rows(&layer, x, S, STRIDE);
    }
}

/* Codes, sub-scales and minimums are nearly all the largest, and so are activations of one sign. */
SECTION(the_largest_sums_of_a_block) {
    enum { I = 1024, O = 48, S = 24, HALVES_BYTES = 4 };
    static const FormatId CHOICES[] = {Q4_K, Q4_1};
    for (int c = 0; c < COUNT_OF(CHOICES); c++) {
        Matrix matrix = random_matrix(CHOICES[c], I, O, 0);
        for (size_t at = 0; at < weight_bytes(&matrix); at++) {
            if (at % gguf_type(matrix.format)->bytes >= HALVES_BYTES) {
                matrix.weights[at] = 0xff - (random_below(16) == 0);
            }
        }
        SCOPED(free_layer) Layer layer = gemm_of(matrix);
        AUTO_FREE float *x = random_floats(S * I);
        for (int i = 0; i < S * I; i++) {
            x[i] = (i / I % 2 ? -1 : 1) + x[i] / 1024;
        }
        describe_case("%s", matrix.format->name);
        check_batch_against_rows(&layer, x, S, 1);
        check_batch_against_rows(&layer, x, 3, 1);
    }
}

/* Nearly all codes are the lowest, and the activations' lower limbs are too. The sum of their
 * products has more bits than a float. The second half of a row, on zero weights, only sets its
 * amax. */
SECTION(the_largest_sums_of_a_run) {
    enum { I = 512, O = 48, S = 24, TOP_LIMB = 65536, LOWEST_LIMBS = -128 * 256 - 128 };
    static const struct {
        FormatId format;
        int block_bytes, first_code_byte, code_bytes;
    } CASES[] = {{Q5_0, 22, 2, 20}, {Q6_K, 210, 0, 192}};
    for (int c = 0; c < COUNT_OF(CASES); c++) {
        Matrix matrix = random_matrix(CASES[c].format, I, O, 0);
        size_t half_row = row_bytes(&matrix) / 2;
        for (size_t at = 0; at < weight_bytes(&matrix); at++) {
            int byte = at % CASES[c].block_bytes - CASES[c].first_code_byte;
            if (at / half_row % 2) {
                matrix.weights[at] = 0;
            } else if (byte >= 0 && byte < CASES[c].code_bytes) {
                matrix.weights[at] = byte % 16 == 8;
            }
        }
        SCOPED(free_layer) Layer layer = gemm_of(matrix);
        AUTO_FREE float *x = random_floats(S * I);
        for (int i = 0; i < S * I; i++) {
            x[i] = i % I < I / 2 ? TOP_LIMB + LOWEST_LIMBS + random_below(4) : 127 * TOP_LIMB;
        }
        describe_case("%s", matrix.format->name);
        check_batch_against_rows(&layer, x, S, 1);
        /* The sum of the upper two limbs then comes closest to what a float holds. */
        for (int i = 0; i < S * I; i++) {
            x[i] = (i / I % 2 ? -1 : 1) * (127 * TOP_LIMB - random_below(512));
        }
        check_batch_against_rows(&layer, x, S, 1);
    }
}

/* Splits of five stages start in the middle of the rounds that a wide block loads. */
SECTION(splits_of_an_odd_length) {
    enum { I = 5120, O = 16, S = 9 };
    for (FormatId format = Q4; format <= Q2; format++) {
        SCOPED(free_layer) Layer layer = random_layer(GEMM, format, I, O);
        AUTO_FREE float *x = random_floats(S * I);
        check_batch_against_rows(&layer, x, S, 1);
    }
}

static void check_group_members(TablePlan plan, const int *rows, bool pinned) {
    SCOPED(free_table) Table table = random_table(plan);
    AUTO_FREE float *x = random_floats(sum_of(rows, plan.count) * table.width);
    AUTO_FREE float *together = pinned ? run_pinned(&table, rows, plan.count, x, true)
                                       : run_group(&table, rows, plan.count, x);
    for (int c = 0; c < plan.count; c++) {
        describe_case("last row of expert %d of %d, which has %d", c, plan.count, rows[c]);
        size_t last = (sum_of(rows, c + 1) - 1) * table.width;
        AUTO_FREE float *alone = run_entry(&ENTRIES[EXPERT_MLP], &table.experts[c], x + last, 1);
        check_same_bits(together + last, alone, 1, table.width);
    }
}

static const FormatId EXACT[] = {Q4, Q8, Q4_G64, Q2, Q4_G32, Q4_G128, Q4_G256, E8, MXFP4, Q4};
static const TablePlan EXACT_TABLE = {7, 7, COLUMNS, OUTPUTS, EXACT, COUNT_OF(EXACT), false};

SECTION(rows_alone_and_in_groups) {
    static const int UNEVEN[] = {1, 70, 9, 2, 130, 17, 33};
    static const int FEW[] = {1, 4, 2, 1, 5, 3};
    TablePlan plan = EXACT_TABLE;
    check_group_members(plan, UNEVEN, false);
    plan.format_count = 1;
    check_group_members(plan, UNEVEN, false);
    plan.formats = NULL;
    check_group_members(plan, UNEVEN, true);
    plan.count = COUNT_OF(FEW);
    check_group_members(plan, FEW, false);
}

/* colibri pins a group to get each row's own bits, which every call here gives anyway. */
SECTION(pinned_rows_alone_and_in_batches) {
    static const int ROWS[] = {17, 70};
    for (int f = 0; f < FORMAT_COUNT; f++) {
        SCOPED(free_layer) Layer layer = random_layer(EXPERT, f, COLUMNS, OUTPUTS);
        for (int r = 0; r < COUNT_OF(ROWS); r++) {
            if (!quick_skips(f + r, COUNT_OF(ROWS))) {
                check_rows_alone(&ENTRIES[GROUP_PINNED], &layer, ROWS[r], quick_run() ? 69 : 5);
            }
        }
    }
}

SECTION(tokens_alone_and_in_routed_batches) {
    enum { TOKENS = 90, TOP_K = 4, TOKEN_STRIDE = 22 };
    SCOPED(free_table) Table table = random_table(EXACT_TABLE);
    SCOPED(free_routing) Routing batch = random_routing(&table, TOKENS, TOP_K);
    AUTO_FREE float *together = run_moe(&table, &batch, HOST);
    for (int s = 0; s < TOKENS; s += TOKEN_STRIDE) {
        describe_case("token %d of %d", s, TOKENS);
        Routing one = {1, TOP_K, batch.ids + s * TOP_K, batch.weights + s * TOP_K,
                       batch.x + s * COLUMNS};
        AUTO_FREE float *alone = run_moe(&table, &one, 0);
        check_same_bits(together + s * COLUMNS, alone, 1, COLUMNS);
    }
}

SECTION(equal_calls) {
    enum { S = 70 };
    AUTO_FREE float *x = random_floats(S * COLUMNS);
    for (int f = 0; f < FORMAT_COUNT; f++) {
        for (Kind kind = 0; kind < KIND_COUNT; kind++) {
            SCOPED(free_layer) Layer layer = random_layer(kind, f, COLUMNS, OUTPUTS);
            AUTO_FREE float *first = run_entry(host_entry(kind), &layer, x, S);
            for (int repeat = 0; repeat < (quick_run() ? 1 : 3); repeat++) {
                AUTO_FREE float *again = run_entry(host_entry(kind), &layer, x, S);
                check_same_bits(again, first, S, layer.outputs);
            }
        }
    }
}

/* A projecting form is attention followed by a GEMM, to the bit. */
static void check_projection(const Mla *problem, const float *ctx) {
    Layer projection = gemm_of(problem->o_proj);
    int S = problem->shape.S;
    AUTO_FREE float *want = run_entry(&ENTRIES[MATMUL], &projection, ctx, S);
    for (int f = PROJECT_BATCH; f < PROJECT_RAGGED; f++) {
        AUTO_FREE float *got = run_form(&FORMS[f], problem);
        check_same_bits(got, want, S, projection.outputs);
    }
}

static void check_queries_alone(FormatId format, Shape shape) {
    int samples = quick_run() ? 2 : 6;
    size_t width = context_width(shape);
    SCOPED(free_mla) Mla problem = random_mla(format, shape);
    /* Tokens of different sizes expose a scale taken from rows that a query does not see. */
    multiply(problem.latent + (shape.T - 1) * shape.K, shape.K, 4);
    multiply(problem.latent + shape.T / 2 * shape.K, shape.K, 1e-9);
    AUTO_FREE float *batch = run_form(&FORMS[ABSORB_BATCH], &problem);
    AUTO_FREE float *resident = run_form(&FORMS[ABSORB_BATCH_DEV], &problem);
    check_same_bits(resident, batch, shape.S, width);
    check_projection(&problem, batch);
    for (int sample = 0; sample < samples; sample++) {
        int s = sample * (shape.S - 1) / (samples - 1);
        describe_case("query %d of S=%d T=%d", s, shape.S, shape.T);
        Mla one = query_range(&problem, s, 1);
        AUTO_FREE float *alone = run_form(&FORMS[sample % ABSORB_FORMS], &one);
        check_same_bits(batch + s * width, alone, 1, width);
    }
}

SECTION(queries_alone_and_in_batches) {
    static const struct {
        FormatId format;
        Shape shape;
    } CASES[] = {
        /* S, H, Q, R, V, K, T */
        {Q4, {20, 16, 32, 64, 32, 512, 270}},     {F32, {40, 3, 9, 70, 17, 531, 140}},
        {Q4_G24, {70, 20, 7, 6, 9, 50, 70}},      {Q4_G64, {6, 64, 16, 64, 16, 512, 1027}},
        {Q8, {130, 4, 16, 64, 16, 512, 1100}},    {Q2, {600, 2, 8, 8, 16, 32, 4400}},
        {F32, {70, 16, 16, 64, 16, 512, 100}},    {Q4_G32, {70, 3, 288, 6, 80, 531, 75}},
        {Q4_G128, {37, 2, 64, 8, 144, 200, 40}},  {Q8, {9, 5, 96, 0, 16, 70, 33}},
        {Q4_G32, {150, 2, 96, 40, 16, 130, 150}}, {Q4_G64, {270, 70, 32, 64, 32, 512, 280}},
    };
    for (int c = 0; c < COUNT_OF(CASES); c++) {
        describe_case("host against device batch");
        if (!quick_run() || CASES[c].shape.T < 280) {
            check_queries_alone(CASES[c].format, CASES[c].shape);
        }
    }
}

/* Enough outputs for the f32 tiles, which small matrices never reach. */
SECTION(f32_kernels_on_a_full_gpu) {
    static const FormatId CHOICES[] = {F32, Q4_G2, Q4_G24, F16};
    for (int c = 0; c < COUNT_OF(CHOICES) && !quick_skips(c, 2); c++) {
        SCOPED(free_layer) Layer layer = random_layer(GEMM, CHOICES[c], c % 2 ? 45 : 1190, 2900);
        check_rows_alone(&ENTRIES[PIPE_GEMM], &layer, 200, 67);
    }
}

TEST_MAIN(1)

/* The settings that trade accuracy for speed: int4 activations, two limbs, and f16. */
#include <strings.h>

#include "support/support.h"

enum { WIDTH = 288, HIDDEN = 96, INT4_MAX_CODE = 7 };

/* A value this many steps or fewer from a rounding tie may round either way in f32. */
static const double TIE_MARGIN = 5e-4;
static const double TWO_LIMB_MIN_ERROR = 1e-6;
static const double TWO_LIMB_MAX_ERROR = 2e-3;
static const FormatId ONLY_Q4 = Q4;

static bool saw_near_tie;

static void round_to_int4(double *row, int count) {
    double amax = 0;
    for (int i = 0; i < count; i++) {
        amax = fmax(amax, fabs(row[i]));
    }
    double step = amax / INT4_MAX_CODE;
    for (int i = 0; i < count && step > 0; i++) {
        double code = rint(row[i] / step);
        saw_near_tie |= fabs(row[i] / step - code) > 0.5 - TIE_MARGIN;
        row[i] = code * step;
    }
}

/* Draws a row until none of its roundings is near a tie, so the model is exact for it. */
static void draw_clear_row(const Layer *expert, double magnitude, float *x, double *want) {
    do {
        saw_near_tie = false;
        fill_random(x, expert->inputs);
        multiply(x, expert->inputs, magnitude);
        double *y = reference_adjusted(expert, x, 1, round_to_int4);
        memcpy(want, y, expert->outputs * sizeof(double));
        free(y);
    } while (saw_near_tie);
}

/* Checks every row of a group against the model, and returns the output. */
static float *run_rounded_group(const Table *table, const int *rows, int count) {
    static const double MAGNITUDES[] = {1, 3, 0.01, 0, 40};
    int total = sum_of(rows, count);
    AUTO_FREE float *x = allocate(total * table->width, sizeof(float));
    AUTO_FREE double *want = allocate(total * table->width, sizeof(double));
    for (int c = 0; c < count; c++) {
        for (int s = sum_of(rows, c); s < sum_of(rows, c + 1); s++) {
            draw_clear_row(&table->experts[c % table->distinct],
                           MAGNITUDES[s % COUNT_OF(MAGNITUDES)], x + s * table->width,
                           want + s * table->width);
        }
    }
    float *got = run_group(table, rows, count, x);
    check_close(got, want, total, table->width, GEMM_TOLERANCE);
    return got;
}

static Table q4_table(int width, int hidden) {
    return random_table((TablePlan){MAX_GROUP, 3, width, hidden, &ONLY_Q4, 1, false});
}

static void set_int4_mode(const char *on, const char *min_rows) {
    set_option("COLI_CUDA_TC_INT4", on);
    set_option("COLI_CUDA_TC_MIN_ROWS", min_rows);
}

SECTION(int4_rounds_every_row) {
    static const int ROWS[] = {1, 9, 2, 70, 8, 17, 33};
    static const int ONES[] = {1, 1, 1, 1};
    SCOPED(free_table) Table table = q4_table(WIDTH, HIDDEN);
    set_int4_mode("1", "1");
    for (int count = 1; count <= COUNT_OF(ROWS); count += 2) {
        free(run_rounded_group(&table, ROWS, count));
    }
    free(run_rounded_group(&table, ONES, COUNT_OF(ONES)));
    set_int4_mode(NULL, NULL);
}

/* With every weight 1/32 and every input 1, gate and up are 1 and each output is silu(1). */
SECTION(int4_reaches_the_ninth_row) {
    enum { SIDE = 32, S = 9, TWO_ONES = 0x99 };
    SCOPED(free_matrix) Matrix matrix = random_matrix(Q4, SIDE, SIDE, 0);
    memset(matrix.weights, TWO_ONES, weight_bytes(&matrix));
    fill_with(matrix.scales, SIDE, 1.0f / SIDE);
    upload(&matrix);
    Layer expert = {EXPERT, {matrix, matrix, matrix}, SIDE, SIDE, 1};
    float x[S * SIDE];
    double want[S * SIDE];
    for (int i = 0; i < S * SIDE; i++) {
        x[i] = 1;
        want[i] = 1 / (1 + exp(-1));
    }
    set_int4_mode("1", NULL);
    AUTO_FREE float *got = run_entry(&ENTRIES[EXPERT_GROUP], &expert, x, S);
    check_close(got, want, S, SIDE, GEMM_TOLERANCE);
    set_int4_mode(NULL, NULL);
}

SECTION(int4_needs_enough_rows) {
    SCOPED(free_table) Table table = q4_table(WIDTH, HIDDEN);
    describe_case("the default of 8 rows");
    set_int4_mode("1", NULL);
    free(run_rounded_group(&table, (int[]){8, 9}, 2));
    check_group(&table, (int[]){20, 7}, 2);
    describe_case("a minimum of 3 rows");
    set_int4_mode("1", "3");
    free(run_rounded_group(&table, (int[]){3, 3}, 2));
    check_group(&table, (int[]){2, 9}, 2);
    describe_case("switched off");
    set_int4_mode("0", "1");
    check_group(&table, (int[]){9, 9}, 2);
    set_int4_mode(NULL, NULL);
}

SECTION(int4_leaves_other_calls_exact) {
    static const FormatId ONE_Q8[] = {Q4, Q4, Q4, Q4, Q4, Q8};
    static const FormatId GROUPED = Q4_G32;
    Table tables[] = {q4_table(WIDTH + 2, HIDDEN), q4_table(WIDTH, HIDDEN + 2),
                      random_table((TablePlan){2, 2, WIDTH, HIDDEN, ONE_Q8, 6, false}),
                      random_table((TablePlan){2, 2, WIDTH, HIDDEN, &GROUPED, 1, false})};
    set_int4_mode("1", "1");
    for (int t = 0; t < COUNT_OF(tables); t++) {
        check_group(&tables[t], (int[]){9, 9}, 2);
        free_table(&tables[t]);
    }
    for (int e = 0; e < ENTRY_COUNT; e++) {
        if (e != EXPERT_GROUP && takes_rows(&ENTRIES[e], 9)) {
            SCOPED(free_workload)
            Workload workload = random_workload(random_layer(ENTRIES[e].kind, Q4, WIDTH, HIDDEN));
            check_entry(&ENTRIES[e], &workload, 9);
        }
    }
    set_int4_mode(NULL, NULL);
}

SECTION(int4_follows_the_pin) {
    static const int ROWS[] = {9, 20};
    int total = sum_of(ROWS, COUNT_OF(ROWS));
    SCOPED(free_table) Table table = q4_table(WIDTH, HIDDEN);
    AUTO_FREE float *x = random_floats(total * WIDTH);
    for (int pinned = 0; pinned < 2; pinned++) {
        describe_case("pin_small_batch=%d", pinned);
        set_int4_mode(pinned ? "0" : "1", NULL);
        AUTO_FREE float *want = run_group(&table, ROWS, COUNT_OF(ROWS), x);
        set_int4_mode("1", NULL);
        AUTO_FREE float *got = run_pinned(&table, ROWS, COUNT_OF(ROWS), x, pinned);
        check_same_bits(got, want, total, WIDTH);
    }
    set_int4_mode(NULL, NULL);
}

/* The outputs of one group for each row count, with the given instruction. */
static void run_with_instruction(const char *name, const int *rows, int count, float **outputs) {
    describe_case("COLI_CUDA_INT4_MMA=%s", name);
    set_option("COLI_CUDA_INT4_MMA", name);
    CHECK_OK(reopen_devices());
    seed_random(1);
    SCOPED(free_table) Table table = q4_table(WIDTH, HIDDEN);
    for (int r = 0; r < count; r++) {
        outputs[r] = run_rounded_group(&table, (int[]){rows[r], rows[r]}, 2);
    }
}

SECTION(int4_instructions_agree) {
    static const int ROWS[] = {1, 9, 70};
    float *through_s8[COUNT_OF(ROWS)];
    float *through_s4[COUNT_OF(ROWS)];
    set_option("COLI_CUDA_INT4_MMA", "s4");
    const char *tier = getenv("COLI_CUDA_TIER");
    if (tier && strcasecmp(tier, "portable") == 0 && !reopen_devices()) {
        report_skip("s4 on the portable tier", coli_cuda_last_error());
    } else {
        set_int4_mode("1", "1");
        run_with_instruction("s8", ROWS, COUNT_OF(ROWS), through_s8);
        run_with_instruction("s4", ROWS, COUNT_OF(ROWS), through_s4);
        set_int4_mode(NULL, NULL);
        for (int r = 0; r < COUNT_OF(ROWS); r++) {
            describe_case("s4 against s8, two experts of %d rows", ROWS[r]);
            check_same_bits(through_s4[r], through_s8[r], 2 * ROWS[r], WIDTH);
            free(through_s4[r]);
            free(through_s8[r]);
        }
    }
    set_option("COLI_CUDA_INT4_MMA", NULL);
    CHECK_OK(reopen_devices());
}

static void check_two_limbs(Kind kind, FormatId format) {
    enum { MAX_ROWS = 130 };
    static const int ROWS[] = {1, 4, 9, 16, 33, 65};
    int width = whole_blocks(format, WIDTH);
    SCOPED(free_layer)
    Layer layer = random_layer(kind, format, width, whole_blocks(format, HIDDEN));
    AUTO_FREE float *x = random_floats(MAX_ROWS * width);
    AUTO_FREE double *want = reference_layer(&layer, x, MAX_ROWS);
    AUTO_FREE float *all = run_entry(host_entry(kind), &layer, x, MAX_ROWS);
    double error = check_close(all, want, MAX_ROWS, layer.outputs, TWO_LIMB_MAX_ERROR);
    if (FORMATS[format].exact) {
        CHECK_THAT(error >= TWO_LIMB_MIN_ERROR, "error %.2e is too small for two limbs", error);
        for (int r = 0; r < COUNT_OF(ROWS); r++) {
            if (!quick_skips(format + kind + r, 2)) {
                AUTO_FREE float *part =
                    run_entry(host_entry(kind), &layer, x + (r + 1) * width, ROWS[r]);
                check_same_bits(part, all + (r + 1) * layer.outputs, ROWS[r], layer.outputs);
            }
        }
    }
}

SECTION(two_limbs) {
    set_option("COLI_CUDA_LIMBS", "2");
    for (int f = 0; f < ALL_FORMAT_COUNT; f++) {
        check_two_limbs(GEMM, f);
        check_two_limbs(EXPERT, f);
    }
    set_option("COLI_CUDA_LIMBS", NULL);
}

static void check_limbs_ignored(FormatId format) {
    static const int ROWS[] = {1, 9, 70};
    SCOPED(free_layer) Layer layer = random_layer(EXPERT, format, WIDTH, HIDDEN);
    for (int r = 0; r < COUNT_OF(ROWS); r++) {
        AUTO_FREE float *x = random_floats(ROWS[r] * WIDTH);
        AUTO_FREE float *want = run_entry(&ENTRIES[EXPERT_MLP], &layer, x, ROWS[r]);
        set_option("COLI_CUDA_LIMBS", "2");
        AUTO_FREE float *got = run_entry(&ENTRIES[EXPERT_MLP], &layer, x, ROWS[r]);
        set_option("COLI_CUDA_LIMBS", NULL);
        check_same_bits(got, want, ROWS[r], WIDTH);
    }
}

SECTION(floats_ignore_limbs) {
    check_limbs_ignored(FP8);
    check_limbs_ignored(F16);
    check_limbs_ignored(BF16);
}

/* Frees the layer and `x`. Only formats that `wgmma` multiplies are rounded. */
static void check_f16(Layer layer, float *x, int S, double tolerance) {
    enum { MOST_EXACT_ROWS = 16 };
    const Entry *entry = &ENTRIES[layer.kind == GEMM ? PIPE_GEMM : PIPE_MOE];
    AUTO_FREE double *want = reference_layer(&layer, x, S);
    AUTO_FREE float *exact = run_entry(entry, &layer, x, MOST_EXACT_ROWS);
    set_option("COLI_CUDA_F16", "1");
    AUTO_FREE float *few = run_entry(entry, &layer, x, MOST_EXACT_ROWS);
    AUTO_FREE float *all = run_entry(entry, &layer, x, S);
    set_option("COLI_CUDA_F16", NULL);
    check_same_bits(few, exact, MOST_EXACT_ROWS, layer.outputs);
    double error = check_close(all, want, S, layer.outputs, tolerance);
    const Format *format = layer.matrices[0].format;
    if (format->exact || format == &FORMATS[FP8] || format == &FORMATS[F16]) {
        check_rounded_by_tier(error > GEMM_TOLERANCE);
    }
    free(x);
    free_layer(&layer);
}

SECTION(f16_operands) {
    static const int ROWS[] = {17, 40, 90, 128, 150};
    /* The last has columns enough for split-K. */
    static const int SHAPES[][2] = {{256, 530}, {832, 200}, {4352, 72}};
    for (int i = 0; i < ALL_FORMAT_COUNT * COUNT_OF(SHAPES); i++) {
        FormatId format = i / COUNT_OF(SHAPES);
        const int *shape = SHAPES[i % COUNT_OF(SHAPES)];
        int I = whole_blocks(format, shape[0]), S = ROWS[i % COUNT_OF(ROWS)];
        if (!quick_skips(i, 4)) {
            check_f16(random_layer(GEMM, format, I, shape[1]), random_floats(S * I), S,
                      F16_TOLERANCE);
        }
    }
    /* On an H100 its last tiles are a warpgroup shorter. */
    if (!quick_run() && !on_cpu_backend()) {
        check_f16(random_layer(GEMM, Q4_K, 256, 14300), random_floats(512 * 256), 512,
                  F16_TOLERANCE);
    }
    check_f16(random_layer(EXPERT, Q4_K, 512, 256), random_floats(70 * 512), 70,
              F16_EXPERT_TOLERANCE);
}

SECTION(a_pinned_group_ignores_f16) {
    SCOPED(free_layer) Layer layer = random_layer(EXPERT, Q4, WIDTH, HIDDEN);
    set_option("COLI_CUDA_F16", "1");
    check_rows_alone(&ENTRIES[GROUP_PINNED], &layer, 70, 23);
    set_option("COLI_CUDA_F16", NULL);
}

/* Scales that rise along a row, far outside the f16 range, and in each row of activations one that
 * dwarfs the rest on a group of zero weights. */
SECTION(f16_operands_of_any_size) {
    enum { GROUP = 32, GROUPS = 24, I = GROUP * GROUPS, O = 40, S = 70 };
    static const double SIZES[] = {1e-25, 1, 1e20};
    for (int size = 0; size < COUNT_OF(SIZES); size++) {
        Matrix matrix = random_matrix(Q4_G32, I, O, 0);
        float *scales = matrix.scales;
        for (int i = 0; i < O * GROUPS; i++) {
            scales[i] *= i % GROUPS == 0 ? 0 : SIZES[size] * ldexp(1, i % GROUPS + i / GROUPS % 3);
        }
        float *x = random_floats(S * I);
        for (int row = 0; row < S; row++) {
            x[row * I + row % GROUP] = 1e9;
        }
        multiply(x, S * I, 1 / SIZES[size]);
        check_f16(gemm_of(matrix), x, S, F16_TOLERANCE);
    }
}

TEST_MAIN(1)

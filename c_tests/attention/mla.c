/* Absorbed multi-head latent attention (MLA) in all eight forms, at odd shapes and with hard
 * values. */
#include "support/pointwise.h"

/* GLM's cache widths, and widths that no vector load fits. Q and V are small to save time. */
static const Shape GLM_CACHE = {.S = 3, .H = 16, .Q = 16, .R = 64, .V = 16, .K = 512, .T = 300};
static const Shape ODD_CACHE = {.S = 5, .H = 5, .Q = 7, .R = 70, .V = 9, .K = 531, .T = 150};
static const Shape *const CACHES[] = {&GLM_CACHE, &ODD_CACHE};

/* Beyond this many multiplications the reference is sampled. */
static const double REFERENCE_BUDGET = 3e7;

static void check_shape(FormatId format, Shape shape) {
    SCOPED(free_mla) Mla problem = random_mla(format, shape);
    double work = (double)shape.S * shape.H * shape.T * (2 * shape.K + shape.R);
    /* An odd stride reaches different heads in different queries. */
    problem.sample_stride = (int)(work / REFERENCE_BUDGET) | 1;
    check_mla(&problem);
}

SECTION(heads_and_lengths) {
    static const int HEADS[] = {1, 16, 20, 64, 128};
    static const int LENGTHS[] = {1, 15, 17, 64, 65, 1025, 4097};
    for (int h = 0; h < COUNT_OF(HEADS); h++) {
        for (int t = 0; t < COUNT_OF(LENGTHS); t++) {
            if (!quick_skips(h + t, COUNT_OF(HEADS))) {
                Shape shape = GLM_CACHE;
                shape.H = HEADS[h];
                shape.T = LENGTHS[t];
                shape.S = shape.T == 1 ? 1 : 2;
                check_shape(Q4, shape);
            }
        }
    }
}

SECTION(odd_widths) {
    static const Shape SHAPES[] = {
        /* S, H, Q, R, V, K, T */
        {1, 1, 1, 1, 16, 1, 1},         {4, 20, 1, 1, 1, 17, 15},
        {15, 3, 5, 3, 7, 33, 15},       {2, 20, 33, 7, 17, 130, 65},
        {3, 16, 24, 32, 20, 256, 64},   {3, 2, 9, 63, 19, 511, 17},
        {3, 16, 8, 64, 16, 513, 65},    {3, 16, 8, 65, 16, 512, 65},
        {2, 20, 12, 128, 10, 640, 17},  {2, 1, 13, 130, 33, 1030, 1025},
        {2, 64, 6, 10, 6, 50, 4097},    {2, 2, 8, 8, 16, 4160, 64},
        {2, 16, 192, 64, 256, 512, 65},
    };
    for (int s = 0; s < COUNT_OF(SHAPES); s++) {
        check_shape(s % FORMAT_COUNT, SHAPES[s]);
    }
}

/* Q in whole chunks and V in whole tiles take tensor cores, alone and in a batch. */
SECTION(projections_of_whole_tiles) {
    static const FormatId CHOICES[] = {Q8, Q4, Q4_G32, Q4_G64, Q4_G128};
    /* S, H, Q, R, V, K, T */
    static const Shape SHAPES[] = {{3, 2, 288, 6, 80, 531, 9},
                                   {37, 3, 64, 8, 144, 200, 40},
                                   {140, 2, 32, 100, 16, 130, 140},
                                   {9, 2, 32, 6, 32, 50, 9}};
    for (int i = 0; i < COUNT_OF(CHOICES) * COUNT_OF(SHAPES); i++) {
        check_shape(CHOICES[i / COUNT_OF(SHAPES)], SHAPES[i % COUNT_OF(SHAPES)]);
    }
}

SECTION(no_rotary_part) {
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        Shape shape = *CACHES[c];
        shape.R = 0;
        check_shape(Q4, shape);
    }
}

SECTION(causal_batches) {
    static const Shape SHAPES[] = {
        /* S, H, Q, R, V, K, T */
        {17, 16, 16, 64, 16, 512, 17}, {65, 20, 16, 64, 16, 512, 130},
        {130, 1, 9, 70, 17, 531, 140}, {1025, 2, 8, 8, 16, 32, 1025},
        {9, 128, 8, 64, 8, 512, 1030}, {70, 3, 8, 16, 16, 64, 4097},
    };
    for (int s = 0; s < (quick_run() ? 4 : COUNT_OF(SHAPES)); s++) {
        check_shape(s % 2 ? Q4_G64 : Q8, SHAPES[s]);
    }
}

/* Scales the cache, and q the other way, which leaves the scores as they were. */
static void rescale_cache(Mla *problem, double latent_factor, double rope_factor) {
    Shape shape = problem->shape;
    multiply(problem->latent, shape.T * shape.K, latent_factor);
    multiply(problem->rope, shape.T * shape.R, rope_factor);
    for (int pair = 0; pair < shape.S * shape.H; pair++) {
        float *q = problem->q + pair * (shape.Q + shape.R);
        multiply(q, shape.Q, 1 / latent_factor);
        multiply(q + shape.Q, shape.R, 1 / rope_factor);
    }
}

SECTION(cache_magnitudes) {
    static const double FACTORS[][2] = {{1e6, 1e6}, {1e-6, 1e-6}, {1e6, 1e-6}, {1e-6, 1e6}};
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        for (int f = 0; f < (quick_run() ? 1 : COUNT_OF(FACTORS)); f++) {
            describe_case("latent times %g, rope times %g", FACTORS[f][0], FACTORS[f][1]);
            SCOPED(free_mla) Mla problem = random_mla(Q4, *CACHES[c]);
            rescale_cache(&problem, FACTORS[f][0], FACTORS[f][1]);
            check_mla(&problem);
        }
    }
}

SECTION(flat_and_peaked_scores) {
    static const float FACTORS[] = {8, 0, -1};
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        for (int f = 0; f < (quick_run() ? 1 : COUNT_OF(FACTORS)); f++) {
            describe_case("scale times %g", FACTORS[f]);
            SCOPED(free_mla) Mla problem = random_mla(Q8, *CACHES[c]);
            problem.scale *= FACTORS[f];
            check_mla(&problem);
        }
    }
}

/* One token's score is far past what expf can hold, at the start, middle or end of the cache. */
SECTION(one_dominant_token) {
    enum { DOMINANT_SCORE = 300, POSITIONS = 3 };
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        Shape shape = *CACHES[c];
        for (int position = 0; position < (quick_run() ? 1 : POSITIONS); position++) {
            int token = position * (shape.T - shape.S) / (POSITIONS - 1);
            describe_case("token %d scores %d", token, DOMINANT_SCORE);
            SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
            for (int pair = 0; pair < shape.S * shape.H; pair++) {
                problem.q[pair * (shape.Q + shape.R) + shape.Q] = 1;
            }
            problem.rope[token * shape.R] = DOMINANT_SCORE / problem.scale;
            check_mla(&problem);
        }
    }
}

/* Some tokens are masked by one rope column. Nothing else of them, however large, may matter. */
SECTION(huge_masked_keys) {
    static const struct {
        float mask;
        double latent_factor;
    } CASES[] = {{-1e30f, 1e20}, {-1e9f, 1},    {-1e30f, 1},
                 {-3e38f, 1},    {-1e15f, 1e9}, {-1e37f, 1e28}};
    static const int TOKENS[] = {1, 37, 38, 127, 128, 140};
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        Shape shape = *CACHES[c];
        for (int i = 0; i < (quick_run() ? 1 : COUNT_OF(CASES)); i++) {
            describe_case("mask %g, latent times %g", CASES[i].mask, CASES[i].latent_factor);
            SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
            for (int pair = 0; pair < shape.S * shape.H; pair++) {
                problem.q[pair * (shape.Q + shape.R) + shape.Q] = 1;
            }
            for (int t = 0; t < COUNT_OF(TOKENS); t++) {
                problem.rope[TOKENS[t] * shape.R] = CASES[i].mask;
                multiply(problem.latent + TOKENS[t] * shape.K, shape.K, CASES[i].latent_factor);
            }
            check_mla(&problem);
        }
    }
}

/* A head with a zero in the mask's column sees those tokens, by their other columns. */
SECTION(a_mask_that_some_heads_ignore) {
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        Shape shape = *CACHES[c];
        SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
        for (int pair = 0; pair < shape.S * shape.H; pair++) {
            problem.q[pair * (shape.Q + shape.R) + shape.Q] = pair % 2;
        }
        for (int token = 1; token < shape.T; token += 3) {
            problem.rope[token * shape.R] = -1e30f;
        }
        check_mla(&problem);
    }
}

/* Spoils a value that only the last query may read, and checks the queries before it. */
static void check_earlier_queries(Mla *problem, float *value, float poison) {
    Mla earlier = query_range(problem, 0, problem->shape.S - 1);
    AUTO_FREE double *want = reference_mla(&earlier);
    float original = *value;
    *value = poison;
    AUTO_FREE float *got = run_form(&FORMS[ABSORB_BATCH_DEV], problem);
    check_close(got, want, earlier.shape.S, context_width(earlier.shape), ATTENTION_TOLERANCE);
    *value = original;
}

SECTION(non_finite_last_position) {
    static const float POISONS[] = {NAN, INFINITY};
    for (int c = 0; c < COUNT_OF(CACHES); c++) {
        Shape shape = *CACHES[c];
        SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
        float *last_query = problem.q + (shape.S - 1) * query_width(shape);
        for (int p = 0; p < COUNT_OF(POISONS); p++) {
            describe_case("%g in the last query", POISONS[p]);
            check_earlier_queries(&problem, last_query, POISONS[p]);
            describe_case("%g in the last rope row", POISONS[p]);
            check_earlier_queries(&problem, problem.rope + (shape.T - 1) * shape.R, POISONS[p]);
            describe_case("%g in the last latent row", POISONS[p]);
            check_earlier_queries(&problem, problem.latent + (shape.T - 1) * shape.K, POISONS[p]);
        }
        describe_case("a shorter cache after calls that held NaN");
        Mla shorter = query_range(&problem, 0, shape.S - 1);
        check_mla(&shorter);
    }
}

SECTION(new_cache_at_the_same_address) {
    Shape shape = GLM_CACHE;
    shape.S = 1;
    SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
    AUTO_FREE float *ctx = allocate(context_width(shape), sizeof(float));
    for (int round = 0; round < 2; round++) {
        fill_random(problem.latent, shape.T * shape.K);
        CHECK_OK(call_form(&FORMS[ABSORB], &problem, ctx));
        AUTO_FREE double *want = reference_mla(&problem);
        check_close(ctx, want, 1, context_width(shape), ATTENTION_TOLERANCE);
    }
}

/* The cache exceeds the library's workspace, and the batch's queries differ in their splits. */
SECTION(a_streamed_cache_gives_the_bits_of_a_resident_one) {
    if (!full_size_run()) {
        report_skip("a streamed cache", "it needs a GPU and a full run");
        return;
    }
    Shape shape = GLM_CACHE;
    shape.S = 40;
    shape.T = 81930;
    SCOPED(free_mla) Mla problem = random_mla(Q4, shape);
    size_t width = context_width(shape);
    AUTO_FREE float *resident = run_form(&FORMS[ABSORB_BATCH_DEV], &problem);
    AUTO_FREE float *streamed = run_form(&FORMS[ABSORB_BATCH], &problem);
    check_same_bits(streamed, resident, shape.S, width);
    Mla last = query_range(&problem, shape.S - 1, 1);
    AUTO_FREE float *alone = run_form(&FORMS[ABSORB], &last);
    check_same_bits(alone, resident + (shape.S - 1) * width, 1, width);
}

TEST_MAIN(1)

/* Tables of experts, and the routed layer whose picks are on the device. */
#include "support/support.h"

/* A table, with the host's copy of all that it was made from. */
typedef struct {
    Table table;
    ColiCudaExperts given;
    float *biases[EXPERT_MATRICES];
    ColiCudaExpertTable *handle;
} Experts;

static const ColiCudaActivation SILU = {0};

static ColiCudaExperts describe_table(const Table *table) {
    return (ColiCudaExperts){.size = sizeof(ColiCudaExperts),
                             .count = table->count,
                             .gates = table->handles[GATE],
                             .ups = table->handles[UP],
                             .downs = table->handles[DOWN]};
}

/* `biased` has a bit for each matrix. */
static Experts random_experts(TablePlan plan, int biased, ColiCudaActivation activation) {
    Experts e = {.table = random_table(plan)};
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        size_t count = (size_t)plan.count * (m == DOWN ? plan.width : plan.hidden);
        e.biases[m] = biased >> m & 1 ? random_between(count, -0.3, 0.3) : NULL;
    }
    e.given = describe_table(&e.table);
    e.given.gate_bias = e.biases[GATE];
    e.given.up_bias = e.biases[UP];
    e.given.down_bias = e.biases[DOWN];
    e.given.activation = activation;
    e.handle = coli_cuda_expert_table_create(&e.given);
    CHECK_OK(e.handle != NULL);
    describe_case("%d experts from %s, %d x %d, biases %d, activation %d", plan.count,
                  e.table.experts[0].matrices[GATE].format->name, plan.width, plan.hidden, biased,
                  activation.kind);
    return e;
}

static void free_experts(Experts *e) {
    coli_cuda_expert_table_free(e->handle);
    free_table(&e->table);
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        free(e->biases[m]);
    }
}

static double gated(ColiCudaActivation a, double g, double u) {
    if (a.limit > 0) {
        g = fmin(g, a.limit);
        u = fmax(fmin(u, a.limit), -a.limit);
    }
    switch (a.kind) {
    case COLI_CUDA_GATE_GELU_TANH:
        return u * g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
    case COLI_CUDA_GATE_GELU_ERF:
        return u * g / 2 * (1 + erf(g / sqrt(2)));
    case COLI_CUDA_GATE_SWIGLU_OSS:
        return (u + 1) * g * sigmoid((a.alpha ? a.alpha : 1.702f) * g);
    default:
        return u * silu(g);
    }
}

static double *biased_product(const Experts *e, int id, int m, const double *x) {
    const Matrix *matrix = &e->table.experts[id % e->table.distinct].matrices[m];
    double *y = reference_gemm(matrix, x, 1, 1);
    for (int i = 0; e->biases[m] && i < matrix->O; i++) {
        y[i] += e->biases[m][id * matrix->O + i];
    }
    return y;
}

/* Adds one token's picks to `y`. */
static void add_picks(const Experts *e, const Routing *r, int token, double *y) {
    size_t width = e->table.width;
    AUTO_FREE double *x = widen(r->x + token * width, width);
    for (int pick = token * r->top_k; pick < (token + 1) * r->top_k; pick++) {
        int id = r->ids[pick];
        if (id < 0 || id >= e->table.count) {
            continue;
        }
        const Matrix *down = &e->table.experts[id % e->table.distinct].matrices[DOWN];
        AUTO_FREE double *hidden = biased_product(e, id, GATE, x);
        AUTO_FREE double *up = biased_product(e, id, UP, x);
        for (int i = 0; i < down->I; i++) {
            hidden[i] = gated(e->given.activation, hidden[i], up[i]);
        }
        if (down->format->fmt == FMT_E8) {
            rotate(hidden, down->I);
        }
        AUTO_FREE double *out = biased_product(e, id, DOWN, hidden);
        for (size_t i = 0; i < width; i++) {
            y[i] += r->weights[pick] * out[i];
        }
    }
}

typedef enum { NO_RESIDUAL, IN_PLACE, APART, RESIDUAL_MODES } Residual;

/* Queues all tokens, `step` in a call, with the input's values as the residual. Ids outside the
 * table must be `stray`, which is 0 if there are none. */
static float *run(const Experts *e, const Routing *r, Residual mode, int step, int stray) {
    size_t width = e->table.width, top_k = r->top_k, S = r->S;
    describe_call("S=%d top_k=%d step=%d residual=%d", r->S, r->top_k, step, mode);
    SCOPED(free_placed) Placed x = place_input(0, r->x, S * width);
    SCOPED(free_placed) Placed ids = place_ints(0, r->ids, S * top_k);
    SCOPED(free_placed) Placed weights = place_input(0, r->weights, S * top_k);
    Placed y = mode == IN_PLACE ? place_input(0, r->x, S * width) : place_output(0, S * width);
    for (size_t s = 0; s < S; s += step) {
        float *residual = (mode == IN_PLACE ? y.pointer : x.pointer) + s * width;
        CHECK_OK(coli_cuda_pipe_experts(e->handle, y.pointer + s * width, x.pointer + s * width,
                                        mode == NO_RESIDUAL ? NULL : residual,
                                        (int *)ids.pointer + s * top_k, weights.pointer + s * top_k,
                                        fmin(step, S - s), top_k));
    }
    if (stray != 0) {
        check_reported("pipe_experts", "id", stray);
    }
    return collect(y);
}

/* Checks some tokens against f64, and for the bits that they have alone. */
static void check_layer(const Experts *e, const Routing *r, Residual mode, int stray) {
    enum { SAMPLES = 5 };
    size_t width = e->table.width;
    AUTO_FREE float *got = run(e, r, mode, r->S, stray);
    for (int s = r->S - 1; s >= 0; s -= 1 + r->S / SAMPLES) {
        AUTO_FREE double *want =
            mode == NO_RESIDUAL ? allocate(width, sizeof(double)) : widen(r->x + s * width, width);
        add_picks(e, r, s, want);
        check_close(got + s * width, want, 1, width, GEMM_TOLERANCE);
    }
    /* Each token alone, or where that would take long, in small batches. */
    AUTO_FREE float *alone = run(e, r, mode, r->S < 5000 ? 1 : 61, stray);
    check_same_bits(got, alone, r->S, width);
}

static void check_random(const Experts *e, int S, int top_k, int turn) {
    SCOPED(free_routing) Routing r = random_routing(&e->table, S, top_k);
    if (S * top_k > 2) {
        r.ids[1] = SKIPPED_ID;
    }
    /* Outliers in the input, which make some in the hidden rows too. */
    for (int s = 0; s < S; s += 3) {
        r.x[s * e->table.width + random_below(e->table.width)] *= turn % 2 ? 300 : 1;
    }
    check_layer(e, &r, turn % RESIDUAL_MODES, 0);
}

SECTION(every_format) {
    static const int TOKENS[] = {1, 2, 4, 23};
    for (FormatId f = 0; f < ALL_FORMAT_COUNT; f++) {
        if (quick_skips(f, 5)) {
            continue;
        }
        misalign_arrays(f % 4 == 2);
        TablePlan plan = {7, 3, whole_blocks(f, 200), whole_blocks(f, 70), &f, 1, false};
        SCOPED(free_experts) Experts e = random_experts(plan, 0, SILU);
        for (int t = 0; t < COUNT_OF(TOKENS); t++) {
            check_random(&e, TOKENS[t], 3, f + t);
        }
    }
    misalign_arrays(false);
}

SECTION(biases_and_activations) {
    static const ColiCudaActivation ACTIVATIONS[] = {
        {COLI_CUDA_GATE_SILU, 0, 0},          {COLI_CUDA_GATE_SILU, 0.5f, 0},
        {COLI_CUDA_GATE_GELU_TANH, 0, 0},     {COLI_CUDA_GATE_GELU_ERF, 0, 0},
        {COLI_CUDA_GATE_SWIGLU_OSS, 0.7f, 0}, {COLI_CUDA_GATE_SWIGLU_OSS, 0, 1.25f},
    };
    static const int BIASED[] = {4, 0, 1, 2, 7, 3};
    static const FormatId CHOICES[][3] = {{Q4_0, Q4_0, Q8}, {Q4, Q8, E8}};
    for (int i = 0; i < 2 * COUNT_OF(ACTIVATIONS); i++) {
        TablePlan plan = {5, 2, 160, 96, CHOICES[i % 2], 3, false};
        SCOPED(free_experts) Experts e = random_experts(plan, BIASED[i / 2], ACTIVATIONS[i / 2]);
        check_random(&e, 19, 4, i);
    }
}

/* More kinds of matrix than one launch of the scheduler serves, in every kind of arithmetic. */
SECTION(mixed_formats) {
    SCOPED(free_experts)
    Experts e = random_experts((TablePlan){40, 16, 130, 66, NULL, 0, false}, 4, SILU);
    check_random(&e, 3, 64, 1);
    check_random(&e, quick_run() ? 9 : 70, 5, 2);
}

SECTION(the_shapes_of_models) {
    static const FormatId PLAIN[] = {Q4_0}, MIXED[] = {Q4_K, Q4_K, Q6_K};
    static const struct {
        TablePlan plan;
        int top_k;
    } MODELS[] = {
        {{128, 2, 2048, 768, PLAIN, 1, false}, 8}, {{128, 2, 2048, 768, MIXED, 3, false}, 8},
        {{32, 1, 2880, 2880, PLAIN, 1, false}, 4}, {{256, 1, 7168, 2048, PLAIN, 1, false}, 8},
        {{8, 1, 1024, 14336, PLAIN, 1, false}, 2},
    };
    for (int m = 0; !quick_run() && m < (on_cpu_backend() ? 1 : COUNT_OF(MODELS)); m++) {
        SCOPED(free_experts) Experts e = random_experts(MODELS[m].plan, m == 2 ? 7 : 0, SILU);
        SCOPED(free_routing)
        Routing r = random_routing(&e.table, on_cpu_backend() ? 2 : 600, MODELS[m].top_k);
        AUTO_FREE float *alone = run(&e, &r, IN_PLACE, 1, 0);
        AUTO_FREE double *want = widen(r.x, e.table.width);
        add_picks(&e, &r, 0, want);
        check_close(alone, want, 1, e.table.width, GEMM_TOLERANCE);
        for (int step = 600; step > 1; step /= 6) {
            AUTO_FREE float *together = run(&e, &r, IN_PLACE, step, 0);
            check_same_bits(together, alone, r.S, e.table.width);
        }
    }
}

/* Few enough picks for the fused kernels, from more experts than a block holds the addresses of.
 * Gate and up have one format, and then two. */
SECTION(a_few_tokens_among_many_experts) {
    static const FormatId CHOICES[][3] = {{Q4_0, Q4_0, Q4}, {Q8_0, Q4_0, Q4}, {Q4_0, F16, Q8}};
    for (int c = 0; c < COUNT_OF(CHOICES); c++) {
        SCOPED(free_experts)
        Experts e = random_experts((TablePlan){1500, 3, 352, 100, CHOICES[c], 3, false}, 7, SILU);
        check_random(&e, 7, 9, 1);
        check_random(&e, 2, 64, 2);
        check_random(&e, 1, 64, 0);
    }
}

SECTION(uneven_routings) {
    static const FormatId FORMAT = Q4;
    SCOPED(free_experts)
    Experts e = random_experts((TablePlan){MAX_TABLE, 3, 64, 32, &FORMAT, 1, false}, 7, SILU);
    SCOPED(free_routing) Routing r = random_routing(&e.table, quick_run() ? 20 : 700, 3);
    check_layer(&e, &r, APART, 0);
    for (int id = SKIPPED_ID; id < MAX_TABLE; id += MAX_TABLE) {
        for (int pick = 0; pick < r.S * r.top_k; pick++) {
            r.ids[pick] = id;
        }
        check_layer(&e, &r, APART, 0);
    }
}

/* Tiles are chosen for the mean of the picks, here of 8 to 64 tokens or in f16 of 96. One expert
 * gets them all, which is more than a job takes. */
SECTION(one_busy_expert) {
    static const FormatId FORMAT = Q4_0;
    /* Experts and tokens. */
    static const int CASES[][2] = {{30, 600},  {26, 520}, {14, 600},
                                   {200, 600}, {90, 530}, {20, 600}};
    for (int c = 0; c < (quick_run() ? 3 : COUNT_OF(CASES)); c++) {
        TablePlan plan = {CASES[c][0], 2, 64, 224, &FORMAT, 1, false};
        SCOPED(free_experts) Experts e = random_experts(plan, 0, SILU);
        SCOPED(free_routing) Routing r = random_routing(&e.table, CASES[c][1], 1);
        for (int pick = 0; pick < r.S; pick++) {
            r.ids[pick] = 1;
        }
        check_layer(&e, &r, APART, 0);
        AUTO_FREE float *exact = run(&e, &r, NO_RESIDUAL, r.S, 0);
        AUTO_FREE double *want = widen(exact, r.S * plan.width);
        set_option("COLI_CUDA_F16", "1");
        AUTO_FREE float *rounded = run(&e, &r, NO_RESIDUAL, r.S, 0);
        set_option("COLI_CUDA_F16", NULL);
        check_close(rounded, want, r.S, plan.width, F16_EXPERT_TOLERANCE);
    }
}

/* The sorted picks take turns with scratch: first only the hidden rows, and then the outputs too.
 */
SECTION(long_prompts) {
    static const FormatId FORMAT = Q4;
    static const int SHAPES[][2] = {{32, 9000}, {2048, 5200}, {32, 140000}};
    for (int s = 0; s < (on_cpu_backend() ? !quick_run()
                         : quick_run()    ? 1
                                          : COUNT_OF(SHAPES));
         s++) {
        TablePlan plan = {11, 3, SHAPES[s][0], 32, &FORMAT, 1, false};
        SCOPED(free_experts) Experts e = random_experts(plan, s == 1 ? 5 : 0, SILU);
        check_random(&e, SHAPES[s][1], 8, s + 1);
    }
}

SECTION(ids_outside) {
    static const FormatId FORMAT = Q4_0;
    static const int STRAYS[] = {6, -2, 1 << 16, INT32_MAX, INT32_MIN};
    SCOPED(free_experts)
    Experts e = random_experts((TablePlan){6, 2, 96, 64, &FORMAT, 1, false}, 7, SILU);
    for (int s = 0; s < COUNT_OF(STRAYS); s++) {
        SCOPED(free_routing) Routing r = random_routing(&e.table, 1 + 4 * s, 3);
        for (int pick = 0; pick < r.S * r.top_k; pick += 2) {
            r.ids[pick] = STRAYS[s];
            r.weights[pick] = NAN;
        }
        check_layer(&e, &r, s % RESIDUAL_MODES, STRAYS[s]);
    }
}

/* Layers follow each other with no wait, each routed by what the one before has added. */
SECTION(behind_the_router) {
    enum { E = 16, D = 256, K = 4, S = 9, LAYERS = 6 };
    static const FormatId FORMAT = Q4_0;
    SCOPED(free_experts)
    Experts e = random_experts((TablePlan){E, E, D, 64, &FORMAT, 1, false}, 0, SILU);
    AUTO_FREE float *values = random_floats((S + E + 1) * D);
    float *results[2];
    for (int alone = 0; alone < 2; alone++) {
        Placed all = place_input(0, values, (S + E + 1) * D);
        SCOPED(free_placed) Placed scratch = place_output(0, S * (D + 2 * K));
        ColiCudaRouter call = {
            .size = sizeof call,
            .normed_dev = scratch.pointer,
            .weights_dev = scratch.pointer + S * D,
            .ids_dev = (int *)scratch.pointer + S * (D + K),
            .matrix_dev = all.pointer + S * D,
            .norm_dev = all.pointer + (S + E) * D,
            .tokens = alone ? 1 : S,
            .width = D,
            .experts = E,
            .top_k = K,
            .normalize = 1,
        };
        for (int turn = 0; turn < LAYERS * S; turn += call.tokens) {
            float *x = all.pointer + turn / LAYERS * alone * D;
            call.x_dev = x;
            CHECK_OK(coli_cuda_pipe_route(0, &call));
            CHECK_OK(coli_cuda_pipe_experts(e.handle, x, call.normed_dev, x, call.ids_dev,
                                            call.weights_dev, call.tokens, K));
        }
        results[alone] = collect(all);
    }
    CHECK(isfinite(results[0][0]) && results[0][0] != values[0]);
    check_same_bits(results[0], results[1], S, D);
    free(results[0]);
    free(results[1]);
}

/* One recording serves any picks, and ends with its table. */
SECTION(recorded) {
    enum { D = 128, K = 3, ROUNDS = 3 };
    static const FormatId FORMAT = Q4_0;
    for (int S = 1; S < 40; S += 30) {
        Experts e = random_experts((TablePlan){9, 9, D, 64, &FORMAT, 1, false}, 7, SILU);
        SCOPED(free_placed) Placed in = place_output(0, S * (D + 2 * K));
        SCOPED(free_placed) Placed y = place_output(0, S * D);
        float *weights = in.pointer + S * D;
        int *ids = (int *)weights + S * K;
        CHECK_OK(coli_cuda_record_begin(0));
        CHECK_OK(coli_cuda_pipe_experts(e.handle, y.pointer, in.pointer, NULL, ids, weights, S, K));
        ColiCudaRecording *step = coli_cuda_record_end(0);
        for (int round = 0; round < ROUNDS; round++) {
            SCOPED(free_routing) Routing r = random_routing(&e.table, S, K);
            AUTO_FREE float *want = run(&e, &r, NO_RESIDUAL, S, 0);
            AUTO_FREE float *got = allocate(S * D, sizeof(float));
            CHECK_OK(coli_cuda_pipe_upload(0, in.pointer, r.x, S * D * sizeof(float)));
            CHECK_OK(coli_cuda_pipe_upload(0, weights, r.weights, S * K * sizeof(float)));
            CHECK_OK(coli_cuda_pipe_upload(0, ids, r.ids, S * K * sizeof(int)));
            CHECK_OK(coli_cuda_recording_launch(step));
            CHECK_OK(coli_cuda_pipe_download(0, y.pointer, got, S * D * sizeof(float)));
            check_same_bits(got, want, S, D);
        }
        free_experts(&e);
        CHECK_REFUSED(coli_cuda_recording_launch(step), "stale");
        coli_cuda_recording_free(step);
    }
}

SECTION(a_table_keeps_its_tensors) {
    static const FormatId FORMAT = Q8;
    Counters before = read_counters(0);
    SCOPED(free_experts)
    Experts e = random_experts((TablePlan){1, 1, 64, 32, &FORMAT, 1, false}, 0, SILU);
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        coli_cuda_tensor_free(e.table.experts[0].matrices[m].tensor);
        e.table.experts[0].matrices[m].tensor = NULL;
    }
    SCOPED(free_matrix) Matrix successor = resident_matrix(Q8, 64, 32, 0);
    check_random(&e, 2, 2, 0);
    coli_cuda_expert_table_free(e.handle);
    check_tensor_stats(0, before.tensors + 1, before.bytes + matrix_bytes(&successor));
    e.handle = NULL;
}

SECTION(refused_tables) {
    static const FormatId FORMAT = Q4;
    place_sentinels();
    SCOPED(free_table) Table table = random_table((TablePlan){2, 2, 64, 32, &FORMAT, 1, false});
    SCOPED(free_table) Table spread = random_table((TablePlan){2, 2, 64, 32, &FORMAT, 1, true});
    ColiCudaExperts good = describe_table(&table), apart = describe_table(&spread);
    ColiCudaTensor *holed[] = {table.handles[UP][0], NULL};
    CHECK_HARMLESS(coli_cuda_expert_table_create(NULL), "experts is NULL");
    CHECK_HARMLESS(coli_cuda_expert_table_create(&apart), "expert 1 is on another device");
#define BAD(field, value, cause)                                                                   \
    CHECK_BAD_FIELD(coli_cuda_expert_table_create(&bad), field, value, cause)
    BAD(size, 0, "size");
    BAD(count, 0, "count must be 1 to 4096");
    BAD(count, MAX_TABLE + 1, "count must be 1 to 4096");
    BAD(gates, NULL, "gates is NULL");
    BAD(ups, holed, "expert 1: up is NULL");
    BAD(downs, table.handles[UP], "shapes do not match");
    BAD(activation.kind, 9, "unknown activation");
    BAD(activation.limit, -1, "limit");
}

SECTION(refused_layers) {
    static const FormatId FORMAT = Q4;
    place_sentinels();
    Experts e = random_experts((TablePlan){2, 2, 64, 32, &FORMAT, 1, false}, 0, SILU);
    ColiCudaExpertTable *t = e.handle;
    float *y = outputs[true], *x = inputs[true];
    const int *ids = (const int *)x;
#define REFUSED(cause, ...) CHECK_HARMLESS(coli_cuda_pipe_experts(__VA_ARGS__), cause)
    REFUSED("table is NULL", NULL, y, x, y, ids, x, 1, 1);
    REFUSED("y_dev is NULL", t, NULL, x, y, ids, x, 1, 1);
    REFUSED("ids_dev is NULL", t, y, x, y, NULL, x, 1, 1);
    REFUSED("weights_dev is NULL", t, y, x, y, ids, NULL, 1, 1);
    REFUSED("S must be positive", t, y, x, y, ids, x, 0, 1);
    REFUSED("top_k must be 1 to 64", t, y, x, y, ids, x, 1, 65);
    REFUSED(OUT_OF_RANGE, t, y, x, y, ids, x, INT32_MAX, 1);
    REFUSED("overlap", t, y, y, NULL, ids, x, 1, 1);
    REFUSED("overlap", t, y, x, y + 1, ids, x, 1, 1);
    REFUSED("overlap", t, y, x, y, (int *)y + 63, x, 1, 1);
    REFUSED("not within an allocation", t, y, x, y, (int[]){0}, x, 1, 1);
    REFUSED("not within an allocation", t, y, x, inputs[false], ids, x, 1, 1);
    free_experts(&e);
    REFUSED("stale", t, y, x, y, ids, x, 1, 1);
}

TEST_MAIN(2)

/* pipe_attend: every type of cache, shape, mask and kind of batch, against f64. */
#include "support/attend.h"

#include "support/pointwise.h"

#define TURNS(...) (const Turn[]){__VA_ARGS__}, COUNT_OF(((Turn[]){__VA_ARGS__}))

static const int PAGE_SIZES[] = {16, 1, 7, 64, 256};

static void check_turns(Design d, const Turn *turns, int count) {
    SCOPED(free_batch) Batch batch = random_batch(d, turns, count);
    check_batch(&batch, random_below(CACHE_ORDERS), PAGE_SIZES[random_below(COUNT_OF(PAGE_SIZES))]);
}

/* H, Hkv, the widths of keys and values, and if absorbed Q and V. */
#define SHAPE(...)                                                                                 \
    { __VA_ARGS__, .element = F32_CACHE }

/* One for each kernel. */
static const Design KERNELS[] = {
    SHAPE(4, 2, 64, 64),   SHAPE(4, 1, 128, 128),         SHAPE(2, 1, 256, 256),
    SHAPE(2, 2, 512, 512), SHAPE(20, 1, 64, 512, 16, 16), SHAPE(3, 1, 70, 531, 7, 16),
};

static const Design ODD_SHAPES[] = {
    SHAPE(1, 1, 1, 1),           SHAPE(7, 1, 20, 20),         SHAPE(2, 2, 80, 80),
    SHAPE(3, 3, 192, 128),       SHAPE(6, 2, 33, 130),        SHAPE(2, 1, 511, 17),
    SHAPE(40, 1, 72, 64),        SHAPE(5, 1, 0, 256, 24, 16), SHAPE(3, 1, 7, 33, 5, 19),
    SHAPE(2, 1, 0, 600, 16, 16),
};

/* Calls `check` with each design in each type of cache. A quick run takes a type for each. */
static void for_each_type(const Design *designs, int count, void (*check)(Design)) {
    for (int i = 0; i < count * CACHE_TYPES; i++) {
        Design d = designs[i / CACHE_TYPES];
        d.element = i % CACHE_TYPES;
        if (!quick_skips(i / CACHE_TYPES + d.element, CACHE_TYPES)) {
            check(d);
        }
    }
}

static void for_each_kernel(void (*check)(Design)) {
    for_each_type(KERNELS, COUNT_OF(KERNELS), check);
}

static void check_steps_and_prompts(Design d) {
    check_turns(d, TURNS({1, 700}));
    check_turns(d, TURNS({1, 1}, {1, 129}, {1, 0}, {1, 300}));
    check_turns(d, TURNS({45, 45}));
    check_turns(d, TURNS({19, 270}, {19, 19}));
}

SECTION(steps_and_prompts) {
    for_each_kernel(check_steps_and_prompts);
}

static void check_mixed(Design d) {
    check_turns(d, TURNS({1, 300}, {0, 9}, {37, 150}, {1, 1}, {2, 0}, {3, 257}));
}

SECTION(steps_and_chunks_share_a_call) {
    for_each_kernel(check_mixed);
}

SECTION(odd_shapes) {
    for_each_type(ODD_SHAPES, COUNT_OF(ODD_SHAPES), check_mixed);
}

SECTION(misaligned_arrays) {
    misalign_arrays(true);
    for_each_kernel(check_mixed);
    misalign_arrays(false);
}

/* Every combination of no mask, a window, a cap and sinks comes up over the kernels and types. */
static void check_scoring(Design d) {
    static const int WINDOWS[] = {1, 40, 128, 200, 1000};
    static int combination;
    for (int turn = 0; turn < (quick_run() ? 2 : 4); turn++) {
        int options = combination++ % 15 + 1;
        d.mask = options & 1 ? COLI_CUDA_MASK_NONE : COLI_CUDA_MASK_CAUSAL;
        d.window = options & 2 ? WINDOWS[random_below(COUNT_OF(WINDOWS))] : 0;
        d.soft_cap = options & 4 ? 3 : 0;
        d.sinks = options & 8;
        if (turn % 2) {
            check_mixed(d);
        } else {
            check_turns(d, TURNS({1, 500}, {1, 30}));
        }
    }
}

SECTION(masks_caps_and_sinks) {
    for_each_kernel(check_scoring);
}

static void check_default_scale(Design d) {
    static const Turn TURN = {2, 20};
    SCOPED(free_batch) Batch batch = random_batch(d, &TURN, 1);
    batch.scale = 1 / sqrt(d.Q + d.key_width);
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, TOKENS_FIRST, 0);
    placed.call.scale = 0;
    AUTO_FREE float *got = run_attend(placed.call);
    check_against_reference(&batch, got, batch.queries);
}

SECTION(a_scale_of_zero_follows_the_width_of_a_query) {
    for_each_type(ODD_SHAPES, COUNT_OF(ODD_SHAPES), check_default_scale);
}

static void check_default_strides(Design d) {
    static const Turn TURNS[] = {{1, 20}, {2, 9}};
    SCOPED(free_batch) Batch batch = random_batch(d, TURNS, COUNT_OF(TURNS));
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, TOKENS_FIRST, 0);
    placed.call.cache = without_strides(placed.call.cache);
    AUTO_FREE float *got = run_attend(placed.call);
    check_against_reference(&batch, got, batch.queries);
}

SECTION(a_cache_without_strides_is_dense) {
    for_each_type(ODD_SHAPES, COUNT_OF(ODD_SHAPES), check_default_strides);
}

SECTION(more_queries_than_tokens_without_a_mask) {
    Design d = KERNELS[0];
    d.mask = COLI_CUDA_MASK_NONE;
    check_turns(d, TURNS({40, 7}, {3, 1}));
}

SECTION(queries_past_the_last_start_get_zeros) {
    static const Turn TURNS[] = {{2, 200}, {5, 9}, {30, 0}};
    SCOPED(free_batch) Batch batch = random_batch(KERNELS[1], TURNS, COUNT_OF(TURNS));
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, TOKENS_FIRST, 16);
    placed.call.sequences -= 1;
    AUTO_FREE float *got = run_attend(placed.call);
    check_against_reference(&batch, got, batch.queries);
}

/* Every other head of a wider q, of every other token, as a view. */
static void check_strided_q(Design d) {
    static const Turn TURN = {6, 50};
    SCOPED(free_batch) Batch batch = random_batch(d, &TURN, 1);
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, JOINED, 0);
    size_t width = d.Q + d.key_width;
    size_t heads = TURN.queries * d.H;
    AUTO_FREE float *spread = allocate(4 * heads * width, sizeof(float));
    fill_with(spread, 4 * heads * width, NAN);
    for (size_t i = 0; i < heads; i++) {
        float *head = spread + (i / d.H * 4 * d.H + i % d.H * 2) * width;
        memcpy(head, batch.q + i * width, width * sizeof(float));
    }
    SCOPED(free_placed) Placed q = place_input(0, spread, 4 * heads * width);
    placed.call.q = (ColiCudaHeads){q.pointer, 4 * d.H * width, 2 * width};
    describe_case("%s, values of %d", CACHE_NAMES[d.element], d.value_width);
    AUTO_FREE float *got = run_attend(placed.call);
    check_against_reference(&batch, got, batch.queries);
}

SECTION(strided_queries) {
    for_each_kernel(check_strided_q);
}

static void check_poisoned_last_token(Design d) {
    static const Turn TURN = {21, 150};
    static const float POISONS[] = {NAN, INFINITY};
    for (int i = 0; i < 2 * COUNT_OF(POISONS); i++) {
        describe_case("%s, values of %d, poison %d", CACHE_NAMES[d.element], d.value_width, i);
        SCOPED(free_batch) Batch batch = random_batch(d, &TURN, 1);
        SCOPED(free_placed_batch) PlacedBatch clean = place_batch(&batch, TOKENS_FIRST, 0);
        AUTO_FREE float *want = run_attend(clean.call);
        bool in_value = i % 2;
        *(in_value ? value_of : key_of)(&batch, 0, TURN.length - 1, 0) = POISONS[i / 2];
        SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, TOKENS_FIRST, 0);
        AUTO_FREE float *got = run_attend(placed.call);
        size_t earlier_rows = (TURN.queries - 1) * d.H;
        check_same_bits(got, want, earlier_rows, output_width(d));
        /* An infinite key may just get a weight of zero. */
        bool may_vanish = !in_value && isinf(POISONS[i / 2]);
        CHECK(may_vanish || !isfinite(got[earlier_rows * output_width(d)]));
    }
}

SECTION(what_is_not_finite_reaches_only_the_queries_that_see_it) {
    for_each_kernel(check_poisoned_last_token);
}

/* Powers of two, so that the cache's values stay exact. */
static void check_magnitudes(Design d) {
    static const Turn TURN = {21, 150};
    double factor = d.element == F16_CACHE ? 0x1p15 : 0x1p60;
    SCOPED(free_batch) Batch batch = random_batch(d, &TURN, 1);
    multiply(batch.q, batch.queries * q_floats(d), 1 / factor);
    multiply(batch.keys, (size_t)batch.history * d.Hkv * d.key_width, factor);
    /* Only the last query sees this, and it must cost the others no bits. */
    multiply(value_of(&batch, 0, TURN.length - 1, 0), d.value_width, factor);
    check_batch(&batch, TOKENS_FIRST, 16);
}

SECTION(magnitudes_at_the_ends_of_the_range) {
    for_each_kernel(check_magnitudes);
}

static const Design WIDE_DESIGNS[] = {SHAPE(64, 8, 64, 64),
                                      SHAPE(64, 8, 128, 128),
                                      {56, 8, 80, 100, .window = 70, .sinks = true},
                                      SHAPE(64, 1, 64, 512, 32, 16),
                                      {24, 1, 16, 320, 32, 16, .window = 70, .sinks = true}};
/* Rows enough for the widest blocks to fill an H100: by themselves, and with split-KV. */
static const Turn WIDE_TURNS[] = {{230, 300}, {40, 1100}};

static void check_wide_blocks(Design d) {
    for (int i = 0; i < (full_size_run() ? COUNT_OF(WIDE_TURNS) : 1); i++) {
        check_turns(d, full_size_run() ? &WIDE_TURNS[i] : &(Turn){19, 150}, 1);
    }
}

SECTION(wide_blocks) {
    for_each_type(WIDE_DESIGNS, COUNT_OF(WIDE_DESIGNS), check_wide_blocks);
}

/* Returns the error against the default precision. */
static double batch_error_under_f16(const Batch *batch) {
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(batch, TOKENS_FIRST, 16);
    AUTO_FREE float *exact = run_attend(placed.call);
    set_option("COLI_CUDA_F16", "1");
    AUTO_FREE float *got = run_attend(placed.call);
    set_option("COLI_CUDA_F16", NULL);
    size_t rows = (size_t)batch->queries * batch->d.H;
    AUTO_FREE double *want = widen(exact, rows * output_width(batch->d));
    return check_close(got, want, rows, output_width(batch->d), F16_TOLERANCE);
}

static double error_under_f16(Design d, Turn turn) {
    SCOPED(free_batch) Batch batch = random_batch(d, &turn, 1);
    return batch_error_under_f16(&batch);
}

SECTION(the_f16_setting_rounds_only_prompts) {
    for (int i = 0; i < COUNT_OF(WIDE_DESIGNS); i++) {
        Design d = WIDE_DESIGNS[i];
        d.element = F16_CACHE;
        CHECK(error_under_f16(d, (Turn){16, 150}) == 0);
        if (full_size_run()) {
            check_rounded_by_tier(error_under_f16(d, WIDE_TURNS[0]) > 0);
        }
        error_under_f16(d, full_size_run() ? WIDE_TURNS[1] : (Turn){19, 150});
    }
}

static bool runs_full_size(const char *what) {
    if (!full_size_run()) {
        report_skip(what, "they need a GPU and a full run");
    }
    return full_size_run();
}

/* The first token outweighs each of the others by far, yet together they matter. */
static void check_dominant_token(Design d) {
    static const Turn TURN = {2, 131072};
    static const float LEADS[] = {12, 16, 20};
    SCOPED(free_batch) Batch batch = random_batch(d, &TURN, 1);
    multiply(batch.q, batch.queries * q_floats(d), 0.1);
    for (int row = 0; row < TURN.queries * d.H; row++) {
        batch.q[row * (d.Q + d.key_width) + d.Q] = 1;
    }
    SCOPED(free_placed_batch) PlacedBatch placed = place_batch(&batch, TOKENS_FIRST, 0);
    for (int i = 0; i < COUNT_OF(LEADS); i++) {
        describe_case("%s, Q=%d, a lead of %g", CACHE_NAMES[d.element], d.Q, LEADS[i]);
        float *key = key_of(&batch, 0, 0, 0);
        *key = round_to_cache(d.element, LEADS[i] / batch.scale);
        set_head(&placed.cache, false, 0, 0, key);
        CHECK_OK(coli_cuda_pipe_upload(0, placed.cache.placed.pointer, placed.cache.host, 4));
        AUTO_FREE float *got = run_attend(placed.call);
        check_against_reference(&batch, got, batch.queries);
    }
}

SECTION(long_contexts_do_not_drift) {
    if (runs_full_size("long contexts")) {
        static const Design DESIGNS[] = {SHAPE(2, 1, 64, 64), SHAPE(2, 1, 16, 64, 16, 16)};
        for_each_type(DESIGNS, COUNT_OF(DESIGNS), check_dominant_token);
    }
}

/* With values of one sign, the errors of rounding cancel and those of truncated sums add up. */
static void check_rounded_drift(Design d, Turn turn) {
    SCOPED(free_batch) Batch batch = random_batch(d, &turn, 1);
    for (size_t i = 0; i < (size_t)batch.history * d.Hkv * d.value_width; i++) {
        batch.values[i] = fabsf(batch.values[i]);
    }
    CHECK(batch_error_under_f16(&batch) <= F16_TOLERANCE / 4);
}

SECTION(rounded_long_contexts_do_not_drift) {
    if (runs_full_size("long contexts")) {
        check_rounded_drift((Design){64, 1, 64, 64, .element = F16_CACHE}, (Turn){256, 1 << 18});
        check_rounded_drift((Design){64, 1, 64, 512, 16, 16, .element = F16_CACHE},
                            (Turn){128, 40000});
    }
}

/* Blocks that merge as they go, launches that take a part of the batch, and rows of one block whose
 * splits differ in length. */
static void check_model(Design d) {
    check_turns(d, TURNS({600, 8500}));
    check_turns(d, TURNS({1, 1000}, {700, 700}, {40, 8210}));
    check_turns(d, TURNS({30, 8200}));
}

SECTION(real_models) {
    static const Design MODELS[] = {
        {32, 8, 128, 128, .element = F16_CACHE},
        {28, 4, 128, 128, .element = F32_CACHE},
        {64, 8, 64, 64, .element = BF16_CACHE, .window = 128, .sinks = true},
        {8, 2, 256, 256, .element = F16_CACHE, .window = 4096, .soft_cap = 50},
        {64, 1, 64, 512, 192, 256, .element = F16_CACHE},
        {128, 1, 64, 512, 16, 16, .element = BF16_CACHE},
    };
    if (runs_full_size("real models")) {
        for (int i = 0; i < COUNT_OF(MODELS); i++) {
            check_model(MODELS[i]);
        }
    }
}

SECTION(many_sequences) {
    int count = full_size_run() ? 1500 : 40;
    AUTO_FREE Turn *turns = allocate(count, sizeof(Turn));
    for (int ragged = 0; ragged < 2; ragged++) {
        for (int b = 0; b < count; b++) {
            turns[b] = (Turn){ragged ? random_below(4) : 1, 3 + random_below(300)};
        }
        check_turns((Design){2, 1, 32, 32, .element = F16_CACHE}, turns, count);
    }
}

TEST_MAIN(1)

/* Inputs on which colibri's own backend goes wrong, with the right answers. */
#include <dlfcn.h>

#include "support/support.h"

enum { SIDE = 64, MAX_KEYS = 512 };

static const Shape TINY = {.S = 1, .H = 2, .Q = 3, .R = 2, .V = 8, .K = 4, .T = 5};

static void issued_groups_know_their_group_size(void) {
    Workload workload = random_workload(random_layer(EXPERT, Q4_G2, 4, 4));
    check_entry(&ENTRIES[GROUP_ISSUE], &workload, 8);
    free_workload(&workload);
}

static void ragged_attention_reads_grouped_scales(void) {
    Attention problem = random_attention(Q4_G2, TINY);
    check_ragged(&problem, &(Sequence){numbered_key(0), problem.latent, problem.rope, TINY.T}, 1);
    free_attention(&problem);
}

static void ragged_attention_sees_a_reused_slot(void) {
    Attention problem = random_attention(Q4, TINY);
    Sequence sequence = {numbered_key(0), problem.latent, problem.rope, 2};
    check_ragged(&problem, &sequence, 1);
    fill_random(sequence.latent, TINY.K);
    fill_random(sequence.rope, TINY.R);
    sequence.length++;
    check_ragged(&problem, &sequence, 1);
    free_attention(&problem);
}

static void ragged_keys_never_run_out(void) {
    int per_call = quick_run() ? 19 : 1;
    Attention problem = random_attention(Q4, TINY);
    Sequence sequences[MAX_KEYS + 1];
    for (int key = 0; key <= MAX_KEYS; key++) {
        sequences[key] = random_sequence(TINY, key, 1 + key % TINY.T);
    }
    for (int key = 0; key <= MAX_KEYS; key += per_call) {
        check_ragged(&problem, &sequences[key], per_call);
    }
    describe_case("the oldest key again, beside the newest");
    check_ragged(&problem, (Sequence[]){sequences[0], sequences[MAX_KEYS]}, 2);
    for (int key = 0; key <= MAX_KEYS; key++) {
        free_sequence(&sequences[key]);
    }
    free_attention(&problem);
}

static void a_ragged_key_may_repeat_in_one_call(void) {
    Attention problem = random_attention(Q4, TINY);
    Sequence longer = random_sequence(TINY, 0, 65);
    Sequence shorter = longer;
    shorter.length--;
    check_ragged(&problem, (Sequence[]){shorter, longer}, 2);
    free_sequence(&longer);
    free_attention(&problem);
}

static void a_blocking_group_spares_the_issued_one(void) {
    enum { S = 2 };
    Table table = random_table((TablePlan){1, 1, SIDE, SIDE, (FormatId[]){Q4}, 1, false});
    float *x = random_floats(S * SIDE);
    double *want = reference_group(&table, (int[]){S}, 1, x);
    Placed y = place_output(HOST, S * SIDE);
    CHECK_OK(issue_group(&table, (int[]){S}, 1, x));
    check_group(&table, (int[]){S}, 1);
    CHECK_OK(take_into(y.pointer, 0, S * SIDE));
    check_placed(y, want, S);
    free(x);
    free(want);
    free_table(&table);
}

/* Its input is the last row of a long product that is only queued. */
static void a_resident_issue_waits_for_queued_work(void) {
    enum { INPUTS = 4096 };
    int S = quick_run() ? 40 : 1000;
    Layer product = random_layer(PRODUCT, F32, INPUTS, SIDE);
    float *x = random_floats(S * INPUTS);
    Placed input = place_input(0, x, S * INPUTS);
    for (int device = 0; device < 2; device++) {
        describe_case("the expert is on device %d", device);
        Layer expert = mixed_expert(Q4, Q4, Q4, SIDE, SIDE, device);
        const Matrix *m = expert.matrices;
        Placed rows = place_output(0, S * SIDE);
        Placed slot = place_output(0, SIDE);
        Placed acc = place_output(0, SIDE);
        CHECK_OK(ENTRIES[PIPE_GEMM].call(&product, rows.pointer, input.pointer, S));
        CHECK_OK(coli_cuda_expert_group_resident_issue(
            &m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor, (float[]){1}, 1, 0,
            rows.pointer + (S - 1) * SIDE, slot.pointer));
        CHECK_OK(
            coli_cuda_expert_group_resident_take(0, &device, 1, slot.pointer, acc.pointer, SIDE));
        float *products = collect(rows);
        double *want = reference_layer(&expert, products + (S - 1) * SIDE, 1);
        check_placed(acc, want, 1);
        release(slot);
        free(products);
        free(want);
        free_layer(&expert);
    }
    release(input);
    free(x);
    free_layer(&product);
}

static void a_group_sees_weights_written_just_before(void) {
    int width = quick_run() ? 256 : 2048;
    Layer layer = random_layer(EXPERT, F32, width, width);
    Matrix *gate = &layer.matrices[GATE];
    float *x = random_floats(width);
    for (int fresh = 0; fresh < 2; fresh++) {
        describe_case("after %s", fresh ? "an upload" : "an update");
        redraw(gate);
        double *want = reference_layer(&layer, x, 1);
        Placed y = place_output(HOST, width);
        if (fresh) {
            coli_cuda_tensor_free(gate->tensor);
            gate->tensor = NULL;
        }
        CHECK_OK(fresh ? upload_into(&gate->tensor, gate)
                       : coli_cuda_tensor_update(gate->tensor, gate->weights, NULL));
        CHECK_OK(ENTRIES[EXPERT_GROUP].call(&layer, y.pointer, x, 1));
        check_placed(y, want, 1);
        free(want);
    }
    free(x);
    free_layer(&layer);
}

static int route(const float *x_dev, int E, int picks) {
    float *out = outputs[false];
    return coli_cuda_pipe_router(0, x_dev, inputs[true], inputs[true], 2, E, picks, 0, true, 1,
                                 (int *)out, out + picks, (int *)out + 2 * picks);
}

static void the_router_refuses_too_few_candidates(void) {
    Placed spoilt = place_input(0, (float[]){1, NAN}, 2);
    CHECK_HARMLESS(route(inputs[true], 2, 3), "Ksel");
    CHECK_HARMLESS(route(spoilt.pointer, 8, 3), "NaN");
    CHECK_OK(route(inputs[true], 3, 3));
    restore_outputs();
    release(spoilt);
}

static void rope_is_accurate_at_large_angles(void) {
    static const double WANT[] = {-0.9993608074, 0.0357487980};
    Placed v = place_input(0, (float[]){1, 0}, 2);
    CHECK_OK(coli_cuda_pipe_rope_base(0, v.pointer, 100000, 1, 2, 0, 2, 1, 10000));
    check_placed(v, WANT, 1);
}

static void rope_refuses_an_odd_width(void) {
    Placed position = place_ints(0, (int[]){1}, 1);
    CHECK_HARMLESS(coli_cuda_pipe_rope_base(0, outputs[true], 1, 1, 4, 0, 3, 1, 10000), "even");
    CHECK_HARMLESS(
        coli_cuda_pipe_rope(0, outputs[true], (int *)position.pointer, 1, 4, 0, 3, 1, 10000),
        "even");
    release(position);
}

/* The driver's functions for contexts. All return 0 for success. */
typedef struct {
    int (*create)(void **context, unsigned flags, int device);
    int (*get_current)(void **context);
    int (*destroy)(void *context);
} Contexts;

static bool load_contexts(Contexts *driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library) {
        driver->create = dlsym(library, "cuCtxCreate_v2");
        driver->get_current = dlsym(library, "cuCtxGetCurrent");
        driver->destroy = dlsym(library, "cuCtxDestroy_v2");
    }
    return CHECK(library && driver->create && driver->get_current && driver->destroy);
}

/* A context of the host's own stands in for its choice of another GPU. */
static void the_hosts_device_choice_misdirects_nothing(void) {
    Workload workloads[] = {random_workload(mixed_expert(Q4, Q4, Q4, SIDE, SIDE, 0)),
                            random_workload(mixed_expert(Q4, Q4, Q4, SIDE, SIDE, 1))};
    check_entries(&workloads[0], 1, 0);
    Contexts driver = {0};
    void *own = NULL;
    if (!on_cpu_backend() && load_contexts(&driver)) {
        CHECK(driver.create(&own, 0, 0) == 0);
    }
    for (int turn = 0; turn < 3; turn++) {
        check_entries(&workloads[turn % 2], 1, turn);
    }
    if (own) {
        void *current = NULL;
        CHECK(driver.get_current(&current) == 0 && current == own);
        CHECK(driver.destroy(own) == 0);
    }
    free_workload(&workloads[0]);
    free_workload(&workloads[1]);
}

/* An engine that ignores the refused upload is left with a NULL o_proj. */
static void projection_needs_a_matrix_that_it_can_read(void) {
    enum { FMT_GGUF_Q8_0 = 108 };
    Shape shape = TINY;
    shape.V = 32 / shape.H;
    Attention problem = random_attention(Q4, shape);
    ColiCudaTensor *blocks = NULL;
    CHECK_REFUSED(coli_cuda_tensor_upload(&blocks, inputs[false], NULL, FMT_GGUF_Q8_0, 32, 4, 0),
                  "format");
    for (const Form *form = &FORMS[ABSORB_FORMS]; form < FORMS + FORM_COUNT; form++) {
        Attention bad = on_sentinels(form, problem);
        bad.o_proj.tensor = blocks;
        CHECK_HARMLESS(call_form(form, &bad, outputs[form->result_on_device]), "o_proj is NULL");
    }
    check_attention(&problem);
    free_attention(&problem);
}

static void the_shared_expert_takes_inputs_past_f16(void) {
    float *x = random_floats(POOL_ROWS * SIDE);
    for (int row = 0; row < POOL_ROWS; row++) {
        x[row * SIDE + row] = 1e5;
    }
    Workload workload = workload_of(random_layer(EXPERT, Q4, SIDE, SIDE), x, POOL_ROWS);
    check_entry(&ENTRIES[SHARED_MLP], &workload, 1);
    check_entry(&ENTRIES[SHARED_MLP], &workload, 32);
    free_workload(&workload);
}

static void rotation_pieces_are_as_long_as_on_the_cpu(void) {
    /* One piece, then unequal pieces, then the longest piece, and two of that. */
    static const int HIDDEN_SIZES[] = {8192, 6144, 32768 + 3, 65536};
    enum { WIDTH = 16, S = 3 };
    for (int h = 0; h < COUNT_OF(HIDDEN_SIZES) - quick_run(); h++) {
        Layer layer = mixed_expert(Q4, Q4, E8, WIDTH, HIDDEN_SIZES[h], 0);
        Workload workload = workload_of(layer, random_floats(S * WIDTH), S);
        check_entry(&ENTRIES[EXPERT_MLP], &workload, 1);
        check_entry(&ENTRIES[EXPERT_GROUP], &workload, quick_run() ? S : 20);
        free_workload(&workload);
    }
}

/* Only the first weight meets an input, and it is its block's scale. */
static void a_subnormal_e8_scale_reads_as_on_the_cpu(void) {
    static const unsigned char SCALES[][2] = {
        {0x00, 0x02}, {0x01, 0x80}, {0x00, 0x00}, {0x00, 0x04}};
    static const double WANT[] = {0x1.8p-14, -0x1.004p-14, 0, 0x1p-14};
    static const int ROWS[] = {1, 70};
    codebooks.grid[0][0] = 8;
    CHECK_OK(send_codebooks());
    Matrix matrix = random_matrix(E8, 1, COUNT_OF(SCALES), 0);
    memset(matrix.weights, 0, weight_bytes(&matrix));
    for (int o = 0; o < matrix.O; o++) {
        memcpy(matrix.weights + o * E8_BLOCK_BYTES + E8_SCALE_AT, SCALES[o], sizeof SCALES[o]);
    }
    Workload workload = workload_of(product_of(matrix), random_between(1, 1, 1), 1);
    CHECK(memcmp(workload.want, WANT, sizeof WANT) == 0);
    for (int r = 0; r < COUNT_OF(ROWS); r++) {
        check_entry(&ENTRIES[MATMUL], &workload, ROWS[r]);
    }
    free_workload(&workload);
}

static void mxfp4_calls_need_no_ordinal_0(void) {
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
}

int main(void) {
    static const Section SECTIONS[] = {
        SECTION(issued_groups_know_their_group_size),
        SECTION(ragged_attention_reads_grouped_scales),
        SECTION(ragged_attention_sees_a_reused_slot),
        SECTION(ragged_keys_never_run_out),
        SECTION(a_ragged_key_may_repeat_in_one_call),
        SECTION(a_blocking_group_spares_the_issued_one),
        SECTION(a_resident_issue_waits_for_queued_work),
        SECTION(a_group_sees_weights_written_just_before),
        SECTION(the_router_refuses_too_few_candidates),
        SECTION(rope_is_accurate_at_large_angles),
        SECTION(rope_refuses_an_odd_width),
        SECTION(the_hosts_device_choice_misdirects_nothing),
        SECTION(projection_needs_a_matrix_that_it_can_read),
        SECTION(the_shared_expert_takes_inputs_past_f16),
        SECTION(rotation_pieces_are_as_long_as_on_the_cpu),
        SECTION(a_subnormal_e8_scale_reads_as_on_the_cpu),
        /* Last, because it closes device 0. */
        SECTION(mxfp4_calls_need_no_ordinal_0),
    };
    start_session(2);
    place_sentinels();
    return run_sections(SECTIONS, COUNT_OF(SECTIONS));
}

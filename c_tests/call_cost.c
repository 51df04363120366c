/* What calls cost the host. An engine makes about 50 of them for each layer and token. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/support.h"

enum { WIDTH = 2048, HIDDEN = 512, ROPE = 64, EXPERTS = 8 };
/* A batch is short enough for the driver's queue. The best of many leaves out other processes. */
enum { BATCH = 64, BATCHES = 60 };

static const double KERNEL_LIMIT_US = 4.0;
static const double QUERY_LIMIT_US = 0.3;

static Layer expert;
static ColiCudaTensor *matrices[EXPERT_MATRICES][EXPERTS];
static float *x;
static float *y;
static float *weight;
static float host_row[WIDTH];

static int gemm(void) {
    return coli_cuda_pipe_gemm(matrices[GATE][0], y, x, 1);
}

static int rmsnorm(void) {
    return coli_cuda_pipe_rmsnorm(0, y, x, weight, 1, WIDTH, 1e-5f);
}

static int rope(void) {
    return coli_cuda_pipe_rope_base(0, y, 700, WIDTH / ROPE, ROPE, 0, ROPE, WIDTH / ROPE, 1e4f);
}

static int add(void) {
    return coli_cuda_pipe_add(0, y, x, WIDTH);
}

static int silu_mul(void) {
    return coli_cuda_pipe_silu_mul(0, y, x, WIDTH);
}

static int copy2d(void) {
    return coli_cuda_pipe_copy2d(0, y, ROPE, x, 2 * ROPE, ROPE, 4);
}

static int peer_copy(void) {
    return coli_cuda_pipe_peer_copy(0, y, 0, x, sizeof host_row);
}

static int upload_row(void) {
    return coli_cuda_pipe_upload(0, y, host_row, sizeof host_row);
}

static int resident_issue(void) {
    return coli_cuda_expert_group_resident_issue(matrices[GATE], matrices[UP], matrices[DOWN],
                                                 host_row, EXPERTS, 0, x, y);
}

static int scratch(void) {
    return coli_cuda_pipe_scratch(0, 1, sizeof host_row) == y;
}

static int tensor_bytes(void) {
    return coli_cuda_tensor_bytes(matrices[GATE][0]) > 0;
}

static int tensor_device(void) {
    return coli_cuda_tensor_device(matrices[GATE][0]) == 0;
}

static int filled_upload(void) {
    return upload_into(&matrices[GATE][0], &expert.matrices[GATE]);
}

static int stats(void) {
    size_t count = 0;
    coli_cuda_stats(0, &count, NULL);
    return count > 0;
}

typedef struct {
    const char *name;
    int (*run)(void);
    int kernels;
} Call;

#define CALL(function, kernels)                                                                    \
    { #function, function, kernels }

static const Call QUEUED[] = {
    CALL(gemm, 2),      CALL(rmsnorm, 1),    CALL(rope, 1),
    CALL(add, 1),       CALL(silu_mul, 1),   CALL(copy2d, 1),
    CALL(peer_copy, 1), CALL(upload_row, 1), CALL(resident_issue, 5),
};

static const Call QUERIES[] = {
    CALL(scratch, 0),       CALL(tensor_bytes, 0), CALL(tensor_device, 0),
    CALL(filled_upload, 0), CALL(stats, 0),
};

/* Times mean nothing under a sanitizer, where a quick run makes one batch and sets no limit. */
static void check_cost(const Call *call, double limit_us) {
    describe_case("%s", call->name);
    double best_us = INFINITY;
    for (int batch = 0; batch < (quick_run() ? 1 : BATCHES); batch++) {
        CHECK_OK(coli_cuda_pipe_sync(0));
        int succeeded = 0;
        const double start = seconds_now();
        for (int i = 0; i < BATCH; i++) {
            succeeded += call->run();
        }
        best_us = fmin(best_us, (seconds_now() - start) * 1e6 / BATCH);
        CHECK(succeeded == BATCH);
    }
    printf("  %-16s %6.2f us\n", call->name, best_us);
    CHECK_THAT(quick_run() || best_us <= limit_us, "%.2f us, over %.2f", best_us, limit_us);
}

static bool lacks_gpu(const char *what) {
    if (on_cpu_backend()) {
        report_skip(what, "the CPU backend queues nothing");
    }
    return on_cpu_backend();
}

static void queries_are_cheap(void) {
    for (int i = 0; i < COUNT_OF(QUERIES); i++) {
        check_cost(&QUERIES[i], QUERY_LIMIT_US);
    }
}

static void queued_calls_cost_their_launches(void) {
    if (lacks_gpu("the cost of queued calls")) {
        return;
    }
    for (int i = 0; i < COUNT_OF(QUEUED); i++) {
        check_cost(&QUEUED[i], QUEUED[i].kernels * KERNEL_LIMIT_US);
    }
}

static void an_upload_does_not_wait_for_earlier_work(void) {
    enum { ROWS = 16384, PRODUCTS = 100 };
    if (quick_run() || lacks_gpu("uploads behind queued work")) {
        return;
    }
    float *rows = coli_cuda_pipe_alloc(0, sizeof(float) * ROWS * (WIDTH + HIDDEN));
    for (int i = 0; i < PRODUCTS; i++) {
        CHECK_OK(coli_cuda_pipe_gemm(matrices[GATE][0], rows + ROWS * WIDTH, rows, ROWS));
    }
    const double start = seconds_now();
    CHECK_OK(upload_row());
    const double uploaded = seconds_now();
    CHECK_OK(coli_cuda_pipe_sync(0));
    CHECK(uploaded - start < (seconds_now() - uploaded) / 10);
    coli_cuda_pipe_free(0, rows);
}

int main(void) {
    static const Section sections[] = {
        SECTION(queries_are_cheap),
        SECTION(queued_calls_cost_their_launches),
        SECTION(an_upload_does_not_wait_for_earlier_work),
    };
    start_session(1);
    expert = random_layer(EXPERT, Q4, WIDTH, HIDDEN);
    for (int i = 0; i < EXPERT_MATRICES * EXPERTS; i++) {
        matrices[i / EXPERTS][i % EXPERTS] = expert.matrices[i / EXPERTS].tensor;
    }
    x = coli_cuda_pipe_scratch(0, 0, sizeof host_row);
    y = coli_cuda_pipe_scratch(0, 1, sizeof host_row);
    weight = coli_cuda_pipe_scratch(0, 2, sizeof host_row);
    fill_random(host_row, WIDTH);
    CHECK_OK(coli_cuda_pipe_upload(0, x, host_row, sizeof host_row));
    CHECK_OK(coli_cuda_pipe_upload(0, weight, host_row, sizeof host_row));
    const int status = run_sections(sections, COUNT_OF(sections));
    free_layer(&expert);
    return status;
}

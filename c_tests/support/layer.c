#include "support.h"

Layer gemm_of(Matrix matrix) {
    upload(&matrix);
    return (Layer){GEMM, {matrix}, matrix.I, matrix.O, 1};
}

Layer mixed_expert(FormatId gate, FormatId up, FormatId down, int I, int O, int device) {
    Layer layer = {.kind = EXPERT, .inputs = I, .outputs = I, .sample_stride = 1};
    layer.matrices[GATE] = resident_matrix(gate, I, O, device);
    layer.matrices[UP] = resident_matrix(up, I, O, device);
    layer.matrices[DOWN] = resident_matrix(down, O, I, device);
    return layer;
}

Layer random_layer(Kind kind, FormatId format, int I, int O) {
    if (kind == GEMM) {
        return gemm_of(resident_matrix(format, I, O, 0));
    }
    return mixed_expert(format, format, format, I, O, 0);
}

void free_layer(Layer *layer) {
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        free_matrix(&layer->matrices[m]);
    }
}

static void adjust_rows(RowAdjuster *adjust, double *values, size_t rows, int width) {
    for (size_t s = 0; adjust && s < rows; s++) {
        adjust(values + s * width, width);
    }
}

double *reference_adjusted(const Layer *layer, const float *x, int rows, RowAdjuster *adjust) {
    AUTO_FREE double *input = widen(x, rows * layer->inputs);
    adjust_rows(adjust, input, rows, layer->inputs);
    double *y = reference_gemm(&layer->matrices[GATE], input, rows, layer->sample_stride);
    if (layer->kind == EXPERT) {
        AUTO_FREE double *gate = y;
        AUTO_FREE double *hidden = reference_gemm(&layer->matrices[UP], input, rows, 1);
        int width = layer->matrices[UP].O;
        for (size_t i = 0; i < (size_t)rows * width; i++) {
            hidden[i] *= silu(gate[i]);
        }
        bool rotated = layer->matrices[DOWN].format->fmt == FMT_E8;
        adjust_rows(rotated ? rotate : NULL, hidden, rows, width);
        adjust_rows(adjust, hidden, rows, width);
        y = reference_gemm(&layer->matrices[DOWN], hidden, rows, 1);
    }
    return y;
}

double *reference_layer(const Layer *layer, const float *x, int rows) {
    return reference_adjusted(layer, x, rows, NULL);
}

static int call_matmul(const Layer *layer, float *y, const float *x, int S) {
    Matrix matrix = layer->matrices[GATE];
    return coli_cuda_matmul(&matrix.tensor, y, x, NULL, NULL, matrix.format->fmt, S, matrix.I,
                            matrix.O, matrix.device, matrix.format->gs);
}

static int call_pipe_gemm(const Layer *layer, float *y, const float *x, int S) {
    return coli_cuda_pipe_gemm(layer->matrices[GATE].tensor, y, x, S);
}

static int call_expert_mlp(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_expert_mlp(m[GATE].tensor, m[UP].tensor, m[DOWN].tensor, y, x, S);
}

static int call_expert_group(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_expert_group(&m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor, &S, 1, y, x);
}

static int route_to_one(MoeFunction *moe, const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    size_t tokens = S > 0 ? S : 0;
    AUTO_FREE int *ids = allocate(tokens, sizeof(int));
    AUTO_FREE float *weights = allocate(tokens, sizeof(float));
    fill_with(weights, tokens, 1);
    int result = moe(&m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor, 1, ids, weights, 1, y, x, S);
    return result;
}

static int call_moe(const Layer *layer, float *y, const float *x, int S) {
    return route_to_one(coli_cuda_moe, layer, y, x, S);
}

static int call_pipe_moe(const Layer *layer, float *y, const float *x, int S) {
    return route_to_one(coli_cuda_pipe_moe, layer, y, x, S);
}

static int call_shared_mlp(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_shared_mlp_w4a16(m[GATE].tensor, m[UP].tensor, m[DOWN].tensor, y, x, S);
}

static int call_group_pinned(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_expert_group_pinned(&m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor, &S, 1, y,
                                         x, true);
}

static int call_group_issue(const Layer *layer, float *y, const float *x, int S) {
    const Matrix *m = layer->matrices;
    return coli_cuda_expert_group_issue(&m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor, &S, 1,
                                        x) &&
           take_into(y, m[GATE].device, S * layer->outputs);
}

static int call_resident_issue(const Layer *layer, float *y, const float *x, int S) {
    enum { SCRATCH_SLOT = 26 };
    static const float WEIGHT = 1;
    const Matrix *m = layer->matrices;
    int device = m[GATE].device;
    float *slot = coli_cuda_pipe_scratch(device, SCRATCH_SLOT, layer->outputs * sizeof(float));
    return CHECK(S == 1) &&
           coli_cuda_expert_group_resident_issue(&m[GATE].tensor, &m[UP].tensor, &m[DOWN].tensor,
                                                 &WEIGHT, 1, device, x, slot) &&
           coli_cuda_expert_group_resident_take(device, &device, 1, slot, y, layer->outputs);
}

const Entry ENTRIES[ENTRY_COUNT] = {
    [MATMUL] = {"matmul", GEMM, false, call_matmul, 0},
    [PIPE_GEMM] = {"pipe_gemm", GEMM, true, call_pipe_gemm, 0},
    [EXPERT_MLP] = {"expert_mlp", EXPERT, false, call_expert_mlp, 0},
    [EXPERT_GROUP] = {"expert_group", EXPERT, false, call_expert_group, 0},
    [MOE] = {"moe", EXPERT, false, call_moe, 0},
    [PIPE_MOE] = {"pipe_moe", EXPERT, true, call_pipe_moe, 0},
    [SHARED_MLP] = {"shared_mlp_w4a16", EXPERT, false, call_shared_mlp, 0},
    [GROUP_PINNED] = {"expert_group_pinned", EXPERT, false, call_group_pinned, 0},
    [GROUP_ISSUE] = {"expert_group_issue", EXPERT, false, call_group_issue, ISSUE_ROWS},
    [RESIDENT_ISSUE] = {"expert_group_resident_issue", EXPERT, true, call_resident_issue, 1},
};

bool takes_rows(const Entry *entry, int S) {
    return entry->max_rows == 0 || S <= entry->max_rows;
}

const Entry *host_entry(Kind kind) {
    return &ENTRIES[kind == GEMM ? MATMUL : EXPERT_MLP];
}

float *run_entry(const Entry *entry, const Layer *layer, const float *x, int S) {
    const Matrix *first = &layer->matrices[GATE];
    describe_call("%s %s I=%d O=%d S=%d", entry->name, first->format->name, first->I, first->O, S);
    int device = entry->on_device ? first->device : HOST;
    SCOPED(free_placed) Placed input = place_input(device, x, S * layer->inputs);
    Placed output = place_output(device, S * layer->outputs);
    CHECK_OK(entry->call(layer, output.pointer, input.pointer, S));
    float *y = collect(output);
    return y;
}

static void compare_rows_alone(const Entry *batched, const Entry *single, const Layer *layer,
                               const float *x, int S, int stride, bool with_reference) {
    AUTO_FREE float *together = run_entry(batched, layer, x, S);
    for (int s = S - 1; s >= 0; s -= stride) {
        AUTO_FREE float *alone = run_entry(single, layer, x + s * layer->inputs, 1);
        describe_call("%s %s, row %d of %d", batched->name, layer->matrices[GATE].format->name, s,
                      S);
        check_same_bits(together + s * layer->outputs, alone, 1, layer->outputs);
        if (with_reference) {
            AUTO_FREE double *want = reference_layer(layer, x + s * layer->inputs, 1);
            check_close(alone, want, 1, layer->outputs, GEMM_TOLERANCE);
        }
    }
}

void check_rows_alone(const Entry *entry, const Layer *layer, int S, int stride) {
    AUTO_FREE float *x = random_floats(S * layer->inputs);
    compare_rows_alone(entry, host_entry(layer->kind), layer, x, S, stride, false);
}

void check_batch_against_rows(const Layer *layer, const float *x, int S, int stride) {
    compare_rows_alone(&ENTRIES[PIPE_GEMM], &ENTRIES[PIPE_GEMM], layer, x, S, stride, true);
}

Workload workload_of(Layer layer, float *x, int pool_rows) {
    return (Workload){layer, pool_rows, 0, x, reference_layer(&layer, x, pool_rows)};
}

Workload random_workload(Layer layer) {
    return workload_of(layer, random_floats(POOL_ROWS * layer.inputs), POOL_ROWS);
}

void refresh_workload(Workload *workload) {
    free(workload->want);
    workload->want = reference_layer(&workload->layer, workload->x, workload->pool_rows);
}

void free_workload(Workload *workload) {
    free_layer(&workload->layer);
    free(workload->x);
    free(workload->want);
}

/* `rows` rows of `pool`, cycling from the workload's next row. */
static void *draw_rows(const Workload *workload, const void *pool, size_t row_bytes, size_t rows) {
    char *drawn = allocate(rows, row_bytes);
    for (size_t s = 0; s < rows; s++) {
        size_t row = (workload->next_row + s) % workload->pool_rows;
        memcpy(drawn + s * row_bytes, (const char *)pool + row * row_bytes, row_bytes);
    }
    return drawn;
}

void check_entry(const Entry *entry, Workload *workload, int S) {
    const Layer *layer = &workload->layer;
    /* Through a narrow matrix a row hangs on one sum, so enough calls are measured together. */
    bool narrow = layer->matrices[GATE].O < MIN_MEASURED_VALUES;
    narrow |= layer->outputs < MIN_MEASURED_VALUES;
    size_t calls = narrow ? (MIN_MEASURED_VALUES + S - 1) / S : 1;
    size_t rows = calls * S;
    AUTO_FREE float *x = draw_rows(workload, workload->x, layer->inputs * sizeof(float), rows);
    AUTO_FREE double *want =
        draw_rows(workload, workload->want, layer->outputs * sizeof(double), rows);
    workload->next_row++;

    AUTO_FREE float *got = run_entry(entry, layer, x, S);
    got = realloc(got, rows * layer->outputs * sizeof(float));
    for (size_t row = S; row < rows; row += S) {
        AUTO_FREE float *more = run_entry(entry, layer, x + row * layer->inputs, S);
        memcpy(got + row * layer->outputs, more, S * layer->outputs * sizeof(float));
    }
    size_t measured_rows = narrow ? 1 : rows;
    check_close(got, want, measured_rows, rows * layer->outputs / measured_rows, GEMM_TOLERANCE);
}

void check_some_entries(Workload *workload, int S, int turn, int most) {
    const Entry *entries[ENTRY_COUNT];
    int count = 0;
    for (int e = 0; e < ENTRY_COUNT; e++) {
        if (ENTRIES[e].kind == workload->layer.kind && takes_rows(&ENTRIES[e], S)) {
            entries[count++] = &ENTRIES[e];
        }
    }
    for (int n = 0; n < most && n < count; n++) {
        check_entry(entries[(turn * most + n) % count], workload, S);
    }
}

void check_entries(Workload *workload, int S, int turn) {
    check_some_entries(workload, S, turn, quick_run() ? 1 : ENTRY_COUNT);
}

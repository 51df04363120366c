#include "support.h"

const Form FORMS[FORM_COUNT] = {
    [ABSORB] = {"attention_absorb", false, false, false},
    [ABSORB_KVDEV] = {"attention_absorb_kvdev", false, false, true},
    [ABSORB_BATCH] = {"attention_absorb_batch", true, false, false},
    [ABSORB_BATCH_DEV] = {"attention_absorb_batch_dev", true, true, true},
};

size_t query_width(Shape shape) {
    return (size_t)shape.H * (shape.Q + shape.R);
}

size_t context_width(Shape shape) {
    return (size_t)shape.H * shape.V;
}

Attention random_attention(FormatId format, Shape shape) {
    Attention problem = {.shape = shape, .scale = 6 / sqrt(shape.Q + shape.R), .sample_stride = 1};
    problem.kv_b = random_matrix(format, shape.K, shape.H * (shape.Q + shape.V), 0);
    upload(&problem.kv_b);
    problem.q = random_floats(shape.S * query_width(shape));
    problem.latent = random_floats((size_t)shape.T * shape.K);
    problem.rope = random_floats((size_t)shape.T * shape.R);
    return problem;
}

void free_attention(Attention *problem) {
    free_matrix(&problem->kv_b);
    free(problem->q);
    free(problem->latent);
    free(problem->rope);
}

Attention query_range(const Attention *problem, int first, int count) {
    Attention view = *problem;
    view.q += first * query_width(view.shape);
    view.shape.T -= view.shape.S - first - count;
    view.shape.S = count;
    return view;
}

/* A head's query as one row against a token's latent values followed by its rope values. */
static double *fold_query(const Attention *problem, const double *key_weights, const float *q) {
    Shape shape = problem->shape;
    double *folded = allocate(shape.K + shape.R, sizeof(double));
    for (int row = 0; row < shape.Q; row++) {
        for (int k = 0; k < shape.K; k++) {
            folded[k] += q[row] * key_weights[row * shape.K + k];
        }
    }
    for (int r = 0; r < shape.R; r++) {
        folded[shape.K + r] = q[shape.Q + r];
    }
    return folded;
}

/* The mean of the first `visible` latent rows, weighted by the softmax of their scores. */
static double *mix_latents(const Attention *problem, const double *folded, size_t visible) {
    Shape shape = problem->shape;
    double *token = allocate(shape.K + shape.R, sizeof(double));
    double *mixed = allocate(shape.K, sizeof(double));
    double best = -INFINITY;
    double total = 0;
    for (size_t t = 0; t < visible; t++) {
        for (int k = 0; k < shape.K; k++) {
            token[k] = problem->latent[t * shape.K + k];
        }
        for (int r = 0; r < shape.R; r++) {
            token[shape.K + r] = problem->rope[t * shape.R + r];
        }
        double score = problem->scale * dot(folded, token, shape.K + shape.R);
        double decay = score > best ? exp(best - score) : 1;
        best = fmax(best, score);
        double weight = exp(score - best);
        total = total * decay + weight;
        for (int k = 0; k < shape.K; k++) {
            mixed[k] = mixed[k] * decay + weight * token[k];
        }
    }
    for (int k = 0; k < shape.K; k++) {
        mixed[k] /= total;
    }
    free(token);
    return mixed;
}

static void reference_head(const Attention *problem, int head, double *ctx) {
    Shape shape = problem->shape;
    int weight_rows = shape.Q + shape.V;
    double *weights = allocate((size_t)weight_rows * shape.K, sizeof(double));
    for (int row = 0; row < weight_rows; row++) {
        decode_row(&problem->kv_b, head * weight_rows + row, weights + row * shape.K);
    }
    size_t last_pair = (size_t)shape.S * shape.H - 1;
    for (size_t s = 0; s < (size_t)shape.S; s++) {
        size_t pair = s * shape.H + head;
        double *out = ctx + pair * shape.V;
        if ((last_pair - pair) % problem->sample_stride != 0) {
            for (int v = 0; v < shape.V; v++) {
                out[v] = NAN;
            }
            continue;
        }
        double *folded = fold_query(problem, weights, problem->q + pair * (shape.Q + shape.R));
        double *mixed = mix_latents(problem, folded, shape.T - shape.S + s + 1);
        for (int v = 0; v < shape.V; v++) {
            out[v] = dot(weights + (shape.Q + v) * shape.K, mixed, shape.K);
        }
        free(folded);
        free(mixed);
    }
    free(weights);
}

double *reference_attention(const Attention *problem) {
    double *ctx = allocate(problem->shape.S * context_width(problem->shape), sizeof(double));
    for (int head = 0; head < problem->shape.H; head++) {
        reference_head(problem, head, ctx);
    }
    return ctx;
}

int call_form(const Form *form, const Attention *p, float *ctx) {
    Shape s = p->shape;
    if (form->batch) {
        return (form->cache_on_device ? coli_cuda_attention_absorb_batch_dev
                                      : coli_cuda_attention_absorb_batch)(
            p->kv_b.tensor, ctx, p->q, p->latent, p->rope, s.S, s.H, s.Q, s.R, s.V, s.K, s.T,
            p->scale);
    }
    return (form->cache_on_device ? coli_cuda_attention_absorb_kvdev : coli_cuda_attention_absorb)(
        p->kv_b.tensor, ctx, p->q, p->latent, p->rope, s.H, s.Q, s.R, s.V, s.K, s.T, p->scale);
}

float *run_form(const Form *form, const Attention *problem) {
    Shape s = problem->shape;
    describe_call("%s %s S=%d H=%d Q=%d R=%d V=%d K=%d T=%d", form->name,
                  problem->kv_b.format->name, s.S, s.H, s.Q, s.R, s.V, s.K, s.T);
    int rows_device = form->rows_on_device ? problem->kv_b.device : HOST;
    int cache_device = form->cache_on_device ? problem->kv_b.device : HOST;
    Placed q = place_input(rows_device, problem->q, s.S * query_width(s));
    Placed latent = place_input(cache_device, problem->latent, (size_t)s.T * s.K);
    Placed rope = place_input(cache_device, problem->rope, (size_t)s.T * s.R);
    Placed output = place_output(rows_device, s.S * context_width(s));
    Attention placed = *problem;
    placed.q = q.pointer;
    placed.latent = latent.pointer;
    placed.rope = rope.pointer;
    CHECK_OK(call_form(form, &placed, output.pointer));
    float *ctx = collect(output);
    release(q);
    release(latent);
    release(rope);
    return ctx;
}

void check_attention(const Attention *problem) {
    /* Alternating between one query and all keeps a call from finding its result in scratch. */
    static const int ORDER[FORM_COUNT] = {ABSORB, ABSORB_BATCH, ABSORB_KVDEV, ABSORB_BATCH_DEV};
    size_t width = context_width(problem->shape);
    double *want = reference_attention(problem);
    for (int i = 0; i < FORM_COUNT; i++) {
        const Form *form = &FORMS[ORDER[i]];
        int first = form->batch ? 0 : problem->shape.S - 1;
        Attention view = query_range(problem, first, problem->shape.S - first);
        float *got = run_form(form, &view);
        check_close(got, want + first * width, view.shape.S, width, ATTENTION_TOLERANCE);
        free(got);
    }
    free(want);
}

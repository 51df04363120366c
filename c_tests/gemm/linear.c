/* The fused linear layer: every option against f64, and one row against the same row in a batch. */
#include "support/support.h"

enum { MOST = COLI_CUDA_LINEAR_MATRICES };
enum { NORM = 1, BIAS = 2, ACCUMULATE = 4, STRIDES = 8, GATED = 16, OPTION_SETS = 32 };

typedef struct {
    Matrix matrices[MOST];
    int count;
    int options;
    ColiCudaActivation activation;
    int I;
    int width;
    float *norm;
    float eps;
    float *biases[MOST];
} Linear;

/* A gated layer has two matrices with the first `O`. */
static Linear random_linear(const FormatId *formats, int I, const int *O, int count, int options) {
    Linear layer = {.count = options & GATED ? 2 : count, .options = options, .I = I};
    layer.eps = 1e-5f;
    for (int m = 0; m < layer.count; m++) {
        layer.I = whole_blocks(formats[m], layer.I);
    }
    for (int m = 0; m < layer.count; m++) {
        int outputs = O[options & GATED ? 0 : m];
        layer.matrices[m] = resident_matrix(formats[m], layer.I, outputs, 0);
        layer.biases[m] = options & BIAS && m != 2 ? random_floats(outputs) : NULL;
        layer.width = options & GATED ? outputs : layer.width + outputs;
    }
    layer.norm = options & NORM ? random_between(layer.I, 0.5, 1.5) : NULL;
    describe_case("%s I=%d O=%d x%d options %d", FORMATS[formats[0]].name, layer.I, O[0],
                  layer.count, options);
    return layer;
}

static void free_linear(Linear *layer) {
    for (int m = 0; m < layer->count; m++) {
        free_matrix(&layer->matrices[m]);
        free(layer->biases[m]);
    }
    free(layer->norm);
}

static double gate_pair(ColiCudaActivation activation, double gate, double up) {
    double limit = activation.limit > 0 ? activation.limit : INFINITY;
    gate = fmin(gate, limit);
    up = fmax(-limit, fmin(up, limit));
    switch (activation.kind) {
    case COLI_CUDA_GATE_GELU_TANH:
        return up * gate / 2 * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * pow(gate, 3))));
    case COLI_CUDA_GATE_GELU_ERF:
        return up * gate / 2 * (1 + erf(gate / sqrt(2)));
    case COLI_CUDA_GATE_SWIGLU_OSS:
        return (up + 1) * gate * sigmoid(1.702 * gate);
    default:
        return up * silu(gate);
    }
}

static double *reference_linear(const Linear *layer, const float *x, const float *residual, int S) {
    AUTO_FREE double *input = widen(x, (size_t)S * layer->I);
    for (int s = 0; s < S && layer->norm; s++) {
        double *row = input + s * layer->I,
               root = sqrt(dot(row, row, layer->I) / layer->I + layer->eps);
        for (int i = 0; i < layer->I; i++) {
            row[i] *= layer->norm[i] / root;
        }
    }
    double *want = allocate((size_t)S * layer->width, sizeof(double));
    for (int m = 0, first = 0; m < layer->count; m++) {
        int O = layer->matrices[m].O;
        AUTO_FREE double *product = reference_gemm(&layer->matrices[m], input, S, 1);
        for (int i = 0; i < S * O; i++) {
            double value = product[i] + (layer->biases[m] ? layer->biases[m][i % O] : 0);
            double *target = &want[i / O * layer->width + first + i % O];
            *target = layer->options & GATED && m == 1
                          ? gate_pair(layer->activation, *target, value)
                          : value;
        }
        first += layer->options & GATED ? 0 : O;
    }
    for (int i = 0; i < S * layer->width && layer->options & ACCUMULATE; i++) {
        want[i] += residual[i];
    }
    return want;
}

/* Rows with NaN between them. */
static Placed place_rows(const float *rows, int S, int width, int stride) {
    AUTO_FREE float *spread = allocate((size_t)S * stride, sizeof(float));
    fill_with(spread, (size_t)S * stride, NAN);
    for (int s = 0; s < S; s++) {
        memcpy(spread + s * stride, rows + s * width, width * sizeof(float));
    }
    return place_input(0, spread, (size_t)S * stride);
}

static float *run_linear(const Linear *layer, const float *x, const float *residual, int S) {
    int gap = layer->options & STRIDES ? 3 : 0, stride = layer->width + gap;
    SCOPED(free_placed) Placed input = place_rows(x, S, layer->I, layer->I + gap);
    Placed output = place_rows(residual, S, layer->width, stride), vectors[MOST + 1];
    ColiCudaLinear call = {
        .size = sizeof call,
        .x_dev = input.pointer,
        .y_dev = output.pointer,
        .x_stride = gap ? layer->I + gap : 0,
        .y_stride = gap ? stride : 0,
        .rows = S,
        .eps = layer->norm ? layer->eps : 0,
        .gated = layer->options & GATED,
        .activation = layer->activation,
        .accumulate = layer->options & ACCUMULATE,
    };
    int placed = 0;
    if (layer->norm) {
        call.norm_dev = (vectors[placed++] = place_input(0, layer->norm, layer->I)).pointer;
    }
    for (int m = 0; m < layer->count; m++) {
        call.weights[m] = layer->matrices[m].tensor;
        if (layer->biases[m]) {
            vectors[placed] = place_input(0, layer->biases[m], layer->matrices[m].O);
            call.biases_dev[m] = vectors[placed++].pointer;
        }
    }
    CHECK_OK(coli_cuda_pipe_linear(&call));
    float *y = collect(output);
    for (int s = 0; s < S; s++) {
        CHECK(gap == 0 || (isnan(y[s * stride + layer->width]) && isnan(y[(s + 1) * stride - 1])));
        memmove(y + s * layer->width, y + s * stride, layer->width * sizeof(float));
    }
    while (placed > 0) {
        release(vectors[--placed]);
    }
    return y;
}

/* The batch against f64, and its first rows alone and in a small batch against its bits. */
static void check_linear(const Linear *layer, const float *x, int S) {
    AUTO_FREE float *residual = random_floats((size_t)S * layer->width);
    AUTO_FREE double *want = reference_linear(layer, x, residual, S);
    AUTO_FREE float *batch = run_linear(layer, x, residual, S);
    check_close(batch, want, S, layer->width, GEMM_TOLERANCE);
    AUTO_FREE float *few = run_linear(layer, x, residual, 3);
    check_same_bits(few, batch, 3, layer->width);
    for (int s = 0; s < 3; s++) {
        int first = s * layer->width;
        AUTO_FREE float *alone = run_linear(layer, x + s * layer->I, residual + first, 1);
        check_same_bits(alone, batch + first, 1, layer->width);
    }
}

static void check_random_rows(const Linear *layer, int S) {
    AUTO_FREE float *x = random_floats((size_t)S * layer->I);
    check_linear(layer, x, S);
}

SECTION(every_format) {
    for (FormatId f = 0; f < ALL_FORMAT_COUNT; f++) {
        for (int gated = 0; gated <= GATED && !quick_skips(f, 3); gated += GATED) {
            int options = NORM | BIAS | ACCUMULATE | gated;
            SCOPED(free_linear)
            Linear layer =
                random_linear((FormatId[]){f, f, f}, 1300, (int[]){70, 17, 32}, 3, options);
            check_random_rows(&layer, 9);
        }
    }
}

SECTION(every_set_of_options) {
    static const FormatId MIXES[][MOST] = {
        {Q4_K, Q4_K, Q6_K, Q4_K}, {Q8, F16, F32, Q4_G64}, {Q6_K, Q4_K, Q2, Q6_K}};
    for (int options = 0; options < OPTION_SETS; options++) {
        for (int mix = 0; mix < COUNT_OF(MIXES) && !quick_skips(options, 5); mix++) {
            misalign_arrays((options + mix) % 3 == 0);
            int count = 1 + (options / 2 + mix) % MOST;
            SCOPED(free_linear)
            Linear layer = random_linear(MIXES[mix], 330, (int[]){41, 16, 1, 50}, count, options);
            check_random_rows(&layer, 6);
        }
    }
    misalign_arrays(false);
}

SECTION(activations) {
    for (int kind = COLI_CUDA_GATE_SILU; kind <= COLI_CUDA_GATE_SWIGLU_OSS; kind++) {
        for (int clamps = 0; clamps < 2; clamps++) {
            SCOPED(free_linear)
            Linear layer =
                random_linear((FormatId[]){Q4_0, Q4_0}, 256, (int[]){90}, 2, GATED | BIAS);
            layer.activation = (ColiCudaActivation){.kind = kind, .limit = clamps * 0.5f};
            check_random_rows(&layer, 5);
        }
    }
}

/* Each count of lines in a warp of the fused kernel, the most that it takes, and more. Then many
 * row tiles for each block, and more blocks than run at once. */
SECTION(long_and_wide) {
    static const int SHAPES[][2] = {{4, 20},     {8192, 40},  {8224, 40},  {14336, 50}, {4128, 17},
                                    {16384, 33}, {16416, 20}, {96, 14336}, {32, 150000}};
    for (int s = 0; s < COUNT_OF(SHAPES) && !(quick_run() && s > 3); s++) {
        for (int gated = 0; gated <= GATED; gated += GATED) {
            FormatId f = s % 2 ? Q4_0 : Q4;
            SCOPED(free_linear)
            Linear layer = random_linear((FormatId[]){f, f}, SHAPES[s][0],
                                         (int[]){SHAPES[s][1], 24}, 2, NORM | gated);
            check_random_rows(&layer, 5);
        }
    }
}

SECTION(outliers_and_extreme_rows) {
    static const FormatId CHOICES[] = {Q4, Q4_K, BF16};
    static const double SIZES[] = {1, 0x1p-80, 0x1p70};
    enum { S = 5 };
    for (int c = 0; c < COUNT_OF(CHOICES) * COUNT_OF(SIZES); c++) {
        SCOPED(free_linear)
        Linear layer =
            random_linear(&CHOICES[c % 3], c / 3 == c % 3 ? 2000 : 9000, (int[]){40}, 1, NORM);
        AUTO_FREE float *x = random_floats(S * layer.I);
        for (int i = 0; i < 4 + 20 * c; i++) {
            x[i % 2 * layer.I + random_below(layer.I)] = 1e4f * (i + 1);
        }
        multiply(x, S * layer.I, SIZES[c / 3]);
        check_linear(&layer, x, S);
    }
}

/* The warps that hold the zeros expect outliers, and there are none. */
SECTION(a_stretch_of_zeros) {
    enum { S = 5, I = 4096, FIRST = 1000, ZEROS = 1500 };
    SCOPED(free_linear) Linear layer = random_linear((FormatId[]){Q4_K}, I, (int[]){40}, 1, NORM);
    AUTO_FREE float *x = random_floats(S * I);
    memset(x + FIRST, 0, ZEROS * sizeof *x);
    check_linear(&layer, x, S);
}

SECTION(a_norm_at_the_ends_of_the_range_of_floats) {
    static const FormatId CHOICES[] = {Q4_0, F32, F16};
    static const double SIZES[] = {0x1p127, 0x1p40, 0x1p-40, 0x1p-110, 0x1p-135};
    enum { S = 5 };
    for (int c = 0; c < COUNT_OF(CHOICES) * COUNT_OF(SIZES); c++) {
        SCOPED(free_linear)
        Linear layer = random_linear(&CHOICES[c % 3], c % 2 ? 700 : 17000, (int[]){24}, 1, NORM);
        layer.eps = SIZES[c / 3] < 0x1p-100 ? 0 : layer.eps;
        multiply(layer.norm, layer.I, 4);
        AUTO_FREE float *x = random_between(S * layer.I, -1, 1);
        multiply(x, S * layer.I, SIZES[c / 3]);
        check_linear(&layer, x, S);
    }
}

SECTION(bad_input) {
    enum { I = 64, O = 32 };
    SCOPED(free_matrix) Matrix matrix = resident_matrix(Q4_0, I, O, 0);
    SCOPED(free_matrix) Matrix shorter = resident_matrix(Q4_0, I / 2, O, 0);
    SCOPED(free_matrix) Matrix narrower = resident_matrix(Q4_0, I, O / 2, 0);
    SCOPED(free_placed) Placed x = place_output(0, 2 * I);
    Placed y = place_input(0, (float[4 * O]){0}, 4 * O);
    const ColiCudaLinear good = {sizeof good, x.pointer, y.pointer, .weights = {matrix.tensor},
                                 .rows = 2};
    ColiCudaLinear call;
#define REFUSED_WITH(cause, ...)                                                                   \
    (call = good, __VA_ARGS__, CHECK_REFUSED(coli_cuda_pipe_linear(&call), cause))
    CHECK_REFUSED(coli_cuda_pipe_linear(NULL), "call");
    REFUSED_WITH("size", call.size = 8);
    REFUSED_WITH("rows", call.rows = 0);
    REFUSED_WITH("x_dev", call.x_dev = NULL);
    REFUSED_WITH("y_dev", call.y_dev = NULL);
    REFUSED_WITH("weights", call.weights[0] = NULL);
    REFUSED_WITH("follows a NULL", call.weights[2] = matrix.tensor);
    REFUSED_WITH("follows a NULL", call.biases_dev[1] = x.pointer);
    REFUSED_WITH("I=32", call.weights[1] = shorter.tensor);
    REFUSED_WITH("two matrices", call.gated = 1);
    REFUSED_WITH("the same O", call.gated = 1, call.weights[1] = narrower.tensor);
    REFUSED_WITH("gated", call.activation.kind = COLI_CUDA_GATE_GELU_ERF);
    REFUSED_WITH("stride", call.x_stride = I - 1);
    REFUSED_WITH("eps", call.norm_dev = x.pointer, call.eps = -1);
    REFUSED_WITH("eps needs norm_dev", call.eps = 1e-5f);
    REFUSED_WITH("overlap", call.x_dev = y.pointer);
    REFUSED_WITH("overlap", call.biases_dev[0] = y.pointer);
    REFUSED_WITH("allocation", call.rows = 1 << 22, call.y_stride = 1 << 10);
    check_placed_bits(y, (float[4 * O]){0});
}

TEST_MAIN(1)

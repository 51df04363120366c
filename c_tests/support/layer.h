/* GEMMs and experts as maps from rows to rows, and every entry point that computes one. */
#ifndef LAYER_H
#define LAYER_H

#include "matrix.h"

typedef enum { GEMM, EXPERT, KIND_COUNT } Kind;

/* A GEMM has only the first of these. */
enum { GATE, UP, DOWN, EXPERT_MATRICES };

typedef struct {
    Kind kind;
    Matrix matrices[EXPERT_MATRICES];
    size_t inputs;
    size_t outputs;
    /* A GEMM's reference covers every `sample_stride`th output. */
    int sample_stride;
} Layer;

/* All three return uploaded layers. For an expert, `I` is its width and `O` its hidden size. */
Layer gemm_of(Matrix matrix);
Layer mixed_expert(FormatId gate, FormatId up, FormatId down, int I, int O, int device);
Layer random_layer(Kind kind, FormatId format, int I, int O);
void free_layer(Layer *layer);

/* `adjust`, if given, may change each row before a matrix reads it. */
typedef void RowAdjuster(double *row, int count);
double *reference_adjusted(const Layer *layer, const float *x, int rows, RowAdjuster *adjust);
double *reference_layer(const Layer *layer, const float *x, int rows);

typedef struct {
    const char *name;
    Kind kind;
    bool on_device;
    int (*call)(const Layer *layer, float *y, const float *x, int S);
    /* Set for an issue with its take, which are two calls and hold only so many rows. */
    int max_rows;
} Entry;

enum { ISSUE_ROWS = 32 };

enum {
    MATMUL,
    PIPE_GEMM,
    EXPERT_MLP,
    EXPERT_GROUP,
    MOE,
    PIPE_MOE,
    SHARED_MLP,
    GROUP_PINNED,
    /* The pairs come last. */
    GROUP_ISSUE,
    RESIDENT_ISSUE,
    ENTRY_COUNT,
    SINGLE_CALL_ENTRIES = GROUP_ISSUE
};

extern const Entry ENTRIES[ENTRY_COUNT];

bool takes_rows(const Entry *entry, int S);

/* The plain host-pointer entry point for a kind of layer. */
const Entry *host_entry(Kind kind);

/* Makes the call on placed arrays and returns its output for the caller to free. */
float *run_entry(const Entry *entry, const Layer *layer, const float *x, int S);

/* Checks that each `stride`th row of a batch has the bits that it has in a call of its own. */
void check_rows_alone(const Entry *entry, const Layer *layer, int S, int stride);
/* The same for given rows of a GEMM on the device, which must also be close to f64. */
void check_batch_against_rows(const Layer *layer, const float *x, int S, int stride);

/* A layer, a pool of input rows and their reference. Batches of any size cycle through the pool,
 * each from another row, so that results left over from an earlier call are wrong. */
typedef struct {
    Layer layer;
    int pool_rows;
    int next_row;
    float *x;
    double *want;
} Workload;

/* A prime, so that no tile size maps a row onto a copy of itself. */
enum { POOL_ROWS = 37 };

/* Both take over the layer, and the first also `x`. */
Workload workload_of(Layer layer, float *x, int pool_rows);
Workload random_workload(Layer layer);
/* Computes the reference again, after the weights or the codebooks have changed. */
void refresh_workload(Workload *workload);
void free_workload(Workload *workload);

void check_entry(const Entry *entry, Workload *workload, int S);

/* Checks every entry point that takes the layer and `S`, or in a quick run one, by `turn`. */
void check_entries(Workload *workload, int S, int turn);

/* Checks at most `most` of them, and others at the next turn. */
void check_some_entries(Workload *workload, int S, int turn, int most);

#endif

/* Tables of experts, as groups and as routed layers. */
#ifndef ROUTING_H
#define ROUTING_H

#include "layer.h"

enum { MAX_GROUP = 64, MAX_TABLE = 4096, SKIPPED_ID = -1 };

typedef int MoeFunction(ColiCudaTensor *const *gates, ColiCudaTensor *const *ups,
                        ColiCudaTensor *const *downs, int count, const int *expert_ids,
                        const float *route_weights, int top_k, float *y, const float *x, int S);

/* Entry `c` is expert `c % distinct`. */
typedef struct {
    int count;
    int distinct;
    size_t width;
    Layer *experts;
    ColiCudaTensor **handles[EXPERT_MATRICES];
} Table;

typedef struct {
    int count;
    int distinct;
    int width;
    int hidden;
    /* The experts' matrices take these in turn. NULL stands for all formats. */
    const FormatId *formats;
    int format_count;
    /* Odd experts live on device 1. */
    bool two_devices;
} TablePlan;

Table random_table(TablePlan plan);
void free_table(Table *table);

int sum_of(const int *values, int count);

/* The first `count` entries as a group. Results are for the caller to free. */
float *run_group(const Table *table, const int *rows, int count, const float *x);
float *run_pinned(const Table *table, const int *rows, int count, const float *x, int flag);
double *reference_group(const Table *table, const int *rows, int count, const float *x);

/* The bare issue of the first `count` entries, and a take that copies its result. */
int issue_group(const Table *table, const int *rows, int count, const float *x);
int take_into(float *y, int device, size_t count);

/* Checks a group's output for random input, and that it is counted. */
void check_group(const Table *table, const int *rows, int count);

typedef struct {
    int S;
    int top_k;
    int *ids;
    float *weights;
    float *x;
} Routing;

Routing random_routing(const Table *table, int S, int top_k);
void free_routing(Routing *routing);

/* `device` is HOST for coli_cuda_moe, or an ordinal for coli_cuda_pipe_moe. */
float *run_moe(const Table *table, const Routing *routing, int device);

double *reference_moe(const Table *table, const Routing *routing);

/* Checks coli_cuda_moe, and coli_cuda_pipe_moe too unless `device` is HOST. */
void check_moe(const Table *table, const Routing *routing, int device);

#endif

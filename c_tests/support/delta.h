/* Gated delta layers, each beside an f64 model that carries the same state. */
#ifndef DELTA_H
#define DELTA_H

#include "matrix.h"

typedef struct {
    int vh, vk, kdim, vdim, convk, hidden;
} DeltaShape;

typedef struct {
    DeltaShape shape;
    FormatId format;
    /* z has a matrix of its own. */
    bool split;
    bool gate_sigmoid;
    int device;
} DeltaPlan;

typedef struct {
    DeltaShape shape;
    int device;
    int conv_dim;
    float *conv_w;
    float *norm_w;
    float eps;
    bool gate_sigmoid;
    Matrix proj;
    Matrix projz;
    Matrix outp;
    ColiCudaDn *handle;
    /* The model's state. */
    double *ring;
    double *rec;
} Delta;

Delta random_delta(DeltaPlan plan);
void free_delta(Delta *layer);

size_t ring_floats(const Delta *layer);
size_t rec_floats(const Delta *layer);

/* The bare calls, on the layer's fields as they are. */
ColiCudaDn *create_delta(const Delta *layer);
int step_delta(const Delta *layer, const float *x, float *out, const float *egh, const float *beta);

/* Loads the layer and the model alike. NULL stands for zeros. */
void set_delta_state(Delta *layer, const float *ring, const float *rec);
void load_random_state(Delta *layer, bool ring_given, bool rec_given);

/* Takes both through random tokens, and compares each output. */
void check_delta_steps(Delta *layer, int steps);
void check_delta_state(const Delta *layer);

#endif

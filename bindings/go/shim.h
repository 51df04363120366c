/*
 * The calls of coli_cuda.h that involve a tensor handle or a device address, with those as
 * integers. Neither points at host memory, so Go's runtime must never see one as a pointer.
 */
#ifndef COLICUDA_SHIM_H
#define COLICUDA_SHIM_H

#include "coli_cuda.h"

#define TENSOR(handle) ((ColiCudaTensor *)(handle))
#define FLOATS(address) ((float *)(address))

/* A table is `count` gate handles, then as many up handles, then as many down handles. */
#define COLUMN(table, index) ((ColiCudaTensor *const *)(table) + (index))
#define TABLE(table, count) COLUMN(table, 0), COLUMN(table, count), COLUMN(table, 2 * (count))

typedef struct {
    int fmt, I, O, gs;
} shim_spec;

typedef struct {
    uintptr_t kv_b;
    int S, H, Q, R, V, K, T;
    float scale;
} shim_attention;

#define ONE_QUERY(a) (a).H, (a).Q, (a).R, (a).V, (a).K, (a).T, (a).scale

/* Returns the new handle, or 0. */
static inline uintptr_t shim_upload(shim_spec s, const void *weights, const float *scales,
                                    int device) {
    ColiCudaTensor *t = NULL;
    int ok = s.gs ? coli_cuda_tensor_upload_g(&t, weights, scales, s.fmt, s.I, s.O, device, s.gs)
                  : coli_cuda_tensor_upload(&t, weights, scales, s.fmt, s.I, s.O, device);
    return ok ? (uintptr_t)t : 0;
}

static inline void shim_tensor_free(uintptr_t t) { coli_cuda_tensor_free(TENSOR(t)); }

static inline size_t shim_tensor_bytes(uintptr_t t) { return coli_cuda_tensor_bytes(TENSOR(t)); }

static inline int shim_tensor_device(uintptr_t t) { return coli_cuda_tensor_device(TENSOR(t)); }

static inline int shim_matmul(uintptr_t handle, shim_spec s, int device, float *y, const float *x,
                              int S) {
    ColiCudaTensor *t = TENSOR(handle);
    return coli_cuda_matmul(&t, y, x, NULL, NULL, s.fmt, S, s.I, s.O, device, s.gs);
}

static inline int shim_pipe_gemm(uintptr_t t, uintptr_t y, uintptr_t x, int S) {
    return coli_cuda_pipe_gemm(TENSOR(t), FLOATS(y), FLOATS(x), S);
}

static inline int shim_expert_mlp(uintptr_t gate, uintptr_t up, uintptr_t down, float *y,
                                  const float *x, int S) {
    return coli_cuda_expert_mlp(TENSOR(gate), TENSOR(up), TENSOR(down), y, x, S);
}

static inline int shim_expert_group(const uintptr_t *table, int count, const int *rows, float *y,
                                    const float *x) {
    return coli_cuda_expert_group(TABLE(table, count), rows, count, y, x);
}

static inline int shim_moe(const uintptr_t *table, int count, const int *ids, const float *weights,
                           int top_k, float *y, const float *x, int S) {
    return coli_cuda_moe(TABLE(table, count), count, ids, weights, top_k, y, x, S);
}

static inline int shim_pipe_moe(const uintptr_t *table, int count, const int *ids,
                                const float *weights, int top_k, uintptr_t y, uintptr_t x, int S) {
    return coli_cuda_pipe_moe(TABLE(table, count), count, ids, weights, top_k, FLOATS(y), FLOATS(x),
                              S);
}

static inline int shim_attend(shim_attention a, float *ctx, const float *q, const float *latent,
                              const float *rope) {
    if (a.S == 1) {
        return coli_cuda_attention_absorb(TENSOR(a.kv_b), ctx, q, latent, rope, ONE_QUERY(a));
    }
    return coli_cuda_attention_absorb_batch(TENSOR(a.kv_b), ctx, q, latent, rope, a.S,
                                            ONE_QUERY(a));
}

static inline int shim_attend_kvdev(shim_attention a, float *ctx, const float *q, uintptr_t latent,
                                    uintptr_t rope) {
    return coli_cuda_attention_absorb_kvdev(TENSOR(a.kv_b), ctx, q, FLOATS(latent), FLOATS(rope),
                                            ONE_QUERY(a));
}

static inline int shim_attend_dev(shim_attention a, uintptr_t ctx, uintptr_t q, uintptr_t latent,
                                  uintptr_t rope) {
    return coli_cuda_attention_absorb_batch_dev(TENSOR(a.kv_b), FLOATS(ctx), FLOATS(q),
                                                FLOATS(latent), FLOATS(rope), a.S, ONE_QUERY(a));
}

static inline uintptr_t shim_pipe_alloc(int device, size_t bytes) {
    return (uintptr_t)coli_cuda_pipe_alloc(device, bytes);
}

static inline void shim_pipe_free(int device, uintptr_t p) {
    coli_cuda_pipe_free(device, FLOATS(p));
}

static inline int shim_pipe_upload(int device, uintptr_t dst, const float *src, size_t count) {
    return coli_cuda_pipe_upload(device, FLOATS(dst), src, count * sizeof(float));
}

static inline int shim_pipe_download(int device, uintptr_t src, float *dst, size_t count) {
    return coli_cuda_pipe_download(device, FLOATS(src), dst, count * sizeof(float));
}

#endif /* COLICUDA_SHIM_H */

/*
 * The calls of coli_cuda.h that involve a handle, with handles and device addresses as
 * integers. Neither points at host memory, so Go's runtime must never see one as a pointer.
 */
#ifndef COLICUDA_SHIM_H
#define COLICUDA_SHIM_H

#include "coli_cuda.h"

#define TENSOR(handle) ((ColiCudaTensor *)(handle))
#define DELTA(handle) ((ColiCudaDn *)(handle))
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
static inline uintptr_t shim_upload(shim_spec s, const unsigned char *weights,
                                    const unsigned char *scale_bytes, int device) {
    const float *scales = (const float *)scale_bytes;
    ColiCudaTensor *t = NULL;
    int ok = s.gs ? coli_cuda_tensor_upload_g(&t, weights, scales, s.fmt, s.I, s.O, device, s.gs)
                  : coli_cuda_tensor_upload(&t, weights, scales, s.fmt, s.I, s.O, device);
    return ok ? (uintptr_t)t : 0;
}

static inline int shim_tensor_update(uintptr_t t, const unsigned char *weights,
                                     const unsigned char *scale_bytes) {
    return coli_cuda_tensor_update(TENSOR(t), weights, (const float *)scale_bytes);
}

static inline void shim_tensor_free(uintptr_t t) { coli_cuda_tensor_free(TENSOR(t)); }

static inline size_t shim_tensor_bytes(uintptr_t t) { return coli_cuda_tensor_bytes(TENSOR(t)); }

static inline size_t shim_tensor_vram(uintptr_t t) { return coli_cuda_tensor_vram(TENSOR(t)); }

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
                                    const float *x, int pinned) {
    return pinned ? coli_cuda_expert_group_pinned(TABLE(table, count), rows, count, y, x, 1)
                  : coli_cuda_expert_group(TABLE(table, count), rows, count, y, x);
}

static inline int shim_group_issue(const uintptr_t *table, int count, const int *rows,
                                   const float *x) {
    return coli_cuda_expert_group_issue(TABLE(table, count), rows, count, x);
}

static inline int shim_resident_issue(const uintptr_t *table, int count, const float *weights,
                                      int home, uintptr_t x, uintptr_t slot) {
    return coli_cuda_expert_group_resident_issue(TABLE(table, count), weights, count, home,
                                                 FLOATS(x), FLOATS(slot));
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

static inline int shim_project(shim_attention a, uintptr_t o_proj, float *out, const float *q,
                               const float *latent, const float *rope) {
    return coli_cuda_attention_project_batch(TENSOR(a.kv_b), TENSOR(o_proj), out, q, latent, rope,
                                             a.S, ONE_QUERY(a));
}

/* The result goes to `out`, or to `out_dev` if that is NULL. */
static inline int shim_project_dev(shim_attention a, uintptr_t o_proj, float *out,
                                   uintptr_t out_dev, uintptr_t q, uintptr_t latent,
                                   uintptr_t rope) {
    return (out ? coli_cuda_attention_project_batch_dev : coli_cuda_attention_project_batch_dev_out)(
        TENSOR(a.kv_b), TENSOR(o_proj), out ? out : FLOATS(out_dev), FLOATS(q), FLOATS(latent),
        FLOATS(rope), a.S, ONE_QUERY(a));
}

/* `caches` is S latent pointers and then S rope pointers, and T is the longest of the lengths. */
static inline int shim_project_ragged(shim_attention a, uintptr_t o_proj, float *out,
                                      const float *q, const uintptr_t *keys,
                                      const float *const *caches, const int *lengths) {
    return coli_cuda_attention_project_ragged(TENSOR(a.kv_b), TENSOR(o_proj), out, q,
                                              (const void *const *)keys, caches, caches + a.S,
                                              lengths, a.S, ONE_QUERY(a));
}

static inline uintptr_t shim_dn_create(int device, int vh, int vk, int kdim, int vdim, int conv_dim,
                                       int convk, int hidden, const float *conv_w,
                                       const float *norm_w, float eps, int gate_sigmoid) {
    return (uintptr_t)coli_cuda_dn_create(device, vh, vk, kdim, vdim, conv_dim, convk, hidden,
                                          conv_w, norm_w, eps, gate_sigmoid);
}

static inline void shim_dn_free(uintptr_t d) { coli_cuda_dn_free(DELTA(d)); }

static inline int shim_dn_set_state(uintptr_t d, const float *ring, const float *rec) {
    return coli_cuda_dn_set_state(DELTA(d), ring, rec);
}

static inline int shim_dn_get_state(uintptr_t d, float *ring, float *rec) {
    return coli_cuda_dn_get_state(DELTA(d), ring, rec);
}

static inline int shim_dn_step(uintptr_t d, uintptr_t proj, uintptr_t projz, uintptr_t outp,
                               const float *x, float *out, const float *egh, const float *beta) {
    return coli_cuda_dn_step(DELTA(d), TENSOR(proj), TENSOR(projz), TENSOR(outp), x, out, egh,
                             beta);
}

#endif /* COLICUDA_SHIM_H */

/*
 * coli-cuda: quantized matmul, mixture-of-experts MLPs and absorbed attention on NVIDIA GPUs.
 * SPDX-License-Identifier: Apache-2.0
 * Generated from src/ffi by cbindgen. Do not edit: run `make header`.
 *
 * Rules for every function:
 * - An int result is 1 for success and 0 for failure, unless stated. coli_cuda_last_error() gives
 *   the cause. A call refused for its arguments changes nothing.
 * - Arrays are dense row-major floats of the stated size. Pointers are host memory, of any
 *   alignment, unless named *_dev or described as device memory. No host pointer is used after the
 *   call returns.
 * - Device memory may come from any allocator of the device's primary context, and needs only
 *   4-byte alignment.
 * - `device` is an ordinal from the list given to coli_cuda_init(), not a position in it.
 * - Any thread may call any function. Calls on one device take effect in call order. A call marked
 *   "Queued" may return before its work is done.
 */

#ifndef COLI_CUDA_H
#define COLI_CUDA_H

#include <stddef.h>
#include <stdint.h>

/**
 * The most devices that `coli_cuda_init` accepts.
 */
#define COLI_CUDA_MAX_DEVICES 16

/**
 * Log level: the driver failed, or memory ran out.
 */
#define COLI_CUDA_LOG_ERROR 1

/**
 * Log level: a device was opened.
 */
#define COLI_CUDA_LOG_INFO 2

/**
 * Log level: a call was refused for its arguments.
 */
#define COLI_CUDA_LOG_REFUSAL 3

/**
 * A resident weight matrix. A pointer to one is a token, never an address to read.
 */
typedef struct ColiCudaTensor ColiCudaTensor;

/**
 * Receives one log line, without a newline. `message` lasts only for the call.
 */
typedef void (*ColiCudaLogCallback)(int level, const char *message, void *user);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Opens `count` distinct devices, given by ordinal, and logs a line for each.
 *
 * Fails if there is no driver, no such GPU, or no kernel for it. While initialised, the same list
 * succeeds and changes nothing, and any other list fails.
 */
int coli_cuda_init(const int *devices, int count);

/**
 * Closes all devices and frees their scratch. Harmless if repeated; `coli_cuda_init` may follow.
 *
 * Tensors and `coli_cuda_pipe_alloc` memory stay allocated and can be freed later. Compute calls
 * refuse those tensors from now on.
 */
void coli_cuda_shutdown(void);

/**
 * The number of open devices.
 */
int coli_cuda_device_count(void);

/**
 * The ordinal at position `index` of the list given to `coli_cuda_init`, or -1.
 */
int coli_cuda_device_at(int index);

/**
 * Free and total memory of a device, as the driver reports them. Both outputs are required.
 */
int coli_cuda_mem_info(int device, size_t *free_bytes, size_t *total_bytes);

/**
 * The number of live tensors on a device and the sum of their `coli_cuda_tensor_bytes`.
 *
 * A negative `device` means all, and one that is not open gives zeros. Outputs may be NULL.
 */
void coli_cuda_stats(int device, size_t *tensor_count, size_t *tensor_bytes);

/**
 * Process totals of successful `coli_cuda_expert_group` calls, which nothing resets.
 *
 * The three times grow only under `COLI_CUDA_PROFILE=1`. Outputs may be NULL.
 */
void coli_cuda_group_stats(uint64_t *calls,
                           uint64_t *experts,
                           uint64_t *rows,
                           double *h2d_ms,
                           double *kernel_ms,
                           double *d2h_ms);

/**
 * Why this thread's latest failed call failed, as `function: reason`; empty if none has.
 *
 * Never NULL. A successful call leaves it alone. Valid until this thread's next failed call.
 */
const char *coli_cuda_last_error(void);

/**
 * The library's version as `major.minor.patch`. Static, and available before `coli_cuda_init`.
 */
const char *coli_cuda_version(void);

/**
 * Sends log lines of every level to `callback` instead of stderr. NULL restores stderr.
 *
 * The callback runs on the thread of the call that logs, with no lock held. A call that is already
 * logging on another thread may still reach the callback that this replaces.
 */
void coli_cuda_set_log_callback(ColiCudaLogCallback callback, void *user);

/**
 * Sets what the environment variable `name` would, and outranks it. NULL hands it back.
 *
 * Fails for an unknown name or a bad value. Settings that `coli_cuda_init` reads apply from the
 * next `coli_cuda_init`.
 */
int coli_cuda_set_option(const char *name, const char *value);

/**
 * `coli_cuda_tensor_upload_g` without a group size, so for every format but 4.
 */
int coli_cuda_tensor_upload(struct ColiCudaTensor **tensor,
                            const void *weights,
                            const float *scales,
                            int fmt,
                            int I,
                            int O,
                            int device);

/**
 * If `*tensor` is NULL, copies a matrix of `O` rows and `I` columns to `device` and sets it.
 *
 * `fmt` is 0 (f32, no scales), 1 (int8), 2 (int4) or 3 (int2), each with a scale per row, or 4
 * (int4 with a scale for every `gs` columns). The copy has finished on return.
 *
 * If `*tensor` is set, ignores the data pointers and succeeds if the other arguments match it.
 */
int coli_cuda_tensor_upload_g(struct ColiCudaTensor **tensor,
                              const void *weights,
                              const float *scales,
                              int fmt,
                              int I,
                              int O,
                              int device,
                              int gs);

/**
 * Uploads or matches as `coli_cuda_tensor_upload_g` does, then computes `y[S,O] = x[S,I] W^T`.
 *
 * `gs` counts only for format 4, and may be left out: a macro at the end of this header adds it.
 */
int coli_cuda_matmul(struct ColiCudaTensor **tensor,
                     float *y,
                     const float *x,
                     const void *weights,
                     const float *scales,
                     int fmt,
                     int S,
                     int I,
                     int O,
                     int device,
                     int gs);

/**
 * Frees a tensor, also after `coli_cuda_shutdown`. NULL and freed handles are ignored.
 */
void coli_cuda_tensor_free(struct ColiCudaTensor *tensor);

/**
 * The bytes of a tensor's weights and scales as the caller packed them; 0 for NULL.
 */
size_t coli_cuda_tensor_bytes(const struct ColiCudaTensor *tensor);

/**
 * The ordinal of a tensor's device; -1 for NULL.
 */
int coli_cuda_tensor_device(const struct ColiCudaTensor *tensor);

/**
 * `y[s] = down (silu(gate x[s]) * (up x[s]))`, with `x` and `y` both `[S,D]`.
 *
 * `gate` and `up` map `D` values to a hidden size and `down` maps back. They share a device and may
 * differ in format.
 */
int coli_cuda_expert_mlp(struct ColiCudaTensor *gate,
                         struct ColiCudaTensor *up,
                         struct ColiCudaTensor *down,
                         float *y,
                         const float *x,
                         int S);

/**
 * Runs 1 to 64 experts of one shape on one device. Expert `c` owns the next `rows[c]` rows of `x`
 * and of `y`. Experts may repeat and formats may differ.
 */
int coli_cuda_expert_group(struct ColiCudaTensor *const *gates,
                           struct ColiCudaTensor *const *ups,
                           struct ColiCudaTensor *const *downs,
                           const int *rows,
                           int count,
                           float *y,
                           const float *x);

/**
 * A routed layer: `y[s]` is the sum over `k` of `route_weights[s][k] * E(x[s])`, where `E` is entry
 * `expert_ids[s][k]` of the table and both arrays are `[S,top_k]`.
 *
 * An id of -1 is skipped and an id may repeat. The table holds up to 4096 experts of one shape in
 * any formats, may have NULL entries that no id names, and may span devices, which then work at the
 * same time. Each device adds its picks in the order of `k`; devices are added by ordinal.
 */
int coli_cuda_moe(struct ColiCudaTensor *const *gates,
                  struct ColiCudaTensor *const *ups,
                  struct ColiCudaTensor *const *downs,
                  int count,
                  const int *expert_ids,
                  const float *route_weights,
                  int top_k,
                  float *y,
                  const float *x,
                  int S);

/**
 * `coli_cuda_moe` with `x_dev` and `y_dev` on the one device of the routed experts. Queued.
 *
 * `expert_ids` and `route_weights` are host memory, consumed before the call returns.
 */
int coli_cuda_pipe_moe(struct ColiCudaTensor *const *gates,
                       struct ColiCudaTensor *const *ups,
                       struct ColiCudaTensor *const *downs,
                       int count,
                       const int *expert_ids,
                       const float *route_weights,
                       int top_k,
                       float *y_dev,
                       const float *x_dev,
                       int S);

/**
 * Causal absorbed attention for the last `S` of `T` positions: query `s` sees rows 0 to `T-S+s`.
 *
 * `kv_b` has `K` columns and, for each of `H` heads, `Q` key rows `Wk` and then `V` value rows `Wv`.
 * `q` is `[S,H,Q+R]`, `latent` `[T,K]`, `rope` `[T,R]` and `ctx` `[S,H,V]`. `T` has no limit.
 *
 * `score[t] = scale * ((Wk^T q[0..Q)) . latent[t] + q[Q..Q+R) . rope[t])`, and
 * `ctx = Wv sum_t softmax(score)[t] latent[t]`.
 */
int coli_cuda_attention_absorb_batch(struct ColiCudaTensor *kv_b,
                                     float *ctx,
                                     const float *q,
                                     const float *latent,
                                     const float *rope,
                                     int S,
                                     int H,
                                     int Q,
                                     int R,
                                     int V,
                                     int K,
                                     int T,
                                     float scale);

/**
 * `coli_cuda_attention_absorb_batch` for one query, which sees all `T` rows.
 */
int coli_cuda_attention_absorb(struct ColiCudaTensor *kv_b,
                               float *ctx,
                               const float *q,
                               const float *latent,
                               const float *rope,
                               int H,
                               int Q,
                               int R,
                               int V,
                               int K,
                               int T,
                               float scale);

/**
 * `coli_cuda_attention_absorb` with the cache on the device of `kv_b`.
 */
int coli_cuda_attention_absorb_kvdev(struct ColiCudaTensor *kv_b,
                                     float *ctx,
                                     const float *q,
                                     const float *latent_dev,
                                     const float *rope_dev,
                                     int H,
                                     int Q,
                                     int R,
                                     int V,
                                     int K,
                                     int T,
                                     float scale);

/**
 * `coli_cuda_attention_absorb_batch` with every array on the device of `kv_b`. Queued.
 */
int coli_cuda_attention_absorb_batch_dev(struct ColiCudaTensor *kv_b,
                                         float *ctx_dev,
                                         const float *q_dev,
                                         const float *latent_dev,
                                         const float *rope_dev,
                                         int S,
                                         int H,
                                         int Q,
                                         int R,
                                         int V,
                                         int K,
                                         int T,
                                         float scale);

/**
 * Allocates device memory that `coli_cuda_stats` does not count. NULL on failure.
 */
void *coli_cuda_pipe_alloc(int device, size_t bytes);

/**
 * Frees `coli_cuda_pipe_alloc` memory once queued work is done with it, also after
 * `coli_cuda_shutdown`. NULL and any other pointer are ignored.
 */
void coli_cuda_pipe_free(int device, void *p);

/**
 * Copies host memory `src` to device memory `dst`. Queued: `src` may be reused on return.
 */
int coli_cuda_pipe_upload(int device, void *dst, const void *src, size_t bytes);

/**
 * Copies device memory `src` to host memory `dst`, and waits. The source comes first.
 */
int coli_cuda_pipe_download(int device, const void *src, void *dst, size_t bytes);

/**
 * Waits for all work on a device, and reports a failure of any of it.
 */
int coli_cuda_pipe_sync(int device);

/**
 * `y_dev[S,O] = x_dev[S,I] W^T`, with both arrays on the device of `t`. Queued.
 */
int coli_cuda_pipe_gemm(struct ColiCudaTensor *t, float *y_dev, const float *x_dev, int S);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/* Lets coli_cuda_matmul() be called with ten arguments, as colibri's first ABI did. */
#define COLI_CUDA_FIRST_11_(a, b, c, d, e, f, g, h, i, j, k, ...) a, b, c, d, e, f, g, h, i, j, k
#define coli_cuda_matmul(...) coli_cuda_matmul(COLI_CUDA_FIRST_11_(__VA_ARGS__, 0, 0))

#endif /* COLI_CUDA_H */

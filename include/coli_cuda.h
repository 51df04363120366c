/*
 * coli-cuda: quantized matmul, mixture-of-experts MLPs and attention on NVIDIA GPUs.
 * SPDX-License-Identifier: Apache-2.0
 * Generated from src/ffi by cbindgen. Do not edit: run `make header`.
 *
 * Rules for every function:
 * - An int result is 1 for success and 0 for failure, unless stated. coli_cuda_last_error() gives
 *   the cause and coli_cuda_last_error_code() its class. A call refused for its arguments changes
 *   nothing.
 * - Arrays are dense row-major floats of the stated size. Pointers are host memory, of any
 *   alignment, unless named *_dev or described as device memory. No host pointer is used after the
 *   call returns.
 * - Device memory may come from any allocator of the device's primary context, and needs only
 *   4-byte alignment.
 * - Strides, pitches, offsets, widths and `n` count floats, or in a KV cache its elements. `bytes`,
 *   `cap` and the `size` of a struct count bytes.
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
 * Error code: no call has failed on this thread.
 */
#define COLI_CUDA_ERROR_NONE 0

/**
 * Error code: an argument or a setting is wrong, or the device is not open. Nothing was changed.
 */
#define COLI_CUDA_ERROR_INVALID_INPUT 1

/**
 * Error code: device or host memory ran out. Freeing something lets a retry work.
 */
#define COLI_CUDA_ERROR_OUT_OF_MEMORY 2

/**
 * Error code: the driver is missing, unusable or has failed, or queued work met a bad value.
 */
#define COLI_CUDA_ERROR_DEVICE 3

/**
 * Error code: a handle was freed, is from before a shutdown, or never came from this library.
 */
#define COLI_CUDA_ERROR_STALE_HANDLE 4

/**
 * Error code: a bug in this library.
 */
#define COLI_CUDA_ERROR_INTERNAL 5

/**
 * Weight format: floats, without scales.
 */
#define COLI_CUDA_FMT_F32 0

/**
 * Weight format: int8, with a scale per row.
 */
#define COLI_CUDA_FMT_Q8 1

/**
 * Weight format: int4, with a scale per row.
 */
#define COLI_CUDA_FMT_Q4 2

/**
 * Weight format: int2, with a scale per row.
 */
#define COLI_CUDA_FMT_Q2 3

/**
 * Weight format: int4, with a scale for every `gs` columns.
 */
#define COLI_CUDA_FMT_Q4_GROUPED 4

/**
 * Weight format: E8 blocks, which hold their own scales. Needs `coli_cuda_e8_set_grid`.
 */
#define COLI_CUDA_FMT_E8 6

/**
 * Weight format: MXFP4, whose scales are bytes.
 */
#define COLI_CUDA_FMT_MXFP4 7

/**
 * Weight format: FP8, with a scale for every 128 x 128 weights. Needs `coli_cuda_fp8_set_lut`.
 */
#define COLI_CUDA_FMT_FP8 8

/**
 * Weight format: half-precision floats, without scales.
 */
#define COLI_CUDA_FMT_F16 101

/**
 * Weight format: GGUF's Q4_0, in blocks of 32 weights and 18 bytes.
 */
#define COLI_CUDA_FMT_Q4_0 102

/**
 * Weight format: GGUF's Q4_1, in blocks of 32 weights and 20 bytes.
 */
#define COLI_CUDA_FMT_Q4_1 103

/**
 * Weight format: GGUF's Q5_0, in blocks of 32 weights and 22 bytes.
 */
#define COLI_CUDA_FMT_Q5_0 106

/**
 * Weight format: GGUF's Q5_1, in blocks of 32 weights and 24 bytes.
 */
#define COLI_CUDA_FMT_Q5_1 107

/**
 * Weight format: GGUF's Q8_0, in blocks of 32 weights and 34 bytes.
 */
#define COLI_CUDA_FMT_Q8_0 108

/**
 * Weight format: GGUF's Q2_K, in blocks of 256 weights and 84 bytes.
 */
#define COLI_CUDA_FMT_Q2_K 110

/**
 * Weight format: GGUF's Q3_K, in blocks of 256 weights and 110 bytes.
 */
#define COLI_CUDA_FMT_Q3_K 111

/**
 * Weight format: GGUF's Q4_K, in blocks of 256 weights and 144 bytes.
 */
#define COLI_CUDA_FMT_Q4_K 112

/**
 * Weight format: GGUF's Q5_K, in blocks of 256 weights and 176 bytes.
 */
#define COLI_CUDA_FMT_Q5_K 113

/**
 * Weight format: GGUF's Q6_K, in blocks of 256 weights and 210 bytes.
 */
#define COLI_CUDA_FMT_Q6_K 114

/**
 * Weight format: GGUF's IQ4_NL, in blocks of 32 weights and 18 bytes.
 */
#define COLI_CUDA_FMT_IQ4_NL 120

/**
 * Weight format: GGUF's IQ4_XS, in blocks of 256 weights and 136 bytes.
 */
#define COLI_CUDA_FMT_IQ4_XS 123

/**
 * Weight format: bfloat16 floats, without scales.
 */
#define COLI_CUDA_FMT_BF16 130

/**
 * Weight format: GGUF's MXFP4, in blocks of 32 weights and 17 bytes.
 */
#define COLI_CUDA_FMT_GGUF_MXFP4 139

/**
 * `f(g) = g * sigmoid(g)`. With a limit, this is the SwiGLU of DeepSeek V4.
 */
#define COLI_CUDA_GATE_SILU 0

/**
 * `f(g) = g/2 * (1 + tanh(sqrt(2/pi) * (g + 0.044715 g^3)))`, the GELU of Gemma.
 */
#define COLI_CUDA_GATE_GELU_TANH 1

/**
 * `f(g) = g/2 * (1 + erf(g / sqrt(2)))`
 */
#define COLI_CUDA_GATE_GELU_ERF 2

/**
 * `f(g) = g * sigmoid(alpha * g)`, and a pair gives `f(g) * (u + 1)`: the SwiGLU of gpt-oss.
 */
#define COLI_CUDA_GATE_SWIGLU_OSS 3

/**
 * An expert's score is its share in the softmax of all the token's logits.
 */
#define COLI_CUDA_SCORES_SOFTMAX 0

/**
 * An expert's score is the sigmoid of its logit.
 */
#define COLI_CUDA_SCORES_SIGMOID 1

/**
 * The scratch slots of each device.
 */
#define COLI_CUDA_SCRATCH_SLOTS 27

/**
 * The most matrices in one call of `coli_cuda_pipe_linear`.
 */
#define COLI_CUDA_LINEAR_MATRICES 4

/**
 * A cache of floats.
 */
#define COLI_CUDA_CACHE_F32 0

/**
 * A cache of IEEE halves, which hold magnitudes up to 65,504.
 */
#define COLI_CUDA_CACHE_F16 1

/**
 * A cache of bfloat16.
 */
#define COLI_CUDA_CACHE_BF16 2

/**
 * A query sees its own token and those before it.
 */
#define COLI_CUDA_MASK_CAUSAL 0

/**
 * A query sees every token of its sequence.
 */
#define COLI_CUDA_MASK_NONE 1

/**
 * `z` as it is.
 */
#define COLI_CUDA_ACT_NONE 0

/**
 * `tanh(z)`
 */
#define COLI_CUDA_ACT_TANH 1

/**
 * `z / (1 + exp(-z))`
 */
#define COLI_CUDA_ACT_SILU 2

/**
 * `max(z, 0)`
 */
#define COLI_CUDA_ACT_RELU 3

/**
 * The sines of all `z` and then their cosines, which doubles the width.
 */
#define COLI_CUDA_ACT_SINCOS 4

/**
 * colibri's table of whole-layer operations, which this library does not have.
 */
typedef struct ColiCudaChainOps ColiCudaChainOps;

/**
 * A gated delta layer and its state. A pointer to one is a token, never an address to read.
 */
typedef struct ColiCudaDn ColiCudaDn;

/**
 * The experts of a routed layer. A pointer to one is a token, never an address to read.
 */
typedef struct ColiCudaExpertTable ColiCudaExpertTable;

/**
 * Queued calls that can be launched as one. A pointer to one is a token, never an address to read.
 */
typedef struct ColiCudaRecording ColiCudaRecording;

/**
 * A resident weight matrix. A pointer to one is a token, never an address to read.
 */
typedef struct ColiCudaTensor ColiCudaTensor;

/**
 * colibri's table for a second expert cache, which this library does not have.
 */
typedef struct CuTierOps CuTierOps;

/**
 * Receives one log line, without a newline. `message` lasts only for the call.
 */
typedef void (*ColiCudaLogCallback)(int level, const char *message, void *user);

/**
 * A call of `coli_cuda_pipe_route`. Start from zeros, which leave out all that is optional.
 */
typedef struct ColiCudaRouter {
  /**
   * `sizeof(ColiCudaRouter)`
   */
  size_t size;
  /**
   * `[tokens,top_k]`: receives each token's experts, best first.
   */
  int *ids_dev;
  /**
   * `[tokens,top_k]`: receives their weights.
   */
  float *weights_dev;
  /**
   * `[tokens,width]`
   */
  const float *x_dev;
  /**
   * `[experts,width]`: gives the logits. If NULL, `x_dev` is the logits and `width` is `experts`.
   */
  const float *matrix_dev;
  /**
   * `[experts]`: added to the matrix's products.
   */
  const float *logit_bias_dev;
  /**
   * `[width]`: the weight of an RMS norm that comes before the matrix.
   */
  const float *norm_dev;
  /**
   * `[tokens,width]`: receives the normed rows, for the experts.
   */
  float *normed_dev;
  /**
   * `[experts]`: added to the scores for choosing, but not for the weights.
   */
  const float *selection_bias_dev;
  int tokens;
  int width;
  /**
   * Up to 2048.
   */
  int experts;
  /**
   * Up to 64.
   */
  int top_k;
  /**
   * A `COLI_CUDA_SCORES_*` value.
   */
  int scores;
  /**
   * Unless 0, the experts form up to 32 equal groups, and picks come from the best `top_groups`.
   */
  int groups;
  int top_groups;
  /**
   * A group ranks by the sum of its best 1 or 2 experts. 0 stands for 2.
   */
  int group_terms;
  /**
   * Unless 0, the picks' scores are divided by their sum.
   */
  int normalize;
  /**
   * The factor that then makes them the weights. 0 stands for 1.
   */
  float scale;
  /**
   * Of the norm. 0 if there is none.
   */
  float eps;
} ColiCudaRouter;

/**
 * An activation `f`, which makes `f(g) * u` of a gate value `g` and an up value `u`. All zeros is
 * SiLU without clamps.
 */
typedef struct ColiCudaActivation {
  /**
   * A `COLI_CUDA_GATE_*` value.
   */
  int kind;
  /**
   * Unless 0, `g` is first clamped to at most `limit`, and `u` to `[-limit, limit]`.
   */
  float limit;
  /**
   * For `COLI_CUDA_GATE_SWIGLU_OSS`, where 0 stands for 1.702. Otherwise it must be 0.
   */
  float alpha;
} ColiCudaActivation;

/**
 * What `coli_cuda_expert_table_create` takes. Start from zeros. An expert computes
 * `down activation(gate x + gate_bias, up x + up_bias) + down_bias`.
 */
typedef struct ColiCudaExperts {
  /**
   * `sizeof(ColiCudaExperts)`
   */
  size_t size;
  /**
   * `[count]` each: experts of one shape on one device, in any formats.
   */
  struct ColiCudaTensor *const *gates;
  struct ColiCudaTensor *const *ups;
  struct ColiCudaTensor *const *downs;
  /**
   * Each is NULL, or host memory with a row for every expert, as long as that matrix's output.
   */
  const float *gate_bias;
  const float *up_bias;
  const float *down_bias;
  /**
   * Up to 4096.
   */
  int count;
  struct ColiCudaActivation activation;
} ColiCudaExperts;

/**
 * A call of `coli_cuda_pipe_linear`. Start from zeros, which leave out all that is optional.
 */
typedef struct ColiCudaLinear {
  /**
   * `sizeof(ColiCudaLinear)`
   */
  size_t size;
  /**
   * `[rows,I]`
   */
  const float *x_dev;
  /**
   * `[rows]` rows that hold the matrices' outputs side by side. Apart from all inputs.
   */
  float *y_dev;
  /**
   * The floats from one row to the next. 0 means dense.
   */
  size_t x_stride;
  size_t y_stride;
  /**
   * `[I]`: the weights of an RMS norm of each input row, or NULL for none.
   */
  const float *norm_dev;
  /**
   * Matrices with the same `I`, in any formats, up to the first NULL.
   */
  struct ColiCudaTensor *weights[COLI_CUDA_LINEAR_MATRICES];
  /**
   * `[O]` for each matrix, or NULL.
   */
  const float *biases_dev[COLI_CUDA_LINEAR_MATRICES];
  int rows;
  /**
   * What the norm adds to the mean square. 0 if there is no norm.
   */
  float eps;
  /**
   * Whether there are two matrices, a gate and an up, of which `activation` makes `O` outputs.
   */
  int gated;
  struct ColiCudaActivation activation;
  /**
   * Whether the result is added to `y_dev`.
   */
  int accumulate;
} ColiCudaLinear;

/**
 * Floats as heads of tokens, which may be a part of wider rows: head `h` of token `s` starts at
 * `s*token_stride + h*head_stride`. A stride of 0 means that nothing lies between.
 */
typedef struct ColiCudaHeads {
  float *data_dev;
  size_t token_stride;
  size_t head_stride;
} ColiCudaHeads;

/**
 * The keys or the values of a cache. Head `g` of token `t` of page `p` starts at element
 * `p*page_stride + t*token_stride + g*head_stride`. It is fastest if that is a multiple of 16 bytes.
 *
 * If all strides are 0 the layout is `[pages,page_tokens,heads,width]`. Otherwise they must keep
 * all heads apart, so only the stride of an axis of one may be 0.
 */
typedef struct ColiCudaCacheArray {
  /**
   * Aligned to an element.
   */
  void *data_dev;
  /**
   * The elements in a head.
   */
  int width;
  size_t page_stride;
  size_t token_stride;
  size_t head_stride;
} ColiCudaCacheArray;

/**
 * A KV cache: `pages` pages of `page_tokens` tokens. A contiguous one has a page for each sequence.
 *
 * In absorbed attention `heads` is 1, the values are the latent rows, and the keys are the rotary
 * part, or all zeros if there is none.
 */
typedef struct ColiCudaKvCache {
  struct ColiCudaCacheArray keys;
  struct ColiCudaCacheArray values;
  /**
   * A `COLI_CUDA_CACHE_*` value.
   */
  int element;
  /**
   * Key and value heads.
   */
  int heads;
  int pages;
  int page_tokens;
} ColiCudaKvCache;

/**
 * A call of `coli_cuda_pipe_attend`. Start from zeros, which leave out all that is optional.
 */
typedef struct ColiCudaAttention {
  /**
   * `sizeof(ColiCudaAttention)`
   */
  size_t size;
  /**
   * `[queries,heads,width]`, with the width of a value, or `value_width` if there is a `kv_b`.
   */
  float *y_dev;
  /**
   * `[queries,heads]` heads as wide as a key, which are only read.
   */
  struct ColiCudaHeads q;
  /**
   * Heads up to 512 wide. It already holds the queries' own tokens.
   */
  struct ColiCudaKvCache cache;
  /**
   * Query heads. Head `h` uses head `h / (heads/cache.heads)` of the cache.
   */
  int heads;
  int sequences;
  /**
   * Of all sequences together. Those of a sequence belong to its last tokens.
   */
  int queries;
  /**
   * The longest that a sequence may be.
   */
  int tokens;
  /**
   * `[sequences+1]`: each sequence's first query, from 0, and then the end of the last. Queries
   * after that get zeros. NULL if all sequences have equally many.
   */
  const int *query_starts_dev;
  /**
   * `[sequences]`: the tokens of each, or 0 for an unused one, which gets zeros. NULL if all have
   * `tokens`.
   */
  const int *lengths_dev;
  /**
   * Entry `b*table_stride + t/cache.page_tokens` is the page of token `t` of sequence `b`. NULL
   * if sequence `b` is page `b`.
   */
  const int *page_table_dev;
  /**
   * 0 if a sequence has just enough entries for `tokens`, or there is no table.
   */
  size_t table_stride;
  /**
   * `[heads]`: logits that take a share of the softmax and add no value. They are neither scaled
   * nor capped.
   */
  const float *sinks_dev;
  /**
   * The factor on every dot product. 0 stands for 1/sqrt of the width of a head of `q`.
   */
  float scale;
  /**
   * Unless 0, a score `s` becomes `soft_cap * tanh(s / soft_cap)`.
   */
  float soft_cap;
  /**
   * A `COLI_CUDA_MASK_*` value.
   */
  int mask;
  /**
   * Unless 0, a query sees only tokens that are less than this far from its own.
   */
  int window;
  /**
   * For absorbed attention, as in `coli_cuda_attention_absorb_batch`. A head of `q` is then
   * `nope_width` floats followed by the rotary part, and no width has a limit.
   */
  struct ColiCudaTensor *kv_b;
  /**
   * The key rows and the value rows that `kv_b` has for each head.
   */
  int nope_width;
  int value_width;
} ColiCudaAttention;

/**
 * A call of `coli_cuda_pipe_kv_append`. Start from zeros, which leave out all that is optional.
 */
typedef struct ColiCudaKvAppend {
  /**
   * `sizeof(ColiCudaKvAppend)`
   */
  size_t size;
  /**
   * `[tokens,q_heads]` heads of `q_width`, which change in place. Optional.
   */
  struct ColiCudaHeads q;
  /**
   * `[tokens,cache.heads]` heads as wide as the cache's, which are only read. `k` is NULL if the
   * cache's keys have no width.
   */
  struct ColiCudaHeads k;
  struct ColiCudaHeads v;
  struct ColiCudaKvCache cache;
  int tokens;
  int q_heads;
  int q_width;
  /**
   * Token `s` is at `first_position + s`, unless there is a `positions_dev[tokens]`.
   */
  int first_position;
  const int *positions_dev;
  /**
   * `[tokens]`: `page*cache.page_tokens` plus the place in the page, or -1 to write nothing. NULL
   * if a token's slot is its position, and `first_position` must then not be negative.
   */
  const int *slots_dev;
  /**
   * The weights of an RMS norm of each head, as many as it is wide, or NULL for none.
   */
  const float *q_norm_dev;
  const float *k_norm_dev;
  const float *v_norm_dev;
  /**
   * `[rotary_width/2]`: pair `j` turns by the position times entry `j`. In place of `theta`.
   */
  const float *frequencies_dev;
  /**
   * What the norms add to a mean square.
   */
  float eps;
  /**
   * Pair `j` turns by `position * theta^(-2j/rotary_width)`, with a `rotary_width` up to 256.
   */
  float theta;
  /**
   * The factor on sines and cosines, as in YaRN. 0 means 1.
   */
  float rotary_factor;
  /**
   * The floats of each head of `q` and `k` that turn. Even. With 0 nothing turns, and the other
   * fields of RoPE must be 0 too.
   */
  int rotary_width;
  /**
   * Whether those are a head's last floats, as in absorbed attention, and not its first.
   */
  int rotary_last;
  /**
   * Whether pair `j` is floats `2j` and `2j+1`, and not `j` and `rotary_width/2 + j`.
   */
  int interleaved;
} ColiCudaKvAppend;

/**
 * A layer of `coli_cuda_pipe_mlp_fused`: the activation of `z = scale * (W x) + bias`.
 */
typedef struct ColiCudaMlpLayer {
  /**
   * `W[outputs,inputs]`, where the inputs are what the layer before gives.
   */
  const float *weights_dev;
  /**
   * `bias[outputs]`, or NULL.
   */
  const float *bias_dev;
  /**
   * The rows of `W`.
   */
  int outputs;
  /**
   * A `COLI_CUDA_ACT_*` value.
   */
  int activation;
  /**
   * Usually 1, and never 0.
   */
  float scale;
} ColiCudaMlpLayer;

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
 * Closes all devices, frees their scratch and forgets the tables of formats 6 and 8. Harmless if
 * repeated; `coli_cuda_init` may follow.
 *
 * Tensors and `coli_cuda_pipe_alloc` memory stay allocated and can be freed later. Compute calls
 * refuse those tensors from now on.
 */
void coli_cuda_shutdown(void);

/**
 * The number of ordinals that `coli_cuda_init` could open; 0 on failure. Needs no `coli_cuda_init`.
 */
int coli_cuda_available_device_count(void);

/**
 * The number of open devices.
 */
int coli_cuda_device_count(void);

/**
 * The ordinal at position `index` of the list given to `coli_cuda_init`, or -1.
 */
int coli_cuda_device_at(int index);

/**
 * 1 if an open device shares the host's memory, and otherwise 0.
 */
int coli_cuda_device_integrated(int device);

/**
 * Free and total memory of a device, as the driver reports them. Both outputs are required.
 *
 * For an integrated GPU on Linux, the page cache counts as free.
 */
int coli_cuda_mem_info(int device, size_t *free_bytes, size_t *total_bytes);

/**
 * The number of live tensors on a device and the sum of their `coli_cuda_tensor_bytes`.
 *
 * A negative `device` means all, and one that is not open gives zeros. Outputs may be NULL.
 */
void coli_cuda_stats(int device, size_t *tensor_count, size_t *tensor_bytes);

/**
 * Process totals of successful expert groups, blocking or issued, which nothing resets.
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
 * `coli_cuda_group_stats` for one device. One that is not open gives zeros.
 */
void coli_cuda_group_stats_device(int device,
                                  uint64_t *calls,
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
 * The `COLI_CUDA_ERROR_*` code of the failure that `coli_cuda_last_error` describes.
 *
 * The numbers never change, but later versions may add to them.
 */
int coli_cuda_last_error_code(void);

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
 * The calls, refusals and time of each function since `coli_cuda_init`, which counts them only
 * under `COLI_CUDA_SUMMARY=1`. There is a line for each function, and a last one for the total.
 *
 * Works as `snprintf` does: returns the full length, and `text` may be NULL if `capacity` is 0.
 */
size_t coli_cuda_summary(char *text, size_t capacity);

/**
 * Sets what the environment variable `name` would, and outranks it. NULL hands it back.
 *
 * Fails for an unknown name or a bad value. Settings that `coli_cuda_init` reads apply from the
 * next `coli_cuda_init`.
 */
int coli_cuda_set_option(const char *name, const char *value);

/**
 * The number of weight formats. Needs no `coli_cuda_init`.
 */
int coli_cuda_format_count(void);

/**
 * The number and the static name of the format at `index`, in rising order of number.
 *
 * Either output may be NULL. Needs no `coli_cuda_init`.
 */
int coli_cuda_format_at(int index, int *fmt, const char **name);

/**
 * The bytes of weights and of scales that `coli_cuda_tensor_upload_g` reads for these arguments.
 *
 * Either output may be NULL. Needs no `coli_cuda_init`, and no table.
 */
int coli_cuda_format_bytes(int fmt,
                           int gs,
                           int I,
                           int O,
                           size_t *weight_bytes,
                           size_t *scale_bytes);

/**
 * The weights in a block of a GGUF format, or 0 if `fmt` is no such format that this library reads.
 *
 * F16 and BF16 give 32, as engines expect, but take any `I`. Needs no `coli_cuda_init`.
 */
int coli_cuda_block_elems(int fmt);

/**
 * Rounds `source[O,I]` to the arrays that `coli_cuda_tensor_upload_g` takes. Needs no
 * `coli_cuda_init`.
 *
 * `source_fmt` is F32, F16 or BF16, and its values must be finite. `fmt` is 1 to 4, Q8_0 or Q4_0;
 * the last two ignore `scales`. `coli_cuda_format_bytes` gives the sizes of both outputs.
 */
int coli_cuda_quantize(void *weights,
                       float *scales,
                       const void *source,
                       int source_fmt,
                       int fmt,
                       int I,
                       int O,
                       int gs);

/**
 * Writes the weights of a matrix of any format as `y[O,I]`. Needs no `coli_cuda_init`.
 *
 * `weights`, `scales` and `gs` are as in `coli_cuda_tensor_upload_g`. `table` is what
 * `coli_cuda_e8_set_grid` takes for format 6, and what `coli_cuda_fp8_set_lut` takes for format 8.
 * Other formats ignore it.
 */
int coli_cuda_dequantize(float *y,
                         const void *weights,
                         const float *scales,
                         const void *table,
                         int fmt,
                         int I,
                         int O,
                         int gs);

/**
 * Gives every open device the 256 x 4 bytes of format 6's grid. That format is refused until then.
 */
int coli_cuda_e8_set_grid(const void *grid);

/**
 * Gives every open device the 256 values of format 8's bytes. That format is refused until then.
 */
int coli_cuda_fp8_set_lut(const float *lut);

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
 * `fmt` is a `COLI_CUDA_FMT_*`, and `coli_cuda_format_bytes` gives the sizes of both arrays. Formats
 * with a scale per row refuse a `gs` from 1 to `I - 1`, and MXFP4 needs `I` of at least 32. A GGUF
 * format takes its rows as the file has them, with `I` a multiple of the block, and no `scales`.
 * The copy has finished on return.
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
 * Places a matrix of a GGUF format in the caller's device memory, and sets the NULL `*tensor`.
 *
 * `cap`, the bytes at `dev`, must be at least `O` times a row's bytes rounded up to 4. No more than
 * that is used, and its content is the library's own. If the matrix needs more, or `dev` is not
 * aligned to 16 bytes, the tensor takes memory of its own instead. With `O` a multiple of 16 and `I`
 * of 64 it never needs more. The copy has finished on return.
 *
 * `coli_cuda_stats` does not count the tensor, and freeing it leaves `dev` alone. Memory from
 * `coli_cuda_pipe_alloc` is not released while a tensor lies in it. Any other must outlast the
 * tensor's use.
 */
int coli_cuda_tensor_upload_at(struct ColiCudaTensor **tensor,
                               void *dev,
                               size_t cap,
                               const void *weights,
                               int fmt,
                               int I,
                               int O,
                               int device);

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
 * Replaces a tensor's weights by others of the same shape and format, and waits for the copy.
 */
int coli_cuda_tensor_update(struct ColiCudaTensor *tensor,
                            const void *weights,
                            const float *scales);

/**
 * Another name for `coli_cuda_tensor_update`.
 */
int coli_cuda_tensor_overwrite(struct ColiCudaTensor *tensor,
                               const void *weights,
                               const float *scales);

/**
 * Frees a tensor, also after `coli_cuda_shutdown`. NULL and freed handles are ignored.
 */
void coli_cuda_tensor_free(struct ColiCudaTensor *tensor);

/**
 * The bytes of a tensor's weights and scales as the caller packed them, with each row of a GGUF
 * format rounded up to 4; 0 for NULL.
 */
size_t coli_cuda_tensor_bytes(const struct ColiCudaTensor *tensor);

/**
 * The device memory that a tensor really takes, padding included; 0 for NULL.
 */
size_t coli_cuda_tensor_vram(const struct ColiCudaTensor *tensor);

/**
 * The device memory that `bytes` of tensor data take, averaged over many tensors.
 */
size_t coli_cuda_alloc_footprint(size_t bytes);

/**
 * The ordinal of a tensor's device; -1 for NULL.
 */
int coli_cuda_tensor_device(const struct ColiCudaTensor *tensor);

/**
 * `y[s] = down (silu(gate x[s]) * (up x[s]))`, with `x` and `y` both `[S,D]`.
 *
 * `gate` and `up` map `D` values to a hidden size and `down` maps back. They share a device and may
 * differ in format. If `down` has format 6, the hidden vector is rotated as that format expects.
 */
int coli_cuda_expert_mlp(struct ColiCudaTensor *gate,
                         struct ColiCudaTensor *up,
                         struct ColiCudaTensor *down,
                         float *y,
                         const float *x,
                         int S);

/**
 * `coli_cuda_expert_mlp`. The name permits 16-bit arithmetic, which this library does not need.
 */
int coli_cuda_shared_mlp_w4a16(struct ColiCudaTensor *gate,
                               struct ColiCudaTensor *up,
                               struct ColiCudaTensor *down,
                               float *y,
                               const float *x,
                               int S);

/**
 * Runs 1 to 64 experts of one shape on one device. Expert `c` owns the next `rows[c]` rows of `x`
 * and of `y`, up to 2^31 - 1 in all. Experts may repeat and formats may differ.
 */
int coli_cuda_expert_group(struct ColiCudaTensor *const *gates,
                           struct ColiCudaTensor *const *ups,
                           struct ColiCudaTensor *const *downs,
                           const int *rows,
                           int count,
                           float *y,
                           const float *x);

/**
 * `coli_cuda_expert_group`. With `pin_small_batch`, `COLI_CUDA_TC_INT4` and `COLI_CUDA_F16` do not
 * apply, so a row's bits never depend on the others.
 */
int coli_cuda_expert_group_pinned(struct ColiCudaTensor *const *gates,
                                  struct ColiCudaTensor *const *ups,
                                  struct ColiCudaTensor *const *downs,
                                  const int *rows,
                                  int count,
                                  float *y,
                                  const float *x,
                                  int pin_small_batch);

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
 * Chooses the experts of any number of tokens, and leaves the picks on the device. Queued.
 *
 * A tie goes to the lower expert or group. NaN ranks below every number, so every id is valid. A
 * token has the same bits alone and in any batch.
 */
int coli_cuda_pipe_route(int device, const struct ColiCudaRouter *call);

/**
 * Makes a table of a layer's experts for `coli_cuda_pipe_experts`, or returns NULL.
 *
 * It copies the biases, and keeps the tensors' memory until it is freed, even if they are freed first.
 */
struct ColiCudaExpertTable *coli_cuda_expert_table_create(const struct ColiCudaExperts *experts);

/**
 * Frees a table, also after `coli_cuda_shutdown`. NULL and freed handles are ignored.
 */
void coli_cuda_expert_table_free(struct ColiCudaExpertTable *table);

/**
 * A routed layer whose picks are on the device: `y[s]` is `residual[s]` plus the sum over `k` of
 * `weights[s][k] * E(x[s])`, where `E` is expert `ids[s][k]` of the table. Queued.
 *
 * `ids_dev` and `weights_dev` are `[S,top_k]`, with `top_k` up to 64. `residual_dev` may be `y_dev`,
 * or NULL. No launch depends on the ids. A token's picks are added in the order of their ids, and it
 * has the same bits alone and in any batch.
 *
 * An id may repeat, and -1 is skipped. Any other outside the table is skipped too, and fails the next
 * call that waits for the device.
 */
int coli_cuda_pipe_experts(struct ColiCudaExpertTable *table,
                           float *y_dev,
                           const float *x_dev,
                           const float *residual_dev,
                           const int *ids_dev,
                           const float *weights_dev,
                           int S,
                           int top_k);

/**
 * Routes one row `x_dev[D]` by the floats `rw_dev[E,D]` and `rb_dev[E]`, and waits.
 *
 * With `p = sigmoid(rw x)`, picks the `Ksel` (up to 64) largest `p + rb`, best first and ties to the
 * lower expert, each with the weight `p`. NaN is never picked. If `topp` is between 0 and 1, the
 * picks are sorted by weight and `*keff_host` is the fewest that make up that share; otherwise it
 * is `Ksel`. Those first picks are divided by their sum if `norm_topk`, and times `routed_scale`.
 */
int coli_cuda_pipe_router(int device,
                          const float *x_dev,
                          const void *rw_dev,
                          const void *rb_dev,
                          int D,
                          int E,
                          int Ksel,
                          float topp,
                          int norm_topk,
                          float routed_scale,
                          int *idx_host,
                          float *w_host,
                          int *keff_host);

/**
 * Starts `coli_cuda_expert_group` on up to 1024 rows, and returns without waiting for it.
 *
 * A device has one group in flight at a time. Any other call may come before the take.
 */
int coli_cuda_expert_group_issue(struct ColiCudaTensor *const *gates,
                                 struct ColiCudaTensor *const *ups,
                                 struct ColiCudaTensor *const *downs,
                                 const int *rows,
                                 int count,
                                 const float *x);

/**
 * Waits for a device's group in flight. NULL if there is none or it failed.
 *
 * The rows belong to the library, and last until the device's next issue or `coli_cuda_shutdown`.
 */
const float *coli_cuda_expert_group_take(int device);

/**
 * `partial_slot_dev` = the sum, in order, of `weights[c]` times expert `c` of one row. Queued.
 *
 * Both device arrays are on `home_device`. The 1 to 64 experts may be on another, which then works
 * at the same time: leave the slot alone until `coli_cuda_expert_group_resident_take`.
 */
int coli_cuda_expert_group_resident_issue(struct ColiCudaTensor *const *gates,
                                          struct ColiCudaTensor *const *ups,
                                          struct ColiCudaTensor *const *downs,
                                          const float *weights,
                                          int count,
                                          int home_device,
                                          const float *x_src_dev,
                                          float *partial_slot_dev);

/**
 * `acc_dev[D]` = the sum, in order, of the `n_issued` rows of `slots_dev`, once the latest resident
 * issue of each of `devices` is done. Fails if one of them has never issued. Queued.
 */
int coli_cuda_expert_group_resident_take(int home_device,
                                         const int *devices,
                                         int n_issued,
                                         float *slots_dev,
                                         float *acc_dev,
                                         int D);

/**
 * `y[S,O] = x[S,I] W^T` for a host matrix in format 7, which is sent anew on each call.
 * `coli_cuda_stats` never counts it.
 *
 * It runs on ordinal 0 if that is open, and otherwise on the first device that is. `y` is untouched
 * on failure.
 */
int coli_cuda_matmul_mxfp4(float *y,
                           const float *x,
                           const unsigned char *q4,
                           const unsigned char *e8s,
                           int S,
                           int I,
                           int O);

/**
 * An expert of host matrices, sent as in `coli_cuda_matmul_mxfp4`, with `x` and `y` both `[S,D]`.
 *
 * Its `I` hidden values are `b1 tanh(g/b1) sigmoid(g) * b2 tanh(u/b2)`, for positive `b1` and `b2`.
 */
int coli_cuda_expert_mxfp4(float *y,
                           const float *x,
                           const unsigned char *gate_w,
                           const unsigned char *gate_s,
                           const unsigned char *up_w,
                           const unsigned char *up_s,
                           const unsigned char *down_w,
                           const unsigned char *down_s,
                           int S,
                           int D,
                           int I,
                           float b1,
                           float b2);

/**
 * Causal absorbed attention for the last `S` of `T` positions: query `s` sees rows 0 to `T-S+s`.
 *
 * `kv_b` has `K` columns and, for each of `H` heads, `Q` key rows `Wk` and then `V` value rows `Wv`.
 * `q` is `[S,H,Q+R]`, `latent` `[T,K]`, `rope` `[T,R]` and `ctx` `[S,H,V]`. `T` has no limit.
 * `R` may be 0, and `rope` is then ignored.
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
 * `coli_cuda_attention_absorb_batch`, then `out[s] = o_proj ctx[s]`.
 *
 * `o_proj` has `H*V` columns and is on the device of `kv_b`.
 */
int coli_cuda_attention_project_batch(struct ColiCudaTensor *kv_b,
                                      struct ColiCudaTensor *o_proj,
                                      float *out,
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
 * `coli_cuda_attention_project_batch` with the inputs on the device, and `out` on the host.
 */
int coli_cuda_attention_project_batch_dev(struct ColiCudaTensor *kv_b,
                                          struct ColiCudaTensor *o_proj,
                                          float *out,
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
 * `coli_cuda_attention_project_batch` with every array on the device. Queued.
 */
int coli_cuda_attention_project_batch_dev_out(struct ColiCudaTensor *kv_b,
                                              struct ColiCudaTensor *o_proj,
                                              float *out_dev,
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
 * `coli_cuda_attention_project_batch` for up to 512 queries that each have their own cache: query
 * `s` sees all `lengths[s]` rows, 1 to `max_t`, of `latent[s]` and `rope[s]`.
 *
 * `keys[s]` is not NULL and never followed. It names a device copy of the cache, so that only rows
 * which changed are sent. The result follows the current host rows, whatever the keys are.
 */
int coli_cuda_attention_project_ragged(struct ColiCudaTensor *kv_b,
                                       struct ColiCudaTensor *o_proj,
                                       float *out,
                                       const float *q,
                                       const void *const *keys,
                                       const float *const *latent,
                                       const float *const *rope,
                                       const int *lengths,
                                       int S,
                                       int H,
                                       int Q,
                                       int R,
                                       int V,
                                       int K,
                                       int max_t,
                                       float scale);

/**
 * Makes a gated delta layer with a state of zeros. NULL on failure.
 *
 * It has `vh` value heads (up to 64) of `vdim` and `vk` key heads of `kdim` (both up to 256), where
 * `vk` divides `vh`. `conv_dim` must be `2*vk*kdim + vh*vdim`, and `convk` at least 2. Copies
 * `conv_w[conv_dim,convk]` and `norm_w[vdim]`. The output gate is SiLU unless `gate_sigmoid`.
 */
struct ColiCudaDn *coli_cuda_dn_create(int device,
                                       int vh,
                                       int vk,
                                       int kdim,
                                       int vdim,
                                       int conv_dim,
                                       int convk,
                                       int hidden,
                                       const float *conv_w,
                                       const float *norm_w,
                                       float eps,
                                       int gate_sigmoid);

/**
 * Frees a layer, also after `coli_cuda_shutdown`. NULL and freed handles are ignored.
 */
void coli_cuda_dn_free(struct ColiCudaDn *d);

/**
 * Loads `ring[conv_dim,convk-1]`, oldest first, and `rec[vh,kdim,vdim]`. NULL stands for zeros.
 */
int coli_cuda_dn_set_state(struct ColiCudaDn *d, const float *ring, const float *rec);

/**
 * Copies out what `coli_cuda_dn_set_state` takes. Both outputs are required.
 */
int coli_cuda_dn_get_state(struct ColiCudaDn *d, float *ring, float *rec);

/**
 * Takes one token, `x[hidden]` to `out[hidden]`, with a decay `egh` and a rate `beta` for each of
 * the `vh` heads.
 *
 * `proj` gives the convolution's `conv_dim` inputs and then the `vh*vdim` gate values, unless
 * `projz` is not NULL and gives the latter. `outp` maps `vh*vdim` values back.
 */
int coli_cuda_dn_step(struct ColiCudaDn *d,
                      struct ColiCudaTensor *proj,
                      struct ColiCudaTensor *projz,
                      struct ColiCudaTensor *outp,
                      const float *x,
                      float *out,
                      const float *egh,
                      const float *beta);

/**
 * The device memory of one of a device's scratch slots, with room for `bytes`. NULL on failure.
 *
 * A slot that is large enough keeps its address and content. Otherwise both are replaced. It is not
 * zeroed, and lives until `coli_cuda_shutdown`.
 */
float *coli_cuda_pipe_scratch(int device, int slot, size_t bytes);

/**
 * Allocates device memory that `coli_cuda_stats` does not count. NULL on failure.
 */
void *coli_cuda_pipe_alloc(int device, size_t bytes);

/**
 * Frees `coli_cuda_pipe_alloc` memory once queued work is done with it and no tensor lies in it,
 * also after `coli_cuda_shutdown`. NULL and any other pointer are ignored.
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
 * `dst[r*dpitch + c] = src[r*spitch + c]` for `height` rows of `width` floats of device memory.
 * Queued.
 */
int coli_cuda_pipe_copy2d(int device,
                          float *dst,
                          int dpitch,
                          const float *src,
                          int spitch,
                          int width,
                          int height);

/**
 * Copies device memory from `src_device` to `dst_device`, which may be the same. It follows
 * earlier work on both and precedes later work on both, and needs no peer access. Queued.
 */
int coli_cuda_pipe_peer_copy(int dst_device,
                             float *dst,
                             int src_device,
                             const float *src,
                             size_t bytes);

/**
 * Waits for all queued calls on a device and for its legacy default stream, and reports a failure of
 * any of them.
 */
int coli_cuda_pipe_sync(int device);

/**
 * Page-locks a range of host memory for all devices, until `coli_cuda_host_unregister`.
 */
int coli_cuda_host_register(void *p, size_t bytes);

/**
 * Undoes `coli_cuda_host_register`, also after `coli_cuda_shutdown`. NULL and any other pointer are
 * ignored.
 */
void coli_cuda_host_unregister(void *p);

/**
 * Allocates zeroed, page-locked host memory, and returns its host address. NULL on failure.
 *
 * `*address_dev` becomes its address on the device, which every call there accepts as device memory.
 * Once such a call is queued, the host must leave that memory alone until `coli_cuda_pipe_sync`.
 */
void *coli_cuda_mapped_alloc(int device,
                             void **address_dev,
                             size_t bytes);

/**
 * Frees `coli_cuda_mapped_alloc` memory, by its host address, once queued work is done with it, also
 * after `coli_cuda_shutdown`. NULL and any other pointer are ignored.
 */
void coli_cuda_mapped_free(int device,
                           void *p);

/**
 * `y_dev[S,O] = x_dev[S,I] W^T`, with both arrays on the device of `t`. Queued.
 */
int coli_cuda_pipe_gemm(struct ColiCudaTensor *t, float *y_dev, const float *x_dev, int S);

/**
 * `y_dev[s] = W[ids_dev[s]]`: `S` rows of `t`, of any format, as `I` floats each. Queued.
 *
 * An id that is not 0 to `O - 1` gives zeros, and fails the next call that waits for the device.
 */
int coli_cuda_pipe_embed(struct ColiCudaTensor *t, float *y_dev, const int *ids_dev, int S);

/**
 * `y[i] = x[i] w[i] / sqrt(mean(x^2) + eps)` for `S` rows of `D`. `y_dev` may be `x_dev`. Queued.
 */
int coli_cuda_pipe_rmsnorm(int device,
                           float *y_dev,
                           const float *x_dev,
                           const float *w_dev,
                           int S,
                           int D,
                           float eps);

/**
 * `coli_cuda_pipe_rmsnorm` with rows that lie `xstride` and `ystride` floats apart. Queued.
 */
int coli_cuda_pipe_rmsnorm_s(int device,
                             float *y_dev,
                             const float *x_dev,
                             const float *w_dev,
                             int S,
                             int D,
                             float eps,
                             int xstride,
                             int ystride);

/**
 * RoPE, in place on the `R` floats (even, up to 256) at `r*stride + offset` for each of `rows`
 * rows, at position `pos_dev[r/heads]`. Queued.
 *
 * Values `2j` and `2j+1` turn by `position * theta^(-2j/R)`, and land at `j` and `R/2 + j`.
 */
int coli_cuda_pipe_rope(int device,
                        float *v_dev,
                        const int *pos_dev,
                        int rows,
                        int stride,
                        int offset,
                        int R,
                        int heads,
                        float theta);

/**
 * `coli_cuda_pipe_rope` at position `pos_base + r/heads`. Queued.
 */
int coli_cuda_pipe_rope_base(int device,
                             float *v_dev,
                             int pos_base,
                             int rows,
                             int stride,
                             int offset,
                             int R,
                             int heads,
                             float theta);

/**
 * `x[rows_dev[k]] += partial[k]` for `nrows` rows of `D` floats, in the order of `k`. Queued.
 *
 * Targets may repeat, and -1 skips a row. Any other target outside the allocation of `x_dev`, or one
 * that overlaps the other two arrays, adds nothing and fails the next call that waits for the device.
 */
int coli_cuda_pipe_rows_add(int device,
                            float *x_dev,
                            const float *partial_dev,
                            const int *rows_dev,
                            int nrows,
                            int D);

/**
 * `coli_cuda_pipe_rows_add` for an `x_dev[x_rows,D]` that is only part of its allocation: a target
 * past those rows counts as outside it. Queued.
 */
int coli_cuda_pipe_rows_add_bounded(int device,
                                    float *x_dev,
                                    const float *partial_dev,
                                    const int *rows_dev,
                                    int nrows,
                                    int D,
                                    int x_rows);

/**
 * `gate[i] = silu(gate[i]) up[i]` for `n` floats. Queued.
 */
int coli_cuda_pipe_silu_mul(int device, float *gate_dev, const float *up_dev, size_t n);

/**
 * `x[i] += t[i]` for `n` floats. Queued.
 */
int coli_cuda_pipe_add(int device, float *x_dev, const float *t_dev, size_t n);

/**
 * `x[i] *= factor` for `n` floats. Queued.
 */
int coli_cuda_pipe_scale(int device, float *x_dev, size_t n, float factor);

/**
 * `x[i] = 1 / (1 + exp(-x[i]))` for `n` floats. Queued.
 */
int coli_cuda_pipe_sigmoid(int device, float *x_dev, size_t n);

/**
 * `x[s][i] *= t[i]` for `S` rows of `D` floats. With `S = 1` it multiplies two arrays. Queued.
 */
int coli_cuda_pipe_mul(int device, float *x_dev, const float *t_dev, int S, size_t D);

/**
 * `x[s][i] += bias[i]` for `S` rows of `D` floats. Queued.
 */
int coli_cuda_pipe_bias(int device, float *x_dev, const float *bias_dev, int S, size_t D);

/**
 * `gate = f(gate) * up`, as `activation` defines it, or `gate = f(gate)` if `up_dev` is NULL. Queued.
 *
 * Both have `S` rows of `D` floats, `stride` apart, so they may be the halves of wider rows.
 */
int coli_cuda_pipe_activate(int device,
                            float *gate_dev,
                            const float *up_dev,
                            int S,
                            size_t D,
                            size_t stride,
                            const struct ColiCudaActivation *activation);

/**
 * `x[i] = value` for `n` floats. Queued.
 */
int coli_cuda_pipe_fill(int device, float *x_dev, size_t n, float value);

/**
 * A linear layer with its neighbours: an RMS norm of the input, one or several matrices on it, their
 * biases, a gated activation, and the addition into a residual. Queued.
 *
 * A row has the same bits alone and in any batch. One row is one launch for each format.
 */
int coli_cuda_pipe_linear(const struct ColiCudaLinear *call);

/**
 * The softmax of `S` rows of `D`. `y_dev` may be `x_dev`. Queued.
 *
 * Minus infinity gets a share of 0. A row of nothing else, or with NaN or infinity, becomes NaN.
 */
int coli_cuda_pipe_softmax_rows(int device, float *y_dev, const float *x_dev, int S, int D);

/**
 * The `k` (up to 2048, and to `D`) largest of each row of `x_dev[S,D]`, best first, as
 * `values_dev[S,k]` and their columns `indices_dev[S,k]`. Queued.
 *
 * A tie goes to the lower column, and -0 ties with 0. NaN ranks below minus infinity, so it is
 * picked only when a row has fewer than `k` numbers.
 */
int coli_cuda_pipe_topk_rows(int device,
                             float *values_dev,
                             int *indices_dev,
                             const float *x_dev,
                             int S,
                             int D,
                             int k);

/**
 * The lower median, `stats_dev[0]`, and the population standard deviation, `stats_dev[1]`, of
 * `max(softmax(row)) - 1/K` over the rows of `logits_dev[B,K]`. Queued.
 *
 * The median is one row's value, never an estimate. `B` may be 0, which gives zeros and ignores
 * `logits_dev`. Both results are NaN if any row's softmax is.
 */
int coli_cuda_pipe_confidence_stats(int device,
                                    float *stats_dev,
                                    const float *logits_dev,
                                    int B,
                                    int K);

/**
 * `y[i] = x[i] / sqrt(sum(x^2) + eps)` for each head of `x_dev[S,H,D]`. `y_dev` may be `x_dev`.
 * Queued.
 */
int coli_cuda_pipe_l2norm_heads(int device,
                                float *y_dev,
                                const float *x_dev,
                                int S,
                                int H,
                                int D,
                                float eps);

/**
 * `y[i] = x[i] w[i] f(gate[i]) / sqrt(mean(x^2) + eps)` for each head of `x_dev[S,H,D]` and
 * `gate_dev[S,H,D]`, with `w_dev[D]`. `f` is SiLU unless `gate_sigmoid`. `y_dev` may be `x_dev` or
 * `gate_dev`. Queued.
 */
int coli_cuda_pipe_rmsnorm_gated(int device,
                                 float *y_dev,
                                 const float *x_dev,
                                 const float *gate_dev,
                                 const float *w_dev,
                                 int S,
                                 int H,
                                 int D,
                                 float eps,
                                 int gate_sigmoid);

/**
 * RoPE, in place on the first `R` floats (even, up to 256 and to `D`) of each head of
 * `x_dev[S,H,D]`. Queued.
 *
 * Pair `j` turns by `position * theta^(-2j/R)`. It is values `2j` and `2j+1` if `interleaved`, and
 * otherwise `j` and `R/2 + j`. Token `s` is at `pos_base + s % period`, or at `pos_base + s` if
 * `period` is 0. If `pos_dev[S]` is not NULL it gives the positions, and both of those must be 0.
 * Equal positions give equal bits, wherever they come from.
 */
int coli_cuda_pipe_rope_heads(int device,
                              float *x_dev,
                              const int *pos_dev,
                              int S,
                              int H,
                              int D,
                              int R,
                              int pos_base,
                              int period,
                              float theta,
                              int interleaved);

/**
 * Attention in any form: grouped-query or absorbed, for decode steps and prompt chunks alike. Queued.
 *
 * No launch depends on the values in the device arrays. Tokens that no query sees are not read, and
 * nor are their pages' entries. A query has the same bits alone and in any batch, paged or not.
 *
 * A bad length gives zeros, and a page outside the cache reads as zeros. Either fails the next call
 * that waits for the device, as do query starts that are out of order.
 */
int coli_cuda_pipe_attend(int device,
                          const struct ColiCudaAttention *call);

/**
 * Causal attention for `B` sequences: `y_dev[B,S,H,D]` from `q_dev[B,S,H,D]`, with `D` up to 256.
 * Queued.
 *
 * The `S` queries belong to the last of a sequence's `T` cached tokens, so query `s` sees tokens 0
 * to `T - S + s`. Query head `h` uses key and value head `g = h / (H/Hkv)`, whose `D` floats for
 * token `t` of sequence `b` start at `b*sequence_stride + t*token_stride + g*head_stride` in
 * `k_dev` and in `v_dev`. Nothing else of a cache is read, so it may have spare capacity. With a
 * `sequence_stride` of 0, all sequences share one cache.
 *
 * If `lengths_dev[B]` is not NULL, each sequence has its own `T`, from `S` to `T`, or 0 for an
 * unused one, whose output is zeros. Any other length gives zeros too, and fails the next call that
 * waits for the device.
 */
int coli_cuda_pipe_attention(int device,
                             float *y_dev,
                             const float *q_dev,
                             const float *k_dev,
                             const float *v_dev,
                             const int *lengths_dev,
                             int B,
                             int S,
                             int T,
                             int H,
                             int Hkv,
                             int D,
                             size_t sequence_stride,
                             size_t token_stride,
                             size_t head_stride,
                             float scale);

/**
 * Attention with no mask, on host arrays: each row of `qkv[n,3,heads,D]` attends to all `n`, and
 * `out` is `[n,heads,D]`. `D` is at most 512. A failure leaves `out` as it was.
 */
int coli_cuda_vision_attention(int device,
                               float *out,
                               const float *qkv,
                               int n,
                               int heads,
                               int D,
                               float scale);

/**
 * Prepares new tokens for attention, in one launch: an RMS norm of each head, RoPE on `q` and `k`,
 * and the write of `k` and `v` to their slots, rounded to the cache's type. Queued.
 *
 * `q`, `k` and `v` may be parts of the same rows. A slot outside the cache is not written, and a
 * value too large for an f16 cache becomes the largest that it holds. Either fails the next call
 * that waits for the device.
 */
int coli_cuda_pipe_kv_append(int device, const struct ColiCudaKvAppend *call);

/**
 * Takes each row of `x_dev[S,I]` through the host array of `count` (up to 16) `layers`, in one
 * launch. `y_dev` has `S` rows as wide as the last layer leaves them. No width may exceed 256.
 * Queued.
 */
int coli_cuda_pipe_mlp_fused(int device,
                             float *y_dev,
                             const float *x_dev,
                             const struct ColiCudaMlpLayer *layers,
                             int count,
                             int S,
                             int I);

/**
 * Starts a recording: until `coli_cuda_record_end`, queued calls on the device, from any thread,
 * are checked and kept but do not run.
 *
 * A call that waits, or that uses host memory or another device, is refused meanwhile and leaves
 * the recording as it was. Allocating and freeing take effect at once.
 */
int coli_cuda_record_begin(int device);

/**
 * Ends the recording and returns it. NULL on failure, which ends it too.
 */
struct ColiCudaRecording *coli_cuda_record_end(int device);

/**
 * Runs the recorded calls, as one CUDA graph and with the bits of the plain calls. Queued.
 *
 * Their arguments are as recorded, and their device arrays and weights are read anew. It fails with
 * `COLI_CUDA_ERROR_STALE_HANDLE` once any of those has been freed, or a format's table has changed.
 */
int coli_cuda_recording_launch(struct ColiCudaRecording *recording);

/**
 * Frees a recording once its launches are done, also after `coli_cuda_shutdown`. NULL and stale
 * handles are ignored.
 */
void coli_cuda_recording_free(struct ColiCudaRecording *recording);

/**
 * Whether experts use a layout that only colibri's chain knows. Always 0.
 */
int coli_cuda_planar_rows(int device, int D, int I);

/**
 * Always NULL, which colibri reads as absent.
 */
const struct ColiCudaChainOps *coli_cuda_chain_ops(void);

/**
 * Always NULL, which colibri reads as absent.
 */
const struct CuTierOps *coli_cuda_tier_ops(void);

/**
 * colibri's upload of a matrix in runs of rows. Always 0, which is also the answer to its question
 * whether the call is supported.
 */
int coli_cuda_tensor_upload_rows(struct ColiCudaTensor **tensor,
                                 const void *weights,
                                 int fmt,
                                 int I,
                                 int O,
                                 int device,
                                 int row0,
                                 int n);

/**
 * A product on weights in colibri's own layout. Always 0, so its expert cache uses its own kernel.
 */
int coli_cuda_bd_gemm_raw(int device,
                          const void *w,
                          int fmt,
                          int I,
                          int O,
                          int row_words,
                          const float *x,
                          float *y,
                          int S,
                          void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/* Lets coli_cuda_matmul() be called with ten arguments, as colibri's first ABI did. */
#define COLI_CUDA_FIRST_11_(a, b, c, d, e, f, g, h, i, j, k, ...) a, b, c, d, e, f, g, h, i, j, k
#define coli_cuda_matmul(...) coli_cuda_matmul(COLI_CUDA_FIRST_11_(__VA_ARGS__, 0, 0))

#endif /* COLI_CUDA_H */

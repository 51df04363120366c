/* Assertions that name the failing case and carry on. */
#ifndef CHECK_H
#define CHECK_H

#include <stdbool.h>
#include <stddef.h>

#include "coli_cuda.h"
#include "system.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(position) __attribute__((format(PRINTF_STYLE, position, position + 1)))

/* Limits on the relative L2 error against the f64 reference. */
#define GEMM_TOLERANCE 1e-5
#define ATTENTION_TOLERANCE 5e-5
#define F16_TOLERANCE 1e-3
/* For three products, and a gate between them. */
#define F16_EXPERT_TOLERANCE 2e-3

/* Fewer values than this can cancel by chance, so their relative error means little. */
enum { MIN_MEASURED_VALUES = 16 };

#define CHECK_THAT(condition, ...) ((condition) ? passed() : failed(__VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s:%d: %s", __FILE__, __LINE__, #condition)
#define CHECK_OK(call)                                                                             \
    CHECK_THAT((call) == 1, "%s:%d: %s", __FILE__, __LINE__, coli_cuda_last_error())

/* The call must return 0, name `cause` in its message and leave every counter alone. */
#define CHECK_REFUSED(call, cause) (before_refusal(), after_refusal((call) != 0, #call, cause))

/* A failure is printed with this thread's current case, and the call within that case. */
void describe_case(const char *format, ...) PRINTF_LIKE(1);
void describe_call(const char *format, ...) PRINTF_LIKE(1);

bool passed(void);
bool failed(const char *format, ...) PRINTF_LIKE(1);
void before_refusal(void);
bool after_refusal(bool succeeded, const char *call, const char *cause);

/* The next wait fails with the function and the value, and the one after it succeeds. */
void check_reported(const char *function, const char *noun, int value);

/* The code must be the one that the message implies. */
void check_error_code(const char *message, int code);

/* Reports a part that this machine cannot run. */
void report_skip(const char *what, const char *why);

/* Relative L2 error. NaN in `want` marks a value that was not sampled and need only be finite. */
double relative_error(const float *got, const double *want, size_t count);

/* Measures each row on its own, or all together if they are narrow. Returns the worst error. */
double check_close(const float *got, const double *want, size_t rows, size_t width, double limit);

void check_same_bits(const float *got, const float *want, size_t rows, size_t width);

/* What has happened since the last call of this function. */
typedef struct {
    int checks;
    int failures;
    double worst_error;
} Tally;

Tally take_tally(void);

/* All that coli_cuda_stats and coli_cuda_group_stats report. */
typedef struct {
    size_t tensors;
    size_t bytes;
    uint64_t calls;
    uint64_t experts;
    uint64_t rows;
    double phase_ms[3];
} Counters;

enum { ALL_DEVICES = -1 };

Counters read_counters(int device);
void check_tensor_stats(int device, size_t tensors, size_t bytes);
void check_group_growth(Counters before, int calls, int experts, int rows);

#endif

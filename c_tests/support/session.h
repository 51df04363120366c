/* The life of a test program: opening devices, running sections, and the exit status. */
#ifndef SESSION_H
#define SESSION_H

#include <stdbool.h>

enum { EXIT_SKIPPED = 77, MISSING_DEVICE = 9999 };

/* Starts the definition of a section. A file's sections run from top to bottom. */
#define SECTION(name)                                                                              \
    static void name(void);                                                                        \
    __attribute__((constructor(100 + __LINE__))) static void add_##name(void) {                    \
        ADD_SECTION(name);                                                                         \
    }                                                                                              \
    static void name(void)

/* The `main` of a program that needs no set-up of its own. */
#define TEST_MAIN(device_count)                                                                    \
    int main(void) {                                                                               \
        start_session(device_count);                                                               \
        return run_sections();                                                                     \
    }

/* A program of several files gives the order itself. */
#define ADD_SECTION(function) add_section(#function, function)
void add_section(const char *name, void (*run)(void));

/* Opens ordinal 0, or ordinals 0 and 1 on one GPU. Exits with EXIT_SKIPPED if there is no GPU. */
void start_session(int device_count);

/* Exits with EXIT_SKIPPED on the CPU backend. */
void require_gpu(void);

/* Shuts down and opens the same devices, which applies the settings that init reads. Sends the
 * codebooks again. */
bool reopen_devices(void);

/* Runs the sections whose name contains COLI_TEST_ONLY, or all. Returns the exit status. */
int run_sections(void);

/* The same for any list, without the codebooks. */
bool reopen_as(const int *ordinals, int count);

void set_option(const char *name, const char *value);
bool on_cpu_backend(void);
/* Checks whether a call that suits COLI_CUDA_F16 was rounded: only the wgmma tier does that. */
void check_rounded_by_tier(bool rounded);

/* Whether COLI_TEST_QUICK is set, and whether it drops a case: it keeps every `stride`th. */
bool quick_run(void);
bool quick_skips(int index, int stride);

double seconds_now(void);

#endif

#include <assert.h>
#include <strings.h>
#include <time.h>

#include "support.h"

typedef struct {
    const char *name;
    void (*run)(void);
} Section;

static Section sections[64];
static int section_count;

static const int ORDINALS[] = {0, 1};
static int open_count;

/* While one small allocation lives, the driver serves other small ones without mapping memory. */
static void *anchor;

static const char *environment(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

bool on_cpu_backend(void) {
    return strcasecmp(environment("COLI_CUDA_BACKEND"), "cpu") == 0;
}

void check_rounded_by_tier(bool rounded) {
    const char *tier = on_cpu_backend() ? "none" : environment("COLI_CUDA_TIER");
    CHECK_THAT(!*tier || rounded == (strcasecmp(tier, "wgmma") == 0), "rounded=%d in tier %s",
               rounded, tier);
}

bool quick_run(void) {
    return atoi(environment("COLI_TEST_QUICK")) != 0;
}

bool quick_skips(int index, int stride) {
    return quick_run() && index % stride != 0;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

void set_option(const char *name, const char *value) {
    CHECK_OK(coli_cuda_set_option(name, value));
}

bool reopen_as(const int *ordinals, int count) {
    coli_cuda_pipe_free(0, anchor);
    anchor = NULL;
    coli_cuda_shutdown();
    return coli_cuda_init(ordinals, count);
}

bool reopen_devices(void) {
    if (!reopen_as(ORDINALS, open_count)) {
        return false;
    }
    anchor = coli_cuda_pipe_alloc(0, 1);
    /* A failure here must not pass for a missing GPU. */
    CHECK_OK(send_codebooks());
    return true;
}

void start_session(int device_count) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    keep_freed_memory();
    open_count = device_count;
    reset_codebooks();
    coli_cuda_set_option("COLI_CUDA_DEVICE_MAP", "0,0");
    coli_cuda_set_option("COLI_CUDA_LOG", "error");
    if (reopen_devices()) {
        return;
    }
    if (on_cpu_backend()) {
        failed("%s", coli_cuda_last_error());
        exit(EXIT_FAILURE);
    }
    report_skip("without a usable GPU", coli_cuda_last_error());
    exit(EXIT_SKIPPED);
}

void require_gpu(void) {
    if (on_cpu_backend()) {
        report_skip("on the CPU backend", "this program needs a GPU");
        exit(EXIT_SKIPPED);
    }
}

static bool run_section(const Section *section) {
    double start = seconds_now();
    seed_random(1);
    describe_case("%s", section->name);
    section->run();
    Tally tally = take_tally();
    printf("  %-6s %s: %d of %d checks, %.2f s", tally.failures ? "FAILED" : "ok", section->name,
           tally.checks - tally.failures, tally.checks, seconds_now() - start);
    if (tally.worst_error > 0) {
        printf(", worst error %.1e", tally.worst_error);
    }
    putchar('\n');
    return tally.failures == 0;
}

void add_section(const char *name, void (*run)(void)) {
    assert(section_count < COUNT_OF(sections));
    sections[section_count++] = (Section){name, run};
}

int run_sections(void) {
    int ran = 0;
    int failures = 0;
    for (int i = 0; i < section_count; i++) {
        if (strstr(sections[i].name, environment("COLI_TEST_ONLY"))) {
            ran++;
            failures += !run_section(&sections[i]);
        }
    }
    if (ran == 0) {
        report_skip("every section", "none matches COLI_TEST_ONLY");
        return EXIT_SKIPPED;
    }
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

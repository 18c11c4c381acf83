/* The parent and the child of a run of the cases. */
#include "test/kernels/suite.h"

#include <dlfcn.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "test/kernels/cases.h"

/* Shared between the two processes. */
struct progress {
    int next; /* the case in hand */
    bool opened, in_case;
    struct suite_result result;
};

static bool is_chosen(const struct suite *suite, const struct kernel_case *candidate)
{
    if (suite->timing != (candidate->use == CASE_TIMED) || (suite->small_only && candidate->use == CASE_LARGE))
        return false;
    if (!suite->filter)
        return true;
    for (const char *part = suite->filter; *part; part += *part == ',') {
        size_t length = strcspn(part, ",");
        if (memmem(candidate->name, strlen(candidate->name), part, length))
            return true;
        part += length;
    }
    return false;
}

static const struct ops *load_library(const char *path)
{
    char *program = realpath("/proc/self/exe", NULL);
    char *in_build = string_format("%s/../../" CUDA_LIBRARY, program ? dirname(program) : ".");
    void *library = dlopen(path ? path : in_build, RTLD_NOW);
    const struct ops *ops = library ? dlsym(library, CUDA_OPS_SYMBOL) : NULL;
    if (!ops)
        printf("FAIL %s\n", dlerror());
    free(in_build);
    free(program);
    return ops;
}

static bool open_stage(struct stage *stage, const struct ops *ops, bool portable)
{
    char message[DEVICE_MESSAGE_BYTES] = "";
    /* A warning counts too: a kernel that failed its self-check would go untested. */
    if (stage_open(stage, ops, portable, message) && !message[0])
        return true;
    printf("FAIL cannot open the %s back end: %s\n", ops->name, message);
    return false;
}

static void perform(struct stage *stage, const struct kernel_case *chosen, unsigned deadline_seconds)
{
    alarm(deadline_seconds);
    chosen->run(stage, chosen);
    stage_clear(stage);
    alarm(0);
}

static bool run_case(const struct suite *suite, const struct kernel_case *chosen, struct stage *tested,
                     struct stage *reference)
{
    struct buffer report = {0};
    perform(tested, chosen, suite->deadline_seconds);
    bool passed = !tested->record.fault.length;
    if (suite->timing || tested->ops->failure(tested->device)) {
        buffer_printf(&report, "  [%s]", buffer_text(&tested->record.fault));
    } else {
        perform(reference, chosen, 0);
        passed = record_compare(&tested->record, &reference->record, &report);
    }
    if (!suite->timing || !passed)
        printf("%-4s %-31s%s\n", passed ? "ok" : "FAIL", chosen->name, buffer_text(&report));
    fflush(stdout);
    buffer_free(&report);
    record_free(&tested->record);
    record_free(&reference->record);
    return passed;
}

/* Runs cases until they or the device are finished. */
static void run_child(const struct suite *suite, struct progress *progress)
{
    const struct ops *ops = suite->ops ? suite->ops : load_library(suite->library);
    struct stage tested, reference;
    if (!ops || !open_stage(&tested, ops, suite->portable) || !open_stage(&reference, &cpu_ops, false))
        return;
    progress->opened = true;
    if (suite->unguarded)
        tested.guard_bytes = 0;
    if (progress->next == 0)
        printf("%s%s\n", ops->describe(tested.device),
               suite->timing ? "" : ", against the CPU: relative RMS error of all rows/of the worst");
    fflush(stdout);

    for (; progress->next < kernel_case_count && !ops->failure(tested.device); progress->next++) {
        const struct kernel_case *chosen = &kernel_cases[progress->next];
        if (!is_chosen(suite, chosen))
            continue;
        progress->in_case = true;
        bool passed = run_case(suite, chosen, &tested, &reference);
        progress->in_case = false;
        *(passed ? &progress->result.passed : &progress->result.failed) += 1;
    }
    stage_close(&tested);
    stage_close(&reference);
}

static const char *describe_end(int status)
{
    if (!WIFSIGNALED(status))
        return "the process gave up";
    return WTERMSIG(status) == SIGALRM ? "past its deadline" : strsignal(WTERMSIG(status));
}

/* False if another child would get no further. */
static bool supervise_child(const struct suite *suite, struct progress *progress)
{
    int first = progress->next, status = 0;
    progress->opened = progress->in_case = false;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        run_child(suite, progress);
        exit(EXIT_SUCCESS);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0)
        perror("cannot run a child");

    if (progress->in_case) {
        printf("FAIL %-31s  [%s]\n", kernel_cases[progress->next++].name, describe_end(status));
        progress->result.failed++;
        return true;
    }
    if (status != 0)
        printf("FAIL outside any case: %s\n", describe_end(status));
    bool sound = status == 0 && progress->opened && progress->next > first;
    progress->result.failed += !sound;
    return sound;
}

struct suite_result suite_run(const struct suite *suite)
{
    struct progress *progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED) {
        perror("cannot share memory with a child");
        return (struct suite_result){.failed = 1};
    }
    while (progress->next < kernel_case_count && supervise_child(suite, progress))
        continue;
    struct suite_result result = progress->result;
    munmap(progress, sizeof *progress);
    printf("%d passed, %d failed\n", result.passed, result.failed);
    fflush(stdout);
    return result;
}

/* A download's progress bar, drawn only when standard error is a terminal. The main thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct progress {
    const char *label; /* NULL draws nothing */
    double started, drawn;
    int64_t done, total;
};

struct progress progress_start(const char *label);
/* `total` is -1 if unknown. */
void progress_advance(struct progress *progress, size_t bytes, int64_t total);
void progress_finish(const struct progress *progress);

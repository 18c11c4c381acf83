/* A progress bar, drawn only when standard error is a terminal. The main thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* How amounts are shown: 2,500,000 in {"MB", 1e6, 1} is "2.5 MB". */
struct progress_unit {
    const char *name;
    double size;
    int decimals;
};

struct progress {
    const char *label; /* NULL draws nothing */
    const struct progress_unit *unit;
    double started, drawn;
    int64_t done, total;
};

struct progress progress_start(const char *label, const struct progress_unit *unit);
/* `total` is -1 if unknown. */
void progress_advance(struct progress *progress, size_t amount, int64_t total);
void progress_finish(const struct progress *progress);

/* Times an op on a stage. One thread. */
#pragma once

#include "test/kernels/stage.h"

struct timed_op {
    const char *name;
    int rows;
    double bytes, flops; /* that one call cannot avoid */
    void (*enqueue)(struct stage *stage, const void *context, int call);
    const void *context;
    bool eager; /* a graph cannot record it */
};

/* How many buffers of this size to take in turn, so that no call finds its own in a cache. */
int timing_copies(size_t bytes);
/* Prints a line: the median time of a call among many enqueued together, and its rates. */
void timing_run(struct stage *stage, const struct timed_op *op);

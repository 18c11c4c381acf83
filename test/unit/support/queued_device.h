/* A stand-in for a GPU, built on the CPU's ops. It queues all work and runs it only when a fence is polled, which is as
 * late as a real device may, and it records and replays graphs. One at a time. */
#pragma once

#include "kernels/ops.h"

struct queued_device {
    int allocations; /* made, of either kind */
    int live;        /* allocations and graphs not yet released */
    int uploads, downloads, graph_launches;
    size_t uploaded_bytes, downloaded_bytes;

    int failing_allocation; /* from 1 */
    bool stuck;             /* no fence is reached */
    const char *failure;
};

extern struct queued_device queued_device;

const struct ops *queued_ops(void);

/* How a device's memory is divided, worked out before any weight is read. Pure; any thread. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/engine.h"
#include "engine/model/buffers.h"

/* A rank's rows of the n-gram table, which are on the host. Mapped ones take only what memory is spare. */
struct table_size {
    size_t copied_bytes, mapped_bytes;
};

struct plan_request {
    const struct config *config; /* this rank's share */
    const struct engine_options *options;
    size_t weight_bytes;
    struct table_size table;
    int drafts; /* the most in a round */

    bool on_host;
    size_t free_bytes, total_bytes;
    size_t host_bytes; /* available to this rank, before any of this is allocated */
    enum format activation_format;
    size_t (*workspace_bytes)(struct device *device, const struct workload *workload);
    struct device *device; /* only passed on */
};

struct memory_plan {
    int slots;
    int blocks; /* each holds one KV page of every attention layer, or a piece of a snapshot */
    int host_blocks;
    int context_len; /* one sequence of this length fits */
    int wanted_context_len;
    struct capacity capacity;
    struct workload workload;

    size_t weight_bytes, buffer_bytes, workspace_bytes;
    size_t state_bytes; /* of all slots */
    size_t block_bytes; /* of one */
    struct table_size table;
};

/* A refusal names settings that work, if there are any. */
bool memory_plan_make(struct memory_plan *plan, const struct plan_request *request, struct error *err);
/* The plan that has the sizes of rank 0's. */
bool memory_plan_follow(struct memory_plan *plan, const struct plan_request *request, const struct memory_plan *first,
                        struct error *err);
void memory_plan_log(const struct memory_plan *plan);
/* A table of what goes where, and of what fits. */
void memory_plan_describe(const struct memory_plan *plan, struct buffer *report);

/* A model on a device: its weights and all the memory that it works in. One thread at a time. */
#pragma once

#include "engine/cache/memory_plan.h"
#include "engine/model/table.h"
#include "engine/model/weights.h"

enum model_allocation { MEMORY_WEIGHTS, MEMORY_BUFFERS, MEMORY_SLOTS, MEMORY_BLOCKS, MODEL_ALLOCATIONS };

struct model {
    const struct backend *backend;
    struct shard shard;
    struct config config; /* this rank's share */
    struct memory_plan plan;
    bool fp8_activations;                  /* see fp8_input in struct linear_args */
    struct engine_speculation speculation; /* with nothing left to choose */
    struct weight_reads reads;
    struct weights weights;
    struct host_table table; /* of the n-gram embedding, if the config has one */
    struct buffers buffers;
    struct slot_memory slots[CONFIG_MAX_LAYERS]; /* by a DeltaNet layer's index */
    char *memory[MODEL_ALLOCATIONS];
    char *host_tier;            /* [plan.host_blocks]; a page of it costs nothing until it is written */
    struct transfer *transfers; /* [limits.transfers], scratch */
};

/* Only plans memory, from the config and the tensors' headers. */
bool model_plan(struct memory_plan *plan, const struct engine_options *options, const struct backend *backend,
                struct error *err);
/* Plans memory with the other ranks, allocates it and loads the weights. Close the model after a failure too. */
bool model_open(struct model *model, const struct engine_options *options, const struct backend *backend,
                struct error *err);
/* Harmless on a zeroed one. */
void model_close(struct model *model);

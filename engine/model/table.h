/* The n-gram embedding's table, which stays on the host. The CPU maps it from its files. A GPU cannot wait for a disk,
 * and reads a pinned copy of its rank's rows. The thread that opens the runner. */
#pragma once

#include "engine/cache/memory_plan.h"
#include "engine/model/weights.h"

#define TABLE_MODULE "ple.ple_embedding."

struct table_mapping {
    void *start;
    size_t bytes;
};

struct host_table {
    struct ngram_hash hash;
    struct ngram_table table;
    void *staging; /* the list of shards, and then any copy */
    struct table_mapping *mappings;
    int mapping_count;
};

/* Both do nothing for a model without one. The first checks all but the rows' values. */
bool host_table_measure(struct table_size *size, const struct weight_source *source, const struct backend *backend,
                        struct error *err);
/* Close it after a failure too. */
bool host_table_open(struct host_table *table, const struct weight_source *source, const struct backend *backend,
                     struct error *err);
void host_table_close(struct host_table *table, const struct backend *backend);

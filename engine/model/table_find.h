/* Finds the n-gram table and its hash in a checkpoint, or makes up seeded ones. The thread that opens the runner. */
#pragma once

#include "engine/model/table.h"

struct found_table {
    struct ngram_hash hash;
    struct ngram_table table; /* this rank's, with no shards yet; shard_rows is that of the files */
    const struct tensor *
        *tensors; /* the shards in order; NULL if seeded. Release it with free(), after a failure too */
    int tensor_count;
};

bool table_find(struct found_table *found, const struct weight_source *source, struct error *err);

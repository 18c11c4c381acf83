/* Which heads and FFN rows each of several ranks holds. Pure; any thread. */
#pragma once

#include "engine/checkpoint/config.h"

struct shard {
    int rank, size;
};

struct span {
    int first, count;
};

/* The shape that one rank computes. Fails if the model does not divide evenly. */
bool shard_config(struct config *share, const struct config *whole, int size, struct error *err);

/* The rank's rows of `heads` heads, each `width` rows. Fewer heads than ranks are replicated. */
struct span shard_span(struct shard shard, int heads, int width);

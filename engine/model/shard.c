/* Tensor-parallel slices: whole heads for the mixers, and runs of rows for the FFN. Pure; any thread. */
#include "engine/model/shard.h"

#include <sys/param.h>

static int heads_of_rank(int heads, int size)
{
    return MAX(heads / size, 1);
}

bool shard_config(struct config *share, const struct config *whole, int size, struct error *err)
{
    bool kv_divides = whole->kv_heads % size == 0 || size % whole->kv_heads == 0;
    if (whole->query_heads % size || whole->key_heads % size || !kv_divides ||
        whole->ffn % (size * CONFIG_WIDTH_MULTIPLE))
        return error_set(
            err, ERROR_INVALID,
            "%d query heads, %d KV heads, %d DeltaNet key heads and an FFN of %d do not divide among %d ranks",
            whole->query_heads, whole->kv_heads, whole->key_heads, whole->ffn, size);
    *share = *whole;
    share->query_heads /= size;
    share->kv_heads = heads_of_rank(whole->kv_heads, size);
    share->key_heads /= size;
    share->value_heads /= size;
    share->ffn /= size;
    return true;
}

struct span shard_span(struct shard shard, int heads, int width)
{
    return (struct span){shard.rank * heads / shard.size * width, heads_of_rank(heads, shard.size) * width};
}

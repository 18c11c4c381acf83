/* The ops of block-sparse attention: their workspace, and which kernels take which rows. */
#include "kernels/cuda/sparse.cuh"

#include <algorithm>

#include "kernels/cuda/attention_prefill.cuh"

/* Runs are scored a slab at a time, so that their scores are still in L2 when they are chosen from. */
constexpr size_t SLAB_BYTES = 32 << 20;

/* How a tile attends. The kernel of dense attention shares a key among the tile's rows, but takes every key. */
enum method { DENSE, MASKED, GATHERED };
/* Fewer would leave most of the device idle in that kernel. */
constexpr int LEAST_DENSE_ROWS = 256, LEAST_MASKED_ROWS = 512;
/* Gathering a token for one row takes as long as that kernel does for this many of its tokens times query heads. */
constexpr int GATHER_COST = 96;

/* Offsets in the workspace, after the queries. */
struct space {
    size_t lists, partials, scores, bytes;
    int list_stride;
};

static int score_stride(const indexer_shape &shape, int tokens)
{
    return divide_up(max(tokens / shape.group_tokens, 1), WARP_GROUPS) * WARP_GROUPS;
}

static space place(const struct device *device, const indexer_shape &shape, size_t rows, int max_pages)
{
    int tokens = max_pages * PAGE_TOKENS;
    space s;
    s.list_stride = divide_up(min((shape.chosen + 1) * shape.group_tokens - 1, tokens), MMA_DEPTH) * MMA_DEPTH;
    s.lists = rows * shape.heads * sizeof(index_vector);
    s.partials = s.lists + rows * s.list_stride * sizeof(int32_t);
    s.scores = s.partials + sparse_partials_bytes(device);
    s.scores += -s.scores % CACHE_LINE_BYTES;
    s.bytes = s.scores + std::max(SLAB_BYTES, sizeof(float) * TILE_ROWS * score_stride(shape, tokens));
    return s;
}

size_t cuda_sparse_scratch(const struct device *device, const struct workload *workload)
{
    return workload->indexer.chosen ? place(device, workload->indexer, workload->rows, workload->max_pages).bytes : 0;
}

/* Returns the room for partials, or NULL after a failure. */
static void *take_workspace(struct device *device, sparse &a)
{
    space s = place(device, a.indexer.shape, a.step.rows, a.step.max_pages);
    char *start = (char *)device_scratch(device, s.bytes, "sparse attention");
    if (!start)
        return NULL;
    a.queries = (index_vector *)start;
    a.lists = (int32_t *)(start + s.lists);
    a.scores = (float *)(start + s.scores);
    a.list_stride = s.list_stride;
    return start + s.partials;
}

/* The runs are stored, and none is longer than `tokens`. */
static void choose_in_slabs(struct device *device, sparse a, int runs, int tokens)
{
    a.score_stride = score_stride(a.indexer.shape, tokens);
    int slab_runs = max((int)(SLAB_BYTES / sizeof(float) / a.run_rows() / a.score_stride), 1);
    for (int end = a.first_run + runs; a.first_run < end; a.first_run += slab_runs)
        sparse_choose(device, a, min(end - a.first_run, slab_runs));
}

static void store_all_tiles(struct device *device, sparse &a)
{
    a.step.decodes = 0;
    store_tiles(device, a);
    sparse_store_runs(device, a, a.step.tile_count);
}

void cuda_sparse_store(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    sparse a(args, indexer);
    sparse_store_runs(device, a, a.step.decodes);
    store_all_tiles(device, a);
}

/* A graph replays this at any length, so it is laid out for the longest. */
void cuda_sparse_decode(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    sparse a(args, indexer);
    void *partials = take_workspace(device, a);
    if (!partials || !a.step.decodes)
        return;
    sparse_store_runs(device, a, a.step.decodes);
    choose_in_slabs(device, a, a.step.decodes, a.step.max_pages * PAGE_TOKENS);
    sparse_attend(device, a, a.step.decodes, partials);
}

/* Its sequence's, after the tile. */
static int tile_length(const sparse &a, int index)
{
    const tile &t = a.indexer.host_tiles[index];
    const segment &s = a.indexer.host_segments[t.segment];
    return s.position + t.first_row - s.first_row + t.rows;
}

/* Among many like it. */
static method best_method(const struct device *device, const sparse &a, int index)
{
    const indexer_shape &shape = a.indexer.shape;
    int length = tile_length(a, index), budget = shape.chosen * shape.group_tokens;
    if (a.hides_first)
        return GATHERED;
    if (length / shape.group_tokens <= shape.chosen)
        return DENSE;
    bool can_mask = device->hopper.attention && a.step.kv_format != KV_FP8 &&
                    length <= min(MOST_MASKED_TOKENS, a.list_stride * MASK_WORD_BITS);
    return can_mask && length * a.group() <= GATHER_COST * budget ? MASKED : GATHERED;
}

/* Consecutive tiles that attend in one way. */
struct stretch {
    method how;
    int first, end;
};

/* Of the tiles from `first` on that have the same best method. If they are too few for it, they are gathered. */
static stretch stretch_from(const struct device *device, const sparse &a, int first)
{
    stretch s = {best_method(device, a, first), first, first};
    int rows = 0;
    while (s.end < a.step.tile_count && best_method(device, a, s.end) == s.how)
        rows += a.indexer.host_tiles[s.end++].rows;
    bool alone = s.end - first == a.step.tile_count;
    if (s.how == DENSE ? rows < LEAST_DENSE_ROWS && !alone : rows < LEAST_MASKED_ROWS)
        s.how = GATHERED;
    return s;
}

static void attend_stretch(struct device *device, sparse a, stretch s, void *partials)
{
    int tiles = s.end - s.first, longest = 0;
    for (int index = s.first; index < s.end; index++)
        longest = max(longest, tile_length(a, index));
    a.step.tiles += s.first;
    a.step.tile_count = tiles;
    a.masked = s.how == MASKED;
    if (s.how != DENSE)
        choose_in_slabs(device, a, tiles, longest);
    if (s.how == DENSE)
        attend_tiles(device, a);
    else if (s.how == MASKED)
        attention_prefill_hopper(device, a, {(const uint64_t *)a.lists, a.list_stride / 2});
    else
        sparse_attend(device, a, tiles, partials);
}

void cuda_sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    sparse a(args, indexer);
    void *partials = take_workspace(device, a);
    if (!partials || !a.step.tile_count)
        return;
    store_all_tiles(device, a);

    stretch pending = stretch_from(device, a, 0);
    while (pending.end < a.step.tile_count) {
        stretch next = stretch_from(device, a, pending.end);
        if (next.how == pending.how)
            next.first = pending.first;
        else
            attend_stretch(device, a, pending, partials);
        pending = next;
    }
    attend_stretch(device, a, pending, partials);
}

/* The ops of block-sparse attention: their workspace, and which kernels take which rows. */
#include "kernels/cuda/sparse.cuh"

#include <algorithm>

#include "kernels/cuda/attention_prefill.cuh"

/* Runs are scored a slab at a time, so that their scores are still in L2 when they are chosen from. */
constexpr size_t SLAB_BYTES = 32 << 20;
/* Fewer would not repay a launch of their own. */
constexpr int LEAST_DENSE_TILES = 4;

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
static void choose_and_attend(struct device *device, sparse a, int first, int end, int tokens, void *partials)
{
    if (first == end)
        return;
    a.score_stride = score_stride(a.indexer.shape, tokens);
    int slab_runs = max((int)(SLAB_BYTES / sizeof(float) / a.run_rows() / a.score_stride), 1);
    for (a.first_run = first; a.first_run < end; a.first_run += slab_runs)
        sparse_choose(device, a, min(end - a.first_run, slab_runs));
    a.first_run = first;
    sparse_attend(device, a, end - first, partials);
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
    if (!partials)
        return;
    sparse_store_runs(device, a, a.step.decodes);
    choose_and_attend(device, a, 0, a.step.decodes, a.step.max_pages * PAGE_TOKENS, partials);
}

/* Its sequence's, after the tile. */
static int tile_length(const sparse &a, int index)
{
    const tile &t = a.indexer.host_tiles[index];
    const segment &s = a.indexer.host_segments[t.segment];
    return s.position + t.first_row - s.first_row + t.rows;
}

/* Where the tiles from `first` on end whose rows all choose every group. */
static int end_of_dense(const sparse &a, int first)
{
    const indexer_shape &shape = a.indexer.shape;
    while (first < a.step.tile_count && !a.hides_first && tile_length(a, first) / shape.group_tokens <= shape.chosen)
        first++;
    return first;
}

/* Dense attention shares each key among a tile's rows, so it takes the tiles for which it is the same thing. */
void cuda_sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    sparse a(args, indexer);
    void *partials = take_workspace(device, a);
    if (!partials)
        return;
    store_all_tiles(device, a);

    int count = a.step.tile_count, first_sparse = 0, longest = 0;
    for (int index = 0; index < count;) {
        int end = end_of_dense(a, index);
        if (end - index < min(LEAST_DENSE_TILES, count)) {
            longest = max(longest, tile_length(a, index++));
            continue;
        }
        choose_and_attend(device, a, first_sparse, index, longest, partials);
        attention dense = a;
        dense.step.tiles += index;
        dense.step.tile_count = end - index;
        attend_tiles(device, dense);
        first_sparse = index = end;
    }
    choose_and_attend(device, a, first_sparse, count, longest, partials);
}

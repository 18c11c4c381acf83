/* Block-sparse attention. A row chooses its groups, and then takes their tokens in order, a page's worth at a time. So
 * while it chooses them all, its bits are those of dense attention.
 *
 * A prefill gives a thread one row; a decode, having few rows, gives it one KV head of a row. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/attention.h"

/* A row, with what its indexer needs. */
struct seeker {
    struct token token;
    const struct indexer_args *indexer;
    struct sight sight;
};

struct scored_group {
    float score;
    int32_t group;
};

/* The best groups so far, as a heap with the worst of them on top; in the end, in the order of the sequence. */
struct choice {
    int count;
    struct scored_group groups[MAX_CHOSEN_GROUPS];
};

static struct seeker seeker_at(const struct device *device, const struct attention_args *args,
                               const struct indexer_args *indexer, const struct segment *segment, int row)
{
    struct token token = token_at(device, args, segment, row);
    return (struct seeker){token, indexer, sight_at(&indexer->shape, args->hides_first, token.position)};
}

/* The queries, and then the raw key. */
static const float *index_input(const struct seeker *seeker, int index)
{
    const struct indexer_args *indexer = seeker->indexer;
    return (const float *)indexer->in + (size_t)seeker->token.row * indexer->in_stride +
           (size_t)index * indexer->shape.dim;
}

/* In the page of that position. */
static float *page_key(const struct seeker *seeker, int position, int row)
{
    const struct token *token = &seeker->token;
    char *page = (char *)seeker->indexer->pages + token->blocks[position / PAGE_TOKENS] * token->args->block_bytes;
    return (float *)page + (size_t)row * seeker->indexer->shape.dim;
}

static float *raw_key(const struct seeker *seeker, int position)
{
    return page_key(seeker, position, position % PAGE_TOKENS);
}

static float *group_key(const struct seeker *seeker, int last_position)
{
    return page_key(seeker, last_position, index_group_row(&seeker->indexer->shape, last_position));
}

/* Of the group that the row ends. */
static void pool_keys(const struct seeker *seeker)
{
    const struct token *token = &seeker->token;
    const struct indexer_shape *shape = &seeker->indexer->shape;
    int first = token->position + 1 - shape->group_tokens;
    float mean[MAX_INDEX_DIM] = {0}, *key = group_key(seeker, token->position);
    for (int position = first; position <= token->position; position++)
        for (int i = 0; i < shape->dim; i++)
            mean[i] += raw_key(seeker, position)[i];
    for (int i = 0; i < shape->dim; i++)
        mean[i] /= (float)shape->group_tokens;
    cpu_rms_norm(token->device, key, mean, seeker->indexer->key_norm, shape->dim, token->args->epsilon);
    struct rotation rotation = rotation_at(token->args, first);
    rotation_apply(&rotation, key);
}

/* A sequence's rows come in order, lines too, so a group's earlier keys are in place. */
static void store_rows(const struct device *device, const struct attention_args *args,
                       const struct indexer_args *indexer, const struct segment *segment, int first, int count)
{
    for (int row = first; row < first + count && segment->slot != NO_SLOT; row++) {
        struct seeker seeker = seeker_at(device, args, indexer, segment, row);
        token_store(&seeker.token);
        memcpy(raw_key(&seeker, seeker.token.position), index_input(&seeker, indexer->shape.heads),
               indexer->shape.dim * sizeof(float));
        if (sight_ends_a_group(seeker.sight))
            pool_keys(&seeker);
    }
}

static void store_decodes(const struct device *device, const struct attention_args *args,
                          const struct indexer_args *indexer)
{
    const struct segment *segments = args->batch->segments;
    for (int i = 0; i < args->batch->decodes; i++)
        store_rows(device, args, indexer, &segments[i], segments[i].first_row, 1);
}

static void store_tiles(const struct device *device, const struct attention_args *args,
                        const struct indexer_args *indexer)
{
    const struct batch *batch = args->batch;
    for (const struct tile *tile = batch->tiles; tile < batch->tiles + batch->tile_count; tile++)
        store_rows(device, args, indexer, &batch->segments[tile->segment], tile->first_row, tile->rows);
}

static bool is_worse(struct scored_group a, struct scored_group b)
{
    return a.score < b.score || (a.score == b.score && a.group > b.group);
}

/* The heap is full, and the newcomer takes the place of its worst. */
static void offer(struct choice *choice, struct scored_group newcomer)
{
    struct scored_group *heap = choice->groups;
    if (is_worse(newcomer, heap[0]))
        return;
    int at = 0;
    for (int child = 1; child < choice->count; at = child, child = 2 * at + 1) {
        child += child + 1 < choice->count && is_worse(heap[child + 1], heap[child]);
        if (is_worse(newcomer, heap[child]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = newcomer;
}

/* Offers the groups from `first` on that end in one page, and returns how many those are. */
static int offer_page(struct choice *choice, const struct seeker *seeker, const float *queries, int first)
{
    const struct indexer_shape *shape = &seeker->indexer->shape;
    int end = sight_position(shape, seeker->sight, first, shape->group_tokens - 1);
    int count = cpu_min((PAGE_TOKENS - 1 - end % PAGE_TOKENS) / shape->group_tokens + 1, seeker->sight.groups - first);
    float products[MAX_INDEX_HEADS][PAGE_TOKENS];
    seeker->token.device->vector->multiply(&(struct product){.out = products[0],
                                                             .out_stride = PAGE_TOKENS,
                                                             .in = queries,
                                                             .rows = shape->heads,
                                                             .weight = group_key(seeker, end),
                                                             .format = FORMAT_F32,
                                                             .outputs = count,
                                                             .columns = shape->dim});
    for (int i = 0; i < count; i++) {
        float score = 0;
        for (int head = 0; head < shape->heads; head++)
            score += products[head][i] > 0 ? products[head][i] : 0;
        offer(choice, (struct scored_group){score, first + i});
    }
    return count;
}

static int by_group(const void *a, const void *b)
{
    return ((const struct scored_group *)a)->group - ((const struct scored_group *)b)->group;
}

static void choose(struct choice *choice, const struct seeker *seeker)
{
    const struct token *token = &seeker->token;
    const struct indexer_shape *shape = &seeker->indexer->shape;
    choice->count = cpu_min(seeker->sight.groups, shape->chosen);
    for (int i = 0; i < choice->count; i++)
        choice->groups[i] = (struct scored_group){-INFINITY, i};
    if (choice->count == seeker->sight.groups)
        return;

    _Alignas(CACHE_LINE_BYTES) float queries[MAX_INDEX_HEADS * MAX_INDEX_DIM];
    for (int head = 0; head < shape->heads; head++) {
        float *query = queries + (size_t)head * shape->dim;
        cpu_rms_norm(token->device, query, index_input(seeker, head), seeker->indexer->query_norm, shape->dim,
                     token->args->epsilon);
        rotation_apply(&token->rotation, query);
    }
    for (int group = 0; group < seeker->sight.groups;)
        group += offer_page(choice, seeker, queries, group);
    qsort(choice->groups, choice->count, sizeof *choice->groups, by_group);
}

/* Copies the keys or the values of `count` of the tokens that the row attends to, from number `first` on. */
static void gather(float *to, const struct seeker *seeker, const struct choice *choice, int kv_head, enum half half,
                   int first, int count)
{
    const struct indexer_shape *shape = &seeker->indexer->shape;
    for (int i = first; i < first + count; i++, to += ATTENTION_HEAD_DIM) {
        int rank = i / shape->group_tokens;
        int group = rank < choice->count ? choice->groups[rank].group : seeker->sight.groups;
        int position = sight_position(shape, seeker->sight, group, i % shape->group_tokens);
        const float *row = token_read_rows(&seeker->token, kv_head, half, position, 1, to);
        if (row != to)
            memcpy(to, row, ATTENTION_HEAD_DIM * sizeof *to);
    }
}

static void attend(const struct device *device, const struct attention_args *args, const struct indexer_args *indexer,
                   const struct segment *segment, int row, int first_kv_head, int kv_heads)
{
    int sharers = args->query_heads / args->kv_heads;
    if (segment->slot == NO_SLOT || (args->hides_first && segment->position == 0 && row == segment->first_row)) {
        heads_write_zeros(args, row, first_kv_head * sharers, kv_heads * sharers);
        return;
    }
    struct seeker seeker = seeker_at(device, args, indexer, segment, row);
    struct choice choice;
    choose(&choice, &seeker);

    int tokens = sight_tokens(&indexer->shape, seeker.sight);
    for (int kv_head = first_kv_head; kv_head < first_kv_head + kv_heads; kv_head++) {
        _Alignas(CACHE_LINE_BYTES) float room[PAGE_FLOATS];
        struct heads heads;
        heads_open(&heads, &seeker.token, kv_head * sharers, sharers);
        for (int first = 0; first < tokens; first += PAGE_TOKENS) {
            int count = cpu_min(PAGE_TOKENS, tokens - first);
            gather(room, &seeker, &choice, kv_head, KEYS, first, count);
            heads_take_keys(&heads, room, count);
            gather(room, &seeker, &choice, kv_head, VALUES, first, count);
            heads_take_values(&heads, room, count);
        }
        heads_close(&heads);
    }
}

void cpu_sparse_store(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    store_decodes(device, args, indexer);
    store_tiles(device, args, indexer);
}

void cpu_sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    const struct batch *batch = args->batch;
    store_tiles(device, args, indexer);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(attention_threads(device, args))
    for (int i = 0; i < batch->tile_count; i++) {
        for (int row = 0; row < TILE_ROWS; row++) {
            const struct tile *tile = &batch->tiles[i];
            if (row < tile->rows)
                attend(device, args, indexer, &batch->segments[tile->segment], tile->first_row + row, 0,
                       args->kv_heads);
        }
    }
}

void cpu_sparse_decode(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    const struct batch *batch = args->batch;
    store_decodes(device, args, indexer);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(attention_threads(device, args))
    for (int i = 0; i < batch->decodes; i++)
        for (int kv_head = 0; kv_head < args->kv_heads; kv_head++)
            attend(device, args, indexer, &batch->segments[i], batch->segments[i].first_row, kv_head, 1);
}

/* Each op widens its BF16 buffers, runs the CPU's op, and narrows them again. One thread. */
#include "test/kernels/narrow.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"
#include "kernels/fp8.h"
#include "kernels/ngram.h"
#include "test/kernels/draft.h"

static void widen(float *to, const void *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = format_load(from, FORMAT_BF16, i);
}

/* A NaN keeps its bits, so that untouched poison stays poison. */
static void narrow(void *to, const float *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint16_t *)to)[i] = isnan(from[i]) ? float_to_bits(from[i]) >> BF16_DROPPED_BITS : bf16_from_float(from[i]);
}

static float *widened(const void *values, size_t count)
{
    if (!values)
        return NULL;
    float *copy = memory_new(count, sizeof *copy);
    widen(copy, values, count);
    return copy;
}

static void put_back(void *values, float *copy, size_t count)
{
    narrow(values, copy, count);
    free(copy);
}

static void embed(struct device *device, void *out, const struct matrix *table, int first_token,
                  const struct batch *batch)
{
    size_t count = (size_t)batch->rows * table->columns;
    float *wide = widened(out, count);
    cpu_ops.embed(device, wide, table, first_token, batch);
    put_back(out, wide, count);
}

static void linear(struct device *device, const struct linear_args *args)
{
    size_t count = (size_t)args->rows * args->out_stride;
    struct linear_args wide = *args;
    wide.in = widened(args->in, (size_t)args->rows * args->weight->columns);
    if (args->epilogue != EPILOGUE_LOGITS)
        wide.out = widened(args->out, count);
    cpu_ops.linear(device, &wide);
    if (args->epilogue != EPILOGUE_LOGITS)
        put_back(args->out, wide.out, count);
    free((void *)wide.in);
}

static void mixture(struct device *device, const struct mixture_args *args)
{
    size_t count = (size_t)args->rows * args->weights->router.columns;
    struct mixture_args wide = *args;
    wide.in = wide.out = widened(args->in, count);
    cpu_ops.mixture(device, &wide);
    put_back(args->out, wide.out, count);
}

static void select_rows(struct device *device, const struct select_args *args)
{
    int rows = 0;
    for (int i = 0; i < args->count; i++)
        rows = args->rows[i] >= rows ? args->rows[i] + 1 : rows;
    struct select_args wide = *args;
    wide.pending = widened(args->pending, (size_t)rows * args->columns);
    cpu_ops.select(device, &wide);
    free((void *)wide.pending);
}

static size_t conv_channels(const struct deltanet_args *args)
{
    return (size_t)(2 * args->key_heads + args->value_heads) * DELTANET_HEAD_DIM;
}

/* The CPU's op sees each snapshot as one block: the layer's states, then its window in FP32. */
static void move_snapshots(const struct deltanet_args *args, const struct deltanet_args *wide, bool to_wide)
{
    enum { PIECE = DELTANET_HEAD_DIM };
    const struct snapshots *own = &args->batch->snapshots, *flat = &wide->batch->snapshots;
    for (int i = 0; i < own->count; i++) {
        for (size_t at = 0; at < wide->snapshot_conv; at += PIECE * sizeof(float)) {
            void *state = snapshot_address(own, i, args->snapshot_states + at), *copy = snapshot_address(flat, i, at);
            memcpy(to_wide ? copy : state, to_wide ? state : copy, PIECE * sizeof(float));
        }
        for (size_t at = 0; at < (CONV_WIDTH - 1) * conv_channels(args); at += PIECE) {
            void *window = snapshot_address(own, i, args->snapshot_conv + at * sizeof(uint16_t));
            float *copy = snapshot_address(flat, i, wide->snapshot_conv + at * sizeof(float));
            if (to_wide)
                widen(copy, window, PIECE);
            else
                narrow(window, copy, PIECE);
        }
    }
}

struct wide_deltanet {
    struct deltanet_args args;
    struct batch batch;
    int32_t blocks[DRAFT_MAX_SNAPSHOTS];
    size_t conv_values;
};

static void widen_memory(struct wide_deltanet *wide, const struct deltanet_args *args, int slots)
{
    *wide = (struct wide_deltanet){*args, *args->batch, .conv_values = conv_channels(args) * slots * CONV_RING};
    wide->args.batch = &wide->batch;
    wide->args.conv_rows = widened(args->conv_rows, wide->conv_values);
    wide->args.snapshot_states = 0;
    wide->args.snapshot_conv = sizeof(float) * args->value_heads * DELTANET_HEAD_DIM * DELTANET_HEAD_DIM;

    struct snapshots *flat = &wide->batch.snapshots;
    flat->block_bytes = wide->args.snapshot_conv + sizeof(float) * (CONV_WIDTH - 1) * conv_channels(args);
    flat->arena = memory_new(flat->count, flat->block_bytes);
    flat->blocks = wide->blocks;
    flat->blocks_each = 1;
    for (int i = 0; i < flat->count; i++)
        wide->blocks[i] = i;
    move_snapshots(args, &wide->args, true);
}

static void narrow_memory(const struct wide_deltanet *wide, const struct deltanet_args *args)
{
    move_snapshots(args, &wide->args, false);
    free(wide->batch.snapshots.arena);
    put_back(args->conv_rows, wide->args.conv_rows, wide->conv_values);
}

static int slots_named(const struct batch *batch)
{
    int slots = 0;
    for (int i = 0; i < batch->segment_count; i++)
        slots = batch->segments[i].slot >= slots ? batch->segments[i].slot + 1 : slots;
    return slots;
}

static void deltanet(struct device *device, const struct deltanet_args *args,
                     void (*op)(struct device *, const struct deltanet_args *))
{
    const struct batch *batch = args->batch;
    size_t outputs = (size_t)batch->rows * args->value_heads * DELTANET_HEAD_DIM;

    struct wide_deltanet wide;
    widen_memory(&wide, args, slots_named(batch));
    wide.args.in = widened(args->in, (size_t)batch->rows * args->in_stride);
    wide.args.out = widened(args->out, outputs);
    op(device, &wide.args);
    narrow_memory(&wide, args);
    put_back(args->out, wide.args.out, outputs);
    free((void *)wide.args.in);
}

static void copy_states(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                        int count,
                        void (*op)(struct device *, const struct deltanet_args *, const struct state_copy *, int))
{
    int slots = 0;
    for (int i = 0; i < count; i++)
        slots = copies[i].slot >= slots ? copies[i].slot + 1 : slots;
    struct wide_deltanet wide;
    widen_memory(&wide, args, slots);
    op(device, &wide.args, copies, count);
    narrow_memory(&wide, args);
}

static void deltanet_save(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                          int count)
{
    copy_states(device, args, copies, count, cpu_ops.deltanet_save);
}

static void deltanet_restore(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                             int count)
{
    copy_states(device, args, copies, count, cpu_ops.deltanet_restore);
}

/* The blocks of the batch's sequences, to be freed. */
static int32_t *list_blocks(const struct batch *batch, int *count)
{
    int32_t *blocks = memory_new((size_t)batch->segment_count * batch->max_pages, sizeof *blocks);
    *count = 0;
    for (const struct segment *segment = batch->segments; segment < batch->segments + batch->segment_count; segment++)
        for (int page = 0; segment->slot != NO_SLOT && page * PAGE_TOKENS < segment->position + segment->rows; page++)
            blocks[(*count)++] = batch->page_table[segment->slot * batch->max_pages + page];
    return blocks;
}

/* One of the two, by whether there is an indexer. */
struct attention_op {
    void (*dense)(struct device *device, const struct attention_args *args);
    void (*sparse)(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
};

static void move_share(void *wide, void *own, size_t bytes, bool is_bf16, bool to_wide)
{
    if (!is_bf16)
        memcpy(to_wide ? wide : own, to_wide ? own : wide, bytes);
    else if (to_wide)
        widen(wide, own, bytes / sizeof(float));
    else
        narrow(own, wide, bytes / sizeof(float));
}

static size_t wide_kv_bytes(const struct attention_args *args)
{
    return args->kv_heads * kv_page_bytes(args->batch->kv_format, FORMAT_F32);
}

/* The CPU's op sees blocks of one layer: its keys and values, then its indexer's keys. */
static void move_pages(const struct attention_args *args, const struct indexer_args *indexer,
                       const struct attention_args *wide, const int32_t *blocks, int count, bool to_wide)
{
    size_t kv_bytes = wide_kv_bytes(args);
    for (int i = 0; i < count; i++) {
        char *copy = (char *)wide->pages + blocks[i] * wide->block_bytes;
        size_t offset = blocks[i] * args->block_bytes;
        move_share(copy, (char *)args->pages + offset, kv_bytes, args->batch->kv_format != KV_FP8, to_wide);
        if (indexer)
            move_share(copy + kv_bytes, (char *)indexer->pages + offset, wide->block_bytes - kv_bytes, true, to_wide);
    }
}

/* The cases give an indexer the last columns of the same input. */
static void attention(struct device *device, const struct attention_args *args, const struct indexer_args *indexer,
                      struct attention_op op)
{
    int count, arena_blocks = 0;
    int32_t *blocks = list_blocks(args->batch, &count);
    for (int i = 0; i < count; i++)
        arena_blocks = blocks[i] >= arena_blocks ? blocks[i] + 1 : arena_blocks;
    size_t outputs = (size_t)args->batch->rows * args->query_heads * ATTENTION_HEAD_DIM;

    struct attention_args wide = *args;
    wide.in = widened(args->in, (size_t)args->batch->rows * args->in_stride);
    wide.out = widened(args->out, outputs);
    wide.block_bytes = wide_kv_bytes(args) + (indexer ? index_page_bytes(&indexer->shape, FORMAT_F32) : 0);
    wide.pages = memory_new(arena_blocks, wide.block_bytes);
    move_pages(args, indexer, &wide, blocks, count, true);
    if (indexer) {
        struct indexer_args wide_indexer = *indexer;
        wide_indexer.in = (const float *)wide.in + ((const uint16_t *)indexer->in - (const uint16_t *)args->in);
        wide_indexer.pages = (char *)wide.pages + wide_kv_bytes(args);
        op.sparse(device, &wide, &wide_indexer);
    } else {
        op.dense(device, &wide);
    }
    move_pages(args, indexer, &wide, blocks, count, false);
    if (args->out)
        put_back(args->out, wide.out, outputs);
    free((void *)wide.in);
    free(wide.pages);
    free(blocks);
}

static void deltanet_prefill(struct device *device, const struct deltanet_args *args)
{
    deltanet(device, args, cpu_ops.deltanet_prefill);
}

static void deltanet_decode(struct device *device, const struct deltanet_args *args)
{
    deltanet(device, args, cpu_ops.deltanet_decode);
}

static int verified_turns;

static void verify_wide(struct device *device, const struct deltanet_args *args)
{
    cpu_ops.deltanet_verify(device, args, verified_turns);
}

static void deltanet_verify(struct device *device, const struct deltanet_args *args, int turns)
{
    verified_turns = turns;
    deltanet(device, args, verify_wide);
}

static void attention_store(struct device *device, const struct attention_args *args)
{
    attention(device, args, NULL, (struct attention_op){cpu_ops.attention_store, cpu_ops.sparse_store});
}

static void attention_prefill(struct device *device, const struct attention_args *args)
{
    attention(device, args, NULL, (struct attention_op){cpu_ops.attention_prefill, cpu_ops.sparse_prefill});
}

static void attention_decode(struct device *device, const struct attention_args *args)
{
    attention(device, args, NULL, (struct attention_op){cpu_ops.attention_decode, cpu_ops.sparse_decode});
}

static void sparse_store(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    attention(device, args, indexer, (struct attention_op){cpu_ops.attention_store, cpu_ops.sparse_store});
}

static void sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    attention(device, args, indexer, (struct attention_op){cpu_ops.attention_prefill, cpu_ops.sparse_prefill});
}

static void sparse_decode(struct device *device, const struct attention_args *args, const struct indexer_args *indexer)
{
    attention(device, args, indexer, (struct attention_op){cpu_ops.attention_decode, cpu_ops.sparse_decode});
}

static void pair(struct device *device, const struct pair_args *args)
{
    size_t values = (size_t)args->batch->rows * args->hidden,
           kept = (size_t)slots_named(args->batch) * KEPT_RING * args->hidden;
    struct pair_args wide = *args;
    wide.out = widened(args->out, 2 * values);
    wide.embedded = widened(args->embedded, values);
    wide.pending = widened(args->pending, values);
    wide.kept = widened(args->kept, kept);
    cpu_ops.pair(device, &wide);
    put_back(args->out, wide.out, 2 * values);
    put_back(args->kept, wide.kept, kept);
    free((void *)wide.embedded);
    free((void *)wide.pending);
}

static void blend(struct device *device, const struct blend_args *args)
{
    size_t values = (size_t)args->rows * args->in.hidden;
    const struct matrix *up = &args->weights->up;
    struct blend_args wide = *args;
    wide.out = widened(args->out, values);
    wide.in.pending = widened(args->in.pending, values);
    wide.space = memory_new(blend_space_bytes(args->rows, up->rows, up->columns, FORMAT_F32), 1);
    cpu_ops.blend(device, &wide);
    put_back(args->out, wide.out, values);
    free((void *)wide.in.pending);
    free(wide.space);
}

static void pair_streams(struct device *device, const struct stream_pair_args *args)
{
    size_t rows = args->batch->rows, width = (size_t)args->in.count * args->in.hidden;
    size_t kept = width * slots_named(args->batch) * KEPT_RING;
    struct stream_pair_args wide = *args;
    wide.out = widened(args->out, rows * width);
    wide.in.pending = widened(args->in.pending, rows * args->in.hidden);
    wide.kept = widened(args->kept, kept);
    cpu_ops.pair_streams(device, &wide);
    put_back(args->out, wide.out, rows * width);
    put_back(args->kept, wide.kept, kept);
    free((void *)wide.in.pending);
}

/* The cases leave room for records in FP32. */
static struct ngram_args with_wide_records(const struct ngram_args *args)
{
    struct ngram_args wide = *args;
    wide.activation_format = FORMAT_F32;
    return wide;
}

static void ngram_embed(struct device *device, const struct ngram_args *args)
{
    size_t values = (size_t)args->batch->rows * ngram_heads(&args->hash) * args->table.columns;
    struct ngram_args wide = with_wide_records(args);
    wide.embedded = widened(args->embedded, values);
    cpu_ops.ngram_embed(device, &wide);
    put_back(args->embedded, wide.embedded, values);
}

static void ngram_add(struct device *device, const struct ngram_args *args)
{
    size_t rows = args->batch->rows;
    struct ngram_args wide = with_wide_records(args);
    wide.in.pending = widened(args->in.pending, rows * args->in.hidden);
    wide.projected = widened(args->projected, rows * args->stride);
    cpu_ops.ngram_add(device, &wide);
    free((void *)wide.in.pending);
    free((void *)wide.projected);
}

static void ngram_copy(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                       bool restores)
{
    struct ngram_args wide = with_wide_records(args);
    cpu_ops.ngram_copy(device, &wide, copies, count, restores);
}

struct ops narrow_ops(void)
{
    struct ops ops = cpu_ops;
    ops.name = "narrow";
    ops.activation_format = ops.matrix_format[FORMAT_F32] = ops.matrix_format[FORMAT_F16] = FORMAT_BF16;
    ops.embed = embed;
    ops.linear = linear;
    ops.mixture = mixture;
    ops.blend = blend;
    ops.pair_streams = pair_streams;
    ops.ngram_embed = ngram_embed;
    ops.ngram_add = ngram_add;
    ops.ngram_copy = ngram_copy;
    ops.select = select_rows;
    ops.deltanet_save = deltanet_save;
    ops.deltanet_restore = deltanet_restore;
    ops.deltanet_prefill = deltanet_prefill;
    ops.deltanet_decode = deltanet_decode;
    ops.attention_prefill = attention_prefill;
    ops.attention_decode = attention_decode;
    ops.deltanet_verify = deltanet_verify;
    ops.attention_store = attention_store;
    ops.sparse_prefill = sparse_prefill;
    ops.sparse_decode = sparse_decode;
    ops.sparse_store = sparse_store;
    ops.pair = pair;
    return ops;
}

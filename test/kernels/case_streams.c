/* The cases of the ops on several residual streams, the n-gram embedding's among them. One thread. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/ngram.h"
#include "test/kernels/cases.h"
#include "test/kernels/draft.h"
#include "test/kernels/timing.h"

enum { SLOTS = 6, VOCAB_SIZE = 5, HEAD_ROWS = 11, SHARD_ROWS = 7 };

static const float EPSILON = 1e-6F;

static int width_of(const struct streams_shape *shape)
{
    return shape->streams * shape->hidden;
}

static const float *norm_weights(struct stage *stage, const struct streams_shape *shape, uint64_t seed)
{
    return table_random(stage, FORMAT_F32, 1, width_of(shape), seed, 2).data;
}

static struct streams random_streams(struct stage *stage, const struct streams_shape *shape, int rows, uint64_t seed)
{
    return (struct streams){
        .count = shape->streams,
        .hidden = shape->hidden,
        .residual = table_random(stage, FORMAT_F32, rows, width_of(shape), noise_bits(seed, 0), 3).data,
        .pending = table_random(stage, stage->ops->activation_format, rows, shape->hidden, noise_bits(seed, 1), 2).data,
        .gains = table_random(stage, FORMAT_F32, rows, shape->streams, noise_bits(seed, 2), 2).data,
    };
}

static struct connection random_connection(struct stage *stage, const struct streams_shape *shape)
{
    int width = width_of(shape), outputs = shape->rank + shape->streams;
    return (struct connection){
        .norm = norm_weights(stage, shape, 1),
        .down = {outputs, width, 1, {part_random(stage, shape->format, outputs, width, 2)}},
        .up = {width, shape->rank, 1, {part_random(stage, shape->format, width, shape->rank, 3)}},
    };
}

static void *new_blend_space(struct stage *stage, const struct streams_shape *shape, int rows)
{
    return stage_new(stage, blend_space_bytes(rows, width_of(shape), shape->rank, stage->ops->activation_format));
}

enum blend_use { BLEND_BETWEEN_BLOCKS, BLEND_EMBEDDING, BLEND_NOTHING_PENDING, BLEND_FOR_THE_HEAD, BLEND_USES };

static void blend_and_record(struct stage *stage, const struct streams_shape *shape, struct connection weights,
                             int rows, enum blend_use use)
{
    static const struct measure out_measure = {"out", "rows", "row", 0.004, 0.006},
                                sum_measure = {"sum", "rows", "row", 1e-6, 1e-6},
                                gains_measure = {"gains", "rows", "row", 0.002, 0.004};
    struct table out = table_new(stage, stage->ops->activation_format, rows, shape->hidden, shape->hidden);
    struct table sum = table_new(stage, FORMAT_F32, rows, width_of(shape), width_of(shape));
    struct table gains = table_new(stage, FORMAT_F32, rows, shape->streams, shape->streams);
    struct streams in = random_streams(stage, shape, rows, rows);
    struct blend_args args = {.in = in, .rows = rows, .weights = &weights, .epsilon = EPSILON, .sum = sum.data};
    if (use == BLEND_BETWEEN_BLOCKS) {
        out.data = (void *)in.pending;
        gains.data = (void *)in.gains;
    } else if (use == BLEND_FOR_THE_HEAD) {
        int32_t *picks = memory_new(rows, sizeof *picks);
        for (int row = 0; row < rows; row++)
            picks[row] = rows - 1 - row / 2;
        args.picks = stage_copy(stage, picks, rows * sizeof *picks);
        free(picks);
        args.sum = NULL;
        weights.down.rows = weights.down.parts[0].rows = shape->rank;
    } else {
        args.in.gains = NULL;
        args.in.residual = use == BLEND_EMBEDDING ? NULL : in.residual;
        args.in.pending = use == BLEND_EMBEDDING ? in.pending : NULL;
    }
    args.out = out.data;
    args.gains = args.sum ? gains.data : NULL;
    args.space = new_blend_space(stage, shape, rows);

    stage->ops->blend(stage->device, &args);
    table_record_all(stage, &out, &out_measure, rows);
    if (args.sum) {
        table_record_all(stage, &sum, &sum_measure, rows);
        table_record_all(stage, &gains, &gains_measure, rows);
    }
}

void check_blend(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 3, 8, 9, 140};
    const struct streams_shape *shape = self->shape;
    struct connection weights = random_connection(stage, shape);
    for (int i = 0; i < LENGTH(row_counts) && row_counts[i] <= shape->max_rows; i++)
        for (enum blend_use use = 0; use < BLEND_USES; use++)
            blend_and_record(stage, shape, weights, row_counts[i], use);
}

struct blend_rotation {
    struct blend_args args;
    struct connection *weights;
    int copies;
};

static void enqueue_blend(struct stage *stage, const void *context, int call)
{
    const struct blend_rotation *rotation = context;
    struct blend_args args = rotation->args;
    args.weights = &rotation->weights[call % rotation->copies];
    stage->ops->blend(stage->device, &args);
}

void time_blend(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 2, 4, 8, 9, 32, 128, 1024, STAGE_MAX_ROWS};
    const struct streams_shape *shape = self->shape;
    enum format format = stage->ops->activation_format;
    int width = width_of(shape), outputs = shape->rank + shape->streams;
    size_t bytes =
        outputs * format_row_bytes(shape->format, width) + width * format_row_bytes(shape->format, shape->rank);
    struct blend_rotation rotation = {.copies = timing_copies(bytes)};
    rotation.weights = memory_new(rotation.copies, sizeof *rotation.weights);
    for (int i = 0; i < rotation.copies; i++)
        rotation.weights[i] = (struct connection){
            .norm = norm_weights(stage, shape, i),
            .down = {outputs, width, 1, {part_noise(stage, shape->format, outputs, width)}},
            .up = {width, shape->rank, 1, {part_noise(stage, shape->format, width, shape->rank)}},
        };
    void *pending = table_noise(stage, format, STAGE_MAX_ROWS, shape->hidden, 1).data;
    float *gains = table_noise(stage, FORMAT_F32, STAGE_MAX_ROWS, shape->streams, 1).data;
    rotation.args = (struct blend_args){
        .out = pending,
        .in = {shape->streams, shape->hidden, table_noise(stage, FORMAT_F32, STAGE_MAX_ROWS, width, 2).data, pending,
               gains},
        .epsilon = EPSILON,
        .sum = stage_new(stage, sizeof(float) * STAGE_MAX_ROWS * width),
        .gains = gains,
        .space = new_blend_space(stage, shape, STAGE_MAX_ROWS),
    };
    for (int i = 0; i < LENGTH(row_counts); i++) {
        int rows = rotation.args.rows = row_counts[i];
        double moved = (double)bytes + 2.0 * sizeof(float) * rows * width, flops = 4.0 * rows * width * shape->rank;
        timing_run(stage, &(struct timed_op){self->name, rows, moved, flops, enqueue_blend, &rotation, false});
    }
    free(rotation.weights);
}

/* The first three slots decode, or verify runs of different lengths, with padding among them. */
static void draft_decodes(struct stage *stage, struct draft *draft, const int lengths[3], int turns)
{
    struct cursor cursors[SLOTS] = {0};
    for (int slot = 0; slot < 3; slot++)
        cursors[slot] = (struct cursor){lengths[slot], lengths[slot], slot};
    draft_set_cursors(stage, draft, cursors);
    draft_reset(draft);
    for (int i = 0; i < 4; i++)
        draft_add_decode(draft, i == 1 ? NO_SLOT : i - (i > 1));
    if (turns)
        draft_take_turns(draft, turns);
    for (int i = 0; turns && i < 4; i++)
        draft->segments[i].rows = turns - i;
}

static int turns_of(const struct draft *draft)
{
    return draft->round.turns ? draft->round.turns : 1;
}

static void pair_and_record(struct stage *stage, const struct streams_shape *shape, struct draft *draft,
                            enum pairing pairing)
{
    static const struct measure out_measure = {"out", "pairing", "row", 0.003, 0.004},
                                kept_measure = {"kept", "pairing", "row", 0.003, 0.004};
    enum format format = stage->ops->activation_format;
    struct table out = table_new(stage, format, draft->batch.rows, width_of(shape), width_of(shape));
    struct table kept = table_random(stage, format, SLOTS * KEPT_RING, width_of(shape), 1, 1);
    struct stream_pair_args args = {
        .batch = &draft->batch,
        .pairing = pairing,
        .turns = turns_of(draft),
        .out = out.data,
        .in = random_streams(stage, shape, draft->batch.rows, 2),
        .norm = norm_weights(stage, shape, 3),
        .epsilon = EPSILON,
        .kept = kept.data,
    };
    draft_begin(stage, draft);
    stage->ops->pair_streams(stage->device, &args);
    table_record_all(stage, &out, &out_measure, pairing);
    table_record_all(stage, &kept, &kept_measure, pairing);
}

void check_pair_streams(struct stage *stage, const struct kernel_case *self)
{
    static const int lengths[] = {1, 15, 40};
    struct draft *draft = draft_new(stage, SLOTS, 1, VOCAB_SIZE);
    for (enum pairing pairing = PAIR_KEPT; pairing <= PAIR_SHIFTED; pairing++) {
        draft_decodes(stage, draft, lengths, 0);
        pair_and_record(stage, self->shape, draft, pairing);
    }
    draft_decodes(stage, draft, lengths, MAX_TURNS);
    draft_add_prefill(draft, 3, 0, 1, false);
    draft_add_prefill(draft, 4, 5, KEPT_RING, false); /* its last state takes the place of the one before */
    draft_add_prefill(draft, 5, 0, TILE_ROWS + 3, false);
    pair_and_record(stage, self->shape, draft, PAIR_SHIFTED);
    free(draft);
}

/* Shards at odd addresses in the host's memory. With one bit of each byte clear, every value of every type is finite.
 * The first and the last rows are another rank's. */
static struct ngram_table random_table(struct stage *stage, enum table_type type, int rows)
{
    struct ngram_table table = {NULL, SHARD_ROWS, 1, 2, rows - 4, 2 * TABLE_BLOCK_COLUMNS, type, 0.5F};
    size_t count = rows / SHARD_ROWS + 1, bytes = 1 + SHARD_ROWS * table_bytes(type, table.columns);
    const uint8_t **shards = stage->ops->allocate_staging(stage->device, count * (sizeof *shards + bytes));
    if (!shards)
        abort();
    uint8_t *values = (uint8_t *)(shards + count);
    for (size_t i = 0; i < count * bytes; i++)
        values[i] = noise_bits(type, i) & 0xbf;
    for (size_t i = 0; i < count; i++)
        shards[i] = values + (count - 1 - i) * bytes + 1;
    table.shards = shards;
    return table;
}

static void embed_and_record(struct stage *stage, struct ngram_args args, enum table_type type, int step)
{
    /* FP8's values are of like sizes, so that one wrong head shows. */
    static const struct measure even = {"embedded", "step", "row", 1e-6, 1e-6},
                                uneven = {"other types", "type", "row", 0.004, 0.004};
    int heads = ngram_heads(&args.hash);
    args.table = random_table(stage, type, heads * HEAD_ROWS);
    int columns = heads * args.table.columns;
    struct table embedded = table_new(stage, stage->ops->activation_format, args.batch->rows, columns, columns);
    args.embedded = embedded.data;
    stage->ops->ngram_embed(stage->device, &args);
    table_record_all(stage, &embedded, type == TABLE_FP8 ? &even : &uneven, type == TABLE_FP8 ? step : (int)type);
    stage->ops->release_staging(stage->device, (void *)args.table.shards);
}

/* With so few tokens, many n-grams hold the end token. */
static void run_ngram_step(struct stage *stage, const struct streams_shape *shape, struct draft *draft,
                           struct ngram_args args, int step)
{
    static const struct measure measure = {"sum", "step", "row", 0.002, 0.003};
    int rows = draft->batch.rows, width = width_of(shape);
    int32_t *tokens = memory_new(rows, sizeof *tokens);
    for (int row = 0; row < rows; row++)
        tokens[row] = (int32_t)(noise_bits(step, row) % VOCAB_SIZE);
    draft_begin(stage, draft);
    stage->ops->upload(stage->device, draft->batch.tokens, tokens, rows * sizeof *tokens);
    free(tokens);
    args.turns = turns_of(draft);
    embed_and_record(stage, args, TABLE_FP8, step);
    for (enum table_type type = 0; args.turns > 1 && type <= TABLE_MXFP4; type++)
        embed_and_record(stage, args, type, step);

    struct table sum = table_new(stage, FORMAT_F32, rows, width, width);
    args.in = random_streams(stage, shape, rows, step);
    args.stride = width + shape->hidden;
    args.projected = table_random(stage, stage->ops->activation_format, rows, args.stride, step, 2).data;
    args.sum = sum.data;
    args.records = stage_new(stage, rows * ngram_record_bytes(width, FORMAT_F32));
    stage->ops->ngram_add(stage->device, &args);
    table_record_all(stage, &sum, &measure, step);
}

/* The records have room for FP32, so that a back end which only pretends to be narrow can keep its own. */
static struct ngram_args ngram_args_new(struct stage *stage, const struct streams_shape *shape, struct draft *draft)
{
    enum { SNAPSHOTS = 3, BLOCK_BYTES = 1024, OFFSET = 48 };
    size_t bytes = ngram_record_bytes(width_of(shape), FORMAT_F32);
    struct ngram_args args = {
        .batch = &draft->batch,
        .activation_format = stage->ops->activation_format,
        .hash = {.longest = shape->longest_ngram, .heads_each = 2, .end_token = 1},
        .in = {.count = shape->streams, .hidden = shape->hidden},
        .key_norm = norm_weights(stage, shape, 1),
        .query_norm = norm_weights(stage, shape, 2),
        .conv_norm = norm_weights(stage, shape, 3),
        .conv = table_random(stage, FORMAT_F32, width_of(shape), shape->taps, 4, 1).data,
        .taps = shape->taps,
        .epsilon = EPSILON,
        .ring = stage_new(stage, bytes * SLOTS * NGRAM_RING),
        .snapshot_offset = OFFSET,
    };
    for (int i = 0; i < MAX_NGRAM; i++)
        args.hash.multipliers[i] = noise_bits(5, i) / 2 / VOCAB_SIZE;
    for (int head = 0; head < ngram_heads(&args.hash); head++) {
        args.hash.sizes[head] = HEAD_ROWS - head % 3;
        args.hash.offsets[head] = head * HEAD_ROWS;
    }

    int each = (int)((OFFSET + ngram_window(shape->longest_ngram, shape->taps) * bytes) / BLOCK_BYTES) + 1;
    int32_t *blocks = memory_new((size_t)SNAPSHOTS * each, sizeof *blocks);
    for (int i = 0; i < SNAPSHOTS * each; i++)
        blocks[i] = SNAPSHOTS * each - 1 - i;
    draft->batch.snapshots = (struct snapshots){
        .arena = stage_new(stage, (size_t)SNAPSHOTS * each * BLOCK_BYTES),
        .block_bytes = BLOCK_BYTES,
        .blocks = stage_copy(stage, blocks, sizeof *blocks * SNAPSHOTS * each),
        .blocks_each = each,
        .faults = stage_new(stage, SNAPSHOTS * sizeof(int32_t)),
    };
    free(blocks);
    return args;
}

/* What the slots and the snapshots hold shows in the steps that go on from them. */
void check_ngram(struct stage *stage, const struct kernel_case *self)
{
    enum { CUT = 33, LONG = 2 * CUT + 4 };
    static const struct state_copy save = {0, 2, 2, 1}, restores[] = {{3, CUT, 0, 0}, {4, 2 * CUT, 1, 0}, {5, 2, 2, 0}};
    const struct streams_shape *shape = self->shape;
    struct draft *draft = draft_new(stage, SLOTS, 1, VOCAB_SIZE);
    struct ngram_args args = ngram_args_new(stage, shape, draft);
    draft->cut = CUT;
    draft_add_prefill(draft, 0, 0, 1, false);
    draft_add_prefill(draft, 1, 0, LONG, false);
    draft_add_prefill(draft, 2, 0, 30, false);
    run_ngram_step(stage, shape, draft, args, 0);

    draft->cut = 0;
    draft_decodes(stage, draft, (int[]){1, LONG, 30}, MAX_TURNS);
    run_ngram_step(stage, shape, draft, args, 1);

    draft_decodes(stage, draft, (int[]){3, LONG + 1, 34}, 0);
    stage->ops->ngram_copy(stage->device, &args, stage_copy(stage, &save, sizeof save), 1, false);
    stage->ops->ngram_copy(stage->device, &args, stage_copy(stage, restores, sizeof restores), LENGTH(restores), true);
    for (int i = 0; i < LENGTH(restores); i++)
        draft_add_prefill(draft, restores[i].slot, restores[i].position, i ? 4 : NGRAM_RING + 5, false);
    run_ngram_step(stage, shape, draft, args, 2);
    free(draft);
}

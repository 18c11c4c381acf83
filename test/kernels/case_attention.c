/* The cases of the attention ops, dense and sparse. One thread. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/fp8.h"
#include "test/kernels/cases.h"
#include "test/kernels/indexer.h"
#include "test/kernels/timing.h"

enum { DIM = ATTENTION_HEAD_DIM, SEED_QUERY_NORM = 1, SEED_KEY_NORM };

static int dense_columns(const struct script *script)
{
    return 2 * (script->heads + script->shared_heads) * DIM;
}

int attention_in_columns(const struct script *script)
{
    return dense_columns(script) + indexer_in_columns(script);
}

float rotary_frequency(int pair)
{
    const float theta = 1e7F;
    return powf(theta, -2 * (float)pair / ROTARY_DIM);
}

/* The scores' spread is the square of the norms' gain. */
void attention_make_weights(const struct script *script, struct attention_weights *weights)
{
    float gain = script->pattern == INPUT_SELF_MATCHING ? 3 : script->pattern == INPUT_PEAKED ? 2 : 1.25F;
    random_fill(weights->query_norm, DIM, SEED_QUERY_NORM, 0.7F * gain, 1.3F * gain);
    random_fill(weights->key_norm, DIM, SEED_KEY_NORM, 0.7F * gain, 1.3F * gain);
    for (int pair = 0; pair < ROTARY_DIM / 2; pair++)
        weights->rotary_frequencies[pair] = rotary_frequency(pair);
}

/* Every eighth dimension is subnormal in FP8. */
float uneven_value_size(int dimension)
{
    return dimension % 8 ? 0x1p14F : 1;
}

/* The norm undoes a key's size, so a spike varies its scale. */
static void make_uneven(float key[DIM], float value[DIM], uint64_t bits)
{
    key[bits % DIM] *= (float)(1 << (bits >> 8) % 4);
    for (int i = 0; i < DIM; i++)
        value[i] = value[i] * uneven_value_size(i) / (float)(1 << (bits >> 16) % 3);
}

/* The row's output becomes zero. */
static void shut_gates(const struct script *script, float *row)
{
    for (size_t head = 0; head < (size_t)script->heads; head++)
        for (int i = 0; i < DIM; i++)
            row[(2 * head + 1) * DIM + i] = -1024;
}

void attention_make_input(const struct script *script, float *row, int sequence, int position)
{
    script_random_input(row, dense_columns(script), sequence, position);
    float *keys = row + (size_t)2 * script->heads * DIM, *values = keys + (size_t)script->shared_heads * DIM;
    for (size_t head = 0; script->pattern == INPUT_UNEVEN && head < (size_t)script->shared_heads; head++)
        make_uneven(keys + head * DIM, values + head * DIM, noise_bits(sequence + head, position));
    size_t group = script->heads / script->shared_heads;
    for (size_t head = 0; script->pattern == INPUT_SELF_MATCHING && head < (size_t)script->heads; head++)
        memcpy(row + 2 * head * DIM, keys + head / group * DIM, DIM * sizeof *row);
    if (!script->indexer.chosen)
        return;
    indexer_make_input(script, row + dense_columns(script), sequence, position);
    if (indexer_is_in_doubt(script, sequence, position))
        shut_gates(script, row);
}

static size_t kv_bytes(const struct stage *stage, const struct script *script)
{
    return script->shared_heads * kv_page_bytes(script->kv_format, stage->ops->activation_format);
}

/* One layer's share of a block: its keys and values, and then its indexer's keys. */
static size_t share_bytes(const struct stage *stage, const struct script *script)
{
    return kv_bytes(stage, script) +
           (script->indexer.chosen ? index_page_bytes(&script->indexer, stage->ops->activation_format) : 0);
}

struct attention_layer {
    const struct script *script;
    struct attention_args args;
    struct indexer_args indexer;
};

static struct attention_layer layer_new(struct stage *stage, const struct script *script, const struct draft *draft)
{
    struct attention_weights weights;
    struct indexer_weights index_weights;
    attention_make_weights(script, &weights);
    indexer_make_weights(script, &index_weights);
    struct attention_args args = {
        .batch = &draft->batch,
        .query_heads = script->heads,
        .kv_heads = script->shared_heads,
        .epsilon = script_epsilon,
        .hides_first = script->hides_first,
        .query_norm = stage_copy(stage, weights.query_norm, sizeof weights.query_norm),
        .key_norm = stage_copy(stage, weights.key_norm, sizeof weights.key_norm),
        .rotary_frequencies = stage_copy(stage, weights.rotary_frequencies, sizeof weights.rotary_frequencies),
    };
    struct indexer_args indexer = {
        .shape = script->indexer,
        .query_norm = stage_copy(stage, index_weights.query_norm, script->indexer.dim * sizeof(float)),
        .key_norm = stage_copy(stage, index_weights.key_norm, script->indexer.dim * sizeof(float)),
        .host_segments = draft->segments,
        .host_tiles = draft->tiles,
    };
    return (struct attention_layer){script, args, indexer};
}

static void clear_prefill_rows(struct stage *stage, const struct attention_layer *layer, const struct table *out)
{
    size_t row_bytes = format_bytes(out->format) * out->stride, first = layer->indexer.host_tiles->first_row;
    stage->ops->fill(stage->device, (char *)out->data + first * row_bytes, 0, (out->rows - first) * row_bytes);
}

/* A verify is only stored. */
static void enqueue(struct stage *stage, const void *layer, enum segment_kind kind, const struct table *out,
                    const struct table *in)
{
    const struct ops *ops = stage->ops;
    struct attention_layer own = *(const struct attention_layer *)layer;
    if (kind == SEGMENT_PREFILL && own.script->stores_prefills) {
        clear_prefill_rows(stage, &own, out);
        kind = SEGMENT_VERIFY;
    }
    own.args.out = out->data;
    own.args.in = in->data;
    own.args.in_stride = own.indexer.in_stride = in->stride;
    own.indexer.in = (const char *)in->data + dense_columns(own.script) * format_bytes(in->format);
    own.indexer.pages = (char *)own.args.pages + kv_bytes(stage, own.script);
    if (own.indexer.shape.chosen)
        (kind == SEGMENT_DECODE    ? ops->sparse_decode
         : kind == SEGMENT_PREFILL ? ops->sparse_prefill
                                   : ops->sparse_store)(stage->device, &own.args, &own.indexer);
    else
        (kind == SEGMENT_DECODE    ? ops->attention_decode
         : kind == SEGMENT_PREFILL ? ops->attention_prefill
                                   : ops->attention_store)(stage->device, &own.args);
}

static void verify(struct stage *stage, const void *layer, const struct draft *draft, const struct table *out,
                   const struct table *in)
{
    struct attention_layer own = *(const struct attention_layer *)layer;
    struct batch lines = draft_lines(draft);
    own.args.batch = &lines;
    if (!own.indexer.shape.chosen)
        enqueue(stage, &own, SEGMENT_VERIFY, out, in);
    enqueue(stage, &own, SEGMENT_DECODE, out, in);
}

/* The layer is the second of two in each block. */
void check_attention(struct stage *stage, const struct kernel_case *self)
{
    const struct script *script = self->shape;
    struct play play;
    play_open(&play, stage, script);
    size_t share = share_bytes(stage, script);
    struct attention_layer layer = layer_new(stage, script, play.draft);
    size_t block_bytes = layer.args.block_bytes = 2 * share;
    char *arena = stage_new(stage, play.blocks * block_bytes);
    layer.args.pages = arena + share;

    play_run(&play, &(struct mixer){
                        .in_columns = attention_in_columns(script),
                        .out_columns = script->heads * DIM,
                        .make_input = attention_make_input,
                        .enqueue = enqueue,
                        .verify = verify,
                        .layer = &layer,
                    });
    for (int order = 0; order < play.blocks; order++) {
        const char *block = arena + play_block(&play, order) * block_bytes;
        if (order < play.most_blocks_given)
            stage_expect_poison(stage, block, share, "another layer's share of a block");
        else
            stage_expect_poison(stage, block, block_bytes, "an unused block");
    }
    play_close(&play);
}

/* Calls take turns among the layers of each block. */
struct rotation {
    struct attention_layer layer;
    const struct draft *draft;
    struct table in, out;
    int layers;
};

static void enqueue_in_turn(struct stage *stage, const void *context, int call)
{
    const struct rotation *rotation = context;
    struct attention_layer layer = rotation->layer;
    layer.args.pages = (char *)layer.args.pages + layer.args.block_bytes / rotation->layers * (call % rotation->layers);
    if (rotation->draft->round.turns)
        verify(stage, &layer, rotation->draft, &rotation->out, &rotation->in);
    else
        enqueue(stage, &layer, layer.args.batch->decodes ? SEGMENT_DECODE : SEGMENT_PREFILL, &rotation->out,
                &rotation->in);
}

/* The rates of a sparse layer count only the tokens that it attends to. */
void time_attention(struct stage *stage, const struct kernel_case *self)
{
    const struct mixer_load *load = self->shape;
    struct script heads = load->sparse ? (struct script){.heads = 24, .shared_heads = 2, .indexer = {4, 128, 4, 512}}
                                       : (struct script){.heads = 16, .shared_heads = 4};
    heads.kv_format = load->kv_format;
    enum format format = stage->ops->activation_format;
    int stream_rows = MAX(load->prefill_rows + load->turns, 1), rows = stream_rows * load->streams;
    int tokens = load->context + stream_rows, pages = round_up(tokens, PAGE_TOKENS) / PAGE_TOKENS;
    int most_seen = load->sparse ? MIN(tokens, heads.indexer.chosen * heads.indexer.group_tokens) : tokens;
    size_t share = share_bytes(stage, &heads);

    struct draft *draft = load_begin(stage, load, pages, 0);
    struct rotation rotation = {
        .layer = layer_new(stage, &heads, draft),
        .draft = draft,
        .in = table_noise(stage, format, rows, attention_in_columns(&heads), 2),
        .out = table_noise(stage, format, rows, heads.heads * DIM, 1),
        .layers = timing_copies(share * pages * load->streams),
    };
    struct attention_args *args = &rotation.layer.args;
    args->block_bytes = share * rotation.layers;
    args->pages =
        table_noise(stage, format, pages * load->streams, (int)(args->block_bytes / format_bytes(format)), 2).data;

    double bytes = (double)kv_bytes(stage, &heads) / PAGE_TOKENS * most_seen * load->streams, pairs = 0;
    for (int length = load->context + 1; length <= tokens; length++)
        pairs += load->streams * MIN(length, most_seen);
    timing_run(stage, &(struct timed_op){self->name, rows, bytes, 2 * 2.0 * pairs * heads.heads * DIM, enqueue_in_turn,
                                         &rotation, false});
    free(draft);
}

/* Gated attention over paged keys and values, which a page holds as [PAGE_TOKENS, 256]. A page in FP8 is
 * widened each time that it is read.
 *
 * A query walks its sequence page by page with a running softmax, the same way in a prefill and in a decode. A prefill
 * gives each thread a tile of one KV head; a decode, having few rows, gives it one query head. */
#include "kernels/cpu/attention.h"

#include <string.h>

#include "kernels/fp8.h"

enum { DIM = ATTENTION_HEAD_DIM };

struct rotation rotation_at(const struct attention_args *args, int position)
{
    struct rotation rotation;
    for (int pair = 0; pair < ROTARY_PAIRS; pair++) {
        float angle = (float)position * args->rotary_frequencies[pair];
        rotation.cosines[pair] = cosf(angle);
        rotation.sines[pair] = sinf(angle);
    }
    return rotation;
}

void rotation_apply(const struct rotation *rotation, float *vector)
{
    for (int pair = 0; pair < ROTARY_PAIRS; pair++) {
        float low = vector[pair], high = vector[pair + ROTARY_PAIRS];
        vector[pair] = low * rotation->cosines[pair] - high * rotation->sines[pair];
        vector[pair + ROTARY_PAIRS] = high * rotation->cosines[pair] + low * rotation->sines[pair];
    }
}

struct token token_at(const struct device *device, const struct attention_args *args, const struct segment *segment,
                      int row)
{
    int position = segment->position + row - segment->first_row;
    return (struct token){
        .device = device,
        .args = args,
        .blocks = args->batch->page_table + (size_t)segment->slot * args->batch->max_pages,
        .row = row,
        .position = position,
        .rotation = rotation_at(args, position),
    };
}

/* The token's input, seen as vectors of DIM. */
static const float *input_vector(const struct token *token, int index)
{
    return (const float *)token->args->in + (size_t)token->row * token->args->in_stride + (size_t)index * DIM;
}

static float *output_of(const struct attention_args *args, int row, int head)
{
    return (float *)args->out + ((size_t)row * args->query_heads + head) * DIM;
}

/* e4m3_to_float() with no branch, which the compiler can vectorise. A subnormal is a normal less its leading 1. */
static float e4m3_widen(uint32_t code)
{
    uint32_t subnormal = -(uint32_t)((code & 0x78) == 0), least_normal = subnormal & float_to_bits(0x1p-6F);
    uint32_t bits = ((code & 0x7f) << 20) + ((127 - 7) << 23) + (subnormal & 1 << 23);
    return float_from_bits(float_to_bits(float_from_bits(bits) - float_from_bits(least_normal)) | (code & 0x80) << 24);
}

static void *page_half(const struct token *token, int page, int kv_head, enum half half)
{
    size_t bytes = kv_page_bytes(token->args->batch->kv_format, FORMAT_F32);
    return (char *)token->args->pages + token->blocks[page] * token->args->block_bytes + kv_head * bytes +
           half * bytes / 2;
}

static void write_row(const struct token *token, int kv_head, enum half half, const float vector[DIM])
{
    void *rows = page_half(token, token->position / PAGE_TOKENS, kv_head, half);
    size_t row = token->position % PAGE_TOKENS;
    if (token->args->batch->kv_format == KV_FP8) {
        struct fp8_rows *narrow = rows;
        narrow->scales[row] = fp8_encode(narrow->codes + row * DIM, vector, DIM);
    } else {
        memcpy((float *)rows + row * DIM, vector, DIM * sizeof *vector);
    }
}

const float *token_read_rows(const struct token *token, int kv_head, enum half half, int position, int count,
                             float *room)
{
    const void *rows = page_half(token, position / PAGE_TOKENS, kv_head, half);
    size_t first = position % PAGE_TOKENS;
    if (token->args->batch->kv_format != KV_FP8)
        return (const float *)rows + first * DIM;
    const struct fp8_rows *narrow = rows;
    const uint8_t *codes = narrow->codes + first * DIM;
    for (int row = 0; row < count; row++) {
        float scale = narrow->scales[first + row];
#pragma omp simd
        for (int i = row * DIM; i < (row + 1) * DIM; i++)
            room[i] = e4m3_widen(codes[i]) * scale;
    }
    return room;
}

static void norm_and_rotate(const struct token *token, float out[DIM], const float in[DIM], const float weight[DIM])
{
    cpu_rms_norm(token->device, out, in, weight, DIM, token->args->epsilon);
    rotation_apply(&token->rotation, out);
}

void token_store(const struct token *token)
{
    const struct attention_args *args = token->args;
    for (int head = 0; head < args->kv_heads; head++) {
        float key[DIM];
        norm_and_rotate(token, key, input_vector(token, 2 * args->query_heads + head), args->key_norm);
        write_row(token, head, KEYS, key);
        write_row(token, head, VALUES, input_vector(token, 2 * args->query_heads + args->kv_heads + head));
    }
}

/* Turns `products`, of one query with `count` keys, into weights, and takes in the keys' values. */
static void absorb(const struct device *device, struct running_softmax *softmax, float *products, const float *values,
                   int count)
{
    const float scale = 1 / sqrtf(DIM);
    float largest = softmax->largest;
    for (int i = 0; i < count; i++)
        largest = products[i] > largest ? products[i] : largest;

    float shrink = expf((softmax->largest - largest) * scale);
    softmax->largest = largest;
    softmax->total *= shrink;
    for (int i = 0; i < DIM; i++)
        softmax->values[i] *= shrink;

    for (int i = 0; i < count; i++) {
        products[i] = expf((products[i] - largest) * scale);
        softmax->total += products[i];
    }
    device->vector->combine(softmax->values, products, values, count, DIM);
}

void heads_open(struct heads *heads, const struct token *token, int first, int count)
{
    const struct attention_args *args = token->args;
    heads->token = token;
    heads->first = first;
    heads->count = count;
    heads->kv_head = first / (args->query_heads / args->kv_heads);
    for (int i = 0; i < count; i++) {
        norm_and_rotate(token, heads->queries[i], input_vector(token, 2 * (first + i)), args->query_norm);
        heads->softmaxes[i] = (struct running_softmax){.largest = -INFINITY};
    }
}

void heads_take_keys(struct heads *heads, const float *keys, int count)
{
    heads->token->device->vector->multiply(&(struct product){.out = heads->products[0],
                                                             .out_stride = PAGE_TOKENS,
                                                             .in = heads->queries[0],
                                                             .rows = heads->count,
                                                             .weight = keys,
                                                             .format = FORMAT_F32,
                                                             .outputs = count,
                                                             .columns = DIM});
}

void heads_take_values(struct heads *heads, const float *values, int count)
{
    for (int i = 0; i < heads->count; i++)
        absorb(heads->token->device, &heads->softmaxes[i], heads->products[i], values, count);
}

void heads_close(const struct heads *heads)
{
    const struct token *token = heads->token;
    for (int i = 0; i < heads->count; i++) {
        const struct running_softmax *softmax = &heads->softmaxes[i];
        const float *gate = input_vector(token, 2 * (heads->first + i) + 1);
        float *out = output_of(token->args, token->row, heads->first + i);
        for (int column = 0; column < DIM; column++)
            out[column] = softmax->values[column] / softmax->total * cpu_sigmoid(gate[column]);
    }
}

void heads_write_zeros(const struct attention_args *args, int row, int first, int count)
{
    memset(output_of(args, row, first), 0, sizeof(float) * count * DIM);
}

/* The heads share a KV head. */
static void attend(const struct token *token, int first_head, int head_count, bool hides_first)
{
    _Alignas(CACHE_LINE_BYTES) float room[PAGE_FLOATS];
    struct heads heads;
    heads_open(&heads, token, first_head, head_count);
    for (int first = 0; first <= token->position; first += PAGE_TOKENS) {
        int count = cpu_min(PAGE_TOKENS, token->position + 1 - first);
        heads_take_keys(&heads, token_read_rows(token, heads.kv_head, KEYS, first, count, room), count);
        for (int i = 0; hides_first && first == 0 && i < head_count; i++)
            heads.products[i][0] = -INFINITY;
        heads_take_values(&heads, token_read_rows(token, heads.kv_head, VALUES, first, count, room), count);
    }
    heads_close(&heads);
}

static void store_rows(const struct device *device, const struct attention_args *args, const struct segment *segment,
                       int first, int count)
{
    for (int row = first; row < first + count && segment->slot != NO_SLOT; row++) {
        struct token token = token_at(device, args, segment, row);
        token_store(&token);
    }
}

static void store_decodes(const struct device *device, const struct attention_args *args, bool lines_too)
{
    const struct segment *segments = args->batch->segments;
    for (int i = 0; i < args->batch->decodes; i++)
        if (lines_too || segments[i].kind == SEGMENT_DECODE)
            store_rows(device, args, &segments[i], segments[i].first_row, 1);
}

static void store_tiles(const struct device *device, const struct attention_args *args)
{
    const struct batch *batch = args->batch;
    for (int i = 0; i < batch->tile_count; i++)
        store_rows(device, args, &batch->segments[batch->tiles[i].segment], batch->tiles[i].first_row,
                   batch->tiles[i].rows);
}

int attention_threads(const struct device *device, const struct attention_args *args)
{
    size_t pairs = 0;
    for (int i = 0; i < args->batch->segment_count; i++) {
        const struct segment *segment = &args->batch->segments[i];
        pairs += (size_t)segment->rows * (segment->position + segment->rows);
    }
    return cpu_threads_for(device, pairs * args->query_heads * DIM);
}

void cpu_attention_store(struct device *device, const struct attention_args *args)
{
    store_decodes(device, args, true);
    store_tiles(device, args);
}

void cpu_attention_prefill(struct device *device, const struct attention_args *args)
{
    const struct batch *batch = args->batch;
    int group = args->query_heads / args->kv_heads;
    store_tiles(device, args);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(attention_threads(device, args))
    for (int i = 0; i < batch->tile_count; i++) {
        for (int kv_head = 0; kv_head < args->kv_heads; kv_head++) {
            const struct tile *tile = &batch->tiles[i];
            for (int row = tile->first_row; row < tile->first_row + tile->rows; row++) {
                struct token token = token_at(device, args, &batch->segments[tile->segment], row);
                attend(&token, kv_head * group, group, false);
            }
        }
    }
}

void cpu_attention_decode(struct device *device, const struct attention_args *args)
{
    const struct batch *batch = args->batch;
    store_decodes(device, args, false);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(attention_threads(device, args))
    for (int i = 0; i < batch->decodes; i++) {
        for (int head = 0; head < args->query_heads; head++) {
            const struct segment *segment = &batch->segments[i];
            if (segment->slot == NO_SLOT) {
                heads_write_zeros(args, segment->first_row, head, 1);
                continue;
            }
            struct token token = token_at(device, args, segment, segment->first_row);
            attend(&token, head, 1, args->hides_first);
        }
    }
}

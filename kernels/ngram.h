/* The hashed n-gram embedding: the arguments of its ops, and the arithmetic that both back ends share. Any thread, on
 * the host or the device.
 *
 * What a position leaves for later ones is a record: the input of the convolution, and then its token. A step's records
 * are in a buffer, older ones in the slot's ring, and a snapshot holds those of the convolution's window. Taking rows
 * back leaves records that the next rows overwrite. */
#pragma once

#include "kernels/row_places.h"
#include "kernels/streams.h"

enum {
    MAX_NGRAM = 4,
    MAX_NGRAM_HEADS = 64,
    NGRAM_RING = 32,                                   /* records that a slot keeps; position p is at p % NGRAM_RING */
    MAX_NGRAM_WINDOW = NGRAM_RING - 2 * MAX_TURNS + 1, /* since a save may go back over two verifies */
    RECORD_UNIT_BYTES = 16,                            /* a record's token takes one, and no block's edge cuts one */
    TABLE_BLOCK_COLUMNS = 32,
};

/* The heads that hash two tokens come first, then as many that hash three, and so on up to `longest`. */
struct ngram_hash {
    int longest, heads_each;
    int32_t end_token; /* it stands in for all that came before it, and for what precedes position 0 */
    uint64_t multipliers[MAX_NGRAM];
    int32_t sizes[MAX_NGRAM_HEADS], offsets[MAX_NGRAM_HEADS]; /* of each head's rows in the table */
};

/* A table is read as its file holds it. From TABLE_Q8_0 on, a row is GGUF's blocks of TABLE_BLOCK_COLUMNS. */
enum table_type {
    TABLE_F32,
    TABLE_F16,
    TABLE_BF16,
    TABLE_FP8,
    TABLE_Q8_0,
    TABLE_Q4_0,
    TABLE_Q4_1,
    TABLE_Q5_0,
    TABLE_Q5_1,
    TABLE_IQ4_NL,
    TABLE_MXFP4,
};

/* It lies in host memory that the device can read, with any alignment. */
struct ngram_table {
    const uint8_t *const *shards; /* each has shard_rows, and the first starts with base_row */
    int shard_rows, base_row;
    int first_row, rows; /* the ones that this rank answers for */
    int columns;
    enum table_type type;
    float scale;
};

/* The embedding's ops share this. With e a row's embedding, and each norm over one stream:
 *
 *   key | value = a matrix * e, which is a linear between ngram_embed() and ngram_add()
 *   score = norm(key[s]) . norm(stream s) / sqrt(hidden)
 *   u[s] = sigmoid(sign(score) * sqrt(max(|score|, 1e-6))) * value
 *   sum[s] = stream s + u[s] + silu(convolution of norm(u[s])) */
struct ngram_args {
    const struct batch *batch;
    int turns; /* 1 unless the batch has verifies */
    enum format activation_format;
    struct ngram_hash hash;
    struct ngram_table table;
    void *embedded; /* [rows, heads, table.columns]; zero for padding, and where the row is another rank's */

    struct streams in;
    const void *projected; /* [rows, stride]: a key for each stream | value */
    int stride;
    float *sum;                                     /* [rows, streams, hidden]; not in.residual */
    const float *key_norm, *query_norm, *conv_norm; /* [streams, hidden], with the + 1 folded in */
    const float *conv;                              /* [streams * hidden, taps], the oldest first */
    int taps;                                       /* they lie hash.longest positions apart */
    float epsilon;

    void *records;          /* [rows], to work in */
    void *ring;             /* [slots, NGRAM_RING]; what a new sequence finds there is never used */
    size_t snapshot_offset; /* of ngram_window() records, oldest first; those before position 0 hold anything */
};

EVERYWHERE int ngram_heads(const struct ngram_hash *hash)
{
    return (hash->longest - 1) * hash->heads_each;
}

/* The positions before its own that a row's convolution spans. The hash reaches back less far. */
EVERYWHERE int ngram_window(int longest, int taps)
{
    return (taps - 1) * longest;
}

EVERYWHERE size_t ngram_record_bytes(int width, enum format activation_format)
{
    return width * format_bytes(activation_format) + RECORD_UNIT_BYTES;
}

EVERYWHERE size_t record_bytes(const struct ngram_args *args)
{
    return ngram_record_bytes(args->in.count * args->in.hidden, args->activation_format);
}

EVERYWHERE int32_t *record_token(const struct ngram_args *args, char *record)
{
    return (int32_t *)(record + record_bytes(args) - RECORD_UNIT_BYTES);
}

EVERYWHERE char *record_of_row(const struct ngram_args *args, int row)
{
    return (char *)args->records + row * record_bytes(args);
}

EVERYWHERE char *record_in_ring(const struct ngram_args *args, int slot, int position)
{
    return (char *)args->ring + ((size_t)slot * NGRAM_RING + position % NGRAM_RING) * record_bytes(args);
}

/* That of a segment's row, or with a negative index of a position before it. NULL before position 0. */
EVERYWHERE char *record_at(const struct ngram_args *args, const struct batch *batch, const struct segment *segment,
                           int index)
{
    if (index >= 0)
        return record_of_row(args, segment_row(batch, segment, index));
    return segment->position + index >= 0 ? record_in_ring(args, segment->slot, segment->position + index) : NULL;
}

/* A unit of the record that a snapshot holds of the position `age` before its own, from 1 on. */
EVERYWHERE void *record_in_snapshot(const struct ngram_args *args, const struct batch *batch, int snapshot, int age,
                                    size_t byte)
{
    size_t record = ngram_window(args->hash.longest, args->taps) - age;
    return snapshot_address(&batch->snapshots, snapshot, args->snapshot_offset + record * record_bytes(args) + byte);
}

EVERYWHERE int32_t ngram_token_at(const struct ngram_args *args, const struct batch *batch,
                                  const struct segment *segment, int index)
{
    if (index >= 0)
        return batch->tokens[segment_row(batch, segment, index)];
    char *record = record_at(args, batch, segment, index);
    return record ? *record_token(args, record) : args->hash.end_token;
}

/* The table's row that a head takes at a live place. */
EVERYWHERE int ngram_row(const struct ngram_args *args, const struct batch *batch, struct row_place place, int head)
{
    const struct ngram_hash *hash = &args->hash;
    uint64_t mixed = (uint64_t)batch->tokens[place.row] * hash->multipliers[0];
    bool ended = false;
    for (int age = 1; age <= 1 + head / hash->heads_each; age++) {
        int32_t token = ended ? hash->end_token : ngram_token_at(args, batch, place.segment, place.index - age);
        ended = token == hash->end_token;
        mixed ^= (uint64_t)token * hash->multipliers[age];
    }
    return hash->offsets[head] + (int)(mixed % (uint64_t)hash->sizes[head]);
}

/* From the sums over a stream of (key * its norm's weight) * (stream * its norm's weight), and of the two's squares. */
EVERYWHERE float ngram_gate(const struct ngram_args *args, float products, float key_squares, float query_squares)
{
    const float least_score = 1e-6F;
    float hidden = (float)args->in.hidden;
    float score = products / sqrtf(key_squares / hidden + args->epsilon) /
                  sqrtf(query_squares / hidden + args->epsilon) / sqrtf(hidden);
    float root = sqrtf(fabsf(score) < least_score ? least_score : fabsf(score));
    return 1 / (1 + expf(score == 0 ? 0 : -copysignf(root, score)));
}

EVERYWHERE bool table_has_blocks(enum table_type type)
{
    return type >= TABLE_Q8_0;
}

/* Of a block, the bytes before its codes: a scale, perhaps a minimum, and perhaps each code's fifth bit. */
EVERYWHERE int table_block_header(enum table_type type)
{
    bool minimum = type == TABLE_Q4_1 || type == TABLE_Q5_1, fifth_bits = type == TABLE_Q5_0 || type == TABLE_Q5_1;
    return type == TABLE_MXFP4 ? 1 : 2 + 2 * minimum + 4 * fifth_bits;
}

/* Of so many columns, which fill their blocks. */
EVERYWHERE size_t table_bytes(enum table_type type, size_t columns)
{
    if (!table_has_blocks(type))
        return columns * (type == TABLE_F32 ? 4 : type == TABLE_FP8 ? 1 : 2);
    return columns / TABLE_BLOCK_COLUMNS *
           (table_block_header(type) + TABLE_BLOCK_COLUMNS / (type == TABLE_Q8_0 ? 1 : 2));
}

/* NULL if it is another rank's. */
EVERYWHERE const uint8_t *table_row(const struct ngram_table *table, int row)
{
    if (row < table->first_row || row - table->first_row >= table->rows)
        return NULL;
    row -= table->base_row;
    return table->shards[row / table->shard_rows] + row % table->shard_rows * table_bytes(table->type, table->columns);
}

EVERYWHERE uint32_t table_16_bits(const uint8_t *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8;
}

EVERYWHERE float table_f16(const uint8_t *bytes)
{
    return f16_to_float((uint16_t)table_16_bits(bytes));
}

/* The low halves of a block's bytes hold its first codes, and the high halves its last. */
EVERYWHERE float table_block_value(enum table_type type, const uint8_t *block, int column)
{
    const int half = TABLE_BLOCK_COLUMNS / 2;
    const uint8_t *codes = block + table_block_header(type);
    if (type == TABLE_Q8_0)
        return table_f16(block) * (float)(int8_t)codes[column];
    int code = codes[column % half] >> (column / half * 4) & 15;
    if (type == TABLE_Q5_0 || type == TABLE_Q5_1)
        code |= (codes[column / 8 - 4] >> column % 8 & 1) << 4;

    if (type == TABLE_MXFP4)
        return ldexpf(e2m1_to_float(code), block[0] - 127);
    if (type == TABLE_Q4_1 || type == TABLE_Q5_1)
        return table_f16(block) * (float)code + table_f16(block + 2);
    return table_f16(block) * (float)(type == TABLE_IQ4_NL ? iq4_level(code) : code - (type == TABLE_Q4_0 ? 8 : 16));
}

EVERYWHERE float table_value(const struct ngram_table *table, const uint8_t *row, int column)
{
    enum table_type type = table->type;
    const uint8_t *bytes = row + table_bytes(type, column);
    if (table_has_blocks(type))
        return table_block_value(type, bytes, column % TABLE_BLOCK_COLUMNS);
    if (type == TABLE_FP8)
        return (bytes[0] & 0x7f) == 0x7f ? NAN : e4m3_to_float(bytes[0]) * table->scale;
    if (type == TABLE_F16)
        return table_f16(bytes);
    return float_from_bits(type == TABLE_BF16 ? table_16_bits(bytes) << 16
                                              : table_16_bits(bytes) | table_16_bits(bytes + 2) << 16);
}

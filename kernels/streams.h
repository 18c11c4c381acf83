/* The arguments of the ops on a hidden state of several residual streams. Any thread, on the host or the device. */
#pragma once

#include "kernels/speculation.h"

enum {
    MAX_STREAMS = 8,
    MAX_STREAM_VALUES = 16384, /* of a row, in all its streams */
};

/* A hidden state. A row's stream s is residual[s] + gains[s] * pending. */
struct streams {
    int count, hidden;
    const float *residual; /* [rows, count, hidden]; NULL is zero */
    const void *pending;   /* [rows, hidden]: the last block's output; NULL is zero */
    const float *gains;    /* [rows, count]; NULL is one */
};

EVERYWHERE float streams_gain(const struct streams *streams, size_t row, int stream)
{
    return streams->gains ? streams->gains[row * streams->count + stream] : 1;
}

/* How a block reads the hidden state. With a single residual stream it is only the norm. */
struct connection {
    const float *norm;  /* [streams, hidden], with the + 1 folded in */
    struct matrix down; /* [rank | a row for each stream's gain, streams * hidden]; the head's has no gains */
    struct matrix up;   /* [streams * hidden, rank] */
};

EVERYWHERE bool connection_has_gains(const struct connection *connection)
{
    return connection->down.rows > connection->up.columns;
}

/* Makes one row of a row's streams. With n the streams, each normed by itself, and S their number:
 *
 *   out   = the mean over the streams of sigmoid(up * silu(down * n / S)) * n
 *   gains = 2 * sigmoid(the last rows of down * n / S) */
struct blend_args {
    void *out; /* [rows, hidden]; without picks it may be in.pending */
    struct streams in;
    const int32_t *picks; /* [rows]: which rows of `in`; NULL is the first ones */
    int rows;
    const struct connection *weights;
    float epsilon;
    float *sum;   /* [rows, streams, hidden], receives the streams; not in.residual; may be NULL */
    float *gains; /* [rows, streams], if the connection has them; without picks it may be in.gains */
    void *space;  /* blend_space_bytes() to work in */
};

/* The linears inside a blend have the back end's own workspace. */
struct blend_space {
    void *normed, *mixes; /* [rows, streams * hidden] activations */
    float *lowered;       /* [rows, stride] */
    void *activated;      /* [rows, rank] activations */
    int stride;
};

/* Of each of the space's two wide parts, or of its two narrow ones. */
EVERYWHERE size_t blend_part_bytes(size_t rows, int columns, enum format format)
{
    const size_t alignment = 256;
    return (rows * columns * format_bytes(format) + alignment - 1) / alignment * alignment;
}

EVERYWHERE size_t blend_space_bytes(size_t rows, int width, int rank, enum format activation_format)
{
    return 2 *
           (blend_part_bytes(rows, width, activation_format) + blend_part_bytes(rows, rank + MAX_STREAMS, FORMAT_F32));
}

EVERYWHERE struct blend_space blend_space_of(const struct blend_args *args, enum format activation_format)
{
    int stride = args->weights->up.columns + MAX_STREAMS;
    size_t wide = blend_part_bytes(args->rows, args->weights->up.rows, activation_format);
    char *normed = (char *)args->space, *lowered = normed + 2 * wide;
    struct blend_space space = {normed, normed + wide, (float *)lowered,
                                lowered + blend_part_bytes(args->rows, stride, FORMAT_F32), stride};
    return space;
}

/* Like struct pair_args, but it gives each row only its hidden state: all its streams under one norm. */
struct stream_pair_args {
    const struct batch *batch;
    enum pairing pairing;
    int turns;
    void *out; /* [rows, streams * hidden]; zero for padding */
    struct streams in;
    const float *norm; /* [streams * hidden] */
    float epsilon;
    void *kept; /* [slots, KEPT_RING, streams * hidden] activations */
};

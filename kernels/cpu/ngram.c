/* The hashed n-gram embedding. A thread takes a row. */
#include "kernels/ngram.h"

#include "kernels/cpu/streams.h"

static void embed_row(const struct ngram_args *args, struct row_place place, int head)
{
    size_t columns = args->table.columns;
    float *out = (float *)args->embedded + ((size_t)place.row * ngram_heads(&args->hash) + head) * columns;
    const uint8_t *row = place.live ? table_row(&args->table, ngram_row(args, args->batch, place, head)) : NULL;
    for (int column = 0; column < args->table.columns; column++)
        out[column] = row ? table_value(&args->table, row, column) : 0;
}

/* Always by the whole team: a mapped row may have to come from the disk. */
void cpu_ngram_embed(struct device *device, const struct ngram_args *args)
{
    int heads = ngram_heads(&args->hash), places = row_place_count(args->batch, args->turns);
#pragma omp parallel for schedule(dynamic, 4) num_threads(device->threads)
    for (int i = 0; i < places * heads; i++) {
        struct row_place place = row_place_at(args->batch, args->turns, i / heads);
        if (place.row != NO_ROW)
            embed_row(args, place, i % heads);
    }
}

/* Adds the gated value to the stream, and leaves its norm in the row's record. */
static void gate_stream(const struct device *device, const struct ngram_args *args, size_t row, int stream)
{
    int hidden = args->in.hidden;
    size_t start = (size_t)stream * hidden, width = (size_t)args->in.count * hidden;
    const float *projected = (const float *)args->projected + row * args->stride;
    const float *key = projected + start, *value = projected + width;
    float *x = args->sum + row * width + start, *gated = (float *)record_of_row(args, (int)row) + start;

    cpu_stream(x, &args->in, row, stream);
    float products = 0;
    for (int i = 0; i < hidden; i++)
        products += key[i] * args->key_norm[start + i] * x[i] * args->query_norm[start + i];
    float gate =
        ngram_gate(args, products, cpu_sum_of_squares(device, key, hidden), cpu_sum_of_squares(device, x, hidden));
    for (int i = 0; i < hidden; i++) {
        gated[i] = gate * value[i];
        x[i] += gated[i];
    }
    cpu_rms_norm(device, gated, gated, args->conv_norm + start, hidden, args->epsilon);
}

static void convolve(const struct ngram_args *args, struct row_place place)
{
    size_t width = (size_t)args->in.count * args->in.hidden;
    const float *inputs[MAX_NGRAM_WINDOW];
    for (int tap = 0; tap < args->taps; tap++)
        inputs[tap] = (const float *)record_at(args, args->batch, place.segment,
                                               place.index - (args->taps - 1 - tap) * args->hash.longest);
    for (size_t i = 0; i < width; i++) {
        float sum = 0;
        for (int tap = 0; tap < args->taps; tap++)
            sum += inputs[tap] ? args->conv[i * args->taps + tap] * inputs[tap][i] : 0;
        args->sum[place.row * width + i] += cpu_silu(sum);
    }
}

/* Between a snapshot and the records before the segment's row `end`. */
static void copy_window(const struct ngram_args *args, const struct segment *segment, int end, int snapshot,
                        bool restores)
{
    for (int age = 1; age <= ngram_window(args->hash.longest, args->taps); age++) {
        char *record = record_at(args, args->batch, segment, end - age);
        for (size_t byte = 0; record && byte < record_bytes(args); byte += RECORD_UNIT_BYTES) {
            void *saved = record_in_snapshot(args, args->batch, snapshot, age, byte);
            memcpy(restores ? record + byte : saved, restores ? saved : record + byte, RECORD_UNIT_BYTES);
        }
    }
}

static int threads_for(const struct device *device, const struct ngram_args *args)
{
    return cpu_threads_for(device, (size_t)args->batch->rows * args->in.count * args->in.hidden * args->taps);
}

void cpu_ngram_add(struct device *device, const struct ngram_args *args)
{
    const struct batch *batch = args->batch;
    int places = row_place_count(batch, args->turns);
#pragma omp parallel for num_threads(threads_for(device, args))
    for (int row = 0; row < batch->rows; row++) {
        *record_token(args, record_of_row(args, row)) = batch->tokens[row];
        for (int stream = 0; stream < args->in.count; stream++)
            gate_stream(device, args, row, stream);
    }

#pragma omp parallel for num_threads(threads_for(device, args))
    for (int i = 0; i < places; i++) {
        struct row_place place = row_place_at(batch, args->turns, i);
        if (place.live)
            convolve(args, place);
        if (place.snapshot != NO_SNAPSHOT)
            copy_window(args, place.segment, place.index + 1, place.snapshot, false);
    }

    /* Only now: the first rows read the records that the last ones replace. */
    for (int i = 0; i < places; i++) {
        struct row_place place = row_place_at(batch, args->turns, i);
        if (place.live && place.index + NGRAM_RING >= place.segment->rows)
            memcpy(record_in_ring(args, place.segment->slot, place.segment->position + place.index),
                   record_of_row(args, place.row), record_bytes(args));
    }
}

void cpu_ngram_copy(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                    bool restores)
{
    (void)device;
    for (const struct state_copy *copy = copies; copy < copies + count; copy++)
        copy_window(args, &(struct segment){.slot = copy->slot, .position = copy->position}, 0, copy->snapshot,
                    restores);
}

/* Several residual streams: blending them into a block's input, and norming them for the MTP head. A thread takes a
 * row. */
#include "kernels/cpu/streams.h"

#include "kernels/row_places.h"

static size_t width_of(const struct streams *streams)
{
    return (size_t)streams->count * streams->hidden;
}

static void norm_streams(const struct device *device, const struct blend_args *args, float *normed, int row)
{
    size_t hidden = args->in.hidden;
    for (int stream = 0; stream < args->in.count; stream++) {
        size_t start = row * width_of(&args->in) + stream * hidden;
        float *x = (args->sum ? args->sum : normed) + start;
        cpu_stream(x, &args->in, args->picks ? args->picks[row] : row, stream);
        cpu_rms_norm(device, normed + start, x, args->weights->norm + stream * hidden, args->in.hidden, args->epsilon);
    }
}

static void activate(const struct blend_args *args, const struct blend_space *space, size_t row)
{
    int rank = args->weights->up.columns, count = args->in.count;
    const float *lowered = space->lowered + row * space->stride;
    for (int i = 0; i < rank; i++)
        ((float *)space->activated)[row * rank + i] = cpu_silu(lowered[i] / (float)count);
    for (int stream = 0; connection_has_gains(args->weights) && stream < count; stream++)
        args->gains[row * count + stream] = 2 * cpu_sigmoid(lowered[rank + stream] / (float)count);
}

static void average(const struct blend_args *args, const struct blend_space *space, size_t row)
{
    size_t hidden = args->in.hidden, width = width_of(&args->in);
    const float *normed = (const float *)space->normed + row * width,
                *mixes = (const float *)space->mixes + row * width;
    for (size_t column = 0; column < hidden; column++) {
        float sum = 0;
        for (size_t i = column; i < width; i += hidden)
            sum += cpu_sigmoid(mixes[i]) * normed[i];
        ((float *)args->out)[row * hidden + column] = sum / (float)args->in.count;
    }
}

void cpu_blend(struct device *device, const struct blend_args *args)
{
    const struct connection *weights = args->weights;
    int rows = args->rows, width = weights->up.rows;
    struct blend_space space = blend_space_of(args, FORMAT_F32);
#pragma omp parallel for num_threads(cpu_threads_for(device, (size_t)rows *width))
    for (int row = 0; row < rows; row++)
        norm_streams(device, args, space.normed, row);

    cpu_linear(device,
               &(struct linear_args){space.lowered, space.stride, space.normed, rows, .weight = &weights->down});
    for (int row = 0; row < rows; row++)
        activate(args, &space, row);
    cpu_linear(device, &(struct linear_args){space.mixes, width, space.activated, rows, .weight = &weights->up});

#pragma omp parallel for num_threads(cpu_threads_for(device, (size_t)rows *width))
    for (int row = 0; row < rows; row++)
        average(args, &space, row);
}

static float *kept_state(const struct stream_pair_args *args, int slot, int position)
{
    return (float *)args->kept + kept_index(slot, position) * width_of(&args->in);
}

static void hidden_state(const struct device *device, float *out, const struct stream_pair_args *args, int row)
{
    for (int stream = 0; stream < args->in.count; stream++)
        cpu_stream(out + (size_t)stream * args->in.hidden, &args->in, row, stream);
    cpu_rms_norm(device, out, out, args->norm, (int)width_of(&args->in), args->epsilon);
}

static void pair_row(const struct device *device, const struct stream_pair_args *args, struct row_place place)
{
    const struct segment *segment = place.segment;
    size_t width = width_of(&args->in);
    float *out = (float *)args->out + place.row * width;
    if (place.live && args->pairing == PAIR_OWN)
        hidden_state(device, out, args, place.row);
    else if (place.live && place.index > 0)
        hidden_state(device, out, args, segment_row(args->batch, segment, place.index - 1));
    else if (place.live && segment->position > 0)
        memcpy(out, kept_state(args, segment->slot, segment->position - 1), width * sizeof *out);
    else
        memset(out, 0, width * sizeof *out);

    bool needed_later = segment->kind != SEGMENT_PREFILL || place.index == segment->rows - 1;
    if (place.live && args->pairing == PAIR_SHIFTED && needed_later)
        hidden_state(device, kept_state(args, segment->slot, segment->position + place.index), args, place.row);
}

/* In order, since a long prefill's last state may take the place of the one before its first row. */
void cpu_pair_streams(struct device *device, const struct stream_pair_args *args)
{
    for (int i = 0; i < row_place_count(args->batch, args->turns); i++) {
        struct row_place place = row_place_at(args->batch, args->turns, i);
        if (place.row != NO_ROW)
            pair_row(device, args, place);
    }
}

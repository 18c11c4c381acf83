/* A hidden state of several residual streams: each block reads a blend of them, and adds its output to each with a gain
 * of that stream's own. The engine thread. */
#include "engine/model/pass.h"

static struct blend_args blend_arguments(const struct pass *pass, const struct connection *connection, void *out)
{
    return (struct blend_args){
        .out = out,
        .in = pass->streams,
        .rows = pass->batch.rows,
        .weights = connection,
        .epsilon = pass->model->config.epsilon,
        .space = pass->model->buffers.blend_space,
    };
}

void streams_read(struct pass *pass, const struct connection *connection)
{
    const struct buffers *buffers = &pass->model->buffers;
    struct blend_args args = blend_arguments(pass, connection, buffers->pending);
    args.sum = residual_spare(pass);
    args.gains = buffers->gains;
    pass->ops->blend(pass->device, &args);
    pass->streams.residual = args.sum;
    pass->streams.pending = buffers->pending;
    pass->streams.gains = args.gains;
}

const void *streams_reduce(const struct pass *pass, const struct connection *connection, const int32_t *picks, int rows)
{
    struct blend_args args = blend_arguments(pass, connection, pass->model->buffers.selected);
    args.picks = picks;
    args.rows = rows;
    pass->ops->blend(pass->device, &args);
    return args.out;
}

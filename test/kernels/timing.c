/* Times an op by the host's clock, over enough calls to hide the wait. One thread. */
#include "test/kernels/timing.h"

#include <stdio.h>

#include "engine/base/clock.h"

enum { ROTATED_BYTES = 256 << 20, MAX_CALLS = 256 };

static const double round_seconds = 0.01;

int timing_copies(size_t bytes)
{
    return (int)((ROTATED_BYTES + bytes - 1) / bytes);
}

static void enqueue_calls(struct stage *stage, const struct timed_op *op, int calls)
{
    for (int call = 0; call < calls; call++)
        op->enqueue(stage, op->context, call);
}

static double time_round(struct stage *stage, const struct timed_op *op, int calls, struct graph *graph)
{
    double start = clock_now();
    if (graph)
        stage->ops->graph_launch(stage->device, graph);
    else
        enqueue_calls(stage, op, calls);
    stage_wait(stage);
    return (clock_now() - start) / calls;
}

static double median_of_three(double a, double b, double c)
{
    return fmax(fmin(a, b), fmin(fmax(a, b), c));
}

void timing_run(struct stage *stage, const struct timed_op *op)
{
    /* The first call may load code or choose an algorithm. */
    time_round(stage, op, 1, NULL);
    int calls = (int)fmin(ceil(round_seconds / time_round(stage, op, 1, NULL)), MAX_CALLS);

    struct graph *graph = NULL;
    if (stage->ops->graph_begin && !op->eager) {
        stage->ops->graph_begin(stage->device);
        enqueue_calls(stage, op, calls);
        graph = stage->ops->graph_end(stage->device);
        time_round(stage, op, calls, graph);
    }
    double seconds = median_of_three(time_round(stage, op, calls, graph), time_round(stage, op, calls, graph),
                                     time_round(stage, op, calls, graph));
    if (graph)
        stage->ops->graph_release(stage->device, graph);
    if (stage_wait(stage))
        printf("%-36s %5d rows %11.1f us %8.1f GB/s %8.3f TFLOP/s\n", op->name, op->rows, seconds * 1e6,
               op->bytes / seconds * 1e-9, op->flops / seconds * 1e-12);
}

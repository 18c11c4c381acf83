/* What the CPU's ops on residual streams share. Any thread. */
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/streams.h"

/* Writes the `hidden` values of one of a row's streams. */
static inline void cpu_stream(float *out, const struct streams *streams, size_t row, int stream)
{
    size_t hidden = streams->hidden, start = (row * streams->count + stream) * hidden;
    const float *pending = streams->pending;
    float gain = streams_gain(streams, row, stream);
    for (size_t i = 0; i < hidden; i++)
        out[i] =
            (streams->residual ? streams->residual[start + i] : 0) + (pending ? gain * pending[row * hidden + i] : 0);
}

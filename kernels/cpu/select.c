/* Gathers rows of the residual stream, adding what is pending. The calling thread runs it. */
#include "kernels/cpu/cpu.h"

void cpu_select(struct device *device, const struct select_args *args)
{
    (void)device;
    const float *pending = args->pending;
    size_t columns = args->columns;
    for (int i = 0; i < args->count; i++) {
        size_t start = args->rows[i] * columns;
        for (size_t column = 0; column < columns; column++)
            args->out[i * columns + column] = args->residual[start + column] + pending[start + column];
    }
}

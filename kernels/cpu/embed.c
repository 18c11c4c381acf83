/* Looks up the step's tokens in the embedding table. The calling thread runs it. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/format.h"

static void widen_row(float *out, const struct matrix *table, int row)
{
    const struct matrix_part *part = table->parts;
    for (; row >= part->rows; part++)
        row -= part->rows;
    for (int column = 0; column < table->columns; column++)
        out[column] = format_load(part->data, part->format, (size_t)row * table->columns + column);
}

void cpu_embed(struct device *device, void *out, const struct matrix *table, const struct batch *batch)
{
    for (int row = 0; row < batch->rows; row++) {
        int32_t token = batch->tokens[row];
        if (token < 0 || token >= table->rows) {
            cpu_fail(device, "token %d is outside an embedding table of %d rows", token, table->rows);
            return;
        }
        widen_row((float *)out + (size_t)row * table->columns, table, token);
    }
}

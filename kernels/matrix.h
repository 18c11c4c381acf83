/* How values are stored, and a matrix of weights. Plain data, on the host or the device. */
#pragma once

#include <stddef.h>

#include "kernels/noise.h"

enum format {
    FORMAT_F32,
    FORMAT_F16,
    FORMAT_BF16,
    /* Only for matrices; see quantised.h. */
    FORMAT_FP8,
    FORMAT_NVFP4,
    FORMAT_INT4_G128,
    FORMAT_INT4_G32,
    FORMAT_INT5,
    FORMAT_INT8,
    FORMAT_K2,
    FORMAT_K3,
    FORMAT_K4,
    FORMAT_K5,
    FORMAT_K6,
    FORMAT_IQ4,
    FORMAT_MXFP4,
    FORMAT_INT2,
    FORMAT_IQ2,
    FORMAT_IQ3,
    FORMAT_LAST = FORMAT_IQ3,
};

/* Of one value that is not quantised. */
EVERYWHERE size_t format_bytes(enum format format)
{
    return format == FORMAT_F32 ? 4 : 2;
}

enum { MATRIX_MAX_PARTS = 4 };

struct matrix_part {
    const void *data; /* [rows, format_row_bytes()] */
    enum format format;
    int rows;
};

/* Row parts, top to bottom. Neighbours of one format are merged into one part. `columns` is a multiple of 8. */
struct matrix {
    int rows, columns;
    int part_count;
    struct matrix_part parts[MATRIX_MAX_PARTS];
};

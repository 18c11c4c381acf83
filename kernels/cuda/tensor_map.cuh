/* Describes arrays in device memory to Hopper's copy engine. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/device.cuh"

struct map_axis {
    int length, box;
    size_t stride; /* in bytes; the first axis's is the size of an element, 1 or 2 */
};

/* A box whose rows have 128 bytes may be swizzled, as tile.cuh's pieces are. What lies outside the array is read as
 * zeros, and not written. */
CUtensorMap tensor_map(struct device *device, const void *data, map_axis columns, map_axis rows, map_axis layers,
                       bool swizzled);

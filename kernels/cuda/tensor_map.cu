#include "kernels/cuda/tensor_map.cuh"

#include <dlfcn.h>

CUtensorMap tensor_map(struct device *device, const void *data, map_axis columns, map_axis rows, map_axis layers,
                       bool swizzled)
{
    /* The library does not link to the driver, so that it also loads where there is none. */
    static const auto encode =
        (decltype(&cuTensorMapEncodeTiled))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled");
    const cuuint64_t lengths[] = {(cuuint64_t)columns.length, (cuuint64_t)rows.length, (cuuint64_t)layers.length};
    const cuuint64_t strides[] = {rows.stride, layers.stride};
    const cuuint32_t box[] = {(cuuint32_t)columns.box, (cuuint32_t)rows.box, (cuuint32_t)layers.box};
    const cuuint32_t dense[] = {1, 1, 1};
    CUtensorMapDataType type = columns.stride == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    CUtensorMap map = {};
    CUresult status =
        !encode ? CUDA_ERROR_NOT_FOUND
                : encode(&map, type, 3, (void *)data, lengths, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        device_fail(device, "describing a [%d, %d, %d] array to the copy engine: driver error %d", layers.length,
                    rows.length, columns.length, status);
    return map;
}

/* DeltaNet prefill: its workspace, and its kernels in order. deltanet_prefill.cuh has the maths. */
#include "kernels/cuda/deltanet_prefill.cuh"

static size_t prepared_bytes(int tiles, int key_heads, int value_heads)
{
    return tiles * (key_heads * (sizeof(tile_keys) + sizeof(int)) + value_heads * sizeof(tile_mixing));
}

size_t cuda_deltanet_prefill_scratch(const struct workload *workload)
{
    return prepared_bytes(workload->tiles, workload->key_heads, workload->value_heads);
}

void cuda_deltanet_prefill(struct device *device, const struct deltanet_args *args)
{
    int tiles = args->batch->tile_count;
    size_t bytes = prepared_bytes(tiles, args->key_heads, args->value_heads);
    tile_keys *keys = (tile_keys *)device_scratch(device, bytes, "deltanet_prefill");
    if (!keys)
        return;

    deltanet d(args);
    tile_mixing *mixing = (tile_mixing *)(keys + (size_t)tiles * args->key_heads);
    prepared between = {keys, mixing, (int *)(mixing + (size_t)tiles * args->value_heads)};
    (device->hopper.deltanet ? deltanet_scan_hopper : deltanet_scan)(device, d, between);
}

/* Copies between slots and snapshots, bound by memory. A block takes one head's state and a share of the conv window.
 */
#include "kernels/cuda/deltanet_state.cuh"

/* Calls `visit` with a row of the window, its position and a channel, for each vector in this thread's share. */
template <typename Visit>
DEVICE void visit_window(const deltanet &d, const state_copy &copy, Visit visit)
{
    int row_vectors = d.channels() / VECTOR;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < (CONV_WIDTH - 1) * row_vectors; i += gridDim.x * THREADS)
        visit(i / row_vectors, copy.position - (CONV_WIDTH - 1) + i / row_vectors, i % row_vectors * VECTOR);
}

static __global__ void __launch_bounds__(THREADS) save(const __grid_constant__ deltanet d, const state_copy *copies)
{
    __shared__ log_entry log[LOG_RING];
    const state_copy copy = copies[blockIdx.y];
    int head = blockIdx.x, folded = copy.drawn ? d.step.cursors[copy.slot].folded : copy.position;
    float4 state[WARP_ROWS];
    fetch_log(log, d, copy.slot, head, folded, copy.position);
    load_state(state, d.state(copy.slot, head));
    copy_wait<0>();
    __syncthreads();
    replay_log(state, log, copy.position - folded);
    store_state(d.saved_state(copy.snapshot, head), state);

    bool finite = true;
#pragma unroll
    for (float4 four : state)
        finite &= isfinite(four.x) && isfinite(four.y) && isfinite(four.z) && isfinite(four.w);
    d.report_saved(copy.snapshot, finite);
    visit_window(d, copy, [&](int row, int position, int channel) {
        d.save_conv(copy.snapshot, row, channel,
                    position < 0 ? uint4{} : *(const uint4 *)(d.conv_row(copy.slot, position) + channel));
    });
}

static __global__ void __launch_bounds__(THREADS) restore(const __grid_constant__ deltanet d, const state_copy *copies)
{
    const state_copy copy = copies[blockIdx.y];
    float4 state[WARP_ROWS];
    load_state(state, d.saved_state(copy.snapshot, blockIdx.x));
    store_state(d.state(copy.slot, blockIdx.x), state);
    visit_window(d, copy, [&](int row, int position, int channel) {
        if (position >= 0)
            *(uint4 *)(d.conv_row(copy.slot, position) + channel) = *d.saved_conv(copy.snapshot, row, channel);
    });
}

void cuda_deltanet_save(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                        int count)
{
    launch_alone(device, "deltanet_save", save, {dim3(args->value_heads, count), THREADS}, deltanet(args), copies);
}

void cuda_deltanet_restore(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                           int count)
{
    launch_alone(device, "deltanet_restore", restore, {dim3(args->value_heads, count), THREADS}, deltanet(args),
                 copies);
}

/* Gated attention for prefill: once the step's keys and values are in their pages, flash attention reads them.
 *
 * This file has the portable flash kernel, bound by the tensor cores' operands coming from shared memory. It goes
 * through the keys half a page at a time, and fetches keys while it uses values and the other way round. */
#include "kernels/cuda/attention_prefill.cuh"

constexpr int WARPS = BLOCK_HEADS * HEAD_WARPS, THREADS = WARPS * WARP;
constexpr int STEP_TOKENS = PAGE_TOKENS / 2;

struct shared {
    head_rows<MMA_DEPTH> queries[WARPS];
    head_rows<STEP_TOKENS> keys, values;
};

template <typename Page>
static __global__ void __launch_bounds__(THREADS, 1) flash(const __grid_constant__ attention a)
{
    extern __shared__ uint4 bytes[];
    shared &memory = *(shared *)bytes;
    block_work block = work_of_block(a);
    warp_work w = work_of_warp(block, warp_index());
    const Page *page = a.page<Page>(block.slot, 0, block.kv_head);
    row_fetch<Page, THREADS, STEP_TOKENS> fetch;
    await_previous_kernel();
    fetch.start(&memory.keys, &page->keys, 0, block.length());
    load_queries(memory.queries[warp_index()], a, w);

    running_softmax softmax;
    for (int first = 0; first < block.length(); first += STEP_TOKENS) {
        int next = first + STEP_TOKENS;
        fetch.finish(&memory.keys);
        __syncthreads();
        fetch.start(&memory.values, &page->values, first % PAGE_TOKENS, block.length() - first);
        if (next < block.length())
            page = a.page<Page>(block.slot, next / PAGE_TOKENS, block.kv_head);

        float scores[STEP_TOKENS / 8][4] = {};
        uint4 weights[STEP_TOKENS / MMA_DEPTH];
        dot_rows(scores, memory.queries[warp_index()], 0, memory.keys);
        if (next - 1 > w.position)
            mask_scores(scores, w.position - first, 1);
        softmax.weigh(weights, scores);

        fetch.finish(&memory.values);
        __syncthreads();
        if (next < block.length())
            fetch.start(&memory.keys, &page->keys, next % PAGE_TOKENS, block.length() - next);
        combine_rows(softmax.out, weights, memory.values);
    }
    admit_next_kernel();
    store_gated(a, w, softmax);
}

void attend_tiles(struct device *device, const attention &a)
{
    bool fp8 = a.step.kv_format == KV_FP8;
    if (fp8 ? device->hopper.fp8_attention : device->hopper.attention)
        attention_prefill_hopper(device, a);
    else
        launch(device, "attention_prefill", fp8 ? flash<fp8_page> : flash<kv_page>,
               {prefill_grid(a), THREADS, sizeof(shared)}, a);
}

void cuda_attention_prefill(struct device *device, const struct attention_args *args)
{
    attention a(args);
    store_tiles(device, a);
    attend_tiles(device, a);
}

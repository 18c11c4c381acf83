/* Flash attention for prefill with wgmma: bound by the tensor cores.
 *
 * One thread streams whole pages into two stages with the copy engine. Two warpgroups, one for each query head, consume
 * them at their own pace, so that one's softmax runs while the other multiplies. Pages in FP8 take a whole warpgroup
 * in place of that thread, which widens them on the way. With masks, it also serves sparse attention. */
#include "kernels/cuda/attention_prefill.cuh"

constexpr int WARPGROUP = HEAD_WARPS * WARP, CONSUMERS = BLOCK_HEADS * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;
constexpr int STAGES = 2;

/* The keys or the values, on their way from pages to the consumers. */
struct channel {
    uint64_t filled[STAGES], drained[STAGES];
};

struct shared {
    head_rows<MMA_DEPTH> queries[BLOCK_HEADS * HEAD_WARPS];
    head_rows<PAGE_TOKENS> keys[STAGES], values[STAGES];
    channel key_channel, value_channel;
};

template <typename Page>
struct roles {
    static constexpr bool WIDENS = std::is_same_v<Page, fp8_page>;
    static constexpr int PRODUCERS = WIDENS ? WARPGROUP : 1;
    static constexpr int PRODUCER_REGISTERS = WIDENS ? 88 : 24, CONSUMER_REGISTERS = WIDENS ? 208 : 240;
    static_assert(PRODUCER_REGISTERS * WARPGROUP + CONSUMER_REGISTERS * CONSUMERS == 168 * THREADS,
                  "all the block has");
};

DEVICE void open_channel(channel &c, int producers, int consumers)
{
    for (int stage = 0; stage < STAGES; stage++) {
        barrier_init(&c.filled[stage], producers);
        barrier_init(&c.drained[stage], consumers);
    }
}

DEVICE void send(channel &c, head_rows<PAGE_TOKENS> *stages, const head_rows<PAGE_TOKENS> *from, int index, int)
{
    int stage = index % STAGES;
    if (index >= STAGES)
        barrier_wait(&c.drained[stage], index / STAGES - 1);
    barrier_expect(&c.filled[stage], sizeof *from);
    copy_bulk(&stages[stage], from, sizeof *from, &c.filled[stage]);
}

DEVICE void send(channel &c, head_rows<PAGE_TOKENS> *stages, const code_rows<PAGE_TOKENS> *from, int index, int length)
{
    int stage = index % STAGES;
    row_fetch<fp8_page, WARPGROUP, PAGE_TOKENS> fetch;
    fetch.start(&stages[stage], from, 0, length - index * PAGE_TOKENS);
    if (index >= STAGES)
        barrier_wait(&c.drained[stage], index / STAGES - 1);
    fetch.finish(&stages[stage]);
    fence_async_proxy();
    barrier_arrive(&c.filled[stage]);
}

template <typename Page>
DEVICE void produce(shared &memory, const attention &a, const block_work &block)
{
    for (int index = 0; index * PAGE_TOKENS < block.length(); index++) {
        const Page *page = a.page<Page>(block.slot, index, block.kv_head);
        send(memory.key_channel, memory.keys, &page->keys, index, block.length());
        send(memory.value_channel, memory.values, &page->values, index, block.length());
    }
}

DEVICE void score_page(float (&scores)[PAGE_TOKENS / 8][4], uint64_t queries, uint64_t keys)
{
    wgmma_begin();
#pragma unroll
    for (int depth = 0; depth < HEAD / MMA_DEPTH; depth++) {
        int offset = head_rows<PAGE_TOKENS>::index(0, 2 * depth);
        wgmma_dot(scores, queries + offset, keys + offset, depth > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(scores);
}

DEVICE void combine_page(float (&out)[HEAD / 8][4], const uint4 (&weights)[PAGE_TOKENS / MMA_DEPTH], uint64_t values)
{
    wgmma_pin(out);
    wgmma_begin();
#pragma unroll
    for (int depth = 0; depth < PAGE_TOKENS / MMA_DEPTH; depth++)
        wgmma_combine(out, weights[depth], values + head_rows<PAGE_TOKENS>::index(MMA_DEPTH * depth, 0));
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(out);
}

/* The words of one page for the lane's two rows. Rows that the tile lacks take its last one's. */
DEVICE void load_masks(uint64_t (&words)[2], token_masks masks, const block_work &block, const warp_work &w, int page)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = min(w.first_row + fragment_row(2 * half), block.rows.first_row + block.rows.rows - 1);
        words[half] = masks.words[(size_t)row * masks.stride + page];
    }
}

DEVICE void apply_masks(float (&scores)[PAGE_TOKENS / 8][4], const uint64_t (&words)[2])
{
#pragma unroll
    for (int n = 0; n < PAGE_TOKENS / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (!(words[i / 2] >> fragment_column(0, 0) >> (8 * n + i % 2) & 1))
                scores[n][i] = -INFINITY;
}

template <bool MASKED>
DEVICE void consume(shared &memory, const attention &a, const block_work &block, int warpgroup, token_masks masks)
{
    warp_work w = work_of_warp(block, warp_index());
    load_queries(memory.queries[warp_index()], a, w);
    fence_async_proxy();
    sync_named(1 + warpgroup, WARPGROUP);
    uint64_t queries = memory.queries[warpgroup * HEAD_WARPS].operand();

    running_softmax softmax;
    if constexpr (MASKED)
        softmax.largest[0] = softmax.largest[1] = -FLT_MAX; /* a row may see nothing of its first pages */
    float scores[PAGE_TOKENS / 8][4] = {};
    for (int index = 0; index * PAGE_TOKENS < block.length(); index++) {
        int stage = index % STAGES, first = index * PAGE_TOKENS;
        uint64_t words[2];
        if constexpr (MASKED)
            load_masks(words, masks, block, w, index);
        barrier_wait(&memory.key_channel.filled[stage], index / STAGES);
        score_page(scores, queries, memory.keys[stage].operand());
        barrier_arrive(&memory.key_channel.drained[stage]);

        uint4 weights[PAGE_TOKENS / MMA_DEPTH];
        if constexpr (MASKED)
            apply_masks(scores, words);
        else if (first + PAGE_TOKENS - 1 > block.position)
            mask_scores(scores, w.position - first, 1);
        softmax.weigh(weights, scores);

        barrier_wait(&memory.value_channel.filled[stage], index / STAGES);
        combine_page(softmax.out, weights, memory.values[stage].operand());
        barrier_arrive(&memory.value_channel.drained[stage]);
    }
    store_gated(a, w, softmax);
}

template <typename Page, bool MASKED = false>
static __global__ void __launch_bounds__(THREADS, 1)
    flash_hopper(const __grid_constant__ attention a, token_masks masks)
{
    extern __shared__ __align__(PIECE_BYTES) uint4 pieces[];
    shared &memory = *(shared *)pieces;
    block_work block = work_of_block(a);
    if (threadIdx.x == 0) {
        open_channel(memory.key_channel, roles<Page>::PRODUCERS, block.heads * WARPGROUP);
        open_channel(memory.value_channel, roles<Page>::PRODUCERS, block.heads * WARPGROUP);
        fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();

    int warpgroup = uniform(threadIdx.x / WARPGROUP);
    if (warpgroup == BLOCK_HEADS) {
        registers_give_up<roles<Page>::PRODUCER_REGISTERS>();
        if (roles<Page>::WIDENS || threadIdx.x == CONSUMERS)
            produce<Page>(memory, a, block);
    } else {
        registers_claim<roles<Page>::CONSUMER_REGISTERS>();
        if (warpgroup < block.heads)
            consume<MASKED>(memory, a, block, warpgroup, masks);
    }
}

void attention_prefill_hopper(struct device *device, const attention &a)
{
    auto kernel = a.step.kv_format == KV_FP8 ? flash_hopper<fp8_page> : flash_hopper<kv_page>;
    launch(device, "attention_prefill", kernel, {prefill_grid(a), THREADS, sizeof(shared)}, a, token_masks{});
}

void attention_prefill_hopper(struct device *device, const attention &a, token_masks masks)
{
    launch(device, "masked attention", flash_hopper<kv_page, true>, {prefill_grid(a), THREADS, sizeof(shared)}, a,
           masks);
}

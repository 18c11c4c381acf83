/* Scores a row's groups and lists the tokens of the best. A row that takes all its groups skips to the listing.
 *
 * `score` is bound by reading the keys, or for tiles by the tensor cores. A warp holds 32 keys in registers, and passes
 * the run's queries by them, eight rows at a time. `choose` gives a block one row. It finds the score at the cut a
 * digit at a time, by counting, so its result does not depend on the order in which threads run. */
#include "kernels/cuda/sparse.cuh"

constexpr int SCORE_WARPS = 4, SCORE_BLOCKS_PER_SM = 8;
constexpr int LANE_KEYS = WARP_GROUPS / 8, LANE_VECTORS = INDEX_VECTORS / 4, PRODUCT_ROWS = 8;

/* Four lanes hold a key, as four hold a query. A sum may take the dimensions in any order, so both come straight from
 * memory, and a lane's keys are neighbours, so its scores are one vector. */
struct lane_keys {
    uint4 vectors[LANE_KEYS][LANE_VECTORS];
};

/* Past the last group, that one again. */
DEVICE void load_keys(lane_keys &keys, const sparse &a, const run &r, sight seen, int first_group)
{
    const indexer_shape &shape = a.indexer.shape;
    const uint4 *from[LANE_KEYS];
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        int last = sight_position(&shape, seen, min(first_group + i, seen.groups - 1), shape.group_tokens - 1);
        from[i] = a.group_key(r.slot, last)->vectors + lane_index() % 4;
        prefetch_to_l2(from[i] + lane_index() % 2 * INDEX_VECTORS / 2);
    }
    await_previous_kernel();
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
#pragma unroll
        for (int v = 0; v < LANE_VECTORS; v++)
            keys.vectors[i][v] = from[i][4 * v];
}

/* Adds one head to the scores of the lane's two rows. */
DEVICE void add_head(float4 (&scores)[2], const lane_keys &keys, const index_vector &query)
{
    float products[2][4] = {};
#pragma unroll
    for (int v = 0; v < LANE_VECTORS; v++) {
        uint4 q = query.vectors[4 * v + lane_index() % 4];
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            uint4 top = keys.vectors[2 * pair][v], bottom = keys.vectors[2 * pair + 1][v];
            mma(products[pair], {top.x, bottom.x, top.y, bottom.y}, q.x, q.y);
            mma(products[pair], {top.z, bottom.z, top.w, bottom.w}, q.z, q.w);
        }
    }
    auto relu = [](float x) { return fmaxf(x, 0); };
#pragma unroll
    for (int i = 0; i < 2; i++)
        scores[i] = scores[i] + float4{relu(products[0][i]), relu(products[0][2 + i]), relu(products[1][i]),
                                       relu(products[1][2 + i])};
}

static __global__ void __launch_bounds__(SCORE_WARPS *WARP) score(const __grid_constant__ sparse a)
{
    admit_next_kernel();
    const run r = a.own_run();
    const sight seen = a.sight_of(r, r.rows - 1);
    int heads = a.indexer.shape.heads, groups = seen.groups > a.indexer.shape.chosen ? seen.groups : 0;
    for (int first = (blockIdx.x * SCORE_WARPS + warp_index()) * WARP_GROUPS; first < groups;
         first += gridDim.x * SCORE_WARPS * WARP_GROUPS) {
        int own_group = first + lane_index() / 4 * LANE_KEYS;
        lane_keys keys;
        load_keys(keys, a, r, seen, own_group);
        for (int first_row = 0; first_row < r.rows; first_row += PRODUCT_ROWS) {
            const index_vector *queries =
                a.queries + (size_t)(r.first_row + min(first_row + lane_index() / 4, r.rows - 1)) * heads;
            float4 scores[2] = {};
#pragma unroll 2
            for (int head = 0; head < heads; head++)
                add_head(scores, keys, queries[head]);
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (int row = first_row + fragment_column(0, i); row < r.rows)
                    *(float4 *)(a.scores_of(row) + own_group) = scores[i];
        }
    }
    await_previous_kernel();
}

constexpr int THREADS = 1024, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * THREADS && THREADS == WARP * WARP, "a thread has two bins, and a lane a warp's total");

/* A score is neither negative nor NaN, so its bits order as it does. */
struct score_row {
    const uint4 *quads;
    int groups;

    template <typename Visit>
    __device__ __forceinline__ void visit(int first_quad, int end_quad, int step, Visit visit_score) const
    {
#pragma unroll 4
        for (int quad = first_quad; quad < end_quad; quad += step) {
            uint4 four = quads[quad];
            uint32_t bits[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (4 * quad + i < groups)
                    visit_score(4 * quad + i, bits[i]);
        }
    }
};

/* The chosen are the groups above `score`, and the first `equals` of those that have it. */
struct cut {
    uint32_t score;
    int equals;
};

/* Over the threads before this one. */
DEVICE int block_sum_before(int value)
{
    __shared__ int totals[THREADS / WARP];
    int running = warp_running_sum(value);
    __syncthreads();
    if (lane_index() == WARP - 1)
        totals[warp_index()] = running;
    __syncthreads();
    return running - value + __reduce_add_sync(ALL_LANES, lane_index() < warp_index() ? totals[lane_index()] : 0);
}

DEVICE cut find_cut(const score_row &row, int chosen)
{
    __shared__ int bins[BINS];
    __shared__ cut narrowed;
    cut found = {0, chosen};
    int high_bin = BINS - 1 - 2 * threadIdx.x;
    for (int known = 31; known;) {
        int shift = max(known - DIGIT_BITS, 0);
        bins[high_bin] = bins[high_bin - 1] = 0;
        __syncthreads();
        row.visit(threadIdx.x, divide_up(row.groups, 4), THREADS, [&](int, uint32_t bits) {
            if ((bits ^ found.score) >> known == 0)
                atomicAdd(&bins[bits >> shift & (BINS - 1)], 1);
        });
        __syncthreads();

        int high = bins[high_bin], low = bins[high_bin - 1], wanted = found.equals - block_sum_before(high + low);
        if (0 < wanted && wanted <= high)
            narrowed = {found.score | high_bin << shift, wanted};
        else if (high < wanted && wanted <= high + low)
            narrowed = {found.score | (high_bin - 1) << shift, wanted - high};
        __syncthreads();
        found = narrowed;
        known = shift;
    }
    return found;
}

/* In the order of the sequence. */
DEVICE void list_groups(int *chosen, const score_row &row, cut found)
{
    int quads = divide_up(row.groups, 4), each = divide_up(quads, THREADS);
    int first = threadIdx.x * each, end = min(first + each, quads), above = 0, equal = 0;
    row.visit(first, end, 1, [&](int, uint32_t bits) { above += bits > found.score, equal += bits == found.score; });
    above = block_sum_before(above);
    equal = block_sum_before(equal);
    int rank = above + min(equal, found.equals);
    row.visit(first, end, 1, [&](int group, uint32_t bits) {
        if (bits > found.score || (bits == found.score && equal++ < found.equals))
            chosen[rank++] = group;
    });
    __syncthreads();
}

/* Of token number `token` among those that the row attends to. */
DEVICE int position_of(const indexer_shape &shape, sight seen, const int *chosen, int token)
{
    int rank = token / shape.group_tokens;
    int group = seen.groups <= shape.chosen ? rank : rank < shape.chosen ? chosen[rank] : seen.groups;
    return sight_position(&shape, seen, group, token % shape.group_tokens);
}

DEVICE void write_list(const sparse &a, const run &r, sight seen, const int *chosen)
{
    int tokens = sight_tokens(&a.indexer.shape, seen);
    int32_t *list = a.list_of(r, blockIdx.x);
    for (int i = threadIdx.x; i < divide_up(tokens, MMA_DEPTH) * MMA_DEPTH; i += THREADS) {
        int position = position_of(a.indexer.shape, seen, chosen, min(i, tokens - 1));
        list[i] = a.block_at(r.slot, position) * PAGE_TOKENS + position % PAGE_TOKENS;
    }
}

DEVICE void write_mask(const sparse &a, const run &r, sight seen, const int *chosen)
{
    static_assert(MOST_MASKED_TOKENS == THREADS * MASK_WORD_BITS, "a thread has a word");
    __shared__ int words[THREADS];
    words[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < sight_tokens(&a.indexer.shape, seen); i += THREADS) {
        int position = position_of(a.indexer.shape, seen, chosen, i);
        atomicOr(&words[position / MASK_WORD_BITS], (int)(1U << position % MASK_WORD_BITS));
    }
    __syncthreads();
    if ((int)threadIdx.x * MASK_WORD_BITS / PAGE_TOKENS < divide_up(r.position + r.rows, PAGE_TOKENS))
        a.list_of(r, blockIdx.x)[threadIdx.x] = words[threadIdx.x];
}

static __global__ void __launch_bounds__(THREADS) choose(const __grid_constant__ sparse a)
{
    extern __shared__ uint4 bytes[];
    int *chosen = (int *)bytes;
    admit_next_kernel();
    const indexer_shape &shape = a.indexer.shape;
    const run r = a.own_run();
    if ((int)blockIdx.x >= r.rows)
        return;
    const sight seen = a.sight_of(r, blockIdx.x);
    await_previous_kernel();
    if (seen.groups > shape.chosen) {
        score_row row = {(const uint4 *)a.scores_of(blockIdx.x), seen.groups};
        list_groups(chosen, row, find_cut(row, shape.chosen));
    }
    if (a.masked)
        write_mask(a, r, seen, chosen);
    else
        write_list(a, r, seen, chosen);
}

void sparse_choose(struct device *device, const sparse &a, int runs)
{
    int blocks = min(divide_up(device->properties.multiProcessorCount * SCORE_BLOCKS_PER_SM, runs),
                     divide_up(a.score_stride, SCORE_WARPS * WARP_GROUPS));
    launch(device, "sparse scores", score, {dim3(blocks, runs), SCORE_WARPS * WARP}, a);
    launch(device, "sparse choice", choose, {dim3(a.run_rows(), runs), THREADS, a.indexer.shape.chosen * sizeof(int)},
           a);
}

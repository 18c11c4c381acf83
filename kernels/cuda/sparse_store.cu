/* Puts a row's raw key in its page, with the key of the group that it ends, and readies its indexer's queries: bound by
 * latency. A block takes a row, and a warp one vector at a time. For a decode it stores the keys and values too. */
#include "kernels/cuda/sparse.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;

typedef const uint4 *vector_address;

/* The queries, and then the raw key. */
DEVICE vector_address index_input(const sparse &a, int row, int index)
{
    return (const uint4 *)((const bf16 *)a.indexer.in + (size_t)row * a.indexer.in_stride +
                           index * a.indexer.shape.dim);
}

DEVICE bool lane_is_inside(const sparse &a)
{
    return lane_index() * VECTOR < a.indexer.shape.dim;
}

DEVICE uint4 load_index(const sparse &a, vector_address vector)
{
    return lane_is_inside(a) ? vector[lane_index()] : uint4{};
}

DEVICE void store_index(index_vector *to, uint4 vector)
{
    if (lane_index() < INDEX_VECTORS)
        to->vectors[lane_index()] = vector;
}

/* norm_and_rotate() takes the mean of the squares over a whole attention head, which this makes up for. */
DEVICE head_norm load_index_norm(const sparse &a, const float *weight)
{
    float share = (float)a.indexer.shape.dim / HEAD;
    head_norm norm = {{}, a.epsilon * share};
    if (lane_is_inside(a))
        load_floats(norm.weight, weight + lane_index() * VECTOR);
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        norm.weight[i] *= sqrtf(share);
    return norm;
}

/* Where the raw keys of the group from position `first` on are. Those that this launch stores come from its input. */
DEVICE void find_raw_keys(vector_address *sources, const sparse &a, const segment &s, int first)
{
    int count = a.indexer.shape.group_tokens, key = a.indexer.shape.heads;
    for (int i = lane_index(); i < count; i += WARP)
        sources[i] = first + i >= s.position ? index_input(a, s.first_row + first + i - s.position, key)
                                             : a.raw_key(s.slot, first + i)->vectors;
    __syncwarp();
    for (int i = lane_index(); s.kind == SEGMENT_VERIFY && i < a.step.decodes; i += WARP) {
        const segment &line = a.step.segments[i];
        if (line.slot == s.slot && first <= line.position && line.position < s.position)
            sources[line.position - first] = index_input(a, line.first_row, key);
    }
    __syncwarp();
}

DEVICE void store_group_key(const sparse &a, const run &r, int position)
{
    __shared__ vector_address sources[PAGE_TOKENS];
    int count = a.indexer.shape.group_tokens, first = position + 1 - count;
    find_raw_keys(sources, a, a.step.segments[r.segment], first);
    index_vector *to = a.group_key(r.slot, position);
    rotation turn = rotation_at(a, first);
    head_norm norm = load_index_norm(a, a.indexer.key_norm);
    await_previous_kernel();

    float mean[VECTOR] = {}, share = 1.0F / count;
#pragma unroll 4
    for (int token = 0; token < count; token++) {
        float x[VECTOR];
        unpack(x, load_index(a, sources[token]));
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            mean[i] += x[i] * share;
    }
    store_index(to, norm_and_rotate(pack(mean), norm, turn));
}

DEVICE void store_raw_key(const sparse &a, const run &r, int row, int position)
{
    index_vector *to = a.raw_key(r.slot, position);
    await_previous_kernel();
    store_index(to, load_index(a, index_input(a, row, a.indexer.shape.heads)));
}

DEVICE void store_query(const sparse &a, int row, int position, int head)
{
    rotation turn = rotation_at(a, position);
    head_norm norm = load_index_norm(a, a.indexer.query_norm);
    await_previous_kernel();
    store_index(&a.queries[(size_t)row * a.indexer.shape.heads + head],
                norm_and_rotate(load_index(a, index_input(a, row, head)), norm, turn));
}

template <typename Page>
DEVICE void store_kv_head(const sparse &a, const run &r, int head)
{
    Page *page = a.page<Page>(r.slot, r.position / PAGE_TOKENS, head);
    rotation turn = rotation_at(a, r.position);
    head_norm norm = load_norm(a, a.key_norm);
    await_previous_kernel();
    store_token(page, r.position, load_head(a.key(r.first_row, head)), load_head(a.value(r.first_row, head)), norm,
                turn);
}

static __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ sparse a)
{
    enum { GROUP_KEY, RAW_KEY, FIRST_QUERY };
    admit_next_kernel();
    const run r = a.own_run();
    int row = r.first_row + blockIdx.x, position = r.position + blockIdx.x;
    int first_kv_head = FIRST_QUERY + (a.queries ? a.indexer.shape.heads : 0);
    int jobs = r.slot == NO_SLOT || (int)blockIdx.x >= r.rows ? 0 : first_kv_head + (a.step.decodes ? a.kv_heads : 0);
    for (int job = uniform(warp_index()); job < jobs; job += WARPS) {
        if (job >= first_kv_head && a.step.kv_format == KV_FP8)
            store_kv_head<fp8_page>(a, r, job - first_kv_head);
        else if (job >= first_kv_head)
            store_kv_head<kv_page>(a, r, job - first_kv_head);
        else if (job >= FIRST_QUERY)
            store_query(a, row, position, job - FIRST_QUERY);
        else if (job == RAW_KEY)
            store_raw_key(a, r, row, position);
        else if (sight_ends_a_group(a.sight_of(r, blockIdx.x)))
            store_group_key(a, r, position);
    }
    await_previous_kernel();
}

void sparse_store_runs(struct device *device, const sparse &a, int runs)
{
    launch(device, "sparse store", store, {dim3(a.run_rows(), runs), THREADS}, a);
}

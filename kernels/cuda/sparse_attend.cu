/* Gated attention over a row's list of tokens: bound by gathering their keys and values, which in a prefill mostly come
 * from L2.
 *
 * A block takes one KV head of one row, whose query heads are the rows of its products. Its warps take turns at the
 * list, 16 tokens each, and fetch keys while they use values and the other way round. Too few decodes to fill the
 * device get several blocks each, called spans, which `merge` joins. */
#include "kernels/cuda/attention_partial.cuh"
#include "kernels/cuda/sparse.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, BLOCKS_PER_SM = 2;
constexpr int ROW_LANES = PIECE_VECTORS, LANE_TOKENS = MMA_DEPTH * ROW_LANES / WARP;
constexpr int MERGE_TEAMS = 4;

template <typename Page>
using token_rows = std::conditional_t<std::is_same_v<Page, fp8_page>, code_square, head_rows<MMA_DEPTH>>;

template <typename Page>
struct shared {
    head_rows<MMA_DEPTH> queries;
    union {
        token_rows<Page> keys_values[2];
        partial heads[MMA_DEPTH];
    } warps[WARPS];
};

/* Eight lanes copy a token, and a lane has a share of four. */
template <typename Page>
struct lane_tokens {
    const Page *pages[LANE_TOKENS];
    int rows[LANE_TOKENS];

    __device__ __forceinline__ lane_tokens(const sparse &a, int kv_head, uint4 listed)
    {
        uint32_t tokens[] = {listed.x, listed.y, listed.z, listed.w};
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            pages[i] = (const Page *)((const char *)a.pages + tokens[i] / PAGE_TOKENS * a.block_bytes) + kv_head;
            rows[i] = tokens[i] % PAGE_TOKENS;
        }
    }
};

template <int COLUMNS>
DEVICE void fetch_token(swizzled<MMA_DEPTH, COLUMNS> &to, int i, const swizzled<PAGE_TOKENS, COLUMNS> &from, int row)
{
    int own_row = lane_index() / ROW_LANES * LANE_TOKENS + i, vector = lane_index() % ROW_LANES;
    uint4 *target = &to.vectors[to.index(own_row, vector)];
    const uint4 *source = &from.vectors[from.index(row, vector)];
#pragma unroll
    for (int piece = 0; piece < COLUMNS / VECTOR / PIECE_VECTORS; piece++)
        copy_async(target + piece * PIECE_ROWS * PIECE_VECTORS, source + piece * PIECE_ROWS * PIECE_VECTORS);
}

/* The keys, or the values, of a warp's tokens on their way to shared memory. FP8's scales wait in registers. */
template <typename Page, bool VALUES>
struct gather {
    static constexpr bool FP8 = std::is_same_v<Page, fp8_page>;
    token_rows<Page> &rows;
    float scales[LANE_TOKENS] = {};

    __device__ __forceinline__ void start(const lane_tokens<Page> &tokens, bool wanted)
    {
#pragma unroll
        for (int i = 0; wanted && i < LANE_TOKENS; i++) {
            const auto &from = VALUES ? tokens.pages[i]->values : tokens.pages[i]->keys;
            if constexpr (FP8) {
                fetch_token(rows.codes, i, from.codes, tokens.rows[i]);
                scales[i] = from.scales[tokens.rows[i]];
            } else {
                fetch_token(rows, i, from, tokens.rows[i]);
            }
        }
        copy_commit();
    }

    /* The other gather has started since. */
    __device__ __forceinline__ void finish() const
    {
        if constexpr (FP8)
            if (lane_index() % ROW_LANES == 0)
                ((float4 *)rows.scales)[lane_index() / ROW_LANES] = {scales[0], scales[1], scales[2], scales[3]};
        copy_wait<1>();
        __syncwarp();
    }
};

DEVICE void dot_keys(float (&scores)[2][4], const head_rows<MMA_DEPTH> &queries, const head_rows<MMA_DEPTH> &keys)
{
    dot_rows(scores, queries, 0, keys);
}

DEVICE void dot_keys(float (&scores)[2][4], const head_rows<MMA_DEPTH> &queries, const code_square &keys)
{
    dot_codes(scores, queries, keys);
    scale_columns(scores, keys, MMA_DEPTH);
}

DEVICE void add_values(running_softmax &softmax, float (&weights)[2][4], const head_rows<MMA_DEPTH> &values)
{
    uint4 rounded[] = {as_left(weights, 0)};
    combine_rows(softmax.out, rounded, values);
}

DEVICE void add_values(running_softmax &softmax, float (&weights)[2][4], const code_square &values)
{
    scale_columns(weights, values, MMA_DEPTH);
    combine_codes(softmax.out, as_left(weights, 0), values);
}

/* A row of the step, and a KV head. */
struct task {
    int row, position, tokens;
    int kv_head;
    const int32_t *list;
};

DEVICE task task_of(const sparse &a, const run &r, int row, int kv_head)
{
    return {r.first_row + row, r.position + row, sight_tokens(&a.indexer.shape, a.sight_of(r, row)), kv_head,
            a.list_of(r, row)};
}

/* The warp takes 16 tokens from `first` on, and again after every `stride`. */
template <typename Page>
DEVICE void attend_list(running_softmax &softmax, shared<Page> &memory, const sparse &a, const task &t, int first,
                        int stride)
{
    constexpr int WARP_HEADS = MMA_DEPTH / WARPS;
    auto listed_at = [&](int at) {
        return at < t.tokens ? ((const uint4 *)(t.list + at))[lane_index() / ROW_LANES] : uint4{};
    };
    gather<Page, false> keys = {memory.warps[warp_index()].keys_values[0]};
    gather<Page, true> values = {memory.warps[warp_index()].keys_values[1]};
    rotation turn = rotation_at(a, t.position);
    head_norm norm = load_norm(a, a.query_norm);
    await_previous_kernel();

    uint4 queries[WARP_HEADS], listed = listed_at(first + stride);
#pragma unroll
    for (int i = 0, head = warp_index(); i < WARP_HEADS; i++, head += WARPS)
        queries[i] = head < a.group() ? load_head(a.query(t.row, t.kv_head * a.group() + head)) : uint4{};
    lane_tokens<Page> tokens(a, t.kv_head, listed_at(first));
    keys.start(tokens, first < t.tokens);
    values.start(tokens, first < t.tokens);
#pragma unroll
    for (int i = 0, head = warp_index(); i < WARP_HEADS; i++, head += WARPS)
        memory.queries.vectors[memory.queries.index(head, lane_index())] =
            head < a.group() ? norm_and_rotate(queries[i], norm, turn) : uint4{};
    __syncthreads();

    for (int at = first; at < t.tokens; at += stride) {
        lane_tokens<Page> next(a, t.kv_head, listed);
        listed = listed_at(at + 2 * stride);
        float scores[2][4] = {};
        keys.finish();
        dot_keys(scores, memory.queries, keys.rows);
        __syncwarp();
        keys.start(next, at + stride < t.tokens);

        uint4 rounded[1];
        mask_scores(scores, t.tokens - 1 - at, 0);
        softmax.weigh(rounded, scores);
        values.finish();
        add_values(softmax, scores, values.rows);
        __syncwarp();
        values.start(next, at + stride < t.tokens);
    }
}

/* One warp. */
DEVICE void write_heads(partial *heads, const running_softmax &softmax)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        partial &own = heads[fragment_row(2 * half)];
        float sum = warp_sum<4>(softmax.sum[half]);
        if (lane_index() % 4 == 0)
            own.largest = softmax.largest[half], own.sum = sum;
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++)
            ((float2 *)own.out)[fragment_column(n, 0) / 2] = {softmax.out[n][2 * half], softmax.out[n][2 * half + 1]};
    }
}

/* Four columns of a head. */
struct quad_softmax {
    float4 out = {};
    float largest = -FLT_MAX, sum = 0;

    __device__ __forceinline__ void add(const partial &more, int quad)
    {
        join(out, largest, sum, more.out[quad], more.largest, more.sum);
    }

    __device__ __forceinline__ void write_gated(const sparse &a, const task &t, int head, int quad) const
    {
        float4 gate = unpack(((const uint2 *)a.gate(t.row, head))[quad]);
        gate = {sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)};
        ((uint2 *)a.output(t.row, head))[quad] = t.tokens ? pack(1 / sum * out * gate) : uint2{};
    }
};

/* blockIdx.x is a tile's row or a decode's span. `partials` is [decodes, query_heads, spans]. */
template <typename Page>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend(const __grid_constant__ sparse a, partial *partials, int spans)
{
    extern __shared__ uint4 bytes[];
    shared<Page> &memory = *(shared<Page> *)bytes;
    admit_next_kernel();
    const run r = a.own_run();
    int row = blockIdx.x / spans, span = blockIdx.x % spans;
    if (row >= r.rows)
        return;

    const task t = task_of(a, r, row, blockIdx.z);
    running_softmax softmax;
    attend_list(softmax, memory, a, t, (span * WARPS + warp_index()) * MMA_DEPTH, spans * WARPS * MMA_DEPTH);
    write_heads(memory.warps[warp_index()].heads, softmax);
    __syncthreads();

#pragma unroll 2
    for (int i = threadIdx.x; i < a.group() * HEAD_QUADS; i += THREADS) {
        int head = t.kv_head * a.group() + i / HEAD_QUADS, quad = i % HEAD_QUADS;
        quad_softmax joined;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            joined.add(memory.warps[warp].heads[i / HEAD_QUADS], quad);
        if (spans == 1) {
            joined.write_gated(a, t, head, quad);
            continue;
        }
        partial &own = partials[(blockIdx.y * a.query_heads + head) * spans + span];
        own.out[quad] = joined.out;
        if (quad == 0)
            own.largest = joined.largest, own.sum = joined.sum;
    }
}

/* A block for each query head of each decode. Neighbouring lanes share out the spans. */
static __global__ void __launch_bounds__(MERGE_TEAMS *HEAD_QUADS)
    merge(const __grid_constant__ sparse a, const partial *partials, int spans)
{
    admit_next_kernel();
    const task t = task_of(a, a.own_run(), 0, 0);
    int head = blockIdx.x, quad = threadIdx.x / MERGE_TEAMS, team = threadIdx.x % MERGE_TEAMS;
    await_previous_kernel();

    quad_softmax joined;
#pragma unroll 4
    for (int span = team; span < spans; span += MERGE_TEAMS)
        joined.add(partials[(blockIdx.y * a.query_heads + head) * spans + span], quad);
#pragma unroll
    for (int distance = 1; distance < MERGE_TEAMS; distance *= 2) {
        auto other = [&](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); };
        float4 out = {other(joined.out.x), other(joined.out.y), other(joined.out.z), other(joined.out.w)};
        float largest = other(joined.largest), sum = other(joined.sum);
        join(joined.out, joined.largest, joined.sum, out, largest, sum);
    }
    if (team == 0)
        joined.write_gated(a, t, head, quad);
}

static int resident_blocks(const struct device *device)
{
    return device->properties.multiProcessorCount * BLOCKS_PER_SM;
}

size_t sparse_partials_bytes(const struct device *device)
{
    return sizeof(partial) * resident_blocks(device) * MAX_QUERY_GROUP;
}

void sparse_attend(struct device *device, const sparse &a, int runs, void *partials)
{
    int room = a.step.decodes ? resident_blocks(device) / (runs * a.kv_heads) : 1;
    int spans = max(min(room, divide_up(a.list_stride, WARPS * MMA_DEPTH)), 1);
    bool fp8 = a.step.kv_format == KV_FP8;
    launch(device, "sparse attention", fp8 ? attend<fp8_page> : attend<kv_page>,
           {dim3(a.run_rows() * spans, runs, a.kv_heads), THREADS,
            fp8 ? sizeof(shared<fp8_page>) : sizeof(shared<kv_page>)},
           a, (partial *)partials, spans);
    if (spans > 1)
        launch(device, "sparse merge", merge, {dim3(a.query_heads, runs), MERGE_TEAMS * HEAD_QUADS}, a,
               (partial *)partials, spans);
}

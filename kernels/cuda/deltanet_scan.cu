/* DeltaNet prefill, the part that carries the state from tile to tile. deltanet_prefill.cuh has the maths.
 *
 * The value columns of a head never mix, so a block takes 64 of them through a whole sequence, 16 a warp. It computes
 * the transposes of the formulas: then S^T stays in its FP32 accumulators, and every result is already laid out as the
 * next product's left operand. It is bound by the latency of one tile after another.
 *
 * The kernel is written once, over two ways to fetch a tile and multiply by it. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int THREADS = SCAN_COLUMNS / MMA_DEPTH * WARP, HEAD_BLOCKS = HEAD / SCAN_COLUMNS;
constexpr int TOKEN_GROUPS = TILE_ROWS / 8;

struct __align__(PIECE_BYTES) stage
{
    tile_keys keys;
    value_columns values;
    tile_mixing mixing;
};

struct sources {
    const tile_keys *keys;
    const value_columns *values;
    const tile_mixing *mixing;
};

/* A product is complete when it returns. A second stage would not fit in 99 KiB. */
struct portable {
    static constexpr int STAGES = 1;

    __device__ void fetch(stage *to, sources from, int)
    {
        copy_object_async<THREADS>(&to->keys, from.keys, threadIdx.x);
        copy_object_async<THREADS>(&to->values, from.values, threadIdx.x);
        copy_object_async<THREADS>(&to->mixing, from.mixing, threadIdx.x);
        copy_commit();
    }

    __device__ void await_tile(int)
    {
        copy_wait<0>();
        __syncthreads();
    }

    /* c = left * b^T, plus c if `accumulate` */
    template <int COLUMNS>
    DEVICE void dot(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[COLUMNS / MMA_DEPTH],
                    const swizzled<TILE_ROWS, COLUMNS> &b, bool accumulate)
    {
        if (!accumulate)
            memset(c, 0, sizeof c);
#pragma unroll
        for (int depth = 0; depth < COLUMNS / MMA_DEPTH; depth++)
#pragma unroll
            for (int square = 0; square < TILE_SQUARES; square++)
                multiply(c, square, left[depth], b.right_transposed(square, depth));
    }

    /* c = left * b */
    DEVICE void transform(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[TILE_SQUARES],
                          const swizzled<TILE_ROWS, TILE_ROWS, half> &b)
    {
        memset(c, 0, sizeof c);
        combine_rows(c, left, b);
    }

    /* c += left * b */
    DEVICE void combine(float (&c)[HEAD / 8][4], const uint4 (&left)[TILE_SQUARES], const swizzled<TILE_ROWS, HEAD> &b)
    {
        combine_rows(c, left, b);
    }

    /* Waits for c, after which LATER more products were started. */
    template <int LATER, int N>
    DEVICE void complete(float (&)[N][4])
    {
    }
};

/* The copy engine fetches tiles ahead, and wgmma multiplies while the warps go on. */
struct hopper {
    static constexpr int STAGES = 3;
    uint64_t *filled;

    __device__ hopper()
    {
        __shared__ uint64_t barriers[STAGES];
        filled = barriers;
        if (threadIdx.x < STAGES)
            barrier_init(&filled[threadIdx.x], 1);
        fence_async_proxy();
        __syncthreads();
    }

    __device__ void fetch(stage *to, sources from, int number)
    {
        if (uniform(warp_index()) || !elect_one_lane())
            return;
        uint64_t *barrier = &filled[number % STAGES];
        barrier_expect(barrier, sizeof *from.keys + sizeof *from.values + sizeof *from.mixing);
        copy_bulk(&to->keys, from.keys, sizeof *from.keys, barrier);
        copy_bulk(&to->values, from.values, sizeof *from.values, barrier);
        copy_bulk(&to->mixing, from.mixing, sizeof *from.mixing, barrier);
    }

    __device__ void await_tile(int number)
    {
        barrier_wait(&filled[number % STAGES], number / STAGES);
    }

    template <int DEPTHS, int N, typename Product>
    DEVICE void start(float (&c)[N][4], Product product)
    {
        wgmma_pin(c);
        wgmma_begin();
#pragma unroll
        for (int depth = 0; depth < DEPTHS; depth++)
            product(depth);
        wgmma_commit();
    }

    template <int COLUMNS>
    DEVICE void dot(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[COLUMNS / MMA_DEPTH],
                    const swizzled<TILE_ROWS, COLUMNS> &b, bool accumulate)
    {
        start<COLUMNS / MMA_DEPTH>(
            c, [&](int depth) { wgmma_dot(c, left[depth], b.operand() + b.index(0, 2 * depth), accumulate || depth); });
    }

    DEVICE void transform(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[TILE_SQUARES],
                          const swizzled<TILE_ROWS, TILE_ROWS, half> &b)
    {
        start<TILE_SQUARES>(c, [&](int depth) {
            wgmma_combine_half(c, left[depth], b.operand() + b.index(MMA_DEPTH * depth, 0), depth);
        });
    }

    DEVICE void combine(float (&c)[HEAD / 8][4], const uint4 (&left)[TILE_SQUARES], const swizzled<TILE_ROWS, HEAD> &b)
    {
        start<TILE_SQUARES>(
            c, [&](int depth) { wgmma_combine(c, left[depth], b.operand() + b.index(MMA_DEPTH * depth, 0)); });
    }

    template <int LATER, int N>
    DEVICE void complete(float (&c)[N][4])
    {
        wgmma_wait<LATER>();
        wgmma_pin(c);
    }
};

/* The warp's 16 value columns. */
struct columns {
    int head, first;
};

DEVICE void scale_tokens(float (&x)[TOKEN_GROUPS][4], const float *factors)
{
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++) {
        float2 factor = *(const float2 *)&factors[fragment_column(group, 0)];
        x[group][0] *= factor.x, x[group][1] *= factor.y, x[group][2] *= factor.x, x[group][3] *= factor.y;
    }
}

/* x = V^T - x */
DEVICE void subtract_from_values(float (&x)[TOKEN_GROUPS][4], const value_columns &values)
{
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++) {
        float v[8];
        unpack(v, values.left_transposed(square, warp_index()));
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[2 * square + i / 4][i % 4] = v[i] - x[2 * square + i / 4][i % 4];
    }
}

DEVICE void store_outputs(tile_values &to, columns c, const float (&out)[TOKEN_GROUPS][4])
{
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++)
        to.outputs[c.first / MMA_DEPTH][square][lane_index()] = as_left(out, square);
}

/* Calls `visit` with each element of the warp's S^T and its place in a stored state. */
template <typename Visit>
DEVICE void visit_state(float (&state)[HEAD / 8][4], float *stored, columns c, Visit visit)
{
    stored += fragment_column(0, 0) * HEAD + c.first + fragment_row(0);
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            visit(state[n][i], stored[(8 * n + i % 2) * HEAD + i / 2 * 8]);
}

DEVICE void save_state(float (&state)[HEAD / 8][4], const deltanet &d, int snapshot, columns c)
{
    bool finite = true;
    visit_state(state, d.saved_state(snapshot, c.head), c, [&](float &held, float &stored) {
        stored = held;
        finite &= isfinite(held);
    });
    d.report_saved(snapshot, finite);
}

/* `deliver` gets O^T while the new state is still being computed. */
template <typename Path, typename Deliver>
DEVICE void scan_tile(float (&state)[HEAD / 8][4], const stage &in, Deliver deliver)
{
    float error[TOKEN_GROUPS][4], update[TOKEN_GROUPS][4], out[TOKEN_GROUPS][4];
    uint4 entering[HEAD / MMA_DEPTH], errors[TILE_SQUARES], updates[TILE_SQUARES], decayed_updates[TILE_SQUARES];
    round_to_left(entering, state);
    Path::dot(error, entering, in.keys.key, false);
    float decay = in.mixing.from_start[TILE_ROWS - 1];
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++)
        state[i / 4][i % 4] *= decay;

    Path::template complete<0>(error);
    Path::dot(out, entering, in.keys.query, false);
    scale_tokens(error, in.mixing.from_start);
    subtract_from_values(error, in.values);
    round_to_left<half>(errors, error);
    Path::transform(update, errors, in.mixing.solution);
    Path::template complete<1>(out);
    scale_tokens(out, in.mixing.from_start);

    Path::template complete<0>(update);
    round_to_left(updates, update);
    Path::dot(out, updates, in.mixing.scores, true);
    scale_tokens(update, in.mixing.to_end);
    round_to_left(decayed_updates, update);
    Path::combine(state, decayed_updates, in.keys.key);
    Path::template complete<1>(out);
    deliver(out);
    Path::template complete<0>(state);
}

template <typename Path>
static __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ deltanet d, prepared tiles)
{
    extern __shared__ stage stages[];
    Path path;
    const segment &s = d.step.segments[d.step.decodes + blockIdx.y];
    int head = blockIdx.x / HEAD_BLOCKS, part = blockIdx.x % HEAD_BLOCKS, key_head = head / d.ratio();
    int first = uniform(s.first_tile), count = uniform(s.tiles);
    columns c = {head, part * SCAN_COLUMNS + warp_index() * MMA_DEPTH};
    auto fetch = [&](int number) {
        int keys = (first + number) * d.key_heads + key_head, values = (first + number) * d.value_heads + head;
        if (number < count)
            path.fetch(&stages[number % Path::STAGES],
                       {&tiles.keys[keys], &tiles.values[values].parts[part], &tiles.mixing[values]}, number);
    };

    float state[HEAD / 8][4] = {};
    if (s.position)
        visit_state(state, d.state(s.slot, head), c, [](float &held, float &stored) { held = stored; });
    await_previous_kernel();
    for (int number = 0; number < Path::STAGES; number++)
        fetch(number);
    for (int number = 0; number < count; number++) {
        path.await_tile(number);
        const stage &in = stages[number % Path::STAGES];
        int snapshot = in.mixing.snapshot;
        tile_values &values = tiles.values[(first + number) * d.value_heads + head];
        scan_tile<Path>(state, in, [&](const auto &out) { store_outputs(values, c, out); });
        __syncthreads();
        fetch(number + Path::STAGES);
        if (snapshot != NO_SNAPSHOT)
            save_state(state, d, snapshot, c);
    }
    admit_next_kernel();
    visit_state(state, d.state(s.slot, head), c, [](float &held, float &stored) { stored = held; });
}

void deltanet_scan(struct device *device, const deltanet &d, prepared tiles)
{
    dim3 grid(d.value_heads * HEAD_BLOCKS, d.step.segment_count - d.step.decodes);
    size_t bytes = (device->hopper.deltanet ? hopper::STAGES : portable::STAGES) * sizeof(stage);
    launch(device, "deltanet scan", device->hopper.deltanet ? scan<hopper> : scan<portable>, {grid, THREADS, bytes}, d,
           tiles);
}

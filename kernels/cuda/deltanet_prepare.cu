/* DeltaNet prefill: all that needs no state, for many tiles at once. deltanet_prefill.cuh has the maths.
 *
 * A group of four warps keeps to one head of Q and K, and takes turns at the tiles with that head's other groups. It
 * convolves a tile, and solves for T and P of its value heads, 16 rows a warp. A block holds as many groups as fill an
 * SM, so that the other SMs stay free for the scan.
 *
 * Each warp inverts its own square of the diagonal by forward substitution in FP32; a series in powers of the matrix
 * would overflow. Then it gets the rest of its 16 columns of T by forward substitution over squares, on the tensor
 * cores. */
#include "kernels/cuda/deltanet_convolve.cuh"

constexpr int WARPS = TILE_SQUARES, SM_GROUPS = 4;
constexpr int SQUARE = MMA_DEPTH;

struct workbench {
    tile_mixing mixing;
    /* Below the diagonal, the matrix to invert. On it, the transposes of those squares' inverses. */
    swizzled<TILE_ROWS, TILE_ROWS, half> system;
    float diagonal[TILE_SQUARES][SQUARE][SQUARE + 4]; /* [square, column, row], padded against bank conflicts */
};

/* Of one value head. */
struct strengths {
    float log_decay[TILE_ROWS], beta[TILE_ROWS];
};

/* Of one group. */
struct __align__(CACHE_LINE_BYTES) shared
{
    union {
        tile_keys keys;
        workbench bench;
    };
    strengths heads[WARPS];
    conv_taps<HEAD> query_taps, key_taps;
};

DEVICE int group_warp()
{
    return warp_index() % WARPS;
}

DEVICE void sync_group()
{
    sync_named(1 + threadIdx.x / GROUP_THREADS, GROUP_THREADS);
}

/* A warp's 16 rows of K K^T and Q K^T, up to the diagonal. */
struct overlaps {
    float key_key[2 * TILE_SQUARES][4], query_key[2 * TILE_SQUARES][4];
};

DEVICE void multiply_keys(overlaps &o, const tile_keys &keys)
{
    int down = uniform(group_warp());
#pragma unroll
    for (int depth = 0; depth < HEAD / MMA_DEPTH; depth++) {
        uint4 key = keys.key.left(down, depth), query = keys.query.left(down, depth);
#pragma unroll
        for (int across = 0; across < TILE_SQUARES; across++)
            if (across <= down) {
                uint4 earlier_keys = keys.key.right_transposed(across, depth);
                multiply(o.key_key, across, key, earlier_keys);
                multiply(o.query_key, across, query, earlier_keys);
            }
    }
}

/* One warp, two rows a lane. A row past the tile's end has beta 0 and no decay, and so changes nothing. */
DEVICE void accumulate_decay(strengths &to, const deltanet &d, const tile &t, int head)
{
    int first = 2 * lane_index();
    float2 inputs[2];
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        inputs[i] = d.strength_inputs(t.first_row + min(first + i, t.rows - 1), head);
    float rate = d.decay_rate[head], bias = d.dt_bias[head];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        to.beta[first + i] = first + i < t.rows ? sigmoid(inputs[i].x) : 0;
        steps[i] = first + i < t.rows ? rate * softplus(inputs[i].y + bias) : 0;
    }
    float sum = warp_running_sum(steps[0] + steps[1]), before = __shfl_up_sync(ALL_LANES, sum, 1);
    to.log_decay[first] = (lane_index() ? before : 0) + steps[0];
    to.log_decay[first + 1] = sum;
}

/* This warp's 16 rows of P, and of the matrix to invert. */
DEVICE void apply_decay(workbench &bench, const overlaps &o, const strengths &head)
{
    int down = uniform(group_warp());
#pragma unroll
    for (int across = 0; across < TILE_SQUARES; across++) {
        if (across > down) {
            bench.mixing.scores.set_square(down, across, {});
            continue;
        }
        float scores[2][4], system[2][4];
#pragma unroll
        for (int n = 0; n < 2; n++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = SQUARE * down + fragment_row(i), column = SQUARE * across + fragment_column(n, i);
                /* Mask before exp(): above the diagonal the difference is positive and overflows. */
                float decay = fast_exp(column <= row ? head.log_decay[row] - head.log_decay[column] : -INFINITY);
                scores[n][i] = o.query_key[2 * across + n][i] * decay;
                system[n][i] = o.key_key[2 * across + n][i] * (decay * head.beta[row]);
            }
        bench.mixing.scores.set_square(down, across, as_left(scores, 0));
        if (across < down)
            bench.system.set_square(down, across, as_left<half>(system, 0));
        else
#pragma unroll
            for (int i = 0; i < 8; i++)
                bench.diagonal[down][fragment_column(i / 4, i % 4)][fragment_row(i % 4)] = system[i / 4][i % 4];
    }
}

/* Lanes l and l + 16 both find column l of the inverse, and store half of it each, as a row. */
DEVICE void invert_diagonal(workbench &bench, const strengths &head)
{
    int square = group_warp(), column = lane_index() % SQUARE, part = lane_index() / SQUARE;
    float t[SQUARE];
#pragma unroll
    for (int row = 0; row < SQUARE; row++)
        t[row] = row == column;
#pragma unroll
    for (int known = 0; known < SQUARE; known++)
#pragma unroll
        for (int row = known + 1; row < SQUARE; row++)
            t[row] -= bench.diagonal[square][known][row] * t[known];

    float inverse[VECTOR], weighted[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        inverse[i] = part ? t[VECTOR + i] : t[i];
        weighted[i] = inverse[i] * head.beta[SQUARE * square + column];
    }
    int index = bench.system.index(SQUARE * square + column, 2 * square + part);
    bench.system.vectors[index] = pack<half>(inverse);
    bench.mixing.solution.vectors[index] = pack<half>(weighted);
}

/* Square (j, i) of T^T is -(the sum over m < i of its square (j, m) times A[i, m]^T), times the inverse of A[i, i]^T.
 */
DEVICE void substitute_squares(workbench &bench)
{
    int j = group_warp();
    uint4 known[TILE_SQUARES] = {};
#pragma unroll
    for (int i = 0; i < TILE_SQUARES; i++) {
        if (i == j) {
            known[i] = bench.mixing.solution.left(j, j);
            continue;
        }
        if (i > j) {
            float sum[2][4] = {}, solved[2][4] = {};
#pragma unroll
            for (int m = 0; m < i; m++)
                multiply<half>(sum, 0, known[m], bench.system.right_transposed(i, m));
#pragma unroll
            for (int n = 0; n < 8; n++)
                sum[n / 4][n % 4] *= -1;
            multiply<half>(solved, 0, as_left<half>(sum, 0), bench.system.right(i, i));
            known[i] = as_left<half>(solved, 0);
        }
        bench.mixing.solution.set_square(j, i, known[i]);
    }
}

DEVICE void solve(tile_mixing *to, workbench &bench, const overlaps &o, const strengths &head, const tile &t)
{
    if (int row = group_thread(); row < TILE_ROWS) {
        bench.mixing.from_start[row] = expf(head.log_decay[row]);
        bench.mixing.to_end[row] = expf(head.log_decay[TILE_ROWS - 1] - head.log_decay[row]);
    }
    if (group_thread() == 0)
        bench.mixing.snapshot = t.snapshot;
    apply_decay(bench, o, head);
    __syncwarp();
    invert_diagonal(bench, head);
    sync_group();
    substitute_squares(bench);
    sync_group();
    for (int i = group_thread(); i < sizeof *to / sizeof(uint4); i += GROUP_THREADS)
        ((uint4 *)to)[i] = ((const uint4 *)&bench.mixing)[i];
}

/* A head's row of Q or K is two lines of the cache. */
DEVICE void prefetch_head(const deltanet &d, const tile &t, int channel)
{
    if (int row = group_thread() / 2; row < t.rows)
        prefetch_to_l2(d.input(t.first_row + row) + channel + group_thread() % 2 * HEAD / 2);
}

DEVICE void prefetch_tile(const deltanet &d, const tile &t, int key_head)
{
    prefetch_head(d, t, d.query_channel(key_head));
    prefetch_head(d, t, d.key_channel(key_head));
}

DEVICE run<HEAD> convolve_head(const deltanet &d, const tile &t, const conv_taps<HEAD> &taps, int channel, float length)
{
    const segment &s = d.step.segments[t.segment];
    save_window<HEAD>(d, s, t, channel);
    window<HEAD> in;
    in.load(d, s, t, channel);
    return convolve(in, taps, t, length);
}

DEVICE void prepare_keys(tile_keys &to, shared &memory, const deltanet &d, const tile &t, int key_head)
{
    run<HEAD> query = convolve_head(d, t, memory.query_taps, d.query_channel(key_head), QUERY_SCALE);
    query.store(to.query);
    query.store(memory.keys.query);
    run<HEAD> key = convolve_head(d, t, memory.key_taps, d.key_channel(key_head), 1);
    key.store(to.key);
    key.store(memory.keys.key);
}

DEVICE void prepare_mixing(tile_mixing *to, shared &memory, const deltanet &d, const tile &t, int key_head)
{
    overlaps o = {};
    multiply_keys(o, memory.keys);
    for (int i = 0, ratio = d.ratio(), head = key_head * ratio; i < ratio; i++, head++) {
        if (i % WARPS == 0 && i + group_warp() < ratio)
            accumulate_decay(memory.heads[group_warp()], d, t, head + group_warp());
        sync_group();
        solve(&to[head], memory.bench, o, memory.heads[i % WARPS], t);
    }
}

/* A key head has `turns` groups. */
static __global__ void __launch_bounds__(SM_GROUPS *GROUP_THREADS, 1)
    prepare(const __grid_constant__ deltanet d, prepared tiles, int turns)
{
    extern __shared__ shared groups[];
    shared &memory = groups[uniform(threadIdx.x / GROUP_THREADS)];
    int group = uniform((blockIdx.x * blockDim.x + threadIdx.x) / GROUP_THREADS), key_head = group % d.key_heads;
    int count = d.step.tile_count, first = group < turns * d.key_heads ? group / d.key_heads : count;
    memory.query_taps.load(d, d.query_channel(key_head));
    memory.key_taps.load(d, d.key_channel(key_head));
    await_previous_kernel();
    if (first < count)
        prefetch_tile(d, d.step.tiles[first], key_head);
    for (int index = first + group_thread() * turns; index < count; index += GROUP_THREADS * turns)
        tiles.ready[index * d.key_heads + key_head] = 0;
    __threadfence();
    __syncthreads();
    admit_next_kernel();

    for (int index = first; index < count; index += turns) {
        const tile t = d.step.tiles[index];
        prepare_keys(tiles.keys[index * d.key_heads + key_head], memory, d, t, key_head);
        if (index + turns < count)
            prefetch_tile(d, d.step.tiles[index + turns], key_head);
        sync_group();
        prepare_mixing(&tiles.mixing[index * d.value_heads], memory, d, t, key_head);
        sync_group();
        if (group_thread() == 0)
            raise_flag(&tiles.ready[index * d.key_heads + key_head]);
    }
}

/* On Hopper its blocks come in pairs, as the scan's do, or an SM might be left without a partner. */
void deltanet_prepare(struct device *device, const deltanet &d, prepared tiles, int sms)
{
    int turns = min(max(sms * SM_GROUPS / d.key_heads, 1), d.step.tile_count), groups = turns * d.key_heads;
    int most = min(device->shared_limit / (int)sizeof(shared), SM_GROUPS);
    int block_groups = min(max(divide_up(groups, sms), 1), most), cluster = device->hopper.deltanet ? 2 : 1;
    int blocks = divide_up(groups, block_groups * cluster) * cluster;
    launch(device, "deltanet prepare", prepare,
           {dim3(blocks), block_groups * GROUP_THREADS, block_groups * sizeof(shared), cluster}, d, tiles, turns);
}

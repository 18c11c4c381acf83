/* DeltaNet prefill: all that needs no state, for every tile at once. deltanet_prefill.cuh has the maths.
 *
 * Some blocks only convolve a head of V. The others convolve a head of Q and K, and solve for T and P of its value
 * heads, 16 rows a warp. Side by side on an SM, the first kind keeps the memory busy while the second computes.
 *
 * Each warp inverts its own square of the diagonal by forward substitution in FP32; a series in powers of the matrix
 * would overflow. Then it gets the rest of its 16 columns of T by forward substitution over squares, on the tensor
 * cores. */
#include "kernels/cuda/deltanet_convolve.cuh"

constexpr int WARPS = TILE_SQUARES, THREADS = WARPS * WARP;
constexpr int SQUARE = MMA_DEPTH;
static_assert(THREADS == CONVOLVE_THREADS);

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

struct shared {
    union {
        tile_keys keys;
        workbench bench;
    };
    strengths heads[WARPS];
};

/* A warp's 16 rows of K K^T and Q K^T, up to the diagonal. */
struct overlaps {
    float key_key[2 * TILE_SQUARES][4], query_key[2 * TILE_SQUARES][4];
};

DEVICE void multiply_keys(overlaps &o, const tile_keys &keys)
{
    int down = uniform(warp_index());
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
    int down = uniform(warp_index());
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
    int square = warp_index(), column = lane_index() % SQUARE, part = lane_index() / SQUARE;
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
    int j = warp_index();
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
    if (int row = threadIdx.x; row < TILE_ROWS) {
        bench.mixing.from_start[row] = expf(head.log_decay[row]);
        bench.mixing.to_end[row] = expf(head.log_decay[TILE_ROWS - 1] - head.log_decay[row]);
    }
    if (threadIdx.x == 0)
        bench.mixing.snapshot = t.snapshot;
    apply_decay(bench, o, head);
    __syncwarp();
    invert_diagonal(bench, head);
    __syncthreads();
    substitute_squares(bench);
    __syncthreads();
    for (int i = threadIdx.x; i < sizeof *to / sizeof(uint4); i += THREADS)
        ((uint4 *)to)[i] = ((const uint4 *)&bench.mixing)[i];
}

DEVICE void prepare_values(tile_values &to, const deltanet &d, const tile &t, int head)
{
    convolve(d, t, d.value_channel(head), NO_NORM, [&](int row, int place, uint4 vector) {
        value_columns &part = to.parts[place / value_columns::ROW_VECTORS];
        part.vectors[part.index(row, place % value_columns::ROW_VECTORS)] = vector;
    });
}

DEVICE void prepare_keys(tile_keys &to, tile_keys &kept, const deltanet &d, const tile &t, int key_head)
{
    if (int row = threadIdx.x / 2; row < t.rows)
        prefetch_to_l2(d.input(t.first_row + row) + d.key_channel(key_head) + threadIdx.x % 2 * HEAD / 2);
    convolve(d, t, d.query_channel(key_head), QUERY_SCALE, [&](int row, int place, uint4 vector) {
        int index = to.query.index(row, place);
        to.query.vectors[index] = kept.query.vectors[index] = vector;
    });
    convolve(d, t, d.key_channel(key_head), 1, [&](int row, int place, uint4 vector) {
        int index = to.key.index(row, place);
        to.key.vectors[index] = kept.key.vectors[index] = vector;
    });
}

/* Of a key head's blocks, the first takes Q and K and the others one head of V each. */
static __global__ void __launch_bounds__(THREADS, 4) prepare(const __grid_constant__ deltanet d, prepared tiles)
{
    __shared__ __align__(CACHE_LINE_BYTES) shared memory;
    int tile_index = last_first(blockIdx.z, gridDim.z), key_head = blockIdx.y, ratio = gridDim.x - 1;
    int first_head = key_head * ratio;
    const tile t = d.step.tiles[tile_index];
    await_previous_kernel();
    if (blockIdx.x) {
        int head = first_head + blockIdx.x - 1;
        prepare_values(tiles.values[tile_index * d.value_heads + head], d, t, head);
        return;
    }

    prepare_keys(tiles.keys[tile_index * d.key_heads + key_head], memory.keys, d, t, key_head);
    __syncthreads();
    overlaps o = {};
    multiply_keys(o, memory.keys);
    for (int i = 0, head = first_head; i < ratio; i++, head++) {
        if (i % WARPS == 0 && i + warp_index() < ratio)
            accumulate_decay(memory.heads[warp_index()], d, t, head + warp_index());
        __syncthreads();
        solve(&tiles.mixing[tile_index * d.value_heads + head], memory.bench, o, memory.heads[i % WARPS], t);
    }
}

void deltanet_prepare(struct device *device, const deltanet &d, prepared tiles)
{
    dim3 grid(1 + d.value_heads / d.key_heads, d.key_heads, d.step.tile_count);
    launch(device, "deltanet prepare", prepare, {grid, THREADS}, d, tiles);
}

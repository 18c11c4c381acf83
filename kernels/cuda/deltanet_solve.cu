/* DeltaNet prefill: each tile's T and P, which need no state. deltanet_prefill.cuh has the maths.
 *
 * A block takes one tile of one value head, 16 rows a warp. Each warp inverts its own square of the diagonal by forward
 * substitution in FP32; a series in powers of the matrix would overflow. Then it gets the rest of its 16 columns of T
 * by forward substitution over squares, on the tensor cores. It is bound by memory. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int THREADS = TILE_SQUARES * WARP;
constexpr int SQUARE = MMA_DEPTH;

struct workbench {
    tile_mixing mixing;
    /* Below the diagonal, the matrix to invert. On it, the transposes of those squares' inverses. */
    swizzled<TILE_ROWS, TILE_ROWS, half> system;
    float diagonal[TILE_SQUARES][SQUARE][SQUARE + 4]; /* [square, column, row], padded against bank conflicts */
};

struct shared {
    union {
        tile_keys keys;
        workbench bench;
    };
    float log_decay[TILE_ROWS], beta[TILE_ROWS];
};

/* One warp, two rows a lane. A row past the tile's end has beta 0 and no decay, and so changes nothing. */
DEVICE void accumulate_decay(shared &memory, const deltanet &d, const tile &t, int head)
{
    int first = 2 * lane_index();
    float2 strengths[2];
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        strengths[i] = d.strength_inputs(t.first_row + min(first + i, t.rows - 1), head);
    float rate = d.decay_rate[head], bias = d.dt_bias[head];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        memory.beta[first + i] = first + i < t.rows ? sigmoid(strengths[i].x) : 0;
        steps[i] = first + i < t.rows ? rate * softplus(strengths[i].y + bias) : 0;
    }
    float sum = warp_running_sum(steps[0] + steps[1]), before = __shfl_up_sync(ALL_LANES, sum, 1);
    memory.log_decay[first] = (lane_index() ? before : 0) + steps[0];
    memory.log_decay[first + 1] = sum;
}

/* This warp's 16 rows of P, and of the matrix to invert. */
DEVICE void apply_decay(shared &memory, float (&key_key)[8][4], float (&query_key)[8][4])
{
    workbench &bench = memory.bench;
    int down = warp_index();
#pragma unroll
    for (int across = 0; across < TILE_SQUARES; across++) {
        if (across > down) {
            bench.mixing.scores.set_square(down, across, {});
            continue;
        }
#pragma unroll
        for (int n = 2 * across; n < 2 * across + 2; n++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = SQUARE * down + fragment_row(i), column = fragment_column(n, i);
                /* Mask before exp(): above the diagonal the difference is positive and overflows. */
                float decay = fast_exp(column <= row ? memory.log_decay[row] - memory.log_decay[column] : -INFINITY);
                query_key[n][i] *= decay;
                key_key[n][i] *= decay * memory.beta[row];
            }
        bench.mixing.scores.set_square(down, across, as_left(query_key, across));
        if (across < down)
            bench.system.set_square(down, across, as_left<half>(key_key, across));
        else
#pragma unroll
            for (int i = 0; i < 8; i++)
                bench.diagonal[down][fragment_column(i / 4, i % 4)][fragment_row(i % 4)] =
                    key_key[2 * across + i / 4][i % 4];
    }
}

/* Lanes l and l + 16 both find column l of the inverse, and store half of it each, as a row. */
DEVICE void invert_diagonal(shared &memory)
{
    workbench &bench = memory.bench;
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
        weighted[i] = inverse[i] * memory.beta[SQUARE * square + column];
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

static __global__ void __launch_bounds__(THREADS, 5) solve(const __grid_constant__ deltanet d, prepared tiles)
{
    __shared__ __align__(CACHE_LINE_BYTES) shared memory;
    int tile_index = last_first(blockIdx.y, gridDim.y), head = blockIdx.x;
    const tile t = d.step.tiles[tile_index];
    await_previous_kernel();
    copy_object_async<THREADS>(&memory.keys, &tiles.keys[tile_index * d.key_heads + head / d.ratio()], threadIdx.x);
    copy_commit();
    if (warp_index() == 0)
        accumulate_decay(memory, d, t, head);
    copy_wait<0>();
    __syncthreads();

    float key_key[8][4] = {}, query_key[8][4] = {};
    dot_rows(key_key, memory.keys.key, warp_index(), memory.keys.key);
    dot_rows(query_key, memory.keys.query, warp_index(), memory.keys.key);
    __syncthreads();

    tile_mixing &mixing = memory.bench.mixing;
    if (int row = threadIdx.x; row < TILE_ROWS) {
        mixing.from_start[row] = expf(memory.log_decay[row]);
        mixing.to_end[row] = expf(memory.log_decay[TILE_ROWS - 1] - memory.log_decay[row]);
    }
    if (threadIdx.x == 0)
        mixing.rows = t;
    apply_decay(memory, key_key, query_key);
    __syncwarp();
    invert_diagonal(memory);
    __syncthreads();
    substitute_squares(memory.bench);
    __syncthreads();
    for (int i = threadIdx.x; i < sizeof mixing / sizeof(uint4); i += THREADS)
        ((uint4 *)&tiles.mixing[tile_index * d.value_heads + head])[i] = ((const uint4 *)&mixing)[i];
}

void deltanet_solve(struct device *device, const deltanet &d, prepared tiles)
{
    launch(device, "deltanet solve", solve, {dim3(d.value_heads, d.step.tile_count), THREADS}, d, tiles);
}

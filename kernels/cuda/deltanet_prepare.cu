/* DeltaNet prefill, the part that needs no state: the convolution, the L2 norms, and each tile's T and P.
 *
 * A block of four warps takes one tile of one key head. It computes K K^T and Q K^T once, 16 rows a warp, and then goes
 * through the value heads that share them: two warps solve for T in FP32 while the other two convolve V. It is bound by
 * memory: it reads the projection once and writes as much again. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int THREADS = 128, HEAD_LANES = HEAD / VECTOR;
constexpr int RUN = 8;                       /* rows that a thread convolves at once */
constexpr int SYSTEM_STRIDE = TILE_ROWS + 4; /* free of bank conflicts for a fragment's transposed stores */

struct shared {
    union {
        tile_keys keys;
        float system[TILE_ROWS][SYSTEM_STRIDE]; /* [column, row] of the matrix to invert, less its diagonal */
    };
    tile_mixing mixing;
    float log_decay[TILE_ROWS], beta[TILE_ROWS];
};

/* The tile's place in its sequence. */
struct window {
    tile rows;
    int slot, segment_row, segment_position;
};

/* Eight channels before the convolution. Row -1 of a tile is in the tile before it, or in the slot, or zero. */
DEVICE uint4 load_input(const deltanet &d, const window &w, int tile_row, int channel)
{
    int row = w.rows.first_row + tile_row, position = w.segment_position + row - w.segment_row;
    if (tile_row >= w.rows.rows || position < 0)
        return {};
    return *(const uint4 *)((row >= w.segment_row ? d.input(row) : d.conv_row(w.slot, position)) + channel);
}

/* Hands `use` this thread's eight channels of a head, for each of RUN rows. Rows past the tile's end are zero. */
template <typename Use>
DEVICE void convolve(const deltanet &d, const window &w, int first_row, int first_channel, Use use)
{
    int channel = first_channel + threadIdx.x % HEAD_LANES * VECTOR;
    uint4 inputs[RUN + CONV_WIDTH - 1];
#pragma unroll
    for (int i = 0; i < RUN + CONV_WIDTH - 1; i++)
        inputs[i] = load_input(d, w, first_row + i - (CONV_WIDTH - 1), channel);
    float4 taps[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        taps[i] = __ldg((const float4 *)d.conv + channel + i);

#pragma unroll
    for (int row = 0; row < RUN; row++) {
        float x[CONV_WIDTH][VECTOR], y[VECTOR];
#pragma unroll
        for (int tap = 0; tap < CONV_WIDTH; tap++)
            unpack(x[tap], inputs[row + tap]);
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            y[i] = silu(dot(taps[i], {x[0][i], x[1][i], x[2][i], x[3][i]}));
        use(first_row + row, y);
    }
}

DEVICE void convolve_keys(tile_keys *near, tile_keys *far, const deltanet &d, const window &w, int key_head)
{
#pragma unroll 1
    for (int is_key = 0; is_key < 2; is_key++) {
        head_tile *to_shared = is_key ? &near->key : &near->query, *to_global = is_key ? &far->key : &far->query;
        int channel = is_key ? d.key_channel(key_head) : d.query_channel(key_head);
        convolve(d, w, threadIdx.x / HEAD_LANES * RUN, channel, [&](int row, float(&y)[VECTOR]) {
            float scale = rsqrtf(warp_sum<HEAD_LANES>(sum_of_squares(y)) + L2_EPSILON) * (is_key ? 1 : QUERY_SCALE);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                y[i] *= scale;
            int index = head_tile::index(row, threadIdx.x % HEAD_LANES);
            to_global->vectors[index] = to_shared->vectors[index] = row < w.rows.rows ? pack(y) : uint4{};
        });
    }
}

/* Two warps. */
DEVICE void convolve_values(const deltanet &d, const window &w, int head)
{
    constexpr int ROWS_AT_ONCE = 2 * WARP / HEAD_LANES * RUN;
#pragma unroll 1
    for (int first = threadIdx.x % (2 * WARP) / HEAD_LANES * RUN; first < w.rows.rows; first += ROWS_AT_ONCE)
        convolve(d, w, first, d.value_channel(head), [&](int row, float(&y)[VECTOR]) {
            if (row < w.rows.rows)
                ((uint4 *)d.output(w.rows.first_row + row, head))[threadIdx.x % HEAD_LANES] = pack(y);
        });
}

/* One warp, two rows a lane. A row past the tile's end has beta 0 and no decay, and so changes nothing. */
DEVICE void accumulate_decay(shared &memory, const deltanet &d, const window &w, int head)
{
    int first = 2 * lane_index();
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        bool inside = first + i < w.rows.rows;
        float2 strength = inside ? d.strength_inputs(w.rows.first_row + first + i, head) : float2{};
        memory.beta[first + i] = inside ? sigmoid(strength.x) : 0;
        steps[i] = inside ? d.decay_rate[head] * softplus(strength.y + d.dt_bias[head]) : 0;
    }

    float sum = warp_running_sum(steps[0] + steps[1]);
    float before = __shfl_up_sync(ALL_LANES, sum, 1), whole = __shfl_sync(ALL_LANES, sum, WARP - 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float log_decay = i ? sum : (lane_index() ? before : 0) + steps[0];
        memory.log_decay[first + i] = log_decay;
        memory.mixing.from_start[first + i] = expf(log_decay);
        memory.mixing.to_end[first + i] = expf(whole - log_decay);
    }
}

/* This warp's 16 rows of P, and of the system that gives T. */
DEVICE void apply_decay(shared &memory, const float (&key_key)[8][4], const float (&query_key)[8][4])
{
    int down = warp_index();
#pragma unroll
    for (int across = 0; across < TILE_SQUARES; across++) {
        if (across > down)
            break;
        float scores[2][4];
#pragma unroll
        for (int n = 2 * across; n < 2 * across + 2; n++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = MMA_DEPTH * down + fragment_row(i), column = fragment_column(n, i);
                /* Mask before exp(): above the diagonal the difference is positive and overflows. */
                float decay = fast_exp(column <= row ? memory.log_decay[row] - memory.log_decay[column] : -INFINITY);
                scores[n % 2][i] = query_key[n][i] * decay;
                memory.system[column][row] = memory.beta[row] * key_key[n][i] * decay;
            }
        uint4 left = as_left(scores, 0);
        memory.mixing.scores.square(down, across)[lane_index()] = {left.x, left.z, left.y, left.w};
    }
}

DEVICE bf16 &element(triangle &matrix, int row, int column)
{
    uint4 *lane = matrix.square(row / 16, column / 16) + row % 8 * 4 + column % 8 / 2;
    return ((bf16 *)lane)[row % 16 / 8 * 4 + column % 16 / 8 * 2 + column % 2];
}

/* Forward substitution, a column of T to each of 64 threads. A series in powers of the matrix would overflow. */
DEVICE void solve(shared &memory)
{
    int column = threadIdx.x;
    float t[TILE_ROWS];
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++)
        t[row] = row == column ? memory.beta[column] : 0;

#pragma unroll
    for (int known = 0; known < TILE_ROWS; known++) {
#pragma unroll
        for (int first = (known + 1) / 4 * 4; first < TILE_ROWS; first += 4) {
            float4 four = *(const float4 *)&memory.system[known][first];
            float factors[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (first + i > known)
                    t[first + i] -= factors[i] * t[known];
        }
        if (column / 16 <= known / 16) {
            bf16 rounded = (bf16)t[known];
            element(memory.mixing.solve, known, column) = rounded;
            element(memory.mixing.solve_rest, known, column) = (bf16)(t[known] - (float)rounded);
        }
    }
}

/* The tile's blocks share out the window that follows its last row. */
DEVICE void save_window(const deltanet &d, const window &w)
{
    int row_vectors = d.channels() / VECTOR;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < (CONV_WIDTH - 1) * row_vectors; i += gridDim.x * THREADS) {
        int row = i / row_vectors, channel = i % row_vectors * VECTOR;
        d.save_conv(w.rows.snapshot, row, channel, load_input(d, w, w.rows.rows - (CONV_WIDTH - 1) + row, channel));
    }
}

static __global__ void __launch_bounds__(THREADS, 3) prepare(const __grid_constant__ deltanet d, prepared to)
{
    extern __shared__ uint4 bytes[];
    shared &memory = *(shared *)bytes;
    admit_next_kernel();
    int tile_index = blockIdx.y, key_head = blockIdx.x;
    const tile t = d.step.tiles[tile_index];
    const segment &s = d.step.segments[t.segment];
    window w = {t, s.slot, s.first_row, s.position};
    await_previous_kernel();

    if (d.step.snapshots.count && t.snapshot != NO_SNAPSHOT)
        save_window(d, w);
    convolve_keys(&memory.keys, &to.keys[tile_index * d.key_heads + key_head], d, w, key_head);
    __syncthreads();
    float key_key[8][4] = {}, query_key[8][4] = {};
    dot_rows(key_key, memory.keys.key, warp_index(), memory.keys.key);
    dot_rows(query_key, memory.keys.query, warp_index(), memory.keys.key);

    for (int head = key_head * d.ratio(); head < (key_head + 1) * d.ratio(); head++) {
        if (warp_index() == 0)
            accumulate_decay(memory, d, w, head);
        __syncthreads();
        apply_decay(memory, key_key, query_key);
        __syncthreads();
        if (threadIdx.x < TILE_ROWS)
            solve(memory);
        else
            convolve_values(d, w, head);
        __syncthreads();
        for (int i = threadIdx.x; i < sizeof(tile_mixing) / sizeof(uint4); i += THREADS)
            ((uint4 *)&to.mixing[tile_index * d.value_heads + head])[i] = ((const uint4 *)&memory.mixing)[i];
        __syncthreads();
    }
}

void deltanet_prepare(struct device *device, const deltanet &d, prepared to)
{
    launch(device, "deltanet prepare", prepare, {dim3(d.key_heads, d.step.tile_count), THREADS, sizeof(shared)}, d, to);
}

/* DeltaNet prefill, the part that carries the state from tile to tile. deltanet_prefill.cuh has the maths.
 *
 * The value columns of a head never mix, so each warp takes 16 of them through a whole sequence, and talks to no other.
 * It computes the transposes of the formulas: then S^T stays in its FP32 accumulators, and every result is already laid
 * out as the next product's left operand. A block is four warps that share each tile's operands. It is bound by the
 * latency of one tile after another. */
#include "kernels/cuda/deltanet_prefill.cuh"

#ifndef T_SCAN_WARPS
#define T_SCAN_WARPS 4
#endif
constexpr int WARPS = T_SCAN_WARPS, THREADS = WARPS * WARP;
constexpr int HEAD_BLOCKS = HEAD / (WARPS * MMA_DEPTH);
constexpr int TOKEN_GROUPS = TILE_ROWS / 8;

struct stage {
    tile_keys keys;
    tile_mixing mixing;
};

/* The warp's columns of a tile's rows of V or O: [group of 8 tokens][8 columns], each an 8 x 8 matrix. */
struct value_rows {
    uint32_t pairs[TOKEN_GROUPS][2];
};

struct columns {
    int head, first;
};

DEVICE uint32_t *value_pair(const deltanet &d, const tile &t, columns c, int group, int half)
{
    return (uint32_t *)(d.output(t.first_row + 8 * group + fragment_row(0), c.head) + c.first +
                        fragment_column(half, 0));
}

DEVICE value_rows load_values(const deltanet &d, const tile &t, columns c)
{
    value_rows v;
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++)
#pragma unroll
        for (int half = 0; half < 2; half++)
            v.pairs[group][half] = 8 * group + fragment_row(0) < t.rows ? *value_pair(d, t, c, group, half) : 0;
    return v;
}

DEVICE void store_outputs(const deltanet &d, const tile &t, columns c, const float (&out)[TOKEN_GROUPS][4])
{
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t pair = transpose_matrix(pack(out[group][2 * half], out[group][2 * half + 1]));
            if (8 * group + fragment_row(0) < t.rows)
                *value_pair(d, t, c, group, half) = pair;
        }
}

DEVICE void scale_tokens(float (&x)[TOKEN_GROUPS][4], const float *factors)
{
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++) {
        float2 factor = *(const float2 *)&factors[fragment_column(group, 0)];
        x[group][0] *= factor.x, x[group][1] *= factor.y, x[group][2] *= factor.x, x[group][3] *= factor.y;
    }
}

/* x = V^T - x */
DEVICE void subtract_from_values(float (&x)[TOKEN_GROUPS][4], const value_rows &v)
{
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float2 value = unpack(transpose_matrix(v.pairs[group][half]));
            x[group][2 * half] = value.x - x[group][2 * half];
            x[group][2 * half + 1] = value.y - x[group][2 * half + 1];
        }
}

DEVICE void round_tokens(uint4 (&left)[TILE_SQUARES], const float (&x)[TOKEN_GROUPS][4])
{
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++)
        left[square] = as_left(x, square);
}

/* c += left * matrix^T */
DEVICE void multiply_triangle(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[TILE_SQUARES], triangle &matrix)
{
#pragma unroll
    for (int across = 0; across < TILE_SQUARES; across++)
#pragma unroll
        for (int down = across; down < TILE_SQUARES; down++)
            multiply(c, down, left[across], matrix.square(down, across)[lane_index()]);
}

DEVICE void scan_tile(float (&state)[HEAD / 8][4], float (&out)[TOKEN_GROUPS][4], stage &in, const value_rows &values)
{
    float error[TOKEN_GROUPS][4] = {}, update[TOKEN_GROUPS][4] = {};
#pragma unroll
    for (int depth = 0; depth < HEAD / MMA_DEPTH; depth++) {
        uint4 left = as_left(state, depth);
#pragma unroll
        for (int square = 0; square < TILE_SQUARES; square++) {
            multiply(error, square, left, in.keys.key.right_transposed(square, depth));
            multiply(out, square, left, in.keys.query.right_transposed(square, depth));
        }
    }

    uint4 left[TILE_SQUARES];
    scale_tokens(error, in.mixing.from_start);
    subtract_from_values(error, values);
    round_tokens(left, error);
    multiply_triangle(update, left, in.mixing.solve);
    multiply_triangle(update, left, in.mixing.solve_rest);

    round_tokens(left, update);
    scale_tokens(out, in.mixing.from_start);
    multiply_triangle(out, left, in.mixing.scores);

    scale_tokens(update, in.mixing.to_end);
    round_tokens(left, update);
    float decay = in.mixing.from_start[TILE_ROWS - 1];
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            state[n][i] *= decay;
    combine_rows(state, left, in.keys.key);
}

/* Calls `visit` with each element of the warp's S^T and its place in a stored state. */
template <typename Visit>
DEVICE void visit_state(float (&state)[HEAD / 8][4], float *stored, columns c, Visit visit)
{
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            visit(state[n][i], stored[fragment_column(n, i) * HEAD + c.first + fragment_row(i)]);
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

static __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ deltanet d, prepared from)
{
    extern __shared__ uint4 bytes[];
    stage *stages = (stage *)bytes;
    const segment &s = d.step.segments[d.step.decodes + blockIdx.y];
    columns c = {(int)blockIdx.x / HEAD_BLOCKS, ((int)blockIdx.x % HEAD_BLOCKS * WARPS + warp_index()) * MMA_DEPTH};
    int first = s.first_tile, end = first + s.tiles, key_head = c.head / d.ratio();
    auto fetch = [&](int index) {
        stage *to = &stages[index % 2];
        copy_object_async<THREADS>(&to->keys, &from.keys[index * d.key_heads + key_head], threadIdx.x);
        copy_object_async<THREADS>(&to->mixing, &from.mixing[index * d.value_heads + c.head], threadIdx.x);
        copy_commit();
    };

    float state[HEAD / 8][4] = {};
    if (s.position)
        visit_state(state, d.state(s.slot, c.head), c, [](float &held, float &stored) { held = stored; });
    tile next = d.step.tiles[first], after_next = d.step.tiles[min(first + 1, end - 1)];
    await_previous_kernel();
    fetch(first);
    value_rows next_values = load_values(d, next, c);

    for (int index = first; index < end; index++) {
        tile current = next;
        value_rows values = next_values;
        copy_wait<0>();
        __syncthreads();
        if (index + 1 < end) {
            fetch(index + 1);
            next = after_next;
            next_values = load_values(d, next, c);
            after_next = d.step.tiles[min(index + 2, end - 1)];
        }
        float out[TOKEN_GROUPS][4] = {};
        scan_tile(state, out, stages[index % 2], values);
        store_outputs(d, current, c, out);
        if (d.step.snapshots.count && current.snapshot != NO_SNAPSHOT)
            save_state(state, d, current.snapshot, c);
    }
    admit_next_kernel();
    visit_state(state, d.state(s.slot, c.head), c, [](float &held, float &stored) { stored = held; });
}

void deltanet_scan(struct device *device, const deltanet &d, prepared from)
{
    dim3 grid(d.value_heads * HEAD_BLOCKS, d.step.segment_count - d.step.decodes);
    launch(device, "deltanet scan", scan, {grid, THREADS, 2 * sizeof(stage)}, d, from);
}

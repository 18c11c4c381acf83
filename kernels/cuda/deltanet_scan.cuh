/* DeltaNet prefill, the part that carries the state from tile to tile: what its two kernels share. deltanet_prefill.cuh
 * has the maths.
 *
 * The value columns of a head never mix, so a block takes 64 of them through a whole sequence, 16 a warp. It computes
 * the transposes of the formulas: then S^T stays in its FP32 accumulators, and every result is already laid out as the
 * next product's left operand. It is bound by the latency of one tile after another. */
#pragma once

#include "kernels/cuda/deltanet_gate.cuh"

constexpr int SCAN_COLUMNS = GROUP_THREADS / WARP * MMA_DEPTH, HEAD_BLOCKS = HEAD / SCAN_COLUMNS;
constexpr int TOKEN_GROUPS = TILE_ROWS / 8;

typedef swizzled<TILE_ROWS, SCAN_COLUMNS> value_columns;
typedef run<SCAN_COLUMNS> value_run;
typedef window<SCAN_COLUMNS> value_window;

struct __align__(PIECE_BYTES) stage
{
    tile_keys keys;
    value_columns values;
    tile_mixing mixing;
};

/* A block's work: some columns of one head, through one segment. */
struct track {
    const deltanet &d;
    prepared tiles;
    segment s;
    int head, key_head, first_column;

    __device__ track(const deltanet &d, prepared tiles)
        : d(d), tiles(tiles), s(d.step.segments[d.step.decodes + blockIdx.y]), head(blockIdx.x / HEAD_BLOCKS),
          key_head(head / d.ratio()), first_column(blockIdx.x % HEAD_BLOCKS * SCAN_COLUMNS)
    {
    }

    static dim3 grid(const deltanet &d)
    {
        return dim3(d.value_heads * HEAD_BLOCKS, d.step.segment_count - d.step.decodes);
    }

    __device__ tile tile_at(int number) const
    {
        return d.step.tiles[s.first_tile + number];
    }

    __device__ const tile_keys *keys(int number) const
    {
        return &tiles.keys[(s.first_tile + number) * d.key_heads + key_head];
    }

    __device__ const tile_mixing *mixing(int number) const
    {
        return &tiles.mixing[(s.first_tile + number) * d.value_heads + head];
    }

    __device__ int channel() const
    {
        return d.value_channel(head) + first_column;
    }

    /* A row of the block's columns is one line of the cache. */
    __device__ void prefetch(const tile &t, int first_channel) const
    {
        if (int row = group_thread(); row < t.rows)
            prefetch_to_l2(d.input(t.first_row + row) + first_channel);
    }

    __device__ value_window load_values(const tile &t) const
    {
        save_window<SCAN_COLUMNS>(d, s, t, channel());
        value_window in;
        in.load(d, s, t, channel());
        return in;
    }

    __device__ void store_outputs(const tile &t, const value_run &out) const
    {
        out.store(d.output(t.first_row, head) + first_column, d.value_heads * HEAD, t);
    }
};

/* One factor for each token of the thread's share of a transposed tile. */
struct token_factors {
    float2 pairs[TOKEN_GROUPS];

    __device__ explicit token_factors(const float *factors)
    {
#pragma unroll
        for (int group = 0; group < TOKEN_GROUPS; group++)
            pairs[group] = *(const float2 *)&factors[fragment_column(group, 0)];
    }

    __device__ void scale(float (&x)[TOKEN_GROUPS][4]) const
    {
#pragma unroll
        for (int i = 0; i < 4 * TOKEN_GROUPS; i++)
            x[i / 4][i % 4] *= i % 2 ? pairs[i / 4].y : pairs[i / 4].x;
    }
};

/* x = V^T - x */
DEVICE void subtract_from_values(float (&x)[TOKEN_GROUPS][4], const uint4 (&values)[TILE_SQUARES])
{
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++) {
        float v[8];
        unpack(v, values[square]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[2 * square + i / 4][i % 4] = v[i] - x[2 * square + i / 4][i % 4];
    }
}

/* Leaves O in the place of V. Reads of the stage come early, so that they pass while a product runs. */
template <typename Path>
DEVICE void scan_tile(float (&state)[HEAD / 8][4], stage &in)
{
    float error[TOKEN_GROUPS][4], update[TOKEN_GROUPS][4], out[TOKEN_GROUPS][4];
    uint4 entering[HEAD / MMA_DEPTH], errors[TILE_SQUARES], updates[TILE_SQUARES], decayed_updates[TILE_SQUARES];
    round_to_left(entering, state);
    Path::dot(error, entering, in.keys.key, false);
    float decay = in.mixing.from_start[TILE_ROWS - 1];
    const token_factors from_start(in.mixing.from_start);
    uint4 values[TILE_SQUARES];
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++)
        values[square] = in.values.left_transposed(square, warp_index());
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++)
        state[i / 4][i % 4] *= decay;

    Path::template complete<0>(error);
    Path::dot(out, entering, in.keys.query, false);
    from_start.scale(error);
    subtract_from_values(error, values);
    round_to_left<half>(errors, error);
    Path::transform(update, errors, in.mixing.solution);
    const token_factors to_end(in.mixing.to_end);
    Path::template complete<1>(out);
    from_start.scale(out);

    Path::template complete<0>(update);
    round_to_left(updates, update);
    Path::dot(out, updates, in.mixing.scores, true);
    to_end.scale(update);
    round_to_left(decayed_updates, update);
    Path::combine(state, decayed_updates, in.keys.key);
    Path::template complete<1>(out);
#pragma unroll
    for (int square = 0; square < TILE_SQUARES; square++)
        Path::set_transposed(in.values, square, as_left(out, square));
    Path::template complete<0>(state);
}

/* Calls `visit` with each element of the warp's S^T and its place in a stored state. */
template <typename Visit>
DEVICE void visit_state(float (&state)[HEAD / 8][4], float *stored, const track &k, Visit visit)
{
    stored += fragment_column(0, 0) * HEAD + k.first_column + warp_index() * MMA_DEPTH + fragment_row(0);
#pragma unroll
    for (int n = 0; n < HEAD / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            visit(state[n][i], stored[(8 * n + i % 2) * HEAD + i / 2 * 8]);
}

DEVICE void enter_slot(float (&state)[HEAD / 8][4], const track &k)
{
    memset(state, 0, sizeof state);
    if (k.s.position)
        visit_state(state, k.d.state(k.s.slot, k.head), k, [](float &held, float &stored) { held = stored; });
}

DEVICE void save_state(float (&state)[HEAD / 8][4], const track &k, int snapshot)
{
    bool finite = true;
    visit_state(state, k.d.saved_state(snapshot, k.head), k, [&](float &held, float &stored) {
        stored = held;
        finite &= isfinite(held);
    });
    k.d.report_saved(snapshot, finite);
}

/* Only after the last tile, since the convolutions read the rows that these replace. Several heads read one query and
 * key; the first of them keeps those. */
DEVICE void keep_conv_rows(const track &k)
{
    const deltanet &d = k.d;
    int back = 1 + value_run::number();
    if (back > min(EARLIER_ROWS, k.s.rows))
        return;
    const bf16 *from = d.input(k.s.first_row + k.s.rows - back) + k.first_column + value_run::column();
    bf16 *to = d.conv_row(k.s.slot, k.s.position + k.s.rows - back) + k.first_column + value_run::column();
    auto keep = [&](int channel) { *(uint4 *)(to + channel) = *(const uint4 *)(from + channel); };
    keep(d.value_channel(k.head));
    if (k.head == k.key_head * d.ratio()) {
        keep(d.query_channel(k.key_head));
        keep(d.key_channel(k.key_head));
    }
}

DEVICE void leave_slot(float (&state)[HEAD / 8][4], const track &k)
{
    visit_state(state, k.d.state(k.s.slot, k.head), k, [](float &held, float &stored) { stored = held; });
    keep_conv_rows(k);
}

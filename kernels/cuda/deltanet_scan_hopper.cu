/* DeltaNet prefill's scan on Hopper: see deltanet_scan.cuh.
 *
 * One group of four warps does nothing but multiply. Each stage of shared memory has a group of its own that tends it,
 * and so sees every third tile: it has the copy engine fetch what was prepared, convolves V, and later takes O out,
 * norms it and gates it. So neither V nor O passes through device memory. The two blocks of a head are a cluster, and
 * send each other their halves of the norm's sums.
 *
 * It starts beside `prepare` and waits for each tile's flag. That kernel never waits for this one, and all its blocks
 * have started first, so they cannot hold each other up. By then they have also waited for the projection. */
#include "kernels/cuda/deltanet_scan.cuh"

constexpr int STAGES = 3, THREADS = (1 + STAGES) * GROUP_THREADS;
constexpr int SCAN_REGISTERS = 224, TEND_REGISTERS = 96;
constexpr int RUNS = TILE_ROWS / value_run::ROWS;
static_assert(HEAD_BLOCKS == 2);

/* The other block's sums of squares of a tile's rows. */
struct letter {
    __align__(16) float squares[RUNS][value_run::ROWS];
    uint64_t arrived;
};

struct shared {
    stage stages[STAGES];
    letter letters[2 * STAGES]; /* A group may get its next before it has read this one, but not the one after. */
    conv_taps<SCAN_COLUMNS> taps;
    __align__(16) float norm[SCAN_COLUMNS];
    uint64_t filled[STAGES], scanned[STAGES];
};

/* wgmma multiplies while the warps go on. */
struct hopper {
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

    DEVICE void set_transposed(value_columns &to, int down, uint4 square)
    {
        to.set_square_transposed(down, warp_index(), square);
    }
};

DEVICE void scan_tiles(shared &memory, const track &k)
{
    float state[HEAD / 8][4];
    enter_slot(state, k);
    for (int number = 0, count = uniform(k.s.tiles); number < count; number++) {
        stage &in = memory.stages[number % STAGES];
        barrier_wait(&memory.filled[number % STAGES], number / STAGES);
        int snapshot = in.mixing.snapshot;
        scan_tile<hopper>(state, in);
        barrier_arrive(&memory.scanned[number % STAGES]);
        if (snapshot != NO_SNAPSHOT)
            save_state(state, k, snapshot);
    }
    admit_next_kernel();
    await_previous_kernel();
    leave_slot(state, k);
}

DEVICE bool leads_group()
{
    return uniform(group_thread() / WARP) == 0 && elect_one_lane();
}

DEVICE void fill(stage &to, uint64_t *filled, const track &k, int number, const value_run &values)
{
    if (leads_group()) {
        barrier_expect(filled, sizeof to.keys + sizeof to.mixing);
        copy_bulk(&to.keys, k.keys(number), sizeof to.keys, filled);
        copy_bulk(&to.mixing, k.mixing(number), sizeof to.mixing, filled);
    }
    values.store(to.values);
    barrier_arrive(filled);
}

/* The gate is computed while the sums travel. */
DEVICE value_run finish(shared &memory, const deltanet &d, int number, const value_run &raw, const value_run &gates)
{
    letter &box = memory.letters[number % (2 * STAGES)];
    outputs<SCAN_COLUMNS> out(raw);
    if (leads_group())
        barrier_expect(&box.arrived, sizeof box.squares);
    if (raw.column() == 0)
        send_in_cluster(box.squares[raw.number()], out.squares, &box.arrived, 1 - blockIdx.x % HEAD_BLOCKS);
    out.gate(d, gates);
    barrier_wait(&box.arrived, number / (2 * STAGES));
#pragma unroll
    for (int row = 0; row < out.ROWS; row++)
        out.squares[row] += box.squares[raw.number()][row];
    return out.normed(d, memory.norm);
}

/* V, once the rest of the tile has been prepared too. */
DEVICE value_run make_values(shared &memory, const track &k, int number, const tile &t)
{
    value_window in = k.load_values(t);
    if (uniform(group_thread() / WARP) == 0)
        await_flag(&k.tiles.ready[(k.s.first_tile + number) * k.d.key_heads + k.key_head]);
    return convolve(in, memory.taps, t, NO_NORM);
}

/* A thread puts V where it has just taken O from, so the group needs no barrier of its own. */
DEVICE void tend_stage(shared &memory, const track &k, int index)
{
    int count = uniform(k.s.tiles);
    if (index >= count)
        return;
    auto tile_at = [&](int number) { return k.tile_at(min(number, count - 1)); };
    stage &own = memory.stages[index];
    tile now = tile_at(index), next = tile_at(index + STAGES);
    fill(own, &memory.filled[index], k, index, make_values(memory, k, index, now));
    for (int number = index; number < count; number += STAGES) {
        const tile later = tile_at(number + 2 * STAGES);
        bool more = number + STAGES < count;
        k.prefetch(now, k.d.channels() + k.head * HEAD + k.first_column);
        value_run values, gates, out;
        if (more)
            values = make_values(memory, k, number + STAGES, next);
        gates.load(k.d.gate_input(now.first_row, k.head) + k.first_column, k.d.in_stride, now);
        k.prefetch(later, k.channel());
        barrier_wait(&memory.scanned[index], number / STAGES);
        out.load(own.values);
        if (more)
            fill(own, &memory.filled[index], k, number + STAGES, values);
        k.store_outputs(now, finish(memory, k.d, number, out, gates));
        now = next;
        next = later;
    }
}

static __global__ void __launch_bounds__(THREADS, 1) scan(const __grid_constant__ deltanet d, prepared tiles)
{
    extern __shared__ shared dynamic[];
    shared &memory = dynamic[0];
    if (threadIdx.x < SCAN_COLUMNS) {
        const track k(d, tiles);
        memory.taps.load(d, k.channel());
        memory.norm[threadIdx.x] = d.norm[k.first_column + threadIdx.x];
    }
    if (threadIdx.x < STAGES) {
        barrier_init(&memory.filled[threadIdx.x], GROUP_THREADS + 1);
        barrier_init(&memory.scanned[threadIdx.x], GROUP_THREADS);
        barrier_init(&memory.letters[threadIdx.x].arrived, 1);
        barrier_init(&memory.letters[STAGES + threadIdx.x].arrived, 1);
        fence_async_proxy();
    }
    __syncwarp();
    sync_cluster();

    if (int group = uniform(threadIdx.x / GROUP_THREADS); group == 0) {
        registers_claim<SCAN_REGISTERS>();
        scan_tiles(memory, track(d, tiles));
    } else {
        registers_give_up<TEND_REGISTERS>();
        tend_stage(memory, track(d, tiles), group - 1);
    }
}

/* With half of the card, `prepare` keeps up with the scan. With less, it is better run first. */
void deltanet_scan_hopper(struct device *device, const deltanet &d, prepared tiles)
{
    dim3 grid = track::grid(d);
    int sms = HEAD_BLOCKS * device->clusters[HEAD_BLOCKS], blocks = grid.x * grid.y;
    deltanet_prepare(device, d, tiles, 2 * blocks <= sms ? sms - blocks : sms);
    launch(device, "deltanet scan", scan, {grid, THREADS, sizeof(shared), HEAD_BLOCKS}, d, tiles);
}

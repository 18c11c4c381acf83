/* The hashed n-gram embedding, which runs once in a step. The lookup reads the host's memory across the bus, all of a
 * row's heads at once, and is bound by that latency; the rest are single passes bound by memory. */
#include "kernels/cuda/streams.cuh"
#include "kernels/ngram.h"

constexpr int THREADS = 256;
static_assert(RECORD_UNIT_BYTES == sizeof(uint4));

/* The ops' arguments, with the batch by value. */
struct ngrams : ngram_args {
    struct batch step;

    ngrams(const ngram_args *args) : ngram_args(*args), step(*args->batch)
    {
    }

    __host__ __device__ int width() const
    {
        return in.count * in.hidden;
    }

    /* A thread for each unit of `count` records. */
    launch_shape over_records(int count) const
    {
        return {dim3(count, divide_up(record_bytes(this) / RECORD_UNIT_BYTES, THREADS)), THREADS};
    }
};

DEVICE size_t own_byte()
{
    return (blockIdx.y * THREADS + threadIdx.x) * RECORD_UNIT_BYTES;
}

/* A block a head of a place. */
static __global__ void __launch_bounds__(THREADS) look_up(const __grid_constant__ ngrams n)
{
    admit_next_kernel();
    await_previous_kernel();
    row_place place = row_place_at(&n.step, n.turns, blockIdx.x);
    if (place.row == NO_ROW)
        return;
    const uint8_t *row = place.live ? table_row(&n.table, ngram_row(&n, &n.step, place, blockIdx.y)) : NULL;
    bf16 *out = (bf16 *)n.embedded + ((size_t)place.row * gridDim.y + blockIdx.y) * n.table.columns;
    for (int column = threadIdx.x; column < n.table.columns; column += blockDim.x)
        out[column] = bf16(row ? table_value(&n.table, row, column) : 0.0F);
}

/* A block a stream of a row. It adds the gated value to the stream, and leaves its norm in the row's record. */
static __global__ void __launch_bounds__(MAX_STREAM_THREADS) gate_streams(const __grid_constant__ ngrams n)
{
    enum { PRODUCTS, KEY_SQUARES, QUERY_SQUARES, VALUE_SQUARES };
    admit_next_kernel();
    await_previous_kernel();
    size_t row = blockIdx.x;
    int column = threadIdx.x * VECTOR, at = blockIdx.y * n.in.hidden + min(column, n.in.hidden - VECTOR);
    bool held = column < n.in.hidden;
    const bf16 *projected = (const bf16 *)n.projected + row * n.stride;
    float x[VECTOR], key[VECTOR], value[VECTOR], weight[VECTOR];
    load_stream(x, n.in, row, blockIdx.y, column);
    unpack(key, held ? *(const uint4 *)(projected + at) : uint4{});
    unpack(value, held ? *(const uint4 *)(projected + n.width() + column) : uint4{});

    float sums[] = {0, sum_of_squares(key), sum_of_squares(x), sum_of_squares(value)};
    load_floats(weight, n.key_norm + at);
    multiply(key, weight);
    load_floats(weight, n.query_norm + at);
    multiply(key, weight);
    sums[PRODUCTS] = dot(key, x);
    sum_over_block(sums);
    if (!held)
        return;

    float gate = ngram_gate(&n, sums[PRODUCTS], sums[KEY_SQUARES], sums[QUERY_SQUARES]);
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        x[i] += gate * value[i];
    store_floats(n.sum + row * n.width() + at, x);
    load_floats(weight, n.conv_norm + at);
    multiply(value, weight, gate * rsqrtf(gate * gate * sums[VALUE_SQUARES] / n.in.hidden + n.epsilon));
    char *record = record_of_row(&n, row);
    *(uint4 *)((bf16 *)record + at) = pack(value);
    if (at == 0)
        *record_token(&n, record) = n.step.tokens[row];
}

/* This thread's unit, between a snapshot and the records before the segment's row `end`. */
DEVICE void copy_window(const ngrams &n, const segment *s, int end, int snapshot, bool restores)
{
    for (int age = 1; age <= ngram_window(n.hash.longest, n.taps); age++) {
        char *record = record_at(&n, &n.step, s, end - age);
        if (!record)
            break;
        uint4 *own = (uint4 *)(record + own_byte());
        uint4 *saved = (uint4 *)record_in_snapshot(&n, &n.step, snapshot, age, own_byte());
        *(restores ? own : saved) = *(restores ? saved : own);
    }
}

static __global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ ngrams n)
{
    admit_next_kernel();
    await_previous_kernel();
    row_place place = row_place_at(&n.step, n.turns, blockIdx.x);
    if (place.snapshot != NO_SNAPSHOT && own_byte() < record_bytes(&n))
        copy_window(n, place.segment, place.index + 1, place.snapshot, false);
    int channel = own_byte() / sizeof(bf16);
    if (!place.live || channel >= n.width())
        return;

    float sums[VECTOR] = {}, x[VECTOR], *to = n.sum + (size_t)place.row * n.width() + channel;
    for (int tap = 0; tap < n.taps; tap++) {
        char *record = record_at(&n, &n.step, place.segment, place.index - (n.taps - 1 - tap) * n.hash.longest);
        unpack(x, record ? *(const uint4 *)(record + own_byte()) : uint4{});
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            sums[i] += n.conv[(channel + i) * n.taps + tap] * x[i];
    }
    load_floats(x, to);
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        x[i] += silu(sums[i]);
    store_floats(to, x);
}

/* A kernel of its own, since a prefill's first rows read the records that its last ones replace. */
static __global__ void __launch_bounds__(THREADS) keep_records(const __grid_constant__ ngrams n)
{
    admit_next_kernel();
    await_previous_kernel();
    row_place place = row_place_at(&n.step, n.turns, blockIdx.x);
    if (place.live && place.index + NGRAM_RING >= place.segment->rows && own_byte() < record_bytes(&n))
        *(uint4 *)(record_in_ring(&n, place.segment->slot, place.segment->position + place.index) + own_byte()) =
            *(const uint4 *)(record_of_row(&n, place.row) + own_byte());
}

static __global__ void __launch_bounds__(THREADS)
    copy_records(const __grid_constant__ ngrams n, const state_copy *copies, bool restores)
{
    const state_copy copy = copies[blockIdx.x];
    segment next = {};
    next.slot = copy.slot, next.position = copy.position;
    if (own_byte() < record_bytes(&n))
        copy_window(n, &next, 0, copy.snapshot, restores);
}

void cuda_ngram_embed(struct device *device, const struct ngram_args *args)
{
    dim3 grid(row_place_count(args->batch, args->turns), ngram_heads(&args->hash));
    int threads = min(divide_up(args->table.columns, WARP) * WARP, THREADS);
    launch(device, "looking up n-grams", look_up, {grid, threads}, ngrams(args));
}

void cuda_ngram_add(struct device *device, const struct ngram_args *args)
{
    ngrams n(args);
    launch_shape places = n.over_records(row_place_count(args->batch, args->turns));
    launch(device, "gating n-grams", gate_streams, {dim3(n.step.rows, n.in.count), stream_threads(n.in.hidden)}, n);
    launch(device, "convolving n-grams", convolve, places, n);
    launch(device, "keeping n-grams", keep_records, places, n);
}

void cuda_ngram_copy(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                     bool restores)
{
    ngrams n(args);
    launch_alone(device, "copying n-grams", copy_records, n.over_records(count), n, copies, restores);
}

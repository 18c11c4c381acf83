/* Blends residual streams, and norms them for the MTP head. A blend of a few rows goes to streams_few_rows.cu. Any
 * other is two linears among three kernels, each a single pass bound by memory. */
#include "kernels/cuda/streams.cuh"

constexpr int THREADS = 256;

/* A block a stream of a row. */
static __global__ void __launch_bounds__(MAX_STREAM_THREADS) norm_streams(const __grid_constant__ blend b)
{
    admit_next_kernel();
    int row = blockIdx.x, stream = blockIdx.y, column = threadIdx.x * VECTOR;
    float x[VECTOR], weight[VECTOR];
    b.load_norm(weight, stream, column);
    await_previous_kernel();
    b.gather(x, row, stream, column, true);
    float squares[] = {sum_of_squares(x)};
    sum_over_block(squares);
    multiply(x, weight, rsqrtf(squares[0] / b.in.hidden + b.epsilon));
    b.store_normed(row, stream, column, x);
}

/* A block a row. */
static __global__ void __launch_bounds__(THREADS) activate(const __grid_constant__ blend b)
{
    admit_next_kernel();
    await_previous_kernel();
    size_t row = blockIdx.x;
    const float *lowered = b.work.lowered + row * b.work.stride;
    for (int i = threadIdx.x; i < b.rank; i += THREADS)
        ((bf16 *)b.work.activated)[row * b.rank + i] = bf16(silu(lowered[i] / b.in.count));
    if (b.has_gains && threadIdx.x < b.in.count)
        b.gains[row * b.in.count + threadIdx.x] = 2 * sigmoid(lowered[b.rank + threadIdx.x] / b.in.count);
}

/* A thread a vector of the output. */
static __global__ void __launch_bounds__(THREADS) average(const __grid_constant__ blend b)
{
    admit_next_kernel();
    await_previous_kernel();
    int index = blockIdx.x * THREADS + threadIdx.x, row_vectors = b.in.hidden / VECTOR;
    int row = last_first(index / row_vectors, b.rows), vector = index % row_vectors;
    if (row < 0)
        return;
    float sum[VECTOR] = {}, share = 1.0F / b.in.count;
#pragma unroll 4
    for (int stream = 0; stream < b.in.count; stream++) {
        size_t at = ((size_t)row * b.in.count + stream) * row_vectors + vector;
        float mix[VECTOR], normed[VECTOR];
        unpack(mix, __ldcs((const uint4 *)b.work.mixes + at));
        unpack(normed, __ldcs((const uint4 *)b.work.normed + at));
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            sum[i] += share * sigmoid(mix[i]) * normed[i];
    }
    ((uint4 *)b.out)[(size_t)row * row_vectors + vector] = pack(sum);
}

static void project(struct device *device, void *out, int stride, const void *in, int rows, const struct matrix *weight,
                    enum epilogue epilogue)
{
    struct linear_args args = {out, stride, in, rows, {}, weight, epilogue, false, NULL};
    cuda_linear(device, &args);
}

void cuda_blend(struct device *device, const struct blend_args *args)
{
    const struct connection *weights = args->weights;
    int rows = args->rows, hidden = args->in.hidden, rank = weights->up.columns;
    struct blend_space work = blend_space_of(args, FORMAT_BF16);
    blend b = {*args, weights->norm, rank, connection_has_gains(weights), work};
    if (!rows || blend_few_rows(device, b))
        return;
    launch(device, "norming streams", norm_streams, {dim3(rows, args->in.count), stream_threads(hidden)}, b);
    project(device, work.lowered, work.stride, work.normed, rows, &weights->down, EPILOGUE_LOGITS);
    launch(device, "a blend's activation", activate, {dim3(rows), THREADS}, b);
    project(device, work.mixes, b.width(), work.activated, rows, &weights->up, EPILOGUE_NONE);
    launch(device, "averaging streams", average, {dim3(divide_up(rows * (hidden / VECTOR), THREADS)), THREADS}, b);
}

/* The op's arguments, with the batch by value. A thread has the same vector of each of a row's streams. */
struct stream_pairs : stream_pair_args {
    struct batch step;

    __device__ uint4 *vector(const void *rows, size_t row, int stream) const
    {
        return (uint4 *)rows + (row * in.count + stream) * (in.hidden / VECTOR) + threadIdx.x;
    }
};

DEVICE float norm_scale(const stream_pairs &p, int row)
{
    float squares[1] = {};
    for (int stream = 0; stream < p.in.count; stream++) {
        float x[VECTOR];
        load_stream(x, p.in, row, stream, threadIdx.x * VECTOR);
        squares[0] += sum_of_squares(x);
    }
    sum_over_block(squares);
    return rsqrtf(squares[0] / (p.in.count * p.in.hidden) + p.epsilon);
}

DEVICE void pair_stream(const stream_pairs &p, const row_place &place, int stream, float scale)
{
    const segment &s = *place.segment;
    /* The last row's block fetches for the first, since a long prefill's last state may take the place of that one. */
    bool last = place.index == s.rows - 1;
    if (last && p.pairing != PAIR_OWN)
        *p.vector(p.out, s.first_row, stream) =
            s.position ? *p.vector(p.kept, kept_index(s.slot, s.position - 1), stream) : uint4{};
    if (p.pairing == PAIR_KEPT)
        return;

    float x[VECTOR], weight[VECTOR];
    load_stream(x, p.in, place.row, stream, threadIdx.x * VECTOR);
    load_floats(weight, p.norm + stream * p.in.hidden + threadIdx.x * VECTOR);
    multiply(x, weight, scale);
    if (p.pairing == PAIR_OWN || !last)
        *p.vector(p.out, segment_row(&p.step, &s, place.index + (p.pairing != PAIR_OWN)), stream) = pack(x);
    if (p.pairing == PAIR_SHIFTED && (last || s.kind != SEGMENT_PREFILL))
        *p.vector(p.kept, kept_index(s.slot, s.position + place.index), stream) = pack(x);
}

/* A block a place. */
static __global__ void __launch_bounds__(MAX_STREAM_THREADS) pair_streams(const __grid_constant__ stream_pairs p)
{
    admit_next_kernel();
    await_previous_kernel();
    row_place place = row_place_at(&p.step, p.turns, blockIdx.x);
    float scale = place.live && p.pairing != PAIR_KEPT ? norm_scale(p, place.row) : 0;
    if (place.row == NO_ROW || threadIdx.x * VECTOR >= p.in.hidden)
        return;
    for (int stream = 0; stream < p.in.count; stream++) {
        if (place.live)
            pair_stream(p, place, stream, scale);
        else
            *p.vector(p.out, place.row, stream) = {};
    }
}

void cuda_pair_streams(struct device *device, const struct stream_pair_args *args)
{
    launch(device, "pairing streams", pair_streams,
           {dim3(row_place_count(args->batch, args->turns)), stream_threads(args->in.hidden)},
           stream_pairs{*args, *args->batch});
}

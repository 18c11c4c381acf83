/* What the ways of computing `linear` share. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"

/* THREADS threads share a row: number i of a thread's values is group `i * THREADS + thread` of four columns. */
template <int THREADS, int HELD, typename Four>
DEVICE void load_row_share(Four (&share)[HELD], const void *row, int columns)
{
    const Four *from = (const Four *)row + threadIdx.x;
    int left = row ? columns / 4 - (int)threadIdx.x : 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        share[i] = i * THREADS < left ? from[i * THREADS] : Four{};
}

template <int THREADS, int HELD, typename Four, typename Value>
DEVICE void store_row_share(Four *row, int columns, Value value)
{
    Four *to = row + threadIdx.x;
    int left = columns / 4 - (int)threadIdx.x;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (i * THREADS < left)
            to[i * THREADS] = value(i);
}

/* The thread's share of a prologue's x = residual + in. Returns the sum of its squares. */
template <int THREADS, int HELD>
DEVICE float add_residual(float4 (&x)[HELD], const struct residual_norm &norm, const bf16 *in, int row, int columns,
                          bool store_sum)
{
    size_t start = (size_t)row * columns;
    uint2 pending[HELD];
    load_row_share<THREADS>(x, norm.residual ? norm.residual + start : NULL, columns);
    load_row_share<THREADS>(pending, in ? in + start : NULL, columns);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        x[i] = x[i] + unpack(pending[i]);
        squares += dot(x[i], x[i]);
    }
    if (norm.sum && store_sum)
        store_row_share<THREADS, HELD>((float4 *)(norm.sum + start), columns, [&](int i) { return x[i]; });
    return squares;
}

/* A place in a ring of stages in shared memory. */
struct ring_cursor {
    int stage = 0, lap = 0;

    __device__ void advance(int stages)
    {
        if (++stage == stages)
            stage = 0, lap++;
    }
};

/* Keeps a ring's fetches to `window` stages in flight. More would add no bandwidth, only a queue at the memory, in
 * which every load that a kernel is waiting for would stand as well. */
struct ring_pacer {
    int window, stages;
    ring_cursor oldest;

    __device__ void await_room(uint64_t *filled)
    {
        if (window > 0) {
            window--;
            return;
        }
        barrier_wait(&filled[oldest.stage], oldest.lap);
        oldest.advance(stages);
    }
};

struct outputs {
    void *data;
    int stride;
    enum epilogue epilogue;

    __device__ void store(int row, int column, float value) const
    {
        size_t index = (size_t)row * stride + column;
        if (epilogue == EPILOGUE_LOGITS)
            ((float *)data)[index] = value;
        else
            ((bf16 *)data)[index] = (bf16)value;
    }

    /* `pairs` is the height of the matrix's halves. */
    __device__ void store_pair(int row, int pair, int pairs, float top, float bottom) const
    {
        store(row, pair, epilogue == EPILOGUE_SWIGLU ? silu(top) * bottom : top);
        if (epilogue != EPILOGUE_SWIGLU)
            store(row, pairs + pair, bottom);
    }
};

static inline size_t output_bytes(enum epilogue epilogue)
{
    return epilogue == EPILOGUE_LOGITS ? sizeof(float) : sizeof(bf16);
}

/* At least half of an SM's memory. With less, two blocks take the first SM that comes free, and others get none. */
static inline size_t claim_whole_sm(const struct device *device, int bytes)
{
    return max(bytes, min((int)device->properties.sharedMemPerMultiprocessor / 2, device->shared_limit));
}

/* A prologue as a kernel of its own. */
void norm_rows(struct device *device, bf16 *out, const bf16 *in, struct residual_norm norm, int rows, int columns);

/* Whether the few-row kernel can take these rows at all. */
bool few_rows_fit(const struct device *device, const struct linear_args *args);
/* Every block of that kernel repeats the prologue, which beats a kernel of its own only up to this size. Beyond these
 * rows the batch kernel is the faster, too. */
constexpr int FEW_ROWS_WITH_NORM = 2;
constexpr int FEW_ROWS_NORM_COLUMNS = 5120;
void few_rows_linear(struct device *device, const struct linear_args *args);

/* This kernel has no prologue. */
constexpr int BATCH_ROWS = 128;
bool batch_rows_fit(const struct device *device, const struct linear_args *args);
void batch_rows_linear(struct device *device, const struct linear_args *args);

/* Moves the prologue out of `args`, into a kernel of its own. */
void run_prologue(struct device *device, struct linear_args *args, bf16 *normed);
/* By cuBLAS, with no prologue. A SwiGLU's two halves pass through `gate_up`. */
void many_rows_linear(struct device *device, const struct linear_args *args, bf16 *gate_up);
void swiglu_rows(struct device *device, const struct linear_args *args, const bf16 *gate_up);

/* The workspace, in this order. The slab of unpacked weights takes all the rest. */
struct linear_scratch {
    bf16 *normed, *gate_up;
    char *slab;
};

/* A small slab serves any matrix, but slowly. */
size_t quantised_slab_bytes(bool expected);
void quantised_linear(struct device *device, struct linear_args args, struct linear_scratch scratch);

/* On FP8 tensor cores: a matrix of FP8 rows, which BF16 ones may follow. */
bool fp8_linear_fits(const struct device *device, const struct linear_args *args);
/* Of the slab. */
size_t fp8_input_bytes(int rows, int columns);
void fp8_linear(struct device *device, const struct linear_args *args, struct linear_scratch scratch);

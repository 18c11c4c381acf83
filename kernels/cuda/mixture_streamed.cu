/* Experts that have few rows each: bound by reading their weights once.
 *
 * A warp takes a band of 8 pairs straight from memory into registers, as the left operand of mma(), and up to 8 inputs
 * as the right one. A sum's order is free, so each lane loads whole vectors of both.
 *
 * The fewest rows take three kernels and no sort: norm and router, gate and up, and down with the weighted sum. Each
 * block of the last two chooses the experts for itself. So the third can fetch its weights while the second runs. */
#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/mixture.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, REGISTERS = 72;
constexpr int BAND_PAIRS = 8, QUAD = 4;
constexpr int STEP_OCTETS = 4, STEP_COLUMNS = QUAD * STEP_OCTETS * OCTET; /* a row's four lanes share a step */
constexpr int ROUTER_THREADS = 256, ROUTER_ROWS = 2;

/* A lane's share of a step of one row. Quantised, its octets are neighbours; in BF16 the quad's are. */
template <enum format FORMAT>
struct row_step {
    static constexpr bool PLAIN = FORMAT == FORMAT_BF16;
    static constexpr int VECTORS = PLAIN                                                        ? STEP_OCTETS
                                   : quantised_bits(FORMAT) == 8 || quantised_high_bits(FORMAT) ? 2
                                                                                                : 1;
    uint4 vectors[VECTORS]; /* of a run's bytes, or one of each plane */
    run_entry entry;

    DEVICE int column_of(int step, int octet)
    {
        int lane = lane_index() % QUAD;
        return step * STEP_COLUMNS + (PLAIN ? octet * QUAD + lane : lane * STEP_OCTETS + octet) * OCTET;
    }

    /* A quantised step is too small to keep the memory busy, so the quad asks L2 for all of them at once. */
    DEVICE void prefetch(const char *row, int first, int end)
    {
        if constexpr (!PLAIN) {
            const char *start = row + quantised_scale_offset(FORMAT, first);
            const char *stop = row + quantised_blocks_bytes(FORMAT, end);
            start += lane_index() % QUAD * CACHE_LINE_BYTES - (size_t)start % CACHE_LINE_BYTES;
#pragma unroll 1
            for (; start < stop; start += QUAD * CACHE_LINE_BYTES)
                prefetch_to_l2(start);
        }
    }

    /* What lies at `end` or beyond is zero. */
    __device__ void fetch(const char *row, int step, int end)
    {
        int column = column_of(step, 0);
        if constexpr (PLAIN) {
            const uint4 *values = (const uint4 *)((const bf16 *)row + column);
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                vectors[i] = column_of(step, i) < end ? load_with_its_line(values + i * QUAD) : uint4{};
        } else {
            int low = quantised_codes_offset(FORMAT, column);
            int offsets[] = {low, quantised_high_bits(FORMAT) ? quantised_high_offset(FORMAT, column)
                                                              : low + (int)sizeof(uint4)};
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                vectors[i] = column < end ? __ldcs((const uint4 *)(row + offsets[i])) : uint4{};
            entry = column < end ? quantised_run_entry(row, FORMAT, column) : run_entry{};
        }
    }

    /* They lack missing_scale(). */
    __device__ uint4 weights(int octet) const
    {
        const uint32_t *words = (const uint32_t *)vectors;
        if constexpr (PLAIN)
            return vectors[octet];
        else if constexpr (quantised_bits(FORMAT) == 8)
            return scaled_octet<FORMAT>({words[2 * octet], words[2 * octet + 1]}, entry, column_of(0, octet));
        else
            return scaled_octet<FORMAT>({words[octet], words[(VECTORS - 1) * QUAD + octet]}, entry,
                                        column_of(0, octet));
    }
};

/* Lane l gives input l / 4. It gets pair l / 4, the top row and then the bottom one, times inputs 2 * (l % 4) and the
 * next. The warp sums over part `split` of `splits` of the columns. */
template <enum format FORMAT>
DEVICE float4 multiply_rows(const char *top_row, const char *bottom_row, int columns, const bf16 *input, int split,
                            int splits)
{
    typedef row_step<FORMAT> step;
    int steps = divide_up(columns, STEP_COLUMNS * splits), end = min((split + 1) * steps * STEP_COLUMNS, columns);
    float top_factor = missing_scale<FORMAT>(top_row, columns);
    float bottom_factor = missing_scale<FORMAT>(bottom_row, columns);

    step::prefetch(top_row, split * steps * STEP_COLUMNS, end);
    step::prefetch(bottom_row, split * steps * STEP_COLUMNS, end);

    float sums[4] = {};
#pragma unroll 1
    for (int index = split * steps; index * STEP_COLUMNS < end; index++) {
        step tops, bottoms;
        uint4 x[STEP_OCTETS];
        tops.fetch(top_row, index, end);
        bottoms.fetch(bottom_row, index, end);
#pragma unroll
        for (int i = 0; i < STEP_OCTETS; i++)
            x[i] = step::column_of(index, i) < end ? *(const uint4 *)(input + step::column_of(index, i)) : uint4{};
#pragma unroll
        for (int i = 0; i < STEP_OCTETS; i++) {
            uint4 top = tops.weights(i), bottom = bottoms.weights(i);
            mma(sums, {top.x, bottom.x, top.y, bottom.y}, x[i].x, x[i].y);
            mma(sums, {top.z, bottom.z, top.w, bottom.w}, x[i].z, x[i].w);
        }
    }
    return {sums[0] * top_factor, sums[1] * top_factor, sums[2] * bottom_factor, sums[3] * bottom_factor};
}

/* Halves in two formats take a turn each, as both rows. BF16 has kernels of its own, which all that would slow. */
template <bool QUANTISED>
DEVICE float4 multiply_band(const expert_matrix &matrix, int band, const bf16 *input, int split, int splits)
{
    int pair = band * BAND_PAIRS + lane_index() / QUAD;
    if (!QUANTISED)
        return multiply_rows<FORMAT_BF16>(matrix.row(0, pair), matrix.row(1, pair), matrix.columns, input, split,
                                          splits);
    float4 sums = {};
#pragma unroll 1
    for (int half = 0; half <= matrix.is_mixed(); half++) {
        const char *top = matrix.row(half, pair), *bottom = matrix.is_mixed() ? top : matrix.row(1, pair);
        /* Else every format's offsets are worked out before this loop, and spill. */
        int columns = uniform(matrix.columns);
        float4 turn;
        visit_format(matrix.format(half), [&](auto format) {
            turn = multiply_rows<decltype(format)::value>(top, bottom, columns, input, split, splits);
        });
        sums = half ? float4{sums.x, sums.y, turn.z, turn.w} : turn;
    }
    return sums;
}

/* Only the first warp gets the total. */
DEVICE float4 sum_over_warps(float4 sums)
{
    __shared__ float4 parts[WARPS][WARP];
    parts[warp_index()][lane_index()] = sums;
    __syncthreads();
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        sums = sums + parts[warp][lane_index()];
    return sums;
}

/* A block takes one band of a group, whose columns its warps share out, or else a band for each warp. */
template <bool QUANTISED>
static __global__ void __maxnreg__(REGISTERS) streamed_groups(grouped_product p, bool splits_columns)
{
    admit_next_kernel();
    await_previous_kernel();
    group own = p.groups[blockIdx.y];
    int band = splits_columns ? blockIdx.x : blockIdx.x * WARPS + warp_index();
    if (!own.count || band * BAND_PAIRS >= p.weights.first.pairs)
        return;
    int slot = p.sorted[own.first + min(lane_index() / QUAD, own.count - 1)];
    float4 sums = multiply_band<QUANTISED>(p.weights.of(own.expert), band, p.input(slot),
                                           splits_columns ? warp_index() : 0, splits_columns ? WARPS : 1);
    if (splits_columns) {
        sums = sum_over_warps(sums);
        if (warp_index())
            return;
    }

    /* Transposed, a lane has two neighbouring outputs of the input that it gave. */
    uint32_t top = p.swiglu ? pack(silu(sums.x) * sums.z, silu(sums.y) * sums.w) : pack(sums.x, sums.y);
    uint32_t halves[] = {transpose_matrix(top), transpose_matrix(pack(sums.z, sums.w))};
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (lane_index() / QUAD < own.count && !(half && p.swiglu))
            *(uint32_t *)p.output(slot, half, band * BAND_PAIRS + lane_index() % QUAD * 2) = halves[half];
}

void multiply_streamed(struct device *device, const grouped_product &product)
{
    const expert_matrix &matrix = product.weights.first;
    bool splits_columns = matrix.columns >= 2 * WARPS * STEP_COLUMNS;
    int blocks = divide_up(matrix.pairs / BAND_PAIRS, splits_columns ? 1 : WARPS);
    launch(device, "streamed experts", product.weights.is_plain() ? streamed_groups<false> : streamed_groups<true>,
           {dim3(blocks, product.group_count), THREADS}, product, splits_columns);
}

/* A block norms a row, of which each thread holds HELD float4s, and gives it ROUTER_ROWS logits. */
template <int HELD>
static __global__ void __launch_bounds__(ROUTER_THREADS) norm_and_score(few_row_mixture m, const bf16 *router)
{
    __shared__ float parts[ROUTER_ROWS + 1][ROUTER_THREADS / WARP];
    admit_next_kernel();
    int row = blockIdx.y, first = blockIdx.x * ROUTER_ROWS, hidden = m.gate_up.first.columns;
    float4 norm[HELD], x[HELD];
    uint2 weights[ROUTER_ROWS][HELD];
    load_row_share<ROUTER_THREADS>(norm, m.args.norm.weight, hidden);
#pragma unroll
    for (float4 &four : norm)
        four = m.args.norm.weight ? four : float4{1, 1, 1, 1};
#pragma unroll
    for (int i = 0; i < ROUTER_ROWS; i++)
        load_row_share<ROUTER_THREADS>(weights[i], router + min(first + i, m.router.experts) * hidden, hidden);
    await_previous_kernel();

    float sums[ROUTER_ROWS + 1] = {};
    sums[ROUTER_ROWS] = add_residual<ROUTER_THREADS>(x, m.args.norm, (const bf16 *)m.args.in, row, hidden, first == 0);
#pragma unroll
    for (int i = 0; i < ROUTER_ROWS * HELD; i++)
        sums[i / HELD] += dot(x[i % HELD] * norm[i % HELD], unpack(weights[i / HELD][i % HELD]));
#pragma unroll
    for (int i = 0; i <= ROUTER_ROWS; i++)
        if (float part = warp_sum(sums[i]); lane_index() == 0)
            parts[i][warp_index()] = part;
    __syncthreads();

    auto total = [&](int i) {
        float sum = 0;
        for (float part : parts[i])
            sum += part;
        return sum;
    };
    float scale = m.args.norm.weight ? rsqrtf(total(ROUTER_ROWS) / hidden + m.args.norm.epsilon) : 1;
    if (int expert = first + threadIdx.x; threadIdx.x < ROUTER_ROWS && expert <= m.router.experts)
        m.router.logits[row * m.router.stride + expert] = scale * total(threadIdx.x);
    if (first == 0)
        store_row_share<ROUTER_THREADS, HELD>((uint2 *)(m.normed + row * hidden), hidden,
                                              [&](int i) { return pack(scale * x[i] * norm[i]); });
}

/* A block takes one band of one slot. */
template <bool QUANTISED>
static __global__ void __maxnreg__(REGISTERS) gate_few_rows(few_row_mixture m)
{
    /* In this order, so that the next kernel finds the logits complete. */
    await_previous_kernel();
    admit_next_kernel();
    int band = blockIdx.x, slot = blockIdx.y, row = blockIdx.z;
    int expert = slot < m.router.chosen ? __shfl_sync(ALL_LANES, m.router.choose(row), slot) : m.router.experts;
    expert_matrix matrix = m.gate_up.of(expert);
    float4 sums =
        sum_over_warps(multiply_band<QUANTISED>(matrix, band, m.normed + row * matrix.columns, warp_index(), WARPS));
    if (warp_index() == 0 && lane_index() % QUAD == 0)
        m.gated[(row * m.router.slots() + slot) * matrix.pairs + band * BAND_PAIRS + lane_index() / QUAD] =
            __float2bfloat16(silu(sums.x) * sums.z);
}

/* For a whole warp. Lane l keeps a bit for each of the experts l, l + 32, and so on. */
DEVICE int count_distinct_experts(const routing &router, int rows)
{
    uint32_t seen = 0;
    for (int row = 0; row < rows; row++) {
        int choices = router.choose(row);
        for (int slot = 0; slot < router.chosen; slot++)
            if (int expert = __shfl_sync(ALL_LANES, choices, slot); expert % WARP == lane_index())
                seen |= 1U << expert / WARP;
    }
    return __reduce_add_sync(ALL_LANES, __popc(seen));
}

/* A block takes one band of a row, with a warp for each slot. It asks L2 for `early_bytes` of each half of the band. */
template <bool QUANTISED>
static __global__ void __maxnreg__(REGISTERS) project_few_rows(few_row_mixture m, int early_bytes)
{
    __shared__ float parts[MAX_CHOSEN_EXPERTS + 1][2 * BAND_PAIRS];
    admit_next_kernel();
    int band = blockIdx.x, row = blockIdx.y, slot = warp_index(), choices = m.router.choose(row);
    expert_matrix matrix = m.down.of(__shfl_sync(ALL_LANES, choices, slot));
    int bytes = min(early_bytes, BAND_PAIRS * matrix.top.row_bytes);
    for (int offset = lane_index() * CACHE_LINE_BYTES; offset < bytes; offset += WARP * CACHE_LINE_BYTES) {
        prefetch_to_l2(matrix.row(0, band * BAND_PAIRS) + offset);
        prefetch_to_l2(matrix.row(1, band * BAND_PAIRS) + offset);
    }
    float share = __shfl_sync(ALL_LANES, m.router.share(row, choices), slot);
    int distinct = band == 0 && row == 0 && slot == 0 ? count_distinct_experts(m.router, m.args.rows) : 0;
    await_previous_kernel();

    float4 sums =
        multiply_band<QUANTISED>(matrix, band, m.gated + (row * m.router.slots() + slot) * matrix.columns, 0, 1);
    if (lane_index() % QUAD == 0) {
        parts[slot][lane_index() / QUAD] = share * sums.x;
        parts[slot][BAND_PAIRS + lane_index() / QUAD] = share * sums.z;
    }
    __syncthreads();
    if (threadIdx.x >= 2 * BAND_PAIRS)
        return;
    float sum = 0;
    for (int i = 0; i < m.router.slots(); i++)
        sum += parts[i][threadIdx.x];
    int half = threadIdx.x / BAND_PAIRS, pair = band * BAND_PAIRS + threadIdx.x % BAND_PAIRS;
    ((bf16 *)m.args.out)[(2 * row + half) * matrix.pairs + pair] = __float2bfloat16(sum);
    if (distinct && threadIdx.x == 0)
        atomicAdd(m.args.tally, distinct);
}

void mix_few_rows(struct device *device, const few_row_mixture &m)
{
    int rows = m.args.rows, slots = m.router.slots(), held = divide_up(m.gate_up.first.columns, 4 * ROUTER_THREADS);
    auto score = held <= 2   ? norm_and_score<2>
                 : held <= 4 ? norm_and_score<4>
                             : norm_and_score<MAX_NORM_COLUMNS / (4 * ROUTER_THREADS)>;
    int bands = m.down.first.pairs / BAND_PAIRS;
    int early_bytes = device->properties.l2CacheSize / 2 / (rows * slots * 2 * bands);
    launch(device, "router", score, {dim3(divide_up(m.router.experts + 1, ROUTER_ROWS), rows), ROUTER_THREADS}, m,
           (const bf16 *)m.args.weights->router.parts[0].data);
    launch(device, "experts' gates", m.gate_up.is_plain() ? gate_few_rows<false> : gate_few_rows<true>,
           {dim3(m.gate_up.first.pairs / BAND_PAIRS, slots, rows), THREADS}, m);
    launch(device, "experts' outputs", m.down.is_plain() ? project_few_rows<false> : project_few_rows<true>,
           {dim3(bands, rows), slots * WARP}, m, early_bytes);
}

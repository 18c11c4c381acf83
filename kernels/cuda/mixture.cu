/* The mixture op. A few rows go to mixture_streamed.cu whole. For more, the kernels here route the rows, sort their
 * slots into groups by expert, and at the end add up each row's slots. No size of a launch depends on the routing, so a
 * graph can hold it. The order within a group varies from run to run, and no result depends on it. */
#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/mixture.cuh"

constexpr int THREADS = 256, SORT_THREADS = 1024;
static_assert(MAX_EXPERTS < SORT_THREADS);

/* The workspace. */
struct space {
    bf16 *normed, *gated, *outputs;
    float *logits, *shares;
    int *choices, *sorted;
    group *groups;
    size_t bytes;
};

/* A warp a row. */
static __global__ void __launch_bounds__(THREADS) route(space s, routing router, int rows)
{
    admit_next_kernel();
    await_previous_kernel();
    int row = blockIdx.x * (THREADS / WARP) + warp_index();
    if (row >= rows)
        return;
    int expert = router.choose(row), slot = row * router.slots() + lane_index();
    float share = router.share(row, expert);
    if (lane_index() < router.slots())
        s.choices[slot] = expert, s.shares[slot] = share;
}

/* The sum over the threads before this one. */
DEVICE long long block_sum_before(long long value)
{
    __shared__ long long totals[SORT_THREADS / WARP];
    long long running = warp_running_sum(value);
    if (lane_index() == WARP - 1)
        totals[warp_index()] = running;
    __syncthreads();
    return running - value + warp_sum(lane_index() < warp_index() ? totals[lane_index()] : 0);
}

/* Calls visit(slot, expert) for this thread's slots, with several loads in flight. */
template <typename Visit>
DEVICE void visit_slots(const int *choices, int slots, Visit visit)
{
    constexpr int BATCH = 8;
    for (int first = threadIdx.x; first < slots; first += BATCH * SORT_THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            experts[i] = first + i * SORT_THREADS < slots ? choices[first + i * SORT_THREADS] : -1;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (experts[i] >= 0)
                visit(first + i * SORT_THREADS, experts[i]);
    }
}

/* A counting sort by one block, in which thread e looks after expert e. */
static __global__ void __launch_bounds__(SORT_THREADS)
    sort_slots(space s, int slots, int experts, int group_size, int group_count, uint32_t *tally)
{
    __shared__ int cursors[SORT_THREADS];
    admit_next_kernel();
    int expert = threadIdx.x;
    cursors[expert] = 0;
    __syncthreads();
    await_previous_kernel();
    for (int i = threadIdx.x; i < group_count; i += SORT_THREADS)
        s.groups[i] = {};
    visit_slots(s.choices, slots, [&](int, int choice) { atomicAdd(&cursors[choice], 1); });
    __syncthreads();

    int count = cursors[expert], groups = divide_up(count, group_size);
    long long before = block_sum_before((long long)groups << 32 | count);
    int first = (int)before, first_group = (int)(before >> 32);
    for (int i = 0; i < groups; i++)
        s.groups[first_group + i] = {expert, first + i * group_size, min(group_size, count - i * group_size)};
    cursors[expert] = first;
    int used = __syncthreads_count(count && expert < experts);
    if (threadIdx.x == 0)
        atomicAdd(tally, used);
    visit_slots(s.choices, slots, [&](int slot, int choice) { s.sorted[atomicAdd(&cursors[choice], 1)] = slot; });
}

/* A thread a vector of the output. */
static __global__ void __launch_bounds__(THREADS) combine(bf16 *out, space s, int rows, int slots, int row_vectors)
{
    admit_next_kernel();
    await_previous_kernel();
    int index = blockIdx.x * THREADS + threadIdx.x, row = index / row_vectors;
    if (row >= rows)
        return;
    float sum[VECTOR] = {};
#pragma unroll 4
    for (size_t slot = row * slots; slot < (size_t)(row + 1) * slots; slot++) {
        float values[VECTOR], share = s.shares[slot];
        unpack(values, __ldcs((const uint4 *)s.outputs + slot * row_vectors + index % row_vectors));
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            sum[i] += share * values[i];
    }
    ((uint4 *)out)[index] = pack(sum);
}

static int logit_stride(int experts)
{
    return divide_up(experts + 1, VECTOR) * VECTOR;
}

/* Every expert's last group may be short. */
static int most_groups(int slots, int experts, int group_size)
{
    return min(slots, slots / group_size + experts + 1);
}

/* With a NULL base it only measures. */
static space place(char *base, size_t rows, int hidden, int experts, int chosen, int width)
{
    constexpr size_t ALIGNMENT = 256;
    space s = {};
    auto take = [&](auto *&part, size_t count) {
        part = base ? (std::remove_reference_t<decltype(part)>)(base + s.bytes) : NULL;
        s.bytes += (count * sizeof *part + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    };
    size_t slots = rows * (chosen + 1);
    take(s.normed, rows * hidden);
    take(s.gated, slots * width);
    take(s.outputs, slots * hidden);
    take(s.logits, rows * logit_stride(experts));
    take(s.shares, slots);
    take(s.choices, slots);
    take(s.sorted, slots);
    take(s.groups, most_groups(slots, experts, STREAMED_GROUP));
    return s;
}

size_t cuda_mixture_scratch(const struct workload *work)
{
    if (!work->experts)
        return 0;
    return place(NULL, work->rows, work->hidden, work->experts, work->chosen_experts, work->expert_width).bytes;
}

static expert_half half_of(const struct matrix_part &part, int first_row, int columns)
{
    size_t row_bytes = format_row_bytes(part.format, columns);
    return {(const char *)part.data + first_row * row_bytes, part.format, (int)row_bytes};
}

static expert_matrix first_of(const struct matrix &stack, int count)
{
    int pairs = stack.rows / count / 2;
    bool mixed = stack.part_count > 1;
    return {half_of(stack.parts[0], 0, stack.columns), half_of(stack.parts[mixed], mixed ? 0 : pairs, stack.columns),
            pairs, stack.columns};
}

static expert_stack stack_of(const struct mixture *mixture, struct matrix experts::*which)
{
    return {first_of(mixture->routed.*which, mixture->experts), first_of(mixture->shared.*which, 1), mixture->experts};
}

static bool is_supported(const struct mixture *mixture)
{
    for (const struct experts *experts : {&mixture->routed, &mixture->shared})
        for (const struct matrix *matrix : {&experts->gate_up, &experts->down})
            for (int i = 0; i < matrix->part_count; i++)
                if (matrix->parts[i].format < FORMAT_BF16 ||
                    matrix->parts[i].rows * matrix->part_count != matrix->rows || i > (matrix == &experts->gate_up))
                    return false;
    return mixture->router.part_count == 1 && mixture->router.parts[0].format == FORMAT_BF16 &&
           mixture->router.columns <= MAX_NORM_COLUMNS;
}

static void score_experts(struct device *device, const struct mixture_args *args, const space &s)
{
    const struct mixture *mixture = args->weights;
    struct linear_args scoring = {};
    scoring.out = s.logits;
    scoring.out_stride = logit_stride(mixture->experts);
    scoring.in = s.normed;
    scoring.rows = args->rows;
    scoring.weight = &mixture->router;
    scoring.epilogue = EPILOGUE_LOGITS;
    if (args->norm.weight)
        norm_rows(device, s.normed, (const bf16 *)args->in, args->norm, args->rows, mixture->router.columns);
    cuda_linear(device, &scoring);
}

static void mix_in_groups(struct device *device, const struct mixture_args *args, space s, routing router)
{
    const struct mixture *mixture = args->weights;
    int rows = args->rows, slots = rows * router.slots(), row_vectors = mixture->router.columns / VECTOR;
    bool streamed = rows * router.chosen <= STREAMED_GROUP * router.experts;
    int group_size = streamed ? STREAMED_GROUP : TILED_GROUP, groups = most_groups(slots, router.experts, group_size);
    auto multiply = streamed ? multiply_streamed : multiply_tiled;

    if (!args->norm.weight)
        s.normed = (bf16 *)args->in;
    score_experts(device, args, s);
    device->among_few_rows = false; /* the streamed kernel keeps its loads in flight in L1 */
    launch(device, "routing", route, {dim3(divide_up(rows, THREADS / WARP)), THREADS}, s, router, rows);
    launch(device, "sorting by expert", sort_slots, {1, SORT_THREADS}, s, slots, router.experts, group_size, groups,
           args->tally);
    multiply(device, {s.gated, s.normed, router.slots(), stack_of(mixture, &experts::gate_up), true, s.groups, groups,
                      s.sorted});
    multiply(device, {s.outputs, s.gated, 1, stack_of(mixture, &experts::down), false, s.groups, groups, s.sorted});
    launch(device, "adding up experts", combine, {dim3(divide_up(rows * row_vectors, THREADS)), THREADS},
           (bf16 *)args->out, s, rows, router.slots(), row_vectors);
}

void cuda_mixture(struct device *device, const struct mixture_args *args)
{
    const struct mixture *mixture = args->weights;
    if (!is_supported(mixture)) {
        device_fail(device, "a mixture needs a BF16 router, and one format each for its gates, its ups and its downs");
        return;
    }
    space s = place(device->scratch, args->rows, mixture->router.columns, mixture->experts, mixture->chosen,
                    mixture->shared.down.columns);
    if (!device_scratch(device, s.bytes, "a mixture") || !args->rows)
        return;
    routing router = {s.logits, logit_stride(mixture->experts), mixture->experts, mixture->chosen};
    if (args->rows > FEW_MIXTURE_ROWS)
        mix_in_groups(device, args, s, router);
    else
        mix_few_rows(device, {*args, router, stack_of(mixture, &experts::gate_up), stack_of(mixture, &experts::down),
                              s.normed, s.gated});
}

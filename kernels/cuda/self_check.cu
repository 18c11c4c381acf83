/* At start-up, each Hopper kernel must agree with the portable one on a small seeded problem, or it gives way to it. */
#include "kernels/cuda/mixture.cuh"

#include <algorithm>
#include <stdio.h>
#include <string.h>
#include <vector>

constexpr int PAGES = 4, ROWS = PAGES * TILE_ROWS;
constexpr int IN_COLUMNS = 2048, OUT_COLUMNS = 512;
constexpr int MATRIX_ROWS = OUT_COLUMNS, MATRIX_COLUMNS = ROWS * IN_COLUMNS / MATRIX_ROWS;
constexpr int FEW_ROWS = 2, SMALL_BATCH = 11 * FEW_ROWS;
constexpr int CODED_ROWS = 7 * SMALL_BATCH, CODED_OUTPUTS = 144, CODED_COLUMNS = 5 * QUANTISED_STEP_COLUMNS;
constexpr double TOLERANCE = 0.01; /* relative RMS: a few roundings to BF16 */

struct layout {
    struct segment segment;
    struct tile tiles[PAGES];
    int32_t page_table[PAGES];
    group groups[2];
    int sorted[ROWS];
};

/* In device memory. The inputs serve as activations and as a matrix, the parameters as every vector of a layer. */
struct fixture {
    bf16 inputs[ROWS * IN_COLUMNS], out[ROWS * OUT_COLUMNS];
    float parameters[CONV_WIDTH * IN_COLUMNS];
    char cache[PAGES][2 * PAGE_TOKENS * ATTENTION_HEAD_DIM * sizeof(bf16)];
    alignas(CACHE_LINE_BYTES) char scratch[1 << 20];
    bf16 exact_inputs[CODED_ROWS * CODED_COLUMNS];
    alignas(uint4) char codes[CODED_OUTPUTS * CODED_COLUMNS * 2];
    layout step;
};

static struct batch batch_of(fixture *f)
{
    struct batch batch = {};
    batch.segments = &f->step.segment;
    batch.tiles = f->step.tiles;
    batch.page_table = f->step.page_table;
    batch.segment_count = 1;
    batch.tile_count = batch.max_pages = PAGES;
    batch.rows = ROWS;
    return batch;
}

static void multiply_rows(struct device *device, fixture *f, int first_row, int rows)
{
    struct matrix weight = {MATRIX_ROWS, MATRIX_COLUMNS, 1, {{f->inputs, FORMAT_BF16, MATRIX_ROWS}}};
    struct linear_args args = {};
    args.out = f->out + first_row * OUT_COLUMNS;
    args.out_stride = OUT_COLUMNS;
    args.in = f->inputs + VECTOR + first_row * MATRIX_COLUMNS;
    args.rows = rows;
    args.weight = &weight;
    cuda_linear(device, &args);
}

static void run_linear(struct device *device, fixture *f)
{
    multiply_rows(device, f, 0, FEW_ROWS);
}

/* Its portable counterpart is cuBLAS, which is slow to load. The few-row kernel stands in. */
static void run_batch_linear(struct device *device, fixture *f)
{
    int at_once = device->hopper.batch_linear ? SMALL_BATCH : FEW_ROWS;
    for (int row = 0; row < SMALL_BATCH; row += at_once)
        multiply_rows(device, f, row, at_once);
}

/* Exact in FP8, under scales that differ by row. */
static void upload_exact_inputs(struct device *device, fixture *f)
{
    std::vector<bf16> in(CODED_ROWS * CODED_COLUMNS);
    for (size_t i = 0; i < in.size(); i++)
        in[i] = ldexpf((int)(noise_bits(3, i) % 31) - 15, i / CODED_COLUMNS % 3);
    cuda_upload(device, f->exact_inputs, in.data(), sizeof f->exact_inputs);
}

/* The kernel for a small batch stands in for cuBLAS. */
static void multiply_coded(struct device *device, fixture *f, enum format format, bool all_at_once)
{
    noise_window rows = noise_between(4, -1, 1);
    rows.width = CODED_COLUMNS;
    cuda_fill_random(device, f->codes, format, CODED_OUTPUTS * CODED_COLUMNS, rows);
    upload_exact_inputs(device, f);
    struct matrix weight = {CODED_OUTPUTS, CODED_COLUMNS, 1, {{f->codes, format, CODED_OUTPUTS}}};
    struct linear_args args = {};
    args.out_stride = OUT_COLUMNS;
    args.rows = all_at_once ? CODED_ROWS : SMALL_BATCH;
    args.weight = &weight;
    args.fp8_input = true;
    for (int row = 0; row < CODED_ROWS; row += args.rows) {
        args.out = f->out + row * OUT_COLUMNS;
        args.in = f->exact_inputs + row * CODED_COLUMNS;
        cuda_linear(device, &args);
    }
}

static void run_quantised_linear(struct device *device, fixture *f)
{
    multiply_coded(device, f, FORMAT_K4, device->hopper.quantised_linear);
}

static void run_fp8_linear(struct device *device, fixture *f)
{
    multiply_coded(device, f, FORMAT_FP8, device->hopper.fp8_linear);
}

static void run_deltanet(struct device *device, fixture *f)
{
    struct batch batch = batch_of(f);
    struct deltanet_args args = {};
    args.batch = &batch;
    args.out = f->out;
    args.in = f->inputs;
    args.in_stride = IN_COLUMNS;
    args.key_heads = args.value_heads = 1;
    args.conv = args.decay_rate = args.dt_bias = args.norm = f->parameters;
    args.states = (float *)f->cache[0];
    args.conv_rows = f->cache[1];
    cuda_deltanet_prefill(device, &args);
}

template <enum kv_format FORMAT>
static void run_attention(struct device *device, fixture *f)
{
    struct batch batch = batch_of(f);
    batch.kv_format = FORMAT;
    struct attention_args args = {};
    args.batch = &batch;
    args.out = f->out;
    args.in = f->inputs;
    args.in_stride = IN_COLUMNS;
    args.query_heads = OUT_COLUMNS / ATTENTION_HEAD_DIM;
    args.kv_heads = 1;
    args.query_norm = args.key_norm = args.rotary_frequencies = f->parameters;
    args.pages = f->cache;
    args.block_bytes = sizeof f->cache[0];
    cuda_attention_prefill(device, &args);
}

static void run_mixture(struct device *device, fixture *f)
{
    constexpr int PAIRS = MATRIX_ROWS / 2, ROW_BYTES = MATRIX_COLUMNS * sizeof(bf16);
    const char *data = (const char *)f->inputs;
    expert_matrix matrix = {
        {data, FORMAT_BF16, ROW_BYTES}, {data + PAIRS * ROW_BYTES, FORMAT_BF16, ROW_BYTES}, PAIRS, MATRIX_COLUMNS};
    multiply_tiled(device,
                   {f->out, f->inputs + VECTOR, 1, {matrix, matrix, 1}, false, f->step.groups, 2, f->step.sorted});
}

static void fill_fixture(struct device *device, fixture *f)
{
    layout step = {};
    step.segment.kind = SEGMENT_PREFILL;
    step.segment.rows = ROWS;
    step.segment.tiles = PAGES;
    for (int i = 0; i < PAGES; i++) {
        step.tiles[i] = {0, i * TILE_ROWS, TILE_ROWS, NO_SNAPSHOT};
        step.page_table[i] = i;
    }
    step.groups[0] = {0, 0, TILED_GROUP};
    step.groups[1] = {1, TILED_GROUP, SMALL_BATCH};
    for (int i = 0; i < ROWS; i++)
        step.sorted[i] = ROWS - 1 - i;
    cuda_upload(device, &f->step, &step, sizeof step);
    cuda_fill_random(device, f->inputs, FORMAT_BF16, ROWS * IN_COLUMNS, noise_between(1, -1, 1));
    /* Negative, as a decay rate is. */
    cuda_fill_random(device, f->parameters, FORMAT_F32, CONV_WIDTH * IN_COLUMNS, noise_between(2, -1, 0));
}

static std::vector<bf16> output_of(struct device *device, fixture *f, void (*run)(struct device *, fixture *))
{
    std::vector<bf16> out(ROWS * OUT_COLUMNS);
    cuda_fill(device, f->out, 0, sizeof f->out);
    run(device, f);
    cuda_download(device, out.data(), f->out, sizeof f->out);
    return out;
}

static double relative_difference(const std::vector<bf16> &tested, const std::vector<bf16> &reference)
{
    double difference = 0, size = 0;
    for (size_t i = 0; i < tested.size(); i++) {
        difference += pow((double)tested[i] - (double)reference[i], 2);
        size += pow((double)reference[i], 2);
    }
    return sqrt(difference / size);
}

struct candidate {
    const char *name;
    bool *enabled;
    void (*run)(struct device *, fixture *);
    bool wanted = true;
};

/* A kernel that is refused by the driver gives way too, unless the device is left broken. */
static void try_kernel(struct device *device, fixture *f, const candidate &kernel, char warning[DEVICE_MESSAGE_BYTES])
{
    std::vector<bf16> portable = output_of(device, f, kernel.run);
    if (device->failure[0])
        return;
    *kernel.enabled = true;
    double difference = relative_difference(output_of(device, f, kernel.run), portable);
    *kernel.enabled = !device->failure[0] && difference <= TOLERANCE;
    if (*kernel.enabled || !device_check(device, cudaStreamSynchronize(device->stream), "the self-check"))
        return;

    char fault[sizeof "is off by -1.0e+308"] = "failed";
    if (!device->failure[0])
        snprintf(fault, sizeof fault, "is off by %.2g", difference);
    size_t used = strlen(warning);
    snprintf(warning + used, DEVICE_MESSAGE_BYTES - used, "%sthe Hopper %s kernel %s, so the portable one runs%s%.150s",
             used ? "; " : "", kernel.name, fault, device->failure[0] ? ": " : "", device->failure);
    device->failure[0] = '\0';
    cudaGetLastError();
}

static void try_kernels(struct device *device, std::initializer_list<candidate> kernels,
                        char warning[DEVICE_MESSAGE_BYTES])
{
    if (std::none_of(kernels.begin(), kernels.end(), [](const candidate &kernel) { return kernel.wanted; }))
        return;
    fixture *f;
    if (!device_check(device, cudaMalloc(&f, sizeof *f), "allocating for the self-check"))
        return;
    device->scratch = f->scratch;
    device->scratch_bytes = sizeof f->scratch;
    fill_fixture(device, f);

    for (const candidate &kernel : kernels)
        if (kernel.wanted)
            try_kernel(device, f, kernel, warning);
    device->scratch = NULL;
    device->scratch_bytes = 0;
    device_check(device, cudaFree(f), "the self-check");
}

void enable_hopper_kernels(struct device *device, char warning[DEVICE_MESSAGE_BYTES])
{
    try_kernels(device,
                {
                    {"linear", &device->hopper.linear, run_linear},
                    {"batched linear", &device->hopper.batch_linear, run_batch_linear},
                    {"DeltaNet", &device->hopper.deltanet, run_deltanet},
                    {"attention", &device->hopper.attention, run_attention<KV_ACTIVATIONS>},
                },
                warning);
}

void enable_workload_kernels(struct device *device, const struct workload *workload, char warning[DEVICE_MESSAGE_BYTES])
{
    try_kernels(
        device,
        {
            {"quantised linear", &device->hopper.quantised_linear, run_quantised_linear, workload->quantised},
            {"FP8 linear", &device->hopper.fp8_linear, run_fp8_linear, workload->fp8_input},
            {"FP8 attention", &device->hopper.fp8_attention, run_attention<KV_FP8>, workload->kv_format == KV_FP8},
            {"experts", &device->hopper.mixture, run_mixture, workload->experts > 0},
        },
        warning);
}

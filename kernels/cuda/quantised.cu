/* The linear op for a matrix with quantised parts. A few rows and a batch have kernels that unpack in registers. For
 * many rows, and for odd shapes, a slab of the matrix at a time is unpacked to BF16 for cuBLAS: a pass bound by memory.
 */
#include "kernels/cuda/quantised.cuh"

constexpr int THREADS = 128, OCTETS_IN_FLIGHT = 5;
static_assert(THREADS * OCTET % STEP_COLUMNS == 0, "a thread has the same place in every step");
constexpr size_t LARGE_SLAB_BYTES = 192 << 20, SMALL_SLAB_BYTES = 1 << 20;
static_assert(BATCH_ROWS * QUANTISED_MAX_COLUMNS * sizeof(bf16) <= LARGE_SLAB_BYTES, "it holds a dealt input");
constexpr int SLAB_ROW_MULTIPLE = 256; /* cuBLAS's tallest tile */

template <enum format FORMAT>
DEVICE void unpack_row(uint4 *out, const void *part, int row, int columns)
{
    const char *from = (const char *)part + row * format_row_bytes(FORMAT, columns);
#pragma unroll 1
    for (int first = threadIdx.x; first < columns / OCTET; first += THREADS * OCTETS_IN_FLIGHT) {
        raw_octet raw[OCTETS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < OCTETS_IN_FLIGHT; i++)
            raw[i] = fetch_octet<FORMAT>(from, columns, min((first + i * THREADS) * OCTET, columns - OCTET));
#pragma unroll
        for (int i = 0; i < OCTETS_IN_FLIGHT; i++)
            if (first + i * THREADS < columns / OCTET)
                out[first + i * THREADS] = octet_weights<FORMAT>(raw[i], first * OCTET);
    }
}

/* A block a row. */
static __global__ void __launch_bounds__(THREADS)
    unpack_slab(uint4 *slab, const __grid_constant__ struct matrix matrix, int first_row)
{
    await_previous_kernel();
    int row = first_row + blockIdx.x, columns = matrix.columns;
    const struct matrix_part *part = matrix.parts;
    for (; row >= part->rows; part++)
        row -= part->rows;
    uint4 *out = slab + (size_t)blockIdx.x * (columns / OCTET);
    visit_format(part->format,
                 [&](auto format) { unpack_row<decltype(format)::value>(out, part->data, row, columns); });
}

/* The work for a run of the matrix's rows, from `first`, which `part` holds. `matrix` is filled for it. */
static struct linear_args args_for_part(struct linear_args args, struct matrix *matrix, struct matrix_part part,
                                        int first)
{
    *matrix = {part.rows, args.weight->columns, 1, {part}};
    args.weight = matrix;
    args.out = (char *)args.out + first * output_bytes(args.epilogue);
    return args;
}

/* Slabs of nearly one height, since a short one would leave SMs idle. */
static int slab_rows(const struct matrix *matrix, size_t room)
{
    int most = min(room, LARGE_SLAB_BYTES) / (matrix->columns * sizeof(bf16));
    int multiple = most >= SLAB_ROW_MULTIPLE ? SLAB_ROW_MULTIPLE : VECTOR;
    int slabs = divide_up(matrix->rows, most / multiple * multiple);
    return divide_up(matrix->rows, slabs * multiple) * multiple;
}

static void multiply_by_slabs(struct device *device, const struct linear_args &args, char *slab)
{
    const struct matrix *matrix = args.weight;
    int height = slab_rows(matrix, device->scratch + device->scratch_bytes - slab);
    for (int first = 0; first < matrix->rows; first += height) {
        int rows = min(height, matrix->rows - first);
        launch(device, "unpack", unpack_slab, {dim3(rows), THREADS}, (uint4 *)slab, *matrix, first);
        struct matrix unpacked;
        struct linear_args some = args_for_part(args, &unpacked, {slab, FORMAT_BF16, rows}, first);
        many_rows_linear(device, &some, NULL);
    }
}

typedef bool fit_test(const struct device *device, const struct linear_args *args);

static bool any_batch_kernel_fits(const struct device *device, const struct linear_args *args)
{
    return quantised_hopper_fit(device, args) || quantised_batch_fit(device, args);
}

/* Whether each part can have a kernel of its own, and the quantised ones that which `fits` speaks for. */
static bool parts_fit(const struct device *device, const struct linear_args &args, fit_test *fits)
{
    const struct matrix *matrix = args.weight;
    bool fit = true;
    for (int i = 0, first = 0; i < matrix->part_count; first += matrix->parts[i++].rows) {
        struct matrix part;
        struct linear_args some = args_for_part(args, &part, matrix->parts[i], first);
        fit &= matrix_is_quantised(&part) ? fits(device, &some) : first % VECTOR == 0;
    }
    return fit;
}

/* Each part repeats a prologue that is left, and the first stores its sum. */
static void multiply_by_parts(struct device *device, struct linear_args args, char *slab)
{
    const struct matrix *matrix = args.weight;
    for (int i = 0, first = 0; i < matrix->part_count; first += matrix->parts[i++].rows, args.norm.sum = NULL) {
        struct matrix part, next;
        struct linear_args some = args_for_part(args, &part, matrix->parts[i], first);
        if (i + 1 < matrix->part_count)
            some.next = args_for_part(args, &next, matrix->parts[i + 1], 0).weight;
        if (!matrix_is_quantised(&part))
            cuda_linear(device, &some);
        else if (quantised_few_rows_fit(device, &some))
            quantised_few_rows_linear(device, &some);
        else if (quantised_hopper_fit(device, &some))
            quantised_hopper_linear(device, &some, slab);
        else
            quantised_batch_linear(device, &some);
    }
}

size_t quantised_slab_bytes(bool expected)
{
    return expected ? LARGE_SLAB_BYTES : SMALL_SLAB_BYTES;
}

void quantised_linear(struct device *device, struct linear_args args, struct linear_scratch scratch)
{
    bool few = quantised_few_rows_fit(device, &args), by_parts = parts_fit(device, args, any_batch_kernel_fits);
    bool fuses_norm = args.rows <= FEW_ROWS_WITH_NORM && args.weight->columns <= FEW_ROWS_NORM_COLUMNS &&
                      (few || (by_parts && parts_fit(device, args, quantised_few_rows_fit)));
    device->among_few_rows = few || by_parts;
    if (args.norm.weight && !fuses_norm)
        run_prologue(device, &args, scratch.normed);
    if (few) {
        quantised_few_rows_linear(device, &args);
        return;
    }

    struct linear_args product = args;
    bool gates_apart = args.epilogue == EPILOGUE_SWIGLU && !(by_parts && args.weight->part_count == 1);
    if (gates_apart)
        product.out = scratch.gate_up, product.out_stride = args.weight->rows, product.epilogue = EPILOGUE_NONE;
    if (by_parts)
        multiply_by_parts(device, product, scratch.slab);
    else
        multiply_by_slabs(device, product, scratch.slab);
    if (gates_apart)
        swiglu_rows(device, &args, scratch.gate_up);
}

/* What the ways of computing `linear` with quantised weights share.
 *
 * A warp multiplies a band of 16 rows by a step of 128 columns, both operands in shared memory. Of every 32 columns a
 * lane takes one octet, of two of the band's rows and of one input row. The codes become BF16 exactly, and the scales
 * are applied exactly or to FP32 sums, so no weight is rounded. Only K6's and IQ2's products of a level and its half
 * run's scale can have more bits than a BF16. Minimums take a second product with the inputs. */
#pragma once

#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/unpack.cuh"

constexpr int BAND_PAIRS = 8, BAND_ROWS = 2 * BAND_PAIRS;
constexpr int STEP_COLUMNS = QUANTISED_STEP_COLUMNS, RUN_COLUMNS = QUANTISED_RUN_COLUMNS;
constexpr int BLOCK_STEPS = QUANTISED_BLOCK_COLUMNS / STEP_COLUMNS;
constexpr int TILE_INPUTS = 8;    /* input rows of one product */
constexpr int INPUT_PADDING = 64; /* bytes; it puts neighbouring input rows in different banks */

FORMAT_FACT int step_code_bytes(enum format format)
{
    return STEP_COLUMNS / OCTET * quantised_bits(format);
}

/* For rows of `bytes` in shared memory, such that a warp's loads of codes meet in no bank. */
FORMAT_FACT int padded_stride(enum format format, int bytes)
{
    int load_bytes = quantised_bits(format) == 8 ? RUN_COLUMNS : sizeof(uint4);
    return (divide_up(bytes, load_bytes) | 1) * load_bytes;
}

/* A part's rows, cut into nearly equal shares. A row of its top half and the same row of its bottom half go together
 * as a pair, which is what SwiGLU needs. A band has its top rows first. */
struct row_shares {
    const char *data;
    int row_bytes, pairs;
    int pairs_each, pairs_extra;

    __device__ int first_pair(int share) const
    {
        return share * pairs_each + min(share, pairs_extra);
    }

    __device__ int pair_count(int share) const
    {
        return pairs_each + (share < pairs_extra);
    }

    __device__ const char *row(int pair, bool bottom) const
    {
        return data + (size_t)(bottom ? pairs + pair : pair) * row_bytes;
    }
};

static inline row_shares share_rows(const struct matrix *matrix, int shares)
{
    const struct matrix_part &part = matrix->parts[0];
    int pairs = part.rows / 2;
    return {(const char *)part.data, (int)format_row_bytes(part.format, matrix->columns), pairs, pairs / shares,
            pairs % shares};
}

/* A lane's share of a step of one row. */
template <enum format FORMAT>
struct step_row {
    static constexpr int ENTRY_WORDS = quantised_entry_bytes(FORMAT) / 4;
    /* Where a run has two scales, a sum mixes them, so they go into the levels. */
    static constexpr bool HALVED = quantised_group(FORMAT) < RUN_COLUMNS;
    /* Where a run's minimum is taken off its sum anyway, the levels stay 128 too high, and that goes with it. */
    static constexpr bool RAISED = quantised_has_minimum(FORMAT) && !HALVED;
    /* How many runs go into a sum before it is scaled. */
    static constexpr int SCALED_RUNS = quantised_group(FORMAT) == RUN_COLUMNS ? 1 : STEP_RUNS;

    const char *codes;
    uint4 nibbles;
    struct alignas(ENTRY_WORDS == 3 ? 4 : 4 * ENTRY_WORDS) entry_words {
        uint32_t words[ENTRY_WORDS];
    } entry;

    /* `header` and `step_codes` are those of the first of eight rows. */
    __device__ step_row(const char *header, int header_stride, int step_in_block, const char *step_codes, int stride)
    {
        int lane = lane_index();
        entry = ((const entry_words *)(header + lane / 4 * header_stride))[step_in_block];
        codes = step_codes + lane / 4 * stride + plane_offset(quantised_low_bits(FORMAT), lane % 4 * OCTET);
        if (quantised_low_bits(FORMAT) == 4)
            nibbles = load_matrices(step_codes + lane % 8 * stride + lane / 8 * sizeof(uint4));
    }

    __device__ run_entry entry_of(int run) const
    {
        constexpr quantised_layout LAYOUT = quantised_layout_of(FORMAT);
        int own = LAYOUT.own_bytes ? quantised_own_offset(FORMAT, run * RUN_COLUMNS) : 0;
        uint32_t own_bits = entry.words[own / 4] >> own % 4 * 8 & (uint32_t)((1ULL << 8 * LAYOUT.own_bytes) - 1);
        return {entry.words[0], own_bits};
    }

    __device__ group_scales scales(int run) const
    {
        return quantised_scales(FORMAT, entry_of(run), lane_index() % 4 * OCTET);
    }

    __device__ uint2 codes_of(int run) const
    {
        constexpr int LOW = quantised_low_bits(FORMAT), HIGH = quantised_high_bits(FORMAT);
        const char *low = codes + plane_offset(LOW, run * RUN_COLUMNS);
        if (LOW == 8)
            return *(const uint2 *)low;
        uint32_t nibble_word = run == 0 ? nibbles.x : run == 1 ? nibbles.y : run == 2 ? nibbles.z : nibbles.w;
        return {LOW == 4 ? nibble_word : *(const uint32_t *)low,
                HIGH ? quantised_word(codes, STEP_COLUMNS / OCTET * LOW + plane_offset(HIGH, run * RUN_COLUMNS)) : 0};
    }

    /* As scaled_octet() gives them. */
    __device__ uint4 weights(int run) const
    {
        return scaled_octet<FORMAT>(codes_of(run), entry_of(run), run * RUN_COLUMNS + threadIdx.x % 4 * OCTET);
    }

    __device__ uint4 levels(int run) const
    {
        if constexpr (FORMAT == FORMAT_NVFP4) {
            int half = lane_index() % 4 / 2;
            uint32_t two_runs = nvfp4_scale_pair(entry.words[run / 2], half, 2 + half);
            return e2m1_octet(codes_of(run).x, run % 2 ? high_twice(two_runs) : low_twice(two_runs));
        } else if constexpr (RAISED) {
            return raised_octet<FORMAT>(codes_of(run), run);
        } else {
            group_scales own = scales(run);
            uint4 plain = octet_levels<FORMAT>(codes_of(run), run, own.zero, entry_of(run),
                                               run * RUN_COLUMNS + lane_index() % 4U * OCTET);
            auto pair = [&](uint32_t two) { return HALVED ? multiply_pairs(two, pack(own.inner, own.inner)) : two; };
            return {pair(plain.x), pair(plain.y), pair(plain.z), pair(plain.w)};
        }
    }

    __device__ float scale(int run) const
    {
        return HALVED ? scales(run).outer : scales(run).outer * scales(run).inner;
    }

    /* Like levels() and scale(), for the minimum, which is the same in all of an octet. */
    __device__ uint32_t minimum_levels(int run) const
    {
        return HALVED ? pack(scales(run).inner_minimum, scales(run).inner_minimum) : power_pair(0);
    }

    __device__ float minimum_scale(int run) const
    {
        return HALVED ? scales(run).outer_minimum
                      : scales(run).outer_minimum * scales(run).inner_minimum - 128 * scale(run);
    }
};

/* sums[n] += band * (input rows 8 * n and on), as mma() has them. `header` and `codes` are those of the band's first
 * row. `input` is the lane's first octet, and `tile_bytes` leads to that of 8 rows on. */
template <enum format FORMAT, int N>
DEVICE void multiply_step(float (&sums)[N][4], const char *header, int step_in_block, const char *codes, int stride,
                          const char *input, int tile_bytes)
{
    typedef step_row<FORMAT> row;
    row top(header, stride, step_in_block, codes, stride);
    row bottom(header + BAND_PAIRS * stride, stride, step_in_block, codes + BAND_PAIRS * stride, stride);
#pragma unroll
    for (int first = 0; first < STEP_RUNS; first += row::SCALED_RUNS) {
        float unscaled[N][4] = {}, minimums[N][4] = {};
        auto &products = FORMAT == FORMAT_NVFP4 ? sums : unscaled;
#pragma unroll
        for (int run = first; run < first + row::SCALED_RUNS; run++) {
            uint4 a = top.levels(run), b = bottom.levels(run);
            uint32_t least_a = top.minimum_levels(run), least_b = bottom.minimum_levels(run);
#pragma unroll
            for (int n = 0; n < N; n++) {
                uint4 x = *(const uint4 *)(input + n * tile_bytes + run * RUN_COLUMNS * sizeof(bf16));
                mma(products[n], {a.x, b.x, a.y, b.y}, x.x, x.y);
                mma(products[n], {a.z, b.z, a.w, b.w}, x.z, x.w);
                if (quantised_has_minimum(FORMAT)) {
                    mma(minimums[n], {least_a, least_b, least_a, least_b}, x.x, x.y);
                    mma(minimums[n], {least_a, least_b, least_a, least_b}, x.z, x.w);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const row &own = i % 4 < 2 ? top : bottom;
            if (FORMAT != FORMAT_NVFP4)
                sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * own.scale(first);
            if (quantised_has_minimum(FORMAT))
                sums[i / 4][i % 4] += minimums[i / 4][i % 4] * own.minimum_scale(first);
        }
    }
}

static inline bool first_part_has_steps(const struct matrix *matrix)
{
    return format_is_quantised(matrix->parts[0].format) && matrix->parts[0].rows % 2 == 0 &&
           matrix->columns % STEP_COLUMNS == 0;
}

/* For one quantised part, which a few BF16 rows may follow. It takes a prologue where few_rows_linear() does. */
bool quantised_few_rows_fit(const struct device *device, const struct linear_args *args);
void quantised_few_rows_linear(struct device *device, const struct linear_args *args);

/* For one quantised part, with no prologue. */
bool quantised_batch_fit(const struct device *device, const struct linear_args *args);
void quantised_batch_linear(struct device *device, const struct linear_args *args);

/* The same on Hopper. `dealt` has room for BATCH_ROWS of the input. */
bool quantised_hopper_fit(const struct device *device, const struct linear_args *args);
void quantised_hopper_linear(struct device *device, const struct linear_args *args, void *dealt);

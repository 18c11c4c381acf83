/* The quantised formats against their definitions, and the CPU's linear() with them. */
#include "kernels/cpu/format.h"
#include "test/kernels/cases.h"
#include "test/kernels/host.h"

enum { ROWS = 58, COLUMNS = 1184, ROW_WORDS = 320 }; /* the last block and the last group are short */

static double small_float(int code, int exponent_bits, int mantissa_bits)
{
    int mantissa = code % (1 << mantissa_bits), exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    int bias = (1 << (exponent_bits - 1)) - 1;
    double magnitude = exponent ? ldexp((1 << mantissa_bits) + mantissa, exponent - bias - mantissa_bits)
                                : ldexp(mantissa, 1 - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

static double plain_weight(const struct plain_values *row, enum format format, int column)
{
    int code = row->codes[column], group = column / quantised_group(format);
    double scale = row->scales[group];
    if (format == FORMAT_FP8)
        return small_float(code, 4, 3) * scale;
    return format == FORMAT_NVFP4 ? small_float(code, 2, 1) * scale * row->row_scale
                                  : (code - row->zeros[group]) * scale;
}

static bool pack(uint32_t to[ROW_WORDS], enum format format, const struct plain_values *row)
{
    cr_assert_leq(format_row_bytes(format, COLUMNS), ROW_WORDS * sizeof *to);
    return quantised_pack(to, format, COLUMNS,
                          &(struct plain_row){row->codes, row->scales, row->zeros, row->row_scale});
}

Test(quantised, small_floats_have_their_known_values)
{
    cr_assert(e4m3_to_float(0x7e) == 448 && e4m3_to_float(0xb8) == -1 && e4m3_to_float(1) == 0x1p-9F);
    cr_assert(e2m1_to_float(1) == 0.5F && e2m1_to_float(5) == 3 && e2m1_to_float(0xf) == -6);
}

Test(quantised, a_packed_row_decodes_to_its_codes_times_its_scales)
{
    static struct plain_values row;
    for (enum format format = FORMAT_FP8; format <= FORMAT_INT4_G32; format++) {
        for (int seed = 0; seed < ROWS; seed++) {
            uint32_t packed[ROW_WORDS];
            float weights[COLUMNS];
            plain_row_random(&row, format, COLUMNS, seed);
            cr_assert(pack(packed, format, &row));
            format_widen(weights, packed, format, COLUMNS);
            for (int i = 0; i < COLUMNS; i++) {
                double wanted = plain_weight(&row, format, i);
                if (!(fabs(weights[i] - wanted) <= FLT_EPSILON * fabs(wanted)))
                    cr_assert_fail("format %d, column %d: %.9g is not %.9g", format, i, weights[i], wanted);
            }
        }
    }
}

static bool packs_with(enum format format, uint8_t code, float scale, uint8_t zero, float row_scale)
{
    static struct plain_values row;
    uint32_t packed[ROW_WORDS];
    int group = (COLUMNS - 1) / quantised_group(format);
    plain_row_random(&row, format, COLUMNS, 1);
    row.codes[COLUMNS - 1] = code;
    row.scales[group] = scale;
    row.zeros[group] = zero;
    row.row_scale = row_scale;
    return pack(packed, format, &row);
}

Test(quantised, packing_refuses_what_a_format_cannot_hold)
{
    for (enum format format = FORMAT_FP8; format <= FORMAT_INT4_G32; format++) {
        cr_assert(packs_with(format, 15, 448, INT4_MAX_ZERO, 1));
        cr_assert_not(packs_with(format, format == FORMAT_FP8 ? 0xff : 16, 1, 0, 1));
        cr_assert_not(packs_with(format, 0, NAN, 0, 1) || packs_with(format, 0, -INFINITY, 0, 1));
    }
    cr_assert_not(packs_with(FORMAT_NVFP4, 0, 480, 0, 1) || packs_with(FORMAT_NVFP4, 0, 1.01F, 0, 1));
    cr_assert_not(packs_with(FORMAT_NVFP4, 0, 1, 0, INFINITY));
    cr_assert_not(packs_with(FORMAT_INT4_G32, 0, 1, INT4_MAX_ZERO + 1, 1));
    cr_assert_not(packs_with(FORMAT_INT4_G32, 0, FLT_MAX, 0, 1), "it rounds to infinity");
}

static const float *widened(struct stage *stage, struct matrix_part part, int columns)
{
    float *values = stage_new(stage, sizeof *values * part.rows * columns);
    for (size_t row = 0; row < (size_t)part.rows; row++)
        format_widen(values + row * columns, (const char *)part.data + row * format_row_bytes(part.format, columns),
                     part.format, columns);
    return values;
}

/* The weights of one input are decoded in registers, and those of more beforehand. */
static void check_linear_bits(struct stage *stage, enum format gates, enum format ups, int inputs)
{
    enum { MAX_INPUTS = 5 };
    struct matrix packed = {.rows = 2 * ROWS, .columns = COLUMNS, .part_count = 2}, decoded = packed;
    for (int i = 0; i < 2; i++) {
        packed.parts[i] = part_random(stage, i ? ups : gates, ROWS, COLUMNS, i);
        decoded.parts[i] = (struct matrix_part){widened(stage, packed.parts[i], COLUMNS), FORMAT_F32, ROWS};
    }
    float out[2][MAX_INPUTS][ROWS] = {0};
    const void *in = table_random(stage, FORMAT_F32, inputs, COLUMNS, 1, 2).data;
    for (int i = 0; i < 2; i++)
        cpu_ops.linear(stage->device, &(struct linear_args){out[i], ROWS, in, inputs, .weight = i ? &packed : &decoded,
                                                            .epilogue = EPILOGUE_SWIGLU});
    cr_assert_arr_eq(out[0], out[1], sizeof out[0], "formats %d and %d, %d inputs", gates, ups, inputs);
}

Test(quantised, linear_gives_the_bits_that_the_decoded_matrix_does)
{
    for (enum vector_path path = 0; path < PATHS; path++) {
        for (enum format format = FORMAT_FP8; format <= FORMAT_LAST; format++) {
            struct stage stage;
            host_open(&stage, path);
            check_linear_bits(&stage, format, FORMAT_K4, 1);
            check_linear_bits(&stage, FORMAT_K6, format, 5);
            host_close(&stage);
        }
    }
}

static const float *seeded(struct stage *stage, enum format format, int rows, struct noise_window window)
{
    void *data = stage_new(stage, rows * format_row_bytes(format, (int)window.width));
    cpu_ops.fill_random(stage->device, data, format, (size_t)rows * window.width, window);
    return widened(stage, (struct matrix_part){data, format, rows}, (int)window.width);
}

Test(quantised, seeded_weights_spread_like_uniform_ones_and_a_slice_holds_what_the_whole_does)
{
    enum { FIRST_ROW = 7, FIRST_COLUMN = 384, WIDTH = 640, FIRST = FIRST_ROW * COLUMNS + FIRST_COLUMN };
    struct stage stage;
    host_open(&stage, PATH_BEST);
    for (enum format format = FORMAT_FP8; format <= FORMAT_LAST; format++) {
        const float *whole = seeded(&stage, format, ROWS, (struct noise_window){1, -3, 3, 0, COLUMNS, 0});
        const float *slice =
            seeded(&stage, format, ROWS - FIRST_ROW, (struct noise_window){1, -3, 3, FIRST, WIDTH, COLUMNS - WIDTH});
        for (size_t row = 0; row < ROWS - FIRST_ROW; row++)
            cr_assert_arr_eq(slice + row * WIDTH, whole + FIRST + row * COLUMNS, WIDTH * sizeof *slice);
        double sum = 0, squares = 0;
        for (int i = 0; i < ROWS * COLUMNS; i++)
            sum += whole[i], squares += (double)whole[i] * whole[i];
        expect_near(sum / (ROWS * COLUMNS), 0, 0.05);
        expect_near(sqrt(squares / (ROWS * COLUMNS)), sqrt(3), 0.15);
    }
    host_close(&stage);
}

/* Quantised weights on x86-64 with AVX2, FMA and F16C: bound by decoding them. Any thread.
 *
 * A run's levels become a register of unsigned bytes, from which one shuffle takes an octet. A weight is then one fused
 * multiply-add, which rounds where quantised_widen() does: the offset that it adds is exact. */
#include "kernels/cpu/vector.h"

#ifdef __x86_64__

#include <sys/param.h>

#include "kernels/codebook.h"
#include "kernels/cpu/vector_x86.h"

/* Inlined where its format is a constant. */
#define SPECIALISED AVX2 static inline __attribute__((always_inline))

enum {
    REGISTER_OUTPUTS = 4,
    HALF_RUN = QUANTISED_RUN_COLUMNS / 2,
    STEP_HALVES = 2 * STEP_RUNS,
    E2M1_BIAS = 16, /* of twice the level */
    IQ4_BIAS = 128,
};

SPECIALISED bool is_e2m1(enum format format)
{
    return format == FORMAT_NVFP4 || format == FORMAT_MXFP4;
}

SPECIALISED bool has_level_bytes(enum format format)
{
    return quantised_bits(format) == 8 || quantised_has_codebook(format);
}

/* A step of one row. A weight is level * scale + offset, with those of its half of a run. */
struct step {
    const char *codes, *entry;
    float scales[STEP_HALVES], offsets[STEP_HALVES];
};

/* K2 to K6, whose scales would otherwise take as long as their codes. */
SPECIALISED void read_k_scales(struct step *step, const char *entry, enum format format)
{
    __m128 outer = _mm_cvtph_ps(_mm_cvtsi32_si128((int)quantised_word(entry, 0)));
    __m128i bytes = _mm_loadl_epi64((const __m128i *)(entry + sizeof(uint32_t)));
    __m256i own = quantised_has_minimum(format) ? _mm256_cvtepu8_epi32(bytes) : _mm256_cvtepi8_epi32(bytes);
    __m256 inner = _mm256_cvtepi32_ps(own), minimums = _mm256_movehdup_ps(inner);
    if (format == FORMAT_K2) {
        inner = _mm256_cvtepi32_ps(_mm256_and_si256(own, _mm256_set1_epi32(0xf)));
        minimums = _mm256_cvtepi32_ps(_mm256_srli_epi32(own, 4));
    } else if (quantised_has_minimum(format)) {
        inner = _mm256_moveldup_ps(inner);
    }
    __m256 scales = inner * outer[0];
    _mm256_storeu_ps(step->scales, scales);
    _mm256_storeu_ps(step->offsets, quantised_has_minimum(format)
                                        ? minimums * -outer[1]
                                        : scales * -(float)(1 << (quantised_bits(format) - 1)));
}

SPECIALISED void read_step(struct step *step, const char *row, enum format format, int columns, int column)
{
    step->codes = row + quantised_step_offset(format, column);
    const char *entry = step->entry = row + quantised_scale_offset(format, column);
    if (format >= FORMAT_K2 && format <= FORMAT_K6) {
        read_k_scales(step, entry, format);
        return;
    }
    float row_scale = quantised_row_scale(row, format, columns);
#pragma GCC unroll 8
    for (int first = 0; first < QUANTISED_STEP_COLUMNS; first += quantised_group(format)) {
        struct group_scales scales = quantised_scales(format, quantised_run_entry(entry, format, first), first);
        float scale = scales.outer * scales.inner * row_scale * (is_e2m1(format) ? 0.5F : 1);
        int zero = is_e2m1(format) ? E2M1_BIAS : format == FORMAT_IQ4 ? IQ4_BIAS : scales.zero;
        step->scales[first / HALF_RUN] = scale;
        step->offsets[first / HALF_RUN] = format == FORMAT_INT5 ? scales.inner_minimum : (float)-zero * scale;
    }
}

/* As quantised_four_codes() has them: the first four of each octet in the low half, and the second in the high. */
SPECIALISED __m256i read_plane(const char *plane, int bits, unsigned run)
{
    __m128i words = _mm_loadu_si128((const __m128i *)(plane + plane_offset(bits, run * QUANTISED_RUN_COLUMNS)));
    __m256i shifts = _mm256_add_epi32(_mm256_setr_epi32(0, 0, 0, 0, bits, bits, bits, bits),
                                      _mm256_set1_epi32(plane_shift(bits, (int)run, 0)));
    return _mm256_srlv_epi32(_mm256_broadcastsi128_si256(words), shifts) & _mm256_set1_epi8((char)((1 << bits) - 1));
}

/* Unless the levels come as bytes already. */
SPECIALISED __m256i read_run(const struct step *step, enum format format, unsigned run)
{
    int low_bits = quantised_low_bits(format), high_bits = quantised_high_bits(format);
    if (has_level_bytes(format))
        return _mm256_setzero_si256();
    __m256i codes = read_plane(step->codes, low_bits, run);
    if (high_bits)
        return codes |
               _mm256_slli_epi32(read_plane(step->codes + QUANTISED_STEP_COLUMNS / OCTET * low_bits, high_bits, run),
                                 low_bits);
    if (format != FORMAT_IQ4 && !is_e2m1(format))
        return codes;
    __m128i table = format == FORMAT_IQ4 ? _mm_set_epi64x(IQ4_LAST_LEVELS, (int64_t)IQ4_FIRST_LEVELS)
                                         : _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    table = _mm_add_epi8(table, _mm_set1_epi8((char)(format == FORMAT_IQ4 ? IQ4_BIAS : E2M1_BIAS)));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes);
}

/* An E4M3's bits, moved to their places in an F16, are short of a factor of 256. */
SPECIALISED __m256 read_bytes(const char *codes, enum format format)
{
    __m128i bytes = _mm_loadl_epi64((const __m128i *)codes);
    if (format == FORMAT_INT8)
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    __m128i halves = _mm_and_si128(_mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7), _mm_set1_epi16(~0x4000));
    return _mm256_cvtph_ps(halves) * 256;
}

/* `column` counts from the step's first. */
SPECIALISED __m256 look_up_levels(const struct step *step, enum format format, int column)
{
    const char *high_plane = step->codes + QUANTISED_STEP_COLUMNS / OCTET * 2;
    struct signed_octet octet =
        codebook_octet(format, quantised_word(step->codes, plane_offset(2, column)),
                       format == FORMAT_IQ3 ? quantised_word(high_plane, plane_offset(1, column)) : 0,
                       quantised_run_entry(step->entry, format, column), column);
    __m128i bytes = _mm_cvtsi64_si128((int64_t)(octet.magnitudes[0] | (uint64_t)octet.magnitudes[1] << 32));
    __m256i signs =
        _mm256_sllv_epi32(_mm256_set1_epi32((int)octet.signs), _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24));
    return _mm256_xor_ps(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)),
                         _mm256_castsi256_ps(signs & _mm256_set1_epi32(INT32_MIN)));
}

/* From the order of the columns to that of octet_weights(), or back. */
SPECIALISED __m256 swap_middle_pairs(__m256 octet, enum format format)
{
    return has_level_bytes(format)
               ? octet
               : _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(octet), _MM_SHUFFLE(3, 1, 2, 0)));
}

SPECIALISED __m256 octet_weights(const struct step *step, enum format format, __m256i bytes, unsigned run, int octet)
{
    int group = quantised_group(format), low = (int)0x80808000 + 4 * octet; /* the other three bytes are zeros */
    unsigned half = group > QUANTISED_RUN_COLUMNS ? 0 : 2 * run + (group == HALF_RUN ? octet / 2 : 0);
    if (quantised_has_codebook(format))
        return look_up_levels(step, format, (int)run * QUANTISED_RUN_COLUMNS + octet * OCTET) * step->scales[half];
    __m256i choice = _mm256_setr_epi32(low, low + 2, low + 1, low + 3, low, low + 2, low + 1, low + 3);
    __m256 levels = quantised_bits(format) == 8
                        ? read_bytes(step->codes + run * QUANTISED_RUN_COLUMNS + octet * OCTET, format)
                        : _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, choice));
    return _mm256_fmadd_ps(levels, _mm256_set1_ps(step->scales[half]), _mm256_set1_ps(step->offsets[half]));
}

SPECIALISED unsigned step_runs(int columns, int first)
{
    return MIN(QUANTISED_STEP_COLUMNS, columns - first) / QUANTISED_RUN_COLUMNS;
}

SPECIALISED void widen(float *out, const char *row, enum format format, int columns)
{
    size_t row_bytes = format_row_bytes(format, columns);
    for (int first = 0; first < columns; first += QUANTISED_STEP_COLUMNS) {
        struct step step;
        read_step(&step, row, format, columns, first);
        __builtin_prefetch(step.codes + row_bytes, 0, PREFETCH_TO_L2);
        for (unsigned run = 0; run < step_runs(columns, first); run++) {
            __m256i bytes = read_run(&step, format, run);
#pragma GCC unroll 4
            for (int octet = 0; octet < RUN_OCTETS; octet++, out += OCTET)
                _mm256_storeu_ps(out, swap_middle_pairs(octet_weights(&step, format, bytes, run, octet), format));
        }
    }
}

/* Beyond the last output, a tile repeats it. */
SPECIALISED void multiply_tile(const struct product *product, enum format format, int first_output)
{
    int columns = product->columns, outputs = MIN(REGISTER_OUTPUTS, product->outputs - first_output);
    size_t row_bytes = format_row_bytes(format, columns);
    const char *tile = (const char *)product->weight + first_output * row_bytes;
    const float *in = product->in;
    __m256 sums[REGISTER_OUTPUTS] = {0};
    for (int first = 0; first < columns; first += QUANTISED_STEP_COLUMNS) {
        struct step steps[REGISTER_OUTPUTS];
        for (int i = 0; i < REGISTER_OUTPUTS; i++) {
            read_step(&steps[i], tile + MIN(i, outputs - 1) * row_bytes, format, columns, first);
            for (int line = 0; line < QUANTISED_STEP_COLUMNS / OCTET * quantised_bits(format); line += CACHE_LINE_BYTES)
                __builtin_prefetch(steps[i].codes + REGISTER_OUTPUTS * row_bytes + line, 0, PREFETCH_TO_L2);
        }
        for (unsigned run = 0; run < step_runs(columns, first); run++) {
            __m256 inputs[RUN_OCTETS];
#pragma GCC unroll 4
            for (int octet = 0; octet < RUN_OCTETS; octet++, in += OCTET)
                inputs[octet] = swap_middle_pairs(_mm256_loadu_ps(in), format);
#pragma GCC unroll 4
            for (int i = 0; i < REGISTER_OUTPUTS; i++) {
                __m256i bytes = read_run(&steps[i], format, run);
#pragma GCC unroll 4
                for (int octet = 0; octet < RUN_OCTETS; octet++)
                    sums[i] =
                        _mm256_fmadd_ps(inputs[octet], octet_weights(&steps[i], format, bytes, run, octet), sums[i]);
            }
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < REGISTER_OUTPUTS; i++)
        product->out[first_output + MIN(i, outputs - 1)] = sum_eight_lanes(swap_middle_pairs(sums[i], format));
}

AVX2 void quantised_avx2_multiply(const struct product *product)
{
#define MULTIPLY(name, ...)                                                                                            \
    for (int output = 0; product->format == (name) && output < product->outputs; output += REGISTER_OUTPUTS)           \
        multiply_tile(product, name, output);
    QUANTISED_FORMATS(MULTIPLY)
}

AVX2 void quantised_avx2_widen(float *out, const void *row, enum format format, int columns)
{
#define WIDEN(name, ...)                                                                                               \
    if (format == (name))                                                                                              \
        widen(out, row, name, columns);
    QUANTISED_FORMATS(WIDEN)
}

#endif

/* Packs rows into the quantised formats, and decodes them in plain C. Any thread. */
#include "kernels/codebook.h"
#include "kernels/cpu/format.h"

enum { E4M3_SIGN = 0x80, E4M3_NAN = 0x7f, HEADROOM = 512 /* above any level */ };

static const uint64_t EACH_BYTE = 0x0101010101010101;

/* Adds an octet's `bits` lowest bits, from a byte each, to its word of a plane. */
FORMAT_RULE void pack_plane(uint32_t *word, int bits, int run, uint64_t codes)
{
    codes &= ((1U << bits) - 1) * EACH_BYTE;
    /* Each code joins the one two columns before it, and then the bytes come together. */
    uint64_t pairs = (codes | codes >> (16 - bits)) & 0x0000ffff0000ffff;
    uint64_t bytes = (pairs & 0xff) | (pairs >> 24 & 0xff00) | (pairs << 8 & 0xff0000) | (pairs >> 16 & 0xff000000);
    *word |= (uint32_t)bytes << plane_shift(bits, run, 0);
}

/* False for a code that is too wide, or NaN. */
FORMAT_RULE bool pack_octet(char *row, enum format format, int column, const uint8_t *from)
{
    int low_bits = quantised_low_bits(format), high_bits = quantised_high_bits(format), run = quantised_run_of(column);
    uint64_t codes;
    memcpy(&codes, from, sizeof codes);
    if (quantised_has_codebook(format)) {
        memcpy(row + quantised_codes_offset(format, column) + codebook_shift(low_bits, run) / 8, from, low_bits);
        if (high_bits)
            row[quantised_high_offset(format, column) + codebook_shift(high_bits, run) / 8] = (char)from[low_bits];
        return true;
    }
    if (low_bits == 8) {
        memcpy(row + quantised_codes_offset(format, column), &codes, sizeof codes);
        return format != FORMAT_FP8 || !(((codes & E4M3_NAN * EACH_BYTE) + EACH_BYTE) & E4M3_SIGN * EACH_BYTE);
    }
    pack_plane((uint32_t *)(row + quantised_codes_offset(format, column)), low_bits, run, codes);
    if (high_bits)
        pack_plane((uint32_t *)(row + quantised_high_offset(format, column)), high_bits, run, codes >> low_bits);
    return !(codes & ~(((1U << quantised_bits(format)) - 1) * EACH_BYTE));
}

FORMAT_RULE bool pack_runs(char *to, enum format format, int columns, const struct plain_run *run)
{
    bool ok = true;
    for (int column = 0; column < columns; column += QUANTISED_RUN_COLUMNS, run++) {
        for (int octet = 0; octet < QUANTISED_RUN_COLUMNS; octet += OCTET)
            ok &= pack_octet(to, format, column + octet, run->codes + octet);
        quantised_set_run_entry(to, format, column, run->entry);
        struct group_scales scales = quantised_scales(format, run->entry, 0);
        ok &= isfinite(scales.outer * scales.inner * HEADROOM) && isfinite(scales.outer_minimum * scales.inner_minimum);
    }
    return ok;
}

bool quantised_pack_runs(void *to, enum format format, int columns, const struct plain_run *runs)
{
    memset(to, 0, format_row_bytes(format, columns));
#define PACK(name, ...)                                                                                                \
    if (format == (name))                                                                                              \
        return pack_runs(to, name, columns, runs);
    QUANTISED_FORMATS(PACK)
    return false;
}

static bool pack_e4m3(uint8_t *to, float value)
{
    float magnitude = fabsf(value);
    if (!(magnitude <= e4m3_to_float(E4M3_NAN - 1)))
        return false;
    uint32_t code =
        magnitude < 0x1p-6F ? (uint32_t)(magnitude * 0x1p9F) : (float_to_bits(magnitude) >> 20) - ((127 - 7) << 3);
    *to = (uint8_t)(code | (signbit(value) ? E4M3_SIGN : 0));
    return e4m3_to_float(*to) == value;
}

static bool make_entry(struct run_entry *entry, enum format format, const struct plain_row *row, int column)
{
    int group = column / quantised_group(format);
    float scale = row->scales[group];
    if (format == FORMAT_NVFP4) {
        uint8_t first = 0, second = 0;
        bool ok = pack_e4m3(&first, scale) && pack_e4m3(&second, row->scales[group + 1]);
        *entry = (struct run_entry){.own = first | second << 8};
        return ok;
    }
    uint32_t word = float_to_bits(scale);
    if (format != FORMAT_FP8)
        word = ((word + INT4_ZERO_MASK / 2) & ~(uint32_t)INT4_ZERO_MASK) | row->zeros[group];
    *entry = (struct run_entry){word, word};
    return isfinite(scale) && (format == FORMAT_FP8 || row->zeros[group] <= INT4_MAX_ZERO);
}

bool quantised_pack(void *to, enum format format, int columns, const struct plain_row *row)
{
    struct plain_run runs[QUANTISED_MAX_COLUMNS / QUANTISED_RUN_COLUMNS], *run = runs;
    for (int column = 0; column < columns; column += QUANTISED_RUN_COLUMNS, run++) {
        memcpy(run->codes, row->codes + column, sizeof run->codes);
        if (!make_entry(&run->entry, format, row, column))
            return false;
    }
    bool ok = quantised_pack_runs(to, format, columns, runs);
    if (format != FORMAT_NVFP4)
        return ok;
    memcpy((char *)to + quantised_blocks_bytes(format, columns), &row->row_scale, sizeof row->row_scale);
    return ok && isfinite(row->row_scale);
}

FORMAT_RULE float level_of(enum format format, uint32_t code, int zero)
{
    if (format == FORMAT_FP8)
        return e4m3_to_float(code);
    if (format == FORMAT_NVFP4 || format == FORMAT_MXFP4)
        return e2m1_to_float(code);
    return (float)(format == FORMAT_IQ4    ? iq4_level(code)
                   : format == FORMAT_INT8 ? signed_byte(code)
                                           : (int)code - zero);
}

/* Each column shifts its own code down, which NEON and AVX2 do for all at once. */
FORMAT_RULE void widen_octet(float *out, const uint8_t *row, enum format format, int column, int zero, float scale,
                             float minimum)
{
    int low_bits = quantised_low_bits(format), high_bits = quantised_high_bits(format), run = quantised_run_of(column);
    const uint8_t *codes = row + quantised_codes_offset(format, column);
    uint32_t low = quantised_word(codes, 0) >> plane_shift(low_bits, run, 0);
    uint32_t high =
        high_bits ? quantised_word(row, quantised_high_offset(format, column)) >> plane_shift(high_bits, run, 0) : 0;
#pragma omp simd
    for (int i = 0; i < OCTET; i++) {
        uint32_t code = (low >> plane_shift(low_bits, 0, i) & ((1U << low_bits) - 1)) |
                        (high >> plane_shift(high_bits, 0, i) & ((1U << high_bits) - 1)) << low_bits;
        out[i] = level_of(format, low_bits == 8 ? codes[i] : code, zero) * scale + minimum;
    }
}

FORMAT_RULE void look_up_octet(float *out, const uint8_t *row, enum format format, int column, float scale)
{
    uint32_t high = quantised_high_bits(format) ? quantised_word(row, quantised_high_offset(format, column)) : 0;
    struct signed_octet octet = codebook_octet(format, quantised_word(row, quantised_codes_offset(format, column)),
                                               high, quantised_run_entry(row, format, column), column);
    for (int i = 0; i < OCTET; i++) {
        float weight = (float)(octet.magnitudes[i / 4] >> i % 4 * 8 & 0xff) * scale;
        out[i] = float_from_bits(float_to_bits(weight) ^ octet.signs >> i << 31);
    }
}

FORMAT_RULE void widen(float *restrict out, const uint8_t *row, enum format format, int columns)
{
    float row_scale = quantised_row_scale(row, format, columns);
    for (int column = 0; column < columns; column += 2 * OCTET) {
        struct group_scales scales = quantised_scales(format, quantised_run_entry(row, format, column), column);
        float scale = scales.outer * scales.inner * row_scale, minimum = scales.outer_minimum * scales.inner_minimum;
        if (quantised_has_codebook(format)) {
            look_up_octet(out + column, row, format, column, scale);
            look_up_octet(out + column + OCTET, row, format, column + OCTET, scale);
        } else {
            widen_octet(out + column, row, format, column, scales.zero, scale, minimum);
            widen_octet(out + column + OCTET, row, format, column + OCTET, scales.zero, scale, minimum);
        }
    }
}

void quantised_widen(float *out, const void *row, enum format format, int columns)
{
#define WIDEN(name, ...)                                                                                               \
    if (format == (name))                                                                                              \
        widen(out, row, name, columns);
    QUANTISED_FORMATS(WIDEN)
}

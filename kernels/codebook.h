/* The formats IQ2 and IQ3 of quantised.h, whose codes choose magnitudes from a table. Any thread of the host, or in a
 * .cu file of the device.
 *
 * An octet has two bytes in its word of the low plane, and IQ3's has one in that of the high plane too. They are the
 * low bits of its indices and then a sign for each column, the first lowest. IQ2 has one index for all eight columns,
 * and IQ3 one for each four. The second byte of a run's own bits has two more bits of index for each octet, and an
 * index's top bit is a whole step's: it follows the F16 in the shared word. */
#pragma once

#include "kernels/codebook_tables.h"
#include "kernels/quantised.h"

#ifdef __CUDACC__
#define CODEBOOK_RULE __device__ static __forceinline__
#else
#define CODEBOOK_RULE FORMAT_RULE
#endif

struct signed_octet {
    uint32_t magnitudes[2]; /* a byte a column, below 128 */
    uint32_t signs;
};

/* The bits of an index but for its top one. */
FORMAT_FACT int codebook_run_bits(enum format format)
{
    return format == FORMAT_IQ2 ? 10 : 9;
}

/* From the words of its planes. */
CODEBOOK_RULE struct signed_octet codebook_octet(enum format format, uint32_t low, uint32_t high,
                                                 struct run_entry entry, unsigned column)
{
    int run = quantised_run_of(column);
    uint32_t bytes = low >> codebook_shift(2, run), more = entry.own >> (8 + column / OCTET % RUN_OCTETS * 2);
    uint32_t top = (entry.shared >> 16 & 1) << codebook_run_bits(format);
    struct signed_octet octet;
    if (format == FORMAT_IQ2) {
        uint64_t pattern;
        size_t index = (bytes & 0xff) | (more & 3) << 8 | top;
        memcpy(&pattern, __builtin_assume_aligned(&IQ2_CODEBOOK[2 * index], sizeof pattern), sizeof pattern);
        octet.magnitudes[0] = (uint32_t)pattern;
        octet.magnitudes[1] = (uint32_t)(pattern >> 32);
        octet.signs = bytes >> 8 & 0xff;
    } else {
        octet.magnitudes[0] = IQ3_CODEBOOK[(bytes & 0xff) | (more & 1) << 8 | top];
        octet.magnitudes[1] = IQ3_CODEBOOK[(bytes >> 8 & 0xff) | (more & 2) << 7 | top];
        octet.signs = high >> codebook_shift(1, run) & 0xff;
    }
    return octet;
}

/* Adds to a run whose entry has its scales. `indices` are one or two, and all of a step's have the same top bit. */
CODEBOOK_RULE void codebook_set_octet(struct plain_run *run, enum format format, int octet, const uint32_t *indices,
                                      uint8_t signs)
{
    int count = quantised_bits(format) - 1, run_bits = codebook_run_bits(format);
    for (int i = 0; i < count; i++) {
        run->codes[octet * OCTET + i] = (uint8_t)indices[i];
        run->entry.own |= (indices[i] & ((1U << run_bits) - 1)) >> 8 << (8 + 2 * octet + i);
    }
    run->codes[octet * OCTET + count] = signs;
    run->entry.shared |= indices[0] >> run_bits << 16;
}

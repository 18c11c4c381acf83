/* What the inner loops for AVX2 and for AVX-512 share. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/vector.h"

enum { PREFETCH_TO_L2 = 2 };

/* Makes floats of 8 BF16 values that are in both halves of a register. It is one shuffle, where widening and shifting
 * would take a port from the multiplications. */
#define BF16_WIDENING_SHUFFLE                                                                                          \
    _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, \
                     13, -1, -1, 14, 15)

void vector_avx2_multiply(const struct product *product);

/* Floats as integers of the same order, so that one comparison ranks a token by value and then by id. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"

constexpr uint32_t SIGN_BIT = 0x80000000;

DEVICE uint32_t order_of(float value)
{
    uint32_t bits = __float_as_uint(value == 0 ? 0 : value);
    return bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
}

DEVICE float value_of_order(uint32_t order)
{
    return __uint_as_float(order & SIGN_BIT ? order & ~SIGN_BIT : ~order);
}

/* Larger for a larger value, and among equals for a lower id. 0 is below every token. */
typedef unsigned long long ranking;

DEVICE ranking ranking_of(float value, int token)
{
    return (ranking)order_of(value) << 32 | ~(uint32_t)token;
}

DEVICE int ranked_token(ranking r)
{
    return ~(uint32_t)r;
}

DEVICE float ranked_value(ranking r)
{
    return value_of_order(r >> 32);
}

/* The softmax of one query over part of its keys, and how two of those become one. */
#pragma once

#include "kernels/cuda/attention.cuh"

constexpr int HEAD_QUADS = HEAD / 4;

struct partial {
    float4 out[HEAD_QUADS];
    float largest, sum, padding[2];
};

DEVICE void join(float4 &out, float &largest, float &sum, float4 more_out, float more_largest, float more_sum)
{
    float top = fmaxf(largest, more_largest);
    float kept = fast_exp2(largest - top), added = fast_exp2(more_largest - top);
    out = kept * out + added * more_out;
    sum = kept * sum + added * more_sum;
    largest = top;
}

/* A stage on the CPU, whose memory a test can read and write directly. One thread. */
#pragma once

#include <criterion/criterion.h>

#include "kernels/cpu/cpu.h"
#include "test/kernels/stage.h"

enum vector_path { PATH_BEST, PATH_AVX2, PATH_PORTABLE, PATHS };

static inline void host_open(struct stage *stage, enum vector_path path)
{
    char message[DEVICE_MESSAGE_BYTES];
    cr_assert(stage_open(stage, &cpu_ops, false, message), "%s", message);
    if (path == PATH_AVX2 && vector_avx2())
        stage->device->vector = vector_avx2();
    if (path == PATH_PORTABLE)
        stage->device->vector = &vector_portable;
}

static inline void host_close(struct stage *stage)
{
    stage_clear(stage);
    cr_assert_eq(stage->record.fault.length, 0, "%s", buffer_text(&stage->record.fault));
    stage_close(stage);
}

/* Relative to 1 or to `wanted`, whichever is larger. A passing Criterion assertion is too slow for every value. */
static inline void expect_near(double got, double wanted, double tolerance)
{
    if (!(fabs(got - wanted) <= tolerance * fmax(1, fabs(wanted))))
        cr_assert_fail("%.9g is not %.9g", got, wanted);
}

static inline double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static inline double silu(double x)
{
    return x * sigmoid(x);
}

static inline double sum_of_squares(const double *x, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

static inline void rms_norm(double *x, const float *weight, int count, double epsilon)
{
    double scale = 1 / sqrt(sum_of_squares(x, count) / count + epsilon);
    for (int i = 0; i < count; i++)
        x[i] *= scale * weight[i];
}

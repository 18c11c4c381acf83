/* The CUDA back end against the CPU's. One test holds every case, because each test pays for a CUDA context. */
#include <criterion/criterion.h>

#include "test/kernels/suite.h"

enum { HANG_SECONDS = 120 };

static void expect_agreement(bool portable)
{
    struct suite_result result = suite_run(&(struct suite){.portable = portable, .deadline_seconds = HANG_SECONDS});
    cr_assert_eq(result.failed, 0, "see the lines that start with FAIL");
    cr_assert_gt(result.passed, 0);
}

Test(gpu, every_op_agrees_with_the_cpu)
{
    expect_agreement(false);
}

Test(gpu, every_portable_op_agrees_with_the_cpu)
{
    expect_agreement(true);
}

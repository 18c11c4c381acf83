/* What one compilation may still spend, and its first error. A step is about one table look-up or one stored word.
 *
 * After a failure every function returns promptly, with a harmless value. */
#pragma once

#include <stddef.h>

#include "engine/base/error.h"

enum { WORK_MAX_STEPS = 12000000 };

struct work {
    size_t steps;
    bool failed;
    bool placed; /* the error already says where it arose */
    struct error error;
};

/* Gives false. */
#define work_fail(work, ...)                                                                                           \
    ((work)->failed ? false : ((work)->failed = true, error_set(&(work)->error, ERROR_INVALID, __VA_ARGS__)))

/* Whether the work may go on. */
static inline bool work_spend(struct work *work, size_t steps)
{
    work->steps += steps;
    if (work->steps > WORK_MAX_STEPS)
        return work_fail(work, "too complex: it takes more than %d steps to compile", WORK_MAX_STEPS);
    return !work->failed;
}

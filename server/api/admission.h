/* The bounds on the work that has been accepted and not yet done. Any thread. */
#pragma once

#include <pthread.h>
#include <stddef.h>

#include "engine/base/error.h"

struct workload {
    size_t sequences;     /* running or waiting; each choice of each prompt is one */
    size_t prompt_tokens; /* of those that have no output yet */
};

struct admission {
    struct workload limit;
    pthread_mutex_t lock;
    struct workload held;
};

/* Refuses with ERROR_OVERLOADED once a limit is reached. Until then a request of any size gets in, so a large one is
 * never refused for ever. */
bool admission_enter(struct admission *admission, struct workload request, struct error *err);
void admission_release(struct admission *admission, struct workload done);

/* The clock behind every duration and deadline. Any thread. */
#pragma once

#include <time.h>

/* Monotonic seconds. */
static inline double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Runs the table of cases on a back end, and prints a line for each.
 *
 * The cases run in a child process. If one breaks the device, crashes or hangs, a new child takes up the rest. So the
 * caller must not yet have used OpenMP or a GPU. */
#pragma once

#include "kernels/ops.h"

struct suite {
    const struct ops *ops; /* NULL loads `library` */
    const char *library;   /* NULL is the one in this program's build folder */
    bool timing, small_only, portable;
    bool unguarded;            /* leaves the edges of buffers to a sanitizer */
    const char *filter;        /* parts of names, separated by commas; NULL takes all */
    unsigned deadline_seconds; /* of a case on the back end under test; 0 is none */
};

struct suite_result {
    int passed, failed; /* a back end that cannot be opened is one failure */
};

struct suite_result suite_run(const struct suite *suite);

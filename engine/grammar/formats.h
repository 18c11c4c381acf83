/* The values of the "format" keyword. Any thread. */
#pragma once

#include <stdbool.h>

struct format {
    const char *name;
    const char *pattern;           /* only valid texts match it; NULL if the format says nothing of a text */
    const char *minimum, *maximum; /* of an integer format */
    bool needs_pattern;            /* it only names the "pattern" that stands beside it */
};

/* NULL if the format is unknown. */
const struct format *format_find(const char *name);

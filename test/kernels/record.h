/* What a case saw on one back end, and how that compares with what it saw on another. One thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "engine/base/buffer.h"

/* One kind of output. Errors are RMS differences over the RMS of the reference: of all its rows, and of the worst.
 * Tolerances of zero mean that its values are 32-bit words, which must be equal. */
struct measure {
    const char *name;
    const char *group, *index; /* what the two numbers of a place mean */
    double rms_tolerance, row_tolerance;
};

struct place {
    int group, index;
};

struct record_row {
    struct place place;
    size_t start;
    int columns;
};

/* The rows of one measure, in the order seen. */
struct channel {
    const struct measure *measure;
    struct record_row *rows;
    size_t row_count, row_capacity;
    float *values;
    size_t value_count, value_capacity;
};

enum { RECORD_MAX_CHANNELS = 6 };

/* A zeroed one is empty. */
struct record {
    struct channel channels[RECORD_MAX_CHANNELS];
    int channel_count;
    struct buffer fault; /* the first thing that was wrong in itself, such as a write out of bounds */
};

/* Returns the new row's values, to be filled before the next call. */
float *record_add_row(struct record *record, const struct measure *measure, struct place place, int columns);
void record_fault(struct record *record, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Describes each channel's errors, and where the first bad value is. NaN is bad on either side. */
bool record_compare(const struct record *tested, const struct record *reference, struct buffer *report);
void record_free(struct record *record);

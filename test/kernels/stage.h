/* One back end, set up to run a case: poisoned memory between guards, and the record of what came out. One thread.
 *
 * A case is written once, for any stage, and makes its inputs from seeds. Running it on two stages gives two records.
 */
#pragma once

#include "kernels/ops.h"
#include "test/kernels/record.h"

enum {
    POISON = 0xff, /* NaN in every format, and -1 */
    STAGE_GUARD_BYTES = 4096,
    STAGE_MAX_ROWS = 8192,
    STAGE_MAX_SEGMENTS = 144,
    STAGE_MAX_TILES = STAGE_MAX_ROWS / TILE_ROWS + STAGE_MAX_SEGMENTS,
    PUBLISHED_VOCAB_SIZE = 248320,
    PUBLISHED_MAX_PAGES = 262144 / PAGE_TOKENS,
};

#define LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))

struct allocation {
    char *start; /* of the first guard */
    size_t bytes;
};

struct stage {
    const struct ops *ops;
    struct device *device;
    size_t guard_bytes;
    struct allocation *allocations;
    size_t allocation_count, allocation_capacity;
    struct record record;
};

/* Rows in device memory. */
struct table {
    void *data;
    enum format format;
    int rows, columns, stride;
};

/* The rows of a table that an op should have written, and where the first belongs. */
struct span {
    int first_row, rows;
    struct place place;
};

bool stage_open(struct stage *stage, const struct ops *ops, bool portable, char message[DEVICE_MESSAGE_BYTES]);
void stage_close(struct stage *stage);
/* False if the device has failed, which is then the record's fault. */
bool stage_wait(struct stage *stage);
/* Ends a case: checks the guards and releases its memory. */
void stage_clear(struct stage *stage);

void *stage_new(struct stage *stage, size_t bytes) __attribute__((returns_nonnull));
void *stage_copy(struct stage *stage, const void *from, size_t bytes);
/* A host copy, to be freed. */
void *stage_fetch(struct stage *stage, const void *memory, size_t bytes);
void stage_expect_poison(struct stage *stage, const void *memory, size_t bytes, const char *what);
void stage_record_words(struct stage *stage, const struct measure *measure, struct place place, const void *words,
                        int count);
/* Records `rows` rows of device memory as one group. */
void stage_record_word_rows(struct stage *stage, const struct measure *measure, int group, const void *memory, int rows,
                            int columns);

struct table table_new(struct stage *stage, enum format format, int rows, int columns, int stride);
void table_poison(struct stage *stage, const struct table *table);
/* `values` is packed. The table's padding stays poisoned. */
void table_write(struct stage *stage, const struct table *table, const float *values);
/* Packed, and filled by random_fill(). */
struct table table_random(struct stage *stage, enum format format, int rows, int columns, uint64_t seed, float bound);
/* Packed, and filled on the device: too large to make on the host. */
struct table table_noise(struct stage *stage, enum format format, int rows, int columns, float bound);
/* Records the spans. Everything else in the table, its padding included, must still be poison. */
void table_record(struct stage *stage, const struct table *table, const struct measure *measure,
                  const struct span *spans, int span_count);
void table_record_all(struct stage *stage, const struct table *table, const struct measure *measure, int group);

/* Uniform, and exact in BF16, so that every back end gets the same numbers. */
void random_fill(float *values, size_t count, uint64_t seed, float low, float high);

static inline int round_up(int value, int multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

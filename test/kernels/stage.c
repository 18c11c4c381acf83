/* Moves a case's data to and from a back end. One thread. */
#include "test/kernels/stage.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"

enum { PARALLEL_VALUES = 1 << 18 };

/* The largest of each size among the cases. */
static const struct workload workload = {
    .rows = STAGE_MAX_ROWS,
    .segments = STAGE_MAX_SEGMENTS,
    .tiles = STAGE_MAX_TILES,
    .logit_rows = STAGE_MAX_SEGMENTS,
    .hidden = 8192,
    .ffn = 17408,
    .experts = MAX_EXPERTS,
    .chosen_experts = 8,
    .expert_width = 1024,
    .key_heads = 16,
    .value_heads = 48,
    .query_heads = 32,
    .kv_heads = 4,
    .indexer = {MAX_INDEX_HEADS, MAX_INDEX_DIM, 4, 512},
    .max_pages = PUBLISHED_MAX_PAGES,
    .vocab_size = PUBLISHED_VOCAB_SIZE,
    .kv_format = KV_FP8,
    .quantised = true,
    .fp8_input = true,
};

bool stage_open(struct stage *stage, const struct ops *ops, bool portable, char message[DEVICE_MESSAGE_BYTES])
{
    *stage = (struct stage){.ops = ops, .guard_bytes = STAGE_GUARD_BYTES};
    if (ops->open(&stage->device, 0, portable, message) != OPEN_OK)
        return false;
    if (ops->reserve(stage->device, &workload, message))
        return true;
    const char *failure = ops->failure(stage->device);
    snprintf(message, DEVICE_MESSAGE_BYTES, "%s", failure ? failure : "no room for the workspace");
    ops->close(stage->device);
    return false;
}

void stage_close(struct stage *stage)
{
    stage_clear(stage);
    record_free(&stage->record);
    free(stage->allocations);
    stage->ops->close(stage->device);
}

bool stage_wait(struct stage *stage)
{
    stage->ops->signal(stage->device, 0);
    enum fence_status status;
    do
        status = stage->ops->poll(stage->device, 0);
    while (status == FENCE_PENDING);
    if (status == FENCE_FAILED)
        record_fault(&stage->record, "the device failed: %s", stage->ops->failure(stage->device));
    return status == FENCE_REACHED;
}

void stage_clear(struct stage *stage)
{
    stage_wait(stage);
    for (size_t i = 0; i < stage->allocation_count; i++) {
        const struct allocation *allocation = &stage->allocations[i];
        const char *end = allocation->start + stage->guard_bytes + allocation->bytes;
        char what[DEVICE_MESSAGE_BYTES];
        snprintf(what, sizeof what, "a guard of buffer %zu, which has %zu bytes", i, allocation->bytes);
        stage_expect_poison(stage, allocation->start, stage->guard_bytes, what);
        stage_expect_poison(stage, end, stage->guard_bytes, what);
        stage->ops->release(stage->device, allocation->start);
    }
    stage->allocation_count = 0;
}

void *stage_new(struct stage *stage, size_t bytes)
{
    size_t guarded = bytes + 2 * stage->guard_bytes;
    char *start = stage->ops->allocate(stage->device, guarded);
    if (!start) {
        const char *failure = stage->ops->failure(stage->device);
        fprintf(stderr, "cannot allocate %zu bytes: %s\n", guarded, failure ? failure : "no room");
        exit(EXIT_FAILURE);
    }
    stage->ops->fill(stage->device, start, POISON, guarded);
    stage->allocations = memory_grow(stage->allocations, &stage->allocation_capacity, stage->allocation_count + 1,
                                     sizeof *stage->allocations);
    stage->allocations[stage->allocation_count++] = (struct allocation){start, bytes};
    return start + stage->guard_bytes;
}

void *stage_copy(struct stage *stage, const void *from, size_t bytes)
{
    void *memory = stage_new(stage, bytes);
    stage->ops->upload(stage->device, memory, from, bytes);
    return memory;
}

void *stage_fetch(struct stage *stage, const void *memory, size_t bytes)
{
    void *copy = memory_new(bytes, 1);
    if (stage_wait(stage))
        stage->ops->download(stage->device, copy, memory, bytes);
    return copy;
}

/* Returns `count` if all are poison. */
static size_t first_written(const void *memory, size_t count)
{
    const unsigned char *bytes = memory;
    size_t i = 0;
    while (i < count && bytes[i] == POISON)
        i++;
    return i;
}

void stage_expect_poison(struct stage *stage, const void *memory, size_t bytes, const char *what)
{
    if (!bytes)
        return;
    void *copy = stage_fetch(stage, memory, bytes);
    size_t written = first_written(copy, bytes);
    if (written < bytes)
        record_fault(&stage->record, "wrote byte %zu of %s", written, what);
    free(copy);
}

void stage_record_words(struct stage *stage, const struct measure *measure, struct place place, const void *words,
                        int count)
{
    memcpy(record_add_row(&stage->record, measure, place, count), words, count * sizeof(int32_t));
}

void stage_record_word_rows(struct stage *stage, const struct measure *measure, int group, const void *memory, int rows,
                            int columns)
{
    int32_t *words = stage_fetch(stage, memory, sizeof *words * rows * columns);
    for (int row = 0; row < rows; row++)
        stage_record_words(stage, measure, (struct place){group, row}, words + (size_t)row * columns, columns);
    free(words);
}

static size_t table_bytes(const struct table *table)
{
    return format_bytes(table->format) * table->rows * table->stride;
}

struct table table_new(struct stage *stage, enum format format, int rows, int columns, int stride)
{
    struct table table = {NULL, format, rows, columns, stride};
    table.data = stage_new(stage, table_bytes(&table));
    return table;
}

void table_poison(struct stage *stage, const struct table *table)
{
    stage->ops->fill(stage->device, table->data, POISON, table_bytes(table));
}

void table_write(struct stage *stage, const struct table *table, const float *values)
{
    void *copy = memory_new(table_bytes(table), 1);
    memset(copy, POISON, table_bytes(table));
#pragma omp parallel for if (table_bytes(table) > PARALLEL_VALUES)
    for (size_t row = 0; row < (size_t)table->rows; row++)
        for (int column = 0; column < table->columns; column++)
            format_store(copy, table->format, row * table->stride + column, values[row * table->columns + column]);
    stage->ops->upload(stage->device, table->data, copy, table_bytes(table));
    free(copy);
}

struct table table_random(struct stage *stage, enum format format, int rows, int columns, uint64_t seed, float bound)
{
    struct table table = table_new(stage, format, rows, columns, columns);
    float *values = memory_new((size_t)rows * columns, sizeof *values);
    random_fill(values, (size_t)rows * columns, seed, -bound, bound);
    table_write(stage, &table, values);
    free(values);
    return table;
}

struct table table_noise(struct stage *stage, enum format format, int rows, int columns, float bound)
{
    struct table table = table_new(stage, format, rows, columns, columns);
    stage->ops->fill_random(stage->device, table.data, format, (size_t)rows * columns,
                            noise_between(stage->allocation_count, -bound, bound));
    return table;
}

void table_record(struct stage *stage, const struct table *table, const struct measure *measure,
                  const struct span *spans, int span_count)
{
    char *copy = stage_fetch(stage, table->data, table_bytes(table));
    size_t value_bytes = format_bytes(table->format);
    for (const struct span *span = spans; span < spans + span_count; span++) {
        for (int i = 0; i < span->rows; i++) {
            char *row = copy + value_bytes * (span->first_row + i) * table->stride;
            struct place place = {span->place.group, span->place.index + i};
            float *values = record_add_row(&stage->record, measure, place, table->columns);
            for (int column = 0; column < table->columns; column++)
                values[column] = format_load(row, table->format, column);
            memset(row, POISON, value_bytes * table->columns);
        }
    }
    size_t stray = first_written(copy, table_bytes(table)) / value_bytes;
    if (stray < (size_t)table->rows * table->stride)
        record_fault(&stage->record, "%s: wrote row %zu of %d, column %zu, which is not its own", measure->name,
                     stray / table->stride, table->rows, stray % table->stride);
    free(copy);
}

void table_record_all(struct stage *stage, const struct table *table, const struct measure *measure, int group)
{
    table_record(stage, table, measure, &(struct span){0, table->rows, {group, 0}}, 1);
}

void random_fill(float *values, size_t count, uint64_t seed, float low, float high)
{
#pragma omp parallel for if (count > PARALLEL_VALUES)
    for (size_t i = 0; i < count; i++)
        values[i] = bf16_to_float(bf16_from_float(low + (high - low) * noise_uniform(seed, i)));
}

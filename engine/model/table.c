#include "engine/model/table.h"

#include <errno.h>
#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/model/region.h"
#include "engine/model/table_find.h"
#include "kernels/cpu/format.h"
#include "kernels/fp8.h"

enum { CHUNK_ROWS = 1 << 14, MAX_READERS = 16, E8M0_BIAS = 127 };

static bool is_mapped(const struct found_table *found, const struct backend *backend)
{
    return found->tensors && backend_is_host(backend);
}

static size_t row_bytes(const struct ngram_table *table)
{
    return table_bytes(table->type, table->columns);
}

bool host_table_measure(struct table_size *size, const struct weight_source *source, const struct backend *backend,
                        struct error *err)
{
    *size = (struct table_size){0};
    if (!source->config->ngram.width)
        return true;
    struct found_table found;
    bool ok = table_find(&found, source, err);
    if (ok)
        *(is_mapped(&found, backend) ? &size->mapped_bytes : &size->copied_bytes) =
            found.table.rows * row_bytes(&found.table);
    free(found.tensors);
    return ok;
}

static bool map_shards(struct host_table *table, const struct found_table *found, const uint8_t **shards,
                       struct error *err)
{
    table->mappings = memory_new(found->tensor_count, sizeof *table->mappings);
    for (int i = 0; i < found->tensor_count; i++) {
        const struct tensor *tensor = found->tensors[i];
        size_t before = tensor->offset % (size_t)sysconf(_SC_PAGESIZE), bytes = before + tensor->bytes;
        uint8_t *start = mmap(NULL, bytes, PROT_READ, MAP_SHARED, tensor->descriptor, (off_t)(tensor->offset - before));
        if (start == MAP_FAILED)
            return error_set(err, ERROR_SYSTEM, "%s: cannot map tensor %s: %s", tensor->path, tensor->name,
                             strerror(errno));
        madvise(start, bytes, MADV_RANDOM); /* A row's neighbours are of no use. */
        table->mappings[table->mapping_count++] = (struct table_mapping){start, bytes};
        shards[i] = start + before;
    }
    return true;
}

static bool read_rows(uint8_t *to, const struct found_table *found, struct span rows, struct error *err)
{
    size_t bytes = row_bytes(&found->table);
    int shard_rows = found->table.shard_rows;
    for (int done = 0, run = 0; done < rows.count; done += run) {
        int shard = (rows.first + done) / shard_rows, within = (rows.first + done) % shard_rows;
        run = MIN(rows.count - done, shard_rows - within);
        if (!tensor_read(found->tensors[shard], within * bytes, run * bytes, to + done * bytes, err))
            return false;
    }
    return true;
}

/* Any codes. The scale, and the minimum if there is one, are 1/128, which keeps every type's values within 1. */
static void seed_blocks(uint8_t *to, const struct ngram_table *table, struct span rows)
{
    const int exponent = -7;
    const uint16_t scale = f16_from_float(ldexpf(1, exponent)), scales[] = {scale, scale};
    bool has_minimum = table->type == TABLE_Q4_1 || table->type == TABLE_Q5_1;
    size_t bytes = rows.count * row_bytes(table), first = rows.first * row_bytes(table);
    for (size_t i = 0; i < bytes; i++)
        to[i] = (uint8_t)noise_bits(0, first + i);
    for (size_t i = 0; i < bytes; i += table_bytes(table->type, TABLE_BLOCK_COLUMNS)) {
        if (table->type == TABLE_MXFP4)
            to[i] = (uint8_t)(E8M0_BIAS + exponent);
        else
            memcpy(to + i, scales, has_minimum ? sizeof scales : sizeof scale);
    }
}

static void seed_values(uint8_t *to, const struct ngram_table *table, struct span rows)
{
    enum format format = table->type == TABLE_F32 ? FORMAT_F32 : table->type == TABLE_F16 ? FORMAT_F16 : FORMAT_BF16;
    struct noise_window window = noise_between(0, -1, 1);
    window.first = (uint64_t)rows.first * table->columns;
    for (size_t i = 0; i < (size_t)rows.count * table->columns; i++) {
        if (table->type == TABLE_FP8)
            to[i] = e4m3_from_float(noise_in_window(&window, i));
        else
            format_store(to, format, i, noise_in_window(&window, i));
    }
}

static bool copy_rows(uint8_t *copy, const struct found_table *found, struct error *err)
{
    const struct ngram_table *table = &found->table;
    bool ok = true;
#pragma omp parallel for schedule(dynamic) num_threads(MIN(omp_get_max_threads(), MAX_READERS))
    for (int64_t done = 0; done < table->rows; done += CHUNK_ROWS) {
        struct span rows = {table->first_row + (int)done, (int)MIN(CHUNK_ROWS, table->rows - done)};
        uint8_t *to = copy + done * row_bytes(table);
        struct error cause;
        if (!found->tensors) {
            (table_has_blocks(table->type) ? seed_blocks : seed_values)(to, table, rows);
        } else if (!read_rows(to, found, rows, &cause)) {
#pragma omp critical
            {
                ok = false;
                *err = cause;
            }
        }
    }
    return ok;
}

static bool place(struct host_table *table, const struct found_table *found, const struct backend *backend,
                  struct error *err)
{
    bool mapped = is_mapped(found, backend);
    size_t list_bytes = roundup(MAX(found->tensor_count, 1) * sizeof(void *), REGION_ALIGNMENT);
    size_t bytes = mapped ? 0 : found->table.rows * row_bytes(&found->table);
    double start = clock_now();
    if (!mapped)
        log_info("%s %.2f GiB of the n-gram table into host memory", found->tensors ? "loading" : "seeding",
                 gibibytes(bytes));
    table->staging = backend->ops->allocate_staging(backend->device, list_bytes + bytes);
    if (!table->staging)
        return error_set(err, ERROR_SYSTEM, "cannot pin %.2f GiB of host memory for the n-gram table",
                         gibibytes(bytes));

    const uint8_t **shards = table->staging;
    table->hash = found->hash;
    table->table = found->table;
    table->table.shards = shards;
    if (mapped)
        return map_shards(table, found, shards, err);

    uint8_t *copy = (uint8_t *)table->staging + list_bytes;
    shards[0] = copy;
    table->table.base_row = found->table.first_row;
    table->table.shard_rows = found->table.rows;
    if (!copy_rows(copy, found, err))
        return false;
    log_info("the n-gram table took %.1f s", clock_now() - start);
    return true;
}

bool host_table_open(struct host_table *table, const struct weight_source *source, const struct backend *backend,
                     struct error *err)
{
    if (!source->config->ngram.width)
        return true;
    struct found_table found;
    bool ok = table_find(&found, source, err) && place(table, &found, backend, err);
    free(found.tensors);
    return ok;
}

void host_table_close(struct host_table *table, const struct backend *backend)
{
    for (int i = 0; i < table->mapping_count; i++)
        munmap(table->mappings[i].start, table->mappings[i].bytes);
    free(table->mappings);
    if (table->staging)
        backend->ops->release_staging(backend->device, table->staging);
}

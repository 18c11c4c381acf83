#include "engine/model/table_find.h"

#include <inttypes.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/model/layout.h"
#include "kernels/cpu/format.h"

#define ROWS_MODULE "ngram_embedding"

static const char *const DTYPES[] = {
    [TABLE_F32] = "F32",   [TABLE_F16] = "F16",       [TABLE_BF16] = "BF16",   [TABLE_FP8] = "F8_E4M3",
    [TABLE_Q8_0] = "Q8_0", [TABLE_Q4_0] = "Q4_0",     [TABLE_Q4_1] = "Q4_1",   [TABLE_Q5_0] = "Q5_0",
    [TABLE_Q5_1] = "Q5_1", [TABLE_IQ4_NL] = "IQ4_NL", [TABLE_MXFP4] = "MXFP4",
};

struct search {
    struct found_table *found;
    const struct weight_source *source;
    char *scope;
    int64_t rows; /* of the whole table */
    struct error *err;
};

static const struct tensor *find(const struct search *search, const char *name, bool required)
{
    const struct tensors *files = search->source->files;
    char *full_name = string_format("%s%s", search->scope, name);
    const struct tensor *tensor = tensors_find(files, full_name);
    if (!tensor && required)
        error_format(search->err, ERROR_INVALID, "%s: tensor %s is missing", files->entry_path, full_name);
    free(full_name);
    return tensor;
}

static bool refuse(const struct search *search, const struct tensor *tensor, enum error_kind kind)
{
    search->err->kind = kind;
    return error_wrap(search->err, "%s: tensor %s", tensor->path, tensor->name);
}

/* Never by way of a float, which would lose a multiplier's low bits. */
static bool read_integers(const struct search *search, const char *name, uint64_t *values, int count, uint64_t least,
                          uint64_t most)
{
    const struct tensor *tensor = find(search, name, true);
    if (!tensor)
        return false;
    bool integer = tensor->dtype[0] == 'I' || tensor->dtype[0] == 'U';
    size_t bytes = strcmp(tensor->dtype + 1, "64") == 0 ? 8 : strcmp(tensor->dtype + 1, "32") == 0 ? 4 : 0;
    if (!integer || !bytes || tensor->bytes != count * bytes) {
        error_format(search->err, ERROR_INVALID, "it must hold %d integers of 64 or 32 bits", count);
        return refuse(search, tensor, ERROR_INVALID);
    }
    for (int i = 0; i < count; i++) {
        values[i] = 0;
        if (!tensor_read(tensor, i * bytes, bytes, &values[i], search->err))
            return false;
        bool negative = tensor->dtype[0] == 'I' && values[i] >> (NBBY * bytes - 1);
        if (negative || values[i] < least || values[i] > most) {
            error_format(search->err, ERROR_INVALID, "entry %d must be from %" PRIu64 " to %" PRIu64, i, least, most);
            return refuse(search, tensor, ERROR_INVALID);
        }
    }
    return true;
}

/* A larger multiplier would overflow, and transformers would then take the remainder of a negative number. */
static bool read_hash(const struct search *search)
{
    struct ngram_hash *hash = &search->found->hash;
    int heads = ngram_heads(hash);
    uint64_t sizes[MAX_NGRAM_HEADS] = {0}, offsets[MAX_NGRAM_HEADS] = {0};
    if (!read_integers(search, "layer_multipliers", hash->multipliers, hash->longest, 0,
                       INT64_MAX / search->source->config->vocab_size) ||
        !read_integers(search, "ngram_heads_vocab_sizes", sizes, heads, 1, INT32_MAX) ||
        !read_integers(search, "ngram_heads_offsets", offsets, heads, 0, INT32_MAX))
        return false;
    for (int head = 0; head < heads; head++) {
        uint64_t end = offsets[head] + sizes[head];
        if (end > (uint64_t)search->rows)
            return error_set(search->err, ERROR_INVALID,
                             "%s: %s" ROWS_MODULE " has %" PRId64 " rows in %d tensors, but head %d needs %" PRIu64
                             "; is a shard missing?",
                             search->source->files->entry_path, search->scope, search->rows,
                             search->found->tensor_count, head, end);
        hash->sizes[head] = (int32_t)sizes[head];
        hash->offsets[head] = (int32_t)offsets[head];
    }
    return true;
}

static bool read_type(const struct search *search, const struct tensor *tensor)
{
    struct ngram_table *table = &search->found->table;
    for (table->type = 0; table->type < sizeof DTYPES / sizeof *DTYPES; table->type++)
        if (strcmp(tensor->dtype, DTYPES[table->type]) == 0 &&
            (!table_has_blocks(table->type) || table->columns % TABLE_BLOCK_COLUMNS == 0))
            return true;
    error_format(search->err, ERROR_UNSUPPORTED,
                 "its dtype is %s, and an n-gram table must be BF16, F16, F32, F8_E4M3, or in blocks of %d that fill "
                 "its rows",
                 tensor->dtype, TABLE_BLOCK_COLUMNS);
    return refuse(search, tensor, ERROR_UNSUPPORTED);
}

/* Every shard but the last has the first one's rows. */
static bool add_shard(struct search *search, const struct tensor *tensor)
{
    struct found_table *found = search->found;
    struct ngram_table *table = &found->table;
    int64_t rows = tensor->shape.dimensions ? tensor->shape.sizes[0] : 0;
    if (!found->tensor_count && !read_type(search, tensor))
        return false;
    if (!found->tensor_count)
        table->shard_rows = (int)MIN(MAX(rows, 1), INT32_MAX);
    if (!tensors_require_dtype(search->source->files, tensor->name, DTYPES[table->type],
                               &(struct tensor_shape){2, {MAX(MIN(rows, table->shard_rows), 1), table->columns}},
                               search->err))
        return false;
    if (search->rows % table->shard_rows || search->rows + rows > INT32_MAX ||
        tensor->bytes != rows * table_bytes(table->type, table->columns)) {
        error_format(search->err, ERROR_UNSUPPORTED,
                     "it must hold whole rows, follow only shards of %d, and end the table within %d",
                     table->shard_rows, INT32_MAX);
        return refuse(search, tensor, ERROR_UNSUPPORTED);
    }
    found->tensors[found->tensor_count++] = tensor;
    search->rows += rows;
    return true;
}

static const struct tensor *find_shard(const struct search *search, int index)
{
    char *name = string_format(ROWS_MODULE ".shard_%d.weight", index);
    const struct tensor *tensor = find(search, name, index == 0);
    free(name);
    return tensor;
}

static bool find_rows(struct search *search)
{
    const struct tensor *whole = find(search, ROWS_MODULE ".weight", false);
    if (whole)
        return add_shard(search, whole);
    for (const struct tensor *shard; (shard = find_shard(search, search->found->tensor_count));)
        if (!add_shard(search, shard))
            return false;
    return search->found->tensor_count > 0;
}

static bool read_scale(const struct search *search)
{
    struct ngram_table *table = &search->found->table;
    const struct tensor *tensor = find(search, ROWS_MODULE ".weight_scale", table->type == TABLE_FP8);
    if (!tensor)
        return table->type != TABLE_FP8;
    float stored = 0;
    bool single = table->type == TABLE_FP8 && tensor->has_format && tensor->bytes == format_bytes(tensor->format);
    if (single && !tensor_read(tensor, 0, tensor->bytes, &stored, search->err))
        return false;
    table->scale = single ? format_load(&stored, tensor->format, 0) : NAN;
    if (isfinite(table->scale))
        return true;
    error_format(search->err, ERROR_UNSUPPORTED, "it must be one finite number, beside an FP8 table");
    return refuse(search, tensor, ERROR_UNSUPPORTED);
}

/* Any other tensor might be a scale that would go unused. */
static bool check_no_more(const struct search *search)
{
    const struct found_table *found = search->found;
    size_t count = 0;
    char *prefix = string_format("%s" ROWS_MODULE ".", search->scope);
    tensors_under(search->source->files, prefix, &count);
    bool ok = count == (size_t)found->tensor_count + (found->table.type == TABLE_FP8) ||
              error_set(search->err, ERROR_UNSUPPORTED,
                        "%s: there are tensors under %s beyond the table's %d shards in a row and an FP8 one's "
                        "weight_scale; is a shard missing?",
                        search->source->files->entry_path, prefix, found->tensor_count);
    free(prefix);
    return ok;
}

static bool find_in_files(struct search *search)
{
    size_t most = 0;
    tensors_under(search->source->files, search->scope, &most);
    search->found->tensors = memory_new(most + 1, sizeof(const struct tensor *));
    return find_rows(search) && read_scale(search) && check_no_more(search) && read_hash(search);
}

static int32_t prime_from(int32_t number)
{
    number = MAX(number, 2);
    for (int32_t divisor = 2; divisor <= number / divisor; divisor++)
        if (number % divisor == 0)
            number++, divisor = 1;
    return number;
}

/* Its type is the one that the GGUF file has, or else that the config calls for. */
static bool choose_type(const struct search *search)
{
    const struct quantization *quantization = search->source->quantization;
    char *module = string_format("%s" ROWS_MODULE, search->scope), *name = string_format("%s.weight", module);
    const struct tensor *stored = quantization && quantization->gguf ? tensors_find(quantization->gguf, name) : NULL;
    bool fp8 = quantization && quantization_expect(quantization, module).format == FORMAT_FP8;
    search->found->table.type = fp8 ? TABLE_FP8 : TABLE_BF16;
    free(module);
    free(name);
    return !stored || read_type(search, stored);
}

/* The heads' sizes are the primes from the config's on. */
static bool make_up(struct search *search)
{
    struct found_table *found = search->found;
    for (int i = 0; i < found->hash.longest; i++)
        found->hash.multipliers[i] = noise_bits(0, i) | 1;
    int32_t size = search->source->config->ngram.head_rows - 1;
    for (int head = 0; head < ngram_heads(&found->hash); head++) {
        found->hash.offsets[head] = (int32_t)search->rows;
        search->rows += found->hash.sizes[head] = size = prime_from(size + 1);
    }
    return choose_type(search);
}

bool table_find(struct found_table *found, const struct weight_source *source, struct error *err)
{
    const struct ngram_config *ngram = &source->config->ngram;
    *found = (struct found_table){
        .hash = {.longest = ngram->longest, .heads_each = ngram->heads_each, .end_token = ngram->end_token},
        .table = {.columns = ngram->width / config_ngram_heads(source->config), .scale = 1},
    };
    struct search search = {found, source, .err = err};
    search.scope = string_format("%slayers.%d." TABLE_MODULE, layout_source_prefix(source), ngram->layer);
    bool ok = source->files ? find_in_files(&search) : make_up(&search);
    free(search.scope);

    struct shard shard = source->shard;
    found->table.first_row = (int)(search.rows * shard.rank / shard.size);
    found->table.rows = (int)(search.rows * (shard.rank + 1) / shard.size) - found->table.first_row;
    return ok;
}

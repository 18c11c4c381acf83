/* Reads the headers of GGUF files: typed keys and values, then a list of tensors. Every count is checked against what
 * is left of the file before memory is taken for it. Any thread. */
#include "engine/checkpoint/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/gguf_blocks.h"

#define FIRST_OF_SPLIT "-00001-of-"

enum {
    MAGIC = 0x46554747, /* "GGUF" */
    DEFAULT_ALIGNMENT = 32,
    MAX_DIMENSIONS = 4,
    MAX_ITEMS = 1 << 23, /* keys, tensors and the items of lists, together */
    MAX_STRING_BYTES = 1 << 26,
    WINDOW_BYTES = 1 << 16,
};

enum value_type { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, LIST, U64, I64, F64, VALUE_TYPES };

static const char *const tensor_types[] = {
    "F32",    "F16",   "Q4_0",         "Q4_1",   [6] = "Q5_0",   "Q5_1",    "Q8_0",   "Q8_1",    "Q2_K",
    "Q3_K",   "Q4_K",  "Q5_K",         "Q6_K",   "Q8_K",         "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S",        "IQ4_XS", "I8",           "I16",     "I32",    "I64",     "F64",
    "IQ1_M",  "BF16",  [34] = "TQ1_0", "TQ2_0",  [39] = "MXFP4", "NVFP4",   "Q1_0",   "Q2_0",
};

/* The first error sticks, and reads then give zeros. */
struct reader {
    struct tensor_file *file;
    struct tensors *lists; /* NULL if they are of no interest */
    size_t at, items;
    size_t window_start, window_end;
    char window[WINDOW_BYTES];
    bool failed;
    struct error *err;
};

static void fail(struct reader *reader, const char *cause)
{
    if (!reader->failed)
        error_format(reader->err, ERROR_INVALID, "%s at byte %zu; download it again", cause, reader->at);
    reader->failed = true;
}

static void read_bytes(struct reader *reader, void *to, size_t bytes)
{
    memset(to, 0, bytes);
    if (bytes > reader->file->bytes - reader->at)
        fail(reader, "the file is cut off in its header");
    for (size_t done = 0; !reader->failed && done < bytes;) {
        if (reader->at == reader->window_end) {
            size_t fresh = MIN(WINDOW_BYTES, reader->file->bytes - reader->at);
            reader->window_start = reader->at;
            reader->window_end += fresh;
            reader->failed =
                !tensor_file_read(reader->file->descriptor, reader->at, fresh, reader->window, reader->err);
        }
        size_t run = MIN(bytes - done, reader->window_end - reader->at);
        memcpy((char *)to + done, reader->window + (reader->at - reader->window_start), run);
        done += run;
        reader->at += run;
    }
}

static uint64_t read_unsigned(struct reader *reader, size_t bytes)
{
    uint64_t value = 0;
    read_bytes(reader, &value, bytes);
    return value;
}

static size_t read_count(struct reader *reader, size_t most)
{
    uint64_t count = read_unsigned(reader, sizeof count);
    if (count > reader->file->bytes - reader->at)
        fail(reader, "the file is cut off in its header");
    if (count > most)
        fail(reader, "the header has a count that is too large");
    return reader->failed ? 0 : count;
}

static size_t read_item_count(struct reader *reader)
{
    size_t count = read_count(reader, MAX_ITEMS - reader->items);
    reader->items += count;
    return count;
}

static cJSON *read_string(struct reader *reader)
{
    size_t length = read_count(reader, MAX_STRING_BYTES);
    char *bytes = memory_new(length + 1, 1);
    read_bytes(reader, bytes, length);
    cJSON *string = json_new_string(bytes, length);
    free(bytes);
    return string;
}

static cJSON *read_scalar(struct reader *reader, uint64_t type)
{
    static const size_t sizes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, [U64] = 8, 8, 8};
    if (type == STRING)
        return read_string(reader);
    if (type >= VALUE_TYPES || type == LIST) {
        fail(reader, "the header has a value of an unknown type");
        return cJSON_CreateNull();
    }
    union {
        uint64_t bits;
        float single;
        double twice;
    } value = {read_unsigned(reader, sizes[type])};
    if (type == F32 || type == F64)
        return cJSON_CreateNumber(type == F32 ? value.single : value.twice);
    if (type == BOOL)
        return cJSON_CreateBool(value.bits != 0);
    uint64_t sign = type == I8 || type == I16 || type == I32 ? UINT64_C(1) << (NBBY * sizes[type] - 1) : 0;
    return json_new_integer((int64_t)((value.bits ^ sign) - sign));
}

/* For the list that has just been read, from `start` on. */
static void note_list(struct reader *reader, const char *key, uint64_t type, size_t start, size_t count)
{
    static const char *const dtypes[VALUE_TYPES] = {[U32] = "U32", [I32] = "I32", [U64] = "U64", [I64] = "I64"};
    if (!reader->lists || reader->failed || type >= VALUE_TYPES || !dtypes[type])
        return;
    struct tensor list = {
        .name = string_copy(key),
        .path = reader->file->path,
        .descriptor = reader->file->descriptor,
        .offset = start,
        .bytes = reader->at - start,
        .shape = {1, {(int64_t)count}},
    };
    tensor_set_dtype(&list, dtypes[type]);
    tensors_add(reader->lists, list);
}

static cJSON *read_value(struct reader *reader, const char *key)
{
    uint64_t type = read_unsigned(reader, sizeof(uint32_t));
    if (type != LIST)
        return read_scalar(reader, type);
    type = read_unsigned(reader, sizeof(uint32_t));
    cJSON *list = cJSON_CreateArray();
    size_t count = read_item_count(reader), start = reader->at;
    for (size_t left = count; left && !reader->failed; left--)
        cJSON_AddItemToArray(list, read_scalar(reader, type));
    note_list(reader, key, type, start, count);
    return list;
}

static cJSON *read_metadata(struct reader *reader, size_t count)
{
    cJSON *metadata = cJSON_CreateObject();
    for (; count && !reader->failed; count--) {
        cJSON *key = read_string(reader);
        cJSON_AddItemToObject(metadata, key->valuestring, read_value(reader, key->valuestring));
        cJSON_Delete(key);
    }
    return metadata;
}

static void set_type(struct tensor *tensor, uint64_t type)
{
    if (type < sizeof tensor_types / sizeof *tensor_types && tensor_types[type])
        tensor_set_dtype(tensor, tensor_types[type]);
    else
        snprintf(tensor->dtype, sizeof tensor->dtype, "%" PRIu32, (uint32_t)type);
    const struct block_type *blocks = block_type_named(tensor->dtype);
    if (!tensor->has_format)
        tensor->value_bytes = blocks ? blocks->bytes : 0;
}

/* Its offset still counts from the start of the data. */
static struct tensor read_tensor(struct reader *reader)
{
    cJSON *name = read_string(reader);
    struct tensor tensor = {
        .name = string_copy(name->valuestring), .path = reader->file->path, .descriptor = reader->file->descriptor};
    cJSON_Delete(name);
    uint64_t dimensions = read_unsigned(reader, sizeof(uint32_t));
    if (dimensions < 1 || dimensions > MAX_DIMENSIONS)
        fail(reader, "a tensor has a wrong number of dimensions");
    tensor.shape.dimensions = reader->failed ? 0 : (int)dimensions;
    for (int i = tensor.shape.dimensions - 1; i >= 0; i--)
        tensor.shape.sizes[i] = (int64_t)read_unsigned(reader, sizeof(uint64_t));
    set_type(&tensor, read_unsigned(reader, sizeof(uint32_t)));
    tensor.offset = read_unsigned(reader, sizeof(uint64_t));
    return tensor;
}

static bool locate(struct tensor *tensor, const struct tensor_file *file, struct error *err)
{
    const struct block_type *blocks = block_type_named(tensor->dtype);
    int last = tensor->shape.dimensions - 1, block = blocks ? blocks->values : 1;
    bool sound = tensor->shape.sizes[last] % block == 0;
    tensor->bytes = tensor->value_bytes;
    for (int i = 0; i <= last; i++)
        sound &=
            tensor->shape.sizes[i] > 0 &&
            !__builtin_mul_overflow(tensor->bytes, tensor->shape.sizes[i] / (i == last ? block : 1), &tensor->bytes);
    if (!sound)
        return error_set(err, ERROR_INVALID, "tensor %s has a shape that its type cannot have", tensor->name);
    if (__builtin_add_overflow(tensor->offset, file->data_offset, &tensor->offset))
        tensor->offset = SIZE_MAX;
    return true;
}

static bool check_within(const struct tensor *tensors, size_t count, size_t end, struct error *err)
{
    for (const struct tensor *tensor = tensors; tensor < tensors + count; tensor++)
        if (tensor->offset > end || tensor->bytes > end - tensor->offset)
            return error_set(err, ERROR_INVALID, "tensor %s: the file is cut off at byte %zu; download it again",
                             tensor->name, end);
    return true;
}

/* Some forks of llama.cpp give Q2_0's number to other layouts. A file's first such tensor shows that by the room that
 * it has, up to the next tensor or the file's end. This comes before check_within(), to which a smaller layout looks
 * like a file that is cut off. */
static bool check_q2_0(const struct tensor *tensors, size_t count, size_t end, size_t alignment, struct error *err)
{
    const struct tensor *tensor = tensors;
    while (tensor < tensors + count && strcmp(tensor->dtype, "Q2_0") != 0)
        tensor++;
    if (tensor == tensors + count)
        return true;
    size_t next = SIZE_MAX;
    for (size_t i = 0; i < count; i++)
        if (tensors[i].offset > tensor->offset)
            next = MIN(next, tensors[i].offset);
    if (next == SIZE_MAX && !check_within(tensor, 1, end, err))
        return false;
    size_t room = (next == SIZE_MAX ? end : next) - tensor->offset;
    return (room >= tensor->bytes && room - tensor->bytes < alignment) ||
           error_set(err, ERROR_UNSUPPORTED,
                     "tensor %s has %zu bytes, and llama.cpp's Q2_0 would have %zu; a fork's layout is not supported",
                     tensor->name, room, tensor->bytes);
}

static bool read_header(struct reader *reader, struct tensors *tensors, cJSON **metadata)
{
    if (read_unsigned(reader, sizeof(uint32_t)) != MAGIC)
        return error_set(reader->err, ERROR_INVALID,
                         "this is not a GGUF file (a Git LFS pointer, perhaps); download it again");
    uint64_t version = read_unsigned(reader, sizeof(uint32_t));
    if (!reader->failed && version != 2 && version != 3)
        return error_set(reader->err, ERROR_UNSUPPORTED,
                         "its GGUF version is %" PRIu64 ", and only little-endian 2 and 3 are supported", version);
    size_t first = tensors->tensor_count, count = read_item_count(reader);
    *metadata = read_metadata(reader, read_item_count(reader));
    for (; count && !reader->failed; count--)
        tensors_add(tensors, read_tensor(reader));

    int64_t alignment = DEFAULT_ALIGNMENT;
    const cJSON *given = json_get(*metadata, "general.alignment");
    if (given && (!json_to_integer(given, &alignment) || alignment < 1))
        fail(reader, "general.alignment is wrong in the header that ends");
    if (reader->failed)
        return false;
    reader->file->data_offset = roundup(reader->at, (size_t)alignment);
    for (size_t i = first; i < tensors->tensor_count; i++)
        if (!locate(&tensors->tensors[i], reader->file, reader->err))
            return false;
    size_t added = tensors->tensor_count - first;
    return !added || (check_q2_0(&tensors->tensors[first], added, reader->file->bytes, alignment, reader->err) &&
                      check_within(&tensors->tensors[first], added, reader->file->bytes, reader->err) &&
                      tensors_check_apart(tensors, first, reader->err));
}

/* Takes over the path. Only the first file's metadata is kept. */
static bool add_file(struct gguf *gguf, char *path, struct error *err)
{
    struct reader *reader = memory_new(1, sizeof *reader);
    reader->file = tensors_add_file(gguf->tensors, path, err);
    reader->lists = gguf->metadata ? NULL : gguf->lists;
    reader->err = err;
    cJSON *metadata = NULL;
    bool ok = reader->file && (read_header(reader, gguf->tensors, &metadata) || error_wrap(err, "%s", path));
    if (gguf->metadata)
        cJSON_Delete(metadata);
    else
        gguf->metadata = metadata;
    free(reader);
    return ok;
}

static bool add_other_files(struct gguf *gguf, const char *path, struct error *err)
{
    int64_t count = 1;
    if (!json_to_integer(json_get(gguf->metadata, "split.count"), &count) || count < 2)
        return true;
    const char *name = strrchr(path, '/'), *mark = strstr(name ? name : path, FIRST_OF_SPLIT);
    if (!mark)
        return error_set(err, ERROR_INVALID,
                         "%s is one of %" PRId64 " files; name the first, which has " FIRST_OF_SPLIT " in its name",
                         path, count);
    for (int64_t number = 2; number <= count; number++) {
        const char *ending = mark + strlen(FIRST_OF_SPLIT);
        if (!add_file(gguf, string_format("%.*s-%05" PRId64 "-of-%s", (int)(mark - path), path, number, ending), err))
            return false;
    }
    int64_t total = 0;
    if (json_to_integer(json_get(gguf->metadata, "split.tensors.count"), &total) &&
        (size_t)total != gguf->tensors->tensor_count)
        return error_set(err, ERROR_INVALID,
                         "%s announces %" PRId64 " tensors, but its parts hold %zu; they are not of one upload", path,
                         total, gguf->tensors->tensor_count);
    return true;
}

bool gguf_open(struct gguf *gguf, const char *path, struct error *err)
{
    *gguf = (struct gguf){.tensors = memory_new(1, sizeof *gguf->tensors), .lists = memory_new(1, sizeof *gguf->lists)};
    gguf->tensors->entry_path = string_copy(path);
    if (!add_file(gguf, string_copy(path), err) || !add_other_files(gguf, path, err))
        return false;
    if (!gguf->tensors->tensor_count)
        return error_set(err, ERROR_INVALID, "%s holds no tensor", path);
    return tensors_sort(gguf->tensors, err);
}

void gguf_close(struct gguf *gguf)
{
    cJSON_Delete(gguf->metadata);
    tensors_close(gguf->tensors);
    tensors_close(gguf->lists);
}

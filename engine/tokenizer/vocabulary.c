#include "engine/tokenizer/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

static bool starts_with_token(const struct vocabulary *vocabulary, const char *text, size_t length, int64_t id)
{
    const struct vocabulary_entry *entry = &vocabulary->entries[id];
    return entry->length <= length && memcmp(vocabulary->bytes.data + entry->offset, text, entry->length) == 0;
}

bool vocabulary_define(struct vocabulary *vocabulary, int64_t id, const struct buffer *bytes, struct error *err)
{
    if (id < 0 || id >= VOCABULARY_MAX_SIZE)
        return error_set(err, ERROR_INVALID, "id %" PRId64 " is outside 0 to %d", id, VOCABULARY_MAX_SIZE - 1);
    if (!bytes->length)
        return error_set(err, ERROR_INVALID, "id %" PRId64 " has no text", id);

    vocabulary->entries =
        memory_grow(vocabulary->entries, &vocabulary->capacity, (size_t)id + 1, sizeof *vocabulary->entries);
    while (vocabulary->size <= (size_t)id)
        vocabulary->entries[vocabulary->size++] = (struct vocabulary_entry){0};

    struct vocabulary_entry *entry = &vocabulary->entries[id];
    if (entry->length)
        return (entry->length == bytes->length && starts_with_token(vocabulary, bytes->data, bytes->length, id)) ||
               error_set(err, ERROR_INVALID, "id %" PRId64 " already belongs to another token", id);
    *entry = (struct vocabulary_entry){.offset = vocabulary->bytes.length, .length = bytes->length};
    buffer_append(&vocabulary->bytes, bytes->data, bytes->length);
    return true;
}

bool vocabulary_define_added(struct vocabulary *vocabulary, int64_t id, const struct buffer *bytes, bool special,
                             struct error *err)
{
    if (!vocabulary_define(vocabulary, id, bytes, err))
        return false;
    vocabulary->entries[id].special |= special;

    size_t matched;
    int32_t known = vocabulary_match_added(vocabulary, bytes->data, bytes->length, &matched);
    if (matched == bytes->length)
        return known == id || error_set(err, ERROR_INVALID, "it has two ids, %d and %" PRId64, known, id);

    vocabulary->added = memory_grow(vocabulary->added, &vocabulary->added_capacity, vocabulary->added_count + 1,
                                    sizeof *vocabulary->added);
    vocabulary->added[vocabulary->added_count++] = (int32_t)id;
    vocabulary->starts_added[(uint8_t)bytes->data[0]] = true;
    return true;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    buffer_free(&vocabulary->bytes);
    free(vocabulary->entries);
    free(vocabulary->added);
}

int32_t vocabulary_match_added(const struct vocabulary *vocabulary, const char *text, size_t length, size_t *matched)
{
    int32_t longest = -1;
    *matched = 0;
    if (!length || !vocabulary->starts_added[(uint8_t)text[0]])
        return longest;
    for (size_t i = 0; i < vocabulary->added_count; i++) {
        int32_t id = vocabulary->added[i];
        if (vocabulary->entries[id].length > *matched && starts_with_token(vocabulary, text, length, id)) {
            longest = id;
            *matched = vocabulary->entries[id].length;
        }
    }
    return longest;
}

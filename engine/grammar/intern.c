#include "engine/grammar/intern.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

enum { BLOCK_WORDS = 2048, FIRST_SLOTS = 64 };

struct intern_block {
    struct intern_block *older;
    size_t used, capacity;
    int32_t words[];
};

void words_push(struct words *words, int32_t word)
{
    if (words->count == words->capacity)
        words->items = memory_grow(words->items, &words->capacity, words->count + 8, sizeof word);
    words->items[words->count++] = word;
}

void words_extend(struct words *words, const int32_t *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        words_push(words, items[i]);
}

bool words_contain(const struct words *words, int32_t word)
{
    for (size_t i = 0; i < words->count; i++)
        if (words->items[i] == word)
            return true;
    return false;
}

static int compare_words(const void *left, const void *right)
{
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

void words_sort(struct words *words)
{
    if (words->count < 2)
        return;
    qsort(words->items, words->count, sizeof *words->items, compare_words);
    size_t kept = 1;
    for (size_t i = 1; i < words->count; i++)
        if (words->items[i] != words->items[kept - 1])
            words->items[kept++] = words->items[i];
    words->count = kept;
}

bool words_search(const int32_t *sorted, size_t count, int32_t word)
{
    return count && bsearch(&word, sorted, count, sizeof word, compare_words);
}

static uint32_t hash_words(const int32_t *words, size_t count)
{
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++) {
        hash = (hash + (uint32_t)words[i]) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 32;
    }
    return (uint32_t)hash;
}

/* The slot that holds the list's id plus one, or the zero where that belongs. */
static int32_t *find_slot(const struct intern *table, const struct intern_entry *wanted)
{
    for (size_t at = wanted->hash;; at++) {
        int32_t *slot = &table->slots[at & (table->slot_count - 1)];
        if (!*slot)
            return slot;
        const struct intern_entry *entry = &table->entries[*slot - 1];
        if (entry->hash == wanted->hash && entry->count == wanted->count &&
            (!entry->count || !memcmp(entry->words, wanted->words, entry->count * sizeof *entry->words)))
            return slot;
    }
}

static void grow_slots(struct intern *table)
{
    free(table->slots);
    table->slot_count = table->slot_count ? 4 * table->slot_count : FIRST_SLOTS;
    table->slots = memory_new(table->slot_count, sizeof *table->slots);
    for (size_t id = 0; id < table->count; id++)
        *find_slot(table, &table->entries[id]) = (int32_t)id + 1;
}

static const int32_t *store(struct intern *table, const int32_t *words, size_t count)
{
    struct intern_block *block = table->blocks;
    if (!block || block->used + count > block->capacity) {
        size_t capacity = count > BLOCK_WORDS ? count : BLOCK_WORDS;
        block = memory_resize(NULL, 1, sizeof *block + capacity * sizeof *words);
        *block = (struct intern_block){.older = table->blocks, .capacity = capacity};
        table->blocks = block;
    }
    int32_t *copy = block->words + block->used;
    block->used += count;
    return count ? memcpy(copy, words, count * sizeof *words) : copy;
}

int32_t intern_add(struct intern *table, const int32_t *words, size_t count)
{
    if (2 * table->count >= table->slot_count)
        grow_slots(table);
    struct intern_entry entry = {words, (uint32_t)count, hash_words(words, count), INTERN_NO_MEMO};
    int32_t *slot = find_slot(table, &entry);
    if (!*slot) {
        entry.words = store(table, words, count);
        table->entries = memory_grow(table->entries, &table->capacity, table->count + 1, sizeof entry);
        table->entries[table->count++] = entry;
        *slot = (int32_t)table->count;
    }
    return *slot - 1;
}

int32_t intern_add_bytes(struct intern *table, int32_t tag, const void *bytes, size_t length)
{
    size_t count = 3 + length / sizeof(int32_t);
    int32_t *words = memory_new(count, sizeof *words);
    words[0] = tag;
    words[1] = (int32_t)length;
    memcpy(words + 2, bytes, length);
    int32_t id = intern_add(table, words, count);
    free(words);
    return id;
}

const void *intern_bytes(const struct intern *table, int32_t id)
{
    return table->entries[id].words + 2;
}

void intern_free(struct intern *table)
{
    for (struct intern_block *block = table->blocks, *older; block; block = older) {
        older = block->older;
        free(block);
    }
    free(table->entries);
    free(table->slots);
    *table = (struct intern){0};
}

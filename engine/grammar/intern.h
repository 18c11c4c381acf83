/* Lists of 32-bit words, and a table that numbers distinct lists. Zeroed ones are empty. One thread at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Release `items` with free(). */
struct words {
    int32_t *items;
    size_t count, capacity;
};

void words_push(struct words *words, int32_t word);
void words_extend(struct words *words, const int32_t *items, size_t count);
bool words_contain(const struct words *words, int32_t word);
/* Ascending, without repeats. */
void words_sort(struct words *words);
bool words_search(const int32_t *sorted, size_t count, int32_t word);

#define WORDS(...) (const int32_t[]){__VA_ARGS__}, sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t)

enum { INTERN_NO_MEMO = -1 };

struct intern {
    struct intern_entry {
        const int32_t *words; /* they never move */
        uint32_t count, hash;
        int32_t memo; /* the owner's; it starts as INTERN_NO_MEMO */
    } * entries;      /* by id */
    size_t count, capacity;
    int32_t *slots;
    size_t slot_count;
    struct intern_block *blocks;
};

/* Ids count from 0, in the order of first appearance. */
int32_t intern_add(struct intern *table, const int32_t *words, size_t count);
int32_t intern_add_bytes(struct intern *table, int32_t tag, const void *bytes, size_t length);
/* The bytes that intern_add_bytes() was given, with a NUL after them. */
const void *intern_bytes(const struct intern *table, int32_t id);
void intern_free(struct intern *table);

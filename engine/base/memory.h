/* Host allocation. Sizes are bounded before they get here, so running out ends the process. Release with free(). */
#pragma once

#include <stddef.h>

/* Zeroed. */
void *memory_new(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *items, size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_copy(const void *items, size_t count, size_t size) __attribute__((returns_nonnull));
/* Returns `items` with room for at least `needed` of them, growing `*capacity` geometrically. */
void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size);
/* For when a library's allocation fails. */
_Noreturn void memory_exhausted(void);

char *string_copy(const char *text) __attribute__((returns_nonnull));
char *string_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

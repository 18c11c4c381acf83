#include "engine/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/log.h"

void memory_exhausted(void)
{
    log_error("out of host memory");
    abort();
}

static void *checked(void *memory)
{
    if (!memory)
        memory_exhausted();
    return memory;
}

void *memory_new(size_t count, size_t size)
{
    return checked(calloc(count ? count : 1, size));
}

void *memory_resize(void *items, size_t count, size_t size)
{
    return checked(reallocarray(items, count ? count : 1, size));
}

void *memory_copy(const void *items, size_t count, size_t size)
{
    void *copy = memory_resize(NULL, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size)
{
    if (needed <= *capacity)
        return items;
    *capacity = needed > 2 * *capacity ? needed : 2 * *capacity;
    return memory_resize(items, *capacity, size);
}

char *string_copy(const char *text)
{
    return checked(strdup(text));
}

char *string_format(const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return checked(length < 0 ? NULL : text);
}

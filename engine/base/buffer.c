#include "engine/base/buffer.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

/* Lengthens the buffer and returns the new bytes, for the caller to fill. */
static char *extend(struct buffer *buffer, size_t length)
{
    buffer->data = memory_grow(buffer->data, &buffer->capacity, buffer->length + length + 1, 1);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
    return buffer->data + buffer->length - length;
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t length)
{
    char *end = extend(buffer, length);
    if (length)
        memcpy(end, bytes, length);
}

void buffer_append_text(struct buffer *buffer, const char *text)
{
    buffer_append(buffer, text, strlen(text));
}

void buffer_append_byte(struct buffer *buffer, char byte)
{
    *extend(buffer, 1) = byte;
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);

    va_start(arguments, format);
    vsnprintf(extend(buffer, length), length + 1, format, arguments);
    va_end(arguments);
}

bool buffer_append_file(struct buffer *buffer, const char *path, struct error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(err, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_SYSTEM, "cannot open %s: %m", path);

    char block[1 << 16];
    size_t length;
    do {
        length = fread(block, 1, sizeof block, file);
        buffer_append(buffer, block, length);
    } while (length == sizeof block);

    bool whole = !ferror(file) || error_set(err, ERROR_SYSTEM, "cannot read %s: %m", path);
    fclose(file);
    return whole;
}

const char *buffer_text(const struct buffer *buffer)
{
    return buffer->data ? buffer->data : "";
}

void buffer_truncate(struct buffer *buffer, size_t length)
{
    if (length < buffer->length) {
        buffer->length = length;
        buffer->data[length] = '\0';
    }
}

void buffer_drop_front(struct buffer *buffer, size_t length)
{
    if (length) {
        memmove(buffer->data, buffer->data + length, buffer->length - length);
        buffer_truncate(buffer, buffer->length - length);
    }
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

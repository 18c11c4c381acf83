/* UTF-8, with Python's treatment of bytes that are not. Any thread. */
#pragma once

#include <stdint.h>

#include "engine/base/buffer.h"

enum {
    UTF8_REPLACEMENT = 0xFFFD,
    UTF8_INVALID = -1,    /* bytes that no continuation could make a character */
    UTF8_UNFINISHED = -2, /* the start of a character, cut off by the end */
};

/* Reads one code point, or one of the two faults above, from `length` > 0 bytes. Returns how many bytes it spans. */
size_t utf8_decode(const char *bytes, size_t length, int32_t *code_point);
/* The offset of the first byte that belongs to no whole character: `length` if the text is valid. */
size_t utf8_valid_length(const char *bytes, size_t length);
/* `length`, less an unfinished character at the end. */
size_t utf8_complete_length(const char *bytes, size_t length);

void utf8_append_code_point(struct buffer *out, int32_t code_point);
/* Appends the bytes as decode(errors="replace") reads them. */
void utf8_append_repaired(struct buffer *out, const char *bytes, size_t length);

/* The one front to cJSON, which left alone loses data silently. Any thread.
 *
 * Parsing is strict. A byte-order mark is skipped, and half an emoji (a lone surrogate, or the start of a four-byte
 * character) becomes U+FFFD. U+0000 is held in C strings as the pair C0 80, which the printer and json_append_string()
 * turn back. Numbers keep their source spelling, so 64-bit integers survive and 1.0 stays a float. Release a tree with
 * cJSON_Delete(). */
#pragma once

#include <cjson/cJSON.h>
#include <stdint.h>

#include "engine/base/buffer.h"

#define JSON_HELD_NUL "\xC0\x80"

/* Deeper input is refused, so code may recurse over any parsed tree. */
enum { JSON_MAX_DEPTH = 128 };

/* A repeated key keeps its first place and its last value, as in Python. An error gives the cause and byte offset. */
cJSON *json_parse(const char *text, size_t length, struct error *err);
/* The error names the file. */
cJSON *json_parse_file(const char *path, struct error *err);

/* Case-sensitive. NULL if `object` is NULL or no object, or the member is absent or null. */
const cJSON *json_get(const cJSON *object, const char *key);
/* The member's text, or NULL if it is no string. */
const char *json_get_string(const cJSON *object, const char *key);
/* Whether the member is that string. */
bool json_has_text(const cJSON *object, const char *key, const char *text);
/* False unless `node` is a whole number that fits. */
bool json_to_integer(const cJSON *node, int64_t *value);
/* Whether a number was spelled with a fraction or an exponent. */
bool json_is_float(const cJSON *node);
/* Appends a string's true bytes, NULs included. */
void json_append_string(struct buffer *out, const char *held);

/* A string node from any bytes: NULs are kept, and what is not UTF-8 becomes U+FFFD. */
cJSON *json_new_string(const char *bytes, size_t length);
cJSON *json_new_integer(int64_t value);

enum json_style {
    JSON_COMPACT,
    JSON_PYTHON, /* as json.dumps(ensure_ascii=False) prints */
};

void json_print(struct buffer *out, const cJSON *node, enum json_style style);
/* Any bytes as they stand between a string's quotes. What is not UTF-8 becomes U+FFFD. */
void json_print_characters(struct buffer *out, const char *bytes, size_t length);
/* Python's repr() of a float: the fewest digits that read back as `value`, or nan, inf and -inf. */
void json_print_float(struct buffer *out, double value);

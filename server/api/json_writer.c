#include "server/api/json_writer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { NUMBER_BYTES = 32 };

/* JSON has no -inf. This is what vLLM and OpenAI send for it. */
static const float lowest_logprob = -9999;

static void begin_value(struct buffer *out, const char *key)
{
    if (out->length && !strchr("{[:", out->data[out->length - 1]))
        buffer_append_byte(out, ',');
    if (key) {
        buffer_append_byte(out, '"');
        buffer_append_text(out, key);
        buffer_append_text(out, "\":");
    }
}

void write_literal(struct buffer *out, const char *key, const char *literal)
{
    begin_value(out, key);
    buffer_append_text(out, literal);
}

void write_open(struct buffer *out, const char *key, char bracket)
{
    begin_value(out, key);
    buffer_append_byte(out, bracket);
}

void write_close(struct buffer *out, char bracket)
{
    buffer_append_byte(out, bracket);
}

void write_text(struct buffer *out, const char *key, const char *text)
{
    if (text)
        write_bytes(out, key, text, strlen(text));
    else
        write_null(out, key);
}

void write_bytes(struct buffer *out, const char *key, const char *bytes, size_t length)
{
    write_literal(out, key, "\"");
    json_print_characters(out, bytes, length);
    buffer_append_byte(out, '"');
}

void write_buffer(struct buffer *out, const char *key, const struct buffer *text)
{
    write_bytes(out, key, buffer_text(text), text->length);
}

void write_held(struct buffer *out, const char *key, const char *held)
{
    cJSON *string = held ? cJSON_CreateStringReference(held) : NULL;
    write_node(out, key, string);
    cJSON_Delete(string);
}

void write_integer(struct buffer *out, const char *key, int64_t value)
{
    char digits[NUMBER_BYTES];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    write_literal(out, key, digits);
}

void write_logprob(struct buffer *out, const char *key, float logprob)
{
    char digits[NUMBER_BYTES];
    snprintf(digits, sizeof digits, "%.*g", FLT_DECIMAL_DIG, (double)fmaxf(logprob, lowest_logprob));
    write_literal(out, key, digits);
    if (!strpbrk(digits, ".e"))
        buffer_append_text(out, ".0");
}

void write_null(struct buffer *out, const char *key)
{
    write_literal(out, key, "null");
}

void write_switch(struct buffer *out, const char *key, bool value)
{
    write_literal(out, key, value ? "true" : "false");
}

void write_node(struct buffer *out, const char *key, const cJSON *node)
{
    if (!node) {
        write_null(out, key);
        return;
    }
    begin_value(out, key);
    json_print(out, node, JSON_COMPACT);
}

void write_id(struct buffer *out, const char *key, const char *prefix, uint64_t bits)
{
    begin_value(out, key);
    buffer_printf(out, "\"%s%016" PRIx64 "\"", prefix, bits);
}

void write_tokens(struct buffer *out, const char *key, const int32_t *ids, size_t count)
{
    write_open(out, key, '[');
    for (size_t i = 0; i < count; i++)
        write_integer(out, NULL, ids[i]);
    write_close(out, ']');
}

void write_key(struct buffer *out, const char *bytes, size_t length)
{
    write_bytes(out, NULL, bytes, length);
    buffer_append_byte(out, ':');
}

void write_collected(struct buffer *out, const char *key, struct buffer *elements)
{
    write_open(out, key, '[');
    buffer_append(out, elements->data, elements->length);
    write_close(out, ']');
    buffer_truncate(elements, 0);
}

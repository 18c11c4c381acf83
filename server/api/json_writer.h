/* Prints JSON straight into a buffer, so that a long reply is built a token at a time and never as one tree. Commas
 * follow from the buffer's last byte. `key` needs no escaping, and is NULL inside an array. Any thread. */
#pragma once

#include "engine/base/json.h"

/* `bracket` is '{' or '['. */
void write_open(struct buffer *out, const char *key, char bracket);
void write_close(struct buffer *out, char bracket);

/* NULL is null. */
void write_text(struct buffer *out, const char *key, const char *text);
/* What is not UTF-8 becomes U+FFFD. */
void write_bytes(struct buffer *out, const char *key, const char *bytes, size_t length);
void write_buffer(struct buffer *out, const char *key, const struct buffer *text);
/* A string held as in engine/base/json.h. NULL is null. */
void write_held(struct buffer *out, const char *key, const char *held);
void write_integer(struct buffer *out, const char *key, int64_t value);
void write_logprob(struct buffer *out, const char *key, float logprob);
void write_null(struct buffer *out, const char *key);
void write_switch(struct buffer *out, const char *key, bool value);
/* NULL is null. */
void write_node(struct buffer *out, const char *key, const cJSON *node);
/* Text that is JSON already. */
void write_literal(struct buffer *out, const char *key, const char *literal);
/* A string such as "call_00000000075bcd15". */
void write_id(struct buffer *out, const char *key, const char *prefix, uint64_t bits);
void write_tokens(struct buffer *out, const char *key, const int32_t *ids, size_t count);

/* Any key. The next value is written with none. */
void write_key(struct buffer *out, const char *bytes, size_t length);
/* Moves the elements that were written to `elements` into an array, and leaves it empty. */
void write_collected(struct buffer *out, const char *key, struct buffer *elements);

/* Byte-level BPE, as a checkpoint's tokenizer.json describes it. Read-only once open, so any thread may use it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "engine/base/buffer.h"

struct tokenizer;

/* A zeroed list is empty. Release `ids` with free(). */
struct token_list {
    int32_t *ids;
    size_t count, capacity;
};

void token_list_append(struct token_list *tokens, int32_t id);
bool token_list_has(const struct token_list *tokens, int32_t id);

/* Reads tokenizer.json, and the added tokens that only tokenizer_config.json lists. */
struct tokenizer *tokenizer_open(const char *folder, struct error *err);
void tokenizer_close(struct tokenizer *tokenizer);

/* Appends the tokens of `text`, which must be UTF-8. Added tokens spelled in it become their ids. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length, struct token_list *tokens,
                      struct error *err);

/* Escaped text is text in which TOKENIZER_ESCAPE, a noncharacter, stands before a character and means that character.
 * Inside an added token's spelling it makes that spelling ordinary text. */
#define TOKENIZER_ESCAPE "\xEF\xB7\x90"

/* Appends `text` so that it spells no special token and no added token that starts with '<', nor the start of one at
 * its end. The tokens in `kept`, a list that ends with NULL, are left as they are. */
void tokenizer_escape(const struct tokenizer *tokenizer, const char *text, const char *const *kept, struct buffer *out);
bool tokenizer_encode_escaped(const struct tokenizer *tokenizer, const char *text, size_t length,
                              struct token_list *tokens, struct error *err);

/* A token's bytes, which may be part of a character. An id with no token has none. */
const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *length);
/* Whether decoding with skip_special_tokens leaves the token out. */
bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id);
/* The id of an added token such as "</think>", or -1. */
int32_t tokenizer_find_added(const struct tokenizer *tokenizer, const char *text);
/* One more than the largest id. */
int32_t tokenizer_size(const struct tokenizer *tokenizer);

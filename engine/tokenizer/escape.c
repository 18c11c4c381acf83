/* Keeps text from spelling a control token. Any thread. */
#include <string.h>
#include <sys/param.h>

#include "engine/base/utf8.h"
#include "engine/tokenizer/parts.h"
#include "engine/tokenizer/tokenizer.h"

enum { ESCAPE_BYTES = sizeof TOKENIZER_ESCAPE - 1 };

/* Whether the text starts with a control token, or is the start of one. */
static bool begins_control_token(const struct vocabulary *vocabulary, const char *text, size_t length)
{
    for (size_t i = 0; i < vocabulary->added_count; i++) {
        const struct vocabulary_entry *entry = &vocabulary->entries[vocabulary->added[i]];
        const char *spelling = vocabulary->bytes.data + entry->offset;
        if ((entry->special || *spelling == '<') && memcmp(spelling, text, MIN(entry->length, length)) == 0)
            return true;
    }
    return false;
}

static bool is_kept(const char *text, const char *const *kept)
{
    while (*kept && strncmp(text, *kept, strlen(*kept)) != 0)
        kept++;
    return *kept != NULL;
}

void tokenizer_escape(const struct tokenizer *tokenizer, const char *text, const char *const *kept, struct buffer *out)
{
    const struct vocabulary *vocabulary = &tokenizer->vocabulary;
    const char *end = text + strlen(text), *copied = text;
    for (const char *at = text; at < end;) {
        int32_t character;
        const char *next = at + utf8_decode(at, (size_t)(end - at), &character);
        bool is_escape = next - at == ESCAPE_BYTES && memcmp(at, TOKENIZER_ESCAPE, ESCAPE_BYTES) == 0;
        if (is_escape || (vocabulary->starts_added[(uint8_t)*at] && next < end &&
                          begins_control_token(vocabulary, at, (size_t)(end - at)) && !is_kept(at, kept))) {
            buffer_append(out, copied, (size_t)(next - copied));
            buffer_append_text(out, TOKENIZER_ESCAPE);
            copied = next;
        }
        at = next;
    }
    buffer_append_text(out, copied);
}

void tokenizer_unescape(const char *text, size_t length, struct buffer *out)
{
    const char *end = text + length;
    for (const char *escape; (escape = memmem(text, (size_t)(end - text), TOKENIZER_ESCAPE, ESCAPE_BYTES));) {
        buffer_append(out, text, (size_t)(escape - text));
        text = escape + ESCAPE_BYTES;
        if (text < end)
            buffer_append_byte(out, *text++);
    }
    buffer_append(out, text, (size_t)(end - text));
}

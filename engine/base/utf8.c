#include "engine/base/utf8.h"

enum { LONGEST_CHARACTER = 4, FIRST_CONTINUATION = 0x80, LAST_CONTINUATION = 0xBF, LAST_CODE_POINT = 0x10FFFF };

/* Unicode's table of well-formed sequences. The second byte rules out overlong forms, surrogates and excess. */
static const struct form {
    uint8_t first_lead, last_lead, first_second, last_second, length;
} forms[] = {
    {0xC2, 0xDF, 0x80, 0xBF, 2}, {0xE0, 0xE0, 0xA0, 0xBF, 3}, {0xE1, 0xEC, 0x80, 0xBF, 3}, {0xED, 0xED, 0x80, 0x9F, 3},
    {0xEE, 0xEF, 0x80, 0xBF, 3}, {0xF0, 0xF0, 0x90, 0xBF, 4}, {0xF1, 0xF3, 0x80, 0xBF, 4}, {0xF4, 0xF4, 0x80, 0x8F, 4},
};

static size_t decode_form(const struct form *form, const uint8_t *bytes, size_t length, int32_t *code_point)
{
    int32_t value = bytes[0] & (0x7F >> form->length);
    for (size_t i = 1; i < form->length; i++) {
        uint8_t first = i == 1 ? form->first_second : FIRST_CONTINUATION;
        uint8_t last = i == 1 ? form->last_second : LAST_CONTINUATION;
        if (i == length || bytes[i] < first || bytes[i] > last) {
            *code_point = i == length ? UTF8_UNFINISHED : UTF8_INVALID;
            return i;
        }
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code_point = value;
    return form->length;
}

size_t utf8_decode(const char *bytes, size_t length, int32_t *code_point)
{
    uint8_t lead = (uint8_t)bytes[0];
    if (lead < FIRST_CONTINUATION) {
        *code_point = lead;
        return 1;
    }
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        if (lead >= forms[i].first_lead && lead <= forms[i].last_lead)
            return decode_form(&forms[i], (const uint8_t *)bytes, length, code_point);
    *code_point = UTF8_INVALID;
    return 1;
}

size_t utf8_valid_length(const char *bytes, size_t length)
{
    size_t at = 0;
    while (at < length) {
        int32_t code_point;
        size_t span = utf8_decode(bytes + at, length - at, &code_point);
        if (code_point < 0)
            break;
        at += span;
    }
    return at;
}

size_t utf8_complete_length(const char *bytes, size_t length)
{
    for (size_t tail = 1; tail < LONGEST_CHARACTER && tail <= length; tail++) {
        int32_t code_point;
        utf8_decode(bytes + length - tail, tail, &code_point);
        if (code_point == UTF8_UNFINISHED)
            return length - tail;
    }
    return length;
}

void utf8_append_code_point(struct buffer *out, int32_t code_point)
{
    static const uint8_t leads[LONGEST_CHARACTER] = {0x00, 0xC0, 0xE0, 0xF0};
    if (code_point < 0 || code_point > LAST_CODE_POINT)
        return;
    int continuations = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    uint8_t bytes[LONGEST_CHARACTER];
    for (int i = continuations; i > 0; i--, code_point >>= 6)
        bytes[i] = (uint8_t)(FIRST_CONTINUATION | (code_point & 0x3F));
    bytes[0] = (uint8_t)(leads[continuations] | code_point);
    buffer_append(out, bytes, (size_t)continuations + 1);
}

void utf8_append_repaired(struct buffer *out, const char *bytes, size_t length)
{
    for (size_t at = 0;;) {
        size_t valid = utf8_valid_length(bytes + at, length - at);
        buffer_append(out, bytes + at, valid);
        at += valid;
        if (at == length)
            return;
        int32_t fault;
        at += utf8_decode(bytes + at, length - at, &fault);
        utf8_append_code_point(out, UTF8_REPLACEMENT);
    }
}

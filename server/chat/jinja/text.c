/* Searching, stripping and changing case as Python does. A task's thread. */
#include "server/chat/jinja/text.h"

#include <string.h>
#include <utf8proc.h>

#include "engine/base/utf8.h"

enum {
    MAX_CHARACTER_BYTES = 4,
    MAX_CASE_EXPANSION = 3,
    CAPITAL_DOTTED_I = 0x130,
    CAPITAL_SIGMA = 0x3A3,
    RIGHT_SINGLE_QUOTE = 0x2019,
};

struct text text_of(const char *string)
{
    return (struct text){string, strlen(string)};
}

struct text text_before(struct text text, size_t offset)
{
    return (struct text){text.bytes, offset};
}

struct text text_from(struct text text, size_t offset)
{
    return (struct text){text.bytes + offset, text.length - offset};
}

int text_compare(struct text left, struct text right)
{
    int order = memcmp(left.bytes, right.bytes, left.length < right.length ? left.length : right.length);
    return order ? order : (left.length > right.length) - (left.length < right.length);
}

bool text_equal(struct text left, struct text right)
{
    return left.length == right.length && text_compare(left, right) == 0;
}

bool text_is(struct text text, const char *string)
{
    return text_equal(text, text_of(string));
}

bool text_starts_with(struct text text, struct text prefix)
{
    return text.length >= prefix.length && text_equal(text_before(text, prefix.length), prefix);
}

bool text_ends_with(struct text text, struct text suffix)
{
    return text.length >= suffix.length && text_equal(text_from(text, text.length - suffix.length), suffix);
}

bool text_is_among(struct text word, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, " ");
        if (text_equal(word, (struct text){words, length}))
            return true;
        words += length + (words[length] == ' ');
    }
    return false;
}

int32_t text_pop_first(struct text *text)
{
    int32_t character;
    *text = text_from(*text, utf8_decode(text->bytes, text->length, &character));
    return character;
}

int32_t text_pop_last(struct text *text)
{
    size_t start = text->length - 1;
    while (start > 0 && (text->bytes[start] & 0xC0) == 0x80)
        start--;
    struct text last = text_from(*text, start);
    text->length = start;
    return text_pop_first(&last);
}

bool text_is_space(int32_t character)
{
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_ZS || property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B || property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

void text_write_character(struct task *task, int32_t character)
{
    char bytes[MAX_CHARACTER_BYTES];
    task_write(task, (struct text){bytes, (size_t)utf8proc_encode_char(character, (uint8_t *)bytes)});
}

size_t text_count_characters(struct task *task, struct text text)
{
    task_scan(task, text.length);
    size_t count = 0;
    for (; text.length; count++)
        text_pop_first(&text);
    return count;
}

size_t text_find(struct task *task, struct text text, struct text needle)
{
    const char *found = memmem(text.bytes, text.length, needle.bytes, needle.length);
    task_scan(task, found ? (size_t)(found - text.bytes) + needle.length : text.length);
    return found ? (size_t)(found - text.bytes) : TEXT_NOT_FOUND;
}

size_t text_find_last(struct task *task, struct text text, struct text needle)
{
    size_t last = TEXT_NOT_FOUND;
    for (size_t start = 0; start <= text.length; start = last + 1) {
        size_t found = text_find(task, text_from(text, start), needle);
        if (found == TEXT_NOT_FOUND)
            break;
        last = start + found;
    }
    return last;
}

/* Takes one character off `end`, unless it is one that stays. */
static bool strip_one(struct task *task, struct text *text, const struct text *characters, enum text_ends end)
{
    if (!text->length)
        return false;
    task_step(task);
    struct text rest = *text;
    int32_t character = end == TEXT_LEFT ? text_pop_first(&rest) : text_pop_last(&rest);
    struct text spelling =
        end == TEXT_LEFT ? text_before(*text, text->length - rest.length) : text_from(*text, rest.length);
    bool stripped = characters ? text_find(task, *characters, spelling) != TEXT_NOT_FOUND : text_is_space(character);
    if (stripped)
        *text = rest;
    return stripped;
}

struct text text_strip(struct task *task, struct text text, const struct text *characters, enum text_ends ends)
{
    while ((ends & TEXT_LEFT) && strip_one(task, &text, characters, TEXT_LEFT))
        continue;
    while ((ends & TEXT_RIGHT) && strip_one(task, &text, characters, TEXT_RIGHT))
        continue;
    return text;
}

struct text text_replace(struct task *task, struct text text, struct text old, struct text replacement, int64_t limit)
{
    if (!old.length)
        task_refuse(task, "replacing the empty string");
    size_t mark = task_mark(task);
    for (int64_t done = 0; done != limit; done++) {
        size_t found = text_find(task, text, old);
        if (found == TEXT_NOT_FOUND)
            break;
        task_write(task, text_before(text, found));
        task_write(task, replacement);
        text = text_from(text, found + old.length);
    }
    task_write(task, text);
    return task_take(task, mark);
}

/* Whether the nearest letter has case, looking past accents and the punctuation that sits inside words. */
static bool borders_cased_letter(struct task *task, struct text text, int32_t (*pop)(struct text *))
{
    while (text.length) {
        task_step(task);
        int32_t character = pop(&text);
        switch (utf8proc_category(character)) {
        case UTF8PROC_CATEGORY_LU:
        case UTF8PROC_CATEGORY_LL:
        case UTF8PROC_CATEGORY_LT:
            return true;
        case UTF8PROC_CATEGORY_MN:
        case UTF8PROC_CATEGORY_ME:
        case UTF8PROC_CATEGORY_CF:
        case UTF8PROC_CATEGORY_LM:
        case UTF8PROC_CATEGORY_SK:
            break;
        default:
            if (character != '\'' && character != '.' && character != ':' && character != RIGHT_SINGLE_QUOTE)
                return false;
        }
    }
    return false;
}

/* Writes `rest`, an ending of `whole`, in lower case. A sigma has a form of its own at the end of a word. */
static void write_lower(struct task *task, struct text whole, struct text rest)
{
    while (rest.length) {
        struct text before = text_before(whole, whole.length - rest.length);
        int32_t character = text_pop_first(&rest);
        if (character == CAPITAL_DOTTED_I)
            task_write_string(task, "i\u0307");
        else if (character == CAPITAL_SIGMA && borders_cased_letter(task, before, text_pop_last) &&
                 !borders_cased_letter(task, rest, text_pop_first))
            task_write_string(task, "\u03C2");
        else
            text_write_character(task, utf8proc_tolower(character));
    }
}

struct text text_lower(struct task *task, struct text text)
{
    size_t mark = task_mark(task);
    write_lower(task, text, text);
    return task_take(task, mark);
}

/* A letter such as the sharp s or a ligature has no capital, and is spelled out as case folding spells it. */
static ssize_t spell_out(int32_t character, int32_t letters[MAX_CASE_EXPANSION])
{
    ssize_t count = utf8proc_decompose_char(character, letters, MAX_CASE_EXPANSION, UTF8PROC_CASEFOLD, NULL);
    if (count > 1 && utf8proc_category(character) != UTF8PROC_CATEGORY_LU)
        return count;
    letters[0] = character;
    return 1;
}

struct text text_upper(struct task *task, struct text text)
{
    size_t mark = task_mark(task);
    while (text.length) {
        int32_t letters[MAX_CASE_EXPANSION];
        ssize_t count = spell_out(text_pop_first(&text), letters);
        for (ssize_t i = 0; i < count; i++)
            text_write_character(task, utf8proc_toupper(letters[i]));
    }
    return task_take(task, mark);
}

struct text text_capitalize(struct task *task, struct text text)
{
    if (!text.length)
        return text;
    struct text rest = text;
    int32_t letters[MAX_CASE_EXPANSION];
    if (spell_out(text_pop_first(&rest), letters) > 1)
        task_refuse(task, "capitalizing a ligature");

    size_t mark = task_mark(task);
    text_write_character(task, utf8proc_totitle(letters[0]));
    write_lower(task, text, rest);
    return task_take(task, mark);
}

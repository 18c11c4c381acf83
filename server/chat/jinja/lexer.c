/* Text between tags, with trim_blocks and lstrip_blocks on, and the tokens inside tags. A task's thread. */
#include "server/chat/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/utf8.h"

enum { DELIMITER_BYTES = 2, OCTAL = 8, DECIMAL = 10, HEXADECIMAL = 16 };

struct lexer lexer_start(struct task *task, struct text source)
{
    size_t valid = utf8_valid_length(source.bytes, source.length);
    if (valid < source.length)
        task_fail(task, "the template is not UTF-8 at byte %zu", valid);
    source = text_replace(task, source, text_of("\r\n"), text_of("\n"), -1);
    source = text_replace(task, source, text_of("\r"), text_of("\n"), -1);
    if (text_ends_with(source, text_of("\n")))
        source.length--;
    return (struct lexer){.task = task, .rest = source, .line = 1, .previous = '\n'};
}

/* 0 past the end. */
static int peek(const struct lexer *lexer, size_t offset)
{
    return offset < lexer->rest.length ? (uint8_t)lexer->rest.bytes[offset] : 0;
}

static struct text consume(struct lexer *lexer, size_t length)
{
    struct text taken = text_before(lexer->rest, length);
    for (size_t i = 0; i < length; i++) {
        lexer->previous = taken.bytes[i];
        lexer->line += lexer->previous == '\n';
    }
    lexer->rest = text_from(lexer->rest, length);
    return taken;
}

static bool accept(struct lexer *lexer, const char *string)
{
    bool found = text_starts_with(lexer->rest, text_of(string));
    if (found)
        consume(lexer, strlen(string));
    return found;
}

static void skip_space(struct lexer *lexer)
{
    consume(lexer, lexer->rest.length - text_strip(lexer->task, lexer->rest, NULL, TEXT_LEFT).length);
}

/* After the end of a tag or a comment, whose last character inside was `sign`. */
static void trim_after_block(struct lexer *lexer, int sign)
{
    if (sign == '-')
        skip_space(lexer);
    else if (sign != '+')
        accept(lexer, "\n");
}

static bool opens_at(const struct lexer *lexer, size_t offset)
{
    int second = peek(lexer, offset + 1);
    return peek(lexer, offset) == '{' && (second == '{' || second == '%' || second == '#');
}

static struct text drop_indentation(struct task *task, struct text text, bool starts_line)
{
    const char *newline = memrchr(text.bytes, '\n', text.length);
    size_t last_line = newline ? (size_t)(newline - text.bytes) + 1 : 0;
    bool blank = !text_strip(task, text_from(text, last_line), NULL, TEXT_LEFT).length;
    return blank && (newline || starts_line) ? text_before(text, last_line) : text;
}

static struct text read_text(struct lexer *lexer)
{
    bool starts_line = lexer->previous == '\n';
    size_t length = 0;
    while (length < lexer->rest.length && !opens_at(lexer, length))
        length++;
    struct text text = consume(lexer, length);

    int sign = peek(lexer, DELIMITER_BYTES);
    if (sign == '-')
        return text_strip(lexer->task, text, NULL, TEXT_RIGHT);
    bool before_block = lexer->rest.length && peek(lexer, 1) != '{';
    return before_block && sign != '+' ? drop_indentation(lexer->task, text, starts_line) : text;
}

static bool accept_opener(struct lexer *lexer, const char *opener)
{
    if (!accept(lexer, opener))
        return false;
    if (peek(lexer, 0) == '-' || peek(lexer, 0) == '+')
        consume(lexer, 1);
    return true;
}

static void skip_comment(struct lexer *lexer)
{
    size_t length = text_find(lexer->task, lexer->rest, text_of("#}"));
    if (length == TEXT_NOT_FOUND)
        task_fail(lexer->task, "the comment is never closed");
    int sign = length ? peek(lexer, length - 1) : 0;
    consume(lexer, length + DELIMITER_BYTES);
    trim_after_block(lexer, sign);
}

static struct lexeme next_between_tags(struct lexer *lexer)
{
    lexer->task->line = lexer->line;
    while (accept_opener(lexer, "{#")) {
        skip_comment(lexer);
        lexer->task->line = lexer->line;
    }
    if (!lexer->rest.length)
        return (struct lexeme){.kind = LEXEME_END, .text = text_of("the end of the template")};
    if (accept_opener(lexer, "{{")) {
        lexer->closer = "}}";
        return (struct lexeme){.kind = LEXEME_OPEN_PRINT, .text = text_of("{{")};
    }
    if (accept_opener(lexer, "{%")) {
        lexer->closer = "%}";
        return (struct lexeme){.kind = LEXEME_OPEN_TAG, .text = text_of("{%")};
    }
    return (struct lexeme){.kind = LEXEME_TEXT, .text = read_text(lexer)};
}

static bool accept_closer(struct lexer *lexer)
{
    bool block = lexer->closer[0] == '%';
    int sign = peek(lexer, 0);
    size_t start = sign == '-' || (block && sign == '+');
    if (lexer->open_brackets > 0 || !text_starts_with(text_from(lexer->rest, start), text_of(lexer->closer)))
        return false;
    consume(lexer, start + DELIMITER_BYTES);
    if (block || sign == '-')
        trim_after_block(lexer, sign);
    lexer->closer = NULL;
    return true;
}

static size_t end_of_digits(const struct lexer *lexer, size_t offset)
{
    while (isdigit(peek(lexer, offset)))
        offset++;
    return offset;
}

static size_t end_of_float(const struct lexer *lexer, size_t offset)
{
    if (peek(lexer, offset) == '.' && isdigit(peek(lexer, offset + 1)))
        offset = end_of_digits(lexer, offset + 1);
    size_t exponent = offset + 1 + (peek(lexer, offset + 1) == '+' || peek(lexer, offset + 1) == '-');
    bool has_exponent = tolower(peek(lexer, offset)) == 'e' && isdigit(peek(lexer, exponent));
    return has_exponent ? end_of_digits(lexer, exponent) : offset;
}

static struct value read_number(struct lexer *lexer)
{
    size_t whole = end_of_digits(lexer, 0);
    /* In `rows.0.1` the digits are two subscripts. */
    size_t length = lexer->previous == '.' ? whole : end_of_float(lexer, whole);
    char *spelling = memcpy(task_allocate(lexer->task, length + 1, 1), consume(lexer, length).bytes, length);
    if (length > whole)
        return value_float(strtod(spelling, NULL));

    errno = 0;
    int64_t integer = strtoll(spelling, NULL, DECIMAL);
    if (errno)
        task_refuse(lexer->task, "the integer %s, which is past 64 bits,", spelling);
    return value_integer(integer);
}

static void write_numbered_character(struct lexer *lexer, int base, size_t fewest_digits, size_t most_digits)
{
    static const char DIGITS[] = "0123456789abcdef";
    int64_t character = 0;
    size_t count = 0;
    for (; count < most_digits; count++) {
        const char *digit = memchr(DIGITS, tolower(peek(lexer, count)), (size_t)base);
        if (!digit)
            break;
        character = character * base + (digit - DIGITS);
    }
    if (count < fewest_digits || character > INT32_MAX || !utf8proc_codepoint_valid((int32_t)character))
        task_fail(lexer->task, "an escape in a string names no character");
    consume(lexer, count);
    text_write_character(lexer->task, (int32_t)character);
}

/* After the backslash. */
static void write_escape(struct lexer *lexer)
{
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    int next = peek(lexer, 0);
    const char *letter = memchr(LETTERS, next, sizeof LETTERS - 1);
    if (letter) {
        consume(lexer, 1);
        text_write_character(lexer->task, MEANINGS[letter - LETTERS]);
    } else if (next >= '0' && next <= '7') {
        write_numbered_character(lexer, OCTAL, 1, 3);
    } else if (accept(lexer, "x")) {
        write_numbered_character(lexer, HEXADECIMAL, 2, 2);
    } else if (accept(lexer, "u")) {
        write_numbered_character(lexer, HEXADECIMAL, 4, 4);
    } else if (accept(lexer, "U")) {
        write_numbered_character(lexer, HEXADECIMAL, 8, 8);
    } else if (next == 'N' || !isascii(next)) {
        task_refuse(lexer->task, "a backslash before 'N' or a character outside ASCII");
    } else if (!accept(lexer, "\n")) {
        task_write_string(lexer->task, "\\");
    }
}

static struct value read_string(struct lexer *lexer)
{
    const char quote[] = {consume(lexer, 1).bytes[0], '\0'};
    size_t mark = task_mark(lexer->task);
    while (!accept(lexer, quote)) {
        if (!lexer->rest.length)
            task_fail(lexer->task, "the string is never closed");
        if (accept(lexer, "\\"))
            write_escape(lexer);
        else
            task_write(lexer->task, consume(lexer, 1));
    }
    return value_string(task_take(lexer->task, mark));
}

static void read_name(struct lexer *lexer)
{
    while (isalnum(peek(lexer, 0)) || peek(lexer, 0) == '_')
        consume(lexer, 1);
}

static void read_symbol(struct lexer *lexer)
{
    static const char *const SYMBOLS[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<",
                                          ">",  "=",  ".",  ":",  "|",  ",",  "(", ")", "[", "]", "{", "}"};
    for (size_t i = 0; i < sizeof SYMBOLS / sizeof *SYMBOLS; i++) {
        if (accept(lexer, SYMBOLS[i])) {
            lexer->open_brackets += (strchr("([{", lexer->previous) != NULL) - (strchr(")]}", lexer->previous) != NULL);
            return;
        }
    }
    struct text after = lexer->rest;
    text_pop_first(&after);
    task_fail(lexer->task, "unexpected character '%.*s'", (int)(lexer->rest.length - after.length), lexer->rest.bytes);
}

static struct lexeme next_inside_tag(struct lexer *lexer)
{
    skip_space(lexer);
    lexer->task->line = lexer->line;
    struct lexeme lexeme = {.kind = LEXEME_CLOSE, .text = text_of(lexer->closer)};
    if (!lexer->rest.length)
        task_fail(lexer->task, "expected '%s' before the end of the template", lexer->closer);
    if (accept_closer(lexer))
        return lexeme;

    struct text start = lexer->rest;
    int first = peek(lexer, 0);
    if (isdigit(first) || first == '\'' || first == '"') {
        lexeme.kind = LEXEME_LITERAL;
        lexeme.literal = isdigit(first) ? read_number(lexer) : read_string(lexer);
    } else if (isalpha(first) || first == '_') {
        lexeme.kind = LEXEME_NAME;
        read_name(lexer);
    } else {
        lexeme.kind = LEXEME_SYMBOL;
        read_symbol(lexer);
    }
    lexeme.text = text_before(start, start.length - lexer->rest.length);
    return lexeme;
}

struct lexeme lexer_next(struct lexer *lexer)
{
    struct lexeme lexeme = lexer->closer ? next_inside_tag(lexer) : next_between_tags(lexer);
    lexeme.line = lexer->task->line;
    return lexeme;
}

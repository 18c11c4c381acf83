/* Strict parsing. A scan checks the text and rewrites what cJSON would lose, cJSON builds the tree, and a walk over
 * the tree gives numbers their spelling back. Any thread. */
#include "engine/base/json.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

enum { HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, SURROGATE_MASK = 0xFC00, UNIT_ESCAPE_BYTES = 6 };
enum { FIRST_FOUR_BYTE_LEAD = 0xF0 };

struct scan {
    const char *text;
    size_t length, at;
    struct buffer rewritten; /* for cJSON; stands for the first `copied` bytes of the text */
    size_t copied;
    struct buffer spellings; /* of the numbers in order, each with its NUL */
    struct error *err;
};

static bool fail(struct scan *scan, const char *cause)
{
    return error_set(scan->err, ERROR_INVALID, "invalid JSON at byte %zu: %s%s", scan->at,
                     scan->at == scan->length ? "the text ends early; " : "", cause);
}

/* Gives cJSON `replacement` for the text from `start` to the scan's position. */
static void rewrite(struct scan *scan, size_t start, const char *replacement)
{
    buffer_append(&scan->rewritten, scan->text + scan->copied, start - scan->copied);
    buffer_append_text(&scan->rewritten, replacement);
    scan->copied = scan->at;
}

static bool accept_one_of(struct scan *scan, const char *choices)
{
    bool found = scan->at < scan->length && scan->text[scan->at] && strchr(choices, scan->text[scan->at]);
    scan->at += found;
    return found;
}

static bool accept_run_of(struct scan *scan, const char *choices)
{
    size_t start = scan->at;
    while (accept_one_of(scan, choices))
        continue;
    return scan->at > start;
}

static bool accept_word(struct scan *scan, const char *word)
{
    size_t length = strlen(word);
    bool found = scan->length - scan->at >= length && memcmp(scan->text + scan->at, word, length) == 0;
    scan->at += found ? length : 0;
    return found;
}

static void skip_space(struct scan *scan)
{
    accept_run_of(scan, " \n\r\t");
}

static bool accept_mark(struct scan *scan, const char *mark)
{
    skip_space(scan);
    return accept_word(scan, mark);
}

static bool accept_digits(struct scan *scan)
{
    return accept_run_of(scan, "0123456789");
}

static bool scan_number(struct scan *scan)
{
    size_t start = scan->at;
    bool negative = accept_word(scan, "-");
    if (!accept_word(scan, "0") && !accept_digits(scan))
        return fail(scan, negative ? "expected a digit" : "expected a value");
    if (accept_word(scan, ".") && !accept_digits(scan))
        return fail(scan, "expected a digit");
    if (accept_one_of(scan, "eE")) {
        accept_one_of(scan, "+-");
        if (!accept_digits(scan))
            return fail(scan, "expected a digit");
    }
    buffer_append(&scan->spellings, scan->text + start, scan->at - start);
    buffer_append_byte(&scan->spellings, '\0');
    rewrite(scan, start, "0"); /* cJSON gives up on long numbers */
    return true;
}

/* The UTF-16 unit of a \uXXXX escape at the scan's position, or -1. */
static long peek_unit(const struct scan *scan)
{
    const char *escape = scan->text + scan->at;
    if (scan->length - scan->at < UNIT_ESCAPE_BYTES || escape[0] != '\\' || escape[1] != 'u')
        return -1;
    const char digits[] = {escape[2], escape[3], escape[4], escape[5], '\0'};
    return strspn(digits, "0123456789abcdefABCDEF") == sizeof digits - 1 ? strtol(digits, NULL, 16) : -1;
}

static bool scan_escape(struct scan *scan)
{
    size_t start = scan->at;
    long unit = peek_unit(scan);
    if (unit < 0) {
        scan->at++;
        return accept_one_of(scan, "\"\\/bfnrt") || fail(scan, "malformed escape in a string");
    }
    scan->at += UNIT_ESCAPE_BYTES;
    long block = unit & SURROGATE_MASK;
    if (block == HIGH_SURROGATES && (peek_unit(scan) & SURROGATE_MASK) == LOW_SURROGATES)
        scan->at += UNIT_ESCAPE_BYTES;
    else if (block == HIGH_SURROGATES || block == LOW_SURROGATES)
        rewrite(scan, start, "\\uFFFD");
    else if (unit == 0)
        rewrite(scan, start, JSON_HELD_NUL);
    return true;
}

/* A client that cuts its text by bytes leaves the first `span` of four. Other faults mean another encoding. */
static bool scan_cut_emoji(struct scan *scan, size_t span)
{
    size_t start = scan->at;
    if (span < 2 || (uint8_t)scan->text[start] < FIRST_FOUR_BYTE_LEAD)
        return fail(scan, "a string is not UTF-8");
    scan->at += span;
    rewrite(scan, start, "\\uFFFD");
    return true;
}

/* From just after the opening quote. */
static bool scan_string(struct scan *scan)
{
    while (scan->at < scan->length) {
        int32_t character;
        size_t span = utf8_decode(scan->text + scan->at, scan->length - scan->at, &character);
        if (character < 0) {
            if (!scan_cut_emoji(scan, span))
                return false;
            continue;
        }
        if (character < ' ')
            return fail(scan, "unescaped control character in a string");
        if (character != '\\')
            scan->at += span;
        else if (!scan_escape(scan))
            return false;
        if (character == '"')
            return true;
    }
    return fail(scan, "expected a closing quote");
}

static bool scan_key(struct scan *scan)
{
    if (!accept_mark(scan, "\""))
        return fail(scan, "expected a key in double quotes");
    return scan_string(scan) && (accept_mark(scan, ":") || fail(scan, "expected ':'"));
}

static bool scan_value(struct scan *scan, int depth);

/* From just after the opening bracket or brace. */
static bool scan_container(struct scan *scan, bool is_object, int depth)
{
    const char *closer = is_object ? "}" : "]";
    if (depth > JSON_MAX_DEPTH)
        return fail(scan, "arrays and objects are nested too deeply");
    if (accept_mark(scan, closer))
        return true;
    do {
        if ((is_object && !scan_key(scan)) || !scan_value(scan, depth))
            return false;
    } while (accept_mark(scan, ","));
    return accept_mark(scan, closer) || fail(scan, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
}

static bool scan_value(struct scan *scan, int depth)
{
    if (accept_mark(scan, "\""))
        return scan_string(scan);
    if (accept_word(scan, "{"))
        return scan_container(scan, true, depth + 1);
    if (accept_word(scan, "["))
        return scan_container(scan, false, depth + 1);
    return accept_word(scan, "true") || accept_word(scan, "false") || accept_word(scan, "null") || scan_number(scan);
}

static bool scan_document(struct scan *scan)
{
    if (accept_word(scan, BYTE_ORDER_MARK))
        rewrite(scan, 0, "");
    if (!scan_value(scan, 0))
        return false;
    skip_space(scan);
    if (scan->at < scan->length)
        return fail(scan, "more text follows the value");
    rewrite(scan, scan->at, "");
    return true;
}

struct member {
    cJSON *node;
    size_t place;
};

static int compare_members(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    int order = strcmp(a->node->string, b->node->string);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

static void merge_repeated_keys(cJSON *object)
{
    struct member *members = memory_new((size_t)cJSON_GetArraySize(object), sizeof *members);
    size_t count = 0;
    for (cJSON *node = object->child; node; node = node->next, count++)
        members[count] = (struct member){node, count};
    qsort(members, count, sizeof *members, compare_members);

    for (size_t i = 1; i < count; i++) {
        cJSON *earlier = members[i - 1].node, *later = members[i].node;
        if (strcmp(earlier->string, later->string) == 0)
            cJSON_ReplaceItemViaPointer(object, earlier, cJSON_DetachItemViaPointer(object, later));
    }
    free(members);
}

/* Depth first, which meets the numbers in the order of the text. */
static void finish_tree(cJSON *node, const char **spelling)
{
    if (cJSON_IsNumber(node)) {
        cJSON_SetNumberHelper(node, strtod(*spelling, NULL));
        node->valuestring = string_copy(*spelling);
        *spelling += strlen(*spelling) + 1;
    }
    for (cJSON *child = node->child; child; child = child->next)
        finish_tree(child, spelling);
    if (cJSON_IsObject(node))
        merge_repeated_keys(node);
}

static cJSON *build_tree(const struct scan *scan)
{
    /* Every parse writes cJSON's global error position. */
    static pthread_mutex_t parser_lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&parser_lock);
    cJSON *tree = cJSON_Parse(buffer_text(&scan->rewritten));
    pthread_mutex_unlock(&parser_lock);

    const char *spelling = buffer_text(&scan->spellings);
    if (tree)
        finish_tree(tree, &spelling);
    else
        error_format(scan->err, ERROR_SYSTEM, "no memory to parse %zu bytes of JSON", scan->length);
    return tree;
}

cJSON *json_parse(const char *text, size_t length, struct error *err)
{
    struct scan scan = {.text = text, .length = length, .err = err};
    cJSON *tree = scan_document(&scan) ? build_tree(&scan) : NULL;
    buffer_free(&scan.rewritten);
    buffer_free(&scan.spellings);
    return tree;
}

cJSON *json_parse_file(const char *path, struct error *err)
{
    struct buffer text = {0};
    cJSON *tree = NULL;
    if (buffer_append_file(&text, path, err)) {
        tree = json_parse(buffer_text(&text), text.length, err);
        if (!tree)
            error_prefix(err, "%s", path);
    }
    buffer_free(&text);
    return tree;
}

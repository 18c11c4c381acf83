/* Parses a pattern into a tree, and writes the tree as a language from its end backwards. */
#include "engine/grammar/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/charset.h"

enum { MAX_BYTES = 16384, MAX_GROUP_DEPTH = 64, MAX_COUNT = 100000, ENDLESS = -1, NO_POINT = -1 };

enum node_kind { NOTHING, SET, SEQUENCE, EITHER, REPEAT, START, END, AHEAD, NOT_AHEAD };

struct node {
    enum node_kind kind;
    int32_t a, b; /* nodes; for SET, the charsets of the two readings */
    int32_t min, max;
};

struct parser {
    struct languages *languages;
    struct work *work;
    struct words text;
    size_t at;
    int depth;
    struct node *nodes; /* node 0 is NOTHING */
    size_t node_count, node_capacity;
};

enum dialect { ECMA, UNICODE, DIALECTS };

struct class
{
    struct words in[DIALECTS];
};

static int32_t add_node(struct parser *parser, struct node node)
{
    parser->nodes = memory_grow(parser->nodes, &parser->node_capacity, parser->node_count + 1, sizeof node);
    parser->nodes[parser->node_count] = node;
    return (int32_t)parser->node_count++;
}

static int32_t refuse(struct parser *parser, const char *reason)
{
    (void)work_fail(parser->work, "%s, at character %zu", reason, parser->at);
    return 0;
}

static int32_t peek(const struct parser *parser, size_t ahead)
{
    return parser->at + ahead < parser->text.count && !parser->work->failed ? parser->text.items[parser->at + ahead]
                                                                            : NO_POINT;
}

static int32_t next(struct parser *parser)
{
    int32_t point = peek(parser, 0);
    if (point == NO_POINT)
        return refuse(parser, "the pattern ends too early");
    parser->at++;
    return point;
}

static bool take(struct parser *parser, const char *expected)
{
    size_t length = 0;
    for (; expected[length]; length++)
        if (peek(parser, length) != expected[length])
            return false;
    parser->at += length;
    return true;
}

static bool is_one_of(int32_t point, const char *characters)
{
    return point > 0 && point < 128 && strchr(characters, point);
}

/* Reads at most `digits` digits, or gives -1 if there is none. The value stops growing at CODE_POINTS. */
static int32_t parse_digits(struct parser *parser, int base, size_t digits)
{
    int32_t value = -1;
    while (digits-- && is_one_of(peek(parser, 0), base == 16 ? "0123456789abcdefABCDEF" : "0123456789")) {
        int32_t point = next(parser), digit = point <= '9' ? point - '0' : tolower(point) - 'a' + 10;
        value = value >= CODE_POINTS ? value : (value < 0 ? 0 : value) * base + digit;
    }
    return value;
}

static int32_t parse_hex(struct parser *parser, size_t digits)
{
    size_t start = parser->at;
    bool braced = take(parser, "{");
    int32_t point = parse_digits(parser, 16, braced ? SIZE_MAX : digits);
    if (point < 0 || point >= CODE_POINTS || (braced ? !take(parser, "}") : parser->at != start + digits))
        return refuse(parser, "a hexadecimal escape is malformed");
    return point;
}

static int32_t parse_unicode_escape(struct parser *parser)
{
    int32_t high = parse_hex(parser, 4);
    size_t after = parser->at;
    if (high >= FIRST_SURROGATE && high < FIRST_LOW_SURROGATE && take(parser, "\\u")) {
        int32_t low = parse_hex(parser, 4);
        if (low >= FIRST_LOW_SURROGATE && low <= LAST_SURROGATE)
            return 0x10000 + ((high - FIRST_SURROGATE) << 10) + low - FIRST_LOW_SURROGATE;
    }
    parser->at = after;
    return high;
}

static void class_add(struct parser *parser, struct class *class, const int32_t *flips, size_t count)
{
    for (int dialect = 0; dialect < DIALECTS; dialect++) {
        charset_add(&class->in[dialect], flips, count);
        work_spend(parser->work, class->in[dialect].count / 4);
    }
}

static void class_invert(struct class *class)
{
    for (int dialect = 0; dialect < DIALECTS; dialect++)
        charset_invert(&class->in[dialect]);
}

static void parse_category(struct parser *parser, struct class *class)
{
    char name[3] = {0};
    bool braced = take(parser, "{");
    for (int i = 0; i < (braced ? 2 : 1) && peek(parser, 0) != '}'; i++)
        name[i] = (char)(peek(parser, 0) < 128 ? next(parser) : '?');
    if ((braced && !take(parser, "}")) || !charset_add_category(&class->in[ECMA], name))
        refuse(parser, "\\p is supported only with a general category, such as \\p{L} or \\p{Lu}");
    charset_add(&class->in[UNICODE], class->in[ECMA].items, class->in[ECMA].count);
}

/* \d, \w, \s and \p, and their capitals. */
static void parse_named_class(struct parser *parser, int32_t letter, struct class *into)
{
    struct class class = {0};
    if (tolower(letter) == 'd') {
        class_add(parser, &class, WORDS('0', '9' + 1));
        charset_add_category(&class.in[UNICODE], "Nd");
    } else if (tolower(letter) == 'w') {
        class_add(parser, &class, WORDS('0', '9' + 1, 'A', 'Z' + 1, '_', '_' + 1, 'a', 'z' + 1));
        for (const char *const *name = (const char *const[]){"L", "M", "N", "Pc", NULL}; *name; name++)
            charset_add_category(&class.in[UNICODE], *name);
    } else if (tolower(letter) == 's') {
        class_add(parser, &class,
                  WORDS('\t', '\r' + 1, ' ', ' ' + 1, 0xA0, 0xA1, 0x1680, 0x1681, 0x2000, 0x200B, 0x2028, 0x202A,
                        0x202F, 0x2030, 0x205F, 0x2060, 0x3000, 0x3001));
        charset_add(&class.in[ECMA], WORDS(0xFEFF, 0xFF00));
        charset_add(&class.in[UNICODE], WORDS(0x1C, 0x20, 0x85, 0x86));
    } else {
        parse_category(parser, &class);
    }
    if (isupper(letter))
        class_invert(&class);
    for (int dialect = 0; dialect < DIALECTS; dialect++) {
        charset_add(&into->in[dialect], class.in[dialect].items, class.in[dialect].count);
        work_spend(parser->work, 2 * class.in[dialect].count + into->in[dialect].count);
        free(class.in[dialect].items);
    }
}

/* Returns one character, or adds a named class to `class` and returns NO_POINT. */
static int32_t parse_character(struct parser *parser, struct class *class)
{
    static const char letters[] = "tnvfr";
    if (!take(parser, "\\"))
        return next(parser);
    int32_t point = next(parser);
    if (is_one_of(point, "dDwWsSpP")) {
        parse_named_class(parser, point, class);
        return NO_POINT;
    }
    if (is_one_of(point, letters))
        return '\t' + (int32_t)(strchr(letters, point) - letters);
    if (point == 'x' || point == 'u')
        return point == 'x' ? parse_hex(parser, 2) : parse_unicode_escape(parser);
    if (point == '0' && !is_one_of(peek(parser, 0), "0123456789"))
        return 0;
    if (point < 128 && isalnum(point))
        (void)work_fail(parser->work, "\\%c is not supported, at character %zu", point, parser->at);
    return point;
}

static void parse_brackets(struct parser *parser, struct class *class)
{
    bool inverted = take(parser, "^");
    while (!take(parser, "]") && !parser->work->failed) {
        if (peek(parser, 0) == '[' && peek(parser, 1) == ':' && is_one_of(peek(parser, 2), "abcdglpsuwx"))
            refuse(parser, "POSIX classes are not supported");
        int32_t first = parse_character(parser, class), last = first;
        if (first == NO_POINT)
            continue;
        if (peek(parser, 1) != ']' && take(parser, "-") && (last = parse_character(parser, class)) == NO_POINT) {
            class_add(parser, class, WORDS('-', '-' + 1));
            last = first;
        }
        if (last < first)
            refuse(parser, "a range runs backwards");
        else
            class_add(parser, class, WORDS(first, last + 1));
    }
    if (inverted)
        class_invert(class);
}

static int32_t parse_set(struct parser *parser)
{
    struct class class = {0};
    int32_t point;
    if (take(parser, "[")) {
        parse_brackets(parser, &class);
    } else if (take(parser, ".")) {
        class_add(parser, &class, WORDS('\n', '\n' + 1));
        charset_add(&class.in[ECMA], WORDS('\r', '\r' + 1, 0x2028, 0x202A));
        class_invert(&class);
    } else if ((point = parse_character(parser, &class)) != NO_POINT) {
        class_add(parser, &class, WORDS(point, point + 1));
    }
    struct words either = {0}, *both = &class.in[ECMA];
    for (int dialect = 0; dialect < DIALECTS; dialect++)
        charset_add(&either, class.in[dialect].items, class.in[dialect].count);
    charset_intersect(both, &class.in[UNICODE]);
    struct intern *charsets = &parser->languages->charsets;
    struct node node = {.kind = SET, .a = intern_add(charsets, both->items, both->count)};
    node.b = intern_add(charsets, either.items, either.count);
    free(either.items);
    free(class.in[ECMA].items);
    free(class.in[UNICODE].items);
    return add_node(parser, node);
}

static int32_t parse_alternatives(struct parser *parser);

static int32_t parse_group(struct parser *parser)
{
    enum node_kind kind = take(parser, "?=") ? AHEAD : take(parser, "?!") ? NOT_AHEAD : NOTHING;
    if (kind == NOTHING) {
        if (take(parser, "?<=") || take(parser, "?<!"))
            return refuse(parser, "look-behind is not supported");
        if (take(parser, "?<") || take(parser, "?P<")) {
            while (next(parser) != '>' && !parser->work->failed)
                continue;
        } else if (!take(parser, "?:") && take(parser, "?")) {
            return refuse(parser, "flags and special groups are not supported");
        }
    }
    if (++parser->depth > MAX_GROUP_DEPTH)
        return refuse(parser, "groups are nested too deeply");
    int32_t inner = parse_alternatives(parser);
    parser->depth--;
    if (!take(parser, ")"))
        return refuse(parser, "a group is not closed");
    return kind == NOTHING ? inner : add_node(parser, (struct node){.kind = kind, .a = inner});
}

static int32_t parse_atom(struct parser *parser)
{
    if (take(parser, "("))
        return parse_group(parser);
    if (take(parser, "^") || take(parser, "\\A"))
        return add_node(parser, (struct node){.kind = START});
    if (take(parser, "$") || take(parser, "\\Z") || take(parser, "\\z"))
        return add_node(parser, (struct node){.kind = END});
    if (is_one_of(peek(parser, 0), "*+?") || (peek(parser, 0) == '{' && is_one_of(peek(parser, 1), ",0123456789")))
        return refuse(parser, "a quantifier is misplaced or malformed");
    return parse_set(parser);
}

static int32_t parse_repetition(struct parser *parser)
{
    struct node node = {.kind = REPEAT, .a = parse_atom(parser), .max = ENDLESS};
    if (take(parser, "+")) {
        node.min = 1;
    } else if (take(parser, "?")) {
        node.max = 1;
    } else if (is_one_of(peek(parser, 1), "0123456789") && take(parser, "{")) {
        node.min = parse_digits(parser, 10, SIZE_MAX);
        node.max = take(parser, ",") ? parse_digits(parser, 10, SIZE_MAX) : node.min;
        if (!take(parser, "}") || (node.max != ENDLESS && node.max < node.min))
            return refuse(parser, "a count is malformed");
        if (node.min > MAX_COUNT || node.max > MAX_COUNT)
            return refuse(parser, "a count is too large");
    } else if (!take(parser, "*")) {
        return node.a;
    }
    take(parser, "?");
    return add_node(parser, node);
}

static int32_t parse_sequence(struct parser *parser)
{
    int32_t sequence = 0;
    while (peek(parser, 0) != NO_POINT && !is_one_of(peek(parser, 0), "|)"))
        sequence = add_node(parser, (struct node){.kind = SEQUENCE, .a = sequence, .b = parse_repetition(parser)});
    return sequence;
}

static int32_t parse_alternatives(struct parser *parser)
{
    int32_t either = parse_sequence(parser);
    while (take(parser, "|"))
        either = add_node(parser, (struct node){.kind = EITHER, .a = either, .b = parse_sequence(parser)});
    return either;
}

/* What follows a node, by whether the innermost repetition has read a character in this round. A round that has not
 * may not start another, so no loop can spin in place. */
struct rest {
    language moved, unmoved;
};

static const struct rest anything = {LANGUAGE_ALL, LANGUAGE_ALL};

static struct rest prepend(struct parser *parser, int32_t index, enum pattern_reading reading, struct rest rest);

static struct rest either_of(struct languages *languages, struct rest a, struct rest b)
{
    language moved = language_or(languages, a.moved, b.moved);
    return (struct rest){moved, language_or(languages, a.unmoved, b.unmoved)};
}

static struct rest provided(struct languages *languages, language condition, struct rest rest)
{
    language moved = language_and(languages, condition, rest.moved);
    return (struct rest){moved, language_and(languages, condition, rest.unmoved)};
}

/* One more round and then `after`, or else `rest`. */
static struct rest optional_round(struct parser *parser, int32_t body, enum pattern_reading reading, language after,
                                  struct rest rest)
{
    language round = prepend(parser, body, reading, (struct rest){after, LANGUAGE_NONE}).unmoved;
    return either_of(parser->languages, rest, (struct rest){round, round});
}

static struct rest prepend_repeat(struct parser *parser, struct node node, enum pattern_reading reading,
                                  struct rest rest)
{
    struct rest result = rest;
    if (node.max == ENDLESS) {
        language loop = language_open_loop(parser->languages);
        result = optional_round(parser, node.a, reading, loop, rest);
        language_close_loop(parser->languages, loop, result.moved);
    }
    for (int32_t i = node.min; i < node.max && !parser->work->failed; i++)
        result = optional_round(parser, node.a, reading, result.moved, rest);
    for (int32_t i = 0; i < node.min && !parser->work->failed; i++)
        result = prepend(parser, node.a, reading, result);
    return result;
}

static struct rest prepend(struct parser *parser, int32_t index, enum pattern_reading reading, struct rest rest)
{
    struct languages *languages = parser->languages;
    struct node node = parser->nodes[index];
    for (; node.kind == SEQUENCE; node = parser->nodes[node.a])
        rest = prepend(parser, node.b, reading, rest);
    if (!work_spend(parser->work, 1))
        return rest;
    language term;
    struct rest others = {LANGUAGE_NONE, LANGUAGE_NONE};
    switch (node.kind) {
    case SET:
        term = language_character(languages, reading == PATTERN_SURELY ? node.a : node.b, rest.moved);
        return (struct rest){term, term};
    case EITHER:
        for (; node.kind == EITHER; node = parser->nodes[index = node.a])
            others = either_of(languages, others, prepend(parser, node.b, reading, rest));
        return either_of(languages, others, prepend(parser, index, reading, rest));
    case REPEAT:
        return prepend_repeat(parser, node, reading, rest);
    case START:
        term = language_at_start(languages, rest.moved);
        return (struct rest){term, language_at_start(languages, rest.unmoved)};
    case END: /* Python's also matches before a final newline. */
        term = reading == PATTERN_MAYBE ? language_text(languages, "\n", LANGUAGE_EMPTY_TEXT) : LANGUAGE_NONE;
        return provided(languages, language_or(languages, LANGUAGE_EMPTY_TEXT, term), rest);
    case AHEAD:
        return provided(languages, prepend(parser, node.a, reading, anything).moved, rest);
    case NOT_AHEAD:
        term = prepend(parser, node.a, pattern_opposite(reading), anything).moved;
        return provided(languages, language_not(languages, term), rest);
    default:
        return rest;
    }
}

static language translate(struct languages *languages, const char *pattern, enum pattern_reading reading)
{
    struct parser parser = {.languages = languages, .work = languages->work};
    language_decode(&parser.text, pattern);
    add_node(&parser, (struct node){.kind = NOTHING});
    int32_t root = parse_alternatives(&parser);
    if (parser.at < parser.text.count)
        refuse(&parser, "a parenthesis closes no group");
    language found = language_search(languages, prepend(&parser, root, reading, anything).moved);
    free(parser.text.items);
    free(parser.nodes);
    return language_anchor(languages, found);
}

language pattern_compile(struct languages *languages, const char *pattern, enum pattern_reading reading)
{
    size_t length = strlen(pattern);
    if (length > MAX_BYTES)
        (void)work_fail(languages->work, "the pattern has %zu bytes, and the limit is %d", length, MAX_BYTES);
    if (!work_spend(languages->work, 1 + length / 16))
        return LANGUAGE_NONE;
    int32_t id = intern_add_bytes(&languages->patterns, reading, pattern, length);
    if (languages->patterns.entries[id].memo == INTERN_NO_MEMO)
        languages->patterns.entries[id].memo = translate(languages, pattern, reading);
    return languages->patterns.entries[id].memo;
}

#include <criterion/criterion.h>
#include <math.h>

#include "engine/base/json.h"

static cJSON *parse(const char *text)
{
    struct error err;
    cJSON *tree = json_parse(text, strlen(text), &err);
    cr_assert_not_null(tree, "%s: %s", text, err.message);
    return tree;
}

/* Takes the tree. */
static void expect_printed(cJSON *tree, enum json_style style, const char *expected)
{
    struct buffer out = {0};
    json_print(&out, tree, style);
    cr_expect_str_eq(buffer_text(&out), expected);
    buffer_free(&out);
    cJSON_Delete(tree);
}

Test(json, malformed_text_is_refused_with_its_offset_and_cause)
{
    static const char *const cases[][2] = {
        {"", "byte 0: the text ends early; expected a value"},
        {"[1,]", "byte 3: expected a value"},
        {"[01]", "byte 2: expected ',' or ']'"},
        {"[1.]", "byte 3: expected a digit"},
        {"[1e+]", "byte 4: expected a digit"},
        {"[-x]", "byte 2: expected a digit"},
        {"NaN", "byte 0: expected a value"},
        {"{\"a\":1,}", "byte 7: expected a key"},
        {"{\"a\" 1}", "byte 5: expected ':'"},
        {"{\"a\":1", "byte 6: the text ends early; expected ',' or '}'"},
        {"{} x", "byte 3: more text follows"},
        {"\"a", "byte 2: the text ends early; expected a closing quote"},
        {"\"a\tb\"", "byte 2: unescaped control character"},
        {"\"\\uZZZZ\"", "byte 2: malformed escape"},
        {"\"\\u12", "byte 2: malformed escape"},
        {"\"a\xC0\x80\"", "byte 2: a string is not UTF-8"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct error err;
        cr_assert_null(json_parse(cases[i][0], strlen(cases[i][0]), &err), "%s", cases[i][0]);
        cr_expect_eq(err.kind, ERROR_INVALID);
        cr_expect_not_null(strstr(err.message, cases[i][1]), "%s: %s", cases[i][0], err.message);
    }
}

Test(json, a_raw_nul_does_not_end_the_text)
{
    struct error err;
    cr_expect_null(json_parse("{}\0x", 4, &err));
}

Test(json, nesting_stops_at_the_limit)
{
    for (size_t depth = JSON_MAX_DEPTH; depth <= JSON_MAX_DEPTH + 1; depth++) {
        char text[2 * (JSON_MAX_DEPTH + 1)];
        memset(text, '[', depth);
        memset(text + depth, ']', depth);
        struct error err;
        cJSON *tree = json_parse(text, 2 * depth, &err);
        cr_expect_eq(tree != NULL, depth == JSON_MAX_DEPTH);
        cJSON_Delete(tree);
    }
}

Test(json, nul_survives_in_keys_and_values)
{
    cJSON *tree = parse("{\"k\\u0000\":\"a\\u0000b\"}");
    struct buffer bytes = {0};
    json_append_string(&bytes, tree->child->valuestring);
    cr_assert_eq(bytes.length, 3);
    cr_expect_arr_eq(bytes.data, "a\0b", 3);
    cr_expect_null(json_get(tree, "k"));
    expect_printed(tree, JSON_COMPACT, "{\"k\\u0000\":\"a\\u0000b\"}");
    buffer_free(&bytes);
}

Test(json, lone_surrogates_are_replaced_and_pairs_are_joined)
{
    expect_printed(parse("\xEF\xBB\xBF\"\\ud83d\\ude00 \\ud83d \\ude00 \\ud83d\\u0041 \\\\ud83d\""), JSON_COMPACT,
                   "\"😀 \uFFFD \uFFFD \uFFFDA \\\\ud83d\"");
}

Test(json, any_bytes_print_as_valid_json)
{
    expect_printed(json_new_string("\0\xC0\x80\"\n\x1F\xE2\x82", 8), JSON_COMPACT,
                   "\"\\u0000\uFFFD\uFFFD\\\"\\n\\u001f\uFFFD\"");
    expect_printed(cJSON_CreateString("cut \xE2\x82"), JSON_COMPACT, "\"cut \uFFFD\"");
}

Test(json, a_repeated_key_keeps_its_first_place_and_last_value)
{
    expect_printed(parse("{\"b\":1,\"a\":2,\"b\":[3],\"A\":4,\"b\":5.0}"), JSON_COMPACT, "{\"b\":5.0,\"a\":2,\"A\":4}");
    expect_printed(parse("{\"a\":1,\"a\":2}"), JSON_COMPACT, "{\"a\":2}");
}

Test(json, integers_are_exact_or_refused)
{
    cJSON *tree = parse("[9223372036854775807, -9223372036854775808, 1e2, 9223372036854775808, 1.5, 1e999, \"1\"]");
    const int64_t exact[] = {INT64_MAX, INT64_MIN, 100};
    int64_t value;
    for (int i = 0; i < 3; i++)
        cr_expect(json_to_integer(cJSON_GetArrayItem(tree, i), &value) && value == exact[i], "item %d", i);
    for (int i = 3; i < cJSON_GetArraySize(tree); i++)
        cr_expect_not(json_to_integer(cJSON_GetArrayItem(tree, i), &value), "item %d", i);
    cJSON_Delete(tree);
    expect_printed(json_new_integer(INT64_MAX), JSON_COMPACT, "9223372036854775807");
}

Test(json, python_style_equals_json_dumps)
{
    expect_printed(parse("{\"a\":[1.0,1e2,-0.0,-0,1.50,1e999,123456789012345678901234567890],\"é\":{},\"c\":null}"),
                   JSON_PYTHON,
                   "{\"a\": [1.0, 100.0, -0.0, 0, 1.5, Infinity, 123456789012345678901234567890], \"é\": {}, "
                   "\"c\": null}");
}

Test(json, compact_style_prints_no_nan)
{
    expect_printed(cJSON_CreateNumber(NAN), JSON_COMPACT, "null");
}

Test(json, floats_print_as_python_repr)
{
    static const char *const spellings[] = {
        "0.0",   "-0.0",  "0.1",    "0.30000000000000004",   "0.0001", "1e-05", "-123.456", "1000000000000000.0",
        "1e+16", "1e+23", "5e-324", "5.684341886080802e-14", "nan",    "-inf",  "1.5e+300", "1.7976931348623157e+308",
    };
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        struct buffer out = {0};
        json_print_float(&out, strtod(spellings[i], NULL));
        cr_expect_str_eq(buffer_text(&out), spellings[i]);
        buffer_free(&out);
    }
}

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "test/unit/support/parser_rig.h"

#define OPEN(name) "<tool_call>\n<function=" name ">\n"
#define CLOSE "</function>\n</tool_call>"
#define VALUE(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CALL(key, value) OPEN("f") VALUE(key, value) CLOSE
#define HI CALL("text", "hi")
#define HI_PARSED "[f {\"text\": \"hi\"}]"

#define OPTIONS(...) ((struct output_options){.calls.tools = tools, __VA_ARGS__})
#define EXPECT(generated, summary, ...) parsing_expect(OPTIONS(__VA_ARGS__), generated, summary)
#define EXPECT_VALUE(key, value, json) EXPECT(CALL(key, value), "[f {\"" key "\": " json "}]", )

static const char declaration[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {"
    "  \"$defs\": {\"List\": {\"type\": \"array\"}},"
    "  \"properties\": {"
    "    \"text\": {\"type\": \"string\"},"
    "    \"count\": {\"type\": \"integer\"},"
    "    \"flag\": {\"type\": \"boolean\"},"
    "    \"maybe\": {\"type\": [\"string\", \"null\"]},"
    "    \"list\": {\"anyOf\": [{\"type\": \"array\"}, {\"type\": \"null\"}]},"
    "    \"linked\": {\"anyOf\": [{\"$ref\": \"#/$defs/List\"}, {\"type\": \"string\"}]}}}}}]";

static cJSON *tools;

static void set_up(void)
{
    struct error err;
    parsing_open();
    tools = json_parse(declaration, strlen(declaration), &err);
    cr_assert_not_null(tools, "%s", err.message);
}

static void tear_down(void)
{
    parsing_close();
    cJSON_Delete(tools);
}

TestSuite(tool_calls, .init = set_up, .fini = tear_down);

Test(tool_calls, calls_come_apart_from_the_reasoning_and_the_text)
{
    EXPECT("plan\n</think>\n\nLook.\n\n" HI "\n" OPEN("g") CLOSE, "(plan)Look." HI_PARSED "[g {}]", THINKING);
    EXPECT(OPEN("f") VALUE("count", "1") VALUE("text", "") CLOSE "\n", "[f {\"count\": 1, \"text\": \"\"}]", );
    EXPECT("<tool_call><function=f><parameter=text>hi</parameter></function></tool_call>", HI_PARSED, );
    cr_expect_not(output_parser_facts(parsing.parser).repaired);
    EXPECT("no call \n", "no call \n", );
}

Test(tool_calls, a_call_that_ends_the_reasoning_is_made)
{
    EXPECT("plan\n" HI, "(plan)" HI_PARSED, THINKING);
    cr_expect(output_parser_facts(parsing.parser).repaired);
    EXPECT("plan\n" HI "\n</think>\n\n", "(plan)" HI_PARSED, THINKING);
    EXPECT("plan\n" HI "\n" HI "\n</think>\n\n" HI, "(plan)" HI_PARSED HI_PARSED HI_PARSED, THINKING);
    EXPECT("use <tool_call>\n" HI, "(use <tool_call>)" HI_PARSED, THINKING);
}

Test(tool_calls, thinking_about_a_call_makes_none)
{
    EXPECT("like " HI " but no\n</think>\n\nDone", "(like " HI " but no)Done", THINKING);
    EXPECT("like " HI "\n</think>\n\nDone", "(like " HI ")Done", THINKING);
    EXPECT("like " OPEN("undeclared") CLOSE, "(like " OPEN("undeclared") CLOSE ")", THINKING);
    EXPECT("like " OPEN("f") "<parameter=text>\nhi", "(like " OPEN("f") "<parameter=text>\nhi)", THINKING);
}

Test(tool_calls, a_string_keeps_all_but_one_newline_on_each_side)
{
    EXPECT_VALUE("text", "\t  x = 1\n\n", "\"\\t  x = 1\\n\\n\"");
    EXPECT_VALUE("text", "\n", "\"\\n\"");
    EXPECT_VALUE("text", " \"語😀\\ ", "\" \\\"語😀\\\\ \"");
}

Test(tool_calls, the_schema_gives_a_value_its_type)
{
    EXPECT_VALUE("text", "007", "\"007\"");
    EXPECT_VALUE("text", "[1]", "\"[1]\"");
    EXPECT_VALUE("count", "7", "7");
    EXPECT_VALUE("count", "soon", "\"soon\"");
    EXPECT_VALUE("count", "9007199254740993", "9007199254740993");
    EXPECT_VALUE("flag", "True", "true");
    EXPECT_VALUE("maybe", "None", "null");
    EXPECT_VALUE("maybe", "12", "\"12\"");
    EXPECT_VALUE("list", "[1]", "[1]");
    EXPECT_VALUE("list", "[1", "\"[1\"");
    EXPECT_VALUE("linked", "[1]", "[1]");
    EXPECT_VALUE("undeclared", "{\"a\": 1.0}", "{\"a\":1.0}");
}

Test(tool_calls, a_value_may_hold_text_that_looks_like_tags)
{
    EXPECT_VALUE("text", "a<b && c", "\"a<b && c\"");
    EXPECT_VALUE("text", "a </parameter> b", "\"a </parameter> b\"");
    EXPECT_VALUE("text", "a\n</parameter>\nb", "\"a\\n</parameter>\\nb\"");
    EXPECT_VALUE("text", "<tool_call></think> </tool_call>", "\"<tool_call></think> </tool_call>\"");
}

Test(tool_calls, a_missing_closing_tag_is_made_up_for)
{
    EXPECT(OPEN("f") "<parameter=text>\nhi\n" CLOSE, HI_PARSED, );
    cr_expect(output_parser_facts(parsing.parser).repaired);
    EXPECT(OPEN("f") "<parameter=count>\n1\n" VALUE("text", "hi") CLOSE, "[f {\"count\": 1, \"text\": \"hi\"}]", );
    EXPECT(OPEN("f") VALUE("text", "hi") "</tool_call>", HI_PARSED, );
    EXPECT(OPEN("f") VALUE("text", "hi") "</function>\n" HI, HI_PARSED HI_PARSED, );
    EXPECT(OPEN("f") VALUE("text", "hi"), HI_PARSED, );
}

Test(tool_calls, what_is_no_call_is_text)
{
    EXPECT("<tool_call>hi</tool_call>", "<tool_call>hi</tool_call>", );
    EXPECT("a <tool_call>\n<function=>", "a <tool_call>\n<function=>", );
    parsing_expect((struct output_options){0}, HI, HI);
}

Test(tool_calls, a_call_that_is_cut_off_stays_unfinished)
{
    parsing_start(OPTIONS());
    parsing_feed(OPEN("f") VALUE("count", "1") "<parameter=text>\nhal", false);
    output_parser_finish(parsing.parser, true);
    cr_expect_str_eq(parsing_summary(), "[f {\"count\": 1, \"text\": \"hal");
    cr_expect(output_is_cut_off(&parsing.output));
    cr_expect_eq(parsing.output.parts[0].settled, strlen("{\"count\": 1"));
}

Test(tool_calls, the_name_and_a_long_string_come_out_as_they_arrive)
{
    enum { LINES = 1000 };
    static const char line[] = "\nif (a < b) return;;";
    parsing_start(OPTIONS());
    parsing_feed(OPEN("f"), false);
    cr_expect_str_eq(parsing_summary(), "[f {");
    parsing_feed("<parameter=text>\n", false);
    size_t start = parsing.output.parts[0].text.length;
    for (size_t i = 1; i <= LINES; i++) {
        parsing_feed(line, false);
        cr_assert_eq(parsing.output.parts[0].text.length, start + i * (strlen(line) + strlen("\\")));
    }
}

Test(tool_calls, a_stop_string_cannot_break_a_call)
{
    EXPECT(HI, HI_PARSED, STOPS("\n", "hi"));
    EXPECT("say hi" HI, "say ", STOPS("hi"));
}

Test(tool_calls, a_second_call_ends_a_reply_that_may_have_one)
{
    parsing_start(OPTIONS(.calls.single = true));
    cr_expect(parsing_feed(HI "\n", false));
    cr_expect_not(parsing_feed(HI, false));
    output_parser_finish(parsing.parser, true);
    cr_expect_str_eq(parsing_summary(), HI_PARSED);
}

static void expect_whole_calls_to_be_json(void)
{
    for (size_t i = 0; i < parsing.output.count; i++) {
        const struct output_part *part = &parsing.output.parts[i];
        struct error err;
        cJSON *arguments = part->whole ? json_parse(part->text.data, part->text.length, &err) : NULL;
        if (part->whole && !cJSON_IsObject(arguments))
            cr_assert_fail("%s is no JSON object", part->text.data);
        cJSON_Delete(arguments);
    }
}

Test(tool_calls, random_markup_parses_alike_however_it_is_cut)
{
    enum { TEXTS = 5000, PIECES = 14 };
    static const char *const pieces[] = {
        (OPEN("f")),
        CLOSE,
        (HI),
        "<tool_call>",
        "</tool_call>",
        "</function>",
        "<parameter=text>\n",
        "<parameter=list>",
        "\n</parameter>\n",
        "</parameter>",
        "</think>",
        "\n",
        " ",
        "<",
        "the",
        "[1]",
        "語😀",
        "\"",
        "STOP",
    };
    unsigned short seed[3] = {1, 2, 3};
    for (int i = 0; i < TEXTS; i++) {
        struct buffer text = {0}, summary = {0};
        for (int j = 0; j < PIECES; j++)
            buffer_append_text(&text, pieces[nrand48(seed) % (sizeof pieces / sizeof *pieces)]);
        struct output_options options = OPTIONS(.starts_in_reasoning = i % 2, STOPS("STOP"));
        parsing_start(options);
        parsing_feed(text.data, false);
        output_parser_finish(parsing.parser, false);
        expect_whole_calls_to_be_json();
        buffer_append_text(&summary, parsing_summary());
        parsing_expect(options, text.data, buffer_text(&summary));
        buffer_free(&text);
        buffer_free(&summary);
    }
}

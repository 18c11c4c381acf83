#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/utf8.h"
#include "server/chat/output_parser.h"

#define STOPS(...)                                                                                                     \
    .stops = (const char *[]){__VA_ARGS__}, .stop_count = sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)
#define THINKING .starts_in_reasoning = true
#define REPLACEMENT "\xEF\xBF\xBD"

static struct tokenizer *tokenizer;
static int32_t byte_tokens[UINT8_MAX + 1];
static struct output_parser *parser;
static struct output_delta output;

static void set_up(void)
{
    struct error err;
    tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert_not_null(tokenizer, "%s", err.message);
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        size_t length;
        const char *bytes = tokenizer_bytes(tokenizer, id, &length);
        if (length == 1)
            byte_tokens[(uint8_t)bytes[0]] = id;
    }
}

static void tear_down(void)
{
    output_parser_free(parser);
    output_delta_free(&output);
    tokenizer_close(tokenizer);
}

TestSuite(output_parser, .init = set_up, .fini = tear_down);

static void start(struct output_options options)
{
    output_parser_free(parser);
    output_delta_free(&output);
    parser = output_parser_new(tokenizer, &options);
}

static bool feed_token(int32_t token)
{
    bool going = output_parser_feed(parser, token, &output);
    cr_assert_eq(utf8_valid_length(buffer_text(&output.text), output.text.length), output.text.length);
    cr_assert_eq(utf8_valid_length(buffer_text(&output.reasoning), output.reasoning.length), output.reasoning.length);
    return going;
}

/* One token for each byte, so even a tag's spelling is plain text. */
static bool feed_bytes(const char *bytes, size_t length)
{
    bool going = true;
    for (size_t i = 0; i < length; i++)
        going = feed_token(byte_tokens[(uint8_t)bytes[i]]);
    return going;
}

/* As the tokenizer cuts it, or with all but the added tokens cut into bytes. */
static bool feed(const char *text, bool bytewise)
{
    struct token_list tokens = {0};
    struct error err;
    cr_assert(tokenizer_encode(tokenizer, text, strlen(text), &tokens, &err));
    bool going = true;
    for (size_t i = 0; i < tokens.count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(tokenizer, tokens.ids[i], &length);
        bool is_added = bytes[0] == '<' && bytes[length - 1] == '>';
        going = bytewise && !is_added ? feed_bytes(bytes, length) : feed_token(tokens.ids[i]);
    }
    free(tokens.ids);
    return going;
}

static void expect_so_far(const char *reasoning, const char *text)
{
    cr_expect_str_eq(buffer_text(&output.reasoning), reasoning);
    cr_expect_str_eq(buffer_text(&output.text), text);
}

/* Under both cuts. */
static void expect_parse(struct output_options options, const char *generated, const char *reasoning, const char *text)
{
    for (int bytewise = 0; bytewise < 2; bytewise++) {
        start(options);
        feed(generated, bytewise);
        output_parser_finish(parser, &output);
        expect_so_far(reasoning, text);
    }
}

#define EXPECT(generated, reasoning, text, ...)                                                                        \
    expect_parse((struct output_options){__VA_ARGS__}, generated, reasoning, text)

Test(output_parser, only_the_newlines_that_frame_the_reasoning_are_dropped)
{
    EXPECT("one\n\ntwo \n</think>\n\n three\n\nfour\n", "one\n\ntwo ", " three\n\nfour\n", THINKING);
    EXPECT("\n</think>\n\nanswer", "", "answer", THINKING);
    EXPECT("plan</think>\n\n", "plan", "", THINKING);
    EXPECT("cut off\n", "cut off\n", "", THINKING);
    EXPECT("\n\nanswer\n", "", "\n\nanswer\n", 0);
    EXPECT("\n", "", "\n", 0);
}

Test(output_parser, a_model_may_open_the_reasoning_itself)
{
    EXPECT("<think>\nplan\n</think>\n\nanswer", "plan", "answer", 0);
    EXPECT("\n<think>\nplan\n</think>\n\nanswer", "plan", "answer", 0);
    EXPECT("<think>\nplan\n</think>\n\nanswer", "plan", "answer", THINKING);
}

Test(output_parser, a_tag_anywhere_else_is_content)
{
    EXPECT("use <think> and </think>", "", "use <think> and </think>", 0);
    EXPECT("a <think> b</think><think>c</think>", "a <think> b", "<think>c</think>", THINKING);
    EXPECT("<think>\na\n</think>\n\nb", "", "<think>\na\n</think>\n\nb", .raw = true);

    start((struct output_options){THINKING});
    feed_bytes("</think>", strlen("</think>"));
    expect_so_far("</think>", "");
}

Test(output_parser, reasoning_tokens_include_the_tags)
{
    start((struct output_options){0});
    feed("<think>\nab\n</think>\n\ncd", true);
    cr_expect_eq(output_parser_reasoning_tokens(parser), 6);
    start((struct output_options){.raw = true});
    feed("<think>ab</think>", true);
    cr_expect_eq(output_parser_reasoning_tokens(parser), 0);
}

Test(output_parser, special_tokens_are_skipped_on_request)
{
    EXPECT("a<|im_start|></think>b<|im_end|><tool_call>", "a", "b<tool_call>", THINKING, .skip_special_tokens = true);
    EXPECT("b<|im_end|>", "", "b<|im_end|>", 0);
}

Test(output_parser, a_character_comes_out_with_its_last_byte)
{
    EXPECT("思😀</think>é語", "思😀", "é語", THINKING);
    start((struct output_options){0});
    feed_bytes("a\xF0\x9F\x98", 4);
    feed_token(tokenizer_size(tokenizer));
    expect_so_far("", "a");
    feed_bytes("\x80", 1);
    expect_so_far("", "a😀");
}

Test(output_parser, broken_characters_are_replaced_where_they_stand)
{
    start((struct output_options){THINKING});
    feed_bytes("\xFFx\xE6\x80", 4);
    feed("</think>", false);
    feed_bytes("\x9Dy\xC3", 3);
    output_parser_finish(parser, &output);
    expect_so_far(REPLACEMENT "x" REPLACEMENT, REPLACEMENT "y" REPLACEMENT);
}

Test(output_parser, the_first_stop_string_to_end_cuts_the_text)
{
    EXPECT("the code is here", "", "the co", STOPS("here", "de i"));
    cr_expect_eq(output_parser_matched_stop(parser), 1);
    EXPECT("the code is here", "", "the code i", STOPS("de i"), .include_stop_str_in_output = true);
    EXPECT("xabc", "", "xa", STOPS("abc", "b"));
    EXPECT("xabc", "", "x", STOPS("bc", "abc"));
    EXPECT("語誤", "", "語", STOPS("誤"));
    EXPECT("a</think>b", "", "a", STOPS("</think>"), .raw = true);
    EXPECT("no end", "", "no end", STOPS("", "endless"));
    cr_expect_eq(output_parser_matched_stop(parser), -1);
}

Test(output_parser, stop_strings_leave_the_reasoning_and_its_framing_alone)
{
    EXPECT("a\nb\n</think>\n\nc\nd", "a\nb", "c", THINKING, STOPS("\n"));
}

Test(output_parser, only_what_may_become_a_stop_string_is_held_back)
{
    start((struct output_options){STOPS("END")});
    cr_expect(feed("a EN", false));
    expect_so_far("", "a ");
    cr_expect(feed("E", false));
    expect_so_far("", "a EN");
    cr_expect_not(feed("ND", false));
    cr_expect_not(feed("more", false));
    output_parser_finish(parser, &output);
    expect_so_far("", "a EN");
}

Test(output_parser, a_nul_is_text_and_may_be_in_a_stop_string)
{
    start((struct output_options){STOPS(JSON_HELD_NUL "!")});
    cr_expect_not(feed_bytes("a\0b\0!", 5));
    cr_assert_eq(output.text.length, 3);
    cr_expect_arr_eq(output.text.data, "a\0b", 3);
}

static void spell_bits(char *text, unsigned bits, size_t length)
{
    for (size_t i = 0; i < length; i++)
        text[i] = bits >> i & 1 ? 'a' : 'b';
}

Test(output_parser, stop_strings_that_overlap_themselves_match_where_strstr_does)
{
    enum { STOP_LENGTH = 4, TEXT_LENGTH = 8 };
    for (unsigned bits = 0; bits < 1U << (STOP_LENGTH + TEXT_LENGTH); bits++) {
        char stop[STOP_LENGTH + 1] = "", text[TEXT_LENGTH + 1] = "";
        spell_bits(stop, bits, STOP_LENGTH);
        spell_bits(text, bits >> STOP_LENGTH, TEXT_LENGTH);
        start((struct output_options){STOPS(stop)});
        feed_bytes(text, TEXT_LENGTH);
        output_parser_finish(parser, &output);
        const char *found = strstr(text, stop);
        cr_assert_eq(output.text.length, found ? (size_t)(found - text) : TEXT_LENGTH, "%s in %s", stop, text);
    }
}

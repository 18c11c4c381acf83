#include <criterion/criterion.h>
#include <string.h>

#include "test/unit/support/parser_rig.h"

#define REPLACEMENT "\xEF\xBF\xBD"
#define EXPECT(generated, summary, ...) parsing_expect((struct output_options){__VA_ARGS__}, generated, summary)

TestSuite(output_parser, .init = parsing_open, .fini = parsing_close);

Test(output_parser, only_the_newlines_that_frame_the_reasoning_are_dropped)
{
    EXPECT("one\n\ntwo \n</think>\n\n three\n\nfour\n", "(one\n\ntwo ) three\n\nfour\n", THINKING);
    EXPECT("\n</think>\n\nanswer", "answer", THINKING);
    EXPECT("plan</think>\n\n", "(plan)", THINKING);
    EXPECT("cut off\n", "(cut off\n)", THINKING);
    EXPECT("\n\nanswer\n", "\n\nanswer\n", 0);
    EXPECT("\n", "\n", 0);
}

Test(output_parser, a_continued_message_keeps_its_first_newlines)
{
    EXPECT("\nmore\n</think>\n\nanswer", "(\nmore)answer", THINKING, .continues = true);
    EXPECT("\nmore", "\nmore", .continues = true, .constrained = true);
    EXPECT("\n\n{}", "{}", .constrained = true);
}

Test(output_parser, a_model_may_open_the_reasoning_itself)
{
    EXPECT("<think>\nplan\n</think>\n\nanswer", "(plan)answer", 0);
    EXPECT("\n<think>\nplan\n</think>\n\nanswer", "(plan)answer", 0);
    EXPECT("<think>\nplan\n</think>\n\nanswer", "(plan)answer", THINKING);
}

Test(output_parser, a_tag_anywhere_else_is_content)
{
    EXPECT("use <think> and </think>", "use <think> and </think>", 0);
    EXPECT("a <think> b</think><think>c</think>", "(a <think> b)<think>c</think>", THINKING);
    EXPECT("<think>\na\n</think>\n\nb", "<think>\na\n</think>\n\nb", .raw = true);

    parsing_start((struct output_options){THINKING});
    parsing_feed_bytes("</think>", strlen("</think>"));
    cr_expect_str_eq(parsing_summary(), "(</think>)");
}

Test(output_parser, reasoning_tokens_include_the_tags)
{
    parsing_start((struct output_options){0});
    parsing_feed("<think>\nab\n</think>\n\ncd", true);
    cr_expect_eq(output_parser_facts(parsing.parser).reasoning_tokens, 6);
    parsing_start((struct output_options){.raw = true});
    parsing_feed("<think>ab</think>", true);
    cr_expect_eq(output_parser_facts(parsing.parser).reasoning_tokens, 0);
}

Test(output_parser, special_tokens_are_skipped_on_request)
{
    EXPECT("a<|im_start|></think>b<|im_end|><tool_call>", "(a)b<tool_call>", THINKING, .skip_special_tokens = true);
    EXPECT("b<|im_end|>", "b<|im_end|>", 0);
}

Test(output_parser, a_character_comes_out_with_its_last_byte)
{
    EXPECT("思😀</think>é語", "(思😀)é語", THINKING);
    parsing_start((struct output_options){0});
    parsing_feed_bytes("a\xF0\x9F\x98", 4);
    parsing_feed_token(tokenizer_size(parsing.tokenizer));
    cr_expect_str_eq(parsing_summary(), "a");
    parsing_feed_bytes("\x80", 1);
    cr_expect_str_eq(parsing_summary(), "a😀");
}

Test(output_parser, broken_characters_are_replaced_where_they_stand)
{
    parsing_start((struct output_options){THINKING});
    parsing_feed_bytes("\xFFx\xE6\x80", 4);
    parsing_feed("</think>", false);
    parsing_feed_bytes("\x9Dy\xC3", 3);
    output_parser_finish(parsing.parser, false);
    cr_expect_str_eq(parsing_summary(), "(" REPLACEMENT "x" REPLACEMENT ")" REPLACEMENT "y" REPLACEMENT);
}

Test(output_parser, the_first_stop_string_to_end_cuts_the_text)
{
    EXPECT("the code is here", "the co", STOPS("here", "de i"));
    cr_expect_eq(output_parser_facts(parsing.parser).matched_stop, 1);
    EXPECT("the code is here", "the code i", STOPS("de i"), .include_stop_str_in_output = true);
    EXPECT("xabc", "xa", STOPS("abc", "b"));
    EXPECT("xabc", "x", STOPS("bc", "abc"));
    EXPECT("語誤", "語", STOPS("誤"));
    EXPECT("a</think>b", "a", STOPS("</think>"), .raw = true);
    EXPECT("no end", "no end", STOPS("", "endless"));
    cr_expect_eq(output_parser_facts(parsing.parser).matched_stop, -1);
}

Test(output_parser, stop_strings_leave_the_reasoning_and_its_framing_alone)
{
    EXPECT("a\nb\n</think>\n\nc\nd", "(a\nb)c", THINKING, STOPS("\n"));
}

Test(output_parser, a_stop_string_waits_for_min_tokens)
{
    parsing_start((struct output_options){STOPS("."), .min_tokens = 2});
    cr_expect_not(parsing_feed("a.b.c", true));
    cr_expect_str_eq(parsing_summary(), "a.b");
}

Test(output_parser, only_what_may_become_a_stop_string_is_held_back)
{
    parsing_start((struct output_options){STOPS("END")});
    cr_expect(parsing_feed("a EN", false));
    cr_expect_str_eq(parsing_summary(), "a ");
    cr_expect(parsing_feed("E", false));
    cr_expect_str_eq(parsing_summary(), "a EN");
    cr_expect_not(parsing_feed("ND", false));
    cr_expect_not(parsing_feed("more", false));
    output_parser_finish(parsing.parser, false);
    cr_expect_str_eq(parsing_summary(), "a EN");
}

Test(output_parser, a_nul_is_text_and_may_be_in_a_stop_string)
{
    parsing_start((struct output_options){STOPS(JSON_HELD_NUL "!")});
    cr_expect_not(parsing_feed_bytes("a\0b\0!", 5));
    cr_assert_eq(parsing.output.parts[0].text.length, 3);
    cr_expect_arr_eq(parsing.output.parts[0].text.data, "a\0b", 3);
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
        parsing_start((struct output_options){STOPS(stop)});
        parsing_feed_bytes(text, TEXT_LENGTH);
        output_parser_finish(parsing.parser, false);
        const char *found = strstr(text, stop);
        cr_assert_eq(strlen(parsing_summary()), found ? (size_t)(found - text) : TEXT_LENGTH, "%s in %s", stop, text);
    }
}

#include "test/unit/support/parser_rig.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/utf8.h"

struct parser_rig parsing;

void parsing_open(void)
{
    struct error err;
    parsing.tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert_not_null(parsing.tokenizer, "%s", err.message);
    for (int32_t id = 0; id < tokenizer_size(parsing.tokenizer); id++) {
        size_t length;
        const char *bytes = tokenizer_bytes(parsing.tokenizer, id, &length);
        if (length == 1)
            parsing.byte_tokens[(uint8_t)bytes[0]] = id;
    }
}

void parsing_close(void)
{
    output_parser_free(parsing.parser);
    output_free(&parsing.output);
    buffer_free(&parsing.summary);
    tokenizer_close(parsing.tokenizer);
}

void parsing_start(struct output_options options)
{
    output_parser_free(parsing.parser);
    output_free(&parsing.output);
    parsing.parser = output_parser_new(parsing.tokenizer, &options, &parsing.output);
}

bool parsing_feed_token(int32_t token)
{
    bool going = output_parser_feed(parsing.parser, token);
    for (size_t i = 0; i < parsing.output.count; i++) {
        const struct buffer *text = &parsing.output.parts[i].text;
        if (utf8_valid_length(buffer_text(text), text->length) < text->length)
            cr_assert_fail("part %zu is not UTF-8", i);
    }
    return going;
}

bool parsing_feed_bytes(const char *bytes, size_t length)
{
    bool going = true;
    for (size_t i = 0; i < length; i++)
        going = parsing_feed_token(parsing.byte_tokens[(uint8_t)bytes[i]]);
    return going;
}

bool parsing_feed(const char *text, bool bytewise)
{
    struct token_list tokens = {0};
    struct error err;
    if (!tokenizer_encode(parsing.tokenizer, text, strlen(text), &tokens, &err))
        cr_assert_fail("%s", err.message);
    bool going = true;
    for (size_t i = 0; i < tokens.count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(parsing.tokenizer, tokens.ids[i], &length);
        bool is_added = bytes[0] == '<' && bytes[length - 1] == '>';
        going = bytewise && !is_added ? parsing_feed_bytes(bytes, length) : parsing_feed_token(tokens.ids[i]);
    }
    free(tokens.ids);
    return going;
}

const char *parsing_summary(void)
{
    buffer_truncate(&parsing.summary, 0);
    for (size_t i = 0; i < parsing.output.count; i++) {
        const struct output_part *part = &parsing.output.parts[i];
        const char *text = buffer_text(&part->text);
        if (part->kind == OUTPUT_CALL)
            buffer_printf(&parsing.summary, "[%s %s%s", part->name, text, part->whole ? "]" : "");
        else
            buffer_printf(&parsing.summary, part->kind == OUTPUT_REASONING ? "(%s)" : "%s", text);
    }
    return buffer_text(&parsing.summary);
}

void parsing_expect(struct output_options options, const char *generated, const char *summary)
{
    for (int bytewise = 0; bytewise < 2; bytewise++) {
        parsing_start(options);
        parsing_feed(generated, bytewise);
        output_parser_finish(parsing.parser, false);
        cr_expect(strcmp(parsing_summary(), summary) == 0, "%s\ngave %s\nnot  %s", generated, parsing_summary(),
                  summary);
    }
}

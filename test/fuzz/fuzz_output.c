/* The output parser. Its parts are whole characters, nothing is taken back, a whole call's arguments are a JSON object,
 * and the parts are the same if every token is cut into its bytes.
 *
 *   {"output": [text or token, ...], "tools": [...], "custom_tools": [...], "stops": [...], and the switches below} */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "server/chat/output_parser.h"
#include "test/fuzz/fuzz.h"

enum { MAX_STOPS = 8 };

static int32_t byte_token(char byte)
{
    static int32_t tokens[UCHAR_MAX + 1];
    static bool known;
    for (int32_t id = 0; !known && id < tokenizer_size(fuzz_tokenizer()); id++) {
        size_t length;
        const char *bytes = tokenizer_bytes(fuzz_tokenizer(), id, &length);
        if (length == 1)
            tokens[(unsigned char)*bytes] = id;
    }
    known = true;
    return tokens[(unsigned char)byte];
}

static void append_cut(struct token_list *cut, int32_t token)
{
    size_t length;
    const char *bytes = tokenizer_bytes(fuzz_tokenizer(), token, &length);
    char *text = strndup(length ? bytes : "", length);
    if (tokenizer_find_added(fuzz_tokenizer(), text) == token)
        token_list_append(cut, token);
    else
        for (size_t i = 0; i < length; i++)
            token_list_append(cut, byte_token(bytes[i]));
    free(text);
}

static void describe_piece(struct buffer *out, const struct output_piece *piece)
{
    const struct output_part *part = piece->part;
    require_utf8(piece->bytes, piece->length);
    if (piece->begins)
        buffer_printf(out, "[kind %d, name %s] ", part->kind, part->kind == OUTPUT_CALL ? part->name : "none");
    buffer_append(out, piece->bytes, piece->length);
    if (piece->ends)
        buffer_printf(out, " [whole %d]\n", part->whole);
}

static void read_news(struct buffer *out, const struct output *output, bool ended, struct output_cursor *cursor)
{
    for (struct output_piece piece; output_next(output, ended, cursor, &piece);)
        describe_piece(out, &piece);
}

/* What a reader of the stream sees, having checked that a reader of the whole reply sees the same. */
static struct buffer parse(const struct output_options *options, const struct token_list *tokens, bool cut_off)
{
    struct output output = {0};
    struct output_cursor cursor = {0};
    struct buffer streamed = {0}, whole = {0};
    struct output_parser *parser = output_parser_new(fuzz_tokenizer(), options, &output);
    for (size_t i = 0; i < tokens->count && output_parser_feed(parser, tokens->ids[i]); i++)
        read_news(&streamed, &output, false, &cursor);
    output_parser_finish(parser, cut_off);
    read_news(&streamed, &output, true, &cursor);
    read_news(&whole, &output, true, &(struct output_cursor){0});
    require_same(&streamed, &whole);

    for (const struct output_part *part = output.parts; part != NULL && part < output.parts + output.count; part++) {
        if (part->kind == OUTPUT_CALL && part->whole && !part->custom) {
            require(buffer_text(&part->text)[0] == '{');
            require_json(part->text.data, part->text.length);
        }
    }
    buffer_printf(&streamed, "[stop %d]", output_parser_facts(parser).matched_stop);
    output_parser_free(parser);
    output_free(&output);
    buffer_free(&whole);
    return streamed;
}

static struct output_options read_options(const cJSON *input, const char *stops[MAX_STOPS])
{
    struct output_options options = {
        .raw = fuzz_switch(input, "raw"),
        .starts_in_reasoning = fuzz_switch(input, "in_reasoning"),
        .continues = fuzz_switch(input, "continues"),
        .constrained = fuzz_switch(input, "constrained"),
        .skip_special_tokens = fuzz_switch(input, "skip_special"),
        .include_stop_str_in_output = fuzz_switch(input, "include_stop"),
        .stops = stops,
        .calls = {fuzz_array(input, "tools"), fuzz_array(input, "custom_tools"), fuzz_switch(input, "single")},
    };
    const cJSON *stop, *given = fuzz_array(input, "stops");
    cJSON_ArrayForEach(stop, given)
        if (cJSON_IsString(stop) && options.stop_count < MAX_STOPS)
            stops[options.stop_count++] = stop->valuestring;
    return options;
}

void fuzz_one(const char *bytes, size_t length)
{
    cJSON *input = fuzz_parse_object(bytes, length);
    const char *stops[MAX_STOPS];
    struct output_options options = read_options(input, stops);
    struct token_list tokens = {0}, cut = {0};
    fuzz_read_tokens(json_get(input, "output"), &tokens);
    for (size_t i = 0; i < tokens.count; i++)
        append_cut(&cut, tokens.ids[i]);

    struct buffer from_tokens = parse(&options, &tokens, fuzz_switch(input, "cut_off"));
    struct buffer from_bytes = parse(&options, &cut, fuzz_switch(input, "cut_off"));
    require_same(&from_tokens, &from_bytes);
    buffer_free(&from_tokens);
    buffer_free(&from_bytes);
    free(tokens.ids);
    free(cut.ids);
    cJSON_Delete(input);
}

#include "server/chat/call_arguments.h"

#include <string.h>

#include "server/chat/tool_types.h"

#define WHITE_SPACE " \t\r\n"

void call_arguments_open(struct output_part *call)
{
    if (!call->custom)
        buffer_append_byte(&call->text, '{');
    call->settled = call->text.length;
}

void call_arguments_close(struct output_part *call)
{
    if (!call->custom)
        buffer_append_byte(&call->text, '}');
    call->whole = true;
}

static void write_key(const struct call_argument *argument, struct buffer *out)
{
    buffer_append_text(out, out->length > strlen("{") ? ", \"" : "\"");
    json_print_characters(out, buffer_text(&argument->key), argument->key.length);
    buffer_append_text(out, "\": ");
}

static void begin_string(struct call_argument *argument, struct buffer *out)
{
    argument->is_string = true;
    write_key(argument, out);
    buffer_append_byte(out, '"');
    json_print_characters(out, buffer_text(&argument->held), argument->held.length);
}

void call_argument_begin(struct call_argument *argument, const cJSON *parameters, const char *key,
                         struct output_part *call)
{
    call_argument_free(argument);
    argument->types = tool_parameter_types(parameters, key);
    buffer_append_text(&argument->key, key);
    if (!call->custom && argument->types == GRAMMAR_STRING)
        begin_string(argument, &call->text);
}

/* Whether a value whose latest bytes are `text` may still turn out to be no string. */
static bool may_be_typed(struct call_argument *argument, const char *text, size_t length)
{
    static const char scalar_bytes[] = WHITE_SPACE "0123456789+-.eE"
                                                   "true"
                                                   "false"
                                                   "null"
                                                   "TFNo";
    for (size_t i = 0; i < length; i++) {
        if (!argument->first && !strchr(WHITE_SPACE, text[i]))
            argument->first = text[i];
        if (argument->first == '[' || argument->first == '{')
            return !(argument->types & GRAMMAR_STRING) ||
                   argument->types & (argument->first == '[' ? GRAMMAR_ARRAY : GRAMMAR_OBJECT);
        if (!text[i] || !strchr(scalar_bytes, text[i]))
            return false;
    }
    return true;
}

void call_argument_feed(struct call_argument *argument, const char *text, size_t length, struct output_part *call)
{
    if (call->custom) {
        buffer_append(&call->text, text, length);
    } else if (argument->is_string) {
        json_print_characters(&call->text, text, length);
    } else {
        buffer_append(&argument->held, text, length);
        if (!may_be_typed(argument, text, length))
            begin_string(argument, &call->text);
    }
}

/* The older templates show the model Python's spellings. */
static cJSON *parse_value(const struct buffer *text)
{
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    struct error unused;
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++)
        if (strcmp(buffer_text(text), spellings[i][0]) == 0)
            return json_parse(spellings[i][1], strlen(spellings[i][1]), &unused);
    return json_parse(buffer_text(text), text->length, &unused);
}

/* Where the schema allows no string either, the type that the model wrote is the better one to report. */
static void settle_type(struct call_argument *argument, struct buffer *out)
{
    cJSON *value = parse_value(&argument->held);
    if (value && (argument->types & tool_value_type(value) || !(argument->types & GRAMMAR_STRING))) {
        write_key(argument, out);
        json_print(out, value, JSON_COMPACT);
    } else {
        begin_string(argument, out);
    }
    cJSON_Delete(value);
}

void call_argument_end(struct call_argument *argument, struct output_part *call)
{
    if (!call->custom && !argument->is_string)
        settle_type(argument, &call->text);
    if (argument->is_string)
        buffer_append_byte(&call->text, '"');
    call->settled = call->text.length;
}

void call_argument_free(struct call_argument *argument)
{
    buffer_free(&argument->key);
    buffer_free(&argument->held);
    *argument = (struct call_argument){0};
}

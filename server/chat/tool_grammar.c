#include "server/chat/tool_grammar.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/chat/call_syntax.h"
#include "server/chat/tags.h"
#include "server/chat/tool_types.h"

enum { MAX_NEWLINES = 2 }; /* after the reasoning, and between calls */

static const struct grammar_tags parameter_tags = {
    .before_name = "<parameter=",
    .after_name = ">\n",
    .after_value = "\n</parameter>\n",
    .name_pattern = "^[^\\x00-\\x1f>]+$",
    .max_name_bytes = CALL_MAX_NAME_BYTES,
    .reserved = (const char *const[]){"</parameter>", "<parameter=", NULL},
    .types = tool_parameter_types,
};

static bool is_forced(const struct reply_form *form)
{
    return form->call_required || form->called_tool;
}

/* A forced call is held to its schema unless the tool opts out. */
static bool is_strict(const struct reply_form *form, const cJSON *function)
{
    const cJSON *strict = json_get(function, "strict");
    return strict ? cJSON_IsTrue(strict) : is_forced(form);
}

static bool needs_grammar(const struct reply_form *form)
{
    bool needed = form->json || is_forced(form);
    const cJSON *tool;
    cJSON_ArrayForEach(tool, form->tools)
        needed |= is_strict(form, json_get(tool, "function"));
    return needed;
}

static grammar_part strict_arguments(struct grammar_builder *builder, const cJSON *function, const char *name)
{
    const cJSON *parameters = json_get(function, "parameters");
    if (!parameters)
        return grammar_sequence(builder, NULL, 0);
    char *schema_name = string_format("the schema of tool '%.64s'%s", name,
                                      json_get(function, "strict") ? "" : " (enforced unless \"strict\" is false)");
    grammar_part arguments = grammar_tagged(builder, parameters, schema_name, &parameter_tags);
    free(schema_name);
    return arguments;
}

static grammar_part one_call(struct grammar_builder *builder, const struct reply_form *form)
{
    grammar_part any_arguments = grammar_tagged(builder, NULL, "a call", &parameter_tags);
    grammar_part functions = grammar_choice(builder, NULL, 0);
    const cJSON *tool;
    cJSON_ArrayForEach(tool, form->tools) {
        const cJSON *function = json_get(tool, "function");
        const char *name = json_get_string(function, "name");
        if (!name || (form->called_tool && !json_has_text(function, "name", form->called_tool)))
            continue;
        grammar_part arguments = is_strict(form, function) ? strict_arguments(builder, function, name) : any_arguments;
        grammar_part call =
            GRAMMAR_SEQUENCE(builder, grammar_literal(builder, name), grammar_literal(builder, ">\n"), arguments);
        functions = GRAMMAR_CHOICE(builder, call, functions);
    }
    return GRAMMAR_SEQUENCE(builder, grammar_token(builder, TAG_OPEN_CALL), grammar_literal(builder, "\n<function="),
                            functions, grammar_literal(builder, "</function>\n"),
                            grammar_token(builder, TAG_CLOSE_CALL));
}

static grammar_part newlines(struct grammar_builder *builder)
{
    return grammar_repeat(builder, grammar_literal(builder, "\n"), 0, MAX_NEWLINES);
}

static grammar_part calls(struct grammar_builder *builder, const struct reply_form *form)
{
    if (!cJSON_GetArraySize(form->tools))
        return grammar_choice(builder, NULL, 0);
    grammar_part call = one_call(builder, form);
    if (form->single_call || form->called_tool)
        return call;
    grammar_part another = GRAMMAR_SEQUENCE(builder, newlines(builder), call);
    return GRAMMAR_SEQUENCE(builder, call, grammar_repeat(builder, another, 0, GRAMMAR_UNBOUNDED));
}

static grammar_part reply(struct grammar_builder *builder, const struct reply_form *form)
{
    grammar_part answer = calls(builder, form);
    if (!is_forced(form) && !form->json)
        return GRAMMAR_SEQUENCE(builder, grammar_free_text(builder), grammar_repeat(builder, answer, 0, 1));
    if (!is_forced(form))
        answer = GRAMMAR_CHOICE(builder, answer, grammar_json(builder, form->schema, "the response's schema"));
    return GRAMMAR_SEQUENCE(builder, newlines(builder), answer);
}

bool tool_grammar_compile(const struct grammar_vocabulary *vocabulary, const struct reply_form *form,
                          struct grammar **grammar, struct error *err)
{
    *grammar = NULL;
    if (form->called_tool && !tool_find(form->tools, form->called_tool))
        return error_set(err, ERROR_INVALID, "tool_choice names '%s', which is not among the tools", form->called_tool);
    if (form->call_required && !cJSON_GetArraySize(form->tools))
        return error_set(err, ERROR_INVALID, "tool_choice requires a call, but there are no tools");
    if (!needs_grammar(form))
        return true;
    struct grammar_builder *builder = grammar_builder_new(vocabulary);
    *grammar = grammar_finish(builder, reply(builder, form), err);
    return *grammar != NULL;
}

#include "server/api/content.h"

#include <string.h>

#include "server/api/fields.h"
#include "server/chat/call_syntax.h"

bool content_part_text(const cJSON *part, const char **text, struct error *err)
{
    static const char *const kinds[][2] = {
        {"text", "text"},         {"input_text", "text"}, {"output_text", "text"},         {"reasoning_text", "text"},
        {"summary_text", "text"}, {"refusal", "refusal"}, {"tool_reference", "tool_name"},
    };
    const char *type = "text";
    if (!field_text(part, "type", &type, err))
        return false;
    if (strstr(type, "image") || json_get(part, "image_url"))
        return error_set(err, ERROR_UNSUPPORTED, "images are not supported yet");
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strcmp(type, kinds[i][0]) == 0)
            return field_required_text(part, kinds[i][1], text, err);
    return error_set(err, ERROR_UNSUPPORTED, "content of type '%.64s' is not supported yet", type);
}

struct gathering {
    text_appender *append;
    struct buffer *text;
};

static bool gather_part(void *context, const cJSON *part, struct error *err)
{
    const struct gathering *gathering = context;
    const char *text = NULL;
    if (!content_part_text(part, &text, err))
        return false;
    gathering->append(gathering->text, text);
    return true;
}

bool content_read(const cJSON *object, const char *name, text_appender *append, struct buffer *text, struct error *err)
{
    const cJSON *content = json_get(object, name);
    if (cJSON_IsArray(content))
        return field_each(object, name, gather_part, &(struct gathering){append, text}, err);
    if (cJSON_IsString(content))
        append(text, content->valuestring);
    else if (content)
        return error_set(err, ERROR_INVALID, "'%s' must be a string or an array of parts", name);
    return true;
}

bool content_read_tool(struct declared_tool *tool, const cJSON *object, const char *schema_name, struct error *err)
{
    *tool = (struct declared_tool){.strict = json_get(object, "strict")};
    bool unused;
    if (!field_required_text(object, "name", &tool->name, err))
        return false;
    if (!call_name_is_valid(tool->name))
        return error_set(err, ERROR_INVALID, "'name' must have from 1 to %d bytes, and no '>' or control character",
                         CALL_MAX_NAME_BYTES);
    return field_text(object, "description", &tool->description, err) &&
           field_object(object, schema_name, &tool->parameters, err) && field_switch(object, "strict", &unused, err);
}

static bool read_named_choice(struct reply_form *form, const cJSON *choice, struct error *err)
{
    static const char *const types[] = {"function", "custom", NULL};
    int type = 0;
    const cJSON *holder = choice;
    form->call_required = true;
    return field_choice(choice, "type", types, &type, err) && field_object(choice, types[type], &holder, err) &&
           field_required_text(holder, "name", &form->called_tool, err);
}

bool content_read_tool_choice(struct api_request *request, const cJSON *body, struct error *err)
{
    enum { AUTO, NONE, REQUIRED };
    static const char *const modes[] = {"auto", "none", "required", NULL};
    bool parallel = true;
    if (!field_switch(body, "parallel_tool_calls", &parallel, err))
        return false;
    request->form.single_call = !parallel;

    const cJSON *choice = json_get(body, "tool_choice");
    if (cJSON_IsObject(choice))
        return read_named_choice(&request->form, choice, err) || error_wrap(err, "tool_choice");
    int mode = AUTO;
    if (!field_choice(body, "tool_choice", modes, &mode, err))
        return false;
    request->calls_forbidden = mode == NONE;
    request->form.call_required = mode == REQUIRED;
    return true;
}

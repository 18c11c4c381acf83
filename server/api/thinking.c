#include "server/api/thinking.h"

#include <limits.h>

#include "server/api/fields.h"

enum { NOT_GIVEN = -1, EFFORT_NONE = 0 };

static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max", NULL};
/* What the templates call each of them. */
static const char *const levels[] = {NULL, "low", "low", "medium", "xhigh", "xhigh", "xhigh"};

struct thinking {
    int enabled, effort, preserved; /* or NOT_GIVEN */
    int budget;
    bool hidden;
};

static bool read_switch(int *value, const cJSON *object, const char *name, struct error *err)
{
    bool given = false;
    if (!field_switch(object, name, &given, err))
        return false;
    *value = json_get(object, name) ? given : *value;
    return true;
}

static bool read_enabled(struct thinking *thinking, const cJSON *object, const char *name, struct error *err)
{
    return read_switch(&thinking->enabled, object, name, err);
}

static bool read_context(struct thinking *thinking, const cJSON *reasoning, struct error *err)
{
    enum { AUTO, CURRENT_TURN, ALL_TURNS };
    static const char *const contexts[] = {"auto", "current_turn", "all_turns", NULL};
    int context = AUTO;
    if (!field_choice(reasoning, "context", contexts, &context, err))
        return false;
    thinking->preserved = context == AUTO ? NOT_GIVEN : context == ALL_TURNS;
    return true;
}

static bool read_effort(struct thinking *thinking, const cJSON *object, const char *name, struct error *err)
{
    return field_choice(object, name, efforts, &thinking->effort, err);
}

static bool read_budget(struct thinking *thinking, const cJSON *object, const char *name, struct error *err)
{
    return field_integer(object, name, GENERATION_NO_BUDGET, INT_MAX, &thinking->budget, err);
}

/* OpenAI's and OpenRouter's `reasoning`. */
static bool read_reasoning(struct thinking *thinking, const cJSON *body, struct error *err)
{
    const cJSON *given = NULL;
    if (!field_object(body, "reasoning", &given, err))
        return false;
    return (read_effort(thinking, given, "effort", err) && read_enabled(thinking, given, "enabled", err) &&
            read_budget(thinking, given, "max_tokens", err) && read_context(thinking, given, err) &&
            field_switch(given, "exclude", &thinking->hidden, err)) ||
           error_wrap(err, "reasoning");
}

/* Anthropic's `thinking`, or a plain switch. */
static bool read_thinking(struct thinking *thinking, const cJSON *body, struct error *err)
{
    static const char *const types[] = {"disabled", "enabled", "adaptive", "between_tools", NULL};
    const cJSON *given = NULL;
    if (!json_get(body, "thinking") || cJSON_IsBool(json_get(body, "thinking")))
        return read_enabled(thinking, body, "thinking", err);
    if (!field_object(body, "thinking", &given, err))
        return false;
    int type = 0;
    if (!field_require(given, "type", err) || !field_choice(given, "type", types, &type, err) ||
        !read_budget(thinking, given, "budget_tokens", err))
        return error_wrap(err, "thinking");
    thinking->enabled = type != 0;
    return true;
}

/* Anthropic's. A request may have one, and so may each of its messages. */
static bool read_output_config(void *thinking, const cJSON *holder, struct error *err)
{
    return read_effort(thinking, json_get(holder, "output_config"), "effort", err) || error_wrap(err, "output_config");
}

static bool read_all(struct thinking *thinking, const cJSON *body, struct error *err)
{
    return read_effort(thinking, body, "reasoning_effort", err) && read_reasoning(thinking, body, err) &&
           read_output_config(thinking, body, err) && field_each(body, "messages", read_output_config, thinking, err) &&
           (json_get_string(body, "think") ? read_effort : read_enabled)(thinking, body, "think", err) &&
           read_thinking(thinking, body, err) && read_enabled(thinking, body, "enable_thinking", err) &&
           read_switch(&thinking->preserved, body, "preserve_thinking", err) &&
           read_budget(thinking, body, "thinking_budget", err) &&
           read_budget(thinking, body, "thinking_token_budget", err);
}

static void set_variable(struct conversation *conversation, const char *name, cJSON *value)
{
    conversation_set_kwarg(conversation, name, value);
    cJSON_Delete(value);
}

bool thinking_read(struct api_request *request, const cJSON *body, struct error *err)
{
    struct thinking thinking = {NOT_GIVEN, NOT_GIVEN, NOT_GIVEN, GENERATION_NO_BUDGET, request->reply.hide_reasoning};
    if (!read_all(&thinking, body, err))
        return false;
    if (thinking.enabled == NOT_GIVEN && request->thinks_on_request)
        thinking.enabled = false;
    if (thinking.effort == EFFORT_NONE || (thinking.effort != NOT_GIVEN && thinking.enabled == NOT_GIVEN))
        thinking.enabled = thinking.effort != EFFORT_NONE;

    if (thinking.enabled != NOT_GIVEN)
        set_variable(&request->conversation, "enable_thinking", cJSON_CreateBool(thinking.enabled));
    if (thinking.preserved != NOT_GIVEN)
        set_variable(&request->conversation, "preserve_thinking", cJSON_CreateBool(thinking.preserved));
    if (thinking.effort > EFFORT_NONE)
        set_variable(&request->conversation, "reasoning_effort", cJSON_CreateString(levels[thinking.effort]));
    request->generation.thinking_budget = thinking.budget;
    request->reply.hide_reasoning = thinking.hidden;
    return true;
}

/* POST /v1/chat/completions. A worker reads the request, and the event thread writes the choice. */
#include <limits.h>
#include <string.h>

#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/api/openai_messages.h"
#include "server/api/openai_reply.h"

enum { LIST_CONTENT };

static const struct unsupported_field unsupported[] = {
    {"function_call", "\"none\""}, {"include_reasoning", "true"},
    {"modalities", "[\"text\"]"},  {"audio", NULL},
    {"web_search_options", NULL},  {0},
};

static void write_candidate(const struct openai_reply *reply, struct buffer *out, int32_t token, float logprob)
{
    openai_reply_write_label(reply, out, "token", token);
    write_logprob(out, "logprob", logprob);

    size_t length;
    const char *bytes = tokenizer_bytes(reply->model->tokenizer, token, &length);
    write_open(out, "bytes", '[');
    for (size_t i = 0; i < length; i++)
        write_integer(out, NULL, (unsigned char)bytes[i]);
    write_close(out, ']');
}

static void collect_logprobs(struct openai_choice *choice, int32_t token, const struct engine_logprobs *logprobs)
{
    struct buffer *out = &choice->logprob_lists[LIST_CONTENT];
    write_open(out, NULL, '{');
    write_candidate(choice->reply, out, token, logprobs->logprob);
    write_open(out, "top_logprobs", '[');
    for (int i = 0; i < logprobs->top_count; i++) {
        write_open(out, NULL, '{');
        write_candidate(choice->reply, out, logprobs->top_tokens[i], logprobs->top_logprobs[i]);
        write_close(out, '}');
    }
    write_close(out, ']');
    write_close(out, '}');
}

/* Clients are divided over the field's name. */
static void write_reasoning(struct buffer *out, const struct buffer *reasoning)
{
    if (reasoning->length) {
        write_buffer(out, "reasoning", reasoning);
        write_buffer(out, "reasoning_content", reasoning);
    }
}

static void write_delta(struct buffer *out, const struct output_delta *delta, bool first)
{
    write_open(out, "delta", '{');
    if (first)
        write_text(out, "role", "assistant");
    if (delta->text.length || !delta->reasoning.length)
        write_buffer(out, "content", &delta->text);
    write_reasoning(out, &delta->reasoning);
    write_close(out, '}');
}

static void write_message(struct buffer *out, const struct output_delta *whole)
{
    write_open(out, "message", '{');
    write_text(out, "role", "assistant");
    if (whole->text.length || !whole->reasoning.length)
        write_buffer(out, "content", &whole->text);
    else
        write_null(out, "content");
    write_reasoning(out, &whole->reasoning);
    if (!whole->reasoning.length) {
        write_null(out, "reasoning");
        write_null(out, "reasoning_content");
    }
    write_close(out, '}');
}

static void write_choice(struct openai_choice *choice, const struct output_delta *delta, struct buffer *out)
{
    if (choice->reply->options.stream)
        write_delta(out, delta, !choice->begun);
    else
        write_message(out, delta);

    if (choice->reply->options.logprobs == ENGINE_NO_LOGPROBS) {
        write_null(out, "logprobs");
        return;
    }
    write_open(out, "logprobs", '{');
    write_collected(out, "content", &choice->logprob_lists[LIST_CONTENT]);
    write_close(out, '}');
}

static const struct openai_format format = {
    .id_prefix = "chatcmpl",
    .object = "chat.completion",
    .chunk_object = "chat.completion.chunk",
    .is_chat = true,
    .collect_logprobs = collect_logprobs,
    .write_choice = write_choice,
};

static bool read_max_tokens(int *max_tokens, const cJSON *body, struct error *err)
{
    *max_tokens = INT_MAX;
    return field_integer(body, "max_tokens", 1, INT_MAX, max_tokens, err) &&
           field_integer(body, "max_completion_tokens", 1, INT_MAX, max_tokens, err);
}

static bool read_logprobs(int *logprobs, const cJSON *body, struct error *err)
{
    bool wanted = false;
    int top = 0;
    if (!field_switch(body, "logprobs", &wanted, err) ||
        !field_integer(body, "top_logprobs", 0, ENGINE_MAX_TOP_LOGPROBS, &top, err))
        return false;
    if (top && !wanted)
        return error_set(err, ERROR_INVALID, "'top_logprobs' needs 'logprobs' to be true");
    *logprobs = wanted ? top : ENGINE_NO_LOGPROBS;
    return true;
}

/* Tools may be shown to the model, but calls are not parsed out of its reply. */
static bool check_tool_choice(const cJSON *body, const struct conversation *conversation, struct error *err)
{
    const char *choice = json_get(body, "tool_choice") ? json_get_string(body, "tool_choice") : "auto";
    if (choice && strcmp(choice, "none") == 0)
        return true;
    if (conversation->tools)
        return error_set(err, ERROR_UNSUPPORTED, "'tools' are not supported yet, unless 'tool_choice' is \"none\"");
    return (choice && strcmp(choice, "auto") == 0) ||
           error_set(err, ERROR_INVALID, "with no 'tools', 'tool_choice' must be \"none\" or \"auto\"");
}

static bool start_reply(const struct api_call *call, struct openai_request *request,
                        const struct conversation *conversation, struct error *err)
{
    struct prompt prompt;
    if (!prompt_build(&prompt, call->model->chat_template, call->model->tokenizer, conversation, err))
        return false;
    request->generation.prompt = prompt.tokens;
    request->generation.output.starts_in_reasoning = prompt.starts_in_reasoning;

    /* As in vLLM, `echo` repeats the last message if that is the assistant's own. */
    const struct message *last = &conversation->messages[conversation->message_count - 1];
    struct buffer echo = {0};
    if (last->role == ROLE_ASSISTANT)
        json_append_string(&echo, buffer_text(&last->text));

    bool started = openai_reply_start(call, &format, request, &echo, err);
    buffer_free(&echo);
    prompt_free(&prompt);
    return started;
}

bool route_chat_completions(const struct api_call *call, struct error *err)
{
    const cJSON *body = call->body;
    struct openai_request request;
    if (!openai_request_read(&request, call->model, body, err) || !field_refuse_unsupported(body, unsupported, err) ||
        !read_max_tokens(&request.generation.max_tokens, body, err) ||
        !read_logprobs(&request.reply.logprobs, body, err))
        return false;

    struct conversation conversation;
    bool started = openai_read_conversation(&conversation, body, err) && check_tool_choice(body, &conversation, err) &&
                   start_reply(call, &request, &conversation, err);
    conversation_free(&conversation);
    return started;
}

/* The routes that generate nothing: /tokenize and /detokenize in vLLM's shapes, and the counts of a prompt's tokens.
 * Workers run them. */
#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/api/messages_request.h"
#include "server/api/openai_messages.h"
#include "server/api/responses_request.h"
#include "server/api/routes.h"

static const struct unsupported_field unsupported[] = {{"return_token_strs", "false"}, {0}};

/* Closes the object and sends it. */
static bool send_object(const struct api_call *call, struct buffer *out)
{
    write_close(out, '}');
    exchange_reply(call->exchange, HTTP_OK, HTTP_JSON, out);
    return true;
}

static bool read_tokenize(struct api_request *request, const struct served_model *model, const cJSON *body,
                          struct error *err)
{
    const char *text = NULL;
    if (!field_refuse_unsupported(body, unsupported, err) || !field_text(body, "prompt", &text, err))
        return false;
    if (!text == !json_get(body, "messages"))
        return error_set(err, ERROR_INVALID, "give either 'prompt' or 'messages'");
    return text ? served_model_encode(model, text, generation_request_add_prompt(&request->generation), err)
                : openai_read_conversation(request, model, body, err);
}

static bool send_tokens(const struct api_call *call, struct api_request *request, struct error *err)
{
    (void)err;
    const struct token_list *tokens = request->generation.prompts;
    struct buffer out = {0};
    write_open(&out, NULL, '{');
    write_integer(&out, "count", (int64_t)tokens->count);
    write_integer(&out, "max_model_len", call->model->context_len);
    write_tokens(&out, "tokens", tokens->ids, tokens->count);
    return send_object(call, &out);
}

static bool read_detokenize(struct api_request *request, const struct served_model *model, const cJSON *body,
                            struct error *err)
{
    return field_read_tokens(json_get(body, "tokens"), "tokens", model->vocab_size,
                             generation_request_add_prompt(&request->generation), err);
}

static bool send_text(const struct api_call *call, struct api_request *request, struct error *err)
{
    (void)err;
    struct buffer text = {0}, out = {0};
    served_model_decode(call->model, request->generation.prompts, &text);
    write_open(&out, NULL, '{');
    write_buffer(&out, "prompt", &text);
    buffer_free(&text);
    return send_object(call, &out);
}

static bool send_count(const struct api_call *call, const struct api_request *request, const char *object)
{
    struct buffer out = {0};
    write_open(&out, NULL, '{');
    if (object)
        write_text(&out, "object", object);
    write_integer(&out, "input_tokens", (int64_t)request->generation.prompts->count);
    return send_object(call, &out);
}

static bool send_responses_count(const struct api_call *call, struct api_request *request, struct error *err)
{
    (void)err;
    return send_count(call, request, "response.input_tokens");
}

static bool send_messages_count(const struct api_call *call, struct api_request *request, struct error *err)
{
    (void)err;
    return send_count(call, request, NULL);
}

const struct api_route route_tokenize = {read_tokenize, send_tokens};
const struct api_route route_detokenize = {read_detokenize, send_text};
const struct api_route route_responses_input_tokens = {responses_read_conversation, send_responses_count};
const struct api_route route_messages_count_tokens = {messages_read_conversation, send_messages_count};

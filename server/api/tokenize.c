/* POST /tokenize and /detokenize, in vLLM's shapes. Workers run them. */
#include <stdlib.h>

#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/api/openai_error.h"
#include "server/api/openai_messages.h"
#include "server/api/routes.h"

static const struct unsupported_field unsupported[] = {{"return_token_strs", "false"}, {0}};

static void send_tokens(const struct api_call *call, const struct token_list *tokens)
{
    struct buffer out = {0};
    write_open(&out, NULL, '{');
    write_integer(&out, "count", (int64_t)tokens->count);
    write_integer(&out, "max_model_len", engine_info(call->model->engine)->context_len);
    write_tokens(&out, "tokens", tokens->ids, tokens->count);
    write_close(&out, '}');
    openai_send_json(call->exchange, &out);
}

static bool tokenize_messages(const struct api_call *call, struct error *err)
{
    struct conversation conversation;
    struct prompt prompt;
    bool built = openai_read_conversation(&conversation, call->body, err) &&
                 prompt_build(&prompt, call->model->chat_template, call->model->tokenizer, &conversation, err);
    if (built) {
        send_tokens(call, &prompt.tokens);
        prompt_free(&prompt);
    }
    conversation_free(&conversation);
    return built;
}

static bool tokenize_prompt(const struct api_call *call, struct error *err)
{
    const char *text = NULL;
    struct token_list tokens = {0};
    bool encoded = field_text(call->body, "prompt", &text, err) && served_model_encode(call->model, text, &tokens, err);
    if (encoded)
        send_tokens(call, &tokens);
    free(tokens.ids);
    return encoded;
}

bool route_tokenize(const struct api_call *call, struct error *err)
{
    bool has_prompt = json_get(call->body, "prompt"), has_messages = json_get(call->body, "messages");
    if (has_prompt == has_messages)
        return error_set(err, ERROR_INVALID, "give either 'prompt' or 'messages'");
    return field_refuse_unsupported(call->body, unsupported, err) &&
           (has_prompt ? tokenize_prompt(call, err) : tokenize_messages(call, err));
}

static void send_text(const struct api_call *call, const struct token_list *tokens)
{
    struct buffer text = {0}, out = {0};
    served_model_decode(call->model, tokens, &text);
    write_open(&out, NULL, '{');
    write_buffer(&out, "prompt", &text);
    write_close(&out, '}');
    openai_send_json(call->exchange, &out);
    buffer_free(&text);
}

bool route_detokenize(const struct api_call *call, struct error *err)
{
    struct token_list tokens = {0};
    int vocab_size = engine_info(call->model->engine)->vocab_size;
    bool read = field_read_tokens(json_get(call->body, "tokens"), "tokens", vocab_size, &tokens, err);
    if (read)
        send_text(call, &tokens);
    free(tokens.ids);
    return read;
}

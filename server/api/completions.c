/* POST /v1/completions. A worker reads the request, and the event thread writes the choice. */
#include <string.h>

#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/api/openai_reply.h"

enum { DEFAULT_MAX_TOKENS = 16 };
enum { LIST_TEXT_OFFSET, LIST_TOKEN_LOGPROBS, LIST_TOKENS, LIST_TOP_LOGPROBS };

static const struct unsupported_field unsupported[] = {{"suffix", "\"\""},
                                                       {"prompt_embeds", NULL},
                                                       {"thinking_token_budget", NULL},
                                                       {"thinking_budget", NULL},
                                                       {"thinking", "false"},
                                                       {"think", "false"},
                                                       {"tools", "[]"},
                                                       {0}};

/* The keys of one top_logprobs object. Tokens can share a label, and the first to claim it keeps it. */
struct labels {
    struct buffer taken[ENGINE_MAX_TOP_LOGPROBS + 1];
    int count;
};

static bool same_bytes(const struct buffer *a, const struct buffer *b)
{
    return a->length == b->length && memcmp(buffer_text(a), buffer_text(b), a->length) == 0;
}

static void collect_candidate(struct openai_choice *choice, struct labels *labels, int32_t token, float logprob)
{
    struct buffer *label = &labels->taken[labels->count++];
    openai_reply_label(choice->reply, token, label);
    for (const struct buffer *earlier = labels->taken; earlier < label; earlier++)
        if (same_bytes(earlier, label))
            return;
    write_key(&choice->logprob_lists[LIST_TOP_LOGPROBS], buffer_text(label), label->length);
    write_logprob(&choice->logprob_lists[LIST_TOP_LOGPROBS], NULL, logprob);
}

static void collect_top_logprobs(struct openai_choice *choice, int32_t token, const struct engine_logprobs *logprobs)
{
    struct labels labels = {0};
    write_open(&choice->logprob_lists[LIST_TOP_LOGPROBS], NULL, '{');
    for (int i = 0; i < logprobs->top_count && i < choice->reply->options.logprobs; i++)
        collect_candidate(choice, &labels, logprobs->top_tokens[i], logprobs->top_logprobs[i]);
    collect_candidate(choice, &labels, token, logprobs->logprob);
    write_close(&choice->logprob_lists[LIST_TOP_LOGPROBS], '}');
    for (int i = 0; i < labels.count; i++)
        buffer_free(&labels.taken[i]);
}

/* How many characters of the text begin in this token. */
static int characters_begun(const struct openai_choice *choice, int32_t token)
{
    const struct tokenizer *tokenizer = choice->reply->model->tokenizer;
    if (choice->in_output && choice->reply->skip_special_tokens && tokenizer_is_special(tokenizer, token))
        return 0;
    size_t length;
    const char *bytes = tokenizer_bytes(tokenizer, token, &length);
    int characters = 0;
    for (size_t i = 0; i < length; i++)
        characters += (bytes[i] & 0xC0) != 0x80;
    return characters;
}

static void collect_logprobs(struct openai_choice *choice, int32_t token, const struct engine_logprobs *logprobs)
{
    struct buffer *lists = choice->logprob_lists;
    write_integer(&lists[LIST_TEXT_OFFSET], NULL, choice->text_offset);
    choice->text_offset += characters_begun(choice, token);
    openai_reply_write_label(choice->reply, &lists[LIST_TOKENS], NULL, token);
    if (logprobs) {
        write_logprob(&lists[LIST_TOKEN_LOGPROBS], NULL, logprobs->logprob);
        collect_top_logprobs(choice, token, logprobs);
    } else {
        write_null(&lists[LIST_TOKEN_LOGPROBS], NULL);
        write_null(&lists[LIST_TOP_LOGPROBS], NULL);
    }
}

static void write_choice(struct openai_choice *choice, const struct generation_progress *progress, struct buffer *out)
{
    for (struct output_piece piece; output_next(&progress->output, progress->finish, &choice->cursor, &piece);)
        buffer_append(&choice->text, piece.bytes, piece.length);
    write_buffer(out, "text", &choice->text);
    if (choice->reply->options.logprobs == ENGINE_NO_LOGPROBS) {
        write_null(out, "logprobs");
        return;
    }
    write_open(out, "logprobs", '{');
    write_collected(out, "text_offset", &choice->logprob_lists[LIST_TEXT_OFFSET]);
    write_collected(out, "token_logprobs", &choice->logprob_lists[LIST_TOKEN_LOGPROBS]);
    write_collected(out, "tokens", &choice->logprob_lists[LIST_TOKENS]);
    write_collected(out, "top_logprobs", &choice->logprob_lists[LIST_TOP_LOGPROBS]);
    write_close(out, '}');
}

static const struct openai_format format = {
    .id_prefix = "cmpl-",
    .object = "text_completion",
    .chunk_object = "text_completion",
    .collect_logprobs = collect_logprobs,
    .write_choice = write_choice,
};

/* A prompt is a string or an array of token ids. The field holds one, or an array of them. */
static bool holds_several(const cJSON *field)
{
    return cJSON_IsArray(field) && (cJSON_IsString(field->child) || cJSON_IsArray(field->child));
}

static bool read_prompt(struct generation_request *generation, const struct served_model *model, const cJSON *prompt,
                        struct error *err)
{
    struct token_list *tokens = generation_request_add_prompt(generation);
    if (cJSON_IsString(prompt))
        return served_model_encode(model, prompt->valuestring, tokens, err);
    if (!cJSON_IsArray(prompt))
        return error_set(err, ERROR_INVALID, "'prompt' must be a string or an array of token ids");
    return field_read_tokens(prompt, "prompt", model->vocab_size, tokens, err);
}

static bool read_prompts(struct generation_request *generation, const struct served_model *model, const cJSON *field,
                         struct error *err)
{
    if (!holds_several(field))
        return read_prompt(generation, model, field, err);
    if (cJSON_GetArraySize(field) > REQUEST_MAX_SEQUENCES / generation->choices)
        return error_set(err, ERROR_INVALID, "the prompts in 'prompt' times 'n' may make at most %d",
                         REQUEST_MAX_SEQUENCES);
    for (const cJSON *prompt = field->child; prompt; prompt = prompt->next)
        if (!read_prompt(generation, model, prompt, err))
            return error_wrap(err, "prompt[%d]", generation->prompt_count - 1);
    return true;
}

static bool read_request(struct api_request *request, const struct served_model *model, const cJSON *body,
                         struct error *err)
{
    struct generation_request *generation = &request->generation;
    generation->max_tokens = DEFAULT_MAX_TOKENS;
    generation->output.raw = true;
    return field_refuse_unsupported(body, unsupported, err) && request_read_generation(request, model, body, 0, err) &&
           request_read_extras(request, body, err) &&
           field_integer(body, "logprobs", 0, ENGINE_MAX_TOP_LOGPROBS, &request->reply.logprobs, err) &&
           field_require(body, "prompt", err) && read_prompts(generation, model, json_get(body, "prompt"), err) &&
           request_compile(request, model, err);
}

/* A string is echoed as it came, which its tokens need not spell: they are normalized. */
static void write_echo(const struct api_call *call, const struct api_request *request, int prompt, struct buffer *text)
{
    const cJSON *field = json_get(call->body, "prompt");
    const cJSON *given = holds_several(field) ? cJSON_GetArrayItem(field, prompt) : field;
    if (cJSON_IsString(given))
        json_append_string(text, given->valuestring);
    else
        served_model_decode(call->model, &request->generation.prompts[prompt], text);
}

static bool answer(const struct api_call *call, struct api_request *request, struct error *err)
{
    return openai_reply_start(call, &format, request, write_echo, err);
}

const struct api_route route_completions = {read_request, answer};

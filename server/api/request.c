#include "server/api/request.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/api/fields.h"
#include "server/api/sampling.h"
#include "server/api/thinking.h"

enum { MAX_BIAS = 100, ENDLESS_N_PREDICT = -1 };

static const struct unsupported_field unsupported[] = {
    {"best_of", "1"},
    {"use_beam_search", "false"},
    {"bad_words", "[]"},
    {"allowed_token_ids", NULL},
    {"logits_processors", "[]"},
    {"repetition_detection", NULL},
    {"truncate_prompt_tokens", NULL},
    {"structured_outputs", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    {"structural_tag", NULL},
    {"logprob_token_ids", "[]"},
    {"moderation", NULL},
    /* Other servers' names for sampling and constraints. */
    {"json_schema", NULL},
    {"grammar", "\"\""},
    {"regex", NULL},
    {"ebnf", NULL},
    {"stop_regex", NULL},
    {"lora_path", NULL},
    {"lora", "[]"},
    {"n_probs", "0"},
    {"num_beams", "1"},
    {"do_sample", "true"},
    {"min_new_tokens", "0"},
    {"no_repeat_ngram_size", "0"},
    {"repeat_penalty", "1"},
    {"typical_p", "1"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"mirostat", "0"},
    {"dry_multiplier", "0"},
    {"xtc_probability", "0"},
    {"dynatemp_range", "0"},
    {0},
};

void request_init(struct api_request *request, const struct served_model *model)
{
    *request = (struct api_request){
        .conversation.add_generation_prompt = true,
        .generation = {.choices = 1,
                       .max_tokens = INT_MAX,
                       .thinking_budget = GENERATION_NO_BUDGET,
                       .sampling = model->default_sampling,
                       .logprobs = ENGINE_NO_LOGPROBS,
                       .prompt_logprobs = ENGINE_NO_LOGPROBS,
                       .output.skip_special_tokens = true},
        .reply = {.logprobs = ENGINE_NO_LOGPROBS, .prompt_logprobs = ENGINE_NO_LOGPROBS},
    };
}

void request_free(struct api_request *request)
{
    conversation_free(&request->conversation);
    generation_request_free(&request->generation);
}

/* Of several names, the later one wins. */
static bool read_lengths(struct generation_request *generation, const cJSON *body, int least, struct error *err)
{
    static const char *const names[] = {"max_new_tokens", "max_output_tokens", "max_tokens", "max_completion_tokens"};
    int64_t n_predict;
    if (json_to_integer(json_get(body, "n_predict"), &n_predict) && n_predict == ENDLESS_N_PREDICT)
        generation->max_tokens = INT_MAX;
    else if (!field_integer(body, "n_predict", least, INT_MAX, &generation->max_tokens, err))
        return false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!field_integer(body, names[i], least, INT_MAX, &generation->max_tokens, err))
            return false;
    if (!field_integer(body, "min_tokens", 0, generation->max_tokens, &generation->min_tokens, err))
        return false;
    generation->output.min_tokens = generation->min_tokens;
    return true;
}

static bool add_stop(struct generation_request *generation, const cJSON *stop, const char *name, struct error *err)
{
    if (!cJSON_IsString(stop))
        return error_set(err, ERROR_INVALID, "'%s' must be a string or an array of strings", name);
    if (generation->output.stop_count == REQUEST_MAX_STOPS || strlen(stop->valuestring) > REQUEST_MAX_STOP_BYTES)
        return error_set(err, ERROR_INVALID, "'%s' may hold at most %d strings of at most %d bytes", name,
                         REQUEST_MAX_STOPS, REQUEST_MAX_STOP_BYTES);
    generation_request_add_stop(generation, stop->valuestring);
    return true;
}

static bool read_stops(struct generation_request *generation, const cJSON *body, const char *name, struct error *err)
{
    const cJSON *given = json_get(body, name);
    if (!cJSON_IsArray(given))
        return !given || add_stop(generation, given, name, err);
    for (const cJSON *stop = given->child; stop; stop = stop->next)
        if (!add_stop(generation, stop, name, err))
            return false;
    return true;
}

static bool read_stop_tokens(struct token_list *stops, int vocab_size, const cJSON *body, struct error *err)
{
    const cJSON *given = json_get(body, "stop_token_ids");
    if (cJSON_GetArraySize(given) > REQUEST_MAX_STOP_TOKENS)
        return error_set(err, ERROR_INVALID, "'stop_token_ids' may hold at most %d ids", REQUEST_MAX_STOP_TOKENS);
    return !given || field_read_tokens(given, "stop_token_ids", vocab_size, stops, err);
}

static bool read_bias(struct engine_bias *bias, int vocab_size, const cJSON *member, struct error *err)
{
    char *end;
    long token = strtol(member->string, &end, 10);
    if (end == member->string || *end || token < 0 || token >= vocab_size)
        return error_set(err, ERROR_INVALID, "'logit_bias' has the key '%.32s', which is no token id from 0 to %d",
                         member->string, vocab_size - 1);
    if (!cJSON_IsNumber(member) || fabs(member->valuedouble) > MAX_BIAS)
        return error_set(err, ERROR_INVALID, "'logit_bias' of token %ld must be a number from %d to %d", token,
                         -MAX_BIAS, MAX_BIAS);
    *bias =
        (struct engine_bias){(int32_t)token, member->valuedouble > -MAX_BIAS ? (float)member->valuedouble : -INFINITY};
    return true;
}

static bool read_biases(struct generation_request *generation, int vocab_size, const cJSON *body, struct error *err)
{
    const cJSON *given = NULL, *member;
    if (!field_object(body, "logit_bias", &given, err))
        return false;
    int count = cJSON_GetArraySize(given);
    if (count > ENGINE_MAX_BIASES)
        return error_set(err, ERROR_INVALID, "'logit_bias' may hold at most %d tokens", ENGINE_MAX_BIASES);
    generation->biases = memory_new(count, sizeof *generation->biases);
    cJSON_ArrayForEach(member, given)
        if (!cJSON_IsNull(member) && !read_bias(&generation->biases[generation->bias_count++], vocab_size, member, err))
            return false;
    return true;
}

static bool read_cache_salt(struct generation_request *generation, const cJSON *body, struct error *err)
{
    const char *salt = NULL;
    if (!field_text(body, "cache_salt", &salt, err))
        return false;
    /* An empty one would share the cache with every request that has none. */
    if (salt && (!*salt || strlen(salt) > REQUEST_MAX_SALT_BYTES))
        return error_set(err, ERROR_INVALID, "'cache_salt' must have from 1 to %d bytes", REQUEST_MAX_SALT_BYTES);
    generation->cache_salt = salt ? string_copy(salt) : NULL;
    return true;
}

bool request_read_generation(struct api_request *request, const struct served_model *model, const cJSON *body,
                             int least_max_tokens, struct error *err)
{
    struct generation_request *generation = &request->generation;
    return field_refuse_unsupported(body, unsupported, err) && read_lengths(generation, body, least_max_tokens, err) &&
           read_stops(generation, body, "stop", err) && read_stops(generation, body, "stop_sequences", err) &&
           read_stop_tokens(&generation->stop_tokens, model->vocab_size, body, err) &&
           sampling_read(body, &generation->sampling, err) &&
           sampling_read_seed(body, &generation->sampling.seed, err) &&
           read_biases(generation, model->vocab_size, body, err) && read_cache_salt(generation, body, err) &&
           field_switch(body, "ignore_eos", &generation->ignore_eos, err) &&
           field_switch(body, "skip_special_tokens", &generation->output.skip_special_tokens, err) &&
           field_switch(body, "include_stop_str_in_output", &generation->output.include_stop_str_in_output, err) &&
           request_read_format(request, body, "response_format", err) &&
           field_switch(body, "stream", &request->reply.stream, err);
}

bool request_read_extras(struct api_request *request, const cJSON *body, struct error *err)
{
    struct reply_options *reply = &request->reply;
    const cJSON *stream_options = NULL;
    return field_integer(body, "n", 1, REQUEST_MAX_CHOICES, &request->generation.choices, err) &&
           field_object(body, "stream_options", &stream_options, err) &&
           field_switch(stream_options, "include_usage", &reply->include_usage, err) &&
           field_switch(stream_options, "continuous_usage_stats", &reply->continuous_usage_stats, err) &&
           field_switch(body, "echo", &reply->echo, err) &&
           field_switch(body, "return_token_ids", &reply->return_token_ids, err) &&
           field_switch(body, "return_tokens_as_token_ids", &reply->return_tokens_as_token_ids, err) &&
           field_integer(body, "prompt_logprobs", 0, ENGINE_MAX_TOP_LOGPROBS, &reply->prompt_logprobs, err);
}

bool request_refuse_extras(const cJSON *body, struct error *err)
{
    static const struct unsupported_field extras[] = {
        {"n", "1"},
        {"logprobs", "false"},
        {"top_logprobs", "0"},
        {"prompt_logprobs", NULL},
        {"return_token_ids", "false"},
        {"echo", "false"},
        {"include_reasoning", "true"},
        {"add_generation_prompt", "true"},
        {0},
    };
    static const struct unsupported_field in_reasoning[] = {{"exclude", "false"}, {0}};
    return field_refuse_unsupported(body, extras, err) &&
           (field_refuse_unsupported(json_get(body, "reasoning"), in_reasoning, err) || error_wrap(err, "reasoning"));
}

static bool read_format(struct reply_form *form, const cJSON *format, struct error *err)
{
    enum { TEXT, JSON_OBJECT, JSON_SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    int type = TEXT;
    const cJSON *holder = format;
    if (!field_require(format, "type", err) || !field_choice(format, "type", types, &type, err) ||
        !field_object(format, "json_schema", &holder, err))
        return false;
    if (type == TEXT)
        return true;
    if (form->json)
        return error_set(err, ERROR_INVALID, "the request has a JSON format already; give only one");
    form->json = true;
    return (type == JSON_OBJECT || field_require(holder, "schema", err)) &&
           field_object(holder, "schema", &form->schema, err);
}

bool request_read_format(struct api_request *request, const cJSON *object, const char *name, struct error *err)
{
    const cJSON *format = NULL;
    return field_object(object, name, &format, err) &&
           (!format || read_format(&request->form, format, err) || error_wrap(err, "%s", name));
}

static void set_kwargs(struct conversation *conversation, const cJSON *kwargs)
{
    const cJSON *kwarg;
    cJSON_ArrayForEach(kwarg, kwargs)
        if (!cJSON_IsNull(kwarg))
            conversation_set_kwarg(conversation, kwarg->string, kwarg);
}

static bool read_template_kwargs(struct conversation *conversation, const cJSON *body, struct error *err)
{
    const cJSON *kwargs = NULL;
    if (!field_object(body, "chat_template_kwargs", &kwargs, err))
        return false;
    if (!served_model_check_kwargs(kwargs, err))
        return error_wrap(err, "chat_template_kwargs");
    set_kwargs(conversation, kwargs);
    return true;
}

/* NULL unless the reply goes on with a message. */
static const struct message *continued_message(const struct conversation *conversation)
{
    return conversation->continues ? conversation_last_message(conversation, ROLE_ASSISTANT) : NULL;
}

bool request_render(struct api_request *request, const struct served_model *model, const cJSON *body, struct error *err)
{
    static const struct unsupported_field unrendered[] = {{"chat_template", NULL}, {"documents", "[]"}, {0}};
    struct conversation *conversation = &request->conversation;
    const struct message *continued = continued_message(conversation);
    if (conversation->continues && (!continued || continued->call_count))
        return error_set(err, ERROR_INVALID, "only a final assistant message with no tool call can be continued");
    if (cJSON_GetArraySize(conversation->tools) > REQUEST_MAX_TOOLS)
        return error_set(err, ERROR_INVALID, "'tools' may hold at most %d tools", REQUEST_MAX_TOOLS);

    set_kwargs(conversation, model->template_kwargs);
    struct prompt prompt;
    if (!field_refuse_unsupported(body, unrendered, err) || !thinking_read(request, body, err) ||
        !read_template_kwargs(conversation, body, err) ||
        !prompt_build(&prompt, model->chat_template, model->tokenizer, conversation, err))
        return false;
    *generation_request_add_prompt(&request->generation) = prompt.tokens;
    buffer_free(&prompt.text);
    request->generation.output.starts_in_reasoning = prompt.starts_in_reasoning;
    request->generation.output.continues = continued && (continued->text.length || prompt.starts_in_reasoning);
    return true;
}

static bool check_continuation(const struct api_request *request, struct error *err)
{
    const struct reply_form *form = &request->form;
    const struct output_options *output = &request->generation.output;
    if ((form->json || form->call_required) && output->continues && !output->starts_in_reasoning)
        return error_set(err, ERROR_UNSUPPORTED,
                         "a JSON format or a forced call cannot continue the text of a final assistant message");
    return true;
}

bool request_compile(struct api_request *request, const struct served_model *model, struct error *err)
{
    struct conversation *conversation = &request->conversation;
    struct generation_request *generation = &request->generation;
    struct reply_form *form = &request->form;
    if (!request->calls_forbidden) {
        form->tools = conversation->tools;
        generation->output.calls = (struct call_options){form->tools, conversation->custom_tools, form->single_call};
        conversation->tools = conversation->custom_tools = NULL;
    }
    if (!check_continuation(request, err) ||
        !tool_grammar_compile(model->grammar_vocabulary, form, &generation->grammar, err))
        return false;
    generation->output.constrained = generation->grammar != NULL;
    /* Any other grammar makes the model answer after its reasoning. */
    generation->output.grammar = form->json || form->call_required ? NULL : generation->grammar;
    return true;
}

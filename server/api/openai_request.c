#include "server/api/openai_request.h"

#include <string.h>

#include "server/api/fields.h"
#include "server/api/sampling.h"

static const struct unsupported_field unsupported[] = {
    {"best_of", "1"},
    {"use_beam_search", "false"},
    {"min_tokens", "0"},
    {"stop_token_ids", "[]"},
    {"logit_bias", "{}"},
    {"bad_words", "[]"},
    {"allowed_token_ids", NULL},
    {"logits_processors", "[]"},
    {"repetition_detection", NULL},
    {"thinking_token_budget", NULL},
    {"truncate_prompt_tokens", NULL},
    {"response_format", "{\"type\":\"text\"}"},
    {"structured_outputs", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    /* Other servers' names for sampling and constraints. */
    {"json_schema", NULL},
    {"grammar", "\"\""},
    {"repeat_penalty", "1"},
    {"typical_p", "1"},
    {"mirostat", "0"},
    {0},
};

static bool add_stop(struct openai_request *request, const cJSON *stop, struct error *err)
{
    size_t *count = &request->generation.output.stop_count;
    if (!cJSON_IsString(stop))
        return error_set(err, ERROR_INVALID, "'stop' must be a string or an array of strings");
    if (*count == OPENAI_MAX_STOPS || strlen(stop->valuestring) > OPENAI_MAX_STOP_BYTES)
        return error_set(err, ERROR_INVALID, "'stop' may hold at most %d strings of at most %d bytes", OPENAI_MAX_STOPS,
                         OPENAI_MAX_STOP_BYTES);
    request->stops[(*count)++] = stop->valuestring;
    return true;
}

static bool read_stops(struct openai_request *request, const cJSON *body, struct error *err)
{
    const cJSON *given = json_get(body, "stop");
    if (!cJSON_IsArray(given))
        return !given || add_stop(request, given, err);
    for (const cJSON *stop = given->child; stop; stop = stop->next)
        if (!add_stop(request, stop, err))
            return false;
    return true;
}

static bool read_cache_salt(const cJSON *body, const char **salt, struct error *err)
{
    if (!field_text(body, "cache_salt", salt, err))
        return false;
    /* An empty one would share the cache with every request that has none. */
    if (*salt && (!**salt || strlen(*salt) > OPENAI_MAX_SALT_BYTES))
        return error_set(err, ERROR_INVALID, "'cache_salt' must have from 1 to %d bytes", OPENAI_MAX_SALT_BYTES);
    return true;
}

static bool read_generation(struct generation_request *generation, const cJSON *body, struct error *err)
{
    return sampling_read(body, &generation->sampling, err) &&
           sampling_read_seed(body, &generation->sampling.seed, err) &&
           field_integer(body, "n", 1, GENERATION_MAX_CHOICES, &generation->choices, err) &&
           read_cache_salt(body, &generation->cache_salt, err) &&
           field_switch(body, "ignore_eos", &generation->ignore_eos, err) &&
           field_switch(body, "skip_special_tokens", &generation->output.skip_special_tokens, err) &&
           field_switch(body, "include_stop_str_in_output", &generation->output.include_stop_str_in_output, err);
}

static bool read_reply_options(struct openai_reply_options *reply, const cJSON *body, struct error *err)
{
    const cJSON *stream_options = NULL;
    return field_switch(body, "stream", &reply->stream, err) &&
           field_object(body, "stream_options", &stream_options, err) &&
           field_switch(stream_options, "include_usage", &reply->include_usage, err) &&
           field_switch(stream_options, "continuous_usage_stats", &reply->continuous_usage_stats, err) &&
           field_switch(body, "echo", &reply->echo, err) &&
           field_switch(body, "return_token_ids", &reply->return_token_ids, err) &&
           field_switch(body, "return_tokens_as_token_ids", &reply->return_tokens_as_token_ids, err) &&
           field_integer(body, "prompt_logprobs", 0, ENGINE_MAX_TOP_LOGPROBS, &reply->prompt_logprobs, err);
}

bool openai_request_read(struct openai_request *request, const struct served_model *model, const cJSON *body,
                         struct error *err)
{
    *request = (struct openai_request){
        .generation = {.choices = 1,
                       .sampling = model->default_sampling,
                       .output = {.skip_special_tokens = true, .stops = request->stops}},
        .reply = {.logprobs = ENGINE_NO_LOGPROBS, .prompt_logprobs = ENGINE_NO_LOGPROBS},
    };
    return field_refuse_unsupported(body, unsupported, err) && read_generation(&request->generation, body, err) &&
           read_stops(request, body, err) && read_reply_options(&request->reply, body, err);
}

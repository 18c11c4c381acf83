/* The fields that chat and completion requests share. Workers read them. */
#pragma once

#include "server/api/generator.h"

enum { OPENAI_MAX_STOPS = 64, OPENAI_MAX_STOP_BYTES = 1024, OPENAI_MAX_SALT_BYTES = 1024 };

/* How the reply is to look. */
struct openai_reply_options {
    bool stream, include_usage, continuous_usage_stats;
    bool echo;
    bool return_token_ids, return_tokens_as_token_ids;
    int logprobs, prompt_logprobs; /* how many of the likeliest tokens to list, or ENGINE_NO_LOGPROBS */
};

/* It points into itself and into the body, so it is neither copied nor kept. */
struct openai_request {
    struct generation_request generation;
    struct openai_reply_options reply;
    const char *stops[OPENAI_MAX_STOPS];
};

/* Leaves the prompt, `max_tokens` and `logprobs` to the wire format. */
bool openai_request_read(struct openai_request *request, const struct served_model *model, const cJSON *body,
                         struct error *err);

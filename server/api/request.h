/* A request as read from its body, in any wire format, and the fields that all of them share. Reading needs neither an
 * engine nor a connection. Workers do it. */
#pragma once

#include "server/api/generation.h"
#include "server/api/served_model.h"
#include "server/chat/tool_grammar.h"

enum {
    REQUEST_MAX_STOPS = 64,
    REQUEST_MAX_STOP_BYTES = 1024,
    REQUEST_MAX_STOP_TOKENS = 256,
    REQUEST_MAX_SALT_BYTES = 1024,
    REQUEST_MAX_CHOICES = 128,
    REQUEST_MAX_SEQUENCES = 2048,        /* its prompts times their choices */
    REQUEST_MAX_PROMPT_TOKENS = 1 << 26, /* in all of those together */
    REQUEST_MAX_SCORED_TOKENS = 1 << 20, /* likewise, if the reply lists their log-probabilities */
    REQUEST_MAX_TOOLS = 2048,
};

/* How the reply is to look. All but the first belong to chat and completions alone. */
struct reply_options {
    bool stream;
    bool include_usage, continuous_usage_stats;
    bool echo, hide_reasoning;
    bool return_token_ids, return_tokens_as_token_ids;
    int logprobs, prompt_logprobs; /* how many of the likeliest tokens to list, or ENGINE_NO_LOGPROBS */
};

/* It points into the body. */
struct api_request {
    struct conversation conversation;
    struct reply_form form; /* its tools are set only when it is compiled */
    bool calls_forbidden;
    bool thinks_on_request; /* and otherwise not, whatever the template's default */
    struct generation_request generation;
    struct reply_options reply;
};

/* Fills a request that request_init() has prepared. `body` is an object. */
typedef bool request_reader(struct api_request *request, const struct served_model *model, const cJSON *body,
                            struct error *err);

void request_init(struct api_request *request, const struct served_model *model);
/* Also after a reader has failed. */
void request_free(struct api_request *request);

/* Lengths, stops, sampling and `stream`, under every name that clients have for them. */
bool request_read_generation(struct api_request *request, const struct served_model *model, const cJSON *body,
                             int least_max_tokens, struct error *err);
/* What chat and completions add to that: `n`, and the options of the reply. */
bool request_read_extras(struct api_request *request, const cJSON *body, struct error *err);
/* For the formats that have one choice and no log-probabilities. */
bool request_refuse_extras(const cJSON *body, struct error *err);
/* The member `name`: {"type": "text"}, "json_object", or "json_schema" with a schema in it or under that key. */
bool request_read_format(struct api_request *request, const cJSON *object, const char *name, struct error *err);

/* Reads the reasoning's settings and `chat_template_kwargs`, and makes the conversation's prompt. */
request_reader request_render;
/* The last step before generating: compiles the form's grammar, and hands the tools to the output parser. */
bool request_compile(struct api_request *request, const struct served_model *model, struct error *err);

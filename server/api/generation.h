/* What is to be generated, in no particular wire format, and how it is going. */
#pragma once

#include "engine/engine.h"
#include "server/chat/output_parser.h"

enum { GENERATION_NO_BUDGET = -1 };

/* It owns all that it points to. */
struct generation_request {
    struct token_list *prompts;
    int prompt_count;
    int choices; /* of each prompt; choice i adds i to the seed */
    char *cache_salt;
    int max_tokens, min_tokens;
    int thinking_budget;
    struct token_list stop_tokens; /* besides the model's */
    bool ignore_eos;               /* the model's do not count */
    struct engine_sampling sampling;
    struct engine_bias *biases;
    int bias_count;
    struct grammar *grammar;
    int logprobs, prompt_logprobs; /* as in struct engine_request */
    bool scores_prompt_once;       /* only a prompt's first choice has prompt_logprobs */
    struct output_options output;
};

/* The list stays where it is until the next one is added. */
struct token_list *generation_request_add_prompt(struct generation_request *request);
/* `stop` is held as in engine/base/json.h, and copied. */
void generation_request_add_stop(struct generation_request *request, const char *stop);
void generation_request_free(struct generation_request *request);

struct usage {
    int64_t prompt_tokens, cached_tokens, output_tokens, reasoning_tokens;
};

/* A call that was cut off is FINISH_LENGTH, whatever ended it. */
enum finish { FINISH_NOT_YET, FINISH_STOP, FINISH_CALLS, FINISH_LENGTH };

/* Of one choice. */
struct generation_progress {
    struct output output;
    struct usage usage;
    enum finish finish;
    const char *stop_string; /* the one that ended it, held as in engine/base/json.h, or NULL */
    int32_t stop_token;      /* the request's own that ended it, or -1 */
    bool unanswered;         /* the model ended its turn with reasoning alone */
};

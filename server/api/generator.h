/* The event stream that every wire format prints. Workers start generations; one thread takes the engine's events,
 * turns each request's tokens into reasoning and text, and reports to its sink. */
#pragma once

#include "server/api/served_model.h"
#include "server/chat/output_parser.h"
#include "server/http/exchange.h"
#include "server/metrics.h"

struct generator;

enum { GENERATION_MAX_CHOICES = 128 };

struct generation_request {
    struct token_list prompt;
    int choices; /* each is a generation of its own; choice i adds i to the seed */
    const char *cache_salt;
    int max_tokens;
    bool ignore_eos;
    struct engine_sampling sampling;
    int logprobs, prompt_logprobs; /* as in struct engine_request */
    struct output_options output;
};

struct generation_progress {
    struct output_delta delta; /* grows until the sink empties it */
    int prompt_tokens, cached_tokens, output_tokens, reasoning_tokens;
    bool ended;
    enum engine_end end;
    int matched_stop;          /* with END_STOP: the index of the stop string, or -1 for a stop token */
    const struct error *error; /* with END_ERROR */
};

/* Called on the event thread, so none of these may wait. `logprobs` is NULL unless they were asked for. */
struct generation_sink {
    /* With prompt_logprobs: every prompt token but the first, in order, before any output. */
    void (*prompt_token)(void *context, int32_t token, const struct engine_logprobs *logprobs);
    void (*token)(void *context, int32_t token, const struct engine_logprobs *logprobs);
    /* After each batch of tokens. The call that has `ended` is the last, and always comes. */
    void (*progress)(void *context, struct generation_progress *progress);
    void *context;
};

/* `on_failure` is called on the event thread if the engine fails, after every generation has had its error. */
struct generator *generator_start(const struct served_model *model, struct metrics *metrics, void (*on_failure)(void));
/* Stops the engine and waits until every generation has ended. Later ones are refused. */
void generator_stop(struct generator *generator);
void generator_free(struct generator *generator);

/* Copies the request, and takes a sink for each choice. All are cancelled if the exchange's client leaves or one of
 * them fails. The sinks must have finished the exchange's reply by their last call, which may come before this returns;
 * after a refusal they are never called. */
bool generator_submit(struct generator *generator, const struct generation_request *request,
                      const struct generation_sink *sinks, struct exchange *exchange, struct error *err);

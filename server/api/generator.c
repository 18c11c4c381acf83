#include "server/api/generator.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "engine/base/clock.h"
#include "engine/base/memory.h"
#include "server/thread.h"

enum { BUCKETS = 1024 };

/* Once submitted, it belongs to the event thread. */
struct generation {
    uint64_t id;
    struct generator *generator;
    struct generation_sink sink;
    struct output_parser *parser;
    struct generation_progress progress;
    int max_tokens;
    bool ignore_eos;
    bool hit_stop_string;
    double arrival, submission, first_token_time, last_token_time;

    LIST_ENTRY(generation) in_bucket;
    bool has_news;
    LIST_ENTRY(generation) in_news;
};

LIST_HEAD(generation_list, generation);

struct generator {
    const struct served_model *model;
    struct metrics *metrics;
    void (*on_failure)(void);
    pthread_t thread;
    atomic_uint_fast64_t next_id;
    struct generation_list news; /* those with tokens in this batch; the event thread's own */

    pthread_mutex_t lock; /* guards the buckets */
    struct generation_list buckets[BUCKETS];
};

static struct generation *generation_new(struct generator *generator, const struct generation_request *request,
                                         const struct generation_sink *sink, double arrival)
{
    int prompt_len = (int)request->prompt.count;
    int room = engine_info(generator->model->engine)->context_len - prompt_len;
    struct generation *generation = memory_new(1, sizeof *generation);
    *generation = (struct generation){
        .id = atomic_fetch_add(&generator->next_id, 1),
        .generator = generator,
        .sink = *sink,
        .parser = output_parser_new(generator->model->tokenizer, &request->output),
        .progress.prompt_tokens = prompt_len,
        .max_tokens = request->max_tokens < room ? request->max_tokens : room,
        .ignore_eos = request->ignore_eos,
        .arrival = arrival,
        .submission = clock_now(),
    };

    pthread_mutex_lock(&generator->lock);
    LIST_INSERT_HEAD(&generator->buckets[generation->id % BUCKETS], generation, in_bucket);
    pthread_mutex_unlock(&generator->lock);
    return generation;
}

static void generation_free(struct generation *generation)
{
    pthread_mutex_lock(&generation->generator->lock);
    LIST_REMOVE(generation, in_bucket);
    pthread_mutex_unlock(&generation->generator->lock);

    output_parser_free(generation->parser);
    output_delta_free(&generation->progress.delta);
    free(generation);
}

static struct generation *generation_find(struct generator *generator, uint64_t id)
{
    pthread_mutex_lock(&generator->lock);
    struct generation *generation = LIST_FIRST(&generator->buckets[id % BUCKETS]);
    while (generation->id != id)
        generation = LIST_NEXT(generation, in_bucket);
    pthread_mutex_unlock(&generator->lock);
    return generation;
}

static void generation_cancel(void *context)
{
    const struct generation *generation = context;
    engine_cancel(generation->generator->model->engine, generation->id);
}

static bool is_stop_token(const struct generation *generation, int32_t token)
{
    const struct token_list *stops = &generation->generator->model->stop_tokens;
    for (size_t i = 0; i < stops->count && !generation->ignore_eos; i++)
        if (stops->ids[i] == token)
            return true;
    return false;
}

static void time_token(struct generation *generation, double now)
{
    struct metrics *metrics = generation->generator->metrics;
    if (generation->progress.output_tokens == 0) {
        generation->first_token_time = now;
        metrics_observe(metrics, HISTOGRAM_TIME_TO_FIRST_TOKEN, now - generation->arrival);
    } else {
        metrics_observe(metrics, HISTOGRAM_INTER_TOKEN_LATENCY, now - generation->last_token_time);
    }
    generation->last_token_time = now;
}

/* A stop string is a late cancel: the engine runs a step or two past it, and those tokens are dropped here. */
static void take_token(struct generation *generation, const struct engine_event *event, double now)
{
    if (generation->hit_stop_string)
        return;
    time_token(generation, now);
    generation->progress.output_tokens++;
    generation->sink.token(generation->sink.context, event->token, event->logprobs);

    if (!is_stop_token(generation, event->token) &&
        !output_parser_feed(generation->parser, event->token, &generation->progress.delta)) {
        generation->hit_stop_string = true;
        generation_cancel(generation);
    }
    if (!generation->has_news) {
        generation->has_news = true;
        LIST_INSERT_HEAD(&generation->generator->news, generation, in_news);
    }
}

static void report(struct generation *generation)
{
    if (generation->has_news) {
        generation->has_news = false;
        LIST_REMOVE(generation, in_news);
    }
    generation->progress.reasoning_tokens = output_parser_reasoning_tokens(generation->parser);
    generation->sink.progress(generation->sink.context, &generation->progress);
}

static void observe_finished(const struct generation *generation, double queue_seconds, double now)
{
    struct metrics *metrics = generation->generator->metrics;
    int tokens = generation->progress.output_tokens;
    double first_step = generation->submission + queue_seconds;
    double first_token = tokens ? generation->first_token_time : now;
    double last_token = tokens ? generation->last_token_time : now;

    metrics_observe(metrics, HISTOGRAM_REQUEST_LATENCY, now - generation->arrival);
    metrics_observe(metrics, HISTOGRAM_QUEUE_TIME, queue_seconds);
    metrics_observe(metrics, HISTOGRAM_INFERENCE_TIME, last_token - first_step);
    metrics_observe(metrics, HISTOGRAM_PREFILL_TIME, first_token - first_step);
    metrics_observe(metrics, HISTOGRAM_DECODE_TIME, last_token - first_token);
    if (tokens > 1)
        metrics_observe(metrics, HISTOGRAM_TIME_PER_OUTPUT_TOKEN, (last_token - first_token) / (tokens - 1));
    metrics_observe(metrics, HISTOGRAM_PROMPT_TOKENS, generation->progress.prompt_tokens);
    metrics_observe(metrics, HISTOGRAM_GENERATION_TOKENS, tokens);
    metrics_observe(metrics, HISTOGRAM_MAX_GENERATION_TOKENS, tokens);
    metrics_observe(metrics, HISTOGRAM_MAX_TOKENS_PARAMETER, generation->max_tokens);
}

static void take_end(struct generation *generation, const struct engine_event *event, double now)
{
    struct generation_progress *progress = &generation->progress;
    output_parser_finish(generation->parser, &progress->delta);
    progress->matched_stop = output_parser_matched_stop(generation->parser);
    enum engine_end end = progress->matched_stop >= 0 && event->end != END_ERROR ? END_STOP : event->end;
    progress->ended = true;
    progress->end = end;
    progress->error = event->error;

    metrics_count_request(generation->generator->metrics, end);
    if (end == END_STOP || end == END_LENGTH)
        observe_finished(generation, event->queue_seconds, now);
    report(generation);
    generation_free(generation);
}

static void take_batch(struct generator *generator, const struct engine_event *events, size_t count)
{
    double now = clock_now();
    for (const struct engine_event *event = events; event < events + count; event++) {
        struct generation *generation = generation_find(generator, event->id);
        if (event->kind == EVENT_PROMPT_TOKEN)
            generation->sink.prompt_token(generation->sink.context, event->token, event->logprobs);
        else if (event->kind == EVENT_TOKEN)
            take_token(generation, event, now);
        else
            take_end(generation, event, now);
    }
    while (!LIST_EMPTY(&generator->news))
        report(LIST_FIRST(&generator->news));
}

static void *run(void *context)
{
    struct generator *generator = context;
    struct engine *engine = generator->model->engine;
    const struct engine_event *events;
    for (size_t count = engine_events(engine, &events); count; count = engine_events(engine, &events))
        take_batch(generator, events, count);
    if (engine_failure(engine))
        generator->on_failure();
    return NULL;
}

struct generator *generator_start(const struct served_model *model, struct metrics *metrics, void (*on_failure)(void))
{
    struct generator *generator = memory_new(1, sizeof *generator);
    generator->model = model;
    generator->metrics = metrics;
    generator->on_failure = on_failure;
    pthread_mutex_init(&generator->lock, NULL);
    generator->thread = thread_start("events", run, generator);
    return generator;
}

void generator_stop(struct generator *generator)
{
    if (!engine_failure(generator->model->engine))
        engine_stop(generator->model->engine);
    pthread_join(generator->thread, NULL);
}

void generator_free(struct generator *generator)
{
    pthread_mutex_destroy(&generator->lock);
    free(generator);
}

bool generator_submit(struct generator *generator, const struct generation_request *request,
                      const struct generation_sink *sink, struct exchange *exchange, struct error *err)
{
    const struct served_model *model = generator->model;
    struct generation *generation = generation_new(generator, request, sink, exchange_arrival(exchange));
    const struct engine_request submission = {
        .id = generation->id,
        .prompt = request->prompt.ids,
        .prompt_len = (int)request->prompt.count,
        .max_tokens = request->max_tokens,
        .stop_tokens = model->stop_tokens.ids,
        .stop_token_count = request->ignore_eos ? 0 : (int)model->stop_tokens.count,
        .sampling = request->sampling,
        .logprobs = request->logprobs,
        .prompt_logprobs = request->prompt_logprobs,
    };

    exchange_on_hangup(exchange, generation_cancel, generation);
    if (!engine_submit(model->engine, &submission, err)) {
        exchange_on_hangup(exchange, NULL, NULL);
        generation_free(generation);
        return false;
    }
    /* A hang-up before the submission had nothing to cancel. By now `generation` may be gone. */
    if (exchange_client_left(exchange))
        engine_cancel(model->engine, submission.id);
    return true;
}

#include "server/api/generator.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "engine/base/clock.h"
#include "engine/base/memory.h"
#include "server/thread.h"

enum { BUCKETS = 1024 };

/* A request's choices, whose ids follow each other. It is freed with the last of their generations. */
struct choices {
    struct engine *engine;
    uint64_t first_id;
    int count, unfinished;
    int most_output_tokens;
};

/* Once submitted, it belongs to the event thread. */
struct generation {
    uint64_t id;
    struct generator *generator;
    struct choices *choices;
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

static void generation_add(struct generator *generator, struct choices *choices,
                           const struct generation_request *request, const struct generation_sink *sink, double arrival)
{
    int prompt_len = (int)request->prompt.count;
    int room = engine_info(generator->model->engine)->context_len - prompt_len;
    struct generation *generation = memory_new(1, sizeof *generation);
    *generation = (struct generation){
        .id = choices->first_id + choices->unfinished++,
        .choices = choices,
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
}

static void generation_free(struct generation *generation)
{
    pthread_mutex_lock(&generation->generator->lock);
    LIST_REMOVE(generation, in_bucket);
    pthread_mutex_unlock(&generation->generator->lock);

    if (--generation->choices->unfinished == 0)
        free(generation->choices);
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

static void cancel_choices(void *context)
{
    const struct choices *choices = context;
    for (int i = 0; i < choices->count; i++)
        engine_cancel(choices->engine, choices->first_id + i);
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
        engine_cancel(generation->choices->engine, generation->id);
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
    if (generation->choices->unfinished == 1)
        metrics_observe(metrics, HISTOGRAM_MAX_GENERATION_TOKENS, generation->choices->most_output_tokens);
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

    struct choices *choices = generation->choices;
    choices->most_output_tokens = MAX(choices->most_output_tokens, progress->output_tokens);
    if (end == END_ERROR)
        cancel_choices(choices);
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
        generation->progress.cached_tokens = event->cached_tokens;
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

static bool submit_choices(const struct served_model *model, const struct generation_request *request,
                           uint64_t first_id, struct error *err)
{
    int boundaries[MAX_BOUNDARIES];
    const struct engine_request first = {
        .id = first_id,
        .prompt = request->prompt.ids,
        .prompt_len = (int)request->prompt.count,
        .max_tokens = request->max_tokens,
        .stop_tokens = model->stop_tokens.ids,
        .stop_token_count = request->ignore_eos ? 0 : (int)model->stop_tokens.count,
        .sampling = request->sampling,
        .logprobs = request->logprobs,
        .prompt_logprobs = request->prompt_logprobs,
        .boundaries = boundaries,
        .boundary_count = boundaries_find(&model->turn_markers, &request->prompt, boundaries),
        .cache_salt = request->cache_salt,
    };
    struct engine_request all[GENERATION_MAX_CHOICES];
    for (int i = 0; i < request->choices; i++) {
        all[i] = first;
        all[i].id += i;
        all[i].sampling.seed += i;
    }
    return engine_submit_together(model->engine, all, request->choices, err);
}

bool generator_submit(struct generator *generator, const struct generation_request *request,
                      const struct generation_sink *sinks, struct exchange *exchange, struct error *err)
{
    struct choices ids = {
        .engine = generator->model->engine,
        .first_id = atomic_fetch_add(&generator->next_id, request->choices),
        .count = request->choices,
    };
    struct choices *choices = memory_copy(&ids, 1, sizeof ids);
    exchange_on_hangup(exchange, cancel_choices, choices);
    for (int i = 0; i < ids.count; i++)
        generation_add(generator, choices, request, &sinks[i], exchange_arrival(exchange));

    if (!submit_choices(generator->model, request, ids.first_id, err)) {
        exchange_on_hangup(exchange, NULL, NULL);
        for (int i = 0; i < ids.count; i++)
            generation_free(generation_find(generator, ids.first_id + i));
        return false;
    }
    /* A hang-up before the submission had nothing to cancel. By now `choices` may be gone. */
    if (exchange_client_left(exchange))
        cancel_choices(&ids);
    return true;
}

/* Runs steps: one upload, the pass or its graphs, one download and a fence. The device runs them in order, so it needs
 * one inbox and one outbox; the host has a pair for each step in flight. The engine thread. */
#include "engine/model/runner.h"

#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/model/graphs.h"

enum { DRAIN_FENCE = STEPS_IN_FLIGHT, DRAFTS_FENCE };
enum { SMALL_STEP_ROWS = 512 };

/* A step between forward() and collect(). Its fence has its index. */
struct flight {
    void *inbox, *rulebox, *outbox; /* staging */
    uint32_t *expert_tally;         /* staging; NULL for a dense model */
    int decodes;                    /* without the padding */
    struct pass pass;
    const struct bucket *bucket; /* NULL if it runs eagerly */
};

struct runner {
    struct executor executor; /* first, so that it converts back */
    struct backend backend;
    struct model model;
    struct graphs graphs;
    struct flight flights[STEPS_IN_FLIGHT];
    int32_t *drafts;              /* staging; NULL with speculation off */
    uint64_t finished, collected; /* counts of steps */
    uint64_t transfers_started;
    uint32_t expert_tally; /* after the last step collected */
};

static void start_round(const struct runner *runner, const struct flight *flight, const struct step *step)
{
    const struct pass *pass = &flight->pass;
    if (runner->model.config.mtp && step->turns > 1 && !step->guessed) {
        if (flight->bucket)
            pass->ops->graph_launch(pass->device, flight->bucket->draft);
        else
            pass_draft(pass);
    }
    if (step->shows_drafts) {
        pass->ops->download(pass->device, runner->drafts, pass->batch.tokens,
                            counts_decode_rows(&pass->counts) * sizeof *runner->drafts);
        pass->ops->signal(pass->device, DRAFTS_FENCE);
    }
}

static void start_flight(struct runner *runner, const struct step *step, int padding, const struct bucket *bucket)
{
    struct flight *flight = &runner->flights[runner->finished % STEPS_IN_FLIGHT];
    struct step_counts counts = step_count(step, padding);
    struct inbox inbox = inbox_at(flight->inbox, &counts);
    inbox_fill(&inbox, step, &counts);
    flight->pass = pass_new(&runner->model, &counts);
    flight->pass.staged = inbox;
    flight->bucket = bucket;
    flight->decodes = step->decodes;

    struct pass *pass = &flight->pass;
    if (inbox.bytes)
        pass->ops->upload(pass->device, runner->model.buffers.inbox, flight->inbox, inbox.bytes);
    pass_begin(pass);
    snapshots_before_forward(pass, step);
    runner->transfers_started += step->transfer_count > 0;
    start_round(runner, flight, step);
    if (bucket)
        pass->ops->graph_launch(pass->device, bucket->forward);
    else if (counts.rows)
        pass_forward(pass);
    snapshots_after_forward(pass, step);
}

static void forward(struct executor *executor, const struct step *step)
{
    struct runner *runner = (struct runner *)executor;
    bool only_decodes = step->decodes && step->decodes == step->segment_count;
    const struct bucket *bucket = only_decodes ? graphs_find(&runner->graphs, step->decodes, step->turns) : NULL;
    start_flight(runner, step, bucket ? bucket->decodes - step->decodes : 0, bucket);
}

static bool await_drafts(struct executor *executor, double deadline, const int32_t **tokens, struct error *err)
{
    struct runner *runner = (struct runner *)executor;
    const struct flight *flight = &runner->flights[runner->finished % STEPS_IN_FLIGHT];
    if (!backend_wait(&runner->backend, DRAFTS_FENCE, deadline, err))
        return false;
    turns_close_up(runner->drafts, sizeof *runner->drafts, &flight->pass.counts, flight->decodes);
    *tokens = runner->drafts;
    return true;
}

static bool needs_whole_rows(const struct step *step, int ranks)
{
    const struct segment *segments = step_segments(step);
    for (int i = 0; i < step->draws; i++)
        if (segments[i].sampling.logprobs != NO_LOGPROBS || (ranks > 1 && !sampling_fits_ballot(&segments[i].sampling)))
            return true;
    return false;
}

static void upload_rules(const struct runner *runner, struct flight *flight, const struct step *step)
{
    struct pass *pass = &flight->pass;
    struct rulebox staged = rulebox_at(flight->rulebox, step, &pass->counts);
    rulebox_fill(&staged, step, &pass->counts);
    pass->ops->upload(pass->device, runner->model.buffers.rulebox, flight->rulebox, staged.bytes);
    pass->rulebook = rulebox_at(runner->model.buffers.rulebox, step, &pass->counts).book;
}

/* What no graph holds runs eagerly, at no cost: its few launches are made while the forward half runs. */
static void finish(struct executor *executor, const struct step *step)
{
    struct runner *runner = (struct runner *)executor;
    int index = (int)(runner->finished++ % STEPS_IN_FLIGHT);
    struct flight *flight = &runner->flights[index];
    const struct pass *pass = &flight->pass;

    bool whole_rows = needs_whole_rows(step, runner->model.shard.size);
    if (step_has_rules(step))
        upload_rules(runner, flight, step);
    if (flight->bucket && !step_has_rules(step) && (flight->bucket->whole_rows || !whole_rows))
        pass->ops->graph_launch(pass->device, flight->bucket->finish);
    else
        pass_finish(pass, whole_rows);

    size_t bytes =
        whole_rows || step->prompt_query_count || step->copy_count ? pass->outbox.bytes : pass->outbox.token_bytes;
    if (bytes)
        pass->ops->download(pass->device, flight->outbox, runner->model.buffers.outbox, bytes);
    if (flight->expert_tally)
        pass->ops->download(pass->device, flight->expert_tally, runner->model.buffers.expert_tally, sizeof(uint32_t));
    pass->ops->signal(pass->device, index);
}

static bool collect(struct executor *executor, double deadline, struct step_result *result, struct error *err)
{
    struct runner *runner = (struct runner *)executor;
    int index = (int)(runner->collected++ % STEPS_IN_FLIGHT);
    const struct flight *flight = &runner->flights[index];
    if (!backend_wait(&runner->backend, index, deadline, err))
        return false;

    struct outbox outbox = outbox_at(flight->outbox, &flight->pass.counts);
    turns_close_up(outbox.tokens, sizeof *outbox.tokens, &flight->pass.counts, flight->decodes);
    turns_close_up(outbox.scores, sizeof *outbox.scores, &flight->pass.counts, flight->decodes);
    uint32_t experts_used = flight->expert_tally ? *flight->expert_tally - runner->expert_tally : 0;
    runner->expert_tally += experts_used;
    *result = (struct step_result){outbox.tokens, outbox.scores, outbox.prompt_scores,
                                   outbox.faults, experts_used,  outbox.runs};
    return true;
}

static bool poll_transfers(struct executor *executor, uint64_t *done, struct error *err)
{
    const struct backend *backend = &((struct runner *)executor)->backend;
    *done = backend->ops->transfers_done(backend->device);
    return backend_check(backend, err);
}

static bool rehearse(struct runner *runner, const struct step *step, int padding, const struct bucket *bucket,
                     struct error *err)
{
    struct step_result result;
    start_flight(runner, step, padding, bucket);
    finish(&runner->executor, step);
    return collect(&runner->executor, clock_now() + BACKEND_START_UP_SECONDS, &result, err);
}

/* Of token 0, in the next slot. All such prompts write the same pages. */
static void add_prompt(struct step *step, int rows)
{
    int slot = step->segment_count++;
    step_segments(step)[slot] =
        (struct segment){.kind = SEGMENT_PREFILL, .slot = slot, .first_row = step->rows, .rows = rows};
    step->rows += rows;
    for (int page = 0; page < howmany(rows, PAGE_TOKENS); page++)
        step_page_updates(step)[step->page_update_count++] = (struct page_update){slot, page, page};
}

/* A prompt in slot 0, which asks for everything that takes a kernel of its own. */
static void plan_rehearsal(struct step *step, int rows)
{
    step_clear(step);
    add_prompt(step, rows);
    step->draws = 1;
    step_segments(step)->sampling =
        (struct sampling){.temperature = 1, .top_p = 1, .presence_penalty = 1, .repetition_penalty = 1, .logprobs = 1};
    step_history_updates(step)[step->history_update_count++] = (struct history_update){.value = HISTORY_IN_PROMPT};
    step_rules(step)[0] = (struct draw_rule){.mask = NO_MASK, .bias_count = 1};
    step_biases(step)[step->bias_count++] = (struct bias){0};
}

static void score_first_rows(struct step *step, int count)
{
    for (int row = 0; row < MIN(count, step->rows); row++)
        step_prompt_queries(step)[step->prompt_query_count++] = (struct prompt_query){row, {.top_count = 1}};
}

/* A matmul changes its kernel after a power of two of rows, and in a small step also after three times one. */
static int next_smaller_size(int rows)
{
    int power = 1;
    while (2 * power < rows)
        power *= 2;
    int halfway = power + power / 2;
    return halfway < rows && rows <= SMALL_STEP_ROWS ? halfway : MIN(power, rows - 1);
}

/* Kernels are loaded on first use. The largest step that each of them takes loads what smaller ones need. */
static bool warm_up_prefills(struct runner *runner, struct step *step, struct error *err)
{
    int context = runner->executor.context_len;
    int64_t all_contexts = (int64_t)runner->executor.slots * context;
    for (int rows = (int)MIN(step->limits.rows, all_contexts); rows > 0; rows = next_smaller_size(rows)) {
        plan_rehearsal(step, MIN(rows, context));
        while (step->rows < rows)
            add_prompt(step, MIN(rows - step->rows, context));
        score_first_rows(step, runner->model.plan.capacity.logit_rows);
        if (!rehearse(runner, step, 0, NULL, err))
            return false;
    }
    return true;
}

/* With and without rules and scores, since ranks have kernels of their own for each. */
static bool warm_up_draws(struct runner *runner, struct step *step, struct error *err)
{
    for (int biases = 0; biases <= 1; biases++) {
        for (int logprobs = NO_LOGPROBS; logprobs <= 0; logprobs++) {
            plan_rehearsal(step, 1);
            step->bias_count = biases;
            step_segments(step)->sampling.logprobs = logprobs;
            if (!rehearse(runner, step, 0, NULL, err))
                return false;
        }
    }
    return true;
}

/* A slot's first token goes into a snapshot and back, by every way that there is. */
static bool warm_up_snapshots(struct runner *runner, struct step *step, struct error *err)
{
    int blocks = step->limits.snapshot_blocks;
    for (enum copy_kind kind = COPY_SAVE; kind <= COPY_CAPTURE && 0 < blocks && blocks < runner->executor.blocks;
         kind++) {
        plan_rehearsal(step, 1);
        score_first_rows(step, 1);
        step_copies(step)[step->copy_count++] = (struct snapshot_copy){.kind = kind, .position = 1};
        for (int i = 0; i < blocks; i++)
            step_snapshot_blocks(step, 0)[i] = 1 + i;
        if (!rehearse(runner, step, 0, NULL, err))
            return false;
    }
    return true;
}

/* Steps of nothing but padding, up to the widest that fits: drafts have kernels that no prefill loads. A graph's first
 * launch sets it up on the device, so each gets one. */
static bool warm_up_decodes(struct runner *runner, struct step *step, int turns, bool record, struct error *err)
{
    int widest = MIN(runner->executor.slots, step_most_draws(&step->limits) / MAX(turns, 1));
    step_clear(step);
    step->turns = turns;
    for (int size = 0; size < widest;) {
        size = graphs_next_size(size, widest);
        struct step_counts counts = step_count(step, size);
        if (!rehearse(runner, step, size, NULL, err))
            return false;
        if (!record || !graphs_wanted(size, turns))
            continue;
        if (!graphs_record(&runner->graphs, &runner->model, &counts, err) ||
            !rehearse(runner, step, size, graphs_find(&runner->graphs, size, turns), err))
            return false;
    }
    return true;
}

bool runner_warm_up(struct runner *runner, const struct engine_options *options, struct error *err)
{
    if (runner->executor.synchronous)
        return true;
    double start = clock_now();
    bool record = runner->backend.ops->graph_begin && !options->enforce_eager;
    struct step *step = step_new(&runner->executor.limits);
    bool ok =
        warm_up_prefills(runner, step, err) && warm_up_draws(runner, step, err) && warm_up_snapshots(runner, step, err);
    int most_turns = step->limits.drafts ? 1 + step->limits.drafts : 0;
    for (int turns = 0; ok && turns <= most_turns; turns++)
        ok = warm_up_decodes(runner, step, turns, record, err);
    free(step);
    if (!ok)
        return error_wrap(err, "warm-up");
    log_info("warmed up in %.1f s, with graphs for %zu sizes of step", clock_now() - start, runner->graphs.count);
    return true;
}

static bool allocate_flights(struct runner *runner, struct error *err)
{
    const struct backend *backend = &runner->backend;
    struct step_counts most = step_count_most(&runner->executor.limits);
    bool speculates = runner->executor.limits.drafts;
    if (speculates)
        runner->drafts = backend->ops->allocate_staging(backend->device, most.draws * sizeof *runner->drafts);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        struct flight *flight = &runner->flights[i];
        flight->inbox = backend->ops->allocate_staging(backend->device, inbox_at(NULL, &most).bytes);
        flight->rulebox = backend->ops->allocate_staging(backend->device, rulebox_most_bytes(&runner->executor.limits));
        flight->outbox = backend->ops->allocate_staging(backend->device, outbox_at(NULL, &most).bytes);
        bool tallies = runner->model.buffers.expert_tally;
        flight->expert_tally = tallies ? backend->ops->allocate_staging(backend->device, sizeof(uint32_t)) : NULL;
        if (!flight->inbox || !flight->rulebox || !flight->outbox || (tallies && !flight->expert_tally) ||
            (speculates && !runner->drafts))
            return error_set(err, ERROR_SYSTEM, "there is no host memory to stage steps in");
    }
    return true;
}

static bool start(struct runner *runner, const struct engine_options *options, struct error *err)
{
    if (!model_open(&runner->model, options, &runner->backend, err))
        return false;
    const struct config *config = &runner->model.config;
    const struct memory_plan *plan = &runner->model.plan;
    runner->executor = (struct executor){
        .limits = plan->capacity.limits,
        .slots = plan->slots,
        .blocks = plan->blocks,
        .host_blocks = plan->host_blocks,
        .block_bytes = plan->block_bytes,
        .context_len = plan->context_len,
        .vocab_size = config->vocab_size,
        .attention_parity = config_attention_parity(config),
        .synchronous = backend_is_host(&runner->backend),
        .speculation = runner->model.speculation,
        .costs = step_costs_of(config, &runner->model.reads, &plan->capacity, backend_is_host(&runner->backend)),
        .forward = forward,
        .finish = finish,
        .await_drafts = await_drafts,
        .collect = collect,
        .poll_transfers = poll_transfers,
    };
    /* Ranks wait for the slowest to load here, and not inside a collective. */
    return allocate_flights(runner, err) && backend_meet(&runner->backend, err);
}

struct runner *runner_load(const struct backend *backend, const struct engine_options *options, struct error *err)
{
    struct runner *runner = memory_new(1, sizeof *runner);
    runner->backend = *backend;
    if (start(runner, options, err))
        return runner;
    runner_close(runner);
    return NULL;
}

static struct runner *open_with(const struct backend *backend, const struct engine_options *options, struct error *err)
{
    struct runner *runner = runner_load(backend, options, err);
    if (runner && runner_warm_up(runner, options, err))
        return runner;
    runner_close(runner);
    return NULL;
}

struct runner *runner_open(const struct engine_options *options, struct error *err)
{
    struct backend backend;
    return backend_open(&backend, options, 0, err) ? open_with(&backend, options, err) : NULL;
}

struct runner *runner_open_on(const struct ops *ops, const struct engine_options *options, struct error *err)
{
    struct backend backend;
    return backend_open_ops(&backend, ops, options->portable_kernels, err) ? open_with(&backend, options, err) : NULL;
}

static void release_staging(const struct backend *backend, void *memory)
{
    if (memory)
        backend->ops->release_staging(backend->device, memory);
}

void runner_close(struct runner *runner)
{
    if (!runner)
        return;
    /* Steps that were never collected, and transfers, still use the memory. If the device has failed, nothing does. */
    struct error ignored;
    if (runner->collected < runner->finished)
        backend_drain(&runner->backend, DRAIN_FENCE, &ignored);
    backend_drain_transfers(&runner->backend, runner->transfers_started);

    graphs_release(&runner->graphs, &runner->backend);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        release_staging(&runner->backend, runner->flights[i].inbox);
        release_staging(&runner->backend, runner->flights[i].rulebox);
        release_staging(&runner->backend, runner->flights[i].outbox);
        release_staging(&runner->backend, runner->flights[i].expert_tally);
    }
    release_staging(&runner->backend, runner->drafts);
    model_close(&runner->model);
    backend_close(&runner->backend);
    free(runner);
}

struct executor *runner_executor(struct runner *runner)
{
    return &runner->executor;
}

const char *runner_device_name(const struct runner *runner)
{
    return runner->backend.ops->describe(runner->backend.device);
}

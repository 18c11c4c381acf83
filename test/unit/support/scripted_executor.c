#include "test/unit/support/scripted_executor.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "engine/base/clock.h"
#include "engine/base/memory.h"
#include "engine/parallel/step_check.h"
#include "kernels/speculation.h"
#include "test/unit/support/scripted_device.h"

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        hash = hash * 31 + ((const unsigned char *)bytes)[i];
    return hash;
}

/* Of what is fixed before the forward half. */
static uint64_t step_checksum(const struct step *step)
{
    uint64_t hash = hash_bytes(0, step, offsetof(struct step, mask_count));
    hash = hash_bytes(hash, step_segments(step), step->segment_count * sizeof(struct segment));
    return hash_bytes(hash, step_tokens(step), step->rows * sizeof(int32_t));
}

static void check_layout(const struct script *script, const struct step *step)
{
    const struct step_limits *limits = &script->executor.limits;
    require(step->segment_count || step->page_update_count || step->copy_count || step->transfer_count);
    require(step->copy_count <= step_most_copies(limits) && step->transfer_count <= limits->transfers);
    require(step->segment_count <= limits->segments && step->rows <= limits->rows);
    require(step->decodes <= step->draws && step->draws <= step->segment_count);
    require(step->page_update_count <= limits->page_updates && step->history_update_count <= limits->history_updates);
    require(step_draw_count(step) <= step_most_draws(limits));
    int rows = step_decode_rows(step);
    for (int i = 0; i < step->segment_count; i++) {
        const struct segment *segment = &step_segments(step)[i];
        bool prefill = i >= step->decodes;
        require(segment->kind == (prefill ? SEGMENT_PREFILL : step->turns ? SEGMENT_VERIFY : SEGMENT_DECODE));
        require(0 <= segment->slot && segment->slot < script->executor.slots);
        require(segment->first_row == (prefill ? rows : i) && segment->rows > 0);
        require(prefill || segment->rows <= MAX(step->turns, 1));
        rows += prefill ? segment->rows : 0;
    }
    require(rows == step->rows);
}

static void apply_updates(struct script *script, const struct step *step)
{
    struct script_device *device = script->device;
    for (int i = 0; i < step->page_update_count; i++) {
        const struct page_update *update = &step_page_updates(step)[i];
        require(0 <= update->block && update->block < script->executor.blocks);
        require(update->index * PAGE_TOKENS < script->executor.context_len);
        device->slots[update->slot].pages[update->index] = update->block;
    }
    const struct history_update *updates = step_history_updates(step);
    for (int i = 0; i < step->history_update_count; i++)
        memset(device->slots[updates[i].slot].history, 0, sizeof device->slots->history);
    for (int i = 0; i < step->history_update_count; i++) {
        int32_t *entry = &device->slots[updates[i].slot].history[updates[i].token];
        require(*entry == 0);
        *entry = updates[i].value;
    }
}

static uint64_t *page_row(struct script *script, const struct slot *slot, int position)
{
    struct block *block = &script->device->blocks[slot->pages[position / PAGE_TOKENS]];
    block->last_step = script->enqueued;
    return &block->rows[position % PAGE_TOKENS];
}

/* The slot's next capture from `index` on, or the count of copies. */
static int next_capture(const struct step *step, int slot, int index)
{
    const struct snapshot_copy *copies = step_copies(step);
    while (index < step->copy_count && (copies[index].kind != COPY_CAPTURE || copies[index].slot != slot))
        index++;
    return index;
}

static void run_row(struct script *script, struct slot *slot, int32_t token)
{
    if (slot->cursor.length % PAGE_TOKENS == 0 && slot->cursor.length == slot->reached)
        script_fresh_block(script, slot->pages[slot->cursor.length / PAGE_TOKENS]);
    *context_at(slot, slot->cursor.length) = slot->context;
    context_add(&slot->context, token);
    *page_row(script, slot, slot->cursor.length++) = slot->context.state;
    *context_at(slot, slot->cursor.length) = slot->context;
    slot->reached = MAX(slot->reached, slot->cursor.length);
}

/* Picks up where the slot's last segment ended, reading the past back from the pages. */
static struct slot *open_slot(struct script *script, const struct segment *segment)
{
    struct slot *slot = &script->device->slots[segment->slot];
    require(slot->last_step < script->enqueued);
    if (segment->kind == SEGMENT_PREFILL && segment->position == 0) {
        require(slot->last_step <= script->collected);
        slot->context = (struct context){0};
        slot->cursor.length = slot->reached = 0;
        slot->has_drawn = false;
    }
    require(slot->has_drawn == (segment->kind != SEGMENT_PREFILL));
    int lost = segment->position - slot->cursor.length;
    require(0 <= lost && lost <= (segment->kind == SEGMENT_VERIFY ? MAX_DRAFTS : 0));
    require(segment->kind != SEGMENT_DECODE || segment->position - slot->cursor.folded <= LOG_FOLD);
    struct segment completed = *segment;
    completed.folded = slot->cursor.folded;
    slot->cursor.folded = segment_folded_after(&completed);
    require(slot->cursor.length + segment->rows - slot->cursor.folded <= LOG_RING);
    require(slot->cursor.length + segment->rows <= script->executor.context_len);
    slot->last_step = script->enqueued;
    slot->context.attention = 0;
    for (int position = 0; position < slot->cursor.length; position++)
        slot->context.attention += *page_row(script, slot, position);
    return slot;
}

/* The head knows the free draw, and spoils some on purpose. */
static int32_t draft_of(const struct script *script, const struct step *step, int index, const struct slot *slot,
                        const int32_t *history)
{
    int position = slot->cursor.length;
    if (step->guessed)
        return guess_at(&step_guesses(step)[index], position);
    int32_t token = context_draw(&slot->context, position, &step_segments(step)[index].sampling, history, NULL);
    bool spoilt = script->bad_drafts && noise_bits(slot->context.state, 0) % script->bad_drafts == 0;
    return spoilt ? (token + 1) % SCRIPT_VOCAB : token;
}

static void run_decode(struct script *script, struct pending_step *pending, int index)
{
    const struct step *step = pending->step;
    const struct segment *segment = &step_segments(step)[index];
    struct slot *slot = open_slot(script, segment);
    int32_t history[SCRIPT_VOCAB];
    memcpy(history, slot->history, sizeof history);
    for (int turn = 0; turn < segment->rows; turn++) {
        int32_t token = turn ? draft_of(script, step, index, slot, history) : slot->cursor.token;
        history[MAX(token, 0)] += turn > 0;
        pending->row_tokens[step_draw_index(step, index, turn)] = token;
        run_row(script, slot, token);
    }
}

static void run_rows(struct script *script, struct pending_step *pending)
{
    const struct step *step = pending->step;
    const struct prompt_query *queries = step_prompt_queries(step);
    long captures_before = script->copies[COPY_CAPTURE];
    int query = 0;
    for (int i = 0; i < step->decodes; i++)
        run_decode(script, pending, i);
    for (int i = step->decodes; i < step->segment_count; i++) {
        const struct segment *segment = &step_segments(step)[i];
        struct slot *slot = open_slot(script, segment);
        int capture = next_capture(step, segment->slot, 0);
        for (int row = segment->first_row; row < segment->first_row + segment->rows; row++) {
            run_row(script, slot, step_tokens(step)[row]);
            if (capture < step->copy_count && step_copies(step)[capture].position == slot->cursor.length) {
                script_write_snapshot(script, pending, capture, slot->context);
                capture = next_capture(step, segment->slot, capture + 1);
            }
            if (query < step->prompt_query_count && queries[query].row == row) {
                pending->prompt_scores[query] = context_score(&slot->context, queries[query].query.token);
                query++;
            }
        }
        require(capture == step->copy_count);
    }
    require(script->copies[COPY_CAPTURE] - captures_before <= step->limits.captures);
    require(query == step->prompt_query_count);
}

static void check_as_another_rank(const struct script *script, const struct step *step, enum step_half half)
{
    struct error err;
    struct step counts = {.limits = script->executor.limits};
    if (!step_take_counts(&counts, step, half, &err) || !step_check(script->device->checker, step, half, &err))
        broken_contract(err.message);
}

static void script_forward(struct executor *executor, const struct step *step)
{
    struct script *script = (struct script *)executor;
    check_as_another_rank(script, step, STEP_FORWARD);
    struct pending_step *pending = &script->device->pending[script->enqueued++ % STEPS_IN_FLIGHT];
    script->most_in_flight = MAX(script->most_in_flight, script->enqueued - script->collected);
    require(script->most_in_flight <= STEPS_IN_FLIGHT && !script->device->unfinished);
    check_layout(script, step);
    script->steps_by_turns[step->turns] += step->decodes > 0;

    script->device->unfinished = pending->step = step;
    pending->checksum = step_checksum(step);
    apply_updates(script, step);
    script_run_copies(script, pending);
    run_rows(script, pending);
}

/* NULL if the step has no rules. */
static const float *tilts_of(const struct step *step, int draw, float tilts[SCRIPT_VOCAB])
{
    if (!step_has_rules(step))
        return NULL;
    struct rulebook book = {step_rules(step), step_biases(step), step_mask(step, 0), step->limits.mask_words};
    struct draw_rule rule = book.rules[draw];
    require(rule.mask < step->mask_count && step->mask_count <= step_draw_count(step));
    require(rule.bias_count <= MAX_BIASES && rule.first_bias + rule.bias_count <= step->bias_count);
    for (int i = rule.first_bias + 1; i < rule.first_bias + rule.bias_count; i++)
        require(book.biases[i - 1].token < book.biases[i].token);
    for (int token = 0; token < SCRIPT_VOCAB; token++)
        tilts[token] = rule_apply(&book, rule, token, 0);
    return tilts;
}

static bool script_await_drafts(struct executor *executor, double deadline, const int32_t **tokens, struct error *err)
{
    (void)deadline, (void)err;
    struct script *script = (struct script *)executor;
    require(script->device->unfinished && script->device->unfinished->shows_drafts);
    script->shown_steps++;
    *tokens = script->device->pending[(script->enqueued - 1) % STEPS_IN_FLIGHT].row_tokens;
    return true;
}

/* After the slot's first `length` rows. The others are taken back, unless a later turn draws too. */
static void draw_at(struct script *script, struct pending_step *pending, const struct segment *segment, int length,
                    int draw)
{
    const struct sampling *sampling = &segment->sampling;
    struct slot *slot = &script->device->slots[segment->slot];
    require(length < script->executor.context_len);
    slot->cursor.length = length;
    slot->context = *context_at(slot, length);
    float tilts[SCRIPT_VOCAB];
    pending->tokens[draw] =
        context_draw(&slot->context, length, sampling, slot->history, tilts_of(pending->step, draw, tilts));
    slot->cursor.token = MAX(pending->tokens[draw], 0);
    slot->has_drawn = true;
    if (sampling_has_penalties(sampling))
        slot->history[slot->cursor.token]++;
    pending->scores[draw] = sampling->logprobs == NO_LOGPROBS ? (struct token_score){.logprob = NAN}
                                                              : context_score(&slot->context, pending->tokens[draw]);
}

static void draw_run(struct script *script, struct pending_step *pending, int index)
{
    const struct step *step = pending->step;
    const struct segment *segment = &step_segments(step)[index];
    const struct slot *slot = &script->device->slots[segment->slot];
    int turns = index < step->decodes ? segment->rows : 1, first_length = slot->cursor.length - turns + 1, run = 0;
    for (int32_t drawn = NO_TOKEN; run < turns; run++) {
        int draw = step_draw_index(step, index, run);
        if (run && (drawn == NO_TOKEN || drawn != pending->row_tokens[draw]))
            break;
        if (step_has_rules(step) && step_rules(step)[draw].mask == END_OF_RUN) {
            script->cut_runs++;
            break;
        }
        draw_at(script, pending, segment, first_length + run, draw);
        drawn = pending->tokens[draw];
    }
    pending->runs[index] = run;
}

static void script_finish(struct executor *executor, const struct step *step)
{
    struct script *script = (struct script *)executor;
    check_as_another_rank(script, step, STEP_FINISH);
    struct pending_step *pending = &script->device->pending[(script->enqueued - 1) % STEPS_IN_FLIGHT];
    require(script->device->unfinished == step);
    require(step_checksum(step) == pending->checksum);
    script->device->unfinished = NULL;
    script->ruled_steps += step_has_rules(step);
    for (int i = 0; i < step->draws; i++)
        draw_run(script, pending, i);
}

static bool script_collect(struct executor *executor, double deadline, struct step_result *result, struct error *err)
{
    struct script *script = (struct script *)executor;
    bool between_halves = script->device->unfinished != NULL;
    require(script->collected < script->enqueued - between_halves);
    script->waiting_steps += between_halves;
    script->last_deadline = deadline;
    if (script->on_collect)
        script->on_collect(script);
    if (script->collected + 1 == script->failing_step)
        return error_set(err, ERROR_DEVICE, "the scripted device broke");
    if (script->collected + 1 == script->hanging_step) {
        while (clock_now() <= deadline)
            usleep(1000);
        return error_set(err, ERROR_DEVICE, "the scripted step ran past its deadline");
    }

    const struct pending_step *pending = &script->device->pending[script->collected++ % STEPS_IN_FLIGHT];
    require(step_checksum(pending->step) == pending->checksum);
    *result = (struct step_result){pending->tokens, pending->scores, pending->prompt_scores, pending->faults, 0,
                                   pending->runs};
    step_checker_take_runs(script->device->checker, pending->runs);
    return true;
}

static struct script_device *device_new(const struct executor *executor)
{
    struct script_device *device = memory_new(1, sizeof *device);
    device->slots = memory_new(executor->slots, sizeof *device->slots);
    device->blocks = memory_new(executor->blocks, sizeof *device->blocks);
    device->host_blocks = memory_new(executor->host_blocks, sizeof *device->host_blocks);
    for (int i = 0; i < executor->slots; i++)
        device->slots[i].pages = memory_new(executor->blocks, sizeof(int32_t));
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        device->pending[i] = (struct pending_step){
            .row_tokens = memory_new(step_most_draws(&executor->limits), sizeof(int32_t)),
            .tokens = memory_new(step_most_draws(&executor->limits), sizeof(int32_t)),
            .runs = memory_new(executor->limits.segments, sizeof(int32_t)),
            .scores = memory_new(step_most_draws(&executor->limits), sizeof(struct token_score)),
            .prompt_scores = memory_new(executor->limits.rows, sizeof(struct token_score)),
            .faults = memory_new(step_most_copies(&executor->limits), sizeof(int32_t)),
        };
    return device;
}

static int or_default(int value, int fallback)
{
    return value ? value : fallback;
}

struct script *script_new(struct script_options options)
{
    int slots = or_default(options.slots, 8);
    int blocks = or_default(options.blocks, 256);
    struct script *script = memory_new(1, sizeof *script);
    script->executor = (struct executor){
        .limits = {.segments = slots,
                   .rows = or_default(options.rows, 128),
                   .drafts = options.speculation.drafts,
                   .turn_draws = or_default(options.turn_draws, slots * options.speculation.drafts),
                   .page_updates = or_default(options.page_updates, blocks),
                   .history_updates = or_default(options.history_updates, slots * SCRIPT_VOCAB),
                   .snapshot_blocks = options.snapshot_blocks,
                   .captures = or_default(options.captures, 4 * slots),
                   .transfers = blocks,
                   .mask_words = mask_words(SCRIPT_VOCAB)},
        .slots = slots,
        .blocks = blocks,
        .host_blocks = options.host_blocks,
        .context_len = blocks * PAGE_TOKENS,
        .vocab_size = SCRIPT_VOCAB,
        .attention_parity = options.attention_parity > 0 ? options.attention_parity : 1e9,
        .synchronous = options.synchronous,
        .speculation = options.speculation,
        .costs = {.weights = 1, .row = 1.0 / 220, .stream = 1.0 / 300, .token = 2e-6, .draft_share = 0.065},
        .forward = script_forward,
        .finish = script_finish,
        .await_drafts = script_await_drafts,
        .collect = script_collect,
        .poll_transfers = script_poll_transfers,
    };
    script->transfer_polls = options.transfer_polls;
    script->bad_drafts = options.bad_drafts;
    script->device = device_new(&script->executor);
    script->device->checker = step_checker_new(&script->executor);
    return script;
}

void script_corrupt(struct script *script, int slot)
{
    script->device->slots[slot].context.bad = true;
}

void script_free(struct script *script)
{
    struct script_device *device = script->device;
    free(device->checker);
    for (int i = 0; i < script->executor.slots; i++)
        free(device->slots[i].pages);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        free(device->pending[i].row_tokens);
        free(device->pending[i].tokens);
        free(device->pending[i].runs);
        free(device->pending[i].scores);
        free(device->pending[i].prompt_scores);
        free(device->pending[i].faults);
    }
    free(device->slots);
    free(device->blocks);
    free(device->host_blocks);
    free(device->transfers);
    free(device);
    free(script);
}

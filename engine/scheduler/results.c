/* Taking in a step's result: tokens are confirmed and become events, and requests end. Whatever the step computed for a
 * request that has already ended is dropped. */
#include "engine/scheduler/internal.h"

#include <inttypes.h>
#include <math.h>
#include <sys/param.h>

#include "engine/base/log.h"

static void end_with_bad_logits(struct scheduler *scheduler, struct sequence *sequence, int position)
{
    struct error cause;
    error_format(&cause, ERROR_DEVICE, "the model gave a logit that is not finite for position %d", position);
    log_error("request %" PRIu64 ": %s", sequence->id, cause.message);
    scheduler_end(scheduler, sequence, END_ERROR, &cause);
}

/* `score` may be NULL. */
static void send_token(struct scheduler *scheduler, struct engine_event event, const struct token_score *score,
                       int top_count)
{
    if (!score) {
        event_list_add(scheduler->events, &event);
        return;
    }
    struct engine_logprobs logprobs = {.logprob = score->logprob, .rank = score->rank, .top_count = top_count};
    for (int i = 0; i < top_count; i++) {
        logprobs.top_tokens[i] = score->top_tokens[i];
        logprobs.top_logprobs[i] = score->top_logprobs[i];
    }
    event.logprobs = &logprobs;
    event_list_add(scheduler->events, &event);
}

static void take_prompt_score(struct scheduler *scheduler, struct sequence *sequence, int position,
                              const struct token_score *score)
{
    if (sequence->phase == PHASE_ENDED)
        return;
    if (isnan(score->logprob)) {
        end_with_bad_logits(scheduler, sequence, position);
        return;
    }
    struct engine_event event = {.kind = EVENT_PROMPT_TOKEN, .id = sequence->id, .token = sequence->tokens[position]};
    send_token(scheduler, event, score, sequence->prompt_logprobs);
}

static void take_prompt_scores(struct scheduler *scheduler, const struct flight *flight,
                               const struct step_result *result)
{
    const struct segment *segments = step_segments(flight->step);
    const struct prompt_query *queries = step_prompt_queries(flight->step);
    int owner = 0;
    for (int i = 0; i < flight->step->prompt_query_count; i++) {
        while (queries[i].row >= segments[owner].first_row + segments[owner].rows)
            owner++;
        int position = segments[owner].position + queries[i].row - segments[owner].first_row + 1;
        take_prompt_score(scheduler, flight->sequences[owner], position, &result->prompt_scores[i]);
    }
}

static void count_prompt_tokens(struct scheduler *scheduler, struct sequence *sequence, int computed)
{
    int fresh = MAX(0, MIN(computed, sequence->prompt_len) - sequence->prompt_counted);
    sequence->prompt_counted += fresh;
    scheduler->stats.prompt_tokens += fresh;
}

static void take_draw(struct scheduler *scheduler, struct sequence *sequence, const struct step_result *result,
                      int index)
{
    int32_t token = result->tokens[index];
    int top_count = sequence->sampling.logprobs;
    const struct token_score *score = top_count == NO_LOGPROBS ? NULL : &result->scores[index];
    if (token == NO_TOKEN || (score && isnan(score->logprob))) {
        end_with_bad_logits(scheduler, sequence, sequence->confirmed);
        return;
    }

    sequence_append(sequence, token);
    scheduler->stats.generated_tokens++;
    struct engine_event event = {.kind = EVENT_TOKEN, .id = sequence->id, .token = token};
    send_token(scheduler, event, score, top_count);
    if (sequence_stops_at(sequence, token))
        scheduler_end(scheduler, sequence, END_STOP, NULL);
    else if (sequence->confirmed == sequence->max_len)
        scheduler_end(scheduler, sequence, END_LENGTH, NULL);
}

void scheduler_complete(struct scheduler *scheduler, const struct step_result *result)
{
    const struct flight *flight = &scheduler->flights[scheduler->stats.steps % STEPS_IN_FLIGHT];
    const struct segment *segments = step_segments(flight->step);
    take_prompt_scores(scheduler, flight, result);
    for (int i = 0; i < flight->step->segment_count; i++) {
        struct sequence *sequence = flight->sequences[i];
        if (sequence->phase == PHASE_ENDED)
            continue;
        int computed = segments[i].position + segments[i].rows;
        count_prompt_tokens(scheduler, sequence, computed);
        if (i < flight->step->draws)
            take_draw(scheduler, sequence, result, i);
        else if (computed == sequence->max_len) /* it only scores its prompt */
            scheduler_end(scheduler, sequence, END_LENGTH, NULL);
    }
    scheduler_retire_step(scheduler);
}

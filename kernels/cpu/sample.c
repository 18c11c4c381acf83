/* Draws each segment's next token, as struct sampling defines it. A thread takes one segment, and narrows a list of
 * candidates that stays in the order of their ids. */
#include <omp.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/format.h"

enum { RANK_BITS = 32, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

struct pool {
    struct candidate *candidates;
    int count;
    struct candidate best;
};

/* False if a logit is not finite, or no token is left. `history` is NULL without penalties. */
static bool gather(struct pool *pool, const struct sample_args *args, int row, const int32_t *history)
{
    const struct rulebook *book = &args->rulebook;
    const float *logits = args->logits + (size_t)row * args->stride;
    pool->best.logit = -INFINITY;
    for (int token = 0; token < args->batch->vocab_size; token++) {
        if (!isfinite(logits[token]))
            return false;
        float logit = book->rules ? rule_apply(book, book->rules[row], token, logits[token]) : logits[token];
        if (logit == -INFINITY)
            continue;
        if (history)
            logit = sampling_penalise(&args->batch->segments[row].sampling, logit, history[token]);
        struct candidate candidate = {.token = token, .logit = logit, .weight = 1};
        pool->candidates[pool->count++] = candidate;
        if (logit > pool->best.logit)
            pool->best = candidate;
    }
    return pool->count > 0;
}

/* Unsigned numbers in the order of the logits. Adding zero makes the two zeros one. */
static uint32_t rank_of(float logit)
{
    const uint32_t sign = 1U << (RANK_BITS - 1);
    uint32_t bits = float_to_bits(logit + 0.0F);
    return bits & sign ? ~bits : bits | sign;
}

static void keep_from(struct pool *pool, uint32_t lowest_rank)
{
    int kept = 0;
    for (int i = 0; i < pool->count; i++)
        if (rank_of(pool->candidates[i].logit) >= lowest_rank)
            pool->candidates[kept++] = pool->candidates[i];
    pool->count = kept;
}

/* Keeps a candidate if the larger ones weigh less than `limit`. The cut is found a digit at a time, with no sort. */
static void keep_heaviest(struct pool *pool, double limit)
{
    uint32_t cut = 0, settled = 0;
    double above = 0;
    for (int shift = RANK_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double weights[DIGITS] = {0};
        for (int i = 0; i < pool->count; i++) {
            uint32_t rank = rank_of(pool->candidates[i].logit);
            if ((rank & settled) == cut)
                weights[(rank >> shift) % DIGITS] += pool->candidates[i].weight;
        }
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && (weights[digit] == 0 || above + weights[digit] < limit); digit--)
            above += weights[digit];
        cut |= digit << shift;
        settled |= (DIGITS - 1U) << shift;
    }
    keep_from(pool, cut);
}

/* Returns the total weight. */
static double weigh_by_probability(struct pool *pool, float temperature)
{
    double total = 0;
    for (int i = 0; i < pool->count; i++) {
        pool->candidates[i].weight = expf((pool->candidates[i].logit - pool->best.logit) / temperature);
        total += pool->candidates[i].weight;
    }
    return total;
}

static void filter(struct pool *pool, const struct sampling *sampling)
{
    if (sampling->min_p > 0)
        keep_from(pool, rank_of(pool->best.logit + sampling->temperature * logf(sampling->min_p)));
    if (sampling->top_k > 0 && sampling->top_k < pool->count)
        keep_heaviest(pool, sampling->top_k);
    if (sampling->top_p < 1)
        keep_heaviest(pool, sampling->top_p * weigh_by_probability(pool, sampling->temperature));
}

static int32_t race(const struct pool *pool, const struct sampling *sampling, int32_t position)
{
    int32_t winner = pool->best.token;
    float lead = -INFINITY;
    for (int i = 0; i < pool->count; i++) {
        const struct candidate *candidate = &pool->candidates[i];
        float score = (candidate->logit - pool->best.logit) / sampling->temperature +
                      noise_gumbel(sampling->seed, position, candidate->token);
        if (score > lead) {
            lead = score;
            winner = candidate->token;
        }
    }
    return winner;
}

static int32_t draw(struct pool *pool, const struct sample_args *args, int row, const int32_t *history)
{
    const struct segment *segment = &args->batch->segments[row];
    const struct sampling *sampling = &segment->sampling;
    if (!gather(pool, args, row, history))
        return NO_TOKEN;
    if (sampling->temperature == 0)
        return pool->best.token;
    filter(pool, sampling);
    return race(pool, sampling, segment->position + segment->rows);
}

static int32_t draw_and_advance(const struct device *device, const struct sample_args *args, int row)
{
    const struct batch *batch = args->batch;
    const struct segment *segment = &batch->segments[row];
    size_t vocab_size = batch->vocab_size;
    int32_t *history = sampling_has_penalties(&segment->sampling) ? batch->history + segment->slot * vocab_size : NULL;
    struct pool pool = {.candidates = device->candidates + omp_get_thread_num() * vocab_size};
    int32_t token = draw(&pool, args, row, history);
    if (history && token != NO_TOKEN)
        history[token]++;
    batch->cursors[segment->slot] = (struct cursor){
        .length = segment->position + segment->rows,
        .folded = segment_folded_after(segment),
        .token = token == NO_TOKEN ? 0 : token,
    };
    return token;
}

static int threads_for(const struct device *device, const struct sample_args *args)
{
    return cpu_threads_for(device, (size_t)args->batch->draws * args->batch->vocab_size);
}

void cpu_sample(struct device *device, const struct sample_args *args)
{
    const struct batch *batch = args->batch;
    if (batch->vocab_size > device->vocab_size) {
        cpu_fail(device, "a vocabulary of %d is beyond the reserved workload", batch->vocab_size);
        return;
    }
#pragma omp parallel for schedule(dynamic) num_threads(threads_for(device, args))
    for (int i = 0; i < batch->draws; i++) {
        const struct segment *segment = &batch->segments[i];
        int32_t token = segment->slot == NO_SLOT ? NO_TOKEN : draw_and_advance(device, args, i);
        int32_t logprobs = segment->sampling.logprobs;
        args->tokens[i] = token;
        args->queries[i] = (struct score_query){logprobs == NO_LOGPROBS ? NO_TOKEN : token, logprobs};
    }
}

#include "test/unit/support/scripted_model.h"

#include "kernels/ops.h"

/* The logits fall from the favourite's on, round the vocabulary. */
static int32_t tilted_draw(int32_t favourite, const float *tilts)
{
    int32_t winner = NO_TOKEN;
    float lead = -INFINITY;
    for (int distance = 0; distance < SCRIPT_BAD_TOKEN; distance++) {
        int32_t token = (favourite + distance) % SCRIPT_BAD_TOKEN;
        float logit = tilts[token] - (float)distance / 8;
        winner = logit > lead ? token : winner;
        lead = fmaxf(lead, logit);
    }
    return winner;
}

int32_t context_draw(const struct context *context, int position, const struct sampling *sampling,
                     const int32_t *history, const float *tilts)
{
    uint64_t hash = noise_bits(context->state ^ noise_bits(sampling->seed, position), context->attention);
    if (sampling_has_penalties(sampling))
        for (int token = 0; token < SCRIPT_VOCAB; token++)
            hash = noise_bits(hash, history[token]);
    int32_t favourite = (int32_t)(hash % SCRIPT_BAD_TOKEN);
    return context->bad ? NO_TOKEN : tilts ? tilted_draw(favourite, tilts) : favourite;
}

struct token_score context_score(const struct context *context, int32_t token)
{
    uint64_t hash = noise_bits(context->state ^ noise_mix(context->attention), token);
    struct token_score score = {
        .logprob = context->bad ? NAN : -noise_uniform(hash, 0),
        .rank = 1 + (int32_t)(hash % SCRIPT_VOCAB),
    };
    for (int i = 0; i < MAX_TOP_LOGPROBS; i++) {
        score.top_tokens[i] = (int32_t)((hash + i) % SCRIPT_VOCAB);
        score.top_logprobs[i] = score.logprob - (float)i;
    }
    return score;
}

static struct context context_of(const int32_t *tokens, int length)
{
    struct context context = {0};
    for (int i = 0; i < length; i++)
        context_add(&context, tokens[i]);
    return context;
}

int32_t script_expected_draw(const int32_t *tokens, int prompt_len, int length, const struct sampling *sampling,
                             const float *tilts)
{
    int32_t history[SCRIPT_VOCAB] = {0};
    for (int i = 0; i < length; i++)
        history[tokens[i]] = i < prompt_len ? HISTORY_IN_PROMPT : history[tokens[i]] + 1;
    struct context context = context_of(tokens, length);
    return context_draw(&context, length, sampling, history, tilts);
}

struct token_score script_expected_score(const int32_t *tokens, int length, int32_t token)
{
    struct context context = context_of(tokens, length);
    return context_score(&context, token);
}

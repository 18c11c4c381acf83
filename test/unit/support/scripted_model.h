/* What the scripted executor has in place of a model: its draws and scores are hashes of the prefix. */
#pragma once

#include "engine/model/executor.h"
#include "kernels/noise.h"

enum {
    SCRIPT_VOCAB = 97,
    SCRIPT_BAD_TOKEN = SCRIPT_VOCAB - 1, /* never drawn; the logits are NaN from its row on */
};

/* All that the model knows of a prefix. */
struct context {
    uint64_t state;     /* as a recurrent state: a hash of the tokens in order */
    uint64_t attention; /* as attention: a sum over every row's entry in the pages */
    bool bad;
};

static inline void context_add(struct context *context, int32_t token)
{
    context->state = noise_bits(context->state, token);
    context->attention += context->state;
    context->bad |= token == SCRIPT_BAD_TOKEN;
}

int32_t context_draw(const struct context *context, int position, const struct sampling *sampling,
                     const int32_t *history, const float *tilts);
struct token_score context_score(const struct context *context, int32_t token);

/* What the executor answers, worked out from the tokens alone. `tilts` are added to the logits, unless it is NULL. */
int32_t script_expected_draw(const int32_t *tokens, int prompt_len, int length, const struct sampling *sampling,
                             const float *tilts);
/* Of `token` after the first `length` of `tokens`. */
struct token_score script_expected_score(const int32_t *tokens, int length, int32_t token);

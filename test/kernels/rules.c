#include "test/kernels/rules.h"

#include <stdlib.h>

#include "engine/base/memory.h"

enum { FEW = 7, NARROW_TOKENS = 300, DENSE_GAP = 20, BAN_ONE_IN = 3 };

/* One row's rule, in the making. */
struct maker {
    enum rule_kind kind;
    const float *logits;
    int vocab_size;
    uint64_t seed;
    float best;
};

static bool is_one_of(const struct maker *maker, int count, int token)
{
    return noise_bits(maker->seed, token) % maker->vocab_size < (uint64_t)count;
}

static bool has_mask(enum rule_kind kind)
{
    return kind >= RULE_FORCED;
}

static bool allows(const struct maker *maker, int token)
{
    int chosen = (int)(maker->seed % maker->vocab_size);
    switch (maker->kind) {
    case RULE_FORCED:
        return token == chosen;
    case RULE_FORCED_LAST:
        return token == maker->vocab_size - 1;
    case RULE_SPARSE_MASK:
        return token == chosen || is_one_of(maker, FEW, token);
    case RULE_NARROW_MASK:
        return token >= chosen && token < chosen + NARROW_TOKENS;
    case RULE_DENSE_MASK:
    case RULE_MASK_AND_BANS:
        return token >= maker->vocab_size || noise_bits(maker->seed, token) % DENSE_GAP;
    case RULE_MASK_AND_BIASES:
        return noise_bits(~maker->seed, token) % 2;
    default:
        return false;
    }
}

/* 0 for none. */
static float bias_of(const struct maker *maker, int token)
{
    float tilt = 24 * noise_uniform(maker->seed + 1, token) - 12;
    switch (maker->kind) {
    case RULE_FEW_BIASES:
        return token == 0 || token == maker->vocab_size - 1 || is_one_of(maker, FEW, token) ? tilt : 0;
    case RULE_MANY_BIASES:
    case RULE_MASK_AND_BIASES:
        return !is_one_of(maker, 2 * MAX_BIASES, token) ? 0 : token % BAN_ONE_IN ? tilt : -INFINITY;
    case RULE_BAN_THE_BEST:
    case RULE_MASK_AND_BANS:
        return maker->logits[token] > maker->best - 0.5F && token > 0 ? -INFINITY : 0;
    case RULE_HUGE_BIASES:
        return is_one_of(maker, FEW, token) ? copysignf(FLT_MAX, tilt) : 0;
    default:
        return 0;
    }
}

static void fill_mask(const struct maker *maker, uint32_t *mask)
{
    for (int token = 0; token < mask_words(maker->vocab_size) * MASK_WORD_BITS; token++)
        mask[token / MASK_WORD_BITS] |= (uint32_t)allows(maker, token) << token % MASK_WORD_BITS;
}

static int fill_biases(struct maker *maker, struct bias *biases)
{
    for (int token = 0; token < maker->vocab_size; token++)
        maker->best = fmaxf(maker->best, maker->logits[token]);
    int count = 0;
    for (int token = 0; token < maker->vocab_size && count < MAX_BIASES; token++) {
        float bias = bias_of(maker, token);
        if (bias != 0)
            biases[count++] = (struct bias){token, bias};
    }
    return count;
}

struct rulebook rules_new(struct stage *stage, const enum rule_kind *kinds, const float *logits, int rows,
                          int vocab_size)
{
    size_t words = mask_words(vocab_size);
    struct draw_rule rules[STAGE_MAX_SEGMENTS];
    struct bias *biases = memory_new((size_t)rows * MAX_BIASES, sizeof *biases);
    uint32_t *masks = memory_new(rows * words, sizeof *masks);
    int mask_count = 0, bias_count = 0;
    for (int row = 0; row < rows; row++) {
        const float *own = logits + (size_t)row * vocab_size;
        struct maker maker = {kinds[row], own, vocab_size, noise_bits(kinds[0], row), -INFINITY};
        rules[row] = (struct draw_rule){NO_MASK, bias_count, fill_biases(&maker, biases + bias_count)};
        bias_count += rules[row].bias_count;
        if (has_mask(maker.kind)) {
            rules[row].mask = mask_count++;
            fill_mask(&maker, masks + rules[row].mask * words);
        }
    }
    struct rulebook book = {
        .rules = stage_copy(stage, rules, rows * sizeof *rules),
        .biases = bias_count ? stage_copy(stage, biases, bias_count * sizeof *biases) : NULL,
        .masks = mask_count ? stage_copy(stage, masks, mask_count * words * sizeof *masks) : NULL,
        .mask_words = (int)words,
    };
    free(biases);
    free(masks);
    return book;
}

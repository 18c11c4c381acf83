/* A matcher is its machine and the states after its latest tokens, so taking a token back is moving an index. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/mask.h"

enum { HISTORY = GRAMMAR_MAX_ROLLBACK + 1 };

struct grammar_matcher {
    struct grammar *grammar;
    struct words stop_tokens;
    struct machine machine;
    struct mask_cache cache;
    uint64_t *allowed, *scratch;
    machine_state history[HISTORY]; /* a ring, by the count of accepted tokens */
    size_t accepted;
};

struct grammar_matcher *grammar_matcher_new(struct grammar *grammar, const int32_t *stop_tokens, int stop_token_count)
{
    struct grammar_matcher *matcher = memory_new(1, sizeof *matcher);
    matcher->grammar = grammar_retain(grammar);
    words_extend(&matcher->stop_tokens, stop_tokens, (size_t)stop_token_count);
    machine_init(&matcher->machine, grammar);
    machine_begin(&matcher->machine);
    matcher->history[0] = machine_start(&matcher->machine);
    return matcher;
}

void grammar_matcher_free(struct grammar_matcher *matcher)
{
    if (!matcher)
        return;
    mask_cache_free(&matcher->cache);
    machine_free(&matcher->machine);
    grammar_release(matcher->grammar);
    free(matcher->stop_tokens.items);
    free(matcher->allowed);
    free(matcher->scratch);
    free(matcher);
}

static machine_state current(const struct grammar_matcher *matcher)
{
    return matcher->history[matcher->accepted % HISTORY];
}

static void begin(struct grammar_matcher *matcher)
{
    if (machine_compact(&matcher->machine, matcher->history, HISTORY))
        mask_cache_free(&matcher->cache);
    machine_begin(&matcher->machine);
}

/* The current state is dead only if finding the first one took too long. */
static bool check_work(const struct grammar_matcher *matcher, struct error *err)
{
    if (!matcher->machine.exhausted && current(matcher) != MACHINE_DEAD)
        return true;
    return error_set(err, ERROR_INVALID,
                     "the schema keeps too many alternatives open at once: one token took more than %d steps",
                     MACHINE_MAX_STEPS);
}

static bool may_end(const struct grammar_matcher *matcher)
{
    size_t count;
    const struct thread *threads = machine_threads(&matcher->machine, current(matcher), &count);
    return count && threads[0].part == PART_END;
}

bool grammar_matcher_is_finished(const struct grammar_matcher *matcher)
{
    size_t count;
    machine_threads(&matcher->machine, current(matcher), &count);
    return count == 1 && may_end(matcher);
}

static void allow(uint32_t *mask, size_t words, int32_t token)
{
    if (token >= 0 && (size_t)token / 32 < words)
        mask[token / 32] |= 1U << (token % 32);
}

bool grammar_matcher_fill_mask(struct grammar_matcher *matcher, uint32_t *mask, size_t words, struct error *err)
{
    const struct grammar *grammar = matcher->grammar;
    if (!matcher->allowed) {
        matcher->allowed = memory_new(grammar->vocabulary->words, sizeof *matcher->allowed);
        matcher->scratch = memory_new(grammar->vocabulary->words, sizeof *matcher->scratch);
    }
    begin(matcher);
    mask_find(&matcher->cache, &matcher->machine, current(matcher), matcher->allowed, matcher->scratch);
    /* Hosts are little-endian, so the two widths of word agree. */
    size_t copied = words < 2 * grammar->vocabulary->words ? words : 2 * grammar->vocabulary->words;
    memcpy(mask, matcher->allowed, copied * sizeof *mask);
    memset(mask + copied, 0, (words - copied) * sizeof *mask);

    size_t count;
    const struct thread *threads = machine_threads(&matcher->machine, current(matcher), &count);
    for (const struct thread *thread = threads; thread < threads + count; thread++)
        if (grammar->parts[thread->part].kind == PART_TOKEN)
            allow(mask, words, grammar->parts[thread->part].a);
    for (size_t i = 0; may_end(matcher) && i < matcher->stop_tokens.count; i++)
        allow(mask, words, matcher->stop_tokens.items[i]);
    return check_work(matcher, err);
}

static machine_state state_after(struct grammar_matcher *matcher, int32_t token)
{
    const struct grammar_vocabulary *vocabulary = matcher->grammar->vocabulary;
    machine_state state = current(matcher);
    if (token < 0 || token >= vocabulary->size || !token_set_has(vocabulary->text, (uint32_t)token))
        return machine_after_token(&matcher->machine, state, token);
    size_t length;
    const char *bytes = tokenizer_bytes(vocabulary->tokenizer, token, &length);
    for (size_t i = 0; i < length; i++)
        state = machine_next(&matcher->machine, state, (uint8_t)bytes[i]);
    return state;
}

bool grammar_matcher_accept(struct grammar_matcher *matcher, int32_t token, struct error *err)
{
    begin(matcher);
    machine_state next = state_after(matcher, token);
    if (!check_work(matcher, err))
        return false;
    if (next == MACHINE_DEAD && may_end(matcher) && words_contain(&matcher->stop_tokens, token))
        next = current(matcher);
    if (next == MACHINE_DEAD)
        return error_set(err, ERROR_INVALID, "the grammar does not allow token %d here", token);
    matcher->history[++matcher->accepted % HISTORY] = next;
    return true;
}

void grammar_matcher_rollback(struct grammar_matcher *matcher, int count)
{
    matcher->accepted -= (size_t)count;
}

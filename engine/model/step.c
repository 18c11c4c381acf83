/* The layout of a step: its arrays follow the struct, each as long as its limit. One thread at a time. */
#include "engine/model/step.h"

#include <sys/param.h>

#include "engine/base/memory.h"

enum step_array {
    SEGMENTS,
    TOKENS,
    PAGE_UPDATES,
    HISTORY_UPDATES,
    PROMPT_QUERIES,
    COPIES,
    SNAPSHOT_BLOCKS,
    TRANSFERS,
    RULES,
    BIASES,
    MASKS,
    STEP_ARRAYS
};

int step_most_copies(const struct step_limits *limits)
{
    return limits->snapshot_blocks ? 2 * limits->segments + limits->captures : 0;
}

static size_t array_offset(const struct step_limits *limits, enum step_array array)
{
    const size_t bytes[STEP_ARRAYS] = {
        [SEGMENTS] = (size_t)limits->segments * sizeof(struct segment),
        [TOKENS] = (size_t)limits->rows * sizeof(int32_t),
        [PAGE_UPDATES] = (size_t)limits->page_updates * sizeof(struct page_update),
        [HISTORY_UPDATES] = (size_t)limits->history_updates * sizeof(struct history_update),
        [PROMPT_QUERIES] = (size_t)limits->rows * sizeof(struct prompt_query),
        [COPIES] = (size_t)step_most_copies(limits) * sizeof(struct snapshot_copy),
        [SNAPSHOT_BLOCKS] = (size_t)step_most_copies(limits) * limits->snapshot_blocks * sizeof(int32_t),
        [TRANSFERS] = (size_t)limits->transfers * sizeof(struct block_transfer),
        [RULES] = (size_t)limits->segments * sizeof(struct draw_rule),
        [BIASES] = (size_t)limits->segments * MAX_BIASES * sizeof(struct bias),
        [MASKS] = (size_t)limits->segments * limits->mask_words * sizeof(uint32_t),
    };
    size_t offset = roundup(sizeof(struct step), _Alignof(struct segment));
    for (enum step_array earlier = SEGMENTS; earlier < array; earlier++)
        offset += bytes[earlier];
    return offset;
}

static void *array_start(const struct step *step, enum step_array array)
{
    return (char *)step + array_offset(&step->limits, array);
}

struct step *step_new(const struct step_limits *limits)
{
    struct step *step = memory_new(1, array_offset(limits, STEP_ARRAYS));
    step->limits = *limits;
    return step;
}

void step_clear(struct step *step)
{
    *step = (struct step){.limits = step->limits};
}

struct segment *step_segments(const struct step *step)
{
    return array_start(step, SEGMENTS);
}

int32_t *step_tokens(const struct step *step)
{
    return array_start(step, TOKENS);
}

struct page_update *step_page_updates(const struct step *step)
{
    return array_start(step, PAGE_UPDATES);
}

struct history_update *step_history_updates(const struct step *step)
{
    return array_start(step, HISTORY_UPDATES);
}

struct prompt_query *step_prompt_queries(const struct step *step)
{
    return array_start(step, PROMPT_QUERIES);
}

struct snapshot_copy *step_copies(const struct step *step)
{
    return array_start(step, COPIES);
}

int32_t *step_snapshot_blocks(const struct step *step, int copy)
{
    return (int32_t *)array_start(step, SNAPSHOT_BLOCKS) + (size_t)copy * step->limits.snapshot_blocks;
}

struct block_transfer *step_transfers(const struct step *step)
{
    return array_start(step, TRANSFERS);
}

struct draw_rule *step_rules(const struct step *step)
{
    return array_start(step, RULES);
}

struct bias *step_biases(const struct step *step)
{
    return array_start(step, BIASES);
}

uint32_t *step_mask(const struct step *step, int mask)
{
    return (uint32_t *)array_start(step, MASKS) + (size_t)mask * step->limits.mask_words;
}

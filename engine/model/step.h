/* A step: all that the scheduler asks of the model, and what the model answers.
 *
 * A step is one flat allocation with no pointers. Its arrays sit at offsets fixed by its limits. */
#pragma once

#include <stddef.h>

#include "kernels/batch.h"

/* The most that one step may hold. */
struct step_limits {
    int segments;
    int rows;
    int page_updates;
    int history_updates; /* at least the vocabulary or the context, whichever is smaller: one sequence always fits */
};

/* Asks how likely `query.token` is to follow a prefill row. */
struct prompt_query {
    int32_t row;
    struct score_query query;
};

struct step {
    struct step_limits limits;
    int32_t decodes; /* the first segments; the model adds any padding itself */
    int32_t draws;   /* the first segments, decodes included */
    int32_t segment_count, rows;
    int32_t page_update_count, history_update_count, prompt_query_count;
};

/* Empty. Release it with free(). */
struct step *step_new(const struct step_limits *limits);
void step_clear(struct step *step);

/* The scheduler fills a segment's kind, slot, first_row, rows, position and sampling. The model cuts the tiles. */
struct segment *step_segments(const struct step *step);
/* [rows]; a decode's token is already on the device. */
int32_t *step_tokens(const struct step *step);
struct page_update *step_page_updates(const struct step *step);
struct history_update *step_history_updates(const struct step *step);
/* Room for one a row. */
struct prompt_query *step_prompt_queries(const struct step *step);

struct step_result {
    const int32_t *tokens;                   /* [draws]; NO_TOKEN where a logit was not finite */
    const struct token_score *scores;        /* [draws], where the segment asked */
    const struct token_score *prompt_scores; /* [prompt_query_count] */
};

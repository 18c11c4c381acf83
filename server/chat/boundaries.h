/* Where a later prompt may part from this one, read from the turn markers among its tokens. Any thread.
 *
 * The family's templates rewrite the past in two ways. An assistant turn may come back without its think block, so the
 * next prompt is only sure to share the header. And a new user query may strip the reasoning from every turn since the
 * previous one. */
#pragma once

#include "engine/tokenizer/tokenizer.h"

enum turn_kind { TURN_SYSTEM, TURN_TOOL_RESULT, TURN_QUERY, TURN_ASSISTANT, TURN_KINDS };

/* The tokens that each kind of turn starts with. */
struct turn_markers {
    int32_t start; /* the first of each; -1 if the tokenizer has none */
    struct token_list headers[TURN_KINDS];
};

bool turn_markers_open(struct turn_markers *markers, const struct tokenizer *tokenizer, struct error *err);
void turn_markers_close(struct turn_markers *markers);

enum { MAX_BOUNDARIES = 4 };

/* In ascending order, those that the prompt has of: the end of the system text and tools, the start of the latest
 * query, the end of the assistant header after it, and the end of the last assistant header. Returns how many. */
int boundaries_find(const struct turn_markers *markers, const struct token_list *prompt,
                    int boundaries[MAX_BOUNDARIES]);

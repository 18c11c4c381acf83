/* Puts a generation request into the engine's terms. Any thread. */
#pragma once

#include "server/api/generation.h"
#include "server/api/served_model.h"

bool submission_is_stop_token(const struct served_model *model, const struct generation_request *request,
                              int32_t token);

/* Every choice of every prompt, with ids from `first_id` on. */
bool submit_choices(const struct served_model *model, const struct generation_request *request, uint64_t first_id,
                    struct error *err);
/* The rest of a choice that has said `reasoning` so far: the reasoning's closing, and then whatever follows. */
bool submit_answer(const struct served_model *model, const struct generation_request *request, int choice,
                   const struct token_list *reasoning, uint64_t id, struct error *err);

/* What narrows or tilts one sequence's draws: see struct engine_steering. It follows the confirmed output alone, so
 * neither a preemption nor a cache hit concerns it. The submitting thread makes it; after that, the engine thread only.
 */
#pragma once

#include "engine/engine.h"
#include "engine/model/step.h"

struct steering;

bool steering_check(const struct engine_request *request, int vocab_size, struct error *err);
/* Of a checked request. NULL if its draws are free. */
struct steering *steering_new(const struct engine_request *request, int vocab_size);
/* Takes NULL. */
void steering_free(struct steering *steering);

/* Whether the rule for output token `index` depends on one that steering_accept() has not had yet. */
bool steering_lags(const struct steering *steering, int index);
/* Sets the rule for output token `index`, and adds its mask and biases to the step. Fails if it leaves no token. */
bool steering_add_rule(struct steering *steering, int index, struct step *step, struct draw_rule *rule,
                       struct error *err);
/* Takes the next output token, which is not a stop token. */
bool steering_accept(struct steering *steering, int32_t token, struct error *err);
/* Whether the grammar has ended, and there is no stop token to say so. */
bool steering_is_over(const struct steering *steering);

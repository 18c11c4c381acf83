/* What struct engine_steering promises, worked out naively from a request and its output so far. It knows one grammar
 * by heart. The test's thread. */
#pragma once

#include "engine/engine.h"
#include "test/unit/support/scripted_executor.h"

/* The test model's tokenizer starts with the printable ASCII characters. */
#define CHARACTER_TOKEN(character) ((character) - '!')

enum { ORACLE_MOST_LETTERS = 6 };

/* \[[abc]{0,6}\]!? It lasts as long as the process. */
struct grammar *oracle_grammar(void);

/* What is added to each logit of the next draw. */
void oracle_tilts(const struct engine_request *request, const int32_t *output, int length, float tilts[SCRIPT_VOCAB]);
/* Whether the output must end, with no stop token. */
bool oracle_is_over(const struct engine_request *request, const int32_t *output, int length);

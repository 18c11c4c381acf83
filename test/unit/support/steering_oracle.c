#include "test/unit/support/steering_oracle.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "engine/grammar/grammar.h"

struct grammar *oracle_grammar(void)
{
    static struct grammar *grammar;
    if (grammar)
        return grammar;
    struct error err;
    struct tokenizer *tokenizer = tokenizer_open("test/models/tiny", &err);
    struct grammar_vocabulary *vocabulary = tokenizer ? grammar_vocabulary_new(tokenizer, &err) : NULL;
    cr_assert(vocabulary, "%s", err.message);
    struct grammar_builder *b = grammar_builder_new(vocabulary);
    grammar_part letter = GRAMMAR_CHOICE(b, grammar_literal(b, "a"), grammar_literal(b, "b"), grammar_literal(b, "c"));
    grammar_part root = GRAMMAR_SEQUENCE(b, grammar_literal(b, "["), grammar_repeat(b, letter, 0, ORACLE_MOST_LETTERS),
                                         grammar_literal(b, "]"), grammar_repeat(b, grammar_literal(b, "!"), 0, 1));
    grammar = grammar_finish(b, root, &err);
    cr_assert(grammar, "%s", err.message);
    return grammar;
}

/* The characters that may follow `length` tokens of the grammar, with a space for its end. */
static const char *followers(const int32_t *tokens, int length)
{
    if (!length)
        return "[";
    if (tokens[length - 1] == CHARACTER_TOKEN('!'))
        return " ";
    if (tokens[length - 1] == CHARACTER_TOKEN(']'))
        return "! ";
    return length <= ORACLE_MOST_LETTERS ? "abc]" : "]";
}

/* Where the answer starts; past `length` if it has not yet. */
static int answer_start(const struct engine_reasoning *reasoning, const int32_t *output, int length, bool *forced)
{
    *forced = false;
    if (!reasoning->open)
        return 0;
    for (int i = 0; i <= length; i++) {
        *forced = reasoning->closing_count && i == reasoning->budget;
        if (*forced)
            return i + reasoning->closing_count;
        if (i < length && output[i] == reasoning->end_token)
            return i + 1;
    }
    return length + 1;
}

static bool is_stop(const struct engine_request *request, int32_t token)
{
    for (int i = 0; i < request->stop_token_count; i++)
        if (request->stop_tokens[i] == token)
            return true;
    return false;
}

static bool fits(const struct engine_request *request, const char *characters, int32_t token)
{
    return (token <= CHARACTER_TOKEN('~') && strchr(characters, token + '!')) ||
           (is_stop(request, token) && strchr(characters, ' '));
}

void oracle_tilts(const struct engine_request *request, const int32_t *output, int length, float tilts[SCRIPT_VOCAB])
{
    const struct engine_steering *steering = &request->steering;
    const struct engine_reasoning *reasoning = &steering->reasoning;
    bool forced;
    int start = answer_start(reasoning, output, length, &forced);
    if (forced && length < start) {
        for (int token = 0; token < SCRIPT_VOCAB; token++)
            tilts[token] = token == reasoning->closing[length - reasoning->budget] ? 0 : -INFINITY;
        return;
    }

    const char *characters = steering->grammar && start <= length ? followers(output + start, length - start) : NULL;
    for (int token = 0; token < SCRIPT_VOCAB; token++)
        tilts[token] = !characters || fits(request, characters, token) ? 0 : -INFINITY;
    for (int i = 0; i < steering->bias_count; i++)
        tilts[steering->biases[i].token] += steering->biases[i].bias;

    bool holds_stops = length < steering->min_tokens || (steering->grammar && length < start);
    bool has_other = false;
    for (int token = 0; token < SCRIPT_VOCAB; token++)
        has_other |= tilts[token] > -INFINITY && !is_stop(request, token);
    for (int token = 0; holds_stops && has_other && token < SCRIPT_VOCAB; token++)
        if (is_stop(request, token) && !(steering->grammar && reasoning->open && token == reasoning->end_token))
            tilts[token] = -INFINITY;
}

bool oracle_is_over(const struct engine_request *request, const int32_t *output, int length)
{
    if (!request->steering.grammar)
        return false;
    for (int token = 0; token < SCRIPT_VOCAB; token++)
        if (is_stop(request, token))
            return false;
    bool forced;
    int start = answer_start(&request->steering.reasoning, output, length, &forced);
    return start < length && output[length - 1] == CHARACTER_TOKEN('!');
}

/* The schema compiler, and a random walk through what it compiles. The masks never lead to a dead end, they agree with
 * what the matcher accepts, a step can be taken back, and a finished reply parses as JSON or as whole calls.
 *
 *   {"schema": ..., "tools": [...], "called_tool": NAME, "required": true, "single": true, "seed": N} */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "server/chat/call_syntax.h"
#include "server/chat/output_parser.h"
#include "server/chat/tool_grammar.h"
#include "test/fuzz/fuzz.h"

enum { MAX_STEPS = 128, WORD_BITS = 32, MASK_WORDS = 32, VOCAB_SIZE = MASK_WORDS * WORD_BITS };

struct walk {
    struct grammar_matcher *matcher;
    uint32_t mask[MASK_WORDS];
    struct token_list tokens;
    unsigned random_state;
    int32_t stop;
};

static bool allows(const struct walk *walk, int32_t token)
{
    return walk->mask[token / WORD_BITS] >> token % WORD_BITS & 1;
}

/* Even draws would seldom leave a string, so these get every other turn. */
static const struct token_list *closing_tokens(void)
{
    static const char pieces[] = "{\"pieces\": [\"\\\"\", \"}\", \"]\", \",\", \"\\n</parameter></function>\"]}";
    static struct token_list tokens;
    if (!tokens.count) {
        cJSON *holder = fuzz_parse_object(pieces, strlen(pieces));
        fuzz_read_tokens(json_get(holder, "pieces"), &tokens);
        cJSON_Delete(holder);
    }
    return &tokens;
}

static int32_t draw(struct walk *walk)
{
    const struct token_list *closing = closing_tokens();
    if (rand_r(&walk->random_state) % 2) {
        if (allows(walk, walk->stop))
            return walk->stop;
        for (size_t i = 0; i < closing->count; i++)
            if (allows(walk, closing->ids[i]))
                return closing->ids[i];
    }
    int32_t allowed[VOCAB_SIZE];
    int count = 0;
    for (int word = 0; word < MASK_WORDS; word++)
        for (uint32_t bits = walk->mask[word]; bits; bits &= bits - 1)
            allowed[count++] = word * WORD_BITS + __builtin_ctz(bits);
    require(count > 0);
    return allowed[rand_r(&walk->random_state) % count];
}

/* Tries any one token, and goes back. */
static void probe(struct walk *walk)
{
    struct error err;
    int32_t token = rand_r(&walk->random_state) % tokenizer_size(fuzz_tokenizer());
    bool accepted = grammar_matcher_accept(walk->matcher, token, &err);
    require(accepted == allows(walk, token));
    if (!accepted)
        return;
    grammar_matcher_rollback(walk->matcher, 1);
    uint32_t again[MASK_WORDS];
    if (grammar_matcher_fill_mask(walk->matcher, again, MASK_WORDS, &err))
        require(memcmp(again, walk->mask, sizeof again) == 0);
}

/* Whether it came to the stop token. */
static bool walk_on(struct walk *walk)
{
    struct error err = {0};
    while (walk->tokens.count < MAX_STEPS) {
        if (!grammar_matcher_fill_mask(walk->matcher, walk->mask, MASK_WORDS, &err)) {
            require_explained(&err);
            return false;
        }
        probe(walk);
        int32_t token = draw(walk);
        require(grammar_matcher_accept(walk->matcher, token, &err));
        if (token == walk->stop)
            return true;
        token_list_append(&walk->tokens, token);
    }
    return false;
}

static void check_reply(const struct reply_form *form, const struct token_list *tokens)
{
    struct output output = {0};
    const struct output_options options = {.constrained = true, .calls.tools = form->tools};
    struct output_parser *parser = output_parser_new(fuzz_tokenizer(), &options, &output);
    for (size_t i = 0; i < tokens->count; i++)
        output_parser_feed(parser, tokens->ids[i]);
    output_parser_finish(parser, false);

    bool forced = form->call_required || form->called_tool;
    require(output.count > 0 || !(forced || form->json));
    for (size_t i = 0; i < output.count; i++) {
        const struct output_part *part = &output.parts[i];
        require(part->kind == OUTPUT_CALL ? part->whole : !forced);
        if (part->kind == OUTPUT_CALL || form->json)
            require_json(part->text.data, part->text.length);
    }
    output_parser_free(parser);
    output_free(&output);
}

static void explore(struct grammar *grammar, const struct reply_form *form, unsigned seed)
{
    struct walk walk = {.random_state = seed, .stop = tokenizer_find_added(fuzz_tokenizer(), "<|im_end|>")};
    walk.matcher = grammar_matcher_new(grammar, &walk.stop, 1);
    if (walk_on(&walk))
        check_reply(form, &walk.tokens);
    grammar_matcher_free(walk.matcher);
    free(walk.tokens.ids);
}

/* The request's reader refuses the others. */
static bool has_valid_names(const cJSON *tools)
{
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools) {
        const char *name = json_get_string(json_get(tool, "function"), "name");
        if (!name || !call_name_is_valid(name))
            return false;
    }
    return true;
}

void fuzz_one(const char *bytes, size_t length)
{
    static struct grammar_vocabulary *vocabulary;
    struct error err = {0};
    if (!vocabulary)
        vocabulary = grammar_vocabulary_new(fuzz_tokenizer(), &err);
    require(vocabulary && tokenizer_size(fuzz_tokenizer()) <= VOCAB_SIZE);

    cJSON *input = fuzz_parse_object(bytes, length);
    const cJSON *tools = fuzz_array(input, "tools");
    const struct reply_form form = {
        .tools = has_valid_names(tools) ? tools : NULL,
        .call_required = fuzz_switch(input, "required"),
        .called_tool = json_get_string(input, "called_tool"),
        .single_call = fuzz_switch(input, "single"),
        .json = json_get(input, "schema") != NULL,
        .schema = json_get(input, "schema"),
    };
    struct grammar *grammar;
    if (!tool_grammar_compile(vocabulary, &form, &grammar, &err))
        require_explained(&err);
    if (grammar)
        explore(grammar, &form, fuzz_count(input, "seed", INT_MAX));
    grammar_release(grammar);
    cJSON_Delete(input);
}

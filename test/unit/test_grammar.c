/* The builder and the matcher, over the test model's tokens. Schemas are tested in test/grammar. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/grammar/builder.h"
#include "test/unit/support/assert_error.h"

enum { MASK_WORDS = 256 };

static struct tokenizer *tokenizer;
static struct grammar_vocabulary *vocabulary;
static struct grammar_builder *builder;
static struct grammar_matcher *matcher;
static struct error err;
static int32_t stop;

static void set_up(void)
{
    tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert_not_null(tokenizer, "%s", err.message);
    vocabulary = grammar_vocabulary_new(tokenizer, &err);
    cr_assert_not_null(vocabulary, "%s", err.message);
    builder = grammar_builder_new(vocabulary);
    stop = tokenizer_find_added(tokenizer, "<|im_end|>");
}

static void tear_down(void)
{
    grammar_matcher_free(matcher);
    grammar_vocabulary_free(vocabulary);
    tokenizer_close(tokenizer);
}

TestSuite(grammar, .init = set_up, .fini = tear_down);

static void start(grammar_part root)
{
    struct grammar *grammar = grammar_finish(builder, root, &err);
    cr_assert_not_null(grammar, "%s", err.message);
    matcher = grammar_matcher_new(grammar, &stop, 1);
    grammar_release(grammar);
}

static bool take(const char *text)
{
    struct token_list tokens = {0};
    cr_assert(tokenizer_encode(tokenizer, text, strlen(text), &tokens, &err));
    size_t taken = 0;
    while (taken < tokens.count && grammar_matcher_accept(matcher, tokens.ids[taken], &err))
        taken++;
    free(tokens.ids);
    return taken == tokens.count;
}

/* Checks the mask against trying each token, and returns how many it allows. */
static int check_mask(void)
{
    uint32_t mask[MASK_WORDS];
    memset(mask, 0xFF, sizeof mask);
    cr_assert(grammar_matcher_fill_mask(matcher, mask, MASK_WORDS, &err), "%s", err.message);
    int allowed = 0;
    for (int32_t token = 0; token < 32 * MASK_WORDS; token++) {
        bool accepted = grammar_matcher_accept(matcher, token, &err);
        if (accepted != (mask[token / 32] >> (token % 32) & 1))
            cr_assert_fail("the mask is wrong about token %d", token);
        grammar_matcher_rollback(matcher, accepted);
        allowed += accepted;
    }
    return allowed;
}

Test(grammar, a_refused_token_leaves_the_matcher_where_it_was)
{
    start(GRAMMAR_CHOICE(builder, grammar_literal(builder, "yes"), grammar_literal(builder, "no")));
    cr_assert(take("y"));
    cr_assert_not(take("o"));
    assert_mentions(&err, "does not allow token");
    cr_assert_not(take("<|im_end|>"));
    cr_assert_not(grammar_matcher_is_finished(matcher));
    cr_assert(take("es"));
    cr_assert(grammar_matcher_is_finished(matcher));
    cr_assert_eq(check_mask(), 1);
    cr_assert(take("<|im_end|>"));
}

Test(grammar, a_repeat_keeps_to_its_bounds)
{
    start(grammar_repeat(builder, grammar_literal(builder, "ʘ"), 2, 3));
    cr_assert(take("ʘ"));
    cr_assert_not(take("<|im_end|>"));
    cr_assert(take("ʘ"));
    cr_assert_eq(check_mask(), 2);
    cr_assert(take("ʘ"));
    cr_assert(grammar_matcher_is_finished(matcher));
}

Test(grammar, an_added_token_ends_free_text_only_where_it_is_named)
{
    start(GRAMMAR_SEQUENCE(builder, grammar_free_text(builder), grammar_token(builder, "<tool_call>"),
                           grammar_literal(builder, "!")));
    cr_assert(take("Any \"text\"\n语 <tool_call"));
    cr_assert_gt(check_mask(), 200);
    cr_assert_not(take("</think>"));
    cr_assert(take("<tool_call>"));
    cr_assert_eq(check_mask(), 1);
}

Test(grammar, the_mask_follows_a_string_to_its_length_limit)
{
    start(builder_string(builder, LANGUAGE_ALL, SPELLING_JSON, 3, 80));
    for (int characters = 0; characters < 80; characters++) {
        cr_assert_gt(check_mask(), 1);
        cr_assert(take(characters % 2 ? "\\ud83d\\ude00" : "语"));
    }
    cr_assert(grammar_matcher_is_finished(matcher));
}

Test(grammar, rollback_reaches_across_the_compaction_of_states)
{
    enum { ROUNDS = 20000 };
    start(grammar_repeat(builder, grammar_literal(builder, "a"), ROUNDS, ROUNDS));
    for (int taken = 0; taken < ROUNDS; taken++) {
        int ahead = 0;
        while (taken % 25 == 0 && ahead < GRAMMAR_MAX_ROLLBACK && take("a"))
            ahead++;
        grammar_matcher_rollback(matcher, ahead);
        if (!take("a"))
            cr_assert_fail("refused after %d", taken);
    }
    cr_assert(grammar_matcher_is_finished(matcher));
}

Test(grammar, thousands_of_alternatives_may_share_their_start)
{
    grammar_part parts[3000];
    for (int i = 0; i < 3000; i++) {
        char number[16];
        snprintf(number, sizeof number, "%d;", i);
        parts[i] = GRAMMAR_SEQUENCE(builder, grammar_literal(builder, "{"), grammar_literal(builder, number));
    }
    start(grammar_choice(builder, parts, 3000));
    cr_assert_gt(check_mask(), 0);
    cr_assert(take("{2999;"));
    cr_assert(grammar_matcher_is_finished(matcher));
}

Test(grammar, too_much_ambiguity_is_an_error_and_no_empty_mask)
{
    grammar_part part = grammar_literal(builder, "a");
    for (int i = 0; i < 30; i++)
        part = GRAMMAR_CHOICE(builder, part, GRAMMAR_SEQUENCE(builder, part, grammar_literal(builder, "b")));
    start(part);
    uint32_t mask[MASK_WORDS];
    cr_assert_not(grammar_matcher_fill_mask(matcher, mask, MASK_WORDS, &err));
    assert_mentions(&err, "too many alternatives");
}

Test(grammar, a_missing_token_is_named)
{
    cr_assert_null(grammar_finish(builder, grammar_token(builder, "<no_such>"), &err));
    assert_mentions(&err, "no token <no_such>");
}

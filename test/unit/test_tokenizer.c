#include <criterion/criterion.h>

#include "engine/tokenizer/tokenizer.h"

static struct tokenizer *tokenizer;

static void open_test_model(void)
{
    struct error err;
    tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert_not_null(tokenizer, "%s", err.message);
}

static void close_test_model(void)
{
    tokenizer_close(tokenizer);
}

TestSuite(tokenizer, .init = open_test_model, .fini = close_test_model);

Test(tokenizer, text_that_is_not_utf8_is_refused)
{
    struct token_list tokens = {0};
    struct error err;
    cr_assert_not(tokenizer_encode(tokenizer, "ab\xC3", 3, &tokens, &err));
    cr_expect_str_eq(err.message, "the text is not UTF-8 at byte 2");
}

Test(tokenizer, an_id_outside_the_vocabulary_has_no_bytes)
{
    const int32_t ids[] = {-1, tokenizer_size(tokenizer), INT32_MAX};
    for (size_t i = 0; i < sizeof ids / sizeof *ids; i++) {
        size_t length = 1;
        cr_expect_not_null(tokenizer_bytes(tokenizer, ids[i], &length));
        cr_expect_eq(length, 0);
        cr_expect_not(tokenizer_is_special(tokenizer, ids[i]));
    }
}

Test(tokenizer, added_tokens_are_found_only_by_their_whole_text)
{
    cr_expect_eq(tokenizer_find_added(tokenizer, "</think>"), tokenizer_size(tokenizer) - 1);
    cr_expect_eq(tokenizer_find_added(tokenizer, "</think>\n"), -1);
    cr_expect_eq(tokenizer_find_added(tokenizer, "</think"), -1);
    cr_expect_eq(tokenizer_find_added(tokenizer, "a"), -1);
    cr_expect_eq(tokenizer_find_added(tokenizer, ""), -1);
}

Test(tokenizer, a_missing_file_is_named)
{
    struct error err;
    cr_assert_null(tokenizer_open("test/unit", &err));
    cr_expect_eq(err.kind, ERROR_NOT_FOUND);
    cr_expect_not_null(strstr(err.message, "test/unit/tokenizer.json"));
}

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "server/chat/boundaries.h"

#define TURN(role, text) "<|im_start|>" role "\n" text "<|im_end|>\n"
#define HEADER "<|im_start|>assistant\n"
#define REPLY "Yes<|im_end|>\n"
#define RESULT TURN("user", "<tool_response>\n4\n</tool_response>")

/* The prompt is the parts together, and has a boundary after each but the last. */
static void assert_boundaries(const char *const *parts)
{
    struct error err;
    struct turn_markers markers;
    struct tokenizer *tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert(tokenizer && turn_markers_open(&markers, tokenizer, &err), "%s", err.message);

    struct token_list prompt = {0};
    int ends[MAX_BOUNDARIES + 1], found[MAX_BOUNDARIES], count = 0;
    for (; parts[count]; count++) {
        cr_assert(tokenizer_encode(tokenizer, parts[count], strlen(parts[count]), &prompt, &err));
        ends[count] = (int)prompt.count;
    }
    cr_assert_eq(boundaries_find(&markers, &prompt, found), count - 1);
    cr_assert_arr_eq(found, ends, (count - 1) * sizeof *found);
    free(prompt.ids);
    turn_markers_close(&markers);
    tokenizer_close(tokenizer);
}

#define ASSERT_BOUNDARIES(...) assert_boundaries((const char *[]){__VA_ARGS__, NULL})

Test(boundaries, a_first_turn_has_the_end_of_the_system_text_and_the_header)
{
    ASSERT_BOUNDARIES(TURN("system", "Be brief."), TURN("user", "Hi") HEADER, "<think>\n");
    ASSERT_BOUNDARIES(TURN("user", "Hi") HEADER, "<think>\n\n</think>\n\n");
}

Test(boundaries, a_tool_result_is_no_query)
{
    ASSERT_BOUNDARIES(TURN("system", "Be brief."), TURN("user", "Hi") HEADER REPLY, TURN("user", "Add") HEADER,
                      REPLY RESULT HEADER REPLY RESULT HEADER, "<think>\n");
}

Test(boundaries, plain_text_and_cut_off_headers_have_none)
{
    ASSERT_BOUNDARIES("The quick brown fox");
    ASSERT_BOUNDARIES("<|im_start|>");
    ASSERT_BOUNDARIES(TURN("user", "Hi") "<|im_start|>assistant");
}

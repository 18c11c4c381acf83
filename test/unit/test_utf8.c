#include <criterion/criterion.h>

#include "engine/base/utf8.h"

Test(utf8, faults_are_replaced_as_python_does)
{
    static const char *const cases[][2] = {
        {"aé€😀", "aé€😀"},
        {"\xF0\x9F\x98z", "\uFFFDz"},
        {"z\xE2\x82", "z\uFFFD"},
        {"\xC0\x80", "\uFFFD\uFFFD"},
        {"\xED\xA0\x80", "\uFFFD\uFFFD\uFFFD"},
        {"\xF4\x90\x80\x80", "\uFFFD\uFFFD\uFFFD\uFFFD"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct buffer out = {0};
        utf8_append_repaired(&out, cases[i][0], strlen(cases[i][0]));
        cr_expect_str_eq(buffer_text(&out), cases[i][1]);
        buffer_free(&out);
    }
}

Test(utf8, only_a_character_that_could_be_finished_is_held_back)
{
    for (size_t length = 1; length < strlen("a😀"); length++)
        cr_expect_eq(utf8_complete_length("a😀", length), 1);
    cr_expect_eq(utf8_complete_length("a😀", 5), 5);
    cr_expect_eq(utf8_complete_length("a\xED\xA0", 3), 3);
    cr_expect_eq(utf8_complete_length("\x80", 1), 1);
    cr_expect_eq(utf8_complete_length("", 0), 0);
}

Test(utf8, validation_gives_the_first_bad_offset)
{
    cr_expect_eq(utf8_valid_length("é\0z", 4), 4);
    cr_expect_eq(utf8_valid_length("é\xFFz", 4), 2);
}

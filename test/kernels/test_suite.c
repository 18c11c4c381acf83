/* The cases themselves: they pass a sound BF16 back end, and catch each kind of fault planted in it. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/format.h"
#include "test/kernels/narrow.h"
#include "test/kernels/suite.h"

static struct ops sound, faulty;

static void set_up(void)
{
    sound = faulty = narrow_ops();
    cr_redirect_stdout();
}

TestSuite(cases, .init = set_up);

static void expect_run(const char *filter, int passed, int failed, const char *printed)
{
    struct suite_result result = suite_run(&(struct suite){.ops = &faulty, .small_only = true, .filter = filter});
    fclose(stdout);
    char report[4096] = "";
    size_t length = fread(report, 1, sizeof report - 1, cr_get_redirected_stdout());
    cr_assert(length > 0 && strstr(report, printed), "no \"%s\" in: %s", printed, report);
    cr_assert(result.passed == passed && result.failed == failed, "%s", report);
}

Test(cases, pass_a_sound_back_end)
{
    struct suite_result result = suite_run(&(struct suite){.ops = &sound, .small_only = true});
    cr_assert_eq(result.failed, 0);
    cr_assert_gt(result.passed, 0);
}

Test(cases, fail_without_the_library)
{
    struct suite_result result = suite_run(&(struct suite){.library = "./absent.so"});
    cr_assert(result.passed == 0 && result.failed == 1);
}

static uint16_t *output_at(const struct linear_args *args, int row, int column)
{
    return (uint16_t *)args->out + row * args->out_stride + column;
}

static void linear_with_one_row_off(struct device *device, const struct linear_args *args)
{
    sound.linear(device, args);
    for (int column = 0; args->rows == 17 && column < args->weight->rows; column++)
        *output_at(args, 16, column) = bf16_from_float(1.01F * bf16_to_float(*output_at(args, 16, column)));
}

Test(cases, catch_one_row_that_is_one_percent_off)
{
    faulty.linear = linear_with_one_row_off;
    expect_run("linear/plain", 0, 1, "1 of 448 rows bad, in rows 17; first at row 16");
}

static void linear_with_nan(struct device *device, const struct linear_args *args)
{
    sound.linear(device, args);
    *output_at(args, 0, 5) = BF16_NAN;
}

Test(cases, catch_a_nan)
{
    faulty.linear = linear_with_nan;
    expect_run("linear/plain", 0, 1, "column 5: nan");
}

static void linear_past_its_row(struct device *device, const struct linear_args *args)
{
    sound.linear(device, args);
    *output_at(args, args->rows - 1, args->weight->rows) = 0;
}

Test(cases, catch_a_write_into_the_padding)
{
    faulty.linear = linear_past_its_row;
    expect_run("linear/norm", 0, 1, "column 134, which is not its own");
}

static void select_past_its_end(struct device *device, const struct select_args *args)
{
    sound.select(device, args);
    args->out[args->count * args->columns] = 0;
}

Test(cases, catch_a_write_past_the_end)
{
    faulty.select = select_past_its_end;
    expect_run("select", 0, 1, "wrote byte 0 of a guard");
}

static void deltanet_without_its_log(struct device *device, const struct deltanet_args *args)
{
    sound.deltanet_decode(device, args);
    size_t slot_floats = (size_t)args->value_heads * LOG_RING * LOG_ENTRY_FLOATS;
    memset(args->logs + args->batch->segments[0].slot * slot_floats, 0, slot_floats * sizeof(float));
}

Test(cases, catch_a_lost_log)
{
    faulty.deltanet_decode = deltanet_without_its_log;
    expect_run("deltanet/tour-ratio2", 0, 1, "in sequence 0; first at position 71");
}

static void attention_of_both_kinds(struct device *device, const struct attention_args *args)
{
    sound.attention_decode(device, args);
    sound.attention_prefill(device, args);
}

Test(cases, catch_a_write_to_the_other_kind_of_row)
{
    faulty.attention_decode = attention_of_both_kinds;
    expect_run("attention/tour-group3", 0, 1, "decode: wrote row 2 of 70");
}

static void sample_without_top_k(struct device *device, const struct sample_args *args)
{
    for (int i = 0; i < args->batch->draws; i++)
        args->batch->segments[i].sampling.top_k = 0;
    sound.sample(device, args);
}

Test(cases, catch_an_ignored_filter)
{
    faulty.sample = sample_without_top_k;
    expect_run("sample/20003", 0, 1, "tokens unequal");
}

static void sample_without_masks(struct device *device, const struct sample_args *args)
{
    for (int i = 0; i < args->batch->draws; i++)
        args->rulebook.rules[i].mask = NO_MASK;
    sound.sample(device, args);
}

static void sample_without_biases(struct device *device, const struct sample_args *args)
{
    for (int i = 0; i < args->batch->draws; i++)
        args->rulebook.rules[i].bias_count = 0;
    sound.sample(device, args);
}

Test(cases, catch_an_ignored_mask)
{
    faulty.sample = sample_without_masks;
    expect_run("sample/ruled-20003", 0, 1, "tokens unequal");
}

Test(cases, catch_ignored_biases)
{
    faulty.sample = sample_without_biases;
    expect_run("sample/ruled-1003", 0, 1, "tokens unequal");
}

static void begin_that_fails(struct device *device, const struct begin_args *args)
{
    (void)args;
    cpu_fail(device, "planted");
}

Test(cases, go_on_after_the_device_fails)
{
    faulty.begin = begin_that_fails;
    expect_run("begin,select", 1, 1, "the device failed: planted");
}

static void begin_that_ends_the_process(struct device *device, const struct begin_args *args)
{
    (void)device;
    (void)args;
    _exit(EXIT_FAILURE);
}

Test(cases, go_on_after_the_process_ends)
{
    faulty.begin = begin_that_ends_the_process;
    expect_run("begin,select", 1, 1, "the process gave up");
}

static void verify_and_fold_too_far(struct device *device, const struct deltanet_args *args, int turns)
{
    struct segment *first = args->batch->segments;
    first->fold_to = first->position;
    sound.deltanet_verify(device, args, turns);
}

Test(cases, catch_a_verify_that_folds_more_than_it_was_told_to)
{
    faulty.deltanet_verify = verify_and_fold_too_far;
    expect_run("deltanet/verify", 0, 1, "in sequence 0");
}

static void attend_to_position_zero(struct device *device, const struct attention_args *args)
{
    struct attention_args all = *args;
    all.hides_first = false;
    sound.attention_decode(device, &all);
}

Test(cases, catch_a_draft_that_attends_to_position_zero)
{
    faulty.attention_decode = attend_to_position_zero;
    expect_run("attention/first-hidden", 0, 2, "in sequence 0");
}

static void choose_one_group_fewer(struct device *device, const struct attention_args *args,
                                   const struct indexer_args *indexer)
{
    struct indexer_args fewer = *indexer;
    fewer.shape.chosen--;
    sound.sparse_decode(device, args, &fewer);
}

Test(cases, catch_a_missing_group)
{
    faulty.sparse_decode = choose_one_group_fewer;
    expect_run("sparse/rotated,sparse/dense-first", 0, 2, "in sequence 0");
}

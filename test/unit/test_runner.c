/* The runner on a small seeded model: on the CPU, and on a stand-in for a GPU that queues work and replays graphs. */
#include <stdlib.h>

#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/model/graphs.h"
#include "test/unit/support/assert_error.h"
#include "test/unit/support/model_folder.h"
#include "test/unit/support/queued_device.h"
#include "test/unit/support/runner_rig.h"

static const char *folder;

static void make_folder(void)
{
    log_set_level(LOG_LEVEL_WARNING);
    folder = model_folder_new();
}

TestSuite(runner, .init = make_folder, .fini = model_folder_remove, .timeout = 300);

Test(runner, ignores_what_memory_held)
{
    check_memory_content_is_ignored(&cpu_ops, folder);
    check_memory_content_is_ignored(queued_ops(), folder);
}

Test(runner, a_slot_forgets_its_last_occupant)
{
    check_slot_forgets_its_last_occupant(&cpu_ops, folder);
    check_slot_forgets_its_last_occupant(queued_ops(), folder);
}

Test(runner, graphs_agree_with_eager_steps_at_every_edge_length)
{
    check_graphs_agree_with_eager_steps(queued_ops(), folder);
}

Test(runner, chunking_changes_no_bit)
{
    static const int chunks[] = {1, 2, 3, 31, 63, 64, 65, 128};
    struct runner *runner = run_open(&cpu_ops, run_options(folder));
    struct run whole = run_alone(runner, 150, RUN_MAX_PROMPT);
    for (size_t i = 0; i < sizeof chunks / sizeof *chunks; i++) {
        struct run chunked = run_alone(runner, 150, chunks[i]);
        assert_same_run(&chunked, &whole);
    }
    runner_close(runner);
}

/* The runs end at different steps, so the decodes pass through every bucket, padded and full. */
Test(runner, batching_padding_and_graphs_change_no_bit)
{
    static const int lengths[RUN_SLOTS] = {70, 1, 150, 33, 129, 64};
    struct runner *reference = run_open(&cpu_ops, run_options(folder));
    struct runner *runners[] = {reference, run_open(queued_ops(), run_options(folder))};
    for (int i = 0; i < 2; i++) {
        struct run runs[RUN_SLOTS] = {0};
        for (int slot = 0; slot < RUN_SLOTS; slot++)
            runs[slot].prompt_len = lengths[slot];
        run_together(runners[i], runs, RUN_SLOTS, 29);
        for (int slot = 0; slot < RUN_SLOTS; slot++) {
            struct run alone = run_alone(reference, lengths[slot], RUN_MAX_PROMPT);
            assert_same_run(&runs[slot], &alone);
        }
    }
    runner_close(runners[1]);
    runner_close(reference);
}

Test(runner, prompt_scores_span_several_slices_of_the_largest_step)
{
    struct runner *runner = run_open(queued_ops(), run_options(folder));
    struct run runs[] = {{.prompt_len = 129}, {.prompt_len = 130}, {.prompt_len = 131}, {.prompt_len = 122}};
    run_together(runner, runs, 4, RUN_MAX_PROMPT);
    for (int slot = 0; slot < 4; slot++) {
        struct run alone = run_alone(runner, runs[slot].prompt_len, RUN_MAX_PROMPT);
        assert_same_run(&runs[slot], &alone);
    }
    runner_close(runner);
}

Test(runner, a_decode_step_is_one_small_upload_two_graphs_and_one_small_download)
{
    struct runner *runner = run_open(queued_ops(), run_options(folder));
    struct queued_device ready = queued_device;
    struct run plain = {.prompt_len = 5, .unscored = true};
    run_together(runner, &plain, 1, RUN_MAX_PROMPT);

    cr_assert_eq(queued_device.uploads - ready.uploads, RUN_OUTPUTS);
    cr_assert_eq(queued_device.downloads - ready.downloads, RUN_OUTPUTS);
    cr_assert_eq(queued_device.graph_launches - ready.graph_launches, 2 * (RUN_OUTPUTS - 1));
    cr_assert_leq(queued_device.uploaded_bytes - ready.uploaded_bytes, RUN_OUTPUTS * 1024);
    cr_assert_eq(queued_device.downloaded_bytes - ready.downloaded_bytes, RUN_OUTPUTS * sizeof(int32_t));
    cr_assert_eq(queued_device.allocations, ready.allocations);

    struct run scored = run_alone(runner, plain.prompt_len, RUN_MAX_PROMPT);
    cr_assert_arr_eq(plain.outputs, scored.outputs, sizeof plain.outputs);
    runner_close(runner);
    cr_assert_eq(queued_device.live, 0);
}

Test(runner, enforce_eager_launches_no_graph)
{
    struct engine_options options = run_options(folder);
    options.enforce_eager = true;
    struct runner *runner = run_open(queued_ops(), options);
    run_alone(runner, 5, RUN_MAX_PROMPT);
    cr_assert_eq(queued_device.graph_launches, 0);
    runner_close(runner);
}

Test(runner, buckets_double_then_grow_evenly_up_to_the_slots)
{
    static const int sizes[] = {1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 100};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        cr_assert_eq(graphs_next_size(i ? sizes[i - 1] : 0, 100), sizes[i]);
}

Test(runner, seeded_weights_spread_the_logits)
{
    struct runner *runner = run_open(&cpu_ops, run_options(folder));
    struct run run = run_alone(runner, 100, RUN_MAX_PROMPT);
    float best = 0;
    for (int i = 0; i < RUN_OUTPUTS; i++)
        best += expf(run.output_scores[i].top_logprobs[0]) / RUN_OUTPUTS;
    cr_assert(best > 0.1F && best < 0.9F, "the likeliest token has a mean probability of %g", best);
    runner_close(runner);
}

Test(runner, weights_from_files_reach_a_queued_device_whole)
{
    model_folder_write_tensors((struct tensor_options){.format = FORMAT_BF16, .sharded = true});
    struct engine_options options = run_options(folder);
    options.dummy_weights = false;
    struct runner *reference = run_open(&cpu_ops, options);
    struct runner *queued = run_open(queued_ops(), options);
    struct run expected = run_alone(reference, 40, RUN_MAX_PROMPT);
    struct run actual = run_alone(queued, 40, RUN_MAX_PROMPT);
    assert_same_run(&actual, &expected);
    runner_close(queued);
    runner_close(reference);
}

/* Collects a one-token prefill whose deadline has already passed. */
static int step_sizes[32], step_size_count;

static void note_step_size(struct device *device, const struct deltanet_args *args)
{
    (void)device;
    if (!step_size_count || step_sizes[step_size_count - 1] != args->batch->rows)
        step_sizes[step_size_count++] = args->batch->rows;
}

static void skip_linear(struct device *device, const struct linear_args *args)
{
    (void)device, (void)args;
}

Test(runner, warming_up_starts_with_the_largest_step_though_the_context_is_shorter)
{
    static const int expected[] = {1100, 1024, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1};
    struct ops ops = *queued_ops();
    ops.deltanet_prefill = note_step_size;
    ops.linear = skip_linear;
    struct engine_options options = {
        .folder = "test/models/tiny",
        .max_model_len = 100,
        .max_num_seqs = 12,
        .max_num_batched_tokens = expected[0],
    };
    struct error err;
    struct runner *runner = runner_open_on(&ops, &options, &err);
    cr_assert(runner, "%s", err.message);
    cr_assert_eq(step_size_count, sizeof expected / sizeof *expected);
    cr_assert_arr_eq(step_sizes, expected, sizeof expected);
    runner_close(runner);
}

static struct error late_step_error(struct queued_device fault)
{
    struct runner *runner = run_open(queued_ops(), run_options(folder));
    struct executor *executor = runner_executor(runner);
    struct step *step = step_new(&executor->limits);
    step->segment_count = step->rows = step->page_update_count = 1;
    step_segments(step)[0] = (struct segment){.kind = SEGMENT_PREFILL, .rows = 1};
    executor->forward(executor, step);
    executor->finish(executor, step);

    queued_device = fault;
    struct step_result result;
    struct error err = {0};
    cr_assert_not(executor->collect(executor, clock_now(), &result, &err));
    cr_assert_eq(err.kind, ERROR_DEVICE);
    free(step);
    runner_close(runner);
    return err;
}

Test(runner, a_stuck_device_fails_at_the_deadline_and_closing_does_not_wait_for_it)
{
    struct error err = late_step_error((struct queued_device){.stuck = true});
    assert_mentions(&err, "deadline");
}

Test(runner, a_device_failure_keeps_its_cause)
{
    struct error err = late_step_error((struct queued_device){.failure = "an illegal address"});
    assert_mentions(&err, "an illegal address");
}

Test(runner, a_failed_allocation_is_an_error_and_leaks_nothing)
{
    model_folder_write_tensors((struct tensor_options){0});
    struct engine_options options = run_options(folder);
    options.dummy_weights = false;
    runner_close(run_open(queued_ops(), options));
    int allocations = queued_device.allocations;

    for (int failing = 1; failing <= allocations; failing++) {
        queued_device = (struct queued_device){.failing_allocation = failing};
        struct error err = {0};
        cr_assert_null(runner_open_on(queued_ops(), &options, &err));
        assert_mentions(&err, "memory");
        cr_assert_eq(queued_device.live, 0);
    }
}

Test(runner, a_bad_checkpoint_is_refused_before_any_allocation)
{
    model_folder_write_tensors((struct tensor_options){.missing_suffix = "layers.3.mlp.down_proj.weight"});
    struct error err = {0};
    cr_assert_null(runner_open_on(queued_ops(), &(struct engine_options){.folder = folder}, &err));
    assert_mentions(&err, "model.safetensors: tensor model.layers.3.mlp.down_proj.weight is missing");
    cr_assert_eq(queued_device.allocations, 0);
}

Test(runner, a_tokenizer_larger_than_the_vocabulary_is_refused)
{
    struct engine_options options = run_options(folder);
    options.tokenizer_size = SMALL_VOCAB + 1;
    struct error err = {0};
    cr_assert_null(runner_open_on(&cpu_ops, &options, &err));
    assert_mentions(&err, "ids up to 101, but vocab_size in config.json is 101");
    options.tokenizer_size = SMALL_VOCAB;
    runner_close(run_open(&cpu_ops, options));
}

/* No CUDA library lies beside the unit tests. */
Test(runner, asking_for_cuda_never_falls_back)
{
    struct error err = {0};
    cr_assert_null(runner_open(&(struct engine_options){.folder = folder, .device = DEVICE_CUDA}, &err));
    assert_mentions(&err, "no " CUDA_LIBRARY);
    assert_mentions(&err, "make run");
    assert_mentions(&err, "--device cpu");
}

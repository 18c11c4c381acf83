/* Drives a runner with steps made by hand, two in flight, and keeps every token and score that comes back. */
#pragma once

#include "engine/model/runner.h"

/* Enough output to fold the log of pending updates, and to wrap its ring. */
enum { RUN_OUTPUTS = 20, RUN_MAX_PROMPT = 160, RUN_SLOTS = 6, RUN_STEP_ROWS = 512 };

/* One sequence. Its prompt and its draws follow from its length alone. */
struct run {
    int prompt_len;
    bool unscored;

    int computed, drawn; /* in the steps planned so far */
    int received;
    int32_t outputs[RUN_OUTPUTS];
    struct token_score output_scores[RUN_OUTPUTS], prompt_scores[RUN_MAX_PROMPT];
};

struct engine_options run_options(const char *folder);
struct runner *run_open(const struct ops *ops, struct engine_options options);

/* Run i takes slot i. A prompt advances by at most `chunk` rows a step. */
void run_together(struct runner *runner, struct run *runs, int count, int chunk);
struct run run_alone(struct runner *runner, int prompt_len, int chunk);
/* Bit for bit, and finite. */
void assert_same_run(const struct run *actual, const struct run *expected);

/* What every back end must do, on a folder's config with seeded weights. */
void check_memory_content_is_ignored(const struct ops *ops, const char *folder);
void check_slot_forgets_its_last_occupant(const struct ops *ops, const char *folder);
void check_graphs_agree_with_eager_steps(const struct ops *ops, const char *folder);

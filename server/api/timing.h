/* The times of one choice, as the histograms want them. The event thread. */
#pragma once

#include "server/api/generation.h"
#include "server/metrics.h"

/* By clock_now(). The owner sets the first two, and leaves the rest zero. */
struct timing {
    double arrival, submission, first_token, last_token;
    double queue_seconds;
};

void timing_add_token(struct timing *timing, struct metrics *metrics, double now);
/* For a choice that was neither cancelled nor failed. */
void timing_finish(const struct timing *timing, struct metrics *metrics, const struct usage *usage, double now);

/* The client's view of a run: what the requests that succeeded add up to. Times are seconds. The main thread. */
#pragma once

#include "server/bench/load/reply.h"

enum latency { LATENCY_FIRST_TOKEN, LATENCY_INTER_TOKEN, LATENCY_PER_OUTPUT_TOKEN, LATENCY_END_TO_END, LATENCY_COUNT };

struct samples {
    double *values;
    size_t count, capacity;
};

/* A zeroed one is empty. */
struct tally {
    int completed, failed;
    struct error first_failure;
    double duration;
    int64_t input_tokens, output_tokens;
    struct samples latencies[LATENCY_COUNT];
    struct moment *moments;
    size_t moment_count, moment_capacity;
};

/* The time in which the most streams that ever decoded together were doing so, and their tokens in that time. */
struct peak {
    int streams;
    double seconds, tokens;
};

void tally_add(struct tally *tally, const struct reply *reply, double sent_at, double ended_at);
void tally_add_failure(struct tally *tally, const struct error *cause);
/* Call it after the last request, and before anything below. */
void tally_close(struct tally *tally, double duration);
void tally_free(struct tally *tally);

struct peak tally_peak(const struct tally *tally);
/* Both are NaN without samples. A quantile, from 0 to 1, is interpolated between its two neighbours. */
double samples_mean(const struct samples *samples);
double samples_quantile(const struct samples *samples, double quantile);

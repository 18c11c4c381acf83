/* The server's view of a run: how vLLM's counters and histograms at /metrics changed. The main thread. */
#pragma once

#include "server/bench/load/target.h"

/* A zeroed one is empty. Samples that differ only in labels other than `le` are summed. */
struct scrape {
    struct scraped *samples;
    size_t count, capacity;
};

/* Adds `sign` times each sample: -1 before a run, then 1 after it. False if the server gives no /metrics. */
bool scrape_add(struct scrape *scrape, const struct target *target, double sign);
void scrape_free(struct scrape *scrape);

/* Names come without "vllm:". Each result is NaN if the server lacks the metric, or a histogram saw nothing. */
double scrape_counter(const struct scrape *scrape, const char *name);
double scrape_mean(const struct scrape *scrape, const char *histogram);
/* The upper bound of the bucket that holds the quantile; may be infinite. */
double scrape_quantile_bound(const struct scrape *scrape, const char *histogram, double quantile);

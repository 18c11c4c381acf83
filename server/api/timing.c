#include "server/api/timing.h"

void timing_add_token(struct timing *timing, struct metrics *metrics, double now)
{
    if (timing->first_token == 0) {
        timing->first_token = now;
        metrics_observe(metrics, HISTOGRAM_TIME_TO_FIRST_TOKEN, now - timing->arrival);
    } else {
        metrics_observe(metrics, HISTOGRAM_INTER_TOKEN_LATENCY, now - timing->last_token);
    }
    timing->last_token = now;
}

void timing_finish(const struct timing *timing, struct metrics *metrics, const struct usage *usage, double now)
{
    double tokens = (double)usage->output_tokens;
    double first_step = timing->submission + timing->queue_seconds;
    double first_token = tokens > 0 ? timing->first_token : now;
    double last_token = tokens > 0 ? timing->last_token : now;

    metrics_observe(metrics, HISTOGRAM_REQUEST_LATENCY, now - timing->arrival);
    metrics_observe(metrics, HISTOGRAM_QUEUE_TIME, timing->queue_seconds);
    metrics_observe(metrics, HISTOGRAM_INFERENCE_TIME, last_token - first_step);
    metrics_observe(metrics, HISTOGRAM_PREFILL_TIME, first_token - first_step);
    metrics_observe(metrics, HISTOGRAM_DECODE_TIME, last_token - first_token);
    if (tokens > 1)
        metrics_observe(metrics, HISTOGRAM_TIME_PER_OUTPUT_TOKEN, (last_token - first_token) / (tokens - 1));
    metrics_observe(metrics, HISTOGRAM_PROMPT_TOKENS, (double)usage->prompt_tokens);
    metrics_observe(metrics, HISTOGRAM_COMPUTED_TOKENS, (double)(usage->prompt_tokens - usage->cached_tokens));
    metrics_observe(metrics, HISTOGRAM_GENERATION_TOKENS, tokens);
}

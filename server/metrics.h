/* What /metrics shows, as Prometheus text under vLLM's names. Any thread. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/engine.h"

struct metrics;

enum histogram_id {
    HISTOGRAM_TIME_TO_FIRST_TOKEN,
    HISTOGRAM_INTER_TOKEN_LATENCY,
    HISTOGRAM_TIME_PER_OUTPUT_TOKEN,
    HISTOGRAM_REQUEST_LATENCY,
    HISTOGRAM_QUEUE_TIME,
    HISTOGRAM_INFERENCE_TIME,
    HISTOGRAM_PREFILL_TIME,
    HISTOGRAM_DECODE_TIME,
    HISTOGRAM_PROMPT_TOKENS,
    HISTOGRAM_GENERATION_TOKENS,
    HISTOGRAM_MAX_GENERATION_TOKENS,
    HISTOGRAM_MAX_TOKENS_PARAMETER,
    HISTOGRAM_COMPUTED_TOKENS,
    HISTOGRAM_CHOICES_PARAMETER,
    HISTOGRAM_COUNT,
};

enum counter_id { COUNTER_REPAIRED_CALLS, COUNTER_UNANSWERED, COUNTER_REJECTIONS, COUNTER_COUNT };

/* The engine must outlive the metrics. */
struct metrics *metrics_new(struct engine *engine, const char *model_name);
void metrics_free(struct metrics *metrics);

void metrics_observe(struct metrics *metrics, enum histogram_id histogram, double value);
void metrics_count(struct metrics *metrics, enum counter_id counter);
void metrics_count_request(struct metrics *metrics, enum engine_end end);
void metrics_print(struct metrics *metrics, struct buffer *out);

#include "server/bench/load/tally.h"

#include <math.h>
#include <stdlib.h>

#include "engine/base/memory.h"

/* An arrival, on the timeline of the whole run. */
struct moment {
    double time, tokens;
    int streams_change; /* 1 at a reply's first arrival, and -1 at its last */
};

static void add_sample(struct tally *tally, enum latency latency, double value)
{
    struct samples *samples = &tally->latencies[latency];
    samples->values = memory_grow(samples->values, &samples->capacity, samples->count + 1, sizeof *samples->values);
    samples->values[samples->count++] = value;
}

/* Where chunks do not count their tokens, the reply's total is spread evenly over them. */
static void add_moments(struct tally *tally, const struct reply *reply, int64_t output_tokens)
{
    double scale = (double)output_tokens / (double)reply->arrived_tokens;
    tally->moments = memory_grow(tally->moments, &tally->moment_capacity, tally->moment_count + reply->arrival_count,
                                 sizeof *tally->moments);
    for (size_t i = 0; i < reply->arrival_count; i++)
        tally->moments[tally->moment_count++] = (struct moment){
            .time = reply->arrivals[i].time,
            .tokens = i ? scale * (double)reply->arrivals[i].tokens : 0,
            .streams_change = (i == 0) - (i == reply->arrival_count - 1),
        };
}

void tally_add(struct tally *tally, const struct reply *reply, double sent_at, double ended_at)
{
    const struct arrival *first = reply->arrivals, *last = first + reply->arrival_count - 1;
    int64_t output_tokens = reply->output_tokens ? reply->output_tokens : reply->arrived_tokens;
    tally->completed++;
    tally->input_tokens += reply->input_tokens;
    tally->output_tokens += output_tokens;

    add_sample(tally, LATENCY_FIRST_TOKEN, first->time - sent_at);
    for (const struct arrival *arrival = first; arrival < last; arrival++)
        add_sample(tally, LATENCY_INTER_TOKEN, arrival[1].time - arrival->time);
    if (output_tokens > 1)
        add_sample(tally, LATENCY_PER_OUTPUT_TOKEN, (last->time - first->time) / (double)(output_tokens - 1));
    add_sample(tally, LATENCY_END_TO_END, ended_at - sent_at);
    add_moments(tally, reply, output_tokens);
}

void tally_add_failure(struct tally *tally, const struct error *cause)
{
    if (tally->failed++ == 0)
        tally->first_failure = *cause;
}

static int compare_values(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static int compare_moments(const void *left, const void *right)
{
    return compare_values(&((const struct moment *)left)->time, &((const struct moment *)right)->time);
}

void tally_close(struct tally *tally, double duration)
{
    tally->duration = duration;
    for (struct samples *samples = tally->latencies; samples < tally->latencies + LATENCY_COUNT; samples++)
        if (samples->count)
            qsort(samples->values, samples->count, sizeof *samples->values, compare_values);
    if (tally->moment_count)
        qsort(tally->moments, tally->moment_count, sizeof *tally->moments, compare_moments);
}

void tally_free(struct tally *tally)
{
    for (int i = 0; i < LATENCY_COUNT; i++)
        free(tally->latencies[i].values);
    free(tally->moments);
}

struct peak tally_peak(const struct tally *tally)
{
    struct peak peak = {0};
    int streams = 0;
    double previous = 0;
    for (size_t next = 0; next < tally->moment_count;) {
        /* Chunks that were read together share a time, and count as one. */
        struct moment sum = {.time = tally->moments[next].time};
        for (; next < tally->moment_count && tally->moments[next].time == sum.time; next++) {
            sum.tokens += tally->moments[next].tokens;
            sum.streams_change += tally->moments[next].streams_change;
        }
        if (streams > peak.streams)
            peak = (struct peak){.streams = streams};
        if (streams && streams == peak.streams) {
            peak.seconds += sum.time - previous;
            peak.tokens += sum.tokens;
        }
        streams += sum.streams_change;
        previous = sum.time;
    }
    return peak;
}

double samples_mean(const struct samples *samples)
{
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += samples->values[i];
    return samples->count ? sum / (double)samples->count : NAN;
}

double samples_quantile(const struct samples *samples, double quantile)
{
    if (!samples->count)
        return NAN;
    double rank = quantile * (double)(samples->count - 1);
    double below = samples->values[(size_t)floor(rank)], above = samples->values[(size_t)ceil(rank)];
    return below + (above - below) * (rank - floor(rank));
}

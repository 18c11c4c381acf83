/* The load generator's arithmetic, on streams whose times are made up. */
#include <criterion/criterion.h>
#include <math.h>

#include "server/bench/load/tally.h"

#define assert_close(actual, expected) cr_assert(fabs((actual) - (expected)) < 1e-9, "got %g", (double)(actual))

/* Sent at time 0; one token a second from `first` to `last`. */
static void add_stream(struct tally *tally, int first, int last, int64_t reported_tokens)
{
    struct arrival arrivals[32];
    struct reply reply = {.arrivals = arrivals, .output_tokens = reported_tokens};
    for (int time = first; time <= last; time++, reply.arrived_tokens++)
        arrivals[reply.arrival_count++] = (struct arrival){time, 1};
    tally_add(tally, &reply, 0, last);
}

Test(tally, the_peak_is_every_span_in_which_the_most_streams_decode)
{
    struct tally tally = {0};
    add_stream(&tally, 1, 20, 0);
    add_stream(&tally, 5, 8, 0);
    add_stream(&tally, 12, 14, 0);
    tally_close(&tally, 20);
    struct peak peak = tally_peak(&tally);
    cr_assert_eq(peak.streams, 2);
    assert_close(peak.seconds, 3 + 2);
    assert_close(peak.tokens, 2 * (3 + 2));
    tally_free(&tally);
}

Test(tally, a_total_given_at_the_end_is_spread_over_the_chunks)
{
    struct tally tally = {0};
    add_stream(&tally, 1, 5, 15);
    tally_close(&tally, 5);
    assert_close(tally_peak(&tally).tokens, 4 * 3);
    assert_close(samples_mean(&tally.latencies[LATENCY_INTER_TOKEN]), 1);
    assert_close(samples_mean(&tally.latencies[LATENCY_PER_OUTPUT_TOKEN]), 4.0 / 14);
    tally_free(&tally);
}

Test(tally, quantiles_are_interpolated_and_single_tokens_have_no_gaps)
{
    struct tally tally = {0};
    add_stream(&tally, 10, 10, 0);
    add_stream(&tally, 1, 1, 0);
    add_stream(&tally, 4, 4, 0);
    tally_close(&tally, 10);
    const struct samples *first_token = &tally.latencies[LATENCY_FIRST_TOKEN];
    assert_close(samples_mean(first_token), 5);
    assert_close(samples_quantile(first_token, 0.5), 4);
    assert_close(samples_quantile(first_token, 0.9), 8.8);
    cr_assert(isnan(samples_quantile(&tally.latencies[LATENCY_INTER_TOKEN], 0.5)));
    cr_assert_eq(tally_peak(&tally).streams, 0);
    tally_free(&tally);
}

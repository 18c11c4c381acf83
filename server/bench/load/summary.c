#include "server/bench/load/summary.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

#define MILLISECONDS 1e3

enum { LABEL_COLUMNS = 28, CELL_COLUMNS = 11 };

/* The keys are those of vLLM's saved results. */
static const struct latency_row {
    const char *label, *key, *histogram;
} LATENCY_ROWS[LATENCY_COUNT] = {
    [LATENCY_FIRST_TOKEN] = {"first token", "ttft", "time_to_first_token_seconds"},
    [LATENCY_INTER_TOKEN] = {"inter-token", "itl", "inter_token_latency_seconds"},
    [LATENCY_PER_OUTPUT_TOKEN] = {"per output token", "tpot", "request_time_per_output_token_seconds"},
    [LATENCY_END_TO_END] = {"end to end", "e2el", "e2e_request_latency_seconds"},
};

static const struct quantile {
    const char *name;
    double value;
} QUANTILES[] = {{"median", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {0}};

/* A count or a rate of the whole run. NaN where a side does not know it. */
struct total {
    const char *label, *key;
    int decimals;
    double client, server;
};

enum { MAX_TOTALS = 16 };

/* Ends with a row that has no label. */
struct totals {
    struct total rows[MAX_TOTALS];
};

static double counter(const struct scrape *server, const char *name)
{
    return server ? scrape_counter(server, name) : NAN;
}

static struct totals gather_totals(const struct tally *client, const struct scrape *server)
{
    double input = client->input_tokens ? (double)client->input_tokens : NAN, output = (double)client->output_tokens;
    struct peak peak = tally_peak(client);
    return (struct totals){{
        {"requests completed", "completed", 0, client->completed, counter(server, "e2e_request_latency_seconds_count")},
        {"requests failed", "failed", 0, client->failed, NAN},
        {"input tokens", "total_input_tokens", 0, input, counter(server, "prompt_tokens_total")},
        {"  found in the cache", "cached_input_tokens", 0, NAN, counter(server, "prefix_cache_hits_total")},
        {"output tokens", "total_output_tokens", 0, output, counter(server, "generation_tokens_total")},
        {"preemptions", "preemptions", 0, NAN, counter(server, "num_preemptions_total")},
        {"seconds", "duration", 2, client->duration, NAN},
        {"requests/s", "request_throughput", 2, client->completed / client->duration, NAN},
        {"input and output tokens/s", "total_token_throughput", 1, (input + output) / client->duration, NAN},
        {"output tokens/s", "output_throughput", 1, output / client->duration, NAN},
        {"most streams decoding", "peak_streams", 0, peak.streams, NAN},
        {"  seconds with that many", "peak_duration", 2, peak.seconds, NAN},
        {"  output tokens/s in them", "peak_output_throughput", 1, peak.streams ? peak.tokens / peak.seconds : NAN,
         NAN},
    }};
}

static void print_cell(const char *prefix, int decimals, double value)
{
    char *text = isfinite(value) ? string_format("%s%.*f", prefix, decimals, value) : string_copy("-");
    printf(" %*s", CELL_COLUMNS, text);
    free(text);
}

static void print_totals(const struct tally *client, const struct scrape *server)
{
    printf("\n%*s %*s %*s\n", LABEL_COLUMNS, "", CELL_COLUMNS, "client", CELL_COLUMNS, "server");
    struct totals totals = gather_totals(client, server);
    for (const struct total *total = totals.rows; total->label; total++) {
        if (isnan(total->client) && isnan(total->server))
            continue;
        printf("%-*s", LABEL_COLUMNS, total->label);
        print_cell("", total->decimals, total->client);
        print_cell("", total->decimals, total->server);
        putchar('\n');
    }
}

static void print_latency(const struct latency_row *row, const struct samples *client, const struct scrape *server)
{
    printf("%-*s", LABEL_COLUMNS, row->label);
    print_cell("", 2, MILLISECONDS * samples_mean(client));
    for (const struct quantile *quantile = QUANTILES; quantile->name; quantile++)
        print_cell("", 2, MILLISECONDS * samples_quantile(client, quantile->value));
    putchar('\n');
    if (!server || isnan(scrape_mean(server, row->histogram)))
        return;

    printf("%-*s", LABEL_COLUMNS, "  by the server");
    print_cell("", 2, MILLISECONDS * scrape_mean(server, row->histogram));
    for (const struct quantile *quantile = QUANTILES; quantile->name; quantile++)
        print_cell("<= ", 0, MILLISECONDS * scrape_quantile_bound(server, row->histogram, quantile->value));
    putchar('\n');
}

void summary_print_table(const struct target *target, const struct tally *client, const struct scrape *server)
{
    printf("%s at %s%s\n", target->model, target->root, server ? "" : ", which gives none of vLLM's metrics");
    print_totals(client, server);

    printf("\n%-*s %*s", LABEL_COLUMNS, "milliseconds", CELL_COLUMNS, "mean");
    for (const struct quantile *quantile = QUANTILES; quantile->name; quantile++)
        printf(" %*s", CELL_COLUMNS, quantile->name);
    putchar('\n');
    for (int i = 0; i < LATENCY_COUNT; i++)
        print_latency(&LATENCY_ROWS[i], &client->latencies[i], server);
}

static void add_figure(cJSON *object, const char *key, int decimals, double value)
{
    if (isfinite(value))
        cJSON_AddItemToObject(object, key, decimals ? cJSON_CreateNumber(value) : json_new_integer(llround(value)));
}

static void add_latency(cJSON *object, const char *statistic, const struct latency_row *row, double seconds)
{
    char *key = string_format("%s_%s_ms", statistic, row->key);
    add_figure(object, key, 2, MILLISECONDS * seconds);
    free(key);
}

static void describe_client(cJSON *object, const struct totals *totals, const struct tally *client)
{
    for (const struct total *total = totals->rows; total->label; total++)
        add_figure(object, total->key, total->decimals, total->client);
    for (int i = 0; i < LATENCY_COUNT; i++) {
        add_latency(object, "mean", &LATENCY_ROWS[i], samples_mean(&client->latencies[i]));
        for (const struct quantile *quantile = QUANTILES; quantile->name; quantile++)
            add_latency(object, quantile->name, &LATENCY_ROWS[i],
                        samples_quantile(&client->latencies[i], quantile->value));
    }
}

static void describe_server(cJSON *object, const struct totals *totals, const struct scrape *server)
{
    for (const struct total *total = totals->rows; total->label; total++)
        add_figure(object, total->key, total->decimals, total->server);
    for (const struct latency_row *row = LATENCY_ROWS; row < LATENCY_ROWS + LATENCY_COUNT; row++) {
        add_latency(object, "mean", row, scrape_mean(server, row->histogram));
        for (const struct quantile *quantile = QUANTILES; quantile->name; quantile++)
            add_latency(object, quantile->name, row, scrape_quantile_bound(server, row->histogram, quantile->value));
    }
}

static void add_text(cJSON *object, const char *key, const char *text)
{
    cJSON_AddItemToObject(object, key, json_new_string(text, strlen(text)));
}

void summary_print_json(const struct target *target, const struct tally *client, const struct scrape *server)
{
    struct totals totals = gather_totals(client, server);
    cJSON *root = cJSON_CreateObject();
    add_text(root, "model_id", target->model);
    describe_client(root, &totals, client);
    if (client->failed)
        add_text(root, "first_failure", client->first_failure.message);
    if (server)
        describe_server(cJSON_AddObjectToObject(root, "server"), &totals, server);

    struct buffer text = {0};
    json_print(&text, root, JSON_PYTHON);
    puts(buffer_text(&text));
    buffer_free(&text);
    cJSON_Delete(root);
}

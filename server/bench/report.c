/* Prints the bench's results. The main thread. */
#include "server/bench/report.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/json.h"

static const char *const KIND_NAMES[] = {[WORK_DECODE] = "decode", [WORK_PREFILL] = "prefill"};

struct report report_begin(bool json, bool speculates)
{
    return (struct report){.models = json ? cJSON_CreateArray() : NULL, .speculates = speculates};
}

static void add_integer(cJSON *object, const char *key, int64_t value)
{
    cJSON_AddItemToObject(object, key, json_new_integer(value));
}

static cJSON *append_object(cJSON *array)
{
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(array, object);
    return object;
}

void report_model(struct report *report, const char *model, const struct engine_ranks *ranks, const char *device,
                  const struct decode_limit *limit)
{
    if (!report->models) {
        printf("\n%s on %s, which reads %.1f GB/s\n", model, device, limit->read_rate * 1e-9);
        if (ranks->size > 1)
            printf("The limits are those of one of %d ranks%s.\n", ranks->size,
                   ranks->first_alone ? ", which runs alone, with no collectives" : "");
        if (report->speculates)
            puts("A seeded head is seldom right, so these rows show what drafts cost, and not what they gain.");
        printf("%-8s %7s %7s %12s %12s %7s%s%s\n", "work", "streams", "prompt", "tokens/s", "limit", "share",
               report->speculates ? "  ms/step  drafts accepted" : "", limit->experts ? "  experts" : "");
        return;
    }
    cJSON *entry = append_object(report->models);
    cJSON_AddItemToObject(entry, "model", json_new_string(model, strlen(model)));
    cJSON_AddStringToObject(entry, "device", device);
    add_integer(entry, "tensor_parallel_size", ranks->size);
    cJSON_AddBoolToObject(entry, "collectives", ranks->size > 1 && !ranks->first_alone);
    cJSON_AddNumberToObject(entry, "read_bytes_per_second", limit->read_rate);
    add_integer(entry, "weight_bytes", (int64_t)limit->weight_bytes);
    if (limit->experts)
        add_integer(entry, "bytes_per_expert", (int64_t)limit->expert_bytes);
    add_integer(entry, "state_bytes_per_stream", (int64_t)limit->state_bytes);
    add_integer(entry, "kv_bytes_per_token", (int64_t)limit->kv_token_bytes);
    if (limit->attended_tokens) {
        add_integer(entry, "attended_tokens", limit->attended_tokens);
        add_integer(entry, "index_bytes_per_token", (int64_t)limit->index_token_bytes);
    }
    report->results = cJSON_AddArrayToObject(entry, "results");
}

static void print_row(const struct work_result *result, bool speculates)
{
    printf("%-8s %7d %7d ", KIND_NAMES[result->work.kind], result->work.streams, result->work.prompt_len);
    if (result->run_count) {
        const struct work_run *median = work_median(result);
        printf("%12.1f %12.1f %6.1f%%", work_rate(median), median->limit, 100 * work_share(median));
        if (speculates && median->steps > 0)
            printf(" %8.3f %7.2f %8.2f", 1e3 * median->seconds / median->steps, median->mean_drafts,
                   median->mean_accepted);
        if (median->mean_experts > 0)
            printf(" %8.1f", median->mean_experts);
        putchar('\n');
    } else {
        printf("    skipped: %s\n", result->skipped.message);
    }
    fflush(stdout);
}

static void add_figures(cJSON *object, const struct work_run *run, enum work_kind kind)
{
    add_integer(object, "tokens", (int64_t)run->tokens);
    cJSON_AddNumberToObject(object, "seconds", run->seconds);
    if (kind == WORK_DECODE) {
        add_integer(object, "steps", (int64_t)run->steps);
        cJSON_AddNumberToObject(object, "mean_context", run->mean_context);
        cJSON_AddNumberToObject(object, "mean_drafts", run->mean_drafts);
        cJSON_AddNumberToObject(object, "mean_accepted", run->mean_accepted);
    }
    if (run->mean_experts > 0)
        cJSON_AddNumberToObject(object, "mean_experts", run->mean_experts);
    cJSON_AddNumberToObject(object, "rate", work_rate(run));
    cJSON_AddNumberToObject(object, "limit", run->limit);
    cJSON_AddNumberToObject(object, "share", work_share(run));
}

static void describe_result(cJSON *entry, const struct work_result *result)
{
    cJSON_AddStringToObject(entry, "work", KIND_NAMES[result->work.kind]);
    add_integer(entry, "streams", result->work.streams);
    add_integer(entry, "prompt_tokens", result->work.prompt_len);
    if (!result->run_count) {
        cJSON_AddStringToObject(entry, "skipped", result->skipped.message);
        return;
    }
    add_figures(entry, work_median(result), result->work.kind);
    cJSON *runs = cJSON_AddArrayToObject(entry, "runs");
    for (int i = 0; i < result->run_count; i++)
        add_figures(append_object(runs), &result->runs[i], result->work.kind);
}

void report_result(struct report *report, const struct work_result *result)
{
    if (report->models)
        describe_result(append_object(report->results), result);
    else
        print_row(result, report->speculates);
}

void report_end(struct report *report)
{
    if (report->results) {
        struct buffer text = {0};
        json_print(&text, report->models, JSON_PYTHON);
        puts(buffer_text(&text));
        buffer_free(&text);
    }
    cJSON_Delete(report->models);
}

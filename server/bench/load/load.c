/* The flags of `deltad bench serve`, and its order of work: warm up, then the run between two readings of /metrics. */
#include "server/bench/load/load.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "server/bench/load/summary.h"
#include "server/bench/load/traffic.h"
#include "server/settings.h"

enum { MAX_DIALOGUES = 1000000, MAX_TURNS = 1000, MAX_TOKENS = 1 << 24 };

static const char USAGE[] = "Usage: deltad bench serve --url URL [flags]   put an OpenAI-compatible server under load";
static const char *const ENDPOINTS[] = {
    [BACKEND_COMPLETIONS] = "/v1/completions", [BACKEND_CHAT] = "/v1/chat/completions"};

static bool read_path(const struct setting *setting, const char *text, void *field, struct error *err)
{
    if (*text != '/')
        return error_set(err, ERROR_INVALID, "'%s' does not start with /", text);
    return setting_text(setting, text, field, err);
}

static bool read_object(const struct setting *setting, const char *text, void *field, struct error *err)
{
    (void)setting;
    cJSON **object = field;
    cJSON_Delete(*object);
    *object = json_parse(text, strlen(text), err);
    return *object && (cJSON_IsObject(*object) || error_set(err, ERROR_INVALID, "'%s' is not a JSON object", text));
}

#define FIELD(member) offsetof(struct load_options, member)

static const struct setting target_settings[] = {
    {"url", "URL", setting_text, FIELD(url), .help = "the server, such as http://127.0.0.1:8000"},
    {"base-url", "URL", setting_text, FIELD(url), .help = "the same as --url"},
    {"backend", "openai|openai-chat", setting_choice, FIELD(backend), .fallback = "openai",
     .help = "send completions or chat completions"},
    {"endpoint", "PATH", read_path, FIELD(endpoint), .help = "where to send them, if not OpenAI's path"},
    {"model", "NAME", setting_text, FIELD(model), .help = "the model to ask for (default: the first that is listed)"},
    {"api-key", "KEY", setting_text, FIELD(api_key), .help = "sent as a bearer token (default: $OPENAI_API_KEY)"},
    {"timeout", "SECONDS", setting_number, FIELD(timeout), .fallback = "3600", .minimum = 0.001, .maximum = 1e6,
     .help = "a request that takes longer fails"},
    {0},
};

static const struct setting traffic_settings[] = {
    {"num-prompts", "N", setting_integer, FIELD(conversations), .fallback = "1000", .minimum = 1,
     .maximum = MAX_DIALOGUES, .help = "conversations in the run"},
    {"num-turns", "N", setting_integer, FIELD(turns), .fallback = "1", .minimum = 1, .maximum = MAX_TURNS,
     .help = "requests in each; a later one carries the earlier ones and their replies"},
    {"max-concurrency", "N", setting_integer, FIELD(max_concurrency), .minimum = 1, .maximum = MAX_DIALOGUES,
     .help = "the most conversations at once (default: no limit)"},
    {"request-rate", "RATE", setting_number, FIELD(request_rate), .fallback = "inf", .minimum = 0.001,
     .maximum = INFINITY, .help = "conversations begun a second, as a Poisson process"},
    {"num-warmups", "N", setting_integer, FIELD(warmups), .fallback = "0", .maximum = MAX_DIALOGUES,
     .help = "requests to send first, and leave out of the figures"},
    {"json", NULL, setting_switch, FIELD(json), .help = "print JSON instead of a table"},
    {0},
};

static const struct setting request_settings[] = {
    {"random-input-len", "N", setting_integer, FIELD(input_len), .fallback = "1024", .minimum = 1,
     .maximum = MAX_TOKENS, .help = "new tokens in each prompt"},
    {"random-prefix-len", "N", setting_integer, FIELD(prefix_len), .fallback = "0", .maximum = MAX_TOKENS,
     .help = "further tokens, the same at the start of every conversation"},
    {"random-output-len", "N", setting_integer, FIELD(output_len), .fallback = "128", .minimum = 1,
     .maximum = MAX_TOKENS, .help = "the most tokens in each reply"},
    {"ignore-eos", NULL, setting_switch, FIELD(ignore_eos), .help = "ask for replies of exactly that length"},
    {"seed", "N", setting_integer, FIELD(seed), .fallback = "0", .maximum = INT32_MAX,
     .help = "decides the prompts and their times"},
    {"temperature", "T", setting_number, FIELD(temperature), .maximum = 100, .help = "sent if given"},
    {"top-k", "K", setting_integer, FIELD(top_k), .minimum = 1, .maximum = INT32_MAX, .help = "sent if given"},
    {"top-p", "P", setting_number, FIELD(top_p), .maximum = 1, .help = "sent if given"},
    {"extra-body", "JSON", read_object, FIELD(extra_body), .help = "fields to set in every request; null removes one"},
    {0},
};

/* Every conversation under way holds a socket. */
static void allow_many_sockets(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool check_failures(const struct tally *tally, struct error *err)
{
    return !tally->failed || error_set(err, ERROR_UNAVAILABLE, "%d of %d requests failed; the first: %s", tally->failed,
                                       tally->failed + tally->completed, tally->first_failure.message);
}

/* Its prompts are not the run's, which would otherwise be found in the server's cache. */
static bool warm_up(const struct dialogue_source *source, struct error *err)
{
    const struct traffic_plan plan = {"warming up", MAX_DIALOGUES, source->options->warmups, .turns = 1,
                                      .rate = INFINITY};
    struct tally tally = {0};
    bool ok = traffic_run(source, &plan, &tally, err) && check_failures(&tally, err);
    tally_free(&tally);
    return ok || error_wrap(err, "while warming up");
}

static bool measure(const struct dialogue_source *source, struct error *err)
{
    const struct load_options *options = source->options;
    const struct traffic_plan plan = {"measuring", 0, options->conversations, options->turns, options->request_rate};
    struct tally tally = {0};
    struct scrape scrape = {0};
    bool scraped = scrape_add(&scrape, source->target, -1);
    bool ok = traffic_run(source, &plan, &tally, err);
    if (ok) {
        scraped = scraped && scrape_add(&scrape, source->target, 1) && scrape.count;
        (options->json ? summary_print_json : summary_print_table)(source->target, &tally, scraped ? &scrape : NULL);
        fflush(stdout);
        ok = check_failures(&tally, err);
    }
    scrape_free(&scrape);
    tally_free(&tally);
    return ok;
}

static bool run(struct load_options *options, struct error *err)
{
    if (!options->url)
        return error_set(err, ERROR_INVALID, "name a server, as in: deltad bench serve --url http://127.0.0.1:8000");
    if (!options->endpoint)
        options->endpoint = ENDPOINTS[options->backend];
    allow_many_sockets();
    signal(SIGPIPE, SIG_IGN);

    struct target target;
    struct dialogue_source source = {.options = options, .target = &target};
    bool ok = target_open(&target, options, err);
    if (ok) {
        words_choose(&source.words, &target);
        ok = (!options->warmups || warm_up(&source, err)) && measure(&source, err);
    }
    target_close(&target);
    return ok;
}

int load_main(int argc, char **argv)
{
    struct load_options options = {.api_key = getenv("OPENAI_API_KEY"), .temperature = NAN, .top_p = NAN};
    const struct setting_group groups[] = {{"Server", target_settings, &options},
                                           {"Run", traffic_settings, &options},
                                           {"Requests", request_settings, &options},
                                           {0}};
    if (settings_ask_for_help(argc, argv)) {
        settings_print_help(USAGE, groups);
        return EXIT_SUCCESS;
    }
    struct error err;
    bool ok = settings_parse(groups, argc, argv, &err) && run(&options, &err);
    cJSON_Delete(options.extra_body);
    return ok ? EXIT_SUCCESS : settings_report_failure(&err);
}

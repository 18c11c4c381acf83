#include "server/serve.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/build.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/check.h"
#include "server/api/api.h"
#include "server/hosts.h"
#include "server/hub/hub.h"
#include "server/lifecycle.h"
#include "server/settings.h"
#include "server/systemd.h"

struct serve_settings {
    const char *model, *revision, *config;
    struct setting_words names;
    const char *chat_template;
    cJSON *template_kwargs, *sampling_overrides;
    bool accepts_any_name, forces_answer;
    const char *host;
    int port;
    double shutdown_timeout;
    enum log_level log_level;
    enum log_format log_format;
    struct engine_options engine;
    struct buffer unused_flags;
    struct policy policy;
};

#define FIELD(member) offsetof(struct serve_settings, member)

static const struct setting server_settings[] = {
    {"model", "MODEL", setting_text, FIELD(model), .positional = true,
     .help = "a checkpoint's folder, GGUF file or hub name"},
    {"revision", "REVISION", setting_text, FIELD(revision),
     .help = "the branch, tag or commit of a hub name, if not main"},
    {"config", "FILE", setting_file, FIELD(config),
     .help = "a YAML file whose keys are these flags; a flag overrides it"},
    {"served-model-name", "NAME...", setting_list, FIELD(names), .help = "what clients call the model, if not MODEL"},
    {"accept-any-model-name", NULL, setting_switch, FIELD(accepts_any_name),
     .help = "serve a request whatever model it names"},
    {"force-answer", NULL, setting_switch, FIELD(forces_answer),
     .help = "when a turn ends inside its reasoning, close that and let the model answer"},
    {"chat-template", "FILE", setting_text, FIELD(chat_template),
     .help = "a Jinja template, or its text, in place of the checkpoint's"},
    {"default-chat-template-kwargs", "JSON", setting_object, FIELD(template_kwargs),
     .help = "the template's variables, where a request does not set them"},
    {"override-generation-config", "JSON", setting_object, FIELD(sampling_overrides),
     .help = "sampling defaults, in place of the checkpoint's"},
    {"host", "ADDRESS", setting_text, FIELD(host), .fallback = "127.0.0.1", .help = "the address to listen on"},
    {"port", "PORT", setting_integer, FIELD(port), .fallback = "8000", .maximum = 65535,
     .help = "the port to listen on; 0 takes a free one"},
    {"shutdown-timeout", "SECONDS", setting_number, FIELD(shutdown_timeout), .fallback = "30", .maximum = 1e6,
     .help = "how long open requests may go on after SIGTERM"},
    {"log-level", "debug|info|warning|error", setting_choice, FIELD(log_level), .fallback = "info",
     .help = "the least serious lines to log"},
    {"log-format", "text|json", setting_choice, FIELD(log_format), .fallback = "text",
     .help = "json logs one object a line"},
    {0},
};

static const char usage[] = "Usage: deltad [serve] MODEL [flags]   serve a model through an OpenAI-compatible API\n"
                            "       deltad plan MODEL [flags]      print how serving it would divide memory\n"
                            "       deltad pull MODEL [flags]      download a model and print its folder\n"
                            "       deltad bench [flags]           measure the engine against its device's limits\n"
                            "       deltad --version               print the name of this build";

static void announce(const struct served_model *model, const struct listener *listener)
{
    const struct engine_info *info = engine_info(model->engine);
    log_info("serving %s on %s, with a context of %d tokens and up to %d requests at once", model->names[0],
             info->device, info->context_len, info->slots);
    log_info("listening on %s", listener->url);
    log_info("try: curl %s/v1/chat/completions -d '{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]}'",
             listener->url);

    char *status = string_format("serving %s on %s at %s", model->names[0], info->device, listener->url);
    systemd_ready(status);
    free(status);
}

static bool serve_until_stopped(const struct serve_settings *settings, const struct served_model *model,
                                const struct listener *listener, struct error *err)
{
    lifecycle_catch_signals();
    struct api *api = api_start(model, listener, &settings->policy, lifecycle_abort, err);
    if (!api)
        return false;
    announce(model, listener);
    log_never_wait();
    lifecycle_run(api, model->engine, settings->shutdown_timeout);
    api_stop(api);

    /* The device may be stuck, and so would be any exit handler that calls its driver. */
    if (engine_failure(model->engine)) {
        systemd_status(engine_failure(model->engine)->message);
        engine_abandon(model->engine);
        log_error("exiting because the engine has failed");
        _Exit(EXIT_FAILURE);
    }
    log_info("stopped");
    return true;
}

static struct served_model_options model_options(const struct serve_settings *settings, const char *folder)
{
    struct served_model_options options = {
        .root = settings->model,
        .names = settings->names.items,
        .name_count = settings->names.count,
        .chat_template = settings->chat_template,
        .template_kwargs = settings->template_kwargs,
        .sampling_overrides = settings->sampling_overrides,
        .accepts_any_name = settings->accepts_any_name,
        .forces_answer = settings->forces_answer,
        .engine = settings->engine,
    };
    options.engine.folder = folder;
    return options;
}

static char *find_checkpoint(const struct serve_settings *settings, struct error *err)
{
    return hub_resolve(settings->model, settings->revision,
                       settings->engine.dummy_weights ? HUB_WITHOUT_WEIGHTS : HUB_RUNNABLE_MODEL, err);
}

static bool follow_first_host(const struct serve_settings *settings, struct error *err)
{
    struct engine_options options = settings->engine;
    char *folder = find_checkpoint(settings, err);
    options.folder = folder;
    bool followed = folder && hosts_follow(&options, settings->shutdown_timeout, err);
    free(folder);
    return followed;
}

static bool load_and_serve(const struct serve_settings *settings, const struct listener *listener, struct error *err)
{
    char *folder = find_checkpoint(settings, err);
    if (!folder)
        return false;

    struct served_model_options options = model_options(settings, folder);
    /* Before the tokenizer is read, whose faults would be mere symptoms of another family or format. */
    struct served_model *model = checkpoint_check(folder, err) ? served_model_open(&options, err) : NULL;
    bool served = model && serve_until_stopped(settings, model, listener, err);
    if (model)
        served_model_close(model);
    free(folder);
    return served;
}

static bool open_listener(struct listener *listener, const struct serve_settings *settings, struct error *err)
{
    int passed;
    if (!systemd_passed_socket(&passed, err))
        return false;
    return passed == SYSTEMD_NO_SOCKET ? listener_bind(listener, settings->host, settings->port, err)
                                       : listener_adopt(listener, passed, err);
}

static bool serve(struct serve_settings *settings, struct error *err)
{
    if (!settings->model)
        return error_set(err, ERROR_INVALID, "name a model to serve: deltad MODEL; --help says more");

    log_info("version %s", build_id());
    lifecycle_begin();
    systemd_begin_loading();
    if (settings->engine.ranks.host > 0)
        return follow_first_host(settings, err);
    struct listener listener;
    if (!open_listener(&listener, settings, err))
        return false;
    bool served = policy_open(&settings->policy, &listener, err) && load_and_serve(settings, &listener, err);
    listener_close(&listener);
    return served;
}

/* Opens what serving opens before the engine, but for the port, which a running daemon may hold. */
static bool check_server(struct serve_settings *settings, struct served_model_options *options, struct error *err)
{
    struct listener listener;
    if (!listener_bind(&listener, settings->host, 0, err))
        return false;
    bool usable = policy_open(&settings->policy, &listener, err) && checkpoint_check(options->engine.folder, err);
    listener_close(&listener);
    struct served_model *model = usable ? served_model_open_text(options, err) : NULL;
    if (!model)
        return false;
    options->engine.tokenizer_size = tokenizer_size(model->tokenizer);
    served_model_close(model);
    return true;
}

/* Weights are never downloaded for this. Where they are absent, the config's shapes stand for their headers. */
static bool plan(struct serve_settings *settings, struct error *err)
{
    if (!settings->model)
        return error_set(err, ERROR_INVALID, "name a model to plan for: deltad plan MODEL");
    char *folder = hub_resolve(settings->model, settings->revision, HUB_WITHOUT_WEIGHTS, err);
    if (!folder)
        return false;

    struct served_model_options options = model_options(settings, folder);
    struct buffer report = {0};
    bool checked = !settings->config || check_server(settings, &options, err);
    bool planned = checked && engine_plan(&options.engine, &report, err);
    /* A configuration that names a folder without its weights would not start. */
    bool needs_weights = settings->config && strcmp(folder, settings->model) == 0;
    if (checked && !planned && err->kind == ERROR_NOT_FOUND && !options.engine.dummy_weights && !needs_weights) {
        log_info("%s; planning for the weights that config.json describes", err->message);
        options.engine.dummy_weights = options.engine.weights_to_come = true;
        planned = engine_plan(&options.engine, &report, err);
    }
    fputs(buffer_text(&report), stdout);
    buffer_free(&report);
    free(folder);
    return planned;
}

static int run_command(bool (*command)(struct serve_settings *, struct error *), int argc, char **argv)
{
    struct serve_settings settings = {0};
    const struct setting_group groups[] = {{"Server", server_settings, &settings},
                                           {"Access and overload", policy_settings, &settings.policy},
                                           {"Engine", engine_settings, &settings.engine},
                                           {"Several hosts", host_settings, &settings.engine.ranks},
                                           {"From vLLM", vllm_settings, &settings.unused_flags},
                                           {0}};
    if (settings_ask_for_help(argc, argv)) {
        settings_print_help(usage, groups);
        return EXIT_SUCCESS;
    }

    struct error err;
    bool parsed = settings_parse(groups, argc, argv, &err);
    log_set_level(settings.log_level);
    log_set_format(settings.log_format);
    if (parsed && settings.unused_flags.length)
        log_info("these flags concern only vLLM, and have no effect:%s", buffer_text(&settings.unused_flags));
    hosts_find_secret(&settings.engine.ranks);
    bool succeeded = parsed && command(&settings, &err);
    if (!succeeded)
        systemd_status(err.message);
    policy_close(&settings.policy);
    hosts_release(&settings.engine.ranks);
    free((void *)settings.names.items);
    cJSON_Delete(settings.template_kwargs);
    cJSON_Delete(settings.sampling_overrides);
    buffer_free(&settings.unused_flags);
    return succeeded ? EXIT_SUCCESS : settings_report_failure(&err);
}

int serve_main(int argc, char **argv)
{
    return run_command(serve, argc, argv);
}

int plan_main(int argc, char **argv)
{
    return run_command(plan, argc, argv);
}

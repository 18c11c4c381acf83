/* Which files a model needs, and whether the cache or the hub provides them. One walk serves both. */
#include "server/hub/hub.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/json.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/check.h"
#include "server/hub/cache.h"
#include "server/hub/transfer.h"

#define DEFAULT_ENDPOINT "https://huggingface.co"
#define WEIGHTS_INDEX "model.safetensors.index.json"
#define SINGLE_WEIGHTS "model.safetensors"

struct pull {
    const char *repository;
    enum hub_files files;
    struct hub_cache cache;
    struct hub_client *client;
    cJSON *listing;        /* the hub's description of the commit; NULL while only the cache is read */
    const char *uncertain; /* an optional file that the cache lacks and the commit may have */
};

struct download {
    struct hub_client *client;
    const char *file, *path;
    struct hub_file_facts facts;
};

/* NULL if unset or empty. */
static const char *environment(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_offline(void)
{
    const char *value = environment("HF_HUB_OFFLINE");
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static char *find_cache_root(struct error *err)
{
    static const struct {
        const char *variable, *below;
    } places[] = {{"HF_HUB_CACHE", ""},
                  {"HF_HOME", "/hub"},
                  {"XDG_CACHE_HOME", "/huggingface/hub"},
                  {"HOME", "/.cache/huggingface/hub"}};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        const char *base = environment(places[i].variable);
        if (base)
            return string_format("%s%s", base, places[i].below);
    }
    error_format(err, ERROR_INVALID, "it is no folder, and there is no place for the hub cache; set HF_HOME");
    return NULL;
}

static bool write_download(void *context, FILE *out, struct error *err)
{
    const struct download *download = context;
    log_info("downloading %s", download->file);
    if (!hub_client_get(download->client, download->path, out, download->file, err))
        return false;
    int64_t received = ftello(out), promised = download->facts.size;
    return promised < 0 || received == promised ||
           error_set(err, ERROR_UNAVAILABLE, "the hub sent %" PRId64 " bytes instead of %" PRId64, received, promised);
}

static bool download_file(struct pull *pull, const char *file, struct error *err)
{
    char *path = string_format("%s/resolve/%s/%s", pull->repository, pull->cache.commit, file);
    struct download download = {.client = pull->client, .file = file, .path = path};
    bool stored = hub_client_describe(pull->client, path, &download.facts, err) &&
                  hub_cache_store(&pull->cache, file, download.facts.etag, write_download, &download, err);
    free(path);
    return stored || error_wrap(err, "%s", file);
}

static bool is_listed(const struct pull *pull, const char *file)
{
    const cJSON *sibling;
    cJSON_ArrayForEach(sibling, json_get(pull->listing, "siblings")) {
        const char *name = json_get_string(sibling, "rfilename");
        if (name && strcmp(name, file) == 0)
            return true;
    }
    return false;
}

static bool need(struct pull *pull, const char *file, struct error *err)
{
    if (hub_cache_has(&pull->cache, file))
        return true;
    if (!pull->listing)
        return error_set(err, ERROR_NOT_FOUND, "%s is not in %s", file, pull->cache.folder);
    if (!is_listed(pull, file))
        return error_set(err, ERROR_NOT_FOUND, "the repository has no %s", file);
    return download_file(pull, file, err);
}

static bool want(struct pull *pull, const char *file, struct error *err)
{
    if (pull->listing)
        return is_listed(pull, file) ? need(pull, file, err) : hub_cache_mark_absent(&pull->cache, file, err);
    if (!hub_cache_has(&pull->cache, file) && !hub_cache_knows_absent(&pull->cache, file))
        pull->uncertain = file;
    return true;
}

static bool need_shards(struct pull *pull, const cJSON *index, struct error *err)
{
    const cJSON *weight_map = json_get(index, "weight_map"), *tensor;
    if (!cJSON_IsObject(weight_map))
        return error_set(err, ERROR_INVALID, WEIGHTS_INDEX " has no weight_map");
    cJSON_ArrayForEach(tensor, weight_map) {
        if (!cJSON_IsString(tensor) || !hub_is_plain_name(tensor->valuestring))
            return error_set(err, ERROR_INVALID, WEIGHTS_INDEX " gives %s no plain file name", tensor->string);
        if (!need(pull, tensor->valuestring, err))
            return false;
    }
    return true;
}

static bool need_weights(struct pull *pull, struct error *err)
{
    if (!hub_cache_has(&pull->cache, WEIGHTS_INDEX) && !is_listed(pull, WEIGHTS_INDEX))
        return need(pull, SINGLE_WEIGHTS, err);
    if (!need(pull, WEIGHTS_INDEX, err))
        return false;

    char *snapshot = hub_cache_snapshot(&pull->cache), *path = string_format("%s/" WEIGHTS_INDEX, snapshot);
    cJSON *index = json_parse_file(path, err);
    bool provided = index && need_shards(pull, index, err);
    cJSON_Delete(index);
    free(path);
    free(snapshot);
    return provided;
}

static bool worth_downloading(const struct pull *pull, struct error *err)
{
    if (pull->files != HUB_RUNNABLE_MODEL || !pull->listing)
        return true;
    char *snapshot = hub_cache_snapshot(&pull->cache);
    bool runs = checkpoint_check(snapshot, err);
    free(snapshot);
    return runs;
}

static bool provide_files(struct pull *pull, struct error *err)
{
    return need(pull, "config.json", err) && worth_downloading(pull, err) && need(pull, "tokenizer.json", err) &&
           want(pull, "tokenizer_config.json", err) && want(pull, "generation_config.json", err) &&
           want(pull, "chat_template.jinja", err) && (pull->files == HUB_WITHOUT_WEIGHTS || need_weights(pull, err));
}

static bool fetch_listing(struct pull *pull, struct error *err)
{
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return error_set(err, ERROR_SYSTEM, "cannot hold the hub's reply: %m");
    char *path = string_format("api/models/%s/revision/main", pull->repository);
    bool answered = hub_client_get(pull->client, path, out, NULL, err);
    fclose(out);
    pull->listing = answered ? json_parse(text, length, err) : NULL;
    if (answered && !pull->listing)
        error_prefix(err, "the hub's list of files");
    free(path);
    free(text);
    return pull->listing != NULL;
}

static bool provide_from_hub(struct pull *pull, struct error *err)
{
    if (is_offline())
        return error_set(err, ERROR_UNAVAILABLE, "HF_HUB_OFFLINE is set");
    const char *endpoint = environment("HF_ENDPOINT");
    pull->client = hub_client_open(endpoint ? endpoint : DEFAULT_ENDPOINT, environment("HF_TOKEN"), err);
    bool provided = pull->client && fetch_listing(pull, err) &&
                    hub_cache_select_commit(&pull->cache, json_get_string(pull->listing, "sha"), err) &&
                    provide_files(pull, err) && hub_cache_save_ref(&pull->cache, err);
    cJSON_Delete(pull->listing);
    hub_client_close(pull->client);
    return provided;
}

/* Another program may have filled the cache without noting which optional files the commit lacks. Then the hub is
 * asked, but the model starts without its answer. */
static bool provide(struct pull *pull, struct error *err)
{
    bool usable = provide_files(pull, err);
    if (usable && !pull->uncertain)
        return true;
    if (!usable && is_offline())
        return error_wrap(err, "HF_HUB_OFFLINE is set");

    struct hub_cache cached = pull->cache;
    if (provide_from_hub(pull, err))
        return true;
    if (usable)
        log_warning("%s: going on without %s: %s", pull->repository, pull->uncertain, err->message);
    pull->cache = cached;
    return usable;
}

char *hub_resolve(const char *model, enum hub_files files, struct error *err)
{
    if (access(model, F_OK) == 0)
        return string_copy(model);

    struct pull pull = {.repository = model, .files = files};
    char *root = find_cache_root(err), *folder = NULL;
    if (root && hub_cache_open(&pull.cache, root, model, err) && provide(&pull, err)) {
        log_info("%s is at commit %s", model, pull.cache.commit);
        folder = hub_cache_snapshot(&pull.cache);
    } else {
        error_prefix(err, "model %s", model);
    }
    hub_cache_close(&pull.cache);
    free(root);
    return folder;
}

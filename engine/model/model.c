/* Brings a model up. All that can be refused is refused before any weight is read. The thread that opens the runner. */
#include "engine/model/model.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/model/region.h"
#include "engine/model/source.h"
#include "engine/model/speculation.h"
#include "kernels/cpu/host_memory.h"

/* What a rank has, and needs for its weights. */
struct room {
    size_t free_bytes, total_bytes, host_bytes, weight_bytes;
};

static void measure_room(struct plan_request *request, const struct backend *backend)
{
    size_t sharers = ranks_on_a_host(&request->options->ranks);
    request->host_bytes = host_memory_available("") / sharers;
    backend->ops->memory(backend->device, &request->free_bytes, &request->total_bytes);
    if (request->on_host)
        request->free_bytes /= sharers;
}

static bool keep_least_room(struct plan_request *request, const struct model *model, struct error *err)
{
    struct room rooms[MAX_RANKS];
    rooms[model->shard.rank] =
        (struct room){request->free_bytes, request->total_bytes, request->host_bytes, request->weight_bytes};
    if (!backend_gather(model->backend, rooms, sizeof *rooms, err))
        return false;
    for (const struct room *room = rooms; room < rooms + model->shard.size; room++) {
        request->free_bytes = MIN(request->free_bytes, room->free_bytes);
        request->total_bytes = MIN(request->total_bytes, room->total_bytes);
        request->host_bytes = MIN(request->host_bytes, room->host_bytes);
        request->weight_bytes = MAX(request->weight_bytes, room->weight_bytes);
    }
    return true;
}

/* All ranks run the same steps, so rank 0 plans for the one with the least room, and the others follow. */
static bool plan_with_peers(struct model *model, const struct plan_request *request, struct error *err)
{
    struct memory_plan plans[MAX_RANKS] = {0};
    struct plan_request least = *request;
    int rank = model->shard.rank;
    if (!keep_least_room(&least, model, err) || (rank == 0 && !memory_plan_make(plans, &least, err)) ||
        !backend_gather(model->backend, plans, sizeof *plans, err))
        return false;
    model->plan = plans[0];
    return rank == 0 || memory_plan_follow(&model->plan, request, plans, err);
}

static bool make_request(struct plan_request *request, struct model *model, const struct engine_options *options,
                         const struct weight_source *source, struct error *err)
{
    const struct backend *backend = model->backend;
    *request = (struct plan_request){
        .config = &model->config,
        .options = options,
        .drafts = model->speculation.drafts,
        .on_host = backend_is_host(backend),
        .activation_format = backend->ops->activation_format,
        .workspace_bytes = backend->ops->workspace_bytes,
        .device = backend->device,
    };
    measure_room(request, backend);
    if (!shard_config(&model->config, source->config, source->shard.size, err) ||
        !weights_measure(source, backend->ops, &request->weight_bytes, err) ||
        !host_table_measure(&request->table, source, backend, err))
        return false;
    if (options->weights_to_come && request->on_host)
        request->table = (struct table_size){.mapped_bytes = request->table.copied_bytes};
    return true;
}

static bool plan_memory(struct model *model, const struct engine_options *options, const struct weight_source *source,
                        struct error *err)
{
    struct plan_request request;
    return make_request(&request, model, options, source, err) &&
           (model->backend->peers ? plan_with_peers(model, &request, err)
                                  : memory_plan_make(&model->plan, &request, err));
}

/* Whether plan_memory() would find room. Every rank gets rank 0's answer. */
static bool try_plan(bool *fits, struct model *model, const struct engine_options *options,
                     const struct weight_source *source, struct error *err)
{
    struct plan_request request;
    if (!make_request(&request, model, options, source, err) ||
        (model->backend->peers && !keep_least_room(&request, model, err)))
        return false;
    bool answers[MAX_RANKS] = {0};
    answers[model->shard.rank] = memory_plan_make(&(struct memory_plan){0}, &request, &(struct error){0});
    bool gathered = backend_gather(model->backend, answers, sizeof *answers, err);
    *fits = answers[0];
    return gathered;
}

/* A head that nobody asked for must not keep the model from starting. `config` is the source's. */
static bool drop_head_without_room(struct model *model, const struct engine_options *options, struct config *config,
                                   const struct weight_source *source, struct error *err)
{
    bool fits = options->speculation.method != SPECULATION_AUTO || !config->mtp;
    if (!fits && !try_plan(&fits, model, options, source, err))
        return false;
    if (fits)
        return true;

    config->mtp = false;
    model->speculation = (struct engine_speculation){.method = SPECULATION_OFF};
    if (!try_plan(&fits, model, options, source, err))
        return false;
    if (fits && model->shard.rank == 0)
        log_warning("speculative decoding is off, as these settings leave no memory for the MTP head");
    return true;
}

/* The host memory that is missing may be held by the daemon that this plan is to replace. */
static bool plan_ahead(struct model *model, const struct engine_options *options, const struct weight_source *source,
                       struct error *err)
{
    struct plan_request request;
    if (!make_request(&request, model, options, source, err))
        return false;
    if (memory_plan_make(&model->plan, &request, err))
        return true;

    request.host_bytes = host_memory_if_idle("") / ranks_on_a_host(&options->ranks);
    if (request.on_host)
        request.free_bytes = request.host_bytes;
    struct error ignored;
    if (!memory_plan_make(&model->plan, &request, &ignored))
        return false;
    log_warning(
        "this plan is for an idle host: it needs memory that is in use, perhaps by a running deltad. As things are, %s",
        err->message);
    return true;
}

static bool allocate(struct model *model, struct error *err)
{
    const struct ops *ops = model->backend->ops;
    struct device *device = model->backend->device;
    const struct memory_plan *plan = &model->plan;
    const struct {
        const char *purpose;
        size_t bytes;
    } wanted[MODEL_ALLOCATIONS] = {
        [MEMORY_WEIGHTS] = {"weights", plan->weight_bytes},
        [MEMORY_BUFFERS] = {"activations", plan->buffer_bytes},
        [MEMORY_SLOTS] = {"state slots", plan->state_bytes},
        [MEMORY_BLOCKS] = {"KV pages", plan->blocks * plan->block_bytes},
    };
    if (!backend_reserve(model->backend, &plan->workload)) {
        const char *cause = ops->failure(device);
        return error_set(err, ERROR_DEVICE, "cannot reserve the device's workspace: %s", cause ? cause : "no room");
    }
    for (int i = 0; i < MODEL_ALLOCATIONS; i++) {
        model->memory[i] = ops->allocate(device, wanted[i].bytes);
        if (!model->memory[i])
            return error_set(err, ERROR_DEVICE,
                             "cannot allocate %.2f GiB for the %s, though it was free a moment ago; is another program "
                             "taking the device's memory?",
                             gibibytes(wanted[i].bytes), wanted[i].purpose);
    }
    return true;
}

static bool map_host_tier(struct model *model, struct error *err)
{
    size_t bytes = model->plan.host_blocks * model->plan.block_bytes;
    if (!bytes)
        return true;
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return error_set(err, ERROR_SYSTEM,
                         "cannot map %.2f GiB for the cache's host tier: %s; lower --kv-offloading-size",
                         gibibytes(bytes), strerror(errno));
    madvise(mapping, bytes, MADV_HUGEPAGE); /* Faults on small pages would cost more than the copies. */
    model->host_tier = mapping;
    model->transfers = memory_new(model->plan.capacity.limits.transfers, sizeof *model->transfers);
    return true;
}

static void place_buffers(struct model *model)
{
    const struct capacity *capacity = &model->plan.capacity;
    buffers_place(&model->buffers, model->memory[MEMORY_BUFFERS], &model->config, capacity);
    char *next = model->memory[MEMORY_SLOTS];
    for (int i = 0; i < config_count_layers(&model->config, LAYER_DELTANET); i++)
        next += slot_memory_place(&model->slots[i], next, &model->config, capacity);

    /* So that a kernel which loads an entry ahead of its need finds a real block there. */
    const struct backend *backend = model->backend;
    size_t slots = capacity->limits.segments;
    backend->ops->fill(backend->device, model->buffers.page_table, 0, slots * capacity->max_pages * sizeof(int32_t));
    backend->ops->fill(backend->device, model->buffers.cursors, 0, slots * sizeof(struct cursor));
    if (model->buffers.expert_tally)
        backend->ops->fill(backend->device, model->buffers.expert_tally, 0, sizeof(uint32_t));
    /* So that a rank which is timed alone finds the others' ballots empty. */
    if (model->buffers.ballots)
        backend->ops->fill(backend->device, model->buffers.ballots, 0, capacity->ranks * slots * sizeof(struct ballot));
}

static bool load(struct model *model, const struct engine_options *options, const struct weight_source *source,
                 struct error *err)
{
    if (!plan_memory(model, options, source, err))
        return false;
    if (model->shard.rank == 0)
        memory_plan_log(&model->plan);
    if (!allocate(model, err) || !map_host_tier(model, err))
        return false;
    place_buffers(model);
    return weights_measure_reads(source, model->backend->ops, &model->reads, err) &&
           weights_load(&model->weights, source, model->backend, model->memory[MEMORY_WEIGHTS], err) &&
           host_table_open(&model->table, source, model->backend, err);
}

/* Calls `use` with the checkpoint open. */
static bool with_checkpoint(struct model *model, const struct engine_options *options,
                            bool (*use)(struct model *, const struct engine_options *, const struct weight_source *,
                                        struct error *),
                            struct error *err)
{
    struct model_source source;
    if (!model_source_open(&source, options, err))
        return false;
    const struct peers *peers = model->backend->peers;
    model->shard = (struct shard){peers ? peers->rank : 0, ranks_in_all(&options->ranks)};
    struct weight_source weights = {&source.config, source.files, model->shard, &source.quantization};
    bool ok = speculation_choose(&model->speculation, &source, options, err) &&
              drop_head_without_room(model, options, &source.config, &weights, err) &&
              use(model, options, &weights, err);
    model_source_close(&source);
    return ok;
}

bool model_plan(struct memory_plan *plan, const struct engine_options *options, const struct backend *backend,
                struct error *err)
{
    struct model *model = memory_new(1, sizeof *model);
    model->backend = backend;
    bool ok = with_checkpoint(model, options, plan_ahead, err);
    *plan = model->plan;
    free(model);
    return ok;
}

bool model_open(struct model *model, const struct engine_options *options, const struct backend *backend,
                struct error *err)
{
    model->backend = backend;
    model->fp8_activations = !options->no_fp8_activations;
    return with_checkpoint(model, options, load, err);
}

void model_close(struct model *model)
{
    if (model->host_tier)
        munmap(model->host_tier, model->plan.host_blocks * model->plan.block_bytes);
    free(model->transfers);
    host_table_close(&model->table, model->backend);
    for (int i = 0; i < MODEL_ALLOCATIONS; i++)
        if (model->memory[i])
            model->backend->ops->release(model->backend->device, model->memory[i]);
}

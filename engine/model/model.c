/* Brings a model up. All that can be refused is refused before any weight is read. The thread that opens the runner. */
#include "engine/model/model.h"

#include "engine/model/region.h"

static const struct shard ONLY_RANK = {.rank = 0, .size = 1};

static bool plan_memory(struct model *model, const struct engine_options *options, const struct weight_source *source,
                        struct error *err)
{
    const struct backend *backend = model->backend;
    struct plan_request request = {
        .config = &model->config,
        .options = options,
        .on_host = backend_is_host(backend),
        .activation_format = backend->ops->activation_format,
        .workspace_bytes = backend->ops->workspace_bytes,
        .device = backend->device,
    };
    backend->ops->memory(backend->device, &request.free_bytes, &request.total_bytes);
    if (!weights_measure(source, backend->ops, &request.weight_bytes, err) ||
        !memory_plan_make(&model->plan, &request, err))
        return false;
    memory_plan_log(&model->plan);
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
    if (!ops->reserve(device, &plan->workload)) {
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
}

static bool load(struct model *model, const struct engine_options *options, const struct weight_source *source,
                 struct error *err)
{
    if (!shard_config(&model->config, source->config, source->shard.size, err) ||
        !plan_memory(model, options, source, err) || !allocate(model, err))
        return false;
    place_buffers(model);
    return weights_load(&model->weights, source, model->backend, model->memory[MEMORY_WEIGHTS], err);
}

bool model_open(struct model *model, const struct engine_options *options, const struct backend *backend,
                struct error *err)
{
    model->backend = backend;
    struct config config;
    if (!(options->shape ? config_published(&config, options->shape, err) : config_read(&config, options->folder, err)))
        return false;

    bool seeded = options->shape || options->dummy_weights;
    struct safetensors *files = seeded ? NULL : safetensors_open(options->folder, err);
    bool ok = (seeded || files) && load(model, options, &(struct weight_source){&config, files, ONLY_RANK}, err);
    safetensors_close(files);
    return ok;
}

void model_close(struct model *model)
{
    for (int i = 0; i < MODEL_ALLOCATIONS; i++)
        if (model->memory[i])
            model->backend->ops->release(model->backend->device, model->memory[i]);
}

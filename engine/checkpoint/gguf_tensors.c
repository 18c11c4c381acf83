/* Undoes what llama.cpp's converter did to a checkpoint's tensors: it renamed them, dropped dimensions of 1, stacked
 * the experts and some pairs, tiled the value heads, applied the vectors' transforms, and moved the n-gram hash into
 * the metadata. Any thread. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/checkpoint/check.h"
#include "engine/checkpoint/gguf.h"
#include "engine/checkpoint/gguf_blocks.h"
#include "engine/checkpoint/gguf_names.h"

static bool refuse_shape(const struct tensor *tensor, struct error *err)
{
    return error_set(err, ERROR_INVALID, "%s: tensor %s has a shape that the metadata does not call for", tensor->path,
                     tensor->name);
}

static bool mark_tiling(struct tensor *tensor, enum change change, const struct config *config, struct error *err)
{
    size_t row_bytes = tensor->bytes / tensor->shape.sizes[0],
           key_rows = 2 * (size_t)config->key_heads * DELTANET_HEAD_DIM;
    struct tiling tiling = {
        .key_heads = config->key_heads,
        .ratio = config->value_heads / config->key_heads,
        .period_bytes = change == TILED_COLUMNS ? row_bytes : tensor->bytes,
        .first_byte = change == TILED_CHANNELS || change == TILED_CONV ? key_rows * row_bytes : 0,
        .within_blocks = change == TILED_COLUMNS && !tensor->has_format,
    };
    tensor->tiling = tiling;
    return tiling.within_blocks || !tensor->bytes ||
           (tiling.first_byte < tiling.period_bytes &&
            (tiling.period_bytes - tiling.first_byte) % config->value_heads == 0) ||
           refuse_shape(tensor, err);
}

static bool add_experts(struct tensors *to, const struct tensor *stack, const char *scope,
                        const struct conversion *conversion, const struct config *config, struct error *err)
{
    int each = conversion->change == STACKED_GATE_UP ? 2 : 1, count = config->experts * each;
    const int64_t *sizes = stack->shape.sizes;
    if (stack->shape.dimensions != 3 || !count || sizes[0] != config->experts || sizes[1] % each)
        return refuse_shape(stack, err);
    struct tensor tensor = *stack;
    tensor.shape = (struct tensor_shape){2, {sizes[1] / each, sizes[2]}};
    tensor.bytes /= count;
    for (int i = 0; i < count; i++, tensor.offset += tensor.bytes) {
        tensor.name =
            string_format("%smlp.experts.%d.%s", scope, i / each, i % each ? "up_proj.weight" : conversion->name);
        tensors_add(to, tensor);
    }
    return true;
}

static bool add_converted(struct tensors *to, struct tensor tensor, const char *scope,
                          const struct conversion *conversion, const struct config *config, struct error *err)
{
    enum change change = conversion->change;
    if (change == STACKED || change == STACKED_GATE_UP)
        return add_experts(to, &tensor, scope, conversion, config, err);
    if (change >= TILED_ROWS && change <= TILED_CONV && !mark_tiling(&tensor, change, config, err))
        return false;

    const struct tensor_shape shape = tensor.shape;
    if ((change == TILED_CONV || change == CONV) && shape.dimensions == 2)
        tensor.shape = (struct tensor_shape){3, {shape.sizes[0], 1, shape.sizes[1]}};
    if (change == ONE_ROW && shape.dimensions == 1)
        tensor.shape = (struct tensor_shape){2, {1, shape.sizes[0]}};
    tensor.transformed = true;
    tensor.name = string_format("%s%s", scope, conversion->name);
    tensors_add(to, tensor);
    return true;
}

static char *scope_of(long layer, const struct conversion *conversion, const struct config *config)
{
    if (conversion->change == NGRAM_TABLE)
        layer = config->ngram.layer;
    if (layer < 0)
        return string_copy("");
    if (layer < config->layer_count)
        return string_format("model.layers.%ld.", layer);
    return conversion->change == DRAFT_HEAD ? string_copy("mtp.")
                                            : string_format("mtp.layers.%ld.", layer - config->layer_count);
}

/* Of a name like "blk.3.ffn_up.weight", whose last two parts are then `rest`. Otherwise -1. */
static long layer_of(const struct tensor *tensor, char **rest)
{
    const char *block = "blk.";
    *rest = tensor->name;
    long layer = strncmp(*rest, block, strlen(block)) == 0 ? strtol(*rest + strlen(block), rest, 10) : -1;
    *rest += layer >= 0 && **rest == '.';
    return layer;
}

/* In a draft layer, a type that cannot be read is refused by whoever asks for the tensor. */
static bool check_types(const struct tensors *files, const struct config *config, struct error *err)
{
    for (const struct tensor *tensor = files->tensors; tensor < files->tensors + files->tensor_count; tensor++) {
        char *rest = NULL;
        if (!tensor->value_bytes && layer_of(tensor, &rest) < config->layer_count)
            return error_set(err, ERROR_UNSUPPORTED,
                             "%s: tensor %s has type %s; of GGUF's types only F32, F16, BF16, " GGUF_BLOCK_TYPES
                             " are supported",
                             tensor->path, tensor->name, tensor->dtype);
    }
    return true;
}

/* A tensor that is not known may change what the others mean. In a draft layer that could only spoil the drafts. */
static bool add_named(struct tensors *to, const struct tensor *tensor, long layer, const char *gguf_name,
                      const struct config *config, struct error *err)
{
    const struct conversion *conversion = gguf_find_conversion(gguf_name, layer, config);
    if (!conversion)
        return layer >= config->layer_count ||
               error_set(err, ERROR_UNSUPPORTED, "%s: tensor %s is no part of a model that deltad runs", tensor->path,
                         tensor->name);
    char *scope = scope_of(layer, conversion, config);
    bool ok = add_converted(to, *tensor, scope, conversion, config, err);
    free(scope);
    return ok;
}

static bool add_tensor(struct tensors *to, const struct tensor *tensor, const struct config *config, struct error *err)
{
    char *rest = NULL;
    long layer = layer_of(tensor, &rest);
    struct merger merger;
    if (!gguf_find_merger(&merger, rest, config))
        return add_named(to, tensor, layer, rest, config, err);
    if (tensor->shape.dimensions != 2 || tensor->shape.sizes[0] <= merger.bottom_rows)
        return refuse_shape(tensor, err);

    struct tensor top = *tensor, bottom = *tensor;
    bottom.shape.sizes[0] = merger.bottom_rows;
    bottom.bytes = tensor->bytes / tensor->shape.sizes[0] * merger.bottom_rows;
    top.shape.sizes[0] -= merger.bottom_rows;
    top.bytes -= bottom.bytes;
    bottom.offset += top.bytes;
    return add_named(to, &top, layer, merger.top, config, err) &&
           add_named(to, &bottom, layer, merger.bottom, config, err);
}

/* Its tensor is the list's own bytes in the header, so no constant passes through a float. */
static bool add_hash_list(struct gguf *gguf, const char *key, const char *name, const struct config *config,
                          struct error *err)
{
    for (size_t i = 0; i < gguf->lists->tensor_count; i++) {
        struct tensor list = gguf->lists->tensors[i];
        if (strcmp(list.name, key) == 0) {
            list.name = string_format("model.layers.%d." GGUF_TABLE_MODULE "%s", config->ngram.layer, name);
            tensors_add(gguf->tensors, list);
            return true;
        }
    }
    return error_set(err, ERROR_INVALID, "%s: %s is missing or not a list of integers", gguf->tensors->entry_path, key);
}

static bool add_hash(struct gguf *gguf, const struct config *config, struct error *err)
{
    return add_hash_list(gguf, "qwen4exp.ple.layer_multipliers", "layer_multipliers", config, err) &&
           add_hash_list(gguf, "qwen4exp.ple.head_vocab_sizes", "ngram_heads_vocab_sizes", config, err) &&
           add_hash_list(gguf, "qwen4exp.ple.head_offsets", "ngram_heads_offsets", config, err);
}

struct tensors *gguf_open_tensors(const char *path, const struct config *config, struct error *err)
{
    struct gguf gguf;
    bool ok = gguf_open(&gguf, path, err) && check_types(gguf.tensors, config, err);
    struct tensors *files = gguf.tensors;
    struct tensor *stored = files->tensors;
    size_t count = files->tensor_count;
    files->tensors = NULL;
    files->tensor_count = files->tensor_capacity = 0;
    for (size_t i = 0; i < count; i++) {
        ok = ok && add_tensor(files, &stored[i], config, err);
        free(stored[i].name);
    }
    free(stored);

    ok = ok && (!config->ngram.width || add_hash(&gguf, config, err)) && tensors_sort(files, err);
    if (ok)
        gguf.tensors = NULL;
    gguf_close(&gguf);
    return ok ? files : NULL;
}

bool gguf_check(const char *path, struct error *err)
{
    struct config config;
    struct tensors *files = config_read(&config, path, err) ? gguf_open_tensors(path, &config, err) : NULL;
    bool opened = files;
    tensors_close(files);
    return opened;
}

#include "engine/model/source.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/gguf.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/model/shard.h"
#include "kernels/quantised.h"

/* A config need not say so. */
static bool holds_codes(const struct tensors *files)
{
    size_t count = 0;
    const struct tensor *tensors = tensors_list(files, &count);
    for (size_t i = 0; i < count; i++)
        if (tensors[i].value_bytes && !tensors[i].has_format)
            return true;
    return false;
}

static bool open_folder(struct model_source *source, const struct engine_options *options, struct error *err)
{
    if (!quantization_open(&source->quantization, options->folder, err))
        return false;
    bool gguf = is_gguf(options->folder);
    if (options->dummy_weights && !gguf) {
        source->config.quantised = source->quantization.settings;
        return true;
    }
    struct tensors *files =
        gguf ? gguf_open_tensors(options->folder, &source->config, err) : safetensors_open(options->folder, err);
    if (!files) {
        quantization_close(&source->quantization);
        return false;
    }
    source->config.quantised = holds_codes(files);
    *(options->dummy_weights ? &source->quantization.gguf : &source->files) = files;
    return true;
}

static bool read_size(const char *option, const char *text, int least, int most, int *size, struct error *err)
{
    char *end = NULL;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        return error_set(err, ERROR_INVALID, "%s must be a whole number from %d to %d", option, least, most);
    *size = (int)value;
    return true;
}

static bool vary_shape(struct model_source *source, char *option, struct error *err)
{
    struct config *config = &source->config;
    char *value = option;
    strsep(&value, "=");
    if (!value)
        return quantization_named(&source->quantization, option, err);
    if (config->experts && strcmp(option, "routed") == 0) {
        bool named = quantization_named(&source->quantization, value, err);
        source->quantization.only_experts = true;
        return named;
    }
    if (config->experts && strcmp(option, "experts") == 0)
        return read_size(option, value, config->chosen_experts, MAX_EXPERTS, &config->experts, err);
    if (config->ngram.width && strcmp(option, "ngram-rows") == 0)
        return read_size(option, value, 1, config_most_head_rows(config), &config->ngram.head_rows, err);
    return error_set(err, ERROR_INVALID,
                     "this shape has no '%s'; one with experts takes routed=FORMAT and experts=N, and one with an "
                     "n-gram table ngram-rows=N",
                     option);
}

/* Such as "27B", "27B:Q4_K" or "Flash-Next:routed=NVFP4:experts=256". */
static bool open_shape(struct model_source *source, const char *name, struct error *err)
{
    char *copy = string_copy(name), *rest = copy;
    bool ok = config_published(&source->config, strsep(&rest, ":"), err);
    while (ok && rest)
        ok = vary_shape(source, strsep(&rest, ":"), err);
    source->config.quantised = format_is_quantised(source->quantization.named.format);
    free(copy);
    return ok;
}

bool model_source_open(struct model_source *source, const struct engine_options *options, struct error *err)
{
    *source = (struct model_source){0};
    struct config *config = &source->config, share;
    if (!(options->shape ? open_shape(source, options->shape, err) : config_read(config, options->folder, err)) ||
        !shard_config(&share, config, ranks_in_all(&options->ranks), err))
        return false;
    if (options->tokenizer_size > config->vocab_size)
        return error_set(err, ERROR_INVALID,
                         "tokenizer.json has ids up to %d, but vocab_size in config.json is %d; they are not of the "
                         "same model",
                         options->tokenizer_size - 1, config->vocab_size);
    return options->shape || open_folder(source, options, err);
}

void model_source_close(struct model_source *source)
{
    tensors_close(source->files);
    quantization_close(&source->quantization);
}

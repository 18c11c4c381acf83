#include "engine/model/speculation.h"

#include <sys/param.h>

#include "engine/base/log.h"
#include "engine/model/weights.h"

enum { DEFAULT_DRAFTS = 3, DEFAULT_SHORTEST_LOOKUP = 3, DEFAULT_LONGEST_LOOKUP = 5 };

/* The files decide, since a model that was saved again keeps the config's word for a head that it has lost. */
static bool has_head(const struct model_source *source)
{
    size_t count = 0;
    if (source->files)
        tensors_under(source->files, MTP_PREFIX, &count);
    return source->files ? count > 0 : source->config.mtp;
}

static bool can_load_head(const struct model_source *source)
{
    struct config config = source->config;
    config.mtp = true;
    struct weight_source whole = {&config, source->files, {0, 1}, &source->quantization};
    struct error cause;
    if (!source->files || weights_support_mtp(&whole, &cpu_ops, &cause))
        return true;
    log_warning("speculative decoding is off, as the MTP head cannot be loaded: %s", cause.message);
    return false;
}

static enum speculation_method default_method(const struct model_source *source)
{
    if (!has_head(source)) {
        if (source->config.mtp)
            log_info("speculative decoding is off: the config announces an MTP head, but the files have none");
        return SPECULATION_OFF;
    }
    return can_load_head(source) ? SPECULATION_MTP : SPECULATION_OFF;
}

bool speculation_choose(struct engine_speculation *chosen, struct model_source *source,
                        const struct engine_options *options, struct error *err)
{
    *chosen = options->speculation;
    if (chosen->method == SPECULATION_MTP && !has_head(source))
        return error_set(err, ERROR_INVALID,
                         "--speculative-config asks for the MTP head, but the checkpoint has no " MTP_PREFIX
                         "* tensors; use the method ngram, or leave the flag out");
    if (chosen->method == SPECULATION_AUTO)
        chosen->method = default_method(source);
    source->config.mtp = chosen->method == SPECULATION_MTP;

    if (chosen->method == SPECULATION_OFF || !chosen->drafts)
        chosen->drafts = chosen->method == SPECULATION_OFF ? 0 : DEFAULT_DRAFTS;
    if (!chosen->longest_lookup)
        chosen->longest_lookup = MAX(chosen->shortest_lookup, DEFAULT_LONGEST_LOOKUP);
    if (!chosen->shortest_lookup)
        chosen->shortest_lookup = MIN(chosen->longest_lookup, DEFAULT_SHORTEST_LOOKUP);
    return true;
}

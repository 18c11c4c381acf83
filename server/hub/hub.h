/* From a MODEL argument to a folder, through the Hugging Face hub and its standard cache.
 *
 * Honours HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_HUB_OFFLINE and HF_TOKEN. Call it before other threads start. */
#pragma once

#include "engine/base/error.h"

enum hub_files {
    HUB_WHOLE_MODEL,
    HUB_RUNNABLE_MODEL,  /* the same, but no weights are downloaded for a config that the engine refuses */
    HUB_WITHOUT_WEIGHTS, /* config, tokenizer and chat template: enough for --load-format dummy */
};

/* A path that exists is returned as it is. Anything else must be a hub name such as "Qwen/Qwen3.5-0.8B", whose
 * missing files are downloaded, with progress on standard error. Release the path with free(). */
char *hub_resolve(const char *model, enum hub_files files, struct error *err);

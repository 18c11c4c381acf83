/* Settles how a model speculates, from the options and the checkpoint. The thread that opens the runner. */
#pragma once

#include "engine/model/source.h"

/* Fills in all that the options leave open, and leaves the source's config with an MTP head only if that is to be used.
 * Refuses a request for one that the checkpoint lacks. */
bool speculation_choose(struct engine_speculation *chosen, struct model_source *source,
                        const struct engine_options *options, struct error *err);

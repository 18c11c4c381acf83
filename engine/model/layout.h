/* One walk over a model, which gives every piece of its weights a place. The thread that opens the runner. */
#pragma once

#include "engine/model/walk.h"

/* With no `memory` it only measures. The caller frees the walk's pieces. */
struct walk layout_walk(struct weights *weights, const struct weight_source *source, const struct ops *ops,
                        void *memory, struct error *err);
/* What comes before the names of the text model's tensors. */
const char *layout_prefix(const struct tensors *files);
/* Likewise, or for seeded weights what the config's lists of modules would have there. */
const char *layout_source_prefix(const struct weight_source *source);
/* Whether drafts use a copy of this output matrix, for which the walk leaves room. */
bool layout_copies_head(const struct matrix *head);

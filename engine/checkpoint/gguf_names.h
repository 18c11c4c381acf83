/* What llama.cpp's converter calls a checkpoint's tensors, and what it did to each. Any thread. */
#pragma once

#include "engine/checkpoint/config.h"

#define GGUF_TABLE_MODULE "ple.ple_embedding."

enum change {
    RENAMED,
    TILED_ROWS,
    TILED_COLUMNS,
    TILED_CHANNELS, /* the rows are q | k | v, and only v is tiled */
    TILED_CONV,     /* likewise, and the middle dimension was dropped */
    CONV,           /* only dropped */
    ONE_ROW,
    STACKED,
    STACKED_GATE_UP,
    DRAFT_HEAD,  /* moved into the first draft layer */
    NGRAM_TABLE, /* moved out of its layer, with its shards joined */
};

/* In a layer, both names lack its prefix. */
struct conversion {
    const char *gguf_name, *name;
    enum change change;
};

/* NULL if such a model has no such tensor. `layer` is -1 outside the layers. */
const struct conversion *gguf_find_conversion(const char *gguf_name, long layer, const struct config *config);

/* Later converters stack two converted matrices that take the same input. */
struct merger {
    const char *gguf_name, *top, *bottom;
    int bottom_rows;
};

bool gguf_find_merger(struct merger *merger, const char *gguf_name, const struct config *config);

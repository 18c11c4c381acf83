/* Temporary checkpoints of a small model, whose every weight is a known function of its tensor and its place. */
#pragma once

#include "engine/checkpoint/config.h"

/* The vocabulary is no multiple of a stride, and the DeltaNet projection no multiple of 8 rows. */
enum {
    SMALL_LAYERS = 4, /* DeltaNet and attention in turn */
    SMALL_HIDDEN = 32,
    SMALL_FFN = 48,
    SMALL_VOCAB = 101,
    SMALL_QUERY_HEADS = 2,
    SMALL_KV_HEADS = 1,
    SMALL_KEY_HEADS = 2,
    SMALL_VALUE_HEADS = 6,
    SMALL_CHANNELS = (2 * SMALL_KEY_HEADS + SMALL_VALUE_HEADS) * DELTANET_HEAD_DIM,
};

struct tensor_options {
    const char *prefix; /* NULL is "model." */
    enum format format;
    const char *f32_suffix;     /* tensors whose names end so are F32 */
    const char *missing_suffix; /* these are left out */
    bool sharded;               /* as a.safetensors and b.safetensors, with an index */
};

/* Flat, with an untied head. */
cJSON *small_config(void);

/* Holds the small config. The path is valid until model_folder_remove(). */
const char *model_folder_new(void);
void model_folder_remove(void);
/* Valid until the next call. */
const char *model_folder_path(const char *name);

void model_folder_write(const char *name, const void *bytes, size_t length);
/* Deletes `root`. */
void model_folder_write_json(const char *name, cJSON *root);
void model_folder_write_safetensors(const char *name, const char *header, const void *data, size_t data_bytes);
void model_folder_write_tensors(struct tensor_options options);

/* `name` has no prefix. Every format holds the value exactly. */
float small_weight(const char *name, size_t index);

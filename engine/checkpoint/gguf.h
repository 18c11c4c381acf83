/* A GGUF file, or the first of a split set, seen as the folder that it was converted from. Any thread. */
#pragma once

#include "engine/checkpoint/config.h"
#include "engine/checkpoint/tensors.h"

struct gguf {
    cJSON *metadata;         /* the first file's keys and values */
    struct tensors *tensors; /* by GGUF's names, outermost dimension first; `bytes` is 0 where `value_bytes` is */
    struct tensors *lists;   /* where the metadata's lists of 32- and 64-bit integers lie, by key; not sorted */
};

/* Reads and checks every header, and no weight. The caller closes it, after a failure too. */
bool gguf_open(struct gguf *gguf, const char *path, struct error *err);
void gguf_close(struct gguf *gguf);

/* Fills an empty object with config.json's keys. */
bool gguf_make_config(cJSON *config, const struct gguf *gguf, struct error *err);
/* `name` is config.json, generation_config.json, tokenizer.json or tokenizer_config.json. */
cJSON *gguf_make_json(const char *path, const char *name, struct error *err);
/* The text model's tensors, and the draft head's. Refuses a type that deltad cannot hold. */
struct tensors *gguf_open_tensors(const char *path, const struct config *config, struct error *err);

/* What the readers of config.json share. Any thread. */
#pragma once

#include "engine/checkpoint/config.h"

/* Far above any real model, and low enough that no size computed from them overflows. */
enum { MAX_WIDTH = 1 << 16, MAX_FFN = 1 << 18, MAX_VOCAB = 1 << 22, MAX_HEADS = 512, MAX_POSITIONS = 1 << 24 };

/* A whole number from 1 to `most`. */
bool config_read_count(const cJSON *object, const char *key, int most, int *count, struct error *err);
bool config_read_multiple(const cJSON *object, const char *key, int most, int multiple, int *width, struct error *err);

/* The parts that qwen4_exp adds, once the rest has been read. */
bool config_read_parts(struct config *config, const cJSON *text, struct error *err);

/* Reads the "model" of a tokenizer.json: its vocabulary and merges, spelled in GPT-2's byte alphabet. */
#pragma once

#include "engine/base/json.h"
#include "engine/tokenizer/parts.h"

bool tokenizer_load_model(struct tokenizer *tokenizer, const cJSON *model, struct error *err);

/* What the fuzz targets share. A broken promise aborts, which libFuzzer reports with the input. The fuzzer's thread. */
#pragma once

#include "engine/base/json.h"
#include "engine/tokenizer/tokenizer.h"

/* Targets run from the repository's root. */
#define FUZZ_MODEL "test/models/tiny"

/* libFuzzer calls these. */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Each target defines it. */
void fuzz_one(const char *bytes, size_t length);

#define require(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* A refusal blames the input, and says why. */
void require_explained(const struct error *err);
void require_utf8(const char *bytes, size_t length);
void require_json(const char *bytes, size_t length);
void require_same(const struct buffer *a, const struct buffer *b);

/* NULL unless the input is a JSON object. */
cJSON *fuzz_parse_object(const char *bytes, size_t length);
bool fuzz_switch(const cJSON *object, const char *key);
/* NULL unless the member is an array. */
const cJSON *fuzz_array(const cJSON *object, const char *key);
/* The member if it is a whole number from 0 to `most`, and otherwise 0. */
int fuzz_count(const cJSON *object, const char *key, int most);

/* The test model's. */
const struct tokenizer *fuzz_tokenizer(void);
/* A model's output, from an array of strings and token ids. Anything else in it is left out. */
void fuzz_read_tokens(const cJSON *pieces, struct token_list *tokens);

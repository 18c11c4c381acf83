/* A config's quantization_config. The files decide each matrix's format; this supplies what they leave open, and stands
 * in for them where there are none. Read-only once open, so any thread may use it. */
#pragma once

#include <cjson/cJSON.h>

#include "engine/base/error.h"
#include "kernels/matrix.h"

struct tensors;

enum { FP8_BLOCK = 128, NVFP4_GROUP = 16, WHOLE_SIDE = 0 };

/* What a matrix's weights are coded as, and how many of them share a scale. All zero if it is not quantised. */
struct encoding {
    enum format format;            /* the smallest that has such codes */
    int group_rows, group_columns; /* either may be WHOLE_SIDE */
    float bits;                    /* of a weight in a file, with its share of the scales */
};

struct encoding encoding_fp8(int group_rows, int group_columns);
struct encoding encoding_nvfp4(void);
struct encoding encoding_int4(int group_columns);

struct quantization {
    cJSON *root;           /* the whole config */
    const cJSON *settings; /* NULL if the config has none */
    const struct quantization_method *method;
    bool nested;         /* a multimodal config, whose lists name modules by the long prefix */
    bool zeros_less_one; /* GPTQ's first format stores each zero point less one */
    bool asymmetric;     /* the config says that GPTQ's zero points vary */

    /* For seeded weights, either of these may stand in for the config. */
    struct tensors *gguf;
    struct encoding named;
    bool names_all;    /* or else not the embedding, the head or a DeltaNet's two small projections */
    bool only_experts; /* the routed ones, or the dense block that stands for them */
};

/* Refuses, by its key, what no file of this config could be loaded with. */
bool quantization_check(const cJSON *root, struct error *err);

bool quantization_open(struct quantization *quantization, const char *folder, struct error *err);
/* Stands for the usual files of a format such as "FP8" or "Q4_K". */
bool quantization_named(struct quantization *quantization, const char *name, struct error *err);
void quantization_close(struct quantization *quantization);

/* What the config says of a linear module, such as "lm_head", or of the embedding. Its lists can be wrong, so loading
 * never asks. */
struct encoding quantization_expect(const struct quantization *quantization, const char *module);

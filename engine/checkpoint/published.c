/* The shapes of the published models, so that they can run on seeded weights with no download. Any thread. */
#include <string.h>
#include <strings.h>

#include "engine/checkpoint/config.h"

#define FLASH_NEXT "Flash-Next"

enum { ATTENTION_INTERVAL = 4 };

static const struct published {
    const char *size;
    const char *minor_versions; /* of Qwen3, that were released at this size */
    int layer_count, hidden, ffn, query_heads, kv_heads, value_heads;
    bool tied_head;
    int experts, chosen_experts;
} published[] = {
    {"0.8B", "5", 24, 1024, 3584, 8, 2, 16, true, 0, 0},
    {"2B", "5", 24, 2048, 6144, 8, 2, 16, true, 0, 0},
    {"4B", "5", 32, 2560, 9216, 16, 4, 32, true, 0, 0},
    {"9B", "5", 32, 4096, 12288, 16, 4, 32, false, 0, 0},
    {"27B", "568", 64, 5120, 17408, 24, 4, 48, false, 0, 0},
    {"35B-A3B", "56", 40, 2048, 512, 16, 2, 32, false, 256, 8},
    {"122B-A10B", "5", 48, 3072, 1024, 32, 2, 64, false, 256, 8},
    {"397B-A17B", "5", 60, 4096, 1024, 32, 2, 64, false, 512, 10},
    {"2.4T-A95B", "8", 92, 8192, 2048, 64, 4, 128, false, 512, 10},
    {FLASH_NEXT, "8", 48, 2560, 640, 24, 2, 48, false, 512, 10},
};

static const char *skip_prefix(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncasecmp(text, prefix, length) == 0 ? text + length : text;
}

static bool is_called(const struct published *model, const char *name)
{
    if (strcasecmp(name, model->size) == 0)
        return true;
    name = skip_prefix(name, "Qwen/");
    const char *minor = skip_prefix(name, "Qwen3.");
    return minor != name && minor[0] && strchr(model->minor_versions, minor[0]) && minor[1] == '-' &&
           strcasecmp(minor + 2, model->size) == 0;
}

static void add_parts(struct config *config)
{
    config->output_gate = GATE_SIGMOID;
    config->streams = 4;
    config->stream_rank = 320;
    config->indexer = (struct indexer_shape){.heads = 4, .dim = 128, .group_tokens = 4, .chosen = 512};
    config->ngram = (struct ngram_config){.width = 2560,
                                          .layer = 1,
                                          .longest = 3,
                                          .heads_each = 8,
                                          .taps = 4,
                                          .end_token = 248044,
                                          .head_rows = 20000000};
}

static struct config config_of(const struct published *model)
{
    struct config config = {
        .layer_count = model->layer_count,
        .hidden = model->hidden,
        .ffn = model->ffn,
        .experts = model->experts,
        .chosen_experts = model->chosen_experts,
        .vocab_size = 248320,
        .max_positions = 262144,
        .query_heads = model->query_heads,
        .kv_heads = model->kv_heads,
        .key_heads = 16,
        .value_heads = model->value_heads,
        .output_gate = GATE_SILU,
        .epsilon = 1e-6F,
        .rope_theta = 1e7F,
        .tied_head = model->tied_head,
        .mtp = true,
    };
    config_attend_every(&config, ATTENTION_INTERVAL);
    if (strcmp(model->size, FLASH_NEXT) == 0)
        add_parts(&config);
    return config;
}

bool config_published(struct config *config, const char *name, struct error *err)
{
    for (size_t i = 0; i < sizeof published / sizeof *published; i++) {
        if (is_called(&published[i], name)) {
            *config = config_of(&published[i]);
            return true;
        }
    }
    return error_set(err, ERROR_NOT_FOUND, "no published model is called '%s'; use " CONFIG_PUBLISHED_SIZES, name);
}

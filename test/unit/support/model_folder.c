/* Writes the small model's config and tensors, in the published layout. The test's thread. */
#include "test/unit/support/model_folder.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "kernels/cpu/format.h"

enum { SHARDS = 2, VALUE_WIDTH = SMALL_VALUE_HEADS * DELTANET_HEAD_DIM };

struct entry {
    const char *name;
    int shape[3];
};

static const struct entry deltanet_tensors[] = {
    {"linear_attn.in_proj_qkv.weight", {SMALL_CHANNELS, SMALL_HIDDEN}},
    {"linear_attn.in_proj_z.weight", {VALUE_WIDTH, SMALL_HIDDEN}},
    {"linear_attn.in_proj_a.weight", {SMALL_VALUE_HEADS, SMALL_HIDDEN}},
    {"linear_attn.in_proj_b.weight", {SMALL_VALUE_HEADS, SMALL_HIDDEN}},
    {"linear_attn.out_proj.weight", {SMALL_HIDDEN, VALUE_WIDTH}},
    {"linear_attn.conv1d.weight", {SMALL_CHANNELS, 1, CONV_WIDTH}},
    {"linear_attn.A_log", {SMALL_VALUE_HEADS}},
    {"linear_attn.dt_bias", {SMALL_VALUE_HEADS}},
    {"linear_attn.norm.weight", {DELTANET_HEAD_DIM}},
    {0},
};

static const struct entry attention_tensors[] = {
    {"self_attn.q_proj.weight", {SMALL_QUERY_HEADS * 2 * ATTENTION_HEAD_DIM, SMALL_HIDDEN}},
    {"self_attn.k_proj.weight", {SMALL_KV_HEADS * ATTENTION_HEAD_DIM, SMALL_HIDDEN}},
    {"self_attn.v_proj.weight", {SMALL_KV_HEADS * ATTENTION_HEAD_DIM, SMALL_HIDDEN}},
    {"self_attn.o_proj.weight", {SMALL_HIDDEN, SMALL_QUERY_HEADS *ATTENTION_HEAD_DIM}},
    {"self_attn.q_norm.weight", {ATTENTION_HEAD_DIM}},
    {"self_attn.k_norm.weight", {ATTENTION_HEAD_DIM}},
    {0},
};

static const struct entry layer_tensors[] = {
    {"input_layernorm.weight", {SMALL_HIDDEN}},          {"post_attention_layernorm.weight", {SMALL_HIDDEN}},
    {"mlp.gate_proj.weight", {SMALL_FFN, SMALL_HIDDEN}}, {"mlp.up_proj.weight", {SMALL_FFN, SMALL_HIDDEN}},
    {"mlp.down_proj.weight", {SMALL_HIDDEN, SMALL_FFN}}, {0},
};

static const struct entry model_tensors[] = {
    {"embed_tokens.weight", {SMALL_VOCAB, SMALL_HIDDEN}},
    {"norm.weight", {SMALL_HIDDEN}},
    {0},
};

static const struct entry head_tensors[] = {{"lm_head.weight", {SMALL_VOCAB, SMALL_HIDDEN}}, {0}};

static const char *const shard_names[SHARDS] = {"a.safetensors", "b.safetensors"};

struct writer {
    struct tensor_options options;
    cJSON *headers[SHARDS], *weight_map;
    struct buffer data[SHARDS];
    int tensors;
};

static char folder[PATH_MAX / 2];

cJSON *small_config(void)
{
    static const struct {
        const char *key;
        int value;
    } numbers[] = {
        {"num_hidden_layers", SMALL_LAYERS},
        {"full_attention_interval", 2},
        {"hidden_size", SMALL_HIDDEN},
        {"intermediate_size", SMALL_FFN},
        {"vocab_size", SMALL_VOCAB},
        {"max_position_embeddings", 512},
        {"num_attention_heads", SMALL_QUERY_HEADS},
        {"num_key_value_heads", SMALL_KV_HEADS},
        {"linear_num_key_heads", SMALL_KEY_HEADS},
        {"linear_num_value_heads", SMALL_VALUE_HEADS},
        {"head_dim", ATTENTION_HEAD_DIM},
        {"linear_key_head_dim", DELTANET_HEAD_DIM},
        {"linear_value_head_dim", DELTANET_HEAD_DIM},
        {"linear_conv_kernel_dim", CONV_WIDTH},
        {"rope_theta", 10000},
    };
    cJSON *root = cJSON_CreateObject();
    cJSON_AddStringToObject(root, "model_type", "qwen3_5_text");
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        cJSON_AddItemToObject(root, numbers[i].key, json_new_integer(numbers[i].value));
    return root;
}

const char *model_folder_new(void)
{
    snprintf(folder, sizeof folder, "%s/deltad-model-XXXXXX", P_tmpdir);
    cr_assert_not_null(mkdtemp(folder));
    model_folder_write_json("config.json", small_config());
    return folder;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

void model_folder_remove(void)
{
    nftw(folder, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *model_folder_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

void model_folder_write(const char *name, const void *bytes, size_t length)
{
    FILE *file = fopen(model_folder_path(name), "wb");
    cr_assert_not_null(file);
    size_t written = fwrite(bytes, 1, length, file);
    int closed = fclose(file);
    cr_assert(closed == 0 && written == length);
}

void model_folder_write_json(const char *name, cJSON *root)
{
    struct buffer text = {0};
    json_print(&text, root, JSON_COMPACT);
    model_folder_write(name, text.data, text.length);
    buffer_free(&text);
    cJSON_Delete(root);
}

void model_folder_write_safetensors(const char *name, const char *header, const void *data, size_t data_bytes)
{
    uint64_t length = strlen(header);
    struct buffer file = {0};
    buffer_append(&file, &length, sizeof length);
    buffer_append_text(&file, header);
    buffer_append(&file, data, data_bytes);
    model_folder_write(name, file.data, file.length);
    buffer_free(&file);
}

float small_weight(const char *name, size_t index)
{
    uint64_t seed = 0;
    for (; *name; name++)
        seed = noise_mix(seed + (unsigned char)*name);
    return (float)((int)(noise_bits(seed, index) % 255) - 127) / 512;
}

static bool ends_with(const char *text, const char *suffix)
{
    return suffix && strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

static void add_tensor(struct writer *writer, const char *prefix, const char *name, const int shape[3])
{
    static const char *const dtypes[] = {[FORMAT_F32] = "F32", [FORMAT_F16] = "F16", [FORMAT_BF16] = "BF16"};
    enum format format = ends_with(name, writer->options.f32_suffix) ? FORMAT_F32 : writer->options.format;
    int shard = writer->options.sharded ? writer->tensors++ % SHARDS : 0;
    struct buffer *data = &writer->data[shard];

    int dimensions = 0;
    size_t count = 1;
    while (dimensions < 3 && shape[dimensions])
        count *= shape[dimensions++];
    int offsets[] = {(int)data->length, (int)(data->length + count * format_bytes(format))};
    void *values = memory_new(count, format_bytes(format));
    for (size_t i = 0; i < count; i++)
        format_store(values, format, i, small_weight(name, i));
    buffer_append(data, values, count * format_bytes(format));
    free(values);

    char *full_name = string_format("%s%s", prefix, name);
    cJSON *entry = cJSON_AddObjectToObject(writer->headers[shard], full_name);
    cJSON_AddStringToObject(entry, "dtype", dtypes[format]);
    cJSON_AddItemToObject(entry, "shape", cJSON_CreateIntArray(shape, dimensions));
    cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateIntArray(offsets, 2));
    cJSON_AddStringToObject(writer->weight_map, full_name, shard_names[shard]);
    free(full_name);
}

static void add_tensors(struct writer *writer, const char *prefix, const char *scope, const struct entry *entries)
{
    for (; entries->name; entries++) {
        char *name = string_format("%s%s", scope, entries->name);
        if (!ends_with(name, writer->options.missing_suffix))
            add_tensor(writer, prefix, name, entries->shape);
        free(name);
    }
}

static void write_shard(const struct writer *writer, int shard, const char *name)
{
    char *header = cJSON_PrintUnformatted(writer->headers[shard]);
    model_folder_write_safetensors(name, header, writer->data[shard].data, writer->data[shard].length);
    free(header);
}

void model_folder_write_tensors(struct tensor_options options)
{
    cJSON *index = cJSON_CreateObject();
    struct writer writer = {
        .options = options,
        .headers = {cJSON_CreateObject(), cJSON_CreateObject()},
        .weight_map = cJSON_AddObjectToObject(index, "weight_map"),
    };
    const char *prefix = options.prefix ? options.prefix : "model.";
    add_tensors(&writer, "", "", head_tensors);
    add_tensors(&writer, prefix, "", model_tensors);
    for (int layer = 0; layer < SMALL_LAYERS; layer++) {
        char *scope = string_format("layers.%d.", layer);
        add_tensors(&writer, prefix, scope, layer % 2 ? attention_tensors : deltanet_tensors);
        add_tensors(&writer, prefix, scope, layer_tensors);
        free(scope);
    }

    if (options.sharded) {
        for (int shard = 0; shard < SHARDS; shard++)
            write_shard(&writer, shard, shard_names[shard]);
        model_folder_write_json("model.safetensors.index.json", cJSON_Duplicate(index, true));
    } else {
        write_shard(&writer, 0, "model.safetensors");
    }
    for (int shard = 0; shard < SHARDS; shard++) {
        cJSON_Delete(writer.headers[shard]);
        buffer_free(&writer.data[shard]);
    }
    cJSON_Delete(index);
}

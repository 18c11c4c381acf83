/* Reading config.json, and the table of published shapes. */
#include <stdlib.h>
#include <unistd.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "test/unit/support/assert_error.h"
#include "test/unit/support/model_folder.h"

/* The small config with some members replaced; a null removes one. */
static cJSON *changed_config(const char *changes)
{
    struct error err;
    cJSON *root = small_config();
    cJSON *members = json_parse(changes, strlen(changes), &err);
    cr_assert_not_null(members, "%s", changes);
    while (members->child) {
        cJSON_DeleteItemFromObjectCaseSensitive(root, members->child->string);
        cJSON_AddItemToArray(root, cJSON_DetachItemViaPointer(members, members->child));
    }
    cJSON_Delete(members);
    return root;
}

/* Deletes `root`. */
static struct config accepted(cJSON *root)
{
    struct config config;
    struct error err = {0};
    cr_assert(config_from_json(&config, root, &err), "%s", err.message);
    cJSON_Delete(root);
    return config;
}

static void assert_refused(cJSON *root, const char *words)
{
    struct config config;
    struct error err = {0};
    cr_assert_not(config_from_json(&config, root, &err), "nothing was wrong with %s", words);
    assert_mentions(&err, words);
    cJSON_Delete(root);
}

static void assert_same_config(const struct config *a, const struct config *b)
{
    cr_assert(a->layer_count == b->layer_count && a->hidden == b->hidden && a->ffn == b->ffn);
    cr_assert(a->experts == b->experts && a->chosen_experts == b->chosen_experts);
    cr_assert(a->vocab_size == b->vocab_size && a->max_positions == b->max_positions);
    cr_assert(a->query_heads == b->query_heads && a->kv_heads == b->kv_heads);
    cr_assert(a->key_heads == b->key_heads && a->value_heads == b->value_heads);
    cr_assert(a->epsilon == b->epsilon && a->rope_theta == b->rope_theta);
    cr_assert(a->output_gate == b->output_gate && a->tied_head == b->tied_head);
    cr_assert(a->streams == b->streams && a->stream_rank == b->stream_rank);
    cr_assert_arr_eq(&a->indexer, &b->indexer, sizeof a->indexer);
    cr_assert_arr_eq(&a->ngram, &b->ngram, sizeof a->ngram);
    cr_assert_arr_eq(a->layer_kinds, b->layer_kinds, a->layer_count * sizeof *a->layer_kinds);
}

static cJSON *published_json(const char *name)
{
    const char *folder = getenv("DELTAD_MODEL_DATA");
    folder = folder ? folder : "../shared/model-data";
    if (access(folder, F_OK) != 0)
        cr_skip_test("no published configs in %s", folder);
    struct error err = {0};
    char *path = string_format("%s/%s.json", folder, name);
    cJSON *root = json_parse_file(path, &err);
    free(path);
    cr_assert_not_null(root, "%s", err.message);
    return root;
}

Test(config, every_shape_comes_from_the_file)
{
    struct config config = accepted(changed_config(
        "{\"layer_types\": [\"full_attention\", \"linear_attention\", \"linear_attention\", \"full_attention\"],"
        "\"rope_parameters\": {\"rope_theta\": 5e5, \"rope_type\": \"default\"}, \"rms_norm_eps\": 1e-5,"
        "\"output_gate_type\": \"sigmoid\", \"tie_word_embeddings\": true}"));
    struct config expected = {
        .layer_count = SMALL_LAYERS,
        .layer_kinds = {LAYER_ATTENTION, LAYER_DELTANET, LAYER_DELTANET, LAYER_ATTENTION},
        .hidden = SMALL_HIDDEN,
        .ffn = SMALL_FFN,
        .vocab_size = SMALL_VOCAB,
        .max_positions = 512,
        .query_heads = SMALL_QUERY_HEADS,
        .kv_heads = SMALL_KV_HEADS,
        .key_heads = SMALL_KEY_HEADS,
        .value_heads = SMALL_VALUE_HEADS,
        .output_gate = GATE_SIGMOID,
        .epsilon = 1e-5F,
        .rope_theta = 5e5F,
        .tied_head = true,
    };
    assert_same_config(&config, &expected);
}

Test(config, a_nested_config_is_tied_at_the_top_level)
{
    cJSON *root = cJSON_CreateObject();
    cJSON_AddStringToObject(root, "model_type", "qwen3_5");
    cJSON_AddTrueToObject(root, "tie_word_embeddings");
    cJSON_AddItemToObject(root, "text_config", changed_config("{\"tie_word_embeddings\": false}"));
    struct config nested = accepted(root);
    struct config flat = accepted(changed_config("{\"tie_word_embeddings\": true}"));
    assert_same_config(&nested, &flat);
}

Test(config, what_cannot_run_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {"{\"model_type\": \"llama\"}", "'llama'"},
        {"{\"model_type\": \"qwen3_next\", \"num_experts\": 512}", "another family"},
        {"{\"model_type\": null}", "model_type"},
        {"{\"model_type\": \"qwen3_5_moe_text\"}", "moe_intermediate_size is missing"},
        {"{\"model_type\": \"qwen3_8_flash_next\"}", "another family"},
        {"{\"quantization\": {\"bits\": 4}}", "MLX"},
        {"{\"rope_parameters\": {\"rope_type\": \"yarn\"}}", "yarn"},
        {"{\"rope_scaling\": {\"type\": \"linear\"}}", "linear"},
        {"{\"partial_rotary_factor\": 0.5}", "partial_rotary_factor"},
        {"{\"rope_theta\": \"large\"}", "rope_theta"},
        {"{\"rope_theta\": null}", "rope_theta"},
        {"{\"head_dim\": 128}", "head_dim is 128"},
        {"{\"linear_value_head_dim\": 64}", "linear_value_head_dim"},
        {"{\"linear_conv_kernel_dim\": 3}", "linear_conv_kernel_dim"},
        {"{\"attention_bias\": true}", "attention_bias"},
        {"{\"attn_output_gate\": false}", "attn_output_gate"},
        {"{\"hidden_act\": \"gelu\"}", "hidden_act"},
        {"{\"output_gate_type\": \"relu\"}", "output_gate_type"},
        {"{\"hidden_size\": null}", "hidden_size is missing"},
        {"{\"hidden_size\": 0}", "hidden_size"},
        {"{\"hidden_size\": 36}", "hidden_size (36)"},
        {"{\"hidden_size\": 8200}", "hidden_size is 8200, and at most 8192"},
        {"{\"intermediate_size\": 48.5}", "intermediate_size"},
        {"{\"vocab_size\": 1e30}", "vocab_size"},
        {"{\"num_hidden_layers\": 100000}", "num_hidden_layers"},
        {"{\"num_key_value_heads\": -1}", "num_key_value_heads"},
        {"{\"num_attention_heads\": 17}", "num_attention_heads (17)"},
        {"{\"linear_num_value_heads\": 5}", "linear_num_value_heads (5)"},
        {"{\"layer_types\": [\"full_attention\"]}", "layer_types"},
        {"{\"num_hidden_layers\": 1, \"layer_types\": [\"sliding_attention\"]}", "layer_types[0]"},
        {"{\"full_attention_interval\": 1}", "both"},
        {"{\"rms_norm_eps\": 0}", "rms_norm_eps"},
        {"{\"tie_word_embeddings\": \"yes\"}", "tie_word_embeddings"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(changed_config(cases[i][0]), cases[i][1]);
    assert_refused(cJSON_CreateArray(), "model_type");
}

Test(config, a_mixture_that_cannot_run_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {"num_experts", "513"},          {"num_experts_per_tok", "7"}, {"hidden_size", "40"},
        {"moe_intermediate_size", "12"}, {"norm_topk_prob", "false"},  {"shared_expert_intermediate_size", "32"},
        {"mlp_only_layers", "[0]"},
    };
    cJSON *sound = changed_config("{\"model_type\": \"qwen3_5_moe_text\", \"hidden_size\": 32, \"num_experts\": 6,"
                                  "\"num_experts_per_tok\": 2, \"moe_intermediate_size\": 16,"
                                  "\"shared_expert_intermediate_size\": 16}");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        cJSON *root = cJSON_Duplicate(sound, true);
        struct error err;
        cJSON_DeleteItemFromObjectCaseSensitive(root, cases[i][0]);
        cJSON_AddItemToObject(root, cases[i][0], json_parse(cases[i][1], strlen(cases[i][1]), &err));
        assert_refused(root, cases[i][0]);
    }
    struct config config = accepted(sound);
    cr_assert(config.experts == 6 && config.chosen_experts == 2 && config.ffn == 16);
}

Test(config, the_widest_published_hidden_size_is_accepted)
{
    cr_assert_eq(accepted(changed_config("{\"hidden_size\": 8192}")).hidden, 8192);
}

Test(config, errors_name_the_file, .fini = model_folder_remove)
{
    const char *folder = model_folder_new();
    struct config config;
    struct error err = {0};
    model_folder_write_json("config.json", changed_config("{\"head_dim\": 64}"));
    cr_assert_not(config_read(&config, folder, &err));
    assert_mentions(&err, model_folder_path("config.json"));

    cr_assert_not(config_read(&config, model_folder_path("model.Q4_K.GGUF"), &err));
    assert_mentions(&err, "model.Q4_K.GGUF: No such file");
}

Test(config, a_broken_link_to_a_models_file_is_refused_by_name, .fini = model_folder_remove)
{
    static const char *const names[] = {"generation_config.json", "chat_template.jinja", "model.safetensors"};
    const char *folder = model_folder_new();
    struct config config;
    struct error err = {0};
    cr_assert_eq(symlink("../blobs/gone", model_folder_path("README.md")), 0);
    cr_assert_eq(symlink("config.json", model_folder_path("linked.json")), 0);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        cr_assert(config_read(&config, folder, &err), "%s", err.message);
        cr_assert_eq(symlink("../blobs/gone", model_folder_path(names[i])), 0);
        cr_assert_not(config_read(&config, folder, &err));
        assert_mentions(&err, names[i]);
        assert_mentions(&err, "broken link to ../blobs/gone");
        unlink(model_folder_path(names[i]));
    }
}

Test(config, published_shapes_go_by_three_spellings)
{
    static const char *const names[] = {"4B", "4b", "Qwen3.5-4B", "Qwen/Qwen3.5-4B"};
    static const char *const unknown[] = {"", "14B", "Qwen3.6-4B", "Qwen3-4B", "Qwen3.", "Qwen3.5-35B"};
    struct config config;
    struct error err;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cr_assert(config_published(&config, names[i], &err) && config.hidden == 2560, "%s", names[i]);
    for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++)
        cr_assert_not(config_published(&config, unknown[i], &err), "%s", unknown[i]);
    assert_mentions(&err, "0.8B, 2B, 4B, 9B, 27B, 35B-A3B");
}

Test(config, published_shapes_equal_the_published_configs)
{
    static const char *const names[] = {
        "Qwen3.5-0.8B",      "Qwen3.5-2B",        "Qwen3.5-4B",        "Qwen3.5-9B",      "Qwen3.5-27B",
        "Qwen3.6-27B",       "Qwen3.8-27B",       "Qwen3.5-35B-A3B",   "Qwen3.6-35B-A3B", "Qwen3.5-122B-A10B",
        "Qwen3.5-397B-A17B", "Qwen3.8-2.4T-A95B", "Qwen3.8-Flash-Next"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        struct config read = accepted(published_json(names[i]));
        struct config listed;
        struct error err;
        cr_assert(config_published(&listed, names[i], &err));
        assert_same_config(&listed, &read);
    }
}

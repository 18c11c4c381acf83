#include "engine/checkpoint/gguf_names.h"

#include <string.h>

static const struct conversion common[] = {
    {"token_embd.weight", "model.embed_tokens.weight", RENAMED},
    {"output.weight", "lm_head.weight", RENAMED},

    {"attn_q.weight", "self_attn.q_proj.weight", RENAMED},
    {"attn_k.weight", "self_attn.k_proj.weight", RENAMED},
    {"attn_v.weight", "self_attn.v_proj.weight", RENAMED},
    {"attn_output.weight", "self_attn.o_proj.weight", RENAMED},
    {"attn_q_norm.weight", "self_attn.q_norm.weight", RENAMED},
    {"attn_k_norm.weight", "self_attn.k_norm.weight", RENAMED},
    {"attn_qkv.weight", "linear_attn.in_proj_qkv.weight", TILED_CHANNELS},
    {"attn_gate.weight", "linear_attn.in_proj_z.weight", TILED_ROWS},
    {"ssm_alpha.weight", "linear_attn.in_proj_a.weight", TILED_ROWS},
    {"ssm_beta.weight", "linear_attn.in_proj_b.weight", TILED_ROWS},
    {"ssm_conv1d.weight", "linear_attn.conv1d.weight", TILED_CONV},
    {"ssm_a", "linear_attn.A_log", TILED_ROWS},
    {"ssm_dt.bias", "linear_attn.dt_bias", TILED_ROWS},
    {"ssm_norm.weight", "linear_attn.norm.weight", RENAMED},
    {"ssm_out.weight", "linear_attn.out_proj.weight", TILED_COLUMNS},
    {"ffn_gate.weight", "mlp.gate_proj.weight", RENAMED},
    {"ffn_up.weight", "mlp.up_proj.weight", RENAMED},
    {"ffn_down.weight", "mlp.down_proj.weight", RENAMED},
    {"ffn_gate_inp.weight", "mlp.gate.weight", RENAMED},
    {"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", ONE_ROW},
    {"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight", RENAMED},
    {"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight", RENAMED},
    {"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight", RENAMED},
    {"ffn_gate_exps.weight", "gate_proj.weight", STACKED},
    {"ffn_up_exps.weight", "up_proj.weight", STACKED},
    {"ffn_down_exps.weight", "down_proj.weight", STACKED},
    {"ffn_gate_up_exps.weight", "gate_proj.weight", STACKED_GATE_UP},

    {"nextn.eh_proj.weight", "fc.weight", DRAFT_HEAD},
    {"nextn.enorm.weight", "pre_fc_norm_embedding.weight", DRAFT_HEAD},
    {"nextn.hnorm.weight", "pre_fc_norm_hidden.weight", DRAFT_HEAD},
    {"nextn.shared_head_norm.weight", "norm.weight", DRAFT_HEAD},
    {0},
};

static const struct conversion of_one_stream[] = {
    {"output_norm.weight", "model.norm.weight", RENAMED},
    {"attn_norm.weight", "input_layernorm.weight", RENAMED},
    {"post_attention_norm.weight", "post_attention_layernorm.weight", RENAMED},
    {0},
};

static const struct conversion of_streams[] = {
    {"output_hc_norm.weight", "model.hyper_connection_mixer.hc_norm.weight", RENAMED},
    {"output_hc_down.weight", "model.hyper_connection_mixer.input_mix_weight_down.weight", RENAMED},
    {"output_hc_up.weight", "model.hyper_connection_mixer.input_mix_weight_up.weight", RENAMED},
    {"hc_attn_norm.weight", "attn_hyper_connection.hc_norm.weight", RENAMED},
    {"hc_attn_down.weight", "attn_hyper_connection.input_mix_weight_down.weight", RENAMED},
    {"hc_attn_up.weight", "attn_hyper_connection.input_mix_weight_up.weight", RENAMED},
    {"hc_attn_inject.weight", "attn_hyper_connection.block_inject_weight.weight", RENAMED},
    {"hc_ffn_norm.weight", "mlp_hyper_connection.hc_norm.weight", RENAMED},
    {"hc_ffn_down.weight", "mlp_hyper_connection.input_mix_weight_down.weight", RENAMED},
    {"hc_ffn_up.weight", "mlp_hyper_connection.input_mix_weight_up.weight", RENAMED},
    {"hc_ffn_inject.weight", "mlp_hyper_connection.block_inject_weight.weight", RENAMED},
    {"nextn.hc_head_norm.weight", "hyper_connection_mixer.hc_norm.weight", DRAFT_HEAD},
    {"nextn.hc_head_down.weight", "hyper_connection_mixer.input_mix_weight_down.weight", DRAFT_HEAD},
    {"nextn.hc_head_up.weight", "hyper_connection_mixer.input_mix_weight_up.weight", DRAFT_HEAD},
    {0},
};

/* The first two are the checkpoint's index_qk_proj, and stay apart since their types may differ. */
static const struct conversion of_indexer[] = {
    {"indexer.q_proj.weight", "self_attn.indexer.q_proj.weight", RENAMED},
    {"indexer.k_proj.weight", "self_attn.indexer.k_proj.weight", RENAMED},
    {"indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight", RENAMED},
    {"indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight", RENAMED},
    {0},
};

static const struct conversion of_ngram[] = {
    {"per_layer_token_embd.weight", GGUF_TABLE_MODULE "ngram_embedding.weight", NGRAM_TABLE},
    {"ple_key.weight", "ple.key_proj.weight", RENAMED},
    {"ple_value.weight", "ple.value_proj.weight", RENAMED},
    {"ple_norm_key.weight", "ple.norm_key.weight", RENAMED},
    {"ple_norm_query.weight", "ple.norm_query.weight", RENAMED},
    {"ple_norm_conv.weight", "ple.norm_conv.weight", RENAMED},
    {"ple_conv1d.weight", "ple.conv1d.weight", CONV},
    {0},
};

static const struct conversion *find_among(const struct conversion *conversion, const char *gguf_name)
{
    for (; conversion->gguf_name; conversion++)
        if (strcmp(conversion->gguf_name, gguf_name) == 0)
            return conversion;
    return NULL;
}

const struct conversion *gguf_find_conversion(const char *gguf_name, long layer, const struct config *config)
{
    const struct conversion *found = find_among(common, gguf_name);
    if (!found)
        found = find_among(config->streams ? of_streams : of_one_stream, gguf_name);
    if (!found && config->indexer.chosen)
        found = find_among(of_indexer, gguf_name);
    if (!found && config->ngram.width && (layer < 0 || layer == config->ngram.layer))
        found = find_among(of_ngram, gguf_name);
    return found && found->change == DRAFT_HEAD && layer != config->layer_count ? NULL : found;
}

bool gguf_find_merger(struct merger *merger, const char *gguf_name, const struct config *config)
{
    const struct merger mergers[] = {
        {"attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight", config->value_heads * DELTANET_HEAD_DIM},
        {"ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight", config->value_heads},
        {"hc_attn_down_inject.weight", "hc_attn_down.weight", "hc_attn_inject.weight", config->streams},
        {"hc_ffn_down_inject.weight", "hc_ffn_down.weight", "hc_ffn_inject.weight", config->streams},
    };
    for (size_t i = 0; i < sizeof mergers / sizeof *mergers; i++) {
        *merger = mergers[i];
        if (merger->bottom_rows && strcmp(merger->gguf_name, gguf_name) == 0)
            return true;
    }
    return false;
}

/* The MTP head: one attention layer that, from a token and the hidden state before it, predicts the next token.
 *
 * Its row for that pair has the token's position. So its keys and values depend on the prefix alone, and lie in the
 * same pages as the model's. The engine thread. */
#include "engine/model/pass.h"

#include <sys/param.h>

/* The stream starts as fc * [token | hidden state]. */
static void enter_one_stream(struct pass *pass, enum pairing pairing)
{
    const struct model *model = pass->model;
    const struct buffers *buffers = &model->buffers;
    const struct mtp *mtp = &model->weights.mtp;
    struct pair_args pair = {
        .batch = &pass->batch,
        .pairing = pairing,
        .turns = MAX(pass->counts.turns, 1),
        .hidden = model->config.hidden,
        .out = buffers->mixed,
        .embedded = buffers->projected,
        .residual = pass->streams.residual,
        .pending = buffers->pending,
        .source_norm = pairing == PAIR_OWN ? mtp->to_head.norm : model->weights.to_head.norm,
        .hidden_norm = mtp->hidden_norm,
        .token_norm = mtp->token_norm,
        .epsilon = model->config.epsilon,
        .kept = buffers->kept,
    };
    struct linear_args fc = {
        .out = buffers->pending,
        .out_stride = model->config.hidden,
        .in = buffers->mixed,
        .rows = pass->batch.rows,
        .weight = &mtp->fc,
    };
    pass->ops->pair(pass->device, &pair);
    pass->ops->linear(pass->device, &fc);
    residual_start(pass, NULL, buffers->pending);
}

/* Each stream starts as one matrix times that stream of the hidden state, plus another times the token. */
static void enter_streams(struct pass *pass, enum pairing pairing)
{
    const struct model *model = pass->model;
    const struct buffers *buffers = &model->buffers;
    const struct mtp *mtp = &model->weights.mtp;
    struct stream_pair_args pair = {
        .batch = &pass->batch,
        .pairing = pairing,
        .turns = MAX(pass->counts.turns, 1),
        .out = buffers->mixed,
        .in = pass->streams,
        .norm = mtp->hidden_norm,
        .epsilon = model->config.epsilon,
        .kept = buffers->kept,
    };
    struct linear_args streams = {
        .out = residual_spare(pass),
        .out_stride = model->config.hidden,
        .in = buffers->mixed,
        .rows = pass->batch.rows * model->config.streams,
        .weight = &mtp->fc_stream,
        .epilogue = EPILOGUE_LOGITS,
    };
    struct linear_args token = {
        .out = buffers->pending,
        .out_stride = model->config.hidden,
        .in = buffers->projected,
        .rows = pass->batch.rows,
        .norm = {.weight = mtp->token_norm, .epsilon = model->config.epsilon},
        .weight = &mtp->fc_token,
    };
    pass->ops->pair_streams(pass->device, &pair);
    pass->ops->linear(pass->device, &streams);
    pass->ops->linear(pass->device, &token);
    residual_start(pass, streams.out, token.out);
}

/* Turns the pass's hidden state into the head's. Leaves each row's paired state in the mixed buffer. */
static void enter_head(struct pass *pass, enum pairing pairing)
{
    embed_rows(pass, pass->model->buffers.projected);
    (pass->model->config.streams ? enter_streams : enter_one_stream)(pass, pairing);
}

void pass_draft(const struct pass *pass)
{
    const struct model *model = pass->model;
    int decodes = pass->batch.decodes;
    struct pass draft = *pass;
    draft.counts.turns = 0;
    for (int turn = 0; turn + 1 < pass->counts.turns; turn++) {
        draft.batch = pass_lines(pass, model->buffers.draft_lines, turn * decodes, decodes);
        enter_head(&draft, turn ? PAIR_OWN : PAIR_KEPT);
        run_layer(&draft, &model->weights.mtp.layer);
        head_draft(&draft, draft.batch.tokens + decodes);
    }
}

static void store_rows(const struct pass *pass, const struct attention *attention)
{
    struct batch rest = pass->batch;
    if (pass->counts.turns > 1) {
        struct batch lines = pass_lines(pass, pass->model->buffers.lines, 0, counts_decode_rows(&pass->counts));
        attention_store(pass, attention, &lines);
        rest.decodes = 0;
    }
    if (rest.decodes || rest.tile_count)
        attention_store(pass, attention, &rest);
}

/* No later layer reads these rows, so their keys and values are all that is needed of them. */
void mtp_follow(struct pass *pass)
{
    const struct model *model = pass->model;
    const struct mtp *mtp = &model->weights.mtp;
    int inputs = mtp->layer.attention.in_proj.matrix.rows;
    size_t query_rows = inputs - mtp->keys_values.rows;
    enter_head(pass, PAIR_SHIFTED);
    residual_read(pass, &mtp->layer.to_mixer);
    struct linear_args keys_values = {
        .out = (char *)model->buffers.projected + query_rows * format_bytes(pass->ops->activation_format),
        .out_stride = padded_stride(inputs),
        .in = model->buffers.pending,
        .rows = pass->batch.rows,
        .norm = {.weight = pass->prologue.weight, .epsilon = model->config.epsilon},
        .weight = &mtp->keys_values,
    };
    pass->ops->linear(pass->device, &keys_values);
    store_rows(pass, &mtp->layer.attention);
}

static size_t state_bytes(const struct pass *pass)
{
    return format_bytes(pass->ops->activation_format) * config_state_width(&pass->model->config);
}

void *mtp_kept_state(const struct pass *pass, int slot, int position)
{
    return (char *)pass->model->buffers.kept + kept_index(slot, position - 1) * state_bytes(pass);
}

void *mtp_prefilled_state(const struct pass *pass, const struct segment *prefill, int position)
{
    if (position == prefill->position + prefill->rows)
        return mtp_kept_state(pass, prefill->slot, position);
    size_t row = prefill->first_row + position - prefill->position;
    return (char *)pass->model->buffers.mixed + (pass->model->config.streams ? row : 2 * row + 1) * state_bytes(pass);
}

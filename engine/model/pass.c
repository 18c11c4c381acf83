/* The forward pass, and the residual stream that joins its blocks. The engine thread. */
#include "engine/model/pass.h"

enum { FP8_INPUT_ABOVE_ROWS = 128 };

/* Drafts do not count, or speculation would change how the other rows are rounded. */
static bool rounds_inputs(const struct model *model, const struct step_counts *counts)
{
    int drafts = counts_decode_rows(counts) - counts->decodes;
    return model->fp8_activations && counts->rows - drafts > FP8_INPUT_ABOVE_ROWS;
}

struct pass pass_new(const struct model *model, const struct step_counts *counts)
{
    const struct buffers *buffers = &model->buffers;
    struct inbox inbox = inbox_at(buffers->inbox, counts);
    struct outbox outbox = outbox_at(buffers->outbox, counts);
    struct snapshots snapshots = {
        .arena = model->memory[MEMORY_BLOCKS],
        .block_bytes = model->plan.block_bytes,
        .blocks = inbox.snapshot_blocks,
        .count = counts->snapshots,
        .blocks_each = counts->blocks_each,
        .faults = outbox.faults,
    };
    struct batch batch = {
        .segments = inbox.segments,
        .tiles = inbox.tiles,
        .tokens = inbox.tokens,
        .decodes = counts->decodes,
        .draws = counts->draws,
        .segment_count = counts->segments,
        .tile_count = counts->tiles,
        .rows = counts->rows,
        .kv_format = model->plan.capacity.kv_format,
        .cursors = buffers->cursors,
        .page_table = buffers->page_table,
        .history = buffers->history,
        .max_pages = model->plan.capacity.max_pages,
        .vocab_size = model->config.vocab_size,
        .snapshots = snapshots,
    };
    return (struct pass){
        .model = model,
        .ops = model->backend->ops,
        .device = model->backend->device,
        .counts = *counts,
        .inbox = inbox,
        .outbox = outbox,
        .batch = batch,
        .fp8_input = rounds_inputs(model, counts),
        .streams = {.count = MAX(model->config.streams, 1), .hidden = model->config.hidden},
    };
}

void pass_begin(const struct pass *pass)
{
    struct begin_args args = {
        .batch = &pass->batch,
        .page_updates = pass->inbox.page_updates,
        .history_updates = pass->inbox.history_updates,
        .page_update_count = pass->counts.page_updates,
        .history_update_count = pass->counts.history_updates,
    };
    pass->ops->begin(pass->device, &args);
    struct round_args round = pass_round(pass);
    if (round.turns)
        pass->ops->open_round(pass->device, &round);
}

struct round_args pass_round(const struct pass *pass)
{
    const struct buffers *buffers = &pass->model->buffers;
    return (struct round_args){&pass->batch, pass->counts.turns, buffers->lines, buffers->draft_lines,
                               pass->counts.guesses ? pass->inbox.guesses : NULL};
}

struct batch pass_lines(const struct pass *pass, struct segment *lines, int first, int rows)
{
    struct batch batch = pass->batch;
    batch.segments = lines + first;
    batch.tokens += first;
    batch.decodes = batch.draws = batch.segment_count = batch.rows = rows;
    batch.tile_count = 0;
    return batch;
}

void residual_start(struct pass *pass, const float *residual, const void *pending)
{
    pass->streams.residual = residual;
    pass->streams.pending = pending;
    pass->streams.gains = NULL;
}

float *residual_spare(const struct pass *pass)
{
    float *const *residuals = pass->model->buffers.residuals;
    return pass->streams.residual == residuals[0] ? residuals[1] : residuals[0];
}

void residual_read(struct pass *pass, const struct connection *connection)
{
    if (pass->model->config.streams) {
        streams_read(pass, connection);
        return;
    }
    float *sum = residual_spare(pass);
    pass->prologue = (struct residual_norm){pass->streams.residual, sum, connection->norm, pass->model->config.epsilon};
    pass->streams.residual = sum;
}

void project_in(const struct pass *pass, void *out, int stride, const struct projection *projection,
                enum epilogue epilogue)
{
    struct linear_args args = {
        .out = out,
        .out_stride = stride,
        .in = pass->model->buffers.pending,
        .rows = pass->batch.rows,
        .norm = pass->prologue,
        .weight = &projection->matrix,
        .epilogue = epilogue,
        .fp8_input = pass->fp8_input,
        .next = projection->next,
    };
    pass->ops->linear(pass->device, &args);
}

void sum_rows(const struct pass *pass, void *rows, int columns)
{
    if (pass->model->shard.size > 1)
        pass->ops->all_reduce(pass->device, rows, (size_t)pass->batch.rows * columns);
}

void sum_over_ranks(const struct pass *pass)
{
    sum_rows(pass, pass->model->buffers.pending, pass->model->config.hidden);
}

void project_out(const struct pass *pass, const void *in, const struct projection *projection)
{
    struct linear_args args = {
        .out = pass->model->buffers.pending,
        .out_stride = projection->matrix.rows,
        .in = in,
        .rows = pass->batch.rows,
        .weight = &projection->matrix,
        .fp8_input = pass->fp8_input,
        .next = projection->next,
    };
    pass->ops->linear(pass->device, &args);
    sum_over_ranks(pass);
}

/* One rank has each token's row, and the others add zeros. */
void embed_rows(const struct pass *pass, void *out)
{
    const struct model *model = pass->model;
    int first_token = shard_tokens(model->shard, model->config.vocab_size).first;
    pass->ops->embed(pass->device, out, &model->weights.embedding, first_token, &pass->batch);
    sum_rows(pass, out, model->config.hidden);
}

void run_layer(struct pass *pass, const struct layer *layer)
{
    residual_read(pass, &layer->to_mixer);
    if (layer->kind == LAYER_DELTANET)
        deltanet_forward(pass, &layer->deltanet);
    else
        attention_forward(pass, &layer->attention);

    residual_read(pass, &layer->to_ffn);
    if (pass->model->config.experts)
        mixture_forward(pass, &layer->mixture);
    else
        ffn_forward(pass, &layer->ffn);
}

void pass_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    embed_rows(pass, model->buffers.pending);
    residual_start(pass, NULL, model->buffers.pending);
    for (int i = 0; i < model->config.layer_count; i++) {
        if (config_has_ngram_before(&model->config, i))
            ngram_forward(pass);
        run_layer(pass, &model->weights.layers[i]);
    }
    head_forward(pass);
    if (model->config.mtp)
        mtp_follow(pass);
}

/* The hashed n-gram embedding: look up each row's last few tokens, project, and add to the streams. The engine thread.
 */
#include "engine/model/pass.h"

struct ngram_args ngram_arguments(const struct pass *pass)
{
    const struct model *model = pass->model;
    const struct ngram *ngram = &model->weights.ngram;
    return (struct ngram_args){
        .batch = &pass->batch,
        .turns = MAX(pass->counts.turns, 1),
        .activation_format = pass->ops->activation_format,
        .hash = model->table.hash,
        .table = model->table.table,
        .embedded = model->buffers.mixed,
        .in = pass->streams,
        .projected = model->buffers.projected,
        .stride = padded_stride(ngram->key_value.rows),
        .sum = residual_spare(pass),
        .key_norm = ngram->key_norm,
        .query_norm = ngram->query_norm,
        .conv_norm = ngram->conv_norm,
        .conv = ngram->conv,
        .taps = model->config.ngram.taps,
        .epsilon = model->config.epsilon,
        .records = model->buffers.ngram_records,
        .ring = model->buffers.ngram_ring,
        .snapshot_offset = snapshot_ngram_offset(&model->config, pass->ops->activation_format),
    };
}

/* One rank has each row of the table, and the others add zeros. */
void ngram_forward(struct pass *pass)
{
    const struct model *model = pass->model;
    struct ngram_args args = ngram_arguments(pass);
    struct linear_args key_value = {
        .out = model->buffers.projected,
        .out_stride = args.stride,
        .in = args.embedded,
        .rows = pass->batch.rows,
        .weight = &model->weights.ngram.key_value,
    };
    pass->ops->ngram_embed(pass->device, &args);
    sum_rows(pass, args.embedded, model->config.ngram.width);
    pass->ops->linear(pass->device, &key_value);
    pass->ops->ngram_add(pass->device, &args);
    residual_start(pass, args.sum, NULL);
}

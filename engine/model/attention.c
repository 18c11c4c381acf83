/* A gated attention layer: project, attend over each sequence's pages or the tokens there that an indexer selects,
 * project back. The engine thread. */
#include "engine/model/pass.h"

static struct attention_args attention_arguments(const struct pass *pass, const struct attention *attention,
                                                 const struct batch *batch)
{
    const struct model *model = pass->model;
    size_t page_bytes = layer_page_bytes(&model->config, &model->plan.capacity);
    return (struct attention_args){
        .batch = batch,
        .out = model->buffers.mixed,
        .in = model->buffers.projected,
        .in_stride = padded_stride(attention->in_proj.matrix.rows),
        .query_heads = model->config.query_heads,
        .kv_heads = model->config.kv_heads,
        .epsilon = model->config.epsilon,
        .hides_first = attention == &model->weights.mtp.layer.attention, /* no hidden state comes before it */
        .query_norm = attention->query_norm,
        .key_norm = attention->key_norm,
        .rotary_frequencies = model->weights.rotary_frequencies,
        .pages = model->memory[MEMORY_BLOCKS] + attention->index * page_bytes,
        .block_bytes = model->plan.block_bytes,
    };
}

/* Its rows of the projection and its part of a page follow those of the keys and values. */
static struct indexer_args indexer_arguments(const struct pass *pass, const struct attention *attention,
                                             const struct attention_args *args)
{
    const struct config *config = &pass->model->config;
    size_t first_input = attention->in_proj.matrix.rows - config_indexer_inputs(config);
    return (struct indexer_args){
        .shape = config->indexer,
        .in = (const char *)args->in + first_input * format_bytes(pass->ops->activation_format),
        .in_stride = args->in_stride,
        .query_norm = attention->index_query_norm,
        .key_norm = attention->index_key_norm,
        .pages = (char *)args->pages + layer_kv_bytes(config, &pass->model->plan.capacity),
        .host_segments = pass->staged.segments,
        .host_tiles = pass->staged.tiles,
    };
}

typedef void dense_op(struct device *device, const struct attention_args *args);
typedef void sparse_op(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);

static void attend(const struct pass *pass, const struct attention *attention, const struct batch *batch,
                   dense_op *dense, sparse_op *sparse)
{
    struct attention_args args = attention_arguments(pass, attention, batch);
    if (pass->model->config.indexer.chosen) {
        struct indexer_args indexer = indexer_arguments(pass, attention, &args);
        sparse(pass->device, &args, &indexer);
    } else {
        dense(pass->device, &args);
    }
}

void attention_store(const struct pass *pass, const struct attention *attention, const struct batch *batch)
{
    attend(pass, attention, batch, pass->ops->attention_store, pass->ops->sparse_store);
}

/* Once all are stored, each row of a verify is a decode. */
void attention_forward(const struct pass *pass, const struct attention *attention)
{
    const struct buffers *buffers = &pass->model->buffers;
    const struct ops *ops = pass->ops;
    struct batch decodes = pass->batch;
    project_in(pass, buffers->projected, padded_stride(attention->in_proj.matrix.rows), &attention->in_proj,
               EPILOGUE_NONE);
    if (pass->counts.turns) {
        decodes = pass_lines(pass, buffers->lines, 0, counts_decode_rows(&pass->counts));
        if (!pass->model->config.indexer.chosen) /* a sparse decode stores them itself */
            attention_store(pass, attention, &decodes);
    }
    if (decodes.decodes)
        attend(pass, attention, &decodes, ops->attention_decode, ops->sparse_decode);
    if (pass->batch.tile_count)
        attend(pass, attention, &pass->batch, ops->attention_prefill, ops->sparse_prefill);
    project_out(pass, buffers->mixed, &attention->out_proj);
}

/* What the loader puts on the device, value by value: fused, converted, and sliced for each rank. */
#include <stdlib.h>

#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/model/weights.h"
#include "kernels/cpu/format.h"
#include "test/unit/support/assert_error.h"
#include "test/unit/support/model_folder.h"
#include "test/unit/support/queued_device.h"

enum { KEY_WIDTH = SMALL_KEY_HEADS * DELTANET_HEAD_DIM, VALUE_WIDTH = SMALL_VALUE_HEADS * DELTANET_HEAD_DIM };

static const struct shard ONLY_RANK = {0, 1};

static const char *folder;
static struct config config;
static struct backend backend;
static struct weights weights;
static void *memory;

static void set_up(void)
{
    log_set_level(LOG_LEVEL_WARNING);
    struct error err;
    folder = model_folder_new();
    cr_assert(config_read(&config, folder, &err));
}

static void unload(void)
{
    if (memory)
        backend.ops->release(backend.device, memory);
    memory = NULL;
    backend_close(&backend);
}

static void tear_down(void)
{
    unload();
    model_folder_remove();
}

TestSuite(weights, .init = set_up, .fini = tear_down);

static bool try_load(const struct ops *ops, struct shard shard, struct error *err)
{
    unload();
    cr_assert(backend_open_ops(&backend, ops, false, err));
    struct tensors *files = safetensors_open(folder, err);
    cr_assert_not_null(files, "%s", err->message);
    struct weight_source source = {&config, files, shard, NULL};
    size_t bytes = 0;
    bool ok = weights_measure(&source, ops, &bytes, err);
    if (ok) {
        memory = ops->allocate(backend.device, bytes);
        ok = weights_load(&weights, &source, &backend, memory, err);
    }
    tensors_close(files);
    return ok;
}

static void load(const struct ops *ops, struct shard shard)
{
    struct error err = {0};
    cr_assert(try_load(ops, shard, &err), "%s", err.message);
}

static float matrix_at(const struct matrix *matrix, int row, int column)
{
    const struct matrix_part *part = matrix->parts;
    while (row >= part->rows)
        row -= part++->rows;
    return format_load(part->data, part->format, (size_t)row * matrix->columns + column);
}

/* Consecutive rows of a tensor. */
struct rows {
    const char *name;
    int first, count;
};

/* The matrix is these runs of rows, top to bottom, from `first_column` of tensors `columns` wide. */
static void assert_matrix(const struct matrix *matrix, int first_column, int columns, const struct rows *runs)
{
    int row = 0;
    for (; runs->name; runs++)
        for (int source = runs->first; source < runs->first + runs->count; source++, row++)
            for (int column = 0; column < matrix->columns; column++)
                if (matrix_at(matrix, row, column) !=
                    small_weight(runs->name, source * columns + first_column + column))
                    cr_assert_fail("%s differs at row %d, column %d", runs->name, source, column);
    cr_assert_eq(matrix->rows, row);
}

static void assert_input(const struct projection *projection, const struct rows *runs)
{
    cr_assert_eq(projection->matrix.columns, SMALL_HIDDEN);
    assert_matrix(&projection->matrix, 0, SMALL_HIDDEN, runs);
}

static void assert_output(const struct projection *projection, const char *name, int columns, struct shard shard)
{
    int own = columns / shard.size;
    cr_assert_eq(projection->matrix.columns, own);
    assert_matrix(&projection->matrix, shard.rank * own, columns, (struct rows[]){{name, 0, SMALL_HIDDEN}, {0}});
}

static void assert_vector(const float *values, struct rows run, float offset)
{
    for (int i = 0; i < run.count; i++)
        if (values[i] != offset + small_weight(run.name, run.first + i))
            cr_assert_fail("%s differs at %d", run.name, run.first + i);
}

static void assert_deltanet(const struct deltanet *deltanet, struct shard shard)
{
    const char *qkv = "layers.2.linear_attn.in_proj_qkv.weight";
    int keys = KEY_WIDTH / shard.size;
    int values = VALUE_WIDTH / shard.size;
    int heads = SMALL_VALUE_HEADS / shard.size;
    struct rows runs[] = {
        {qkv, shard.rank * keys, keys},
        {qkv, KEY_WIDTH + shard.rank * keys, keys},
        {qkv, 2 * KEY_WIDTH + shard.rank * values, values},
        {"layers.2.linear_attn.in_proj_z.weight", shard.rank * values, values},
        {"layers.2.linear_attn.in_proj_b.weight", shard.rank * heads, heads},
        {"layers.2.linear_attn.in_proj_a.weight", shard.rank * heads, heads},
        {0},
    };
    cr_assert_eq(deltanet->index, 1);
    assert_input(&deltanet->in_proj, runs);
    assert_output(&deltanet->out_proj, "layers.2.linear_attn.out_proj.weight", VALUE_WIDTH, shard);
    for (int i = 0; i < 3; i++) {
        struct rows taps = {"layers.2.linear_attn.conv1d.weight", runs[i].first * CONV_WIDTH,
                            runs[i].count * CONV_WIDTH};
        assert_vector(deltanet->conv + i * keys * CONV_WIDTH, taps, 0);
    }
    assert_vector(deltanet->dt_bias, (struct rows){"layers.2.linear_attn.dt_bias", shard.rank * heads, heads}, 0);
    assert_vector(deltanet->norm, (struct rows){"layers.2.linear_attn.norm.weight", 0, DELTANET_HEAD_DIM}, 0);
    for (int i = 0; i < heads; i++)
        cr_assert_eq(deltanet->decay_rate[i],
                     -expf(small_weight("layers.2.linear_attn.A_log", shard.rank * heads + i)));
}

/* The only KV head is on every rank. */
static void assert_attention(const struct attention *attention, struct shard shard)
{
    int queries = SMALL_QUERY_HEADS * 2 * ATTENTION_HEAD_DIM / shard.size;
    struct rows runs[] = {
        {"layers.3.self_attn.q_proj.weight", shard.rank * queries, queries},
        {"layers.3.self_attn.k_proj.weight", 0, ATTENTION_HEAD_DIM},
        {"layers.3.self_attn.v_proj.weight", 0, ATTENTION_HEAD_DIM},
        {0},
    };
    cr_assert_eq(attention->index, 1);
    assert_input(&attention->in_proj, runs);
    assert_output(&attention->out_proj, "layers.3.self_attn.o_proj.weight", SMALL_QUERY_HEADS * ATTENTION_HEAD_DIM,
                  shard);
    assert_vector(attention->query_norm, (struct rows){"layers.3.self_attn.q_norm.weight", 0, ATTENTION_HEAD_DIM}, 1);
    assert_vector(attention->key_norm, (struct rows){"layers.3.self_attn.k_norm.weight", 0, ATTENTION_HEAD_DIM}, 1);
}

static void assert_loaded(struct shard shard)
{
    const struct layer *layer = &weights.layers[0];
    int width = SMALL_FFN / shard.size;
    struct rows gate_up[] = {
        {"layers.0.mlp.gate_proj.weight", shard.rank * width, width},
        {"layers.0.mlp.up_proj.weight", shard.rank * width, width},
        {0},
    };
    assert_input(&layer->ffn.gate_up, gate_up);
    assert_output(&layer->ffn.down, "layers.0.mlp.down_proj.weight", SMALL_FFN, shard);
    assert_vector(layer->to_mixer.norm, (struct rows){"layers.0.input_layernorm.weight", 0, SMALL_HIDDEN}, 1);
    assert_vector(layer->to_ffn.norm, (struct rows){"layers.0.post_attention_layernorm.weight", 0, SMALL_HIDDEN}, 1);
    assert_deltanet(&weights.layers[2].deltanet, shard);
    assert_attention(&weights.layers[3].attention, shard);

    int first = shard.rank * (SMALL_VOCAB / 2), tokens = shard.size == 1 ? SMALL_VOCAB : SMALL_VOCAB / 2 + shard.rank;
    assert_matrix(&weights.embedding, 0, SMALL_HIDDEN, (struct rows[]){{"embed_tokens.weight", first, tokens}, {0}});
    assert_vector(weights.to_head.norm, (struct rows){"norm.weight", 0, SMALL_HIDDEN}, 1);
    assert_input(&weights.head, (struct rows[]){{"lm_head.weight", first, tokens}, {0}});
}

Test(weights, every_format_loads_with_any_prefix)
{
    static const char *const prefixes[] = {"model.language_model.", "model.",
                                           "model.language_model.language_model.language_model."};
    for (enum format format = FORMAT_F32; format <= FORMAT_BF16; format++) {
        const char *prefix = prefixes[format];
        model_folder_write_tensors((struct tensor_options){.prefix = prefix, .format = format, .sharded = true});
        load(&cpu_ops, ONLY_RANK);
        assert_loaded(ONLY_RANK);
        cr_assert_eq(weights.layers[0].deltanet.in_proj.matrix.part_count, 1);
        cr_assert_eq(weights.embedding.parts[0].format, format);
    }
}

Test(weights, each_rank_takes_its_own_heads)
{
    model_folder_write_tensors((struct tensor_options){.format = FORMAT_BF16, .f32_suffix = "down_proj.weight"});
    for (struct shard shard = {0, 2}; shard.rank < shard.size; shard.rank++) {
        load(&cpu_ops, shard);
        assert_loaded(shard);
    }
}

Test(weights, mixed_formats_are_parts_until_the_back_end_makes_them_equal)
{
    model_folder_write_tensors((struct tensor_options){.format = FORMAT_F16, .f32_suffix = "in_proj_b.weight"});
    load(&cpu_ops, ONLY_RANK);
    assert_loaded(ONLY_RANK);
    cr_assert_eq(weights.layers[0].deltanet.in_proj.matrix.part_count, 3);

    static struct ops narrowing;
    narrowing = cpu_ops;
    narrowing.matrix_format[FORMAT_F32] = narrowing.matrix_format[FORMAT_F16] = FORMAT_BF16;
    load(&narrowing, ONLY_RANK);
    assert_loaded(ONLY_RANK);
    cr_assert_eq(weights.layers[0].deltanet.in_proj.matrix.part_count, 1);
    cr_assert_eq(weights.layers[0].deltanet.in_proj.matrix.parts[0].format, FORMAT_BF16);
}

Test(weights, only_a_tied_head_may_be_absent)
{
    model_folder_write_tensors((struct tensor_options){.missing_suffix = "lm_head.weight"});
    struct error err;
    cr_assert_not(try_load(&cpu_ops, ONLY_RANK, &err));
    assert_mentions(&err, "tensor lm_head.weight is missing");

    config.tied_head = true;
    load(&cpu_ops, ONLY_RANK);
    cr_assert_eq(weights.head.matrix.parts[0].data, weights.embedding.parts[0].data);
}

Test(weights, the_first_wrong_shape_is_named)
{
    model_folder_write_tensors((struct tensor_options){0});
    config.ffn = 64;
    struct error err;
    cr_assert_not(try_load(&cpu_ops, ONLY_RANK, &err));
    assert_mentions(&err, "model.safetensors: tensor model.layers.0.mlp.gate_proj.weight has shape [48, 32]");
}

Test(weights, each_projection_hints_at_the_next)
{
    model_folder_write_tensors((struct tensor_options){0});
    load(&cpu_ops, ONLY_RANK);
    const struct layer *layers = weights.layers;
    cr_assert_eq(layers[0].deltanet.in_proj.next, &layers[0].deltanet.out_proj.matrix);
    cr_assert_eq(layers[0].deltanet.out_proj.next, &layers[0].ffn.gate_up.matrix);
    cr_assert_eq(layers[0].ffn.down.next, &layers[1].attention.in_proj.matrix);
    cr_assert_eq(layers[SMALL_LAYERS - 1].ffn.down.next, &weights.head.matrix);
}

/* Many pieces take several rounds, and the queued device copies from a staging buffer as late as it may. */
Test(weights, a_staging_buffer_is_not_reused_before_its_copies_ran)
{
    enum { PIECES = 1000 };
    model_folder_write_tensors((struct tensor_options){0});
    struct error err;
    struct tensors *files = safetensors_open(folder, &err);
    cr_assert(files && backend_open_ops(&backend, queued_ops(), false, &err));
    float *values = memory_new(PIECES, SMALL_HIDDEN * sizeof *values);
    struct piece *pieces = memory_new(PIECES, sizeof *pieces);
    for (int i = 0; i < PIECES; i++)
        pieces[i] = (struct piece){
            .tensor = tensors_find(files, "model.layers.0.linear_attn.in_proj_qkv.weight"),
            .tensor_columns = SMALL_HIDDEN,
            .rows = {i, 1},
            .columns = {0, SMALL_HIDDEN},
            .to = values + i * SMALL_HIDDEN,
        };
    cr_assert(pieces_read(pieces, PIECES, &backend, &err));
    assert_vector(values, (struct rows){"layers.0.linear_attn.in_proj_qkv.weight", 0, PIECES * SMALL_HIDDEN}, 0);
    free(pieces);
    free(values);
    tensors_close(files);
}

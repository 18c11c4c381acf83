/* Maps a checkpoint's tensors to the layers: which are fused, which slice this rank takes, and where each goes. The
 * thread that opens the runner. */
#include "engine/model/layout.h"

#include <stdio.h>
#include <string.h>

#include "engine/model/holding.h"
#include "kernels/speculation.h"

#define TEXT_PREFIX "model."
#define WRAPPER "language_model."
#define MULTIMODAL_PREFIX TEXT_PREFIX WRAPPER
#define HEAD_MODULE "lm_head"

enum { QKV_PARTS = 3, SHARED_EXPERT = -1 };

/* What is done to a vector from a file, and the range of a seeded one. */
struct vector_kind {
    enum transform transform;
    float low, high;
};

static const struct vector_kind CENTRED_NORM = {TRANSFORM_PLUS_ONE, 0.7F, 1.3F};
static const struct vector_kind PLAIN_NORM = {TRANSFORM_NONE, 0.7F, 1.3F};
/* Its seeded size is the spread of the logits. */
static const struct vector_kind FINAL_NORM = {TRANSFORM_PLUS_ONE, 2, 3};
/* Seeded heads remember for tens to hundreds of tokens. */
static const struct vector_kind DECAY_RATE = {TRANSFORM_NEGATIVE_EXP, -0.1F, -0.002F};
static const struct vector_kind DT_BIAS = {TRANSFORM_NONE, -2, 1};

static const float *place_slice(struct walk *walk, const char *name, int length, struct span slice,
                                struct vector_kind kind)
{
    struct piece piece = walk_find(walk, name, (struct tensor_shape){1, {length}});
    piece.rows = slice;
    piece.format = FORMAT_F32;
    piece.transform = piece.tensor && piece.tensor->transformed ? TRANSFORM_NONE : kind.transform;
    piece.low = kind.low;
    piece.high = kind.high;
    return walk_place(walk, piece, false);
}

static const float *place_vector(struct walk *walk, const char *name, int length, struct vector_kind kind)
{
    return place_slice(walk, name, length, all_of(length), kind);
}

static struct piece find_matrix(struct walk *walk, const char *module, int rows, int columns)
{
    return walk_find_matrix(walk, module, rows, columns, walk_expect(walk, module));
}

/* Appends this rank's heads of a tensor that reads the hidden state. */
static void append_heads(struct walk *walk, struct projection *projection, const char *name, int heads, int width)
{
    struct piece piece = find_matrix(walk, name, heads * width, walk->config->hidden);
    piece.rows = shard_span(walk->shard, heads, width);
    walk_append(walk, &projection->matrix, piece);
}

static void append_ffn_rows(struct walk *walk, struct projection *projection, const char *name)
{
    struct piece piece = find_matrix(walk, name, walk->config->ffn, walk->config->hidden);
    piece.rows = shard_ffn(walk->shard, walk->config);
    walk_append(walk, &projection->matrix, piece);
}

/* Places this rank's columns of a tensor that writes the hidden state. */
static void place_output(struct walk *walk, struct projection *projection, const char *name, int columns, enum cut cut)
{
    struct piece piece = find_matrix(walk, name, walk->config->hidden, columns);
    walk_cut_columns(walk, &piece, name, cut);
    walk_append(walk, &projection->matrix, piece);
}

static void place_tokens(struct walk *walk, struct matrix *matrix, struct piece piece)
{
    piece.rows = shard_tokens(walk->shard, walk->config->vocab_size);
    walk_append(walk, matrix, piece);
}

static void read_next(struct walk *walk, struct projection *projection)
{
    if (walk->last_projection)
        walk->last_projection->next = &projection->matrix;
    walk->last_projection = projection;
}

/* The conv's channels are q | k | v, and a rank takes its own heads of each. */
static struct span qkv_slice(const struct walk *walk, int part)
{
    const struct config *config = walk->config;
    int heads = part == QKV_PARTS - 1 ? config->value_heads : config->key_heads;
    struct span slice = shard_span(walk->shard, heads, DELTANET_HEAD_DIM);
    slice.first += part * config->key_heads * DELTANET_HEAD_DIM;
    return slice;
}

static void append_qkv(struct walk *walk, struct projection *projection, const char *name)
{
    struct piece piece = find_matrix(walk, name, config_conv_channels(walk->config), walk->config->hidden);
    for (int part = 0; part < QKV_PARTS; part++) {
        piece.rows = qkv_slice(walk, part);
        walk_append(walk, &projection->matrix, piece);
    }
}

static const float *place_conv(struct walk *walk, const char *name)
{
    struct piece piece =
        walk_find(walk, name, (struct tensor_shape){3, {config_conv_channels(walk->config), 1, CONV_WIDTH}});
    piece.format = FORMAT_F32;
    const float *conv = region_take(&walk->region, 0, sizeof *conv);
    for (int part = 0; part < QKV_PARTS; part++) {
        piece.rows = qkv_slice(walk, part);
        walk_place(walk, piece, true);
    }
    return conv;
}

static void place_deltanet(struct walk *walk, struct deltanet *deltanet)
{
    int heads = walk->config->value_heads;
    struct span own_heads = shard_span(walk->shard, heads, 1);

    read_next(walk, &deltanet->in_proj);
    append_qkv(walk, &deltanet->in_proj, "linear_attn.in_proj_qkv");
    append_heads(walk, &deltanet->in_proj, "linear_attn.in_proj_z", heads, DELTANET_HEAD_DIM);
    append_heads(walk, &deltanet->in_proj, "linear_attn.in_proj_b", heads, 1);
    append_heads(walk, &deltanet->in_proj, "linear_attn.in_proj_a", heads, 1);

    deltanet->conv = place_conv(walk, "linear_attn.conv1d.weight");
    deltanet->decay_rate = place_slice(walk, "linear_attn.A_log", heads, own_heads, DECAY_RATE);
    deltanet->dt_bias = place_slice(walk, "linear_attn.dt_bias", heads, own_heads, DT_BIAS);
    deltanet->norm = place_vector(walk, "linear_attn.norm.weight", DELTANET_HEAD_DIM, PLAIN_NORM);

    read_next(walk, &deltanet->out_proj);
    place_output(walk, &deltanet->out_proj, "linear_attn.out_proj", heads * DELTANET_HEAD_DIM, CUT_EQUALLY);
}

static void append_whole(struct walk *walk, struct matrix *matrix, const char *module, int rows, int columns)
{
    walk_append(walk, matrix, find_matrix(walk, module, rows, columns));
}

/* Every rank has all of it, so that all select the same tokens. GGUF has its queries and its key apart. */
static void place_indexer(struct walk *walk, struct attention *attention)
{
    struct matrix *in_proj = &attention->in_proj.matrix;
    int rows = config_indexer_inputs(walk->config), dim = walk->config->indexer.dim, hidden = walk->config->hidden;
    if (walk_has_module(walk, "self_attn.indexer.q_proj")) {
        append_whole(walk, in_proj, "self_attn.indexer.q_proj", rows - dim, hidden);
        append_whole(walk, in_proj, "self_attn.indexer.k_proj", dim, hidden);
    } else {
        append_whole(walk, in_proj, "self_attn.indexer.index_qk_proj", rows, hidden);
    }
    attention->index_query_norm = place_vector(walk, "self_attn.indexer.q_layernorm.weight", dim, CENTRED_NORM);
    attention->index_key_norm = place_vector(walk, "self_attn.indexer.k_layernorm.weight", dim, CENTRED_NORM);
}

static void place_attention(struct walk *walk, struct attention *attention)
{
    const struct config *config = walk->config;

    read_next(walk, &attention->in_proj);
    append_heads(walk, &attention->in_proj, "self_attn.q_proj", config->query_heads, 2 * ATTENTION_HEAD_DIM);
    append_heads(walk, &attention->in_proj, "self_attn.k_proj", config->kv_heads, ATTENTION_HEAD_DIM);
    append_heads(walk, &attention->in_proj, "self_attn.v_proj", config->kv_heads, ATTENTION_HEAD_DIM);
    if (config->indexer.chosen)
        place_indexer(walk, attention);

    attention->query_norm = place_vector(walk, "self_attn.q_norm.weight", ATTENTION_HEAD_DIM, CENTRED_NORM);
    attention->key_norm = place_vector(walk, "self_attn.k_norm.weight", ATTENTION_HEAD_DIM, CENTRED_NORM);

    read_next(walk, &attention->out_proj);
    place_output(walk, &attention->out_proj, "self_attn.o_proj", config->query_heads * ATTENTION_HEAD_DIM, CUT_EQUALLY);
}

static void place_ffn(struct walk *walk, struct ffn *ffn)
{
    read_next(walk, &ffn->gate_up);
    append_ffn_rows(walk, &ffn->gate_up, "mlp.gate_proj");
    append_ffn_rows(walk, &ffn->gate_up, "mlp.up_proj");

    read_next(walk, &ffn->down);
    place_output(walk, &ffn->down, "mlp.down_proj", walk->config->ffn, CUT_FFN);
}

/* One matrix of an expert. In a fused tensor it is number `index` of the `stacked` ones that each expert has there. */
struct expert_matrix {
    const char *name, *fused_name;
    int stacked, index;
};

enum expert_part { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS };

static const struct expert_matrix EXPERT_MATRICES[EXPERT_PARTS] = {
    {"gate_proj", "mlp.experts.gate_up_proj", 2, 0},
    {"up_proj", "mlp.experts.gate_up_proj", 2, 1},
    {"down_proj", "mlp.experts.down_proj", 1, 0},
};

/* The routed experts or the shared one. What is seeded follows the first of them. */
struct expert_set {
    struct span numbers;
    struct encoding seeded[EXPERT_PARTS];
};

static void name_expert(char name[SCOPE_BYTES], int expert, enum expert_part part)
{
    if (expert == SHARED_EXPERT)
        snprintf(name, SCOPE_BYTES, "mlp.shared_expert.%s", EXPERT_MATRICES[part].name);
    else
        snprintf(name, SCOPE_BYTES, "mlp.experts.%d.%s", expert, EXPERT_MATRICES[part].name);
}

/* A rank takes a slice of every expert's width. */
static struct piece find_expert(struct walk *walk, const struct expert_set *set, int expert, enum expert_part part)
{
    const struct config *config = walk->config;
    struct expert_matrix matrix = EXPERT_MATRICES[part];
    int rows = part == EXPERT_DOWN ? config->hidden : config->ffn,
        columns = part == EXPERT_DOWN ? config->ffn : config->hidden;
    char name[SCOPE_BYTES];
    name_expert(name, expert, part);

    struct piece piece;
    if (expert == SHARED_EXPERT || !walk_has(walk, matrix.fused_name)) {
        piece = walk_find_matrix(walk, name, rows, columns, set->seeded[part]);
    } else {
        struct tensor_shape shape = {3, {config->experts, (int64_t)matrix.stacked * rows, columns}};
        piece = walk_find_plain(walk, matrix.fused_name, shape);
        piece.rows = (struct span){(expert * matrix.stacked + matrix.index) * rows, rows};
    }
    struct span slice = shard_ffn(walk->shard, config);
    if (part == EXPERT_DOWN)
        walk_cut_columns(walk, &piece, name, CUT_FFN);
    else
        piece.rows = (struct span){piece.rows.first + slice.first, slice.count};
    return piece;
}

/* Appends the parts from `first` to `last` of one expert after another, all in one format. */
static void append_experts(struct walk *walk, struct matrix *matrix, const struct expert_set *set,
                           enum expert_part first, enum expert_part last)
{
    enum format format = find_expert(walk, set, set->numbers.first, first).format;
    for (int expert = set->numbers.first; expert < set->numbers.first + set->numbers.count; expert++) {
        for (enum expert_part part = first; part <= last; part++) {
            struct piece piece = find_expert(walk, set, expert, part);
            if (piece.format != format)
                walk_refuse(
                    walk, piece.tensor,
                    "is not stored as that of the first expert is, and a layer's experts must be of one format");
            if (walk->failed)
                return;
            walk_append(walk, matrix, piece);
        }
    }
}

static void place_experts(struct walk *walk, struct experts *experts, struct span numbers)
{
    struct expert_set set = {.numbers = numbers};
    for (enum expert_part part = 0; part < EXPERT_PARTS; part++) {
        char name[SCOPE_BYTES];
        name_expert(name, numbers.first, part);
        set.seeded[part] = walk_expect(walk, name);
    }
    enum format gates = find_expert(walk, &set, numbers.first, EXPERT_GATE).format;
    if (gates == find_expert(walk, &set, numbers.first, EXPERT_UP).format) {
        append_experts(walk, &experts->gate_up, &set, EXPERT_GATE, EXPERT_UP);
    } else {
        append_experts(walk, &experts->gate_up, &set, EXPERT_GATE, EXPERT_GATE);
        append_experts(walk, &experts->gate_up, &set, EXPERT_UP, EXPERT_UP);
    }
    append_experts(walk, &experts->down, &set, EXPERT_DOWN, EXPERT_DOWN);
}

static void append_router(struct walk *walk, struct matrix *router, const char *module, int rows)
{
    struct piece piece = walk_find_matrix(walk, module, rows, walk->config->hidden, (struct encoding){0});
    if (format_is_quantised(piece.format))
        walk_refuse(walk, piece.tensor, "is quantised, and a router cannot be");
    walk_append(walk, router, piece);
}

/* Such as gate_up_proj_packed, or gate_up_proj_scale_inv. */
static void refuse_quantised_stacks(struct walk *walk)
{
    if (walk_has_module(walk, "mlp.experts.0"))
        return;
    for (enum expert_part part = 0; part < EXPERT_PARTS; part++) {
        const struct tensor *extra = walk_find_longer(walk, EXPERT_MATRICES[part].fused_name);
        if (extra)
            walk_refuse(walk, extra, "belongs to fused experts, and quantised experts must have a tensor each");
    }
}

static void place_mixture(struct walk *walk, struct mixture *mixture)
{
    const struct config *config = walk->config;
    mixture->experts = config->experts;
    mixture->chosen = config->chosen_experts;
    walk->last_projection = NULL; /* what is read next depends on the token */
    append_router(walk, &mixture->router, "mlp.gate", config->experts);
    append_router(walk, &mixture->router, "mlp.shared_expert_gate", 1);
    refuse_quantised_stacks(walk);
    size_t start = walk_stored_bytes(walk);
    place_experts(walk, &mixture->routed, all_of(config->experts));
    walk->routed_bytes += walk_stored_bytes(walk) - start;
    place_experts(walk, &mixture->shared, (struct span){SHARED_EXPERT, 1});
}

/* Where a block reads the hidden state: by a norm if that has one stream, and else by a module that blends them. */
struct connection_kind {
    const char *norm, *blend;
    bool is_last;
};

static const struct connection_kind TO_MIXER = {"input_layernorm.weight", "attn_hyper_connection.", false};
static const struct connection_kind TO_FFN = {"post_attention_layernorm.weight", "mlp_hyper_connection.", false};
static const struct connection_kind TO_HEAD = {"norm.weight", "hyper_connection_mixer.", true};

static void place_connection(struct walk *walk, struct connection *connection, struct connection_kind kind)
{
    const struct config *config = walk->config;
    int width = config_state_width(config);
    struct vector_kind norm = kind.is_last ? FINAL_NORM : CENTRED_NORM;
    if (!config->streams) {
        connection->norm = place_vector(walk, kind.norm, width, norm);
        return;
    }
    size_t outer = strlen(walk->scope);
    snprintf(walk->scope + outer, sizeof walk->scope - outer, "%s", kind.blend);
    connection->norm = place_vector(walk, "hc_norm.weight", width, norm);
    append_whole(walk, &connection->down, "input_mix_weight_down", config->stream_rank, width);
    if (!kind.is_last)
        append_whole(walk, &connection->down, "block_inject_weight", config->streams, width);
    append_whole(walk, &connection->up, "input_mix_weight_up", width, config->stream_rank);
    walk->scope[outer] = '\0';
}

/* All but its table: see table.h. */
static void place_ngram(struct walk *walk, struct ngram *ngram)
{
    const struct config *config = walk->config;
    int width = config_state_width(config);
    append_whole(walk, &ngram->key_value, "ple.key_proj", width, config->ngram.width);
    append_whole(walk, &ngram->key_value, "ple.value_proj", config->hidden, config->ngram.width);
    ngram->key_norm = place_vector(walk, "ple.norm_key.weight", width, CENTRED_NORM);
    ngram->query_norm = place_vector(walk, "ple.norm_query.weight", width, CENTRED_NORM);
    ngram->conv_norm = place_vector(walk, "ple.norm_conv.weight", width, CENTRED_NORM);
    struct piece conv = walk_find(walk, "ple.conv1d.weight", (struct tensor_shape){3, {width, 1, config->ngram.taps}});
    conv.format = FORMAT_F32;
    ngram->conv = walk_place(walk, conv, false);
}

/* `index` counts the layers of its kind. */
static void place_layer(struct walk *walk, struct layer *layer, enum layer_kind kind, int index)
{
    const struct config *config = walk->config;
    layer->kind = kind;
    place_connection(walk, &layer->to_mixer, TO_MIXER);
    if (kind == LAYER_DELTANET) {
        layer->deltanet.index = index;
        place_deltanet(walk, &layer->deltanet);
    } else {
        layer->attention.index = index;
        place_attention(walk, &layer->attention);
    }
    place_connection(walk, &layer->to_ffn, TO_FFN);
    if (config->experts)
        place_mixture(walk, &layer->mixture);
    else
        place_ffn(walk, &layer->ffn);
}

static void place_layers(struct walk *walk, struct weights *weights, const char *prefix)
{
    const struct config *config = walk->config;
    int counts[LAYER_ATTENTION + 1] = {0};
    for (int i = 0; i < config->layer_count; i++) {
        snprintf(walk->scope, sizeof walk->scope, "%slayers.%d.", prefix, i);
        if (config_has_ngram_before(config, i))
            place_ngram(walk, &weights->ngram);
        place_layer(walk, &weights->layers[i], config->layer_kinds[i], counts[config->layer_kinds[i]]++);
    }
}

/* As in transformers, a head in the files is used even if the config ties it. */
static void place_head(struct walk *walk, struct weights *weights, size_t embedding_bytes)
{
    const struct config *config = walk->config;
    walk->scope[0] = '\0';
    read_next(walk, &weights->head);
    if (config->tied_head && !walk_has_module(walk, HEAD_MODULE)) {
        weights->head.matrix = weights->embedding;
        return;
    }
    walk->lookup_bytes = embedding_bytes;
    place_tokens(walk, &weights->head.matrix, find_matrix(walk, HEAD_MODULE, config->vocab_size, config->hidden));
}

static size_t matrix_bytes(const struct matrix *matrix)
{
    size_t bytes = 0;
    for (int i = 0; i < matrix->part_count; i++)
        bytes += matrix->parts[i].rows * format_row_bytes(matrix->parts[i].format, matrix->columns);
    return bytes;
}

static struct matrix rows_from(const struct matrix *matrix, int first)
{
    struct matrix rest = {.rows = matrix->rows - first, .columns = matrix->columns};
    for (int i = 0; i < matrix->part_count; i++) {
        struct matrix_part part = matrix->parts[i];
        int skipped = MIN(first, part.rows);
        first -= skipped;
        part.rows -= skipped;
        if (part.data)
            part.data = (const char *)part.data + skipped * format_row_bytes(part.format, matrix->columns);
        if (part.rows)
            rest.parts[rest.part_count++] = part;
    }
    return rest;
}

bool layout_copies_head(const struct matrix *head)
{
    return !matrix_is_quantised(head) && quantised_columns_fit(head->columns);
}

/* GGUF has the two side by side. */
static void place_fc_half(struct walk *walk, struct matrix *matrix, const char *module, int first_column)
{
    int hidden = walk->config->hidden;
    bool joined = walk_has_module(walk, "fc");
    struct piece piece =
        walk_find_matrix(walk, joined ? "fc" : module, hidden, joined ? 2 * hidden : hidden, (struct encoding){0});
    piece.columns = (struct span){joined ? first_column : 0, hidden};
    if (format_is_quantised(piece.format) && !holding_format(&piece.format, piece.coded.encoding, piece.columns))
        walk_refuse(walk, piece.tensor, "cannot be cut into halves that keep their scales");
    walk_append(walk, matrix, piece);
}

static void place_mtp(struct walk *walk, struct mtp *mtp, const struct matrix *head)
{
    int hidden = walk->config->hidden;
    walk->last_projection = NULL;
    snprintf(walk->scope, sizeof walk->scope, MTP_PREFIX);
    mtp->token_norm = place_vector(walk, "pre_fc_norm_embedding.weight", hidden, CENTRED_NORM);
    mtp->hidden_norm = place_vector(walk, "pre_fc_norm_hidden.weight", config_state_width(walk->config), CENTRED_NORM);
    place_connection(walk, &mtp->to_head, TO_HEAD);
    if (walk->config->streams) {
        place_fc_half(walk, &mtp->fc_token, "fc_embedding", 0);
        place_fc_half(walk, &mtp->fc_stream, "fc_hidden", hidden);
    } else {
        walk_append(walk, &mtp->fc, walk_find_matrix(walk, "fc", hidden, 2 * hidden, (struct encoding){0}));
    }

    snprintf(walk->scope, sizeof walk->scope, MTP_PREFIX "layers.0.");
    place_layer(walk, &mtp->layer, LAYER_ATTENTION, config_count_layers(walk->config, LAYER_ATTENTION));
    int query_rows = shard_span(walk->shard, walk->config->query_heads, 2 * ATTENTION_HEAD_DIM).count;
    mtp->keys_values = rows_from(&mtp->layer.attention.in_proj.matrix, query_rows);

    mtp->head = *head;
    if (layout_copies_head(head)) {
        mtp->head.parts[0].format = DRAFT_FORMAT;
        mtp->head.parts[0].data = region_take(&walk->region, matrix_bytes(&mtp->head), 1);
    }
}

/* The config cannot tell: a text model saved out of a multimodal one keeps the long prefix, and some releases of
 * transformers repeat its last part when they save a fine-tune. */
const char *layout_prefix(const struct tensors *files)
{
    static const char *const longest_first[] = {MULTIMODAL_PREFIX WRAPPER WRAPPER, MULTIMODAL_PREFIX WRAPPER,
                                                MULTIMODAL_PREFIX};
    for (size_t i = 0; files && i < sizeof longest_first / sizeof *longest_first; i++) {
        size_t count = 0;
        tensors_under(files, longest_first[i], &count);
        if (count)
            return longest_first[i];
    }
    return TEXT_PREFIX;
}

const char *layout_source_prefix(const struct weight_source *source)
{
    bool nested = source->quantization && source->quantization->nested;
    return !source->files && nested ? MULTIMODAL_PREFIX : layout_prefix(source->files);
}

static void add_mtp(struct walk *walk, struct weights *weights)
{
    const struct config *config = walk->config;
    const struct matrix *head = &weights->head.matrix;
    size_t start = walk_stored_bytes(walk);
    walk->routed_bytes = 0;
    place_mtp(walk, &weights->mtp, head);
    size_t unchosen = walk->routed_bytes / MAX(config->experts, 1) * (config->experts - config->chosen_experts);
    walk->reads.draft_bytes =
        walk_stored_bytes(walk) - start - unchosen + (layout_copies_head(head) ? 0 : matrix_bytes(head));
    walk->mtp_failed = walk->failed;
}

struct walk layout_walk(struct weights *weights, const struct weight_source *source, const struct ops *ops,
                        void *memory, struct error *err)
{
    const struct config *config = source->config;
    static const struct quantization none;
    const struct quantization *quantization = source->quantization ? source->quantization : &none;
    const char *prefix = layout_source_prefix(source);
    struct walk walk = {
        .config = config,
        .files = source->files,
        .quantization = quantization,
        .shard = source->shard,
        .matrix_format = ops->matrix_format,
        .region.base = memory,
        .err = err,
    };
    memset(weights, 0, sizeof *weights);
    weights->rotary_frequencies = region_take(&walk.region, ROTARY_DIM / 2, sizeof(float));

    snprintf(walk.scope, sizeof walk.scope, "%s", prefix);
    size_t before_embedding = walk_stored_bytes(&walk);
    place_tokens(&walk, &weights->embedding, find_matrix(&walk, "embed_tokens", config->vocab_size, config->hidden));
    size_t embedding_bytes = walk_stored_bytes(&walk) - before_embedding;
    place_connection(&walk, &weights->to_head, TO_HEAD);
    place_layers(&walk, weights, prefix);
    place_head(&walk, weights, embedding_bytes);
    walk.reads = (struct weight_reads){
        .always_bytes = walk_stored_bytes(&walk) - walk.routed_bytes - walk.lookup_bytes,
        .routed_bytes = walk.routed_bytes,
        .head_rows = weights->head.matrix.rows,
    };
    if (config->mtp && !walk.failed)
        add_mtp(&walk, weights);
    return walk;
}

/* The CPU's DeltaNet and attention: against their formulas in double precision, and against themselves. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "test/kernels/cases.h"
#include "test/kernels/host.h"
#include "test/kernels/indexer.h"

enum { TOKENS = 150, MAX_COLUMNS = 4096 };

/* Each of these brings sequence 0 to TOKENS. */
static const struct move cuttings[][SCRIPT_MAX_MOVES] = {
    {{.prefills = {TOKENS}}},
    {{.prefills = {1}}, {.decodes = 1, .repeats = TOKENS - 2}},
    {{.prefills = {1, 70}},
     {.prefills = {2, 1, 9}, .repeats = 1},
     {.prefills = {60, 0, 64}},
     {.prefills = {65}},
     {.decodes = 2, .padding = 2, .prefills = {5}, .repeats = 19}},
};

struct layer {
    void (*check)(struct stage *stage, const struct kernel_case *self);
    struct script script;
};

typedef float token_rows[TOKENS][MAX_COLUMNS];

/* Sequence 0's outputs by position, to be freed. */
static token_rows *play(struct layer layer, int cutting, enum vector_path path, int threads)
{
    struct stage stage;
    host_open(&stage, path);
    stage.device->threads = threads;
    memcpy(layer.script.moves, cuttings[cutting], sizeof layer.script.moves);
    layer.check(&stage, &(struct kernel_case){.shape = &layer.script});

    token_rows *outputs = memory_new(1, sizeof *outputs);
    int found = 0;
    for (int i = 0; i < stage.record.channel_count; i++) {
        const struct channel *channel = &stage.record.channels[i];
        for (const struct record_row *row = channel->rows; row < channel->rows + channel->row_count; row++) {
            if (strcmp(channel->measure->index, "position") != 0 || row->place.group > 0)
                continue;
            for (int column = 0; row->place.group < 0 && column < row->columns; column++)
                expect_near(channel->values[row->start + column], 0, 0);
            if (row->place.group == 0)
                memcpy((*outputs)[row->place.index], channel->values + row->start, row->columns * sizeof(float));
            found += row->place.group == 0;
        }
    }
    cr_assert_eq(found, TOKENS);
    host_close(&stage);
    return outputs;
}

static void expect_same_bits_however_cut(struct layer layer)
{
    for (enum vector_path path = 0; path < PATHS; path++) {
        token_rows *whole = play(layer, 0, path, 1);
        for (int cutting = 0; cutting < LENGTH(cuttings); cutting++) {
            token_rows *cut = play(layer, cutting, path, 3 - cutting % 2);
            cr_assert_arr_eq(cut, whole, sizeof *whole, "cutting %d", cutting);
            free(cut);
        }
        free(whole);
    }
}

static token_rows inputs;

enum { DELTA_DIM = DELTANET_HEAD_DIM };

static void convolve(double *out, const struct deltanet_weights *weights, int position, int head)
{
    for (int i = 0, channel = head * DELTA_DIM; i < DELTA_DIM; i++, channel++) {
        double sum = 0;
        for (int back = 0; back < CONV_WIDTH && back <= position; back++)
            sum += (double)weights->conv[channel][CONV_WIDTH - 1 - back] * inputs[position - back][channel];
        out[i] = silu(sum);
    }
}

static void normalise(double *x, double length)
{
    double scale = length / sqrt(sum_of_squares(x, DELTA_DIM) + 1e-6);
    for (int i = 0; i < DELTA_DIM; i++)
        x[i] *= scale;
}

/* One token of the recurrence, a column of the state at a time. */
static void delta_rule(double *out, double state[DELTA_DIM][DELTA_DIM], const double *q, const double *k,
                       const double *v, double beta, double g)
{
    double decay = exp(g);
    for (int j = 0; j < DELTA_DIM; j++) {
        double recalled = 0;
        for (int i = 0; i < DELTA_DIM; i++) {
            state[i][j] *= decay;
            recalled += state[i][j] * k[i];
        }
        out[j] = 0;
        for (int i = 0; i < DELTA_DIM; i++) {
            state[i][j] += k[i] * beta * (v[j] - recalled);
            out[j] += state[i][j] * q[i];
        }
    }
}

static void expect_deltanet_head(const struct script *script, token_rows *outputs, int head)
{
    static struct deltanet_weights weights;
    deltanet_make_weights(script, &weights);
    int key_heads = script->shared_heads, key_head = head * key_heads / script->heads;
    double state[DELTA_DIM][DELTA_DIM] = {0};
    for (int position = 0; position < TOKENS; position++) {
        deltanet_make_input(script, inputs[position], 0, position);
        const float *z = &inputs[position][(2 * key_heads + script->heads) * DELTA_DIM];
        const float *b = &z[script->heads * DELTA_DIM], *a = &b[script->heads];
        double q[DELTA_DIM], k[DELTA_DIM], v[DELTA_DIM], out[DELTA_DIM];
        convolve(q, &weights, position, key_head);
        convolve(k, &weights, position, key_heads + key_head);
        convolve(v, &weights, position, 2 * key_heads + head);
        normalise(q, 1 / sqrt(DELTA_DIM));
        normalise(k, 1);
        double g = weights.decay_rate[head] * log1p(exp((double)a[head] + weights.dt_bias[head]));
        delta_rule(out, state, q, k, v, sigmoid(b[head]), g);
        rms_norm(out, weights.norm, DELTA_DIM, script_epsilon);
        for (int i = 0, at = head * DELTA_DIM; i < DELTA_DIM; i++, at++)
            expect_near((*outputs)[position][at], out[i] * (script->gate == GATE_SILU ? silu(z[at]) : sigmoid(z[at])),
                        2e-5);
    }
}

Test(deltanet, follows_the_recurrence)
{
    const struct script scripts[] = {
        {.heads = 2, .shared_heads = 2},
        {.heads = 4, .shared_heads = 2},
        {.heads = 6, .shared_heads = 2, .gate = GATE_SIGMOID},
        {.heads = 2, .shared_heads = 1, .pattern = INPUT_REPEAT_KEEPING},
        {.heads = 2, .shared_heads = 1, .pattern = INPUT_REPEAT_FORGETTING},
    };
    for (int i = 0; i < LENGTH(scripts); i++) {
        for (enum vector_path path = 0; path < PATHS; path++) {
            token_rows *outputs = play((struct layer){check_deltanet, scripts[i]}, 0, path, 1);
            for (int head = 0; head < scripts[i].heads; head++)
                expect_deltanet_head(&scripts[i], outputs, head);
            free(outputs);
        }
    }
}

Test(deltanet, bits_do_not_depend_on_chunks_batches_threads_or_decoding)
{
    expect_same_bits_however_cut((struct layer){check_deltanet, {.heads = 4, .shared_heads = 2}});
}

enum { HEAD_DIM = ATTENTION_HEAD_DIM };

static void norm_and_rotate(double *out, int position, int vector, const float *norm, const float *frequencies)
{
    for (int i = 0; i < HEAD_DIM; i++)
        out[i] = inputs[position][vector * HEAD_DIM + i];
    rms_norm(out, norm, HEAD_DIM, script_epsilon);
    for (int low = 0, high = ROTARY_DIM / 2; high < ROTARY_DIM; low++, high++) {
        double angle = (float)position * frequencies[low], x = out[low], y = out[high];
        out[low] = x * cos(angle) - y * sin(angle);
        out[high] = y * cos(angle) + x * sin(angle);
    }
}

/* Four significant bits, and none more than 16 places below the largest value's first. */
static void round_as_fp8(double *x)
{
    double largest = 0;
    for (int i = 0; i < HEAD_DIM; i++)
        largest = fmax(largest, fabs(x[i]));
    for (int i = 0; i < HEAD_DIM; i++) {
        double last_place = exp2(fmax(logb(x[i]) - 3, logb(largest) - 16));
        x[i] = rint(x[i] / last_place) * last_place;
    }
}

static void expect_attention_head(const struct script *script, token_rows *outputs, int head)
{
    static double keys[TOKENS][HEAD_DIM], values[TOKENS][HEAD_DIM];
    struct attention_weights weights;
    attention_make_weights(script, &weights);
    int key_vector = 2 * script->heads + head * script->shared_heads / script->heads;
    int value_vector = key_vector + script->shared_heads;
    for (int position = 0; position < TOKENS; position++) {
        attention_make_input(script, inputs[position], 0, position);
        double query[HEAD_DIM], out[HEAD_DIM] = {0}, total = 0;
        norm_and_rotate(query, position, 2 * head, weights.query_norm, weights.rotary_frequencies);
        norm_and_rotate(keys[position], position, key_vector, weights.key_norm, weights.rotary_frequencies);
        for (int i = 0; i < HEAD_DIM; i++)
            values[position][i] = inputs[position][value_vector * HEAD_DIM + i];
        if (script->kv_format == KV_FP8) {
            round_as_fp8(keys[position]);
            round_as_fp8(values[position]);
        }
        bool chosen[TOKENS];
        memset(chosen, true, sizeof chosen);
        if (script->indexer.chosen)
            indexer_choose(script, chosen, 0, position);
        for (int seen = 0; seen <= position; seen++) {
            if (!chosen[seen])
                continue;
            double score = 0;
            for (int i = 0; i < HEAD_DIM; i++)
                score += query[i] * keys[seen][i];
            double weight = exp(score / sqrt(HEAD_DIM));
            total += weight;
            for (int i = 0; i < HEAD_DIM; i++)
                out[i] += weight * values[seen][i];
        }
        for (int i = 0; i < HEAD_DIM; i++)
            expect_near((*outputs)[position][head * HEAD_DIM + i],
                        (total ? out[i] / total : 0) * sigmoid(inputs[position][(2 * head + 1) * HEAD_DIM + i]),
                        script->pattern == INPUT_UNEVEN ? 1e-5 * uneven_value_size(i) : 1e-5);
    }
}

Test(attention, follows_the_softmax)
{
    const struct script scripts[] = {
        {.heads = 2, .shared_heads = 2},
        {.heads = 6, .shared_heads = 2},
        {.heads = 4, .shared_heads = 1, .pattern = INPUT_PEAKED},
        {.heads = 2, .shared_heads = 1, .pattern = INPUT_SELF_MATCHING},
        {.heads = 4, .shared_heads = 2, .pattern = INPUT_UNEVEN, .kv_format = KV_FP8},
    };
    for (int i = 0; i < LENGTH(scripts); i++) {
        for (enum vector_path path = 0; path < PATHS; path++) {
            token_rows *outputs = play((struct layer){check_attention, scripts[i]}, 0, path, 1);
            for (int head = 0; head < scripts[i].heads; head++)
                expect_attention_head(&scripts[i], outputs, head);
            free(outputs);
        }
    }
}

Test(attention, bits_do_not_depend_on_chunks_batches_threads_or_decoding)
{
    expect_same_bits_however_cut((struct layer){check_attention, {.heads = 6, .shared_heads = 2}});
    expect_same_bits_however_cut((struct layer){check_attention, {.heads = 2, .shared_heads = 1, .kv_format = KV_FP8}});
}

static const struct script sparse_scripts[] = {
    {.heads = 4, .shared_heads = 2, .indexer = {4, 128, 4, 5}, .exact_scores = true},
    {.heads = 1, .shared_heads = 1, .indexer = {4, 128, 4, 20}, .hides_first = true},
    {.heads = 1, .shared_heads = 1, .indexer = {3, 72, 5, 4}, .pattern = INPUT_UNEVEN, .kv_format = KV_FP8},
};

Test(sparse_attention, attends_to_the_best_groups_and_among_equals_the_earliest)
{
    for (const struct script *script = sparse_scripts; script < sparse_scripts + LENGTH(sparse_scripts); script++) {
        token_rows *outputs = play((struct layer){check_attention, *script}, 0, PATH_BEST, 1);
        for (int head = 0; head < script->heads; head++)
            expect_attention_head(script, outputs, head);
        free(outputs);

        int ties = 0, doubts = 0;
        for (int position = 0; position < TOKENS; position++) {
            ties += indexer_choose(script, NULL, 0, position) == 0;
            doubts += indexer_is_in_doubt(script, 0, position);
        }
        cr_assert(doubts < TOKENS / 3 && (!script->exact_scores || ties > TOKENS / 10), "%d, %d", doubts, ties);
    }
}

Test(sparse_attention, bits_do_not_depend_on_chunks_batches_threads_or_decoding)
{
    for (int i = 0; i < LENGTH(sparse_scripts); i++)
        expect_same_bits_however_cut((struct layer){check_attention, sparse_scripts[i]});
}

Test(sparse_attention, is_dense_until_one_more_group_than_it_chooses_is_whole)
{
    enum { CHOSEN = 30, DENSE_TOKENS = 4 * CHOSEN + 3 };
    struct layer layer = {check_attention, {.heads = 2, .shared_heads = 1, .exact_scores = true}};
    token_rows *dense = play(layer, 0, PATH_BEST, 1);
    layer.script.indexer = (struct indexer_shape){4, 128, 4, CHOSEN};
    token_rows *sparse = play(layer, 0, PATH_BEST, 1);
    cr_assert_arr_eq(sparse, dense, DENSE_TOKENS * sizeof **dense);
    cr_assert_arr_neq((*sparse)[DENSE_TOKENS], (*dense)[DENSE_TOKENS], sizeof **dense);
    free(dense);
    free(sparse);
}

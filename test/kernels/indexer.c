/* One other group changes a row's output far more than any rounding, so two back ends can be compared only where they
 * must choose alike. Random inputs leave out the rows that are in doubt. Exact ones leave none: their scores, ties and
 * all, are the same numbers in any precision. Any thread. */
#include "test/kernels/indexer.h"

#include <assert.h>
#include <stdlib.h>

#include "engine/base/memory.h"

enum { SEED_QUERY_NORM = 11, SEED_KEY_NORM, SEED_INPUT };

/* Two of these in a vector of 128 swamp the rest, so that its norm divides it by exactly an eighth of one. */
static const float ballast = 0x1p20F;
enum { BALLAST_DIMS = 2 };

int indexer_in_columns(const struct script *script)
{
    return (script->indexer.heads + 1) * script->indexer.dim;
}

/* Exact ones drop the dimensions that rotate, and spread the others over enough binary places to fill a score. */
void indexer_make_weights(const struct script *script, struct indexer_weights *weights)
{
    random_fill(weights->query_norm, MAX_INDEX_DIM, SEED_QUERY_NORM, 0.7F, 1.3F);
    random_fill(weights->key_norm, MAX_INDEX_DIM, SEED_KEY_NORM, 0.7F, 1.3F);
    for (int i = 0; script->exact_scores && i < MAX_INDEX_DIM; i++)
        weights->query_norm[i] = weights->key_norm[i] = i < ROTARY_DIM ? 0 : ballast / 8 / (float)(1 << i % 7);
}

/* Vector `heads` is the raw key. Some rows' exact queries have only a dimension or two, so that most groups tie. */
static void make_vector(const struct script *script, float *vector, int index, int sequence, int position)
{
    const struct indexer_shape *shape = &script->indexer;
    uint64_t row_bits = noise_bits(noise_bits(SEED_INPUT, sequence), position);
    random_fill(vector, shape->dim, noise_bits(row_bits, index), -2, 2);
    if (!script->exact_scores)
        return;
    assert(shape->dim == MAX_INDEX_DIM && 4 % shape->group_tokens == 0);
    int end = index < shape->heads && row_bits % 3 == 0 ? ROTARY_DIM + (int)(row_bits >> 8 & 3) : shape->dim;
    for (int i = 0; i < shape->dim; i++)
        vector[i] = i < BALLAST_DIMS ? ballast : i < end ? rintf(vector[i]) : 0;
}

void indexer_make_input(const struct script *script, float *columns, int sequence, int position)
{
    for (int index = 0; index <= script->indexer.heads; index++)
        make_vector(script, columns + (size_t)index * script->indexer.dim, index, sequence, position);
}

/* The mean of a vector over `count` positions, normed, and rotated to the first. */
static void prepare(const struct script *script, double *out, const float *norm, int index, int sequence, int first,
                    int count)
{
    int dim = script->indexer.dim;
    double squares = 0;
    for (int i = 0; i < MAX_INDEX_DIM; i++)
        out[i] = 0;
    for (int position = first; position < first + count; position++) {
        float vector[MAX_INDEX_DIM];
        make_vector(script, vector, index, sequence, position);
        for (int i = 0; i < dim; i++)
            out[i] += (double)vector[i] / count;
    }
    for (int i = 0; i < dim; i++)
        squares += out[i] * out[i];
    /* In FP32, where the ballast makes it exact. */
    double root = sqrtf((float)(squares / dim + script_epsilon));
    for (int i = 0; i < dim; i++)
        out[i] *= norm[i] / root;
    for (int low = 0, high = ROTARY_DIM / 2; high < ROTARY_DIM; low++, high++) {
        double angle = (float)first * rotary_frequency(low), x = out[low], y = out[high];
        out[low] = x * cos(angle) - y * sin(angle);
        out[high] = y * cos(angle) + x * sin(angle);
    }
}

/* Of the row's first `groups`, to be freed. */
static double *score_groups(const struct script *script, int groups, int sequence, int position)
{
    const struct indexer_shape *shape = &script->indexer;
    struct indexer_weights weights;
    indexer_make_weights(script, &weights);
    double queries[MAX_INDEX_HEADS][MAX_INDEX_DIM], key[MAX_INDEX_DIM], *scores = memory_new(groups, sizeof *scores);
    for (int head = 0; head < shape->heads; head++)
        prepare(script, queries[head], weights.query_norm, head, sequence, position, 1);
    for (int group = 0; group < groups; group++) {
        prepare(script, key, weights.key_norm, shape->heads, sequence,
                script->hides_first + group * shape->group_tokens, shape->group_tokens);
        for (int head = 0; head < shape->heads; head++) {
            double product = 0;
            for (int i = 0; i < shape->dim; i++)
                product += queries[head][i] * key[i];
            scores[group] += fmax(product, 0);
        }
    }
    return scores;
}

double indexer_choose(const struct script *script, bool *seen, int sequence, int position)
{
    int size = script->indexer.group_tokens, groups = (position + 1 - script->hides_first) / size;
    double *scores = score_groups(script, groups, sequence, position), worst_in = INFINITY, best_out = -INFINITY;
    for (int token = 0; seen && token <= position; token++)
        seen[token] = token >= script->hides_first;
    for (int group = 0; group < groups; group++) {
        int ahead = 0;
        for (int other = 0; other < groups; other++)
            ahead += scores[other] > scores[group] || (scores[other] == scores[group] && other < group);
        if (ahead < script->indexer.chosen) {
            worst_in = fmin(worst_in, scores[group]);
            continue;
        }
        best_out = fmax(best_out, scores[group]);
        for (int token = 0; seen && token < size; token++)
            seen[script->hides_first + group * size + token] = false;
    }
    free(scores);
    return worst_in - best_out;
}

/* Rounding moves the gap between two scores by about 0.04 for each root of a head, in RMS. */
bool indexer_is_in_doubt(const struct script *script, int sequence, int position)
{
    return !script->exact_scores &&
           indexer_choose(script, NULL, sequence, position) < 0.2 * sqrt(script->indexer.heads);
}

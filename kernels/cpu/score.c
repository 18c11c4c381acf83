/* Log-probabilities, ranks and the likeliest tokens of rows of logits. A thread takes one row. */
#include "kernels/cpu/cpu.h"

/* Keeps `top`, which has `listed` of its `room` filled, in descending order. Ids arrive rising, so the first stays. */
static void list_token(int32_t *top, int listed, int room, const float *logits, int32_t token)
{
    int place = listed;
    for (; place > 0 && logits[top[place - 1]] < logits[token]; place--)
        if (place < room)
            top[place] = top[place - 1];
    if (place < room)
        top[place] = token;
}

static void score_row(struct token_score *score, const struct score_query *query, const float *logits, int vocab_size)
{
    float largest = -INFINITY;
    bool finite = true;
    score->rank = 1;
    for (int token = 0; token < vocab_size; token++) {
        finite = finite && isfinite(logits[token]);
        largest = logits[token] > largest ? logits[token] : largest;
        score->rank += logits[token] > logits[query->token];
        list_token(score->top_tokens, cpu_min(token, query->top_count), query->top_count, logits, token);
    }

    double total = 0;
    for (int token = 0; token < vocab_size; token++)
        total += expf(logits[token] - largest);
    float log_total = finite ? (float)log(total) : NAN;

    score->logprob = logits[query->token] - largest - log_total;
    for (int i = 0; i < cpu_min(query->top_count, vocab_size); i++)
        score->top_logprobs[i] = logits[score->top_tokens[i]] - largest - log_total;
}

static int threads_for(const struct device *device, const struct score_args *args)
{
    return cpu_threads_for(device, (size_t)args->rows * args->vocab_size);
}

void cpu_score(struct device *device, const struct score_args *args)
{
#pragma omp parallel for schedule(dynamic) num_threads(threads_for(device, args))
    for (int row = 0; row < args->rows; row++)
        if (args->queries[row].token != NO_TOKEN)
            score_row(&args->scores[row], &args->queries[row], args->logits + (size_t)row * args->stride,
                      args->vocab_size);
}

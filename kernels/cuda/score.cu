/* Log-probabilities from rows of logits: a block a row, bound by two passes over it.
 *
 * Each thread keeps the best token of its own stripe of the row. The best of those is the next of the likeliest, and
 * then the block searches just that stripe again for its successor. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ranking.cuh"

constexpr int THREADS = 1024;

DEVICE void list_likeliest(token_score *score, const float *logits, int vocab_size, int count, ranking stripe_best,
                           float largest, float log_sum)
{
    for (int place = 0; place < count; place++) {
        ranking best = block_max<THREADS>(stripe_best), successor = 0;
        if (threadIdx.x == 0) {
            score->top_tokens[place] = ranked_token(best);
            score->top_logprobs[place] = ranked_value(best) - largest - log_sum;
        }
        int stripe = ranked_token(best) % THREADS;
        for (int token = stripe + threadIdx.x * THREADS; token < vocab_size; token += THREADS * THREADS)
            if (ranking r = ranking_of(logits[token], token); r < best)
                successor = max(successor, r);
        successor = block_max<THREADS>(successor);
        if (threadIdx.x == stripe)
            stripe_best = successor;
    }
}

static __global__ void __launch_bounds__(THREADS) score_rows(struct score_args args)
{
    admit_next_kernel();
    await_previous_kernel();
    const score_query query = args.queries[blockIdx.x];
    if (query.token == NO_TOKEN)
        return;
    const float *logits = args.logits + (size_t)blockIdx.x * args.stride;
    token_score *score = &args.scores[blockIdx.x];

    ranking stripe_best = 0;
    bool finite = true;
#pragma unroll 8
    for (int token = threadIdx.x; token < args.vocab_size; token += THREADS) {
        stripe_best = max(stripe_best, ranking_of(logits[token], token));
        finite &= isfinite(logits[token]);
    }
    if (!__syncthreads_and(finite)) {
        if (threadIdx.x == 0)
            score->logprob = NAN;
        return;
    }

    float largest = ranked_value(block_max<THREADS>(stripe_best)), own = logits[query.token], sum = 0;
    int larger = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < args.vocab_size; token += THREADS) {
        sum += fast_exp(logits[token] - largest);
        larger += logits[token] > own;
    }
    float log_sum = logf(block_sum<THREADS>(sum));
    larger = block_count<THREADS>(larger);
    if (threadIdx.x == 0) {
        score->logprob = own - largest - log_sum;
        score->rank = 1 + larger;
    }
    list_likeliest(score, logits, args.vocab_size, min(query.top_count, args.vocab_size), stripe_best, largest,
                   log_sum);
}

void cuda_score(struct device *device, const struct score_args *args)
{
    launch(device, "score", score_rows, {dim3(args->rows), THREADS}, *args);
}

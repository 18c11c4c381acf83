/* Draws a token for each row of logits, with no sort.
 *
 * Every filter is a floor under the logits. `find_peaks` reads the rows once, bound by memory, for the largest logit of
 * each group of 256. Then one block a row finds its floor. The k-th largest peak is a floor that loses none of the top
 * k, and usually leaves so few tokens that they fit in shared memory; otherwise the same steps run over the whole row.
 * Top-p needs no floor of its own: a draw that lies outside the nucleus is struck out, with all below it. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ranking.cuh"

constexpr int GROUP = 256, PEAK_THREADS = 256;
constexpr int THREADS = 512, SHORTLIST = 2048;
constexpr float NOISE_SPAN = 32;     /* more than noise_gumbel()'s range: a token this far behind cannot win */
constexpr float MASS_UNIT = 0x1p40F; /* masses are integers, so their sum does not depend on the shortlist's order */

struct sampler : sample_args {
    struct batch step;
    float *peaks; /* [draws, groups]; infinite where a logit is not finite */
    int groups;
};

struct candidate {
    float logit;
    int token;
};

/* One row's logits, after the penalties. */
struct penalised_row {
    struct sampling settings;
    const float *logits;
    int32_t *history; /* NULL without penalties */
    int count;

    __device__ candidate operator[](int token) const
    {
        float logit = logits[token];
        if (!history || !isfinite(logit))
            return {logit, token};
        return {fmaxf(fminf(sampling_penalise(&settings, logit, history[token]), FLT_MAX), -FLT_MAX), token};
    }
};

struct shortlist {
    int count;
    candidate candidates[SHORTLIST];

    __device__ candidate operator[](int index) const
    {
        return candidates[index];
    }
};

struct peak_row {
    const float *peaks;
    int count;

    __device__ candidate operator[](int group) const
    {
        return {peaks[group], group};
    }
};

DEVICE penalised_row row_of(const sampler &s, int row)
{
    const segment &drawn = s.step.segments[row];
    bool penalised = sampling_has_penalties(&drawn.sampling);
    return {drawn.sampling, s.logits + (size_t)row * s.stride,
            penalised ? s.step.history + (size_t)drawn.slot * s.step.vocab_size : NULL, s.step.vocab_size};
}

/* A warp a group. */
static __global__ void __launch_bounds__(PEAK_THREADS) find_peaks(const __grid_constant__ sampler s)
{
    admit_next_kernel();
    int group = blockIdx.x * (PEAK_THREADS / WARP) + warp_index();
    bool live = group < s.groups && s.step.segments[blockIdx.y].slot != NO_SLOT;
    penalised_row row = row_of(s, blockIdx.y);
    await_previous_kernel();
    if (!live)
        return;

    float peak = -INFINITY;
#pragma unroll
    for (int first = 0; first < GROUP; first += WARP) {
        float logit = row[min(group * GROUP + first + lane_index(), row.count - 1)].logit;
        peak = fmaxf(peak, isfinite(logit) ? logit : INFINITY);
    }
    peak = warp_max(peak);
    if (lane_index() == 0)
        s.peaks[blockIdx.y * s.groups + group] = peak;
}

/* A floor that keeps the k largest and their equals, found one bit at a time. */
template <typename List>
DEVICE float floor_of_top(const List &list, int k)
{
    if (k <= 0 || k >= list.count)
        return -INFINITY;
    uint32_t order = 0;
    for (uint32_t bit = SIGN_BIT; bit; bit >>= 1) {
        float trial = value_of_order(order | bit);
        int kept = 0;
        for (int i = threadIdx.x; i < list.count; i += THREADS)
            kept += list[i].logit >= trial;
        kept = block_count<THREADS>(kept);
        order |= kept >= k ? bit : 0;
        if (kept == k)
            break;
    }
    return value_of_order(order);
}

/* Afterwards `count` exceeds SHORTLIST if they did not fit. */
DEVICE void fill_shortlist(shortlist &list, const penalised_row &row, const peak_row &peaks, float floor)
{
    for (int first = warp_index() * WARP; first < peaks.count; first += THREADS) {
        int own = first + lane_index();
        unsigned groups = __ballot_sync(ALL_LANES, own < peaks.count && peaks[own].logit >= floor);
        for (int full = 0; groups && !__any_sync(ALL_LANES, full); groups &= groups - 1) {
            int start = (first + __ffs(groups) - 1) * GROUP + lane_index();
            candidate read[GROUP / WARP];
#pragma unroll
            for (int i = 0; i < GROUP / WARP; i++)
                read[i] = row[min(start + i * WARP, row.count - 1)];
#pragma unroll
            for (int i = 0; i < GROUP / WARP; i++)
                if (start + i * WARP < row.count && read[i].logit >= floor) {
                    int index = atomicAdd(&list.count, 1);
                    full = index >= SHORTLIST;
                    if (!full)
                        list.candidates[index] = read[i];
                }
        }
    }
    __syncthreads();
}

struct draw {
    struct sampling settings;
    int position;
    float largest;

    __device__ float scaled(float logit) const
    {
        return (logit - largest) / settings.temperature;
    }
};

template <typename List>
DEVICE double mass_from(const List &list, const draw &d, float floor)
{
    unsigned long long mass = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < list.count; i += THREADS)
        if (float logit = list[i].logit; logit >= floor)
            mass += (unsigned long long)(expf(d.scaled(logit)) * MASS_UNIT);
    return (double)block_sum<THREADS>(mass);
}

template <typename List>
DEVICE int winner_from(const List &list, const draw &d, float floor)
{
    ranking best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < list.count; i += THREADS)
        if (candidate c = list[i]; c.logit >= floor) {
            bool greedy = d.settings.temperature == 0;
            float score = greedy ? 0 : d.scaled(c.logit) + noise_gumbel(d.settings.seed, d.position, c.token);
            best = max(best, ranking_of(score, c.token));
        }
    return ranked_token(block_max<THREADS>(best));
}

template <typename List>
DEVICE int choose(const List &list, const penalised_row &row, const draw &d, float floor)
{
    if (d.settings.temperature == 0)
        return winner_from(list, d, floor);
    floor = fmaxf(floor, floor_of_top(list, d.settings.top_k));
    if (d.settings.top_p >= 1)
        return winner_from(list, d, floor);

    double nucleus = d.settings.top_p * mass_from(list, d, floor);
    for (;;) {
        int token = winner_from(list, d, floor);
        floor = nextafterf(row[token].logit, INFINITY);
        if (floor > d.largest || mass_from(list, d, floor) < nucleus)
            return token;
    }
}

DEVICE int draw_token(shortlist &list, const penalised_row &row, const peak_row &peaks, int position)
{
    draw d = {row.settings, position, -INFINITY};
    for (int i = threadIdx.x; i < peaks.count; i += THREADS)
        d.largest = fmaxf(d.largest, peaks[i].logit);
    d.largest = block_max<THREADS>(d.largest);
    if (!isfinite(d.largest))
        return NO_TOKEN;

    float floor = d.largest;
    if (d.settings.temperature != 0) {
        floor += __fmul_rn(d.settings.temperature, fmaxf(logf(d.settings.min_p), -NOISE_SPAN));
        floor = fmaxf(floor, floor_of_top(peaks, d.settings.top_k));
    }
    fill_shortlist(list, row, peaks, floor);
    return list.count <= SHORTLIST ? choose(list, row, d, floor) : choose(row, row, d, floor);
}

static __global__ void __launch_bounds__(THREADS) draw_tokens(const __grid_constant__ sampler s)
{
    __shared__ shortlist list;
    admit_next_kernel();
    const segment drawn = s.step.segments[blockIdx.x];
    penalised_row row = row_of(s, blockIdx.x);
    if (threadIdx.x == 0)
        list.count = 0;
    await_previous_kernel();

    int length = drawn.position + drawn.rows, token = NO_TOKEN;
    if (drawn.slot != NO_SLOT)
        token = draw_token(list, row, {s.peaks + blockIdx.x * s.groups, s.groups}, length);
    __syncthreads();
    if (threadIdx.x)
        return;

    s.tokens[blockIdx.x] = token;
    s.queries[blockIdx.x] = {drawn.sampling.logprobs == NO_LOGPROBS ? NO_TOKEN : token, drawn.sampling.logprobs};
    if (drawn.slot != NO_SLOT)
        s.step.cursors[drawn.slot] = {length, segment_folded_after(&drawn), max(token, 0)};
    if (token != NO_TOKEN && row.history)
        row.history[token]++;
}

static size_t peak_bytes(int rows, int vocab_size)
{
    return (size_t)rows * divide_up(vocab_size, GROUP) * sizeof(float);
}

size_t cuda_sample_scratch(const struct workload *workload)
{
    return peak_bytes(workload->segments, workload->vocab_size);
}

void cuda_sample(struct device *device, const struct sample_args *args)
{
    const struct batch &batch = *args->batch;
    float *peaks = (float *)device_scratch(device, peak_bytes(batch.draws, batch.vocab_size), "sample");
    sampler s = {*args, batch, peaks, divide_up(batch.vocab_size, GROUP)};
    launch(device, "sample", find_peaks, {dim3(divide_up(s.groups, PEAK_THREADS / WARP), batch.draws), PEAK_THREADS},
           s);
    launch(device, "sample", draw_tokens, {dim3(batch.draws), THREADS}, s);
}

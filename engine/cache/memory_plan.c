/* Divides a device's memory. The weights, the activations and the back end's workspace come first. What is left is the
 * cache: state slots, then as many blocks as fit, for KV pages and snapshots. Pure; any thread. */
#include "engine/cache/memory_plan.h"

#include "engine/base/log.h"
#include "engine/cache/cache.h"
#include "engine/model/mailbox.h"
#include "engine/model/region.h"
#include "engine/model/shard.h"

enum {
    MAX_BLOCKS = 1 << 24, /* of each tier */
    LEAST_DEFAULT_ROWS = 512,
    LEAST_CAPTURES = 8,        /* in a step */
    HITS_PER_STEP = 8,         /* of the longest context, whose pages one step can map */
    HOST_TIER_DIVISOR = 4,     /* by default it takes this share of the host's available memory */
    ROUNDING_BYTES = 32 << 20, /* left free, since a driver rounds each allocation up */
};

static const double DEFAULT_UTILIZATION = 0.9;
static const size_t DEFAULT_HOST_CACHE_BYTES = (size_t)2 << 30;

struct defaults {
    int slots, rows;
    int logit_rows; /* a slice of prompt log-probabilities, or the rows of a round */
};

static struct defaults defaults_for(const struct plan_request *request)
{
    return request->on_host ? (struct defaults){64, 512, 32} : (struct defaults){256, 8192, 256};
}

static size_t less(size_t bytes, size_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

static struct capacity capacity_for(const struct plan_request *request, int slots, int rows, int context_len)
{
    int max_pages = howmany(context_len, PAGE_TOKENS);
    int logit_rows = MAX(slots, MIN(rows, defaults_for(request).logit_rows));
    struct step_limits limits = {
        .segments = slots,
        .rows = rows,
        .drafts = request->drafts,
        .turn_draws = request->drafts ? MIN(slots * request->drafts, MIN(rows - slots, logit_rows)) : 0,
        .page_updates = HITS_PER_STEP * max_pages + rows / PAGE_TOKENS + slots,
        .history_updates = MIN(request->config->vocab_size, context_len) + rows,
        .mask_words = mask_words(request->config->vocab_size),
    };
    struct capacity capacity = {
        .limits = limits,
        .logit_rows = MAX(logit_rows, step_most_draws(&limits)),
        .max_pages = max_pages,
        .ranks = ranks_in_all(&request->options->ranks),
        .activation_format = request->activation_format,
        .kv_format = request->options->fp8_kv_cache ? KV_FP8 : KV_ACTIVATIONS,
    };
    if (!request->options->no_prefix_caching) {
        capacity.limits.snapshot_blocks = snapshot_block_count(request->config, &capacity);
        capacity.limits.captures = MAX(LEAST_CAPTURES, slots / 2);
    }
    return capacity;
}

/* All but the blocks. */
static struct memory_plan draft(const struct plan_request *request, int slots, int rows, int context_len)
{
    const struct config *config = request->config;
    struct memory_plan plan = {
        .slots = slots,
        .context_len = context_len,
        .capacity = capacity_for(request, slots, rows, context_len),
        .weight_bytes = request->weight_bytes,
        .table = request->table,
    };
    plan.workload = config_workload(config, rows);
    plan.workload.segments = step_most_draws(&plan.capacity.limits);
    plan.workload.tiles = step_count_most(&plan.capacity.limits).tiles;
    plan.workload.max_pages = plan.capacity.max_pages;
    plan.workload.kv_format = plan.capacity.kv_format;
    plan.workload.fp8_input &= !request->options->no_fp8_activations;
    plan.workload.logit_rows = plan.capacity.logit_rows;
    plan.workspace_bytes = request->workspace_bytes(request->device, &plan.workload);
    plan.buffer_bytes = buffers_place(&(struct buffers){0}, NULL, config, &plan.capacity);
    plan.state_bytes = config_count_layers(config, LAYER_DELTANET) *
                       slot_memory_place(&(struct slot_memory){0}, NULL, config, &plan.capacity);
    plan.block_bytes = block_bytes(config, &plan.capacity);
    return plan;
}

static size_t working_bytes(const struct memory_plan *plan)
{
    return plan->buffer_bytes + plan->workspace_bytes;
}

static size_t least_cache_bytes(const struct memory_plan *plan)
{
    return plan->state_bytes + plan->block_bytes;
}

static size_t usable_bytes(const struct plan_request *request)
{
    return less(request->free_bytes, ROUNDING_BYTES + (request->on_host ? request->table.copied_bytes : 0));
}

/* The most that the cache could be given. */
static size_t spare_bytes(const struct plan_request *request, const struct memory_plan *plan)
{
    return less(usable_bytes(request), plan->weight_bytes + working_bytes(plan));
}

static size_t cache_bytes(const struct plan_request *request, const struct memory_plan *plan)
{
    const struct engine_options *options = request->options;
    double utilization = options->gpu_memory_utilization > 0 ? options->gpu_memory_utilization : DEFAULT_UTILIZATION;
    size_t allowed =
        less((size_t)(utilization * (double)request->total_bytes), plan->weight_bytes + working_bytes(plan));
    if (options->cache_bytes)
        allowed = options->cache_bytes;
    else if (request->on_host)
        allowed = DEFAULT_HOST_CACHE_BYTES;
    return MIN(allowed, spare_bytes(request, plan));
}

/* The most slots, up to `slots`, that leave half of the cache to the KV pages; at least one. */
static struct memory_plan draft_balanced(const struct plan_request *request, int slots, int rows, int context_len)
{
    struct memory_plan plan = draft(request, slots, rows, context_len);
    while (plan.slots > 1 && plan.state_bytes > cache_bytes(request, &plan) / 2)
        plan = draft(request, plan.slots - 1, rows, context_len);
    return plan;
}

static bool holds_the_context(const struct plan_request *request, const struct memory_plan *plan)
{
    return cache_bytes(request, plan) >= plan->state_bytes + plan->capacity.max_pages * plan->block_bytes;
}

/* The default slots give way to a context that was asked for, if that makes it fit. */
static struct memory_plan draft_with_rows(const struct plan_request *request, int rows, int context_len)
{
    const struct engine_options *options = request->options;
    if (options->max_num_seqs)
        return draft(request, options->max_num_seqs, rows, context_len);
    struct memory_plan balanced = draft_balanced(request, MIN(defaults_for(request).slots, rows), rows, context_len);
    for (int slots = balanced.slots; options->max_model_len && slots > 0; slots--) {
        struct memory_plan plan = draft(request, slots, rows, context_len);
        if (holds_the_context(request, &plan))
            return plan;
    }
    return balanced;
}

/* On a small card, the default chunk shrinks until it takes no more memory than it leaves. */
static struct memory_plan draft_from_options(const struct plan_request *request, int context_len)
{
    const struct engine_options *options = request->options;
    if (options->max_num_batched_tokens)
        return draft_with_rows(request, options->max_num_batched_tokens, context_len);

    int rows = MAX(defaults_for(request).rows, options->max_num_seqs);
    struct memory_plan plan = draft_with_rows(request, rows, context_len);
    while (rows / 2 >= MAX(LEAST_DEFAULT_ROWS, options->max_num_seqs) && !options->cache_bytes &&
           working_bytes(&plan) > cache_bytes(request, &plan)) {
        rows /= 2;
        plan = draft_with_rows(request, rows, context_len);
    }
    return plan;
}

static bool check_options(const struct engine_options *options, const struct config *config, struct error *err)
{
    if (!(options->gpu_memory_utilization >= 0 && options->gpu_memory_utilization <= 1))
        return error_set(err, ERROR_INVALID, "--gpu-memory-utilization must be above 0 and at most 1");
    if (options->max_num_seqs < 0 || options->max_num_seqs > ENGINE_MAX_SEQS)
        return error_set(err, ERROR_INVALID, "--max-num-seqs must be from 1 to %d", ENGINE_MAX_SEQS);
    if (options->max_num_batched_tokens < 0 || options->max_num_batched_tokens > ENGINE_MAX_BATCHED_TOKENS)
        return error_set(err, ERROR_INVALID, "--max-num-batched-tokens must be from 1 to %d",
                         ENGINE_MAX_BATCHED_TOKENS);
    if (options->max_num_batched_tokens && options->max_num_batched_tokens < options->max_num_seqs)
        return error_set(err, ERROR_INVALID,
                         "each sequence needs a token in every step; raise --max-num-batched-tokens to %d or lower "
                         "--max-num-seqs to %d",
                         options->max_num_seqs, options->max_num_batched_tokens);
    if (options->max_model_len < 0 || options->max_model_len > config->max_positions)
        return error_set(err, ERROR_INVALID, "--max-model-len is %d, but this model's context is 1 to %d tokens",
                         options->max_model_len, config->max_positions);
    return true;
}

static bool holds_a_sequence(const struct plan_request *request, const struct memory_plan *plan)
{
    return cache_bytes(request, plan) >= least_cache_bytes(plan);
}

/* Names the mildest change that helps. */
static bool refuse(const struct plan_request *request, const struct memory_plan *plan, struct error *err)
{
    int rows = plan->capacity.limits.rows;
    struct memory_plan fewer = draft_balanced(request, plan->slots, rows, plan->context_len);
    if (holds_a_sequence(request, &fewer))
        return error_set(err, ERROR_INVALID,
                         "the states of %d sequences take %.3g GiB and the cache has %.3g GiB; use --max-num-seqs %d",
                         plan->slots, gibibytes(plan->state_bytes), gibibytes(cache_bytes(request, plan)), fewer.slots);

    size_t needed = plan->weight_bytes + working_bytes(plan) + least_cache_bytes(plan);
    if (needed <= usable_bytes(request) && (request->options->cache_bytes || request->on_host))
        return error_set(err, ERROR_INVALID,
                         "a cache of %zu bytes is too small for the state slots and one KV page; use "
                         "--kv-cache-memory-bytes %zu or more",
                         cache_bytes(request, plan), least_cache_bytes(plan));
    if (needed <= usable_bytes(request))
        return error_set(
            err, ERROR_INVALID,
            "the model needs at least %.2f of the device's %.2f GiB; use --gpu-memory-utilization %.2f or more",
            gibibytes(needed), gibibytes(request->total_bytes),
            ceil(100 * (double)needed / (double)request->total_bytes) / 100);

    struct memory_plan least = draft(request, 1, MIN(rows, LEAST_DEFAULT_ROWS), plan->context_len);
    if (rows > LEAST_DEFAULT_ROWS && holds_a_sequence(request, &least))
        return error_set(err, ERROR_INVALID,
                         "steps of %d tokens take %.2f GiB, which leaves no room for the cache; use "
                         "--max-num-batched-tokens %d",
                         rows, gibibytes(working_bytes(plan)), LEAST_DEFAULT_ROWS);
    return error_set(err, ERROR_INVALID,
                     "the model needs at least %.2f GiB, of which %.2f are weights, and %.2f of the device's %.2f GiB "
                     "are free; free some, use a smaller model, or divide it with --tensor-parallel-size",
                     gibibytes(needed), gibibytes(plan->weight_bytes), gibibytes(request->free_bytes),
                     gibibytes(request->total_bytes));
}

static bool plan_host_tier(struct memory_plan *plan, const struct plan_request *request, struct error *err)
{
    const struct engine_options *options = request->options;
    if (options->no_prefix_caching || options->no_host_tier)
        return true;
    size_t planned = plan->weight_bytes + working_bytes(plan) + plan->state_bytes + plan->blocks * plan->block_bytes;
    size_t ranks = plan->capacity.ranks;
    size_t available =
        ranks * less(request->host_bytes, request->table.copied_bytes + (request->on_host ? planned : 0));
    if (options->host_tier_bytes > available)
        return error_set(
            err, ERROR_INVALID,
            "a host tier of %.2f GiB does not fit in the host's memory; use --kv-offloading-size %.2f or less",
            gibibytes(options->host_tier_bytes), floor(100 * gibibytes(available)) / 100);
    size_t bytes = options->host_tier_bytes ? options->host_tier_bytes : available / HOST_TIER_DIVISOR;
    plan->host_blocks = (int)MIN(bytes / ranks / plan->block_bytes, MAX_BLOCKS);
    plan->capacity.limits.transfers = plan->blocks;
    return true;
}

bool memory_plan_make(struct memory_plan *plan, const struct plan_request *request, struct error *err)
{
    const struct engine_options *options = request->options;
    if (!check_options(options, request->config, err))
        return false;
    if (request->table.copied_bytes > request->host_bytes)
        return error_set(err, ERROR_INVALID,
                         "the n-gram table needs %.2f GiB of host memory for each rank, and %.2f are available; free "
                         "some, or use a checkpoint whose table is quantised",
                         gibibytes(request->table.copied_bytes), gibibytes(request->host_bytes));
    int wanted = options->max_model_len ? options->max_model_len : request->config->max_positions;
    struct memory_plan full = draft_from_options(request, wanted);
    if (!holds_a_sequence(request, &full))
        return refuse(request, &full, err);
    if (options->cache_bytes > spare_bytes(request, &full))
        return error_set(err, ERROR_INVALID,
                         "a cache of %.2f GiB does not fit beside the model; use --kv-cache-memory-bytes %zu or less",
                         gibibytes(options->cache_bytes), spare_bytes(request, &full));

    size_t usable_blocks = options->no_prefix_caching ? (size_t)full.slots * full.capacity.max_pages : MAX_BLOCKS;
    size_t blocks = MIN((cache_bytes(request, &full) - full.state_bytes) / full.block_bytes, usable_blocks);
    *plan = draft(request, full.slots, full.capacity.limits.rows, (int)MIN(blocks * PAGE_TOKENS, (size_t)wanted));
    plan->blocks = (int)blocks;
    plan->wanted_context_len = wanted;
    return plan_host_tier(plan, request, err);
}

bool memory_plan_follow(struct memory_plan *plan, const struct plan_request *request, const struct memory_plan *first,
                        struct error *err)
{
    const struct step_limits *limits = &first->capacity.limits;
    bool steps_fit = 0 < first->slots && first->slots <= MIN(limits->rows, ENGINE_MAX_SEQS) &&
                     limits->rows <= ENGINE_MAX_BATCHED_TOKENS;
    bool blocks_fit =
        0 <= first->host_blocks && first->host_blocks <= MAX_BLOCKS && 0 < first->blocks && first->blocks <= MAX_BLOCKS;
    if (!steps_fit || !blocks_fit || first->context_len < 1 ||
        first->context_len > MIN(request->config->max_positions, first->blocks * PAGE_TOKENS))
        return error_set(err, ERROR_DEVICE, "rank 0 sent a memory plan that is out of bounds");
    *plan = draft(request, first->slots, limits->rows, first->context_len);
    plan->blocks = first->blocks;
    plan->host_blocks = first->host_blocks;
    plan->capacity.limits.transfers = limits->transfers ? plan->blocks : 0;
    return true;
}

static size_t table_bytes_of(const struct memory_plan *plan)
{
    return plan->table.copied_bytes + plan->table.mapped_bytes;
}

static const char *table_place(const struct memory_plan *plan)
{
    return plan->table.mapped_bytes ? "mapped from its files" : "in host memory";
}

void memory_plan_log(const struct memory_plan *plan)
{
    if (plan->capacity.ranks > 1)
        log_info("each of the %d ranks plans alike", plan->capacity.ranks);
    log_info("memory: %.2f GiB of weights, %.2f of activations for %d tokens a step, %.2f of workspace",
             gibibytes(plan->weight_bytes), gibibytes(plan->buffer_bytes), plan->capacity.limits.rows,
             gibibytes(plan->workspace_bytes));
    log_info("cache: %.2f GiB of states for %d sequences, %.2f of KV pages for %zu tokens, %.2f more on the host",
             gibibytes(plan->state_bytes), plan->slots, gibibytes(plan->blocks * plan->block_bytes),
             (size_t)plan->blocks * PAGE_TOKENS, gibibytes(plan->host_blocks * plan->block_bytes));
    if (table_bytes_of(plan))
        log_info("n-gram table: %.2f GiB %s", gibibytes(table_bytes_of(plan)), table_place(plan));
    if (plan->context_len < plan->wanted_context_len)
        log_warning("the context is lowered from %d to %d tokens, which is all that the cache holds; a larger cache or "
                    "a lower --max-num-seqs raises it",
                    plan->wanted_context_len, plan->context_len);
}

/* The sequences of this length, with no prefix in common, that all run to their end with none preempted. */
static int concurrency_at(const struct memory_plan *plan, int length)
{
    int pages = cache_shareable_pages(plan->blocks, plan->host_blocks, plan->capacity.limits.snapshot_blocks);
    return MIN(plan->slots, MAX(1, pages / cache_pages_for(length)));
}

static void describe_memory(const struct memory_plan *plan, struct buffer *report)
{
    int snapshot_blocks = plan->capacity.limits.snapshot_blocks;
    buffer_printf(report, "Weights      %8.2f GiB\n", gibibytes(plan->weight_bytes));
    buffer_printf(report, "Activations  %8.2f GiB  for %d tokens a step\n", gibibytes(plan->buffer_bytes),
                  plan->capacity.limits.rows);
    buffer_printf(report, "Workspace    %8.2f GiB\n", gibibytes(plan->workspace_bytes));
    buffer_printf(report, "State slots  %8.2f GiB  for %d sequences\n", gibibytes(plan->state_bytes), plan->slots);
    buffer_printf(report, "Cache        %8.2f GiB  in %d blocks; a block holds %d tokens%s",
                  gibibytes(plan->blocks * plan->block_bytes), plan->blocks, PAGE_TOKENS,
                  plan->capacity.kv_format == KV_FP8 ? " in FP8" : "");
    if (snapshot_blocks)
        buffer_printf(report, ", and a snapshot takes %d", snapshot_blocks);
    buffer_printf(report, "\nHost tier    %8.2f GiB  in %d blocks, taken as it fills\n",
                  gibibytes(plan->host_blocks * plan->block_bytes), plan->host_blocks);
    if (table_bytes_of(plan))
        buffer_printf(report, "N-gram table %8.2f GiB  %s\n", gibibytes(table_bytes_of(plan)), table_place(plan));
}

void memory_plan_describe(const struct memory_plan *plan, struct buffer *report)
{
    enum { FIRST_LENGTH = 1024, LENGTH_FACTOR = 4 };
    if (plan->capacity.ranks > 1)
        buffer_printf(report, "On each of %d ranks:\n", plan->capacity.ranks);
    describe_memory(plan, report);
    buffer_printf(report, "\nLongest context: %d tokens", plan->context_len);
    if (plan->context_len < plan->wanted_context_len)
        buffer_printf(report, " (all that the cache holds, of %d wanted)", plan->wanted_context_len);
    buffer_printf(report, "\nSequences at once, with no prefix in common:\n");
    for (int length = 0; length < plan->context_len;) {
        length = MIN(MAX(FIRST_LENGTH, length * LENGTH_FACTOR), plan->context_len);
        buffer_printf(report, "%6d of %d tokens\n", concurrency_at(plan, length), length);
    }
}

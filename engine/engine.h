/* The engine: tokens in, tokens out. It runs on a thread of its own, which alone touches the scheduler, the cache and
 * the device. Any thread may call these functions, unless they say otherwise. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "engine/base/buffer.h"
#include "engine/base/error.h"

struct engine;
struct grammar;

enum device_choice { DEVICE_AUTO, DEVICE_CUDA, DEVICE_CPU };

enum { ENGINE_MAX_SEQS = 1 << 12, ENGINE_MAX_BATCHED_TOKENS = 1 << 17 };

enum { ENGINE_MAX_RANKS = 16 };

/* Tensor parallelism: a process and a device for each rank, and equally many ranks on each host. All zero is one. */
struct engine_ranks {
    int size;
    bool first_alone; /* to time it: rank 0's share runs by itself, with no collectives and so with wrong results */

    int hosts, host; /* the engine is on host 0 */
    const char *master_address;
    int master_port;
    const char *secret;
    double join_timeout; /* seconds */
};

enum { ENGINE_MAX_DRAFTS = 6, ENGINE_MAX_LOOKUP = 64 };

enum speculation_method { SPECULATION_AUTO, SPECULATION_OFF, SPECULATION_MTP, SPECULATION_NGRAM };

/* A zero leaves the choice to the engine. */
struct engine_speculation {
    enum speculation_method method;
    int drafts;                          /* the most in a round */
    bool fixed;                          /* always that many, whether or not they pay */
    int shortest_lookup, longest_lookup; /* of the n-grams that are sought */
};

/* A zero leaves the choice to the engine. */
struct engine_options {
    const char *folder;   /* a checkpoint; NULL with `shape` */
    const char *shape;    /* a published model's name, to run its shape on seeded weights with no files */
    bool dummy_weights;   /* read only the folder's config, and seed the weights */
    bool weights_to_come; /* for a plan: the seeded weights stand for files that are not there yet */
    int tokenizer_size;   /* its largest id + 1; a model with a smaller vocabulary is refused */
    enum device_choice device;
    int max_model_len;
    int max_num_seqs;
    int max_num_batched_tokens;
    double gpu_memory_utilization;
    size_t cache_bytes;    /* a rank's KV pages, snapshots and state slots, in place of what the utilization leaves */
    bool enforce_eager;    /* replay no graphs */
    bool portable_kernels; /* use none that only some devices can run */
    bool fp8_kv_cache;
    bool no_fp8_activations; /* never round a matmul's input to FP8 */
    double step_timeout;     /* seconds */
    bool no_prefix_caching;
    bool no_host_tier;
    size_t host_tier_bytes; /* of all ranks together */
    struct engine_speculation speculation;
    struct engine_ranks ranks;
};

/* Fixed once the engine is open. */
struct engine_info {
    const char *device; /* such as "NVIDIA H100 80GB HBM3" */
    int vocab_size;
    int context_len;
    int slots;
    int pages, page_tokens; /* a page takes one block; snapshots share the same blocks */
    int host_blocks;
    size_t block_bytes; /* of all ranks together */
    bool prefix_caching;
    int drafts; /* the most in a round; 0 with speculation off */
};

enum { ENGINE_MAX_TOP_LOGPROBS = 20, ENGINE_NO_LOGPROBS = -1, ENGINE_MAX_BIASES = 1024 };

/* Steering comes first, then the penalties, temperature, min-p, top-k and top-p. */
struct engine_sampling {
    float temperature; /* 0 is greedy */
    int top_k;         /* 0 keeps all */
    float top_p, min_p;
    float presence_penalty, frequency_penalty; /* over the output */
    float repetition_penalty;                  /* over the prompt and the output; 1 is none */
    uint64_t seed;
};

struct engine_bias {
    int32_t token;
    float bias; /* added to its logit; minus infinity bans it */
};

/* For a prompt that ends inside reasoning. All zero otherwise. */
struct engine_reasoning {
    bool open;
    int32_t end_token; /* ends the reasoning, whether drawn or forced */
    /* Once `budget` tokens are drawn and the reasoning is still open, `closing` is forced, all of it and whatever else
     * the request says. It holds end_token, and may have tokens on both sides of it. With none there is no budget. */
    int budget;
    const int32_t *closing;
    int closing_count;
};

/* What narrows or tilts the draws. All zero leaves them free. A draw with no token left ends its request with
 * END_ERROR and ERROR_INVALID. */
struct engine_steering {
    const struct engine_bias *biases; /* each token at most once */
    int bias_count;
    int min_tokens; /* at most max_tokens; before so many, a stop token comes only if a grammar allows no other */
    struct engine_reasoning reasoning;
    /* Holds from the first token after the reasoning and any forced closing. Until then no stop token is drawn.
     * Where nothing may follow and the request has no stop token, it ends with END_STOP. The engine takes a reference
     * of its own. */
    struct grammar *grammar;
};

/* The engine copies all of it. */
struct engine_request {
    uint64_t id; /* the caller's choice, never used twice */
    const int32_t *prompt;
    int prompt_len;
    int max_tokens; /* cut to what the context leaves; 0 only scores the prompt */
    const int32_t *stop_tokens;
    int stop_token_count;
    struct engine_sampling sampling;
    struct engine_steering steering;
    int logprobs, prompt_logprobs; /* how many of the likeliest tokens to list, or ENGINE_NO_LOGPROBS */
    const int *boundaries;         /* ascending: lengths of the prompt after which a later prompt may differ */
    int boundary_count;
    const char *cache_salt; /* only requests with the same one share prefixes; NULL is the same as empty */
};

/* The model's own distribution at one position, before steering, penalties, temperature and filters. */
struct engine_logprobs {
    float logprob; /* of the event's token */
    int32_t rank;  /* of that token, from 1 */
    int32_t top_count;
    int32_t top_tokens[ENGINE_MAX_TOP_LOGPROBS]; /* likeliest first */
    float top_logprobs[ENGINE_MAX_TOP_LOGPROBS];
};

enum engine_event_kind {
    EVENT_PROMPT_TOKEN, /* with prompt_logprobs: every prompt token but the first, once, in order, before any output */
    EVENT_TOKEN,        /* an output token; a stop token is delivered too */
    EVENT_END, /* exactly one for each submitted request, and its last; it shares a batch with the last token */
};

enum engine_end { END_STOP, END_LENGTH, END_CANCELLED, END_ERROR };

struct engine_event {
    enum engine_event_kind kind;
    uint64_t id;
    int32_t token;
    const struct engine_logprobs *logprobs; /* NULL unless asked for */
    enum engine_end end;
    const struct error *error; /* with END_ERROR */
    double queue_seconds;      /* with EVENT_END: from submission to the request's first step */
    int cached_tokens;         /* of the prompt, those that came from the cache */
};

struct engine_tier_stats {
    int snapshots, blocks_used;
};

struct engine_stats {
    int running, waiting;
    int slots_used, pages_used; /* by running sequences */
    struct engine_tier_stats device, host;
    size_t tree_nodes;
    uint64_t steps;
    uint64_t experts_used;  /* the distinct ones of each step and layer, summed */
    uint64_t prompt_tokens; /* a prompt counts once, however often preemption recomputes it */
    uint64_t generated_tokens;
    uint64_t preemptions;
    uint64_t corrupted; /* requests ended by a value that was not finite */

    uint64_t rounds; /* of one sequence, with at least one draft */
    uint64_t drafted_tokens;
    uint64_t accepted_tokens[ENGINE_MAX_DRAFTS]; /* by their place in the round */

    /* Prompt tokens, counted when a request first starts. Each count is a part of the one before. */
    uint64_t queried_tokens;
    uint64_t matched_tokens; /* the tree had seen them */
    uint64_t cached_tokens;  /* a snapshot covered them */
    uint64_t fetched_tokens; /* it came from the host tier */
};

/* Appends how engine_open() would divide memory, as text. It reads no weight and allocates nothing on the device. */
bool engine_plan(const struct engine_options *options, struct buffer *report, struct error *err);
/* Starts the other ranks, plans memory, loads the weights and warms up. Nothing is allocated on the device after it
 * returns. The main thread. */
struct engine *engine_open(const struct engine_options *options, struct error *err);
const struct engine_info *engine_info(const struct engine *engine);

/* Refuses an empty or overlong prompt, a token outside the vocabulary, and anything once the engine has stopped. */
bool engine_submit(struct engine *engine, const struct engine_request *request, struct error *err);
/* All or none, and before the same step. Where they cannot all run at once, they take turns with later requests. */
bool engine_submit_together(struct engine *engine, const struct engine_request *requests, int count, struct error *err);
/* Harmless if the request has ended. */
void engine_cancel(struct engine *engine, uint64_t id);

/* Waits for events and returns all that are ready, valid until the next call; one thread only. Returns 0 once the
 * engine has stopped and every request has had its EVENT_END. */
size_t engine_events(struct engine *engine, const struct engine_event **events);
void engine_stats(struct engine *engine, struct engine_stats *stats);

/* False once it has failed, and while it has had work but no progress for half of the step timeout. */
bool engine_healthy(struct engine *engine, struct error *err);
/* Why the engine stopped by itself (a device error, a lost rank, a step past its deadline, or a thread that
 * engine_events() or engine_stop() found stuck), or NULL. It has logged the cause and ended every request with
 * END_ERROR. The device may be stuck: call engine_abandon() and exit. With several ranks, the engine ends the process
 * itself a few seconds later. */
const struct error *engine_failure(struct engine *engine);
/* Ends the remaining requests with ERROR_UNAVAILABLE and stops the thread. */
void engine_stop(struct engine *engine);
void engine_close(struct engine *engine);
/* In place of engine_close(), after a failure: ends the other ranks, and releases nothing. */
void engine_abandon(struct engine *engine);

/* The table of cases. The timed ones have the shapes of the 4B, the 35B-A3B (mixtures) or the 27B (so named). */
#include "test/kernels/cases.h"
#include "test/kernels/script.h"

/* clang-format off */
#define LINEAR(outputs, columns, prologue, epilogue) \
    &(const struct linear_shape){outputs, columns, PROLOGUE_##prologue, EPILOGUE_##epilogue, .max_rows = 0}
#define BLEND(count, width, low, type, rows) \
    &(struct streams_shape){.streams = (count), .hidden = (width), .rank = (low), .max_rows = (rows), .format = FORMAT_##type}
#define STREAMS(count, width, ...) &(struct streams_shape){.streams = (count), .hidden = (width), __VA_ARGS__}
#define MIXTURE(experts, chosen, hidden, width, routed, shared, max_rows) \
    &(const struct mixture_shape){experts, chosen, hidden, width, FORMAT_##routed, FORMAT_##shared, max_rows, 0, false}
#define MIXED_MIXTURE(experts, chosen, hidden, width, routed, shared, ups, max_rows) \
    &(const struct mixture_shape){experts, chosen, hidden, width, FORMAT_##routed, FORMAT_##shared, max_rows, \
                                  FORMAT_##ups, false}
#define QUANTISED(kind, outputs, columns, prologue, epilogue, ...) \
    &(const struct linear_shape){outputs, columns, PROLOGUE_##prologue, EPILOGUE_##epilogue, .format = FORMAT_##kind, \
                                 __VA_ARGS__}
#define TAIL(kind, rows) .tail_format = FORMAT_##kind, .tail_rows = (rows)
#define QUANTISED_CHECKS(name, kind) \
    {"quantised/" name "-swiglu", CASE_SMALL, check_linear, QUANTISED(kind, 40, 640, FULL, SWIGLU, )}, \
    {"quantised/" name "-short-group", CASE_SMALL, check_linear, QUANTISED(kind, 35, 160, NO_SUM, LOGITS, )}, \
    {"quantised/" name "-deep", CASE_LARGE, check_linear, QUANTISED(kind, 2350, 17408, NONE, NONE, )}, \
    {"quantised/" name "-deep-even", CASE_LARGE, check_linear, QUANTISED(kind, 2352, 17408, NONE, NONE, )}, \
    {"quantised/" name "-tall", CASE_LARGE, check_linear, QUANTISED(kind, 20008, 384, NO_INPUT, SWIGLU, )}, \
    {"quantised/" name "-tail", CASE_LARGE, check_linear, QUANTISED(kind, 4192, 5120, FULL, NONE, TAIL(BF16, 96))}
/* The 27B's shapes. */
#define QUANTISED_TIMINGS(name, kind) \
    {"27b/" name "-deltanet-in", CASE_TIMED, time_linear, QUANTISED(kind, 16480, 5120, FULL, NONE, TAIL(BF16, 96))}, \
    {"27b/" name "-mixer-out", CASE_TIMED, time_linear, QUANTISED(kind, 5120, 6144, NONE, NONE, )}, \
    {"27b/" name "-gate-up", CASE_TIMED, time_linear, QUANTISED(kind, 17408, 5120, FULL, SWIGLU, )}, \
    {"27b/" name "-down", CASE_TIMED, time_linear, QUANTISED(kind, 5120, 17408, NONE, NONE, )}
#define DELTANET(key_heads, value_heads, gate, pattern, ...) \
    check_deltanet, &(const struct script){value_heads, key_heads, GATE_##gate, INPUT_##pattern, .moves = {__VA_ARGS__}}
#define ATTENTION(query_heads, kv_heads, pattern, ...) \
    check_attention, &(const struct script){query_heads, kv_heads, GATE_SIGMOID, INPUT_##pattern, .moves = {__VA_ARGS__}}
#define FP8_ATTENTION(query_heads, kv_heads, ...) \
    check_attention, &(const struct script){query_heads, kv_heads, GATE_SIGMOID, INPUT_UNEVEN, {__VA_ARGS__}, \
                                            .kv_format = KV_FP8}
#define DRAFT_ATTENTION(format, ...) \
    check_attention, &(const struct script){4, 2, GATE_SIGMOID, INPUT_RANDOM, {__VA_ARGS__}, KV_##format, .hides_first = true}
#define SPARSE(query_heads, kv_heads, options, ...) \
    check_attention, &(const struct script){query_heads, kv_heads, .moves = {__VA_ARGS__}, UNWRAP options}
#define UNWRAP(...) __VA_ARGS__
#define EXACT(chosen) .indexer = {4, 128, 4, chosen}, .exact_scores = true
#define IN_FP8 .kv_format = KV_FP8, .pattern = INPUT_UNEVEN
#define SHARED_LOGITS(ranks, pattern, vocab_size, rows, steps) \
    &(const struct logits_shape){LOGITS_##pattern, vocab_size, rows, steps, ranks}
#define LOGITS(...) SHARED_LOGITS(0, __VA_ARGS__)
#define LOAD(streams, context, prefill_rows) &(const struct mixer_load){streams, context, prefill_rows, .turns = 0}
#define FP8_LOAD(streams, context, prefill_rows) &(const struct mixer_load){streams, context, prefill_rows, \
                                                                           .kv_format = KV_FP8}
#define ROUND_LOAD(streams, context) &(const struct mixer_load){streams, context, .turns = 4}
#define SPARSE_LOAD(format, streams, context, prefill_rows, turns) \
    &(const struct mixer_load){streams, context, prefill_rows, KV_##format, turns, true}

/* Moves that both layers play. */
#define ONE_TILE {.prefills = {20}}, {.decodes = 1}
#define TOUR {.prefills = {70, 2}}, {.decodes = 1, .padding = 1, .prefills = {65, 3}}, \
    {.decodes = 3, .padding = 1, .repeats = 9}
#define RAGGED {.prefills = {128, 1000, 37}}, {.decodes = 3}
#define SHORT_CHUNKS {.prefills = {1, 2, 3, 5}}, {.prefills = {1, 1, 2, 3}, .repeats = 2}, {.prefills = {3, 2, 1, 17}}, \
    {.decodes = 4, .repeats = 1}
#define TILE_EDGES {.prefills = {63, 64, 65, 1}}, {.prefills = {65, 63, 64, 127}}, {.prefills = {64, 65, 63, 129}}, \
    {.decodes = 4, .repeats = 1}
#define MIXED {.prefills = {30, 100}}, {.decodes = 1, .prefills = {29, 150}}, \
    {.decodes = 2, .padding = 2, .prefills = {7, 64, 1}, .repeats = 2}, {.decodes = 5, .padding = 3, .repeats = 1}
#define DECODES {.prefills = {1, 50, 61}}, {.decodes = 1, .repeats = 2}, {.decodes = 2, .repeats = 1}, \
    {.decodes = 3, .padding = 1, .repeats = 39}
#define DIRTY_SLOTS {.prefills = {150, 70}}, {.decodes = 2, .repeats = 10}, {.restart = true, .prefills = {1, 90}}, \
    {.decodes = 2, .repeats = 10}
#define CROWD {.crowd = 130}, {.decodes = 9, .repeats = 2}, {.decodes = 33, .repeats = 2}, \
    {.decodes = 130, .padding = 6, .repeats = 5}
/* A short tile in the middle of a prefill, next to full ones, and a snapshot before the conv window has filled. */
#define CUTS {.prefills = {3, 1}, .cut = 1}, {.prefills = {150, 70}, .cut = 70}, \
    {.decodes = 1, .prefills = {100}, .cut = 29}, {.decodes = 2}
/* Saves of prefills, of few pending updates, of a full log and of one just folded. */
#define RESUMES {.prefills = {2, 70}, .resume = true}, {.prefills = {1, 5}}, \
    {.decodes = 1, .repeats = 7, .resume = true}, {.prefills = {2, 1}}, {.decodes = 1, .repeats = 5}, \
    {.decodes = 2, .repeats = 2, .resume = true}, {.prefills = {66, 3}}, {.decodes = 2}
#define LONG_CUTS {.prefills = {2000, 1333}, .cut = 333}, {.decodes = 2, .repeats = 11, .resume = true}, \
    {.prefills = {50, 64}}
/* Rounds across a page's edge and several folds, beside a prefill, and the way back to plain decodes. */
#define ROUNDS {.prefills = {1, 50}}, {.decodes = 2, .turns = 4, .prefills = {3}}, \
    {.decodes = 3, .padding = 1, .turns = MAX_TURNS, .repeats = 5}, {.decodes = 3, .turns = 1, .repeats = 1}, \
    {.decodes = 3}, {.decodes = 2, .turns = 2, .repeats = 4, .resume = true}, {.prefills = {2, 2}}
#define CROWDED_ROUNDS {.crowd = 33}, {.decodes = 33, .padding = 3, .turns = 4, .repeats = 12}, \
    {.decodes = 20, .turns = MAX_TURNS, .repeats = 12}
#define PAST_BUDGET {.prefills = {2500, 2040}}, {.decodes = 2, .prefills = {300}, .repeats = 7}, \
    {.decodes = 3, .turns = 4, .repeats = 3}
/* Enough tiles that each buffer of the scan is used again. */
#define TEN_TILES {.prefills = {580}}
/* One prompt at a published width, so that the scan has to wait for tiles that are prepared beside it. */
#define ALONE {.prefills = {2500}, .cut = 1111}, {.prefills = {1200}}
#define LONG {.prefills = {8192}}, {.decodes = 1, .repeats = 17}

const struct kernel_case kernel_cases[] = {
    {"copies", CASE_SMALL, check_copies, NULL},
    {"transfers", CASE_SMALL, check_transfers, NULL},
    {"fill-random", CASE_SMALL, check_fill_random, NULL},
    {"begin", CASE_SMALL, check_begin, NULL},
    {"embed", CASE_SMALL, check_embed, NULL},
    {"select", CASE_SMALL, check_select, NULL},
    {"speculation/round", CASE_SMALL, check_round, NULL},
    {"speculation/pair", CASE_SMALL, check_pair, NULL},
    {"speculation/round-matrix", CASE_SMALL, check_round_matrix, NULL},

    {"linear/plain", CASE_SMALL, check_linear, LINEAR(128, 128, NONE, NONE)},
    {"linear/norm", CASE_SMALL, check_linear, LINEAR(134, 136, FULL, NONE)},
    {"linear/no-residual", CASE_SMALL, check_linear, LINEAR(64, 1024, NO_RESIDUAL, NONE)},
    {"linear/no-input", CASE_SMALL, check_linear, LINEAR(203, 128, NO_INPUT, LOGITS)},
    {"linear/no-sum", CASE_SMALL, check_linear, LINEAR(128, 128, NO_SUM, LOGITS)},
    {"linear/swiglu", CASE_SMALL, check_linear, LINEAR(264, 128, FULL, SWIGLU)},
    /* With more rows cuBLAS would split the columns, in a kernel of its own that racecheck finds fault with. */
    {"linear/deep-few-rows", CASE_SMALL, check_linear,
     &(const struct linear_shape){40, 9216, PROLOGUE_NONE, EPILOGUE_NONE, .max_rows = 2}},
    {"linear/tall-few-rows", CASE_SMALL, check_linear,
     &(const struct linear_shape){5000, 128, PROLOGUE_FULL, EPILOGUE_SWIGLU, .max_rows = 2}},
    {"linear/deep", CASE_LARGE, check_linear, LINEAR(40, 9216, NONE, NONE)},
    {"linear/ragged-logits", CASE_SMALL, check_linear, LINEAR(1064, 448, NONE, LOGITS)},
    {"linear/mixed-formats", CASE_SMALL, check_linear,
     &(const struct linear_shape){200, 136, PROLOGUE_FULL, EPILOGUE_SWIGLU, .mixed_formats = true}},
    {"linear/16480x1024-norm", CASE_LARGE, check_linear, LINEAR(16480, 1024, FULL, NONE)},
    {"linear/1030x1024", CASE_LARGE, check_linear, LINEAR(1030, 1024, NONE, NONE)},
    {"linear/1030x2560-norm", CASE_LARGE, check_linear, LINEAR(1030, 2560, FULL, NONE)},
    {"linear/1032x136-swiglu", CASE_LARGE, check_linear, LINEAR(1032, 136, NONE, SWIGLU)},
    {"linear/1030x1024-logits", CASE_LARGE, check_linear, LINEAR(1030, 1024, NONE, LOGITS)},
    {"linear/12352x2560-norm", CASE_LARGE, check_linear, LINEAR(12352, 2560, FULL, NONE)},
    {"linear/9216x2560-swiglu", CASE_LARGE, check_linear, LINEAR(9216, 2560, FULL, SWIGLU)},
    {"linear/2560x9216", CASE_LARGE, check_linear, LINEAR(2560, 9216, NONE, NONE)},
    {"linear/20008x256-swiglu", CASE_LARGE, check_linear, LINEAR(20008, 256, FULL, SWIGLU)},
    {"linear/1030x17408", CASE_LARGE, check_linear, LINEAR(1030, 17408, NONE, NONE)},
    {"linear/520x5120-swiglu", CASE_LARGE, check_linear, LINEAR(520, 5120, NO_RESIDUAL, SWIGLU)},
    {"linear/264x8192-norm", CASE_LARGE, check_linear, LINEAR(264, 8192, FULL, NONE)},
    {"linear/248320x128-logits", CASE_LARGE, check_linear, LINEAR(PUBLISHED_VOCAB_SIZE, 128, NO_INPUT, LOGITS)},

    {"streams/blend", CASE_SMALL, check_blend, BLEND(4, 264, 72, BF16, 9)},
    {"streams/blend-three", CASE_SMALL, check_blend, BLEND(3, 40, 8, BF16, 3)},
    {"streams/blend-int8", CASE_SMALL, check_blend, BLEND(4, 64, 32, INT8, 9)},
    {"streams/blend-flash-next", CASE_LARGE, check_blend, BLEND(4, 2560, 320, BF16, 140)},
    {"streams/blend-flash-next-int8", CASE_LARGE, check_blend, BLEND(4, 2560, 320, INT8, 140)},
    {"streams/pair", CASE_SMALL, check_pair_streams, STREAMS(3, 264, .rank = 0)},
    {"streams/pair-flash-next", CASE_LARGE, check_pair_streams, STREAMS(4, 2560, .rank = 0)},
    {"streams/ngram", CASE_SMALL, check_ngram, STREAMS(3, 264, .longest_ngram = 4, .taps = 5)},
    {"streams/ngram-flash-next", CASE_LARGE, check_ngram, STREAMS(4, 2560, .longest_ngram = 3, .taps = 4)},

    {"mixture/ragged", CASE_SMALL, check_mixture, MIXTURE(7, 3, 144, 72, BF16, BF16, 300)},
    {"mixture/all-chosen", CASE_SMALL, check_mixture, MIXTURE(2, 2, 1040, 136, BF16, BF16, 9)},
    {"mixture/fp8", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, FP8, FP8, 32)},
    {"mixture/nvfp4", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, NVFP4, BF16, 32)},
    {"mixture/k2-k3", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, K2, K3, 32)},
    {"mixture/iq2-iq3-int2", CASE_SMALL, check_mixture, MIXED_MIXTURE(4, 2, 160, 96, IQ2, IQ3, INT2, 32)},
    {"mixture/k5-k6", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, K5, K6, 32)},
    {"mixture/int5-mxfp4", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, INT5, MXFP4, 32)},
    {"mixture/other-ups", CASE_SMALL, check_mixture, MIXED_MIXTURE(4, 2, 160, 96, K4, INT8, IQ4, 32)},
    {"mixture/plain-gates", CASE_SMALL, check_mixture, MIXED_MIXTURE(4, 2, 160, 96, BF16, BF16, K4, 32)},
    {"mixture/int4", CASE_SMALL, check_mixture, MIXTURE(4, 2, 160, 96, INT4_G128, INT4_G32, 32)},
    {"mixture/no-norm", CASE_SMALL, check_mixture,
     &(struct mixture_shape){5, 2, 144, 72, FORMAT_BF16, FORMAT_BF16, 32, .no_norm = true}},
    {"mixture/flash-next", CASE_LARGE, check_mixture,
     &(struct mixture_shape){64, 10, 2560, 640, FORMAT_NVFP4, FORMAT_BF16, 130, .no_norm = true}},
    {"mixture/35b", CASE_LARGE, check_mixture, MIXTURE(256, 8, 2048, 512, BF16, BF16, 700)},
    {"mixture/397b-one-of-16-ranks", CASE_LARGE, check_mixture, MIXTURE(512, 10, 4096, 64, BF16, BF16, 700)},
    {"mixture/widest", CASE_LARGE, check_mixture, MIXTURE(33, 15, 8192, 1024, BF16, BF16, 32)},
    {"mixture/large-k4-k6", CASE_LARGE, check_mixture, MIXTURE(16, 4, 2048, 512, K4, K6, 300)},
    {"mixture/large-iq2-iq3", CASE_LARGE, check_mixture, MIXTURE(16, 4, 2560, 640, IQ2, IQ3, 300)},
    {"mixture/large-mixed", CASE_LARGE, check_mixture, MIXED_MIXTURE(16, 4, 2048, 640, K5, INT8, MXFP4, 300)},
    {"mixture/large-fp8", CASE_LARGE, check_mixture, MIXTURE(16, 4, 2048, 512, FP8, BF16, 300)},
    {"mixture/large-nvfp4", CASE_LARGE, check_mixture, MIXTURE(16, 4, 3072, 1024, NVFP4, NVFP4, 300)},
    {"mixture/large-int4", CASE_LARGE, check_mixture, MIXTURE(16, 4, 2048, 640, INT4_G32, INT4_G128, 300)},

    {"quantised/embed", CASE_SMALL, check_quantised_embed, NULL},
    QUANTISED_CHECKS("fp8", FP8),
    QUANTISED_CHECKS("nvfp4", NVFP4),
    QUANTISED_CHECKS("int4-g128", INT4_G128),
    QUANTISED_CHECKS("int4-g32", INT4_G32),
    QUANTISED_CHECKS("int5", INT5),
    QUANTISED_CHECKS("int8", INT8),
    QUANTISED_CHECKS("k2", K2),
    QUANTISED_CHECKS("k3", K3),
    QUANTISED_CHECKS("k4", K4),
    QUANTISED_CHECKS("k5", K5),
    QUANTISED_CHECKS("k6", K6),
    QUANTISED_CHECKS("iq4", IQ4),
    QUANTISED_CHECKS("mxfp4", MXFP4),
    QUANTISED_CHECKS("int2", INT2),
    QUANTISED_CHECKS("iq2", IQ2),
    QUANTISED_CHECKS("iq3", IQ3),
    {"quantised/two-k-formats", CASE_SMALL, check_linear, QUANTISED(K6, 72, 2304, FULL, NONE, TAIL(K4, 24))},
    {"quantised/two-k-formats-swiglu", CASE_SMALL, check_linear, QUANTISED(K5, 24, 256, FULL, SWIGLU, TAIL(IQ4, 24))},
    {"quantised/long-tail", CASE_SMALL, check_linear, QUANTISED(FP8, 92, 384, FULL, NONE, TAIL(BF16, 76))},
    {"quantised/two-formats", CASE_SMALL, check_linear, QUANTISED(FP8, 70, 256, FULL, LOGITS, TAIL(NVFP4, 22))},
    {"quantised/two-formats-swiglu", CASE_SMALL, check_linear,
     QUANTISED(INT4_G32, 24, 256, FULL, SWIGLU, TAIL(BF16, 24))},
    {"quantised/deep-few-rows", CASE_SMALL, check_linear, QUANTISED(NVFP4, 20, 20608, NONE, NONE, .max_rows = 2)},
    {"quantised/tall-few-rows", CASE_SMALL, check_linear, QUANTISED(INT4_G128, 9000, 128, FULL, SWIGLU, .max_rows = 2)},
    {"quantised/many-rows", CASE_LARGE, check_linear, QUANTISED(K4, 520, 640, FULL, SWIGLU, .max_rows = 515)},
    {"quantised/wide-norm", CASE_LARGE, check_linear, QUANTISED(NVFP4, 264, 8192, FULL, NONE, )},
    {"quantised/two-slabs", CASE_LARGE, check_linear, QUANTISED(NVFP4, 100001, 1024, NO_SUM, LOGITS, .max_rows = 3)},

    {"fp8-input/plain", CASE_SMALL, check_fp8_input, QUANTISED(FP8, 272, 384, NONE, NONE, .max_rows = 300)},
    {"fp8-input/swiglu", CASE_SMALL, check_fp8_input, QUANTISED(FP8, 136, 640, FULL, SWIGLU, .max_rows = 129)},
    {"fp8-input/tail", CASE_SMALL, check_fp8_input, QUANTISED(FP8, 136, 640, FULL, NONE, TAIL(BF16, 8), .max_rows = 129)},
    {"fp8-input/deep", CASE_LARGE, check_fp8_input, QUANTISED(FP8, 128, 20480, NONE, NONE, )},
    {"fp8-input/wide-norm", CASE_LARGE, check_fp8_input, QUANTISED(FP8, 384, 7680, FULL, NONE, )},
    {"fp8-input/many-tiles", CASE_LARGE, check_fp8_input, QUANTISED(FP8, 5008, 384, NONE, NONE, )},
    {"fp8-input/27b-deltanet-in", CASE_LARGE, check_fp8_input,
     QUANTISED(FP8, 16480, 5120, FULL, NONE, TAIL(BF16, 96), .max_rows = 300)},
    {"fp8-input/27b-gate-up", CASE_LARGE, check_fp8_input, QUANTISED(FP8, 17408, 5120, FULL, SWIGLU, .max_rows = 300)},
    {"fp8-input/27b-down", CASE_LARGE, check_fp8_input, QUANTISED(FP8, 5120, 17408, NONE, NONE, .max_rows = 300)},

    {"deltanet/one-tile", CASE_SMALL, DELTANET(1, 1, SILU, RANDOM, ONE_TILE)},
    {"deltanet/tour-ratio2", CASE_SMALL, DELTANET(1, 2, SILU, RANDOM, TOUR)},
    {"deltanet/tour-ratio3", CASE_SMALL, DELTANET(1, 3, SIGMOID, RANDOM, TOUR)},
    {"deltanet/ten-tiles", CASE_SMALL, DELTANET(1, 1, SILU, RANDOM, TEN_TILES)},
    {"deltanet/snapshot-cuts", CASE_SMALL, DELTANET(1, 2, SILU, RANDOM, CUTS)},
    {"deltanet/snapshot-resumes", CASE_SMALL, DELTANET(1, 3, SILU, RANDOM, RESUMES)},
    {"deltanet/snapshot-faults", CASE_SMALL, check_snapshot_faults,
     &(const struct script){.heads = 2, .shared_heads = 1}},
    {"deltanet/snapshot-ratio2", CASE_LARGE, DELTANET(16, 32, SILU, RANDOM, LONG_CUTS)},
    {"deltanet/snapshot-ratio3", CASE_LARGE, DELTANET(16, 48, SIGMOID, RANDOM, RESUMES)},
    {"deltanet/ragged-ratio1", CASE_LARGE, DELTANET(16, 16, SILU, RANDOM, RAGGED)},
    {"deltanet/ragged-ratio2-silu", CASE_LARGE, DELTANET(16, 32, SILU, RANDOM, RAGGED)},
    {"deltanet/ragged-ratio3-sigmoid", CASE_LARGE, DELTANET(16, 48, SIGMOID, RANDOM, RAGGED)},
    {"deltanet/ragged-one-of-16-ranks", CASE_LARGE, DELTANET(1, 4, SILU, RANDOM, RAGGED)},
    {"deltanet/alone", CASE_LARGE, DELTANET(16, 32, SILU, RANDOM, ALONE)},
    {"deltanet/short-chunks", CASE_LARGE, DELTANET(4, 8, SILU, RANDOM, SHORT_CHUNKS)},
    {"deltanet/tile-edges", CASE_LARGE, DELTANET(4, 8, SILU, RANDOM, TILE_EDGES)},
    {"deltanet/mixed", CASE_LARGE, DELTANET(2, 6, SILU, RANDOM, MIXED)},
    {"deltanet/decodes", CASE_LARGE, DELTANET(16, 32, SILU, RANDOM, DECODES)},
    {"deltanet/dirty-slots", CASE_LARGE, DELTANET(4, 8, SIGMOID, RANDOM, DIRTY_SLOTS)},
    {"deltanet/crowd", CASE_LARGE, DELTANET(4, 8, SILU, RANDOM, CROWD)},
    {"deltanet/verify", CASE_SMALL, DELTANET(1, 3, SILU, RANDOM, ROUNDS)},
    {"deltanet/verify-crowd", CASE_LARGE, DELTANET(4, 8, SIGMOID, RANDOM, CROWDED_ROUNDS)},
    {"deltanet/long", CASE_LARGE, DELTANET(4, 8, SILU, RANDOM, LONG)},
    {"deltanet/repeats-decay-near-1", CASE_LARGE, DELTANET(4, 8, SILU, REPEAT_KEEPING, LONG)},
    {"deltanet/repeats-decay-near-0", CASE_LARGE, DELTANET(4, 8, SILU, REPEAT_FORGETTING, LONG)},

    {"attention/one-tile", CASE_SMALL, ATTENTION(1, 1, RANDOM, ONE_TILE)},
    {"attention/tour-group3", CASE_SMALL, ATTENTION(6, 2, RANDOM, TOUR)},
    {"attention/tour-group16", CASE_SMALL, ATTENTION(16, 1, RANDOM, TOUR)},
    {"attention/several-pages", CASE_SMALL, ATTENTION(2, 1, RANDOM, {.prefills = {575}}, {.decodes = 1, .repeats = 1})},
    {"attention/snapshot-cuts", CASE_SMALL, ATTENTION(4, 1, RANDOM, CUTS)},
    {"attention/snapshot-group4", CASE_LARGE, ATTENTION(16, 4, RANDOM, LONG_CUTS)},
    {"attention/snapshot-group6", CASE_LARGE, ATTENTION(24, 4, RANDOM, CUTS)},
    {"attention/ragged-group1", CASE_LARGE, ATTENTION(4, 4, RANDOM, RAGGED)},
    {"attention/ragged-group3", CASE_LARGE, ATTENTION(6, 2, RANDOM, RAGGED)},
    {"attention/ragged-group4", CASE_LARGE, ATTENTION(16, 4, RANDOM, RAGGED)},
    {"attention/ragged-group6", CASE_LARGE, ATTENTION(24, 4, RANDOM, RAGGED)},
    {"attention/ragged-group16", CASE_LARGE, ATTENTION(32, 2, RANDOM, RAGGED)},
    {"attention/ragged-one-of-8-ranks", CASE_LARGE, ATTENTION(3, 1, RANDOM, RAGGED)},
    {"attention/short-chunks", CASE_LARGE, ATTENTION(8, 2, RANDOM, SHORT_CHUNKS)},
    {"attention/tile-edges", CASE_LARGE, ATTENTION(8, 2, RANDOM, TILE_EDGES)},
    {"attention/mixed", CASE_LARGE, ATTENTION(12, 2, RANDOM, MIXED)},
    {"attention/decodes", CASE_LARGE, ATTENTION(16, 4, RANDOM, DECODES)},
    {"attention/dirty-pages", CASE_LARGE, ATTENTION(8, 1, RANDOM, DIRTY_SLOTS)},
    {"attention/crowd", CASE_LARGE, ATTENTION(8, 2, RANDOM, CROWD)},
    {"attention/verify", CASE_SMALL, ATTENTION(6, 2, RANDOM, ROUNDS)},
    {"attention/verify-fp8", CASE_SMALL, FP8_ATTENTION(2, 1, ROUNDS)},
    {"attention/verify-crowd", CASE_LARGE, ATTENTION(16, 4, RANDOM, CROWDED_ROUNDS)},
    {"attention/first-hidden", CASE_SMALL, DRAFT_ATTENTION(ACTIVATIONS, {.prefills = {1, 70}}, {.decodes = 2, .repeats = 1})},
    {"attention/first-hidden-fp8", CASE_SMALL, DRAFT_ATTENTION(FP8, {.prefills = {1, 70}}, {.decodes = 2, .repeats = 1})},
    {"attention/peaked", CASE_LARGE, ATTENTION(8, 2, PEAKED, RAGGED)},
    {"attention/overflowing-scores", CASE_LARGE, ATTENTION(8, 2, SELF_MATCHING, RAGGED)},
    {"attention/long-beside-short", CASE_LARGE,
     ATTENTION(4, 1, RANDOM, {.prefills = {3, 8000, 100}}, {.decodes = 1, .prefills = {1211, 1}},
               {.decodes = 3, .padding = 1, .repeats = 7})},
    {"attention/fp8-tour", CASE_SMALL, FP8_ATTENTION(6, 2, TOUR)},
    {"attention/fp8-several-pages", CASE_SMALL, FP8_ATTENTION(2, 1, {.prefills = {319}}, {.decodes = 1, .repeats = 1})},
    {"attention/fp8-ragged-group6", CASE_LARGE, FP8_ATTENTION(24, 4, RAGGED)},
    {"attention/fp8-group16", CASE_LARGE, FP8_ATTENTION(16, 1, TILE_EDGES)},
    {"attention/fp8-short-chunks", CASE_LARGE, FP8_ATTENTION(8, 2, SHORT_CHUNKS)},
    {"attention/fp8-dirty-pages", CASE_LARGE, FP8_ATTENTION(8, 1, DIRTY_SLOTS)},
    {"attention/fp8-crowd", CASE_LARGE, FP8_ATTENTION(8, 2, CROWD)},
    /* With so many KV heads, a decode's span has several pages on any card. */
    {"attention/fp8-long-spans", CASE_LARGE,
     FP8_ATTENTION(32, 32, {.prefills = {3, 1100, 100}}, {.decodes = 3, .padding = 1, .repeats = 17})},

    {"sparse/tour", CASE_SMALL, SPARSE(6, 2, (EXACT(5)), TOUR)},
    {"sparse/fp8-tour", CASE_SMALL, SPARSE(3, 1, (EXACT(20), IN_FP8), TOUR)},
    {"sparse/verify", CASE_SMALL, SPARSE(2, 1, (EXACT(3)), ROUNDS)},
    {"sparse/first-hidden", CASE_SMALL, SPARSE(2, 1, (EXACT(3), .hides_first = true), ROUNDS)},
    {"sparse/stored", CASE_SMALL, SPARSE(2, 2, (EXACT(3), .hides_first = true, .stores_prefills = true), TOUR)},
    {"sparse/rotated", CASE_SMALL, SPARSE(2, 1, (.indexer = {4, 128, 4, 6}), TOUR)},
    {"sparse/other-indexer", CASE_SMALL, SPARSE(1, 1, (.indexer = {3, 72, 5, 4}), TOUR)},
    {"sparse/dense-first", CASE_SMALL, SPARSE(1, 1, (EXACT(65)), {.prefills = {330, 5}}, {.decodes = 2, .repeats = 1})},
    {"sparse/masked", CASE_SMALL, SPARSE(1, 1, (EXACT(3)), {.prefills = {100, 290, 150}}, {.prefills = {3, 260, 331}})},
    {"sparse/three-ways", CASE_LARGE, SPARSE(13, 1, (EXACT(65)), {.prefills = {2100, 20, 900}, .cut = 1000})},
    {"sparse/short-chunks", CASE_LARGE, SPARSE(8, 2, (EXACT(1)), SHORT_CHUNKS)},
    {"sparse/tile-edges", CASE_LARGE, SPARSE(16, 1, (.indexer = {8, 128, 2, 9}, .exact_scores = true), TILE_EDGES)},
    {"sparse/single-tokens", CASE_LARGE, SPARSE(2, 1, (.indexer = {1, 64, 1, 7}, .hides_first = true), TOUR)},
    {"sparse/whole-pages", CASE_LARGE, SPARSE(2, 1, (.indexer = {2, 128, 64, 2}, .hides_first = true), TILE_EDGES)},
    {"sparse/snapshot-cuts", CASE_LARGE, SPARSE(12, 1, (EXACT(16)), CUTS)},
    {"sparse/mixed", CASE_LARGE, SPARSE(24, 2, (EXACT(16)), MIXED)},
    {"sparse/dirty-pages", CASE_LARGE, SPARSE(4, 1, (EXACT(16)), DIRTY_SLOTS)},
    {"sparse/fp8-dirty-pages", CASE_LARGE, SPARSE(4, 2, (EXACT(16), IN_FP8), DIRTY_SLOTS)},
    {"sparse/crowd", CASE_LARGE, SPARSE(4, 2, (EXACT(8)), CROWD)},
    {"sparse/verify-crowd", CASE_LARGE, SPARSE(4, 2, (EXACT(8)), CROWDED_ROUNDS)},
    {"sparse/published", CASE_LARGE, SPARSE(24, 2, (EXACT(512)), PAST_BUDGET)},
    {"sparse/fp8-published", CASE_LARGE, SPARSE(12, 1, (EXACT(512), IN_FP8), PAST_BUDGET)},
    {"sparse/64k", CASE_LARGE, SPARSE(1, 1, (EXACT(512), .stores_prefills = true), {.prefills = {8100, 3}, .repeats = 7},
                                      {.decodes = 2, .repeats = 5}, {.decodes = 2, .turns = 4, .repeats = 2})},
    {"sparse/many-groups", CASE_LARGE, SPARSE(1, 1, (.indexer = {4, 128, 1, 40}, .exact_scores = true), LONG)},

    {"sample/1000", CASE_SMALL, check_sample, LOGITS(BELL, 1000, 23, 1)},
    {"sample/20003-tied", CASE_SMALL, check_sample, LOGITS(TIED, 20003, 8, 2)},
    {"sample/1000-not-finite", CASE_SMALL, check_sample, LOGITS(BROKEN, 1000, 12, 1)},
    {"sample/1000-equal", CASE_SMALL, check_sample, LOGITS(EQUAL, 1000, 8, 1)},
    {"sample/1000-many", CASE_LARGE, check_sample, LOGITS(BELL, 1000, 130, 20)},
    {"sample/1000-many-tied", CASE_LARGE, check_sample, LOGITS(TIED, 1000, 130, 20)},
    {"sample/248320", CASE_LARGE, check_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 23, 4)},
    {"sample/248320-alone", CASE_LARGE, check_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 1, 23)},
    {"sample/248320-tied", CASE_LARGE, check_sample, LOGITS(TIED, PUBLISHED_VOCAB_SIZE, 23, 2)},
    {"sample/248320-equal", CASE_LARGE, check_sample, LOGITS(EQUAL, PUBLISHED_VOCAB_SIZE, 23, 2)},
    {"sample/248320-not-finite", CASE_LARGE, check_sample, LOGITS(BROKEN, PUBLISHED_VOCAB_SIZE, 12, 2)},
    {"sample/ruled-1003", CASE_SMALL, check_ruled_sample, LOGITS(BELL, 1003, 23, 2)},
    {"sample/ruled-20003-tied", CASE_SMALL, check_ruled_sample, LOGITS(TIED, 20003, 13, 1)},
    {"sample/ruled-1003-many", CASE_LARGE, check_ruled_sample, LOGITS(BELL, 1003, 130, 13)},
    {"sample/ruled-1003-not-finite", CASE_LARGE, check_ruled_sample, LOGITS(BROKEN, 1003, 23, 4)},
    {"sample/ruled-248320", CASE_LARGE, check_ruled_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 23, 13)},
    {"sample/ruled-248320-alone", CASE_LARGE, check_ruled_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 1, 13)},
    {"sample/ruled-248320-equal", CASE_LARGE, check_ruled_sample, LOGITS(EQUAL, PUBLISHED_VOCAB_SIZE, 23, 2)},

    {"election/1003", CASE_SMALL, check_sample, SHARED_LOGITS(4, BELL, 1003, 23, 2)},
    {"election/1003-tied", CASE_SMALL, check_sample, SHARED_LOGITS(2, TIED, 1003, 23, 4)},
    {"election/1003-equal", CASE_SMALL, check_sample, SHARED_LOGITS(16, EQUAL, 1003, 23, 1)},
    {"election/1003-not-finite", CASE_SMALL, check_sample, SHARED_LOGITS(3, BROKEN, 1003, 12, 1)},
    {"election/1003-under-rules", CASE_SMALL, check_ruled_sample, SHARED_LOGITS(8, BELL, 1003, 23, 13)},
    {"election/1003-many-tied", CASE_LARGE, check_ruled_sample, SHARED_LOGITS(4, TIED, 1003, 130, 13)},
    {"election/248320", CASE_LARGE, check_sample, SHARED_LOGITS(4, BELL, PUBLISHED_VOCAB_SIZE, 23, 4)},
    {"election/248320-tied", CASE_LARGE, check_sample, SHARED_LOGITS(2, TIED, PUBLISHED_VOCAB_SIZE, 23, 2)},
    {"election/248320-equal", CASE_LARGE, check_sample, SHARED_LOGITS(8, EQUAL, PUBLISHED_VOCAB_SIZE, 23, 1)},
    {"election/248320-under-rules", CASE_LARGE, check_ruled_sample,
     SHARED_LOGITS(16, BELL, PUBLISHED_VOCAB_SIZE, 23, 13)},

    {"score/1003", CASE_SMALL, check_score, LOGITS(BELL, 1003, 8, 1)},
    {"score/20003-tied", CASE_SMALL, check_score, LOGITS(TIED, 20003, 5, 1)},
    {"score/1000-not-finite", CASE_SMALL, check_score, LOGITS(BROKEN, 1000, 12, 1)},
    {"score/1000-many", CASE_LARGE, check_score, LOGITS(BELL, 1000, 130, 2)},
    {"score/248320", CASE_LARGE, check_score, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 10, 2)},
    {"score/248320-equal", CASE_LARGE, check_score, LOGITS(EQUAL, PUBLISHED_VOCAB_SIZE, 1, 5)},

    {"read", CASE_TIMED, time_read, NULL},
    {"linear/deltanet-in", CASE_TIMED, time_linear, LINEAR(12352, 2560, FULL, NONE)},
    {"linear/mixer-out", CASE_TIMED, time_linear, LINEAR(2560, 4096, NONE, NONE)},
    {"linear/gate-up", CASE_TIMED, time_linear, LINEAR(9216, 2560, FULL, SWIGLU)},
    {"linear/down", CASE_TIMED, time_linear, LINEAR(2560, 9216, NONE, NONE)},
    {"linear/head", CASE_TIMED, time_linear, LINEAR(PUBLISHED_VOCAB_SIZE, 2560, NO_SUM, LOGITS)},
    {"streams/bf16", CASE_TIMED, time_blend, BLEND(4, 2560, 320, BF16, 0)},
    {"streams/int8", CASE_TIMED, time_blend, BLEND(4, 2560, 320, INT8, 0)},
    {"mixture/bf16", CASE_TIMED, time_mixture, MIXTURE(256, 8, 2048, 512, BF16, BF16, 0)},
    {"mixture/fp8", CASE_TIMED, time_mixture, MIXTURE(256, 8, 2048, 512, FP8, FP8, 0)},
    {"mixture/nvfp4", CASE_TIMED, time_mixture, MIXTURE(256, 8, 2048, 512, NVFP4, NVFP4, 0)},
    {"mixture/k4", CASE_TIMED, time_mixture, MIXTURE(256, 8, 2048, 512, K4, K4, 0)},
    {"mixture/int4", CASE_TIMED, time_mixture, MIXTURE(256, 8, 2048, 512, INT4_G128, INT4_G128, 0)},
    {"27b/bf16-gate-up", CASE_TIMED, time_linear, LINEAR(17408, 5120, FULL, SWIGLU)},
    {"27b/bf16-down", CASE_TIMED, time_linear, LINEAR(5120, 17408, NONE, NONE)},
    QUANTISED_TIMINGS("fp8", FP8),
    QUANTISED_TIMINGS("nvfp4", NVFP4),
    QUANTISED_TIMINGS("int4-g128", INT4_G128),
    QUANTISED_TIMINGS("int4-g32", INT4_G32),
    QUANTISED_TIMINGS("k4", K4),
    QUANTISED_TIMINGS("k6", K6),
    QUANTISED_TIMINGS("int8", INT8),
    QUANTISED_TIMINGS("iq2", IQ2),
    QUANTISED_TIMINGS("iq3", IQ3),
    {"fp8-input/deltanet-in", CASE_TIMED, time_linear,
     QUANTISED(FP8, 16480, 5120, FULL, NONE, TAIL(BF16, 96), .fp8_input = true)},
    {"fp8-input/mixer-out", CASE_TIMED, time_linear, QUANTISED(FP8, 5120, 6144, NONE, NONE, .fp8_input = true)},
    {"fp8-input/gate-up", CASE_TIMED, time_linear, QUANTISED(FP8, 17408, 5120, FULL, SWIGLU, .fp8_input = true)},
    {"fp8-input/down", CASE_TIMED, time_linear, QUANTISED(FP8, 5120, 17408, NONE, NONE, .fp8_input = true)},
    {"deltanet/prefill", CASE_TIMED, time_deltanet, LOAD(1, 0, 8192)},
    {"deltanet/prefill-32", CASE_TIMED, time_deltanet, LOAD(32, 1024, 256)},
    {"deltanet/prefill-short", CASE_TIMED, time_deltanet, LOAD(1, 1024, 128)},
    {"deltanet/decode-1", CASE_TIMED, time_deltanet, LOAD(1, 1024, 0)},
    {"deltanet/decode-8", CASE_TIMED, time_deltanet, LOAD(8, 1024, 0)},
    {"deltanet/decode-32", CASE_TIMED, time_deltanet, LOAD(32, 1024, 0)},
    {"deltanet/decode-128", CASE_TIMED, time_deltanet, LOAD(128, 1024, 0)},
    {"deltanet/verify-1", CASE_TIMED, time_deltanet, ROUND_LOAD(1, 1024)},
    {"deltanet/verify-32", CASE_TIMED, time_deltanet, ROUND_LOAD(32, 1024)},
    {"attention/verify-1x1k", CASE_TIMED, time_attention, ROUND_LOAD(1, 1024)},
    {"attention/verify-1x32k", CASE_TIMED, time_attention, ROUND_LOAD(1, 32768)},
    {"attention/prefill-at-0", CASE_TIMED, time_attention, LOAD(1, 0, 8192)},
    {"attention/prefill-at-24576", CASE_TIMED, time_attention, LOAD(1, 24576, 8192)},
    {"attention/decode-1x1k", CASE_TIMED, time_attention, LOAD(1, 1024, 0)},
    {"attention/decode-1x32k", CASE_TIMED, time_attention, LOAD(1, 32768, 0)},
    {"attention/decode-32x1k", CASE_TIMED, time_attention, LOAD(32, 1024, 0)},
    {"attention/decode-128x1k", CASE_TIMED, time_attention, LOAD(128, 1024, 0)},
    {"attention/fp8-prefill-at-0", CASE_TIMED, time_attention, FP8_LOAD(1, 0, 8192)},
    {"attention/fp8-prefill-at-24576", CASE_TIMED, time_attention, FP8_LOAD(1, 24576, 8192)},
    {"attention/fp8-decode-1x32k", CASE_TIMED, time_attention, FP8_LOAD(1, 32768, 0)},
    {"attention/fp8-decode-128x1k", CASE_TIMED, time_attention, FP8_LOAD(128, 1024, 0)},
    {"sparse/decode-1x2k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 2000, 0, 0)},
    {"sparse/decode-1x64k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 65536, 0, 0)},
    {"sparse/decode-1x256k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 262000, 0, 0)},
    {"sparse/decode-32x1k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 32, 1024, 0, 0)},
    {"sparse/decode-32x16k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 32, 16384, 0, 0)},
    {"sparse/verify-1x64k", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 65536, 0, 4)},
    {"sparse/prefill-at-0", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 0, 8192, 0)},
    {"sparse/prefill-at-8192", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 8192, 8192, 0)},
    {"sparse/prefill-at-16384", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 16384, 8192, 0)},
    {"sparse/prefill-at-57344", CASE_TIMED, time_attention, SPARSE_LOAD(ACTIVATIONS, 1, 57344, 8192, 0)},
    {"sparse/fp8-decode-1x64k", CASE_TIMED, time_attention, SPARSE_LOAD(FP8, 1, 65536, 0, 0)},
    {"sparse/fp8-prefill-at-57344", CASE_TIMED, time_attention, SPARSE_LOAD(FP8, 1, 57344, 8192, 0)},
    {"sample/1", CASE_TIMED, time_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 1, 1)},
    {"sample/128", CASE_TIMED, time_sample, LOGITS(BELL, PUBLISHED_VOCAB_SIZE, 128, 1)},
};
/* clang-format on */

const int kernel_case_count = LENGTH(kernel_cases);

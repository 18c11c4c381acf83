/* An estimate of a decoding step's time, from the model's shape. Pure; any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct capacity;
struct config;
struct weight_reads;

/* All in bytes that the device could read meanwhile. */
struct step_costs {
    double weights;               /* read once, whatever the rows */
    double experts, unchosen;     /* all routed experts, and the share of them that one row leaves alone */
    double row;                   /* the arithmetic of one */
    double stream;                /* its recurrent states */
    double token;                 /* its keys and values, or its indexer keys */
    double gathered, budget;      /* sparse attention: a token that a row attends to, and the most of those */
    double batch_toll, slab_toll; /* what unpacking quantised weights adds, above a few rows and above a batch */
    double draft_share;           /* what a pass of the head costs, over a plain step; 0 without one */
};

/* `config` is one rank's share. */
struct step_costs step_costs_of(const struct config *config, const struct weight_reads *reads,
                                const struct capacity *capacity, bool on_host);
/* Of `streams` with `context` tokens in all, and `depth` drafts each. */
double step_cost(const struct step_costs *costs, int streams, double context, int depth);

/* A deterministic automaton over code points or over bytes. State 0 is the start. A zeroed one is ready to be built. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { AUTOMATON_DEAD = -1, AUTOMATON_TOO_FAR = INT32_MAX };

struct edge {
    int32_t first, last, target;
};

/* Ascending and disjoint. */
struct edges {
    const struct edge *items;
    size_t count;
};

struct automaton {
    struct automaton_state {
        uint32_t first_edge, edge_count;
        bool accepting;
    } * states;
    size_t state_count, state_capacity;
    struct edge *edges;
    size_t edge_count, edge_capacity;
};

void automaton_add_state(struct automaton *automaton, bool accepting);
/* To the newest state, in ascending order. An edge to AUTOMATON_DEAD is left out. */
void automaton_add_edge(struct automaton *automaton, int32_t first, int32_t last, int32_t target);
void automaton_free(struct automaton *automaton);

/* Drops the edges that lead to no accepting state. Returns each state's distance from one, for the caller to free. */
int32_t *automaton_trim(struct automaton *automaton);

static inline struct edges automaton_edges(const struct automaton *automaton, int32_t state)
{
    const struct automaton_state *from = &automaton->states[state];
    return (struct edges){from->edge_count ? automaton->edges + from->first_edge : NULL, from->edge_count};
}

/* The edge that holds `symbol`, or the gap that does as an edge to AUTOMATON_DEAD. */
static inline struct edge edges_find(struct edges edges, int32_t symbol)
{
    size_t low = 0;
    for (size_t high = edges.count; low < high;) {
        size_t middle = (low + high) / 2;
        if (edges.items[middle].last < symbol)
            low = middle + 1;
        else
            high = middle;
    }
    if (low < edges.count && edges.items[low].first <= symbol)
        return edges.items[low];
    return (struct edge){low ? edges.items[low - 1].last + 1 : 0,
                         low < edges.count ? edges.items[low].first - 1 : INT32_MAX - 1, AUTOMATON_DEAD};
}

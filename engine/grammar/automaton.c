#include "engine/grammar/automaton.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/grammar/intern.h"

void automaton_add_state(struct automaton *automaton, bool accepting)
{
    automaton->states = memory_grow(automaton->states, &automaton->state_capacity, automaton->state_count + 1,
                                    sizeof *automaton->states);
    automaton->states[automaton->state_count++] =
        (struct automaton_state){.first_edge = (uint32_t)automaton->edge_count, .accepting = accepting};
}

void automaton_add_edge(struct automaton *automaton, int32_t first, int32_t last, int32_t target)
{
    if (target == AUTOMATON_DEAD || first > last)
        return;
    struct automaton_state *state = &automaton->states[automaton->state_count - 1];
    struct edge *previous = state->edge_count ? &automaton->edges[automaton->edge_count - 1] : NULL;
    if (previous && previous->target == target && previous->last + 1 == first) {
        previous->last = last;
        return;
    }
    automaton->edges =
        memory_grow(automaton->edges, &automaton->edge_capacity, automaton->edge_count + 1, sizeof *automaton->edges);
    automaton->edges[automaton->edge_count++] = (struct edge){first, last, target};
    state->edge_count++;
}

void automaton_free(struct automaton *automaton)
{
    free(automaton->states);
    free(automaton->edges);
    *automaton = (struct automaton){0};
}

/* Breadth first, backwards from the accepting states. */
static int32_t *measure_distances(const struct automaton *automaton)
{
    struct link {
        int32_t source;
        size_t next;
    } *links = memory_new(automaton->edge_count + 1, sizeof *links);
    size_t *incoming = memory_new(automaton->state_count, sizeof *incoming), link_count = 0;
    int32_t *distances = memory_new(automaton->state_count, sizeof *distances);
    struct words queue = {0};
    for (int32_t state = 0; state < (int32_t)automaton->state_count; state++) {
        distances[state] = automaton->states[state].accepting ? 0 : AUTOMATON_TOO_FAR;
        if (!distances[state])
            words_push(&queue, state);
        struct edges edges = automaton_edges(automaton, state);
        for (size_t i = 0; i < edges.count; i++) {
            links[++link_count] = (struct link){state, incoming[edges.items[i].target]};
            incoming[edges.items[i].target] = link_count;
        }
    }
    for (size_t i = 0; i < queue.count; i++) {
        for (size_t link = incoming[queue.items[i]]; link; link = links[link].next) {
            if (distances[links[link].source] == AUTOMATON_TOO_FAR) {
                distances[links[link].source] = distances[queue.items[i]] + 1;
                words_push(&queue, links[link].source);
            }
        }
    }
    free(queue.items);
    free(incoming);
    free(links);
    return distances;
}

int32_t *automaton_trim(struct automaton *automaton)
{
    int32_t *distances = measure_distances(automaton);
    struct automaton trimmed = {0};
    for (int32_t state = 0; state < (int32_t)automaton->state_count; state++) {
        automaton_add_state(&trimmed, automaton->states[state].accepting);
        struct edges edges = automaton_edges(automaton, state);
        for (size_t i = 0; i < edges.count; i++)
            if (distances[edges.items[i].target] != AUTOMATON_TOO_FAR)
                automaton_add_edge(&trimmed, edges.items[i].first, edges.items[i].last, edges.items[i].target);
    }
    automaton_free(automaton);
    *automaton = trimmed;
    return distances;
}

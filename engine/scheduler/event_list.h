/* Events on their way to the caller. A zeroed list is empty. One thread at a time. */
#pragma once

#include "engine/engine.h"

struct event_list {
    struct engine_event *items; /* they own what they point to */
    size_t count, capacity;
};

/* Copies the event's log-probabilities and error too. */
void event_list_add(struct event_list *list, const struct engine_event *event);
/* Appends all of `from`, and leaves it empty. */
void event_list_move(struct event_list *to, struct event_list *from);
void event_list_clear(struct event_list *list);
void event_list_free(struct event_list *list);

#include "engine/scheduler/event_list.h"

#include <stdlib.h>

#include "engine/base/memory.h"

void event_list_add(struct event_list *list, const struct engine_event *event)
{
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    struct engine_event *copy = &list->items[list->count++];
    *copy = *event;
    if (event->logprobs)
        copy->logprobs = memory_copy(event->logprobs, 1, sizeof *event->logprobs);
    if (event->error)
        copy->error = memory_copy(event->error, 1, sizeof *event->error);
}

void event_list_move(struct event_list *to, struct event_list *from)
{
    to->items = memory_grow(to->items, &to->capacity, to->count + from->count, sizeof *to->items);
    for (size_t i = 0; i < from->count; i++)
        to->items[to->count++] = from->items[i];
    from->count = 0;
}

void event_list_clear(struct event_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free((void *)list->items[i].logprobs);
        free((void *)list->items[i].error);
    }
    list->count = 0;
}

void event_list_free(struct event_list *list)
{
    event_list_clear(list);
    free(list->items);
}

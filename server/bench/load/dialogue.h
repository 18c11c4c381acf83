/* One simulated user's conversation, and the request for each of its turns. The main thread. */
#pragma once

#include "server/bench/load/words.h"

/* What every dialogue of a run is made from. */
struct dialogue_source {
    const struct load_options *options;
    const struct target *target;
    struct words words;
};

struct dialogue {
    const struct dialogue_source *source;
    uint64_t seed;
    int turns;       /* asked so far */
    cJSON *messages; /* a completion's prompt is their contents, joined */
};

/* Dialogues with different numbers have nothing in common but the shared prefix. */
struct dialogue dialogue_begin(const struct dialogue_source *source, int number);
/* Adds the user's next message. Returns the request's body, which must be deleted before the dialogue changes. */
cJSON *dialogue_ask(struct dialogue *dialogue);
void dialogue_hear(struct dialogue *dialogue, const char *answer);
void dialogue_end(struct dialogue *dialogue);

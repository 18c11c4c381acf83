/* Finds the text tokens that a machine's state allows. One thread at a time. */
#pragma once

#include "engine/grammar/machine.h"
#include "engine/grammar/vocabulary.h"

enum { MASK_CACHE_ENTRIES = 12 };

/* A zeroed one is empty. It serves one machine, and must be freed when that is compacted. */
struct mask_cache {
    struct intern outlooks;
    struct kept_set {
        uint64_t *tokens;
        const void *source; /* with `id`: a trie and a state, or the cache and an alphabet */
        int32_t id;
        uint64_t last_use;
    } sets[MASK_CACHE_ENTRIES];
    uint64_t uses;
};

/* Overwrites both sets of tokens. The result is incomplete if the machine is exhausted. */
void mask_find(struct mask_cache *cache, struct machine *machine, machine_state state, uint64_t *allowed,
               uint64_t *scratch);
void mask_cache_free(struct mask_cache *cache);

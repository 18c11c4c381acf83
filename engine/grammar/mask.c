/* The general way is to walk a trie of tokens through the machine, and to keep the result of a long walk.
 *
 * Inside a string that would visit most of the vocabulary. But there the machine usually allows every text over one
 * alphabet up to one length, and nothing else, and then the plain tokens follow from the vocabulary's sets. */
#include "engine/grammar/mask.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

enum {
    LONG_WALK = 1500,    /* nodes */
    SMALL_ALPHABET = 20, /* characters; a walk over so few is short */
    MAX_LEVEL_STATES = 128,
    ALPHABET_WORDS = ASCII_CHARACTERS / 32,
    NOT_UNIFORM = -1,
};

/* What one plain character can do to a state. */
struct outlook {
    int32_t alphabet; /* the id of the set of those allowed, or NOT_UNIFORM if it has only some of the wide ones */
    int32_t characters;
    const int32_t *successors;
    size_t count;
};

static void add_character(uint32_t *alphabet, int character)
{
    alphabet[character / 32] |= 1U << (character % 32);
}

/* Adds where the rest of a row's characters lead, and returns whether all of them are allowed. */
static bool follow_row(struct machine *machine, machine_state state, const struct plain_row *row, int at,
                       struct words *successors)
{
    if (state == MACHINE_DEAD)
        return false;
    if (at == row->length) {
        if (!words_contain(successors, state))
            words_push(successors, state);
        return true;
    }
    bool all = true;
    machine_state previous = MACHINE_UNKNOWN;
    for (int byte = row->bytes[at].first; byte <= row->bytes[at].last; byte++) {
        machine_state next = machine_next(machine, state, (uint8_t)byte);
        if (next != previous)
            all &= follow_row(machine, next, row, at + 1, successors);
        previous = next;
    }
    return all;
}

static int32_t survey(struct mask_cache *cache, struct machine *machine, machine_state state)
{
    uint32_t alphabet[ALPHABET_WORDS] = {0};
    struct words wide = {0}, ascii = {0};
    int32_t characters = 0;
    bool all_wide = true;
    for (const struct plain_row *row = plain_rows; row < plain_rows + plain_row_count; row++) {
        if (row->length > 1) {
            all_wide &= follow_row(machine, state, row, 0, &wide);
            continue;
        }
        follow_row(machine, state, row, 0, &ascii);
        for (int byte = row->bytes[0].first; byte <= row->bytes[0].last; byte++) {
            if (machine_next(machine, state, (uint8_t)byte) != MACHINE_DEAD) {
                add_character(alphabet, byte);
                characters++;
            }
        }
    }
    if (wide.count) {
        add_character(alphabet, WIDE_CHARACTERS);
        characters += ASCII_CHARACTERS;
    }
    int32_t name = intern_add(&cache->outlooks, (const int32_t *)alphabet, ALPHABET_WORDS);
    struct words outlook = {0};
    words_extend(&outlook, WORDS(wide.count && !all_wide ? NOT_UNIFORM : name, characters));
    words_extend(&outlook, ascii.items, ascii.count);
    words_extend(&outlook, wide.items, wide.count);
    int32_t id = intern_add(&cache->outlooks, outlook.items, outlook.count);
    free(outlook.items);
    free(ascii.items);
    free(wide.items);
    return id;
}

static struct outlook outlook_of(struct mask_cache *cache, struct machine *machine, machine_state state)
{
    int32_t id = machine->states.entries[state].memo;
    if (id == INTERN_NO_MEMO) {
        id = survey(cache, machine, state);
        if (!machine->exhausted)
            machine->states.entries[state].memo = id;
    }
    struct intern_entry entry = cache->outlooks.entries[id];
    return (struct outlook){entry.words[0], entry.words[1], entry.words + 2, entry.count - 2};
}

/* The length up to which the state allows exactly the plain texts over its alphabet, if it allows no longer one. */
static int uniform_length(struct mask_cache *cache, struct machine *machine, machine_state state, int32_t alphabet)
{
    struct words level = {0}, next = {0};
    words_push(&level, state);
    int length = 0;
    for (; length < PLAIN_MAX_CHARACTERS; length++) {
        size_t alike = 0;
        next.count = 0;
        for (size_t i = 0; i < level.count; i++) {
            struct outlook outlook = outlook_of(cache, machine, (machine_state)level.items[i]);
            alike += outlook.alphabet == alphabet;
            words_extend(&next, outlook.successors, outlook.count);
        }
        words_sort(&next);
        if (!next.count)
            break;
        if (alike < level.count || next.count > MAX_LEVEL_STATES) {
            length = NOT_UNIFORM;
            break;
        }
        struct words spare = level;
        level = next;
        next = spare;
    }
    free(level.items);
    free(next.items);
    return length;
}

static const uint64_t *recall(struct mask_cache *cache, const void *source, int32_t id)
{
    for (struct kept_set *set = cache->sets; set < cache->sets + MASK_CACHE_ENTRIES; set++) {
        if (set->source == source && set->id == id) {
            set->last_use = ++cache->uses;
            return set->tokens;
        }
    }
    return NULL;
}

static void keep(struct mask_cache *cache, const void *source, int32_t id, const uint64_t *tokens, size_t words)
{
    struct kept_set *oldest = cache->sets;
    for (struct kept_set *set = cache->sets; set < cache->sets + MASK_CACHE_ENTRIES; set++)
        if (set->last_use < oldest->last_use)
            oldest = set;
    free(oldest->tokens);
    *oldest = (struct kept_set){memory_copy(tokens, words, sizeof *tokens), source, id, ++cache->uses};
}

/* The plain tokens that hold a character outside the alphabet. */
static const uint64_t *tokens_outside(struct mask_cache *cache, const struct grammar_vocabulary *vocabulary,
                                      int32_t alphabet, uint64_t *restrict scratch)
{
    const uint64_t *known = recall(cache, cache, alphabet);
    if (known)
        return known;
    const uint32_t *members = (const uint32_t *)cache->outlooks.entries[alphabet].words;
    size_t words = vocabulary->words;
    memset(scratch, 0, words * sizeof *scratch);
    for (int character = 0; character < ASCII_CHARACTERS; character++) {
        const uint64_t *containing = vocabulary->containing[character];
        if (!containing || members[character / 32] >> (character % 32) & 1)
            continue;
#pragma omp simd
        for (size_t i = 0; i < words; i++)
            scratch[i] |= containing[i];
    }
    keep(cache, cache, alphabet, scratch, words);
    return scratch;
}

static const uint64_t *walk(struct mask_cache *cache, struct machine *machine, const struct trie *trie,
                            machine_state state, uint64_t *restrict scratch)
{
    const uint64_t *known = recall(cache, trie, state);
    if (known)
        return known;
    size_t words = machine->grammar->vocabulary->words, visited = 0;
    memset(scratch, 0, words * sizeof *scratch);
    machine_state path[TOKEN_MAX_BYTES + 1];
    path[0] = state;
    const struct trie_node *nodes = trie->nodes;
    for (size_t at = 0, count = trie->count; at < count; visited++) {
        struct trie_node node = nodes[at];
        machine_state next = machine_next(machine, path[node.depth], node.byte);
        if (next == MACHINE_DEAD) {
            at = node.end;
            continue;
        }
        path[node.depth + 1] = next;
        token_set_add(scratch, node.token);
        at++;
    }
    if (visited > LONG_WALK && !machine->exhausted)
        keep(cache, trie, state, scratch, words);
    return scratch;
}

static void find_plain(struct mask_cache *cache, struct machine *machine, machine_state state, uint64_t *allowed,
                       uint64_t *scratch)
{
    const struct grammar_vocabulary *vocabulary = machine->grammar->vocabulary;
    size_t words = vocabulary->words;
    struct outlook outlook = outlook_of(cache, machine, state);
    bool worthwhile = outlook.alphabet != NOT_UNIFORM && outlook.characters > SMALL_ALPHABET;
    int length = worthwhile ? uniform_length(cache, machine, state, outlook.alphabet) : NOT_UNIFORM;
    if (length == NOT_UNIFORM) {
        memcpy(allowed, walk(cache, machine, &vocabulary->plain, state, scratch), words * sizeof *allowed);
        return;
    }
    const uint64_t *short_enough = vocabulary->up_to[length];
    const uint64_t *outside = tokens_outside(cache, vocabulary, outlook.alphabet, scratch);
#pragma omp simd
    for (size_t i = 0; i < words; i++)
        allowed[i] = short_enough[i] & ~outside[i];
}

void mask_find(struct mask_cache *cache, struct machine *machine, machine_state state, uint64_t *allowed,
               uint64_t *scratch)
{
    const struct grammar_vocabulary *vocabulary = machine->grammar->vocabulary;
    size_t words = vocabulary->words;
    find_plain(cache, machine, machine_horizon(machine, state, vocabulary->plain.longest), allowed, scratch);
    const uint64_t *other =
        walk(cache, machine, &vocabulary->other, machine_horizon(machine, state, vocabulary->other.longest), scratch);
#pragma omp simd
    for (size_t i = 0; i < words; i++)
        allowed[i] |= other[i];
    allowed[words - 1] &= ~((uint64_t)1 << (vocabulary->size % 64));
}

void mask_cache_free(struct mask_cache *cache)
{
    intern_free(&cache->outlooks);
    for (int i = 0; i < MASK_CACHE_ENTRIES; i++)
        free(cache->sets[i].tokens);
    *cache = (struct mask_cache){0};
}

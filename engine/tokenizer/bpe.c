/* A word is a linked list of symbols, and a tournament tree over its positions finds the next merge: the lowest rank,
 * then the leftmost. A long word is merged in windows that fit the processor's cache. */
#include "engine/tokenizer/bpe.h"

#include <stdlib.h>

#include "engine/base/memory.h"

enum { NO_RANK = 0, POSITION_BITS = 32, WINDOW_BYTES = 4096, MARGIN_BYTES = 384 };

/* A node of the tree holds rank << POSITION_BITS | position, or this. */
#define NO_CANDIDATE UINT64_MAX

struct bpe_merge {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; NO_RANK marks an empty slot */
};

struct bpe_symbol {
    int32_t id, previous, next;
    int32_t merged; /* what it makes with the next symbol, if the two can merge */
};

/* The pair's slot, or the empty one where it would go. */
static struct bpe_merge *find_merge(const struct bpe *bpe, int32_t left, int32_t right)
{
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    for (size_t slot = ((left * golden_ratio + right) * golden_ratio) >> 32;; slot++) {
        struct bpe_merge *merge = &bpe->merges[slot & bpe->slot_mask];
        if (merge->rank == NO_RANK || (merge->left == left && merge->right == right))
            return merge;
    }
}

void bpe_reserve(struct bpe *bpe, size_t merge_count)
{
    size_t slots = 1;
    while (slots <= 2 * merge_count)
        slots *= 2;
    bpe->merges = memory_new(slots, sizeof *bpe->merges);
    bpe->slot_mask = slots - 1;
}

void bpe_add_merge(struct bpe *bpe, int32_t left, int32_t right, int32_t merged)
{
    *find_merge(bpe, left, right) = (struct bpe_merge){left, right, merged, ++bpe->merge_count};
}

void bpe_free(struct bpe *bpe)
{
    free(bpe->merges);
}

/* The root is node 1, and the leaves are the nodes from `length` on. */
static void set_candidate(struct bpe_workspace *workspace, int32_t position, uint64_t candidate)
{
    uint64_t *tree = workspace->tree;
    for (size_t node = workspace->length + (size_t)position; node && tree[node] != candidate; node /= 2) {
        tree[node] = candidate;
        candidate = tree[node ^ 1] < candidate ? tree[node ^ 1] : candidate;
    }
}

/* Enters the merge of a symbol with its next, if there is one. */
static void offer_merge(const struct bpe *bpe, struct bpe_workspace *workspace, int32_t position)
{
    struct bpe_symbol *symbol = &workspace->symbols[position];
    const struct bpe_merge *merge = find_merge(bpe, symbol->id, workspace->symbols[symbol->next].id);
    uint64_t candidate = (uint64_t)merge->rank << POSITION_BITS | (uint32_t)position;
    symbol->merged = merge->merged;
    set_candidate(workspace, position, merge->rank == NO_RANK ? NO_CANDIDATE : candidate);
}

static void apply_merge(const struct bpe *bpe, struct bpe_workspace *workspace, int32_t position)
{
    struct bpe_symbol *symbol = &workspace->symbols[position];
    set_candidate(workspace, symbol->next, NO_CANDIDATE);
    symbol->id = symbol->merged;
    symbol->next = workspace->symbols[symbol->next].next;
    workspace->symbols[symbol->next].previous = position;

    if (position)
        offer_merge(bpe, workspace, symbol->previous);
    offer_merge(bpe, workspace, position);
}

/* One symbol a byte, then one that merges with nothing. */
static void start_word(const struct bpe *bpe, struct bpe_workspace *workspace, const char *word, int32_t length)
{
    size_t nodes = 2 * (size_t)length;
    workspace->length = (size_t)length;
    workspace->tree = memory_grow(workspace->tree, &workspace->tree_capacity, nodes, sizeof *workspace->tree);
    for (size_t node = 0; node < nodes; node++)
        workspace->tree[node] = NO_CANDIDATE;

    workspace->symbols =
        memory_grow(workspace->symbols, &workspace->symbol_capacity, workspace->length + 1, sizeof *workspace->symbols);
    for (int32_t i = 0; i < length; i++)
        workspace->symbols[i] =
            (struct bpe_symbol){.id = bpe->byte_ids[(uint8_t)word[i]], .previous = i - 1, .next = i + 1};
    workspace->symbols[length] = (struct bpe_symbol){.id = -1};
    for (int32_t i = 0; i + 1 < length; i++)
        offer_merge(bpe, workspace, i);
}

static void merge_all(const struct bpe *bpe, struct bpe_workspace *workspace, const char *word, int32_t length)
{
    start_word(bpe, workspace, word, length);
    while (workspace->tree[1] != NO_CANDIDATE)
        apply_merge(bpe, workspace, (int32_t)(workspace->tree[1] & UINT32_MAX));
}

/* Appends the tokens that start before `end`, and returns where the last of them does. */
static int32_t take_tokens(const struct bpe_workspace *workspace, int32_t end, struct token_list *tokens)
{
    int32_t last = 0;
    for (int32_t at = 0; at < end; at = workspace->symbols[at].next) {
        token_list_append(tokens, workspace->symbols[at].id);
        last = at;
    }
    return last;
}

/* Each window starts with the last token that was taken from the one before. If it arrives at that token again, the two
 * join exactly: a merge across the joint would have been made within the window too. If not, this gives false. */
static bool encode_in_windows(const struct bpe *bpe, struct bpe_workspace *workspace, const char *word, int32_t length,
                              struct token_list *tokens)
{
    for (int32_t start = 0;;) {
        bool is_last = length - start <= WINDOW_BYTES;
        merge_all(bpe, workspace, word + start, is_last ? length - start : WINDOW_BYTES);
        if (start && workspace->symbols[0].id != tokens->ids[--tokens->count])
            return false;
        int32_t advance = take_tokens(workspace, is_last ? length - start : WINDOW_BYTES - MARGIN_BYTES, tokens);
        if (is_last || !advance)
            return is_last;
        start += advance;
    }
}

void bpe_encode(const struct bpe *bpe, struct bpe_workspace *workspace, const char *word, int32_t length,
                struct token_list *tokens)
{
    size_t before = tokens->count;
    if (encode_in_windows(bpe, workspace, word, length, tokens))
        return;
    tokens->count = before;
    merge_all(bpe, workspace, word, length);
    take_tokens(workspace, length, tokens);
}

void bpe_workspace_free(struct bpe_workspace *workspace)
{
    free(workspace->symbols);
    free(workspace->tree);
}

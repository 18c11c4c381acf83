/* Byte-pair merging within one word. The table is read-only once filled; each thread brings its own workspace. */
#pragma once

#include "engine/tokenizer/tokenizer.h"

enum { BPE_BYTE_VALUES = 256 };

struct bpe {
    int32_t byte_ids[BPE_BYTE_VALUES];
    struct bpe_merge *merges; /* a hash table by pair */
    size_t slot_mask;
    uint32_t merge_count;
};

/* Memory that is reused from word to word. A zeroed one is ready. */
struct bpe_workspace {
    struct bpe_symbol *symbols;
    uint64_t *tree;
    size_t length, symbol_capacity, tree_capacity;
};

void bpe_reserve(struct bpe *bpe, size_t merge_count);
/* Merges added earlier are applied first. */
void bpe_add_merge(struct bpe *bpe, int32_t left, int32_t right, int32_t merged);
void bpe_free(struct bpe *bpe);

/* Appends the tokens of a word that is not empty, in O(length log length). */
void bpe_encode(const struct bpe *bpe, struct bpe_workspace *workspace, const char *word, int32_t length,
                struct token_list *tokens);
void bpe_workspace_free(struct bpe_workspace *workspace);

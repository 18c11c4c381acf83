/* A radix tree of token sequences, with a root for each salt. It knows tokens and no memory. The engine thread only.
 *
 * A node stands for the prefix that ends with it. It exists exactly while someone holds it or prefixes part there, and
 * a held node keeps its address and its prefix whatever happens around it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct prefix_node {
    struct prefix_node *parent; /* NULL at a root */
    int position;               /* the length of its prefix */
    int holds;
    int32_t *tokens;               /* [position - parent->position] */
    char *salt;                    /* of a root */
    struct prefix_node **children; /* by their first token */
    size_t child_count, child_capacity;

    /* The cache's. Whoever sets one of the first two holds the node. */
    struct snapshot *snapshot;
    int marks;                  /* requests that want a snapshot here */
    struct cache_lease *leader; /* a sequence with this node on its path; a node put above inherits it */
};

/* A zeroed one is empty, and an empty one has nothing to free. */
struct prefix_tree {
    void *roots; /* a tsearch() tree */
    size_t nodes;
};

/* These two return a node that the caller now holds. `tokens` is a whole prefix, which starts with that of `from`. */
struct prefix_node *prefix_tree_root(struct prefix_tree *tree, const char *salt);
struct prefix_node *prefix_tree_extend(struct prefix_tree *tree, struct prefix_node *from, const int32_t *tokens,
                                       int length);
void prefix_tree_release(struct prefix_tree *tree, struct prefix_node *node);

/* How many of the tokens the tree has. */
int prefix_tree_match(const struct prefix_node *root, const int32_t *tokens, int length);

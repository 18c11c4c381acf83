#include "engine/cache/prefix_tree.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/memory.h"

static int edge_length(const struct prefix_node *node)
{
    return node->position - node->parent->position;
}

/* Where the child that starts with `token` is, or would go. */
static size_t child_index(const struct prefix_node *node, int32_t token)
{
    size_t low = 0, high = node->child_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (node->children[middle]->tokens[0] < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct prefix_node *find_child(const struct prefix_node *node, int32_t token)
{
    size_t index = child_index(node, token);
    return index < node->child_count && node->children[index]->tokens[0] == token ? node->children[index] : NULL;
}

static void attach(struct prefix_node *parent, struct prefix_node *child)
{
    size_t index = child_index(parent, child->tokens[0]), size = sizeof(struct prefix_node *);
    parent->children = memory_grow(parent->children, &parent->child_capacity, parent->child_count + 1, size);
    memmove(parent->children + index + 1, parent->children + index, (parent->child_count++ - index) * size);
    parent->children[index] = child;
    child->parent = parent;
}

static void detach(struct prefix_node *child)
{
    struct prefix_node *parent = child->parent;
    size_t index = child_index(parent, child->tokens[0]), size = sizeof(struct prefix_node *);
    memmove(parent->children + index, parent->children + index + 1, (--parent->child_count - index) * size);
}

/* Both start with the same token. */
static void replace(struct prefix_node *child, struct prefix_node *successor)
{
    successor->parent = child->parent;
    child->parent->children[child_index(child->parent, child->tokens[0])] = successor;
}

static struct prefix_node *node_new(struct prefix_tree *tree, int position, const int32_t *edge, int length)
{
    struct prefix_node *node = memory_new(1, sizeof *node);
    node->position = position;
    node->tokens = memory_copy(edge, length, sizeof *edge);
    tree->nodes++;
    return node;
}

static void node_free(struct prefix_tree *tree, struct prefix_node *node)
{
    tree->nodes--;
    free(node->tokens);
    free(node->salt);
    free(node->children);
    free(node);
}

static int compare_salts(const void *left, const void *right)
{
    return strcmp(((const struct prefix_node *)left)->salt, ((const struct prefix_node *)right)->salt);
}

struct prefix_node *prefix_tree_root(struct prefix_tree *tree, const char *salt)
{
    struct prefix_node *root = node_new(tree, 0, NULL, 0);
    root->salt = string_copy(salt);
    struct prefix_node **listed = tsearch(root, &tree->roots, compare_salts);
    if (!listed)
        memory_exhausted();
    if (*listed != root)
        node_free(tree, root);
    (*listed)->holds++;
    return *listed;
}

/* The position at which the node's edge and the tokens part, or one of them ends. */
static int follow_edge(const struct prefix_node *node, const int32_t *tokens, int length)
{
    int start = node->parent->position, end = MIN(node->position, length);
    if (memcmp(node->tokens, tokens + start, (end - start) * sizeof *tokens) == 0)
        return end;
    int position = start;
    while (node->tokens[position - start] == tokens[position])
        position++;
    return position;
}

/* Returns a new node at `position`, above `lower`. */
static struct prefix_node *split(struct prefix_tree *tree, struct prefix_node *lower, int position)
{
    int upper_length = position - lower->parent->position;
    struct prefix_node *upper = node_new(tree, position, lower->tokens, upper_length);
    upper->leader = lower->leader;
    replace(lower, upper);

    int32_t *whole = lower->tokens;
    lower->tokens = memory_copy(whole + upper_length, lower->position - position, sizeof *whole);
    free(whole);
    attach(upper, lower);
    return upper;
}

/* The next node on the way to the tokens' end, made if need be. */
static struct prefix_node *descend(struct prefix_tree *tree, struct prefix_node *node, const int32_t *tokens,
                                   int length)
{
    struct prefix_node *child = find_child(node, tokens[node->position]);
    if (!child) {
        child = node_new(tree, length, tokens + node->position, length - node->position);
        attach(node, child);
        return child;
    }
    int reached = follow_edge(child, tokens, length);
    return reached < child->position ? split(tree, child, reached) : child;
}

struct prefix_node *prefix_tree_extend(struct prefix_tree *tree, struct prefix_node *from, const int32_t *tokens,
                                       int length)
{
    struct prefix_node *node = from;
    while (node->position < length)
        node = descend(tree, node, tokens, length);
    node->holds++;
    return node;
}

int prefix_tree_match(const struct prefix_node *root, const int32_t *tokens, int length)
{
    const struct prefix_node *node = root;
    int reached = 0;
    while (reached == node->position && reached < length && (node = find_child(node, tokens[reached])))
        reached = follow_edge(node, tokens, length);
    return reached;
}

/* The child is the one that stays, since someone may hold it. */
static void merge_into_child(struct prefix_tree *tree, struct prefix_node *node)
{
    struct prefix_node *child = node->children[0];
    int upper = edge_length(node), lower = edge_length(child);
    replace(node, child);

    int32_t *tokens = memory_resize(node->tokens, upper + lower, sizeof *tokens);
    memcpy(tokens + upper, child->tokens, lower * sizeof *tokens);
    node->tokens = child->tokens;
    child->tokens = tokens;
    node_free(tree, node);
}

void prefix_tree_release(struct prefix_tree *tree, struct prefix_node *node)
{
    node->holds--;
    while (node && !node->holds && !node->child_count) {
        struct prefix_node *parent = node->parent;
        if (parent)
            detach(node);
        else
            tdelete(node, &tree->roots, compare_salts);
        node_free(tree, node);
        node = parent;
    }
    if (node && node->parent && !node->holds && node->child_count == 1)
        merge_into_child(tree, node);
}

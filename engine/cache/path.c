#include "engine/cache/path.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"

/* The grid's snapshots add at most one block to every so many KV pages. */
enum { GRID_PAGES_PER_BLOCK = 4 };

static int grid_spacing(const struct shelf *shelf)
{
    int spacing = PAGE_TOKENS;
    while (spacing < shelf->own_pages * GRID_PAGES_PER_BLOCK * PAGE_TOKENS)
        spacing *= 2;
    return spacing;
}

static void move_tip(struct cache_path *path, struct shelf *shelf, const int32_t *tokens, int length)
{
    struct prefix_node *old = path->tip;
    path->tip = prefix_tree_extend(shelf->tree, old, tokens, length);
    prefix_tree_release(shelf->tree, old);
}

static void mark_tip(struct cache_path *path)
{
    path->marks = memory_grow(path->marks, &path->mark_capacity, path->mark_count + 1, sizeof(struct prefix_node *));
    path->marks[path->mark_count++] = path->tip;
    path->tip->holds++;
    path->tip->marks++;
}

static void advance_over_grid(struct cache_path *path, struct shelf *shelf, const int32_t *tokens, int length)
{
    int spacing = grid_spacing(shelf);
    for (int position = roundup(path->tip->position + 1, spacing); position < length; position += spacing) {
        move_tip(path, shelf, tokens, position);
        mark_tip(path);
    }
    move_tip(path, shelf, tokens, length);
}

/* A boundary's snapshot stays fresh for as long as prompts name it, though they hit deeper ones. */
static void mark_boundary(struct cache_path *path, struct shelf *shelf)
{
    mark_tip(path);
    struct snapshot *snapshot = path_nearest_snapshot(path->tip, INT_MAX);
    if (snapshot)
        shelf_touch(shelf, snapshot);
}

int path_open(struct cache_path *path, struct shelf *shelf, const struct cache_prompt *prompt)
{
    int length = prompt->length - 1;
    *path = (struct cache_path){.tip = prefix_tree_root(shelf->tree, prompt->salt)};
    int matched = prefix_tree_match(path->tip, prompt->tokens, length);

    for (int i = 0; i < prompt->boundary_count; i++) {
        advance_over_grid(path, shelf, prompt->tokens, MIN(prompt->boundaries[i], length));
        mark_boundary(path, shelf);
    }
    /* For the same prompt again. A boundary close before serves that too. */
    bool near_boundary = prompt->boundary_count && length - path->tip->position < LEAST_SHARED_GAIN;
    advance_over_grid(path, shelf, prompt->tokens, length);
    if (!near_boundary)
        mark_tip(path);
    return matched;
}

void path_close(struct cache_path *path, struct shelf *shelf)
{
    if (path->tip)
        prefix_tree_release(shelf->tree, path->tip);
    while (path->mark_count) {
        struct prefix_node *node = path->marks[--path->mark_count];
        node->marks--;
        prefix_tree_release(shelf->tree, node);
    }
    free(path->marks);
    *path = (struct cache_path){0};
}

struct prefix_node *path_reach(struct cache_path *path, struct shelf *shelf, const int32_t *tokens, int length)
{
    if (length > path->tip->position)
        move_tip(path, shelf, tokens, length);
    struct prefix_node *above = path->tip;
    while (above->position > length)
        above = above->parent;
    return prefix_tree_extend(shelf->tree, above, tokens, length);
}

struct snapshot *path_nearest_snapshot(const struct prefix_node *node, int limit)
{
    while (node && (!node->snapshot || node->position > limit))
        node = node->parent;
    return node ? node->snapshot : NULL;
}

bool path_wants_snapshot(const struct prefix_node *node)
{
    if (node->snapshot || (!node->marks && node->child_count < 2))
        return false;
    return shelf_gain(node) >= (node->marks ? LEAST_GAIN : LEAST_SHARED_GAIN);
}

#include "engine/grammar/schema/alternatives.h"

#include <stdlib.h>

#include "engine/grammar/schema/admit.h"
#include "engine/grammar/schema/members.h"

unsigned alternative_types(const struct limits *limits)
{
    bool untyped = limits->types == GRAMMAR_ANY_TYPE && limits->constants == ABSENT;
    return untyped && limits->implied ? limits->implied : limits->types;
}

/* Keeps those of the constants for which the alternative's verdict is `wanted`. */
static struct words sift(struct document *document, list_id constants, list_id alternative,
                         enum pattern_reading reading, bool wanted)
{
    struct intern_entry ids = document_words(document, constants);
    struct words kept = {0};
    for (size_t i = 0; i < ids.count && !document->work->failed; i++)
        if (admit_in_alternative(document, alternative, document->constant_values[ids.words[i]], reading) == wanted)
            words_push(&kept, ids.words[i]);
    return kept;
}

struct words alternative_constants(struct document *document, list_id alternative, const struct limits *limits)
{
    return sift(document, limits->constants, alternative, PATTERN_SURELY, true);
}

static bool rejects_all(struct document *document, list_id alternative, list_id constants)
{
    if (constants == ABSENT)
        return false;
    struct words admitted = sift(document, constants, alternative, PATTERN_MAYBE, true);
    free(admitted.items);
    return !admitted.count;
}

/* Whether types and constants alone show that the two lists admit no value in common. */
static bool are_apart(struct document *document, list_id a, list_id b)
{
    struct intern_entry left = document_words(document, alternatives_around(document, a));
    struct intern_entry right = document_words(document, alternatives_around(document, b));
    for (size_t i = 0; i < left.count; i++) {
        struct limits ours = document_limits(document, left.words[i]);
        for (size_t j = 0; j < right.count; j++) {
            struct limits theirs = document_limits(document, right.words[j]);
            if (ours.types & theirs.types && !rejects_all(document, right.words[j], ours.constants) &&
                !rejects_all(document, left.words[i], theirs.constants))
                return false;
        }
    }
    return true;
}

static schema_id add_narrowing(struct document *document, struct words *nodes)
{
    schema_id id = document_add_node(document, ABSENT, NULL);
    document->nodes[id]->constrains = true;
    words_push(nodes, id);
    return id;
}

/* By a member whose values differ, which becomes required, or else by leaving out one that the rival requires. */
static bool separate_objects(struct document *document, struct words *nodes, list_id ours, list_id rival)
{
    name_id tag = ABSENT, telltale = ABSENT;
    for (int side = 0; side < 2; side++) {
        struct intern_entry names = document_words(document, members_names(document, side ? rival : ours));
        for (size_t i = 0; i < names.count && !document->work->failed; i++) {
            name_id name = names.words[i];
            bool we_require = members_require(document, ours, name), they_do = members_require(document, rival, name);
            bool apart = are_apart(document, members_value(document, ours, name, PATTERN_MAYBE),
                                   members_value(document, rival, name, PATTERN_MAYBE));
            if (apart && (we_require || they_do))
                return true;
            if (apart && tag == ABSENT && members_declare(document, ours, name) &&
                members_declare(document, rival, name))
                tag = name;
            if (they_do && !we_require && (telltale == ABSENT || !members_declare(document, ours, name)))
                telltale = name;
        }
    }
    if (tag != ABSENT)
        document_require(document, add_narrowing(document, nodes), tag);
    else if (telltale != ABSENT)
        document_declare(document, add_narrowing(document, nodes), telltale, SCHEMA_FALSE);
    return tag != ABSENT || telltale != ABSENT;
}

/* Narrows an alternative until the rival admits none of its values. */
static bool separate(struct document *document, struct words *nodes, list_id rival)
{
    list_id ours = document_list(document, nodes);
    struct limits limits = document_limits(document, ours), theirs = document_limits(document, rival);
    unsigned shared = alternative_types(&limits) & theirs.types;
    if (!shared || rejects_all(document, rival, limits.constants) || rejects_all(document, ours, theirs.constants))
        return true;
    if (limits.constants == ABSENT)
        return shared == GRAMMAR_OBJECT && separate_objects(document, nodes, ours, rival);
    struct words kept = sift(document, limits.constants, rival, PATTERN_MAYBE, false);
    schema_id narrowing = add_narrowing(document, nodes);
    document->nodes[narrowing]->limits.constants = document_list(document, &kept);
    free(kept.items);
    return true;
}

static bool has_node(struct document *document, const struct words *nodes, schema_id id)
{
    work_spend(document->work, 1 + nodes->count / 8);
    return words_contain(nodes, id);
}

/* Returns false if the alternative has taken two of the branches, and so has no value. */
static bool exclude_other_branches(struct document *document, struct words *nodes, const struct words *reached,
                                   schema_id group)
{
    const struct words *branches = &document->nodes[group]->branches;
    size_t taken = 0;
    for (size_t i = 0; i < branches->count && !document->work->failed; i++) {
        if (has_node(document, reached, branches->items[i])) {
            taken++;
            continue;
        }
        list_id branch = intern_add(&document->lists, &branches->items[i], 1);
        struct intern_entry rivals = document_words(document, alternatives_around(document, branch));
        for (size_t j = 0; j < rivals.count && !document->work->failed; j++)
            if (!separate(document, nodes, rivals.words[j]))
                (void)work_fail(document->work,
                                "a value could match branch %zu and another; tell them apart by type, by a const or "
                                "by a required property, or use \"anyOf\"",
                                i);
    }
    document_blame(document, group, "oneOf");
    return taken == 1;
}

static void add_alternative(struct document *document, const struct words *reached, bool exact, struct words *found)
{
    struct words nodes = {0};
    for (size_t i = 0; i < reached->count; i++)
        if (document->nodes[reached->items[i]]->constrains)
            words_push(&nodes, reached->items[i]);
    bool possible = true;
    for (size_t i = 0; i < reached->count && exact && possible; i++)
        if (document->nodes[reached->items[i]]->exclusive)
            possible = exclude_other_branches(document, &nodes, reached, reached->items[i]);
    if (possible)
        words_push(found, document_list(document, &nodes));
    free(nodes.items);
}

/* Adds a node and all that must hold with it. A base comes before the schema that extends it. Returns their types. */
static unsigned reach(struct document *document, struct words *reached, schema_id id)
{
    const struct schema *node = document->nodes[id];
    unsigned types = node->limits.types;
    if (document->work->failed || has_node(document, reached, id))
        return types;
    for (size_t i = 0; i < node->all.count; i++)
        types &= reach(document, reached, node->all.items[i]);
    words_push(reached, id);
    return types;
}

/* The nodes reached so far, of which those before `decided` have had a branch chosen. */
struct draft {
    list_id reached;
    int32_t decided, types;
};

static void add_draft(struct document *document, struct words *drafts, const struct words *reached, size_t decided,
                      unsigned types)
{
    if (types)
        words_extend(drafts, WORDS(document_list(document, reached), (int32_t)decided, (int32_t)types));
}

static list_id expand(struct document *document, list_id list, bool exact)
{
    struct words reached = {0}, drafts = {0}, found = {0};
    unsigned types = GRAMMAR_ANY_TYPE;
    for (size_t i = 0; document_node(document, list, i); i++)
        types &= reach(document, &reached, document_words(document, list).words[i]);
    add_draft(document, &drafts, &reached, 0, types);
    for (size_t at = 0; at < drafts.count && !document->work->failed; at += sizeof(struct draft) / sizeof(int32_t)) {
        struct draft draft = *(const struct draft *)(drafts.items + at);
        struct intern_entry nodes = document_words(document, draft.reached);
        reached.count = 0;
        words_extend(&reached, nodes.words, nodes.count);
        size_t next = (size_t)draft.decided;
        while (next < nodes.count && !document->nodes[nodes.words[next]]->branches.count)
            next++;
        if (next == nodes.count) {
            add_alternative(document, &reached, exact, &found);
            continue;
        }
        const struct words *branches = &document->nodes[nodes.words[next]]->branches;
        for (size_t i = 0; i < branches->count && !document->work->failed; i++) {
            reached.count = nodes.count;
            types = (unsigned)draft.types & reach(document, &reached, branches->items[i]);
            add_draft(document, &drafts, &reached, next + 1, types);
        }
    }
    list_id alternatives = document_list(document, &found);
    free(reached.items);
    free(drafts.items);
    free(found.items);
    return alternatives;
}

static list_id expand_once(struct document *document, list_id list, bool exact)
{
    int32_t entry = intern_add(&document->expansions, WORDS(list, exact));
    if (document->expansions.entries[entry].memo == INTERN_NO_MEMO) {
        list_id alternatives = expand(document, list, exact);
        document->expansions.entries[entry].memo = alternatives;
    }
    return document->expansions.entries[entry].memo;
}

list_id alternatives_within(struct document *document, list_id list)
{
    return expand_once(document, list, true);
}

list_id alternatives_around(struct document *document, list_id list)
{
    return expand_once(document, list, false);
}

/* A JSON Schema, read into nodes whose keywords are checked and whose references are resolved. One thread at a time.
 *
 * A *list* is the id of an interned list of words. A list of nodes stands for the values that all of them admit. */
#pragma once

#include "engine/grammar/builder.h"
#include "engine/grammar/pattern.h"

typedef int32_t schema_id, list_id, name_id, constant_id;

enum { SCHEMA_TRUE, SCHEMA_FALSE, SCHEMA_OBJECT };
enum { LIST_EMPTY = 0, ABSENT = -1, PATTERN_READINGS = 2, MAX_PATHS = 512 };
enum { NUMBER_TYPES = GRAMMAR_INTEGER | GRAMMAR_FRACTION };

struct range {
    int32_t min, max;
};

/* The keywords whose effects add up without a look at any other schema. */
struct limits {
    unsigned types;
    unsigned implied;  /* the types that its other keywords speak of */
    list_id constants; /* ascending, or ABSENT */
    language texts[PATTERN_READINGS];
    struct range length, items, members;
    bool unique_items;
    bool has_items, has_properties; /* it describes all items; it names some properties */
    bool invites_members;           /* it describes those that it does not name */
};

struct schema {
    const cJSON *source; /* NULL in a node that the compiler made */
    schema_id parent;    /* ABSENT if `place` is the whole path */
    char *place;
    bool constrains;   /* by more than `all` and `branches` */
    int height, paths; /* through the nodes that apply to the same value; the count stops at MAX_PATHS */

    struct limits limits;
    struct words all;      /* $ref, allOf, and a node for each of anyOf and oneOf */
    struct words branches; /* of such a node */
    bool exclusive;

    struct words prefix;
    schema_id items;
    struct words names;    /* of its properties in their order, then of the others that it requires */
    struct words patterns; /* struct pattern_property */
    schema_id additional, property_names;
};

struct pattern_property {
    language names[PATTERN_READINGS];
    schema_id schema;
};

struct document {
    struct grammar_builder *builder;
    struct work *work;
    struct languages *languages;
    const cJSON *root;
    struct schema **nodes; /* they never move */
    size_t node_count, node_capacity;
    struct intern sources, lists, names;
    struct intern properties, requirements; /* by node and name */
    struct intern constants, expansions;
    const cJSON **constant_values;
    size_t constant_capacity;
    schema_id rebased; /* a node below the root with an $id, or ABSENT */
    bool has_references;
};

void document_init(struct document *document, struct grammar_builder *builder, const cJSON *root);
void document_free(struct document *document);

/* A node that admits everything. It takes over `place`. */
schema_id document_add_node(struct document *document, schema_id parent, char *place);
/* If the work has just failed, says at which keyword. */
void document_blame(struct document *document, schema_id id, const char *keyword);

list_id document_list(struct document *document, const struct words *words);
/* The node at `index` in a list, or NULL past its end or after a failure. */
const struct schema *document_node(const struct document *document, list_id list, size_t index);
/* Of all the nodes of a list together. */
struct limits document_limits(struct document *document, list_id list);
void limits_meet(struct document *document, struct limits *limits, const struct limits *other);

name_id document_name(struct document *document, const char *text);
void document_declare(struct document *document, schema_id id, name_id name, schema_id property);
void document_require(struct document *document, schema_id id, name_id name);
/* ABSENT if the node does not declare it. */
schema_id document_property(struct document *document, schema_id id, name_id name);
bool document_requires(struct document *document, schema_id id, name_id name);

/* Values that JSON Schema takes for equal share an id. */
constant_id document_constant(struct document *document, const cJSON *value);
/* 1.0 is an integer. */
unsigned constant_type_of(const cJSON *value);

static inline struct intern_entry document_words(const struct document *document, list_id list)
{
    return document->lists.entries[list];
}

static inline const struct pattern_property *schema_patterns(const struct schema *node, size_t *count)
{
    *count = node->patterns.count * sizeof(int32_t) / sizeof(struct pattern_property);
    return (const struct pattern_property *)node->patterns.items;
}

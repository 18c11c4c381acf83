#include "engine/grammar/schema/keywords.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/formats.h"

enum { MAX_HEIGHT = 48, MEASURING = -1 };

/* One keyword of one node. */
struct site {
    struct document *document;
    schema_id id;
    struct schema *node;
    const cJSON *value;
};

static bool expect(struct site site, bool condition, const char *what)
{
    return condition || work_fail(site.document->work, "it must be %s", what);
}

/* The node is read later, so a chain of references needs no deep recursion. It takes over `place`. */
static schema_id node_of(struct document *document, const cJSON *source, schema_id parent, char *place)
{
    uintptr_t address = (uintptr_t)source;
    int32_t entry = intern_add_bytes(&document->sources, 0, &address, sizeof address);
    schema_id *id = &document->sources.entries[entry].memo;
    if (*id != INTERN_NO_MEMO) {
        free(place);
        return *id;
    }
    if (!cJSON_IsObject(source) && !cJSON_IsBool(source))
        (void)work_fail(document->work, "a schema must be an object, true or false");
    *id = document_add_node(document, parent, place);
    document->nodes[*id]->source = source;
    return *id;
}

static schema_id read_schema(struct site site)
{
    return node_of(site.document, site.value, site.id, string_format("/%s", site.value->string));
}

static schema_id read_named_schema(struct site site, const cJSON *member)
{
    return node_of(site.document, member, site.id, string_format("/%s/%s", site.value->string, member->string));
}

static void read_schemas(struct site site, struct words *ids)
{
    if (!expect(site, cJSON_IsArray(site.value), "an array of schemas"))
        return;
    int index = 0;
    for (const cJSON *item = site.value->child; item && !site.document->work->failed; item = item->next)
        words_push(ids, node_of(site.document, item, site.id, string_format("/%s/%d", site.value->string, index++)));
}

static void read_all_of(struct site site)
{
    read_schemas(site, &site.node->all);
}

static void read_branches(struct site site)
{
    schema_id id = document_add_node(site.document, site.id, NULL);
    struct schema *group = site.document->nodes[id];
    group->exclusive = !strcmp(site.value->string, "oneOf");
    read_schemas(site, &group->branches);
    expect(site, group->branches.count, "an array of at least one schema");
    words_push(&site.node->all, id);
}

/* Reads one step of a JSON pointer in a URI's fragment. */
static const char *read_step(const char *at, struct buffer *key)
{
    for (; *at && *at != '/'; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_append_byte(key, "~/"[*++at - '0']);
        } else if (at[0] == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            buffer_append_byte(key, (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16));
            at += 2;
        } else {
            buffer_append_byte(key, *at);
        }
    }
    return at;
}

static const cJSON *find_child(struct work *work, const cJSON *parent, const char *key)
{
    char *end;
    long index = strtol(key, &end, 10);
    bool is_index = isdigit((unsigned char)*key) && !*end;
    for (const cJSON *child = parent->child; child && work_spend(work, 1); child = child->next)
        if (cJSON_IsArray(parent) ? is_index && !index-- : !strcmp(child->string, key))
            return child;
    return NULL;
}

static void read_reference(struct site site)
{
    const char *reference = cJSON_GetStringValue(site.value);
    if (!expect(site, reference && reference[0] == '#' && (!reference[1] || reference[1] == '/'),
                "a pointer into this schema, such as \"#/$defs/Name\""))
        return;
    const cJSON *target = site.document->root;
    for (const char *at = reference + 1; target && *at;) {
        struct buffer key = {0};
        at = read_step(at + 1, &key);
        target = find_child(site.document->work, target, buffer_text(&key));
        buffer_free(&key);
    }
    site.document->has_references = true;
    if (target)
        words_push(&site.node->all, node_of(site.document, target, ABSENT, string_copy(reference)));
    else
        (void)work_fail(site.document->work, "there is nothing at %s", reference);
}

static void read_id(struct site site)
{
    if (site.node->source != site.document->root)
        site.document->rebased = site.id;
}

/* zod writes a type without values in this way. */
static void read_not(struct site site)
{
    if (cJSON_IsTrue(site.value) || (cJSON_IsObject(site.value) && !site.value->child))
        words_push(&site.node->all, SCHEMA_FALSE);
    else
        (void)work_fail(site.document->work, "it is supported only as {}");
}

static unsigned type_named(struct site site, const cJSON *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", GRAMMAR_NULL},    {"boolean", GRAMMAR_BOOLEAN}, {"integer", GRAMMAR_INTEGER},
                 {"number", NUMBER_TYPES},  {"string", GRAMMAR_STRING},   {"array", GRAMMAR_ARRAY},
                 {"object", GRAMMAR_OBJECT}};
    for (size_t i = 0; cJSON_IsString(name) && i < sizeof names / sizeof *names; i++)
        if (!strcmp(name->valuestring, names[i].name))
            return names[i].types;
    return expect(site, false, "null, boolean, integer, number, string, array or object, or an array of these");
}

static void read_type(struct site site)
{
    unsigned types = cJSON_IsArray(site.value) ? 0 : type_named(site, site.value);
    for (const cJSON *name = site.value->child; name; name = name->next)
        types |= type_named(site, name);
    site.node->limits.types = types | (cJSON_IsTrue(json_get(site.node->source, "nullable")) ? GRAMMAR_NULL : 0);
}

static void read_constants(struct site site)
{
    struct words ids = {0};
    if (!strcmp(site.value->string, "const"))
        words_push(&ids, document_constant(site.document, site.value));
    else if (expect(site, cJSON_IsArray(site.value), "an array"))
        for (const cJSON *item = site.value->child; item && !site.document->work->failed; item = item->next)
            words_push(&ids, document_constant(site.document, item));
    words_sort(&ids);
    struct limits limits = site.document->nodes[SCHEMA_TRUE]->limits;
    limits.constants = document_list(site.document, &ids);
    limits_meet(site.document, &site.node->limits, &limits);
    free(ids.items);
}

/* minLength, maxItems and their kin. */
static void read_count(struct site site)
{
    const char *keyword = site.value->string, *what = keyword + strlen("min");
    struct limits *limits = &site.node->limits;
    struct range *range = *what == 'L' ? &limits->length : *what == 'I' ? &limits->items : &limits->members;
    double count = site.value->valuedouble;
    if (expect(site, cJSON_IsNumber(site.value) && count >= 0 && count == floor(count), "a whole number from 0"))
        *(strncmp(keyword, "min", 3) ? &range->max : &range->min) = (int32_t)fmin(count, GRAMMAR_UNBOUNDED);
}

static void restrict_texts(struct site site, const char *pattern, enum pattern_reading reading)
{
    struct languages *languages = site.document->languages;
    language *texts = &site.node->limits.texts[reading];
    *texts = language_and(languages, *texts, pattern_compile(languages, pattern, reading));
}

static void read_pattern(struct site site)
{
    if (!expect(site, cJSON_IsString(site.value), "a string"))
        return;
    restrict_texts(site, site.value->valuestring, PATTERN_SURELY);
    restrict_texts(site, site.value->valuestring, PATTERN_MAYBE);
}

/* A validator may ignore formats, so PATTERN_MAYBE stays as it is. */
static void read_format(struct site site)
{
    if (!expect(site, cJSON_IsString(site.value), "a string"))
        return;
    const struct format *format = format_find(site.value->valuestring);
    if (!format || (format->needs_pattern && !json_get(site.node->source, "pattern"))) {
        (void)work_fail(site.document->work, "\"%s\" is not supported; use \"pattern\" instead",
                        site.value->valuestring);
    } else if (format->pattern) {
        restrict_texts(site, format->pattern, PATTERN_SURELY);
        site.node->limits.implied |= GRAMMAR_STRING;
    }
}

/* Draft 4 writes an exclusive bound as a flag beside the other. */
static void read_number(struct site site)
{
    bool is_flag = cJSON_IsBool(site.value) && !strncmp(site.value->string, "exclusive", strlen("exclusive"));
    if (expect(site, is_flag || cJSON_IsNumber(site.value), "a number") && !strcmp(site.value->string, "multipleOf"))
        number_rule_multiple(&(struct number_rule){0}, site.value, site.document->work);
}

static void bound_by_text(struct number_rule *rule, enum number_side side, const char *digits)
{
    cJSON number = {.type = cJSON_Number, .valuestring = (char *)digits, .valuedouble = strtod(digits, NULL)};
    number_rule_bound(rule, side, &number, false);
}

void keywords_bound_number(struct document *document, schema_id id, struct number_rule *rule)
{
    static const char *const keywords[NUMBER_SIDES][2] = {{"minimum", "exclusiveMinimum"},
                                                          {"maximum", "exclusiveMaximum"}};
    const cJSON *source = document->nodes[id]->source, *divisor = json_get(source, "multipleOf");
    const char *name = json_get_string(source, "format");
    const struct format *format = name ? format_find(name) : NULL;
    work_spend(document->work, 16 + (source ? (size_t)cJSON_GetArraySize(source) : 0));
    for (enum number_side side = 0; side < NUMBER_SIDES; side++) {
        const cJSON *bound = json_get(source, keywords[side][0]), *exclusive = json_get(source, keywords[side][1]);
        if (bound)
            number_rule_bound(rule, side, bound, cJSON_IsTrue(exclusive));
        if (cJSON_IsNumber(exclusive))
            number_rule_bound(rule, side, exclusive, true);
        if (format && format->minimum)
            bound_by_text(rule, side, side == NUMBER_LOWER ? format->minimum : format->maximum);
    }
    if (divisor && !number_rule_multiple(rule, divisor, document->work))
        document_blame(document, id, "multipleOf");
}

static void read_prefix_items(struct site site)
{
    if (expect(site, !site.node->prefix.count, "the only list of the first items"))
        read_schemas(site, &site.node->prefix);
}

static void read_items(struct site site)
{
    if (cJSON_IsArray(site.value)) {
        read_prefix_items(site);
        return;
    }
    site.node->items = read_schema(site);
    site.node->limits.has_items = true;
}

/* It has a meaning only beside the older form of prefixItems. */
static void read_additional_items(struct site site)
{
    if (!cJSON_IsArray(site.value) && cJSON_IsArray(json_get(site.node->source, "items")))
        read_items(site);
    else if (json_get(site.node->source, "prefixItems"))
        (void)work_fail(site.document->work, "beside \"prefixItems\", its name is \"items\"");
}

static void read_unique_items(struct site site)
{
    site.node->limits.unique_items =
        expect(site, cJSON_IsBool(site.value), "true or false") && cJSON_IsTrue(site.value);
}

static void read_properties(struct site site)
{
    if (!expect(site, cJSON_IsObject(site.value), "an object"))
        return;
    for (const cJSON *member = site.value->child; member && !site.document->work->failed; member = member->next) {
        name_id name = document_name(site.document, member->string);
        document_declare(site.document, site.id, name, read_named_schema(site, member));
        site.node->limits.has_properties = true;
    }
}

static void read_required(struct site site)
{
    expect(site, cJSON_IsArray(site.value), "an array of names");
    for (const cJSON *name = site.value->child; name && !site.document->work->failed; name = name->next)
        if (expect(site, cJSON_IsString(name), "an array of names"))
            document_require(site.document, site.id, document_name(site.document, name->valuestring));
}

static void read_pattern_properties(struct site site)
{
    struct languages *languages = site.document->languages;
    expect(site, cJSON_IsObject(site.value), "an object");
    for (const cJSON *member = site.value->child; member && !site.document->work->failed; member = member->next) {
        language surely = pattern_compile(languages, member->string, PATTERN_SURELY);
        language maybe = pattern_compile(languages, member->string, PATTERN_MAYBE);
        words_extend(&site.node->patterns, WORDS(surely, maybe, read_named_schema(site, member)));
    }
}

static void read_additional_properties(struct site site)
{
    site.node->additional = read_schema(site);
    site.node->limits.invites_members = !cJSON_IsFalse(site.value);
}

static void read_property_names(struct site site)
{
    site.node->property_names = read_schema(site);
}

/* Read in this order, which puts a node's properties before the names that it only requires. */
static const struct keyword {
    const char *name;
    void (*read)(struct site site);
    unsigned implied;
    bool applies_others; /* and says nothing itself */
} keywords[] = {
    {"$id", read_id, 0, true},
    {"$ref", read_reference, 0, true},
    {"allOf", read_all_of, 0, true},
    {"anyOf", read_branches, 0, true},
    {"oneOf", read_branches, 0, true},
    {"not", read_not, 0, true},
    {"type", read_type, 0, false},
    {"enum", read_constants, 0, false},
    {"const", read_constants, 0, false},
    {"format", read_format, 0, false},
    {"pattern", read_pattern, GRAMMAR_STRING, false},
    {"minLength", read_count, GRAMMAR_STRING, false},
    {"maxLength", read_count, GRAMMAR_STRING, false},
    {"minimum", read_number, NUMBER_TYPES, false},
    {"maximum", read_number, NUMBER_TYPES, false},
    {"exclusiveMinimum", read_number, NUMBER_TYPES, false},
    {"exclusiveMaximum", read_number, NUMBER_TYPES, false},
    {"multipleOf", read_number, NUMBER_TYPES, false},
    {"prefixItems", read_prefix_items, GRAMMAR_ARRAY, false},
    {"items", read_items, GRAMMAR_ARRAY, false},
    {"additionalItems", read_additional_items, GRAMMAR_ARRAY, false},
    {"minItems", read_count, GRAMMAR_ARRAY, false},
    {"maxItems", read_count, GRAMMAR_ARRAY, false},
    {"uniqueItems", read_unique_items, GRAMMAR_ARRAY, false},
    {"properties", read_properties, GRAMMAR_OBJECT, false},
    {"required", read_required, GRAMMAR_OBJECT, false},
    {"patternProperties", read_pattern_properties, GRAMMAR_OBJECT, false},
    {"additionalProperties", read_additional_properties, GRAMMAR_OBJECT, false},
    {"propertyNames", read_property_names, GRAMMAR_OBJECT, false},
    {"minProperties", read_count, GRAMMAR_OBJECT, false},
    {"maxProperties", read_count, GRAMMAR_OBJECT, false},
};

enum { KEYWORDS = sizeof keywords / sizeof *keywords };

/* These make no value invalid. */
static bool is_annotation(const char *name)
{
    static const char *const annotations[] = {"title",
                                              "description",
                                              "default",
                                              "examples",
                                              "example",
                                              "deprecated",
                                              "readOnly",
                                              "writeOnly",
                                              "$schema",
                                              "$comment",
                                              "$defs",
                                              "definitions",
                                              "$anchor",
                                              "id",
                                              "discriminator",
                                              "nullable",
                                              "contentEncoding",
                                              "contentMediaType",
                                              "contentSchema",
                                              "markdownDescription",
                                              "enumDescriptions",
                                              "enumNames",
                                              "propertyOrdering"};
    for (size_t i = 0; i < sizeof annotations / sizeof *annotations; i++)
        if (!strcmp(name, annotations[i]))
            return true;
    return !strncmp(name, "x-", 2);
}

static void read_node(struct document *document, schema_id id)
{
    struct schema *node = document->nodes[id];
    if (cJSON_IsFalse(node->source))
        words_push(&node->all, SCHEMA_FALSE);
    const cJSON *values[KEYWORDS] = {0};
    for (const cJSON *value = node->source->child; value && work_spend(document->work, 8); value = value->next) {
        size_t k = 0;
        while (k < KEYWORDS && strcmp(value->string, keywords[k].name) != 0)
            k++;
        if (cJSON_IsNull(value) && strcmp(value->string, "const") != 0)
            continue;
        if (k < KEYWORDS) {
            values[k] = value;
        } else if (!is_annotation(value->string)) {
            (void)work_fail(document->work, "this keyword is not supported");
            document_blame(document, id, value->string);
        }
    }
    for (size_t k = 0; k < KEYWORDS && !document->work->failed; k++) {
        if (!values[k])
            continue;
        keywords[k].read((struct site){document, id, node, values[k]});
        node->limits.implied |= keywords[k].implied;
        node->constrains |= !keywords[k].applies_others;
        document_blame(document, id, keywords[k].name);
    }
}

/* Bounds every later recursion over the nodes that apply to one value. */
static int measure_height(struct document *document, schema_id id, int depth)
{
    struct schema *node = document->nodes[id];
    if (node->height == MEASURING) {
        (void)work_fail(document->work, "it leads back to itself without entering an array or an object");
    } else if (depth + node->height > MAX_HEIGHT) {
        (void)work_fail(document->work, "references and combinations go more than %d deep for one value", MAX_HEIGHT);
    } else if (!node->height) {
        const struct words *below = node->branches.count ? &node->branches : &node->all;
        int highest = 0;
        node->height = MEASURING;
        for (size_t i = 0; i < below->count && !document->work->failed; i++) {
            int height = measure_height(document, below->items[i], depth + 1);
            highest = height > highest ? height : highest;
            node->paths += document->nodes[below->items[i]]->paths;
        }
        node->paths = node->paths < MAX_PATHS ? node->paths + 1 : MAX_PATHS;
        node->height = highest + 1;
    }
    document_blame(document, id, "$ref");
    return node->height;
}

schema_id keywords_read(struct document *document)
{
    schema_id root = node_of(document, document->root, ABSENT, string_copy("#"));
    for (schema_id id = root; (size_t)id < document->node_count && !document->work->failed; id++)
        if (document->nodes[id]->source)
            read_node(document, id);
    if (document->rebased != ABSENT && document->has_references) {
        (void)work_fail(document->work, "in a schema with references, it is supported only at the root");
        document_blame(document, document->rebased, "$id");
    }
    for (schema_id id = root; (size_t)id < document->node_count && !document->work->failed; id++)
        measure_height(document, id, 0);
    return root;
}

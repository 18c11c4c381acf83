#include "server/settings_file.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"

/* An alias can make a value endless, or merely vast. */
enum { MAX_VALUE_DEPTH = 32, MAX_VALUE_BYTES = 1 << 20 };

int settings_file_truth(const char *text)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (strcasecmp(text, words[i]) == 0)
            return (int)(i % 2);
    return -1;
}

static const char *text_of(const yaml_node_t *scalar)
{
    return (const char *)scalar->data.scalar.value;
}

static bool is_plain(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_null(const yaml_node_t *node)
{
    return is_plain(node) && (!*text_of(node) || !strcmp(text_of(node), "~") || !strcasecmp(text_of(node), "null"));
}

static void print_string(struct buffer *out, const yaml_node_t *scalar)
{
    buffer_append_byte(out, '"');
    json_print_characters(out, text_of(scalar), scalar->data.scalar.length);
    buffer_append_byte(out, '"');
}

static void print_scalar(struct buffer *out, const yaml_node_t *scalar)
{
    const char *text = text_of(scalar);
    char *end;
    double number = strtod(text, &end);
    bool is_number = end != text && !*end && strspn(text, "+-.0123456789eE") == strlen(text);
    if (is_null(scalar))
        buffer_append_text(out, "null");
    else if (is_plain(scalar) && settings_file_truth(text) >= 0)
        buffer_append_text(out, settings_file_truth(text) ? "true" : "false");
    else if (is_plain(scalar) && is_number && strpbrk(text, ".eE"))
        json_print_float(out, number);
    else if (is_plain(scalar) && is_number)
        buffer_printf(out, "%lld", strtoll(text, NULL, 10));
    else
        print_string(out, scalar);
}

static bool print_node(struct buffer *out, yaml_document_t *document, const yaml_node_t *node, int depth);

static bool print_sequence(struct buffer *out, yaml_document_t *document, const yaml_node_t *node, int depth)
{
    const yaml_node_item_t *first = node->data.sequence.items.start;
    buffer_append_byte(out, '[');
    for (const yaml_node_item_t *item = first; item < node->data.sequence.items.top; item++) {
        buffer_append_text(out, item == first ? "" : ",");
        if (!print_node(out, document, yaml_document_get_node(document, *item), depth + 1))
            return false;
    }
    buffer_append_byte(out, ']');
    return true;
}

static bool print_mapping(struct buffer *out, yaml_document_t *document, const yaml_node_t *node, int depth)
{
    const yaml_node_pair_t *first = node->data.mapping.pairs.start;
    buffer_append_byte(out, '{');
    for (const yaml_node_pair_t *pair = first; pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        if (key->type != YAML_SCALAR_NODE)
            return false;
        buffer_append_text(out, pair == first ? "" : ",");
        print_string(out, key);
        buffer_append_byte(out, ':');
        if (!print_node(out, document, yaml_document_get_node(document, pair->value), depth + 1))
            return false;
    }
    buffer_append_byte(out, '}');
    return true;
}

/* As JSON. False if it cannot be. */
static bool print_node(struct buffer *out, yaml_document_t *document, const yaml_node_t *node, int depth)
{
    if (depth > MAX_VALUE_DEPTH || out->length > MAX_VALUE_BYTES)
        return false;
    if (node->type != YAML_SCALAR_NODE)
        return (node->type == YAML_MAPPING_NODE ? print_mapping : print_sequence)(out, document, node, depth);
    print_scalar(out, node);
    return true;
}

static bool add_entry(struct settings_file *file, struct settings_entry entry, yaml_document_t *document,
                      const yaml_node_t *value, struct error *err)
{
    if (is_null(value))
        return error_set(err, ERROR_INVALID, "has no value");
    if (value->type == YAML_SCALAR_NODE && strlen(text_of(value)) != value->data.scalar.length)
        return error_set(err, ERROR_INVALID, "holds a NUL character");

    struct buffer json = {0};
    bool usable = value->type == YAML_SCALAR_NODE || print_node(&json, document, value, 0);
    if (usable) {
        entry.key = string_copy(entry.key);
        entry.text = string_copy(value->type == YAML_SCALAR_NODE ? text_of(value) : buffer_text(&json));
        file->entries = memory_grow(file->entries, &file->capacity, file->count + 1, sizeof entry);
        file->entries[file->count++] = entry;
    }
    buffer_free(&json);
    return usable || error_set(err, ERROR_INVALID, "is too deep or too large, or has a key that is not text");
}

static bool add_entries(struct settings_file *file, struct settings_entry entry, yaml_document_t *document,
                        const yaml_node_t *value, struct error *err)
{
    if (value->type != YAML_SEQUENCE_NODE)
        return add_entry(file, entry, document, value, err);

    const yaml_node_item_t *item = value->data.sequence.items.start, *end = value->data.sequence.items.top;
    if (item == end)
        return error_set(err, ERROR_INVALID, "is an empty list; leave the key out");
    for (entry.in_list = true; item < end; item++, entry.continues = true)
        if (!add_entry(file, entry, document, yaml_document_get_node(document, *item), err))
            return false;
    return true;
}

static bool read_document(struct settings_file *file, yaml_document_t *document, const char *path, struct error *err)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || is_null(root))
        return true;
    if (root->type != YAML_MAPPING_NODE)
        return error_set(err, ERROR_INVALID, "%s must hold lines of the form 'key: value'", path);

    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        int line = (int)key->start_mark.line + 1;
        if (key->type != YAML_SCALAR_NODE)
            return error_set(err, ERROR_INVALID, "%s:%d: a key must be a flag's name", path, line);
        const struct settings_entry entry = {(char *)key->data.scalar.value, .line = line};
        if (!add_entries(file, entry, document, yaml_document_get_node(document, pair->value), err))
            return error_wrap(err, "%s:%d: %s", path, line, entry.key);
    }
    return true;
}

static bool load_document(yaml_parser_t *parser, yaml_document_t *document, const char *path, struct error *err)
{
    return yaml_parser_load(parser, document) ||
           error_set(err, ERROR_INVALID, "%s:%zu: not valid YAML: %s", path, parser->problem_mark.line + 1,
                     parser->problem ? parser->problem : "out of memory");
}

static bool read_only_document(struct settings_file *file, yaml_parser_t *parser, const char *path, struct error *err)
{
    yaml_document_t document;
    if (!load_document(parser, &document, path, err))
        return false;
    bool read = read_document(file, &document, path, err);
    yaml_document_delete(&document);
    if (!read || !load_document(parser, &document, path, err))
        return false;
    const yaml_node_t *more = yaml_document_get_root_node(&document);
    bool alone = !more || is_null(more);
    yaml_document_delete(&document);
    return alone || error_set(err, ERROR_INVALID, "%s holds more than one YAML document", path);
}

bool settings_file_read(struct settings_file *file, const char *path, struct error *err)
{
    struct buffer text = {0};
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser))
        memory_exhausted();
    bool read = buffer_append_file(&text, path, err);
    if (read) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)buffer_text(&text), text.length);
        read = read_only_document(file, &parser, path, err);
    } else {
        err->kind = ERROR_INVALID; /* whatever the cause, a restart will not mend it */
    }
    yaml_parser_delete(&parser);
    buffer_free(&text);
    return read;
}

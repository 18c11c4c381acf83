/* Mutations that keep an input JSON, for the targets that stand behind the JSON front. Most changes to the bytes would
 * only get as far as a syntax error. The fuzzer's thread. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "test/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum { GROWTH_BYTES = 64 }; /* at most, of one string in one mutation */

/* clang-format off */
static const char *const edge_values[] = {
    "null", "true", "false", "\"\"", "\"\\u0000\"", "\"\\ud83d\\ude00\"", "\"\\n\"", "[]", "{}", "[null]", "[[]]", "[{}]",
    "0", "-0.0", "1", "-1", "2", "3", "8", "20", "21", "128", "129", "256", "1000", "65536", "0.5", "1.0", "-2.5",
    "2147483647", "2147483648", "-2147483648", "9007199254740993", "9223372036854775807", "-9223372036854775808",
    "18446744073709551616", "1e-45", "5e-324", "3e38", "1e39", "1e308", "-1e308",
};
/* clang-format on */

/* A member or an element, and what holds it. */
struct place {
    cJSON *parent, *node;
};

static unsigned random_state;

static int random_below(int bound)
{
    return rand_r(&random_state) % bound;
}

static void consider_children(cJSON *parent, struct place *chosen, int *seen)
{
    for (cJSON *node = parent->child; node; node = node->next) {
        if (random_below(++*seen) == 0)
            *chosen = (struct place){parent, node};
        consider_children(node, chosen, seen);
    }
}

/* Each is as likely as any other. It has no node if the root is empty. */
static struct place random_place(cJSON *root)
{
    struct place chosen = {0};
    consider_children(root, &chosen, &(int){0});
    return chosen;
}

/* Takes `value`. */
static void add(cJSON *parent, const char *key, cJSON *value)
{
    if (cJSON_IsObject(parent))
        cJSON_AddItemToObject(parent, key ? key : "", value);
    else
        cJSON_AddItemToArray(parent, value);
}

/* Takes `value`, which gets the old one's key. */
static void replace(struct place place, cJSON *value)
{
    free(value->string);
    value->string = place.node->string ? string_copy(place.node->string) : NULL;
    cJSON_ReplaceItemViaPointer(place.parent, place.node, value);
}

/* libFuzzer's own mutation, which also tries the words that the code compared its inputs with. */
static cJSON *mutated_string(const char *held)
{
    size_t length = strlen(held), room = length + GROWTH_BYTES;
    char *bytes = memory_resize(string_copy(held), room, 1);
    cJSON *mutated = json_new_string(bytes, LLVMFuzzerMutate((uint8_t *)bytes, length, room));
    free(bytes);
    return mutated;
}

static void set_to_edge(struct place place)
{
    struct error err;
    const char *text = edge_values[random_below(sizeof edge_values / sizeof *edge_values)];
    replace(place, json_parse(text, strlen(text), &err));
}

static void alter(struct place place)
{
    int64_t integer;
    if (cJSON_IsString(place.node))
        replace(place, mutated_string(place.node->valuestring));
    else if (cJSON_IsBool(place.node))
        replace(place, cJSON_CreateBool(cJSON_IsFalse(place.node)));
    else if (json_to_integer(place.node, &integer))
        replace(place, json_new_integer(integer ^ (int64_t)1 << random_below(1 + random_below(63))));
    else
        set_to_edge(place);
}

static void repeat(struct place place)
{
    cJSON *key = mutated_string(place.node->string ? place.node->string : "");
    add(place.parent, key->valuestring, cJSON_Duplicate(place.node, true));
    cJSON_Delete(key);
}

static void drop(struct place place)
{
    cJSON_Delete(cJSON_DetachItemViaPointer(place.parent, place.node));
}

/* A copy of any part of `donor` goes in the place, or beside it. */
static void graft(struct place place, cJSON *donor)
{
    const cJSON *part = random_place(donor).node;
    if (!part)
        return;
    if (random_below(2))
        replace(place, cJSON_Duplicate(part, true));
    else
        add(place.parent, part->string, cJSON_Duplicate(part, true));
}

static void mutate(cJSON *root, struct place place)
{
    static void (*const changes[])(struct place) = {alter, alter, alter, alter, set_to_edge, repeat, drop};
    int count = sizeof changes / sizeof *changes, choice = random_below(count + 1);
    if (choice < count)
        changes[choice](place);
    else
        graft(place, root);
}

/* Deletes the tree. Returns 0, and writes nothing, if it does not fit. */
static size_t write_out(cJSON *root, uint8_t *out, size_t max_size)
{
    struct buffer text = {0};
    json_print(&text, root, JSON_COMPACT);
    size_t size = text.length <= max_size ? text.length : 0;
    memcpy(out, buffer_text(&text), size);
    buffer_free(&text);
    cJSON_Delete(root);
    return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    random_state = seed;
    cJSON *root = fuzz_parse_object((const char *)data, size);
    if (!root || !root->child) {
        cJSON_Delete(root);
        return LLVMFuzzerMutate(data, size, max_size);
    }
    mutate(root, random_place(root));
    size_t mutated = write_out(root, data, max_size);
    return mutated ? mutated : size;
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other, size_t other_size,
                                 uint8_t *out, size_t max_size, unsigned seed)
{
    random_state = seed;
    cJSON *root = fuzz_parse_object((const char *)data, size);
    cJSON *donor = fuzz_parse_object((const char *)other, other_size);
    if (root && root->child && donor)
        graft(random_place(root), donor);
    cJSON_Delete(donor);
    return root ? write_out(root, out, max_size) : 0;
}

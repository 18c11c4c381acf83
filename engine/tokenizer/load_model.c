#include "engine/tokenizer/load_model.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"

/* Visible Latin-1 bytes spell themselves; the other 68 take the code points from U+0100 on, in order. */
enum { FIRST_STAND_IN = 0x100, ALPHABET_END = FIRST_STAND_IN + 68, SOFT_HYPHEN = 0xAD };

struct model_loader {
    struct tokenizer *tokenizer;
    int byte_of_letter[ALPHABET_END]; /* -1 outside the alphabet */
    const cJSON **by_spelling;        /* a hash table of the vocabulary's members */
    size_t slot_count;
    struct buffer scratch;
};

static void fill_alphabet(struct model_loader *loader)
{
    int stand_in = FIRST_STAND_IN;
    for (int byte = 0; byte < BPE_BYTE_VALUES; byte++) {
        bool visible = (byte >= '!' && byte <= '~') || (byte > 0xA0 && byte != SOFT_HYPHEN);
        loader->byte_of_letter[byte] = -1;
        loader->byte_of_letter[visible ? byte : stand_in++] = byte;
    }
}

/* Into the scratch buffer. A spelling that leaves the alphabet stands for itself. */
static void decode_spelling(struct model_loader *loader, const char *spelling)
{
    buffer_truncate(&loader->scratch, 0);
    for (size_t at = 0, length = strlen(spelling); at < length;) {
        int32_t letter;
        at += utf8_decode(spelling + at, length - at, &letter);
        if (letter < 0 || letter >= ALPHABET_END || loader->byte_of_letter[letter] < 0) {
            buffer_truncate(&loader->scratch, 0);
            json_append_string(&loader->scratch, spelling);
            return;
        }
        buffer_append_byte(&loader->scratch, (char)loader->byte_of_letter[letter]);
    }
}

/* The spelling's slot, or the empty one where it would go. The hash is FNV-1a. */
static const cJSON **find_slot(const struct model_loader *loader, const char *spelling, size_t length)
{
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ (uint8_t)spelling[i]) * 0x100000001B3;
    for (;; hash++) {
        const cJSON **slot = &loader->by_spelling[hash % loader->slot_count];
        if (!*slot || (strncmp((*slot)->string, spelling, length) == 0 && !(*slot)->string[length]))
            return slot;
    }
}

static bool find_id(const struct model_loader *loader, const char *spelling, size_t length, int32_t *id,
                    struct error *err)
{
    const cJSON *member = *find_slot(loader, spelling, length);
    if (!member)
        return error_set(err, ERROR_INVALID, "the vocabulary lacks \"%.*s\"", (int)length, spelling);
    *id = member->valueint;
    return true;
}

static bool load_vocabulary(struct model_loader *loader, const cJSON *vocab, struct error *err)
{
    loader->slot_count = 2 * (size_t)cJSON_GetArraySize(vocab) + 1;
    loader->by_spelling = memory_new(loader->slot_count, sizeof(const cJSON *));
    for (const cJSON *member = vocab->child; member; member = member->next) {
        int64_t id;
        if (!json_to_integer(member, &id))
            return error_set(err, ERROR_INVALID, "token \"%s\": its id is not an integer", member->string);
        decode_spelling(loader, member->string);
        if (!vocabulary_define(&loader->tokenizer->vocabulary, id, &loader->scratch, err))
            return error_wrap(err, "token \"%s\"", member->string);
        *find_slot(loader, member->string, strlen(member->string)) = member;
    }
    return true;
}

static bool find_byte_tokens(struct model_loader *loader, struct error *err)
{
    for (int letter = 0; letter < ALPHABET_END; letter++) {
        int byte = loader->byte_of_letter[letter];
        if (byte < 0)
            continue;
        buffer_truncate(&loader->scratch, 0);
        utf8_append_code_point(&loader->scratch, letter);
        if (!find_id(loader, loader->scratch.data, loader->scratch.length, &loader->tokenizer->bpe.byte_ids[byte], err))
            return error_wrap(err, "byte 0x%02X has no token", byte);
    }
    return true;
}

/* A merge is spelled "left right" or ["left", "right"]. Appends the two, and gives the length of the left one. */
static bool join_merge(const cJSON *merge, struct buffer *joined, size_t *left_length, struct error *err)
{
    const char *left, *right;
    if (cJSON_IsString(merge)) {
        left = merge->valuestring;
        *left_length = strcspn(left, " ");
        right = left[*left_length] ? left + *left_length + 1 : NULL;
    } else {
        left = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 0));
        *left_length = left ? strlen(left) : 0;
        right = cJSON_GetArraySize(merge) == 2 ? cJSON_GetStringValue(cJSON_GetArrayItem(merge, 1)) : NULL;
    }
    if (!left || !right)
        return error_set(err, ERROR_INVALID, "it is not a pair of tokens");
    buffer_append(joined, left, *left_length);
    buffer_append_text(joined, right);
    return true;
}

static bool load_merge(struct model_loader *loader, const cJSON *merge, struct error *err)
{
    struct buffer *joined = &loader->scratch;
    size_t cut;
    int32_t left, right, merged;
    buffer_truncate(joined, 0);
    if (!join_merge(merge, joined, &cut, err) || !find_id(loader, joined->data, cut, &left, err) ||
        !find_id(loader, joined->data + cut, joined->length - cut, &right, err) ||
        !find_id(loader, joined->data, joined->length, &merged, err))
        return false;
    bpe_add_merge(&loader->tokenizer->bpe, left, right, merged);
    return true;
}

static bool load_merges(struct model_loader *loader, const cJSON *merges, struct error *err)
{
    struct bpe *bpe = &loader->tokenizer->bpe;
    bpe_reserve(bpe, (size_t)cJSON_GetArraySize(merges));
    for (const cJSON *merge = merges->child; merge; merge = merge->next)
        if (!load_merge(loader, merge, err))
            return error_wrap(err, "merge %u", bpe->merge_count);
    return true;
}

bool tokenizer_load_model(struct tokenizer *tokenizer, const cJSON *model, struct error *err)
{
    const cJSON *vocab = json_get(model, "vocab"), *merges = json_get(model, "merges");
    if (!cJSON_IsObject(vocab) || !cJSON_IsArray(merges))
        return error_set(err, ERROR_INVALID, "the model needs a \"vocab\" object and a \"merges\" array");

    struct model_loader loader = {.tokenizer = tokenizer};
    fill_alphabet(&loader);
    bool loaded =
        load_vocabulary(&loader, vocab, err) && find_byte_tokens(&loader, err) && load_merges(&loader, merges, err);
    free((void *)loader.by_spelling);
    buffer_free(&loader.scratch);
    return loaded;
}

/* Reading and making single nodes. A number's spelling, where it has one, is its node's `valuestring`. */
#include "engine/base/json.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"

const cJSON *json_get(const cJSON *object, const char *key)
{
    const cJSON *member = cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
    return cJSON_IsNull(member) ? NULL : member;
}

const char *json_get_string(const cJSON *object, const char *key)
{
    return cJSON_GetStringValue(json_get(object, key));
}

bool json_has_text(const cJSON *object, const char *key, const char *text)
{
    const char *given = json_get_string(object, key);
    return given && strcmp(given, text) == 0;
}

static bool is_int64(double value)
{
    return value == floor(value) && value >= -0x1p63 && value < 0x1p63;
}

bool json_to_integer(const cJSON *node, int64_t *value)
{
    if (!cJSON_IsNumber(node))
        return false;
    if (node->valuestring && !json_is_float(node)) {
        errno = 0;
        int64_t exact = strtoll(node->valuestring, NULL, 10);
        if (errno)
            return false;
        *value = exact;
        return true;
    }
    if (!is_int64(node->valuedouble))
        return false;
    *value = (int64_t)node->valuedouble;
    return true;
}

bool json_is_float(const cJSON *node)
{
    if (!cJSON_IsNumber(node))
        return false;
    return node->valuestring ? strpbrk(node->valuestring, ".eE") != NULL : !is_int64(node->valuedouble);
}

void json_append_string(struct buffer *out, const char *held)
{
    for (const char *nul; (nul = strstr(held, JSON_HELD_NUL)); held = nul + strlen(JSON_HELD_NUL)) {
        buffer_append(out, held, (size_t)(nul - held));
        buffer_append_byte(out, '\0');
    }
    buffer_append_text(out, held);
}

cJSON *json_new_string(const char *bytes, size_t length)
{
    struct buffer held = {0};
    while (length) {
        size_t run = strnlen(bytes, length);
        utf8_append_repaired(&held, bytes, run);
        if (run < length) {
            buffer_append_text(&held, JSON_HELD_NUL);
            run++;
        }
        bytes += run;
        length -= run;
    }
    cJSON *node = cJSON_CreateString(buffer_text(&held));
    buffer_free(&held);
    return node;
}

cJSON *json_new_integer(int64_t value)
{
    cJSON *node = cJSON_CreateNumber((double)value);
    node->valuestring = string_format("%" PRId64, value);
    return node;
}

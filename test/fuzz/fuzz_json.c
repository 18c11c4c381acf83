/* The JSON front, on any bytes. What it accepts must print as JSON that reads back the same, and any bytes must survive
 * a trip through a string. */
#include <string.h>

#include "engine/base/utf8.h"
#include "test/fuzz/fuzz.h"

static void check_reads_back(const cJSON *tree, enum json_style style)
{
    struct error err;
    struct buffer first = {0}, second = {0};
    json_print(&first, tree, style);
    require_utf8(first.data, first.length);
    cJSON *again = json_parse(first.data, first.length, &err);
    if (again) {
        json_print(&second, again, style);
        require_same(&first, &second);
    } else {
        require(style == JSON_PYTHON && strstr(first.data, "Infinity")); /* as Python prints 1e999 */
    }
    cJSON_Delete(again);
    buffer_free(&first);
    buffer_free(&second);
}

static void check_as_string(const char *bytes, size_t length)
{
    struct error err;
    struct buffer quoted = {0}, read = {0}, repaired = {0};
    buffer_append_byte(&quoted, '"');
    json_print_characters(&quoted, bytes, length);
    buffer_append_byte(&quoted, '"');
    cJSON *string = json_parse(quoted.data, quoted.length, &err);
    require(cJSON_IsString(string));
    json_append_string(&read, string->valuestring);
    utf8_append_repaired(&repaired, bytes, length);
    require_same(&read, &repaired);
    cJSON_Delete(string);
    buffer_free(&quoted);
    buffer_free(&read);
    buffer_free(&repaired);
}

void fuzz_one(const char *bytes, size_t length)
{
    struct error err = {0};
    cJSON *tree = json_parse(bytes, length, &err);
    if (tree) {
        check_reads_back(tree, JSON_COMPACT);
        check_reads_back(tree, JSON_PYTHON);
    } else {
        require_explained(&err);
    }
    cJSON_Delete(tree);
    check_as_string(bytes, length);
}

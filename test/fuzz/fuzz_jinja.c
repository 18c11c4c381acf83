/* The Jinja engine, on any template. It renders UTF-8, or explains itself and leaves the output as it was. */
#include <string.h>

#include "server/chat/jinja/jinja.h"
#include "test/fuzz/fuzz.h"

static const char VARIABLES[] =
    "{\"messages\": ["
    "{\"role\": \"system\", \"content\": \" Be brief.\\n\"},"
    "{\"role\": \"user\", \"content\": \"Straße \\u0000 \\ud83d\\ude00, 東京\"},"
    "{\"role\": \"assistant\", \"content\": \"\", \"reasoning_content\": \"Hm.\","
    " \"tool_calls\": [{\"function\": {\"name\": \"add\", \"arguments\": {\"a\": 1, \"b\": [2.5, null]}}}]},"
    "{\"role\": \"tool\", \"content\": \"3.5\"}],"
    "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"add\"}}], \"add_generation_prompt\": true,"
    "\"s\": \"aß, \\u0130é\\u3000\\n b\", \"d\": {\"b\": 1, \"a\": {}}, \"l\": [3, 1, 2, 1], \"f\": 1e308,"
    "\"most\": 9223372036854775807, \"least\": -9223372036854775808, \"huge\": 123456789012345678901234567890}";

static void check_render(const struct jinja_template *parsed)
{
    static cJSON *variables;
    if (!variables)
        variables = fuzz_parse_object(VARIABLES, strlen(VARIABLES));
    require(variables);

    struct error err = {0};
    struct buffer out = {0};
    if (jinja_render(parsed, variables, &out, &err)) {
        require_utf8(buffer_text(&out), out.length);
    } else {
        require(err.kind == ERROR_INVALID || err.kind == ERROR_UNSUPPORTED); /* raise_exception('') has no words */
        require(out.length == 0);
    }
    buffer_free(&out);
}

void fuzz_one(const char *bytes, size_t length)
{
    struct error err = {0};
    struct jinja_template *parsed = jinja_parse(bytes, length, &err);
    if (parsed)
        check_render(parsed);
    else
        require_explained(&err);
    jinja_free(parsed);
}

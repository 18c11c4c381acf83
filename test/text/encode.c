/* encode FOLDER < texts: for each string of a JSON array, prints a line [ids, their text without special tokens]. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/json.h"
#include "engine/base/log.h"
#include "engine/tokenizer/tokenizer.h"

static void print_tokens(const struct tokenizer *tokenizer, const struct token_list *tokens)
{
    struct buffer decoded = {0}, line = {0};
    buffer_append_text(&line, "[[");
    for (size_t i = 0; i < tokens->count; i++) {
        buffer_printf(&line, "%s%d", i ? "," : "", tokens->ids[i]);
        size_t length;
        const char *bytes = tokenizer_bytes(tokenizer, tokens->ids[i], &length);
        if (!tokenizer_is_special(tokenizer, tokens->ids[i]))
            buffer_append(&decoded, bytes, length);
    }
    buffer_append_text(&line, "],");
    cJSON *text = json_new_string(buffer_text(&decoded), decoded.length);
    json_print(&line, text, JSON_COMPACT);
    printf("%s]\n", line.data);
    cJSON_Delete(text);
    buffer_free(&decoded);
    buffer_free(&line);
}

static bool encode(const struct tokenizer *tokenizer, const cJSON *string, struct error *err)
{
    struct buffer text = {0};
    struct token_list tokens = {0};
    json_append_string(&text, string->valuestring);
    bool encoded = tokenizer_encode(tokenizer, text.data, text.length, &tokens, err);
    if (encoded)
        print_tokens(tokenizer, &tokens);
    buffer_free(&text);
    free(tokens.ids);
    return encoded;
}

int main(int argc, char **argv)
{
    struct error err = {.message = "usage: encode FOLDER < texts"};
    struct tokenizer *tokenizer = argc == 2 ? tokenizer_open(argv[1], &err) : NULL;
    cJSON *texts = tokenizer ? json_parse_file("/dev/stdin", &err) : NULL;
    bool ok = texts != NULL;
    for (const cJSON *text = ok ? texts->child : NULL; ok && text; text = text->next)
        ok = encode(tokenizer, text, &err);
    if (!ok)
        log_error("%s", err.message);
    cJSON_Delete(texts);
    tokenizer_close(tokenizer);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

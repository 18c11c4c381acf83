/* Linked into the daemon so that a test can choose what the model says. If a prompt holds "⟦TEXT⟧", the engine is made
 * to generate TEXT, tags and all, and then to end its turn. After "⟦" a "¦" cuts ordinary text into single bytes. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/api/served_model.h"

#define OPEN "⟦"
#define CLOSE "⟧"
#define BYTEWISE "¦"

typedef bool submitter(struct engine *, const struct engine_request *, int count, struct error *);
typedef struct served_model *opener(const struct served_model_options *, struct error *);

/* The linker's --wrap goes by these names. */
submitter real_submit __asm__("__real_engine_submit_together");
submitter scripted_submit __asm__("__wrap_engine_submit_together");
opener real_open __asm__("__real_served_model_open");
opener watched_open __asm__("__wrap_served_model_open");

static const struct served_model *model;

struct served_model *watched_open(const struct served_model_options *options, struct error *err)
{
    struct served_model *opened = real_open(options, err);
    model = opened;
    return opened;
}

static int32_t byte_token(char byte)
{
    for (int32_t token = 0;; token++) {
        size_t length;
        const char *bytes = tokenizer_bytes(model->tokenizer, token, &length);
        if (length == 1 && *bytes == byte)
            return token;
    }
}

static void cut_into_bytes(struct token_list *tokens)
{
    struct token_list cut = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(model->tokenizer, tokens->ids[i], &length);
        bool is_added = bytes[0] == '<' && bytes[length - 1] == '>';
        for (size_t j = 0; j < (is_added ? 1 : length); j++)
            token_list_append(&cut, is_added ? tokens->ids[i] : byte_token(bytes[j]));
    }
    free(tokens->ids);
    *tokens = cut;
}

/* A script that the prompt goes on to spell has been played already. */
static bool read_script(const struct engine_request *request, struct token_list *script, struct error *err)
{
    struct buffer prompt = {0};
    served_model_decode(model, &(struct token_list){(int32_t *)request->prompt, .count = request->prompt_len}, &prompt);
    const char *start = strstr(buffer_text(&prompt), OPEN), *end = start ? strstr(start, CLOSE) : NULL;
    bool read = true;
    if (end) {
        start += strlen(OPEN);
        bool bytewise = strncmp(start, BYTEWISE, strlen(BYTEWISE)) == 0;
        start += bytewise ? strlen(BYTEWISE) : 0;
        if (!memmem(end, strlen(end), start, end - start))
            read = tokenizer_encode(model->tokenizer, start, end - start, script, err);
        if (bytewise)
            cut_into_bytes(script);
    }
    buffer_free(&prompt);
    return read;
}

/* To the engine, the script is the forced closing of a reasoning with no budget. */
bool scripted_submit(struct engine *engine, const struct engine_request *requests, int count, struct error *err)
{
    struct token_list script = {0};
    struct engine_request *copies = memory_copy(requests, count, sizeof *requests);
    bool read = read_script(requests, &script, err);
    if (script.count)
        token_list_append(&script, model->stop_tokens.ids[0]);
    for (int i = 0; i < count && script.count; i++)
        copies[i].steering.reasoning = (struct engine_reasoning){.open = true,
                                                                 .end_token = model->stop_tokens.ids[0],
                                                                 .closing = script.ids,
                                                                 .closing_count = (int)script.count};
    bool submitted = read && real_submit(engine, copies, count, err);
    free(copies);
    free(script.ids);
    return submitted;
}

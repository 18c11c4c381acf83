/* A checkpoint's chat template, and the prompts made with it. A template is read-only once open, so any thread may
 * use it. */
#pragma once

#include "engine/tokenizer/tokenizer.h"
#include "server/chat/conversation.h"

struct chat_template;

/* `choice` is --chat-template: a file, or the template's own text. If it is NULL, the template is the folder's
 * chat_template.jinja, or else the one in its tokenizer_config.json. A checkpoint with neither opens all the same, so
 * that it can serve raw completions, and refuses every conversation. */
struct chat_template *chat_template_open(const char *folder, const char *choice, struct error *err);
void chat_template_close(struct chat_template *chat_template);
/* An empty one is as good as none. */
bool chat_template_is_missing(const struct chat_template *chat_template);

/* Appends the prompt's text. What the template itself raises is ERROR_INVALID, with the template's message. */
bool chat_template_render(const struct chat_template *chat_template, const struct conversation *conversation,
                          struct buffer *text, struct error *err);

struct prompt {
    struct buffer text; /* escaped, as the tokenizer has it */
    struct token_list tokens;
    bool starts_in_reasoning; /* the prompt opened a think block, which the output continues */
};

/* Renders and tokenizes. A control token that the conversation spells is ordinary text. On failure there is nothing to
 * free. */
bool prompt_build(struct prompt *prompt, const struct chat_template *chat_template, const struct tokenizer *tokenizer,
                  const struct conversation *conversation, struct error *err);
void prompt_free(struct prompt *prompt);

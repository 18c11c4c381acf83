/* The model as clients see it: its names, its text side and its defaults, beside the engine that runs it. Read-only
 * once open, so any thread may use it. */
#pragma once

#include <time.h>

#include "engine/engine.h"
#include "engine/grammar/grammar.h"
#include "server/chat/boundaries.h"
#include "server/chat/prompt.h"

/* What it points to must outlive the model. */
struct served_model_options {
    const char *root;         /* MODEL, as it was given */
    const char *const *names; /* with none, it goes by its root */
    size_t name_count;
    const char *chat_template; /* may be NULL, like the two objects */
    const cJSON *template_kwargs, *sampling_overrides;
    bool accepts_any_name;
    bool forces_answer; /* a turn that ends inside its reasoning is made to go on */
    struct engine_options engine;
};

struct served_model {
    const char *root;
    const char *const *names; /* replies carry the first */
    size_t name_count;
    bool accepts_any_name, forces_answer;
    time_t created;
    int vocab_size, context_len;
    struct tokenizer *tokenizer;
    struct grammar_vocabulary *grammar_vocabulary;
    struct chat_template *chat_template;
    const cJSON *template_kwargs; /* defaults; may be NULL */
    struct turn_markers turn_markers;
    struct engine_sampling default_sampling;
    struct token_list stop_tokens;
    struct token_list reasoning_closing; /* empty if the tokenizer has no tag for it */
    struct engine *engine;
};

struct served_model *served_model_open(const struct served_model_options *options, struct error *err);
/* With no engine, which is enough to read requests. The vocabulary is the tokenizer's, and the context the options'. */
struct served_model *served_model_open_text(const struct served_model_options *options, struct error *err);
/* The engine must have stopped, and not by failing. */
void served_model_close(struct served_model *model);

/* ERROR_NOT_FOUND if that is another model. An empty name is none. */
bool served_model_check_name(const struct served_model *model, const char *name, struct error *err);
/* Of a template's variables, which may be NULL. */
bool served_model_check_kwargs(const cJSON *kwargs, struct error *err);
/* Appends the tokens of a JSON string. */
bool served_model_encode(const struct served_model *model, const char *held, struct token_list *tokens,
                         struct error *err);
/* Appends the bytes of every token, special ones too. */
void served_model_decode(const struct served_model *model, const struct token_list *tokens, struct buffer *text);

#include "server/api/submission.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/chat/tags.h"

bool submission_is_stop_token(const struct served_model *model, const struct generation_request *request, int32_t token)
{
    return token_list_has(&request->stop_tokens, token) ||
           (!request->ignore_eos && token_list_has(&model->stop_tokens, token));
}

static void append_tokens(struct token_list *tokens, const struct token_list *more)
{
    for (size_t i = 0; i < more->count; i++)
        token_list_append(tokens, more->ids[i]);
}

static struct token_list all_stop_tokens(const struct served_model *model, const struct generation_request *request)
{
    struct token_list stops = {0};
    append_tokens(&stops, &request->stop_tokens);
    if (!request->ignore_eos)
        append_tokens(&stops, &model->stop_tokens);
    return stops;
}

static struct engine_reasoning open_reasoning(const struct served_model *model, int budget)
{
    struct engine_reasoning reasoning = {
        .open = true,
        .end_token = tokenizer_find_added(model->tokenizer, TAG_CLOSE_REASONING),
    };
    if (budget != GENERATION_NO_BUDGET) {
        reasoning.budget = budget;
        reasoning.closing = model->reasoning_closing.ids;
        reasoning.closing_count = (int)model->reasoning_closing.count;
    }
    return reasoning;
}

/* It points into its arguments. */
static struct engine_request engine_request_for(const struct served_model *model,
                                                const struct generation_request *request, int choice,
                                                const struct token_list *stops)
{
    const struct token_list *prompt = &request->prompts[choice / request->choices];
    struct engine_request made = {
        .prompt = prompt->ids,
        .prompt_len = (int)prompt->count,
        .max_tokens = request->max_tokens,
        .stop_tokens = stops->ids,
        .stop_token_count = (int)stops->count,
        .sampling = request->sampling,
        .steering = {request->biases, request->bias_count, request->min_tokens, .grammar = request->grammar},
        .logprobs = request->logprobs,
        .prompt_logprobs = request->prompt_logprobs,
        .cache_salt = request->cache_salt,
    };
    made.sampling.seed += choice % request->choices;
    if (request->scores_prompt_once && choice % request->choices)
        made.prompt_logprobs = ENGINE_NO_LOGPROBS;
    if (request->output.starts_in_reasoning)
        made.steering.reasoning = open_reasoning(model, request->thinking_budget);
    return made;
}

bool submit_choices(const struct served_model *model, const struct generation_request *request, uint64_t first_id,
                    struct error *err)
{
    int count = request->prompt_count * request->choices;
    struct engine_request *all = memory_new(count, sizeof *all);
    int(*boundaries)[MAX_BOUNDARIES] = memory_new(request->prompt_count, sizeof *boundaries);
    struct token_list stops = all_stop_tokens(model, request);

    for (int prompt = 0, choice = 0; prompt < request->prompt_count; prompt++) {
        int boundary_count = boundaries_find(&model->turn_markers, &request->prompts[prompt], boundaries[prompt]);
        for (int i = 0; i < request->choices; i++, choice++) {
            all[choice] = engine_request_for(model, request, choice, &stops);
            all[choice].id = first_id + choice;
            all[choice].boundaries = boundaries[prompt];
            all[choice].boundary_count = boundary_count;
        }
    }
    bool submitted = engine_submit_together(model->engine, all, count, err);
    free(stops.ids);
    free(boundaries);
    free(all);
    return submitted;
}

bool submit_answer(const struct served_model *model, const struct generation_request *request, int choice,
                   const struct token_list *reasoning, uint64_t id, struct error *err)
{
    struct token_list stops = all_stop_tokens(model, request), prompt = {0};
    append_tokens(&prompt, &request->prompts[choice / request->choices]);
    append_tokens(&prompt, reasoning);

    struct engine_request rest = engine_request_for(model, request, choice, &stops);
    rest.id = id;
    rest.prompt = prompt.ids;
    rest.prompt_len = (int)prompt.count;
    rest.max_tokens -= (int)reasoning->count;
    rest.prompt_logprobs = ENGINE_NO_LOGPROBS;
    rest.steering.min_tokens = 0;
    rest.steering.reasoning = open_reasoning(model, 0);
    bool submitted = engine_submit_together(model->engine, &rest, 1, err);
    free(stops.ids);
    free(prompt.ids);
    return submitted;
}

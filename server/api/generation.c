#include "server/api/generation.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/grammar/grammar.h"

struct token_list *generation_request_add_prompt(struct generation_request *request)
{
    request->prompts = memory_resize(request->prompts, request->prompt_count + 1, sizeof *request->prompts);
    struct token_list *prompt = &request->prompts[request->prompt_count++];
    *prompt = (struct token_list){0};
    return prompt;
}

void generation_request_add_stop(struct generation_request *request, const char *stop)
{
    struct output_options *output = &request->output;
    const char **stops = memory_resize((void *)output->stops, output->stop_count + 1, sizeof *stops);
    stops[output->stop_count++] = string_copy(stop);
    output->stops = stops;
}

void generation_request_free(struct generation_request *request)
{
    for (int i = 0; i < request->prompt_count; i++)
        free(request->prompts[i].ids);
    free(request->prompts);
    free(request->cache_salt);
    free(request->stop_tokens.ids);
    free(request->biases);
    grammar_release(request->grammar);
    for (size_t i = 0; i < request->output.stop_count; i++)
        free((void *)request->output.stops[i]);
    free((void *)request->output.stops);
    cJSON_Delete((cJSON *)request->output.calls.tools);
    cJSON_Delete((cJSON *)request->output.calls.custom_tools);
    *request = (struct generation_request){0};
}

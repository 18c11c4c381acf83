/* What the user asks of `deltad bench serve`. Read-only once the flags are parsed. */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

enum load_backend { BACKEND_COMPLETIONS, BACKEND_CHAT };

struct load_options {
    const char *url, *endpoint, *model, *api_key;
    enum load_backend backend;
    double timeout;

    int conversations, turns, warmups;
    int max_concurrency; /* 0 for no limit */
    double request_rate; /* conversations a second; infinite starts them all at once */

    int seed, prefix_len, input_len, output_len;
    bool ignore_eos;
    double temperature, top_p; /* NaN leaves the choice to the server */
    int top_k;                 /* and so does 0 */
    cJSON *extra_body;

    bool json;
};

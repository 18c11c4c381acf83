#include "server/api/admission.h"

static bool has_room(const struct admission *admission, struct error *err)
{
    const struct workload *held = &admission->held, *limit = &admission->limit;
    if (held->sequences >= limit->sequences)
        return error_set(err, ERROR_OVERLOADED,
                         "the server is overloaded: %zu sequences run or wait, and --max-num-queued-reqs is %zu",
                         held->sequences, limit->sequences);
    if (held->prompt_tokens >= limit->prompt_tokens)
        return error_set(err, ERROR_OVERLOADED,
                         "the server is overloaded: %zu prompt tokens wait, and --max-num-queued-tokens is %zu",
                         held->prompt_tokens, limit->prompt_tokens);
    return true;
}

bool admission_enter(struct admission *admission, struct workload request, struct error *err)
{
    pthread_mutex_lock(&admission->lock);
    bool admitted = has_room(admission, err);
    if (admitted) {
        admission->held.sequences += request.sequences;
        admission->held.prompt_tokens += request.prompt_tokens;
    }
    pthread_mutex_unlock(&admission->lock);
    return admitted;
}

void admission_release(struct admission *admission, struct workload done)
{
    pthread_mutex_lock(&admission->lock);
    admission->held.sequences -= done.sequences;
    admission->held.prompt_tokens -= done.prompt_tokens;
    pthread_mutex_unlock(&admission->lock);
}

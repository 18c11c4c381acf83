#include "server/policy.h"

#include <stdlib.h>

#include "engine/base/log.h"
#include "server/http/cors.h"

#define FIELD(member) offsetof(struct policy, member)

const struct setting policy_settings[] = {
    {"api-key", "KEY...", setting_list, FIELD(keys), .help = "serve only requests that carry one of these keys"},
    {"api-key-file", "FILE", setting_text, FIELD(key_file), .help = "more keys, one a line; SIGHUP rereads it"},
    {"allowed-origins", "ORIGIN...", setting_list, FIELD(origins),
     .help = "web origins whose pages may call the API; * is any"},
    {"ssl-certfile", "FILE", setting_text, FIELD(certificate_file), .help = "serve HTTPS with this PEM certificate"},
    {"ssl-keyfile", "FILE", setting_text, FIELD(private_key_file),
     .help = "its private key, unless the certificate's file holds that too"},
    {"max-num-queued-reqs", "N", setting_integer, FIELD(max_queued_sequences), .minimum = 1, .maximum = 1 << 20,
     .help = "refuse requests while so many run or wait (default: --max-num-seqs and 2048 more)"},
    {"max-num-queued-tokens", "N", setting_bytes, FIELD(max_queued_tokens), .fallback = "16M", .minimum = 1,
     .maximum = 1e15, .help = "refuse requests while so many prompt tokens await their first output"},
    {"max-buffered-bytes", "BYTES", setting_bytes, FIELD(max_buffered_bytes), .fallback = "1G", .minimum = 1 << 16,
     .maximum = 1e15, .help = "most memory for request bodies and unsent replies together"},
    {"client-timeout", "SECONDS", setting_number, FIELD(client_timeout), .fallback = "120", .minimum = 1,
     .maximum = 1e6, .help = "a client's time to send its headers, to send its body, and to read its reply"},
    {0},
};

static bool open_tls(struct policy *policy, struct listener *listener, struct error *err)
{
    if (!policy->certificate_file)
        return !policy->private_key_file || error_set(err, ERROR_INVALID, "--ssl-keyfile needs --ssl-certfile");
    policy->tls = tls_identity_read(policy->certificate_file, policy->private_key_file, err);
    if (policy->tls)
        listener_mark_secure(listener);
    return policy->tls;
}

bool policy_open(struct policy *policy, struct listener *listener, struct error *err)
{
    for (size_t i = 0; i < policy->origins.count; i++)
        if (!cors_allow(&policy->allowed_origins, policy->origins.items[i], err))
            return error_wrap(err, "--allowed-origins");
    if (!open_tls(policy, listener, err) ||
        !api_keys_open(&policy->api_keys, policy->keys.items, policy->keys.count, policy->key_file, err))
        return false;
    if (!policy->api_keys && !listener_is_local(listener))
        log_warning("%s can be reached from other machines and asks for no key; set --api-key or --api-key-file",
                    listener->url);
    return true;
}

void policy_close(struct policy *policy)
{
    api_keys_close(policy->api_keys);
    cJSON_Delete(policy->allowed_origins);
    tls_identity_free(policy->tls);
    free((void *)policy->keys.items);
    free((void *)policy->origins.items);
}

#include "server/http/tls.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

#define PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"

static bool read_pem(struct buffer *text, const char *path, const char *label, struct error *err)
{
    if (!buffer_append_file(text, path, err)) {
        err->kind = ERROR_INVALID;
        return false;
    }
    return strstr(buffer_text(text), label) || error_set(err, ERROR_INVALID, "%s holds no PEM %s", path, label);
}

static enum MHD_Result never_called(void *context, struct MHD_Connection *connection, const char *path,
                                    const char *method, const char *version, const char *upload,
                                    size_t *upload_length, /* NOLINT(readability-non-const-parameter) */
                                    void **state)
{
    (void)context, (void)connection, (void)path, (void)method, (void)version, (void)upload, (void)upload_length;
    (void)state;
    return MHD_NO;
}

/* The library judges them only as a daemon starts, so this starts one that has no socket. */
static bool is_usable(const struct tls_identity *identity)
{
    struct MHD_Daemon *trial = MHD_start_daemon(MHD_USE_TLS | MHD_USE_NO_LISTEN_SOCKET, 0, NULL, NULL, never_called,
                                                NULL, MHD_OPTION_ARRAY, identity->options, MHD_OPTION_END);
    if (trial)
        MHD_stop_daemon(trial);
    return trial;
}

static bool load(struct tls_identity *identity, const char *certificate_file, const char *key_file, struct error *err)
{
    if (MHD_is_feature_supported(MHD_FEATURE_TLS) != MHD_YES)
        return error_set(err, ERROR_UNSUPPORTED, "--ssl-certfile: this libmicrohttpd was built without TLS");
    if (!read_pem(&identity->certificate, certificate_file, "CERTIFICATE", err))
        return error_wrap(err, "--ssl-certfile");
    if (!read_pem(&identity->private_key, key_file, "PRIVATE KEY", err))
        return error_wrap(err, "--ssl-keyfile");

    identity->options[0] = (struct MHD_OptionItem){MHD_OPTION_HTTPS_MEM_CERT, 0, identity->certificate.data};
    identity->options[1] = (struct MHD_OptionItem){MHD_OPTION_HTTPS_MEM_KEY, 0, identity->private_key.data};
    identity->options[2] = (struct MHD_OptionItem){MHD_OPTION_HTTPS_PRIORITIES, 0, PRIORITIES};
    identity->options[3] = (struct MHD_OptionItem){MHD_OPTION_END, 0, NULL};
    return is_usable(identity) ||
           error_set(err, ERROR_INVALID, "the key in %s does not fit the certificate in %s, or it has a passphrase",
                     key_file, certificate_file);
}

struct tls_identity *tls_identity_read(const char *certificate_file, const char *key_file, struct error *err)
{
    struct tls_identity *identity = memory_new(1, sizeof *identity);
    if (load(identity, certificate_file, key_file ? key_file : certificate_file, err))
        return identity;
    tls_identity_free(identity);
    return NULL;
}

void tls_identity_free(struct tls_identity *identity)
{
    if (!identity)
        return;
    buffer_free(&identity->certificate);
    buffer_free(&identity->private_key);
    free(identity);
}

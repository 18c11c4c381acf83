/* The server's certificate and private key, as libmicrohttpd takes them. The main thread. */
#pragma once

#include <microhttpd.h>

#include "engine/base/buffer.h"

struct tls_identity {
    struct buffer certificate, private_key; /* PEM */
    struct MHD_OptionItem options[4];       /* for MHD_OPTION_ARRAY */
};

/* Reads them and checks that they belong together. With no `key_file`, the certificate's file holds the key too. */
struct tls_identity *tls_identity_read(const char *certificate_file, const char *key_file, struct error *err);
void tls_identity_free(struct tls_identity *identity);

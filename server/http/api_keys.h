/* The keys that clients must show. The main thread opens and closes the set, any thread may consult it, and a thread of
 * its own rereads the key file at SIGHUP. No message quotes a key. */
#pragma once

#include <stddef.h>

#include "engine/base/error.h"

struct api_keys;

/* Gathers the `given` keys, the environment's and those in `file`, which may be NULL. With none of the three, `*keys`
 * stays NULL. */
bool api_keys_open(struct api_keys **keys, const char *const *given, size_t count, const char *file, struct error *err);
void api_keys_close(struct api_keys *keys);

/* The time that it takes depends on how many keys there are, and not on what they hold. */
bool api_keys_accept(struct api_keys *keys, const char *offered);

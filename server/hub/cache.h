/* One repository in the standard hub cache, shared with huggingface_hub. The main thread.
 *
 *   models--OWNER--NAME/blobs/ETAG              a file's content; ETAG.incomplete until it is whole
 *                       snapshots/COMMIT/FILE   a link to its blob
 *                       .no_exist/COMMIT/FILE   says that the commit has no such file
 *                       refs/main               the commit in use
 *
 * A FILE must be a plain name; the other names are checked here. */
#pragma once

#include <stdio.h>

#include "engine/base/error.h"

enum { HUB_COMMIT_DIGITS = 40 };

struct hub_cache {
    char *folder, *locks;
    char commit[HUB_COMMIT_DIGITS + 1]; /* empty until one is known */
};

typedef bool hub_blob_writer(void *context, FILE *out, struct error *err);

/* Whether `name` is safe as one part of a path or of a URL. */
bool hub_is_plain_name(const char *name);

/* Starts at the commit in refs/main, if there is one. Writes nothing. */
bool hub_cache_open(struct hub_cache *cache, const char *root, const char *repository, struct error *err);
void hub_cache_close(struct hub_cache *cache);
bool hub_cache_select_commit(struct hub_cache *cache, const char *commit, struct error *err);
bool hub_cache_save_ref(const struct hub_cache *cache, struct error *err);

/* Release it with free(). */
char *hub_cache_snapshot(const struct hub_cache *cache);
bool hub_cache_has(const struct hub_cache *cache, const char *file);
bool hub_cache_knows_absent(const struct hub_cache *cache, const char *file);
bool hub_cache_mark_absent(const struct hub_cache *cache, const char *file, struct error *err);
/* Links `file` into the snapshot. `writer` is called first, unless the blob is already there. */
bool hub_cache_store(const struct hub_cache *cache, const char *file, const char *etag, hub_blob_writer *writer,
                     void *context, struct error *err);

#include "server/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/buffer.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"

#define SNAPSHOTS "snapshots"
#define ABSENT_FILES ".no_exist"

bool hub_is_plain_name(const char *name)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    return name[0] && name[0] != '.' && !name[strspn(name, allowed)];
}

static bool is_commit(const char *text)
{
    return strlen(text) == HUB_COMMIT_DIGITS && strspn(text, "0123456789abcdef") == HUB_COMMIT_DIGITS;
}

static bool fail_on(const char *action, const char *path, struct error *err)
{
    return error_set(err, ERROR_SYSTEM, "cannot %s %s: %m", action, path);
}

static bool make_parents(const char *path, struct error *err)
{
    bool made = true;
    for (const char *slash = path; made && (slash = strchr(slash + 1, '/'));) {
        char *parent = string_format("%.*s", (int)(slash - path), path);
        made = mkdir(parent, ACCESSPERMS) == 0 || errno == EEXIST || fail_on("create", parent, err);
        free(parent);
    }
    return made;
}

/* Returns a descriptor, or -1. */
static int open_or_create(const char *path, struct error *err)
{
    if (!make_parents(path, err))
        return -1;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, DEFFILEMODE);
    if (descriptor < 0)
        fail_on("create", path, err);
    return descriptor;
}

/* Returns a descriptor that holds the lock until it is closed, or -1. */
static int take_lock(const struct hub_cache *cache, const char *name, struct error *err)
{
    char *path = string_format("%s/%s.lock", cache->locks, name);
    int lock = open_or_create(path, err);
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        log_info("waiting for another download, which holds %s", path);
        while (flock(lock, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    free(path);
    return lock;
}

/* `path` appears only once it is whole and on the disk. The caller holds a lock for it. */
static bool write_whole(const char *path, hub_blob_writer *writer, void *context, struct error *err)
{
    if (!make_parents(path, err))
        return false;
    char *partial = string_format("%s.incomplete", path);
    FILE *out = fopen(partial, "wbe");
    bool whole = (out || fail_on("create", partial, err)) && writer(context, out, err) &&
                 ((fflush(out) == 0 && fsync(fileno(out)) == 0) || fail_on("write", partial, err)) &&
                 (rename(partial, path) == 0 || fail_on("rename", partial, err));
    if (out)
        fclose(out);
    if (!whole)
        unlink(partial);
    free(partial);
    return whole;
}

static char *ref_path(const struct hub_cache *cache)
{
    return string_format("%s/refs/main", cache->folder);
}

static void load_ref(struct hub_cache *cache)
{
    char *path = ref_path(cache);
    struct buffer ref = {0};
    struct error ignored; /* without a readable ref, the hub is asked */
    if (buffer_append_file(&ref, path, &ignored))
        hub_cache_select_commit(cache, buffer_text(&ref), &ignored);
    buffer_free(&ref);
    free(path);
}

bool hub_cache_open(struct hub_cache *cache, const char *root, const char *repository, struct error *err)
{
    size_t owner_length = strcspn(repository, "/");
    char *owner = string_format("%.*s", (int)owner_length, repository);
    const char *name = repository[owner_length] ? repository + owner_length + 1 : "";
    bool valid = hub_is_plain_name(owner) && hub_is_plain_name(name) && !strstr(repository, "--");
    if (valid) {
        *cache = (struct hub_cache){.folder = string_format("%s/models--%s--%s", root, owner, name),
                                    .locks = string_format("%s/.locks/models--%s--%s", root, owner, name)};
        load_ref(cache);
    }
    free(owner);
    return valid || error_set(err, ERROR_NOT_FOUND, "it is neither a folder nor a hub name of the form OWNER/NAME");
}

void hub_cache_close(struct hub_cache *cache)
{
    free(cache->folder);
    free(cache->locks);
}

bool hub_cache_select_commit(struct hub_cache *cache, const char *commit, struct error *err)
{
    if (!commit || !is_commit(commit))
        return error_set(err, ERROR_INVALID, "the hub names no valid commit");
    memcpy(cache->commit, commit, sizeof cache->commit);
    return true;
}

static bool write_text(void *text, FILE *out, struct error *err)
{
    return fputs(text, out) != EOF || fail_on("write", "to the cache", err);
}

bool hub_cache_save_ref(const struct hub_cache *cache, struct error *err)
{
    int lock = take_lock(cache, "main", err);
    if (lock < 0)
        return false;
    char *path = ref_path(cache);
    bool saved = write_whole(path, write_text, (void *)cache->commit, err);
    free(path);
    close(lock);
    return saved;
}

char *hub_cache_snapshot(const struct hub_cache *cache)
{
    return string_format("%s/" SNAPSHOTS "/%s", cache->folder, cache->commit);
}

static char *file_path(const struct hub_cache *cache, const char *section, const char *file)
{
    return string_format("%s/%s/%s/%s", cache->folder, section, cache->commit, file);
}

static bool section_has(const struct hub_cache *cache, const char *section, const char *file)
{
    char *path = file_path(cache, section, file);
    bool found = cache->commit[0] && access(path, F_OK) == 0;
    free(path);
    return found;
}

bool hub_cache_has(const struct hub_cache *cache, const char *file)
{
    return section_has(cache, SNAPSHOTS, file);
}

bool hub_cache_knows_absent(const struct hub_cache *cache, const char *file)
{
    return section_has(cache, ABSENT_FILES, file);
}

bool hub_cache_mark_absent(const struct hub_cache *cache, const char *file, struct error *err)
{
    char *path = file_path(cache, ABSENT_FILES, file);
    int marker = open_or_create(path, err);
    free(path);
    if (marker >= 0)
        close(marker);
    return marker >= 0;
}

static bool link_blob(const struct hub_cache *cache, const char *file, const char *etag, struct error *err)
{
    if (hub_cache_has(cache, file))
        return true;
    char *path = file_path(cache, SNAPSHOTS, file), *target = string_format("../../blobs/%s", etag);
    unlink(path); /* a link whose blob was deleted */
    bool linked = make_parents(path, err) && (symlink(target, path) == 0 || fail_on("link", path, err));
    free(path);
    free(target);
    return linked;
}

bool hub_cache_store(const struct hub_cache *cache, const char *file, const char *etag, hub_blob_writer *writer,
                     void *context, struct error *err)
{
    if (!hub_is_plain_name(etag))
        return error_set(err, ERROR_INVALID, "the hub gives it no usable ETag");
    int lock = take_lock(cache, etag, err);
    if (lock < 0)
        return false;
    char *blob = string_format("%s/blobs/%s", cache->folder, etag);
    bool stored =
        (access(blob, F_OK) == 0 || write_whole(blob, writer, context, err)) && link_blob(cache, file, etag, err);
    free(blob);
    close(lock);
    return stored;
}

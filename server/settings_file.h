/* A YAML file of settings, as flat text. The main thread. */
#pragma once

#include <stddef.h>

#include "engine/base/error.h"

/* One value of a key. A list gives an entry for each item, and a mapping gives one entry, as JSON. */
struct settings_entry {
    char *key, *text;
    int line; /* of the key */
    bool in_list;
    bool continues; /* the list of the entry before */
};

struct settings_file {
    struct settings_entry *entries;
    size_t count, capacity;
};

/* `file` starts zeroed. No error quotes a value. */
bool settings_file_read(struct settings_file *file, const char *path, struct error *err);
/* YAML's true, yes and on give 1, their opposites 0, and anything else -1. */
int settings_file_truth(const char *text);

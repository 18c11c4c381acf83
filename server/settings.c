/* The command line and the file are each read into a list of assignments, and then applied: defaults first, then what
 * the file says of settings that the command line leaves alone, then the command line. */
#include "server/settings.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "server/settings_file.h"

#define NEGATION "no-"

enum { HELP_COLUMN = 36, NAME_BYTES = 64, LEAST_TELLING_PREFIX = 4, LETTERS_PER_TYPO = 4 };

struct assignment {
    const struct setting_group *group;
    const struct setting *setting;
    const char *text;
    bool negated; /* a switch is to stay off */
    int line;     /* in the file, or 0 */
};

struct assignments {
    struct assignment *items;
    size_t count, capacity;
};

/* What is left of the command line. */
struct arguments {
    char **next, **end;
};

/* Settings point into it, so it lasts as long as argv. */
static struct settings_file file;

bool setting_file(const struct setting *setting, const char *text, void *field, struct error *err)
{
    return setting_text(setting, text, field, err);
}

static void add(struct assignments *list, struct assignment assignment)
{
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof assignment);
    list->items[list->count++] = assignment;
}

/* The last one to that setting, or NULL. */
static const struct assignment *last_to(const struct assignments *list, const struct setting *setting)
{
    for (size_t i = list->count; i-- > 0;)
        if (list->items[i].setting == setting)
            return &list->items[i];
    return NULL;
}

/* It stops before a value, which may be a secret. */
static void spell_with_dashes(char name[NAME_BYTES], const char *prefix, const char *given)
{
    snprintf(name, NAME_BYTES, "%s%.*s", prefix, (int)strcspn(given, "= "), given);
    for (char *underscore = strchr(name, '_'); underscore; underscore = strchr(underscore, '_'))
        *underscore = '-';
}

/* A NULL `name` finds the positional setting. */
static bool find_exactly(const struct setting_group *groups, const char *name, struct assignment *found)
{
    for (const struct setting_group *group = groups; group->table; group++)
        for (const struct setting *setting = group->table; setting->name; setting++)
            if (name ? !strcmp(name, setting->name) || (setting->alias && !strcmp(name, setting->alias))
                     : setting->positional) {
                *found = (struct assignment){.group = group, .setting = setting};
                return true;
            }
    return false;
}

static bool find(const struct setting_group *groups, const char *name, struct assignment *found)
{
    if (find_exactly(groups, name, found))
        return true;
    if (strncmp(name, NEGATION, strlen(NEGATION)) != 0 || !find_exactly(groups, name + strlen(NEGATION), found))
        return false;
    found->negated = true;
    return !found->setting->value;
}

/* Levenshtein's. Both are shorter than NAME_BYTES. */
static size_t edit_distance(const char *from, const char *to)
{
    size_t row[NAME_BYTES], length = strlen(to);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *from; from++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)*from) != to[j - 1]);
            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* The nearest name that is a few typos away, or that starts the same way. NULL if there is none. */
static const char *suggest(const struct setting_group *groups, const char *name)
{
    const char *best = NULL;
    size_t least = SIZE_MAX;
    name += strspn(name, "-");
    for (const struct setting_group *group = groups; group->table; group++)
        for (const struct setting *setting = group->table; setting->name; setting++) {
            size_t distance = edit_distance(name, setting->name), shared = MIN(strlen(name), strlen(setting->name));
            bool near = distance <= 1 + shared / LETTERS_PER_TYPO ||
                        (shared >= LEAST_TELLING_PREFIX && strncmp(name, setting->name, shared) == 0);
            if (near && distance < least) {
                best = setting->name;
                least = distance;
            }
        }
    return best;
}

static bool refuse_unknown(const struct setting_group *groups, const char *given, const char *name, bool is_key,
                           struct error *err)
{
    const char *meant = suggest(groups, name), *kind = is_key ? "key" : "argument";
    int length = (int)strcspn(given, "= ");
    if (meant)
        return error_set(err, ERROR_INVALID, "unknown %s '%.*s'; did you mean %s%s?", kind, length, given,
                         is_key ? "" : "--", meant);
    return error_set(err, ERROR_INVALID, "unknown %s '%.*s'; --help lists the flags", kind, length, given);
}

static bool is_flag(const char *argument)
{
    return argument[0] == '-' && !isdigit((unsigned char)argument[1]);
}

static bool value_follows(const struct arguments *rest)
{
    return rest->next < rest->end && !is_flag(*rest->next);
}

static bool read_flag(struct assignments *list, const struct setting_group *groups, struct arguments *rest,
                      struct error *err)
{
    const char *flag = *rest->next++, *after = flag + strcspn(flag, "= ");
    char name[NAME_BYTES];
    spell_with_dashes(name, "", flag[1] == '-' ? flag + 2 : flag);
    struct assignment assignment;
    if (*after == ' ' || !find(groups, name, &assignment))
        return refuse_unknown(groups, flag, name, false, err);

    const struct setting *setting = assignment.setting;
    if (*after || !setting->value) {
        assignment.text = *after ? after + 1 : NULL;
        add(list, assignment);
        return !(assignment.negated && *after) || error_set(err, ERROR_INVALID, "--%s: takes no value", name);
    }
    if (!value_follows(rest))
        return error_set(err, ERROR_INVALID, "--%s needs a value: %s", setting->name, setting->value);
    do {
        assignment.text = *rest->next++;
        add(list, assignment);
    } while (setting->read == setting_list && value_follows(rest));
    return true;
}

static bool read_arguments(struct assignments *list, const struct setting_group *groups, struct arguments rest,
                           struct error *err)
{
    const char *bare = NULL;
    while (rest.next < rest.end) {
        struct assignment assignment;
        if (!value_follows(&rest)) {
            if (!read_flag(list, groups, &rest, err))
                return false;
        } else if (bare) {
            return error_set(err, ERROR_INVALID, "unexpected argument '%s' after '%s'", *rest.next, bare);
        } else if (find_exactly(groups, NULL, &assignment)) {
            assignment.text = bare = *rest.next++;
            add(list, assignment);
        } else {
            return error_set(err, ERROR_INVALID, "unknown argument '%s'; --help lists the flags", *rest.next);
        }
    }
    return true;
}

static bool read_entry(struct assignments *list, const struct setting_group *groups, const struct settings_entry *entry,
                       struct error *err)
{
    char name[NAME_BYTES];
    struct assignment assignment;
    spell_with_dashes(name, "", entry->key);
    if (strpbrk(entry->key, "= ") || !find(groups, name, &assignment))
        return refuse_unknown(groups, entry->key, name, true, err);
    if (assignment.setting->read == setting_file)
        return error_set(err, ERROR_INVALID, "%s: one file cannot name another", name);
    if (entry->in_list && assignment.setting->read != setting_list)
        return error_set(err, ERROR_INVALID, "%s: takes one value, not a list", name);

    if (assignment.setting->value) {
        assignment.text = entry->text;
    } else if (settings_file_truth(entry->text) < 0) {
        return error_set(err, ERROR_INVALID, "%s: must be true or false", name);
    } else if (!settings_file_truth(entry->text)) {
        spell_with_dashes(name, NEGATION, entry->key);
        if (!find_exactly(groups, name, &assignment))
            assignment.negated = !assignment.negated;
    }
    assignment.line = entry->line;
    const struct assignment *earlier = entry->continues ? NULL : last_to(list, assignment.setting);
    if (earlier)
        return error_set(err, ERROR_INVALID, "%s: line %d has set it already", entry->key, earlier->line);
    add(list, assignment);
    return true;
}

static bool apply(const struct assignment *assignment, struct error *err)
{
    const struct setting *setting = assignment->setting;
    void *field = (char *)assignment->group->values + setting->offset;
    const char *text = assignment->text;
    const char *earlier = setting->positional && setting->read == setting_text ? *(const char **)field : NULL;
    if (earlier && text && strcmp(earlier, text) != 0)
        return error_set(err, ERROR_INVALID, "both '%s' and '%s' are given; name one %s", earlier, text,
                         setting->value);
    return setting->read(setting, text, field, err) ||
           error_wrap(err, "%s%s", assignment->line ? "" : "--", setting->name);
}

static bool apply_fallbacks(const struct setting_group *groups, struct error *err)
{
    for (const struct setting_group *group = groups; group->table; group++)
        for (const struct setting *setting = group->table; setting->name; setting++)
            if (setting->fallback && !apply(&(struct assignment){group, setting, .text = setting->fallback}, err))
                return false;
    return true;
}

static bool apply_unless_negated(const struct assignment *assignment, bool negated, struct error *err)
{
    if (negated && assignment->setting->always_on)
        return error_set(err, ERROR_UNSUPPORTED, "--%s cannot be turned off", assignment->setting->name);
    return negated || apply(assignment, err);
}

static bool apply_file(const struct setting_group *groups, const char *path, const struct assignments *overrides,
                       struct error *err)
{
    struct assignments list = {0};
    bool applied = settings_file_read(&file, path, err);
    for (size_t i = 0; applied && i < file.count; i++) {
        applied = read_entry(&list, groups, &file.entries[i], err) &&
                  (last_to(overrides, list.items[i].setting) ||
                   apply_unless_negated(&list.items[i], list.items[i].negated, err));
        if (!applied)
            error_prefix(err, "%s:%d", path, file.entries[i].line);
    }
    free(list.items);
    return applied;
}

static bool apply_all(const struct setting_group *groups, const struct assignments *given, struct error *err)
{
    const char *path = NULL;
    for (size_t i = 0; i < given->count; i++) {
        if (given->items[i].setting->read != setting_file)
            continue;
        if (path)
            return error_set(err, ERROR_INVALID, "--%s is given twice; name one file", given->items[i].setting->name);
        path = given->items[i].text;
    }
    if (path && !apply_file(groups, path, given, err))
        return false;
    for (size_t i = 0; i < given->count; i++)
        if (!apply_unless_negated(&given->items[i], last_to(given, given->items[i].setting)->negated, err))
            return false;
    return true;
}

bool settings_parse(const struct setting_group *groups, int argc, char **argv, struct error *err)
{
    struct assignments given = {0};
    bool parsed = apply_fallbacks(groups, err) &&
                  read_arguments(&given, groups, (struct arguments){argv + 1, argv + argc}, err) &&
                  apply_all(groups, &given, err);
    free(given.items);
    return parsed;
}

bool settings_ask_for_help(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return true;
    return false;
}

static void print_setting(const struct setting *setting)
{
    int width = printf("  --%s %s", setting->name, setting->value ? setting->value : "");
    if (setting->alias)
        width += printf("%s(%s)", setting->value ? " " : "", setting->alias);
    if (width >= HELP_COLUMN)
        printf("\n%*s%s", HELP_COLUMN, "", setting->help);
    else
        printf("%*s%s", HELP_COLUMN - width, "", setting->help);
    if (setting->fallback)
        printf(" (default: %s)", setting->fallback);
    putchar('\n');
}

void settings_print_help(const char *usage, const struct setting_group *groups)
{
    printf("%s\n", usage);
    for (const struct setting_group *group = groups; group->table; group++) {
        printf("\n%s:\n", group->title);
        for (const struct setting *setting = group->table; setting->name; setting++)
            print_setting(setting);
    }
}

int settings_report_failure(const struct error *err)
{
    log_error("%s", err->message);
    bool may_pass = err->kind == ERROR_UNAVAILABLE || err->kind == ERROR_SYSTEM || err->kind == ERROR_DEVICE;
    return may_pass ? EXIT_FAILURE : EXIT_CONFIGURATION;
}

#include "server/settings.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/log.h"
#include "engine/base/memory.h"

enum { HELP_COLUMN = 36 };

/* What is left of the command line. */
struct arguments {
    char **next, **end;
};

bool setting_switch(const struct setting *setting, const char *text, void *field, struct error *err)
{
    (void)setting;
    if (text)
        return error_set(err, ERROR_INVALID, "takes no value");
    *(bool *)field = true;
    return true;
}

bool setting_text(const struct setting *setting, const char *text, void *field, struct error *err)
{
    if (!*text)
        return error_set(err, ERROR_INVALID, "%s must not be empty", setting->value);
    *(const char **)field = text;
    return true;
}

bool setting_list(const struct setting *setting, const char *text, void *field, struct error *err)
{
    struct setting_words *words = field;
    words->items = (const char **)memory_resize((void *)words->items, words->count + 1, sizeof *words->items);
    return setting_text(setting, text, (void *)&words->items[words->count++], err);
}

bool setting_choice(const struct setting *setting, const char *text, void *field, struct error *err)
{
    const char *choice = setting->value;
    for (int index = 0; *choice; index++) {
        size_t length = strcspn(choice, "|");
        if (length == strlen(text) && strncmp(choice, text, length) == 0) {
            *(int *)field = index;
            return true;
        }
        choice += length + (choice[length] == '|');
    }
    return error_set(err, ERROR_INVALID, "'%s' is not one of %s", text, setting->value);
}

static bool check_bounds(const struct setting *setting, const char *text, double value, struct error *err)
{
    if (value >= setting->minimum && value <= setting->maximum)
        return true;
    return error_set(err, ERROR_INVALID, "%s is not between %.15g and %.15g", text, setting->minimum, setting->maximum);
}

/* NaN if `suffix` is no unit. */
static double unit_factor(const char *suffix)
{
    static const char units[] = "kmg";
    if (!*suffix)
        return 1;
    const char *unit = strchr(units, tolower((unsigned char)*suffix));
    if (!unit || suffix[1])
        return NAN;
    return pow(isupper((unsigned char)*suffix) ? 1024 : 1000, (double)(unit - units + 1));
}

static bool read_whole_number(const struct setting *setting, const char *text, double *value, struct error *err)
{
    char *suffix;
    *value = strtod(text, &suffix);
    *value = *suffix ? round(*value * unit_factor(suffix)) : *value;
    if (suffix == text || *value != floor(*value))
        return error_set(err, ERROR_INVALID, "'%s' is not a whole number, such as 4096 or 4K", text);
    return check_bounds(setting, text, *value, err);
}

bool setting_integer(const struct setting *setting, const char *text, void *field, struct error *err)
{
    double value;
    if (!read_whole_number(setting, text, &value, err))
        return false;
    *(int *)field = (int)value;
    return true;
}

bool setting_bytes(const struct setting *setting, const char *text, void *field, struct error *err)
{
    double value;
    if (!read_whole_number(setting, text, &value, err))
        return false;
    *(size_t *)field = (size_t)value;
    return true;
}

bool setting_number(const struct setting *setting, const char *text, void *field, struct error *err)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end)
        return error_set(err, ERROR_INVALID, "'%s' is not a number", text);
    *(double *)field = value;
    return check_bounds(setting, text, value, err);
}

static bool apply(const struct setting_group *group, const struct setting *setting, const char *text, struct error *err)
{
    void *field = (char *)group->values + setting->offset;
    const char *earlier = setting->positional && setting->read == setting_text ? *(const char **)field : NULL;
    if (earlier && text && strcmp(earlier, text) != 0)
        return error_set(err, ERROR_INVALID, "both '%s' and '%s' are given; name one %s", earlier, text,
                         setting->value);
    return setting->read(setting, text, field, err) || error_wrap(err, "--%s", setting->name);
}

static bool apply_fallbacks(const struct setting_group *groups, struct error *err)
{
    for (const struct setting_group *group = groups; group->table; group++)
        for (const struct setting *setting = group->table; setting->name; setting++)
            if (setting->fallback && !apply(group, setting, setting->fallback, err))
                return false;
    return true;
}

static bool is_flag(const char *argument)
{
    return argument[0] == '-' && !isdigit((unsigned char)argument[1]);
}

static bool selects(const char *argument, const struct setting *setting)
{
    if (!is_flag(argument))
        return setting->positional;
    if (argument[1] != '-')
        return false;
    const char *given = argument + 2, *name = setting->name;
    for (; *name; name++, given++)
        if (*name != (*given == '_' ? '-' : *given))
            return false;
    return *given == '\0' || *given == '=';
}

static bool value_follows(const struct arguments *rest)
{
    return rest->next < rest->end && !is_flag(*rest->next);
}

static bool apply_flag(const struct setting_group *group, const struct setting *setting, const char *flag,
                       struct arguments *rest, struct error *err)
{
    const char *equals = strchr(flag, '=');
    if (equals || !setting->value)
        return apply(group, setting, equals ? equals + 1 : NULL, err);
    if (!value_follows(rest))
        return error_set(err, ERROR_INVALID, "--%s needs a value: %s", setting->name, setting->value);
    do {
        if (!apply(group, setting, *rest->next++, err))
            return false;
    } while (setting->read == setting_list && value_follows(rest));
    return true;
}

static bool apply_next(const struct setting_group *groups, struct arguments *rest, struct error *err)
{
    const char *argument = *rest->next++;
    for (const struct setting_group *group = groups; group->table; group++)
        for (const struct setting *setting = group->table; setting->name; setting++)
            if (selects(argument, setting))
                return is_flag(argument) ? apply_flag(group, setting, argument, rest, err)
                                         : apply(group, setting, argument, err);
    return error_set(err, ERROR_INVALID, "unknown argument '%s'; --help lists the flags", argument);
}

bool settings_parse(const struct setting_group *groups, int argc, char **argv, struct error *err)
{
    if (!apply_fallbacks(groups, err))
        return false;

    struct arguments rest = {argv + 1, argv + argc};
    const char *bare = NULL;
    while (rest.next < rest.end) {
        if (value_follows(&rest)) {
            if (bare)
                return error_set(err, ERROR_INVALID, "unexpected argument '%s' after '%s'", *rest.next, bare);
            bare = *rest.next;
        }
        if (!apply_next(groups, &rest, err))
            return false;
    }
    return true;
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

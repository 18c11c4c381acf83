/* The readers that tables of settings share. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "server/settings.h"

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

bool setting_object(const struct setting *setting, const char *text, void *field, struct error *err)
{
    (void)setting;
    cJSON **object = (cJSON **)field;
    cJSON_Delete(*object);
    *object = json_parse(text, strlen(text), err);
    if (!*object)
        return error_wrap(err, "not valid JSON");
    return cJSON_IsObject(*object) || error_set(err, ERROR_INVALID, "must be a JSON object");
}

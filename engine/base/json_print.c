/* Printing trees, always as valid UTF-8, and floats as Python does. Any thread. */
#include "engine/base/json.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/utf8.h"

/* Python writes an exponent outside these powers of ten. */
enum { LOWEST_PLAIN_POWER = -4, HIGHEST_PLAIN_POWER = 15, NUMBER_BYTES = 48 };

/* digits * 10^exponent */
struct decimal {
    uint64_t digits;
    int exponent;
};

static struct decimal round_to_digits(double value, int count)
{
    char text[NUMBER_BYTES];
    snprintf(text, sizeof text, "%.*e", count - 1, value);
    struct decimal decimal = {0};
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at != '.')
            decimal.digits = decimal.digits * 10 + (uint64_t)(*at - '0');
    decimal.exponent = (int)strtol(at + 1, NULL, 10) - (count - 1);
    return decimal;
}

static double decimal_value(struct decimal decimal)
{
    char text[NUMBER_BYTES];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", decimal.digits, decimal.exponent);
    return strtod(text, NULL);
}

/* May end in zeros: any shorter spelling of a normal number is also its rounding to DBL_DIG digits. */
static struct decimal shortest_decimal(double value)
{
    for (int count = isnormal(value) ? DBL_DIG : 1;; count++) {
        struct decimal decimal = round_to_digits(value, count);
        if (decimal_value(decimal) == value)
            return decimal;
        /* Doubles lie further apart above a power of two than below, so the second nearest may still read back. */
        decimal.digits++;
        if (decimal_value(decimal) == value)
            return decimal;
    }
}

static void print_decimal(struct buffer *out, struct decimal decimal)
{
    static const char zeros[] = "000000000000000";
    for (; decimal.digits && decimal.digits % 10 == 0; decimal.exponent++)
        decimal.digits /= 10;
    char digits[NUMBER_BYTES];
    int count = snprintf(digits, sizeof digits, "%" PRIu64, decimal.digits);
    int power = decimal.exponent + count - 1;

    if (power < LOWEST_PLAIN_POWER || power > HIGHEST_PLAIN_POWER)
        buffer_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        buffer_printf(out, "0.%.*s%s", -power - 1, zeros, digits);
    else if (decimal.exponent >= 0)
        buffer_printf(out, "%s%.*s.0", digits, decimal.exponent, zeros);
    else
        buffer_printf(out, "%.*s.%s", power + 1, digits, digits + power + 1);
}

void json_print_float(struct buffer *out, double value)
{
    if (signbit(value) && !isnan(value))
        buffer_append_byte(out, '-');
    if (isfinite(value))
        print_decimal(out, shortest_decimal(fabs(value)));
    else
        buffer_append_text(out, isnan(value) ? "nan" : "inf");
}

static void print_number(struct buffer *out, const cJSON *node, enum json_style style)
{
    double value = node->valuedouble;
    int64_t integer;
    if (!json_is_float(node) && json_to_integer(node, &integer))
        buffer_printf(out, "%" PRId64, integer);
    else if (node->valuestring && (style == JSON_COMPACT || !json_is_float(node)))
        buffer_append_text(out, node->valuestring);
    else if (isfinite(value))
        json_print_float(out, value);
    else if (style == JSON_COMPACT)
        buffer_append_text(out, "null");
    else
        buffer_append_text(out, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
}

static bool needs_escape(char byte)
{
    return (unsigned char)byte < ' ' || byte == '"' || byte == '\\';
}

static void print_escape(struct buffer *out, char byte)
{
    static const char bytes[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *known = memchr(bytes, byte, sizeof bytes - 1);
    if (known)
        buffer_printf(out, "\\%c", letters[known - bytes]);
    else
        buffer_printf(out, "\\u%04x", byte);
}

void json_print_characters(struct buffer *out, const char *bytes, size_t length)
{
    for (size_t at = 0; at < length;) {
        size_t plain = at;
        while (at < length && !needs_escape(bytes[at]))
            at++;
        utf8_append_repaired(out, bytes + plain, at - plain);
        if (at < length)
            print_escape(out, bytes[at++]);
    }
}

static void print_string(struct buffer *out, const char *held)
{
    buffer_append_byte(out, '"');
    for (const char *nul; (nul = strstr(held, JSON_HELD_NUL)); held = nul + strlen(JSON_HELD_NUL)) {
        json_print_characters(out, held, (size_t)(nul - held));
        print_escape(out, '\0');
    }
    json_print_characters(out, held, strlen(held));
    buffer_append_byte(out, '"');
}

static void print_container(struct buffer *out, const cJSON *node, enum json_style style)
{
    bool is_object = cJSON_IsObject(node);
    buffer_append_byte(out, is_object ? '{' : '[');
    for (const cJSON *child = node->child; child; child = child->next) {
        if (is_object) {
            print_string(out, child->string);
            buffer_append_text(out, style == JSON_PYTHON ? ": " : ":");
        }
        json_print(out, child, style);
        if (child->next)
            buffer_append_text(out, style == JSON_PYTHON ? ", " : ",");
    }
    buffer_append_byte(out, is_object ? '}' : ']');
}

void json_print(struct buffer *out, const cJSON *node, enum json_style style)
{
    if (cJSON_IsObject(node) || cJSON_IsArray(node))
        print_container(out, node, style);
    else if (cJSON_IsString(node))
        print_string(out, node->valuestring);
    else if (cJSON_IsNumber(node))
        print_number(out, node, style);
    else if (cJSON_IsBool(node))
        buffer_append_text(out, cJSON_IsTrue(node) ? "true" : "false");
    else if (cJSON_IsRaw(node))
        buffer_append_text(out, node->valuestring);
    else
        buffer_append_text(out, "null");
}

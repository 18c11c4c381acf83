#include "server/chat/call_syntax.h"

#include <ctype.h>
#include <string.h>

#include "engine/base/json.h"

enum { MAX_SPACE_BYTES = 64 }; /* between tags; it bounds what is read again as the text grows */

static enum match at_end(const struct call_scan *scan)
{
    return scan->final ? MATCH_NO : MATCH_MAYBE;
}

static enum match literal(struct call_scan *scan, const char *text)
{
    size_t length = strlen(text), available = (size_t)(scan->end - scan->at);
    if (memcmp(scan->at, text, length < available ? length : available) != 0)
        return MATCH_NO;
    if (available < length)
        return at_end(scan);
    scan->at += length;
    return MATCH_YES;
}

static void skip_space(struct call_scan *scan)
{
    for (int i = 0; i < MAX_SPACE_BYTES && scan->at < scan->end && isspace((unsigned char)*scan->at); i++)
        scan->at++;
}

static enum match keep_if_matched(struct call_scan *scan, const char *start, enum match match)
{
    if (match != MATCH_YES)
        scan->at = start;
    return match;
}

static bool is_name_byte(char byte)
{
    return (unsigned char)byte >= ' ' && !strchr(">" CALL_OPEN CALL_CLOSE, byte);
}

bool call_name_is_valid(const char *name)
{
    size_t length = 0;
    while (is_name_byte(name[length]))
        length++;
    return length && length <= CALL_MAX_NAME_BYTES && !name[length] && !strstr(name, JSON_HELD_NUL);
}

static enum match named_tag(struct call_scan *scan, const char *opening)
{
    const char *start = scan->at;
    enum match match = literal(scan, opening);
    if (match != MATCH_YES)
        return match;
    size_t length = 0;
    while (length < CALL_MAX_NAME_BYTES && scan->at < scan->end && is_name_byte(*scan->at))
        scan->name[length++] = *scan->at++;
    scan->name[length] = '\0';
    return keep_if_matched(scan, start, literal(scan, ">"));
}

enum match call_match_start(struct call_scan *scan)
{
    const char *start = scan->at;
    enum match match = literal(scan, CALL_OPEN);
    if (match != MATCH_YES)
        return match;
    skip_space(scan);
    match = named_tag(scan, "<function=");
    return keep_if_matched(scan, start, match == MATCH_YES && !*scan->name ? MATCH_NO : match);
}

enum match call_match_parameter(struct call_scan *scan)
{
    return named_tag(scan, "<parameter=");
}

enum match call_match_end(struct call_scan *scan, bool *repaired)
{
    const char *start = scan->at;
    enum match inner = literal(scan, "</function>");
    if (inner == MATCH_MAYBE)
        return inner;
    if (inner == MATCH_YES)
        skip_space(scan);

    *repaired = true;
    if (scan->at == scan->end)
        return keep_if_matched(scan, start, scan->final ? MATCH_YES : MATCH_MAYBE);
    if (inner == MATCH_YES && *scan->at == CALL_OPEN[0])
        return MATCH_YES;
    *repaired = inner != MATCH_YES;
    return keep_if_matched(scan, start, literal(scan, CALL_CLOSE));
}

static enum match tag_follows(struct call_scan scan, bool parameter_may)
{
    bool repaired;
    enum match match = parameter_may ? call_match_parameter(&scan) : MATCH_NO;
    return match == MATCH_NO ? call_match_end(&scan, &repaired) : match;
}

enum match call_match_value_end(struct call_scan *scan, bool framed)
{
    const char *start = scan->at;
    bool starts_line = literal(scan, "\n") == MATCH_YES;
    enum match match = literal(scan, "</parameter>");
    if (match == MATCH_YES) {
        skip_space(scan);
        match = tag_follows(*scan, !framed || starts_line || scan->at[-1] == '\n');
    }
    return keep_if_matched(scan, start, match);
}

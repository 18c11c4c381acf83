/* Recognizes the tags of a tool call in text that is still arriving. Any thread.
 *
 *   <tool_call>\n<function=NAME>\n  then  <parameter=KEY>\nVALUE\n</parameter>\n  for each argument,
 *   then  </function>\n</tool_call>
 *
 * It only resembles XML: a value is raw text, and may hold any of these tags. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The outer tags count only as tokens, which these bytes stand for. UTF-8 has neither. */
#define CALL_OPEN "\xFE"
#define CALL_CLOSE "\xFF"

enum { CALL_MAX_NAME_BYTES = 256 };

/* More text can change only MATCH_MAYBE, which is why the cuts in a stream make no difference. */
enum match { MATCH_NO, MATCH_MAYBE, MATCH_YES };

/* The text to be read. A function that gives MATCH_YES moves `at` past what it matched, and otherwise leaves it. */
struct call_scan {
    const char *at, *end;
    bool final;                         /* nothing will follow `end` */
    char name[CALL_MAX_NAME_BYTES + 1]; /* of the last function or parameter matched */
};

/* Whether a tag can carry it. It is held as in engine/base/json.h. */
bool call_name_is_valid(const char *name);

/* From CALL_OPEN to the end of the function's tag. */
enum match call_match_start(struct call_scan *scan);
enum match call_match_parameter(struct call_scan *scan);
/* Both closing tags, or `*repaired` is set: one of them, or the end of the output. */
enum match call_match_end(struct call_scan *scan, bool *repaired);
/* A value's closing tag, with the newline before it. It closes the value only if a parameter or the call's end comes
 * next. In a `framed` value, which began with a newline, the tag or that parameter must also start a line. */
enum match call_match_value_end(struct call_scan *scan, bool framed);

#include "engine/grammar/formats.h"

#include <string.h>

#define HEX "[0-9a-fA-F]"

#define YEAR "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define FOURTH "(?:0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(?:[0-9]{2}" FOURTH "|" FOURTH "00)-02-29"
#define MONTH_AND_DAY                                                                                                  \
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
#define DATE "(?:" YEAR "-" MONTH_AND_DAY "|" LEAP_DAY ")"
#define HOUR_AND_MINUTE "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME HOUR_AND_MINUTE ":[0-5][0-9](?:\\.[0-9]{1,9})?(?:Z|[+-]" HOUR_AND_MINUTE ")"
#define SOME(unit) "(?:[0-9]{1,6}" unit ")?"
#define DURATION "P(?:[0-9]{1,6}W|(?=.)" SOME("Y") SOME("M") SOME("D") "(?:T(?=.)" SOME("H") SOME("M") SOME("S") ")?)"

#define OCTET "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(?:\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
/* So many groups, "::", and at most one more than `after`. */
#define GAP(before, after) "|(?:" GROUP ":){" #before "}:(?:" GROUP "(?::" GROUP "){0," #after "})?"
#define IPV6                                                                                                           \
    "(?:" GROUP "(?::" GROUP "){7}|::(?:" GROUP "(?::" GROUP "){0,6})?|(?:" GROUP ":){7}:|::ffff:" IPV4 GAP(1, 5)      \
        GAP(2, 4) GAP(3, 3) GAP(4, 2) GAP(5, 1) GAP(6, 0) ")"

#define LABEL "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
#define DOMAIN "(?:" LABEL "\\.)+[A-Za-z]{2,24}"
/* Six labels this short stay within the 253 characters of a name. */
#define SHORT_LABEL "[A-Za-z0-9](?:[A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
#define HOSTNAME SHORT_LABEL "(?:\\." SHORT_LABEL "){0,5}"
#define ATOM "[A-Za-z0-9_%+'-]+"
#define EMAIL ATOM "(?:\\." ATOM ")*@" DOMAIN

#define URI_TEXT(more) "(?:[A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define PATH "(?:/" URI_TEXT(":@") "*)*"
#define QUERY_AND_FRAGMENT "(?:\\?" URI_TEXT(":@/?") "*)?(?:#" URI_TEXT(":@/?") "*)?"
#define PORT "(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2})"
#define HOST "(?:(?:" LABEL "\\.)*(?=[A-Za-z])" LABEL "|" IPV4 ")"
#define AUTHORITY "//(?:" URI_TEXT(":") "+@)?" HOST "(?::" PORT ")?"
#define URI                                                                                                            \
    "(?:[a-z][a-z0-9+.-]{0,15}:" AUTHORITY                                                                             \
    "|file:///|(?:mailto|urn|tel|data):" URI_TEXT(":@") "+)" PATH QUERY_AND_FRAGMENT
#define URI_REFERENCE "(?:" URI "|(?!//)" URI_TEXT("@") "*" PATH QUERY_AND_FRAGMENT ")"

#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define BASE64(more) "(?:[A-Za-z0-9" more "]{4})*(?:[A-Za-z0-9" more "]{2}==|[A-Za-z0-9" more "]{3}=)?"

#define WHOLE(pattern) "^" pattern "$"
/* A label that says what a string is for, and nothing of its text. */
#define LABEL_ONLY ""

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", WHOLE(DATE)},
    {"time", WHOLE(TIME)},
    {"date-time", WHOLE(DATE "T" TIME)},
    {"duration", WHOLE(DURATION)},
    {"email", WHOLE(EMAIL)},
    {"idn-email", WHOLE(EMAIL)},
    {"hostname", WHOLE(HOSTNAME)},
    {"ipv4", WHOLE(IPV4)},
    {"ipv6", WHOLE(IPV6)},
    {"ipvanyaddress", WHOLE("(?:" IPV4 "|" IPV6 ")")},
    {"uri", WHOLE(URI)},
    {"url", WHOLE(URI)},
    {"iri", WHOLE(URI)},
    {"uri-reference", WHOLE(URI_REFERENCE)},
    {"iri-reference", WHOLE(URI_REFERENCE)},
    {"json-pointer", WHOLE("(?:/(?:[^~/]|~[01])*)*")},
    {"uuid", WHOLE(UUID(HEX, HEX))},
    {"uuid1", WHOLE(UUID("1", "[89abAB]"))},
    {"uuid3", WHOLE(UUID("3", "[89abAB]"))},
    {"uuid4", WHOLE(UUID("4", "[89abAB]"))},
    {"uuid5", WHOLE(UUID("5", "[89abAB]"))},
    {"uuid7", WHOLE(UUID("7", "[89abAB]"))},
    {"byte", WHOLE(BASE64("+/"))},
    {"base64", WHOLE(BASE64("+/"))},
    {"binary", LABEL_ONLY},
    {"password", LABEL_ONLY},
    {"path", LABEL_ONLY},
    {"file-path", LABEL_ONLY},
    {"directory-path", LABEL_ONLY},
};

const char *format_pattern(const char *name)
{
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (!strcmp(name, formats[i].name))
            return formats[i].pattern;
    return NULL;
}

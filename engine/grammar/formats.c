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

static const struct format formats[] = {
    {"date", .pattern = WHOLE(DATE)},
    {"time", .pattern = WHOLE(TIME)},
    {"date-time", .pattern = WHOLE(DATE "T" TIME)},
    {"duration", .pattern = WHOLE(DURATION)},
    {"email", .pattern = WHOLE(EMAIL)},
    {"idn-email", .pattern = WHOLE(EMAIL)},
    {"hostname", .pattern = WHOLE(HOSTNAME)},
    {"ipv4", .pattern = WHOLE(IPV4)},
    {"ipv6", .pattern = WHOLE(IPV6)},
    {"ipvanyaddress", .pattern = WHOLE("(?:" IPV4 "|" IPV6 ")")},
    {"uri", .pattern = WHOLE(URI)},
    {"url", .pattern = WHOLE(URI)},
    {"iri", .pattern = WHOLE(URI)},
    {"uri-reference", .pattern = WHOLE(URI_REFERENCE)},
    {"iri-reference", .pattern = WHOLE(URI_REFERENCE)},
    {"json-pointer", .pattern = WHOLE("(?:/(?:[^~/]|~[01])*)*")},
    {"uuid", .pattern = WHOLE(UUID(HEX, HEX))},
    {"uuid1", .pattern = WHOLE(UUID("1", "[89abAB]"))},
    {"uuid3", .pattern = WHOLE(UUID("3", "[89abAB]"))},
    {"uuid4", .pattern = WHOLE(UUID("4", "[89abAB]"))},
    {"uuid5", .pattern = WHOLE(UUID("5", "[89abAB]"))},
    {"uuid6", .pattern = WHOLE(UUID("6", "[89abAB]"))},
    {"uuid7", .pattern = WHOLE(UUID("7", "[89abAB]"))},
    {"uuid8", .pattern = WHOLE(UUID("8", "[89abAB]"))},
    {"byte", .pattern = WHOLE(BASE64("+/"))},
    {"base64", .pattern = WHOLE(BASE64("+/"))},
    {"int8", .minimum = "-128", .maximum = "127"},
    {"uint8", .minimum = "0", .maximum = "255"},
    {"int16", .minimum = "-32768", .maximum = "32767"},
    {"uint16", .minimum = "0", .maximum = "65535"},
    {"int32", .minimum = "-2147483648", .maximum = "2147483647"},
    {"uint32", .minimum = "0", .maximum = "4294967295"},
    {"int64", .minimum = "-9223372036854775808", .maximum = "9223372036854775807"},
    {"uint64", .minimum = "0", .maximum = "18446744073709551615"},
    {"uint", .minimum = "0", .maximum = "18446744073709551615"},
    /* These say what a value is for. */
    {.name = "binary"},
    {.name = "password"},
    {.name = "path"},
    {.name = "file-path"},
    {.name = "directory-path"},
    {.name = "float"},
    {.name = "double"},
    /* zod's own. */
    {"base64url", .needs_pattern = true},
    {"cidrv4", .needs_pattern = true},
    {"cidrv6", .needs_pattern = true},
    {"cuid", .needs_pattern = true},
    {"cuid2", .needs_pattern = true},
    {"e164", .needs_pattern = true},
    {"ends_with", .needs_pattern = true},
    {"guid", .needs_pattern = true},
    {"hex", .needs_pattern = true},
    {"includes", .needs_pattern = true},
    {"ksuid", .needs_pattern = true},
    {"lowercase", .needs_pattern = true},
    {"nanoid", .needs_pattern = true},
    {"starts_with", .needs_pattern = true},
    {"ulid", .needs_pattern = true},
    {"uppercase", .needs_pattern = true},
    {"xid", .needs_pattern = true},
};

const struct format *format_find(const char *name)
{
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (!strcmp(name, formats[i].name))
            return &formats[i];
    return NULL;
}

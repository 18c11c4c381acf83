/* An output parser on the test model's tokenizer. It checks after every token that no part holds half a character. */
#pragma once

#include "server/chat/output_parser.h"

#define STOPS(...)                                                                                                     \
    .stops = (const char *[]){__VA_ARGS__}, .stop_count = sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)
#define THINKING .starts_in_reasoning = true

struct parser_rig {
    struct tokenizer *tokenizer;
    int32_t byte_tokens[UINT8_MAX + 1];
    struct output_parser *parser;
    struct output output;
    struct buffer summary;
};

/* Each test is a process of its own. */
extern struct parser_rig parsing;

void parsing_open(void);
void parsing_close(void);
void parsing_start(struct output_options options);

/* These return what output_parser_feed() last did. */
bool parsing_feed_token(int32_t token);
/* One token for each byte, so even a tag's spelling is plain text. */
bool parsing_feed_bytes(const char *bytes, size_t length);
/* As the tokenizer cuts it, or with all but the added tokens cut into bytes. */
bool parsing_feed(const char *text, bool bytewise);

/* The output so far: "(reasoning)text[name arguments]", where a call that is not whole lacks its last bracket. */
const char *parsing_summary(void);
/* Parses `generated` to its end under both cuts, and expects that summary. */
void parsing_expect(struct output_options options, const char *generated, const char *summary);

/* From tokens to the tree of syntax.h, by recursive descent. A task's thread. */
#pragma once

#include "server/chat/jinja/lexer.h"
#include "server/chat/jinja/syntax.h"

const struct statement *parse_template(struct task *task, struct text source);

/* The rest is shared by the parsers of statements and of expressions. */

struct parser {
    struct task *task;
    struct lexer lexer;
    struct lexeme current;
    struct frame *frame;
    bool in_loop, in_macro;
};

/* A list of arguments under construction. A zeroed one is empty. */
struct argument_list {
    struct argument *first, *last;
};

void parser_advance(struct parser *parser);
/* A word is a keyword or a symbol. */
bool parser_at(const struct parser *parser, const char *word);
bool parser_accept(struct parser *parser, const char *word);
void parser_expect(struct parser *parser, const char *word);
struct text parser_expect_name(struct parser *parser);
_Noreturn void parser_fail_expecting(const struct parser *parser, const char *expected);
/* Before each item of a list that ends at `closer`: consumes the comma, or the closer and then returns false. */
bool parser_has_item(struct parser *parser, const struct argument_list *items, const char *closer);

void parser_open_frame(struct parser *parser);
void parser_close_frame(struct parser *parser);
void parser_mention(struct parser *parser, struct text name, bool assigns);

struct expression *parser_new_expression(struct parser *parser, enum expression_kind kind,
                                         const struct expression *left);
const struct expression *parser_new_constant(struct parser *parser, struct value constant);
const struct expression *parser_new_name(struct parser *parser, struct text name);
struct argument *parser_append(struct parser *parser, struct argument_list *list, const struct expression *value);

typedef const struct expression *expression_parser(struct parser *parser);

const struct expression *parse_expression(struct parser *parser);
/* Stops before an inline `if`. */
const struct expression *parse_disjunction(struct parser *parser);
/* One item, or with commas a tuple of them. */
const struct expression *parse_tuple(struct parser *parser, expression_parser *parse_item);
/* After the bar. */
const struct expression *parse_filter(struct parser *parser, const struct expression *subject);

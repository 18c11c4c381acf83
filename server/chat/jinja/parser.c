/* The parser's cursor, and its makers of nodes. A task's thread. */
#include "server/chat/jinja/parser.h"

void parser_advance(struct parser *parser)
{
    parser->current = lexer_next(&parser->lexer);
}

bool parser_at(const struct parser *parser, const char *word)
{
    return (parser->current.kind == LEXEME_NAME || parser->current.kind == LEXEME_SYMBOL) &&
           text_is(parser->current.text, word);
}

bool parser_accept(struct parser *parser, const char *word)
{
    bool found = parser_at(parser, word);
    if (found)
        parser_advance(parser);
    return found;
}

void parser_expect(struct parser *parser, const char *word)
{
    if (!parser_accept(parser, word))
        task_fail(parser->task, "expected '%s', not '%.*s'", word, TEXT_FORMAT(parser->current.text));
}

void parser_fail_expecting(const struct parser *parser, const char *expected)
{
    task_fail(parser->task, "expected %s, not '%.*s'", expected, TEXT_FORMAT(parser->current.text));
}

struct text parser_expect_name(struct parser *parser)
{
    struct text name = parser->current.text;
    if (parser->current.kind != LEXEME_NAME)
        parser_fail_expecting(parser, "a name");
    parser_advance(parser);
    return name;
}

bool parser_has_item(struct parser *parser, const struct argument_list *items, const char *closer)
{
    if (items->first && !parser_accept(parser, ",")) {
        parser_expect(parser, closer);
        return false;
    }
    return !parser_accept(parser, closer);
}

void parser_open_frame(struct parser *parser)
{
    struct frame *frame = task_allocate(parser->task, 1, sizeof *frame);
    frame->outer = parser->frame;
    parser->frame = frame;
}

void parser_close_frame(struct parser *parser)
{
    parser->frame = parser->frame->outer;
}

void parser_mention(struct parser *parser, struct text name, bool assigns)
{
    struct frame *frame = parser->frame;
    if (!dict_find(parser->task, &frame->mentions, name))
        dict_set(parser->task, &frame->mentions, name, value_boolean(assigns && !frame->open_branches));
}

struct expression *parser_new_expression(struct parser *parser, enum expression_kind kind,
                                         const struct expression *left)
{
    struct expression *expression = task_allocate(parser->task, 1, sizeof *expression);
    expression->kind = kind;
    expression->line = parser->current.line;
    expression->left = left;
    return expression;
}

const struct expression *parser_new_constant(struct parser *parser, struct value constant)
{
    struct expression *expression = parser_new_expression(parser, EXPRESSION_CONSTANT, NULL);
    expression->constant = constant;
    return expression;
}

const struct expression *parser_new_name(struct parser *parser, struct text name)
{
    struct expression *expression = parser_new_expression(parser, EXPRESSION_NAME, NULL);
    expression->name = name;
    expression->frame = parser->frame;
    return expression;
}

struct argument *parser_append(struct parser *parser, struct argument_list *list, const struct expression *value)
{
    struct argument *argument = task_allocate(parser->task, 1, sizeof *argument);
    argument->value = value;
    if (list->last)
        list->last->next = argument;
    else
        list->first = argument;
    list->last = argument;
    return argument;
}

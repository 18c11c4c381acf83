/* Text, {{ prints }} and {% tags %}. A task's thread. */
#include "server/chat/jinja/parser.h"

static const char CLOSING_TAGS[] = "elif else endif endfor endset endmacro endgeneration";

static const struct statement *parse_body(struct parser *parser, const char *closers);

static void expect_close(struct parser *parser)
{
    if (parser->current.kind != LEXEME_CLOSE)
        parser_fail_expecting(parser, "the end of the tag");
    parser_advance(parser);
}

/* Ends the open tag, and reads up to the name of the next tag that is one of `closers`. */
static const struct statement *parse_block(struct parser *parser, const char *closers)
{
    int line = parser->current.line;
    expect_close(parser);
    const struct statement *body = parse_body(parser, closers);
    if (parser->current.kind == LEXEME_END) {
        parser->task->line = line;
        task_fail(parser->task, "the block is never closed; expected one of: %s", closers);
    }
    return body;
}

static const struct statement *parse_framed_block(struct parser *parser, const char *closers, bool in_loop)
{
    bool was_in_loop = parser->in_loop;
    parser->in_loop = in_loop;
    parser_open_frame(parser);
    const struct statement *body = parse_block(parser, closers);
    parser_close_frame(parser);
    parser->in_loop = was_in_loop;
    return body;
}

/* A block whose output is a value, and which break and continue therefore cannot leave. */
static const struct statement *parse_captured_block(struct parser *parser, const char *closer)
{
    const struct statement *body = parse_framed_block(parser, closer, false);
    parser_expect(parser, closer);
    return body;
}

static struct statement *new_statement(struct parser *parser, enum statement_kind kind)
{
    struct statement *statement = task_allocate(parser->task, 1, sizeof *statement);
    statement->kind = kind;
    statement->line = parser->current.line;
    return statement;
}

static struct statement *parse_if(struct parser *parser)
{
    task_enter(parser->task);
    struct statement *branch = new_statement(parser, STATEMENT_IF);
    branch->condition = parse_tuple(parser, parse_disjunction);
    parser->frame->open_branches++;
    branch->body = parse_block(parser, "elif else endif");
    if (parser_accept(parser, "elif")) {
        branch->otherwise = parse_if(parser);
    } else {
        if (parser_accept(parser, "else"))
            branch->otherwise = parse_block(parser, "endif");
        parser_expect(parser, "endif");
    }
    parser->frame->open_branches--;
    task_leave(parser->task);
    return branch;
}

static const struct expression *parse_target(struct parser *parser)
{
    if (parser_accept(parser, "(")) {
        task_enter(parser->task);
        const struct expression *inner = parse_tuple(parser, parse_target);
        task_leave(parser->task);
        parser_expect(parser, ")");
        return inner;
    }
    const struct expression *variable = parser_new_name(parser, parser_expect_name(parser));
    if (!parser_accept(parser, "."))
        return variable;
    struct expression *attribute = parser_new_expression(parser, EXPRESSION_ATTRIBUTE, variable);
    attribute->name = parser_expect_name(parser);
    return attribute;
}

static void mention_assigned(struct parser *parser, const struct expression *target)
{
    if (target->kind == EXPRESSION_NAME)
        parser_mention(parser, target->name, true);
    for (const struct argument *part = target->arguments; part; part = part->next)
        mention_assigned(parser, part->value);
}

static struct statement *parse_for(struct parser *parser)
{
    struct statement *loop = new_statement(parser, STATEMENT_FOR);
    loop->target = parse_tuple(parser, parse_target);
    parser_expect(parser, "in");
    loop->value = parse_tuple(parser, parse_disjunction);
    if (parser_accept(parser, "if")) {
        parser_open_frame(parser);
        loop->condition = parse_expression(parser);
        parser_close_frame(parser);
    }
    if (parser_at(parser, "recursive"))
        task_refuse(parser->task, "a recursive loop");

    loop->body = parse_framed_block(parser, "else endfor", true);
    if (parser_accept(parser, "else"))
        loop->otherwise = parse_framed_block(parser, "endfor", parser->in_loop);
    parser_expect(parser, "endfor");
    return loop;
}

static const struct expression *parse_set_block(struct parser *parser)
{
    struct expression *capture = parser_new_expression(parser, EXPRESSION_CAPTURE, NULL);
    const struct expression *filtered = capture;
    while (parser_accept(parser, "|"))
        filtered = parse_filter(parser, filtered);
    capture->body = parse_captured_block(parser, "endset");
    return filtered;
}

static struct statement *parse_set(struct parser *parser)
{
    struct statement *set = new_statement(parser, STATEMENT_SET);
    set->target = parse_tuple(parser, parse_target);
    set->value = parser_accept(parser, "=") ? parse_tuple(parser, parse_expression) : parse_set_block(parser);
    mention_assigned(parser, set->target);
    return set;
}

static struct statement *parse_macro(struct parser *parser)
{
    struct statement *macro = new_statement(parser, STATEMENT_MACRO);
    macro->name = parser_expect_name(parser);
    parser_mention(parser, macro->name, true);
    parser_open_frame(parser);
    parser_expect(parser, "(");
    struct argument_list parameters = {0};
    while (parser_has_item(parser, &parameters, ")")) {
        struct text name = parser_expect_name(parser);
        parser_append(parser, &parameters, parser_accept(parser, "=") ? parse_expression(parser) : NULL)->name = name;
    }
    macro->parameters = parameters.first;

    bool in_macro = parser->in_macro;
    parser->in_macro = true;
    macro->body = parse_captured_block(parser, "endmacro");
    parser->in_macro = in_macro;
    parser_close_frame(parser);
    return macro;
}

/* It marks the assistant's words for training, and renders as its body. */
static struct statement *parse_generation(struct parser *parser)
{
    struct statement *print = new_statement(parser, STATEMENT_PRINT);
    struct expression *capture = parser_new_expression(parser, EXPRESSION_CAPTURE, NULL);
    capture->body = parse_captured_block(parser, "endgeneration");
    print->value = capture;
    return print;
}

/* From the tag's name up to the delimiter that ends its last tag. */
static struct statement *parse_tag(struct parser *parser)
{
    struct text name = parser_expect_name(parser);
    if (text_is(name, "if"))
        return parse_if(parser);
    if (text_is(name, "for"))
        return parse_for(parser);
    if (text_is(name, "set"))
        return parse_set(parser);
    if (text_is(name, "macro"))
        return parse_macro(parser);
    if (text_is(name, "generation"))
        return parse_generation(parser);
    if (text_is_among(name, "break continue")) {
        if (!parser->in_loop)
            task_fail(parser->task, "'%.*s' is not directly inside a loop", TEXT_FORMAT(name));
        return new_statement(parser, text_is(name, "break") ? STATEMENT_BREAK : STATEMENT_CONTINUE);
    }
    if (text_is_among(name, CLOSING_TAGS))
        task_fail(parser->task, "'%.*s' matches no open block", TEXT_FORMAT(name));
    task_refuse(parser->task, "the tag '%.*s'", TEXT_FORMAT(name));
}

/* NULL at the end of the template, or at the name of a tag that is one of `closers`. */
static struct statement *parse_statement(struct parser *parser, const char *closers)
{
    struct lexeme first = parser->current;
    if (first.kind == LEXEME_END)
        return NULL;
    parser_advance(parser);
    if (first.kind == LEXEME_OPEN_TAG && text_is_among(parser->current.text, closers))
        return NULL;

    struct statement *statement =
        first.kind == LEXEME_OPEN_TAG ? parse_tag(parser) : new_statement(parser, STATEMENT_PRINT);
    if (first.kind == LEXEME_TEXT) {
        statement->value = parser_new_constant(parser, value_string(first.text));
        return statement;
    }
    if (first.kind == LEXEME_OPEN_PRINT)
        statement->value = parse_tuple(parser, parse_expression);
    expect_close(parser);
    return statement;
}

static const struct statement *parse_body(struct parser *parser, const char *closers)
{
    task_enter(parser->task);
    struct statement *first = parse_statement(parser, closers);
    for (struct statement *last = first, *next; last; last = next) {
        next = parse_statement(parser, closers);
        last->next = next;
    }
    task_leave(parser->task);
    return first;
}

const struct statement *parse_template(struct task *task, struct text source)
{
    struct parser parser = {.task = task, .lexer = lexer_start(task, source)};
    parser_open_frame(&parser);
    parser_advance(&parser);
    return parse_body(&parser, "");
}

/* Expressions, from the tightest binding to the loosest. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/parser.h"

static bool at_string(const struct parser *parser)
{
    return parser->current.kind == LEXEME_LITERAL && parser->current.literal.kind == VALUE_STRING;
}

/* Strings side by side are one. */
static const struct expression *parse_literal(struct parser *parser)
{
    struct value literal = parser->current.literal;
    parser_advance(parser);
    for (; literal.kind == VALUE_STRING && at_string(parser); parser_advance(parser))
        literal = value_compute(parser->task, OPERATION_ADD, literal, parser->current.literal);
    return parser_new_constant(parser, literal);
}

static const struct expression *parse_name(struct parser *parser)
{
    struct text name = parser->current.text;
    if (text_is(name, "self") || (parser->in_macro && text_is_among(name, "varargs kwargs caller")))
        task_refuse(parser->task, "the special variable '%.*s'", TEXT_FORMAT(name));
    parser_advance(parser);
    if (text_is_among(name, "true True false False"))
        return parser_new_constant(parser, value_boolean(text_is_among(name, "true True")));
    if (text_is_among(name, "none None"))
        return parser_new_constant(parser, value_none());
    parser_mention(parser, name, false);
    return parser_new_name(parser, name);
}

static const struct expression *parse_collection(struct parser *parser, enum expression_kind kind, const char *closer)
{
    struct expression *collection = parser_new_expression(parser, kind, NULL);
    struct argument_list items = {0};
    while (parser_has_item(parser, &items, closer)) {
        if (kind == EXPRESSION_DICT) {
            parser_append(parser, &items, parse_expression(parser));
            parser_expect(parser, ":");
        }
        parser_append(parser, &items, parse_expression(parser));
    }
    collection->arguments = items.first;
    return collection;
}

static const struct expression *parse_primary(struct parser *parser)
{
    if (parser->current.kind == LEXEME_LITERAL)
        return parse_literal(parser);
    if (parser->current.kind == LEXEME_NAME)
        return parse_name(parser);
    if (parser_accept(parser, "["))
        return parse_collection(parser, EXPRESSION_LIST, "]");
    if (parser_accept(parser, "{"))
        return parse_collection(parser, EXPRESSION_DICT, "}");
    if (!parser_accept(parser, "("))
        parser_fail_expecting(parser, "an expression");
    if (parser_accept(parser, ")"))
        return parser_new_expression(parser, EXPRESSION_TUPLE, NULL);
    const struct expression *inner = parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return inner;
}

static bool at_keyword_argument(const struct parser *parser)
{
    struct lexer ahead = parser->lexer;
    return parser->current.kind == LEXEME_NAME && text_is(lexer_next(&ahead).text, "=");
}

/* After the opening parenthesis. */
static const struct argument *parse_arguments(struct parser *parser)
{
    struct argument_list arguments = {0};
    while (parser_has_item(parser, &arguments, ")")) {
        struct text name = text_of("");
        if (parser_at(parser, "*") || parser_at(parser, "**"))
            task_refuse(parser->task, "unpacking arguments with '*' or '**'");
        if (at_keyword_argument(parser)) {
            name = parser_expect_name(parser);
            parser_expect(parser, "=");
        } else if (arguments.last && arguments.last->name.length) {
            parser_fail_expecting(parser, "another keyword argument");
        }
        parser_append(parser, &arguments, parse_expression(parser))->name = name;
    }
    return arguments.first;
}

static const struct expression *parse_call(struct parser *parser, const struct expression *callee)
{
    struct expression *call = parser_new_expression(parser, EXPRESSION_CALL, callee);
    call->arguments = parse_arguments(parser);
    return call;
}

static const struct expression *parse_attribute(struct parser *parser, const struct expression *subject)
{
    struct expression *access = parser_new_expression(parser, EXPRESSION_ATTRIBUTE, subject);
    if (parser->current.kind == LEXEME_LITERAL && !at_string(parser)) {
        access->kind = EXPRESSION_ITEM;
        access->right = parse_literal(parser);
    } else {
        access->name = parser_expect_name(parser);
    }
    return access;
}

static const struct expression *parse_bound(struct parser *parser)
{
    bool absent = parser_at(parser, ":") || parser_at(parser, "]");
    return absent ? parser_new_constant(parser, value_none()) : parse_expression(parser);
}

static const struct expression *parse_subscript(struct parser *parser, const struct expression *subject)
{
    struct expression *access = parser_new_expression(parser, EXPRESSION_ITEM, subject);
    const struct expression *first = parse_bound(parser);
    if (parser_accept(parser, ":")) {
        struct argument_list bounds = {0};
        parser_append(parser, &bounds, first);
        parser_append(parser, &bounds, parse_bound(parser));
        parser_accept(parser, ":");
        parser_append(parser, &bounds, parse_bound(parser));
        access->kind = EXPRESSION_SLICE;
        access->arguments = bounds.first;
    } else {
        access->right = first;
    }
    parser_expect(parser, "]");
    return access;
}

static const struct expression *parse_postfix(struct parser *parser)
{
    const struct expression *result = parse_primary(parser);
    for (;;) {
        if (parser_accept(parser, "."))
            result = parse_attribute(parser, result);
        else if (parser_accept(parser, "["))
            result = parse_subscript(parser, result);
        else if (parser_accept(parser, "("))
            result = parse_call(parser, result);
        else
            return result;
    }
}

static const struct expression *parse_prefixed(struct parser *parser, enum expression_kind kind,
                                               expression_parser *parse_operand)
{
    task_enter(parser->task);
    const struct expression *operand = parse_operand(parser);
    task_leave(parser->task);
    return parser_new_expression(parser, kind, operand);
}

static const struct expression *parse_signed(struct parser *parser)
{
    if (parser_at(parser, "+"))
        task_refuse(parser->task, "a unary '+'");
    return parser_accept(parser, "-") ? parse_prefixed(parser, EXPRESSION_NEGATE, parse_signed) : parse_postfix(parser);
}

const struct expression *parse_filter(struct parser *parser, const struct expression *subject)
{
    struct expression *filter = parser_new_expression(parser, EXPRESSION_BUILTIN, subject);
    filter->builtin = builtin_filter(parser->task, parser_expect_name(parser));
    if (parser_accept(parser, "("))
        filter->arguments = parse_arguments(parser);
    return filter;
}

/* As in `x is divisibleby 3`. */
static bool at_bare_argument(const struct parser *parser)
{
    if (parser->current.kind == LEXEME_NAME)
        return !text_is_among(parser->current.text, "else or and");
    return parser->current.kind == LEXEME_LITERAL || parser_at(parser, "[") || parser_at(parser, "{");
}

static const struct expression *parse_test(struct parser *parser, const struct expression *subject)
{
    bool negated = parser_accept(parser, "not");
    struct expression *test = parser_new_expression(parser, EXPRESSION_BUILTIN, subject);
    test->builtin = builtin_test(parser->task, parser_expect_name(parser));
    if (parser_accept(parser, "("))
        test->arguments = parse_arguments(parser);
    else if (at_bare_argument(parser))
        test->arguments = parser_append(parser, &(struct argument_list){0}, parse_postfix(parser));
    return negated ? parser_new_expression(parser, EXPRESSION_NOT, test) : test;
}

static const struct expression *parse_filtered(struct parser *parser)
{
    const struct expression *result = parse_signed(parser);
    for (;;) {
        if (parser_accept(parser, "|"))
            result = parse_filter(parser, result);
        else if (parser_accept(parser, "is"))
            result = parse_test(parser, result);
        else if (parser_at(parser, "**"))
            task_refuse(parser->task, "the operator '**'");
        else
            return result;
    }
}

/* Accepts any of the operations from `first` to `last`. */
static bool accept_operation(struct parser *parser, enum operation first, enum operation last, enum operation *found)
{
    for (*found = first; *found <= last; ++*found)
        if (parser_accept(parser, operation_symbol(*found)))
            return true;
    return false;
}

static const struct expression *parse_operations(struct parser *parser, enum operation first, enum operation last,
                                                 expression_parser *parse_operand)
{
    const struct expression *result = parse_operand(parser);
    enum operation operation;
    while (accept_operation(parser, first, last, &operation)) {
        struct expression *computed = parser_new_expression(parser, EXPRESSION_COMPUTE, result);
        computed->operation = operation;
        computed->right = parse_operand(parser);
        result = computed;
    }
    return result;
}

static const struct expression *parse_product(struct parser *parser)
{
    return parse_operations(parser, OPERATION_MULTIPLY, OPERATION_MODULO, parse_filtered);
}

static const struct expression *parse_concatenation(struct parser *parser)
{
    return parse_operations(parser, OPERATION_CONCATENATE, OPERATION_CONCATENATE, parse_product);
}

static const struct expression *parse_sum(struct parser *parser)
{
    return parse_operations(parser, OPERATION_ADD, OPERATION_SUBTRACT, parse_concatenation);
}

static bool accept_comparison(struct parser *parser, enum operation *found)
{
    if (!parser_accept(parser, "not"))
        return accept_operation(parser, OPERATION_EQUAL, OPERATION_IN, found);
    parser_expect(parser, "in");
    *found = OPERATION_NOT_IN;
    return true;
}

static const struct expression *parse_comparison(struct parser *parser)
{
    const struct expression *left = parse_sum(parser);
    struct argument_list operands = {0};
    enum operation operation;
    while (accept_comparison(parser, &operation))
        parser_append(parser, &operands, parse_sum(parser))->operation = operation;
    if (!operands.first)
        return left;
    struct expression *comparison = parser_new_expression(parser, EXPRESSION_COMPARE, left);
    comparison->arguments = operands.first;
    return comparison;
}

static const struct expression *parse_negation(struct parser *parser)
{
    return parser_accept(parser, "not") ? parse_prefixed(parser, EXPRESSION_NOT, parse_negation)
                                        : parse_comparison(parser);
}

static const struct expression *parse_logic(struct parser *parser, const char *word, enum expression_kind kind,
                                            expression_parser *parse_operand)
{
    const struct expression *result = parse_operand(parser);
    while (parser_accept(parser, word)) {
        struct expression *logic = parser_new_expression(parser, kind, result);
        logic->right = parse_operand(parser);
        result = logic;
    }
    return result;
}

static const struct expression *parse_conjunction(struct parser *parser)
{
    return parse_logic(parser, "and", EXPRESSION_AND, parse_negation);
}

const struct expression *parse_disjunction(struct parser *parser)
{
    return parse_logic(parser, "or", EXPRESSION_OR, parse_conjunction);
}

const struct expression *parse_expression(struct parser *parser)
{
    task_enter(parser->task);
    const struct expression *result = parse_disjunction(parser);
    while (parser_accept(parser, "if")) {
        struct expression *choice = parser_new_expression(parser, EXPRESSION_CONDITIONAL, result);
        choice->condition = parse_disjunction(parser);
        choice->right = parser_accept(parser, "else") ? parse_expression(parser)
                                                      : parser_new_constant(parser, value_undefined(text_of("else")));
        result = choice;
    }
    task_leave(parser->task);
    return result;
}

const struct expression *parse_tuple(struct parser *parser, expression_parser *parse_item)
{
    const struct expression *first = parse_item(parser);
    if (!parser_at(parser, ","))
        return first;
    struct expression *tuple = parser_new_expression(parser, EXPRESSION_TUPLE, NULL);
    struct argument_list items = {0};
    tuple->arguments = parser_append(parser, &items, first);
    while (parser_accept(parser, ",") && parser->current.kind != LEXEME_CLOSE && !parser_at(parser, ")"))
        parser_append(parser, &items, parse_item(parser));
    return tuple;
}

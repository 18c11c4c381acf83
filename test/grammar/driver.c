/* Compiles one reply's grammar for each line of standard input, over the tokenizer in the folder that is named.
 *
 *   the fields of struct reply_form, and
 *   "texts": [...]                   each is tokenized and tried, through the masks
 *   "walks": N, "endings": [...]     N random replies; now and then one of the endings is tried, so that they finish
 *   "check": true                    compares each mask with trying every token
 *
 * The answer is a line with "error", or with "needed", "compile_seconds", "matches", "walks" and "mask_seconds". A walk
 * is a list of {"text"} and {"arguments"}, or null if it did not finish. Times are the thread's CPU time. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"
#include "server/chat/output_parser.h"
#include "server/chat/tool_grammar.h"

enum { MAX_WALK_TOKENS = 1500 };

static struct tokenizer *tokenizer;
static struct error err;
static int32_t stop;
static uint32_t *mask;
static size_t mask_words;

struct trial {
    const cJSON *request;
    struct grammar *grammar;
    struct grammar_matcher *matcher;
    cJSON *mask_seconds;
};

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "%s (%s)\n", what, err.message);
    exit(EXIT_FAILURE);
}

static void require(bool condition, const char *what)
{
    if (!condition)
        fail(what);
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool is_set(const cJSON *request, const char *key)
{
    return cJSON_IsTrue(json_get(request, key));
}

static bool is_allowed(int32_t token)
{
    return mask[token / 32] >> (token % 32) & 1;
}

static void restart(struct trial *trial)
{
    grammar_matcher_free(trial->matcher);
    trial->matcher = grammar_matcher_new(trial->grammar, &stop, 1);
}

static void fill_mask(struct trial *trial)
{
    double start = cpu_seconds();
    require(grammar_matcher_fill_mask(trial->matcher, mask, mask_words, &err), "no mask");
    cJSON_AddItemToArray(trial->mask_seconds, cJSON_CreateNumber(cpu_seconds() - start));
    for (int32_t token = is_set(trial->request, "check") ? 32 * (int32_t)mask_words : 0; token--;) {
        bool accepted = grammar_matcher_accept(trial->matcher, token, &err);
        require(accepted == is_allowed(token), "the mask and the matcher disagree");
        grammar_matcher_rollback(trial->matcher, accepted);
    }
}

static struct token_list encode(const cJSON *text)
{
    struct buffer bytes = {0};
    struct token_list tokens = {0};
    json_append_string(&bytes, text->valuestring);
    require(tokenizer_encode(tokenizer, buffer_text(&bytes), bytes.length, &tokens, &err), "no tokens");
    buffer_free(&bytes);
    return tokens;
}

static bool matches(struct trial *trial, const cJSON *text)
{
    struct token_list tokens = encode(text);
    token_list_append(&tokens, stop);
    restart(trial);
    bool allowed = true;
    for (size_t i = 0; i < tokens.count && allowed; i++) {
        fill_mask(trial);
        allowed = is_allowed(tokens.ids[i]);
        require(grammar_matcher_accept(trial->matcher, tokens.ids[i], &err) == allowed, "the mask was wrong");
    }
    free(tokens.ids);
    return allowed;
}

static int32_t draw_token(unsigned short *noise)
{
    long count = 0;
    for (size_t i = 0; i < mask_words; i++)
        count += __builtin_popcount(mask[i]);
    if (!count)
        fail("a dead end");
    int32_t token = 0;
    for (long skipped = nrand48(noise) % count; !is_allowed(token) || skipped--;)
        token++;
    return token;
}

/* Takes all of the ending or none of it. */
static void try_ending(struct trial *trial, const cJSON *ending, struct token_list *reply)
{
    struct token_list tokens = encode(ending);
    size_t taken = 0;
    while (taken < tokens.count && grammar_matcher_accept(trial->matcher, tokens.ids[taken], &err))
        taken++;
    if (taken < tokens.count)
        grammar_matcher_rollback(trial->matcher, (int)taken);
    for (size_t i = 0; taken == tokens.count && i < taken; i++)
        token_list_append(reply, tokens.ids[i]);
    free(tokens.ids);
}

/* The reply as the daemon's parser reads it. */
static cJSON *describe(const struct trial *trial, const struct token_list *reply)
{
    struct output output = {0};
    struct output_options options = {
        .constrained = true, .skip_special_tokens = true, .calls.tools = json_get(trial->request, "tools")};
    struct output_parser *parser = output_parser_new(tokenizer, &options, &output);
    struct buffer bytes = {0};
    for (size_t i = 0, length; i < reply->count; i++) {
        const char *token = tokenizer_bytes(tokenizer, reply->ids[i], &length);
        buffer_append(&bytes, token, length);
        output_parser_feed(parser, reply->ids[i]);
    }
    output_parser_finish(parser, false);
    require(utf8_valid_length(bytes.data, bytes.length) == bytes.length, "the reply is not UTF-8");
    require(!output_parser_facts(parser).repaired, "a call needed repair");
    cJSON *parts = cJSON_CreateArray();
    for (const struct output_part *part = output.parts; part < output.parts + output.count; part++) {
        cJSON *described = cJSON_CreateObject();
        cJSON_AddItemToObject(described, part->kind == OUTPUT_CALL ? "arguments" : "text",
                              json_new_string(buffer_text(&part->text), part->text.length));
        cJSON_AddItemToArray(parts, described);
    }
    buffer_free(&bytes);
    output_parser_free(parser);
    output_free(&output);
    return parts;
}

static bool has_ended(const struct token_list *reply)
{
    return reply->count && reply->ids[reply->count - 1] == stop;
}

static cJSON *walk(struct trial *trial, int seed)
{
    const cJSON *endings = json_get(trial->request, "endings");
    unsigned short noise[3] = {1, (unsigned short)seed, (unsigned short)(seed * 31)};
    struct token_list reply = {0};
    restart(trial);
    while (reply.count < MAX_WALK_TOKENS && !has_ended(&reply)) {
        if (cJSON_GetArraySize(endings) && nrand48(noise) % 2) {
            try_ending(trial, cJSON_GetArrayItem(endings, (int)(nrand48(noise) % cJSON_GetArraySize(endings))), &reply);
            continue;
        }
        fill_mask(trial);
        token_list_append(&reply, draw_token(noise));
        require(grammar_matcher_accept(trial->matcher, reply.ids[reply.count - 1], &err), "the mask was wrong");
    }
    cJSON *description = has_ended(&reply) ? describe(trial, &reply) : cJSON_CreateNull();
    free(reply.ids);
    return description;
}

static void try_grammar(struct grammar *grammar, const cJSON *request, cJSON *answer)
{
    struct trial trial = {request, grammar, .mask_seconds = cJSON_AddArrayToObject(answer, "mask_seconds")};
    cJSON *verdicts = cJSON_AddArrayToObject(answer, "matches"), *walks = cJSON_AddArrayToObject(answer, "walks");
    const cJSON *text, *texts = json_get(request, "texts");
    cJSON_ArrayForEach(text, texts)
        cJSON_AddItemToArray(verdicts, cJSON_CreateBool(matches(&trial, text)));
    int64_t count = 0;
    json_to_integer(json_get(request, "walks"), &count);
    for (int seed = 0; seed < count; seed++)
        cJSON_AddItemToArray(walks, walk(&trial, seed));
    grammar_matcher_free(trial.matcher);
}

static void serve(const struct grammar_vocabulary *vocabulary, const cJSON *request)
{
    struct reply_form form = {
        .tools = json_get(request, "tools"),
        .call_required = is_set(request, "call_required"),
        .called_tool = json_get_string(request, "called_tool"),
        .single_call = is_set(request, "single_call"),
        .json = is_set(request, "json"),
        .schema = json_get(request, "schema"),
    };
    cJSON *answer = cJSON_CreateObject();
    struct grammar *grammar;
    double start = cpu_seconds();
    if (tool_grammar_compile(vocabulary, &form, &grammar, &err))
        cJSON_AddBoolToObject(answer, "needed", grammar != NULL);
    else
        cJSON_AddStringToObject(answer, "error", err.message);
    cJSON_AddNumberToObject(answer, "compile_seconds", cpu_seconds() - start);
    if (grammar)
        try_grammar(grammar, request, answer);
    struct buffer line = {0};
    json_print(&line, answer, JSON_COMPACT);
    puts(buffer_text(&line));
    fflush(stdout);
    buffer_free(&line);
    cJSON_Delete(answer);
    grammar_release(grammar);
}

int main(int argc, char **argv)
{
    require(argc == 2 && (tokenizer = tokenizer_open(argv[1], &err)), "usage: driver FOLDER");
    struct grammar_vocabulary *vocabulary = grammar_vocabulary_new(tokenizer, &err);
    require(vocabulary, "no vocabulary");
    stop = tokenizer_find_added(tokenizer, "<|im_end|>");
    mask_words = (size_t)tokenizer_size(tokenizer) / 32 + 2;
    mask = memory_new(mask_words, sizeof *mask);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        cJSON *request = json_parse(line, (size_t)length, &err);
        require(request, "no request");
        serve(vocabulary, request);
        cJSON_Delete(request);
    }
    free(line);
    free(mask);
    grammar_vocabulary_free(vocabulary);
    tokenizer_close(tokenizer);
    return EXIT_SUCCESS;
}

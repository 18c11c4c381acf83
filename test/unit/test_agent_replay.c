/* Replays generated agent conversations through the published templates, the tokenizer, the boundaries and the
 * scheduler, and compares the tokens prefilled with the least that the template allows: those of each prompt that no
 * earlier prompt or output starts with. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "kernels/noise.h"
#include "server/chat/boundaries.h"
#include "server/chat/prompt.h"
#include "test/unit/support/dry_run.h"

#define TEST_MODEL "test/models/tiny"

enum {
    AGENTS = 32,
    PREAMBLE_TOKENS = 20000, /* at least, of system text and tools */
    TOOLS = 24,
    TOOL_STEPS = 40,
    FOLLOW_UPS = 2,
    STEPS_PER_FOLLOW_UP = 3,
    ONE_RETRY_IN = 10,
    PROJECTS = 4, /* agents of one project have the same system text */
};

static const double BLOCK_SECONDS = 0.0014; /* 1.5 GB/s, as into host memory that is touched for the first time */

struct agent {
    struct conversation conversation;
    struct token_list latest; /* its last prompt, then the output that it is given */
    int prompt_len;
    int steps_left, follow_ups_left;
    int submissions;
};

static struct tokenizer *tokenizer;
static struct turn_markers markers;
static struct chat_template *chat_template;
static struct dry_run run;
static struct agent agents[AGENTS];
static bool echoes_reasoning;
static long least, prompt_tokens;
static struct error err;

static const char *words(uint64_t seed, int count)
{
    static const char *const list[] = {"the",  "file", "is",     "open",   "code",  "test", "and",
                                       "call", "with", "number", "of",     "line",  "a",    "result",
                                       "to",   "name", "42",     "value,", "done.", "in"};
    static struct buffer text;
    buffer_truncate(&text, 0);
    for (int i = 0; i < count; i++)
        buffer_printf(&text, "%s%s", i ? " " : "", list[noise_bits(seed, i) % (sizeof list / sizeof *list)]);
    return buffer_text(&text);
}

/* Between `least_words` and twice as many, and different at every call. */
static const char *fresh_words(int least_words)
{
    static uint64_t calls;
    uint64_t seed = noise_mix(++calls);
    return words(seed, least_words + (int)(seed % least_words));
}

static void add_preamble(struct conversation *conversation, int project)
{
    for (int i = 0; i < TOOLS; i++) {
        char *text =
            string_format("{\"type\": \"function\", \"function\": {\"name\": \"tool%d\", \"description\": \"%s\"}}", i,
                          words(i, 150));
        cJSON *tool = json_parse(text, strlen(text), &err);
        conversation_add_tool(conversation, tool);
        cJSON_Delete(tool);
        free(text);
    }
    message_add_text(conversation_add_message(conversation, ROLE_SYSTEM), words(TOOLS + project, 9000));
}

static void encode(const char *text, size_t length, struct token_list *tokens)
{
    if (!tokenizer_encode(tokenizer, text, length, tokens, &err))
        cr_assert_fail("%s", err.message);
}

/* Adds the assistant's next message to the conversation, and what the model writes for it to `tokens`. */
static void add_reply(struct agent *agent, struct token_list *tokens)
{
    struct message *message = conversation_add_message(&agent->conversation, ROLE_ASSISTANT);
    struct buffer output = {0};
    const char *reasoning = fresh_words(40);
    buffer_printf(&output, "%s\n</think>\n\n", reasoning);
    message_add_reasoning(message, echoes_reasoning ? reasoning : NULL);
    if (agent->steps_left) {
        const char *path = fresh_words(8);
        cJSON *arguments = cJSON_CreateObject();
        cJSON_AddStringToObject(arguments, "path", path);
        message_add_call(message, NULL, "tool1", arguments);
        cJSON_Delete(arguments);
        buffer_printf(&output,
                      "<tool_call>\n<function=tool1>\n<parameter=path>\n%s\n</parameter>\n</function>\n</tool_call>",
                      path);
    } else {
        message_add_text(message, fresh_words(60));
        buffer_append_text(&output, buffer_text(&message->text));
    }
    buffer_append_text(&output, "<|im_end|>");
    encode(output.data, output.length, tokens);
    buffer_free(&output);
}

static int common_prefix(const struct token_list *a, const struct token_list *b)
{
    size_t length = 0;
    while (length < a->count && length < b->count && a->ids[length] == b->ids[length])
        length++;
    return (int)length;
}

/* An agent's earlier requests share no more with its next one than its latest does. */
static void count_least(const struct token_list *prompt)
{
    int known = 0;
    for (int i = 0; i < AGENTS; i++) {
        int shared = common_prefix(prompt, &agents[i].latest);
        known = MAX(known, shared);
    }
    least += MAX(1, (int)prompt->count - known);
    prompt_tokens += (long)prompt->count;
}

static void submit(struct agent *agent)
{
    int boundaries[MAX_BOUNDARIES];
    struct token_list prompt = {agent->latest.ids, agent->prompt_len, 0};
    int32_t stop = tokenizer_find_added(tokenizer, "<|im_end|>");
    dry_run_submit(&run, (struct engine_request){
                             .id = (uint64_t)agent->submissions++ * AGENTS + (agent - agents),
                             .prompt = prompt.ids,
                             .prompt_len = agent->prompt_len,
                             .max_tokens = (int)agent->latest.count,
                             .stop_tokens = &stop,
                             .stop_token_count = 1,
                             .sampling.seed = agent - agents,
                             .boundaries = boundaries,
                             .boundary_count = boundaries_find(&markers, &prompt, boundaries),
                         });
}

static void ask(struct agent *agent)
{
    struct prompt prompt;
    if (!prompt_build(&prompt, chat_template, tokenizer, &agent->conversation, &err))
        cr_assert_fail("%s", err.message);
    count_least(&prompt.tokens);
    free(agent->latest.ids);
    agent->latest = prompt.tokens;
    agent->prompt_len = (int)prompt.tokens.count;
    buffer_free(&prompt.text);
    add_reply(agent, &agent->latest);
    submit(agent);
}

static void go_on(struct agent *agent, uint64_t ended_id)
{
    if (noise_mix(ended_id + 1) % ONE_RETRY_IN == 0) {
        count_least(&(struct token_list){agent->latest.ids, agent->prompt_len, 0});
        submit(agent);
    } else if (agent->steps_left) {
        agent->steps_left--;
        message_add_text(conversation_add_message(&agent->conversation, ROLE_TOOL), fresh_words(80));
        ask(agent);
    } else if (agent->follow_ups_left) {
        agent->follow_ups_left--;
        agent->steps_left = STEPS_PER_FOLLOW_UP;
        message_add_text(conversation_add_message(&agent->conversation, ROLE_USER), fresh_words(20));
        ask(agent);
    }
}

static int32_t draw(uint64_t agent, int position)
{
    const struct token_list *tokens = &agents[agent].latest;
    return (size_t)position < tokens->count ? tokens->ids[position] : 0;
}

static void start_agent(struct agent *agent, int project)
{
    *agent = (struct agent){
        .conversation.add_generation_prompt = true, .steps_left = TOOL_STEPS, .follow_ups_left = FOLLOW_UPS};
    add_preamble(&agent->conversation, project);
    message_add_text(conversation_add_message(&agent->conversation, ROLE_USER), fresh_words(40));
    ask(agent);
    cr_assert_gt(agent->prompt_len, PREAMBLE_TOKENS);
}

/* NULL is the test model's own. */
static void open_template(const char *name)
{
    const char *folder = getenv("DELTAD_MODEL_DATA");
    char *path = name ? string_format("%s/%s", folder ? folder : "../shared/model-data", name) : NULL;
    bool absent = path && access(path, R_OK) != 0;
    chat_template = absent ? NULL : chat_template_open(TEST_MODEL, path, &err);
    free(path);
    if (absent)
        cr_skip_test("the published templates are absent");
    tokenizer = tokenizer_open(TEST_MODEL, &err);
    cr_assert(chat_template && tokenizer && turn_markers_open(&markers, tokenizer, &err), "%s", err.message);
}

static void replay(const char *template_name, bool with_reasoning, int blocks, int host_blocks)
{
    open_template(template_name);
    echoes_reasoning = with_reasoning;
    dry_run_open(&run, blocks, host_blocks);
    run.draw = draw;
    run.block_seconds = BLOCK_SECONDS;
    for (int i = 0; i < AGENTS; i++)
        start_agent(&agents[i], i % PROJECTS);
    while (!scheduler_idle(run.scheduler)) {
        dry_run_turn(&run);
        for (size_t i = 0; i < run.events.count; i++)
            if (run.events.items[i].kind == EVENT_END)
                go_on(&agents[run.events.items[i].id % AGENTS], run.events.items[i].id);
        event_list_clear(&run.events);
    }

    double excess = (double)run.prefilled / (double)least - 1;
    printf("%s, reasoning %s, %d blocks: %ld prompt tokens, %ld prefilled, %ld at least: %+.2f%%; %lu from the host\n",
           template_name ? template_name : "the test model's template", with_reasoning ? "sent back" : "dropped",
           blocks, prompt_tokens, run.prefilled, least, 100 * excess, scheduler_stats(run.scheduler).fetched_tokens);
    cr_assert(excess >= 0 && excess <= 0.05);
}

static void clean_up(void)
{
    if (!chat_template)
        return;
    dry_run_close(&run);
    for (int i = 0; i < AGENTS; i++) {
        conversation_free(&agents[i].conversation);
        free(agents[i].latest.ids);
    }
    turn_markers_close(&markers);
    tokenizer_close(tokenizer);
    chat_template_close(chat_template);
}

TestSuite(agent_replay, .fini = clean_up, .timeout = 600);

Test(agent_replay, prefills_little_more_than_it_must_under_the_3_5_template)
{
    replay("Qwen3.5-4B-and-larger.chat_template.jinja", true, DRY_RUN_BLOCKS, DRY_RUN_HOST_BLOCKS);
}

Test(agent_replay, prefills_little_more_than_it_must_under_the_3_8_template)
{
    replay("Qwen3.8.chat_template.jinja", true, DRY_RUN_BLOCKS, DRY_RUN_HOST_BLOCKS);
}

Test(agent_replay, prefills_little_more_than_it_must_when_the_client_drops_reasoning)
{
    replay("Qwen3.8.chat_template.jinja", false, DRY_RUN_BLOCKS, DRY_RUN_HOST_BLOCKS);
}

Test(agent_replay, prefills_little_more_than_it_must_when_only_the_host_can_hold_every_agent)
{
    replay(NULL, true, DRY_RUN_BLOCKS / 4, 2 * DRY_RUN_HOST_BLOCKS);
}

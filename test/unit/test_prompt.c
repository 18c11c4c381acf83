#include <criterion/criterion.h>
#include <pthread.h>
#include <string.h>

#include "server/chat/prompt.h"

enum { THREADS = 4, RENDERS = 200 };

static struct tokenizer *tokenizer;
static struct chat_template *chat_template;
static struct conversation conversation;
static struct prompt prompt;

static void set_up(void)
{
    struct error err;
    tokenizer = tokenizer_open("test/models/tiny", &err);
    cr_assert_not_null(tokenizer, "%s", err.message);
    chat_template = chat_template_open("test/models/tiny", NULL, &err);
    cr_assert_not_null(chat_template, "%s", err.message);
    message_add_text(conversation_add_message(&conversation, ROLE_USER), "What is this?");
    conversation.add_generation_prompt = true;
}

static void tear_down(void)
{
    prompt_free(&prompt);
    conversation_free(&conversation);
    chat_template_close(chat_template);
    tokenizer_close(tokenizer);
}

TestSuite(prompt, .init = set_up, .fini = tear_down);

static void build(void)
{
    struct error err;
    prompt_free(&prompt);
    cr_assert(prompt_build(&prompt, chat_template, tokenizer, &conversation, &err), "%s", err.message);
}

static void set_thinking(bool enabled)
{
    cJSON *value = cJSON_CreateBool(enabled);
    conversation_set_kwarg(&conversation, "enable_thinking", value);
    cJSON_Delete(value);
}

Test(prompt, the_last_thinking_switch_decides_where_the_output_starts)
{
    set_thinking(true);
    build();
    cr_expect(prompt.starts_in_reasoning);
    set_thinking(false);
    build();
    cr_expect_not(prompt.starts_in_reasoning);
}

Test(prompt, a_tag_that_the_user_typed_opens_no_reasoning)
{
    message_add_text(conversation.messages, "<think>");
    conversation.add_generation_prompt = false;
    build();
    cr_expect_not(prompt.starts_in_reasoning);
}

Test(prompt, the_tokens_spell_the_text)
{
    build();
    struct buffer spelled = {0};
    for (size_t i = 0; i < prompt.tokens.count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(tokenizer, prompt.tokens.ids[i], &length);
        buffer_append(&spelled, bytes, length);
    }
    cr_expect_str_eq(buffer_text(&spelled), buffer_text(&prompt.text));
    cr_expect_eq(prompt.tokens.ids[0], tokenizer_find_added(tokenizer, "<|im_start|>"));
    buffer_free(&spelled);
}

static void *count_equal_renders(void *count)
{
    for (int i = 0; i < RENDERS; i++) {
        struct buffer text = {0};
        struct error err;
        *(int *)count += chat_template_render(chat_template, &conversation, &text, &err) &&
                         strcmp(buffer_text(&text), buffer_text(&prompt.text)) == 0;
        buffer_free(&text);
    }
    return NULL;
}

Test(prompt, threads_share_one_template)
{
    pthread_t threads[THREADS];
    int counts[THREADS] = {0};
    build();
    for (int i = 0; i < THREADS; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, count_equal_renders, &counts[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        cr_expect_eq(counts[i], RENDERS);
    }
}

#include "engine/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <sys/param.h>

#include "engine/base/buffer.h"
#include "engine/base/memory.h"

/* Unicode's White_Space, which is what a tokenizer's pattern means by \s. PCRE2's own \s also takes U+180E. */
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

/* One match may run over the whole text and back, more than once. */
enum { BASE_MATCH_STEPS = 10 * 1000 * 1000, MATCH_STEPS_PER_BYTE = 8 };

struct splitter {
    pcre2_code *code;
};

static void translate_pattern(struct buffer *out, const char *pattern)
{
    bool in_class = false;
    for (const char *at = pattern; *at; at++) {
        if (*at != '\\' || !at[1]) {
            in_class = *at == '[' || (in_class && *at != ']');
            buffer_append_byte(out, *at);
        } else if (*++at == 's') {
            buffer_append_text(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
        } else if (*at == 'S' && !in_class) {
            buffer_append_text(out, "[^" WHITE_SPACE "]");
        } else {
            buffer_append(out, at - 1, 2);
        }
    }
}

static void describe_failure(struct error *err, const char *what, int status)
{
    PCRE2_UCHAR cause[ERROR_MESSAGE_BYTES];
    pcre2_get_error_message(status, cause, sizeof cause);
    error_format(err, ERROR_INVALID, "%s: %s", what, (const char *)cause);
}

struct splitter *splitter_open(const char *pattern, struct error *err)
{
    struct buffer translated = {0};
    translate_pattern(&translated, pattern);
    int status;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)buffer_text(&translated), translated.length, PCRE2_UTF | PCRE2_UCP,
                                     &status, &offset, NULL);
    buffer_free(&translated);
    if (!code) {
        describe_failure(err, "the pre_tokenizer's pattern does not compile", status);
        return NULL;
    }
    /* Where executable memory is forbidden this fails, and the same matches are found more slowly. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    return memory_copy(&(struct splitter){code}, 1, sizeof(struct splitter));
}

void splitter_close(struct splitter *splitter)
{
    if (splitter)
        pcre2_code_free(splitter->code);
    free(splitter);
}

bool splitter_run(const struct splitter *splitter, const char *text, size_t length, splitter_visit *visit,
                  void *context, struct error *err)
{
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    if (!match || !limits)
        memory_exhausted();
    pcre2_set_match_limit(limits, (uint32_t)MIN(BASE_MATCH_STEPS + MATCH_STEPS_PER_BYTE * length, UINT32_MAX));
    size_t at = 0;
    int status;
    while ((status = pcre2_match(splitter->code, (PCRE2_SPTR)text, length, at, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY,
                                 match, limits)) >= 0) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(match);
        if (bounds[0] > at)
            visit(context, text + at, bounds[0] - at);
        visit(context, text + bounds[0], bounds[1] - bounds[0]);
        at = bounds[1];
    }
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);

    if (status != PCRE2_ERROR_NOMATCH) {
        describe_failure(err, "cannot split the text into words", status);
        return false;
    }
    if (at < length)
        visit(context, text + at, length - at);
    return true;
}

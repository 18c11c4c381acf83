#include "server/page/page.h"

#include <string.h>

/* Defines `symbol` as a file's text. The Makefile states the dependency, which the compiler cannot see. */
#define EMBED(symbol, name)                                                                                            \
    extern const char(symbol)[];                                                                                       \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"server/page/" name "\"\n.byte 0\n.popsection")

EMBED(page_html, "index.html");
EMBED(page_style, "style.css");
EMBED(page_chat, "chat.js");
EMBED(page_markdown, "markdown.js");
EMBED(page_charts, "charts.js");

#define JAVASCRIPT "text/javascript; charset=utf-8"

static const struct file {
    const char *name, *content_type, *text;
} files[] = {
    {"index.html", "text/html; charset=utf-8", page_html},
    {"style.css", "text/css; charset=utf-8", page_style},
    {"chat.js", JAVASCRIPT, page_chat},
    {"markdown.js", JAVASCRIPT, page_markdown},
    {"charts.js", JAVASCRIPT, page_charts},
};

bool page_send(struct exchange *exchange, const char *name)
{
    for (const struct file *file = files; file < files + sizeof files / sizeof *files; file++) {
        if (strcmp(file->name, name) != 0)
            continue;
        struct buffer body = {0};
        buffer_append_text(&body, file->text);
        exchange_reply(exchange, HTTP_OK, file->content_type, &body);
        return true;
    }
    return false;
}

/* The progress of a for loop, which its body sees as `loop`. A task's thread. */
#pragma once

#include "server/chat/jinja/render.h"

struct loop *loop_start(struct task *task, const struct scope *scope, const struct statement *statement);
/* The scope of the next turn, with the target and `loop` set, or NULL after the last. */
struct scope *loop_next(struct task *task, struct loop *loop);
struct value loop_attribute(struct task *task, struct loop *loop, struct text name);

/* The markup that prompts and outputs share. Each tag is one added token. */
#pragma once

#define TAG_START_TURN "<|im_start|>"
#define TAG_OPEN_REASONING "<think>"
#define TAG_CLOSE_REASONING "</think>"
#define TAG_OPEN_CALL "<tool_call>"
#define TAG_CLOSE_CALL "</tool_call>"
#define TAG_OPEN_RESULT "<tool_response>"
#define TAG_CLOSE_RESULT "</tool_response>"

/* The markup that prompts and outputs share. Each tag is one added token. */
#pragma once

#define TAG_START_TURN "<|im_start|>"
#define TAG_OPEN_REASONING "<think>"
#define TAG_CLOSE_REASONING "</think>"

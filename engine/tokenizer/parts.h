/* What a tokenizer is made of: filled by a loader, then only read. Private to this folder. */
#pragma once

#include "engine/tokenizer/bpe.h"
#include "engine/tokenizer/splitter.h"
#include "engine/tokenizer/vocabulary.h"

struct tokenizer {
    struct vocabulary vocabulary;
    bool normalizes; /* to NFC */
    struct splitter *splitter;
    struct bpe bpe;
};

/* Appends what escaped text means. */
void tokenizer_unescape(const char *text, size_t length, struct buffer *out);

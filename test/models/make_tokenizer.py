"""Learns the test model's tokenizer from generated chats. The model must be trained again afterwards."""

import random
import re

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from chats import random_chat
from checkpoints import END_OF_TEXT, TEST_MODEL, write_json
from wire_format import render

SAMPLE_CHATS = 5000
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen's added tokens in their published order, in runs that are special or not.
ADDED_TOKENS = (
    (True, "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>"),
    (True, "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"),
    (False, "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|>"),
    (False, "<|file_sep|> <tool_response> </tool_response> <think> </think>"),
)


def learn_tokenizer() -> Tokenizer:
    added = [
        AddedToken(text, special=special, normalized=False) for special, run in ADDED_TOKENS for text in run.split()
    ]
    any_added = re.compile("|".join(re.escape(token.content) for token in added))
    rng = random.Random(0)
    pieces = [piece for _ in range(SAMPLE_CHATS) for piece in any_added.split(render(random_chat(rng)))]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=END_OF_TEXT, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    tokenizer.add_tokens(added)
    return tokenizer


def main() -> None:
    tokenizer = learn_tokenizer()
    tokenizer.save(str(TEST_MODEL / "tokenizer.json"), pretty=False)
    added = {
        str(token_id): {"content": token.content, "special": token.special, "normalized": False}
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
    }
    write_json(
        TEST_MODEL / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "added_tokens_decoder": added,
        },
    )
    write_json(
        TEST_MODEL / "generation_config.json",
        {
            "eos_token_id": [tokenizer.token_to_id("<|im_end|>"), END_OF_TEXT],
            "pad_token_id": END_OF_TEXT,
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 20,
            "top_p": 0.95,
        },
    )


if __name__ == "__main__":
    main()

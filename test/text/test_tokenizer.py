"""Our tokens against the `tokenizers` package, with the test model's merges and with the published ones."""

import json
import random
import subprocess
import sys
import unicodedata
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from harness import BINARY, MODEL_DATA, PATIENCE_SECONDS, ROOT, TEST_MODEL

pytestmark = pytest.mark.sweep

ENCODE = BINARY.parent / "test" / "text" / "encode"
PUBLISHED_BASE_TOKENS = 248044
WHITESPACE = "\t\n\v\f\r \x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"

SAMPLES = {
    "scripts": [
        "The quick brown fox didn't, WON'T and they'Ll've 'ſ 'd",
        "Zwölf Boxkämpfer; œuvre déjà; İstanbul'da ığdır; Tiếng Việt có dấu",
        "Съешь же ещё этих мягких булок. Ξεσκεπάζω την ψυχοφθόρα. Բարեւ გამარჯობა",
        "今天天气很好，我们去公园吧。吾輩は猫である。ｶﾞｷﾞ 다람쥐 헌 쳇바퀴 𠮷野家",
        "مَرْحَبًا بِالْعَالَمِ ١٢٣ שָׁלוֹם עוֹלָם می\u200cخواهم",
        "नमस्ते दुनिया क़लम বাংলা ভাষা தமிழ் ಕನ್ನಡ മലയാളം සිංහල",
        "สวัสดีครับ น้ำ ພາສາລາວ ភាសាខ្មែរ မြန်မာ བོད་ཡིག ሰላም ᠮᠣᠩᠭᠣᠯ\u180eᠠ ᏣᎳᎩ",
    ],
    "emoji": ["👩\u200d👩\u200d👧 👍🏽🇫🇷 ❤\ufe0f 1\ufe0f\u20e3 ok😀ok", "🏴\U000e0067\U000e0062\U000e007f"],
    "code": [
        Path(__file__).read_text(encoding="utf-8"),
        (ROOT / "engine" / "tokenizer" / "bpe.c").read_text(encoding="utf-8"),
        '{"a":[1e-5,1234567890]}\r\n\r\n\tx=½²Ⅷ;;\n\n\0nul\0',
    ],
    "whitespace": [""] + [f"{a}x{a}{b}y {a}{b}!{a}{a}\n{b} {b}" for a in WHITESPACE for b in WHITESPACE],
    "marks": [
        "e\u0301 \u0301a q\u0307\u0323 s\u0307\u0323 \u212b \u2126 \u0344 \u0f73 \ufb2c \U0001d160 =\u0338",
        "\u1112\u1161\u11ab \uac00\u11a8 \uac00\u11a7 \U00011935\U00011930 a\u1dfa\u0323",
        "Z" + "\u0351\u036b\u0343\u0334\u0316" * 200,
    ],
    "added tokens": [
        "<|im_start|>user\nhi<|im_end|>\n<think>\n\n</think> <tool_call><function=f></tool_call>",
        "<<think>> <think <|im_end| <|im_end|><|im_end|> <think>\u0338 e<think>\u0301",
    ],
    "endless words": [unit * 50_000 for unit in ("a", "ab", "the", " ", "\n ", "=", "语", "\u0301\u0323")],
}


def run_encode(folder, texts):
    return subprocess.run(
        [ENCODE, folder], input=json.dumps(texts).encode(), capture_output=True, timeout=PATIENCE_SECONDS, check=False
    )


def encode(folder, texts):
    """[ids, decoded text] for each text."""
    result = run_encode(folder, texts)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_equal_to_reference(folder, texts):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text, ours in zip(texts, encode(folder, texts), strict=True):
        ids = reference.encode(text).ids
        if ours != [ids, reference.decode(ids)]:
            pytest.fail(f"{text[:300]!a} gave {ours[0][:100]}, not {ids[:100]}")


def read_definition():
    return json.loads((TEST_MODEL / "tokenizer.json").read_bytes())


def write_definition(folder, definition):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The published merges, pattern and added tokens. Ids are the 256 bytes, then one for each merge."""
    if not MODEL_DATA.is_dir():
        pytest.skip(f"no published merges in {MODEL_DATA}")
    merges = (MODEL_DATA / "Qwen3.5.merges.txt").read_text(encoding="utf-8").splitlines()
    config = json.loads((MODEL_DATA / "Qwen3.5-0.8B.tokenizer_config.json").read_bytes())
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in merges]
    tokens += [f"[unmerged{index}]" for index in range(len(tokens), PUBLISHED_BASE_TOKENS)]

    definition = read_definition()
    definition["model"].update(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = config["pretokenize_regex"]
    definition["added_tokens"] = [{"id": int(key), **token} for key, token in config["added_tokens_decoder"].items()]
    return write_definition(tmp_path_factory.mktemp("published"), definition)


@pytest.fixture(params=["test model", "published"])
def folder(request):
    return TEST_MODEL if request.param == "test model" else request.getfixturevalue("published")


@pytest.mark.parametrize("kind", SAMPLES)
def test_samples_equal_the_reference(folder, kind):
    assert_equal_to_reference(folder, SAMPLES[kind])


def test_random_strings_equal_the_reference(folder):
    rng = random.Random(0)
    prose = " ".join(text for kind in ("scripts", "emoji", "marks", "added tokens") for text in SAMPLES[kind])

    def piece():
        start = rng.randrange(len(prose))
        return rng.choice(
            [prose[start : start + rng.randint(1, 12)], rng.choice(WHITESPACE), chr(rng.randrange(0x370))]
        )

    assert_equal_to_reference(folder, ["".join(piece() for _ in range(rng.randint(1, 20))) for _ in range(5000)])


def test_long_random_words_equal_the_reference(folder):
    rng = random.Random(0)
    alphabets = ["ab", "etaoinshr", "  \t", "=-", "的一是不了人"]
    assert_equal_to_reference(
        folder, ["".join(rng.choices(each, k=rng.randrange(4000, 40_000))) for each in alphabets * 4]
    )


def test_a_word_whose_end_decides_all_its_tokens_equals_the_reference(tmp_path):
    """Each pair of neighbours merges before the pair to its left, so the word pairs up from its far end."""
    definition = read_definition()
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    word = "".join(chr(0x4E00 + i) for i in range(3001))
    letters = [spell(character)[0][0] for character in word]
    merges = [*sorted({(letter[0], letter[1]) for letter in letters}), *((letter[:2], letter[2]) for letter in letters)]
    merges += reversed(list(pairwise(letters)))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    definition["model"].update(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    definition["added_tokens"] = []
    assert_equal_to_reference(write_definition(tmp_path, definition), [word, word[:-1]])


@pytest.mark.lengthy
def test_white_space_as_long_as_the_largest_body_is_split():
    text = " " * (16 << 20)
    assert encode(TEST_MODEL, [text])[0][1] == text


@pytest.mark.lengthy
def test_every_character_equals_the_reference(published):
    """Letters newer than Unicode 14 depend on the age of PCRE2. Ideographs and private use are sampled."""
    database = unicodedata if int(unicodedata.unidata_version.split(".")[0]) <= 14 else unicodedata.ucd_3_2_0
    everything = (chr(code) for code in range(sys.maxunicode + 1))
    known = [c for c in everything if database.category(c) not in ("Cn", "Cs")]
    chosen = [c for c in known if unicodedata.name(c, "CJK").split()[0] != "CJK" or ord(c) % 64 == 0]
    assert_equal_to_reference(published, [f"a{c}'s {c}\u0301{c}\u0323  {c}1" for c in chosen])


def test_a_known_prompt_has_its_published_ids(published):
    prompt = "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    expected = [248045, 846, 198, 9419, 1017, 248046, 198, 248045, 74455, 198, 248068, 271, 248069, 271]
    assert encode(published, [prompt])[0][0] == expected


def test_a_megabyte_word_survives_a_round_trip():
    texts = [unit * 1_000_000 for unit in ("e", " ", "\n")] + ["x" + "\u0323" * 250_000 + "\u0301" * 250_000]
    decoded = [text for _, text in encode(TEST_MODEL, [*texts, "x" + "\u0301\u0323" * 250_000])]
    assert decoded == [*texts, texts[-1]]


def test_text_between_matches_and_the_longest_added_token_are_kept(tmp_path):
    definition = read_definition()
    definition["normalizer"] = None
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\s"
    last = definition["added_tokens"][-1]
    definition["added_tokens"].append({**last, "id": last["id"] + 1, "content": "<think>\n"})
    assert_equal_to_reference(write_definition(tmp_path, definition), SAMPLES["added tokens"] + SAMPLES["marks"])


@pytest.mark.parametrize("marks", [r"\p{M}", ""])
def test_a_pattern_that_lost_its_combining_marks_is_kept_with_a_warning(tmp_path, marks):
    definition = read_definition()
    pattern = definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = pattern["Regex"].replace(r"\p{M}", marks)
    assert_equal_to_reference(write_definition(tmp_path, definition), SAMPLES["scripts"])
    assert (b"cuts words at combining marks" in run_encode(tmp_path, []).stderr) == (not marks)


def test_the_config_adds_tokens_of_its_own(tmp_path):
    config = {"added_tokens_decoder": {"5000": {"content": "<tts_pad>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert encode(write_definition(tmp_path, read_definition()), ["<tts_pad>"]) == [[[5000], ""]]


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["normalizer"], {"type": "NFKC"}, "normalizer NFKC"),
        (["pre_tokenizer"], {"type": "Metaspace"}, "pre_tokenizer Metaspace"),
        (["pre_tokenizer", "pretokenizers", 0], {"type": "Digits"}, "pre_tokenizer Digits"),
        (["pre_tokenizer", "pretokenizers", 0, "behavior"], "Removed", "behavior Isolated"),
        (["pre_tokenizer", "pretokenizers", 0, "invert"], True, "invert"),
        (["pre_tokenizer", "pretokenizers", 0, "pattern", "Regex"], "(", "pattern does not compile"),
        (["pre_tokenizer", "pretokenizers", 1, "use_regex"], True, "use_regex"),
        (["pre_tokenizer", "pretokenizers", 1, "add_prefix_space"], True, "add_prefix_space"),
        (["post_processor"], {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}]}, "TemplateProcessing"),
        (["decoder"], {"type": "WordPiece"}, "decoder WordPiece"),
        (["model", "type"], "Unigram", "model Unigram"),
        (["model", "ignore_merges"], True, "ignore_merges"),
        (["model", "dropout"], 0.1, "dropout"),
        (["model", "vocab"], {"a": 0}, "byte 0x21 has no token"),
        (["model", "vocab", "a"], 2**40, "is outside"),
        (["model", "vocab", "a"], 0, "already belongs"),
        (["model", "merges", 3], ["a", "absent"], 'merge 3: the vocabulary lacks "absent"'),
        (["model", "merges", 3], "ab", "merge 3: it is not a pair"),
        (["added_tokens", 0, "lstrip"], True, "lstrip"),
        (["added_tokens", 0, "normalized"], True, "normalized"),
        (["added_tokens", 0, "content"], "", "has no text"),
        (["added_tokens", 0, "content"], "<think>", "two ids"),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(tmp_path, path, value, cause):
    parent = definition = read_definition()
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    result = run_encode(write_definition(tmp_path, definition), [])
    assert result.returncode == 1
    assert "tokenizer.json: " in result.stderr.decode()
    assert cause in result.stderr.decode()

"""qwen4_exp on the GPU, past its sparse budget, by test_gpu.py's yardstick.

Rounding changes the experts and the selected groups of a few tokens, which outweighs all else. So each comparison has
many tokens."""

from dataclasses import replace

import pytest

from checkpoints import PUBLISHED_SHAPES, TEXT_FILES, Layout, config, write_json
from drafting import OFF, always_drafting, complete_hot, has_accepted_every_count, rounds
from groups import start_group
from harness import TEST_MODEL, Daemon
from judge import Judge, scores_while_fed_alike
from quantised import FLASH_RECIPES, draw_flash_tensors, widen_tensors, write_quantised
from runs import TOP_LOGPROBS, all_at_once, complete, rms_difference
from seeded import FLASH_MODEL, random_tokens

pytestmark = pytest.mark.gpu

PUBLISHED = PUBLISHED_SHAPES["Flash-Next"]
SMALL_STEPS = ("--max-num-seqs", 4, "--max-num-batched-tokens", 100)
ROOMY = (*SMALL_STEPS, "--kv-cache-memory-bytes", "256M")
LENGTHS, OUTPUTS = (3, 61, 64, 130), 80


@pytest.fixture(scope="module")
def device(rehearsing):
    return "cpu" if rehearsing else "cuda"


@pytest.fixture(scope="module")
def folder(seeded_folder):
    return seeded_folder(FLASH_MODEL)


@pytest.fixture(scope="module")
def judge(oracle, folder, device):
    return Judge(oracle, folder, device)


def generate(daemon, prompts, outputs=OUTPUTS, **fields):
    return all_at_once(lambda prompt: complete_hot(daemon, prompt, outputs, **fields), prompts)


def prompts_of(lengths, seed=0):
    return [random_tokens(length, seed + length) for length in lengths]


def after_hits(daemon, runs):
    """From the snapshots at the ends of the outputs."""
    hits = generate(daemon, [[*run.tokens, 1] for run in runs], OUTPUTS // 2)
    assert [hit.cached_tokens for hit in hits] == [len(run.tokens) - 1 for run in runs]
    return hits


def both_phases_agree(check, what, judge, run):
    verdicts = [check(f"{what}, {phase}", *errors) for phase, errors in judge.phase_errors(run).items()]
    return all(verdicts)


@pytest.fixture(scope="module")
def plain(folder, device):
    with Daemon(folder, *ROOMY, *OFF, "--no-enable-prefix-caching", device=device) as daemon:
        yield daemon


@pytest.fixture
def agrees(plain, judge, check):
    """With transformers, and with a plain run for as long as that draws the same tokens."""

    def check_runs(what, runs):
        others = all_at_once(lambda run: complete_hot(plain, run.prompt, len(run.output)), runs)
        pairs = [scores_while_fed_alike(*pair) for pair in zip(runs, others, strict=True)]
        ours, theirs = ([position for scores in side for position in scores] for side in zip(*pairs, strict=True))
        error, yardstick = judge.errors(*runs)
        verdicts = [
            check(f"{what}, against FP32", error, yardstick),
            check(f"{what}, against a plain run", rms_difference(ours, theirs), yardstick),
        ]
        return all(verdicts)

    return check_runs


@pytest.mark.parametrize("name", [FLASH_MODEL, "flash_next_other_sizes"])
def test_prefill_and_decode_agree_with_transformers(seeded_folder, oracle, device, check, name):
    with Daemon(seeded_folder(name), *ROOMY, *OFF, device=device) as daemon:
        run = complete_hot(daemon, random_tokens(400, seed=1), 200, prompt_logprobs=TOP_LOGPROBS)
    assert both_phases_agree(check, name, Judge(oracle, seeded_folder(name), device), run)


@pytest.mark.parametrize(("drafts", "ranks"), [(0, 1), (3, 1), (3, 2)], ids=["plain", "drafting", "two_ranks"])
def test_a_batch_and_its_hits_agree_with_a_plain_run(folder, device, agrees, drafts, ranks):
    with start_group(folder, ranks, *ROOMY, *(always_drafting(drafts) if drafts else OFF), device=device) as group:
        runs = generate(group.daemon, prompts_of(LENGTHS))
        hits = after_hits(group.daemon, runs)
        assert not drafts or has_accepted_every_count(group.daemon, drafts)
    assert agrees(f"{drafts} drafts on {ranks}, batched and after hits", runs + hits)


def test_preempted_sequences_agree_with_a_plain_run(folder, device, agrees):
    cache = {"cpu": "19M", "cuda": "14M"}[device]
    flags = ("--max-num-seqs", 3, "--max-num-batched-tokens", 100, "--kv-cache-memory-bytes", cache, *OFF)
    with Daemon(folder, *flags, "--kv-offloading-size", 0.25, device=device) as daemon:
        runs = generate(daemon, prompts_of((150, 151, 152)), 180)
        assert daemon.metric("vllm:num_preemptions_total") > 0
    assert agrees("preempted", runs)


def test_hits_from_the_host_tier_agree_with_a_plain_run(folder, device, agrees):
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", 100, "--kv-cache-memory-bytes", "14M", *OFF)
    with Daemon(folder, *flags, "--kv-offloading-size", 0.25, device=device) as daemon:
        prompts = prompts_of(range(150, 158))
        cold, warm = ([complete_hot(daemon, prompt, OUTPUTS) for prompt in prompts] for _ in range(2))
        assert [run.cached_tokens for run in warm] == [len(run.prompt) - 1 for run in cold]
        assert daemon.metric("deltad:prefix_cache_reused_tokens_total", tier="host") > 0
    assert agrees("from the host", warm)


@pytest.mark.parametrize("name", FLASH_RECIPES)
def test_a_quantised_checkpoint_agrees_with_transformers_on_its_weights(tmp_path, oracle, device, check, name):
    recipe = FLASH_RECIPES[name]
    coded = draw_flash_tensors(recipe)
    with Daemon(
        write_quantised(tmp_path / "coded", recipe, coded), *ROOMY, "--no-fp8-activations", device=device
    ) as daemon:
        run = complete_hot(daemon, random_tokens(300, seed=2), 200, prompt_logprobs=TOP_LOGPROBS)
    wide = write_quantised(tmp_path / "wide", recipe, widen_tensors(recipe, coded))
    write_json(wide / "config.json", config(recipe.shape, recipe.layout))
    assert both_phases_agree(check, name, Judge(oracle, wide, device), run)


def test_four_layers_of_the_published_sizes_agree_past_the_published_budget(
    tmp_path, oracle, device, check, rehearsing
):
    shape = replace(PUBLISHED, layers=4, experts=12, vocabulary=1024, parts=replace(PUBLISHED.parts, head_rows=1000))
    prefilled = 2800
    if rehearsing:
        shape, prefilled = replace(shape, hidden=256, ffn=64, parts=replace(shape.parts, budget=64)), 100
    folder = oracle.write_drawn(tmp_path, shape, device)
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", 1024, "--kv-cache-memory-bytes", "256M")
    with Daemon(folder, *flags, device=device) as daemon:
        run = complete_hot(daemon, random_tokens(prefilled, seed=3), 200, prompt_logprobs=TOP_LOGPROBS)
    assert both_phases_agree(check, "the published sizes", Judge(oracle, folder, device), run)


def test_the_published_shape_serves_with_half_its_experts_in_4_bits(tmp_path, oracle, device, rehearsing):
    shape, length = replace(PUBLISHED, experts=256, parts=replace(PUBLISHED.parts, head_rows=100_000)), 5000
    oracle.release_device_memory()
    if rehearsing:
        shape, length = replace(shape, layers=4, hidden=256, experts=16, parts=replace(shape.parts, head_rows=99)), 70
    elif oracle.free_device_bytes() < 52 << 30:
        pytest.skip("needs 52 GiB of the GPU")
    routed = {"mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": routed}
    write_json(tmp_path / "config.json", config(shape, Layout()) | {"quantization_config": settings})
    for name in TEXT_FILES:
        (tmp_path / name).symlink_to(TEST_MODEL / name)

    flags = ("--load-format", "dummy", "--max-num-seqs", 4, "--kv-cache-memory-bytes", "2G", *always_drafting(2))
    with Daemon(tmp_path, *flags, device=device) as daemon:
        prompt = random_tokens(length, seed=4, vocabulary=shape.vocabulary)
        cold, warm = complete(daemon, prompt, 16), complete(daemon, prompt, 16)
        reply = daemon.post(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16, "ignore_eos": True, "n": 4},
        )
        assert rounds(daemon) > 0
    assert (len(cold.output), len(warm.output), warm.cached_tokens) == (16, 16, length - 1)
    assert reply["usage"]["completion_tokens"] == 4 * 16

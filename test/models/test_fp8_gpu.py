"""FP8 keys, values and activations on the GPU, against a transformers that rounds the same values in the same way.

As in test_gpu.py, the yardstick is the difference between that transformers in BF16 and in FP32.
"""

import importlib

import pytest

from harness import Daemon
from hits import cache_flags, from_the_host
from quantised import RECIPES, write_quantised
from runs import TOP_LOGPROBS, all_at_once, complete, rms_difference
from seeded import random_tokens

pytestmark = pytest.mark.gpu

AGREEMENT = 2.0
PRECISIONS = ("float32", "bfloat16")
FP8_CACHE = ("--kv-cache-dtype", "fp8")
ROOMY = ("--kv-cache-memory-bytes", "256M", "--max-num-seqs", 4, "--max-num-batched-tokens", 256)


@pytest.fixture(scope="module")
def device(request):
    return "cpu" if request.config.getoption("--rehearse") else "cuda"


@pytest.fixture(scope="module")
def fp8_oracle():
    return importlib.import_module("fp8_oracle")


@pytest.fixture
def agrees(oracle, capsys):
    """Takes transformers in both precisions, and pairs of tokens and our scores for the last of them."""

    def compare(what, models, scored):
        ours = [position for _, scores in scored for position in scores]
        exact, rounded = (
            [position for tokens, scores in scored for position in oracle.scores_like(model, tokens, scores)]
            for model in models
        )
        error, yardstick = rms_difference(ours, exact), rms_difference(rounded, exact)
        with capsys.disabled():
            print(f"\n{what}: RMS {error:.5f}, {error / yardstick:.2f} times transformers' BF16", end=" ")
        return error <= AGREEMENT * yardstick

    return compare


@pytest.fixture(scope="module")
def cache_models(oracle, fp8_oracle, seeded_model, device):
    return [fp8_oracle.with_fp8_cache(oracle.load(seeded_model, dtype, device)) for dtype in PRECISIONS]


@pytest.mark.parametrize("flags", [[], ["--portable-kernels"]], ids=["default", "portable"])
def test_an_fp8_cache_agrees_with_transformers(seeded_model, cache_models, device, agrees, flags):
    prompts = [random_tokens(length, seed=length) for length in (1, 60, 128, 300)]
    with Daemon(seeded_model, *FP8_CACHE, *ROOMY, *flags, device=device) as daemon:
        runs = all_at_once(lambda prompt: complete(daemon, prompt, 20, prompt_logprobs=TOP_LOGPROBS), prompts)
    assert agrees("FP8 cache, prefill", cache_models, [(run.prompt, run.prompt_scores) for run in runs[1:]])
    assert agrees("FP8 cache, decode", cache_models, [(run.tokens, run.output_scores) for run in runs])


def test_an_fp8_cache_comes_back_from_the_host(seeded_model, cache_models, device, agrees):
    with Daemon(seeded_model, *FP8_CACHE, *cache_flags("cuda", 44, 0.25), device=device) as daemon:
        runs = from_the_host(daemon)
    assert agrees("FP8 cache, from the host", cache_models, [(run.tokens, run.output_scores) for run in runs])


def test_fp8_activations_agree_with_transformers(oracle, fp8_oracle, tmp_path, device, agrees):
    recipe = RECIPES["fp8"]
    quantised = write_quantised(tmp_path / "quantised", recipe)
    plain = fp8_oracle.write_widened(tmp_path / "plain", recipe)
    prompts = [random_tokens(length, seed=length) for length in (129, 203, 256)]

    def score(*flags):
        """Each prompt is one step."""
        with Daemon(quantised, *ROOMY, "--no-enable-prefix-caching", *flags, device=device) as daemon:
            assert "the portable one runs" not in daemon.log()
            return [(prompt, complete(daemon, prompt, 1, prompt_logprobs=5).prompt_scores) for prompt in prompts]

    ours, unrounded = score(), score("--no-fp8-activations")
    models = [oracle.load(plain, dtype, device) for dtype in PRECISIONS]
    assert agrees("BF16 activations", models, unrounded)
    if device == "cuda" and ours == unrounded:
        pytest.skip("only Hopper rounds activations")
    assert agrees("FP8 activations", [fp8_oracle.with_fp8_activations(model, recipe) for model in models], ours)

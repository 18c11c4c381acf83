"""The CUDA back end through HTTP, against transformers on the same GPU.

The yardstick is transformers' own BF16 error: the RMS difference between its BF16 and FP32 log-probabilities, on the
same tokens and at the same ids. Two runs agree if they differ by at most twice that.
"""

import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from checkpoints import PUBLISHED_SHAPES
from harness import PAGE_TOKENS, TEST_MODEL, Daemon
from hits import SCENARIOS, again, cache_flags
from recall import STREAMS, check_every_stream_recalls_its_code
from runs import TOP_LOGPROBS, all_at_once, complete, rms_difference
from seeded import edge_lengths, random_tokens

pytestmark = pytest.mark.gpu

AGREEMENT = 2.0
FULL_SHAPE_BOUND = 1.25
PRECISIONS = ("float32", "bfloat16")
CHUNK_TOKENS = 256
NO_CACHE = "--no-enable-prefix-caching"
GRAPHS_ON_AND_OFF = {"graphs": [NO_CACHE], "eager": [NO_CACHE, "--enforce-eager"]}


@pytest.fixture(scope="module")
def rehearsing(request):
    return request.config.getoption("--rehearse")


@pytest.fixture(scope="module")
def device(rehearsing):
    return "cpu" if rehearsing else "cuda"


@pytest.fixture(scope="module")
def serve(device):
    """Starts a daemon that leaves most of the card to transformers."""
    return lambda folder, *flags: Daemon(folder, "--kv-cache-memory-bytes", "2G", *flags, device=device)


@pytest.fixture
def check(capsys):
    """Prints an error beside the yardstick, and holds it to a multiple of that."""

    def check_error(what, error, yardstick, bound=AGREEMENT):
        with capsys.disabled():
            print(
                f"\n{what}: RMS {error:.5f}, {error / yardstick:.2f} times transformers' BF16 {yardstick:.5f}", end=" "
            )
        return error <= bound * yardstick

    return check_error


class Judge:
    """One checkpoint in transformers, in both precisions."""

    def __init__(self, oracle, folder, device):
        self.oracle = oracle
        self.models = [oracle.load(folder, dtype, device) for dtype in PRECISIONS]

    def scores_like(self, tokens, ours):
        return [self.oracle.scores_like(model, tokens, ours) for model in self.models]

    def errors(self, *runs):
        """Our distance from FP32 over the runs' outputs, and BF16's."""
        ours, exact, rounded = [], [], []
        for run in runs:
            fp32, bf16 = self.scores_like(run.tokens, run.output_scores)
            ours, exact, rounded = ours + run.output_scores, exact + fp32, rounded + bf16
        return rms_difference(ours, exact), rms_difference(rounded, exact)


@pytest.fixture(scope="module")
def judge(oracle, seeded_model, device):
    return Judge(oracle, seeded_model, device)


def scores_while_fed_alike(first, second):
    """Both runs' scores, up to and including the first position where they chose differently."""
    forks = [at for at, (a, b) in enumerate(zip(first.output, second.output, strict=True)) if a != b]
    count = forks[0] + 1 if forks else len(first.output)
    return first.output_scores[:count], second.output_scores[:count]


def test_concurrent_streams_recall_their_codes_and_agree_with_transformers(serve, oracle, device, check):
    with serve(TEST_MODEL, "--max-num-seqs", STREAMS) as daemon:
        runs = check_every_stream_recalls_its_code(daemon)
    assert check(f"{STREAMS} streams", *Judge(oracle, TEST_MODEL, device).errors(*runs))


def test_no_prompt_length_is_special_with_graphs_on_or_off(serve, seeded_model, judge, check, rehearsing):
    lengths = edge_lengths() if rehearsing else edge_lengths(PAGE_TOKENS, 2 * PAGE_TOKENS, CHUNK_TOKENS)
    prompts = [random_tokens(length, length) for length in lengths]
    runs = {}
    for mode, flags in GRAPHS_ON_AND_OFF.items():
        with serve(seeded_model, "--max-num-batched-tokens", CHUNK_TOKENS, "--max-num-seqs", 16, *flags) as daemon:
            runs[mode] = [complete(daemon, prompt, 12) for prompt in prompts]
            if mode == "graphs":
                runs["graphs, batched"] = all_at_once(lambda prompt: complete(daemon, prompt, 12), prompts)

    for mode, results in runs.items():
        errors = {len(run.prompt): judge.errors(run) for run in results}
        worst = max(errors, key=lambda length: errors[length][0] / errors[length][1])
        check(f"{mode}, worst length {worst}", *errors[worst])
        assert [length for length, (ours, yardstick) in errors.items() if not ours <= AGREEMENT * yardstick] == []

    pairs = [scores_while_fed_alike(*pair) for pair in zip(runs["graphs"], runs["eager"], strict=True)]
    graphs, eager = ([position for scores in side for position in scores] for side in zip(*pairs, strict=True))
    assert check("graphs against eager", rms_difference(graphs, eager), judge.errors(*runs["graphs"])[1])


@pytest.mark.parametrize("length", [1, 100])
@pytest.mark.parametrize("mode", GRAPHS_ON_AND_OFF)
def test_a_slot_keeps_nothing_of_its_last_occupant(serve, seeded_model, judge, check, mode, length):
    prompt = random_tokens(length, seed=2)
    with serve(seeded_model, "--max-num-seqs", 1, *GRAPHS_ON_AND_OFF[mode]) as daemon:
        fresh = complete(daemon, prompt, 20)
        complete(daemon, random_tokens(150, seed=3), 21)
        used = complete(daemon, prompt, 20)
    error, yardstick = judge.errors(used)
    what = f"{mode}, {length} tokens in a used slot"
    assert check(f"{what}, against a fresh one", rms_difference(*scores_while_fed_alike(fresh, used)), yardstick)
    assert check(f"{what}, against FP32", error, yardstick)


def test_a_long_decode_agrees_with_a_prefill_of_the_same_tokens(serve, seeded_model, judge, check, rehearsing):
    count, tail, top = 600 if rehearsing else 16_384, 256, 5
    with serve(seeded_model, "--max-num-seqs", 1) as daemon:
        decoded = complete(daemon, random_tokens(8, seed=4), count, logprobs=top, temperature=1, seed=4)
        prefilled = complete(daemon, decoded.tokens, 1, prompt_logprobs=top).prompt_scores
    assert len(decoded.output) == count
    exact, rounded = judge.scores_like(decoded.tokens, decoded.output_scores)

    for last in (count, tail):
        ours, yardstick = decoded.output_scores[-last:], rms_difference(rounded[-last:], exact[-last:])
        what = f"the last {last} of {count} decoded tokens"
        assert check(f"{what}, against our prefill", rms_difference(ours, prefilled[-last:]), yardstick)
        assert check(f"{what}, against FP32", rms_difference(ours, exact[-last:]), yardstick)


def test_a_prefix_cache_hit_agrees_with_a_cold_run(serve, seeded_model, judge, check, device):
    verdicts = []
    with serve(seeded_model, "--max-num-seqs", 4, NO_CACHE) as uncached:
        for name, (scenario, blocks, host_gibibytes) in SCENARIOS.items():
            with serve(seeded_model, *cache_flags(device, blocks, host_gibibytes)) as daemon:
                runs = scenario(daemon)
            errors = [judge.errors(run) for run in runs]
            worst = max(range(len(runs)), key=lambda index: errors[index][0] / errors[index][1])
            check(f"{name}, the worst of {len(runs)} ({len(runs[worst].prompt)} tokens) against FP32", *errors[worst])
            verdicts += [ours <= AGREEMENT * yardstick for ours, yardstick in errors]

            pairs = [scores_while_fed_alike(run, again(uncached, run)) for run in runs]
            warm, cold = ([position for scores in side for position in scores] for side in zip(*pairs, strict=True))
            yardstick = math.sqrt(statistics.fmean(yardstick**2 for _, yardstick in errors))
            verdicts.append(check(f"{name}, against cold runs", rms_difference(warm, cold), yardstick))
    assert all(verdicts)


def test_with_a_prefix_cache_nothing_is_allocated_after_ready(serve, seeded_model, oracle, rehearsing, capsys):
    context = 3000 if rehearsing else 65_536
    with serve(seeded_model, "--max-model-len", context, "--max-num-seqs", 16) as daemon:
        at_ready = oracle.free_device_bytes()
        largest = complete(daemon, random_tokens(context - 20, seed=6), 20)
        turns = all_at_once(lambda cut: complete(daemon, largest.tokens[:-cut], cut), range(1, 17))
        taken = at_ready - oracle.free_device_bytes()
    with capsys.disabled():
        print(f"\n{taken} bytes of the device were taken after ready", end=" ")
    assert len(largest.tokens) == context
    assert all(turn.cached_tokens >= context - 21 for turn in turns)
    assert taken == 0


@pytest.mark.parametrize("size", ["4B", "9B"])
def test_a_full_shape_is_as_close_to_fp32_as_transformers_bf16(serve, oracle, device, check, rehearsing, size):
    shape, prefilled, decoded = PUBLISHED_SHAPES[size], 2000, 200
    if rehearsing:
        shape, prefilled, decoded = replace(shape, layers=4, hidden=128, ffn=512, vocabulary=2048), 100, 20
    prompt = random_tokens(prefilled, 5, shape.vocabulary)
    with tempfile.TemporaryDirectory() as temporary:
        folder = oracle.write_drawn(Path(temporary), shape, device)
        oracle.release_device_memory()
        with serve(folder, "--max-num-seqs", 1, "--max-model-len", 4096) as daemon:
            run = complete(daemon, prompt, decoded, prompt_logprobs=TOP_LOGPROBS, temperature=1, seed=5)
    ours = run.prompt_scores + run.output_scores
    assert len(ours) == prefilled + decoded - 1
    exact, rounded = (
        oracle.scores_like(oracle.build_drawn(shape, dtype, device), run.tokens, ours) for dtype in PRECISIONS
    )
    oracle.release_device_memory()

    # The prefill's last position gives the first output token.
    verdicts = [
        check(
            f"{size} {phase}",
            rms_difference(ours[part], exact[part]),
            rms_difference(rounded[part], exact[part]),
            FULL_SHAPE_BOUND,
        )
        for phase, part in {"prefill": slice(prefilled), "decode": slice(prefilled, None)}.items()
    ]
    assert all(verdicts)

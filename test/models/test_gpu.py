"""The CUDA back end through HTTP, against transformers on the same GPU.

The yardstick is transformers' own BF16 error: the RMS difference between its BF16 and FP32 log-probabilities, on the
same tokens and at the same ids. Two runs agree if they differ by at most twice that.
"""

import math
import re
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from checkpoints import PUBLISHED_SHAPES, Shape, write_without_weights
from drafting import OFF, always_drafting, complete_hot, has_accepted_every_count, rounds
from groups import start_group
from harness import PAGE_TOKENS, TEST_MODEL, Daemon, run_deltad
from hits import SCENARIOS, again, cache_flags
from judge import AGREEMENT, PRECISIONS, Judge, scores_while_fed_alike
from recall import STREAMS, check_every_stream_recalls_its_code, recall_messages, stream_chat
from runs import TOP_LOGPROBS, all_at_once, complete, rms_difference
from seeded import DEFAULT_MODEL, EXPERTS_MODEL, MODELS, edge_lengths, random_tokens

pytestmark = pytest.mark.gpu

FULL_SHAPE_BOUND = 1.25
CHUNK_TOKENS = 256
NO_CACHE = "--no-enable-prefix-caching"
GRAPHS_ON_AND_OFF = {"graphs": [NO_CACHE], "eager": [NO_CACHE, "--enforce-eager"]}


@pytest.fixture(scope="module")
def device(rehearsing):
    return "cpu" if rehearsing else "cuda"


@pytest.fixture(scope="module")
def serve(device):
    """Starts a daemon that leaves most of the card to transformers."""
    return lambda folder, *flags: Daemon(folder, "--kv-cache-memory-bytes", "2G", *flags, device=device)


@pytest.fixture(scope="module")
def judge(oracle, seeded_model, device):
    return Judge(oracle, seeded_model, device)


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


@pytest.mark.parametrize("prompts", [1, 8])
def test_no_size_of_step_loads_a_kernel_after_ready(serve, oracle, rehearsing, tmp_path, capsys, prompts):
    """A load holds up every stream. It shows as memory that the driver takes, once there have been a few dozen."""
    shape, rows = (Shape(), 300) if rehearsing else (replace(PUBLISHED_SHAPES["9B"], layers=4), 4096)
    flags = ("--load-format", "dummy", "--max-model-len", rows // prompts, NO_CACHE)
    with serve(write_without_weights(tmp_path, shape), *flags) as daemon:
        at_ready = oracle.free_device_bytes()
        for length in range(1, rows // prompts, 8 // prompts):
            daemon.post("/v1/completions", {"prompt": [[5] * length] * prompts, "max_tokens": 1})
        taken = at_ready - oracle.free_device_bytes()
    with capsys.disabled():
        print(f"\n{taken} bytes of the device were taken after ready", end=" ")
    assert taken == 0


SPECULATIONS = {
    "graphs": (DEFAULT_MODEL, 3, 1, []),
    "eager, deepest": (DEFAULT_MODEL, 6, 1, ["--enforce-eager"]),
    "experts": (EXPERTS_MODEL, 3, 1, []),
    "2 ranks": (DEFAULT_MODEL, 3, 2, []),
}


@pytest.mark.parametrize("way", SPECULATIONS)
def test_speculation_agrees_with_plain_decoding_alone_in_a_batch_and_after_a_hit(
    seeded_folder, oracle, device, check, way
):
    """The short prompts could pass for verifies, and the rounds of the others cross the edge of a page. Each mode
    has many tokens, since rounding changes the experts of a few."""
    name, drafts, ranks, more_flags = SPECULATIONS[way]
    flags = ("--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", "1G", *more_flags)
    lengths, outputs = [*range(1, 9), *range(PAGE_TOKENS - 7, PAGE_TOKENS)], 30

    with start_group(seeded_folder(name), ranks, *flags, *always_drafting(drafts), device=device) as group:

        def generate(prompt):
            return complete_hot(group.daemon, prompt, outputs)

        runs = {"alone": [generate(random_tokens(length, seed=length)) for length in lengths]}
        runs["batched"] = all_at_once(generate, [random_tokens(length, seed=100 + length) for length in lengths])
        runs["after hits"] = all_at_once(generate, [run.tokens for run in runs["batched"]])
        assert has_accepted_every_count(group.daemon, drafts)
    assert [run.cached_tokens for run in runs["after hits"]] == [len(run.prompt) - 1 for run in runs["after hits"]]

    judge, verdicts = Judge(oracle, seeded_folder(name), device), []
    with start_group(seeded_folder(name), ranks, *flags, *OFF, NO_CACHE, device=device) as group:
        for mode, results in runs.items():
            plain_runs = all_at_once(lambda run: complete_hot(group.daemon, run.prompt, outputs), results)
            pairs = [scores_while_fed_alike(*pair) for pair in zip(results, plain_runs, strict=True)]
            drafted, plain = ([position for scores in side for position in scores] for side in zip(*pairs, strict=True))
            assert len(drafted) > len(results) * outputs / 4
            error, yardstick = judge.errors(*results)
            verdicts.append(check(f"{way}, {mode}, against plain decoding", rms_difference(drafted, plain), yardstick))
            verdicts.append(check(f"{way}, {mode}, against FP32", error, yardstick))
    assert all(verdicts)


def test_with_speculation_nothing_is_allocated_after_ready(serve, seeded_model, oracle, capsys):
    """Rounds of many widths, with and without graphs, rules and scores."""
    slots = 128
    request = {"prompt": [1, 2, 3], "max_tokens": 12, "temperature": 3, "top_k": 0, "ignore_eos": True}
    with serve(seeded_model, "--max-num-seqs", slots, "--max-num-batched-tokens", 512, *always_drafting(3)) as daemon:
        at_ready = oracle.free_device_bytes()
        for streams in (1, 3, 9, 33, 70, slots):
            daemon.post("/v1/completions", request | {"n": streams})
            daemon.post(
                "/v1/completions", request | {"n": streams, "logprobs": 2, "min_tokens": 6, "stop_token_ids": [0]}
            )
        taken = at_ready - oracle.free_device_bytes()
        assert rounds(daemon) > 2 * slots
    with capsys.disabled():
        print(f"\n{taken} bytes of the device were taken after ready", end=" ")
    assert taken == 0


@pytest.mark.parametrize(("ranks", "hosts"), [(2, 1), (4, 4)])
def test_ranks_agree_with_one_rank(serve, oracle, device, check, rehearsing, ranks, hosts):
    codes = ["583019", "102938", "777777", "460251"]
    flags = ("--max-num-seqs", len(codes), "--max-num-batched-tokens", CHUNK_TOKENS)

    def answer(daemon, index):
        """With no log-probabilities, the draws are elections inside the graphs."""
        fields = {"temperature": 0.7 * (index % 2), "top_k": 20, "seed": index, "max_tokens": 64}
        reply = daemon.post("/v1/chat/completions", {"messages": recall_messages(codes[index]), **fields})
        return reply["choices"][0]["message"]["content"]

    def chat(daemon):
        runs = all_at_once(lambda code: stream_chat(daemon, recall_messages(code, 2))[2], codes)
        return runs, all_at_once(lambda index: answer(daemon, index), range(len(codes)))

    with serve(TEST_MODEL, *flags) as daemon:
        alone, answers = chat(daemon)
        assert "nccl" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    with start_group(TEST_MODEL, ranks, *flags, "--kv-cache-memory-bytes", "1G", hosts=hosts, device=device) as group:
        together, their_answers = chat(group.daemon)
        assert rehearsing or len(re.findall(r"with graphs for [1-9]\d* sizes", group.log())) == ranks

    assert their_answers == answers == [f"Your code is {code}." for code in codes]
    assert [run.output for run in together] == [run.output for run in alone]
    error, yardstick = Judge(oracle, TEST_MODEL, device).errors(*together)
    ours, theirs = ([position for run in runs for position in run.output_scores] for runs in (together, alone))
    assert check(f"{ranks} ranks against one", rms_difference(ours, theirs), yardstick)
    assert check(f"{ranks} ranks against FP32", error, yardstick)


def test_ranks_restore_their_shares_from_the_host_tier(seeded_model, judge, device, check):
    scenario, blocks, host_gibibytes = SCENARIOS["from_the_host"]
    with start_group(seeded_model, 2, *cache_flags(device, blocks, host_gibibytes, ranks=2), device=device) as group:
        runs = scenario(group.daemon)
    assert check("2 ranks, from the host", *judge.errors(*runs))


@pytest.mark.parametrize("name", [name for name, (shape, _) in MODELS.items() if shape.experts and not shape.parts])
def test_experts_agree_with_transformers_alone_in_a_batch_and_after_a_hit(
    serve, seeded_folder, oracle, device, check, name
):
    """Rounding changes the experts of a few tokens, which outweighs all else. So each mode has many tokens."""
    prompts = [random_tokens(length, length) for length in (1, 3, 20, 64, 65, 130, 300, 500)]
    with serve(seeded_folder(name), "--max-num-seqs", len(prompts), "--max-num-batched-tokens", CHUNK_TOKENS) as daemon:

        def generate(prompt):
            return complete(daemon, prompt, 100, temperature=1, seed=len(prompt))

        runs = {"batched": all_at_once(generate, prompts)}
        runs["four after hits"] = all_at_once(lambda run: generate(run.tokens), runs["batched"][-4:])
        runs["alone"] = [generate(random_tokens(length, seed=7)) for length in (2, 7, 100, 400)]
    assert all(run.cached_tokens for run in runs["four after hits"])
    judge = Judge(oracle, seeded_folder(name), device)
    verdicts = [check(f"{name}, {mode}", *judge.errors(*results)) for mode, results in runs.items()]
    assert all(verdicts)


def test_more_ranks_than_gpus_are_refused(oracle, rehearsing):
    if rehearsing or oracle.torch.cuda.device_count() >= 4:
        pytest.skip("needs a machine with one to three GPUs")
    for command in (["plan"], ["serve", "--port", 0]):
        result = run_deltad(*command, TEST_MODEL, "--device", "cuda", "-tp", 4)
        assert result.returncode == 78
        assert "this host's 4 ranks need a GPU each" in result.stderr


def check_each_rank_holds_about_half(log, plan_of_one):
    weights, states = (
        float(re.findall(rf"{name} +([\d.]+) GiB", plan_of_one)[0]) for name in ("Weights", "State slots")
    )
    loaded = [float(size) / weights for size in re.findall(r"loaded ([\d.]+) GiB of weights", log)]
    slots = float(re.findall(r"([\d.]+) GiB of states", log)[0]) / states
    assert len(loaded) == 2
    assert max(*loaded, slots) <= 0.55
    return f"each rank holds at most {max(loaded):.1%} of the weights and {slots:.1%} of the states"


@pytest.mark.parametrize(("size", "ranks"), [("4B", 1), ("9B", 1), ("4B", 2), ("35B-A3B", 1)])
def test_a_full_shape_is_as_close_to_fp32_as_transformers_bf16(oracle, device, check, rehearsing, capsys, size, ranks):
    slots = 64 if rehearsing else 8  # The log rounds their size to a hundredth of a GiB.
    flags = ("--max-num-seqs", slots, "--max-model-len", 4096, "--kv-cache-memory-bytes", "2G")
    shape, prefilled, decoded = PUBLISHED_SHAPES[size], 2000, 200
    if shape.experts:
        shape = replace(shape, layers=4)  # transformers needs 3 GiB for each, in FP32.
    if rehearsing:
        shape = replace(shape, experts=min(shape.experts, 16))
        shape, prefilled, decoded = replace(shape, layers=4, hidden=1024, ffn=512, vocabulary=2048), 100, 20
    prompt = random_tokens(prefilled, 5, shape.vocabulary)
    with tempfile.TemporaryDirectory() as temporary:
        folder = oracle.write_drawn(Path(temporary), shape, device)
        oracle.release_device_memory()
        with start_group(folder, ranks, *flags, hosts=ranks, device=device) as group:
            run = complete(group.daemon, prompt, decoded, prompt_logprobs=TOP_LOGPROBS, temperature=1, seed=5)
            log = group.log()
        if ranks == 2:
            plan = run_deltad("plan", folder, "--device", device, *flags).stdout
            with capsys.disabled():
                print(f"\n{check_each_rank_holds_about_half(log, plan)}", end=" ")
    ours = run.prompt_scores + run.output_scores
    assert len(ours) == prefilled + decoded - 1
    exact, rounded = (
        oracle.scores_like(oracle.build_drawn(shape, dtype, device), run.tokens, ours) for dtype in PRECISIONS
    )
    oracle.release_device_memory()

    # The prefill's last position gives the first output token.
    verdicts = [
        check(
            f"{size} on {ranks} {phase}",
            rms_difference(ours[part], exact[part]),
            rms_difference(rounded[part], exact[part]),
            FULL_SHAPE_BOUND,
        )
        for phase, part in {"prefill": slice(prefilled), "decode": slice(prefilled, None)}.items()
    ]
    assert all(verdicts)

"""On the CPU, log-probabilities match transformers' recorded FP32 answers, for every head ratio and file layout."""

import pytest

from harness import Daemon
from runs import chosen, complete
from seeded import MODELS, TOLERANCE, load_expected

# The whole prompt at once; a page; an odd size; and less than the convolution's window.
CHUNK_SIZES = [256, 64, 37, 2]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=CHUNK_SIZES, ids="chunks_of_{}".format)
def daemon(request, name, seeded_folder):
    with Daemon(seeded_folder(name), "--max-num-batched-tokens", request.param, "--max-num-seqs", 1) as started:
        yield started


@pytest.fixture(scope="module")
def expected(name):
    return load_expected(name)


@pytest.fixture(scope="module")
def run(daemon, expected):
    return complete(daemon, expected.prompt, len(expected.output), prompt_logprobs=1)


def test_prefill_matches_transformers(run, expected):
    assert chosen(run.prompt_scores, run.prompt[1:]) == pytest.approx(expected.prompt_logprobs, abs=TOLERANCE)
    likeliest = [max(position.values()) for position in run.prompt_scores]
    assert likeliest == pytest.approx(expected.likeliest_logprobs, abs=TOLERANCE)


def test_decode_matches_transformers(run, expected):
    assert run.output == expected.output
    assert chosen(run.output_scores, run.output) == pytest.approx(expected.output_logprobs, abs=TOLERANCE)

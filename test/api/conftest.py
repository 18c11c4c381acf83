"""The daemons that most API tests share."""

from collections.abc import Iterator

import pytest

from api_helpers import CONTEXT, SCRIPTED, SMALL_CACHE
from apis import WAYS
from harness import TEST_MODEL, Daemon


@pytest.fixture(scope="session")
def daemon(device: str) -> Iterator[Daemon]:
    flags = ("--served-model-name", "tiny", "alias", "--max-model-len", CONTEXT, "--max-num-seqs", 8)
    with Daemon(TEST_MODEL, *flags, "--kv-cache-memory-bytes", "256M", device=device) as started:
        yield started


@pytest.fixture(scope="session")
def scripted() -> Iterator[Daemon]:
    """Its model says what a prompt's script() holds."""
    with Daemon(TEST_MODEL, *SMALL_CACHE, binary=SCRIPTED) as started:
        yield started


@pytest.fixture(params=WAYS)
def way(request):
    """Makes one of the three APIs for a daemon, streamed or not."""
    kind, streams = WAYS[request.param]
    return lambda daemon: kind(daemon, streams)

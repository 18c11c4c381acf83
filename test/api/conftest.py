"""The daemon that most API tests share."""

from collections.abc import Iterator

import pytest

from api_helpers import CONTEXT
from harness import TEST_MODEL, Daemon


@pytest.fixture(scope="session")
def daemon(device: str) -> Iterator[Daemon]:
    flags = ("--served-model-name", "tiny", "alias", "--max-model-len", CONTEXT, "--max-num-seqs", 8)
    with Daemon(TEST_MODEL, *flags, "--kv-cache-memory-bytes", "256M", device=device) as started:
        yield started

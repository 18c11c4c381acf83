"""The driver that the grammar's tests share."""

from collections.abc import Iterator

import pytest

from grammars import Driver
from harness import TEST_MODEL


@pytest.fixture
def driver() -> Iterator[Driver]:
    with Driver(TEST_MODEL) as started:
        yield started

"""Fixtures shared by every test that starts a daemon."""

from collections import Counter

import pytest

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="the device that daemons run on")
    parser.addoption("--brief", action="store_true", help="leave out lengthy tests, and two thirds of each sweep")


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> str:
    return str(request.config.getoption("--device"))


def shorten(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases: Counter[str] = Counter()
    kept, left_out = [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_spare = item.get_closest_marker("lengthy") or (item.get_closest_marker("sweep") and cases[test] % 3)
        (left_out if is_spare else kept).append(item)
        cases[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """With --device cuda, every test that takes `device` is a GPU test. This has to run before -m selects."""
    if config.getoption("--brief"):
        shorten(config, items)
    if config.getoption("--device") == "cuda":
        for item in items:
            if "device" in getattr(item, "fixturenames", ()):
                item.add_marker(pytest.mark.gpu)

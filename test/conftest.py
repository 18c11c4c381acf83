"""Fixtures shared by every test that starts a daemon."""

import pytest

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="the device that daemons run on")


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> str:
    return str(request.config.getoption("--device"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """With --device cuda, every test that takes `device` is a GPU test. This has to run before -m selects."""
    if config.getoption("--device") == "cuda":
        for item in items:
            if "device" in getattr(item, "fixturenames", ()):
                item.add_marker(pytest.mark.gpu)

"""Fixtures shared by every test that starts a daemon."""

import pytest

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="the device that daemons run on")


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> str:
    return str(request.config.getoption("--device"))

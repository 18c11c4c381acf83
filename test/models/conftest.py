"""Fixtures of the model tests."""

import importlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest

from checkpoints import write_checkpoint
from judge import AGREEMENT
from seeded import DEFAULT_MODEL, MODELS

pytest.register_assert_rewrite("hits", "recall")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rehearse", action="store_true", help="run the GPU model tests on the CPU, at small sizes")


@pytest.fixture(scope="session")
def seeded_folder(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """Gives the folder of a seeded checkpoint, written on first use."""
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), *MODELS[name]))


@pytest.fixture(scope="session")
def seeded_model(seeded_folder: Callable[[str], Path]) -> Path:
    return seeded_folder(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def oracle() -> ModuleType:
    """Imported late, so that collecting the tests needs no PyTorch."""
    return importlib.import_module("oracle")


@pytest.fixture(scope="session")
def rehearsing(request):
    return request.config.getoption("--rehearse")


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

"""Fixtures of the model tests."""

import importlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest

from checkpoints import write_checkpoint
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

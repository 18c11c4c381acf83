"""When `make run` installs a CUDA compiler."""

import os
import subprocess

import pytest

from harness import ROOT


@pytest.mark.parametrize(
    ("gpus", "nvcc", "installs"),
    [
        ("GPU 0: a card", "--eval=NVCC :=", True),
        ("GPU 0: a card", "--eval=NVCC := /usr/bin/nvcc", False),
        ("GPU 0: a card", "NVCC=", False),
        ("No devices were found", "--eval=NVCC :=", False),
    ],
    ids=["a GPU and no compiler", "a compiler found", "a compiler declined", "no GPU"],
)
def test_only_a_gpu_without_one_brings_a_compiler(tmp_path, gpus, nvcc, installs):
    """An --eval stands for what the Makefile finds on the machine."""
    for name in ("Makefile", "requirements-cuda.txt", "scripts", "server", "engine", "kernels"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    plan = subprocess.run(
        ["make", "--dry-run", "MAKE=true", nvcc, "run"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert ("--requirement requirements-cuda.txt" in plan) == installs
    assert "scripts/run.sh" in plan.splitlines()[-1]

"""What `make run` decides to install, on machines that are played by scripts on PATH."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="a real GPU shows through the pretence")

TOOLS = "awk bash cat cmp cp cut dirname echo env find ln make mkdir nproc realpath sed sha256sum sort true xargs"
ADVICE = "make run ARGS='--device cpu'"
NVIDIA_SMI = """case $1 in
--list-gpus) echo 'GPU 0: a card' ;;
--query-gpu*) printf '%s\\n' {cards} ;;
*) echo '| NVIDIA-SMI 1.2.3   Driver Version: 1.2.3   CUDA Version: {driver}   |' ;;
esac"""
NVCC = """case $1 in
--version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;
--list-gpu-code) printf 'sm_%s\\n' {archs} ;;
*) {compiling} ;;
esac"""
# `python3 -m venv` makes a python whose pip unpacks the wheels.
PYTHON = """mkdir -p .venv-cuda/bin && cp ../pip .venv-cuda/bin/python"""
PIP = """echo "pip $*"
wheels=.venv-cuda/lib/python3/site-packages/nvidia
mkdir -p $wheels/{cu13/{bin,lib,include},nccl/{lib,include}} && cp ../wheel-nvcc $wheels/cu13/bin/nvcc
echo >$wheels/nccl/lib/libnccl.so.2 && echo >$wheels/nccl/include/nccl.h"""


class Machine:
    """A checkout whose sub-makes, package installer and daemon only say that they were called."""

    def __init__(self, folder):
        self.folder, self.checkout = folder, folder / "checkout"
        self.environment = {"PATH": f"{folder}/bin", "CUDA_HOME": f"{folder}/nowhere"}
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        for name in ("Makefile", "requirements-cuda.txt", "server", "engine", "kernels"):
            (self.checkout / name).symlink_to(ROOT / name)
        self.script("checkout/scripts/install-packages.sh", 'echo "packages: $*"')
        self.script("checkout/scripts/run.sh", "echo serving")
        self.script("bin/python3", PYTHON)
        self.script("pip", PIP)
        self.add_nvcc("13.0", path="wheel-nvcc")
        self.set_bus(has_card=False)
        for tool in TOOLS.split():
            (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/bash\n{text}\n")
        path.chmod(0o755)

    def set_bus(self, has_card):
        self.script("bin/grep", f'[[ $* != */sys/bus/pci/* ]] || exit {int(not has_card)}; {shutil.which("grep")} "$@"')

    def add_gpu(self, cards="9.0", driver="13.0"):
        self.script("bin/nvidia-smi", NVIDIA_SMI.format(cards=cards, driver=driver))

    def add_nvcc(self, release, archs="80 89 90 120", compiling="true", path="bin/nvcc"):
        self.script(path, NVCC.format(release=release, archs=archs, compiling=compiling))

    def make(self, *arguments):
        result = subprocess.run(
            ["make", "MAKE=echo make", *arguments],
            cwd=self.checkout,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return result.stdout

    def variable(self, names, *arguments):
        values = " ".join(f"$({name})" for name in names.split())
        return self.make(f"--eval=show: ; @echo {values}", "show", *arguments).strip()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_gpu_with_only_a_driver_gets_the_pinned_toolkit_once(machine):
    machine.add_gpu()
    output = machine.make("run")
    assert output.startswith("packages: build cuda python\n")
    for wheel in ("nvcc", "nvvm", "crt", "cublas", "nccl"):
        assert any(wheel in line and "==" in line for line in output[: output.index("pip ")].splitlines())
    assert "--no-deps" in output
    assert output.endswith("serving\n")
    assert machine.variable("NVCC") == ".venv-cuda/toolkit/bin/nvcc"
    for name in ("include/nccl.h", "lib64/libnccl.so.2"):
        assert (machine.checkout / ".venv-cuda/toolkit" / name).exists()
    assert "pip" not in machine.make("run")


def test_the_user_s_python_settings_do_not_divert_the_wheels(machine):
    machine.environment |= {"PIP_USER": "1", "PIP_TARGET": "/a", "PIP_PREFIX": "/b", "PIP_INDEX_URL": "mirror"}
    machine.script("pip", 'echo "python $1, $PIP_USER$PIP_TARGET$PIP_PREFIX, $PIP_INDEX_URL"; false')
    assert "python -I, 0, mirror\n" in machine.make("toolkit")


def test_a_failed_download_stops_the_run_and_is_tried_again(machine):
    machine.add_gpu()
    machine.script("pip", PIP + "\nexit 1")
    output = machine.make("run")
    assert "could not be downloaded" in output
    assert "serving" not in output
    machine.script("pip", PIP)
    assert machine.make("run").endswith("serving\n")


@pytest.mark.parametrize("smi", [None, "echo No devices were found; exit 6"], ids=["no driver", "a driver alone"])
def test_no_gpu_brings_no_cuda(machine, smi):
    if smi:
        machine.script("bin/nvidia-smi", smi)
    output = machine.make("run")
    assert "packages: build\n" in output
    assert "pip" not in output
    assert output.endswith("serving\n")


def test_a_card_with_no_driver_is_mentioned_and_one_whose_driver_does_not_load_stops_the_run(machine):
    machine.set_bus(has_card=True)
    output = machine.make("run")
    assert "an NVIDIA card but no driver" in output
    assert output.endswith("serving\n")
    machine.script("bin/nvidia-smi", "echo It could not communicate with the driver; exit 9")
    output = machine.make("run")
    assert "its driver does not work: It could not communicate" in output
    assert ADVICE in output
    assert "serving" not in output


@pytest.mark.parametrize("choice", ["NVCC=", "ARGS=--device cpu", "ARGS=--port 1 --device=cpu"])
def test_whoever_asks_for_the_cpu_gets_no_cuda_and_no_complaint(machine, choice):
    machine.add_gpu("7.5", driver="11.4")
    output = machine.make("run", choice)
    assert output.startswith("packages: build\n")
    assert output.endswith("serving\n")


@pytest.mark.parametrize(
    ("release", "driver"), [("12.4", "12.4"), ("12.10", "12.2"), ("12.4", "13.0"), ("13.1", "13.0")]
)
def test_an_installed_toolkit_is_used_as_it_is(machine, release, driver):
    machine.add_gpu(driver=driver)
    machine.add_nvcc(release)
    output = machine.make("run")
    assert "pip" not in output
    assert output.endswith("serving\n")
    assert machine.variable("NVCC") == str(machine.folder / "bin/nvcc")


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [
        ({"release": "12.0"}, "it is CUDA 12.0, and deltad needs 12.4 or later"),
        ({"release": "12.4", "archs": "80 90"}, "it cannot compile for this GPU, sm_120"),
        ({"release": "13.0", "compiling": "echo 'fatal error: cublasLt.h' >&2; false"}, "fatal error: cublasLt.h"),
    ],
    ids=["too old", "too old for the card", "without cuBLAS"],
)
def test_one_that_does_not_fit_is_passed_over_with_the_reason(machine, nvcc, reason):
    machine.add_gpu("12.0")
    machine.add_nvcc(**nvcc)
    output = machine.make("run")
    assert reason in output
    assert output.endswith("serving\n")
    assert machine.variable("NVCC") == ".venv-cuda/toolkit/bin/nvcc"


@pytest.mark.parametrize(
    ("gpu", "release", "words"),
    [
        ({"driver": "12.2"}, None, ["only CUDA 12.2", "CUDA 13.0", "580"]),
        ({"driver": "12.8"}, "13.1", ["it is CUDA 13.1, and the driver supports only CUDA 12.8"]),
        ({"cards": "6.1 7.5"}, "13.0", ["sm_75", "sm_80"]),
    ],
    ids=["an old driver", "an old driver and a new toolkit", "old cards"],
)
def test_a_gpu_that_cannot_work_stops_the_run_before_anything_is_installed(machine, gpu, release, words):
    machine.add_gpu(**gpu)
    if release:
        machine.add_nvcc(release)
    output = machine.make("run")
    for expected in (*words, ADVICE):
        assert expected in output
    for step in ("packages:", "pip", "serving"):
        assert step not in output


def test_a_fetched_toolkit_that_does_not_work_is_no_reason_for_a_cpu_build(machine):
    machine.add_gpu()
    machine.add_nvcc("13.0", compiling="echo 'error: unsupported GNU version' >&2; false", path="wheel-nvcc")
    output = machine.make("run")
    assert "unsupported GNU version" in output
    assert "serving" not in output


def test_the_build_is_for_the_cards_that_can_run_it(machine):
    machine.add_gpu("9.0 6.1 8.6 9.0")
    machine.add_nvcc("12.4", archs="80 86 89 90")
    assert machine.variable("CUDA_ARCHS") == "86 90a"
    assert "sm_120" not in machine.variable("CUDA_TARGETS", "CUDA_ARCHS=all")
    machine.add_nvcc("13.0", archs="80 86 90 120")
    assert "sm_120" in machine.variable("CUDA_TARGETS", "CUDA_ARCHS=all")


def test_an_install_keeps_the_toolkit_and_the_cards_of_the_last_build(machine):
    machine.add_nvcc("12.4")
    machine.add_nvcc("13.0", path="mine/bin/nvcc")
    machine.make("build/kernels/cuda/flags", f"NVCC={machine.folder}/mine/bin/nvcc", "CUDA_ARCHS=80 89")
    install = ("--old-file=install", "install")
    assert machine.variable("NVCC CUDA_ARCHS", *install).startswith(f"{machine.folder}/mine/bin/nvcc 80 89")
    assert machine.variable("NVCC CUDA_ARCHS") == f"{machine.folder}/bin/nvcc 90a"
    shutil.rmtree(machine.folder / "mine")
    assert machine.variable("NVCC", *install).startswith(f"{machine.folder}/bin/nvcc")


@pytest.mark.parametrize("sudo", [None, "exit 1"], ids=["no sudo", "sudo refuses"])
def test_without_root_the_one_apt_line_is_printed(machine, sudo):
    shutil.copy(ROOT / "scripts/install-packages.sh", machine.checkout / "scripts")
    machine.add_gpu()
    machine.script("bin/apt-get", "echo apt-get ran")
    machine.script("bin/dpkg-query", "[[ $4 == @(g++|libcurl*|libyaml-dev|python3-venv) ]] || echo installed")
    machine.script("bin/pkg-config", "true")  # As conda's would, it finds a libcurl.
    if sudo:
        machine.script("bin/sudo", sudo)
    if os.geteuid() == 0:
        installer = machine.checkout / "scripts/install-packages.sh"
        installer.write_text(installer.read_text().replace("EUID", "1000"))
    [line] = [line.strip() for line in machine.make("run").splitlines() if "apt-get" in line]
    missing = "libcurl4-openssl-dev libyaml-dev g++ python3-venv"
    assert line == f"apt-get update && apt-get install --no-install-recommends {missing}"


def test_variables_meant_for_other_programs_change_nothing(machine):
    machine.add_nvcc("13.0")
    show = ("NVCC BUILD PARALLEL ENVIRONMENT GPU_TESTS", "PYTHON=python3")
    expected = machine.variable(*show)
    machine.environment |= {"CDPATH": ".", "BUILD": "/src", "ENVIRONMENT": "production", "GPU_TESTS": "1"}
    machine.environment["OMP_NUM_THREADS"] = "999"
    assert machine.variable(*show) == expected


@pytest.mark.skipif(not shutil.which("dpkg"), reason="needs the libraries from the system's packages")
def test_conda_s_compiler_and_flags_are_set_aside_unless_they_are_asked_for(machine):
    conda = machine.folder / "conda"
    for name in ("bin/conda-cc", "bin/pkg-config", "conda-meta/history"):
        machine.script(f"conda/{name}", "false")
    expected = machine.variable("CFLAGS CPPFLAGS LDFLAGS")
    machine.environment["PATH"] = f"{conda}/bin:{machine.folder}/bin"
    machine.environment |= {"CC": "conda-cc", "LDFLAGS": f"-Wl,-rpath,{conda}/lib"}
    machine.environment |= dict.fromkeys(("CFLAGS", "CPPFLAGS"), f"-isystem {conda}/include")
    assert machine.variable("CFLAGS CPPFLAGS LDFLAGS") == expected
    assert machine.variable("CC PKG_CONFIG") == "/usr/bin/cc -B/usr/bin/ /usr/bin/pkg-config"
    assert machine.variable("CC LDFLAGS", "CC=conda-cc", f"LDFLAGS=-L{conda}/lib") == f"conda-cc -L{conda}/lib"
    assert machine.variable("CC", "PACKAGES=only-in-conda") == "conda-cc"


def test_an_object_is_stale_once_a_header_of_its_own_is_deleted(machine):
    built = machine.checkout / "build/server/main.o"
    built.parent.mkdir(parents=True)
    built.touch()
    built.with_suffix(".d").write_text("build/server/main.o: server/main.c gone.h\ngone.h:\n")
    assert "-o build/server/main.o" in machine.make("--dry-run", "build/server/main.o")

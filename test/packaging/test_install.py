"""`make install` and `make deb`, staged in temporary folders. test_clean_root.py installs for real."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BINARY, ROOT, TEST_MODEL, Daemon, run_deltad

BUILD_ID = run_deltad("--version").stdout.removeprefix("deltad ").strip() if BINARY.exists() else ""
COMMANDS = ["serve", "plan", "pull", "bench", "bench serve"]
NOBODY = 65534


def run(*command, **environment):
    words, environment = list(map(str, command)), {**os.environ, **environment}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def make(target, build, *variables):
    """The build is taken as it is."""
    return run("make", "-sC", ROOT, "--old-file=all", "NVCC=", f"BUILD={build}", target, *variables, MAKEFLAGS="")


def add_back_end(build, build_id):
    """A library that has a name, needs cuBLAS 13 and holds no code."""
    toolkit = build.parent / "toolkit"
    toolkit.mkdir(exist_ok=True)
    (toolkit / "empty.c").write_text("const char cuda_ops[4096];\n")
    for name in ("libcublasLt.so.13", "libnccl.so.2"):
        run("cc", "-shared", f"-Wl,-soname,{name}", "-o", toolkit / name, toolkit / "empty.c")
    sources = (
        ROOT / "kernels/cuda/identity.c",
        toolkit / "empty.c",
        "-Wl,--no-as-needed",
        toolkit / "libcublasLt.so.13",
    )
    flags = (
        "-shared",
        "-fPIC",
        f"-I{ROOT}",
        f'-DBUILD_ID="{build_id}"',
        "-Wl,-rpath,$ORIGIN/cuda:/usr/local/cuda/lib64",
    )
    run("cc", *flags, "-o", build / "libdeltad-cuda.so", *sources)
    (build / "cuda").symlink_to(toolkit)


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


@pytest.fixture
def build(tmp_path):
    (tmp_path / "build").mkdir()
    shutil.copy(BINARY, tmp_path / "build")
    return tmp_path / "build"


@pytest.fixture
def public():
    """A folder that any user can read."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    shutil.copy(BINARY, folder)
    make("install", folder, f"PREFIX={folder}")
    return folder / "share"


def check_it_chats(program, public, device="cpu"):
    model = shutil.copytree(TEST_MODEL, public / "model")
    as_user = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups" if os.geteuid() == 0 else ""
    launcher = public / "launcher"
    launcher.write_text(f'#!/bin/sh\ncd / && exec {as_user} {program} "$@"\n')
    launcher.chmod(0o755)
    with Daemon(model, "--kv-cache-memory-bytes", "64M", device=device, binary=launcher) as daemon:
        assert Path(f"/proc/{daemon.process.pid}/status").read_text().split("Uid:")[1].split()[0] != "0"
        reply = daemon.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "top_k": 1})
        assert reply["choices"][0]["message"]["content"] == "Hello! I am a test model."
        assert f"version {BUILD_ID}" in daemon.log()


def test_the_build_is_named_for_its_sources_and_nothing_else(tmp_path):
    for name in ("server", "engine", "kernels", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "Makefile", tmp_path)

    def name():
        run("make", "-sC", tmp_path, "NVCC=", "BUILD=build", "build/id", MAKEFLAGS="")
        return (tmp_path / "build/id").read_text().strip()

    assert re.fullmatch(r"\d+\.\d+\.\d+\+[0-9a-f]{12}", BUILD_ID)
    (tmp_path / "server/main.c~").write_text("an editor's copy")
    assert name() == BUILD_ID
    (tmp_path / "kernels/cuda/ptx.cuh").write_text("")
    assert name() != BUILD_ID


def test_a_back_end_from_another_build_is_neither_loaded_nor_installed(build):
    add_back_end(build, "0.0.1+older")
    refusal = subprocess.run([build / "deltad", "plan", TEST_MODEL, "--device", "cuda"], capture_output=True, text=True)
    assert refusal.returncode == 1
    assert f"from another build, 0.0.1+older, and this program is {BUILD_ID}" in refusal.stderr
    with pytest.raises(AssertionError, match="is from another build"):
        make("install", build, f"DESTDIR={build.parent}/root")
    assert not (build.parent / "root").exists()


def test_an_installed_daemon_serves_as_an_ordinary_user(build, public):
    make("install", build, f"PREFIX={public}/deltad")
    shutil.rmtree(build)
    check_it_chats(public / "deltad/bin/deltad", public)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["install", "deb"])
def test_the_installed_back_end_serves_on_a_gpu_as_an_ordinary_user(public, tmp_path, device, way):
    if way == "install":
        make("install", BINARY.parent, f"PREFIX={public}/usr")
    else:
        run("dpkg-deb", "--extract", run(ROOT / "packaging/deb.sh", BINARY.parent, tmp_path).strip(), public)
    check_it_chats(public / "usr/bin/deltad", public, device)


@pytest.mark.parametrize(
    ("prefix", "etc"), [("/usr", "/etc"), ("/opt/x", "/etc"), ("/usr/local/x", "/usr/local/x/etc")]
)
def test_the_unit_follows_the_prefix_and_not_the_staging_folder(build, tmp_path, prefix, etc):
    root = tmp_path / "a root"
    make("install", build, f"PREFIX={prefix}", f"DESTDIR={root}")
    unit = Path(f"{root}{prefix}/lib/systemd/system/deltad.service").read_text()
    assert f"ExecStart={prefix}/bin/deltad serve --config {etc}/deltad/deltad.yaml\n" in unit
    assert run(f"{root}{prefix}/bin/deltad", "--version") == f"deltad {BUILD_ID}\n"
    make("uninstall", build, f"PREFIX={prefix}", f"DESTDIR={root}")
    assert files_under(root) == [f"{etc[1:]}/deltad/deltad.yaml"]


def test_a_relative_prefix_is_refused(build):
    with pytest.raises(AssertionError, match="must be absolute"):
        make("install", build, "PREFIX=~/here")


def test_installing_again_keeps_what_is_the_operator_s(build, tmp_path):
    add_back_end(build, BUILD_ID)
    root = tmp_path / "root"
    make("install", build, f"DESTDIR={root}")
    mine = [root / name for name in ("etc/deltad/deltad.yaml", "etc/deltad/keys", "var/cache/deltad/hub/weights")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (build / "libdeltad-cuda.so").unlink()
    make("install", build, f"DESTDIR={root}")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert not (root / "usr/local/lib/deltad/libdeltad-cuda.so").exists()


def test_the_libraries_of_a_toolkit_that_may_go_away_are_installed_too(build, tmp_path):
    add_back_end(build, BUILD_ID)
    make("install", build, f"DESTDIR={tmp_path}/root")
    shutil.rmtree(tmp_path / "toolkit")
    home = tmp_path / "root/usr/local/lib/deltad"
    assert files_under(home / "cuda") == ["NOTICE", "libcublasLt.so.13", "libnccl.so.2"]
    assert f"{home}/cuda/libcublasLt.so.13" in run("ldd", home / "libdeltad-cuda.so", LD_LIBRARY_PATH="")


def test_an_upgrade_to_the_system_s_toolkit_drops_the_copied_libraries_and_not_the_operator_s(build, tmp_path):
    add_back_end(build, BUILD_ID)
    make("install", build, f"DESTDIR={tmp_path}/root")
    libraries = tmp_path / "root/usr/local/lib/deltad/cuda"
    (build / "cuda").unlink()
    make("install", build, f"DESTDIR={tmp_path}/root")
    assert not libraries.exists()

    shutil.copytree(tmp_path / "toolkit", libraries)
    make("install", build, f"DESTDIR={tmp_path}/root")
    assert files_under(libraries) == files_under(tmp_path / "toolkit")


@pytest.mark.packages
@pytest.mark.parametrize("bundle", ["no", "yes"])
def test_lintian_finds_no_error_in_the_package(build, bundle):
    add_back_end(build, BUILD_ID)
    run("lintian", "--fail-on", "error", run(ROOT / "packaging/deb.sh", build, BUNDLE_CUDA=bundle).strip())


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg")
@pytest.mark.parametrize(("bundle", "source"), [("no", "NVIDIA's CUDA repository"), ("auto", "cuBLAS is included")])
def test_the_package_says_where_cublas_comes_from_and_needs_nothing_of_nvidia_s(build, public, bundle, source):
    add_back_end(build, BUILD_ID)
    package = run(ROOT / "packaging/deb.sh", build, BUNDLE_CUDA=bundle).strip()
    assert source in run("dpkg-deb", "--field", package, "Description")
    needed = run("dpkg-deb", "--field", package, "Depends", "Pre-Depends", "Recommends")
    assert "libmicrohttpd" in needed
    assert not re.search("nvidia|cuda|cublas|nccl", needed)
    run("dpkg-deb", "--extract", package, public)
    assert (public / "usr/lib/deltad/cuda").exists() == (bundle == "auto")
    check_it_chats(public / "usr/bin/deltad", public)


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg")
def test_a_group_s_folder_and_a_private_copy_of_a_library_leave_the_package_alone(build, tmp_path):
    build.chmod(0o2775)
    private = tmp_path / "conda"
    private.mkdir()
    shutil.copy(re.search(r"=> (\S+/libcjson\S+)", run("ldd", BINARY))[1], private)
    package = run(ROOT / "packaging/deb.sh", build, LD_LIBRARY_PATH=str(private)).strip()
    assert "libcjson1" in run("dpkg-deb", "--field", package, "Depends")


def flags_of(command):
    return re.findall(r"(?m)^  (--[\w-]+)", run_deltad(*command.split(), "--help").stdout)


def completions(share, *words):
    script = '. "$0"; COMP_WORDS=(deltad "$@") COMP_CWORD=$#; _deltad; printf "%s\\n" "${COMPREPLY[@]}"'
    return run("bash", "-c", script, share / "bash-completion/completions/deltad", *words).split()


def test_the_manual_page_holds_every_command_flag_and_help(share):
    page = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=1000n", share / "man/man1/deltad.1")
    assert "warning" not in page.split("DELTAD(1)")[0]
    assert not re.search("@[A-Z]+@", page)
    page = " ".join(page.split())
    for command in COMMANDS:
        assert f"FLAGS OF {command.upper()} " in page
        text = run_deltad(*command.split(), "--help").stdout
        for row in re.findall(r"(?m)^  (--.*(?:\n {36}.*)?)", text):
            expected = re.sub(r"^(\S+)( \S+)? \((-\w+)\)", r"\1, \3\2", " ".join(row.split()))
            assert expected in page


@pytest.mark.parametrize("command", COMMANDS)
def test_bash_completes_every_flag(share, command):
    assert set(completions(share, *command.split(), "--")) == {*flags_of(command), "--help"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (["p"], ["plan", "pull"]),
        (["bench", "s"], ["serve"]),
        (["--ver"], ["--version"]),
        (["model", "--device", "c"], ["cpu", "cuda"]),
        (["model", "--device", "=", "cu"], ["cuda"]),
        (["model", "--port", ""], []),
        (["model", "--speculative-config", ""], []),
    ],
    ids=json.dumps,
)
def test_bash_completes_commands_and_values(share, line, expected):
    assert completions(share, *line) == expected

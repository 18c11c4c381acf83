"""A damaged checkpoint stops start-up, with the file and the tensor named."""

import os
from dataclasses import replace

import pytest

from checkpoints import (
    PUBLISHED_SHAPES,
    Layout,
    Shape,
    Vision,
    list_tensors,
    seeded_payload,
    split_into_files,
    write_checkpoint,
    write_safetensors,
)
from harness import run_deltad

SHAPE = Shape(key_heads=1, value_heads=2, query_heads=1, kv_heads=1, tied=False)
VICTIMS = ["layers.1.linear_attn.A_log", "layers.3.self_attn.k_proj.weight", "lm_head.weight"]


@pytest.fixture(params=[0, 2], ids=["one_file", "sharded"])
def files(request, tmp_path):
    """A sound checkpoint in tmp_path, as the tensors of each file."""
    layout = Layout(shards=request.param, mtp=False)
    write_checkpoint(tmp_path, SHAPE, layout)
    return {tmp_path / name: tensors for name, tensors in split_into_files(list_tensors(SHAPE, layout), layout)}


def locate(files, suffix):
    return next((path, tensor) for path in files for tensor in files[path] if tensor.name.endswith(suffix))


def assert_refused(path, *words):
    result = run_deltad("serve", path.parent, "--device", "cpu", "--port", 0)
    assert result.returncode == os.EX_CONFIG, result.stderr
    for word in (path.name, *words):
        assert word in result.stderr


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_missing_tensor_is_named(files, victim):
    path, tensor = locate(files, victim)
    write_safetensors(path, [other for other in files[path] if other != tensor], seeded_payload)
    assert_refused(path, tensor.name)


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_wrong_shape_is_named(files, victim):
    path, tensor = locate(files, victim)
    # A transposed matrix has the right size in bytes.
    wrong = replace(tensor, dims=tensor.dims[::-1] if len(tensor.dims) > 1 else (tensor.dims[0] + 1,))
    write_safetensors(path, [wrong if other == tensor else other for other in files[path]], seeded_payload)
    assert_refused(path, tensor.name)


def test_a_file_cut_off_in_its_data_names_the_tensor(files):
    path, tensors = files.popitem()
    path.write_bytes(path.read_bytes()[:-1])
    assert_refused(path, tensors[-1].name)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100])
def test_a_file_cut_off_in_its_header_is_named(files, kept_bytes):
    path, _ = files.popitem()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert_refused(path)


def test_a_missing_file_is_named(files):
    path, _ = files.popitem()
    path.unlink()
    assert_refused(path)


def test_the_seeded_layout_adds_up_to_the_published_4b():
    tensors = list_tensors(PUBLISHED_SHAPES["4B"], Layout(vision=Vision(depth=24, width=1024, ffn=4096, heads=16)))
    assert (len(tensors), sum(tensor.size for tensor in tensors)) == (738, 9_319_737_856)

"""vLLM's patches, applied here with numpy. tests/interop has vLLM's own receiver apply them."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import ray_reshard
from ray_reshard import ReshardError
from tests.support.deltas import save, save_run, stepped
from tests.support.llama import files_of
from tests.support.outcomes import refusal
from tests.support.places import visible
from tests.support.tensors import assert_same_bits, load_file


def write_patch(step, target, base, **options):
    return ray_reshard.convert(step, target, to="vllm-patch", base=base, **options)


def patched(tensors, folder):
    tensors = {name: array.copy() for name, array in tensors.items()}
    for file in sorted(folder.glob("patch-*")):
        with safe_open(file, "numpy") as opened:
            metadata, groups = opened.metadata(), load_file(file)
        assert metadata["format"] == "sparse_disk/1"
        for patch in json.loads(metadata["patches"]):
            keys, array = (
                [f"{patch['group']}.{n}" for n in ("indices", "values")],
                tensors[patch["name"]],
            )
            places, values = (groups[key][: patch["count"]] for key in keys)
            groups |= {key: groups[key][patch["count"] :] for key in keys}
            assert (patch["shape"], values.dtype) == (list(array.shape), array.dtype)
            assert (np.diff(places) > 0).all()
            assert (array.flat[places] != values).all()
            array.flat[places] = values
        assert not any(map(len, groups.values()))
    return tensors


def test_each_run_adds_the_next_version(tmp_path, steps, out):
    for number, step in ((1, "step_1"), (2, "delta_2"), (3, "step_3")):
        for is_repeated in (False, True):
            report = write_patch(tmp_path / step, out, tmp_path / f"step_{number - 1}")
            assert report.already_done == is_repeated
        assert_same_bits(patched(steps[0], out), steps[number])
    assert sorted(visible(files_of(out))) == [f"patch-{n:012}.safetensors" for n in (1, 2, 3)]
    assert ray_reshard.verify(out).files == 3
    assert "patches for a running vLLM" in refusal(out, tmp_path)


def test_a_patch_that_does_not_follow_the_last_is_refused(tmp_path, steps, out):
    write_patch(tmp_path / "step_1", out, tmp_path / "step_0")
    before = files_of(out)
    with pytest.raises(ReshardError, match=r"does not lead to .*step_2"):
        write_patch(tmp_path / "step_3", out, tmp_path / "step_2")
    assert files_of(out) == before
    write_patch(tmp_path / "step_3", out, tmp_path / "step_2", overwrite=True)
    assert_same_bits(patched(steps[2], out), steps[3])


@pytest.mark.parametrize("base", ["step_0", "megatron_0"])
def test_a_trainers_step_is_patched_under_the_servers_names_and_dtype(tmp_path, out, base):
    steps = save_run(tmp_path, 1)
    for n in (0, 1):
        ray_reshard.convert(
            tmp_path / f"step_{n}", tmp_path / f"megatron_{n}", to="megatron", tp=2, dtype="fp32"
        )
    write_patch(tmp_path / "megatron_1", out, tmp_path / base, dtype="bf16")
    assert_same_bits(patched(steps[0], out), steps[1])


@pytest.mark.parametrize("share", [0, 0.1])
def test_each_dtype_has_its_group(tmp_path, out, share):
    (old,) = save_run(tmp_path, 0)
    old |= {name: array.astype(np.float32) for name, array in old.items() if "norm" in name}
    new = stepped(old, 0, share)
    write_patch(save(tmp_path / "new", new), out, save(tmp_path / "old", old))
    assert_same_bits(patched(old, out), new)


def test_more_than_values_cannot_change(tmp_path, steps):
    options = {"to": "vllm-patch", "base": tmp_path / "step_0"}
    wide = save(tmp_path / "wide", {name: a.astype(np.float32) for name, a in steps[1].items()})
    assert "--dtype" in refusal(wide, tmp_path, **options)
    fewer = save(
        tmp_path / "fewer", {n: a for n, a in steps[0].items() if n != "model.norm.weight"}
    )
    assert "model.norm.weight" in refusal(
        tmp_path / "step_1", tmp_path, **options | {"base": fewer}
    )

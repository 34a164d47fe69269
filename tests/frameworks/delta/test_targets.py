"""Deltas and patches commit, resume and verify like any target, on disk and in a bucket."""

import json
import shutil
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest

import ray_reshard
from benchmarks.models import llama_config
from ray_reshard import ReshardError
from ray_reshard.frameworks.delta import blocks
from tests.support.deltas import flip, save, save_run, stepped
from tests.support.drivers import Driver, Trap
from tests.support.emulators import new_bucket
from tests.support.llama import files_of
from tests.support.outcomes import refusal
from tests.support.places import assert_whole_or_nothing, converted, keys_of, open_uploads, visible
from tests.support.tensors import assert_same_bits, random_bits


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize("to", ["delta", "vllm-patch"])
def test_a_kill_before_any_file_operation(tmp_path, out, to):
    """The patch is added to a folder that has one already."""
    save_run(tmp_path, 2, llama_config(1, 16, 32, 4, 2, 64))
    step, options, old = tmp_path / "step_2", {"to": to, "base": tmp_path / "step_1"}, {}
    if to == "vllm-patch":
        old = converted(tmp_path / "step_1", tmp_path / "old", to=to, base=tmp_path / "step_0")
        shutil.copytree(tmp_path / "old", tmp_path / "new")
    new, stages = converted(step, tmp_path / "new", **options), set()
    for nth in count(1):
        shutil.rmtree(out, ignore_errors=True)
        if old:
            shutil.copytree(tmp_path / "old", out)
        if Driver(step, out, Trap(str(out), nth), **options).result():
            break
        files = files_of(out)
        stages.add(json.loads(files.get(".ray-reshard/run.json", "{}")).get("stage"))
        if old:
            assert visible(files) in (visible(old), visible(new))
        else:
            assert_whole_or_nothing(out, files, new)
        if out.exists():
            ray_reshard.clean(cleaned := shutil.copytree(out, tmp_path / f"cleaned-{nth}"))
            assert visible(files_of(cleaned)) in (visible(old), visible(new))
            assert not files_of(cleaned) or ray_reshard.verify(cleaned).intact
            assert not old or converted(step, cleaned, **options) == new
        assert converted(step, out, **options) == new
    assert stages >= {None, "writing", "placing"}


@contextmanager
def interrupted(after=40):
    """Stop a run as Ctrl-C would, once it has hashed so many blocks."""
    calls, hash_of = count(), blocks.hash_of

    def hash_or_stop(data):
        if next(calls) >= 2 * after:
            raise KeyboardInterrupt
        return hash_of(data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "hash_of", hash_or_stop)
        with pytest.raises(KeyboardInterrupt):
            yield


ONE_BY_ONE = "6MiB"


@pytest.mark.parametrize("to", ["delta", "vllm-patch"])
@pytest.mark.parametrize("place", ["disk", "s3", "gs", "az"])
def test_a_stopped_run_goes_on(tmp_path, request, place, to):
    save_run(tmp_path, 1)
    bucket = None if place == "disk" else new_bucket(place, request)
    root = bucket.upload(tmp_path, "run") if bucket else tmp_path
    step, out, options = f"{root}/step_1", f"{root}/out", {"to": to, "base": f"{root}/step_0"}
    whole = ray_reshard.convert(
        tmp_path / "step_1", tmp_path / "new", to=to, base=tmp_path / "step_0"
    )
    with interrupted():
        ray_reshard.convert(step, out, memory=ONE_BY_ONE, **options)
    with pytest.raises(ReshardError, match="unfinished"):
        ray_reshard.verify(out)
    assert 0 < ray_reshard.convert(step, out, **options).bytes_read < 0.7 * whole.bytes_read
    found = keys_of(bucket, "run/out") if bucket else files_of(tmp_path / "out")
    assert visible(found) == visible(files_of(tmp_path / "new"))
    assert found.keys() == files_of(tmp_path / "new").keys()
    assert not (bucket and open_uploads(bucket))
    assert ray_reshard.verify(out).intact
    assert ray_reshard.convert(step, out, **options).already_done


@pytest.mark.parametrize("changed", ["step_0", "step_1"])
def test_a_changed_step_or_base_is_not_mixed_in(tmp_path, out, changed):
    steps = dict(zip(["step_0", "step_1"], save_run(tmp_path, 1), strict=True))
    step, options = tmp_path / "step_1", {"to": "delta", "base": tmp_path / "step_0"}
    with interrupted():
        ray_reshard.convert(step, out, memory=ONE_BY_ONE, **options)
    for seed in (5, 6):  # The second time, the target is finished.
        steps[changed] = stepped(steps[changed], seed)
        save(tmp_path / changed, steps[changed])
        with pytest.raises(ReshardError, match="--overwrite"):
            ray_reshard.convert(step, out, **options)
        ray_reshard.convert(step, out, overwrite=True, **options)
        assert_same_bits(ray_reshard.load(out), steps["step_1"])


def test_a_staged_file_that_was_cut_is_written_again(tmp_path, steps, out):
    step, options = tmp_path / "step_1", {"to": "delta", "base": tmp_path / "step_0"}
    with interrupted():
        ray_reshard.convert(step, out, memory=ONE_BY_ONE, **options)
    (staged,) = out.glob(".ray-reshard/*/0")
    staged.write_bytes(b"cut")
    assert converted(step, out, **options) == files_of(tmp_path / "delta_1")


def test_the_same_steps_saved_again_are_already_done(tmp_path, steps):
    for number in (0, 1):
        save(tmp_path / f"step_{number}", steps[number])
    options = {"to": "delta", "base": tmp_path / "step_0", "overwrite": True}
    assert ray_reshard.convert(tmp_path / "step_1", tmp_path / "delta_1", **options).already_done


def test_verify_names_the_file_and_the_tensor(tmp_path, steps):
    flip(tmp_path / "delta_1/changes-00002.delta", 30)
    (damage,) = ray_reshard.verify(tmp_path / "delta_1").damage
    assert damage.file == "changes-00002.delta"
    assert damage.tensor in steps[1]
    assert "delta_1" in ray_reshard.verify(tmp_path / "delta_3").damage[0].problem


@pytest.mark.usefixtures("real_sizes")
def test_files_of_several_parts_in_a_bucket(tmp_path, bucket):
    old, new = ({"w": random_bits((3000, 3000), seed=seed)} for seed in (0, 1))
    base = bucket.upload(save(tmp_path / "old", old, None), "old")
    ray_reshard.convert(save(tmp_path / "new", new, None), bucket.url("out"), to="delta", base=base)
    assert ray_reshard.verify(bucket.url("out")).intact
    assert_same_bits(ray_reshard.load(bucket.url("out")), new)


def test_a_step_in_which_nothing_changed_has_empty_files(tmp_path, bucket):
    (tensors,) = save_run(tmp_path, 0)
    base = bucket.upload(tmp_path / "step_0", "base")
    ray_reshard.convert(base, bucket.url("out"), to="delta", base=base)
    assert ray_reshard.verify(bucket.url("out")).intact
    assert_same_bits(ray_reshard.load(bucket.url("out")), tensors)


def test_a_store_without_parts(tmp_path, steps):
    url = f"memory://{tmp_path.name}/out"
    ray_reshard.convert(tmp_path / "step_2", url, to="delta", base=tmp_path / "step_1")
    assert_same_bits(ray_reshard.load(url), steps[2])


def test_check_finite_looks_at_the_step_and_not_at_the_base(tmp_path, steps, out):
    steps[1]["lm_head.weight"][3, 3] = np.nan
    good, bad = tmp_path / "step_0", save(tmp_path / "bad", steps[1])
    assert "lm_head.weight" in refusal(bad, tmp_path, to="delta", base=good, check_finite=True)
    ray_reshard.convert(good, out, to="delta", base=bad, check_finite=True)
    assert_same_bits(ray_reshard.load(out), steps[0])


def test_a_delta_of_a_private_step_is_private(tmp_path, steps, out):
    (tmp_path / "step_1/model.safetensors").chmod(0o600)
    ray_reshard.convert(tmp_path / "step_1", out, to="delta", base=tmp_path / "step_0")
    assert {path.stat().st_mode & 0o077 for path in out.rglob("*")} == {0}

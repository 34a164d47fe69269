"""Format versions, and limits on what is read."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.core import limits
from ray_reshard.core.box import Box
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.shard import FileImage, Region, Selection, Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.planner.segments import Segments
from ray_reshard.storage.state import RECEIPT, RUN
from tests.support.drivers import Driver, Trap
from tests.support.jobs import statuses, write_job
from tests.support.llama import files_of
from tests.support.outcomes import layout_file, refusal
from tests.support.places import converted, put
from tests.support.tensors import assert_same_bits, load_whole, save_file

# Written by the first release. Never make it anew.
VERSION_1 = Path(__file__).parents[1] / "data" / "version-1"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_checkpoint_of_version_1_opens_and_verifies(out):
    assert ray_reshard.verify(VERSION_1)
    ray_reshard.convert(VERSION_1, out)
    expected = {
        "rows": np.arange(10, dtype=np.float32).reshape(5, 2),
        "columns": np.arange(12, dtype=np.int16).reshape(3, 4),
        "sections": np.arange(6, dtype=np.float16),
        "step": np.array(7, dtype=np.int64),
    }
    assert_same_bits(load_whole(out), expected)


def test_dcp_metadata_has_the_bytes_that_the_first_release_wrote(out):
    """With other bytes, an older target would no longer count as done."""
    ray_reshard.convert(VERSION_1, out, to="dcp", fsdp=3)
    assert (
        hashlib.sha256((out / ".metadata").read_bytes()).hexdigest().startswith("93e6bfe566acd974")
    )


def test_the_plan_hash_is_pinned():
    """A new value makes every finished target be computed again before it counts as done."""
    tensor = Tensor.stored(0, 8, (4, 6), BY_NAME["float32"])
    left = Selection.of_box(Box((0, 0), (4, 3)))
    right = Selection((4, 3), (Region(Box((0, 3), (4, 6)), (0, 0)),))
    images = [
        FileImage("a", [b"head", Shard("w", tensor, left)]),
        FileImage("b", [Shard("w", tensor, right), b"tail"]),
    ]
    sources = [MemorySource("source", bytes(range(104)))]
    assert Segments(images).fingerprint(sources) == "e02bdfb2661f4eb66d90a9d69eabb8bd"


def test_the_plan_hash_holds_no_names_of_classes(tmp_path, small, monkeypatch):
    def plan_hash(name):
        ray_reshard.convert(small, tmp_path / name, tp=2)
        return json.loads((tmp_path / name / RECEIPT).read_text())["plan"]

    before = plan_hash("before")
    for kind in (Selection, Region, Box, Tensor, Shard, DType):
        monkeypatch.setattr(kind, "__repr__", lambda self: "Renamed()")
    assert plan_hash("after") == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_target_with_another_hash_is_done_if_it_has_the_same_bytes(small, out, overwrite):
    ray_reshard.convert(small, out, tp=2)
    edit(out / RECEIPT, plan="of another release", revision=1)
    before = files_of(out)
    assert ray_reshard.convert(small, out, tp=2, overwrite=overwrite).already_done
    assert files_of(out) == before
    tensors = load_whole(small)
    save_file(small / "model.safetensors", tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    with pytest.raises(ReshardError, match="is not empty"):
        ray_reshard.convert(small, out, tp=2)
    assert not ray_reshard.convert(small, out, tp=2, overwrite=True).already_done
    assert ray_reshard.diff(small, out).equal


def test_an_unfinished_run_with_another_hash_resumes_if_it_has_the_same_bytes(small, out):
    Driver(small, out, Trap("receipt.json"), tp=2).result()
    receipt = json.loads((out / RUN).read_text())["receipt"]
    edit(out / RUN, receipt=receipt | {"plan": "of another release"})
    assert ray_reshard.convert(small, out, tp=2).bytes_written == 0
    assert ray_reshard.verify(out)
    assert ray_reshard.diff(small, out).equal


@pytest.mark.parametrize(
    ("name", "is_in_target", "is_done"),
    [("README.md", True, True), ("README.md", False, False), ("tokenizer.model", True, False)],
)
def test_a_target_with_other_side_files(small, out, caplog, name, is_in_target, is_done):
    """It is done unless it lacks a file, or has one more that a loader would read."""
    put(small, *[name] * is_in_target)
    ray_reshard.convert(small, out)
    (small / name).unlink() if is_in_target else put(small, name)
    if is_done:
        assert ray_reshard.convert(small, out).already_done
        assert repr(name) in caplog.text
    else:
        with pytest.raises(ReshardError, match=f"differs in '{name}'"):
            ray_reshard.convert(small, out)
    assert (name in converted(small, out, overwrite=True)) != is_in_target


def test_a_dequantised_target_of_the_first_release_is_still_the_result(tmp_path):
    shutil.copytree(VERSION_1.with_name("version-1-dequantised"), tmp_path, dirs_exist_ok=True)
    report = ray_reshard.convert(tmp_path / "source", tmp_path / "target", dequantize=True)
    assert report.already_done


def test_a_job_keeps_its_export_whose_metadata_is_now_written_otherwise(tmp_path):
    shutil.copytree(VERSION_1.with_name("version-1-megatron"), tmp_path, dirs_exist_ok=True)
    source, target = tmp_path / "source", tmp_path / "target"
    assert ray_reshard.verify(target)
    with pytest.raises(ReshardError, match=r"differs in .*--overwrite"):
        ray_reshard.convert(source, target, to="megatron", tp=2)
    # The hash is the one that a job of the first release records for these options.
    edit(target / RECEIPT, job_options="fa739ab762638dcc")
    job = write_job(tmp_path, source="source", targets=[{"path": "target"}], to="megatron", tp=2)
    before = files_of(target)
    assert statuses(ray_reshard.run(job)) == [(None, "skipped")]
    tensors = load_whole(source)
    save_file(
        source / "model.safetensors", tensors | {"lm_head.weight": -tensors["lm_head.weight"]}
    )
    assert statuses(ray_reshard.run(job)) == [(None, "failed")]
    assert files_of(target) == before


@pytest.mark.parametrize(
    ("name", "action"),
    [("manifest.json", "inspect"), (".ray-reshard/receipt.json", "verify")],
)
def test_a_newer_version_is_refused(out, name, action):
    shutil.copytree(VERSION_1, out)
    edit(out / name, version=2, files="in a new form")
    with pytest.raises(ReshardError, match=r"format version 2.*Upgrade"):
        getattr(ray_reshard, action)(out)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"version": 2, "stage": 9}, r"format version 2.*Upgrade"),
        ({"stage": "clearing", "old": ["../source/config.json", "gone"]}, "not inside"),
        ({"id": "../../source"}, "not inside"),
        ({"receipt": None}, "damaged"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_left_alone(tmp_path, small, out, changes, problem):
    Driver(small, out, Trap("receipt.json")).result()
    edit(out / ".ray-reshard/run.json", **changes)
    before = files_of(tmp_path)
    with pytest.raises(ReshardError, match=problem):
        ray_reshard.convert(small, out, overwrite=True)
    with pytest.raises(ReshardError, match=problem):
        ray_reshard.clean(out)
    assert files_of(tmp_path) == before


def test_a_header_past_the_limit(tmp_path):
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write((limits.MAX_HEADER_BYTES + 8).to_bytes(8, "little") + b"{")
        file.truncate(2 * limits.MAX_HEADER_BYTES)
    assert "100,000,000" in refusal(path, tmp_path)


def test_too_many_ranks(tmp_path, small):
    assert "131,072" in refusal(small, tmp_path, fsdp=limits.MAX_RANKS + 1)
    layout = layout_file(tmp_path, {"a": 100_000, "b": 100_000}, {"match": "*"})
    assert "131,072" in refusal(small, tmp_path, layout=layout)
    shutil.copytree(VERSION_1, tmp_path / "claims")
    edit(tmp_path / "claims/manifest.json", mesh={"tp": 1 << 40})
    assert "131,072" in refusal(tmp_path / "claims", tmp_path)


def test_too_many_tensors(tmp_path, small, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    assert "21 tensors, and the limit is 20" in refusal(small, tmp_path)


def test_too_many_dimensions(tmp_path):
    path = save_file(tmp_path / "w.safetensors", {"w": np.ones((1,) * 13, np.uint8)})
    assert "the limit is 12" in refusal(path, tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", "config.json", "layout.yaml"])
def test_endless_nesting(tmp_path, name):
    source = tmp_path / "source"
    shutil.copytree(VERSION_1, source)
    (source / name).write_text('{"values": ' + "[" * 100_000)
    layout = source / name if name.endswith("yaml") else None
    assert name in refusal(source, tmp_path, layout=layout)

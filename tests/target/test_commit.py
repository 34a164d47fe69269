"""A checkpoint appears whole or not at all, and --overwrite removes only a checkpoint."""

import json
import shutil
from itertools import count

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support.drivers import Driver, Trap
from tests.support.llama import files_of, save_llama
from tests.support.places import (
    WHOLE_WRITERS,
    assert_whole_or_nothing,
    converted,
    in_format,
    ready_for,
    visible,
)
from tests.support.tensors import save_file

ONES = np.ones((2, 2), np.float32)


@pytest.fixture
def earlier(tmp_path):
    save_llama(tmp_path / "earlier", layers=1)
    return tmp_path / "earlier"


@pytest.mark.parametrize(
    ("old_options", "options"), [(None, {}), ({"max_shard_size": "12kB"}, {"tp": 2})]
)
def test_a_kill_before_any_file_operation(tmp_path, small, earlier, out, old_options, options):
    new = converted(small, tmp_path / "new", **options)
    old = converted(earlier, tmp_path / "old", **old_options) if old_options else {}
    stages = set()
    for nth in count(1):
        shutil.rmtree(out, ignore_errors=True)
        if old:
            shutil.copytree(tmp_path / "old", out)
        if Driver(small, out, Trap(str(out), nth), overwrite=bool(old), **options).result():
            break
        files = files_of(out)
        stage = json.loads(files.get(".ray-reshard/run.json", "{}")).get("stage")
        stages.add(stage)
        assert_whole_or_nothing(out, files, new, *[old] * bool(old))
        if stage in ("starting", "writing"):
            assert visible(files) == visible(old)

        # In a copy, which shows too that nothing in the journal leads back to the original.
        cleaned = tmp_path / f"cleaned-{nth}"
        if out.exists():
            shutil.copytree(out, cleaned)
        ray_reshard.clean(cleaned)
        assert files_of(cleaned) in (old, new, {})
        assert files_of(out) == files

        report = ray_reshard.convert(small, out, overwrite=bool(old), **options)
        assert files_of(out) == new
        assert report.bytes_written == 0 or stage not in ("clearing", "placing")
    assert stages >= {None, "starting", "writing", "placing", *["clearing"] * bool(old)}


def test_another_plan_replaces_a_broken_commit(tmp_path, small, out):
    Driver(small, out, Trap("/.ray-reshard/receipt.json", 1), tp=4).result()
    with pytest.raises(ReshardError, match="unfinished conversion with other options"):
        ray_reshard.convert(small, out, tp=2)
    assert converted(small, out, tp=2, overwrite=True) == converted(small, tmp_path / "new", tp=2)


# With no receipt, DeepSpeed's global_step0 is a step of a training run.
@pytest.mark.parametrize(
    ("to", "with_receipt"),
    [(to, kept) for to in WHOLE_WRITERS for kept in (True, False) if kept or to != "deepspeed"],
)
def test_overwrite_removes_any_format_and_keeps_the_rest(tmp_path, small, out, to, with_receipt):
    ray_reshard.convert(ready_for(to, small), out, **in_format(to))
    if not with_receipt:
        shutil.rmtree(out / ".ray-reshard")
    own = {"notes.txt": b"mine", "README.md": b"mine", "logs/train.log": b"mine"}
    (out / "logs").mkdir()
    for name, data in own.items():
        (out / name).write_bytes(data)
    if not with_receipt:
        own |= {file.name: file.read_bytes() for file in out.glob("*config.json")}
        own |= {file.name: file.read_bytes() for file in out.glob("adapter_model.*")}
    bare = save_file(tmp_path / "bare.safetensors", {"w": ONES})
    assert converted(bare, out, overwrite=True) == converted(bare, tmp_path / "new") | own
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"logs", ".ray-reshard"}


def test_overwrite_removes_the_files_that_a_foreign_index_names(tmp_path, small, out):
    save_file(out / "weights-a.safetensors", {"a": ONES})
    index = {"weight_map": {"a": "weights-a.safetensors"}}
    (out / "weights.safetensors.index.json").write_text(json.dumps(index))
    assert converted(small, out, overwrite=True) == converted(small, tmp_path / "new")


def test_overwrite_keeps_side_files_where_there_is_no_checkpoint(small, out):
    out.mkdir()
    (out / "tokenizer.json").write_text("{}")
    with pytest.raises(ReshardError, match=r"not empty.*--overwrite"):
        ray_reshard.convert(small, out)
    assert "tokenizer.json" in converted(small, out, overwrite=True)


def test_overwrite_follows_no_link_out_of_the_target(tmp_path, small, out):
    outside = save_file(tmp_path / "elsewhere" / "model.safetensors", {"w": ONES})
    out.mkdir()
    (out / "rank_0").symlink_to(outside.parent)
    with pytest.raises(ReshardError, match="leads out of the target"):
        ray_reshard.convert(small, out, overwrite=True)
    assert outside.exists()


def test_a_folder_in_the_way_is_found_before_the_old_checkpoint_goes(small, out):
    old = converted(small, out, tp=2)
    (out / "model.safetensors").mkdir()
    with pytest.raises(ReshardError, match="in the way"):
        ray_reshard.convert(small, out, overwrite=True)
    assert files_of(out) == old


def test_a_fault_in_the_data_keeps_the_old_checkpoint(small, earlier, out):
    old = converted(earlier, out)
    with pytest.raises(ReshardError, match="NaN"):
        ray_reshard.convert(small, out, overwrite=True, check_finite=True)
    assert files_of(out) == old


def test_clean_sweeps_nothing_through_a_link(small, out):
    out.mkdir()
    (out / ".ray-reshard").symlink_to(small)
    with pytest.raises(ReshardError, match="symbolic link"):
        ray_reshard.clean(out)
    assert sorted(files_of(small)) == ["config.json", "model.safetensors"]

"""A target is no more readable than its source."""

import os

import numpy as np
import pytest

import ray_reshard
from tests.support.drivers import Driver, Trap
from tests.support.places import in_format
from tests.support.tensors import save_file


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    """Return those of the files, and those of the folders."""
    paths = [folder, *folder.rglob("*")]
    return [{p.stat().st_mode & 0o777 for p in paths if p.is_dir() == kind} for kind in (0, 1)]


@pytest.mark.parametrize("to", ["hf", "megatron", "mindspore", "orbax"])
@pytest.mark.parametrize(
    ("name", "mode", "files", "folders"),
    [
        ("model.safetensors", 0o644, 0o644, 0o755),
        ("model.safetensors", 0o444, 0o644, 0o755),
        ("model.safetensors", 0o600, 0o600, 0o700),
        ("model.safetensors", 0o640, 0o640, 0o750),
        ("config.json", 0o600, 0o600, 0o700),
        ("", 0o700, 0o600, 0o700),
    ],
)
def test_files_and_folders_keep_out_whom_the_source_does(
    small, out, to, name, mode, files, folders
):
    (small / name).chmod(mode)
    ray_reshard.convert(small, out / "inner", dtype="fp32", **in_format(to))
    assert modes(out / "inner") == [{files}, {folders}]
    assert out.stat().st_mode & 0o777 == 0o755


def test_an_unfinished_run_in_an_open_folder_is_private_too(small, out):
    out.mkdir()
    (small / "model.safetensors").chmod(0o600)
    Driver(small, out, Trap("receipt.json"), tp=2).result()
    assert modes(out / ".ray-reshard") == [{0o600}, {0o700}]


def test_a_source_that_is_closed_before_a_run_resumes(small, out):
    Driver(small, out, Trap("run.json", nth=3), tp=2).result()
    (small / "model.safetensors").chmod(0o600)
    ray_reshard.convert(small, out, tp=2)
    assert modes(out)[0] == {0o600}


def test_one_private_source_of_a_mean_decides(tmp_path, out):
    for step in (1, 2):
        save_file(tmp_path / f"{step}.safetensors", {"w": np.full(3, step, np.float32)})
    (tmp_path / "2.safetensors").chmod(0o600)
    ray_reshard.average(sorted(tmp_path.glob("*.safetensors")), out)
    assert modes(out) == [{0o600}, {0o700}]


def test_another_group_than_the_sources_gets_no_access(small, out, monkeypatch):
    (small / "model.safetensors").chmod(0o640)
    monkeypatch.setattr(os, "getegid", lambda: small.stat().st_gid + 1)
    ray_reshard.convert(small, out)
    assert modes(out) == [{0o600}, {0o700}]

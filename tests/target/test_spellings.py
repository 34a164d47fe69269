"""Two spellings of one place are one place."""

import os
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.core.errors import UsageError
from ray_reshard.storage.urls import first_inside
from tests.support.llama import files_of, save_llama
from tests.support.places import (
    WHOLE_WRITERS,
    converted,
    in_format,
    keys_of,
    put,
    ready_for,
    visible,
)
from tests.support.tensors import save_file

FOREIGN = ["notes.txt", "train_config.json", "vocab.py", "xgb.model", "logs/a.log", "ema/w.pt"]
SPELLINGS = [
    lambda root, name: f"{root}/{name}",
    lambda root, name: f"/{root}//{name}/",
    lambda root, name: f"{root}/./{name}/.",
    lambda root, name: f"{root}/deep/down/../../{name}",
    lambda root, name: f"{root}/far/link/../../{name}",
    lambda root, name: f"{root}/far/root/{name}",
    lambda root, name: os.path.relpath(f"{root}/{name}"),
    lambda root, name: f"file://{quote(f'{root}/{name}')}",
    lambda root, name: f"FILE://localhost{root}/{''.join(f'%{ord(c):02x}' for c in name)}",
    lambda root, name: f"local://{root}/{name}",
]


@pytest.mark.parametrize("to", WHOLE_WRITERS)
@settings(max_examples=3)
@given(data=st.data())
def test_the_source_and_foreign_files_outlive_any_spelling(tmp_path_factory, to, data):
    root = tmp_path_factory.mktemp("spelled")
    source, out = root / "my run/model", root / "o ut"
    save_llama(source, layers=1)
    put(root, "deep/down/file", "far/file")
    (root / "far/link").symlink_to("../deep/down")
    (root / "far/root").symlink_to(root)
    ray_reshard.convert(
        source, out, **in_format(data.draw(st.sampled_from(["hf", "ranks", "dcp"])))
    )
    if data.draw(st.booleans()):
        (out / ".ray-reshard/receipt.json").unlink()
    ready_for(to, source)
    foreign, before = put(out, *FOREIGN), files_of(source.parent)
    spell_source, spell_target = (data.draw(st.sampled_from(SPELLINGS)) for _ in range(2))
    src, options = spell_source(root, "my run/model"), in_format(to) | {"overwrite": True}

    for name in ("my run/model", "my run"):
        with pytest.raises(ReshardError, match="is or contains the source"):
            ray_reshard.convert(src, spell_target(root, name), **options)
    ray_reshard.convert(src, spell_target(root, "o ut"), **options)
    fresh = visible(converted(source, root / "fresh", **options))
    assert fresh.items() <= files_of(out).items()
    assert files_of(source.parent) == before
    assert foreign.items() <= files_of(out).items()


@pytest.mark.parametrize("path", ["/s", "./s", "x/../s", "s/.", "s//inner", "s/x/..", "\\s"])
def test_an_object_url_with_an_odd_segment_is_refused(small, s3, path):
    source = s3.upload(small, "s")
    with pytest.raises(UsageError, match="segment"):
        ray_reshard.convert(source, s3.url(path), dtype="fp16", overwrite=True)
    with pytest.raises(UsageError, match="segment"):
        ray_reshard.convert(s3.url(path), source, dtype="fp16", overwrite=True)
    assert keys_of(s3, "s") == files_of(small)


def test_a_store_with_two_names_is_one_store():
    assert first_inside("gcs://b/run", ["gs://b/run/model"])
    assert first_inside("az://c/run", ["abfss://c@account.dfs.core.windows.net/run"])
    assert first_inside("az://c/a\\b.", ["az://c/a/b/model"])
    assert not first_inside("gs://b/run", ["gs://b/run2/model", "s3://b/run", "/b/run"])


@pytest.mark.parametrize(
    "name", ["model-00001-of-00004.safetensors", "model.safetensors.index.json"]
)
def test_a_link_that_the_source_is_read_through_is_not_removed(tmp_path, small, out, name):
    blobs, view = tmp_path / "blobs", tmp_path / "view"
    files = visible(converted(small, blobs, max_shard_size="12kB"))
    out.mkdir()
    view.mkdir()
    for file in files:
        (out / file).symlink_to(blobs / file)
        (view / file).symlink_to(f"../{'out' if file == name else 'blobs'}/{file}")
    with pytest.raises(ReshardError, match=f"read through {out}/{name}"):
        ray_reshard.convert(view, out, overwrite=True)
    assert files_of(view) == files

    ray_reshard.convert(blobs, out, overwrite=True)
    assert visible(files_of(blobs)) == files


def test_the_page_of_a_plan_does_not_replace_a_file_of_the_source(tmp_path, small, out):
    before = converted(small, out, to="dcp")
    (tmp_path / "alias").symlink_to(out)
    for name in (".metadata", "__0_0.distcp"):
        with pytest.raises(UsageError, match="a file of the source"):
            ray_reshard.plan(out, html=tmp_path / "alias" / name)
    assert files_of(out) == before


def test_a_url_that_lost_a_slash_is_no_local_folder(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ReshardError, match="lost a slash"):
        ray_reshard.convert(small, Path("s3://bucket/out"))
    ray_reshard.convert(small, f"file:{tmp_path}/written")
    assert (tmp_path / "written/model.safetensors").is_file()
    assert not list(tmp_path.glob("*:"))


def test_a_link_to_itself_leads_nowhere(tmp_path, out):
    source = save_file(tmp_path / "in/model.safetensors", {"w": np.ones(2, np.float32)}).parent
    (source / "newest").symlink_to("newest")
    assert ray_reshard.convert(source, out).tensors == 1
    (source / "tokenizer.json").symlink_to("tokenizer.json")
    with pytest.raises(ReshardError, match="leads nowhere"):
        ray_reshard.convert(source, out, overwrite=True)

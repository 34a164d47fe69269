"""Damage in a source or a target is named, and never passed on."""

import json
import os
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash

import ray_reshard
from ray_reshard import ReshardError
from tests.support.command import run
from tests.support.drivers import Driver, Trap
from tests.support.llama import save_llama
from tests.support.outcomes import layout_file
from tests.support.places import WHOLE_WRITERS, converted, in_format, visible
from tests.support.tensors import load_whole, save_file

ONES = np.ones((4, 2), np.float32)
UP = "model.layers.1.mlp.up_proj.weight"


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)


def refused(source, out, pattern, **options):
    with pytest.raises(ReshardError, match=pattern):
        ray_reshard.convert(source, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    "to", [name for name in WHOLE_WRITERS if not WHOLE_WRITERS[name].takes_adapter]
)
def test_verify_names_the_file_and_tensor_of_a_flipped_bit(tmp_path, out, to):
    row = save_llama(tmp_path / "source")[UP][0]
    row = (row.astype(np.float32) if to == "deepspeed" else row).tobytes()
    files = converted(tmp_path / "source", out, **in_format(to))
    assert ray_reshard.verify(out)
    (name,) = [name for name, data in files.items() if row in data]
    flip(out / name, at := files[name].index(row) + 5)
    (damage,) = ray_reshard.verify(out).damage
    assert damage.file == name
    assert damage.offset <= at < damage.offset + damage.length
    assert re.search(r"up_proj|fc1|w1?3", damage.tensor)


def test_checksums_cover_every_byte_once(large, out):
    files = visible(converted(large, out, tp=2))
    covered = dict.fromkeys(files, 0)
    for row in pq.read_table(out / ".ray-reshard/checksums.parquet").to_pylist():
        assert row["offset"] == covered[row["file"]]
        covered[row["file"]] += row["length"]
        data = files[row["file"]][row["offset"] : row["offset"] + row["length"]]
        assert xxhash.xxh3_64_intdigest(data) == row["xxh3"]
    assert covered == {name: len(data) for name, data in files.items()}
    assert ray_reshard.verify(out, memory="100kB")


def test_the_verify_command_and_the_repair_that_it_advises(small, out):
    files = converted(small, out, tp=2)
    assert "is intact" in run("verify", out).stdout
    flip(out / "rank-00000.safetensors", 20)
    flip(out / "rank-00001.safetensors", len(files["rank-00001.safetensors"]) - 1)
    text = run("verify", out, status=1).stdout
    assert "rank-00000.safetensors: the checksum differs in the file's own structure" in text
    assert "rank-00001.safetensors: the checksum differs in tensor 'lm_head.weight'" in text
    assert converted(small, out, tp=2, overwrite=True) == files


def test_verify_on_s3_names_missing_short_and_changed_files(small, s3):
    ray_reshard.convert(small, url := s3.url("out"), tp=2)
    s3.fs.rm_file(f"{url}/config.json")
    s3.fs.pipe_file(f"{url}/manifest.json", b"{}")
    s3.fs.pipe_file(key := f"{url}/rank-00001.safetensors", s3.fs.cat_file(key)[:-2] + b"!!")
    found = {(damage.file, damage.tensor) for damage in ray_reshard.verify(url).damage}
    assert found == {
        ("config.json", None),
        ("manifest.json", None),
        ("rank-00001.safetensors", "lm_head.weight"),
    }


def test_a_flipped_bit_in_the_checksums_is_no_crash(small, out):
    ray_reshard.convert(small, out)
    path, noticed = out / ".ray-reshard/checksums.parquet", 0
    for offset in range(0, path.stat().st_size, 23):
        flip(path, offset)
        try:
            ray_reshard.verify(out)
        except ReshardError as error:
            noticed += "checksums.parquet is missing or damaged" in str(error)
        flip(path, offset)
    assert noticed > 20


def test_verify_needs_a_receipt(small):
    with pytest.raises(ReshardError, match="no checksums"):
        ray_reshard.verify(small)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_check_replicas_names_the_tensor_and_the_files(tmp_path, out, dtype):
    source = tmp_path / "ranks"
    unchecked = {"match": "cut", "shard": ["tp", None], "may_differ": True}
    layout = layout_file(tmp_path, {"dp": 2, "tp": 2}, unchecked, {"match": "*"})
    for rank in range(4):
        save_file(source / f"rank_{rank}.safetensors", {"cut": ONES * (rank % 2), "whole": ONES})
    options = {"source_layout": layout, "dtype": dtype}
    ray_reshard.convert(source, tmp_path / "equal", check_replicas=True, **options)
    save_file(source / "rank_3.safetensors", {"cut": np.nextafter(ONES, 2), "whole": ONES})
    problem = r"replicas of tensor 'cut' differ between .*rank_1.* and .*rank_3"
    refused(source, out, problem, check_replicas=True, **options)
    ray_reshard.convert(source, out, **options)
    with pytest.raises(ReshardError, match=problem):
        ray_reshard.convert(source, out, check_replicas=True, **options)


@pytest.fixture
def diverged(tmp_path):
    tensors = {"fine": ONES, "nan": ONES * np.nan, "inf": ONES * np.inf, "ints": ONES.view("i4")}
    return save_file(tmp_path / "diverged.safetensors", tensors)


def test_check_finite_names_every_such_tensor(diverged, out):
    refused(diverged, out, "Tensor 'nan', 'inf' of", check_finite=True)
    ray_reshard.convert(diverged, out, exclude=["nan", "inf"], check_finite=True)


@pytest.mark.parametrize("trap", [None, Trap("receipt.json")], ids=["finished", "unfinished"])
def test_check_finite_covers_what_an_earlier_run_wrote_unchecked(diverged, out, trap):
    Driver(diverged, out, trap).result()
    with pytest.raises(ReshardError, match="'nan', 'inf'"):
        ray_reshard.convert(diverged, out, check_finite=True)


def test_diff_has_tolerances_and_reports_the_largest_difference(tmp_path):
    changed = ONES * 100
    changed[1, 1], changed[3, 0] = 100.25, 100.5
    a = save_file(tmp_path / "a.safetensors", {"w": changed, "same": ONES})
    b = save_file(tmp_path / "b.safetensors", {"w": ONES * 100, "same": ONES})
    (found,) = ray_reshard.diff(a, b).differences
    assert (found.tensor, found.elements, found.largest_difference) == ("w", 2, 0.5)
    assert ray_reshard.diff(a, b, atol=0.5).equal
    assert ray_reshard.diff(a, b, rtol=0.006).equal
    assert not ray_reshard.diff(a, b, rtol=0.004).equal
    assert "0.5" in run("diff", a, b, "--atol", 0.3, status=1).stdout


@pytest.fixture
def indexed(tmp_path):
    names = {f"w{n}": f"model-0000{n}-of-00004.safetensors" for n in range(1, 5)}
    for tensor, name in names.items():
        save_file(tmp_path / "indexed" / name, {tensor: np.ones(100, np.float32)})
    index = tmp_path / "indexed/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": names}))
    return index.with_name(names["w3"])


def test_a_file_of_the_index_is_absent(indexed, out):
    indexed.unlink()
    refused(indexed.parent, out, f"{indexed.name} is missing")


def test_a_file_is_short(indexed, out):
    os.truncate(indexed, indexed.stat().st_size - 100)
    refused(indexed.parent, out, f"{indexed.name} is truncated")


def test_a_file_is_a_git_lfs_pointer(indexed, out):
    indexed.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    )
    refused(indexed.parent, out, f"{indexed.name}.*LFS")


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors"])
def test_a_name_in_an_index_cannot_lead_outside(tmp_path, indexed, out, name):
    save_file(tmp_path / "outside.safetensors", {"w": ONES})
    index = indexed.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"w": name.format(tmp_path)}}))
    refused(indexed.parent, out, "not inside")


def test_links_as_in_the_hugging_face_cache_work(tmp_path, indexed, out):
    indexed.symlink_to(indexed.rename(tmp_path / "blob"))
    ray_reshard.convert(indexed.parent, out)
    assert sorted(load_whole(out)) == ["w1", "w2", "w3", "w4"]


def test_rows_that_no_piece_covers(tmp_path, out):
    for number, (row, rows) in enumerate([(0, 4), (6, 2)], 1):
        places = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [row, 0]}})}
        path = tmp_path / f"dcp/shard-0000{number}-model-00001-of-00001.safetensors"
        save_file(path, {"w": ONES[:rows]}, places)
    refused(tmp_path / "dcp", out, r"'w'.*(4-5|4 to 5|4:6)")


def test_tied_copies_that_differ_are_refused(tmp_path, out):
    source = tmp_path / "tied"
    tensors = save_llama(source)
    config = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": True}
    (source / "config.json").write_text(json.dumps(config))
    refused(source, out, r"lm_head\.weight.*differ", to="hf")

    del tensors["lm_head.weight"]
    save_file(source / "model.safetensors", tensors)
    ray_reshard.convert(source, stages := tmp_path / "stages", pp=2)
    last = stages / "rank-00001.safetensors"
    head = tensors["model.embed_tokens.weight"].tobytes()
    flip(last, last.read_bytes().index(head) + 9)
    refused(stages, out, r"lm_head\.weight.*differ")

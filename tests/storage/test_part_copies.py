"""Long unchanged ranges are copied within S3, and keep checksums that `verify` can rely on."""

from itertools import count

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support.places import keys_of, visible
from tests.support.tensors import assert_same_bits, load_ranks, random_bits, save_file

MIB = 1 << 20
WEIGHT = random_bits((2, 14_000, 1024), np.float32)
ROWS = {"mesh": {"tp": 2}, "rules": [{"match": "*", "shard": ["tp", None, None]}]}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    ray_reshard.convert(save_file(folder / "model.safetensors", {"w": WEIGHT}), folder / "source")
    return folder / "source"


@pytest.fixture
def source(written, s3):
    return s3.upload(written, "source")


def assert_right(s3, tmp_path, weight=WEIGHT):
    ranks = load_ranks(s3.download("out", tmp_path / "out"))
    for rank, expected in zip(ranks, np.split(weight, 2), strict=True):
        assert_same_bits(rank, {"w": expected})
    assert ray_reshard.verify(tmp_path / "out")


def test_a_cut_of_rows_is_mostly_copied_as_planned(tmp_path, source, s3, proxy):
    planned = ray_reshard.plan(source, s3.url("out"), layout=ROWS)
    report = ray_reshard.convert(source, s3.url("out"), layout=ROWS)
    assert sum(request.sent for request in proxy.requests) < 17 * MIB
    assert sum(request.is_copy for request in proxy.requests) == 12
    assert (planned.read_requests, planned.bytes_to_read) == (
        report.read_requests,
        report.bytes_read,
    )
    assert report.bytes_read < 0.55 * WEIGHT.nbytes < 0.55 * report.bytes_written
    assert_right(s3, tmp_path)


def test_a_store_that_does_not_copy_gets_the_bytes(tmp_path, source, s3, proxy):
    proxy.fault = lambda request: 501 if request.is_copy else None
    ray_reshard.convert(source, s3.url("out"), layout=ROWS)
    assert_right(s3, tmp_path)


def test_checksums_of_an_earlier_file_are_not_carried_over(tmp_path, written, source, s3):
    data = np.fromfile(written / "model.safetensors", np.uint8)
    data[-WEIGHT.nbytes :] ^= 1
    s3.fs.pipe_file(f"{source}/model.safetensors", data.tobytes())
    ray_reshard.convert(source, s3.url("out"), layout=ROWS)
    assert_right(s3, tmp_path, (WEIGHT.view(np.uint8) ^ 1).view(np.float32))


def test_a_resumed_run_gives_the_same_files(source, s3, proxy):
    proxy.fault = lambda request: 507 if request.is_part and request.sent > MIB else None
    with pytest.raises(ReshardError, match="507"):
        ray_reshard.convert(source, s3.url("out"), layout=ROWS)
    assert visible(keys_of(s3, "out")) == {}
    copies = count()
    proxy.fault = lambda request: (request.is_copy and next(copies), None)[1]
    ray_reshard.convert(source, s3.url("out"), layout=ROWS, memory="20MiB")
    assert next(copies) == 0
    ray_reshard.convert(source, s3.url("undisturbed"), layout=ROWS)
    is_same = keys_of(s3, "out") == keys_of(s3, "undisturbed")
    assert is_same


@pytest.mark.parametrize(
    "options",
    [
        {"check_finite": True},
        {"transforms": [{"op": "transpose", "match": "w"}]},
        {"layout": {**ROWS, "rules": [{"match": "*", "shard": [None, None, "tp"]}]}},
        {"dtype": "bf16"},
    ],
)
def test_what_is_changed_or_checked_is_read(source, s3, options):
    if "check_finite" in options:
        with pytest.raises(ReshardError, match="NaN"):
            ray_reshard.convert(source, s3.url("out"), **options)
    else:
        assert ray_reshard.plan(source, s3.url("out"), **options).bytes_to_read >= WEIGHT.nbytes


def test_a_copied_target_with_another_hash_is_done_if_it_has_the_same_bytes(written, source, s3):
    """Its rows of checksums end where those of the source do."""
    ray_reshard.convert(source, s3.url("out"), layout=ROWS)
    assert ray_reshard.convert(written, s3.url("out"), layout=ROWS).already_done
    changed = WEIGHT.copy()
    changed[0, 5000].view(np.uint32)[0] ^= 1
    other = save_file(written.parent / "other.safetensors", {"w": changed})
    with pytest.raises(ReshardError, match="is not empty"):
        ray_reshard.convert(other, s3.url("out"), layout=ROWS)

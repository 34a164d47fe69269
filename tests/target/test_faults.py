"""Flaky storage, full disks, lost workers, and a sample of the campaign."""

import os
import pickle
import subprocess
import sys
from collections import Counter

import pytest

import ray_reshard
from benchmarks import faults
from ray_reshard import ReshardError
from ray_reshard.storage.local import LocalStore
from tests.support.drivers import Driver, Trap, small_disk
from tests.support.llama import files_of
from tests.support.places import converted, keys_of, open_uploads, visible

MIB = 1 << 20


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize("kind", [503, 500, "reset", "lose", "cut"])
def test_every_request_may_fail_once(tmp_path, small, bucket, bucket_proxy, kind):
    source = bucket.upload(small, "source")
    expected = converted(source, tmp_path / "new", tp=2)
    seen = Counter()

    def fault(request):
        key = (request.method, request.target, request.range)
        seen[key] += 1
        return kind if seen[key] % 2 else None

    bucket_proxy.fault = fault
    assert ray_reshard.convert(source, bucket.url("out"), tp=2).retries > 0
    assert keys_of(bucket, "out") == expected
    assert open_uploads(bucket) == []


@pytest.mark.parametrize("status", [403, 404, 507])
def test_what_cannot_pass_is_not_tried_again(small, s3, proxy, status):
    proxy.fault = lambda request: status if request.is_part else None
    with pytest.raises(ReshardError, match=str(status)):
        ray_reshard.convert(small, s3.url("out"))
    assert max(Counter(r.target for r in proxy.requests if r.is_part).values()) == 1
    assert visible(keys_of(s3, "out")) == {}
    proxy.fault = lambda request: None
    ray_reshard.convert(small, s3.url("out"))
    assert ray_reshard.verify(s3.url("out"))


def test_a_source_object_that_changes_stops_the_run(small, bucket, bucket_proxy):
    source = bucket.upload(small, "source")
    changed = (small / "model.safetensors").read_bytes()[:-2] + b"!!"

    def fault(request):
        if request.method != "GET" and "run.json" in request.target and request.sent:
            bucket.fs.pipe_file(f"{source}/model.safetensors", changed)

    bucket_proxy.fault = fault
    with pytest.raises(ReshardError, match=r"model\.safetensors changed"):
        ray_reshard.convert(source, bucket.url("out"))
    assert (keys_of(bucket, "out"), open_uploads(bucket)) == ({}, [])


def test_a_source_file_that_changes_stops_the_run(small, out):
    driver = Driver(small, out, Trap("run.json.partial", 1, "stop"))
    driver.wait_until_stopped()
    with open(small / "model.safetensors", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"!!")
    driver.go_on()
    assert "model.safetensors changed" in str(driver.result())
    assert not out.exists()


def test_free_space_is_checked_first(tmp_path, large):
    with small_disk(tmp_path / "disk", 4 * MIB) as disk:
        with pytest.raises(ReshardError, match=r"not enough free space.*needs 3\d\.\d MiB"):
            ray_reshard.convert(large, disk / "deep/out")
        assert list(disk.iterdir()) == []


def test_a_disk_that_fills_during_the_last_file(tmp_path, large):
    options = {"max_shard_size": "12MB", "memory": "4MiB"}
    expected = converted(large, tmp_path / "new", max_shard_size="12MB")
    with small_disk(tmp_path / "disk", 40 * MIB) as disk:
        trap = Trap("model.safetensors", 4, "fill", disk)
        assert "No space left on device. Make room" in str(
            Driver(large, disk / "out", trap, **options).result()
        )
        assert visible(files_of(disk / "out")) == {}
        (disk / "ballast").unlink()
        assert converted(large, disk / "out", **options) == expected


def test_a_worker_that_cannot_see_a_path_says_that_storage_must_be_shared(small, out):
    store = LocalStore()
    handles = [store.stat(f"{small}/config.json"), store.begin(f"{out}/a", 1, f"{out}/staged")]
    (small / "config.json").unlink()
    (out / "staged").unlink()
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).open()"
    for handle in handles:
        command = [sys.executable, "-c", script]
        result = subprocess.run(command, input=pickle.dumps(handle), capture_output=True)
        assert b"Storage must be shared" in result.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory, minio):
    with faults.open_site(tmp_path_factory.mktemp("site"), minio) as site:
        yield site


SAMPLE = [
    kind
    for kind in faults.KINDS
    if kind[2] == "threads"
    or faults.title_of(kind).startswith(("workers killed, b", "node killed, d", "outage, d"))
]


@pytest.mark.parametrize("kind", SAMPLE, ids=faults.title_of)
def test_a_sample_of_the_campaign(site, kind):
    counts = faults.run_trial(site, kind, seed=1)
    assert counts["bit-exact"] == 1
    assert kind[2] == "threads" or counts["hit"]
    # A killed node may have held no task, or a second copy may win before Ray reports the loss.
    assert counts["retries"] or not faults.title_of(kind).startswith("workers killed")


def test_workers_that_always_die_are_not_tried_for_ever(site, small, out):
    source = site.bucket.upload(small, "doomed")

    def fault(request):
        if request.is_read:
            site.kill_workers()

    site.proxy.fault = fault
    error = Driver(source, out, ray=site.cluster.address, include="lm_head.weight").result()
    site.proxy.fault = lambda request: None
    assert "lower --memory" in str(error)
    assert (out / ".ray-reshard/run.json").exists()

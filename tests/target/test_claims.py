"""Two runs on one target."""

import json
import os
import re
import threading
from contextlib import suppress

import pytest

import ray_reshard
from ray_reshard.runtime import checksums
from ray_reshard.storage import lease
from ray_reshard.storage.claims import ClaimedError
from ray_reshard.storage.urls import locate
from ray_reshard.target.folder import Target, claiming
from tests.support.command import run
from tests.support.drivers import Driver, Trap
from tests.support.emulators import new_bucket
from tests.support.llama import files_of
from tests.support.places import converted, keys_of, open_uploads, visible

ELSEWHERE = {"host": "node-7", "pid": 41, "since": "noon", "machine": "other", "started": "1"}


def lease_elsewhere(bucket, seconds, renewals=0):
    record = {"holder": ELSEWHERE, "token": "t", "renewals": renewals, "seconds": seconds}
    bucket.fs.pipe_file(bucket.url("out/.ray-reshard/claim"), json.dumps(record).encode())


@pytest.fixture(params=["disk", "s3", "gs", "az"])
def url(request, out):
    return str(out) if request.param == "disk" else new_bucket(request.param, request).url("out")


def test_the_second_run_says_who_holds_the_target(small, url):
    with claiming(Target(*locate(url))):
        message = run("convert", small, url, "--overwrite", status=1).stderr
        assert f"process {os.getpid()} on {os.uname().nodename}" in message
        with pytest.raises(ClaimedError):
            ray_reshard.clean(url)
    assert not ray_reshard.convert(small, url).already_done


def test_of_runs_that_start_together_one_writes(small, url):
    results = [driver.result() for driver in [Driver(small, url, tp=2) for _ in range(3)]]
    reports = [result for result in results if not isinstance(result, ClaimedError)]
    assert [report.already_done for report in reports].count(False) == 1
    assert ray_reshard.verify(url)


def test_a_holder_on_another_host_is_alive_while_it_renews(small, bucket):
    lease_elsewhere(bucket, 600)
    ended = threading.Event()

    def renew():
        while not ended.wait(0.05):
            lease_elsewhere(bucket, 600, renewals=int.from_bytes(os.urandom(4)))

    thread = threading.Thread(target=renew)
    thread.start()
    try:
        with pytest.raises(ClaimedError, match="process 41 on node-7, since noon"):
            ray_reshard.convert(small, bucket.url("out"))
    finally:
        ended.set()
        thread.join()


def test_the_lease_of_a_dead_host_runs_out(tmp_path, small, bucket):
    lease_elsewhere(bucket, 0.5)
    ray_reshard.convert(small, bucket.url("out"))
    assert keys_of(bucket, "out") == converted(small, tmp_path / "new")


def test_a_live_run_renews_its_lease(bucket, bucket_proxy, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    renewals = threading.Semaphore(0)

    def count(request):
        if "if-match" in request.headers or re.search(
            "ifGenerationMatch=[1-9].*upload", request.target
        ):
            renewals.release()

    bucket_proxy.fault = count
    with claiming(Target(*locate(bucket.url("out")))) as claim:
        assert all(renewals.acquire(timeout=30) for _ in range(3))
        assert not claim.lost
    assert keys_of(bucket, "out") == {}


@pytest.mark.parametrize("how", ["taken", "deleted"])
def test_a_run_that_loses_its_lease_does_not_commit(small, bucket, bucket_proxy, how):
    def fault(request):
        if request.is_part and how == "taken":
            lease_elsewhere(bucket, 600)
        elif request.is_part:
            with suppress(FileNotFoundError):
                bucket.fs.rm_file(bucket.url("out/.ray-reshard/claim"))

    bucket_proxy.fault = fault
    with pytest.raises(ClaimedError, match="lost its claim"):
        ray_reshard.convert(small, bucket.url("out"))
    files = keys_of(bucket, "out")
    assert visible(files) == {}
    assert (b"node-7" in files.get(".ray-reshard/claim", b"")) == (how == "taken")
    staged = [name for name in files if re.search(r"/\d+$", name)]
    assert open_uploads(bucket) or staged, "they are the new holder's now"


def test_a_run_whose_lock_is_removed_does_not_commit(small, out):
    driver = Driver(small, out, Trap("run.json.partial", 1, "stop"))
    driver.wait_until_stopped()
    (out / ".ray-reshard/claim").unlink()
    driver.go_on()
    assert isinstance(driver.result(), ClaimedError)
    assert visible(files_of(out)) == {}


def test_a_store_without_conditional_writes_gets_a_warning(small, s3, proxy):
    proxy.fault = lambda request: 501 if "if-none-match" in request.headers else None
    assert "no conditional writes" in run("convert", small, s3.url("out")).stderr


def test_a_write_with_a_stale_condition_fails(bucket):
    store, url = locate(bucket.url("claim"))
    first = store.put_if(url, b"first", None)
    assert store.put_if(url, b"rival", None) is None
    second = store.put_if(url, b"second", first)
    assert store.put_if(url, b"late", first) is None
    assert (store.peek(url).data, store.peek(url).tag) == (b"second", second)


def test_a_run_does_not_commit_over_another_that_no_lock_kept_out(small, out, monkeypatch):
    def taken_over(*arguments):
        record = out / ".ray-reshard/run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"id": "another"}))
        return encode(*arguments)

    encode = checksums.encode
    monkeypatch.setattr(checksums, "encode", taken_over)  # The last step before the commit.
    with pytest.raises(ray_reshard.ReshardError, match="Another run has taken over"):
        ray_reshard.convert(small, out)
    assert not (out / "model.safetensors").exists()

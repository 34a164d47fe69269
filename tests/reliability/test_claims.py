"""Two runs on one target."""

import json
import os
import threading

import pytest

import ray_reshard
from ray_reshard.runtime.claim import ClaimedError, claiming
from ray_reshard.runtime.target import Target
from ray_reshard.storage import s3_lease
from ray_reshard.storage.urls import locate
from tests.support.command import run
from tests.support.drivers import Driver, Trap
from tests.support.llama import files_of
from tests.support.places import converted, keys_of, open_uploads, visible

ELSEWHERE = {"host": "node-7", "pid": 41, "since": "noon", "machine": "other", "started": "1"}


def lease_elsewhere(s3, seconds, renewals=0):
    record = {"holder": ELSEWHERE, "token": "t", "renewals": renewals, "seconds": seconds}
    s3.fs.pipe_file(s3.url("out/.ray-reshard/claim"), json.dumps(record).encode())


@pytest.fixture(params=["disk", "s3"])
def url(request, out):
    return str(out) if request.param == "disk" else request.getfixturevalue("s3").url("out")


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


def test_a_holder_on_another_host_is_alive_while_it_renews(small, s3):
    lease_elsewhere(s3, 600)
    ended = threading.Event()

    def renew():
        while not ended.wait(0.05):
            lease_elsewhere(s3, 600, renewals=int.from_bytes(os.urandom(4)))

    thread = threading.Thread(target=renew)
    thread.start()
    try:
        with pytest.raises(ClaimedError, match="process 41 on node-7, since noon"):
            ray_reshard.convert(small, s3.url("out"))
    finally:
        ended.set()
        thread.join()


def test_the_lease_of_a_dead_host_runs_out(tmp_path, small, s3):
    lease_elsewhere(s3, 0.5)
    ray_reshard.convert(small, s3.url("out"))
    assert keys_of(s3, "out") == converted(small, tmp_path / "new")


def test_a_live_run_renews_its_lease(s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_lease, "RENEW_SECONDS", 0.01)
    renewals = threading.Semaphore(0)
    proxy.fault = lambda request: renewals.release() if "if-match" in request.headers else None
    with claiming(Target(*locate(s3.url("out")))) as claim:
        assert all(renewals.acquire(timeout=30) for _ in range(3))
        assert not claim.lost
    assert keys_of(s3, "out") == {}


@pytest.mark.parametrize("how", ["taken", "deleted"])
def test_a_run_that_loses_its_lease_does_not_commit(small, s3, proxy, how):
    def fault(request):
        if request.is_part and how == "taken":
            lease_elsewhere(s3, 600)
        elif request.is_part:
            s3.fs.rm_file(s3.url("out/.ray-reshard/claim"))

    proxy.fault = fault
    with pytest.raises(ClaimedError, match="lost its claim"):
        ray_reshard.convert(small, s3.url("out"))
    files = keys_of(s3, "out")
    assert visible(files) == {}
    assert (b"node-7" in files.get(".ray-reshard/claim", b"")) == (how == "taken")
    assert open_uploads(s3), "they are the new holder's now"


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

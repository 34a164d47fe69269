"""A store that is away or throttles for a while, or for good."""

import json
import logging
import time
from concurrent.futures import Future

import pytest
from click.testing import CliRunner

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.cli.main import program
from ray_reshard.core.errors import TransientStorageError, UsageError
from ray_reshard.core.stopping import Pool
from ray_reshard.core.units import format_duration, parse_duration
from ray_reshard.jobs.job import read_job
from ray_reshard.storage import retries
from ray_reshard.storage.retries import Retrier, RetryBudget
from tests.support.llama import save_llama
from tests.support.places import converted, keys_of, visible
from tests.support.proxy import Outage, Refusal


def test_an_outage_is_waited_out_aloud(tmp_path, small, bucket, bucket_proxy, caplog, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_NOTICE_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("ray_reshard"), "propagate", True)
    bucket_proxy.fault = Outage("reset", 0.5, begins=lambda request: request.is_part)
    assert ray_reshard.convert(small, bucket.url("out"), tp=2).retries
    assert "Still trying, for up to" in caplog.text
    assert keys_of(bucket, "out") == converted(small, tmp_path / "new", tp=2)


@pytest.mark.usefixtures("quick_retries")
def test_trying_is_bounded_by_time_and_not_by_attempts(small, s3, proxy, monkeypatch):
    monkeypatch.setattr("ray_reshard.storage.retries._LONGEST_WAIT", 0.001)
    faults = ["reset"] * 30
    proxy.fault = lambda request: faults.pop() if request.is_part and faults else None
    assert ray_reshard.convert(small, s3.url("out")).retries == 30


@pytest.mark.parametrize("fault", [503, "hang"])
def test_an_outage_past_the_retry_time_leaves_a_run_to_resume(small, s3, proxy, fault, monkeypatch):
    monkeypatch.setattr(retries, "_LEAST_SILENCE", 3)
    proxy.fault = Outage(fault, 600, begins=lambda request: request.is_part)
    with pytest.raises(ReshardError, match=r"(SlowDown|not answer).* Gave up after.* --retry-for"):
        ray_reshard.convert(small, s3.url("out"), retry_for="0.5s")
    assert time.monotonic() - proxy.fault.began < 60
    assert visible(keys_of(s3, "out")) == {}
    proxy.fault = lambda request: None
    ray_reshard.convert(small, s3.url("out"))
    assert ray_reshard.verify(s3.url("out"))


@pytest.mark.parametrize(
    "name", ["convert", "plan", "diff", "inspect", "verify", "clean", "layouts"]
)
def test_every_command_takes_the_retry_time(s3, proxy, name, monkeypatch):
    for setting in ("handlers", "propagate"):  # The program sets them, and they are put back.
        log = logging.getLogger("ray_reshard")
        monkeypatch.setattr(log, setting, getattr(log, setting))
    proxy.fault = lambda request: 503
    more = {"layouts": ["--devices", "2"]} | dict.fromkeys(["convert", "diff"], (s3.url("b"),))
    result = CliRunner().invoke(program, [name, s3.url("a"), *more.get(name, ()), "--retry-for=0"])
    assert (result.exit_code, "Gave up after" in result.stderr) == (1, True)


def test_a_job_takes_the_retry_time_and_does_not_count_it_as_a_change(tmp_path, s3, proxy):
    save_llama(tmp_path / "runs/1")
    targets = [{"path": s3.url("out/{step}")}]
    job = {"source": "runs/{step}", "targets": targets}
    (file := tmp_path / "job.yaml").write_text(json.dumps(job))
    before = read_job(file).targets[0].options_hash
    file.write_text(json.dumps(job | {"retry_for": 0}))
    assert read_job(file).targets[0].options_hash == before
    proxy.fault = lambda request: 503
    assert "Gave up after" in ray_reshard.run(file).outcomes[0].reason


def test_requests_back_off_together():
    """Each on its own would make 32 attempts in every round."""
    attempts, retrier = [], Retrier("S3", RetryBudget(1.5))

    def start():
        attempts.append(future := Future())
        future.set_exception(TransientStorageError("Slow down."))
        return future

    with pytest.raises(ReshardError, match="Gave up"), Pool(32) as pool:
        list(pool.map(lambda _: retrier.run("s3://a/b", start), range(32)))
    assert 2 <= len(attempts) < 64


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "ThrottlingException"),
        (400, "RequestLimitExceeded"),
        (400, "RequestTimeout"),
        (400, "BadDigest"),
        (409, "OperationAborted"),
        (429, "TooManyRequests"),
        (509, "BandwidthLimitExceeded"),
    ],
)
def test_what_botocore_retries_is_retried(small, s3, proxy, status, code):
    faults = [Refusal(status, code)] * 2
    proxy.fault = lambda request: faults.pop() if request.is_part and faults else None
    assert ray_reshard.convert(small, s3.url("out")).retries == 2


@pytest.mark.parametrize(
    ("text", "seconds", "shown"),
    [(90, 90, "1 min 30 s"), (" 5 Min", 300, "5 min"), ("0", 0, "0 s"), ("0.5h", 1800, "30 min")],
)
def test_times_as_people_type_them(text, seconds, shown):
    assert (parse_duration(text, "--retry-for"), format_duration(seconds)) == (seconds, shown)


@pytest.mark.parametrize("text", ["soon", -1, "5 parsecs", float("nan"), ""])
def test_what_is_no_time_is_refused(small, out, text):
    with pytest.raises(UsageError, match="--retry-for is"):
        ray_reshard.convert(small, out, retry_for=text)

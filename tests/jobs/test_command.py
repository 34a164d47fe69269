"""`ray-reshard run` as a scheduler sees it: statuses, signals, logs and reports."""

import json
import logging
import signal
import subprocess
import threading
from contextlib import contextmanager
from datetime import datetime

import pytest

from ray_reshard.jobs.logs import JsonLines, Secrets
from ray_reshard.jobs.run import run as run_job
from ray_reshard.options import Options
from tests.support.command import COMMAND, run
from tests.support.jobs import log_lines, save_steps, statuses, weights_at, write_job
from tests.support.minio import KEY, SECRET
from tests.support.proxy import running_proxy
from tests.support.tensors import assert_same_bits, load_whole


@contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def link(s3):
    with running_proxy(s3.server.port) as proxy:
        yield proxy


def job_through(link, s3, folder, **keys):
    targets = [{"path": s3.url("out/{step}"), "target_storage": {"endpoint_url": link.endpoint}}]
    return write_job(folder, targets=targets, **keys)


def hold_first_part(link):
    """Return events: a part has arrived, and it may go on."""
    arrived, released = threading.Event(), threading.Event()

    def hold(request):
        if request.is_part and not arrived.is_set():
            arrived.set()
            released.wait(60)

    link.fault = hold
    return arrived, released


def test_logs_and_report_say_what_was_done(tmp_path):
    save_steps(tmp_path, 1, 2, 3)
    (tmp_path / "runs/step_4").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/2").write_text("in the way")
    result = run("run", write_job(tmp_path, select="all"), "--json", status=1)
    report, lines = json.loads(result.stdout), log_lines(result.stderr)
    expected = [(1, "converted"), (2, "failed"), (3, "converted"), (4, "unfinished")]
    assert [(outcome["step"], outcome["status"]) for outcome in report["outcomes"]] == expected
    assert [(line["step"], line["event"]) for line in lines if "source" in line] == expected
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    files = [tmp_path / f"out/{step}/model.safetensors" for step in (1, 3)]
    assert report["bytes_written"] == sum(file.stat().st_size for file in files)
    assert report["bytes_read"] == 2 * weights_at(1)["w"].nbytes
    assert (report["read_requests"], report["write_requests"], report["retries"]) == (2, 2, 0)
    assert 0 < sum(report["stages"].values()) <= report["seconds"] + 0.01
    del report["outcomes"]
    assert lines[-1]["event"] == "report"
    assert report.items() <= lines[-1].items()


def test_nothing_to_do_is_a_success_and_needs_no_ray(tmp_path):
    job = write_job(tmp_path)
    assert "nothing_selected" in [line["event"] for line in log_lines(run("run", job).stderr)]
    save_steps(tmp_path, 1)
    assert run_job(job).converted == 1
    result = run("run", write_job(tmp_path, ray="local"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout.startswith("0 converted, 1 skipped")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert "ray" not in imported


def test_wrong_usage_has_status_2(tmp_path):
    assert "interval" in run("run", write_job(tmp_path), "--watch", "0s", status=2).stderr
    assert "`selcet`" in run("run", write_job(tmp_path, selcet="all"), status=2).stderr


def test_a_watcher_takes_new_steps_until_sigterm(tmp_path):
    with started(write_job(tmp_path), "--watch", "0.05s", "--json") as watcher:
        reports = map(json.loads, watcher.stdout)
        assert next(reports)["outcomes"] == []
        for step in (1, 2):
            save_steps(tmp_path, step)
            report = next(report for report in reports if report["converted"])
            assert report["outcomes"][0]["step"] == step
        watcher.send_signal(signal.SIGTERM)
        log = watcher.communicate()[1]
    assert (watcher.returncode, log_lines(log)[-1]["event"]) == (0, "stopped")
    assert_same_bits(load_whole(tmp_path / "out/2"), weights_at(2))


def test_sigterm_in_a_conversion_leaves_it_to_the_next_run(tmp_path, s3, link):
    save_steps(tmp_path, 1)
    job, (arrived, released) = job_through(link, s3, tmp_path), hold_first_part(link)
    with started(job) as process:
        assert arrived.wait(60)
        process.send_signal(signal.SIGTERM)
        released.set()
        log = process.communicate()[1]
    assert (process.returncode, log_lines(log)[-1]["event"]) == (1, "stopped")
    assert not s3.fs.exists(s3.url("out/1/model.safetensors"))
    assert statuses(run_job(job)) == [(1, "converted")]
    assert_same_bits(load_whole(s3.download("out/1", tmp_path / "got")), weights_at(1))


def test_overlapping_runs_share_the_steps(tmp_path, s3, link):
    save_steps(tmp_path, 1, 2)
    job, (arrived, released) = job_through(link, s3, tmp_path, select="all"), hold_first_part(link)
    with started(job) as first:
        assert arrived.wait(60)
        second = run("run", job)
        released.set()
        summary = first.communicate()[0]
    assert second.stdout.startswith("1 converted, 0 skipped, 0 unfinished, 1 busy, 0 failed")
    assert (first.returncode, summary.startswith("1 converted, 1 skipped")) == (0, True)
    for step in (1, 2):
        folder = s3.download(f"out/{step}", tmp_path / f"got{step}")
        assert_same_bits(load_whole(folder), weights_at(step))


def test_retries_are_counted(tmp_path, s3, link):
    save_steps(tmp_path, 1)
    faults = [503, 503]
    link.fault = lambda request: faults.pop() if request.is_part and faults else None
    report = run_job(job_through(link, s3, tmp_path))
    assert (report.converted, report.retries) == (1, 2)


def test_skipping_a_step_takes_one_listing_of_it(tmp_path, s3, link):
    save_steps(tmp_path, 1, 2)
    source = s3.upload(tmp_path / "runs", "runs") + "/step_{step}"
    storage = {"endpoint_url": link.endpoint}
    job = write_job(tmp_path, source=source, select="all", source_storage=storage)
    assert run_job(job).converted == 2
    link.requests.clear()
    assert run_job(job).skipped == 2
    assert ["list-type" in request.target for request in link.requests] == [True] * 3


def test_no_output_holds_a_secret(tmp_path, s3):
    save_steps(tmp_path, 1)
    keys = {"key": KEY, "secret": "${RIGHT}", "endpoint_url": s3.server.endpoint}
    storages = [
        keys,
        keys | {"secret": "hush-wrong"},
        keys | {"secrt": "hush-misspelt"},
        keys | {"client_kwargs": {"aws_secret_access_key": "hush-twice"}},
        keys | {"endpoint_url": "http://me:hush-login@127.0.0.1:none"},
    ]
    targets = [
        {"path": s3.url(f"out{place}"), "target_storage": storage}
        for place, storage in enumerate(storages)
    ]
    targets.append({"path": "unknown://me:hush/login@host/out?signature=hush-query"})
    result = run(
        "run", write_job(tmp_path, targets=targets), "--json", env={"RIGHT": SECRET}, status=1
    )
    outcomes = json.loads(result.stdout)["outcomes"]
    assert [outcome["status"] for outcome in outcomes] == ["converted", *["failed"] * 5]
    written = b"".join(map(s3.fs.cat_file, s3.fs.find(s3.name))).decode("latin-1")
    for secret in (KEY, SECRET, "hush"):
        assert secret not in result.stdout + result.stderr + written


def test_a_library_that_quotes_a_secret_is_censored(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush-variable")
    options = Options(source_storage={"client_kwargs": {"aws_session_token": "hush\ttoken"}})
    error = ValueError("hush\ttoken")
    text = f"Bearer hush-variable for hf://org/repo@main: {error!r}"
    record = logging.makeLogRecord(
        {"msg": text, "levelname": "ERROR", "exc_info": (ValueError, error, None)}
    )
    line = json.loads(JsonLines("job", Secrets([options])).format(record))
    assert line["message"] == "Bearer *** for hf://org/repo@main: ValueError('***')"
    assert line["traceback"] == "ValueError: ***"


def test_a_syntax_error_does_not_quote_the_line(tmp_path):
    (tmp_path / "job.yaml").write_text("source_storage:\n  secret: hush: hush\n")
    message = run("run", tmp_path / "job.yaml", status=2).stderr
    assert "line 2" in message
    assert "hush" not in message

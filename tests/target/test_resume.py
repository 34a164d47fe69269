"""Going on after a crash, never with another source or plan."""

import json
import os
import signal
import subprocess
from datetime import timedelta

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support.command import COMMAND, run
from tests.support.drivers import Driver, Trap, wait_for
from tests.support.llama import files_of
from tests.support.places import converted, keys_of, open_uploads, visible
from tests.support.tensors import assert_same_bits, load_whole
from tests.support.torch_files import save_dcp

MIB = 1 << 20
ONE_BY_ONE = {"tp": 2, "memory": "10MiB"}


def killed_before_commit(source, out, **options):
    """Its third record would have begun the commit."""
    assert Driver(source, out, Trap("run.json.partial", 5), **options).result() is None


def killed_after_two_parts(source, s3, proxy):
    """Hold back the third large part until the journal has the two before it."""

    def fault(request):
        if request.is_part and request.sent > MIB and len(large_parts(proxy)) == 3:
            wait_for(lambda: journalled_parts(s3) >= 2)
            driver.signal()
            return "reset"
        return None

    proxy.fault = fault
    driver = Driver(source, s3.url("out"), **ONE_BY_ONE)
    assert driver.result() is None
    proxy.fault = lambda request: None


def large_parts(proxy):
    return [request for request in proxy.requests if request.is_part and request.sent > MIB]


def journalled_parts(s3):
    batches = [json.loads(data) for name, data in keys_of(s3, "out").items() if "batch-" in name]
    return sum(file < 2 for batch in batches for entry in batch for file, _, _ in entry["parts"])


def test_open_uploads_are_continued(tmp_path, large, s3, proxy):
    killed_after_two_parts(large, s3, proxy)
    assert visible(keys_of(s3, "out")) == {}
    with pytest.raises(ReshardError, match=r"unfinished.*same 'ray-reshard convert' command"):
        ray_reshard.inspect(s3.url("out"))
    sent = {request.target for request in large_parts(proxy)[:2]}
    proxy.requests.clear()
    ray_reshard.convert(large, s3.url("out"), tp=2)
    assert not sent & {request.target for request in large_parts(proxy)}
    assert not [request for request in proxy.requests if request.target.endswith("?uploads")]
    assert keys_of(s3, "out") == converted(large, tmp_path / "new", tp=2)
    assert open_uploads(s3) == []


def test_uploads_that_have_expired_start_over(tmp_path, large, s3, proxy):
    killed_after_two_parts(large, s3, proxy)
    key, upload = open_uploads(s3)[-1]
    s3.fs.abort_mpu(s3.name, key, upload)
    ray_reshard.convert(large, s3.url("out"), tp=2)
    assert keys_of(s3, "out") == converted(large, tmp_path / "new", tp=2)
    assert open_uploads(s3) == []


@pytest.mark.parametrize("moment", ["?uploads", "partNumber"])
def test_clean_aborts_our_uploads_and_no_one_elses(small, s3, proxy, moment):
    for key in ("out/model.safetensors", "out/other.bin", "elsewhere"):
        s3.fs.call_s3("create_multipart_upload", Bucket=s3.name, Key=key)
    theirs = open_uploads(s3)
    s3.fs.pipe_file(s3.url("out/notes.txt"), b"mine")
    made = s3.fs.modified(s3.url("out/notes.txt"))

    def is_a_later_second():
        s3.fs.pipe_file(s3.url("clock"), b"")
        return s3.fs.modified(s3.url("clock"), refresh=True) >= made + timedelta(seconds=1)

    wait_for(is_a_later_second)  # S3 tells the time of an object in whole seconds.

    def fault(request):
        if moment in request.target:
            driver.signal()

    proxy.fault = fault
    driver = Driver(small, s3.url("out"), overwrite=True)
    assert driver.result() is None
    proxy.fault = lambda request: None
    wait_for(lambda: len(open_uploads(s3)) > len(theirs))
    wait_for(lambda: not proxy.under_way)  # Other requests of the dead run may be on their way.
    assert ray_reshard.clean(s3.url("out"))
    assert open_uploads(s3) == theirs
    assert keys_of(s3, "out") == {"notes.txt": b"mine"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_with_one_line_and_a_journal(tmp_path, large, s3, proxy, number):
    def fault(request):
        if request.is_part and request.sent > MIB and len(large_parts(proxy)) == 3:
            wait_for(lambda: journalled_parts(s3) >= 2)
            process.send_signal(number)

    proxy.fault = fault
    arguments = ["convert", large, s3.url("out"), "--tp", "2", "--memory", "10MiB"]
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    stderr = process.communicate()[1]
    lines = [line for line in stderr.splitlines() if "Writing" not in line]
    assert lines == ["Error: Interrupted. Run the same command again to resume."]
    assert process.returncode == 1
    assert ".ray-reshard/claim" not in keys_of(s3, "out")
    proxy.fault = lambda request: None
    expected = converted(large, tmp_path / "new", tp=2)
    report = ray_reshard.convert(large, s3.url("out"), tp=2)
    assert report.bytes_written < sum(map(len, visible(expected).values())) - MIB
    assert keys_of(s3, "out") == expected


def test_an_unfinished_target_says_so_and_clean_removes_it(small, out):
    killed_before_commit(small, out, tp=2)
    for command in ("inspect", "verify"):
        assert "is unfinished" in run(command, out, status=1).stderr
    assert "Removed" in run("clean", out).stdout
    assert not out.exists()
    assert not ray_reshard.clean(out)


def test_clean_leaves_a_finished_target(small, out):
    files = converted(small, out)
    assert not ray_reshard.clean(out)
    assert files_of(out) == files


def test_a_changed_source_is_not_mixed_in(tmp_path, small, out):
    killed_before_commit(small, out, tp=2)
    with open(small / "model.safetensors", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"!!")
    with pytest.raises(ReshardError, match=r"has changed since.*--overwrite"):
        ray_reshard.convert(small, out, tp=2)
    assert converted(small, out, tp=2, overwrite=True) == converted(small, tmp_path / "new", tp=2)


@pytest.mark.parametrize("damage", ["lost", "cut", "batch"])
def test_damage_to_what_was_staged_is_made_good(tmp_path, small, out, damage):
    killed_before_commit(small, out, tp=2)
    (staged,) = out.glob(".ray-reshard/*/0")
    if damage == "batch":
        staged.with_name("batch-0").write_text('[{"parts": [[0,')
    elif damage == "cut":
        os.truncate(staged, 10)
    else:
        staged.unlink()
    assert converted(small, out, tp=2) == converted(small, tmp_path / "new", tp=2)


def test_a_mistake_in_the_rerun_costs_no_progress(small, out):
    killed_before_commit(small, out, tp=2)
    staged = {name: data for name, data in files_of(out).items() if "claim" not in name}
    with pytest.raises(ReshardError, match="--memory"):
        ray_reshard.convert(small, out, tp=2, memory=1)
    assert files_of(out) == staged


def test_a_finished_target_is_not_written_again(small, out):
    ray_reshard.convert(small, out, tp=2)
    times = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    report = json.loads(run("convert", small, out, "--tp", 2, "--ray", "auto", "--json").stdout)
    assert (report["already_done"], report["bytes_read"], report["tasks"]) == (True, 0, 0)
    assert ray_reshard.convert(small, out, tp=2, overwrite=True).already_done
    assert times == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    with pytest.raises(ReshardError, match=r"not empty.*other options"):
        ray_reshard.convert(small, out, tp=4)


def test_a_finished_target_must_still_have_its_files(small, out):
    files = converted(small, out, tp=2)
    os.truncate(out / "rank-00001.safetensors", 100)
    with pytest.raises(ReshardError, match=r"rank-00001.safetensors' changed or vanished"):
        ray_reshard.convert(small, out, tp=2)
    for name in visible(files):
        (out / name).unlink()
    assert converted(small, out, tp=2) == files


def test_a_store_without_parts_resumes_too(tmp_path, small, monkeypatch):
    import fsspec

    fs, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"
    with monkeypatch.context() as patch:
        patch.setattr(type(fs), "mv", refuse)
        with pytest.raises(ReshardError, match="PermissionError"):
            ray_reshard.convert(small, url, tp=2)
    assert ray_reshard.convert(small, url, tp=2).bytes_written == 0
    found = {key.partition("/out/")[2]: data for key, data in fs.cat(fs.find(url)).items()}
    assert found == converted(small, tmp_path / "new", tp=2)
    assert ray_reshard.verify(url)


def refuse(*arguments):
    raise PermissionError


def test_a_run_that_had_to_plan_again_is_recognised(tmp_path, out, monkeypatch, caplog):
    monkeypatch.setattr("ray_reshard.containers.dcp.reader.MAX_CHUNKS_CHECKED_AHEAD", 1)
    weight = np.arange(48, dtype=np.float32).reshape(8, 6)
    chunks = [((0, 0), np.asfortranarray(weight[:4])), ((4, 0), weight[4:])]
    source = save_dcp(tmp_path / "dcp", {"w": (weight.shape, chunks)})
    ray_reshard.convert(source, out)
    assert "Planning again" in caplog.text
    assert ray_reshard.convert(source, out).already_done
    assert_same_bits(load_whole(out), {"w": weight})

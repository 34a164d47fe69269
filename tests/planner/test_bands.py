"""Sources of many ranks: tasks that take a band of them, and tiny pieces that are handed on."""

import pickle
import threading
import uuid
from dataclasses import replace

import numpy as np
import pytest

import ray_reshard
from benchmarks.planning import write_llama_405b
from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.core.errors import StorageError
from ray_reshard.planner import bands, pacing, parts
from ray_reshard.planner.tasks import Pace
from ray_reshard.runtime.executor import ThreadExecutor
from tests.support.llama import files_of, save_llama
from tests.support.places import converted
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file

MIB = 1 << 20


def test_layers_of_the_405b_job_keep_to_their_share_of_a_million_requests(tmp_path):
    source = write_llama_405b(tmp_path, 1024, layers=2)
    cluster = {"nodes": 64, "bandwidth": "25Gbit/s", "memory": "2GiB"}
    plan = ray_reshard.plan(source, "s3://bucket/out", tp=8, **cluster)
    share = plan.bytes_to_write / (3.69 * 2**40)
    assert plan.read_requests + plan.write_requests < 1_000_000 * share
    assert plan.bytes_to_read < 1.1 * plan.bytes_to_write
    assert plan.buffer_bytes <= 2 << 30
    assert plan.estimate.store_seconds == pytest.approx(plan.write_requests / 3500, abs=0.1)
    assert plan.estimate.request_dollars == pytest.approx(plan.write_requests * 5e-6)
    assert plan.estimate.bottleneck == "requests"


@pytest.fixture
def in_bands(monkeypatch):
    """At a scale where a part is 3 kB. Calling it turns bands on, and lists what is handed on."""
    handed_on, hand_on = [], bands.SmallPieces.hand_on

    def pace(planner, buffers):
        buffers = replace(buffers, step=15_000, long_gap=2048)
        return Pace(buffers, buffers.step, concurrency=1, bands=2)

    def watched(self, copies):
        result = hand_on(self, copies)
        handed_on.append(any(result[2]))
        return result

    monkeypatch.setattr(parts, "part_size", lambda size: 3001)
    monkeypatch.setattr(bands, "_LARGEST_SMALL_PIECE", 16)
    monkeypatch.setattr(bands.SmallPieces, "hand_on", watched)
    monkeypatch.setattr(dcp_reader, "MAX_CHUNKS_CHECKED_AHEAD", 0)
    return lambda: monkeypatch.setattr(pacing, "in_bands", pace) or handed_on


def stored_in_ranks(tmp_path, to):
    tensors, source = save_llama(tmp_path / "model"), f"memory://{uuid.uuid4()}"
    ray_reshard.convert(tmp_path / "model", source, to=to, fsdp=32)
    return tensors, source


@pytest.mark.parametrize(
    ("stored", "options"),
    [("ranks", {"tp": 2}), ("ranks", {"to": "hf", "dtype": "fp32"}), ("dcp", {"tp": 2, "pp": 2})],
)
def test_bands_write_what_plain_tasks_do(tmp_path, in_bands, stored, options):
    tensors, source = stored_in_ranks(tmp_path, stored)
    expected = converted(source, tmp_path / "plain", **options)
    handed_on = in_bands()
    planned = ray_reshard.plan(source, tmp_path / "bands", **options)
    report = ray_reshard.convert(source, tmp_path / "bands", **options)
    assert files_of(tmp_path / "bands") == expected
    assert (report.tasks, report.read_requests) == (planned.tasks, planned.read_requests)
    assert any(handed_on)
    assert_same_bits(ray_reshard.load(source), tensors)


def test_bands_are_chosen_where_they_pay_and_work_across_processes(tmp_path, monkeypatch):
    def pickled(self, jobs, concurrency):
        return (pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(job))())) for job in jobs)

    tensors = {f"w{n:02}": random_bits((64, 1024 if n % 8 else 1), seed=n) for n in range(48)}
    source = f"memory://{uuid.uuid4()}"
    ray_reshard.convert(save_file(tmp_path / "model.safetensors", tensors), source, fsdp=64)
    monkeypatch.setattr(parts, "part_size", lambda size: 8192)
    monkeypatch.setattr(bands, "_LARGEST_SMALL_PIECE", 16)
    monkeypatch.setattr(ThreadExecutor, "run", pickled)
    report = ray_reshard.convert(source, tmp_path / "out", memory="1MiB")
    assert_same_bits(load_whole(tmp_path / "out"), tensors)
    monkeypatch.setattr(pacing, "in_bands", lambda planner, buffers: None)
    assert report.read_requests < 0.7 * ray_reshard.plan(source, memory="1MiB").read_requests


def test_a_run_that_resumes_in_the_second_round_reads_the_small_pieces(
    tmp_path, in_bands, monkeypatch
):
    def fail(self, copies):
        raise StorageError("The second round fails.")

    (tensors, source), handed_on = stored_in_ranks(tmp_path, "ranks"), in_bands()
    with monkeypatch.context() as failing:
        failing.setattr(bands.SmallPieces, "hand_on", fail)
        with pytest.raises(StorageError, match="second round"):
            ray_reshard.convert(source, tmp_path / "out")
    report = ray_reshard.convert(source, tmp_path / "out")
    assert report.bytes_written < sum(tensor.nbytes for tensor in tensors.values())
    assert handed_on
    assert_same_bits(load_whole(tmp_path / "out"), tensors)


def test_small_reads_are_many_at_once(tmp_path, s3, proxy):
    weight = np.arange(64 * 4096, dtype=np.int32).reshape(64, -1)
    source = save_file(tmp_path / "model.safetensors", {"w": weight})
    ray_reshard.convert(source, s3.url("ranks"), fsdp=64)
    s3.fs.rm(s3.url("ranks/.ray-reshard/checksums.parquet"))  # Or samples would be read first.
    together = threading.Barrier(64, timeout=60)

    def hold(request):
        if request.is_read and not request.range.startswith("bytes=0-"):
            together.wait()

    proxy.fault = hold
    ray_reshard.convert(s3.url("ranks"), tmp_path / "out", retry_for=100)
    assert_same_bits(load_whole(tmp_path / "out"), {"w": weight})

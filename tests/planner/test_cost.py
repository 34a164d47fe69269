"""What plans read, hold and send, counted from sparse files."""

import pickle
from dataclasses import replace

import pytest

import ray_reshard
from benchmarks import memory
from benchmarks.models import write_safetensors
from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out
from ray_reshard.planner import parts
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.costs import planned_traffic, traffic_of
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.parts import part_size
from ray_reshard.planner.tasks import Pace, Planner

MIB = 1 << 20


def columns_over(ranks):
    return {"mesh": {"tp": ranks}, "rules": [{"match": "*", "shard": [None, "tp"]}]}


def sparse(folder, count):
    tensors = {f"w{number:04}": ("BF16", (4096, 8192)) for number in range(count)}
    write_safetensors(folder / "model.safetensors", tensors, sparse=True)
    return folder


@pytest.mark.parametrize("size", [0, 1, 80_000 * MIB, 80_000 * MIB + 1, 3 << 40])
def test_parts_are_whole_mib_and_few_enough_for_s3(size):
    part = part_size(size)
    assert part % MIB == 0
    assert 5 * MIB <= part <= 5 << 30
    assert part * 10_000 >= size


def test_reading_again_shows_only_when_a_wave_does_not_fit(tmp_path):
    source, layout = sparse(tmp_path, 16), columns_over(8)
    roomy = ray_reshard.plan(source, "s3://bucket/out", layout=layout, memory="512MiB")
    tight = ray_reshard.plan(source, "s3://bucket/out", layout=layout, memory="24MiB")
    assert roomy.bytes_to_read < 1.001 * roomy.bytes_to_write
    assert tight.bytes_to_read > 2 * tight.bytes_to_write
    assert roomy.buffer_bytes <= 512 * MIB
    assert tight.buffer_bytes <= 24 * MIB


def test_a_tasks_payload_does_not_grow_with_the_checkpoint(tmp_path):
    def payload(count):
        conversion = lay_out(sparse(tmp_path / str(count), count), Options(layout=columns_over(4)))
        planner = Planner(conversion.images, conversion.source.sources)
        pace = choose_pace(planner, 256 * MIB, 1, remote_target=True)
        tasks = planner.tasks(planner.divide(pace)[5:], pace.buffers)
        return len(pickle.dumps(next(tasks)))

    assert payload(1000) < 2 * payload(10)


def test_the_estimate_shares_the_bytes_between_the_links(tmp_path):
    source = sparse(tmp_path, 1000)
    plan = ray_reshard.plan(source, layout=columns_over(4), nodes=4, bandwidth="800Mbit/s")
    assert (plan.estimate.bandwidth, plan.estimate.bottleneck) == (100_000_000, "network")
    assert plan.estimate.seconds == pytest.approx(2 * 1000 * 64 * MIB / 4e8, rel=0.01)


def test_measured_memory_stays_within_the_projection(tmp_path):
    peaks = dict(memory.cases(tmp_path, 8192, "8MiB", ["dcp", "mindspore"]))
    assert len(peaks) == 7
    for case, (projected, measured) in peaks.items():
        compiler = 128 * MIB * case.startswith("cast")
        assert measured <= projected < 160 * MIB + compiler, case


def test_the_projection_holds_for_many_tiny_pieces(tmp_path):
    """Rows on 128 ranks become columns on as many: 400,000 copies of four bytes."""
    whole, rows, columns = tmp_path / "w.safetensors", tmp_path / "rows", tmp_path / "columns.yaml"
    write_safetensors(whole, {f"w{n}": ("F32", (128, 128)) for n in range(24)})
    ray_reshard.convert(whole, rows, fsdp=128)
    columns.write_text("{mesh: {tp: 128}, rules: [{match: '*', shard: [null, tp]}]}")
    projected, measured = memory.within_projection(rows, tmp_path / "out", "--layout", columns)
    assert measured <= projected < 4 * measured


@pytest.mark.parametrize("shard", [[None, None, "tp"], [None, "tp", None], ["tp", None, None]])
@pytest.mark.parametrize("stored", [[None, None, "tp"], ["tp", None, None]])
def test_counting_without_tasks_agrees_with_the_tasks(tmp_path, monkeypatch, stored, shard):
    def layout(ranks, cut):
        return {"mesh": {"tp": ranks}, "rules": [{"match": "*", "shard": cut}]}

    tensors = {f"w{number}": ("F32", (12, 24, 60 * number)) for number in range(1, 9)}
    write_safetensors(tmp_path / "whole/model.safetensors", tensors, sparse=True)
    ray_reshard.convert(tmp_path / "whole", tmp_path / "dcp", to="dcp", layout=layout(3, stored))
    monkeypatch.setattr(dcp_reader, "MAX_CHUNKS_CHECKED_AHEAD", 0)
    monkeypatch.setattr(parts, "part_size", lambda size: 20_001)
    conversion = lay_out(tmp_path / "dcp", Options(layout=layout(4, shard)))
    planner = Planner(conversion.images, conversion.source.sources, conversion.source.predictions)
    local = Buffers(1 << 30, 1 << 30, lanes=1, remote_source=False, whole_parts=False)
    runs = planner.divide(Pace(replace(local, step=0), task_bytes=160_008, concurrency=2))
    in_one_step = planner.tasks(runs, replace(local, whole_parts=True))
    assert len(runs) > 12
    assert planned_traffic(planner, runs, local) == traffic_of(in_one_step)

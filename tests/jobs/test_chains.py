"""Jobs that keep each step as a delta on the one before."""

import shutil
from pathlib import Path

import pytest

import ray_reshard
from ray_reshard import ReshardError, run
from tests.support.deltas import flip, save, save_run, size_of, stepped
from tests.support.jobs import statuses, write_job
from tests.support.llama import files_of
from tests.support.tensors import assert_same_bits


def chain_job(folder, path="out/{step}", whole_every=3, **keys):
    target = {"path": path, "to": "delta", "whole_every": whole_every}
    return write_job(folder, targets=[target], **{"select": "all"} | keys)


def bases_of(url):
    return [int(Path(base).name) for base in ray_reshard.inspect(url).bases]


def assert_holds(out, steps):
    for number, tensors in enumerate(steps):
        assert_same_bits(ray_reshard.load(f"{out}/{number}"), tensors)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_every_third_step_is_whole_and_none_needs_the_run(tmp_path, s3, place):
    steps, out = (
        save_run(tmp_path / "runs", 4),
        s3.url("out") if place == "bucket" else tmp_path / "out",
    )
    job = chain_job(tmp_path, f"{out}/{{step}}")
    assert (run(job).converted, run(job).skipped) == (5, 5)
    assert [bases_of(f"{out}/{n}") for n in range(5)] == [[], [0], [1, 0], [], [3]]
    shutil.rmtree(tmp_path / "runs")
    assert_holds(out, steps)


def test_latest_builds_on_the_last_step_that_was_kept(tmp_path):
    steps, job = save_run(tmp_path / "all", 3), chain_job(tmp_path, select="latest")
    for number in (0, 2, 3):
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        save(tmp_path / f"runs/step_{number}", steps[number])
        assert statuses(run(job)) == [(number, "converted")]
    assert bases_of(tmp_path / "out/3") == [2, 0]
    assert size_of(tmp_path / "out/3") < size_of(tmp_path / "out/0") / 10
    assert_same_bits(ray_reshard.load(tmp_path / "out/3"), steps[3])


def test_a_step_that_comes_late_changes_no_other(tmp_path):
    steps, job = save_run(tmp_path / "runs", 2), chain_job(tmp_path, overwrite=True)
    shutil.rmtree(tmp_path / "runs/step_1")
    run(job)
    save(tmp_path / "runs/step_1", steps[1])
    assert statuses(run(job)) == [(0, "skipped"), (1, "converted"), (2, "skipped")]
    assert_holds(tmp_path / "out", steps)


@pytest.mark.parametrize("changed", range(4))
def test_overwrite_replaces_only_a_step_that_none_builds_on(tmp_path, changed):
    steps, job = save_run(tmp_path / "runs", 3), chain_job(tmp_path, overwrite=True)
    run(job)
    save(tmp_path / f"runs/step_{changed}", again := stepped(steps[changed], 9))
    (outcome,) = [each for each in run(job).outcomes if each.status != "skipped"]
    if changed < 2:
        assert outcome.status == "failed"
        assert f"out/{changed + 1} builds on" in outcome.reason
    else:
        steps[changed] = again
    assert_holds(tmp_path / "out", steps)


def test_overwrite_with_other_options_breaks_no_chain(tmp_path):
    steps = save_run(tmp_path / "runs", 2)
    run(chain_job(tmp_path))
    report = run(chain_job(tmp_path, overwrite=True, dtype="fp32"))
    assert statuses(report) == [(0, "failed"), (1, "failed"), (2, "converted")]
    assert_holds(tmp_path / "out", [*steps[:2], {n: a.astype("f4") for n, a in steps[2].items()}])


def test_a_folder_that_follows_latest_is_kept_while_another_target_builds_on_it(tmp_path):
    steps = save_run(tmp_path / "all", 1)
    targets = [
        {"path": "serve/current", "overwrite": True},
        {"path": "far/away/{step}", "to": "delta", "base": "serve/current"},
    ]
    job = write_job(tmp_path, targets=targets)
    for number in (0, 1):
        save(tmp_path / f"runs/step_{number}", steps[number])
        report = run(job)
    assert statuses(report) == [(1, "failed"), (1, "converted")]
    assert_holds(tmp_path / "far/away", steps)


@pytest.mark.parametrize("fault", ["lost", "damaged", "other model"])
def test_a_step_is_whole_if_the_chain_is_of_no_use(tmp_path, caplog, fault):
    steps, job = save_run(tmp_path / "runs", 1), chain_job(tmp_path)
    run(job)
    shutil.rmtree(tmp_path / "runs")
    new = {"w": steps[1]["lm_head.weight"]} if fault == "other model" else stepped(steps[1], 9)
    if fault == "lost":
        shutil.rmtree(tmp_path / "out/0")
    elif fault == "damaged":
        flip(tmp_path / "out/0/changes-00000.delta", 5000)
    save(tmp_path / "runs/step_2", new, None)
    assert statuses(run(job)) == [(2, "converted")]
    assert "out/2 whole" in caplog.text
    assert bases_of(tmp_path / "out/2") == []
    assert_same_bits(ray_reshard.load(tmp_path / "out/2"), new)


def test_a_damaged_step_is_not_taken_for_a_damaged_chain(tmp_path):
    save_run(tmp_path / "all", 1)
    for number in (0, 1):
        ray_reshard.convert(tmp_path / f"all/step_{number}", tmp_path / f"runs/step_{number}")
    flip(tmp_path / "runs/step_1/model.safetensors", -1)
    assert statuses(run(chain_job(tmp_path))) == [(0, "converted"), (1, "failed")]
    assert not files_of(tmp_path / "out/1")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"path": "out/{step}", "whole_every": 3}, "only for 'to: delta'"),
        ({"path": "out/{step}", "to": "delta", "whole_every": 0}, "whole_every"),
        ({"path": "out", "to": "delta"}, "needs a base"),
        ({"path": "out/{step}", "to": "vllm-patch"}, "needs a base"),
    ],
)
def test_mistakes_in_the_file(tmp_path, target, message):
    with pytest.raises(ReshardError, match=message):
        run(write_job(tmp_path, targets=[target]))

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import UsageError
from ray_reshard.jobs.job import read_job
from ray_reshard.jobs.run import Runner, run
from ray_reshard.target.conversion import run_conversion
from tests.support.jobs import save_steps, save_trained_llama, statuses, weights_at, write_job
from tests.support.llama import files_of
from tests.support.outcomes import layout_file
from tests.support.places import WHOLE_WRITERS
from tests.support.tensors import assert_same_bits, load_whole, save_file

# These write the files of `safetensors` and of `dcp`.
SAME_FILES = ("hf", "peft", "torchtitan")
# A whole save may lack these: --config names the one, and the files' own names replace the other.
KEPT_APART = ("run_config.yaml", "config.json", "model.safetensors.index.json")


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("select", "expected"),
    [("latest", [1000]), ("all", [0, 9, 20, 100, 1000]), ({"every": 50}, [0, 100, 1000])],
)
def test_steps_are_selected_as_numbers(tmp_path, select, expected):
    save_steps(tmp_path, 0, 9, 20, 100, 1000)
    for other in ("step_2000.tmp", "step_", "step_final", "old_step_3000"):
        save_file(tmp_path / "runs" / other / "model.safetensors", weights_at(1))
    report = run(write_job(tmp_path, select=select))
    assert statuses(report) == [(step, "converted") for step in expected]
    assert sorted(int(folder.name) for folder in (tmp_path / "out").iterdir()) == expected
    for step in expected:
        assert_same_bits(load_whole(tmp_path / f"out/{step}"), weights_at(step))


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("r/iter_{step}", "r/iter_0070/model.safetensors"),
        ("r/{step}/actor", "r/0070/actor/model.safetensors"),
        ("r/a+b.{step}.safetensors", "r/a+b.0070.safetensors"),
        ("r/{step}-{step}0/w{step}.safetensors", "r/0070-00700/w0070.safetensors"),
    ],
)
def test_the_step_may_be_anywhere_and_keeps_its_zeros(tmp_path, source, file):
    save_file(tmp_path / file, weights_at(70))
    assert statuses(run(write_job(tmp_path, source=source))) == [(70, "converted")]
    assert_same_bits(load_whole(tmp_path / "out/0070"), weights_at(70))


def test_latest_is_the_highest_finished_step(tmp_path):
    save_steps(tmp_path, 1, 2, 3)
    cut_short(tmp_path / "runs/step_3/model.safetensors")
    (tmp_path / "runs/step_4").mkdir()
    job = write_job(tmp_path)
    assert statuses(run(job)) == [(4, "unfinished"), (3, "unfinished"), (2, "converted")]
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["2"]
    save_steps(tmp_path, 3)
    assert statuses(run(job)) == [(4, "unfinished"), (3, "converted")]
    assert_same_bits(load_whole(tmp_path / "out/3"), weights_at(3))


@pytest.mark.parametrize("to", [name for name in WHOLE_WRITERS if not name.startswith(SAME_FILES)])
def test_a_save_in_progress_is_unfinished_in_every_format(tmp_path, to):
    save_trained_llama(tmp_path / "llama")
    cut = {"tp": 2} if WHOLE_WRITERS[to].sharded else {"max_shard_size": 40_000}
    ray_reshard.convert(tmp_path / "llama", tmp_path / "whole", to=to, **cut)
    shutil.copytree(
        tmp_path / "whole", step := tmp_path / "runs/step_1", ignore=lambda *_: [".ray-reshard"]
    )
    if to == "megatron":
        # The files around the iteration's folder are not part of its save.
        step = step.rename(tmp_path / "outer").joinpath("release").rename(step)
    if to == "deepspeed":
        # Nor is its tracker. Stage 3 and the others each read one of two equal files.
        step = step.rename(tmp_path / "outer").joinpath("global_step0").rename(step)
        (step / "zero_pp_rank_0_mp_rank_00_model_states.pt").unlink()
    if to == "orbax":
        # A tree is whole without them, as in the items of a step that Orbax itself saves.
        for name in ("_CHECKPOINT_METADATA", "commit_success.txt"):
            (step / name).unlink()
    job, wrong = write_job(tmp_path), {}
    for name, data in files_of(step).items():
        for length in (None, 0, len(data) // 2):
            if length is None:
                (step / name).unlink()
            else:
                (step / name).write_bytes(data[:length])
            (outcome,) = run(job).outcomes
            if outcome.status != "unfinished" and (length is not None or name not in KEPT_APART):
                wrong[name, length] = outcome.reason or outcome.status
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
        (step / name).write_bytes(data)
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert statuses(run(job)) == [(1, "converted")]


def test_a_trainers_state_without_its_model_is_unfinished(tmp_path):
    """Other ranks save their random state while rank 0 is still gathering the weights."""
    save_steps(tmp_path, 1)
    ray_reshard.convert(tmp_path / "runs/step_1", tmp_path / "saved", to="torch")
    (step := tmp_path / "runs/step_2").mkdir()
    shutil.copy(tmp_path / "saved/pytorch_model.bin", step / "rng_state_1.pth")
    assert statuses(run(write_job(tmp_path))) == [(2, "unfinished"), (1, "converted")]


def test_a_whole_step_that_cannot_be_converted_fails_alone(tmp_path):
    save_steps(tmp_path, 1, 3)
    save_file(tmp_path / "runs/step_2/model.safetensors", {"w": np.zeros((7, 6), np.float32)})
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "w", "shard": ["tp", None]}]}
    targets = [{"path": "cut/{step}", "layout": layout}, {"path": "out/{step}"}]
    report = run(write_job(tmp_path, select="all", targets=targets))
    (failure,) = (outcome for outcome in report.outcomes if outcome.status != "converted")
    assert (report.converted, report.failed, failure.target) == (5, 1, f"{tmp_path}/cut/2")
    assert "'w'" in failure.reason


def test_latest_does_not_hide_a_failure_behind_an_older_step(tmp_path):
    save_steps(tmp_path, 1)
    save_file(tmp_path / "runs/step_2/model.safetensors", {"w": np.float32([np.nan])})
    assert statuses(run(write_job(tmp_path, check_finite=True))) == [(2, "failed")]


def test_a_converted_step_is_skipped_without_its_source(tmp_path):
    save_steps(tmp_path, 1, 2)
    job = write_job(tmp_path, select="all")
    run(job)
    before = files_of(tmp_path / "out")
    (tmp_path / "runs/step_1/model.safetensors").unlink()
    assert statuses(run(job)) == [(1, "skipped"), (2, "skipped")]
    assert files_of(tmp_path / "out") == before


@pytest.mark.parametrize("change", [{"to": "dcp"}, {"fsdp": 3}, {"dtype": "fp64"}])
def test_a_result_of_other_options_is_no_reason_to_skip(tmp_path, change):
    save_steps(tmp_path, 1)
    run(write_job(tmp_path, fsdp=2))
    options = {"fsdp": 2} | change
    (outcome,) = run(write_job(tmp_path, **options)).outcomes
    assert (outcome.status, "other options" in outcome.reason) == ("failed", True)
    assert statuses(run(write_job(tmp_path, **options, overwrite=True))) == [(1, "converted")]
    (tmp_path / "runs/step_1/model.safetensors").unlink()
    assert statuses(run(write_job(tmp_path, **options, memory="1GiB"))) == [(1, "skipped")]


def test_other_options_with_the_same_result_are_skipped(tmp_path):
    save_steps(tmp_path, 1)
    run(write_job(tmp_path))
    assert statuses(run(write_job(tmp_path, to="safetensors"))) == [(1, "skipped")]


@pytest.mark.parametrize(
    "mistake", [{"dtype": "bf17"}, {"model": "bf17"}, {"transforms": [{"op": "bf17"}]}]
)
def test_a_mistake_is_found_before_the_first_step_is_saved(tmp_path, mistake):
    with pytest.raises(UsageError, match="bf17"):
        run(write_job(tmp_path, **mistake))


def test_a_target_that_has_lost_a_file_is_not_skipped(tmp_path):
    save_steps(tmp_path, 1)
    run(job := write_job(tmp_path, fsdp=2))
    (tmp_path / "out/1/rank-00001.safetensors").unlink()
    (outcome,) = run(job).outcomes
    assert (outcome.status, "rank-00001" in outcome.reason) == ("failed", True)


def test_one_folder_follows_the_latest_step_with_overwrite(tmp_path):
    job = write_job(tmp_path, targets=[{"path": "serve", "overwrite": True}])
    for step in (1, 2):
        save_steps(tmp_path, step)
        assert statuses(run(job)) == [(step, "converted")]
        assert statuses(run(job)) == [(step, "skipped")]
        assert_same_bits(load_whole(tmp_path / "serve"), weights_at(step))
    save_steps(tmp_path, 3)
    assert statuses(run(write_job(tmp_path, targets=[{"path": "serve"}]))) == [(3, "failed")]


def test_a_source_without_steps_must_exist(tmp_path):
    job = write_job(tmp_path, source="runs/step_1", targets=[{"path": "out"}])
    assert statuses(run(job)) == [(None, "failed")]
    save_steps(tmp_path, 1)
    assert statuses(run(job)) == [(None, "converted")]
    assert statuses(run(job)) == [(None, "skipped")]


@pytest.mark.parametrize("fault", ["short", "gone", "short, and no step in the receipt"])
def test_an_export_is_never_replaced_by_an_earlier_step(tmp_path, fault):
    save_steps(tmp_path, 1, 2)
    job = write_job(tmp_path, targets=[{"path": "serve", "overwrite": True}])
    run(job)
    if "receipt" in fault:
        receipt = json.loads((file := tmp_path / "serve/.ray-reshard/receipt.json").read_text())
        file.write_text(json.dumps(receipt | {"job": None}))
    before = files_of(tmp_path / "serve")
    if fault == "gone":
        shutil.rmtree(tmp_path / "runs/step_2")
    else:
        cut_short(tmp_path / "runs/step_2/model.safetensors")
    assert statuses(run(job))[-1] == (1, "skipped")
    assert files_of(tmp_path / "serve") == before
    save_steps(tmp_path, 3)
    assert statuses(run(job)) == [(3, "converted")]


def test_an_export_of_a_whole_run_does_not_go_back_either(tmp_path):
    save_steps(tmp_path, 1, 2)
    run(job := write_job(tmp_path, source="runs", targets=[{"path": "serve", "overwrite": True}]))
    cut_short(tmp_path / "runs/step_2/model.safetensors")
    assert statuses(run(job)) == [(None, "skipped")]
    assert_same_bits(load_whole(tmp_path / "serve"), weights_at(2))
    save_steps(tmp_path, 3)
    assert statuses(run(job)) == [(None, "converted")]


def test_the_steps_of_another_run_are_not_earlier(tmp_path):
    targets = [{"path": "serve", "overwrite": True}]
    save_steps(tmp_path, 9)
    run(write_job(tmp_path, targets=targets))
    save_steps(tmp_path / "new", 1)
    job = write_job(tmp_path, source="new/runs/step_{step}", targets=targets)
    assert statuses(run(job)) == [(1, "converted")]


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("runs/step_{step}", "runs/step_1/model.safetensors"),
        ("runs/step_{step}", "runs/step_1/actor/model.safetensors"),
        ("runs/model_{step}.safetensors", "runs/model_1.safetensors"),
    ],
)
def test_a_step_that_is_saved_anew_is_noticed(tmp_path, source, file):
    save_file(tmp_path / file, weights_at(1))
    run(job := write_job(tmp_path, source=source))
    save_file(tmp_path / file, weights_at(1))
    assert statuses(run(job)) == [(1, "skipped")]
    save_file(tmp_path / file, weights_at(2))
    (outcome,) = run(job).outcomes
    assert (outcome.status, "overwrite" in outcome.reason) == ("failed", True)
    assert statuses(run(write_job(tmp_path, source=source, overwrite=True))) == [(1, "converted")]
    assert_same_bits(load_whole(tmp_path / "out/1"), weights_at(2))


@pytest.mark.parametrize("path", ["out/{step}", "out"])
def test_a_late_tokenizer_and_an_edited_layout_are_noticed(tmp_path, path):
    save_steps(tmp_path, 1)
    layout_file(tmp_path, {"tp": 2}, {"match": "w", "shard": ["tp", None]})
    run(job := write_job(tmp_path, layout="layout.yaml", targets=[{"path": path}]))
    (late := tmp_path / "runs/step_1/tokenizer.model").write_text("late")
    assert "'tokenizer.model'" in run(job).outcomes[0].reason
    late.unlink()
    assert statuses(run(job)) == [(1, "skipped")]
    layout_file(tmp_path, {"tp": 2}, {"match": "w", "shard": [None, "tp"]})
    assert statuses(run(job)) == [(1, "failed")]


def test_the_listing_of_a_bucket_tells_without_a_read(tmp_path, s3, proxy):
    save_steps(tmp_path, 1, 2)
    s3.upload(tmp_path / "runs/step_1", "step_1")
    run(job := write_job(tmp_path, source=s3.url("step_{step}")))
    proxy.requests.clear()
    assert statuses(run(job)) == [(1, "skipped")]
    assert proxy.requests
    assert not [request for request in proxy.requests if "model.safetensors" in request.path]
    s3.upload(tmp_path / "runs/step_2", "step_1")
    assert statuses(run(job)) == [(1, "failed")]


@pytest.mark.parametrize("path", ["out/{step}", "out"])
def test_a_large_step_that_was_only_touched_is_read_again_once(tmp_path, monkeypatch, caplog, path):
    monkeypatch.setattr("ray_reshard.target.earlier_runs._WORTH_RENEWING", 1)
    caplog.set_level("INFO")
    save_steps(tmp_path, 1)
    run(job := write_job(tmp_path, targets=[{"path": path}]))
    save_steps(tmp_path, 1)
    for _ in range(2):
        monkeypatch.setattr("ray_reshard.target.earlier_runs._CONFIRMED", set())  # A new process.
        assert statuses(run(job)) == [(1, "skipped")]
    assert caplog.text.count("Reading the source") == 1


def test_a_watcher_tries_a_refused_step_again_only_when_it_has_changed(tmp_path, monkeypatch):
    save_steps(tmp_path, 1)
    job, attempts = write_job(tmp_path, targets=[{"path": "out/{step}", "tp": 2}]), []

    def counting(*arguments, **options):
        attempts.append(arguments)
        return run_conversion(*arguments, **options)

    monkeypatch.setattr("ray_reshard.jobs.run.run_conversion", counting)
    with ExitStack() as stack:
        runner = Runner(read_job(job), stack)
        for _ in range(3):
            runner.make_pass()
            assert statuses(runner.report()) == [(1, "failed")]
        assert len(attempts) == 1
        save_trained_llama(tmp_path / "runs/step_1")
        runner.make_pass()
        assert statuses(runner.report()) == [(1, "converted")]

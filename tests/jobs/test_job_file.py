import codecs

import numpy as np
import pytest

from ray_reshard import ReshardError
from ray_reshard.jobs.job import read_job
from ray_reshard.jobs.run import run
from tests.support.jobs import save_steps, save_trained_llama, statuses, weights_at, write_job
from tests.support.tensors import assert_same_bits, load_ranks, load_whole


def test_a_target_overrides_the_options_of_the_job(tmp_path):
    save_steps(tmp_path, 1)
    targets = [{"path": "a"}, {"path": "b", "fsdp": 4}, {"path": "c", "fsdp": None}]
    run(write_job(tmp_path, fsdp=2, targets=targets))
    whole = weights_at(1)
    for folder, count in (("a", 2), ("b", 4)):
        ranks = load_ranks(tmp_path / folder)
        for rank, expected in zip(ranks, np.split(whole["w"], count), strict=True):
            assert_same_bits(rank, {"w": expected})
    assert_same_bits(load_whole(tmp_path / "c"), whole)


def test_relative_paths_start_at_the_job_file(tmp_path, monkeypatch):
    save_trained_llama(tmp_path / "runs/step_3")
    (tmp_path / "runs/step_3/config.json").rename(tmp_path / "config-3.json")
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "mine.yaml").write_text("extends: llama")
    (jobs / "cut.yaml").write_text("{mesh: {dp: 3}, rules: [{match: '*'}]}")
    targets = [
        {"path": "a", "tp": 2, "model": "mine.yaml"},
        {"path": "./b/", "tp": 4, "model": "llama"},
        {"path": "c", "layout": "cut.yaml"},
    ]
    write_job(jobs, source="../runs/step_{step}", config="../config-{step}.json", targets=targets)
    monkeypatch.chdir(tmp_path)
    assert run("jobs/job.yaml").converted == 3
    assert [len(load_ranks(jobs / name)) for name in "abc"] == [2, 4, 3]


def test_a_job_file_may_lie_in_a_bucket(tmp_path, s3):
    save_steps(tmp_path, 7)
    (tmp_path / "jobs").mkdir()
    write_job(tmp_path / "jobs", source="../runs/step_{step}")
    s3.upload(tmp_path, "team")
    assert statuses(run(s3.url("team/jobs/job.yaml"))) == [(7, "converted")]
    assert_same_bits(load_whole(s3.download("team/jobs/out/7", tmp_path / "got")), weights_at(7))


def test_variables_are_text_and_never_yaml(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "a: [b] # $c")
    monkeypatch.setenv("N", "4")
    monkeypatch.setenv("YES", "true")
    target = {"path": "${NAME}/{step}", "fsdp": "${N}", "overwrite": "${YES}", "include": "$${N}"}
    job = read_job(write_job(tmp_path, select={"every": "${N}"}, targets=[target]))
    (target,) = job.targets
    assert target.path == f"{tmp_path}/a: [b] # $c/{{step}}"
    assert (target.options.fsdp, target.options.overwrite, job.select.every) == (4, True, 4)
    assert target.options.include == "${N}"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("all", "All").replace("ranks", "RANKS").encode(),
        lambda text: text.replace("{step}", "{step}/").encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, save):
    save_steps(tmp_path, 1, 2)
    text = "source: runs/step_{step}\nselect: all\ntargets:\n- path: é/{step}\n  to: ranks\n"
    (tmp_path / "job.yaml").write_bytes(save(text))
    assert statuses(run(tmp_path / "job.yaml")) == [(1, "converted"), (2, "converted")]
    assert_same_bits(load_ranks(tmp_path / "é/2")[0], weights_at(2))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"source": "${NO_SUCH}/${EMPTY}/{step}"}, "'NO_SUCH', 'EMPTY'"),
        ({"source": "${HOME:-/}/{step}"}, "no defaults"),
        ({"source": "runs/{step:07d}"}, "the only field"),
        ({"source": "s3://run-{step}/model"}, "bucket"),
        ({"source": "runs/last"}, "source has no {step}"),
        ({"select": "newest"}, "newest"),
        ({"select": {"every": 0}}, "select.every"),
        ({"select": "all", "targets": [{"path": "out"}]}, "one folder"),
        ({"targets": []}, "targets"),
        ({"targets": [{"path": "a", "pt": 2}]}, "`pt`"),
        ({"targets": [{"path": "a"}, {"path": "./a/", "fsdp": 2}]}, "same path"),
        ({"targets": [{"path": "a"}, {"path": "b", "to": "onnx"}]}, "'onnx'"),
        ({"ray": "auto", "targets": [{"path": "a"}, {"path": "b", "ray": "local"}]}, "only one"),
        ({"memory": "lots"}, "not a size"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, monkeypatch, keys, cause):
    monkeypatch.setenv("EMPTY", "")
    save_steps(tmp_path, 1)
    with pytest.raises(ReshardError, match=r"job\.yaml") as refusal:
        run(write_job(tmp_path, **keys))
    assert cause in str(refusal.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "runs"]


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [*a]",
        "k0: &k0 [x]\n" + "".join(f"k{n}: &k{n} [*k{n - 1}, *k{n - 1}]\n" for n in range(1, 60)),
    ],
    ids=["cycle", "doubling"],
)
def test_aliases_cannot_make_an_endless_job(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ReshardError, match="limit"):
        run(tmp_path / "job.yaml")

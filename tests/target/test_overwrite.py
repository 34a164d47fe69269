"""--overwrite removes one checkpoint and nothing else, and says what."""

import json
import shutil

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard import ReshardError
from tests.support.command import run
from tests.support.drivers import Driver, Trap
from tests.support.llama import files_of, save_llama
from tests.support.places import converted, in_format, keys_of, put, ready_for, visible
from tests.support.shared import shared_path
from tests.support.tensors import save_file

ONES = np.ones((2, 2), np.float32)
STEPS = [
    ("megatron", "iter_0001000/__0_0.distcp"),
    ("megatron", "iter_0001000/mp_rank_00/model_optim_rng.pt"),
    ("hf", "checkpoint-500/model.safetensors"),
    ("hf", "global_step7/mp_rank_00_model_states.pt"),
    ("hf", "lightning_logs/version_0/checkpoints/epoch=1-step=9.ckpt"),
    ("hf", "model_step_100.pt"),
    ("dcp", "checkpoints/step-20/.metadata"),
    ("dcp", "30/default/_METADATA"),
    ("mindspore", "rank_0/net-3_100.ckpt"),
    ("paddle", "1.metadata"),
]
USERS_FILES = [
    *("train_config.json", "ds_config.json", "tokenizer_train.py", "vocab.py", "xgb.model"),
    *(
        "tokenizer.json",
        "training_strategy.json",
        "metadata.json",
        "strategy.json",
        "ema/model.safetensors",
        "eval/step_5/loss.txt",
    ),
]


@pytest.fixture
def bare(tmp_path):
    return save_file(tmp_path / "bare.safetensors", {"w": ONES})


def assert_refused(source, out, match, **options):
    before = files_of(out)
    with pytest.raises(ReshardError, match=match) as caught:
        ray_reshard.convert(source, out, **options)
    assert files_of(out) == before
    return str(caught.value)


@pytest.mark.parametrize(("to", "step"), STEPS)
def test_a_training_run_is_refused(small, bare, out, to, step):
    ray_reshard.convert(small, out, **in_format(to))
    put(out, step)
    assert_refused(small, out, "training run", overwrite=True, **in_format(to))
    assert "--overwrite" not in assert_refused(bare, out, "training run")
    shutil.rmtree(out / ".ray-reshard")
    assert_refused(bare, out, "training run", overwrite=True)


@pytest.mark.parametrize("name", ["deepspeed_zero3_3ranks", "any-tag"])
def test_a_trainers_only_step_is_not_replaced(bare, out, name):
    shutil.copytree(shared_path("fixtures/torch/deepspeed_zero3_3ranks/src"), out)
    if name == "any-tag":
        (out / "global_step1").rename(out / name)
        (out / "latest").write_text(name)
    assert_refused(bare, out, "training run", overwrite=True)


def test_a_job_with_overwrite_leaves_a_training_run_alone(tmp_path, small, out):
    job = tmp_path / "job.yaml"
    target = {"path": str(out), "to": "megatron", "overwrite": True}
    job.write_text(yaml.safe_dump({"source": str(small), "targets": [target]}))
    assert ray_reshard.run(job).converted == 1
    put(out, "iter_0001000/__0_0.distcp", "latest_checkpointed_iteration.txt")
    before = files_of(out)
    assert ray_reshard.run(job).failed == 1
    assert files_of(out) == before


def test_a_step_that_is_saved_during_the_run_stops_the_commit(small, bare, out):
    old = converted(small, out, to="megatron")
    driver = Driver(bare, out, Trap("run.json", action="stop"), overwrite=True)
    driver.wait_until_stopped()
    put(out, "iter_0001000/__0_0.distcp")
    driver.go_on()
    assert "training run" in str(driver.result())
    assert old.items() <= files_of(out).items()


@pytest.mark.parametrize("with_receipt", [True, False])
@pytest.mark.parametrize("to", ["hf", "dcp", "mindspore", "megatron"])
def test_files_that_only_look_like_a_models_stay(small, bare, out, to, with_receipt, caplog):
    old = visible(converted(small, out, **in_format(to)))
    if not with_receipt:
        shutil.rmtree(out / ".ray-reshard")
    own = put(out, *USERS_FILES) | ({} if with_receipt else {"config.json": old["config.json"]})
    foreseen = ray_reshard.plan(bare, out, overwrite=True)
    report = ray_reshard.convert(bare, out, overwrite=True)
    assert visible(files_of(out)).keys() == {*own, "model.safetensors"}
    assert own.items() <= files_of(out).items()
    assert {*report.removed} == {*foreseen.removed} == old.keys() - own.keys()
    assert "tokenizer.json" in foreseen.kept
    assert all(repr(name) in caplog.text for name in (*report.removed, *foreseen.kept))


def test_the_commands_say_what_goes_and_what_stays(small, bare, out):
    shutil.copytree(small, out)
    planned = run("plan", bare, out).stdout
    assert "--overwrite removes  'model.safetensors'" in planned
    assert "'config.json'" in planned
    done = run("convert", bare, out, "--to", "dcp", "--overwrite", "--json")
    assert json.loads(done.stdout)["removed"] == ["model.safetensors"]
    assert "keeps 'config.json'" in done.stderr


def test_a_tracker_is_never_left_pointing_at_nothing(small, bare, out):
    ray_reshard.convert(small, out, to="megatron")
    put(out, "latest_train_state.pt")
    assert_refused(bare, out, "'latest_train_state.pt' would be left pointing", overwrite=True)


@pytest.mark.parametrize("options", [{"to": "dcp"}, {"to": "torch"}, {"max_shard_size": "12kB"}])
def test_a_foreign_model_that_would_be_loaded_instead_is_refused(small, out, options):
    ray_reshard.convert(small, out, tp=2)
    save_file(out / "model.safetensors", {"w": ONES})
    assert_refused(small, out, r"'model\.safetensors', which is no part", overwrite=True, **options)
    shutil.rmtree(out / ".ray-reshard")
    assert_refused(small, out, "2 checkpoints", overwrite=True, **options)


def test_litter_does_not_make_a_target_non_empty(small, out):
    litter = put(out, ".DS_Store", "._model.safetensors", "lost+found/#12")
    assert litter.items() <= converted(small, out).items()
    assert len(ray_reshard.inspect(out).tensors) == 21


def test_in_a_bucket(tmp_path, small, bare, s3):
    save_llama(tmp_path / "theirs")
    own = put(tmp_path / "theirs", *USERS_FILES)
    out = s3.upload(tmp_path / "theirs", "out")
    assert ray_reshard.convert(bare, out, to="dcp", overwrite=True).removed == ["model.safetensors"]
    assert own.items() <= keys_of(s3, "out").items()
    s3.fs.pipe_file(f"{out}/step-10/__0_0.distcp", b"trained")
    with pytest.raises(ReshardError, match="training run"):
        ray_reshard.convert(small, out, overwrite=True)


@pytest.mark.parametrize("path", ["checkpoint-500", "global_step_9/actor"])
def test_a_step_itself_is_replaced_only_if_it_is_ours(small, bare, out, path):
    ray_reshard.convert(small, out / path)
    ray_reshard.convert(small, out / path, tp=2, overwrite=True)
    shutil.rmtree(out / path / ".ray-reshard")
    assert_refused(bare, out / path, "is a step of a training run", overwrite=True)


@pytest.mark.parametrize(
    ("path", "around"),
    [
        ("step_900", {"step_800/model.safetensors": ""}),
        ("snap-2000/model", {"snap-1000/model/model.safetensors": ""}),
        ("best", {"latest": "best\n"}),
        ("release", {"latest_checkpointed_iteration.txt": "release"}),
        ("final", {"last_checkpoint": "/mnt/run/final/"}),
        ("7/default", {"7/_CHECKPOINT_METADATA": "{}"}),
        ("ema_7/params", {"ema_7/_CHECKPOINT_METADATA": "{}"}),
    ],
)
def test_a_step_is_known_by_what_lies_around_it(bare, out, path, around):
    save_file(out / path / "model.safetensors", {"w": 2 * ONES})
    for name, text in around.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)
    assert_refused(bare, out / path, "is a step of a training run", overwrite=True)


def test_a_link_to_a_step_is_that_step(bare, out):
    save_file(out / "checkpoint-500/model.safetensors", {"w": 2 * ONES})
    (out / "newest").symlink_to("checkpoint-500")
    assert_refused(bare, out / "newest", "is a step of a training run", overwrite=True)


@pytest.mark.parametrize(
    "names",
    [
        ("model_000650.pt", "model_001300.pt"),
        ("snap-100/model.safetensors", "snap-200/model.safetensors"),
        ("ema_1/_CHECKPOINT_METADATA", "ema_1/default/_METADATA"),
    ],
)
def test_steps_of_any_name_make_a_training_run(bare, out, names):
    put(out, *names)
    assert_refused(bare, out, "is a training run", overwrite=True)


@pytest.mark.parametrize("names", [("v1", "v2"), ("tp8", "tp128"), ("step_900", "logs")])
def test_numbered_neighbours_are_not_always_steps(bare, out, names):
    for name in names:
        save_file(out / name / "model.safetensors", {"w": 2 * ONES})
    assert ray_reshard.convert(bare, out / names[0], overwrite=True).removed


def test_our_results_beside_a_target_do_not_make_it_a_step(bare, out):
    ray_reshard.convert(bare, out / "step_100")
    save_file(out / "step_200/model.safetensors", {"w": 2 * ONES})
    assert ray_reshard.convert(bare, out / "step_200", overwrite=True).removed


def test_of_several_loose_files_none_is_taken_for_the_checkpoint(bare, out):
    save_file(out / "ema.safetensors", {"w": ONES})
    own = put(out, "best.ckpt") | files_of(out)
    assert own.items() <= converted(bare, out, overwrite=True).items()


def test_a_link_that_leads_nowhere_is_not_replaced_unasked(bare, out):
    out.mkdir()
    (out / "model.safetensors").symlink_to("/unmounted/model.safetensors")
    assert_refused(bare, out, "not empty")
    assert (out / "model.safetensors").is_symlink()


def test_stray_files_that_stay_do_not_hide_the_result(small, bare, out):
    ray_reshard.convert(small, out)
    own = put(out, "common.pt", "__7_0.distcp", "model_dist9.pdparams")
    assert own.items() <= converted(bare, out, overwrite=True).items()
    found = ray_reshard.inspect(out)
    assert (list(found.tensors), found.skipped.keys()) == (["w"], own.keys())


@pytest.mark.parametrize("to", ["hf", "dcp", "ranks"])
@pytest.mark.parametrize(
    "name", ["my_embeddings.pt", "adapter_model.safetensors", "best.safetensors"]
)
def test_loose_weights_that_no_loader_would_take_stay(tmp_path, small, bare, out, to, name):
    ray_reshard.convert(bare, tmp_path / "saved", to="torch" if name.endswith("pt") else None)
    out.mkdir()
    shutil.copy(next((tmp_path / "saved").glob("*model*")), out / name)
    own = files_of(out)
    assert ray_reshard.convert(small, out, overwrite=True, **in_format(to)).removed == []
    assert own.items() <= files_of(out).items()
    assert ray_reshard.diff(small, out).equal


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "consolidated.safetensors", "ema.safetensors"]
)
def test_a_file_that_would_change_the_loaded_model_is_refused(small, out, name):
    out.mkdir()
    shutil.copy(
        small / ("config.json" if name.endswith("json") else "model.safetensors"), out / name
    )
    own = files_of(out)
    assert_refused(small, out, f"'{name}', which is no part", to="hf", overwrite=True)
    assert own.items() <= converted(small, out, tp=2, overwrite=True).items()


def test_an_adapter_does_not_replace_its_base(small, out):
    shutil.copytree(small, out)
    base = files_of(out)["model.safetensors"]
    files = converted(ready_for("peft", small), out, to="peft", overwrite=True)
    assert (files["model.safetensors"], "adapter_model.safetensors" in files) == (base, True)


@pytest.mark.parametrize(
    ("stale", "new", "vocabulary", "is_refused"),
    [
        ("special_tokens_map.json", ["tokenizer.json"], 64, True),
        ("tokenizer.json", [], 128, True),
        ("generation_config.json", [], 128, True),
        ("hf_quant_config.json", [], 64, True),
        ("tokenizer.json", [], 64, False),
        ("xgb.model", ["tokenizer.json"], 128, False),
    ],
)
def test_the_files_of_another_model_do_not_stay_beside_the_new_one(
    small, out, stale, new, vocabulary, is_refused
):
    save_llama(out, vocabulary=vocabulary)
    own = put(out, stale)
    for name in new:
        (small / name).write_text("{}")
    if is_refused:
        assert_refused(small, out, f"'{stale}', which is no part", overwrite=True)
    else:
        assert own.items() <= converted(small, out, overwrite=True).items()

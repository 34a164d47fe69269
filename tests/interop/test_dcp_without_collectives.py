"""Real ranks save with `use_collectives=False`, and torch loads what is made of that."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

import ray_reshard
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from tests.support import torch_jobs
from tests.support.torch_ranks import assert_same_tensors, llama, run_ranks

RUNS = ["fsdp", "hsdp", "fsdp_tp", "ddp"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without-collectives")
    run_ranks(4, torch_jobs.save_without_collectives, folder)
    return folder


def loaded(folder, tmp_path):
    dcp_to_torch_save(folder, tmp_path / "loaded.pt")
    return torch.load(tmp_path / "loaded.pt", weights_only=False)


def assert_same_state(actual, expected):
    assert_same_tensors(actual.pop("model"), expected.pop("model"))
    torch.testing.assert_close(
        actual["optim"].pop("state"), expected["optim"].pop("state"), rtol=0, atol=0
    )
    assert actual.pop("empty").shape == expected.pop("empty").shape
    assert actual == expected


@pytest.mark.parametrize("run", RUNS)
def test_it_holds_what_an_ordinary_save_holds(saved, run, tmp_path, caplog):
    ray_reshard.convert(saved / run, tmp_path / "out", to="dcp", fsdp=3)
    assert not caplog.text
    assert_same_state(
        loaded(tmp_path / "out", tmp_path), loaded(saved / f"{run}-together", tmp_path)
    )


def test_from_s3(saved, s3, tmp_path):
    ray_reshard.convert(s3.upload(saved / "hsdp", "src"), tmp_path / "out", to="dcp")
    assert_same_state(loaded(tmp_path / "out", tmp_path), loaded(saved / "hsdp-together", tmp_path))
    with pytest.raises(DamagedCheckpointError, match=r"'w'.*__2_0\.distcp"):
        ray_reshard.convert(s3.upload(saved / "drifted", "drifted"), tmp_path / "drifted")


def test_training_goes_on_with_another_number_of_ranks(saved, tmp_path):
    ray_reshard.convert(saved / "hsdp", tmp_path / "out", to="dcp", fsdp=3)
    run_ranks(3, torch_jobs.resume, tmp_path / "out", tmp_path / "resumed.pt")
    expected = torch.load(saved / "hsdp.pt")[3:]
    assert torch.load(tmp_path / "resumed.pt") == pytest.approx(expected, rel=1e-6)


def test_it_is_published(saved, tmp_path):
    llama().config.save_pretrained(tmp_path / "base")
    ray_reshard.convert(saved / "fsdp_tp", tmp_path / "out", to="hf", config=tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_tensors(model.state_dict(), loaded(saved / "fsdp_tp-together", tmp_path)["model"])


@pytest.mark.parametrize("run", ["fsdp", "hsdp", "fsdp_tp"])
@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("lost", ["__{}.metadata", "__{}_0.distcp", "__{}[._]*"])
def test_a_ranks_missing_file_is_named(saved, run, rank, lost, tmp_path):
    ignore = shutil.ignore_patterns(lost.format(rank))
    source = shutil.copytree(saved / run, tmp_path / "src", ignore=ignore)
    with pytest.raises(IncompleteCheckpointError, match=lost.format(rank).replace("[._]*", ".m")):
        ray_reshard.convert(source, tmp_path / "out", to="dcp")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("case", "cause", "name"),
    [
        ("drifted", r"'w'.*'__0_0\.distcp' than in '__2_0\.distcp'", None),
        ("own-state", "'rng'.*--exclude", "rng"),
        ("own-shape", r"'queue'.*\[1\] by __0\.metadata.*\[2\] by __1.*--exclude", "queue"),
        ("two-steps", r"'trainer\.step'.*different values.*--exclude", "trainer.step"),
    ],
)
def test_ranks_that_disagree_are_refused_with_advice_that_works(saved, case, cause, name, tmp_path):
    with pytest.raises(DamagedCheckpointError, match=cause):
        ray_reshard.convert(saved / case, tmp_path / "out", to="safetensors")
    assert not list(tmp_path.glob("out/*.safetensors"))
    if name:
        ray_reshard.convert(saved / case, tmp_path / "out", to="safetensors", exclude=[name])
        assert list(load_file(tmp_path / "out/model.safetensors")) == ["w"]


def test_a_ranks_own_value_is_named_and_not_taken_for_everyones(saved, tmp_path, caplog):
    ray_reshard.convert(saved / "own-state", tmp_path / "out", to="dcp", exclude=["rng"])
    assert "'loader.seen': it differs from rank to rank" in caplog.text
    assert list(loaded(tmp_path / "out", tmp_path)) == ["w"]


def test_pipeline_stages_are_joined(saved, tmp_path, caplog):
    ray_reshard.convert(saved / "stages", tmp_path / "out", to="dcp")
    assert "lost last pipeline stage" in caplog.text
    state, names = loaded(tmp_path / "out", tmp_path), ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert [state["model"][name].unique().item() for name in names] == [0, 0, 1, 1]
    assert state["optim"]["param_groups"][0]["params"] == names


@pytest.mark.parametrize("case", ["threads", "files"])
def test_a_ranks_files_without_data_are_not_called_unread_weights(saved, case, tmp_path, caplog):
    ray_reshard.convert(saved / case, tmp_path / "out", to="dcp")
    assert not caplog.text


def test_the_metadata_of_an_earlier_save_is_not_trusted(saved, tmp_path):
    source = shutil.copytree(saved / "fsdp", tmp_path / "src")
    shutil.copy(saved / "fsdp-together/.metadata", source)
    with pytest.raises(UnsupportedError, match="metadata of two saves"):
        ray_reshard.convert(source, tmp_path / "out", to="dcp")


def test_overwriting_it_leaves_no_ranks_metadata(saved, tmp_path):
    target = shutil.copytree(saved / "fsdp", tmp_path / "out")
    ray_reshard.convert(saved / "threads", target, to="dcp", overwrite=True)
    assert sorted(path.name for path in target.glob("__*")) == ["__0_0.distcp"]

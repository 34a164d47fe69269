"""From the folder that a user has to the checkpoint that is meant."""

import json
import re
import shutil

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError, ReshardError
from tests.support.llama import save_llama
from tests.support.outcomes import merged, refusal
from tests.support.places import in_format, put
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, random_bits, save_file
from tests.support.torch_files import in_rows, save, save_dcp

A, B, C = (random_bits((4, 3), seed=seed) for seed in range(3))
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9085657\n"


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def save_any(path, tensors):
    if path.name == ".metadata":
        return save_dcp(path.parent, {name: in_rows(array, 2) for name, array in tensors.items()})
    return (save_file if path.suffix == ".safetensors" else save)(path, tensors)


def save_index(path, **file_of):
    path.write_text(json.dumps({"weight_map": file_of}))


@pytest.mark.parametrize("to", ["dcp", "ranks", "vllm", "megatron", "paddle", "mindspore"])
def test_two_checkpoints_are_refused_and_each_can_be_named(tmp_path, src, to):
    save_llama(tmp_path / "llama")
    ray_reshard.convert(tmp_path / "llama", src, **in_format(to))
    tensors = ray_reshard.inspect(src).tensors
    save_file(src / "model.safetensors", {"a": A})
    message = refusal(src, tmp_path)
    assert "2 checkpoints" in message
    *first, second = re.findall(rf"(?:Name|or) ({src}/\S+)", message)
    assert list(ray_reshard.inspect(second).tensors) == ["a"]
    assert bool(first) == (to not in ("vllm", "mindspore"))
    for handle in first:
        found = ray_reshard.inspect(handle)
        assert found.tensors == tensors
        assert "model.safetensors" in found.skipped


def test_a_trainers_layout_says_which_is_meant(tmp_path, src, caplog):
    shutil.copytree(
        shared_path("fixtures/torch/deepspeed_zero3_3ranks/src"), src, dirs_exist_ok=True
    )
    save_file(src / "model.safetensors", {"a": A})
    assert "a" not in ray_reshard.inspect(src).tensors
    assert "Reading the first, where DeepSpeed" in caplog.text
    shutil.rmtree(src / "global_step1")
    assert_same_bits(merged(src, tmp_path), {"a": A})


def test_weights_that_are_not_read_are_named(tmp_path, src, caplog):
    save_file(src / "model.safetensors", {"a": A})
    others = ["pytorch_model.bin", "value_head.safetensors", "q4.gguf", "2_Dense/model.safetensors"]
    put(src, *others, "checkpoint-5/optimizer.pt")
    assert ray_reshard.inspect(src).skipped.keys() == {*others, "checkpoint-5/"}
    assert_same_bits(merged(src, tmp_path), {"a": A})
    assert all(repr(name) in caplog.text for name in others)


@pytest.mark.parametrize(
    "path", ["rank_0/log.txt", "mp_rank_00/log.txt", "latest", "latest_checkpointed_iteration.txt"]
)
def test_a_trace_of_another_format_hides_no_model(tmp_path, src, path):
    save_file(src / "model.safetensors", {"a": A})
    put(src, path)
    assert_same_bits(merged(src, tmp_path), {"a": A})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "config.json"])
def test_a_stand_in_for_a_tokenizer_is_an_error(tmp_path, src, name):
    save_file(src / "model.safetensors", {"a": A})
    (src / name).write_text(LFS)
    assert f"{name} is a Git LFS pointer" in refusal(src, tmp_path)
    (src / name).unlink()
    (src / name).symlink_to("../../blobs/0123")
    assert f"{name} is a link that leads nowhere" in refusal(src, tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}/model.safetensors",
        "step-{}/.metadata",
        "checkpoints/step_{}/model/.metadata",
        "global_step_{}/actor/dist_ckpt/.metadata",
        "iter_{:07}/model/.metadata",
        "epoch_{}/pytorch_model.bin",
        "lightning_logs/version_0/checkpoints/epoch=0-step={}.ckpt",
        "hf_model_0001_{}.pt",
    ],
)
def test_a_runs_root_gives_its_latest_whole_step(tmp_path, src, pattern, caplog):
    for step, weight in ((900, A), (1000, B), (1100, C)):
        save_any(src / pattern.format(step), {"w": weight})
    last = src / pattern.format(1100)
    if last.name == ".metadata":
        last.unlink()
    else:
        last.write_bytes(last.read_bytes()[:-30])
    assert_same_bits(merged(src, tmp_path), {"w": B})
    assert re.search(r"Passed over.*1100(.|\n)*latest whole step, \S*1000", caplog.text)


def test_a_tracker_says_which_steps_are_finished(tmp_path, src):
    save_any(src / "global_step_1/actor/.metadata", {"w": A})
    save_any(src / "global_step_1/critic/.metadata", {"w": C})
    save_any(src / "global_step_2/actor/.metadata", {"w": B})
    (src / "latest_checkpointed_iteration.txt").write_text("1")
    assert_same_bits(merged(src, tmp_path), {"w": A})


@pytest.mark.parametrize(
    "paths",
    [
        ["0/model.pt", "1/model.pt"],
        ["checkpoint_0.pt", "checkpoint_1.pt"],
        ["a-step-1/model.pt", "b-step-2/model.pt"],
        ["version_0/model.pt", "version_1/model.pt"],
        ["critic/model.pt"],
    ],
)
def test_what_may_be_ranks_or_other_runs_is_not_taken_for_steps(tmp_path, src, paths):
    for path in paths:
        save_any(src / path, {"w": A})
    assert str(src) in refusal(src, tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"],
        ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"],
        ["hf_model_0001_2.pt", "hf_model_0002_2.pt"],
        ["weights.0.safetensors", "weights.1.safetensors"],
    ],
)
def test_parts_without_an_index_are_joined(tmp_path, src, names):
    save_any(src / names[0], {"a": A})
    save_any(src / names[1], {"b": B})
    assert_same_bits(merged(src, tmp_path), {"a": A, "b": B})
    save_any(src / names[1], {"a": B})
    assert "'a' is in both" in refusal(src, tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors"],
        ["model-00001-of-00002.safetensors", "model-00002-of-00003.safetensors"],
        ["hf_model_0001_0.pt", "hf_model_0003_0.pt"],
        ["rank-00000.safetensors", "rank-00001.safetensors"],
    ],
)
def test_parts_with_a_gap_are_incomplete(tmp_path, src, names):
    for name, key in zip(names, "ab", strict=True):
        save_any(src / name, {key: A})
    assert names[1] in refusal(src, tmp_path, IncompleteCheckpointError)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00001-of-00001.safetensors", "pytorch_model.bin"]
)
def test_a_stale_index_is_ignored(tmp_path, src, name):
    save_index(src / "model.safetensors.index.json", a="model-00001-of-00004.safetensors")
    save_any(src / "value_head.safetensors", {"v": B})
    assert "00004.safetensors is missing" in refusal(src, tmp_path, IncompleteCheckpointError)
    save_any(src / name, {"a": A})
    assert_same_bits(merged(src, tmp_path), {"a": A})


def test_a_live_index_beside_a_whole_file_is_a_second_checkpoint(tmp_path, src):
    save_index(src / "model.safetensors.index.json", a="part.safetensors")
    save_any(src / "part.safetensors", {"a": A})
    save_any(src / "model.safetensors", {"a": B})
    assert "2 checkpoints" in refusal(src, tmp_path)
    assert_same_bits(merged(src / "model.safetensors.index.json", tmp_path), {"a": A})


def test_lightnings_folder_means_its_last_save(tmp_path, src):
    save(src / "epoch=0-step=5.ckpt", {"state_dict": {"w": A}})
    assert_same_bits(merged(src, tmp_path), {"state_dict.w": A})
    save(src / "last.ckpt", {"state_dict": {"w": np.copy(B)}})
    assert_same_bits(merged(src, tmp_path), {"state_dict.w": B})
    save(src / "last-v1.ckpt", {"state_dict": {"w": np.copy(C)}})
    assert_same_bits(merged(src, tmp_path), {"state_dict.w": C})


@pytest.mark.parametrize(
    "inner", ["model/consolidated", "actor/huggingface", "v0-20250101-120000/checkpoint-5"]
)
def test_a_whole_model_deeper_in_a_run(tmp_path, src, inner):
    save_file(src / inner / "model.safetensors", {"a": A})
    assert_same_bits(merged(src, tmp_path), {"a": A})


def test_an_index_of_the_right_files_with_other_contents(tmp_path, src):
    index, one, two = src / "model.safetensors.index.json", "1.safetensors", "2.safetensors"
    save_file(src / one, {"a": A})
    save_file(src / two, {"b": B})
    for stale in ({"a": two, "b": one}, {"old.a": one, "old.b": two}):
        save_index(index, **stale)
        assert_same_bits(merged(src, tmp_path), {"a": A, "b": B})
    save_index(index, a=one, b=two, lost=two)
    assert "'lost' is not in" in refusal(src, tmp_path)


def test_a_link_to_itself_ends_the_search(tmp_path, src):
    (src / "model").symlink_to(".")
    with pytest.raises(ReshardError, match="no checkpoint"):
        ray_reshard.inspect(src)

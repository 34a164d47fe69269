"""Mistral's and Meta's own files, made with numpy from a Hugging Face model."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError
from tests.support.consolidated import consolidated, in_parts
from tests.support.llama import save_llama
from tests.support.outcomes import merged, refusal
from tests.support.tensors import assert_same_bits, save_file
from tests.support.torch_files import save

PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 8, "n_kv_heads": 4, "vocab_size": -1}


@pytest.fixture
def model(tmp_path):
    return save_llama(tmp_path / "hf")


def save_meta(folder, model, count, embedding_axis=0, **params):
    tensors = consolidated(model, head=4)
    for rank, part in enumerate(in_parts(tensors, count, 4, embedding_axis)):
        save(folder / f"consolidated.{rank:02}.pth", part | {"rope.freqs": np.ones(2, np.float32)})
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    return folder


@pytest.mark.parametrize(("count", "embedding_axis"), [(1, 0), (2, 0), (4, 1), (8, 0)])
def test_metas_ranks_become_the_hugging_face_model(tmp_path, model, count, embedding_axis):
    source = save_meta(tmp_path / "src", model, count, embedding_axis, rope_theta=5e5)
    assert_same_bits(merged(source, tmp_path, to="hf", check_replicas=True), model)
    config = json.loads((tmp_path / "whole/config.json").read_text())
    sizes = ("model_type", "vocab_size", "intermediate_size", "num_key_value_heads", "rope_theta")
    assert [config[key] for key in sizes] == ["llama", 64, 48, 4, 5e5]
    assert not (tmp_path / "whole/params.json").exists()


def test_resharding_keeps_the_names_and_what_they_mean(tmp_path, model):
    ray_reshard.convert(save_meta(tmp_path / "src", model, 2), tmp_path / "ranks", fsdp=3)
    assert "output.weight" in ray_reshard.inspect(tmp_path / "ranks").tensors
    assert_same_bits(merged(tmp_path / "ranks", tmp_path, to="hf"), model)


@pytest.mark.parametrize("lost", [[3], [1], [1, 2, 3]])
def test_a_lost_rank_is_noticed(tmp_path, model, lost):
    source = save_meta(tmp_path / "src", model, 4)
    for rank in lost:
        (source / f"consolidated.{rank:02}.pth").unlink()
    assert "consolidated" in refusal(source, tmp_path, IncompleteCheckpointError)


def test_params_that_are_not_understood_need_a_config(tmp_path, model):
    source = save_meta(tmp_path / "src", model, 1, yarn={"factor": 4})
    assert "'yarn'" in refusal(source, tmp_path, to="hf")
    assert_same_bits(merged(source, tmp_path, to="hf", config=tmp_path / "hf"), model)


@pytest.mark.parametrize(
    ("params", "theta"),
    [({}, 1e4), ({"hidden_dim": 48}, 1e6), ({"hidden_dim": 48, "sliding_window": 4096}, 1e4)],
    ids=["Llama 2", "Mistral", "Mistral with a window"],
)
def test_an_unstated_rope_theta_is_that_of_the_makers_code(tmp_path, model, params, theta):
    if params:
        params = params | {"hidden_dim": len(model["model.layers.0.mlp.up_proj.weight"])}
    ray_reshard.convert(save_meta(tmp_path / "src", model, 1, **params), tmp_path / "out", to="hf")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == theta


def test_a_config_that_contradicts_params_is_refused(tmp_path, model):
    source = save_meta(tmp_path / "src", model, 1, rope_theta=5e5)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    for change in ({"rope_theta": 1e4}, {"num_attention_heads": 4, "num_key_value_heads": 2}):
        (source / "config.json").write_text(json.dumps(config | change))
        assert f"has {next(iter(change))}=" in refusal(source, tmp_path, to="hf")


def test_a_repository_with_both_forms_gives_hugging_faces(tmp_path, model, caplog):
    save_file(tmp_path / "hf/consolidated.safetensors", consolidated(model, head=4))
    (tmp_path / "hf/params.json").write_text(json.dumps(PARAMS))
    assert_same_bits(merged(tmp_path / "hf", tmp_path), model)
    assert "'consolidated.safetensors'" in caplog.text
    assert_same_bits(merged(tmp_path / "hf/consolidated.safetensors", tmp_path, to="hf"), model)

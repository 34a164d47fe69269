"""Sources that look sound, but lack something or could be read in two ways."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError
from tests.support import mindspore_files as ms
from tests.support import paddle_files as pd
from tests.support.outcomes import layout_file, merged, refusal
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, random_bits, save_file

W = random_bits((8, 6))


def mindspore_rows(tmp_path, first, second, listed=()):
    entries = dict.fromkeys([*first, *listed], ms.entry([2], [0, -1]))
    ms.save_strategy(tmp_path / "src/strategy.json", entries)
    return ms.save_ranks(tmp_path / "src", [first, second])


@pytest.mark.parametrize("zero_rows", [0, 5000])
def test_a_gathered_tensor_among_shards_is_not_joined(zero_rows, tmp_path):
    table = np.vstack([np.zeros((zero_rows, 6), np.float32), W])
    source = mindspore_rows(tmp_path, {"w": W[:4], "table": table}, {"w": W[4:], "table": table})
    message = refusal(source, tmp_path)
    assert all(word in message for word in ("'table'", "integrated_save")), message
    assert_same_bits(merged(source, tmp_path, exclude=["table"]), {"w": W})
    rules = [{"match": "w", "shard": ["tp", None]}, {"match": "table"}]
    layout = layout_file(tmp_path, {"tp": 2}, *rules)
    assert_same_bits(merged(source, tmp_path, source_layout=layout), {"w": W, "table": table})


def test_shards_that_differ_in_one_element_or_repeat_one_number_are_joined(tmp_path, caplog):
    first, ones = random_bits((5000, 2)), np.ones((3, 2), np.float16)
    second = first.copy()
    second[1000, 0] = 1
    ranks = [{"w": W[:4], "near": first, "ones": ones}, {"w": W[4:], "near": second, "ones": ones}]
    expected = {name: np.vstack([rank[name] for rank in ranks]) for name in ranks[0]}
    assert_same_bits(merged(mindspore_rows(tmp_path, *ranks), tmp_path), expected)
    assert "'ones'" in caplog.text


@pytest.mark.parametrize("lost", ["v", "adam_m.u"])
def test_a_tensor_of_the_strategy_that_no_rank_holds_must_be_excluded(lost, tmp_path):
    names = ["w", "u", "adam_m.w"]
    source = mindspore_rows(tmp_path, *(dict.fromkeys(names, h) for h in np.split(W, 2)), [lost])
    assert repr(lost) in refusal(source, tmp_path, IncompleteCheckpointError)
    assert_same_bits(merged(source, tmp_path, exclude=[lost]), dict.fromkeys(names, W))
    assert_same_bits(merged(source, tmp_path, include=["w"]), {"w": W})


def test_mindspore_weights_saved_without_their_optimizer_convert(tmp_path, caplog):
    source = mindspore_rows(tmp_path, {"w": W[:4]}, {"w": W[4:]}, ["adam_m.w", "global_step"])
    assert_same_bits(merged(source, tmp_path), {"w": W})
    assert "'adam_m.w', 'global_step'" in caplog.text


def test_a_dist_attr_without_data_passes_only_for_an_unsaved_optimizer(tmp_path, caplog):
    rows = pd.attr([2], [0, -1])
    source = pd.save_static(tmp_path / "src", {"w": W}, {"w": rows})
    pd.dump(source / "model_dist0.pdattr", {"w": rows, "w_moment1_0": rows})
    assert_same_bits(merged(source, tmp_path), {"w": W})
    assert "'w_moment1_0'" in caplog.text
    pd.dump(source / "model_dist0.pdattr", {"w": rows, "v": rows})
    assert "'v'" in refusal(source, tmp_path, IncompleteCheckpointError)
    assert_same_bits(merged(source, tmp_path, exclude=["v"]), {"w": W})


def save_dcp_safetensors(folder, tensors, ranks):
    """Save the first `ranks` of four, with each tensor chunked by rows."""
    for rank in range(ranks):
        starts = {n: [rank * len(a) // 4] + [0] * (a.ndim - 1) for n, a in tensors.items()}
        info = json.dumps({name: {"saved_offsets": start} for name, start in starts.items()})
        local = {name: np.split(array, 4)[rank] for name, array in tensors.items()}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(folder / name, local, {"DCP_SHARDING_INFO": info})
    return folder


@pytest.mark.parametrize("witness", ["norm.weight", "vocab_size"])
def test_a_lost_last_file_of_the_safetensors_variant_is_noticed(witness, tmp_path):
    tensors = {"model.embed_tokens.weight": random_bits((12, 8))}
    if witness == "norm.weight":
        tensors["model.norm.weight"] = random_bits((8,))
    source = save_dcp_safetensors(tmp_path / "src", tensors, 3)
    if witness == "vocab_size":
        (source / "config.json").write_text('{"vocab_size": 12}')
    message = refusal(source, tmp_path, IncompleteCheckpointError)
    assert all(word in message for word in (witness, "shard-00003")), message
    assert_same_bits(merged(save_dcp_safetensors(source, tensors, 4), tmp_path), tensors)


def test_stage_3_placeholders_are_not_taken_for_the_weights(tmp_path):
    step = shared_path("fixtures/torch/deepspeed_zero3_3ranks/src/global_step1")
    assert "Name its folder" in refusal(next(step.glob("*model_states.pt")), tmp_path)


def test_naming_one_ranks_file_warns_and_naming_a_dist_attr_means_the_folder(caplog):
    source = shared_path("fixtures/paddle/static_mesh2x2_bf16/src")
    assert ray_reshard.diff(source, source / "model_dist0.pdattr").equal
    assert not caplog.text
    ray_reshard.inspect(source / "model_dist0.pdparams")
    assert "one rank's file" in caplog.text

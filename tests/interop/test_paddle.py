"""The real Paddle loads what we write, and we read what it writes."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.distributed.auto_parallel.static.converter import Converter as PaddleConverter
from paddle.distributed.auto_parallel.static.dist_saver import DistributedSaver

import ray_reshard
from tests.support import paddle_files as pd
from tests.support.shared import shared_path
from tests.support.tensors import (
    DTYPES,
    assert_same_bits,
    load_file,
    load_whole,
    random_bits,
    save_file,
)

TENSORS = {
    "linear_0.w_0": random_bits((24, 10)),
    "linear_0.w_0_moment1_0": random_bits((24, 10), seed=1),
    "half": random_bits((12, 4), ml_dtypes.bfloat16),
    "step": np.array(7),
}
RULES = [
    {"shard": ["tp", None]},
    {"shard": [None, "tp"], "uneven": "chunk"},
    {"shard": [None, "tp"], "uneven": "balanced"},
    {"shard": [["pp", "tp"], None]},
    {"shard": ["tp", None], "heads": 2, "repeat": True},
    {"shard": ["tp", None], "only": {"pp": 1}},
]


def write(tmp_path, to, rule, tensors=TENSORS):
    layout = {"mesh": {"pp": 3, "tp": 4}, "rules": [{"match": "linear*"} | rule, {"match": "*"}]}
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(source, tmp_path / "out", to=to, layout=layout)
    return tmp_path / "out"


def load_state_dict(folder, like):
    state = {name: paddle.empty(array.shape, array.dtype.name) for name, array in like.items()}
    paddle.distributed.load_state_dict(state, str(folder))
    return {name: tensor.numpy().view(like[name].dtype) for name, tensor in state.items()}


@pytest.mark.parametrize(
    "rule",
    [
        *RULES,
        {"shard": ["pp", "tp"], "uneven": "chunk"},
        {"shard": ["tp", None], "sections": [4, 1, 1], "storage": "pp"},
    ],
)
def test_load_state_dict_takes_our_dynamic_checkpoint(rule, tmp_path):
    assert_same_bits(load_state_dict(write(tmp_path, "paddle", rule), TENSORS), TENSORS)


@pytest.mark.parametrize(
    "tag",
    ["BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "F64", "C64", "F8_E4M3", "F8_E5M2"],
)
@pytest.mark.parametrize("rule", [{}, RULES[0]])
def test_load_state_dict_takes_every_dtype_that_we_write(tag, rule, tmp_path):
    tensors = {"linear": random_bits((8, 2), DTYPES[tag]), "none": random_bits((0, 2))}
    assert_same_bits(load_state_dict(write(tmp_path, "paddle", rule, tensors), tensors), tensors)


@pytest.mark.parametrize("rule", RULES)
def test_the_loader_and_converter_of_the_engine_merge_our_static_checkpoint(rule, tmp_path):
    arrays, attrs = DistributedSaver().load(str(write(tmp_path, "paddle-static", rule) / "model"))
    whole = {name: pd.attr([1], [-1] * array.ndim) for name, array in TENSORS.items()}
    merged = PaddleConverter(arrays, attrs, whole).convert()
    merged["half"] = merged["half"].view(ml_dtypes.bfloat16)
    assert_same_bits(merged, TENSORS)
    ours = ray_reshard.Converter(arrays, attrs, whole).convert()
    assert_same_bits(ours | {"half": ours["half"].view(ml_dtypes.bfloat16)}, TENSORS)


@pytest.mark.parametrize("fsdp", [None, 3])
def test_a_reference_checkpoint_loads_after_a_reshard_or_straight_from_its_file(fsdp, tmp_path):
    case = shared_path("fixtures/paddle/dcp_mesh2x2_pp_uneven")
    expected = load_file(case / "full.safetensors")
    ray_reshard.convert(case / "src", tmp_path / "out", to="paddle", fsdp=fsdp)
    assert_same_bits(load_state_dict(tmp_path / "out", expected), expected)


def test_plain_values_do_not_disturb_the_engines_loader(tmp_path):
    case = shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw")
    expected = load_file(case / "full.safetensors")
    ray_reshard.convert(case / "src", tmp_path / "out", to="paddle-static", fsdp=2)
    arrays, attrs = DistributedSaver().load(str(tmp_path / "out/model"))
    assert arrays["optim.param_groups.0.betas"][0].shape == (2,)
    whole = {name: pd.attr([1], [-1] * array.ndim) for name, array in expected.items()}
    assert_same_bits(PaddleConverter(arrays, attrs, whole).convert(), expected)


def as_paddle(array):
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
def test_we_read_what_paddle_save_writes(protocol, nested, tmp_path):
    state = {name: as_paddle(array) for name, array in TENSORS.items()}
    path = tmp_path / "model.pdparams"
    paddle.save({"net": state, "epoch": 3} if nested else state, str(path), protocol)
    ray_reshard.convert(path, tmp_path / "whole")
    expected = {f"net.{name}" if nested else name: array for name, array in TENSORS.items()}
    assert_same_bits(load_whole(tmp_path / "whole"), expected)


@pytest.mark.parametrize("safetensors", [False, True])
def test_we_read_what_save_state_dict_writes(safetensors, tmp_path):
    state = {name: as_paddle(array) for name, array in TENSORS.items()}
    paddle.distributed.save_state_dict(state, str(tmp_path / "src"), safetensors=safetensors)
    ray_reshard.convert(tmp_path / "src", tmp_path / "whole")
    assert_same_bits(load_whole(tmp_path / "whole"), TENSORS)

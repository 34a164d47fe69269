"""Muon's state between frameworks, with none of them installed. tests/interop runs them."""

import json
import re

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support import megatron_files as files
from tests.support.models import arrays
from tests.support.tensors import assert_same_bits
from tests.support.torch_files import save, save_dcp, saved

SHAPES = {name: array.shape for name, array in files.hugging_face_model().items()}
MODEL = {name: np.ones(shape, "f4") * n for n, (name, shape) in enumerate(SHAPES.items())}
STATE = arrays(SHAPES, seed=300)
MUON = {"lr": 0.02, "weight_decay": 0.05, "momentum": 0.9, "nesterov": True, "ns_steps": 5}
ADAM = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.9, 0.95), "eps": 1e-8}


def torch_run(folder, pattern="_proj", muon=MUON):
    tensors, values = dict(MODEL), {}
    for name in MODEL:
        is_muon = re.search(pattern, name)
        own = {"momentum_buffer": STATE[name]}
        if not is_muon:
            own = {"exp_avg": STATE[name], "exp_avg_sq": STATE[name], "step": np.array(3, "f4")}
        tensors |= {f"optimizer.state.{name}.{kind}": array for kind, array in own.items()}
        settings = muon if is_muon else ADAM | {"weight_decay": 0.1 * ("norm" not in name)}
        values |= {f"optimizer.param_groups.{name}.{k}": saved(v) for k, v in settings.items()}
    chunks = {name: (array.shape, [((0,) * array.ndim, array)]) for name, array in tensors.items()}
    save_dcp(folder, chunks, values)
    (folder / "config.json").write_text(json.dumps(files.CONFIG))
    return folder


@pytest.mark.parametrize("to", ["deepspeed", "megatron", "torchtitan", "torchtitan-0.3"])
def test_the_momentum_and_the_size_of_the_update_come_back(tmp_path, to):
    ray_reshard.convert(torch_run(tmp_path / "run"), tmp_path / "there", to=to)
    ray_reshard.convert(tmp_path / "there", tmp_path / "back", to="dcp", names="state_dict")
    found = ray_reshard.load(tmp_path / "back")
    kinds = {name: "momentum_buffer" if "_proj" in name else "exp_avg" for name in MODEL}
    assert_same_bits({n: found[f"optimizer.state.{n}.{kind}"] for n, kind in kinds.items()}, STATE)
    values = ray_reshard.inspect(tmp_path / "back").values
    (group,) = (name.removesuffix("ns_steps") for name in values if name.endswith("ns_steps"))
    assert {key: values[group + key] for key in MUON} == pytest.approx(MUON)


@pytest.mark.parametrize(
    ("to", "named", "unnamed"),
    [("megatron", "linear_fc1", "qkv"), ("torchtitan", "wqkv", "w13"), ("deepspeed", None, "")],
)
def test_only_a_fusion_that_changes_the_matrices_is_named(tmp_path, to, named, unnamed):
    differences = ray_reshard.plan(torch_run(tmp_path), to=to).optimizer.differences
    said = [sentence for sentence in differences if "orthogonalises" in sentence]
    assert len(said) == bool(named)
    assert all(named in sentence and unnamed not in sentence for sentence in said)


@pytest.mark.parametrize("to", ["deepspeed", "megatron"])
def test_a_trainer_that_would_give_muon_other_weights_refuses(tmp_path, to):
    with pytest.raises(ReshardError, match=r"gives Muon all matrices.*--drop-optimizer"):
        ray_reshard.plan(torch_run(tmp_path, pattern="mlp"), to=to)


def test_the_momentum_of_sgd_is_not_taken_for_muons(tmp_path):
    source = torch_run(tmp_path, muon={"lr": 0.02, "momentum": 0.9, "dampening": 0})
    with pytest.raises(ReshardError, match="takes only Adam's and Muon's"):
        ray_reshard.plan(source, to="torchtitan")


def test_a_setting_that_deepspeed_lacks_is_named(tmp_path):
    source = torch_run(tmp_path, muon=MUON | {"adjust_lr_fn": "match_rms_adamw"})
    (difference,) = ray_reshard.plan(source, to="deepspeed").optimizer.differences
    assert "adjust_lr_fn=match_rms_adamw" in difference


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_each_rank_of_zero_has_the_whole_momentum_of_the_matrices_that_it_touches(
    tmp_path, is_offloaded
):
    shapes = {"a": (2, 3), "b": (4, 2), "c": (3, 2)}
    weights, momentum = arrays(shapes), arrays(shapes, seed=9)

    def flat(tensors, names="abc"):
        return np.concatenate([tensors[name].ravel() for name in names])

    save(tmp_path / "mp_rank_00_model_states.pt", {"module": weights, "param_shapes": [shapes]})
    for rank, names in enumerate(("ab", "bc")):
        own = np.split(flat(momentum), 2)[rank] if is_offloaded else flat(momentum, names)
        inner = {"state": {0: {"momentum_buffer": own}}, "param_groups": [{"use_muon": True}]}
        state = {"partition_count": [2], "base_optimizer_state": inner}
        state["single_partition_of_fp32_groups"] = [np.split(flat(weights), 2)[rank]]
        file = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        save(file, {"optimizer_state_dict": state})
    expected = weights | {f"{name}.momentum_buffer": array for name, array in momentum.items()}
    assert_same_bits(ray_reshard.load(tmp_path), expected)

"""Every reference checkpoint, to every format and through every command."""

import json

import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support.places import WHOLE_WRITERS
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file

LLAMAS = [
    "torch/hf_llama_sharded",
    "torch/dcp_fsdp2_3ranks_adamw",
    "torch/dcp_fsdp2_tp_2x2",
    "torch/dcp_safetensors_2x2",
    "torch/verl_fsdp2_3ranks",
    "torch/deepspeed_zero2_3ranks",
    "torch/deepspeed_zero3_3ranks",
    "torch/megatron_dist_tp2_pp2",
    "torch/megatron_legacy_tp2_pp2",
]
ODD_TENSORS = ["torch/dcp_edge_cases", "torch/torch_save_tied_views"]
OTHERS = [
    *ODD_TENSORS,
    "paddle/static_pp2_tp2_adam",
    "paddle/static_mesh2x2_bf16",
    "paddle/legacy_tp2_fp16",
    "paddle/dcp_mesh2x2_pp_uneven",
    "paddle/dcp_flat_safetensors",
    "mindspore/dp_mp_both_dims",
    "mindspore/optimizer_shard_adam",
    "mindspore/pipeline_2stages",
    "mindspore/bf16_safetensors_no_redundancy",
]
SHARDED = ["ranks", "dcp", "torch", "paddle", "paddle-static", "mindspore"]
FOR_ANY_TENSORS = ["safetensors", "orbax", *SHARDED]
APART = ["deepspeed", "peft"]
FOR_A_MODEL = [
    name for name in WHOLE_WRITERS if name not in FOR_ANY_TENSORS + APART and "." not in name
]
CANNOT_HOLD = {"paddle-static": "float8", "mindspore": "float8|empty"}


def stored_tensors(case):
    folder = shared_path(f"fixtures/{case}")
    if "megatron_legacy" in case:  # Its reference has Hugging Face's names only.
        return ray_reshard.load(folder / "src")
    return {n: a for file in folder.glob("full*.safetensors") for n, a in load_file(file).items()}


def model_weights(case):
    folder = shared_path(f"fixtures/{case}")
    tensors = load_file(next(folder.glob("hf.safetensors"), folder / "full.safetensors"))
    if "adamw" in case:
        return {n.removeprefix("model."): a for n, a in tensors.items() if n.startswith("model.")}
    return tensors


@pytest.mark.parametrize("case", [*LLAMAS, *OTHERS])
@pytest.mark.parametrize("to", FOR_ANY_TENSORS)
def test_every_tensor_survives_every_general_format(case, to, tmp_path):
    source, expected = shared_path(f"fixtures/{case}/src"), stored_tensors(case)
    for fsdp in (None, 3) if to in SHARDED else (None,):
        target = tmp_path / str(fsdp)
        if case in ODD_TENSORS and to in CANNOT_HOLD:
            with pytest.raises(ReshardError, match=f"Tensor '.*' is ({CANNOT_HOLD[to]})"):
                ray_reshard.convert(source, target, to=to, fsdp=fsdp)
        else:
            ray_reshard.convert(source, target, to=to, fsdp=fsdp)
            assert_same_bits(ray_reshard.load(target), expected)


@pytest.mark.parametrize("case", LLAMAS)
@pytest.mark.parametrize("to", [*FOR_A_MODEL, *SHARDED])
def test_a_model_survives_every_format_with_its_degrees(case, to, tmp_path):
    folder = shared_path(f"fixtures/{case}")
    degrees = {} if to == "hf" else {"fsdp": 2} if "torchtitan" in to else {"tp": 2}
    config = min(folder.rglob("config.json"))
    ray_reshard.convert(folder / "src", tmp_path / "out", to=to, config=config, **degrees)
    ray_reshard.convert(tmp_path / "out", tmp_path / "hf", to="hf", config=config)
    assert_same_bits(load_file(tmp_path / "hf/model.safetensors"), model_weights(case))


@pytest.mark.parametrize("case", LLAMAS)
def test_a_model_survives_deepspeed_in_float32(case, tmp_path):
    folder = shared_path(f"fixtures/{case}")
    config = min(folder.rglob("config.json"))
    ray_reshard.convert(folder / "src", tmp_path / "out", to="deepspeed", config=config)
    ray_reshard.convert(tmp_path / "out", tmp_path / "hf", to="hf")
    expected = {name: array.astype("float32") for name, array in model_weights(case).items()}
    assert_same_bits(load_file(tmp_path / "hf/model.safetensors"), expected)


@pytest.mark.parametrize("to", sorted(set(FOR_A_MODEL) - {"hf"}))
def test_a_format_for_a_model_asks_for_the_config(to, tmp_path):
    with pytest.raises(ReshardError, match="--config"):
        ray_reshard.convert(shared_path("fixtures/paddle/legacy_tp2_fp16/src"), tmp_path, to=to)


@pytest.mark.parametrize("case", [*LLAMAS, *OTHERS])
def test_every_report_describes_every_checkpoint(case, tmp_path):
    source, expected = shared_path(f"fixtures/{case}/src"), stored_tensors(case)
    shapes = {name: tuple(info.shape) for name, info in ray_reshard.inspect(source).tensors.items()}
    assert shapes == {name: array.shape for name, array in expected.items()}
    ray_reshard.convert(source, tmp_path / "out", fsdp=2)
    assert ray_reshard.diff(source, tmp_path / "out").equal
    plan = ray_reshard.plan(source, fsdp=2, explain=True, html=tmp_path / "plan.html")
    assert sorted(name for group in plan.steps for name in group.tensors) == sorted(expected)
    assert json.dumps(plan.steps[0].patterns[0]) in (tmp_path / "plan.html").read_text()
    (choice,) = [c for c in ray_reshard.layouts(source, devices=2).workable if c.fsdp == 2]
    fullest = ray_reshard.load(source, fsdp=2, rank=0)
    assert choice.bytes_per_rank == sum(array.nbytes for array in fullest.values())

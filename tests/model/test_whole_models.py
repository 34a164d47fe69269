"""What the list of expected parameters refuses, whatever the target."""

import json

import ml_dtypes
import numpy as np
import pytest

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_file, save_file

TARGETS = ["hf", "megatron", "vllm", "torchtitan"]


def lacking(tensors, ending):
    return {name: array for name, array in tensors.items() if not name.endswith(ending)}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("role", ["down_proj", "v_proj", "input_layernorm", "embed_tokens"])
def test_a_weight_that_every_layer_lacks(bench, to, role):
    tensors, config = llama()
    with pytest.raises(LayoutError, match=rf"{role}\.weight' is missing"):
        bench.convert(bench.source(lacking(tensors, f"{role}.weight"), config), to=to)


def test_a_bias_that_the_config_calls_for(bench):
    tensors, config = llama()
    with pytest.raises(LayoutError, match=r"gate_proj\.bias'.* is missing"):
        bench.convert(bench.source(tensors, config | {"mlp_bias": True}), to="hf")


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "*.inv_freq"},
        {"exclude": "lm_head.weight"},
        {"include": ["model.*"]},
        {"transforms": [{"op": "drop", "match": "lm_head.weight"}]},
    ],
    ids=str,
)
def test_a_selection_excuses_only_what_it_names(bench, to, options):
    tensors, config = llama()
    source = bench.source(lacking(tensors, "1.mlp.down_proj.weight"), config)
    with pytest.raises(LayoutError, match=r"layers\.1\.mlp\.down_proj\.weight' is missing"):
        bench.convert(source, to=to, **options)


def test_a_selection_does_not_excuse_a_lost_expert_or_layer(bench):
    tensors, config = mixture()
    kept = {name: array for name, array in tensors.items() if ".experts.3." not in name}
    with pytest.raises(LayoutError, match="counts 8 experts"):
        bench.convert(bench.source(kept, config), ep=2, exclude="lm_head.weight")
    with pytest.raises(LayoutError, match="counts 2 layers"):
        bench.convert(bench.source(tensors, config | {"num_hidden_layers": 2}), tp=2, exclude="lm*")


@pytest.mark.parametrize(("to", "stored"), [("megatron", "*linear_fc2*"), ("torchtitan", "*.w2.*")])
def test_an_exclusion_under_a_trainers_names_excuses_the_models(bench, to, stored):
    tensors, config = llama()
    saved = bench.convert(bench.source(tensors, config), to=to)
    assert_same_bits(
        bench.whole(saved, to="hf", exclude=stored), lacking(tensors, "down_proj.weight")
    )


def test_what_is_absent_can_be_named_as_excluded(bench):
    tensors, config = llama()
    tensors = lacking(tensors, "down_proj.weight")
    source = bench.source({f"module.{name}": array for name, array in tensors.items()}, config)
    assert_same_bits(bench.whole(source, to="hf", exclude="module.*.down_proj.weight"), tensors)


@pytest.mark.parametrize(
    ("change", "config_change", "message"),
    [
        (arrays({"model.layers.0.self_attn.q_norm.weight": (16,)}), {}, "q_norm"),
        (arrays({"model.layers.0.input_layernorm.weight": (8,)}), {}, "input_layernorm"),
        ({}, {"model_type": "unheard_of", "architectures": ["Unheard"]}, "unheard_of"),
    ],
)
def test_vllms_files_are_held_against_their_family(bench, change, config_change, message):
    tensors, config = llama()
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=2)
    for file in folder.glob("model-rank-*"):
        save_file(file, load_file(file) | change)
    (folder / "config.json").write_text(json.dumps(config | config_change))
    with pytest.raises(ReshardError, match=message):
        bench.convert(folder)


@pytest.mark.parametrize("to", ["dcp", "torch", "safetensors", "paddle", "ranks"])
@pytest.mark.parametrize("back", [{"to": "hf"}, {"fuse": False}])
def test_a_qkv_that_is_interleaved_by_head_stays_known_as_such(bench, to, back):
    tensors, config = llama()
    branches = [f"*.{branch}_proj.weight" for branch in "qkv"]
    fuse = {"op": "fuse", "from": branches, "to": "*.qkv_proj.weight", "groups": 2}
    first = bench.convert(bench.source(tensors, config), transforms=[fuse], to=to)
    assert_same_bits(bench.whole(bench.convert(first, to=to), **back), tensors)


@pytest.mark.parametrize("leaf", ["weight_zero_point", "scale", "weight_scale", "bias"])
def test_rotary_moves_all_that_belongs_to_the_rows(bench, leaf):
    shape = (8,) if leaf == "bias" else (8, 1)
    tensors = arrays({"q.weight": (8, 4)}, ml_dtypes.float8_e4m3fn) | arrays({f"q.{leaf}": shape})
    step = {"op": "rotary", "match": "q.weight", "head_size": 4, "to": "pairs"}
    order = [0, 2, 1, 3, 4, 6, 5, 7]
    assert_same_bits(
        bench.whole(bench.source(tensors), transforms=[step]),
        {name: array[order] for name, array in tensors.items()},
    )


def test_names_of_an_unknown_model_are_not_taken_for_wrappers_or_state(bench):
    config = {"model_type": "unheard_of"}
    nested = arrays({"model.transformer.wte.weight": (4, 4), "model.transformer.ff.weight": (4, 4)})
    assert_same_bits(bench.whole(bench.source(nested, config), to="hf"), nested)
    modules = ("upscaler.conv", "step_embedding", "loss_head", "optimal_transport", "epoch_gate")
    weights = arrays({f"{module}.weight": (4, 4) for module in modules})
    state = {"scaler.scale": np.ones(1, np.float32), "global_step": np.ones((), np.int64)}
    assert_same_bits(bench.whole(bench.source(weights | state, config), to="hf"), weights)


@pytest.mark.parametrize("middle", ["safetensors", "dcp", "torch"])
def test_megatrons_tensors_in_other_files_still_become_the_model(bench, middle):
    tensors, config = llama()
    saved = bench.convert(bench.source(tensors, config), to="megatron", tp=2)
    assert_same_bits(bench.whole(bench.convert(saved, to=middle), to="hf"), tensors)


def test_a_borrowed_family_may_not_unpack_what_must_stay_stacked(bench):
    _, config = llama(layers=1)
    shapes = {"gate_up_proj": (4, 12, 16), "down_proj": (4, 16, 6)}
    tensors = arrays(
        {f"model.layers.0.mlp.experts.{name}": shape for name, shape in shapes.items()}
    )
    config |= {"model_type": "mistral4", "n_routed_experts": 4, "moe_intermediate_size": 6}
    source = bench.source(tensors, config)
    with pytest.raises(LayoutError, match=r"mistral4 model cannot load\. Drop --model"):
        bench.convert(source, ep=2, model="deepseek_v3")
    assert_same_bits(bench.ranks(source, ep=2)[1], {n: a[2:] for n, a in tensors.items()})


@pytest.mark.parametrize(("model", "alike"), [(llama(), "llama"), (mixture(), "qwen3_moe")])
def test_an_unknown_family_is_told_which_has_its_tensors(bench, model, alike):
    source = bench.source(model[0], model[1] | {"model_type": "unheard_of"})
    with pytest.raises(LayoutError, match=rf"--model {alike}\..*extends: {alike}.*--fsdp"):
        bench.convert(source, tp=2)


@pytest.mark.parametrize("to", ["megatron", "torchtitan", "vllm"])
def test_reading_an_unknown_family_does_not_advise_the_target_that_just_failed(bench, to):
    tensors, config = llama()
    source = bench.source(tensors, config | {"model_type": "alpaca"})
    with pytest.raises(ReshardError, match="needs the model's family") as refusal:
        bench.convert(bench.convert(source, to=to, model="llama"), to="hf")
    assert "--to hf" not in str(refusal.value)

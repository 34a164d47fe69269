"""What is written is checked, whatever came between the source and the target."""

import json

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard import ReshardError
from tests.golden import notation
from tests.support.command import run
from tests.support.models import llama
from tests.support.routes import save_model
from tests.support.tensors import assert_same_bits, load_whole, save_file

GROW = [
    {"op": "untie", "original": "model.layers.0.*", "copy": "model.layers.2.*"},
    {"op": "pad", "match": "model.embed_tokens.weight", "to": 128},
    {"op": "pad", "match": "lm_head.weight", "to": 128},
]


@pytest.fixture
def model(tmp_path):
    def make(case, seed=0):
        save_model(tmp_path / case, case, seed)
        return tmp_path / case

    return make


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("via", ["megatron", "vllm"])
def test_what_a_family_stores_fused_stays_fused_when_it_is_rounded(bench, model, via):
    result = bench.whole(bench.convert(model("phi3"), to=via), to="hf", quantize="int8")
    assert "model.layers.0.self_attn.qkv_proj.weight_scale" in result
    assert_same_bits(result, bench.whole(model("phi3"), to="hf", quantize="int8"))


@pytest.mark.parametrize("to", ["hf", "safetensors", "dcp"])
@pytest.mark.parametrize("options", [{"include": "*.weight"}, {"exclude": "*scale*"}])
def test_codes_are_not_written_without_their_scales(bench, model, to, options):
    rounded = bench.convert(model("llama"), to="hf", quantize="fp8-channel")
    with pytest.raises(ReshardError, match="Select each weight together with its scales"):
        bench.convert(rounded, to=to, **options)


def test_scales_are_not_published_without_their_config(bench, model):
    rounded = bench.convert(model("llama"), to="hf", quantize="fp8-channel")
    (rounded / "config.json").write_text(json.dumps(notation.golden("llama")["config"]))
    with pytest.raises(ReshardError, match="no quantization_config"):
        bench.convert(rounded, to="hf")


def test_a_quantised_text_model_keeps_its_settings_inside_a_composite(bench, model):
    text = bench.convert(model("mistral3"), to="hf", part="text", quantize="fp8-channel")
    whole = bench.convert(text, to="hf", into=model("mistral3"))
    assert_same_bits(load_whole(whole), bench.whole(model("mistral3"), quantize="fp8-channel"))
    settings = config_in(whole)["quantization_config"]
    assert {"lm_head", "model.multi_modal_projector.linear_1"} <= {*settings["ignore"]}
    assert_same_bits(bench.whole(whole, to="hf", part="text"), load_whole(text))


@pytest.mark.parametrize("options", [{"to": "dcp", "names": "state_dict"}, {"to": "deepspeed"}])
def test_packed_experts_are_not_stacked_for_a_live_model(bench, model, options):
    rounded = bench.convert(model("mixtral"), to="hf", quantize="nvfp4")
    with pytest.raises(ReshardError, match=r"packed.*--dequantize"):
        bench.convert(rounded, **options)


@pytest.mark.parametrize("to", ["hf", "safetensors"])
@pytest.mark.parametrize("way", ["layout", "list", "file with a key"])
def test_the_config_counts_what_transforms_add(bench, tmp_path, to, way):
    tensors, config = llama()
    source = bench.source(
        tensors, config | {"layer_types": ["sliding_attention", "full_attention"]}
    )
    layout = {"mesh": {"dp": 1}, "rules": [{"match": "*"}]} if way == "layout" else {}
    document = GROW if way == "list" else layout | {"transforms": GROW}
    (file := tmp_path / "grow.yaml").write_text(yaml.safe_dump(document))
    run(
        "convert",
        source,
        tmp_path / "out",
        "--to",
        to,
        f"--{'layout' if layout else 'transforms'}",
        file,
    )
    stated, result = config_in(tmp_path / "out"), load_whole(tmp_path / "out")
    assert (stated["num_hidden_layers"], stated["vocab_size"]) == (3, 128)
    assert stated["layer_types"] == ["sliding_attention", "full_attention", "sliding_attention"]
    assert result["lm_head.weight"].shape[0] == 128
    assert "model.layers.2.mlp.up_proj.weight" in result


@pytest.mark.parametrize(
    "step",
    [
        GROW[1],
        {"op": "rename", "from": "*.up_proj.*", "to": "*.w3.*"},
        {"op": "transpose", "match": "*up_proj*"},
    ],
)
def test_a_layouts_transform_that_breaks_the_model_is_refused(bench, step):
    layout = {"mesh": {"dp": 1}, "rules": [{"match": "*"}], "transforms": [step]}
    with pytest.raises(ReshardError, match="LlamaForCausalLM"):
        bench.convert(bench.source(*llama()), to="hf", layout=layout)


@pytest.mark.parametrize(
    ("first", "options"),
    [({}, {"tp": 2}), ({}, {"to": "dcp"}), ({"to": "megatron"}, {"to": "megatron", "tp": 2})],
)
def test_every_target_keeps_the_same_weights_in_float32(bench, model, first, options):
    source = model("deepseek_v3")
    direct = bench.whole(source, to="hf", dtype="bf16")
    assert direct["model.layers.1.mlp.gate.weight"].dtype == np.float32
    cast = bench.convert(bench.convert(source, **first), dtype="bf16", **options)
    assert_same_bits(bench.whole(cast, to="hf"), direct)


@pytest.mark.parametrize("via", [{"fuse": True}, {"to": "vllm"}, {"quantize": "fp8-channel"}])
def test_the_text_model_is_taken_from_any_form(bench, model, via):
    source = model("qwen3_vl")
    expected = bench.whole(source, to="hf", part="text", quantize=via.get("quantize"))
    assert_same_bits(bench.whole(bench.convert(source, **via), to="hf", part="text"), expected)


def test_experts_that_a_quantiser_stored_one_by_one_are_stacked_again(bench, model):
    source = model("llama4_text", seed=1)
    tensors, apart = load_whole(source), {}
    for name, stack in tensors.items():
        module, _, leaf = name.rpartition(".")
        if not module.endswith(".experts"):
            apart[name] = stack
            continue
        for number, matrix in enumerate(stack):
            roles = leaf.removesuffix("_proj").split("_")
            for role, part in zip(roles, np.split(matrix.T, len(roles)), strict=True):
                apart[f"{module}.{number}.{role}_proj.weight"] = part.copy()
    save_file(source / "model.safetensors", apart)
    assert_same_bits(bench.whole(source, to="hf"), tensors)


def test_the_config_states_the_dtype_of_the_weights(bench):
    tensors, config = llama()
    result = bench.convert(bench.source(tensors, config | {"torch_dtype": "float16"}), to="hf")
    assert config_in(result)["torch_dtype"] == "float32"


@pytest.mark.parametrize("options", [{"to": "hf"}, {"tp": 2}])
def test_a_number_in_quotes_is_called_a_string(bench, options):
    tensors, config = llama()
    with pytest.raises(ReshardError, match=r"num_attention_heads.*the string '8'"):
        ray_reshard.plan(bench.source(tensors, config | {"num_attention_heads": "8"}), **options)


@pytest.mark.parametrize("leaf", ["k_scale", "kv_scale", "q_scale", "prob_scale"])
def test_every_rank_gets_the_scales_of_attention(bench, leaf):
    tensors, config = llama(layers=1)
    name = f"model.layers.0.self_attn.{leaf}"
    ranks = bench.ranks(bench.source(tensors | {name: np.array(0.5, "f4")}, config), tp=2)
    assert [rank[name] for rank in ranks] == [0.5, 0.5]


def test_a_part_is_taken_also_between_two_checkpoints_of_megatron(bench, model):
    whole = bench.convert(model("qwen3_vl"), to="megatron")
    text = bench.convert(whole, to="megatron", part="text")
    expected = bench.whole(model("qwen3_vl"), to="hf", part="text")
    assert_same_bits(bench.whole(text, to="hf"), expected)

"""Megatron 0.21's models load each family, compute what transformers does, and save it again."""

import re

import numpy as np
import pytest
import torch

import ray_reshard
from tests.golden import notation
from tests.golden.stored import load_dcp
from tests.interop.test_megatron import MODELS
from tests.support import megatron_families as megatron
from tests.support.tensors import assert_same_bits, load_whole, save_file
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.timeout(900)  # The first test waits for all of them.

LATENT = {"rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1}
# Fewer than the tokens, so that the choice shows. With many heads, no two scores are both 0.
SPARSE = LATENT | {"index_topk": 5, "index_n_heads": 32}
SMALL_PATCHES = {"vision_config.patch_size": 2}
MIXED = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
CASES = {
    "qwen3_next": {},
    "qwen3_5": SMALL_PATCHES,
    "qwen3_5_moe": SMALL_PATCHES | {"tie_word_embeddings": True},
    "qwen3_5_text": {"layer_types": MIXED},
    "qwen3_5_moe_text": {},
    "qwen2_5_vl": SMALL_PATCHES,
    "qwen3_vl": SMALL_PATCHES | {"vision_config.deepstack_visual_indexes": [0, 1]},
    "qwen3_vl_moe": SMALL_PATCHES,
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": LATENT,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "glm_moe_dsa-shared": SPARSE | {"indexer_types": ["full", "full", "shared", "full"]},
    "gpt_oss": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "minimax_m2": {"rotary_dim": 8},
    "nemotron_h": {"num_nextn_predict_layers": 1},
    "nemotron_h-latent": {"moe_latent_size": 24, "routed_scaling_factor": 2.5},
    "olmoe": {"num_key_value_heads": 8},
    "ministral": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "seed_oss": {},
    "phi3": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
        }
    },
}
ARCHITECTURES = {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}
# transformers does not run multi-token prediction. Here its layers are copies of the model's.
OWN = ("enorm", "hnorm", "eh_proj", "final_layernorm")
QWEN = (
    {3: "mtp.layers.0."},
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
)
DEEPSEEK = (
    {3: "model.layers.4."},
    [f"model.layers.4.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
)
NEMOTRON = (
    {2: "mtp.layers.0.", 1: "mtp.layers.1."},
    [*(f"mtp.layers.0.{name}" for name in OWN[:3]), "mtp.layers.1.final_layernorm"],
)
ALONE, PAIRED = {"transformer_layer": 3}, {f"mtp_model_layer.layers.{n}": 6 + n for n in (0, 1)}
PREDICTIONS = {
    "qwen3_next": (*QWEN, ALONE),
    "qwen3_5": (*QWEN, PAIRED),
    "qwen3_5_moe": (*QWEN, PAIRED),
    "glm4_moe": (*DEEPSEEK, ALONE),
    "glm4_moe_lite": (*DEEPSEEK, ALONE),
    "deepseek_v32": (*DEEPSEEK, ALONE),
    "glm_moe_dsa": (*DEEPSEEK, PAIRED),
    "nemotron_h": (*NEMOTRON, {"mtp_model_layer.layers.0": 2, "mtp_model_layer.layers.1": 1}),
}
TRAINED = [
    *("qwen3_next", "qwen3_5_moe", "qwen3_vl", "qwen2_5_vl", "nemotron_h", "nemotron_h-latent"),
    *("deepseek_v32", "glm_moe_dsa", "gpt_oss"),
]
NEED_A_CONFIG = ["ministral", "phi3", *(c for c in CASES if "vision_config.patch_size" in CASES[c])]


def save(case, folder):
    model_type = case.partition("-")[0]
    model = tiny_model(model_type, ARCHITECTURES.get(model_type), **CASES[case])
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.norm.weight"):  # From 0.5 up, taking 1 away is exact.
            weight.data = weight.data.abs() + 0.5
    model.save_pretrained(folder)
    if case in PREDICTIONS:
        save_file(
            folder / "model.safetensors", predicting(case, load_whole(folder)), {"format": "pt"}
        )
    return folder


def predicting(case, weights):
    layers, own, _ = PREDICTIONS[case]
    random, copies = np.random.default_rng(0), {}
    for name, array in weights.items():
        if (match := re.search(r"\.layers\.(\d)\.(.*)", name)) and int(match[1]) in layers:
            copies[layers[int(match[1])] + match[2]] = array
    for name, shape in zip(own, (64, 64, (64, 128), 64), strict=True):
        copies[f"{name}.weight"] = random.normal(size=shape).astype(np.float32)
    if own[0].startswith("model."):
        copies["model.layers.4.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        copies["model.layers.4.shared_head.head.weight"] = weights["lm_head.weight"]
    return weights | copies


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("families")
    return megatron.judged({c: save(c, scratch / "models" / c) for c in CASES}, scratch, TRAINED)


def test_megatron_is_listed_as_a_judge_of_just_the_families_that_it_runs():
    listed = {info.name for info in ray_reshard.models().families if "megatron" in info.judged}
    golden = [c for c in notation.cases() if any("megatron" in run for run in notation.runs(c))]
    assert listed == {re.match(r"\w+", case)[0] for case in (*CASES, *MODELS, *golden)}


@pytest.mark.parametrize("case", CASES)
def test_megatron_computes_what_transformers_does(runs, case):
    megatron.assert_computes_the_same(runs[case], atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_what_megatron_saves_becomes_the_model_again(runs, case, tmp_path, caplog):
    run = runs[case]
    ray_reshard.convert(run.distributed, tmp_path / "hf", to="hf", config=run.source)
    assert_same_bits(load_whole(tmp_path / "hf"), load_whole(run.source))
    assert "nothing is known" not in caplog.text


@pytest.mark.parametrize("case", [case for case in CASES if case not in NEED_A_CONFIG])
def test_the_saved_arguments_give_a_config_that_computes_the_same(runs, case, tmp_path):
    ray_reshard.convert(runs[case].distributed, tmp_path / "hf", to="hf")
    logits = megatron.computed(tmp_path / "hf")["text"]
    expected = runs[case].expected["text"]
    torch.testing.assert_close(logits[..., : expected.shape[-1]], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", TRAINED)
def test_flat_buckets_give_what_megatron_itself_makes_of_them(runs, case):
    expected = ray_reshard.load(runs[case].trained / "fully_reshardable")
    assert sum(".exp_avg." in name and array.all() for name, array in expected.items()) > 10
    assert_same_bits(ray_reshard.load(runs[case].trained / "dp_reshardable"), expected)


@pytest.mark.parametrize("case", PREDICTIONS)
def test_megatron_holds_a_predicting_layer_as_it_does_any_other(runs, case):
    tensors, _ = load_dcp(runs[case].distributed / "iter_0000007")
    tensors = {name.removeprefix("language_model."): tensors[name] for name in tensors}
    _, own, copied = PREDICTIONS[case]
    source = load_whole(runs[case].source)
    expected = {f"{to}.weight": source[f"{name}.weight"] for name, to in zip(own, OWN, strict=True)}
    for inner, layer in copied.items():
        start = f"decoder.layers.{layer}."
        expected |= {
            f"{inner}.{n[len(start) :]}": tensors[n] for n in tensors if n.startswith(start)
        }
    held = {n.removeprefix("mtp.layers.0."): tensors[n] for n in tensors if n.startswith("mtp.")}
    assert_same_bits(held, expected)

"""The keys that only vLLM reads. tests/interop/test_vllm.py has vLLM load such configs."""

import json

import pytest

import ray_reshard
from tests.golden import notation
from tests.support.models import llama

ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# As their makers' configs have them.
ADDED = {
    "deepseek_v3": ROUTER,
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm_moe_dsa": ROUTER
    | {"indexer_rope_interleave": True, "index_topk_pattern": "FFS", "first_k_dense_replace": 1},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 4},
    "ministral3": {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 16384}},
    "kimi_linear": {
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            **{"kda_layers": [1, 2], "full_attn_layers": [3]},
            **{"num_heads": 4, "head_dim": 6, "short_conv_kernel_size": 4},
        },
    },
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("to", ["hf", "vllm"])
@pytest.mark.parametrize("case", ADDED)
def test_they_are_added_once_and_only_for_serving(bench, case, to):
    saved = notation.golden(case)["config"]
    plain = {key: value for key, value in saved.items() if key not in ADDED[case]}
    source = bench.source(notation.weights(case), plain)
    assert config_in(bench.convert(source, to=to)) == plain | ADDED[case]
    assert config_in(bench.convert(source, to="safetensors")) == plain
    text = json.dumps(plain | ADDED[case], separators=(",", ":"))
    (source / "config.json").write_text(text)
    assert (bench.convert(source, to=to) / "config.json").read_text() == text


def test_a_stated_value_is_kept(bench):
    config = notation.golden("deepseek_v3")["config"] | {"scoring_func": "softmax"}
    source = bench.source(notation.weights("deepseek_v3"), config)
    assert config_in(bench.convert(source, to="hf")) == config


def test_a_composite_gets_them_in_its_text_config(bench):
    config = notation.golden("kimi_k25")["config"]
    text = {key: value for key, value in config["text_config"].items() if key not in ROUTER}
    source = bench.source(notation.weights("kimi_k25"), config | {"text_config": text})
    result = config_in(bench.convert(source, to="hf"))
    assert result["text_config"] == text | ROUTER
    assert result["architectures"] == [*config["architectures"], "KimiK25ForConditionalGeneration"]


def test_a_family_of_ones_own_states_them(bench):
    tensors, config = llama()
    family = bench.file(extends="llama", serving={"mixer.width": {"value": "2 * hidden"}})
    result = config_in(bench.convert(bench.source(tensors, config), to="hf", model=family))
    assert result["mixer"] == {"width": 2 * config["hidden_size"]}
    with pytest.raises(ray_reshard.ReshardError, match="either 'value' or 'each_layer'"):
        bench.convert(
            bench.source(tensors, config), model=bench.file(extends="llama", serving={"a": {}})
        )

"""Arguments and configs that change what Megatron's weights compute."""

import json

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support import megatron_files as files
from tests.support.megatron_files import CONFIG, HEAD, HIDDEN, LAYERS, save_distributed
from tests.support.tensors import assert_same_bits, load_whole, random_bits
from tests.support.torch_files import save

MODEL = files.hugging_face_model()
STACKED = files.stacked_model(MODEL)


def to_hf(folder, config=None):
    if config is not None:
        (folder / "given.json").write_text(json.dumps(CONFIG | config))
    given = None if config is None else folder / "given.json"
    ray_reshard.convert(folder / "source", folder / "out", to="hf", config=given)
    return load_whole(folder / "out"), json.loads((folder / "out/config.json").read_text())


def test_interleaved_rotary_rows_are_put_in_halves(tmp_path):
    save_distributed(tmp_path / "source", STACKED, {"rotary_interleaved": True})
    expected = dict(MODEL)
    for name, array in MODEL.items():
        if "q_proj" in name or "k_proj" in name:
            heads = array.reshape(-1, HEAD, HIDDEN)
            expected[name] = np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(array.shape)
    assert_same_bits(to_hf(tmp_path)[0], expected)


@pytest.mark.parametrize("config", [None, {}])
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("normalization", "LayerNorm"),
        ("swiglu", False),
        ("rotary_percent", 0.5),
        ("position_embedding_type", "none"),
        ("no_rope_freq", 4),
        ("softmax_scale", 0.1),
        ("spec", ["my.module", "layer"]),
    ],
)
def test_flags_that_transformers_cannot_follow(tmp_path, flag, value, config):
    source = save_distributed(tmp_path / "source", STACKED, {flag: value})
    with pytest.raises(ReshardError, match=f"trained with {flag}="):
        to_hf(tmp_path, config)
    assert not (tmp_path / "out").exists()
    ray_reshard.convert(source, tmp_path / "again/source", to="megatron", tp=2)
    with pytest.raises(ReshardError, match=f"trained with {flag}="):
        to_hf(tmp_path / "again", config)


@pytest.mark.parametrize(
    "arguments",
    [
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_pre_softmax": True},
        {"moe_router_group_topk": 1, "moe_router_num_groups": 2},
        {"moe_router_topk_scaling_factor": 2.5},
        {"moe_router_load_balancing_type": ["sinkhorn"]},
    ],
    ids=str,
)
def test_routers_that_the_family_does_not_have(tmp_path, arguments):
    files.save_rank_folders(tmp_path / "source", files.hugging_face_model(experts=True), arguments)
    with pytest.raises(ReshardError, match=f"trained with {next(iter(arguments))}="):
        to_hf(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"num_key_value_heads": 1},
        {"head_dim": 2},
        {"num_hidden_layers": 3},
        {"rope_theta": 5e5},
        {"rms_norm_eps": 1e-6},
        {"hidden_act": "gelu"},
        {"rope_scaling": {"type": "linear", "factor": 2}},
    ],
    ids=str,
)
def test_a_config_of_another_model(tmp_path, change):
    save_distributed(tmp_path / "source", STACKED)
    with pytest.raises(ReshardError, match=f"The config has {next(iter(change))}="):
        to_hf(tmp_path, change)


def test_a_config_with_another_sliding_window(tmp_path):
    save_distributed(tmp_path / "source", STACKED, {"window_size": (7, 0)})
    with pytest.raises(ReshardError, match=r"sliding_window=16, but .* with 8"):
        to_hf(tmp_path, {"model_type": "mistral", "sliding_window": 16})
    to_hf(tmp_path, {"model_type": "mistral", "sliding_window": 8})


@pytest.mark.parametrize(
    ("tensors", "change", "message"),
    [
        ({}, {"model_type": "qwen2"}, "lacks QKV biases"),
        ({}, {"model_type": "gemma"}, "scales its embeddings"),
        ({}, {"vocab_size": 30}, "has 24 rows"),
        ({}, {"intermediate_size": 12}, "has shape"),
        ({"decoder.layers.self_attention.linear_qkv.bias": (LAYERS, 32)}, {}, "has QKV biases"),
        (
            {"embedding.position_embeddings.weight": (8, HIDDEN)},
            {},
            "position_embeddings.* no known",
        ),
        ({"decoder.layers.input_layernorm.weight": (LAYERS, HIDDEN)}, {}, "they differ"),
    ],
)
def test_tensors_that_contradict_the_config(tmp_path, tensors, change, message):
    more = {name: random_bits(shape, seed=99) for name, shape in tensors.items()}
    save_distributed(tmp_path / "source", STACKED | more)
    with pytest.raises(ReshardError, match=message):
        to_hf(tmp_path, change)


def test_a_model_without_an_output_layer_is_tied(tmp_path):
    tensors = {name: array for name, array in STACKED.items() if name != "output_layer.weight"}
    save_distributed(tmp_path / "source", tensors)
    with pytest.raises(ReshardError, match="tie_word_embeddings=False"):
        to_hf(tmp_path, {})
    weights, config = to_hf(tmp_path)
    assert config["tie_word_embeddings"] is True
    assert weights.keys() == MODEL.keys() - {"lm_head.weight"}


def test_a_tokenizers_own_size_is_never_guessed(tmp_path, caplog):
    save_distributed(tmp_path / "source", STACKED, {"tokenizer_type": "HuggingFaceTokenizer"})
    weights, config = to_hf(tmp_path)
    assert len(weights["lm_head.weight"]) == config["vocab_size"] == files.PADDED
    assert "padding included" in caplog.text


@pytest.mark.parametrize("name", ["rope_theta", "attn_temperature", "use_sandwich_layernorm"])
def test_no_config_is_made_for_an_unknown_setting_of_the_model(tmp_path, caplog, name):
    save_distributed(tmp_path / "source", STACKED, {name: 5e5, "rollout_batch": 8})
    with pytest.raises(ReshardError, match=f"with '{name}=500000.0', which.*--config"):
        to_hf(tmp_path)
    assert_same_bits(to_hf(tmp_path, {})[0], MODEL)
    assert "Unchecked" in caplog.text


@pytest.mark.parametrize(
    ("name", "key"), [("rotary_base", "rope_theta"), ("norm_epsilon", "rms_norm_eps")]
)
def test_a_default_is_assumed_only_for_a_release_that_had_no_argument(tmp_path, name, key):
    save_distributed(tmp_path / "source", STACKED, {name: None})
    with pytest.raises(ReshardError, match=f"give the model's {key}. Give --config"):
        to_hf(tmp_path)
    save_distributed(tmp_path / "source", STACKED, {name: None, "use_rope_scaling": None})
    assert to_hf(tmp_path)[1][key] == {"rope_theta": 10000, "rms_norm_eps": 1e-5}[key]


def test_a_window_that_the_run_did_not_have(tmp_path):
    save_distributed(tmp_path / "source", STACKED, {"window_size": None, "seq_length": 16})
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    with pytest.raises(ReshardError, match="without a window, on 16 tokens"):
        to_hf(tmp_path, mistral | {"sliding_window": 15})
    assert_same_bits(to_hf(tmp_path, mistral | {"sliding_window": 16})[0], MODEL)


def test_verls_file_tells_the_order_of_the_rotary_rows(tmp_path, caplog):
    saved = save_distributed(tmp_path / "source", STACKED, {"rotary_interleaved": True})
    expected, _ = to_hf(tmp_path, {})
    (actor := tmp_path / "actor").mkdir()
    step = (saved / "iter_0000003").rename(actor / "dist_ckpt")
    save(step / "common.pt", {})
    (actor / "transformer_config.json").write_text('{"rotary_interleaved": true}')
    ray_reshard.convert(actor, tmp_path / "verl", to="hf", config=tmp_path / "given.json")
    assert_same_bits(load_whole(tmp_path / "verl"), expected)
    assert "does not record" not in caplog.text


def test_arguments_of_the_wrong_type(tmp_path):
    save_distributed(tmp_path / "source", STACKED, {"num_attention_heads": 0})
    with pytest.raises(ReshardError, match="num_attention_heads"):
        to_hf(tmp_path)


def test_the_run_config_of_megatron_bridge_stands_in_for_arguments(tmp_path):
    step = save_distributed(tmp_path / "source", STACKED) / "iter_0000003"
    save(step / "common.pt", {"iteration": 3})
    model = {name: value for name, value in files.ARGUMENTS.items() if name != "params_dtype"}
    model |= {
        "activation_func": {"_target_": "torch.nn.functional.silu"},
        "gated_linear_unit": True,
    }
    (step / "run_config.yaml").write_text(
        yaml.dump({"model": model | {"gated_linear_unit": False}})
    )
    with pytest.raises(ReshardError, match="swiglu=False"):
        to_hf(tmp_path)
    (step / "run_config.yaml").write_text(yaml.dump({"model": model | {"rope_scaling": False}}))
    assert_same_bits(to_hf(tmp_path)[0], MODEL)

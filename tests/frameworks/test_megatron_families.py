"""Which families Megatron takes, and under which saved arguments. tests/golden has the rows."""

import json
import re

import ml_dtypes
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.golden import notation
from tests.golden.stored import load_dcp
from tests.support import megatron_files as files
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file


def written(case, folder):
    """Return the model's folder, and the tensors and arguments that Megatron would save of it."""
    model = notation.save_model(folder / "model", case)
    ray_reshard.convert(model, folder / "release", to="megatron")
    args = ray_reshard.inspect(folder / "release").values["args"]
    return model, load_dcp(folder / "release/release")[0], dict.fromkeys(files.ARGUMENTS) | args


def read(folder, tensors, args, **options):
    source = files.save_distributed(folder / "run", tensors, args)
    ray_reshard.convert(source, folder / "hf", to="hf", **options)
    return load_whole(folder / "hf")


def test_only_known_twins_of_judged_families_are_listed_beside_them():
    families = [one for one in ray_reshard.models().families if "megatron" in one.frameworks]
    unjudged = {one.name for one in families if "megatron" not in one.judged}
    assert unjudged == {"kimi_k2"}


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("gemma", {}, "scales its embeddings"),
        ("llama", {"model_type": "granite"}, "scales its embeddings"),
        ("llama", {"residual_multiplier": 0.22}, "scales its embeddings"),
        ("llama", {"model_type": "smollm3"}, "no rotary embedding"),
        ("llama", {"no_rope_layers": [1, 0]}, "no rotary embedding"),
        ("llama", {"model_type": "ministral3"}, "scales its queries"),
        ("llama", {"model_type": "helium"}, "neighbouring rows"),
        ("llama", {"model_type": "olmo2"}, "no place for the block 'norm'"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("olmoe-square", {"clip_qkv": 8.0}, "clip_qkv"),
        ("glm4_moe", {"norm_topk_prob": False}, "always normalises"),
        ("nemotron_h", {"use_bias": True}, "biases in Mamba"),
    ],
)
def test_a_model_that_megatron_would_compute_otherwise_is_refused(tmp_path, case, change, cause):
    model = notation.save_model(tmp_path / "model", case)
    (model / "config.json").write_text(json.dumps(notation.golden(case)["config"] | change))
    with pytest.raises(ReshardError, match=cause):
        ray_reshard.convert(model, tmp_path / "out", to="megatron")
    assert not (tmp_path / "out").exists()


MISMATCHES = {
    "qwen3_next": {
        "rotary_percent": 1.0,
        "rotary_interleaved": True,
        "attention_output_gate": False,
        "experimental_attention_variant": "gdn2",
        "linear_num_key_heads": 4,
    },
    "qwen2_5_vl": {"mrope_section": [1, 1, 2], "position_embedding_type": "none"},
    "glm4_moe": {"rotary_percent": 0.25, "moe_router_score_function": "softmax"},
    "glm_moe_dsa": {"dsa_indexer_rope_interleaved": False, "dsa_indexer_topk": 3},
    "deepseek_v32": {"dsa_indexer_rope_interleaved": True, "dsa_indexer_scoring_relu": False},
    "gpt_oss": {
        "activation_func_clamp_value": None,
        "window_size": None,
        "window_attn_skip_freq": 1,
        "softmax_type": "off-by-one",
        "glu_linear_offset": 0.0,
    },
    "minimax_m2": {"moe_router_topk_scaling_factor": 2.5},
    "nemotron_h": {"position_embedding_type": "rope", "squared_relu": False, "mamba_num_groups": 1},
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_arguments_that_contradict_the_config_are_refused(tmp_path, case):
    model, tensors, args = written(case, tmp_path)
    assert_same_bits(read(tmp_path, tensors, args, config=model), notation.weights(case))
    for name, value in MISMATCHES[case].items():
        with pytest.raises(ReshardError, match=f"trained with {name}="):
            read(tmp_path / name, tensors, args | {name: value}, config=model)


def test_groups_of_experts_that_transformers_ranks_otherwise_are_named_and_refused(tmp_path):
    model = notation.save_model(tmp_path / "model", "deepseek_v3")
    config = json.loads((model / "config.json").read_text())
    config |= {"n_group": 4, "topk_group": 2}
    (model / "config.json").write_text(json.dumps(config))
    report = ray_reshard.convert(model, tmp_path / "release", to="megatron")
    assert "its ranking of groups of experts" in report.optimizer.differences[0]
    with pytest.raises(ReshardError, match="would choose other experts"):
        ray_reshard.plan(tmp_path / "release", to="hf")


def with_layers(tensors, number):
    def renamed(name):
        return re.sub(
            r"^((language_model.)?decoder.layers.)(\d+)",
            lambda m: f"{m[1]}{number(int(m[3]))}",
            name,
        )

    return {renamed(name): array for name, array in tensors.items()}


@pytest.mark.parametrize("case", ["qwen3_5_moe", "glm_moe_dsa"])
def test_a_family_that_bridge_builds_as_a_hybrid_is_read_from_a_gpt_model_too(tmp_path, case):
    model, tensors, args = written(case, tmp_path)
    tensors = with_layers(tensors, lambda layer: layer // 2)
    tensors = {name.replace("final_norm", "final_layernorm"): tensors[name] for name in tensors}
    args |= {"num_layers": args["num_layers"] // 2, "hybrid_layer_pattern": None, "spec": None}
    assert_same_bits(read(tmp_path, tensors, args, config=model), notation.weights(case))


def test_a_hybrid_whose_layers_are_in_another_order_is_refused(tmp_path):
    model, tensors, args = written("qwen3_5", tmp_path)
    with pytest.raises(ReshardError, match="not pairs of attention and MLP"):
        read(tmp_path, with_layers(tensors, lambda layer: layer ^ 1), args, config=model)


def test_a_tower_needs_its_config(tmp_path):
    _, tensors, args = written("qwen3_vl", tmp_path)
    with pytest.raises(ReshardError, match=r"vision tower.*--config"):
        read(tmp_path, tensors, args)


def test_a_family_with_centred_norms_may_have_been_trained_with_plain_ones(tmp_path):
    model, tensors, args = written("qwen3_next", tmp_path)
    plain = {name: tensors[name] + ("norm" in name) for name in tensors}
    result = read(tmp_path, plain, args | {"apply_layernorm_1p": False}, config=model)
    assert_same_bits(result, notation.weights("qwen3_next"))


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_wide_experts_of_gpt_oss_are_interleaved_again_bit_for_bit(tmp_path, dtype):
    """Past 64 rows they are computed, since a piece for each row would not fit in memory."""
    config = notation.golden("gpt_oss")["config"] | {"intermediate_size": 70}
    wider = {12: 70, 24: 140}
    weights = {}
    for name, array in notation.weights("gpt_oss").items():
        shape = [wider.get(n, n) if ".experts." in name else n for n in array.shape]
        weights[name] = random_bits(shape, ml_dtypes.bfloat16)
    save_file(tmp_path / "model/model.safetensors", weights)
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    ray_reshard.convert(tmp_path / "model", tmp_path / "megatron", to="megatron", tp=2, ep=2)
    ray_reshard.convert(
        tmp_path / "megatron", tmp_path / "hf", to="hf", dtype=dtype, memory="64MiB"
    )
    expected = {name: array.astype(dtype or array.dtype) for name, array in weights.items()}
    assert_same_bits(load_whole(tmp_path / "hf"), expected)

"""The largest mixtures of experts, at their published sizes, as sparse Hugging Face files."""

import json
import math

from benchmarks.models import write_safetensors

_TENSORS_IN_A_FILE = 565
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
KIMI_K2 = {
    "model_type": "kimi_k2",
    "num_hidden_layers": 61,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "vocab_size": 163840,
}
_QWEN3_5 = {
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "text_config": {
        "num_hidden_layers": 60,
        "full_attention_interval": 4,
        "hidden_size": 4096,
        "vocab_size": 248320,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 512,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    },
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "spatial_merge_size": 2,
        "out_hidden_size": 4096,
    },
}


def _mlps(modules, hidden):
    shapes = {}
    for module, width in modules:
        shapes[f"{module}.gate_proj"] = shapes[f"{module}.up_proj"] = (width, hidden)
        shapes[f"{module}.down_proj"] = (hidden, width)
    return shapes


def _deepseek_layer(config, dense):
    heads, count = config["num_attention_heads"], config["n_routed_experts"]
    linears = {
        "self_attn.q_a_proj": (1536, 7168),
        "self_attn.q_b_proj": (heads * 192, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, 7168),
        "self_attn.kv_b_proj": (heads * 256, 512),
        "self_attn.o_proj": (7168, heads * 128),
    }
    experts = ["mlp.shared_experts", *(f"mlp.experts.{number}" for number in range(count))]
    linears |= _mlps([("mlp", 18432)] if dense else [(expert, 2048) for expert in experts], 7168)
    tensors = {
        "input_layernorm.weight": ("BF16", (7168,)),
        "post_attention_layernorm.weight": ("BF16", (7168,)),
        "self_attn.q_a_layernorm.weight": ("BF16", (1536,)),
        "self_attn.kv_a_layernorm.weight": ("BF16", (512,)),
    }
    if not dense:
        tensors["mlp.gate.weight"] = ("BF16", (count, 7168))
        tensors["mlp.gate.e_score_correction_bias"] = ("F32", (count,))
    for name, shape in linears.items():
        if config["quantization_config"]:
            tensors[f"{name}.weight"] = ("F8_E4M3", shape)
            tensors[f"{name}.weight_scale_inv"] = ("F32", [math.ceil(n / 128) for n in shape])
        else:
            tensors[f"{name}.weight"] = ("BF16", shape)
    return tensors


def write_deepseek(folder, **changes):
    config = _DEEPSEEK | {"num_hidden_layers": 62} | changes
    vocabulary = ("BF16", (config["vocab_size"], 7168))
    tensors = {"model.embed_tokens.weight": vocabulary}
    for number in range(config["num_hidden_layers"]):
        layer = _deepseek_layer(config, dense=number < config["first_k_dense_replace"])
        tensors |= {f"model.layers.{number}.{name}": entry for name, entry in layer.items()}
    tensors |= {"model.norm.weight": ("BF16", (7168,)), "lm_head.weight": vocabulary}
    return _write(folder, tensors, config)


def _qwen_layer(linear):
    experts = ["mlp.shared_expert", *(f"mlp.experts.{number}" for number in range(512))]
    modules = _mlps([(expert, 1024) for expert in experts], 4096)
    modules |= {"mlp.gate": (512, 4096), "mlp.shared_expert_gate": (1, 4096)}
    modules |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (4096,))
    if linear:
        rows = {"qkv": 12288, "z": 8192, "a": 64, "b": 64}
        own = {f"in_proj_{name}": (count, 4096) for name, count in rows.items()}
        own |= {"conv1d": (12288, 1, 4), "norm": (128,), "out_proj": (4096, 8192)}
    else:
        own = {"q_proj": (16384, 4096), "k_proj": (512, 4096), "v_proj": (512, 4096)}
        own |= {"q_norm": (256,), "k_norm": (256,), "o_proj": (4096, 8192)}
    modules |= {f"{'linear' if linear else 'self'}_attn.{n}": shape for n, shape in own.items()}
    numbers = ["linear_attn.A_log", "linear_attn.dt_bias"] * linear
    return {f"{name}.weight": shape for name, shape in modules.items()} | dict.fromkeys(
        numbers, (64,)
    )


def write_qwen3_5(folder):
    """Qwen3.5-397B-A17B: gated delta net, 512 experts and a vision tower."""
    text = "model.language_model"
    shapes = dict.fromkeys([f"{text}.embed_tokens.weight", "lm_head.weight"], (248320, 4096))
    for number in range(60):
        layer = _qwen_layer(linear=number % 4 < 3)
        shapes |= {f"{text}.layers.{number}.{name}": shape for name, shape in layer.items()}
    block = {
        "attn.qkv": (3456, 1152),
        "attn.proj": (1152, 1152),
        "norm1": (1152,),
        "norm2": (1152,),
    }
    block |= {"mlp.linear_fc1": (4304, 1152), "mlp.linear_fc2": (1152, 4304)}
    tower = {f"blocks.{n}.{name}": shape for n in range(27) for name, shape in block.items()}
    tower |= {"merger.linear_fc1": (4608, 4608), "merger.linear_fc2": (4096, 4608)}
    tower |= {"merger.norm": (1152,), "patch_embed.proj": (1152, 3, 2, 16, 16)}
    for name, shape in tower.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    shapes |= {"model.visual.pos_embed.weight": (2304, 1152), f"{text}.norm.weight": (4096,)}
    return _write(folder, {name: ("BF16", shape) for name, shape in shapes.items()}, _QWEN3_5)


def _write(folder, tensors, config):
    items, weight_map = list(tensors.items()), {}
    starts = range(0, len(items), _TENSORS_IN_A_FILE)
    for number, start in enumerate(starts, 1):
        name = f"model-{number:05}-of-{len(starts):06}.safetensors"
        some = dict(items[start : start + _TENSORS_IN_A_FILE])
        write_safetensors(folder / name, some, sparse=True)
        weight_map |= dict.fromkeys(some, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder

"""Checkpoints with the names and shapes of real models."""

import json
import math
from pathlib import Path

import numpy as np

from benchmarks.harness import GIB, MIB

_WIDTHS = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


def llama_config(layers, width=4096, ffn=14336, heads=32, kv_heads=8, vocabulary=32000):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def llama_shapes(config):
    width, ffn = config["hidden_size"], config["intermediate_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    if "num_experts" in config:
        layer = _with_experts(layer, config)
    return {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        **{
            f"model.layers.{number}.{name}.weight": shape
            for number in range(config["num_hidden_layers"])
            for name, shape in layer.items()
        },
        "model.norm.weight": (width,),
        "lm_head.weight": (config["vocab_size"], width),
    }


def experts_config(layers=16, experts=128, width=1024, expert_width=128):
    """Return the config of a Qwen3-MoE. By default it has 6,144 expert matrices in 1.5 GiB."""
    return llama_config(layers, width, heads=8, kv_heads=2, vocabulary=4096) | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": width // 8,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": expert_width,
    }


def _with_experts(layer, config):
    width, narrow = config["hidden_size"], config["moe_intermediate_size"]
    shapes = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
    shapes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config["head_dim"],))
    shapes["mlp.gate"] = (config["num_experts"], width)
    for number in range(config["num_experts"]):
        expert = f"mlp.experts.{number}"
        shapes[f"{expert}.gate_proj"] = shapes[f"{expert}.up_proj"] = (narrow, width)
        shapes[f"{expert}.down_proj"] = (width, narrow)
    return shapes


def llama_405b_with_adam(layers=126):
    """Return the config, and the dtype and shape of each weight and of its two moments."""
    config = llama_config(layers, 16384, 53248, 128, 8, 128256)
    tensors = {}
    for name, shape in llama_shapes(config).items():
        tensors[name] = ("BF16", shape)
        tensors[f"{name}.exp_avg"] = tensors[f"{name}.exp_avg_sq"] = ("F32", shape)
    return config, tensors


def write_llama(folder, gib, noise=None):
    """Write one bf16 file with layers of Llama 3 8B, as many as reach that size."""
    layers = 1
    while 2 * sum(map(math.prod, llama_shapes(llama_config(layers)).values())) < gib * GIB:
        layers += 1
    return write_model(folder, llama_config(layers), noise)


def write_model(folder, config, noise=None):
    tensors = {name: ("BF16", shape) for name, shape in llama_shapes(config).items()}
    write_safetensors(Path(folder, "model.safetensors"), tensors, noise=noise)
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def header_of(tensors):
    """Return the header and the size of the data, for a dict of (dtype, shape) by name."""
    entries, position = {}, 0
    for name, (dtype, shape) in tensors.items():
        stop = position + math.prod(shape) * _WIDTHS[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, stop]}
        position = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, position


def write_safetensors(path, tensors, *, sparse=False, noise=None):
    """The data is `noise` again and again, or random bf16 values below 2. `sparse` makes a hole."""
    header, size = header_of(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        if not sparse:
            if noise is None:
                count = min(size + 1, 32 * MIB + 7)
                noise = np.random.default_rng(0).integers(0, 1 << 16, count, np.uint16) & 0xBFFF
            for _ in range(0, size, noise.nbytes):
                file.write(noise)
        file.truncate(len(header) + size)

"""Saves tiny models with bitsandbytes and ModelOpt, each beside what its library reads it as.

FOLDER/NAME is a model, and FOLDER/NAME.safetensors has its quantised weights as floats.
"""

import copy
import sys
from pathlib import Path

import bitsandbytes as bnb
import modelopt.torch.quantization as mtq
import peft
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

OUT = Path(sys.argv[1])
SIZES = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}
BITSANDBYTES = {
    "nf4": {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "o_proj"]},
    "nf4-nested": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"bnb_4bit_quant_type": "fp4"},
    "fp4-nested-in-bf16": {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_4bit": False, "load_in_8bit": True, "llm_int8_skip_modules": ["lm_head"]},
}
MODELOPT = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4-of-32": mtq.W4A8_NVFP4_FP8_CFG,
    "nvfp4-mlp": mtq.NVFP4_MLP_ONLY_CFG,
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-rows": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-blocks": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
}


def saved(name, kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(OUT / name)
    return OUT / name


def by_bitsandbytes(name, source, settings):
    stated = transformers.BitsAndBytesConfig(**{"load_in_4bit": True} | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=stated, device_map="cpu"
    )
    model.save_pretrained(OUT / name)
    values = {}
    for key, weight in model.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            state = copy.copy(weight.quant_state)
            state.dtype = torch.float32
            values[key] = bnb.functional.dequantize_4bit(weight.data, state)
        elif isinstance(weight, bnb.nn.Int8Params):
            values[key] = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    save_file(values, OUT / f"{name}.safetensors")
    return model


def with_adapter(name, model):
    """Save a QLoRA adapter, and the live model that holds it."""
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained(OUT / f"{name}-adapter")
    save_file(model.state_dict(), (live := OUT / f"{name}-live.safetensors"))
    (OUT / f"{name}-live").mkdir()
    live.rename(OUT / f"{name}-live/model.safetensors")
    settings.save_pretrained(OUT / f"{name}-live")
    model.config.save_pretrained(OUT / f"{name}-live")


def by_modelopt(name, source, settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    settings = copy.deepcopy(settings)
    if name == "modelopt-fp8":
        settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, settings, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=OUT / name)
    stored, values = load_file(OUT / name / "model.safetensors"), {}
    for key in (key for key in stored if key.endswith("weight_scale")):
        is_stack = key.endswith("_weight_scale")
        weight = key.removesuffix("_weight_scale" if is_stack else "_scale")
        values[weight] = read_by_modelopt(stored[weight], stored[key], stored.get(f"{key}_2"))
    save_file(values, OUT / f"{name}.safetensors")


def read_by_modelopt(codes, scale, scale_2):
    if scale_2 is not None and codes.ndim == 3:
        turned = (each.mT.contiguous() for each in (codes, scale))
        each = [read_by_modelopt(*pair, scale_2) for pair in zip(*turned, strict=True)]
        return torch.stack(each).mT.contiguous()
    if scale_2 is not None:
        shape = (len(codes), 2 * codes.shape[1])
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=scale_2, block_sizes={-1: shape[1] // scale.shape[1]}
        )
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
    scale = scale[:, 0, :, 0] if blocks else scale[:, None] if scale.ndim == 1 else scale
    return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale, block_sizes=blocks)


# Blocks of 64 run across the rows of `down_proj`, and the others have several blocks of scales.
ragged = saved("ragged", "llama", hidden_size=192, intermediate_size=202)
for name, settings in BITSANDBYTES.items():
    model = by_bitsandbytes(f"bitsandbytes-{name}", ragged, settings)
    if name in ("nf4-nested", "int8"):
        with_adapter(f"bitsandbytes-{name}", model)
llama = saved("llama", "llama", hidden_size=256, intermediate_size=512)
for name, settings in MODELOPT.items():
    by_modelopt(f"modelopt-{name}", llama, settings)
sizes = {"hidden_size": 64, "intermediate_size": 96, "intermediate_size_mlp": 64, "head_dim": 16}
llama4 = saved("llama4", "llama4_text", num_local_experts=4, num_key_value_heads=2, **sizes)
for name in ("nvfp4", "fp8"):
    by_modelopt(f"modelopt-{name}-stacks", llama4, MODELOPT[name])

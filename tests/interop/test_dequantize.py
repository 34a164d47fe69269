"""--dequantize gives the bits that torch does."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.quantized_hf_storage import QuantizedHuggingFaceStorageReader

import ray_reshard
from tests.support.families import logits, tiny_model

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def by_torch(weight, scales, block, dtype):
    spread = scales.float().repeat_interleave(block, 0).repeat_interleave(block, 1)
    return (weight.float() * spread[: weight.shape[0], : weight.shape[1]]).to(dtype)


def assert_same_bits(actual, expected):
    """torch itself gives a NaN other bits on other processors."""
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = (t.masked_fill(t.isnan(), 0).view(torch.uint8) for t in (actual, expected))
    assert torch.equal(actual, expected)


def save(folder, tensors, config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_code_with_scales_of_every_kind(tmp_path, dtype):
    torch.manual_seed(0)
    tensors = {}
    for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"):
        for scale_kind in ("float32", "bfloat16", "float16", "float8_e8m0fnu"):
            codes = torch.randint(256, (576, 1000), dtype=torch.uint8)
            # Down to results that are subnormal or zero.
            scales = torch.exp2(-torch.rand(5, 8) * torch.tensor([[8], [16], [30], [126], [140]]))
            name = f"{kind}.{scale_kind}.weight"
            tensors[name] = codes.view(getattr(torch, f"float8_{kind}"))
            tensors[f"{name}_scale_inv"] = scales.to(getattr(torch, scale_kind))
    source = save(tmp_path / "in", tensors, {"quantization_config": BLOCKS})
    ray_reshard.convert(source, tmp_path / "out", dequantize=True, dtype=dtype)
    results = load_file(tmp_path / "out/model.safetensors")
    assert len(results) == 16
    for name, result in results.items():
        scales = tensors[f"{name}_scale_inv"]
        assert_same_bits(result, by_torch(tensors[name], scales, 128, getattr(torch, dtype)))


def test_it_agrees_with_the_reader_that_torchtitan_uses_for_deepseek(tmp_path):
    torch.manual_seed(0)
    tensors = {
        "w.weight": (torch.randn(576, 300) * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "w.weight_scale_inv": torch.rand(5, 3) / 1000,
    }
    source = save(tmp_path / "in", tensors, {"quantization_config": BLOCKS})
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    theirs, ours = ({"w.weight": torch.empty(576, 300, dtype=torch.bfloat16)} for _ in range(2))
    dcp.load(theirs, storage_reader=QuantizedHuggingFaceStorageReader(str(source)))
    ray_reshard.convert(source, tmp_path / "out", to="dcp", fsdp=7, dequantize=True)
    dcp.load(ours, checkpoint_id=tmp_path / "out")
    assert_same_bits(ours["w.weight"], theirs["w.weight"])


def test_an_fp8_deepseek_loads_as_a_plain_model(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path / "plain")
    plain, stored = load_file(tmp_path / "plain/model.safetensors"), {}
    for name, tensor in plain.items():
        stored[name] = tensor
        if "_proj" in name and tensor.ndim == 2:
            scales = (torch.rand([-(-length // 5) for length in tensor.shape]) + 1) / 100
            unscaled = tensor / by_torch(torch.ones_like(tensor), scales, 5, torch.float32)
            stored |= {name: unscaled.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            plain[name] = by_torch(stored[name], scales, 5, torch.float32)
    assert len(stored) > len(plain)
    config = json.loads((tmp_path / "plain/config.json").read_text())
    quantised = config | {"quantization_config": BLOCKS | {"weight_block_size": [5, 5]}}
    source = save(tmp_path / "fp8", stored, quantised)
    ray_reshard.convert(source, tmp_path / "out", to="hf", dequantize=True, dtype="fp32")
    ours, theirs = map(
        transformers.AutoModelForCausalLM.from_pretrained,
        (tmp_path / "out", save(tmp_path / "expected", plain, config)),
    )
    assert torch.equal(logits(ours), logits(theirs))

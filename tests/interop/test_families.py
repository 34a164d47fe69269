"""Every family against a model that transformers saved, and --dtype against torch."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FAMILIES, MIXTURES, logits, tiny_model
from tests.support.models import Bench
from tests.support.tensors import assert_same_bits, load_whole


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_twice_and_back_to_hf(tmp_path, family, fuse):
    bench, model = Bench(tmp_path), tiny_model(family)
    model.save_pretrained(tmp_path / "source")
    ep = 2 if family in MIXTURES else None
    sharded = bench.convert(tmp_path / "source", tp=4, pp=2, ep=ep, fuse=fuse)
    merged = bench.convert(bench.convert(sharded, tp=2, fsdp=3), to="hf")
    assert_same_bits(load_whole(merged), load_whole(tmp_path / "source"))
    torch.testing.assert_close(logits(loaded(merged)), logits(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trainers_state_dict_becomes_what_transformers_saves(tmp_path, family):
    """In memory, experts are packed and a tied head has a name of its own."""
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "saved")
    torch.save({"model": model.state_dict(), "step": 7}, tmp_path / "state.pt")
    merged = Bench(tmp_path).convert(tmp_path / "state.pt", to="hf", config=tmp_path / "saved")
    assert_same_bits(load_whole(merged), load_whole(tmp_path / "saved"))


def test_a_type_with_no_family_passes_through(tmp_path):
    config = AutoConfig.for_model(
        "olmo", vocab_size=101, hidden_size=32, intermediate_size=48, num_hidden_layers=1
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    config.save_pretrained(tmp_path)
    torch.save({"model": model.state_dict()}, tmp_path / "state.pt")
    merged = Bench(tmp_path / "out").convert(tmp_path / "state.pt", to="hf")
    torch.testing.assert_close(logits(loaded(merged)), logits(model))


def test_a_cast_model_loads_in_its_new_dtype(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path / "source")
    folder = Bench(tmp_path).convert(tmp_path / "source", to="hf", dtype="bf16")
    assert loaded(folder).dtype == torch.bfloat16
    written = load_file(folder / "model.safetensors")
    spared = tuple(loaded(folder)._keep_in_fp32_modules_strict)
    assert "e_score_correction_bias" in spared
    for name, tensor in load_file(tmp_path / "source/model.safetensors").items():
        expected = tensor if name.endswith(spared) else tensor.bfloat16()
        torch.testing.assert_close(written[name], expected, atol=0, rtol=0)


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32", "float64"])
def test_rounding_is_torchs(tmp_path, target):
    """Every 16-bit pattern, and wider numbers at and around each tie."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    tensors = {"bf16": patterns.view(torch.bfloat16), "fp16": patterns.clone().view(torch.float16)}
    ties = torch.cat([(t.double()[1:] + t.double()[:-1]) / 2 for t in tensors.values()])
    for name, exact in (("fp32", ties.float()), ("fp64", ties)):
        tensors[name] = torch.stack([exact, exact.nextafter(exact * 2), exact.nextafter(exact / 2)])
    for tensor in tensors.values():  # A value that overflows stops the run, as other tests show.
        tensor[tensor.isfinite() & tensor.to(getattr(torch, target)).isinf()] = 0
    save_file(tensors, tmp_path / "source.safetensors")
    folder = Bench(tmp_path / "out").convert(tmp_path / "source.safetensors", dtype=target)
    for name, actual in load_file(folder / "model.safetensors").items():
        expected = tensors[name].to(getattr(torch, target))
        numbers = ~expected.isnan()
        assert torch.equal(actual.isnan(), ~numbers), name
        assert torch.equal(
            actual[numbers].view(torch.uint8), expected[numbers].view(torch.uint8)
        ), name

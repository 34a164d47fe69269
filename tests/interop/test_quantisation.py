"""compressed-tensors and transformers make quantised models, and load ours."""

import json
from itertools import product

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ray_reshard
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.options import SCHEMES
from tests.support.models import Bench
from tests.support.quantised import FORMS, quantised
from tests.support.tiny_models import logits, tiny_model

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
PRESETS = ["FP8_BLOCK", "FP8_DYNAMIC", "FP8", "W8A8", "W8A16", "W4A16", "W4A16_ASYM"]
PRESETS += ["MXFP4A16", "NVFP4A16", "MXFP8"]


def model_of(kind="qwen3", **changes):
    model = tiny_model(kind, **SIZES | changes)
    for parameter in model.parameters():
        parameter.data *= 0.2 if parameter.ndim > 1 else 1
    return model.to(torch.bfloat16)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def compress(model, preset, folder):
    """Round to nearest, with the library's own scales."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        weight, scale = module.weight.data, module.weight_scale
        rows, columns = (*scale.shape, 1)[:2]
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        overall = None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, overall)
        scale.data = found[0].reshape(scale.shape).to(scale.dtype)
        if not scheme.weights.symmetric:
            module.weight_zero_point.data = found[1]
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def decompressed(folder):
    config = QuantizationConfig.model_validate(
        json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    (scheme,), modules = config.config_groups.values(), {}
    for name, tensor in weights_of(folder).items():
        module, _, leaf = name.rpartition(".")
        modules.setdefault(module, {})[leaf] = tensor
    library = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    return {
        f"{name}.weight": (library.decompress(parts, scheme) if len(parts) > 1 else parts)[
            "weight"
        ].bfloat16()
        for name, parts in modules.items()
    }


def assert_within_a_unit(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)


def loaded(folder, **options):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, found = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **options
    )
    assert not any(found.values()), found
    return model


@pytest.mark.parametrize("preset", PRESETS)
def test_what_compressed_tensors_makes(tmp_path, preset):
    bench, theirs = Bench(tmp_path), tmp_path / "theirs"
    model_of().save_pretrained(tmp_path / "plain")
    compress(model_of(), preset, theirs)
    cut = bench.convert(theirs, tp=2, pp=2)
    assert ray_reshard.diff(theirs, bench.convert(cut, to="hf")).equal
    assert_within_a_unit(
        weights_of(bench.convert(cut, to="hf", dequantize=True)), decompressed(theirs)
    )

    ours = bench.convert(tmp_path / "plain", to="hf", quantize=theirs)
    forms = [{n: (t.dtype, t.shape) for n, t in weights_of(f).items()} for f in (ours, theirs)]
    assert forms[0] == forms[1]
    plain = weights_of(tmp_path / "plain")
    ours_off, theirs_off = (
        sum((back[name].float() - plain[name].float()).square().sum() for name in plain)
        for back in (decompressed(ours), decompressed(theirs))
    )
    assert ours_off <= 1.02 * theirs_off


@pytest.mark.parametrize(
    ("kind", "scheme"), [*product(["llama", "qwen3_moe", "gemma3"], SCHEMES), ("mistral3", "fp8")]
)
def test_transformers_loads_what_we_quantise(tmp_path, caplog, kind, scheme):
    changes = {"llama": {"tie_word_embeddings": True}, "qwen3_moe": {"moe_intermediate_size": 128}}
    if kind in ("gemma3", "mistral3"):
        model = tiny_model(kind, **{f"text_config.{key}": n for key, n in SIZES.items()}).bfloat16()
    else:
        model = model_of(kind, **changes[kind])
    model.save_pretrained(tmp_path / "plain")
    bench = Bench(tmp_path)
    ours = bench.convert(tmp_path / "plain", to="hf", quantize=scheme)
    expected = loaded(bench.convert(ours, to="hf", dequantize=True))
    if (kind, scheme) == ("qwen3_moe", "nvfp4"):
        assert "ignores the global scales" in caplog.text
        assert_within_a_unit(weights_of(bench.convert(ours, dequantize=True)), decompressed(ours))
        return
    if kind == "mistral3":  # Rounding this model's activations alone moves its logits by 10%.
        config = json.loads((ours / "config.json").read_text())
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
        (ours / "config.json").write_text(json.dumps(config))
    actual = loaded(ours)
    # The scales are applied in the first pass, and activations may be rounded too.
    error = (logits(actual) - logits(expected)).float().norm() / logits(expected).float().norm()
    assert error < 0.1
    state = actual.state_dict()
    for name, tensor in expected.state_dict().items():
        assert_within_a_unit(state[name], tensor)


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [("llama4", []), ("llama4", ["*.experts"]), ("qwen3_vl_moe", ["*.experts"])],
)
def test_stacked_experts_as_transformers_can_load_them(tmp_path, caplog, kind, skipped):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "plain")
    bench = Bench(tmp_path)
    ours = bench.convert(tmp_path / "plain", to="hf", quantize="int4", skip_quantize=skipped)
    assert "transformers 5" not in caplog.text
    expected = logits(loaded(bench.convert(ours, to="hf", dequantize=True))).float()
    assert (logits(loaded(ours)) - expected).norm() < 0.1 * expected.norm()


def test_transformers_has_no_place_for_other_experts_one_by_one(tmp_path, caplog):
    tiny_model("granitemoe").save_pretrained(tmp_path / "plain")
    ours = Bench(tmp_path).convert(tmp_path / "plain", to="hf", quantize="int4")
    assert "finds no place for these experts" in caplog.text
    with pytest.raises(AssertionError, match="missing_keys"):
        loaded(ours)


def test_gpt_oss_goes_to_its_published_form_and_back(tmp_path):
    model_of("gpt_oss", intermediate_size=64).save_pretrained(tmp_path / "plain")
    bench = Bench(tmp_path)
    ours = bench.convert(tmp_path / "plain", to="hf", quantize="mxfp4")
    packed, back = weights_of(ours), weights_of(bench.convert(ours, to="hf", dequantize=True))
    stacks = [name.removesuffix("_blocks") for name in packed if name.endswith("_blocks")]
    assert len(stacks) > 1
    for name in stacks:
        theirs = convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"])
        assert torch.equal(back[name], theirs)
    state = loaded(ours, quantization_config=transformers.Mxfp4Config(dequantize=True)).state_dict()
    assert all(torch.equal(state[name], back[name]) for name in stacks)


def test_awq_as_compressed_tensors_reads_it(tmp_path):
    bench = Bench(tmp_path)
    source = bench.source(*quantised(FORMS["awq"]))
    converter = AutoAWQConverter(group_size=32)
    (scheme,) = converter.update_config(None).config_groups.values()
    theirs = converter.process(weights_of(source))
    ours = weights_of(bench.convert(source, dequantize=True, dtype="fp16"))
    for name in (name for name in ours if "_proj" in name):
        parts = {
            leaf: theirs[name.removesuffix("weight") + leaf]
            for leaf in ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
        }
        expected = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)
        assert torch.equal(ours[name], expected["weight"])


@pytest.mark.parametrize("form", ["deepseek v4 fp4", "deepseek v4 fp8"])
def test_deepseek_v4_as_transformers_reads_it(tmp_path, form):
    bench = Bench(tmp_path)
    source = bench.source(*quantised(FORMS[form]))
    stored, ours = weights_of(source), weights_of(bench.convert(source, dequantize=True))
    for name in (name for name in ours if "_proj" in name):
        parts = {
            "weight": stored[name],
            "weight_scale_inv": stored[name.removesuffix("weight") + "scale"],
        }
        assert torch.equal(ours[name], Fp8Dequantize(None).convert(parts)["weight"])


def test_conv1d_layers_are_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "plain")
    with pytest.raises(UnsupportedError, match="Conv1D"):
        ray_reshard.convert(tmp_path / "plain", tmp_path / "out", to="hf", quantize="fp8")

"""Which weights --quantize takes, and what it says. vLLM judges them in tests/interop/."""

import json
import re

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import UnsupportedError, UsageError
from ray_reshard.options import SCHEMES
from scripts import serving_page
from tests.golden import notation
from tests.support.command import run
from tests.support.quantised import BF16, floats
from tests.support.tensors import assert_same_bits, load_whole

WHOLE_BLOCKS = {"hidden": 128, "heads": 4, "kv_heads": 2, "head": 128, "ffn": 512, "layers": 2}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def golden(bench, case):
    shapes = {name: array.shape for name, array in notation.weights(case).items()}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.05, shape).astype(BF16) for name, shape in shapes.items()}
    return tensors, bench.source(tensors, notation.golden(case)["config"])


@pytest.mark.parametrize(
    ("sizes", "name"), [({"head": 96}, "k_proj"), ({"ffn": 2112}, "gate_proj")]
)
def test_fp8_refuses_branches_that_are_no_whole_blocks(bench, tmp_path, sizes, name):
    source = bench.source(*floats(**WHOLE_BLOCKS | sizes))
    result = run("convert", source, tmp_path / "out", "--quantize", "fp8", status=1)
    assert re.search(f"{name}.*Use --quantize fp8-channel", result.stderr, re.DOTALL)
    assert not (tmp_path / "out").exists()
    assert ray_reshard.plan(source, quantize="fp8", skip_quantize=[f"*.{name}"]).quantization


def test_a_type_without_a_family_has_the_branches_that_vllm_fuses(bench):
    config = {"model_type": "bloom", "num_attention_heads": 2, "num_hidden_layers": 1}
    name = "transformer.h.0.self_attention.query_key_value.weight"
    source = bench.source({name: np.ones((3 * 192, 192), BF16)}, config)
    with pytest.raises(UnsupportedError, match=r"query_key_value.* has 192"):
        bench.convert(source, quantize="fp8")


def test_what_vllm_loads_unquantised_stays(bench):
    _, source = golden(bench, "deepseek_v32")
    result = ray_reshard.plan(source, quantize="fp8-channel").quantization
    assert "vLLM" in result.kept["model.layers.0.self_attn.indexer.weights_proj.weight"]
    assert "model.layers.0.self_attn.indexer.wq_b.weight" in result.rounded


@pytest.mark.parametrize(
    "case", ["llama4", "gemma4_text-routed", "qwen3_vl_moe", "granitemoehybrid", "mistral4"]
)
@pytest.mark.parametrize("cut", [{"to": "hf"}, {"ep": 2, "pp": 2}], ids=str)
def test_stacked_experts_are_rounded_one_by_one_and_come_back_stacked(bench, case, cut):
    tensors, source = golden(bench, case)
    target = bench.convert(source, quantize="fp8-channel", **cut)
    stored = bench.whole(target, to="hf")
    experts = [name for name in stored if re.search(r"experts\.3\.\w+_proj\.weight$", name)]
    assert {stored[name].dtype.name for name in experts} == {"float8_e4m3fn"}
    assert {name.split(".")[-2] for name in experts} == {"gate_proj", "up_proj", "down_proj"}
    back = bench.whole(target, to="hf", dequantize=True)
    assert back.keys() == tensors.keys()
    assert ray_reshard.diff(source, target, dequantize=True, atol=1e-3, rtol=0.08).equal
    for name, array in tensors.items():
        np.testing.assert_allclose(back[name].astype("f4"), array.astype("f4"), 0.08, 1e-3)
    assert_same_bits(bench.whole(source, to="hf", quantize=bench.convert(target, to="hf")), stored)


def test_skipped_experts_stay_stacked_and_are_listed_as_servers_ask(bench, caplog):
    tensors, source = golden(bench, "granitemoe")
    target = bench.convert(source, to="hf", quantize="int8", skip_quantize=["*.input_linear"])
    stacks = {name: array for name, array in load_whole(target).items() if array.ndim == 3}
    assert_same_bits(stacks, {name: array for name, array in tensors.items() if array.ndim == 3})
    assert "output_linear" in caplog.text
    ignored = config_of(target)["quantization_config"]["ignore"]
    asked = "model.layers.1.block_sparse_moe.experts.0.gate_proj"
    assert any(re.match(entry[3:], asked) for entry in ignored if entry.startswith("re:"))


def test_a_text_model_lists_the_experts_that_stay_under_its_own_names(bench):
    _, source = golden(bench, "qwen3_vl_moe")
    whole = bench.convert(source, to="hf", quantize="int8", skip_quantize=["*.1.mlp.experts"])
    ignored = config_of(bench.convert(whole, to="hf", part="text"))["quantization_config"]["ignore"]
    patterns = [entry[3:] for entry in ignored if entry.startswith("re:")]
    asked = [f"model.layers.{layer}.mlp.experts.0.gate_proj" for layer in (0, 1)]
    assert [any(re.match(each, name) for each in patterns) for name in asked] == [False, True]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_skip_quantize_leaves_modules_and_what_is_fused_with_them(bench, scheme):
    tensors, config = floats(**WHOLE_BLOCKS)
    source, globs = bench.source(tensors, config), ["model.layers.0", "*.k_proj"]
    target = bench.convert(source, to="hf", quantize=scheme, skip_quantize=globs)
    stored = load_whole(target)
    rounded = {n for n in tensors if n not in stored or stored[n].tobytes() != tensors[n].tobytes()}
    modules = ("self_attn.o", "mlp.gate", "mlp.up", "mlp.down")
    assert rounded == {f"model.layers.1.{module}_proj.weight" for module in modules}
    settings = config_of(target)["quantization_config"]
    listed = settings.get("ignore") or settings["modules_to_not_convert"]
    assert {f"model.layers.1.self_attn.{kind}_proj" for kind in "qkv"} <= {*listed}
    assert ray_reshard.diff(source, target, quantize=scheme, skip_quantize=globs).equal


@pytest.mark.parametrize(("group", "degrees"), [(32, [1, 2, 4]), (128, [1, 2])])
def test_group_size_sets_the_scales_and_the_degrees(bench, tmp_path, group, degrees):
    source = bench.source(*floats(**WHOLE_BLOCKS | {"ffn": 256}))
    report = ray_reshard.convert(source, tmp_path / "out", quantize="int4", group_size=group)
    scales = load_whole(tmp_path / "out")["model.layers.0.mlp.down_proj.weight_scale"]
    assert scales.shape == (128, 256 // group)
    (stated,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert (stated["weights"]["group_size"], report.quantization.tp) == (group, degrees)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"skip_quantize": ["*"]}, UsageError, "needs --quantize"),
        ({"quantize": "int8", "skip_quantize": ["q_proj"]}, UsageError, "matches no matrix"),
        ({"quantize": "int8", "skip_quantize": ["*"]}, UnsupportedError, "nothing to round"),
        ({"quantize": "nvfp4", "group_size": 32}, UsageError, "needs --quantize int4"),
        ({"quantize": "int4", "group_size": 48}, UsageError, "32, 64 or 128"),
        ({"quantize": "int4", "group_size": 128}, UnsupportedError, "down_proj.*--group-size 64"),
    ],
)
def test_controls_that_cannot_apply_are_refused(bench, options, error, text):
    with pytest.raises(error, match=text):
        bench.convert(bench.source(*floats()), **options)


def test_plan_and_convert_say_what_becomes_of_the_model(bench, tmp_path):
    tensors, config = floats(**WHOLE_BLOCKS | {"ffn": 256})
    source, options = bench.source(tensors, config), ("--quantize", "fp8", "--skip-quantize")
    shown = run("plan", source, *options, "*.o_proj").stdout
    assert re.search(r"rounded +12 weights: .*layers\.\*\.mlp\.down_proj", shown)
    assert re.search(r"stays +2 weights: .*o_proj.*--skip-quantize", shown)
    assert re.search(r"stays +1 weight: .*embed_tokens.*an embedding", shown)
    ending = run("convert", source, tmp_path / "out", *options, "*.o_proj").stdout
    assert ending.endswith("It can be served at TP 1, 2.\n")
    result = ray_reshard.plan(source, quantize="fp8", skip_quantize=["*.o_proj"]).quantization
    assert result.bytes_before == sum(array.nbytes for array in tensors.values())
    assert result.bytes_after == sum(a.nbytes for a in load_whole(tmp_path / "out").values())


def test_the_table_of_what_serves_where_is_the_generated_one():
    assert serving_page.table() in serving_page.PAGE.read_text()

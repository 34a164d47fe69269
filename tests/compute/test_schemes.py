"""Models in every scheme are copied, cut, dequantized and imitated."""

import json
from itertools import product

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, UnsupportedError
from tests.support.quantised import (
    BF16,
    E8M0,
    FORMS,
    e2m1,
    exponents,
    floats,
    meaning,
    nibbles,
    quantised,
    times,
)
from tests.support.tensors import assert_same_bits, load_ranks, load_whole

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
UP = "model.layers.0.mlp.up_proj"


@every_form
@pytest.mark.parametrize(("dtype", "memory"), [(np.float32, "64KiB"), (BF16, None)])
def test_dequantized(bench, form, dtype, memory):
    tensors, config = quantised(form, layers=1)
    options = {"to": "hf", "dequantize": True, "dtype": np.dtype(dtype).name, "memory": memory}
    target = bench.convert(bench.source(tensors, config), **options)
    assert_same_bits(load_whole(target), meaning(form, tensors, dtype))
    assert "quantization_config" not in json.loads((target / "config.json").read_text())


@every_form
def test_each_rank_holds_its_share_of_the_weights_and_all_comes_back(bench, form):
    tensors, config = quantised(form)
    source = bench.source(tensors, config)
    plain = bench.source(meaning(form, tensors), floats()[1])
    cut = bench.convert(source, tp=2, pp=2)
    for rank, expected in zip(load_ranks(cut), bench.ranks(plain, tp=2, pp=2), strict=True):
        assert_same_bits(meaning(form, rank), expected)
    assert ray_reshard.diff(source, cut).equal
    assert_same_bits(bench.whole(cut, to="hf"), tensors)
    assert_same_bits(ray_reshard.load(source, tp=2, pp=2, rank=3), load_ranks(cut)[3])


@pytest.mark.parametrize("name", ["int4 with zero points", "gptq", "awq", "mxfp4", "nvfp4"])
def test_packed_branches_are_fused_and_parted_again(bench, name):
    form = FORMS[name]
    tensors, config = quantised(form, layers=1)
    plain = bench.source(meaning(form, tensors), floats(layers=1)[1])
    cut = bench.convert(bench.source(tensors, config), tp=2, fuse=True)
    for rank, expected in zip(load_ranks(cut), bench.ranks(plain, tp=2, fuse=True), strict=True):
        assert_same_bits(meaning(form, rank), expected)
    assert_same_bits(bench.whole(cut, to="hf"), tensors)


def test_branches_with_other_orders_of_columns_are_not_fused(bench):
    source = bench.source(*quantised(FORMS["gptq in activation order"]))
    with pytest.raises(DamagedCheckpointError, match="differ in g_idx"):
        bench.convert(source, fuse=True)


@pytest.mark.parametrize(
    "name", ["int4", "gptq", "awq", "mxfp4", "int8 in groups with zero points"]
)
def test_a_cut_through_a_group_is_refused_with_the_degrees_that_work(bench, name):
    with pytest.raises(LayoutError, match=r"down_proj.*inside a \w+ of 32.*--tp can be 1, 2\."):
        bench.convert(bench.source(*quantised(FORMS[name])), tp=4)


def test_packed_weights_are_checked_against_the_family(bench):
    tensors, config = quantised(FORMS["awq"])
    with pytest.raises(LayoutError, match=r"\[192, 128\].*\[256, 128\]"):
        bench.convert(bench.source(tensors, config | {"intermediate_size": 256}), to="hf")
    lacking = {name: array for name, array in tensors.items() if UP not in name}
    with pytest.raises(LayoutError, match=rf"{UP}.*missing"):
        bench.convert(bench.source(lacking, config), to="hf")
    del tensors[f"{UP}.qzeros"]
    with pytest.raises(UnsupportedError, match=rf"{UP}.qzeros' is missing"):
        bench.convert(bench.source(tensors, config), to="hf")


def test_packed_experts_are_dealt_out_and_counted_as_stored(bench, tmp_path):
    tensors, config = floats(layers=1)
    mlp = {name: tensors.pop(name) for name in list(tensors) if ".mlp." in name}
    for expert, (name, array) in product(range(4), mlp.items()):
        tensors[name.replace("mlp.", f"mlp.experts.{expert}.")] = np.roll(array, expert)
    tensors["model.layers.0.mlp.gate.weight"] = tensors["lm_head.weight"][:4]
    config |= {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 192}
    source = bench.convert(bench.source(tensors, config), quantize="mxfp4")
    plain = bench.convert(source, dequantize=True, dtype="fp32")
    ranks = bench.ranks(source, ep=2, tp=2)
    for rank, expected in zip(ranks, bench.ranks(plain, ep=2, tp=2), strict=True):
        assert_same_bits(meaning(FORMS["mxfp4"], rank), expected)
    (choice,) = (c for c in ray_reshard.layouts(source, devices=4).workable if c.ep == c.tp == 2)
    assert choice.bytes_per_rank == sum(array.nbytes for array in ranks[0].values())
    for options in ({"tp": 2}, {"tp": 2, "dequantize": True}, {"ep": 2, "quantize": "nvfp4"}):
        assert ray_reshard.plan(source, explain=True, html=tmp_path / "plan.html", **options).steps


def test_a_rule_for_a_weight_cuts_its_packed_parts(bench):
    tensors, config = quantised(FORMS["awq"], layers=1)
    rules = [{"match": "*.up_proj.weight", "shard": ["tp", None]}, {"match": "*"}]
    ranks = bench.ranks(bench.source(tensors, config), layout={"mesh": {"tp": 2}, "rules": rules})
    halves = [meaning(FORMS["awq"], rank)[f"{UP}.weight"] for rank in ranks]
    whole = meaning(FORMS["awq"], tensors)[f"{UP}.weight"]
    np.testing.assert_array_equal(np.concatenate(halves), whole)


@every_form
def test_a_fine_tune_takes_the_form_of_a_quantised_model(bench, form):
    tensors, config = quantised(form, layers=1)
    tuned, plain_config = floats(seed=5, layers=1)
    target = bench.convert(
        bench.source(tuned, plain_config), to="hf", quantize=bench.source(tensors, config)
    )
    result = load_whole(target)
    assert {n: (a.dtype, a.shape) for n, a in result.items()} == {
        n: (a.dtype, a.shape) for n, a in tensors.items()
    }
    assert json.loads((target / "config.json").read_text()) == config
    # The error is a step over the root of 12, and a group reaches about 2.4 deviations.
    limit = 0.5 if form is FORMS["int2"] else 0.125
    for name, array in meaning(form, result).items():
        exact = tuned[name].astype("f4")
        assert np.linalg.norm(array - exact) <= limit * np.linalg.norm(exact), name


@pytest.mark.parametrize("name", ["modelopt nvfp4", "modelopt fp8"])
@pytest.mark.parametrize("leaf", ["pre_quant_scale", "svdquant_lora_a"])
def test_a_weight_that_means_nothing_without_more_tensors_is_not_dequantized(bench, name, leaf):
    tensors, config = quantised(FORMS[name], layers=1)
    source = bench.source(tensors | {f"{UP}.{leaf}": np.ones(128, BF16)}, config)
    with pytest.raises(UnsupportedError, match=rf"{UP}.{leaf}' is no part"):
        bench.convert(source, dequantize=True)


def test_the_experts_of_gpt_oss(bench):
    rng, name = np.random.default_rng(0), "mlp.experts.down_proj"
    blocks, scales = nibbles(rng, 3, 40, 2, 16), exponents(rng, 3, 40, 2)
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    source = bench.source({f"{name}_blocks": blocks, f"{name}_scales": scales}, config)
    expected = times(e2m1(blocks.reshape(3, 40, 32)), scales.view(E8M0)).transpose(0, 2, 1)
    assert_same_bits(bench.whole(source, dequantize=True), {name: expected.astype(BF16)})
    layout = {"mesh": {"ep": 3, "tp": 2}, "rules": [{"match": name, "shard": ["ep", "tp", None]}]}
    last = {f"{name}_blocks": blocks[2:, :, 1:], f"{name}_scales": scales[2:, :, 1:]}
    assert_same_bits(bench.ranks(source, layout=layout)[-1], last)


@pytest.mark.parametrize(
    ("settings", "leaves"),
    [
        ({"quant_method": "bitsandbytes"}, {"weight": "u1", "weight.absmax": "f4"}),
        ({"group_size": 64, "bits": 4}, {"weight": "u4", "scales": "f4", "biases": "f4"}),
        ({"quant_method": "aqlm"}, {"codes": "i2", "codebooks": "f4", "scales": "f4"}),
        (
            {"quant_method": "awq", "version": "gemv"},
            {"qweight": "i4", "qzeros": "i4", "scales": "f4"},
        ),
    ],
)
def test_an_unknown_scheme_is_copied_whole_and_never_cut_or_cast(bench, settings, leaves):
    def make(rng, rows, columns):
        return {leaf: rng.uniform(0, 99, (rows, 4)).astype(kind) for leaf, kind in leaves.items()}

    tensors, config = quantised(FORMS["awq"]._replace(settings=settings, make=make))
    source = bench.source(tensors, config)
    cast = {n: a if "_proj" in n else a.astype(np.float16) for n, a in tensors.items()}
    assert_same_bits(bench.whole(source, to="hf"), tensors)
    assert_same_bits(bench.whole(source, to="hf", dtype="fp16"), cast)
    for options in ({"tp": 2}, {"dequantize": True}, {"quantize": "fp8"}, {"to": "vllm"}):
        with pytest.raises(UnsupportedError, match="_proj"):
            bench.convert(source, **options)


@pytest.mark.parametrize(
    ("name", "leaf", "value", "message"),
    [("gptq", "g_idx", 99, "group index outside"), ("int4", "weight_shape", 125, "inside a word")],
)
def test_parts_that_contradict_the_rest_stop_the_run(bench, name, leaf, value, message):
    tensors, config = quantised(FORMS[name], layers=1)
    tensors[f"{UP}.{leaf}"][-1] = value
    with pytest.raises(DamagedCheckpointError, match=rf"{UP}.*{message}"):
        bench.convert(bench.source(tensors, config), dequantize=True)

"""Shapes, storage types and damage that models from the real bitsandbytes do not show."""

import json
import math

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, UnsupportedError
from tests.support.quantised import BF16, lanes, nibbles, small
from tests.support.tensors import assert_same_bits

STATE = "w.weight.quant_state.bitsandbytes__nf4"
CONFIG = {"quantization_config": {"quant_method": "bitsandbytes"}}


def text(**state):
    return np.frombuffer(json.dumps(state).encode(), "u1")


def four_bits(shape, block=64, storage="u1", nested=True, name="w.weight"):
    """Return the stored tensors, and what they mean."""
    rng, size, width = np.random.default_rng(0), math.prod(shape), np.dtype(storage).itemsize
    codes, table = nibbles(rng, -(-size // (2 * width)), width), rng.uniform(-1, 1, 16).astype("f4")
    scales = small(rng, blocks := -(-size // block), dtype="f4")
    state = {"quant_type": "nf4", "blocksize": block, "dtype": "bfloat16", "shape": shape}
    parts = {"": codes.view(storage), ".absmax": scales, ".quant_map": table}
    if nested:
        inner, outer = nibbles(rng, blocks), small(rng, -(-blocks // 256), dtype="f4")
        levels = rng.uniform(-1, 1, 256).astype("f4")
        parts |= {".absmax": inner, ".nested_absmax": outer, ".nested_quant_map": levels}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.03}
        scales = levels[inner] * outer.repeat(256)[:blocks] + np.float32(0.03)
    parts[".quant_state.bitsandbytes__nf4"] = text(**state)
    values = table[lanes(codes.ravel(), 4, [1, 0])[:size]] * scales.repeat(block)[:size]
    return {name + leaf: part for leaf, part in parts.items()}, values.reshape(shape)


@pytest.mark.parametrize("memory", [None, "128KiB"])
def test_weights_of_any_shape_block_and_storage(bench, memory):
    cases = [
        ((301, 333), 64, "u1", True),
        ((5, 7), 64, "f4", False),
        ((3, 40, 256), 32, BF16, True),
        ((96, 1024), 4096, np.float16, True),
        ((16, 8192), 128, "u1", False),
    ]
    tensors, expected = {}, {}
    for number, case in enumerate(cases):
        name = "experts.up_proj" if len(case[0]) == 3 else f"{number}.weight"
        parts, expected[name] = four_bits(*case, name=name)
        tensors |= parts
    found = bench.whole(bench.source(tensors), dequantize=True, dtype="fp32", memory=memory)
    assert_same_bits(found, expected)


def test_columns_are_cut_where_blocks_run_across_rows(bench):
    tensors, values = four_bits((70, 202))
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "*", "shard": [None, "tp"]}]}
    ranks = bench.ranks(bench.source(tensors, CONFIG), dequantize=True, layout=layout)
    assert_same_bits(ranks[1], {"w.weight": values[:, 101:].astype(BF16)})


def test_only_codes_count_as_parameters_and_no_part_is_cast(bench):
    tensors, _ = four_bits((8, 64), storage=BF16)
    source = bench.source(tensors | {"b": np.ones(3, "f4")}, CONFIG)
    assert ray_reshard.inspect(source).parameters == 8 * 64 + 3
    assert_same_bits(bench.whole(source, dtype="fp16"), tensors | {"b": np.ones(3, "f2")})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({STATE: None}, "quant_state.*is missing"),
        ({"w.weight.nested_absmax": None}, "nested_absmax' is missing"),
        ({"w.weight": None}, "w.weight' is missing"),
        ({"w.weight.absmax": np.ones(7, "u1")}, "7 elements of uint8.*needs 8"),
        ({"w.weight.quant_map": np.ones(16, BF16)}, "of bfloat16.*of float32"),
        ({"w.weight_scale": np.ones(1, "f4")}, "weight_scale' is no part"),
        ({STATE: np.full(9, 255, "u1")}, "not the state"),
        ({STATE: np.zeros(5000, "u1")}, "longer than 4096"),
        ({STATE: text(quant_type="nf4", blocksize=0, shape=[8, 64])}, "blocksize"),
        ({STATE: text(quant_type="nf4", blocksize=64, shape=[10**30, 64])}, "256 elements"),
        ({STATE: text(quant_type="nf4", blocksize=64, shape=[8, 64])}, "8 of float32"),
    ],
)
def test_parts_that_do_not_fit_are_refused(bench, changes, message):
    tensors = {n: t for n, t in (four_bits((8, 64))[0] | changes).items() if t is not None}
    with pytest.raises(UnsupportedError, match=rf"'w.weight' .*{message}"):
        bench.convert(bench.source(tensors, CONFIG), dequantize=True)


@pytest.mark.parametrize("leaf", ["nested_absmax", "quant_map"])
def test_a_scale_that_is_not_finite_stops_the_run(bench, leaf):
    tensors, _ = four_bits((8, 64))
    tensors[f"w.weight.{leaf}"][0] = np.nan
    with pytest.raises(DamagedCheckpointError, match=r"w.weight.*NaN"):
        bench.convert(bench.source(tensors, CONFIG), dequantize=True)


@pytest.mark.parametrize("options", [{"exclude": "*.quant_state.*"}, {"include": "*.weight"}])
def test_codes_are_not_selected_without_their_state(bench, options):
    source = bench.source(four_bits((8, 64), storage=BF16)[0], CONFIG)
    with pytest.raises(LayoutError, match=r"quant_state.*left out"):
        bench.convert(source, **options)


def test_int8_that_is_tiled_for_a_gpu_is_refused(bench):
    tensors = {"w.weight": np.ones((8, 32), "i1"), "w.SCB": np.full(8, 127, "f4")}
    rows = bench.whole(bench.source(tensors, CONFIG), dequantize=True)
    assert_same_bits(rows, {"w.weight": np.ones((8, 32), BF16)})
    tiled = bench.source(tensors | {"w.weight_format": np.array(2, "u1")}, CONFIG)
    with pytest.raises(UnsupportedError, match="tiled"):
        bench.convert(tiled, dequantize=True)

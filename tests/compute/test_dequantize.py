"""Against numpy on whole tensors. tests/interop/test_dequantize.py compares with torch."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.compute.dequantize import dequantize
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.shard import Shard
from ray_reshard.runtime.arrays import read_arrays
from tests.support.pieces import scattered
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def codes(shape, dtype=FP8):
    weight = random_bits(shape, dtype)
    return np.where(np.isfinite(weight.astype("f4")), weight, np.zeros((), dtype))


def quantised(shape, block=(128, 128)):
    grid = (*shape[:-2], *(-(-length // b) for length, b in zip(shape[-2:], block, strict=True)))
    return codes(shape), np.random.default_rng(1).uniform(1e-4, 1e-2, grid).astype("f4")


def expected(weight, scales, block=(128, 128), dtype=BF16):
    spread = scales.astype("f4").repeat(block[0], -2).repeat(block[1], -1)
    rows, columns = weight.shape[-2:]
    return (weight.astype("f4") * spread[..., :rows, :columns]).astype(dtype)


def config(block=(128, 128)):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


def pair(weight, scales, suffix="_scale_inv"):
    return {"w.weight": weight, f"w.weight{suffix}": scales}


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    block=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    dtype=st.sampled_from(["bfloat16", "float16", "float32", "float64"]),
    data=st.data(),
)
def test_weight_and_scales_may_each_be_stored_in_any_pieces(shape, block, dtype, data):
    weight, scales = quantised(shape, block)
    checkpoint = Checkpoint("test", "memory", config=config(block))
    for name, array in pair(weight, scales).items():
        checkpoint.tensors[name] = scattered(checkpoint, array, data)
    result = dequantize(checkpoint, BY_NAME[dtype])
    (array,) = read_arrays([Shard.whole("w", result.tensors["w.weight"])], result.sources)
    assert array.tobytes() == expected(weight, scales, block, dtype).tobytes()


def test_a_model_loses_every_trace_of_its_quantisation(tmp_path, caplog):
    weight, scales = quantised((300, 130))
    bias = {"gate.e_score_correction_bias": random_bits((4,))}
    files = {
        "model-00001-of-00002.safetensors": {"w.weight": weight, "w.input_scale": scales[0, :1]},
        "model-00002-of-00002.safetensors": {"w.weight_scale_inv": scales} | bias,
    }
    for name, tensors in files.items():
        save_file(tmp_path / "in" / name, tensors)
    index = {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (tmp_path / "in/model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "in/config.json").write_text(json.dumps(config() | {"text_config": config()}))
    (tmp_path / "in/hf_quant_config.json").write_text("{}")
    ray_reshard.convert(tmp_path / "in", tmp_path / "out", to="hf", dequantize=True)
    assert_same_bits(load_whole(tmp_path / "out"), {"w.weight": expected(weight, scales)} | bias)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == {"text_config": {}}  # With no model_type, it need not take a dtype.
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    assert "w.input_scale" in caplog.text


@pytest.mark.parametrize(
    ("stored", "block"),
    [((), (6, 64)), ((1,), (6, 64)), ((6,), (1, 64)), ((6, 1), (1, 64)), ((1, 64), (6, 1))],
)
def test_scales_of_a_whole_tensor_or_of_each_row(bench, stored, block):
    weight, scales = quantised((6, 64), block)
    source = bench.source(pair(weight, scales.reshape(stored), "_scale"))
    result = bench.whole(source, dequantize=True)
    assert_same_bits(result, {"w.weight": expected(weight, scales, block)})


@pytest.mark.parametrize("stored", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_scales_that_are_exponents(bench, stored):
    weight, exponents = codes((4, 64)), np.arange(120, 128, dtype=np.uint8).reshape(4, 2)
    groups = {"quantization_config": {"config_groups": {"all": {"weights": {"group_size": 32}}}}}
    source = bench.source(pair(weight, exponents.view(stored), "_scale"), groups)
    wanted = expected(weight, 2.0 ** (exponents - 127.0), (1, 32))
    assert_same_bits(bench.whole(source, dequantize=True), {"w.weight": wanted})


def test_packed_experts_and_cuts_inside_blocks(bench):
    weight, scales = quantised((3, 200, 130))
    source = bench.source({"experts.down_proj": weight, "experts.down_proj_scale_inv": scales})
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "*", "shard": [None, None, "tp"]}]}
    ranks = bench.ranks(source, dequantize=True, layout=layout, memory="64KiB")
    joined = np.concatenate([rank["experts.down_proj"] for rank in ranks], axis=2)
    assert joined.tobytes() == expected(weight, scales).tobytes()


WEIGHT, SCALES = quantised((300, 130))
MLX = {"w.weight": SCALES.view(np.uint32), "w.scales": SCALES, "w.biases": SCALES}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"w.weight": WEIGHT}, None, "'w.weight'.*exactly one"),
        (pair(WEIGHT, SCALES) | pair(WEIGHT, SCALES, "_scale"), None, "exactly one"),
        (pair(WEIGHT, SCALES), config((64, 64)), r"\[300, 130\].*\[3, 2\].*block size"),
        (pair(WEIGHT, SCALES[:1, :1]), config(), "block size"),
        (pair(WEIGHT, SCALES[:, 0], "_scale"), None, "block size"),
        (pair(WEIGHT, SCALES.view(np.int32)), None, "int32"),
        (pair(WEIGHT[0], SCALES[0]), None, "neither a matrix"),
        (pair(WEIGHT.view(np.int8), SCALES), config(), r"w.weight_scale_inv.*mxfp4 needs"),
        (pair(WEIGHT, SCALES) | {"w.weight_zero_point": SCALES}, None, "weight_zero_point"),
        (
            {"w.qweight": SCALES},
            {"quantization_config": {"quant_method": "gptq"}},
            "w.scales.*missing",
        ),
        (MLX, {"quantization_config": {"group_size": 64, "bits": 4}}, "w.scales"),
        (MLX, None, "w.scales"),
    ],
)
def test_what_would_be_a_guess_is_refused(bench, tensors, settings, message):
    with pytest.raises(UnsupportedError, match=message):
        bench.convert(bench.source(tensors, settings), dequantize=True)


@pytest.mark.parametrize("to", ["safetensors", "dcp"])
def test_from_s3(bench, s3, tmp_path, to):
    weight, scales = quantised((1024, 256))
    cut = {"fsdp": 4} if to == "dcp" else {}
    s3.upload(bench.convert(bench.source(pair(weight, scales)), to=to, **cut), "in")
    result = bench.whole(s3.url("in"), dequantize=True)
    assert_same_bits(result, {"w.weight": expected(weight, scales)})


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_reads_are_counted_as_they_are_stored(bench, tmp_path, dtype, reads):
    weight = np.ones((300, 200), ml_dtypes.float8_e4m3fn)
    source = bench.source({"a.weight": weight, "a.weight_scale_inv": np.ones((3, 2), np.float32)})
    options = {"dequantize": True, "dtype": dtype}
    plan = ray_reshard.plan(source, **options)
    report = ray_reshard.convert(source, tmp_path / "counted", **options)
    assert plan.bytes_to_read == report.bytes_read == sum(reads) == weight.nbytes + 24
    assert plan.read_requests == report.read_requests == len(reads)

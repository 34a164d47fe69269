"""Against numpy on whole tensors. tests/interop/test_dequantize.py compares with torch."""

import json
import pickle
import tracemalloc
from itertools import pairwise, product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.runtime.arrays import read_arrays
from ray_reshard.transform.dequantize import dequantize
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


def in_memory(checkpoint, array, order="C"):
    array = np.array(array, order=order)
    source = checkpoint.add_source(MemorySource("memory", b"head" + array.tobytes(order)))
    return Tensor.stored(source, 4, array.shape, BY_NAME[array.dtype.name], array.strides)


def scattered(checkpoint, array, data):
    """Cut anywhere. Each part has its own source, by rows or columns, or is a view of the whole."""
    edges = [
        sorted(data.draw(st.sets(st.integers(0, n), max_size=2)) | {0, n}) for n in array.shape
    ]
    parts = []
    for (top, bottom), (left, right) in product(*map(pairwise, edges)):
        order = data.draw(st.sampled_from("CF"))
        if data.draw(st.booleans()):
            part = in_memory(checkpoint, array[top:bottom, left:right], order)
        else:
            part = remap.narrow(in_memory(checkpoint, array, order), 0, top, bottom)
            part = remap.narrow(part, 1, left, right)
        parts += [((top, left), part)] * data.draw(st.integers(1, 2))
    return remap.assemble(array.shape, parts, replicas=True)


@settings(max_examples=200)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    block=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    dtype=st.sampled_from(["bfloat16", "float16", "float32", "float64"]),
    data=st.data(),
)
def test_weight_and_scales_may_each_be_stored_in_any_pieces(shape, block, dtype, data):
    weight, scales = quantised(shape, block)
    checkpoint = Checkpoint("test", "memory", config=config(block))
    checkpoint.tensors = {
        n: scattered(checkpoint, a, data) for n, a in pair(weight, scales).items()
    }
    result = dequantize(checkpoint, BY_NAME[dtype])
    (array,) = read_arrays([Shard.whole("w", result.tensors["w.weight"])], result.sources)
    assert array.tobytes() == expected(weight, scales, block, dtype).tobytes()


@pytest.mark.parametrize(
    ("shape", "block"), [((700, 3000), (128, 128)), ((3000, 700), (1, 32)), ((9, 99_999), (2, 64))]
)
def test_any_range_is_read_in_little_memory(shape, block):
    weight, scales = quantised(shape, block)
    checkpoint = Checkpoint("test", "memory", config=config(block))
    checkpoint.tensors = {n: in_memory(checkpoint, a) for n, a in pair(weight, scales).items()}
    result, whole = dequantize(checkpoint, BY_NAME["bfloat16"]), expected(weight, scales, block)
    source = result.sources[result.tensors["w.weight"].pieces.source[0]]
    reader = pickle.loads(pickle.dumps(source)).open()
    buffer = bytearray(whole.nbytes)
    tracemalloc.start()
    reader.read_into(0, memoryview(buffer))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert buffer == whole.tobytes()
    assert peak < 1 << 20
    for start, stop in np.sort(np.random.default_rng(0).integers(0, len(buffer), (20, 2))).tolist():
        part = bytearray(stop - start)
        reader.read_into(start, memoryview(part))
        assert part == buffer[start:stop]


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
    assert written == {"text_config": {}, "dtype": "bfloat16"}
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
        (pair(WEIGHT.view(np.int8), SCALES), config(), "w.weight_scale_inv.*only fp8"),
        (pair(WEIGHT, SCALES) | {"w.weight_zero_point": SCALES}, None, "weight_zero_point"),
        ({"w.qweight": SCALES}, {"quantization_config": {"quant_method": "gptq"}}, "'gptq'"),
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
def test_reads_are_counted_as_they_are_stored(bench, tmp_path, dtype):
    weight = np.ones((300, 200), ml_dtypes.float8_e4m3fn)
    source = bench.source({"a.weight": weight, "a.weight_scale_inv": np.ones((3, 2), np.float32)})
    options = {"dequantize": True, "dtype": dtype}
    assert ray_reshard.plan(source, **options).bytes_to_read == weight.nbytes
    assert ray_reshard.convert(source, tmp_path / "counted", **options).bytes_read == weight.nbytes

"""Tensors on disk, through the real safetensors library and plain numpy."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

DTYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    "U32": np.uint32,
    "I32": np.int32,
    "U64": np.uint64,
    "I64": np.int64,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_TAGS = {np.dtype(dtype): tag for tag, dtype in DTYPES.items()}


def random_bits(shape, dtype=np.float32, seed=0):
    """Every bit pattern, NaNs included, so that any arithmetic on the way would show."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return data.view(dtype).reshape(shape)


def save_file(path, tensors, metadata=None):
    """By hand, as the library's numpy writer lacks some dtypes. Tensors keep their order."""
    header, position = ({"__metadata__": metadata} if metadata else {}), 0
    for name, array in tensors.items():
        offsets = [position, position + array.nbytes]
        header[name] = {"dtype": _TAGS[array.dtype], "shape": array.shape, "data_offsets": offsets}
        position += array.nbytes
    text = json.dumps(header).encode()
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def load_file(path):
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(Path(path).read_bytes())
    }


def load_whole(folder):
    """The tensors of `--to safetensors` or `--to hf`."""
    files = sorted(Path(folder).glob("model*.safetensors"))
    return {name: array for file in files for name, array in load_file(file).items()}


def load_ranks(folder):
    return [load_file(file) for file in sorted(Path(folder).glob("rank-*.safetensors"))]


def assert_same_bits(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name


def assert_within_ulps(actual, expected, ulps):
    """Each float may be so many representable values away. All else must have the same bits."""
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        if not ulps or "float" not in array.dtype.name:
            assert_same_bits({name: actual[name]}, {name: array})
            continue
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        bits = (each.view(f"i{each.itemsize}").astype(object) for each in (actual[name], array))
        magnitude = (1 << 8 * array.itemsize - 1) - 1
        one, other = (np.where(each < 0, -(each & magnitude), each) for each in bits)
        assert np.abs(one - other).max(initial=0) <= ulps, name

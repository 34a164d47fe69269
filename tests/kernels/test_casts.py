"""Casts and transposes, against numpy's and ml_dtypes' on whole arrays."""

from itertools import permutations

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.arrays import Tile
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.kernels.casts import cast_into, copy_into
from tests.support.tensors import random_bits, save_file

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
# Widening and rounding are written once for each type, so these pairs try all of them.
PAIRS = [
    *permutations(["bfloat16", "float16", "float32"], 2),
    *((name, "float32") for name in (*FP8, "float8_e8m0fnu", "float64")),
    *(("float32", name) for name in (*FP8, "float64")),
    ("float64", "bfloat16"),
]


@pytest.mark.parametrize("memory", ["64KiB", None])
@pytest.mark.parametrize(("stored", "wanted"), list(permutations(FLOATS, 2)))
def test_a_cast_of_strided_pieces(tmp_path, stored, wanted, memory):
    weight = random_bits((301, 1000), FLOATS[stored]).copy()
    weight[np.isinf(weight.astype("f4").astype(FLOATS[wanted])) > np.isinf(weight)] = 1
    source = save_file(tmp_path / "model.safetensors", {"w": weight})
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "w", "shard": [None, "tp"]}]}
    cast = ray_reshard.load(source, rank=1, layout=layout, dtype=wanted, memory=memory)["w"]
    expected = weight[:, 500:].astype(np.float32).astype(FLOATS[wanted])
    assert (cast.dtype, cast.tobytes()) == (expected.dtype, expected.tobytes())


def every_pattern(name):
    """For float32: every upper half, with the lower halves at and around each kind of tie."""
    size = BY_NAME[name].size
    if size < 4:
        return np.arange(1 << 8 * size, dtype=f"u{size}").view(BY_NAME[name].to_numpy())
    if size == 8:
        return np.append(every_pattern("float32") * np.float64(1 + 2**-30), [1e39, -1e300])
    lows = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF]
    return (np.arange(1 << 16, dtype="u4")[:, None] << 16 | np.uint32(lows)).ravel().view("f4")


@pytest.mark.parametrize(("stored", "wanted"), PAIRS)
def test_every_pattern_is_rounded_as_by_ml_dtypes_or_does_not_fit(stored, wanted):
    values, dtype = every_pattern(stored), BY_NAME[wanted]
    expected = values.astype("f4").astype(dtype.to_numpy())
    old, new = values.astype("f8"), expected.astype("f8")
    fits = (np.isnan(old) == np.isnan(new)) & (np.isinf(old) == np.isinf(new))
    for some in (fits, fits & np.isfinite(old)):
        made = Tile.empty((1, some.sum()), dtype)
        assert cast_into(made, Tile.of(values[some][None]))
        np.testing.assert_array_equal(made.bits, Tile.of(expected[some][None]).bits)
    beyond = values[~fits][np.argsort(abs(old[~fits]))]
    for value in (*beyond[:12], *beyond[-12:]):
        among_others = np.append(values[fits][:40], value)[None]
        assert not cast_into(Tile.empty(among_others.shape, dtype), Tile.of(among_others))


@pytest.mark.parametrize(("scratch", "much"), [(512, False), (1 << 20, False), (1 << 20, True)])
@pytest.mark.parametrize("shape", [(1, 700), (9, 9), (300, 1030), (1030, 33)])
@pytest.mark.parametrize("dtypes", ["i1 i1", "f2 f2", "f4 f4", "f8 f8", "f4 f2"])
def test_transposing_with_and_without_a_cast(shape, dtypes, scratch, much):
    stored, wanted = dtypes.split()
    values = np.random.default_rng(0).normal(0, 30, shape).astype(stored)
    result = np.zeros((shape[1], shape[0] + 2), wanted)
    old, new = Tile.of(values), Tile.of(result[:, 1:-1].T)
    if stored == wanted:
        copy_into(new.bits, old.bits, scratch, much=much)
    else:
        assert cast_into(new, old, scratch)
    np.testing.assert_array_equal(result, np.pad(values.T.astype(wanted), ((0, 0), (1, 1))))

"""Casts in the kernel, against numpy's on whole arrays."""

from itertools import permutations

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from tests.support.tensors import random_bits, save_file

FLOATS = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}


@pytest.mark.parametrize("memory", ["64KiB", None])
@pytest.mark.parametrize(("stored", "wanted"), list(permutations(FLOATS, 2)))
def test_a_cast_of_strided_pieces(tmp_path, stored, wanted, memory):
    weight = random_bits((301, 1000), FLOATS[stored])
    source = save_file(tmp_path / "model.safetensors", {"w": weight})
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "w", "shard": [None, "tp"]}]}
    cast = ray_reshard.load(source, rank=1, layout=layout, dtype=wanted, memory=memory)["w"]
    with np.errstate(all="ignore"):
        expected = weight[:, 500:].astype(np.float32).astype(FLOATS[wanted])
        np.testing.assert_array_equal(cast.astype(np.float32), expected.astype(np.float32))
    assert cast.dtype == expected.dtype

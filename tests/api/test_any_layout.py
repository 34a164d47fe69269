"""Any layout to any other, against plain numpy slicing."""

import tempfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from tests.support import strategies
from tests.support.strategies import expected_ranks, layouts
from tests.support.tensors import (
    DTYPES,
    assert_same_bits,
    load_ranks,
    load_whole,
    random_bits,
    save_file,
)


@st.composite
def tensor_sets(draw):
    dtypes = st.sampled_from([np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
    kinds = draw(st.lists(st.tuples(strategies.shapes, dtypes), min_size=1, max_size=4))
    return {f"t{n}": random_bits(shape, dtype, seed=n) for n, (shape, dtype) in enumerate(kinds)}


def assert_ranks(actual, expected):
    assert len(actual) == len(expected)
    for rank, tensors in zip(actual, expected, strict=True):
        assert_same_bits(rank, tensors)


@settings(max_examples=120)
@given(tensors=tensor_sets(), part=st.sampled_from([61, 200, 1001, 1 << 23]), data=st.data())
def test_ranks_hold_what_numpy_slices(tensors, part, data):
    shapes = {name: array.shape for name, array in tensors.items()}
    first, second = data.draw(layouts(shapes)), data.draw(layouts(shapes))
    memory = data.draw(st.sampled_from(["64KiB", None]))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("ray_reshard.planner.parts.part_size", return_value=part),
    ):
        folder = Path(scratch)
        # Not made by the product, so that two faults cannot cancel.
        for rank, local in enumerate(expected_ranks(tensors, first)):
            save_file(folder / "bare" / f"shard{rank}.safetensors", local)
        (folder / "first.yaml").write_text(yaml.safe_dump(first, sort_keys=False))
        options = {"source_layout": folder / "first.yaml", "memory": memory}
        ray_reshard.convert(folder / "bare", folder / "ranks", layout=second, **options)
        assert_ranks(load_ranks(folder / "ranks"), expected_ranks(tensors, second))
        ray_reshard.convert(folder / "ranks", folder / "whole", memory=memory)
        assert_same_bits(load_whole(folder / "whole"), tensors)
        assert ray_reshard.diff(folder / "ranks", folder / "whole", memory=memory).equal


@settings(max_examples=60)
@given(tensors=tensor_sets(), data=st.data())
def test_load_gives_one_rank(tensors, data):
    layout = data.draw(layouts({name: array.shape for name, array in tensors.items()}))
    expected = expected_ranks(tensors, layout)
    rank = data.draw(st.integers(0, len(expected) - 1))
    with tempfile.TemporaryDirectory() as scratch:
        file = save_file(Path(scratch, "model.safetensors"), tensors)
        assert_same_bits(ray_reshard.load(file, rank=rank, layout=layout), expected[rank])


@pytest.mark.parametrize("memory", ["64KiB", "3MiB", None])
def test_tensors_larger_than_parts_and_buffers(tmp_path, memory):
    tensors = {"wide": random_bits((37, 150_001), np.float16), "tall": random_bits((300_007, 13))}

    def layout(ranks, wide, tall):
        rules = [{"match": "wide", "shard": wide}, {"match": "tall", "shard": tall}]
        return {"mesh": {"a": ranks}, "uneven": "chunk", "rules": rules}

    three, four = layout(3, [["a"], []], [[], ["a"]]), layout(4, [[], ["a"]], [[], ["a"]])
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(source, tmp_path / "three", layout=three, memory=memory)
    ray_reshard.convert(tmp_path / "three", tmp_path / "four", layout=four, memory=memory)
    assert_ranks(load_ranks(tmp_path / "four"), expected_ranks(tensors, four))
    ray_reshard.convert(tmp_path / "four", tmp_path / "whole", memory=memory)
    assert_same_bits(load_whole(tmp_path / "whole"), tensors)


def test_every_dtype_with_scalars_and_empty_tensors(tmp_path):
    tensors = {
        f"{tag}.{kind}": random_bits(shape, dtype)
        for tag, dtype in DTYPES.items()
        for kind, shape in {"matrix": (5, 3), "scalar": (), "empty": (0, 3)}.items()
    }
    ray_reshard.convert(save_file(tmp_path / "in.safetensors", tensors), tmp_path / "two", fsdp=2)
    halves = [
        {name: array[rows] if array.ndim else array for name, array in tensors.items()}
        for rows in (slice(0, 3), slice(3, None))
    ]
    assert_ranks(load_ranks(tmp_path / "two"), halves)
    ray_reshard.convert(tmp_path / "two", tmp_path / "whole", max_shard_size=100)
    assert_same_bits(load_whole(tmp_path / "whole"), tensors)
    assert_same_bits(ray_reshard.load(tmp_path / "whole"), tensors)


@pytest.mark.parametrize("memory", ["64KiB", None])
def test_narrow_columns_of_long_rows_beside_dense_tensors(tmp_path, memory):
    tensors = {
        "a": random_bits((9, 8)),
        "long": random_bits((70, 20_000)),
        "z": random_bits((5, 8)),
    }
    layout = {"mesh": {"tp": 8}, "rules": [{"match": "*", "shard": [None, "tp"]}]}
    source = save_file(tmp_path / "model.safetensors", tensors)
    expected = {name: np.split(array, 8, axis=1)[5] for name, array in tensors.items()}
    assert_same_bits(ray_reshard.load(source, rank=5, layout=layout, memory=memory), expected)

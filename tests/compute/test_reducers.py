"""Reductions against numpy and exact sums, however memory cuts them."""

import math

import numpy as np
import pytest

from ray_reshard.compute import lora, reducers
from ray_reshard.compute.task_vectors import thresholds
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.shard import Shard
from ray_reshard.planner import reductions, tiles
from ray_reshard.runtime.arrays import read_arrays
from tests.support.pieces import in_memory
from tests.support.quantised import BF16


@pytest.fixture(params=["whole", "in pieces"])
def read(request, monkeypatch):
    memory = 64 << 20
    if request.param == "in pieces":
        monkeypatch.setattr(reductions, "_ELEMENTS_PER_TASK", 100_000)
        monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 5000)
        monkeypatch.setattr(tiles, "_MOST_USES", 5)
        memory = 64 << 10

    def read(checkpoint, *tensors):
        shards = [Shard.whole("", tensor) for tensor in tensors]
        return [array[0] for array in read_arrays(shards, checkpoint.sources, memory=memory)]

    return read


def normal(*shape, seed=0, dtype=BF16):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(dtype)


def test_several_members_of_any_shape_are_folded_as_one(read):
    checkpoint = Checkpoint("test", "memory")
    arrays = [normal(300, 2500), normal(7), normal(0, 3), normal(2, 3, 4)]
    arrays[0][5, :9], arrays[1][2], arrays[3][1] = 0, -np.inf, np.nan
    members = {str(n): in_memory(checkpoint, array) for n, array in enumerate(arrays)}
    squares, largest, with_nan = read(
        checkpoint,
        reducers.sums_of_products(checkpoint, {n: [t] for n, t in members.items()}, ((0, 0),)),
        reducers.largest_magnitude(checkpoint, {"0": members["0"]}),
        reducers.largest_magnitude(checkpoint, members),
    )
    values = np.concatenate([array.astype("f8").ravel() for array in arrays])
    assert squares == pytest.approx(np.square(values[np.isfinite(values)]).sum(), 1e-13)
    assert largest == abs(arrays[0].astype("f4")).max()
    assert np.isnan(with_nan)
    assert not read(checkpoint, reducers.largest_magnitude(checkpoint, {"2": members["2"]}))[
        0
    ].any()


@pytest.mark.parametrize("size", [1e-42, 1, 1e37])
def test_sums_of_products_are_exact_but_for_short_runs(read, size):
    checkpoint = Checkpoint("test", "memory")
    a, b = (normal(90, 3001, seed=seed, dtype="f4") * np.float32(size) for seed in (0, 1))
    a[3, 3] = np.nan
    members = {"w": [in_memory(checkpoint, array) for array in (a, b)]}
    sums = reducers.sums_of_products(checkpoint, members, ((0, 0), (0, 1), (1, None)))
    (found,) = read(checkpoint, sums)
    a, b = np.nan_to_num(a).astype("f8").ravel(), b.astype("f8").ravel()
    assert found.tolist() == pytest.approx([*map(math.fsum, (a * a, a * b, b))], 1e-13, 0)
    (at_once,) = read_arrays([Shard.whole("", sums)], checkpoint.sources)
    assert found.tobytes() == at_once.tobytes()


def test_a_computed_tensor_is_folded_once(read):
    checkpoint = Checkpoint("test", "memory")
    arrays = np.ones((300, 700), "f4"), np.ones((300, 2), "f4"), np.ones((2, 700), "f4")
    weight, *factors = (in_memory(checkpoint, array) for array in arrays)
    merged = lora.merged(checkpoint, "w", weight, factors, 1.0)
    (total,) = read(
        checkpoint, reducers.sums_of_products(checkpoint, {"w": [merged]}, ((0, None),))
    )
    assert total == 3 * 300 * 700


@pytest.mark.parametrize("density", [1e-9, 0.3, 0.999])
def test_a_reduction_may_rely_on_another(read, density):
    checkpoint = Checkpoint("test", "memory")
    model, base = (normal(200, 1001, seed=seed, dtype="f4") for seed in (0, 1))
    tensors = [in_memory(checkpoint, array) for array in (model, base)]
    ((found, _),) = read(checkpoint, thresholds(checkpoint, "w", tensors, density))
    bits = np.sort(abs(model - base).view("u4").ravel())
    assert found == bits[-max(1, int(density * bits.size))]

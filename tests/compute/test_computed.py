"""Computed tensors in the planner and the kernel, against numpy on whole tensors."""

import tracemalloc
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32, WHOLE, Input, Kernel, Output, compute
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.ops.arithmetic import shifted
from ray_reshard.planner import buffers, fills, tiles
from ray_reshard.planner.segments import Segments
from ray_reshard.runtime.arrays import read_arrays
from tests.support.pieces import in_memory, scattered


def block_sums(values, block):
    for axis, length in enumerate(block):
        starts = np.arange(0, values.shape[axis], length or values.shape[axis])
        values = np.add.reduceat(values, starts, axis=axis)
    return values


@dataclass(frozen=True)
class TimesAndSums(Kernel):
    block: tuple
    version = 1

    @property
    def identity(self):
        return "times and sums", self.version, self.block

    def __call__(self, origin, inputs, out):
        values = np.multiply(inputs[0].array, inputs[1].array, out=out[0].array)
        out[1].array[...] = block_sums(values, self.block)


class Places(Kernel):
    """Adds to each element a number that depends on where it lies."""

    identity = ("places", 1)

    def __call__(self, origin, inputs, out):
        rows, columns = np.indices(out[0].shape)
        out[0].array[...] = inputs[0].array + (rows + origin[0]) % 5 - (columns + origin[1]) % 3


def with_places(checkpoint, tensor, array):
    rows, columns = np.indices(array.shape)
    (made,) = compute(checkpoint, "p", Places(), tensor.shape, [Input(tensor)])
    return made, (array + rows % 5 - columns % 3).astype("f4")


def times_and_sums(checkpoint, tensor, factor, block):
    inputs = [Input(tensor), Input(factor, (WHOLE, WHOLE))]
    outputs = [Output(FLOAT32), Output(FLOAT32, block)]
    return compute(checkpoint, "t", TimesAndSums(block), tensor.shape, inputs, outputs)


def remapped(tensor, array, data):
    """Return both after the same few shape operations, as a matrix again."""
    for _ in range(data.draw(st.integers(0, 4))):
        axis = data.draw(st.integers(0, array.ndim - 1))
        match data.draw(st.sampled_from(["turn", "narrow", "factor", "twice", "pad", "spread"])):
            case "turn":
                axes = data.draw(st.permutations(range(array.ndim)))
                tensor, array = remap.transpose(tensor, axes), array.transpose(axes)
            case "narrow":
                start = data.draw(st.integers(0, array.shape[axis] - 1))
                stop = data.draw(st.integers(start + 1, array.shape[axis]))
                tensor = remap.narrow(tensor, axis, start, stop)
                array = array.take(range(start, stop), axis)
            case "factor":
                length = array.shape[axis]
                inner = data.draw(st.sampled_from([n for n in range(1, 9) if length % n == 0]))
                array = array.reshape(*array.shape[:axis], -1, inner, *array.shape[axis + 1 :])
                tensor = remap.reshape(tensor, array.shape)
            case "twice":
                tensor, array = remap.stack([tensor] * 2, axis), np.stack([array] * 2, axis)
            case "pad":
                tensor = remap.pad(tensor, axis, array.shape[axis] + 1)
                array = np.insert(array, array.shape[axis], 0, axis)
            case "spread":
                array = np.broadcast_to(array, (2, *array.shape))
                tensor = remap.broadcast(tensor, array.shape)
    array = array.reshape(array.shape[0], -1)
    return remap.reshape(tensor, array.shape), array


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 96), st.integers(1, 96)),
    memory=st.sampled_from([64 << 10, 200 << 10, 64 << 20]),
    planned_ahead=st.sampled_from([4, 40, 4096]),
    data=st.data(),
)
def test_computations_nest_and_take_any_remapping_before_and_after(
    shape, memory, planned_ahead, data
):
    checkpoint = Checkpoint("test", "memory")
    array = np.random.default_rng(0).integers(-3, 4, shape).astype("f4")
    tensor, results = scattered(checkpoint, array, data), []
    two = in_memory(checkpoint, np.full((1, 1), 2, "f4"))
    for _ in range(data.draw(st.integers(1, 3))):
        for _ in range(data.draw(st.integers(0, 2))):
            tensor, array = with_places(checkpoint, tensor, array)
        block = data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9)))
        tensor, sums = times_and_sums(checkpoint, tensor, two, block)
        results += [remapped(sums, block_sums(array * 2, block), data)]
        tensor, array = remapped(tensor, array * 2, data)
    results = data.draw(st.permutations([(tensor, array), *results]))
    shards = [Shard.whole("", tensor) for tensor, _ in results]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffers, "_LEAST_TO_COMPUTE", 1024)
        patch.setattr(tiles, "_MOST_USES", planned_ahead)
        patch.setattr(fills, "_MOST_COPIES", planned_ahead)
        found = read_arrays(shards, checkpoint.sources, memory=memory)
    for actual, (_, expected) in zip(found, results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_kernels_on_one_grid_become_one_computation():
    checkpoint = Checkpoint("test", "memory")
    tensor = in_memory(checkpoint, array := np.ones((6, 6), "f4"))
    for _ in range(3):
        tensor, array = with_places(checkpoint, tensor, array)
    assert checkpoint.sources[-1].depth == 1
    with_places(checkpoint, remap.transpose(tensor, [1, 0]), array)
    assert checkpoint.sources[-1].depth == 2


@pytest.mark.parametrize("shape", [(), (0, 3), (500,), (3, 4, 5)])
def test_steps_are_carried_in_float32_and_rounded_once(shape):
    checkpoint = Checkpoint("test", "memory")
    array = np.array(np.random.default_rng(0).normal(0, 0.01, shape)).astype(ml_dtypes.bfloat16)
    up = shifted(checkpoint, "t", in_memory(checkpoint, array), 1)
    tensors = [up, shifted(checkpoint, "t", up, -1), replace(up, dtype=BY_NAME["float32"])]
    found = read_arrays([Shard.whole("", tensor) for tensor in tensors], checkpoint.sources)
    exact = array.astype("f4") + 1
    expected = [exact.astype(array.dtype), (exact - 1).astype(array.dtype), exact]
    assert [a.tobytes() for a in found] == [a.tobytes() for a in expected]


def test_the_plan_hash_covers_a_kernel_its_version_and_its_inputs(monkeypatch):
    def plan(block=(1, 1), start=0):
        checkpoint = Checkpoint("test", "memory")
        rows = remap.narrow(in_memory(checkpoint, np.ones((4, 4), "f4")), 0, start, start + 2)
        made, _ = times_and_sums(checkpoint, rows, rows, block)
        return Segments([FileImage("f", [Shard.whole("t", made)])]).fingerprint(checkpoint.sources)

    hashes = [plan(), plan(block=(1, 2)), plan(start=1)]
    assert plan() == hashes[0]
    monkeypatch.setattr(TimesAndSums, "version", 2)
    assert len({*hashes, plan()}) == 4


@pytest.mark.parametrize("shape", [(2000, 3000), (3, 2_000_000)])
def test_memory_does_not_depend_on_the_size_of_a_tensor(shape):
    checkpoint = Checkpoint("test", "memory")
    tensor = in_memory(checkpoint, np.ones(shape, "f4"))
    tensor = remap.transpose(
        shifted(checkpoint, "t", shifted(checkpoint, "t", tensor, 1), 1), [1, 0]
    )
    tracemalloc.start()
    (found,) = read_arrays([Shard.whole("", tensor)], checkpoint.sources, memory=8 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found == 3).all()
    assert peak - found.nbytes < 8 << 20

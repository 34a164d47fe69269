"""Operations on pieces, against the same operations on whole arrays."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.runtime.arrays import read_arrays


def stored(checkpoint, array):
    source = checkpoint.add_source(MemorySource("array", array.tobytes()))
    return Tensor.stored(source, 0, array.shape, BY_NAME[array.dtype.name])


@st.composite
def factorizations(draw, size):
    shape = []
    while size > 1 and len(shape) < 4:
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def random_operation(data, checkpoint, tensor, array):
    axis = data.draw(st.integers(0, array.ndim - 1))
    match data.draw(st.sampled_from(["reshape", "transpose", "narrow", "join", "pad", "repeat"])):
        case "reshape":
            shape = data.draw(factorizations(array.size))
            return remap.reshape(tensor, shape), array.reshape(shape)
        case "transpose":
            axes = data.draw(st.permutations(range(array.ndim)))
            return remap.transpose(tensor, axes), array.transpose(axes)
        case "narrow":
            start = data.draw(st.integers(0, array.shape[axis] - 1))
            stop = data.draw(st.integers(start + 1, array.shape[axis]))
            return remap.narrow(tensor, axis, start, stop), array.take(range(start, stop), axis)
        case "join":
            joined = remap.concatenate([stored(checkpoint, -array), tensor], axis)
            return joined, np.concatenate([-array, array], axis)
        case "pad":
            widths = [(0, 2 * (other == axis)) for other in range(array.ndim)]
            return remap.pad(tensor, axis, array.shape[axis] + 2), np.pad(array, widths)
    shape = (2, *(3 if length == 1 else length for length in array.shape))
    return remap.broadcast(tensor, shape), np.broadcast_to(array, shape)


@settings(max_examples=300)
@given(shape=st.lists(st.integers(1, 6), min_size=1, max_size=4), data=st.data())
def test_chains_of_operations_match_numpy(shape, data):
    checkpoint = Checkpoint("test", "memory")
    array = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    tensor = stored(checkpoint, array)
    for _ in range(data.draw(st.integers(1, 5))):
        if array.size < 5000:
            tensor, array = random_operation(data, checkpoint, tensor, array)
    checkpoint.tensors["result"] = tensor
    prove_complete(checkpoint)
    (result,) = read_arrays([Shard.whole("", tensor)], checkpoint.sources, memory=64 << 10)
    np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize("memory", [64 << 10, 4 << 20, 256 << 20])
@pytest.mark.parametrize("shape", [(700, 900), (40, 70_000), (70_000, 40), (60, 50, 3, 3)])
def test_large_transposes(shape, memory):
    checkpoint = Checkpoint("test", "memory")
    array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    tensor = remap.transpose(stored(checkpoint, array), range(len(shape))[::-1])
    (result,) = read_arrays([Shard.whole("", tensor)], checkpoint.sources, memory=memory)
    np.testing.assert_array_equal(result, array.T)


@settings(max_examples=300)
@given(shape=st.lists(st.integers(1, 3), max_size=3).map(tuple), data=st.data())
def test_coverage_is_proved_exactly_when_each_element_has_one_piece(shape, data):
    checkpoint = Checkpoint("test", "memory")
    counts, blocks = np.zeros(shape, dtype=int), []
    for _ in range(data.draw(st.integers(1, 4))):
        start = tuple(data.draw(st.integers(0, length - 1)) for length in shape)
        stop = [data.draw(st.integers(a + 1, b)) for a, b in zip(start, shape, strict=True)]
        box = (*map(slice, start, stop), ...)
        counts[box] += 1
        blocks.append((start, stored(checkpoint, np.zeros(counts[box].shape, np.uint8))))
    checkpoint.tensors["w"] = remap.assemble(shape, blocks)
    faults = counts.ravel()[counts.ravel() != 1]
    if len(faults) == 0:
        prove_complete(checkpoint)
    else:
        with pytest.raises(DamagedCheckpointError, match="overlap" if faults[0] else "hole"):
            prove_complete(checkpoint)

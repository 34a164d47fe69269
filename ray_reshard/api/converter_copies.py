"""Boxes of tensors that lie in a caller's arrays, copied by the planner in one run."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ray_reshard.api.converter_blocks import Held, view
from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.shard import Selection, Shard
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.runtime.arrays import read_arrays


class Copies:
    """An element is a last axis of unsigned words here, so that any dtype can be copied."""

    def __init__(self) -> None:
        self._results: list[Array | None] = []
        self._wanted: list[tuple[int, np.dtype[Any], Shape]] = []
        self._shards: list[Shard] = []
        self._sources: list[Source] = []

    def keep(self, array: Array) -> None:
        self._results.append(array)

    def request(self, shape: Shape, held: Held, box: Box) -> None:
        """Ask for a box of a tensor. If it is one of the held arrays, that is the result."""
        dtype = held[0][1].dtype
        if dtype.hasobject:
            raise TypeError(f"Arrays of {dtype} hold Python objects, which cannot be resharded.")
        same = next((array for own, array in held if own == box), None)
        if same is not None or box.size * dtype.itemsize == 0:
            self.keep(np.empty(box.shape, dtype) if same is None else same)
            return
        words = dtype.itemsize // math.gcd(dtype.itemsize, 8)
        blocks = []
        for own, array in held:
            start, stop = map(max, own.start, box.start), map(min, own.stop, box.stop)
            common = Box(tuple(start), tuple(stop))
            if min(common.shape, default=1) > 0:
                corners = (tuple(np.subtract(c, own.start)) for c in (common.start, common.stop))
                blocks.append(((*common.start, 0), self._tensor(view(array, Box(*corners)), words)))
        tensor = remap.assemble((*shape, words), blocks)
        wanted = Selection.of_box(Box((*box.start, 0), (*box.stop, words)))
        self._shards.append(Shard("array", tensor, wanted))
        self._wanted.append((len(self._results), dtype, box.shape))
        self._results.append(None)

    def _tensor(self, array: Array, words: int) -> Tensor:
        if min(array.strides, default=0) < 0:
            array = array.copy()  # Pieces cannot run backwards.
        extent = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        first = as_strided(array, (1,), (array.itemsize,)).view(np.uint8)
        data = as_strided(first, (extent + array.itemsize,), (1,), writeable=False).data
        self._sources.append(MemorySource("an array in memory", data))
        word = BY_NAME[f"uint{8 * array.itemsize // words}"]
        strides = (*array.strides, word.size)
        return Tensor.stored(len(self._sources) - 1, 0, (*array.shape, words), word, strides)

    def run(self) -> list[Array]:
        """Return what was kept and requested, in that order of calls."""
        copied = read_arrays(self._shards, self._sources) if self._shards else []
        for (place, dtype, shape), words in zip(self._wanted, copied, strict=True):
            self._results[place] = words.reshape(-1).view(dtype).reshape(shape)
        return [array for array in self._results if array is not None]

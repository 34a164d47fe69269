"""Idioms for tables of integers, and tiles of any element type."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.dtypes import BY_NAME, DType

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]

BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
"""The unsigned integers that hold elements of each size."""


class Tile(NamedTuple):
    """A matrix in memory, as unsigned integers that hold the bits of its elements.

    numpy has no bfloat16 or fp8, and ml_dtypes, which adds them, is slow to import.
    """

    bits: Array
    dtype: DType

    @staticmethod
    def empty(shape: Shape, dtype: DType) -> "Tile":
        return Tile(np.empty(shape, BITS[dtype.size]), dtype)

    @staticmethod
    def of(array: Array) -> "Tile":
        return Tile(array.view(BITS[array.itemsize]), _dtype_of(array.dtype))

    @property
    def shape(self) -> Shape:
        return self.bits.shape

    @property
    def array(self) -> Array:
        """The same memory, in numpy's or ml_dtypes' own type."""
        return self.bits.view(self.dtype.to_numpy())

    def part(self, box: tuple[slice, slice]) -> "Tile":
        return Tile(self.bits[box], self.dtype)


@cache
def _dtype_of(dtype: np.dtype[Any]) -> DType:
    return BY_NAME[dtype.name]


def ints(values: object) -> Ints:
    return np.array(values, dtype=np.int64)


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat row i counts[i] times: return each new row's old index and its repeat number."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def distinct(values: Ints) -> Ints:
    """numpy.unique, whose plain form would import numpy.ma and slow every start."""
    return np.unique(values, return_counts=True)[0]


def row_major_strides(shape: Sequence[int], item_size: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(item_size)
        item_size *= length
    return tuple(reversed(strides))

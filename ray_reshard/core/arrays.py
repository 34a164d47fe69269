"""Idioms for tables of integers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]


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

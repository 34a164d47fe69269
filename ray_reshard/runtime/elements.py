"""The only arithmetic on weights: casts, and looking for values that are not finite."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.dtypes import DType

Array = NDArray[Any]

# The bits of infinity, which only NaNs exceed once the sign is cleared.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}


def cast_into(target: Array, source: Array, dtype: DType, stored: DType, scratch: int) -> bool:
    """Round as torch does, and return whether a finite value overflowed.

    Both arrays are unsigned integers of two dimensions, holding the bits.
    """
    overflowed = False
    with np.errstate(all="ignore"):
        for tile in _tiles(source.shape, scratch):
            old, new = source[tile], target[tile]
            if (stored.name, dtype.name) == ("bfloat16", "float32"):
                np.left_shift(old, 16, out=new, dtype=np.uint32)
            elif stored.size <= 2:
                _table(dtype, stored).take(old, out=new, mode="wrap")
            else:
                _round_into(new, old, dtype, stored)
            if dtype.size <= stored.size and not _is_finite(new, dtype):
                lost = ~np.isfinite(new.view(dtype.to_numpy()))
                overflowed |= bool((lost & np.isfinite(old.view(stored.to_numpy()))).any())
    return overflowed


def _round_into(target: Array, source: Array, dtype: DType, stored: DType) -> None:
    values = source.view(stored.to_numpy())
    # torch rounds a double to float first, and converts small floats through it.
    direct = "float32" in (dtype.name, stored.name) or dtype.name == "float64"
    target.view(dtype.to_numpy())[...] = values if direct else values.astype(np.float32)


@cache
def _table(dtype: DType, stored: DType) -> Array:
    """The result for every bit pattern: looking it up is several times quicker than rounding."""
    patterns = np.arange(1 << 8 * stored.size, dtype=f"u{stored.size}")
    table = np.empty(len(patterns), dtype=f"u{dtype.size}")
    _round_into(table, patterns, dtype, stored)
    return table


def all_finite(bits: Array, dtype: DType, scratch: int) -> bool:
    if not (dtype.is_float or dtype.name.startswith("complex")):
        return True
    return all(_is_finite(bits[tile], dtype) for tile in _tiles(bits.shape, scratch))


def _is_finite(bits: Array, dtype: DType) -> bool:
    if dtype.name in _INFINITY:
        return bool((bits & (np.iinfo(bits.dtype).max >> 1)).max() < _INFINITY[dtype.name])
    return bool(np.isfinite(bits.view(dtype.to_numpy())).all())


def _tiles(shape: tuple[int, ...], scratch: int) -> Iterator[tuple[slice, slice]]:
    """Cut an array so that temporaries of eight bytes an element fit in `scratch` bytes."""
    rows, columns = shape
    width = min(columns, max(1, scratch // 8))
    height = max(1, scratch // 8 // width)
    for row in range(0, rows, height):
        for column in range(0, columns, width):
            yield slice(row, row + height), slice(column, column + width)

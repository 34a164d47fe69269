"""Copying a matrix into another: as it is, transposed in memory, or as another float type.

Casts give the bits of ml_dtypes, and round as torch does. Arrays hold the bits of their elements
as unsigned integers.
"""

from collections.abc import Iterator

import numpy as np

from ray_reshard.core.arrays import Array, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.core.units import MIB
from ray_reshard.kernels.floats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    POWERS_OF_TWO,
    for_loop,
    larger,
    largest_that_fits,
    magnitude,
    narrowing,
    smaller,
    widening,
)
from ray_reshard.kernels.loops import (
    LANES,
    Loop,
    Matrix,
    Scalar,
    advanced,
    compiled,
    i32,
    require_shapes,
    row,
    transpose_square,
)

SCRATCH = MIB
"""The most bytes that temporaries take, unless a caller has fewer to give."""
_CACHE_LINE = 64
_TALLEST = 256
_FEW_ROWS = 8
# The target rows, and their columns, that a compiled transpose gathers in the nearest cache.
_STAGE = (64, 256)


def copy_into(target: Array, source: Array, scratch: int = SCRATCH, *, much: bool = False) -> None:
    """Copy a matrix with any strides.

    `much` says that enough is transposed to be worth loading a compiled loop.
    """
    if source.strides[0] < source.strides[1]:
        target, source = target.T, source.T
    if target.strides[1] <= target.strides[0] or min(source.shape) <= _FEW_ROWS:
        target[...] = source
    elif much and _has_rows(source) and _has_rows(target.T) and min(source.shape) >= LANES:
        require_shapes(source.shape, target)
        stage = np.empty((_STAGE[0], _STAGE[1] + 2 * LANES), source.dtype)
        _transpose()(source, target.T, stage)
    else:
        _transpose_in_stages(target, source, scratch)


def _has_rows(array: Array) -> bool:
    return array.strides[1] == array.itemsize or array.shape[1] == 1


@compiled
def _transpose() -> Loop:
    """Squares go to a stage first, so that the target is written in runs of whole cache lines.

    Where a side is no multiple of theirs, the last squares overlap those before them.
    """
    width, height = _STAGE

    def loop(source: Matrix, target: Matrix, stage: Matrix) -> Scalar:
        for next_top in range(0, source.rows, height):
            top = smaller(next_top, source.rows - LANES)
            rows = smaller(height, source.rows - top)
            for next_left in range(0, source.columns, width):
                left = smaller(next_left, source.columns - LANES)
                columns = smaller(width, source.columns - left)
                for next_i in range(0, rows, LANES):
                    for next_j in range(0, columns, LANES):
                        i, j = smaller(next_i, rows - LANES), smaller(next_j, columns - LANES)
                        square = advanced(row(source, top + i), left + j)
                        turned = advanced(row(stage, j), i)
                        transpose_square(square, source.pitch, turned, stage.pitch)
                for j in range(columns):
                    staged, into = row(stage, j), advanced(row(target, left + j), top)
                    for i in range(rows):
                        into[i] = staged[i]
        return 0

    return loop


def _transpose_in_stages(target: Array, source: Array, scratch: int) -> None:
    """Rows that are a power of two apart share a few places in the cache, so walking down a
    column misses at every step. A tile is first copied to rows an odd number of lines apart.
    """
    stage, line = None, _CACHE_LINE // source.itemsize
    for box in _boxes(source.shape, scratch // 8, across=True):
        rows, columns = (old := source[box]).shape
        if stage is None:
            padded = (-(-columns // line) | 1) * line if columns > 2 * line else columns
            stage = np.empty((rows, padded), source.dtype)
        stage[:rows, :columns] = old
        target[box] = stage[:rows, :columns]


def cast_into(target: Tile, source: Tile, scratch: int = SCRATCH) -> bool:
    """Round floats with any strides, and return whether all of them fit.

    A NaN or an infinity stays what it is. A finite value that is too large does not fit, and
    the target's bits then mean nothing.
    """
    new, old = target.bits, source.bits
    require_shapes(old.shape, new)
    if old.shape[1] == 1 or (len(old) > 1 and 0 < old.strides[0] < old.strides[1]):
        new, old = new.T, old.T
    if _has_rows(old) and _has_rows(new):
        return _cast_rows(Tile(new, target.dtype), Tile(old, source.dtype), scratch)
    fits, most = True, scratch // 2 // (old.itemsize + new.itemsize)
    for box in _boxes(old.shape, most, across=True):
        packed = Tile(np.ascontiguousarray(old[box]), source.dtype)
        made = Tile.empty(packed.shape, target.dtype)
        fits &= _cast_rows(made, packed, scratch // 2)
        copy_into(new[box], made.bits, scratch // 2, much=old.size > scratch // 8)
    return fits


def widened(tile: Tile) -> Array:
    """Return floats as float32: the same memory, if they are that already."""
    if tile.dtype != FLOAT32:
        cast_into(wide := Tile.empty(tile.shape, FLOAT32), tile)
        tile = wide
    return tile.bits.view(np.float32)


def _cast_rows(target: Tile, source: Tile, scratch: int) -> bool:
    if _cast_finite(target, source) <= largest_that_fits(target.dtype):
        return True
    boxes = _boxes(source.shape, scratch // 32)
    return all(_mend_what_is_not_finite(target.part(box), source.part(box)) for box in boxes)


def _cast_finite(target: Tile, source: Tile) -> float:
    """Return the largest magnitude, as the bits of a float32."""
    return _cast(source.dtype, target.dtype)(for_loop(*source), for_loop(*target))


@compiled
def _cast(stored: DType, wanted: DType) -> Loop:
    widen, narrow = widening(stored), narrowing(wanted)

    def loop(source: Matrix, target: Matrix) -> Scalar:
        peak = i32(0)
        for i in range(source.rows):
            old, new = row(source, i), row(target, i)
            for j in range(source.columns):
                value = widen(old[j])
                peak = larger(peak, magnitude(value))
                new[j] = narrow(value)
        return peak

    return loop


def _mend_what_is_not_finite(target: Tile, source: Tile) -> bool:
    """The loop leaves these rare values alone, which spares it half of its instructions."""
    _cast_finite(wide := Tile.empty(source.shape, FLOAT32), source)
    size = wide.bits & MAGNITUDE
    special = size >= INFINITY
    if source.dtype == FLOAT64:
        special = ~np.isfinite(source.bits.view(np.float64))
    if ((size > largest_that_fits(target.dtype)) & ~special).any():
        return False
    if target.dtype.size >= FLOAT32.size:
        return True
    if target.dtype.name == POWERS_OF_TWO:
        return False
    form, bits = FORMATS[target.dtype.name], wide.bits[special]
    sign, is_nan = bits >> 32 - form.bits & form.sign, bits & MAGNITUDE > INFINITY
    if form.special != "ieee":
        target.bits[special] = sign | form.largest + 1
        return bool(is_nan.all())
    payload: Array | int = 1 << form.mantissa - 1
    if target.dtype.name == "float16":  # numpy keeps what it can of a NaN's payload.
        payload = np.maximum((bits & (1 << MANTISSA) - 1) >> MANTISSA - form.mantissa, 1)
    target.bits[special] = sign | form.largest + 1 | is_nan * payload
    return True


def all_finite(tile: Tile, scratch: int = SCRATCH) -> bool:
    """Whether there is no NaN and no infinity. This needs no compiled loop."""
    bits, dtype = tile
    if (form := FORMATS.get(dtype.name)) and form.special != "minus zero":
        # Floats of one sign are ordered as their bits are.
        signed = int(bits.view(f"i{dtype.size}").max())
        return signed <= form.largest and int(bits.max()) <= form.largest | form.sign
    if not (dtype.is_float or dtype.name.startswith("complex")):
        return True
    return all(np.isfinite(tile.array[box]).all() for box in _boxes(bits.shape, scratch // 8))


def _boxes(
    shape: tuple[int, ...], most: int, *, across: bool = False
) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into boxes of at most so many elements.

    They are whole rows where they can be, or with `across`, good for both rows and columns.
    """
    (rows, columns), elements = shape, max(1, most)
    width = min(columns, max(1, elements // min(rows, _TALLEST)) if across else elements)
    height = elements // width
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            yield slice(top, top + height), slice(left, left + width)

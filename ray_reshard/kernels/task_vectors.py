"""Loops on task vectors, the differences of tuned models from their base.

Each takes a tile of the base and one of every model. Differences are float32.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.casts import widened
from ray_reshard.kernels.floats import (
    INFINITY,
    exactly,
    for_loop,
    larger,
    largest_that_fits,
    magnitude,
    narrowing,
    smaller,
)
from ray_reshard.kernels.loops import (
    Loop,
    Matrix,
    Scalar,
    advanced,
    compiled,
    f32,
    f64,
    float_of,
    i32,
    inlined,
    require_shapes,
    row,
    u32,
)
from ray_reshard.kernels.reductions import DIGITS, HISTOGRAM_BITS, RUN, add_run

Keeping = Literal["all", "largest", "random"]
Signs = Literal["any", "elected", "elected mean"]
CHANCES = 1 << 30
"""An element is kept at random if a number below this, drawn for it, is below a limit."""

_BINS = 1 << HISTOGRAM_BITS
# The totals of so many elements stay in the nearest cache while each model is added to them.
_BLOCK = 1024
# Loads wait for stores that lie a multiple of 4 KiB away, so the totals lie further apart.
_APART = _BLOCK + 208
_TOTAL, _RISE, _FALL, _RISE_WEIGHT, _FALL_WEIGHT, _END = range(0, 6 * _APART, _APART)


def add_to_base(
    out: Tile,
    base: Tile,
    models: Sequence[Tile],
    origin: Shape,
    how: tuple[Keeping, Signs],
    factors: Array,
    choices: Array,
) -> bool:
    """Write the base plus what is kept of each difference. Return whether all is finite.

    `factors` has a float32 scale and weight for each model. `choices` has two int64 for each: the
    bits of the least magnitude that is kept, or a limit out of `CHANCES` and the key of the draws.
    """
    require_shapes(out.shape, base.bits, *(model.bits for model in models))
    require_shapes((len(models), 2), factors, choices)
    dtype, arrays = _of_one_dtype(models)
    loop, room = _add_to_base(base.dtype, dtype, out.dtype, *how), np.empty((1, _END), np.float32)
    peak = loop(for_loop(*out), for_loop(*base), *origin, factors, choices, room, *arrays)
    return peak <= largest_that_fits(out.dtype)


def _of_one_dtype(tiles: Sequence[Tile]) -> tuple[DType, list[Array]]:
    """A loop can go through its arguments only if they have one type."""
    if len({tile.dtype for tile in tiles}) > 1:
        tiles = [Tile.of(widened(tile)) for tile in tiles]
    return tiles[0].dtype, [for_loop(*tile) for tile in tiles]


@inlined
def _difference(value: Scalar, base: Scalar) -> Scalar:
    """An infinity that both have, as a mask of attention does, has not changed."""
    return f32(0) if value == base else f32(value - base)


@inlined
def _key_of_row(key: Scalar, index: Scalar) -> Scalar:
    """Return the output of SplitMix64 with this seed and index."""
    state = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E37_79B9_7F4A_7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58_476D_1CE4_E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D0_49BB_1331_11EB)
    return state ^ state >> np.uint64(31)


@inlined
def _draw(key: Scalar, column: Scalar) -> Scalar:
    """Return a number below `CHANCES`, by Wellons' lowbias32 with half of the key in its middle."""
    bits = u32(u32(u32(column) * u32(0x9E37_79B9)) + u32(key))
    bits = u32(u32(bits ^ bits >> u32(16)) * u32(0x7FEB_352D))
    bits = u32(bits ^ u32(key >> np.uint64(32)))
    bits = u32(u32(bits ^ bits >> u32(15)) * u32(0x846C_A68B))
    return i32(u32(bits ^ bits >> u32(16)) >> u32(2))


@compiled
def _add_to_base(first: DType, other: DType, result: DType, keeps: Keeping, signs: Signs) -> Loop:
    widen_base, widen, narrow = exactly(first), exactly(other), narrowing(result)
    trims, drops = keeps == "largest", keeps == "random"
    elects, divides = signs != "any", signs == "elected mean"
    used = _END if elects else _RISE

    def loop(
        out: Matrix,
        base: Matrix,
        top: int,
        left: int,
        factors: Matrix,
        choices: Matrix,
        room: Matrix,
        *models: Matrix,
    ) -> Scalar:
        peak, change, sums = i32(0), i32(0), room.data
        for i in range(out.rows):
            for at in range(0, out.columns, _BLOCK):
                b, z = advanced(row(base, i), at), advanced(row(out, i), at)
                count = smaller(_BLOCK, out.columns - at)
                for start in range(0, used, _APART):
                    for j in range(count):
                        sums[start + j] = 0
                for n in range(len(models)):
                    x = advanced(row(models[n], i), at)
                    scale, weight = row(factors, n)[0], row(factors, n)[1]
                    limit, key = i32(row(choices, n)[0]), _key_of_row(row(choices, n)[1], top + i)
                    most = i32(0)
                    for j in range(count):
                        term = _difference(widen(x[j]), widen_base(b[j]))
                        most = larger(most, magnitude(term))
                        if trims:
                            term = term if magnitude(term) >= limit else f32(0)
                        if drops:
                            term = term * scale if _draw(key, left + at + j) < limit else f32(0)
                        term *= weight
                        sums[_TOTAL + j] += term
                        if elects:
                            sums[_RISE + j] += term if term > 0 else f32(0)
                            sums[_FALL + j] += term if term < 0 else f32(0)
                        if divides:
                            sums[_RISE_WEIGHT + j] += weight if term > 0 else f32(0)
                            sums[_FALL_WEIGHT + j] += weight if term < 0 else f32(0)
                    change = larger(change, most)
                for j in range(count):
                    total = sums[_TOTAL + j]
                    rises = total >= 0
                    if elects:
                        total = _either(rises, sums[_RISE + j], sums[_FALL + j])
                    if divides:
                        share = _either(rises, sums[_RISE_WEIGHT + j], sums[_FALL_WEIGHT + j])
                        total /= f32(1) if share == 0 else share
                    value = widen_base(b[j]) + total
                    peak = larger(peak, magnitude(f32(value)))
                    z[j] = narrow(value)
        # A NaN must be seen even where it is dropped or outvoted.
        return peak if change < INFINITY else change

    return loop


@inlined
def _either(is_first: Scalar, first: Scalar, second: Scalar) -> Scalar:
    """Both are loaded before the choice, so that it becomes a select."""
    return first if is_first else second


def count_changes(counts: Array, base: Tile, model: Tile, upper: int | None) -> None:
    """Count the magnitudes of differences by their upper 16 bits, into a row of int64.

    Given those `upper` bits, count the magnitudes that have them by their lower 16.
    """
    require_shapes(base.shape, model.bits)
    require_shapes((1, _BINS), counts)
    loop, room = _count_changes(base.dtype, model.dtype, upper is None), np.empty((2, _BLOCK), "i4")
    loop(for_loop(*base), for_loop(*model), upper or 0, counts, room)


@compiled
def _count_changes(first: DType, other: DType, by_upper: bool) -> Loop:
    widen_base, widen = exactly(first), exactly(other)

    def loop(base: Matrix, model: Matrix, upper: int, counts: Matrix, room: Matrix) -> Scalar:
        sizes, found = row(room, 0), row(room, 1)
        for i in range(base.rows):
            for at in range(0, base.columns, _BLOCK):
                b, x = advanced(row(base, i), at), advanced(row(model, i), at)
                count, matches = smaller(_BLOCK, base.columns - at), 0
                for j in range(count):
                    sizes[j] = magnitude(_difference(widen(x[j]), widen_base(b[j])))
                if by_upper:
                    for j in range(count):
                        counts.data[u32(sizes[j]) >> u32(HISTOGRAM_BITS)] += 1
                    continue
                # Matches come at random, so they are gathered without a branch.
                for j in range(count):
                    found[matches] = sizes[j]
                    matches += sizes[j] >> HISTOGRAM_BITS == upper
                for j in range(matches):
                    counts.data[found[j] & _BINS - 1] += 1
        return 0

    return loop


def add_magnitudes(
    digits: Array, base: Tile, model: Tile, origin: Shape, limit: int, key: int
) -> None:
    """Add the magnitudes of all differences to an exact sum, and those kept at random to a second.

    Rows must begin at a multiple of `RUN` of the whole matrix. What is not finite is left out.
    """
    require_shapes(base.shape, model.bits)
    require_shapes((2, DIGITS), digits)
    loop, room = _add_magnitudes(base.dtype, model.dtype), np.empty((2, RUN))
    loop(for_loop(*base), for_loop(*model), *origin, limit, key, digits, room)


@compiled
def _add_magnitudes(first: DType, other: DType) -> Loop:
    widen_base, widen = exactly(first), exactly(other)

    def loop(
        base: Matrix,
        model: Matrix,
        top: int,
        left: int,
        limit: int,
        key: int,
        digits: Matrix,
        room: Matrix,
    ) -> Scalar:
        whole, kept = row(room, 0), row(room, 1)
        for i in range(base.rows):
            own = _key_of_row(key, top + i)
            for at in range(0, base.columns, RUN):
                b, x = advanced(row(base, i), at), advanced(row(model, i), at)
                count = smaller(RUN, base.columns - at)
                for j in range(count):
                    bits = magnitude(_difference(widen(x[j]), widen_base(b[j])))
                    size = float_of(bits if bits < INFINITY else i32(0))
                    whole[j] = f64(size)
                    kept[j] = f64(size if _draw(own, left + at + j) < i32(limit) else f32(0))
                add_run(row(digits, 0), whole, count)
                add_run(row(digits, 1), kept, count)
        return 0

    return loop

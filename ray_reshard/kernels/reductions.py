"""Folding a matrix into totals that do not depend on how it was cut, or on the processor."""

import math

import numpy as np

from ray_reshard.core.arrays import Array, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import larger, smaller, widening
from ray_reshard.kernels.loops import (
    Loop,
    Matrix,
    Row,
    Scalar,
    advanced,
    bits_of,
    compiled,
    f64,
    inlined,
    require_shapes,
    row,
)

RUN = 1024
"""So many products are added as float64, in a fixed order, before they join an exact sum."""
DIGITS = 68
"""An exact sum has so many digits, each worth 2**32 of the one before, with room to carry."""
_LOWEST_BIT = -1074
HISTOGRAM_BITS = 16


def add_products(digits: Array, first: Tile, second: Tile | None) -> None:
    """Add the products of two matrices, or the elements of one, to a row of `DIGITS` int64.

    Rows must begin at a multiple of `RUN` of the whole matrix. What is not finite is left out.
    """
    is_pair, second = second is not None, first if second is None else second
    require_shapes(first.shape, second.bits)
    require_shapes((1, DIGITS), digits)
    loop = _add_products(first.dtype, second.dtype, is_pair)
    loop(first.bits, second.bits, digits, np.empty((1, RUN)))


@compiled
def _add_products(first: DType, second: DType, is_pair: bool) -> Loop:
    widen_first, widen_second = widening(first), widening(second)

    def loop(a: Matrix, b: Matrix, digits: Matrix, scratch: Matrix) -> Scalar:
        for i in range(a.rows):
            for left in range(0, a.columns, RUN):
                x, y = advanced(row(a, i), left), advanced(row(b, i), left)
                terms, count = scratch.data, smaller(RUN, a.columns - left)
                for j in range(count):
                    term = f64(widen_first(x[j]))
                    if is_pair:
                        term *= f64(widen_second(y[j]))
                    terms[j] = term if term - term == 0 else 0.0
                add_run(digits.data, terms, count)
        return 0

    return loop


@inlined
def add_run(digits: Row, terms: Row, count: int) -> None:
    """Add up to `RUN` float64 to an exact sum. `terms` is overwritten.

    They are summed in a tree of fixed shape, which zeros fill to 16, 128 or `RUN` terms.
    """
    if count > 128:
        _fold(terms, count, 128)
    if count > 16:
        _fold(terms, smaller(count, 128), 16)
    _fold(terms, smaller(count, 16), 2)
    _add_exactly(digits, terms[0] + terms[1])


@inlined
def _fold(terms: Row, count: int, width: int) -> None:
    """Add up eight rows of this width, into the first."""
    for j in range(count, 8 * width):
        terms[j] = 0.0
    for j in range(width):
        at = advanced(terms, j)
        low = (at[0] + at[width]) + (at[2 * width] + at[3 * width])
        at[0] = low + ((at[4 * width] + at[5 * width]) + (at[6 * width] + at[7 * width]))


@inlined
def _add_exactly(digits: Row, value: Scalar) -> None:
    if value == 0:
        return
    bits = np.int64(bits_of(value))
    exponent, sign = bits >> 52 & 0x7FF, -1 if value < 0 else 1
    fraction = bits & (1 << 52) - 1 | (1 << 52 if exponent else 0)
    lowest = larger(exponent, 1) - 1
    place, shift = lowest >> 5, lowest & 31
    digits[place] += sign * (fraction << shift & 0xFFFF_FFFF)
    digits[place + 1] += sign * (fraction >> 32 - shift & 0xFFFF_FFFF)
    digits[place + 2] += sign * (fraction >> 32 - shift >> 32)


def value_of_sum(digits: Array) -> float:
    """Return the float64 nearest to an exact sum."""
    whole: int = sum(digit << 32 * place for place, digit in enumerate(digits.tolist()) if digit)
    try:
        return whole / (1 << -_LOWEST_BIT)
    except OverflowError:
        return math.inf if whole > 0 else -math.inf

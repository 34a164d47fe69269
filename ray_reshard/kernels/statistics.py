"""One pass over a matrix for its sums, its largest magnitude and its counts of special values."""

import numpy as np

from ray_reshard.core.arrays import Array, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import (
    FLOAT64,
    INFINITY,
    exactly,
    for_loop,
    larger,
    magnitude,
    smaller,
)
from ray_reshard.kernels.loops import (
    Loop,
    Matrix,
    Row,
    Scalar,
    advanced,
    bits_of,
    compiled,
    f64,
    float_of,
    i32,
    inlined,
    require_shapes,
    row,
)
from ray_reshard.kernels.reductions import DIGITS, RUN, add_run

SUM, SQUARES, OTHERS = range(3)
"""The rows of a total. The first two are exact sums, and the last has these columns."""
ZEROS, INFINITIES, NANS, LARGEST = range(4)
SHORT_RUN = RUN // 8


def add_statistics(total: Array, values: Tile) -> None:
    """Add floats that have a zero to a total, in which `LARGEST` is the bits of a float64.

    Rows must begin at a multiple of `RUN` of the whole matrix. What is not finite is only counted.
    """
    require_shapes((3, DIGITS), total)
    stored = for_loop(*values)
    rooms = np.empty((1, RUN), stored.dtype), np.empty((1, 2 * SHORT_RUN))
    _add_statistics(values.dtype)(stored, total, *rooms)


@inlined
def _magnitude_of_float64(value: Scalar) -> Scalar:
    return np.int64(bits_of(abs(value)))


@compiled
def _add_statistics(dtype: DType) -> Loop:
    is_wide, widen = dtype == FLOAT64, exactly(dtype)
    size_of, infinity = (_magnitude_of_float64, 0x7FF << 52) if is_wide else (magnitude, INFINITY)

    @inlined
    def eighths(values: Row, width: int, sums: Row) -> Scalar:
        """Add up eight rows of this width, and their squares. Return the peak and the zeros."""
        peak, zeros = size_of(widen(values[0])), i32(0)
        for j in range(width):
            at = advanced(values, j)
            a, b, c, d = widen(at[0]), widen(at[width]), widen(at[2 * width]), widen(at[3 * width])
            at = advanced(at, 4 * width)
            e, f, g, h = widen(at[0]), widen(at[width]), widen(at[2 * width]), widen(at[3 * width])
            peak = larger(peak, larger(largest(a, b, c, d), largest(e, f, g, h)))
            zeros = i32(zeros + i32(_zeros(a, b, c, d) + _zeros(e, f, g, h)))
            sums[j] = _sum(a, b, c, d) + _sum(e, f, g, h)
            sums[SHORT_RUN + j] = _squares(a, b, c, d) + _squares(e, f, g, h)
        return peak, zeros

    @inlined
    def largest(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
        return larger(larger(size_of(a), size_of(b)), larger(size_of(c), size_of(d)))

    @inlined
    def without_specials(values: Row, count: int, into: Row, others: Row) -> None:
        """Count what is not finite, and copy the values with zeros in its place."""
        for j in range(count):
            size = size_of(widen(values[j]))
            into[j] = values[j]
            if size >= infinity:
                into[j] = 0
                others[INFINITIES if size == infinity else NANS] += 1
                others[ZEROS] -= 1

    def loop(values: Matrix, total: Matrix, copy: Matrix, room: Matrix) -> Scalar:
        others, most = row(total, OTHERS), np.int64(0)
        for i in range(values.rows):
            for left in range(0, values.columns, RUN):
                run, count = advanced(row(values, i), left), smaller(RUN, values.columns - left)
                padded = RUN if count > SHORT_RUN else SHORT_RUN
                if count < padded:
                    for j in range(count):
                        copy.data[j] = run[j]
                    for j in range(count, padded):
                        copy.data[j] = 0
                    run = copy.data
                while True:
                    if padded == RUN:
                        peak, zeros = eighths(run, RUN // 8, room.data)
                    else:
                        peak, zeros = eighths(run, SHORT_RUN // 8, room.data)
                    if peak < infinity:
                        break
                    without_specials(run, count, copy.data, others)
                    run = copy.data
                most = larger(most, np.int64(peak))
                others[ZEROS] += zeros - (padded - count)
                add_run(row(total, SUM), room.data, padded // 8)
                add_run(row(total, SQUARES), advanced(room.data, SHORT_RUN), padded // 8)
        if not is_wide:
            most = np.int64(bits_of(f64(float_of(most))))
        others[LARGEST] = larger(others[LARGEST], most)
        return 0

    return loop


@inlined
def _zeros(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
    return i32(i32(i32(a == 0) + i32(b == 0)) + i32(i32(c == 0) + i32(d == 0)))


@inlined
def _sum(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
    return (f64(a) + f64(b)) + (f64(c) + f64(d))


@inlined
def _squares(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
    return (f64(a) * f64(a) + f64(b) * f64(b)) + (f64(c) * f64(c) + f64(d) * f64(d))

"""Weighted sums of matrices: means, and weights with an adapter's product added."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.casts import cast_into
from ray_reshard.kernels.floats import (
    FLOAT32,
    FLOAT64,
    for_loop,
    larger,
    largest_that_fits,
    magnitude,
    narrowing,
    widening,
)
from ray_reshard.kernels.loops import (
    LANES,
    Loop,
    Matrix,
    Scalar,
    compiled,
    f32,
    i32,
    require_shapes,
    row,
)

# The products of this many elements stay in the processor's cache until they are added.
_STRIP = 512 << 10


def weighted_sum(
    out: Tile, terms: Sequence[Tile], weights: Sequence[float], divisor: float = 1.0
) -> bool:
    """Add two terms or more in the order given, and divide. Return whether all is finite.

    It is done in float32, unless `out` and the terms are float64.
    """
    require_shapes(out.shape, *(term.bits for term in terms))
    total, weight, last = terms[0], weights[0], len(terms) - 1
    wide = FLOAT64 if out.dtype == FLOAT64 else FLOAT32
    # The loop is vectorised only if it writes to other memory than it reads.
    partial = [Tile.empty(out.shape, wide) for _ in range(min(2, last - 1))]
    peak = 0.0
    for place in range(1, len(terms)):
        term, into = terms[place], out if place == last else partial[(place - 1) % 2]
        divides = place == last and divisor != 1
        peak = _add(total.dtype, term.dtype, into.dtype, divides)(
            for_loop(*total), weight, for_loop(*term), weights[place], divisor, for_loop(*into)
        )
        total, weight = into, 1.0
    return peak <= largest_that_fits(out.dtype)


@compiled
def _add(first: DType, second: DType, result: DType, divides: bool) -> Loop:
    widen_first, widen_second, narrow = widening(first), widening(second), narrowing(result)

    def loop(a: Matrix, p: float, b: Matrix, q: float, divisor: float, out: Matrix) -> Scalar:
        peak = i32(0)
        for i in range(out.rows):
            x, y, z = row(a, i), row(b, i), row(out, i)
            for j in range(out.columns):
                value = widen_first(x[j]) * f32(p) + widen_second(y[j]) * f32(q)
                if divides:
                    value /= f32(divisor)
                peak = larger(peak, magnitude(value))
                z[j] = narrow(value)
        return peak

    def in_float64(a: Matrix, p: float, b: Matrix, q: float, divisor: float, out: Matrix) -> Scalar:
        peak = i32(0)
        for i in range(out.rows):
            x, y, z = row(a, i), row(b, i), row(out, i)
            for j in range(out.columns):
                value = x[j] * p + y[j] * q
                if divides:
                    value /= divisor
                z[j] = value
                peak = larger(peak, magnitude(f32(value - value)))  # 0 if finite, and else NaN.
        return peak

    return in_float64 if result == FLOAT64 else loop


def add_product(
    out: Tile, weight: Tile, up: Array, down: Array, grain: Shape, lengths: Array | None = None
) -> bool:
    """Write `weight + up @ down`, and return whether all of it is finite.

    BLAS sums in an order that depends on the shape, so it always gets boxes of one `grain`. If
    that is whole rows, they can be given new `lengths`, as DoRA does.
    """
    _keep_blas_to_one_thread()
    (rows, columns), (height, width), across, fits = out.shape, grain, strip_width(grain), True
    room = np.empty((min(height, rows), min(across, columns) + LANES), np.float32)
    for left in range(0, columns, across):
        for top in range(0, rows, height):
            box = slice(top, top + height), slice(left, left + across)
            some_up, some_down = up[box[0]], down[:, box[1]]
            product = room[: len(some_up), : some_down.shape[1]]
            for at in range(0, product.shape[1], width):
                np.matmul(some_up, some_down[:, at : at + width], out=product[:, at : at + width])
            terms = [Tile.of(product), weight.part(box)]
            if lengths is None:
                fits &= weighted_sum(out.part(box), terms, (1.0, 1.0))
            else:
                merged = Tile.empty(product.shape, FLOAT32)
                fits &= weighted_sum(merged, terms, (1.0, 1.0))
                fits &= _rescale_rows(out.part(box), merged.array, lengths[box[0]])
    return fits


def strip_width(grain: Shape) -> int:
    """Return for how many columns the products are held at once."""
    return max(1, _STRIP // (grain[0] * grain[1])) * grain[1]


def _rescale_rows(out: Tile, values: Array, lengths: Array) -> bool:
    # numpy sums in pairs, in an order that is the same on every processor.
    norms = np.sqrt(np.square(values).sum(axis=1, keepdims=True))
    factors = np.where(norms == 0, 0, lengths / norms)
    values *= factors
    is_finite = np.isfinite([norms, lengths, factors]).all()
    return cast_into(out, Tile.of(values)) and bool(is_finite)


@cache
def _keep_blas_to_one_thread() -> None:
    """Tasks already fill the cores."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, user_api="blas")

"""Codes that stand for the entries of a table, as those of bitsandbytes do."""

import numpy as np

from ray_reshard.core.arrays import Array, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import larger, largest_that_fits, magnitude, narrowing
from ray_reshard.kernels.loops import (
    Loop,
    Matrix,
    Scalar,
    compiled,
    f32,
    i32,
    require_shapes,
    row,
    viewed,
)
from ray_reshard.kernels.quantized import spread_row, spread_scratch


def look_up(
    out: Tile, codes: Array, table: Array, scales: Array, width: int, factor: float, offset: float
) -> bool:
    """Write `table[code] * scale * factor + offset`, and return whether all of it is finite.

    `codes` are bytes. With a table of 16 entries each holds two, and the first is its high half.
    So many columns of a row as `width` says share a scale.
    """
    (rows, columns), count = out.shape, 2 if table.size == 16 else 1
    require_shapes((1, 1 << 8 // count), table)
    require_shapes((rows, -(-columns // count)), codes)
    require_shapes((rows, -(-columns // width)), scales)
    if count == 2:  # One look then finds both.
        table = np.column_stack([table.repeat(16), np.tile(table[0], 16)]).reshape(1, -1)
    peak = _look_up(count, out.dtype)(
        codes, table, scales, width, factor, offset, out.bits, spread_scratch(columns)
    )
    return peak <= largest_that_fits(out.dtype)


@compiled
def _look_up(count: int, dtype: DType) -> Loop:
    narrow, word = narrowing(dtype), np.uint64 if count == 2 else np.uint32

    def loop(
        codes: Matrix,
        table: Matrix,
        scales: Matrix,
        width: int,
        factor: float,
        offset: float,
        out: Matrix,
        scratch: Matrix,
    ) -> Scalar:
        peak, found = i32(0), row(scratch, 1)
        entries, words = viewed(table.data, word), viewed(found, word)
        for i in range(out.rows):
            code, made = row(codes, i), row(out, i)
            for j in range(codes.columns):
                words[j] = entries[code[j]]
            scale = spread_row(scales, i, width, out.columns, row(scratch, 0))
            for j in range(out.columns):
                value = found[j] * scale[j] * f32(factor) + f32(offset)
                peak = larger(peak, magnitude(value))
                made[j] = narrow(value)
        return peak

    return loop

"""Between floats and the codes of a quantised matrix, which mean `(code - zero point) * scale`.

Scales and zero points come as float32, with one element for each block of the matrix. A block is
so many rows and columns, and those at the far edges may be short.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ray_reshard.core.arrays import BITS, Array, Shape, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import (
    E2M1,
    FORMATS,
    MANTISSA,
    Format,
    larger,
    largest_that_fits,
    magnitude,
    narrowing,
    rounding_to,
    smaller,
    widening,
    widening_from,
)
from ray_reshard.kernels.loops import (
    LANES,
    Loop,
    Matrix,
    Row,
    Scalar,
    add_square,
    advanced,
    bits_of,
    compiled,
    f32,
    f64,
    fill_lanes,
    float_of,
    i32,
    inlined,
    require_shapes,
    row,
    transpose_square,
    u32,
    viewed,
)

# Adding this to a small float32 rounds it to an integer, which is then its low bits.
_INTEGERS = np.float32(3 << 22)
# So many elements of 16 bits fill the vectors of an unrolled loop.
_LONG_RUN = 128
_SEARCHED_BLOCKS = 128
_MX_BLOCK = 32
# Half of a scale can only be better where it would map the largest magnitude between these.
_HALVED_FROM, _HALVED_TO = 7.0, 7.625


class Codes(NamedTuple):
    """How the elements of a matrix are stored.

    They are floats of a `format`, or else integers, which are stored with `offset` added. Those
    of fewer than 8 bits share a byte with their neighbours in a row, the first in the lowest
    bits. With `lanes`, rows share 32-bit words instead, and row i has place `lanes[i]` in them.
    """

    bits: int
    format: Format | None = None
    offset: int = 0
    lanes: tuple[int, ...] = ()
    range_bits: int = 0
    """How many of its bits an integer may use, if not all."""

    def as_stored(self, words: Array, shape: Shape, first_row: int = 0) -> Array:
        """Return the words of a matrix of this shape as loops take them."""
        (rows, columns), count = shape, len(self.lanes)
        if count:
            require_shapes((-(-(first_row % count + rows) // count), columns), words)
            return words.view(np.uint32)
        stored = words.view(np.uint8)
        require_shapes((rows, -(-columns * self.bits // 8)), stored)
        return stored


def _grid(shape: Shape, block: Shape, first_row: int = 0) -> Shape:
    return -(-(first_row % block[0] + shape[0]) // block[0]), -(-shape[1] // block[1])


@inlined
def spread_row(grid: Matrix, index: int, width: int, columns: int, into: Row) -> Row:
    """Return a row of a grid with a value for each column. `into` has `LANES` to spare."""
    values = row(grid, index)
    if width == 1:
        return values
    if width >= LANES and width & width - 1 == 0:
        shift = 0
        while 1 << shift < width:
            shift += 1
        for left in range(0, columns, LANES):
            fill_lanes(advanced(into, left), values[left >> shift])
        return into
    for block in range(grid.columns):
        for left in range(block * width, smaller(block * width + width, columns), LANES):
            fill_lanes(advanced(into, left), values[block])
    return into


def spread_scratch(columns: int) -> Array:
    """Return two rows of float32 for `spread_row` to fill."""
    return np.empty((2, columns + LANES), np.float32)


def _scratch(columns: int) -> tuple[Array, Array]:
    """Return rows for the scales and zero points of each column, and one for its code."""
    return spread_scratch(columns), np.zeros((1, columns + LANES), np.uint8)


def decode(
    out: Tile,
    words: Array,
    codes: Codes,
    scales: Array,
    zeros: Array | None,
    block: Shape,
    first_row: int = 0,
) -> bool:
    """Write what codes mean, and return whether all of it is finite.

    `first_row` is the place of the first row in the whole matrix. It need not begin a block.
    """
    has_zeros, zeros = zeros is not None, scales if zeros is None else zeros
    require_shapes(_grid(out.shape, block, first_row), scales, zeros)
    stored = codes.as_stored(words, out.shape, first_row)
    peak = _decode(codes, has_zeros, out.dtype)(
        stored, scales, zeros, *block, first_row, out.bits, *_scratch(out.shape[1])
    )
    return peak <= largest_that_fits(out.dtype)


@compiled
def _decode(codes: Codes, has_zeros: bool, dtype: DType) -> Loop:
    unpack, value_of, narrow = _unpacking(codes), _meaning(codes), narrowing(dtype)

    def loop(
        stored: Matrix,
        scales: Matrix,
        zeros: Matrix,
        height: int,
        width: int,
        first_row: int,
        out: Matrix,
        spread: Matrix,
        unpacked: Matrix,
    ) -> Scalar:
        peak, scale, zero = i32(0), row(spread, 0), row(spread, 1)
        for i in range(out.rows):
            band, within = divmod(first_row % height + i, height)
            if i == 0 or within == 0:
                scale = spread_row(scales, band, width, out.columns, row(spread, 0))
                if has_zeros:
                    zero = spread_row(zeros, band, width, out.columns, row(spread, 1))
            code, made = unpack(stored, first_row, i, row(unpacked, 0)), row(out, i)
            for j in range(out.columns):
                value = value_of(code[j])
                if has_zeros:
                    value -= zero[j]
                value *= scale[j]
                peak = larger(peak, magnitude(value))
                made[j] = narrow(value)
        return peak

    return loop


def _meaning(codes: Codes) -> Callable[[Scalar], Scalar]:
    """Return what a loop calls for the float32 of a code in a byte of its own."""
    if codes.format:
        return widening_from(codes.format)
    offset = codes.offset
    return inlined(lambda code: f32(np.int8(code - offset)))


def _unpacking(codes: Codes) -> Callable[[Matrix, int, int, Row], Row]:
    """Return what a loop calls for a row of codes, with a byte for each."""
    bits, lanes, count, mask = codes.bits, codes.lanes, 8 // codes.bits, (1 << codes.bits) - 1
    word = BITS[count].type

    def from_words(stored: Matrix, first_row: int, i: int, into: Row) -> Row:
        index, lane = divmod(first_row % len(lanes) + i, len(lanes))
        words, shift = row(stored, index), u32(bits * lanes[lane] & 31)
        for j in range(stored.columns):
            into[j] = words[j] >> shift & mask
        return into

    def from_bytes(stored: Matrix, first_row: int, i: int, into: Row) -> Row:
        packed = row(stored, i)
        if count == 1:
            return packed
        neighbours = viewed(into, word)
        for j in range(stored.columns):
            codes = word(0)
            for place in range(count):
                codes = word(codes | (packed[j] >> bits * place & mask) << 8 * place)
            neighbours[j] = codes
        return into

    return inlined(from_words if lanes else from_bytes)


def block_maxima(
    values: Tile, block: Shape, of: Literal["sizes", "positives", "negatives"] = "sizes"
) -> Array:
    """Return the largest magnitude in each block as float32, or 0 if it has no such value.

    It is not finite if any of those values is not.
    """
    maxima = np.empty(_grid(values.shape, block), np.float32)
    width = min(block[1], values.shape[1])
    if block[0] == 1 and width >= _LONG_RUN:
        _maxima_of_runs(values.dtype, of)(values.bits, width, maxima)
    else:
        scratch = np.empty((2, maxima.shape[1] * width), values.bits.dtype)
        _maxima_of_blocks(values.dtype, of)(values.bits, block[0], width, maxima, scratch)
    return maxima


def _sizing(dtype: DType, of: str) -> Callable[[Scalar], Scalar]:
    """Return what a loop calls for the bits of a magnitude, which are ordered as it is."""
    sign, stored = FORMATS[dtype.name].sign, BITS[dtype.size].type
    takes_all, wanted = of == "sizes", sign * (of == "negatives")
    return inlined(
        lambda bits: stored(bits & sign - 1 if takes_all or stored(bits & sign) == wanted else 0)
    )


@compiled
def _maxima_of_runs(dtype: DType, of: str) -> Loop:
    widen, size_of, stored = widening(dtype), _sizing(dtype, of), BITS[dtype.size].type

    def loop(values: Matrix, width: int, out: Matrix) -> Scalar:
        for i in range(out.rows):
            for block in range(out.columns):
                bits, best = advanced(row(values, i), block * width), stored(0)
                for j in range(smaller(width, values.columns - block * width)):
                    best = larger(best, size_of(bits[j]))
                row(out, i)[block] = widen(best)
        return 0

    return loop


@compiled
def _maxima_of_blocks(dtype: DType, of: str) -> Loop:
    """The rows of a block are joined first. Then neighbours are, all along the row."""
    widen, size_of, stored = widening(dtype), _sizing(dtype, of), BITS[dtype.size].type
    pair, half = BITS[2 * dtype.size].type, 8 * dtype.size

    def loop(values: Matrix, height: int, width: int, out: Matrix, scratch: Matrix) -> Scalar:
        for band in range(out.rows):
            largest, spare, run = row(scratch, 0), row(scratch, 1), width
            bits = row(values, band * height)
            for j in range(values.columns):
                largest[j] = size_of(bits[j])
            for j in range(values.columns, scratch.columns):
                largest[j] = 0
            for i in range(band * height + 1, smaller(band * height + height, values.rows)):
                bits = row(values, i)
                for j in range(values.columns):
                    largest[j] = larger(largest[j], size_of(bits[j]))
            while run % 2 == 0:
                run, pairs = run // 2, viewed(largest, pair)
                for j in range(out.columns * run):
                    spare[j] = larger(stored(pairs[j]), stored(pairs[j] >> half))
                largest, spare = spare, largest
            if run > 1:
                for block in range(out.columns):
                    best = stored(0)
                    for j in range(block * run, block * run + run):
                        best = larger(best, largest[j])
                    spare[block] = best
                largest = spare
            maxima = row(out, band)
            for block in range(out.columns):
                maxima[block] = widen(largest[block])
        return 0

    return loop


def encode(
    words: Array,
    values: Tile,
    codes: Codes,
    scales: Array,
    zeros: Array | None,
    block: Shape,
    largest: float,
) -> tuple[float, float]:
    """Round finite values to the nearest code. Return the sums of the squares of errors and values.

    `largest` is about the largest magnitude, by which those sums are kept within float32.
    """
    has_zeros, zeros = zeros is not None, scales if zeros is None else zeros
    require_shapes(_grid(values.shape, block), scales, zeros)
    stored, sums = codes.as_stored(words, values.shape), np.zeros((1, 2))
    unit = 1.0 if largest == 0 or 1e-10 < largest < 1e10 else max(largest, 1e-30)
    _encode(codes, has_zeros, values.dtype, unit != 1)(
        values.bits, scales, zeros, *block, 1 / unit, stored, sums, *_scratch(values.shape[1])
    )
    error, norm = sums[0].tolist()
    return error * unit**2, norm * unit**2


@compiled
def _encode(codes: Codes, has_zeros: bool, dtype: DType, has_unit: bool) -> Loop:
    widen, nearest, pack = widening(dtype), _nearest(codes), _packing(codes)
    is_packed = bool(codes.lanes) or codes.bits < 8

    def loop(
        values: Matrix,
        scales: Matrix,
        zeros: Matrix,
        height: int,
        width: int,
        per_unit: float,
        stored: Matrix,
        sums: Matrix,
        spread: Matrix,
        unpacked: Matrix,
    ) -> Scalar:
        scale, zero, totals = row(spread, 0), row(spread, 1), row(sums, 0)
        for i in range(values.rows):
            band, within = divmod(i, height)
            if within == 0:
                scale = spread_row(scales, band, width, values.columns, row(spread, 0))
                if has_zeros:
                    zero = spread_row(zeros, band, width, values.columns, row(spread, 1))
            bits, code = row(values, i), row(unpacked, 0) if is_packed else row(stored, i)
            errors, norm = f32(0), f32(0)
            for j in range(values.columns):
                value, step = widen(bits[j]), scale[j]
                scaled = value / step
                if has_zeros:
                    scaled += zero[j]
                code[j], miss = nearest(scaled)
                if has_unit:
                    value, step = value * f32(per_unit), step * f32(per_unit)
                errors, norm = add_square(errors, miss * step), add_square(norm, value)
            totals[0] += f64(errors)
            totals[1] += f64(norm)
            if is_packed:
                pack(stored, i, code)
        return 0

    return loop


@cache
def _nearest(codes: Codes, /) -> Callable[[Scalar], Scalar]:
    """Return what a loop calls for the code nearest to a float32, and how far that is from it."""
    if form := codes.format:
        round_to, largest = rounding_to(form), np.float32(form.value(form.largest))

        @inlined
        def nearest_float(value: Scalar) -> Scalar:
            size = float_of(magnitude(value))
            code, rounded = round_to(value, smaller(size, largest))
            return code, rounded - size

        return nearest_float
    half, offset = 1 << (codes.range_bits or codes.bits) - 1, codes.offset
    lowest, highest = np.float32(-half), np.float32(half - 1)

    @inlined
    def nearest_integer(value: Scalar) -> Scalar:
        total = smaller(larger(value, lowest), highest) + _INTEGERS
        return u32(bits_of(total) + offset), total - _INTEGERS - value

    return nearest_integer


def _packing(codes: Codes) -> Callable[[Matrix, int, Row], None]:
    """Return what a loop calls to store a row of codes that have a byte each."""
    bits, lanes, count = codes.bits, codes.lanes, 8 // codes.bits
    word = BITS[count].type

    def into_words(stored: Matrix, i: int, code: Row) -> None:
        index, lane = divmod(i, len(lanes))
        words, shift = row(stored, index), u32(bits * lanes[lane] & 31)
        for j in range(stored.columns):
            words[j] = u32(words[j] if lane else u32(0)) | u32(code[j] << shift)

    def into_bytes(stored: Matrix, i: int, code: Row) -> None:
        packed, neighbours = row(stored, i), viewed(code, word)
        for j in range(stored.columns):
            byte = np.uint8(0)
            for place in range(count):
                byte = np.uint8(byte | neighbours[j] >> (8 - bits) * place)
            packed[j] = byte

    return inlined(into_words if lanes else into_bytes)


def search_scales(scales: Tile, values: Tile, global_scale: float, below: int, above: int) -> None:
    """Replace each 8-bit scale of `LANES` E2M1 codes by the neighbour with the least squared error.

    So many scales `below` and `above` it are tried, and it wins a tie itself. The largest scale
    stays, so that the value which set the global scale is not clipped. The sums have a fixed
    order, so every processor chooses alike.
    """
    require_shapes((len(scales.bits), scales.shape[1] * LANES), values.bits)
    turned = np.empty((LANES, _SEARCHED_BLOCKS), values.bits.dtype)
    scratch = np.empty((LANES + 5, _SEARCHED_BLOCKS), np.float32)
    loop = _search(values.dtype, scales.dtype)
    loop(values.bits, global_scale, below, above, scales.bits, turned, scratch)


@compiled
def _search(dtype: DType, scale_dtype: DType) -> Loop:
    """Blocks are turned into columns, so that each lane of a vector works on a block of its own."""
    widen, widen_scale = widening(dtype), widening(scale_dtype)
    last_code, block_bytes = FORMATS[scale_dtype.name].largest, LANES * dtype.size
    round_to, largest = rounding_to(E2M1), np.float32(E2M1.value(E2M1.largest))
    # With the rows at constant distances, LLVM knows that they do not overlap.
    inverse, scale, errors, least, best = (n * _SEARCHED_BLOCKS for n in range(LANES, LANES + 5))

    @inlined
    def turn(bits: Row, count: int, turned: Matrix, sizes: Row) -> None:
        whole = count - count % LANES
        for first in range(0, whole, LANES):
            square, into = advanced(bits, first * LANES), advanced(turned.data, first)
            transpose_square(square, block_bytes, into, turned.pitch)
        for j in range(whole * LANES, count * LANES):
            row(turned, j % LANES)[j // LANES] = bits[j]
        for j in range(LANES * _SEARCHED_BLOCKS):
            sizes[j] = float_of(magnitude(widen(turned.data[j])))

    @inlined
    def stepped(code: Scalar, step: Scalar) -> Scalar:
        lowest = i32(last_code if code == last_code else 1)
        return smaller(larger(i32(code + step), lowest), i32(last_code))

    @inlined
    def try_step(work: Row, own: Row, count: int, step: int, global_scale: Scalar) -> None:
        for block in range(count):
            work[scale + block] = size = widen_scale(stepped(own[block], step))
            work[inverse + block], work[errors + block] = global_scale / size, 0
        for first in range(0, LANES * _SEARCHED_BLOCKS, 4 * _SEARCHED_BLOCKS):
            for block in range(count):
                factor, error = work[inverse + block], work[errors + block]
                for lane in range(4):
                    size = work[first + lane * _SEARCHED_BLOCKS + block] * factor
                    miss = round_to(size, smaller(size, largest))[1] - size
                    error += miss * miss
                work[errors + block] = error
        for block in range(count):
            error = work[errors + block] * (work[scale + block] * work[scale + block])
            change = f32(error < work[least + block]) * (f32(step) - work[best + block])
            work[best + block] += change
            work[least + block] = smaller(error, work[least + block])

    def loop(
        values: Matrix,
        global_scale: float,
        below: int,
        above: int,
        scales: Matrix,
        turned: Matrix,
        scratch: Matrix,
    ) -> Scalar:
        work = scratch.data
        for i in range(values.rows):
            for left in range(0, scales.columns, _SEARCHED_BLOCKS):
                count = smaller(_SEARCHED_BLOCKS, scales.columns - left)
                turn(advanced(row(values, i), left * LANES), count, turned, work)
                own = advanced(row(scales, i), left)
                for block in range(_SEARCHED_BLOCKS):
                    work[best + block], work[least + block] = 0, np.inf
                for turn_number in range(above + below + 1):
                    step = turn_number if turn_number <= above else above - turn_number
                    try_step(work, own, count, step, f32(global_scale))
                for block in range(count):
                    own[block] = stepped(own[block], i32(work[best + block]))
        return 0

    return loop


def halve_scales(scales: Array, values: Tile, maxima: Array) -> None:
    """Halve each E8M0 scale of 32 E2M1 codes where that errs less, though it clips the largest.

    Errors count with a power of 2.375, which is nearly llmcompressor's, and needs only square
    roots. They are summed as integers, so every processor chooses alike.
    """
    require_shapes(scales.shape, maxima)
    require_shapes((len(scales), scales.shape[1] * _MX_BLOCK), values.bits)
    tried = np.empty((1, scales.shape[1]), np.int64)
    _halve_scales(values.dtype)(values.bits, maxima, scales, tried)


@compiled
def _halve_scales(dtype: DType) -> Loop:
    widen, nearest = widening(dtype), _nearest(Codes(4, E2M1))

    @inlined
    def cost(miss: Scalar) -> Scalar:
        fourth_root = np.sqrt(np.sqrt(abs(miss)))
        return i32(miss * miss * fourth_root * np.sqrt(fourth_root) * f32(1 << 22))

    def loop(values: Matrix, maxima: Matrix, scales: Matrix, tried: Matrix) -> Scalar:
        for i in range(values.rows):
            exponents, count = row(scales, i), 0
            for block in range(scales.columns):
                size = row(maxima, i)[block] * float_of(255 - exponents[block] << MANTISSA)
                tried.data[count] = block
                count += (size >= _HALVED_FROM) & (size < _HALVED_TO) & (exponents[block] > 1)
            for turn in range(count):
                block, gain = tried.data[turn], i32(0)
                bits = advanced(row(values, i), block * _MX_BLOCK)
                per_half = float_of(255 - exponents[block] << MANTISSA)
                for j in range(_MX_BLOCK):
                    scaled = widen(bits[j]) * per_half
                    plain, halved = nearest(scaled * f32(0.5))[1], nearest(scaled)[1] * f32(0.5)
                    gain = i32(gain + cost(plain) - cost(halved))
                exponents[block] -= gain > 0
        return 0

    return loop

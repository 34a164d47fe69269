"""Float formats as data, and how loops widen them to float32 and round to them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ray_reshard.core.arrays import Array
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.kernels.loops import Scalar, bits_of, f32, f64, float_of, i32, inlined, u32

FLOAT32, FLOAT64 = BY_NAME["float32"], BY_NAME["float64"]
MAGNITUDE = 0x7FFF_FFFF
INFINITY = 0x7F80_0000
"""The bits of a float32 without its sign are ordered as its size is, with this and NaN last."""
QUIET_NAN = 0x7FC0_0000
MANTISSA = 23


class Format(NamedTuple):
    """`largest` is the bits of the largest finite value. `special` says what is not finite:

    - `ieee`: an infinity follows the largest, and then NaNs.
    - `nan`: only a NaN follows it.
    - `minus zero`: the bits that would mean -0 are the only NaN.
    """

    bits: int
    mantissa: int
    bias: int
    largest: int
    special: Literal["ieee", "nan", "minus zero", "none"]

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    def value(self, code: int) -> float:
        """Return what the bits of a finite, positive number mean."""
        exponent, fraction = divmod(code, 1 << self.mantissa)
        whole = fraction + (exponent > 0) * (1 << self.mantissa)
        return math.ldexp(whole, max(exponent, 1) - self.bias - self.mantissa)


E2M1 = Format(4, 1, 1, 0x7, "none")
POWERS_OF_TWO = "float8_e8m0fnu"
"""It is an exponent alone, with neither a sign nor a zero."""
FORMATS = {
    "float32": Format(32, 23, 127, 0x7F7F_FFFF, "ieee"),
    "bfloat16": Format(16, 7, 127, 0x7F7F, "ieee"),
    "float16": Format(16, 10, 15, 0x7BFF, "ieee"),
    "float8_e4m3fn": Format(8, 3, 7, 0x7E, "nan"),
    "float8_e5m2": Format(8, 2, 15, 0x7B, "ieee"),
    "float8_e4m3fnuz": Format(8, 3, 8, 0x7F, "minus zero"),
    "float8_e5m2fnuz": Format(8, 2, 16, 0x7F, "minus zero"),
}


@cache
def limits(dtype: DType) -> tuple[float, float]:
    """Return the smallest and the largest positive value of a float."""
    if dtype == FLOAT64:
        return math.ulp(0.0), float(np.finfo(np.float64).max)
    if dtype.name == POWERS_OF_TWO:
        return 2.0**-127, 2.0**127
    form = FORMATS[dtype.name]
    return form.value(1), form.value(form.largest)


@cache
def largest_that_fits(dtype: DType) -> int:
    """Return the bits of the largest float32 that rounds to a finite number of this type."""
    if dtype.size >= FLOAT32.size:
        return INFINITY - 1
    if dtype.name == POWERS_OF_TWO:
        return _float32_bits(1.5 * 2.0**127) - 1
    form = FORMATS[dtype.name]
    tie = (form.value(form.largest) + form.value(form.largest + 1)) / 2
    return _float32_bits(tie) - form.largest % 2


def _float32_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def for_loop(bits: Array, dtype: DType) -> Array:
    """Return floats as loops take them: float64 as it is, and any other as unsigned integers."""
    return bits.view(np.float64) if dtype == FLOAT64 else bits


@inlined
def magnitude(value: Scalar) -> Scalar:
    """Return the bits of a float32 without its sign. A loop reports the largest that it made."""
    return i32(bits_of(value) & MAGNITUDE)


@inlined
def larger(one: Scalar, other: Scalar) -> Scalar:
    return one if one > other else other


@inlined
def smaller(one: Scalar, other: Scalar) -> Scalar:
    return one if one < other else other


@cache
def widening(dtype: DType) -> Callable[[Scalar], Scalar]:
    """Return what a loop calls for the float32 of a stored element. float64 is rounded."""
    if dtype == FLOAT64:
        return inlined(lambda value: f32(value))
    if dtype.name == POWERS_OF_TWO:
        return _widen_power_of_two
    return widening_from(FORMATS[dtype.name])


def exactly(dtype: DType) -> Callable[[Scalar], Scalar]:
    """Return `widening`, but for float64, which stays what it is."""
    return inlined(lambda value: value) if dtype == FLOAT64 else widening(dtype)


@inlined
def _widen_power_of_two(code: Scalar) -> Scalar:
    bits = larger(u32(code << MANTISSA), u32(1 << MANTISSA - 1))
    return float_of(u32(QUIET_NAN) if bits == INFINITY else bits)


@cache
def widening_from(form: Format) -> Callable[[Scalar], Scalar]:
    shift, sign, sign_shift = MANTISSA - form.mantissa, form.sign, 32 - form.bits
    if form.bias == 127:
        return inlined(lambda code: float_of(code << shift))
    rebias, first_normal = 127 - form.bias << MANTISSA, 1 << form.mantissa
    least_normal, largest = np.float32(form.value(first_normal)), form.largest
    has_infinity = form.special == "ieee"
    # The NaNs of 8 bits lose their payload, as in ml_dtypes.
    has_nan, first_nan = form.bits == 8, largest + 1 + has_infinity
    has_minus_zero = form.special != "minus zero"

    @inlined
    def widen(code: Scalar) -> Scalar:
        size = i32(code & sign - 1)
        normal = i32((size << shift) + rebias)
        # A subnormal is given a leading 1, which is then subtracted.
        subnormal = i32(bits_of(float_of(normal + (1 << MANTISSA)) - least_normal))
        bits = subnormal if size < first_normal else normal
        if has_infinity:
            bits = i32(size << shift | INFINITY) if size > largest else bits
        if has_nan:
            bits = i32(QUIET_NAN) if size >= first_nan else bits
        if not has_minus_zero:
            bits = i32(QUIET_NAN) if i32(code) == sign else bits
        return float_of(bits | i32((code & sign) << sign_shift))

    return widen


@cache
def narrowing(dtype: DType) -> Callable[[Scalar], Scalar]:
    """Return what a loop calls to store a float32, rounded to nearest with ties to even.

    The result means nothing for a value past `largest_that_fits`.
    """
    if dtype == FLOAT64:
        return inlined(lambda value: f64(value))
    if dtype == FLOAT32:
        return bits_of
    if dtype.name == "bfloat16":
        return _narrow_to_bfloat16
    if dtype.name == POWERS_OF_TWO:
        return inlined(lambda value: (magnitude(value) + (1 << MANTISSA - 1)) >> MANTISSA)
    round_to = rounding_to(FORMATS[dtype.name])
    return inlined(lambda value: round_to(value, float_of(magnitude(value)))[0])


@inlined
def _narrow_to_bfloat16(value: Scalar) -> Scalar:
    bits = bits_of(value)
    return u32(bits + u32(0x7FFF) + u32(bits >> 16 & 1)) >> 16


@cache
def rounding_to(form: Format) -> Callable[[Scalar, Scalar], Scalar]:
    """Return what a loop calls with a float32 and its size, for the code and the rounded size.

    Adding a large power of two pushes out the bits that the format lacks, and the processor
    rounds. What is left of the size in that sum counts its steps.
    """
    shift, sign, sign_shift = MANTISSA - form.mantissa, form.sign, 32 - form.bits
    least_normal = 128 - form.bias << MANTISSA
    has_minus_zero = form.special != "minus zero"

    @inlined
    def round_to(value: Scalar, size: Scalar) -> Scalar:
        exponent = larger(i32(bits_of(size) & INFINITY), i32(least_normal))
        large = float_of(exponent + (shift << MANTISSA))
        total = size + large
        code = u32(bits_of(total) - bits_of(large) + (u32(exponent - least_normal) >> shift))
        signed = u32(code | u32(bits_of(value) >> sign_shift & sign))
        return (signed if has_minus_zero or code else code), total - large

    return round_to

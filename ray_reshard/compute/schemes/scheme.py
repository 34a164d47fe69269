"""A scheme is data: its number format, and the tensors that hold one matrix.

Every scheme means `(code - zero point) * scale`, over a matrix of outputs by inputs.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.computed import WHOLE, Identity, shape_over
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import E2M1, FORMATS, limits
from ray_reshard.kernels.quantized import Codes


@dataclass(frozen=True, slots=True)
class Float8:
    dtype: DType

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def largest(self) -> float:
        return limits(self.dtype)[1]


@dataclass(frozen=True, slots=True)
class Integer:
    """Codes are signed here, whatever a scheme adds to them in its files."""

    bits: int

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def half(self) -> int:
        return 1 << self.bits - 1

    @property
    def largest(self) -> float:
        return self.half - 0.5


@dataclass(frozen=True, slots=True)
class Float4:
    """E2M1. Two codes share a byte, and the first is its low half."""

    name: str = "float4_e2m1fn"
    largest: float = 6.0


Element = Float8 | Integer | Float4


def pack_rows(codes: Array, bits: int, lanes: tuple[int, ...]) -> Array:
    """Join rows into one of 32-bit words. Row i takes the bits of lane `lanes[i]`."""
    words = np.zeros((-(-len(codes) // len(lanes)), codes.shape[1]), dtype=np.uint32)
    for row, lane in enumerate(lanes):
        some = codes[row :: len(lanes)]
        words[: len(some)] |= some.astype(np.uint32) << bits * lane
    return words


def unpack_rows(words: Array, bits: int, lanes: tuple[int, ...]) -> Array:
    shifts = bits * np.array(lanes, np.uint32)[:, None]
    codes: Array = words[:, None] >> shifts & (1 << bits) - 1
    return codes.reshape(-1, words.shape[1])


TENSOR_WIDE = (WHOLE, WHOLE)


class Part(NamedTuple):
    """A stored tensor with one element `per` so many rows and columns of the matrix."""

    leaf: str
    dtype: DType
    per: Shape
    transposed: bool = False

    def shape_for(self, matrix: Shape) -> Shape:
        shape = shape_over(matrix, self.per)
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True, slots=True)
class Scheme:
    label: str
    element: Element
    codes: Part
    scale: Part
    zero: Part | None = None
    index: Part | None = None
    """Each column's group."""
    global_scale: Part | None = None
    """It divides the other scales, or with `global_multiplies` multiplies them."""
    global_multiplies: bool = False
    exponents: Literal["mx", "up"] | None = None
    """How a scale that must be a power of two is chosen."""
    fills_negative_range: bool = False
    """Whether scales count on the integer that has no positive twin, as -8 is among 4 bits."""
    search: tuple[int, int] | None = None
    """How many 8-bit scales below and above the plain one are tried for each block."""
    lanes: tuple[int, ...] = ()
    """For rows that share a word, each one's place in it."""
    symmetric: bool = True
    zeros_less_one: Literal["each", "word"] | None = None
    """GPTQ stores zero points less 1, taken from each alone or from the word as one number."""
    shuffled: bool = False
    """Whether the columns of a group may lie anywhere."""

    @property
    def parts(self) -> dict[str, Part]:
        roles = ("codes", "scale", "zero", "index", "global_scale")
        return {role: part for role in roles if (part := getattr(self, role))}

    @property
    def block(self) -> Shape:
        return self.scale.per

    @property
    def is_packed(self) -> bool:
        return self.codes.per != (1, 1)

    @property
    def why_unwritten(self) -> str | None:
        """Return why the encoder cannot make it, if it cannot."""
        if self.zero and self.block == TENSOR_WIDE:
            return "it has one zero point for the whole tensor"
        if self.global_scale and not self.search:
            return "its scales must suit a kernel that multiplies in fp8"
        return None

    @property
    def stored_codes(self) -> Codes:
        """Return how the loops find the codes. Packed integers are unsigned in their files."""
        if isinstance(element := self.element, Float8):
            return Codes(8, FORMATS[element.name])
        if isinstance(element, Float4):
            return Codes(4, E2M1)
        if not self.is_packed:
            return Codes(8, range_bits=element.bits)
        lanes = self.lanes if self.codes.per[0] > 1 else ()
        return Codes(element.bits, offset=element.half, lanes=lanes)

    @property
    def identity(self) -> Identity:
        """Return all that decides the bits, for the plan hash."""
        parts = (self.codes, self.scale, self.zero, self.index, self.global_scale)
        forms = [part and (part.dtype.name, part.per) for part in parts]
        rules = (self.exponents, self.fills_negative_range, self.search, self.symmetric)
        stored = (self.lanes, self.zeros_less_one, self.global_multiplies)
        return self.element.name, forms, *stored, *rules


@dataclass(frozen=True, slots=True)
class Quantised:
    """A weight in a scheme: one matrix, or with a `shape` of three lengths, a stack of them."""

    weight: str
    """The name that it has as a float tensor."""
    shape: Shape
    scheme: Scheme
    names: dict[str, str]
    """Those of the scheme's parts, by role."""
    shape_record: str | None = None
    """The name of a tensor that holds `shape`."""
    transposed: bool = False
    """Whether the float tensor is inputs by outputs."""

    @property
    def stored(self) -> list[str]:
        return [*self.names.values(), *filter(None, [self.shape_record])]

    @property
    def float_shape(self) -> Shape:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


class MisfitError(Exception):
    """Tensors do not fit the scheme that their names suggest. The text is the cause."""


class UnknownSchemeError(MisfitError):
    """They may be sound, in a scheme or a variant of one that we do not know."""

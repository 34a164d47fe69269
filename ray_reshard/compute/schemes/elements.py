"""The small number formats, and how zero points share a word."""

from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Array
from ray_reshard.core.dtypes import DType
from ray_reshard.kernels.floats import limits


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

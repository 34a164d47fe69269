"""What can be known of whole tensors before a run: their sizes and sums.

Each function returns a small matrix, which may be read, or be an input of a computation. Several
members are folded together, as if they were one tensor. Values are taken as float32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32, Identity, Input, Reducer, as_matrix, reduce
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels import reductions
from ray_reshard.kernels.floats import FLOAT64
from ray_reshard.kernels.quantized import block_maxima

Pairs = tuple[tuple[int, int | None], ...]


def as_float32(tensor: Tensor) -> Input:
    return Input(replace(as_matrix(tensor), dtype=FLOAT32))


def largest_magnitude(checkpoint: Checkpoint, members: Mapping[str, Tensor]) -> Tensor:
    """Return one float32, which is NaN if any value is."""
    each = [(name, [as_float32(tensor)]) for name, tensor in members.items()]
    return reduce(checkpoint, LargestMagnitude(), each, ((1, 1), FLOAT32))


def sums_of_products(
    checkpoint: Checkpoint, members: Mapping[str, Sequence[Tensor]], pairs: Pairs
) -> Tensor:
    """Return a row with a float64 for each pair of places among a member's tensors.

    `(0, 0)` is the square of the first one's norm, `(0, 1)` a dot product, and `(0, None)` a
    plain sum. Terms that are not finite are left out.
    """
    each = [(name, [*map(as_float32, tensors)]) for name, tensors in members.items()]
    result = (1, len(pairs)), FLOAT64
    return reduce(checkpoint, SumsOfProducts(pairs), each, result, grain=(1, reductions.RUN))


class LargestMagnitude(Reducer):
    """The total is its bits, which are ordered as it is, with NaN last."""

    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "largest magnitude", 1

    def start(self) -> Array:
        return np.zeros((1, 1), np.uint32)

    def merge(self, one: Array, other: Array) -> Array:
        return np.where(one > other, one, other)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        largest = block_maxima(inputs[0], inputs[0].shape).view(np.uint32)
        np.maximum(out[0].bits, largest, out=out[0].bits)

    def finish(self, total: Array) -> Tile:
        return Tile(total, FLOAT32)


@dataclass(frozen=True, slots=True)
class SumsOfProducts(Reducer):
    pairs: Pairs
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "sums of products", 2, self.pairs

    def start(self) -> Array:
        return np.zeros((len(self.pairs), reductions.DIGITS), np.int64)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        for digits, (first, second) in zip(out[0].array, self.pairs, strict=True):
            other = None if second is None else inputs[second]
            reductions.add_products(digits[None], inputs[first], other)

    def finish(self, total: Array) -> Tile:
        return Tile.of(np.array([[*map(reductions.value_of_sum, total)]]))

"""A tensor's norm, mean and largest magnitude, and its counts of NaN, infinity and zeros."""

import math
from collections.abc import Sequence

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Input, Reducer, as_matrix, reduce
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels import statistics as loops
from ray_reshard.kernels.floats import FLOAT64, FORMATS
from ray_reshard.kernels.reductions import DIGITS, RUN, value_of_sum
from ray_reshard.kernels.statistics import LARGEST, OTHERS


def statistics(checkpoint: Checkpoint, name: str, tensor: Tensor) -> Tensor:
    """Return a row of float64: the sum, the norm, the zeros, infinities and NaNs, and the peak.

    The sum, the norm and the peak are those of the finite elements.
    """
    if tensor.ndim > 2 and tensor.shape[-1] < loops.SHORT_RUN:  # The rows of a convolution.
        tensor = remap.reshape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])))
    members = [(name, [Input(as_matrix(tensor))])]
    return reduce(checkpoint, _Statistics(), members, ((1, 6), FLOAT64), grain=(1, RUN))


class _Statistics(Reducer):
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "statistics", 1

    def scratch(self, shape: Shape) -> int:
        return 8 * math.prod(shape) + 16 * RUN

    def start(self) -> Array:
        return np.zeros((3, DIGITS), np.int64)

    def merge(self, one: Array, other: Array) -> Array:
        total = super().merge(one, other)
        total[OTHERS, LARGEST] = max(one[OTHERS, LARGEST], other[OTHERS, LARGEST])
        return total

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        (tile,) = inputs
        if "complex" in tile.dtype.name:
            tile = Tile.of(np.abs(tile.array))
        elif tile.dtype != FLOAT64 and tile.dtype.name not in FORMATS:
            tile = Tile.of(tile.array.astype(np.float64))
        loops.add_statistics(out[0].array, tile)

    def finish(self, total: Array) -> Tile:
        sums = value_of_sum(total[loops.SUM]), math.sqrt(value_of_sum(total[loops.SQUARES]))
        others = total[OTHERS]
        return Tile.of(np.array([[*sums, *others[:LARGEST], others.view(np.float64)[LARGEST]]]))

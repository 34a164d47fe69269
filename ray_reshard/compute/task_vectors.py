"""Adding what tuned models learned to their base: task arithmetic, TIES and DARE.

The papers are arXiv 2212.04089, 2306.01708 and 2311.03099. In every list of tensors or tiles here
the base follows the models.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from ray_reshard.compute.average import fill_or_refuse
from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import (
    FLOAT32,
    WHOLE,
    Identity,
    Input,
    Kernel,
    Reducer,
    as_inputs,
    elementwise,
    reduce,
)
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels import task_vectors as loops
from ray_reshard.kernels.reductions import DIGITS, HISTOGRAM_BITS, RUN, value_of_sum
from ray_reshard.kernels.task_vectors import Keeping, Signs

_BINS = 1 << HISTOGRAM_BITS
_INTEGER = BY_NAME["int64"]


def with_task_vectors(
    checkpoint: Checkpoint,
    name: str,
    tensors: Sequence[Tensor],
    weights: Sequence[float],
    how: tuple[Keeping, Signs],
    density: float,
    seed: str,
) -> Tensor:
    """Return the base plus the weighted differences, of which about `density` is kept.

    `seed` is all that the random choices depend on, but for the model's place and the position.
    """
    keeps, count = how[0] if density < 1 else "all", len(weights)
    found, draws = list[Tensor](), tuple[tuple[int, int], ...]()
    if keeps == "largest":
        found.append(thresholds(checkpoint, name, tensors, density))
    if keeps == "random":
        keys = (xxhash.xxh3_64_intdigest(ascii((seed, n)).encode()) >> 1 for n in range(count))
        draws = tuple((max(1, round(density * loops.CHANCES)), key) for key in keys)
        member = name, as_inputs(tensors)
        found.append(reduce(checkpoint, _Scales(draws), [member], ((count, 1), FLOAT32), (1, RUN)))
    kernel = _Sum((*weights,), (keeps, how[1]), draws)
    return elementwise(checkpoint, name, kernel, *tensors, whole=found)


def thresholds(
    checkpoint: Checkpoint, name: str, tensors: Sequence[Tensor], density: float
) -> Tensor:
    """Return a row for each model: the bits of the least magnitude that is kept, and a rank.

    One histogram finds the upper half of its bits, and a second the lower half.
    """
    count, kept = len(tensors) - 1, max(1, int(density * tensors[0].size))
    reducer, inputs, result = _Threshold(count, kept), as_inputs(tensors), ((count, 2), _INTEGER)
    upper = Input(reduce(checkpoint, reducer, [(name, inputs)], result), (WHOLE, WHOLE))
    return reduce(checkpoint, reducer, [(name, [*inputs, upper])], result)


@dataclass(frozen=True, slots=True)
class _Threshold(Reducer):
    """Finds 16 more bits of the `kept`-th largest magnitude, and its rank among those with them.

    A model's row of the total has its histogram, and then the bits and the rank that were known.
    """

    models: int
    kept: int
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "threshold of task vectors", 1, self.kept

    def scratch(self, shape: Shape) -> int:
        return 8 * RUN

    def start(self) -> Array:
        return np.zeros((self.models, _BINS + 2), np.int64)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        total, (base, *earlier) = out[0].array, inputs[self.models :]
        known = earlier[0].array if earlier else None
        if not any(origin):  # Totals are added up, and only one box begins there.
            total[:, _BINS:] = (0, self.kept) if known is None else known
        for n, model in enumerate(inputs[: self.models]):
            upper = None if known is None else known.item(n, 0)
            loops.count_changes(total[n : n + 1, :_BINS], base, model, upper)

    def finish(self, total: Array) -> Tile:
        found = np.zeros((self.models, 2), np.int64)
        for n, counts in enumerate(total[:, :_BINS]):
            (bits, rank), used = total[n, _BINS:], np.flatnonzero(counts)[::-1]
            at_least = counts[used].cumsum()
            if (place := np.searchsorted(at_least, rank)) < len(used):
                above = at_least[place] - counts[used[place]]
                found[n] = bits << HISTOGRAM_BITS | used[place], rank - above
        return Tile.of(found)


@dataclass(frozen=True, slots=True)
class _Scales(Reducer):
    """Finds what gives the kept part of each difference the L1 norm of all of it."""

    draws: tuple[tuple[int, int], ...]
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "scales of task vectors", 1, self.draws

    def scratch(self, shape: Shape) -> int:
        return 16 * RUN

    def start(self) -> Array:
        return np.zeros((2 * len(self.draws), DIGITS), np.int64)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        for n, (limit, key) in enumerate(self.draws):
            sums = out[0].array[2 * n : 2 * n + 2]
            loops.add_magnitudes(sums, inputs[-1], inputs[n], origin, limit, key)

    def finish(self, total: Array) -> Tile:
        whole, kept = np.array([*map(value_of_sum, total)]).reshape(-1, 2, 1).swapaxes(0, 1)
        return Tile.of(np.where(kept > 0, whole / kept, 1).astype(np.float32))


@dataclass(frozen=True, slots=True)
class _Sum(Kernel):
    """The base's tile is followed by the thresholds or the scales, if it keeps only a part."""

    weights: tuple[float, ...]
    how: tuple[Keeping, Signs]
    draws: tuple[tuple[int, int], ...]
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "sum of task vectors", 1, self.weights, self.how, self.draws

    def scratch(self, shape: Shape) -> int:
        return 4 * len(self.weights) * math.prod(shape) + 32 * RUN

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        count = len(self.weights)
        factors, choices = np.ones((count, 2), np.float32), np.zeros((count, 2), np.int64)
        factors[:, 1] = self.weights
        if self.how[0] == "largest":
            choices[:, :1] = inputs[-1].array[:, :1]
        if self.how[0] == "random":
            factors[:, :1], choices[:] = inputs[-1].array, self.draws
        fill = partial(self._fill, factors, choices)
        fill_or_refuse(fill, origin, inputs[: count + 1], out[0], "merged")

    def _fill(
        self, factors: Array, choices: Array, origin: Shape, tiles: Sequence[Tile], out: Tile
    ) -> bool:
        return loops.add_to_base(out, tiles[-1], tiles[:-1], origin, self.how, factors, choices)

"""The weighted mean of tensors, which is the linear merge."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.computed import (
    FLOAT32,
    Identity,
    Kernel,
    UnfitValuesError,
    elementwise,
    too_large_for,
)
from ray_reshard.core.errors import UsageError
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels.casts import all_finite, cast_into, widened
from ray_reshard.kernels.floats import FLOAT64, POWERS_OF_TWO
from ray_reshard.kernels.sums import weighted_sum

# A mean is summed in float32, where a product with a weight past these is infinite or inexact.
_LEAST_SUM, LARGEST_WEIGHT = 1e-20, 1e30
_FEW = 16 << 10
# The last part of the name of a buffer that counts what training has seen.
_COUNTER = re.compile(
    r"(^|_)(tracked|seen|averaged|counts?|counters?|steps?|iters?|iterations?|epochs?|updates"
    r"|batches|samples|calls|tokens_per_expert)$"
)


def checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        raise UsageError(f"--weights has {len(weights)} numbers, but there are {count} sources.")
    if not (all(map(math.isfinite, weights)) and sum(weights) > 0):
        raise UsageError("--weights must be finite numbers whose sum is above 0.")
    if max(map(abs, weights)) > LARGEST_WEIGHT or sum(weights) < _LEAST_SUM:
        raise UsageError(
            "--weights are too large or too small for the float32 in which a mean is summed. "
            "Only their ratios count, so scale them all to lie near 1."
        )
    return [float(weight) for weight in weights]


def mean_of(
    checkpoint: Checkpoint,
    name: str,
    tensors: Sequence[Tensor],
    weights: Sequence[float],
    urls: Sequence[str],
) -> Tensor:
    """Return the mean of tensors of one shape, which are from the checkpoints at `urls`.

    Integers have none. They must be equal, which is added to the checkpoint's comparisons, but a
    counter is the first one's.
    """
    first = tensors[0]
    if is_real(first):
        kernel = WeightedSum((*weights,), sum(weights), "averaged")
        return elementwise(checkpoint, name, kernel, *tensors)
    for url, twin in () if is_counter(name, first) else zip(urls[1:], tensors[1:], strict=True):
        problem = (
            f"Tensor {name!r} is {first.dtype}, which has no mean, and differs between "
            f"{urls[0]} and {url}. Leave it out with --exclude."
        )
        checkpoint.comparisons.append(Comparison(first, twin, problem))
    return first


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and tensor.dtype.name != POWERS_OF_TWO


def is_counter(name: str, tensor: Tensor) -> bool:
    is_integer = "int" in tensor.dtype.name and tensor.ndim <= 1
    return is_integer and _COUNTER.search(name.rpartition(".")[2]) is not None


@dataclass(frozen=True, slots=True)
class WeightedSum(Kernel):
    """The sum of the inputs in the order given, divided. `verb` is what messages call that."""

    weights: tuple[float, ...]
    divisor: float
    verb: str
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "weighted sum", 1, self.weights, self.divisor

    def scratch(self, shape: Shape) -> int:
        return 16 * math.prod(shape) if len(self.weights) > 2 else 4 * math.prod(shape)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        fill_or_refuse(self._fill, origin, inputs, out[0], self.verb)

    def _fill(self, origin: Shape, inputs: Sequence[Tile], out: Tile) -> bool:
        return weighted_sum(out, inputs, self.weights, self.divisor)


Fill = Callable[[Shape, Sequence[Tile], Tile], bool]
"""Computes a box from its origin and its inputs, and returns whether all of it is finite."""


def fill_or_refuse(fill: Fill, origin: Shape, inputs: Sequence[Tile], out: Tile, verb: str) -> None:
    """An infinity that every input has alike, as the masks of attention do, stays."""
    if fill(origin, inputs, out):
        return
    for top in range(0, out.shape[0], rows := max(1, _FEW // out.shape[1])):
        box, corner = (slice(top, top + rows), slice(None)), (origin[0] + top, origin[1])
        _with_infinities(fill, corner, [tile.part(box) for tile in inputs], out.part(box), verb)


def _with_infinities(
    fill: Fill, origin: Shape, inputs: Sequence[Tile], out: Tile, verb: str
) -> None:
    dtype = FLOAT64 if out.dtype == FLOAT64 else FLOAT32
    values = [tile.array if dtype == FLOAT64 else widened(tile) for tile in inputs]
    stays = np.isinf(values[0]) & np.all([each == values[0] for each in values], axis=0)
    rest = [Tile.of(np.where(stays, 0, each)) for each in values]
    exact = Tile.empty(out.shape, dtype)
    is_finite = fill(origin, rest, exact)
    exact.array[stays] = values[0][stays]
    if dtype == FLOAT64:
        out.bits[...] = exact.bits
    if not (is_finite and (dtype == FLOAT64 or cast_into(out, exact))):
        raise refusal(rest, out, verb)


def refusal(inputs: Sequence[Tile], out: Tile, verb: str) -> UnfitValuesError:
    """Return why a sum of these is not finite: one of them is not, or else it overflowed."""
    for place, tile in enumerate(inputs):
        if not all_finite(tile):
            return UnfitValuesError(
                f"cannot be {verb}: that file holds NaN or infinity for it. Its training has "
                "probably diverged. Use an earlier checkpoint.",
                place,
            )
    if out.dtype.name == "float16":
        return UnfitValuesError(too_large_for(out.dtype))
    return UnfitValuesError(
        f"cannot be {verb}: the result is too large for {out.dtype}, and would be infinite. "
        "Check --weights, --adapter-scale or the adapter's lora_alpha."
    )

"""The mean of checkpoints that have the same tensors and share one list of sources."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from ray_reshard.core.errors import LayoutError, UsageError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels.casts import all_finite, cast_into, widened
from ray_reshard.kernels.floats import FLOAT64, POWERS_OF_TWO
from ray_reshard.kernels.sums import weighted_sum

log = logging.getLogger(__name__)

# A mean is summed in float32, where a product with a weight past these is infinite or inexact.
_LEAST_SUM, _LARGEST_WEIGHT = 1e-20, 1e30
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
    if max(map(abs, weights)) > _LARGEST_WEIGHT or sum(weights) < _LEAST_SUM:
        raise UsageError(
            "--weights are too large or too small for the float32 in which a mean is summed. "
            "Only their ratios count, so scale them all to lie near 1."
        )
    return [float(weight) for weight in weights]


def disagreement(checkpoints: Sequence[Checkpoint]) -> str | None:
    """Return the first reason why these cannot be averaged tensor by tensor."""
    first, *others = checkpoints
    for other in others:
        if other.naming != first.naming:
            return f"{first.url} and {other.url} have the names of different frameworks"
        for one, two in ((first, other), (other, first)):
            if names := [name for name in one.tensors if name not in two.tensors]:
                return f"Tensor {some_names(names)} is in {one.url} but not in {two.url}"
        for name, tensor in first.tensors.items():
            if _form(twin := other.tensors[name]) != _form(tensor):
                found = [
                    f"{t.dtype} {list(t.shape)}{', fused' * bool(t.fusion)}" for t in (tensor, twin)
                ]
                return (
                    f"Tensor {name!r} is {found[0]} in {first.url}, but {found[1]} in {other.url}"
                )
    return None


def average(checkpoints: Sequence[Checkpoint], weights: Sequence[float]) -> Checkpoint:
    """The config, the side files and each tensor's dtype are the first one's."""
    if cause := disagreement(checkpoints):
        raise LayoutError(f"{cause}. Average checkpoints of one model, or use --exclude.")
    first, *others = checkpoints
    checks = [check for checkpoint in checkpoints for check in checkpoint.comparisons]
    first, urls = replace(first, comparisons=checks), [each.url for each in checkpoints]
    tensors, means = {}, dict[object, Tensor]()
    for name, tensor in first.tensors.items():
        twins = [checkpoint.tensors[name] for checkpoint in checkpoints]
        # What is one tensor under two names stays so.
        key = (tensor.shape, tensor.dtype, *(twin.pieces.table.tobytes() for twin in twins))
        if key not in means:
            means[key] = mean_of(first, name, twins, weights, urls)
        tensors[name] = means[key]
    if counters := [name for name, tensor in tensors.items() if _is_counter(name, tensor)]:
        log.warning("Took %s from %s: a counter has no mean.", some_names(counters), first.url)
    differing = {
        name: "it differs between the checkpoints"
        for name, value in first.values.items()
        if any(repr(other.values.get(name, value)) != repr(value) for other in others)
    }
    return replace(
        first,
        tensors=tensors,
        values={name: value for name, value in first.values.items() if name not in differing},
        opaque={},
        skipped=first.skipped | dict.fromkeys(first.opaque, "it has no mean") | differing,
    )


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
    if first.dtype.is_float and first.dtype.name != POWERS_OF_TWO:
        kernel = WeightedSum((*weights,), sum(weights), "averaged")
        return elementwise(checkpoint, name, kernel, *tensors)
    for url, twin in () if _is_counter(name, first) else zip(urls[1:], tensors[1:], strict=True):
        problem = (
            f"Tensor {name!r} is {first.dtype}, which has no mean, and differs between "
            f"{urls[0]} and {url}. Leave it out with --exclude."
        )
        checkpoint.comparisons.append(Comparison(first, twin, problem))
    return first


def _is_counter(name: str, tensor: Tensor) -> bool:
    is_integer = "int" in tensor.dtype.name and tensor.ndim <= 1
    return is_integer and _COUNTER.search(name.rpartition(".")[2]) is not None


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.fusion, tensor.dtype.is_float or tensor.dtype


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
        if weighted_sum(out[0], inputs, self.weights, self.divisor):
            return
        for top in range(0, out[0].shape[0], rows := max(1, _FEW // out[0].shape[1])):
            box = slice(top, top + rows), slice(None)
            self._with_infinities([tile.part(box) for tile in inputs], out[0].part(box))

    def _with_infinities(self, inputs: Sequence[Tile], out: Tile) -> None:
        """An infinity that every input has alike, as the masks of attention do, stays."""
        dtype = FLOAT64 if out.dtype == FLOAT64 else FLOAT32
        values = [tile.array if dtype == FLOAT64 else widened(tile) for tile in inputs]
        stays = np.isinf(values[0]) & np.all([each == values[0] for each in values], axis=0)
        rest = [Tile.of(np.where(stays, 0, each)) for each in values]
        exact = Tile.empty(out.shape, dtype)
        is_finite = weighted_sum(exact, rest, self.weights, self.divisor)
        exact.array[stays] = values[0][stays]
        if dtype == FLOAT64:
            out.bits[...] = exact.bits
        if not (is_finite and (dtype == FLOAT64 or cast_into(out, exact))):
            raise refusal(rest, out, self.verb)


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

"""Adding a constant or multiplying by one, where a framework folds it into a weight.

Some store a norm's weight less 1, and some keep attention's scale in the queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Kernel, UnfitValuesError, elementwise, too_large_for
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.patterns import pattern
from ray_reshard.core.tensor import Tensor
from ray_reshard.ops.changes import Changes, Tensors
from ray_reshard.ops.spec import Scale, Shift


def shift(step: Shift, tensors: Tensors, checkpoint: Checkpoint) -> Changes:
    names = (name for name, _ in pattern(step.match).find(tensors) if step.by)
    return {name: {name: shifted(checkpoint, name, tensors[name], step.by)} for name in names}


def shifted(checkpoint: Checkpoint, name: str, tensor: Tensor, amount: float) -> Tensor:
    return elementwise(checkpoint, name, _Shift(amount), tensor)


def scale(step: Scale, tensors: Tensors, checkpoint: Checkpoint) -> Changes:
    changes: Changes = {}
    for name, _ in pattern(step.match).find(tensors):
        tensor = tensors[name]
        if not tensor.dtype.is_float or tensor.dtype.size == 1 or checkpoint.has_stand_ins:
            raise LayoutError(
                f"Tensor {name!r} of {checkpoint.url} cannot be scaled: it holds integers, or the "
                "model is quantised. Narrow the pattern, or add --dequantize."
            )
        changes[name] = {name: elementwise(checkpoint, name, _Scale(step.by), tensor)}
    return changes


def refuse_moments(step: Scale, checkpoint: Checkpoint) -> None:
    """An optimizer would move a scaled weight at another pace, whatever its moments became."""
    for name, state in checkpoint.parameters.states.items():
        is_moment = not (state.is_master or state.is_average or state.is_count)
        if is_moment and any(pattern(step.match).find([state.owner, name])):
            raise LayoutError(
                f"Tensor {name!r} of {checkpoint.url} is an optimizer's state for a weight that is "
                "to be scaled, and would no longer fit it. Leave the state out with --exclude."
            )


@dataclass(frozen=True, slots=True)
class _Shift(Kernel):
    amount: float

    @property
    def identity(self) -> Identity:
        return "shift", 1, float(self.amount)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        _apply(np.add, self.amount, inputs[0], out[0])


@dataclass(frozen=True, slots=True)
class _Scale(Kernel):
    factor: float

    @property
    def identity(self) -> Identity:
        return "scale", 1, float(self.factor)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        _apply(np.multiply, self.factor, inputs[0], out[0])


def _apply(function: np.ufunc, constant: float, given: Tile, out: Tile) -> None:
    with np.errstate(over="ignore"):
        made = function(given.array, constant, out=out.array)
    if (np.isfinite(given.array) > np.isfinite(made)).any():
        raise UnfitValuesError(too_large_for(out.dtype))

"""Adding a constant, for norms whose weight one framework stores less 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Kernel, UnfitValuesError, elementwise, too_large_for
from ray_reshard.core.patterns import pattern
from ray_reshard.core.tensor import Tensor
from ray_reshard.ops.changes import Changes, Tensors
from ray_reshard.ops.spec import Shift


def shift(step: Shift, tensors: Tensors, checkpoint: Checkpoint) -> Changes:
    names = (name for name, _ in pattern(step.match).find(tensors) if step.by)
    return {name: {name: shifted(checkpoint, name, tensors[name], step.by)} for name in names}


def shifted(checkpoint: Checkpoint, name: str, tensor: Tensor, amount: float) -> Tensor:
    return elementwise(checkpoint, name, _Shift(amount), tensor)


@dataclass(frozen=True, slots=True)
class _Shift(Kernel):
    amount: float

    @property
    def identity(self) -> Identity:
        return "shift", 1, float(self.amount)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        shifted = np.add(inputs[0].array, self.amount, out=out[0].array)
        if (np.isfinite(inputs[0].array) > np.isfinite(shifted)).any():
            raise UnfitValuesError(too_large_for(out[0].dtype))

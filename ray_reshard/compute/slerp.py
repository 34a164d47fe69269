"""Spherical interpolation: along the arc between two tensors, each taken as one long vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.compute.average import WeightedSum
from ray_reshard.compute.reducers import sums_of_products
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Kernel, elementwise
from ray_reshard.core.tensor import Tensor

# Past this cosine the arc is as good as straight, and the sine that it divides by is near 0.
_PARALLEL = 0.9995


def slerp(checkpoint: Checkpoint, name: str, tensors: Sequence[Tensor], share: float) -> Tensor:
    """Return the point `share` of the way from the first tensor to the second."""
    sums = sums_of_products(checkpoint, {name: tensors}, ((0, 0), (1, 1), (0, 1)))
    return elementwise(checkpoint, name, _Arc(share), *tensors, whole=[sums])


@dataclass(frozen=True, slots=True)
class _Arc(Kernel):
    share: float
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "slerp", 1, self.share

    def scratch(self, shape: Shape) -> int:
        return 4 * math.prod(shape)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        first, second, dot = inputs[2].array[0].tolist()
        cosine = dot / math.sqrt(first * second) if dot else 0.0
        weights = (1 - self.share, self.share)
        if abs(cosine) <= _PARALLEL:
            angle = math.acos(cosine)
            # In float32, the last bits of a machine's sine make no difference.
            sines = np.array([math.sin(w * angle) / math.sin(angle) for w in weights], np.float32)
            weights = tuple(sines.tolist())
        WeightedSum(weights, 1.0, "merged")(origin, inputs[:2], out)

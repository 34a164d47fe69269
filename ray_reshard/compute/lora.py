"""Adding the product of an adapter's factors to a weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_reshard.compute.average import WeightedSum, refusal
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import (
    FLOAT32,
    WHOLE,
    Identity,
    Input,
    Kernel,
    compute,
    elementwise,
)
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels import sums

_GRAIN = (128, 512)
_DORA_ROWS = 32


def merged(
    checkpoint: Checkpoint,
    name: str,
    weight: Tensor,
    factors: tuple[Tensor, Tensor],
    scaling: float,
    magnitudes: Tensor | None = None,
) -> Tensor:
    """Return `weight + scaling * up @ down`. DoRA then gives each row its one of `magnitudes`."""
    up, down = (replace(factor, dtype=FLOAT32) for factor in factors)
    inputs = [
        Input(replace(weight, dtype=FLOAT32)),
        Input(up, (1, WHOLE)),
        Input(down, (WHOLE, 1)),
    ]
    grain = _GRAIN
    if magnitudes is not None:
        inputs.append(Input(replace(magnitudes, dtype=FLOAT32), (1, WHOLE)))
        grain = (_DORA_ROWS, weight.shape[1])
    kernel = _Merge(scaling, grain, rescales=magnitudes is not None)
    (made,) = compute(checkpoint, name, kernel, weight.shape, inputs, grain=grain)
    return replace(made, dtype=weight.dtype)


def with_bias(
    checkpoint: Checkpoint, name: str, bias: Tensor, more: Tensor, scaling: float
) -> Tensor:
    return elementwise(checkpoint, name, WeightedSum((1.0, scaling), 1.0, "merged"), bias, more)


def between(checkpoint: Checkpoint, name: str, old: Tensor, new: Tensor, strength: float) -> Tensor:
    """Return `old + strength * (new - old)`, which is exactly `old` wherever the two are equal."""
    kernel = WeightedSum((-strength, strength, 1.0), 1.0, "merged")
    return elementwise(checkpoint, name, kernel, old, new, old)


def scaled_sum(checkpoint: Checkpoint, name: str, terms: Sequence[tuple[Tensor, float]]) -> Tensor:
    """Return the sum of one tensor or more, each times its number, in float32."""
    if len(terms) == 1:
        terms = [*terms, (Tensor.zeros(terms[0][0].shape, FLOAT32), 0.0)]
    tensors, numbers = zip(*terms, strict=True)
    made = elementwise(checkpoint, name, WeightedSum(numbers, 1.0, "averaged"), *tensors)
    return replace(made, dtype=FLOAT32)


@dataclass(frozen=True, slots=True)
class _Merge(Kernel):
    scaling: float
    grain: Shape
    rescales: bool
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "dora" if self.rescales else "lora", 1, self.scaling, self.grain

    def scratch(self, shape: Shape) -> int:
        product = min(shape[0], self.grain[0]) * min(shape[1], sums.strip_width(self.grain))
        return 4 * product * (3 if self.rescales else 1)

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        weight, (up, down, *lengths) = inputs[0], (factor.array for factor in inputs[1:])
        up = up * np.float32(self.scaling)
        if not sums.add_product(out[0], weight, up, down, self.grain, *lengths):
            raise refusal(inputs, out[0], "merged")

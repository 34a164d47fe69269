"""Taking rows from several tensors in turn, where pieces would have to name each single row."""

from collections.abc import Sequence
from dataclasses import dataclass

from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Input, Kernel, Output, compute
from ray_reshard.core.tensor import Tensor

_MANY_ROWS = 64


def is_worth_weaving(parts: Sequence[Tensor], axis: int, groups: int) -> bool:
    alike = all(part.shape[axis] == groups and part.ndim <= 2 for part in parts)
    return alike and axis == 0 and groups >= _MANY_ROWS


def woven(checkpoint: Checkpoint, name: str, parts: Sequence[Tensor]) -> Tensor:
    """The parts are vectors or matrices of one shape. No bit of them changes."""
    first, count = parts[0], len(parts)
    length, *rest = first.shape
    if rest:
        grid, per = (count * length, *rest), (count, 1)
    else:
        grid, per = (1, count * length), (1, count)
    inputs = [Input(part if rest else remap.reshape(part, (1, length)), per) for part in parts]
    function = _Weave(per.index(count))
    (made,) = compute(checkpoint, name, function, grid, inputs, [Output(first.dtype)], per)
    return remap.reshape(made, (count * length, *rest))


@dataclass(frozen=True, slots=True)
class _Weave(Kernel):
    axis: int

    @property
    def identity(self) -> Identity:
        return "interleave", 1, self.axis

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        turns = out[0].bits.T if self.axis else out[0].bits
        for turn, (bits, _) in enumerate(inputs):
            turns[turn :: len(inputs)] = bits.T if self.axis else bits

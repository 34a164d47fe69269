"""A rectangular part of a tensor."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from ray_reshard.core.arrays import Shape


@dataclass(frozen=True, slots=True)
class Box:
    """The elements from index `start` up to, but not including, `stop`."""

    start: Shape
    stop: Shape

    @staticmethod
    def of_shape(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_range(self, axis: int, start: int, stop: int) -> "Box":
        return Box(replaced(self.start, axis, start), replaced(self.stop, axis, stop))

    def runs(self, most: int) -> Iterator["Box"]:
        """Yield boxes of at most `most` elements that follow each other in row-major order."""
        if self.size <= most:
            yield self
            return
        axis = next(axis for axis, length in enumerate(self.shape) if length > 1)
        step, stop = max(1, most // (self.size // self.shape[axis])), self.stop[axis]
        for start in range(self.start[axis], stop, step):
            yield from self.with_range(axis, start, min(start + step, stop)).runs(most)

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.start, self.stop, strict=True))}]"


def replaced(shape: Shape, axis: int, *lengths: int) -> Shape:
    """Return `shape` with `lengths` in place of the entry at `axis`."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])

"""Ranks arranged on named axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ray_reshard.core.arrays import Shape, row_major_strides


@dataclass(frozen=True, slots=True)
class Mesh:
    """Positions are numbered row-major. `ranks` gives each one's rank, if not that number."""

    names: tuple[str, ...] = ()
    sizes: Shape = ()
    ranks: tuple[int, ...] | None = None

    @staticmethod
    def of(axes: Mapping[str, int]) -> "Mesh":
        return Mesh(tuple(axes), tuple(axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.names, self.sizes, strict=True))

    def parts(self, axes: Sequence[str]) -> int:
        """Return how many parts these axes cut a dimension into."""
        return math.prod(self.sizes[self.names.index(axis)] for axis in axes)

    def part_at(self, coordinates: Shape, axes: Sequence[str]) -> int:
        """Return which of those parts is at a position. The first axis is the major one."""
        part = 0
        for axis in map(self.names.index, axes):
            part = part * self.sizes[axis] + coordinates[axis]
        return part

    def positions(self, only: Mapping[str, Sequence[int]]) -> Iterator[tuple[int, Shape]]:
        """Yield the rank and coordinates of each position, on some axes only at given ones."""
        strides = row_major_strides(self.sizes)
        for coordinates in product(*(only.get(name, range(n)) for name, n in self.axes.items())):
            number = sum(map(int.__mul__, coordinates, strides))
            yield (number if self.ranks is None else self.ranks[number]), coordinates

    def __str__(self) -> str:
        return " x ".join(f"{name}={size}" for name, size in self.axes.items()) or "one rank"

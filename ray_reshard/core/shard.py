"""What one rank holds of a tensor, and files made of such shards."""

import math
import operator
from dataclasses import dataclass, field
from functools import lru_cache

from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Region:
    """A box of the global tensor, and the index of the local tensor where it starts."""

    box: Box
    local_start: Shape


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """A local shape, tiled by regions, none of them empty. Tensors cut alike share one."""

    shape: Shape
    regions: tuple[Region, ...]
    size: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.shape))

    @staticmethod
    @lru_cache(maxsize=4096)
    def of_box(box: Box) -> "Selection":
        return Selection(box.shape, (Region(box, (0,) * len(box.start)),) if box.size else ())

    def crop(self, local: Box) -> "Selection":
        """Return the part inside a box of the local tensor."""
        regions = []
        for region in self.regions:
            shift = tuple(map(operator.sub, region.box.start, region.local_start))
            start = tuple(map(max, region.local_start, local.start))
            stop = tuple(map(min, map(operator.sub, region.box.stop, shift), local.stop))
            if all(map(operator.lt, start, stop)):
                box = Box(*(tuple(map(operator.add, corner, shift)) for corner in (start, stop)))
                regions.append(Region(box, tuple(map(operator.sub, start, local.start))))
        return Selection(local.shape, tuple(regions))


@dataclass(slots=True, eq=False)  # Not frozen, which would triple the time to make a million.
class Shard:
    """A local tensor under its stored name. In a file it is row-major bytes."""

    name: str
    tensor: Tensor
    selection: Selection

    @staticmethod
    def whole(name: str, tensor: Tensor) -> "Shard":
        return Shard(name, tensor, Selection.of_box(Box.of_shape(tensor.shape)))

    @property
    def shape(self) -> Shape:
        return self.selection.shape

    @property
    def nbytes(self) -> int:
        return self.selection.size * self.tensor.dtype.size


@dataclass(frozen=True, slots=True, eq=False)
class FileImage:
    """A target file, known before any weight is read: its segments, one after the other.

    Markers are the files that make a checkpoint loadable. They appear last, in the writer's
    order, and are the first to go when the checkpoint is overwritten.
    """

    name: str
    segments: list[bytes | Shard]
    marker: bool = False

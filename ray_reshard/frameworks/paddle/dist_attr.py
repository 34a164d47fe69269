"""Paddle's description of how one tensor is cut, and where it puts the arrays of the ranks."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, product
from types import EllipsisType
from typing import Any

import numpy as np

from ray_reshard.core import limits
from ray_reshard.core.arrays import Array, Shape, row_major_strides
from ray_reshard.core.box import Box
from ray_reshard.core.placement import Placement, part_range
from ray_reshard.sharding.grid import axis_names, mesh_on

Held = list[tuple[Box, Array]]
Partitions = list[tuple[Array, list[list[int]]]]


@dataclass(frozen=True, slots=True)
class DistAttr:
    """How one tensor is cut.

    `dims_mapping` has, for each dimension, the axis of `process_shape` that cuts it, or -1.
    """

    process_shape: Shape
    process_group: tuple[int, ...]
    dims_mapping: tuple[int, ...]
    dim_names: tuple[str, ...] = field(default=(), compare=False)

    @staticmethod
    def parse(attr: object) -> "DistAttr":
        """Raise ValueError, with the cause, unless the dict describes a cut."""
        if not isinstance(attr, Mapping):
            raise ValueError("its dist_attr is no dict")
        sizes, group, mapping = (
            _numbers(attr, key) for key in ("process_shape", "process_group", "dims_mapping")
        )
        names = attr.get("dim_names")
        named = isinstance(names, list) and len(names) == len(sizes)
        usable = named and all(type(name) is str for name in names or ())
        return _checked(sizes, group, mapping, tuple(names or ()) if usable else ())

    @property
    def is_cut(self) -> bool:
        return any(axis != -1 for axis in self.dims_mapping)

    @property
    def parts(self) -> Shape:
        return tuple(1 if axis == -1 else self.process_shape[axis] for axis in self.dims_mapping)

    def placement(self, shape: Shape) -> Placement:
        """Return it for a tensor of this local or global shape. Parts are cut as by torch.chunk."""
        if len(shape) == len(self.dims_mapping):
            return _placement(self.dim_names, self, self.dims_mapping)
        if self.is_cut or math.prod(shape) != 1:  # Releases differ on a scalar's dimensions.
            raise ValueError(
                f"its dims_mapping {list(self.dims_mapping)} does not fit its shape {list(shape)}"
            )
        return _placement(self.dim_names, self, (-1,) * len(shape))


def _numbers(attr: Mapping[Any, Any], key: str) -> tuple[int, ...]:
    try:
        if len(attr[key]) <= limits.MAX_RANKS:
            return tuple(map(operator.index, attr[key]))
    except (KeyError, TypeError):
        raise ValueError(f"its dist_attr has no list of integers called {key!r}") from None
    raise ValueError(f"its {key} is longer than the limit of {limits.MAX_RANKS:,}")


@lru_cache(maxsize=1024)
def _checked(sizes: Shape, group: Shape, mapping: Shape, names: tuple[str, ...]) -> DistAttr:
    if not all(0 <= rank < limits.MAX_RANKS for rank in group) or len(set(group)) < len(group):
        raise ValueError(f"its process_group is not distinct ranks below {limits.MAX_RANKS:,}")
    plausible = len(sizes) <= limits.MAX_DIMENSIONS and all(0 < n <= len(group) for n in sizes)
    if not plausible or math.prod(sizes) != len(group):
        raise ValueError(f"its process_shape does not fit a process_group of {len(group)} ranks")
    cutting = [axis for axis in mapping if axis != -1]
    if len(set(cutting).intersection(range(len(sizes)))) < len(cutting):
        raise ValueError(f"its dims_mapping names no distinct axes of process_shape {list(sizes)}")
    return DistAttr(sizes, group, mapping, names if len(set(names)) == len(names) else ())


@lru_cache(maxsize=1024)
def _placement(names: tuple[str, ...], attr: DistAttr, mapping: Shape) -> Placement:
    names = names or axis_names(len(attr.process_shape))
    shard = tuple(() if axis == -1 else (names[axis],) for axis in mapping)
    return Placement(mesh_on(names, attr.process_shape, attr.process_group), shard, uneven="chunk")


def to_dict(grid: Placement) -> dict[str, list[Any]]:
    """Return the dist_attr of a plain grid that has at most one axis on each dimension."""
    mesh = grid.mesh
    attr: dict[str, list[Any]] = {
        "process_shape": list(mesh.sizes),
        "process_group": list(mesh.ranks or range(mesh.size)),
        "dims_mapping": [mesh.names.index(axes[0]) if axes else -1 for axes in grid.shard],
    }
    # Paddle skips its merge only if the saved dict equals the program's, names and all.
    if mesh.names != axis_names(len(mesh.names)):
        attr["dim_names"] = list(mesh.names)
    return attr


def position(attr: DistAttr, rank: int) -> int:
    if rank not in attr.process_group:
        raise ValueError(f"Rank {rank} is not in the process_group {list(attr.process_group)}.")
    return attr.process_group.index(rank)


def part_of(attr: DistAttr, rank: int) -> Shape:
    """Return which part of each dimension a rank holds."""
    coordinates = np.unravel_index(position(attr, rank), attr.process_shape or (1,))
    return tuple(0 if axis == -1 else int(coordinates[axis]) for axis in attr.dims_mapping)


def cut_points(attr: DistAttr, shape: Shape) -> list[list[int]]:
    return [
        [part_range(length, parts, part, "chunk")[0] for part in range(1, parts)]
        for length, parts in zip(shape, attr.parts, strict=True)
    ]


def box_of(attr: DistAttr, shape: Shape, rank: int | None) -> Box:
    """Return a rank's block. Without a rank the dist_attr must cut nothing."""
    if rank is None:
        return Box.of_shape(shape)
    _require_dimensions(attr, shape)
    ranges = [
        part_range(length, parts, part, "chunk")
        for length, parts, part in zip(shape, attr.parts, part_of(attr, rank), strict=True)
    ]
    return _box(ranges)


def _require_dimensions(attr: DistAttr, shape: Shape) -> None:
    if len(shape) != len(attr.dims_mapping):
        raise ValueError(f"dims_mapping {list(attr.dims_mapping)} does not fit shape {shape}.")


def _box(ranges: Sequence[Sequence[int]]) -> Box:
    return Box(tuple(start for start, _ in ranges), tuple(stop for _, stop in ranges))


def view(array: Array, box: Box) -> Array:
    index: tuple[slice | EllipsisType, ...] = (*map(slice, box.start, box.stop), ...)
    return array[index]


def locate(arrays: list[Array], attr: DistAttr) -> tuple[Shape, Held]:
    """Return the whole shape, and the first replica of each block. Parts may differ in length."""
    first = arrays[0]
    if not attr.is_cut:
        return first.shape, [(Box.of_shape(first.shape), first)]
    strides = row_major_strides(attr.process_shape)
    steps = [0 if axis == -1 else strides[axis] for axis in attr.dims_mapping]
    places = {part: sum(map(int.__mul__, part, steps)) for part in product(*map(range, attr.parts))}
    if max(places.values()) >= len(arrays):
        raise IndexError(f"{len(arrays)} arrays are too few for {list(attr.process_group)}.")
    for place in places.values():
        _require_dimensions(attr, arrays[place].shape)
    edges = [
        list(accumulate((arrays[part * step].shape[axis] for part in range(parts)), initial=0))
        for axis, (parts, step) in enumerate(zip(attr.parts, steps, strict=True))
    ]
    held = []
    for part, place in places.items():
        box = _box([along[at : at + 2] for along, at in zip(edges, part, strict=True)])
        array = arrays[place]
        if (array.shape, array.dtype) != (box.shape, first.dtype):
            raise ValueError(
                f"The array of rank {attr.process_group[place]} is {array.dtype} {array.shape}, "
                f"but those of the other ranks call for {first.dtype} {box.shape}."
            )
        held.append((box, array))
    return tuple(along[-1] for along in edges), held


def merge_block(
    held: Partitions, array: Array, ranges: list[list[int]], shape: Sequence[int]
) -> None:
    if any(all(map(_contains, other, ranges)) for _, other in held):
        return
    while (found := _neighbour(held, ranges)) is not None:
        number, axis = found
        pair = sorted([held.pop(number), (array, ranges)], key=lambda entry: entry[1][axis])
        array = np.concatenate([part for part, _ in pair], axis)
        ranges = [[low[0], high[1]] for low, high in zip(pair[0][1], pair[1][1], strict=True)]
    held.append((array, ranges))
    # Some orders of arrival leave blocks that fill the tensor, though no two of them make a box.
    if len(held) > 1 and sum(part.size for part, _ in held) == math.prod(shape):
        whole = np.empty(shape, array.dtype)
        for part, where in held:
            view(whole, _box(where))[...] = part
        held[:] = [(whole, [[0, length] for length in shape])]


def _contains(outer: Sequence[int], inner: Sequence[int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _neighbour(held: Partitions, ranges: list[list[int]]) -> tuple[int, int] | None:
    """Return an entry that makes a box with this block, and the axis on which they touch."""
    for number, (_, other) in enumerate(held):
        differing = [axis for axis, own in enumerate(ranges) if list(own) != list(other[axis])]
        if len(differing) == 1:
            (axis,) = differing
            if other[axis][1] == ranges[axis][0] or ranges[axis][1] == other[axis][0]:
                return number, axis
    return None

"""Where the arrays of a dist_attr lie in their tensor."""

import math
from collections.abc import Sequence
from itertools import accumulate, product
from types import EllipsisType

import numpy as np

from ray_reshard.core.arrays import Array, Shape, row_major_strides
from ray_reshard.core.box import Box
from ray_reshard.core.placement import part_range
from ray_reshard.frameworks.paddle.dist_attr import DistAttr

Held = list[tuple[Box, Array]]
Partitions = list[tuple[Array, list[list[int]]]]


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


def merge(held: Partitions, array: Array, ranges: list[list[int]], shape: Sequence[int]) -> None:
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

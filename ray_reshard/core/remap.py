"""numpy's shape operations, done on pieces: they move no data.

Callers check the user's input first. A mismatch here is a bug, and raises ValueError.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ray_reshard.core.arrays import Shape, expand, ints
from ray_reshard.core.box import Box, replaced
from ray_reshard.core.shape_algebra import NoRefinementError, unify_shapes
from ray_reshard.core.tensor import Pieces, Tensor


def crop(tensor: Tensor, box: Box) -> Tensor:
    start = ints(box.start)
    pieces = tensor.pieces.clipped(start, ints(box.stop)).without_empty()
    return Tensor(box.shape, tensor.dtype, pieces.moved(-start))


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if not 0 <= start <= stop <= tensor.shape[axis]:
        raise ValueError(f"{start}:{stop} is outside axis {axis} of {tensor.shape}")
    return crop(tensor, Box.of_shape(tensor.shape).with_range(axis, start, stop))


def every(tensor: Tensor, steps: Shape) -> Tensor:
    """Take the first element along each axis, and then every so many, as `[::step]` does."""
    old, step = tensor.pieces, ints(steps)
    new = old.copy()
    new.start[:], new.stop[:] = -(-old.start // step), -(-old.stop // step)
    new.offset[:] += ((new.start * step - old.start) * old.strides).sum(axis=1)
    new.strides[:] *= np.where(new.stop - new.start > 1, step, 1)
    shape = tuple(-(-length // each) for length, each in zip(tensor.shape, steps, strict=True))
    return Tensor(shape, tensor.dtype, new.without_empty())


def split(tensor: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    return split_all([tensor], axis, sizes)[0]


def split_all(tensors: Sequence[Tensor], axis: int, sizes: Sequence[int]) -> list[list[Tensor]]:
    """Split tensors of one shape alike. A model's thousands of experts take one pass."""
    shapes = {size: replaced(tensors[0].shape, axis, size) for size in sizes}
    parts = iter(_pieces_of_parts(tensors, axis, sizes, range(tensors[0].ndim)))
    return [[Tensor(shapes[size], t.dtype, next(parts)) for size in sizes] for t in tensors]


def _pieces_of_parts(
    tensors: Sequence[Tensor], axis: int, sizes: Sequence[int], kept_axes: Sequence[int]
) -> list[Pieces]:
    (shape,) = {tensor.shape for tensor in tensors}
    if sum(sizes) != shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"{sizes} do not add up to axis {axis} of {shape}")
    edges = ints([0, *accumulate(sizes)])
    pieces = Pieces.concatenate([tensor.pieces for tensor in tensors])
    first = edges.searchsorted(pieces.start[:, axis], side="right") - 1
    row, nth = expand(edges.searchsorted(pieces.stop[:, axis]) - first)
    part, pieces = first[row] + nth, pieces.take(row)
    start = np.maximum(pieces.start[:, axis], edges[part])
    stop = np.minimum(pieces.stop[:, axis], edges[part + 1])
    pieces.offset[:] += (start - pieces.start[:, axis]) * pieces.strides[:, axis]
    pieces.start[:, axis], pieces.stop[:, axis] = start - edges[part], stop - edges[part]
    owner = np.arange(len(tensors)).repeat([len(tensor.pieces) for tensor in tensors])
    filled = np.flatnonzero(start < stop)
    result = (owner[row] * len(sizes) + part)[filled]
    order = result.argsort(kind="stable")
    table = pieces.take(filled[order]).with_axes(kept_axes).table
    bounds = result[order].searchsorted(np.arange(len(tensors) * len(sizes) + 1)).tolist()
    return [Pieces(table[low:high]) for low, high in pairwise(bounds)]


def assemble(
    shape: Shape, blocks: Iterable[tuple[Shape, Tensor]], *, replicas: bool = False
) -> Tensor:
    """Return a tensor made of at least one block, each given with the index where it starts.

    With `replicas`, blocks of the same box are copies of each other. Holes and other overlaps
    are left for the coverage proof to report.
    """
    seen: Counter[tuple[Shape, Shape]] = Counter()
    placed, dtypes = [], set()
    for start, block in blocks:
        pieces = block.pieces.moved(start)
        if replicas:
            pieces.replica[:] += seen[start, block.shape]
            seen[start, block.shape] += 1
        placed.append(pieces)
        dtypes.add(block.dtype)
    (dtype,) = dtypes
    return Tensor(shape, dtype, Pieces.concatenate(placed))


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len({replaced(tensor.shape, axis, 0) for tensor in tensors}) != 1:
        raise ValueError(f"{[tensor.shape for tensor in tensors]} differ off axis {axis}")
    *starts, total = accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
    origin = (0,) * tensors[0].ndim
    return assemble(
        replaced(tensors[0].shape, axis, total),
        zip((replaced(origin, axis, start) for start in starts), tensors, strict=True),
    )


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape = tensors[0].shape
    if any(tensor.shape != shape for tensor in tensors):
        raise ValueError(f"{[tensor.shape for tensor in tensors]} differ")
    axes = [*range(axis), None, *range(axis, len(shape))]
    return concatenate([transpose(tensor, axes) for tensor in tensors], axis)


def unstack(tensor: Tensor, axis: int = 0) -> list[Tensor]:
    others = [other for other in range(tensor.ndim) if other != axis]
    parts = _pieces_of_parts([tensor], axis, [1] * tensor.shape[axis], others)
    shape = replaced(tensor.shape, axis)
    return [Tensor(shape, tensor.dtype, pieces) for pieces in parts]


def transpose(tensor: Tensor, axes: Sequence[int | None]) -> Tensor:
    """Reorder axes. None adds an axis of length 1, and one of length 1 may be left out."""
    shape = tuple(1 if axis is None else tensor.shape[axis] for axis in axes)
    if math.prod(shape) != tensor.size:
        raise ValueError(f"{axes} are not the axes of {tensor.shape}")
    return Tensor(shape, tensor.dtype, tensor.pieces.with_axes(axes))


def pad(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Add zeros at the end of an axis, up to `length`."""
    missing = length - tensor.shape[axis]
    if missing < 0:
        raise ValueError(f"axis {axis} of {tensor.shape} is longer than {length}")
    zeros = Tensor.zeros(replaced(tensor.shape, axis, missing), tensor.dtype)
    return concatenate([tensor, zeros], axis)


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    """Repeat axes of length 1, and add leading axes, as numpy.broadcast_to does."""
    if np.broadcast_shapes(tensor.shape, shape) != shape:
        raise ValueError(f"{tensor.shape} does not broadcast to {shape}")
    aligned = transpose(tensor, [None] * (len(shape) - tensor.ndim) + [*range(tensor.ndim)])
    pieces = aligned.pieces
    for axis, length in enumerate(shape):
        if aligned.shape[axis] != length:
            pieces.stop[:, axis], pieces.strides[:, axis] = length, 0
    return Tensor(shape, tensor.dtype, pieces.without_empty())


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """Reshape in row-major order, splitting pieces until each is a box of the new shape."""
    if math.prod(shape) != tensor.size:
        raise ValueError(f"{tensor.shape} cannot become {shape}")
    if tensor.size == 0:
        return Tensor(shape, tensor.dtype, Pieces.none(len(shape)))
    result = transpose(tensor, [axis for axis, length in enumerate(tensor.shape) if length > 1])
    goal = tuple(length for length in shape if length > 1)
    # Splitting first, as far as a common refinement, keeps pieces from falling into rows.
    try:
        result = _regroup(result, unify_shapes(result.shape, goal))
    except NoRefinementError:
        result = _regroup(result, goal)
    kept = iter(range(len(goal)))
    return transpose(_regroup(result, goal), [next(kept) if n > 1 else None for n in shape])


def _regroup(tensor: Tensor, goal: Shape) -> Tensor:
    for axis, length in enumerate(goal):
        while tensor.shape[axis] % length:
            tensor = _merge_with_next(tensor, axis)
        if tensor.shape[axis] > length:
            tensor = _split_axis(tensor, axis, tensor.shape[axis] // length)
    return tensor


def _split_axis(tensor: Tensor, axis: int, inner: int) -> Tensor:
    """Each piece becomes the rest of a row, some whole rows, and the start of a row."""
    old = tensor.pieces
    start, stop, stride = old.start[:, axis], old.stop[:, axis], old.strides[:, axis]
    body_start = np.minimum(-(-start // inner) * inner, stop)
    body_stop = np.maximum(stop // inner * inner, body_start)
    parts = []
    for first, last in ((start, body_start), (body_start, body_stop), (body_stop, stop)):
        new = old.with_axes([*range(axis + 1), *range(axis, tensor.ndim)])
        new.offset[:] += (first - start) * stride
        new.start[:, axis], new.start[:, axis + 1] = np.divmod(first, inner)
        new.stop[:, axis], new.stop[:, axis + 1] = np.divmod(last - 1, inner)
        new.stop[:, axis : axis + 2] += 1
        new.strides[:, axis] *= inner
        parts.append(new.take(first < last))
    shape = replaced(tensor.shape, axis, tensor.shape[axis] // inner, inner)
    return Tensor(shape, tensor.dtype, Pieces.concatenate(parts))


def _merge_with_next(tensor: Tensor, axis: int) -> Tensor:
    """A piece stays whole if its rows are complete and follow each other. Else each row is one."""
    old, inner = tensor.pieces, tensor.shape[axis + 1]
    rows, columns = (old.stop - old.start)[:, axis : axis + 2].T
    whole = (columns == inner) & (old.strides[:, axis] == inner * old.strides[:, axis + 1])
    index, row = expand(np.where(whole, 1, rows))
    old = old.take(index)
    new = old.with_axes([other for other in range(tensor.ndim) if other != axis])
    new.offset[:] += row * old.strides[:, axis]
    new.start[:, axis] += (old.start[:, axis] + row) * inner
    new.stop[:, axis] = new.start[:, axis] + np.where(whole, rows * inner, columns)[index]
    shape = (*tensor.shape[:axis], tensor.shape[axis] * inner, *tensor.shape[axis + 2 :])
    return Tensor(shape, tensor.dtype, new)

"""Who holds which boxes of a tensor, and the device matrix that describes a regular cut."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.box import Box
from ray_reshard.core.shape_algebra import (
    NoRefinementError,
    expand_shape,
    left_products,
    unify_shapes,
)
from ray_reshard.core.shard import Selection

Axes = tuple[int, ...]
Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Distribution:
    """One row per box that a rank holds, sorted by rank. What nobody holds is zero padding."""

    shape: Shape
    rank: Ints
    start: Ints
    stop: Ints

    @staticmethod
    def of_boxes(shape: Shape, rank: Ints, start: Ints, stop: Ints) -> "Distribution":
        """Return the distribution of some boxes and their ranks.

        Rows may repeat. The boxes of a rank that together fill one become that one.
        """
        rows = np.unique(np.column_stack([rank, start, stop]), axis=0)
        rank, (start, stop) = rows[:, 0], np.hsplit(rows[:, 1:], [len(shape)])
        ranks, first, holder = np.unique(rank, return_index=True, return_inverse=True)
        if len(ranks) == len(rank):
            return Distribution(shape, rank, start, stop)
        low, high = np.minimum.reduceat(start, first), np.maximum.reduceat(stop, first)
        held = np.add.reduceat((stop - start).prod(axis=1), first)
        filled = held == (high - low).prod(axis=1)
        start[first[filled]], stop[first[filled]] = low[filled], high[filled]
        kept = ~filled[holder]
        kept[first] = True
        return Distribution(shape, rank[kept], start[kept], stop[kept])

    @staticmethod
    def of_selections(shape: Shape, selections: Iterable[tuple[int, Selection]]) -> "Distribution":
        held = [(r, *at.box.start, *at.box.stop) for r, s in selections for at in s.regions]
        rows = ints(held).reshape(len(held), 1 + 2 * len(shape))
        return Distribution.of_boxes(shape, rows[:, 0], *np.hsplit(rows[:, 1:], [len(shape)]))

    @property
    def sizes(self) -> Ints:
        sizes: Ints = (self.stop - self.start).prod(axis=1)
        return sizes

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.rank.tolist()))

    def boxes(self) -> Iterator[tuple[int, Box]]:
        rows = zip(self.rank.tolist(), self.start.tolist(), self.stop.tolist(), strict=True)
        return ((rank, Box(tuple(start), tuple(stop))) for rank, start, stop in rows)

    def holders(self) -> dict[Box, list[int]]:
        holders: dict[Box, list[int]] = {}
        for rank, box in self.boxes():
            holders.setdefault(box, []).append(rank)
        return holders

    def equals(self, other: "Distribution") -> bool:
        return all(
            np.array_equal(getattr(self, column), getattr(other, column))
            for column in ("rank", "start", "stop")
        )


class IrregularCutError(ValueError):
    """No device matrix describes a cut. The message says what it has instead."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """A regular cut of a tensor over a device matrix.

    `ranks` fill `matrix` row-major. `axes` cut each dimension, the major one first. No axis of the
    matrix has length 1.
    """

    shape: Shape
    matrix: Shape
    axes: tuple[Axes, ...]
    ranks: tuple[int, ...]

    @staticmethod
    def of_cut(cut: Distribution) -> "Tiling":
        parts, part = _grid(cut)
        return _in_rank_order(cut, parts, part) or _in_box_order(cut, parts, part)

    def lengths(self, axes: Sequence[int]) -> Shape:
        return tuple(self.matrix[axis] for axis in axes)

    @property
    def parts(self) -> Shape:
        return tuple(math.prod(self.lengths(axes)) for axes in self.axes)

    @property
    def slice_shape(self) -> Shape:
        return tuple(length // n for length, n in zip(self.shape, self.parts, strict=True))

    def groups(self, axes: Axes) -> Groups:
        """Return the sets of ranks that differ only along `axes`, each in the order of parts."""
        others = [axis for axis in range(len(self.matrix)) if axis not in axes]
        grid = ints(self.ranks).reshape(self.matrix).transpose(*others, *axes)
        return tuple(map(tuple, grid.reshape(-1, math.prod(self.lengths(axes))).tolist()))

    def with_axes(self, dimension: int, axes: Axes) -> "Tiling":
        return replace(self, axes=(*self.axes[:dimension], axes, *self.axes[dimension + 1 :]))

    def repeated(self, ranks: tuple[int, ...], *, major: bool) -> "Tiling":
        """Return the same cut on a multiple of the ranks, with a new first or last axis."""
        copies = len(ranks) // len(self.ranks)
        if copies == 1:
            return replace(self, ranks=ranks)
        if not major:
            return Tiling(self.shape, (*self.matrix, copies), self.axes, ranks)
        shifted = tuple(tuple(axis + 1 for axis in axes) for axes in self.axes)
        return Tiling(self.shape, (copies, *self.matrix), shifted, ranks)


def _grid(cut: Distribution) -> tuple[Shape, Ints]:
    """Return the number of parts of each dimension, and which of them each rank holds."""
    if len(cut.ranks) < len(cut.rank):
        raise IrregularCutError("ranks that hold several sections")
    if len(cut.rank) == 0:
        raise IrregularCutError("nothing but padding")
    size = cut.stop[0] - cut.start[0]
    if (cut.stop - cut.start != size).any() or (cut.start % size).any():
        raise IrregularCutError("parts of unequal size")
    parts, part = ints(cut.shape) // size, cut.start // size
    copies = np.unique(part, axis=0, return_counts=True)[1]
    if (parts * size != cut.shape).any() or len(copies) < parts.prod():
        raise IrregularCutError("less than the padded tensor")
    if copies.min() < copies.max():
        raise IrregularCutError("more copies of some parts than of others")
    return tuple(parts.tolist()), part


def _in_rank_order(cut: Distribution, parts: Shape, part: Ints) -> Tiling | None:
    """Peel off axes from the minor end: along one, the part held moves in equal steps."""
    matrix: list[int] = []
    moves: list[Ints] = []
    while len(part) > 1:
        move = part[1]
        in_step = (part == np.arange(len(part))[:, None] * move).all(axis=1)
        length = len(part) if in_step.all() else int(in_step.argmin())
        if length < 2 or len(part) % length or np.count_nonzero(move) > 1:
            return None
        runs = part.reshape(len(part) // length, length, len(parts))
        if (runs - runs[:, :1] != runs[0]).any():
            return None
        matrix.insert(0, length)
        moves.insert(0, move)
        part = runs[:, 0]
    # The parts tile each dimension, so the moves along it are the strides of a mixed radix.
    axes = tuple(
        tuple(axis for _, axis in sorted((-m[d], axis) for axis, m in enumerate(moves) if m[d]))
        for d in range(len(parts))
    )
    tiling = Tiling(cut.shape, tuple(matrix), axes, cut.ranks)
    return tiling if tiling.parts == parts else None


def _in_box_order(cut: Distribution, parts: Shape, part: Ints) -> Tiling:
    """Return the tiling of an even cut whose ranks are in no regular order.

    Any even cut is a tiling, once its ranks are sorted by the part that they hold.
    """
    ranks = cut.rank[np.lexsort((cut.rank, *part.T[::-1]))]
    matrix = tuple(n for n in (*parts, len(ranks) // math.prod(parts)) if n > 1)
    numbers = iter(range(len(matrix)))
    axes = tuple((next(numbers),) if n > 1 else () for n in parts)
    return Tiling(cut.shape, matrix, axes, tuple(ranks.tolist()))


def on_one_matrix(source: Tiling, target: Tiling) -> tuple[Tiling, Tiling]:
    """Return both tilings on the same device matrix.

    2x4 and 4x2 both become 2x2x2. 2x3 and 3x2 raise NoRefinementError.
    """
    matrix = unify_shapes(source.matrix, target.matrix)
    return _on_matrix(source, matrix), _on_matrix(target, matrix)


def on_one_shape(source: Tiling, target: Tiling) -> tuple[Tiling, Tiling]:
    """Split dimensions until one axis at most cuts each, so that any axis can move alone.

    The tilings share a matrix. A dimension whose two cuts have no refinement stays whole.
    """
    while True:
        factors = [_common_factors(source, target, d) for d in range(len(source.shape))]
        matrix = unify_shapes(_matrix_for(source, factors), _matrix_for(target, factors))
        if matrix == source.matrix:
            return _on_factors(source, factors), _on_factors(target, factors)
        source, target = _on_matrix(source, matrix), _on_matrix(target, matrix)


def _runs(coarse: Shape, fine: Shape) -> list[range]:
    """Return, for each length of a shape, the places of its factors in a refinement."""
    ends = (1, *left_products(fine))
    return [range(*pair) for pair in pairwise(map(ends.index, (1, *left_products(coarse))))]


def _on_matrix(tiling: Tiling, matrix: Shape) -> Tiling:
    runs = _runs(tiling.matrix, matrix)
    axes = tuple(tuple(fine for axis in axes for fine in runs[axis]) for axes in tiling.axes)
    return replace(tiling, matrix=matrix, axes=axes)


def _common_factors(source: Tiling, target: Tiling, dimension: int) -> Shape | None:
    """Return the leading factors of a dimension, among which both tilings' cuts fall."""
    cuts = (tiling.lengths(tiling.axes[dimension]) for tiling in (source, target))
    shorter, longer = sorted(cuts, key=math.prod)
    try:
        # Cuts take a dimension's major factors, and expand_shape refines the minor ones.
        return expand_shape(longer[::-1], shorter[::-1])[::-1]
    except NoRefinementError:
        return None


def _matrix_for(tiling: Tiling, factors: list[Shape | None]) -> Shape:
    """Split each axis as the dimension that it cuts is split."""
    lengths: list[Shape] = [(length,) for length in tiling.matrix]
    for axes, fine in zip(tiling.axes, factors, strict=True):
        if fine is not None:
            for axis, run in zip(axes, _runs(tiling.lengths(axes), fine), strict=True):
                lengths[axis] = fine[run.start : run.stop]
    return tuple(length for split in lengths for length in split)


def _on_factors(tiling: Tiling, factors: list[Shape | None]) -> Tiling:
    shape: list[int] = []
    cuts: list[Axes] = []
    for length, axes, fine in zip(tiling.shape, tiling.axes, factors, strict=True):
        if fine is None or len(fine) < 2:
            shape.append(length)
            cuts.append(axes)
        else:
            shape += (*fine[:-1], length // math.prod(fine[:-1]))
            cuts += (axes[place : place + 1] for place in range(len(fine)))
    return replace(tiling, shape=tuple(shape), axes=tuple(cuts))

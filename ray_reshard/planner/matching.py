"""Which pieces of the source fill which ranges of the target.

A range of a file first becomes boxes of its tensors, and those are then intersected with pieces.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Ints, expand, ints, row_major_strides
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.planner.copies import Copies, from_blocks
from ray_reshard.planner.segments import LITERAL, Segments, overlaps


@dataclass(frozen=True, slots=True, eq=False)
class Boxes:
    """`start`, `stop` and `strides` have a row per axis. Index 0 would have address `origin`."""

    tag: Ints
    tensor: Ints
    start: Ints
    stop: Ints
    origin: Ints
    strides: Ints

    def __len__(self) -> int:
        return len(self.tag)

    def take(self, which: Ints) -> "Boxes":
        return Boxes(*(getattr(self, name).take(which, axis=-1) for name in Boxes.__slots__))

    def joined(self) -> "Boxes":
        """Unite boxes of one tag that touch along the last axis. They lose their addresses."""
        keys = np.vstack([self.start[:-1], self.stop[:-1], self.tensor, self.tag])
        order = np.lexsort((self.start[-1], *keys))
        boxes, keys = self.take(order), keys[:, order]
        apart = (keys[:, 1:] != keys[:, :-1]).any(axis=0) | (
            boxes.start[-1, 1:] > boxes.stop[-1, :-1]
        )
        first = np.flatnonzero(np.append(True, apart))
        united = boxes.take(first)
        united.stop[-1] = np.maximum.reduceat(boxes.stop[-1], first)
        united.origin[:] = united.strides[:] = 0
        return united


class Regions:
    """The regions of all shards, as columns. All get one number of axes."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self.ndim = ndim = max([2, *(tensor.ndim for tensor in segments.tensors)])
        regions, strides = [], []
        for selection in segments.selections:
            zeros, ones = (0,) * (ndim - len(selection.shape)), (1,) * (ndim - len(selection.shape))
            strides.append(row_major_strides(ones + selection.shape))
            regions += [
                (zeros + r.box.start, ones + r.box.stop, zeros + r.local_start)
                for r in selection.regions
            ]
        self._regions = ints(regions).reshape(-1, 3, ndim).transpose(1, 2, 0).copy()
        self._strides = ints(strides).reshape(-1, ndim).T.copy()
        self._counts = ints([len(selection.regions) for selection in segments.selections])
        self._firsts = np.cumsum(self._counts) - self._counts
        self.dtypes = ints([tensor.dtype.code for tensor in segments.tensors])

    def boxes(self, starts: Ints, stops: Ints, tags: Ints) -> Boxes:
        """Return what fills these ascending ranges of addresses, each box with its range's tag.

        An element that lies across the edge of a range counts as inside it.
        """
        segments = self._segments
        opens = np.append(True, (starts[1:] != stops[:-1]) | (tags[1:] != tags[:-1]))
        starts, stops, tags = starts[opens], stops[np.append(opens[1:], True)], tags[opens]
        row, which = overlaps(segments.start, segments.stop, starts, stops)
        is_shard = segments.tensor[row] != LITERAL
        row, which = row[is_shard], which[is_shard]
        tensor, selection, base = segments.tensor[row], segments.selection[row], segments.start[row]
        size, strides = SIZE_BY_CODE[self.dtypes[tensor]], self._strides[:, selection]
        low = np.maximum(starts[which] - base, 0) // size
        high = -((base - np.minimum(stops[which], segments.stop[row])) // size)

        shard, local_start, local_stop = _as_boxes(low, high, strides)
        box, nth = expand(self._counts[selection[shard]])
        shard = shard[box]
        start, stop, corner = self._regions.take(self._firsts[selection[shard]] + nth, axis=2)
        shift, strides = start - corner, (strides * size)[:, shard]
        start = np.maximum(start, local_start[:, box] + shift)
        stop = np.minimum(stop, local_stop[:, box] + shift)
        origin = base[shard] - (shift * strides).sum(axis=0)
        boxes = Boxes(tags[which[shard]], tensor[shard], start, stop, origin, strides)
        return boxes.take(np.flatnonzero((start < stop).all(axis=0)))


def _as_boxes(low: Ints, high: Ints, strides: Ints) -> tuple[Ints, Ints, Ints]:
    """A range of row-major elements is the end of a row, whole rows, and the start of a row.

    So it is along every axis. Return the range of each such box, its start and its stop.
    """
    ranges = []
    for stride in strides[-2::-1]:
        body_low = np.minimum(-(-low // stride) * stride, high)
        body_high = np.maximum(high // stride * stride, body_low)
        ranges += [(low, body_low), (body_high, high)]
        low, high = body_low, body_high
    table = np.concatenate([*ranges, (low, high)], axis=1)
    filled = np.flatnonzero(table[0] < table[1])
    which, rest = filled % max(1, len(low)), table[:, filled] - [[0], [1]]
    corners = np.empty((len(strides), *rest.shape), dtype=np.int64)
    for axis, stride in enumerate(strides):
        corners[axis], rest = np.divmod(rest, stride[which])
    return which, corners[:, 0], corners[:, 1] + 1


# A smaller piece comes from its first replica: spreading it would only scatter the reads.
_SPREAD_FROM_BYTES = 64 << 10


class Matcher:
    """Intersects boxes with pieces, for many tensors at once."""

    def __init__(self, segments: Segments) -> None:
        self._segments, self.regions = segments, Regions(segments)
        # Tensors of one size take turns among their replicas, which evens out the bytes.
        seen: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        self._turns = ints([next(seen[tensor.size]) for tensor in segments.tensors])
        self._ndims = ints([tensor.ndim for tensor in segments.tensors])

    def copies(self, boxes: Boxes) -> Copies:
        if len(boxes) == 0:
            return Copies.zeros(0)
        numbers, owner = np.unique(boxes.tensor, return_inverse=True)
        corners, places = (boxes.start, boxes.stop), (boxes.origin, boxes.strides)
        dtype = self.regions.dtypes[boxes.tensor]
        pieces, piece_owner = self._pieces(numbers)
        index = PieceIndex(pieces, piece_owner, enough=2 * len(pieces))
        return index.copies(owner, corners, places, dtype, boxes.tag)

    def _pieces(self, numbers: Ints) -> tuple[Pieces, Ints]:
        """Return one source for each box of these tensors, and each one's place in `numbers`."""
        places = np.argsort(self._ndims[numbers], kind="stable")
        tensors: list[Tensor] = [self._segments.tensors[n] for n in numbers[places].tolist()]
        batches = []
        for ndim, alike in itertools.groupby(
            (tensor.pieces for tensor in tensors), lambda p: p.ndim
        ):
            batch = Pieces.concatenate(list(alike))
            added = [None] * (self.regions.ndim - ndim)
            batches.append(batch.with_axes([*added, *range(ndim)]) if added else batch)
        pieces = Pieces.concatenate(batches)
        owner = np.repeat(places, [len(tensor.pieces) for tensor in tensors])
        if pieces.replica.any():
            chosen = _choose_replicas(pieces, numbers[owner], self._turns)
            return pieces.take(chosen), owner[chosen]
        return pieces, owner


class PieceIndex:
    """Finds the pieces that boxes overlap. Each piece and each box has an owner, its tensor.

    Candidates come from a sorted sweep along the axis that rules out most. Further axes are not
    sorted once there are at most `enough` candidates, and two for each box.
    """

    def __init__(self, pieces: Pieces, owner: Ints, enough: int = 0) -> None:
        self._pieces, self._owner, self._enough = pieces, owner, enough
        self._start, self._stop, self._strides = (
            columns.T.copy() for columns in (pieces.start, pieces.stop, pieces.strides)
        )
        self._origin = pieces.offset - (self._start * self._strides).sum(axis=0)
        self._order = np.zeros(0, dtype=np.int64)
        self._sweeps: list[tuple[int, Ints, Ints]] = []

    def _sweep(self, axis: int) -> tuple[int, Ints, Ints]:
        """Return the room for each owner, the sorted starts, and how far the pieces reach."""
        if axis == len(self._sweeps):
            room = int(self._stop[axis].max())
            key = self._owner * room + self._start[axis]
            order = np.argsort(key, kind="stable")
            reach = np.maximum.accumulate((self._owner * room + self._stop[axis])[order])
            self._sweeps.append((room, key[order], reach))
            self._order = np.append(self._order, order)
        return self._sweeps[axis]

    def candidates(self, owner: Ints, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """Return for each box where its candidates begin among the sorted pieces, and how many."""
        first, count = np.zeros_like(owner), np.full_like(owner, len(self._pieces) + 1)
        for axis in range(len(start)):
            room, keys, reach = self._sweep(axis)
            low = np.searchsorted(reach, owner * room + start[axis], side="right")
            high = np.searchsorted(keys, owner * room + np.minimum(stop[axis], room))
            first = np.where(high - low < count, low + axis * len(keys), first)
            count = np.minimum(count, high - low)
            if count.sum() <= self._enough + 2 * len(owner):
                break
        return first, count

    def copies(
        self,
        owner: Ints,
        boxes: tuple[Ints, Ints],
        places: tuple[Ints, Ints],
        dtype: Ints,
        tag: Ints,
    ) -> Copies:
        """Return the copies that fill boxes.

        A box is a start and a stop, with a row per axis. Its place is the address that index 0
        would have, and strides.
        """
        pieces, (write_origin, strides) = self._pieces, places
        piece, box, low, high = self._overlapping(owner, *boxes)
        read_strides, write_strides = self._strides.take(piece, axis=1), strides.take(box, axis=1)
        blocks = Copies.zeros(len(piece))
        blocks.source, blocks.stored = pieces.source[piece], pieces.stored[piece]
        blocks.dtype, blocks.width, blocks.tag = dtype[box], SIZE_BY_CODE[blocks.stored], tag[box]
        blocks.read_at = self._origin[piece] + (low * read_strides).sum(axis=0)
        blocks.write_at = write_origin[box] + (low * write_strides).sum(axis=0)
        return from_blocks(blocks, high - low, read_strides, write_strides)

    def _overlapping(self, owner: Ints, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the pairs of a piece and a box that share elements, and the corners of those."""
        first, count = self.candidates(owner, start, stop)
        box, nth = expand(count)
        piece = self._order[first[box] + nth]
        low = np.maximum(self._start.take(piece, axis=1), start.take(box, axis=1))
        high = np.minimum(self._stop.take(piece, axis=1), stop.take(box, axis=1))
        if (meet := low < high).all():
            return piece, box, low, high
        pairs = np.flatnonzero(meet.all(axis=0))
        return piece[pairs], box[pairs], low.take(pairs, axis=1), high.take(pairs, axis=1)


def _choose_replicas(pieces: Pieces, tensor: Ints, turns: Ints) -> Ints:
    """Take turns among the replicas of a box, in a way that no other setting changes."""
    keys = np.vstack([pieces.stop.T, pieces.start.T, tensor])
    order = np.lexsort((pieces.replica, *keys))
    keys = keys[:, order]
    first = np.flatnonzero(np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0)))
    count = np.diff(first, append=len(order))
    primary = pieces.replica[order[first]] == 0
    first, count = first[primary], count[primary]
    boxes, tensor = pieces.take(order[first]), keys[-1, first]
    turn = np.arange(len(first)) - np.searchsorted(tensor, tensor) + turns[tensor]
    size = (boxes.stop - boxes.start).prod(axis=1) * SIZE_BY_CODE[boxes.stored]
    chosen: Ints = order[first + np.where(size >= _SPREAD_FROM_BYTES, turn % count, 0)]
    return chosen

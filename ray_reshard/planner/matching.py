"""Which pieces of the source fill which shards of the target."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ray_reshard.core.arrays import Ints, expand, ints
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.planner.boxes import Boxes, Regions
from ray_reshard.planner.copies import Copies, from_blocks
from ray_reshard.planner.segments import Segments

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

"""Reading a source of very many ranks in bands, with few requests.

A task that takes all of a few tensors reads a little from every rank's file. One that takes a band
of the ranks, for many neighbouring tensors, reads a long range from each of few files.

Small pieces, such as a norm's in each of 1,024 files, would still cost a request each. The tasks
of a first round keep those that lie beside their own reads, and the driver hands them on to the
tasks of a second round. A small piece that nobody has kept is read like any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, distinct, expand, ints
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.core.units import KIB, MIB
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.matching import Regions
from ray_reshard.planner.parts import Floats, Parts
from ray_reshard.planner.segments import Segments, address, file_of, offset_of

MANY_PIECES = 32

_PARTS_AT_ONCE = 16_384
_LATE_TASK = 64 * MIB


@dataclass(frozen=True, slots=True, eq=False)
class Places:
    """For each part, where the most of its bytes come from.

    `rank` is a share of the way through the tensor's pieces, and `position` is where the tensor
    lies in its first file. A `late` part holds a tensor of small pieces.
    """

    rank: Floats
    position: Ints
    late: Mask

    @staticmethod
    def of(parts: Parts, segments: Segments, regions: Regions, is_small: Mask) -> "Places":
        axis, length, position = ints([_lie(t, regions.ndim) for t in segments.tensors]).T
        count, by_address = len(parts), np.argsort(parts.start)
        places = Places(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))
        for first in range(0, count, _PARTS_AT_ONCE):
            some = by_address[first : first + _PARTS_AT_ONCE]
            boxes = regions.boxes(parts.start[some], parts.stop[some], some)
            places.late[boxes.tag[is_small[boxes.tensor]]] = True
            nbytes = (boxes.stop - boxes.start).prod(axis=0) * boxes.strides[-1]
            order = np.lexsort((-nbytes, boxes.tag))
            largest = boxes.take(order[np.unique(boxes.tag[order], return_index=True)[1]])
            middles = (largest.start + largest.stop) / 2
            middle = middles[axis[largest.tensor], np.arange(len(largest))]
            places.rank[largest.tag] = middle / length[largest.tensor]
            places.position[largest.tag] = position[largest.tensor]
        return places

    def rounds(self, parts: Parts, wanted: Mask, bands: int, most: int) -> list[list[Parts]]:
        """Return the tasks of the `wanted` parts, of at most so many bytes: early, then late."""
        band, sizes = (self.rank * bands).astype(np.int64), parts.stop - parts.start
        early = np.flatnonzero(wanted & ~self.late)
        early = early[np.lexsort((self.rank[early], self.position[early], band[early]))]
        runs = []
        for rows in np.split(early, np.flatnonzero(np.diff(band[early])) + 1):
            total, first = np.cumsum(sizes[rows]), 0
            while first < len(rows):
                limit = total[first] - sizes[rows[first]] + most
                stop = max(first + 1, int(np.searchsorted(total, limit, side="right")))
                runs.append(np.sort(rows[first:stop]))
                first = stop
        # Tasks that run together should read from different files.
        runs.sort(key=lambda rows: int(self.position[rows].min()))
        late = parts.take(wanted & self.late)
        edges = late.divide(min(most, _LATE_TASK), most)
        return [
            [parts.take(rows) for rows in runs],
            [late.take(slice(first, stop)) for first, stop in pairwise(edges)],
        ]


def _lie(tensor: Tensor, ndim: int) -> tuple[int, int, int]:
    """Return the axis that is cut finest, its length, and the address of the first piece."""
    pieces = tensor.pieces
    if len(pieces) == 0 or tensor.ndim == 0:
        return 0, 1, 0
    axis = int(np.argmax(pieces.start.max(axis=0) / tensor.shape))
    first = int(address(pieces.source, pieces.offset).min())
    return ndim - tensor.ndim + axis, tensor.shape[axis], first


KEEP = -2
"""The dtype of a copy of one wide element, which the task returns as small piece `write_at`."""

_LARGEST_SMALL_PIECE = 2 * KIB
_NEAR = 16 * KIB
_MOST_HELD_BYTES = 128 * MIB
_BOOKKEEPING = 96


def has_small_pieces(tensors: Sequence[Tensor]) -> Mask:
    """Which tensors consist of small pieces, as far as the driver has room for them."""
    counts, sizes = np.array([(len(t.pieces), t.nbytes) for t in tensors]).reshape(-1, 2).T
    tiny: Mask = (counts >= MANY_PIECES) & (sizes <= counts * _LARGEST_SMALL_PIECE)
    tiny &= np.cumsum((sizes + counts * _BOOKKEEPING) * tiny) <= _MOST_HELD_BYTES
    return tiny


def memory_for_small_pieces(tensors: Sequence[Tensor]) -> int:
    chosen = (tensors[number] for number in np.flatnonzero(has_small_pieces(tensors)).tolist())
    return sum(2 * tensor.nbytes + len(tensor.pieces) * _BOOKKEEPING for tensor in chosen)


class SmallPieces:
    def __init__(self, tensors: Sequence[Tensor], is_stored: Mask) -> None:
        chosen = np.flatnonzero(has_small_pieces(tensors)).tolist()
        ranges = [_ranges(tensors[number].pieces, is_stored) for number in chosen]
        start, length = np.concatenate([np.zeros((2, 0), np.int64), *ranges], axis=1)
        self._start, first = np.unique(start, return_index=True)
        self._length = length[first]
        self._at = np.cumsum(self._length) - self._length
        self._data = np.zeros(self._length.sum(), dtype=np.uint8)
        self._is_claimed, self._is_held = np.zeros((2, len(first)), dtype=bool)

    def claim(self, copies: Copies) -> Copies:
        """Return copies that keep the small pieces beside these, unless an earlier task will."""
        start = address(copies.source, copies.read_at)
        first = np.searchsorted(self._start, start - np.minimum(_NEAR, copies.read_at))
        copy, nth = expand(np.searchsorted(self._start, start + copies.read_span + _NEAR) - first)
        rows = first[copy] + nth
        rows = distinct(rows[file_of(self._start[rows]) == copies.source[copy]])
        rows = rows[~self._is_claimed[rows]]
        self._is_claimed[rows] = True
        start = self._start[rows]
        keeps = Copies.of_bytes(file_of(start), offset_of(start), rows, np.ones_like(rows))
        keeps.dtype, keeps.width = KEEP, self._length[rows]
        return keeps

    def hold(self, kept: Mapping[int, bytes]) -> None:
        for row, data in kept.items():
            self._data.data[self._at[row] : self._at[row] + self._length[row]] = data
        self._is_held[list(kept)] = True

    def pretend_to_hold(self, *, unclaimed_too: bool = False) -> None:
        """For counting requests, with nothing read."""
        self._is_held |= self._is_claimed | unclaimed_too

    def hand_on(self, copies: Copies) -> tuple[Copies, Copies, bytes]:
        """Return the copies that must still read, those that held pieces serve, and their bytes."""
        if not self._is_held.any():
            return copies, Copies.zeros(0), b""
        start = address(copies.source, copies.read_at)
        rows = np.maximum(np.searchsorted(self._start, start, side="right") - 1, 0)
        within = start - self._start[rows]
        held = (
            self._is_held[rows] & (within >= 0) & (within + copies.read_span <= self._length[rows])
        )
        served = copies.take(held)
        used, place = np.unique(rows[held], return_inverse=True)
        length = self._length[used]
        served.read_at = (np.cumsum(length) - length)[place] + within[held]
        piece, byte = expand(length)
        return copies.take(~held), served, self._data[self._at[used][piece] + byte].tobytes()


def _ranges(pieces: Pieces, is_stored: Mask) -> Ints:
    last = ((pieces.stop - pieces.start - 1) * pieces.strides).sum(axis=1)
    length = last + SIZE_BY_CODE[pieces.stored]
    usable = (pieces.replica == 0) & is_stored[pieces.source] & (length <= 2 * _LARGEST_SMALL_PIECE)
    usable &= (pieces.strides >= 0).all(axis=1)
    return np.stack([address(pieces.source, pieces.offset), length])[:, usable]

"""How buffers are filled: by reads, and by tiles that are computed from an inner buffer.

The inputs of a batch of tiles are gathered in that inner buffer, which is filled in the same way.
So computations nest, and the reads of their inputs are merged and counted like any others.

Tiles are planned as they are needed, a few thousand at a time. The tables of a task thus stay
small, however large its tensors and however small its tiles.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, expand
from ray_reshard.core.computed import NARROW_FLOATS, ORIGIN, WHOLE
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.reads import Reads, Traffic, coalesce
from ray_reshard.planner.segments import address
from ray_reshard.planner.tasks import Task, first_uses
from ray_reshard.planner.tiles import Grids, Uses, cut_at_tiles, in_portions

CHECK = -1
"""The dtype of a copy of one wide element, only compared with prediction `write_at`."""
KEPT = -1
"""The batch of a visit to a tile whose outputs were kept from an earlier one."""
_ALIGNMENT = 64
_ARRAY_OVERHEAD = 512
# The inputs of batches are planned together until they come to so many copies.
_MOST_COPIES = 4096
# Cutting the reads of a batch adds about so many.
_COPIES_PER_BATCH = 32


@dataclass(frozen=True, slots=True, eq=False)
class Visits:
    """A tile is visited in each step that needs it. Visit i feeds `uses[first[i]:first[i + 1]]`.

    Unless its `batch` is KEPT, the box `start:stop` is computed, with the first output in `dtype`.
    Afterwards the outputs in `keep` are held for later steps. `inputs` has a place in the inner
    buffer, rows and columns for each input.
    """

    uses: Uses
    first: Ints
    step: Ints
    tile: Ints
    start: Ints
    stop: Ints
    dtype: Ints
    keep: Mask
    batch: Ints
    inputs: Ints
    inner: "Fill"
    inner_size: int


@dataclass(frozen=True, slots=True, eq=False)
class Fill:
    """A copy's tag is its step. The steps of an inner fill are the batches of the outer one.

    `visits` come in the order of their steps, and can be gone through once. `traffic` is that of
    `reads` alone.
    """

    reads: Reads | None
    traffic: Traffic
    visits: Iterator[Visits] | None

    def all_traffic(self) -> Traffic:
        """Count the reads of every level, in place of making them."""
        return sum((each.inner.all_traffic() for each in self.visits or ()), self.traffic)


def plan_fill(task: Task, copies: Copies, unchecked: Mask, grids: Grids | None = None) -> Fill:
    reads, visits, traffic = None, None, Traffic()
    if task.buffers.computing and (computed := copies.read_at >= ORIGIN).any():
        grids = grids or Grids(task.sources, task.numbers, task.buffers.computing.tile)
        visits = _visits(task, copies.take(computed), unchecked, grids)
        copies = copies.take(~computed)
    if len(copies):
        if len(task.predictions):
            # In the first step that relies on a prediction, its bytes are next door.
            rows, steps = first_uses(address(*task.predictions.T[:2]), copies, unchecked)
            copies = Copies.concatenate([copies, checks_of(task.predictions, rows, steps)])
        reads = coalesce(copies, task.buffers)
        traffic = reads.traffic(task.is_stored)
    return Fill(reads, traffic, visits)


def checks_of(predictions: Ints, rows: Ints, steps: Ints) -> Copies:
    source, offset, length, _ = predictions.take(rows, axis=0).T
    checks = Copies.of_bytes(source, offset, rows, np.ones_like(rows))
    checks.dtype, checks.width, checks.tag = CHECK, length, steps
    return checks


def _visits(task: Task, copies: Copies, unchecked: Mask, grids: Grids) -> Iterator[Visits]:
    """No tile is kept from one portion of the copies for the next."""
    for portion in in_portions(copies, grids):
        yield from _visits_of_portion(task, cut_at_tiles(portion, grids), unchecked, grids)


def _visits_of_portion(task: Task, uses: Uses, unchecked: Mask, grids: Grids) -> Iterator[Visits]:
    room = task.buffers.computing
    assert room is not None
    place = uses.start // grids.tile[uses.copies.source]
    tile, one_use = _numbered(uses.copies.source, *place.T)
    source = uses.copies.source[one_use]
    dtype = _dtypes_to_make(uses, tile, grids.first_dtype[source], grids.rounds[source])
    wide_start, wide_stop = uses.start[one_use], uses.stop[one_use]
    np.minimum.at(wide_start, tile, uses.start)
    np.maximum.at(wide_stop, tile, uses.stop)
    widths = grids.output_width[source]
    widths[:, 0] = SIZE_BY_CODE[dtype]
    last_step = np.full(widths.shape, -1)
    np.maximum.at(last_step, (tile, uses.output), uses.copies.tag)
    elements = (-(-(wide_stop - wide_start)[:, None] // grids.output_per[source])).prod(axis=2)
    sizes = elements * widths + _ARRAY_OVERHEAD

    order = np.lexsort((tile, uses.copies.tag))
    uses, tile = uses.take(order), tile[order]
    first = np.flatnonzero(np.diff(tile, prepend=-1) | np.diff(uses.copies.tag, prepend=-1))
    tile, step = tile[first], uses.copies.tag[first]
    later = last_step[tile] > step[:, None]
    is_new, keeps = _keeping(tile, (sizes[tile] * later).sum(axis=1), room.kept)
    # What is kept must serve every later step. Otherwise only this step's share is computed.
    wide = (keeps | ~is_new)[:, None]
    start = np.where(wide, wide_start[tile], np.minimum.reduceat(uses.start, first))
    stop = np.where(wide, wide_stop[tile], np.maximum.reduceat(uses.stop, first))
    first, keep = np.append(first, len(order)), later & keeps[:, None]

    new = np.flatnonzero(is_new)
    needed = _InputBoxes.of(grids, source[tile[new]], start[new], stop[new])
    batch = np.full(len(tile), KEPT)
    batch[new], edges = needed.in_batches(grids, step[new], room.batch)
    for low, high in pairwise(edges):
        some, these = slice(new[low], new[high] if high < len(new) else None), new[low:high]
        inputs = np.zeros((len(tile[some]), grids.input_dtype.shape[1], 3), dtype=np.int64)
        places, copies, size = needed.of_boxes(low, high).gather(grids, batch[these])
        inputs[these - new[low]] = places
        yield Visits(
            uses,
            first[new[low] :],
            step[some],
            tile[some],
            start[some],
            stop[some],
            dtype[tile[some]],
            keep[some],
            batch[some],
            inputs,
            plan_fill(task, copies, unchecked, grids),
            size,
        )


def _dtypes_to_make(uses: Uses, tile: Ints, declared: Ints, rounds: Mask) -> Ints:
    """Return the dtype of each tile's first output, and note it in the copies that read that.

    A kernel that can round does so itself, if all those copies would round alike.
    """
    is_first = uses.output == 0
    tile, wanted = tile[is_first], uses.copies.dtype[is_first]
    dtype = declared.copy()
    dtype[tile] = wanted
    is_alike = np.bincount(tile, wanted != dtype[tile], len(dtype)) == 0
    is_narrow = (dtype[:, None] == [narrow.code for narrow in NARROW_FLOATS]).any(axis=1)
    dtype = np.where(rounds & is_alike & is_narrow, dtype, declared)
    uses.copies.stored[is_first] = dtype[tile]
    return dtype


def _keeping(tiles: Ints, sizes: Ints, room: int) -> tuple[Mask, Mask]:
    """Return which visits compute their tile, and which have room to keep `sizes` bytes of it."""
    held: dict[int, int] = {}
    is_new, keeps = [], []
    for tile, size in zip(tiles.tolist(), sizes.tolist(), strict=True):
        is_new.append(tile not in held)
        room += held.pop(tile, 0)
        keeps.append(0 < size <= room)
        if keeps[-1]:
            held[tile], room = size, room - size
    return np.array(is_new), np.array(keeps)


@dataclass(frozen=True, slots=True, eq=False)
class _InputBoxes:
    """What boxes of grids need of their inputs. There is a row for each input of each box.

    `low` and `high` are the corners in the input. `owner` is its number in `Grids.pieces`.
    """

    box: Ints
    place: Ints
    owner: Ints
    dtype: Ints
    low: Ints
    high: Ints
    size: Ints

    @staticmethod
    def of(grids: Grids, source: Ints, start: Ints, stop: Ints) -> "_InputBoxes":
        box, place = expand(grids.input_count[source])
        which = (source[box], place)
        per, dtype = grids.input_per[which], grids.input_dtype[which]
        low = np.where(per == WHOLE, 0, start[box] // np.maximum(per, 1))
        high = np.where(per == WHOLE, grids.input_shape[which], -(-stop[box] // np.maximum(per, 1)))
        size = -(-(high - low).prod(axis=1) * SIZE_BY_CODE[dtype] // _ALIGNMENT) * _ALIGNMENT
        owner = source[box] * grids.input_dtype.shape[1] + place
        return _InputBoxes(box, place, owner, dtype, low, high, size)

    def of_boxes(self, first: int, stop: int) -> "_InputBoxes":
        some = slice(*np.searchsorted(self.box, [first, stop]))
        taken = _InputBoxes(*(getattr(self, name)[some] for name in _InputBoxes.__slots__))
        return replace(taken, box=taken.box - first)

    def in_batches(self, grids: Grids, step: Ints, room: int) -> tuple[Ints, list[int]]:
        """Return each box's batch, and the edges of the runs of boxes that are planned together.

        A batch lies in one step, and ends with the box whose inputs pass `room` bytes.
        """
        firsts = np.flatnonzero(self.place == 0)
        copies = grids.pieces.candidates(self.owner, self.low.T, self.high.T)[1]
        before = (np.cumsum([self.size, copies], axis=1) - [self.size, copies])[:, firsts]
        in_step = before - before[:, np.searchsorted(step, step)]
        batch, opening = _numbered(step, in_step[0] // room, in_step[1] // _MOST_COPIES)
        run = (before[1, opening] + np.arange(len(opening)) * _COPIES_PER_BATCH) // _MOST_COPIES
        return batch, [*opening[np.diff(run, prepend=-1) > 0].tolist(), len(batch)]

    def gather(self, grids: Grids, batch: Ints) -> tuple[Ints, Copies, int]:
        """Return the inputs of each box, the copies that bring them, and the buffer's size."""
        # Boxes of one batch share an input that they need alike, such as a factor of an adapter.
        slot, one = _numbered(batch[self.box], self.owner, *self.low.T, *self.high.T)
        tag, size, dtype = batch[self.box[one]], self.size[one], self.dtype[one]
        at = np.cumsum(size) - size
        at -= at[np.searchsorted(tag, tag)]
        inputs = np.zeros((len(batch), grids.input_dtype.shape[1], 3), dtype=np.int64)
        inputs[self.box, self.place] = np.column_stack([at[slot], self.high - self.low])
        low, high, width = self.low[one].T, self.high[one].T, SIZE_BY_CODE[dtype]
        strides = np.stack([(high - low)[1] * width, width])
        origin = at - (low * strides).sum(axis=0)
        copies = grids.pieces.copies(self.owner[one], (low, high), (origin, strides), dtype, tag)
        return inputs, copies, int((at + size).max())


def _numbered(*columns: Ints) -> tuple[Ints, Ints]:
    """Number the distinct rows in sorted order. Return each row's number, and a row for each."""
    order = np.lexsort(columns[::-1])
    table = np.stack(columns)[:, order]
    differs = np.append(True, (table[:, 1:] != table[:, :-1]).any(axis=0))
    numbers = np.empty(len(order), dtype=np.int64)
    numbers[order] = np.cumsum(differs) - 1
    return numbers, order[differs]

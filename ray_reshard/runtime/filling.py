"""Filling buffers: fetching ranges, and assembling them with numpy."""

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable

import numpy as np
import xxhash

from ray_reshard.core import stopping
from ray_reshard.core.arrays import BITS, Array, Tile
from ray_reshard.core.dtypes import DTYPES, DType
from ray_reshard.core.errors import MispredictedError
from ray_reshard.core.sources import Reader, Rows
from ray_reshard.kernels.casts import all_finite, cast_into, copy_into
from ray_reshard.planner.bands import KEEP
from ray_reshard.planner.copies import Copy
from ray_reshard.planner.fills import CHECK, Fill
from ray_reshard.planner.reads import Reads, Traffic
from ray_reshard.planner.steps import Steps, needs_loops
from ray_reshard.planner.tasks import Task
from ray_reshard.runtime.computing import InputOverflowError, Results, Tiles
from ray_reshard.runtime.requests import Handles, Requests

_BITS = [BITS[dtype.size] for dtype in DTYPES]

# Source, start, stop, whether by rows, and copies.
_Read = tuple[int, int, int, bool, list[Copy]]


class Filler:
    """Fills the buffers of one task, and keeps what it finds on the way.

    `overflowed` and `not_finite` have the target's addresses at which there are bad values.
    """

    def __init__(
        self, task: Task, readers: Handles[Reader], lanes: Requests, *, check_finite: bool
    ) -> None:
        self.task, self.readers, self.lanes, self._check_finite = task, readers, lanes, check_finite
        self.has_loops = needs_loops(task)
        self.overflowed: dict[int, tuple[DType, str]] = {}
        self.not_finite: set[int] = set()
        self.results, self.traffic = Results(), Traffic()
        self.kept: dict[int, bytes] = {}

    def of_steps(self, steps: Steps) -> Callable[[int, memoryview], None]:
        """Return what fills a buffer with the blocks of a step."""
        return _Buffer(self, steps.fill, steps, check_finite=self._check_finite).fill

    def fold(self, fill: Fill) -> None:
        """Make the visits of reducers, which write to no buffer."""
        _Buffer(self, fill).fill(0, memoryview(b""))


class _Buffer:
    """Fills the target's buffer if it has `steps`, and else one with the inputs of tiles."""

    def __init__(
        self, filler: Filler, fill: Fill, steps: Steps | None = None, *, check_finite: bool = False
    ) -> None:
        self._filler, self._steps, self._check_finite = filler, steps, check_finite
        self._task, self._lanes, self._reads = filler.task, filler.lanes, _reads(fill.reads)
        self._scratch, self._tiles = filler.task.buffers.scratch, None
        if fill.visits:
            # A proxy, or this and its tiles would keep each other's memory until a collection.
            self._tiles = Tiles(fill.visits, filler.task, weakref.proxy(self), filler.results)
        filler.traffic += fill.traffic

    def inner(self, fill: Fill) -> Callable[[int, memoryview], None]:
        return _Buffer(self._filler, fill).fill

    def fill(self, step: int, into: memoryview) -> None:
        stopping.check()
        ranges = self._reads(step)
        if self._task.buffers.remote_source:
            lengths = [stop - start for _, start, stop, _, _ in ranges]
            self._lanes.each(self._fetch, [(into, read) for read in ranges], lengths)
        else:
            for read in ranges:
                self._fetch(into, read)
        if self._tiles:
            self._tiles.fill(step, into)

    def _fetch(self, into: memoryview, read: _Read) -> None:
        source, start, stop, by_rows, copies = read
        reader, first = self._filler.readers[source], copies[0]
        read_into, gather_into = reader.read_into, getattr(reader, "gather_into", None)
        if gather_into and (packed := _packed(copies, stop - start)):
            wanted, copies, length = packed
            gather_into(wanted, fetched := self._lanes.buffer(length))
            start = 0
        elif by_rows:
            span = (first.columns - 1) * first.read_column + first.width
            fetched = self._lanes.buffer(first.rows * span)
            for row in range(first.rows):
                read_into(first.read_at + row * first.read_row, fetched[row * span :][:span])
            start, copies = first.read_at, [first._replace(read_row=span)]
        elif _follow_each_other(copies) and not self._check_finite:
            read_into(start, into[first.write_at : first.write_at + stop - start])
            return
        else:
            read_into(start, fetched := self._lanes.buffer(stop - start))
        with self._lanes.assembling:
            self._assemble(copies, fetched, start, into)

    def _assemble(
        self, copies: list[Copy], fetched: memoryview, start: int, into: memoryview
    ) -> None:
        for copy in copies:
            at, strides = copy.read_at - start, (copy.read_row, copy.read_column)
            if copy.dtype == CHECK:
                self._check_prediction(copy.write_at, fetched[at : at + copy.width])
            elif copy.dtype == KEEP:
                self._filler.kept[copy.write_at] = bytes(fetched[at : at + copy.width])
            else:
                self.put(copy, np.ndarray(copy[:2], _BITS[copy.stored], fetched, at, strides), into)

    def put(self, copy: Copy, bits: Array, buffer: memoryview) -> None:
        strides, dtype = (copy.write_row, copy.write_column), DTYPES[copy.dtype]
        new = np.ndarray(bits.shape, _BITS[copy.dtype], buffer, copy.write_at, strides)
        if copy.stored == copy.dtype:
            copy_into(new, bits, self._scratch, much=self._filler.has_loops)
        elif not cast_into(Tile(new, dtype), Tile(bits, DTYPES[copy.stored]), self._scratch):
            if self._steps is None:
                raise InputOverflowError(copy.write_at)
            url = self._task.sources[copy.source].url
            self._filler.overflowed[self._address_in(copy)] = dtype, url
        self.check(copy, new)

    def check(self, copy: Copy, bits: Array) -> None:
        if self._check_finite and not all_finite(Tile(bits, DTYPES[copy.dtype]), self._scratch):
            self._filler.not_finite.add(self._address_in(copy))

    def _check_prediction(self, row: int, found: memoryview) -> None:
        source, offset, _, predicted = self._task.predictions[row].tolist()
        if xxhash.xxh3_64_intdigest(found) != predicted % (1 << 64):
            raise MispredictedError(
                f"The item at byte {offset:,} of {self._task.sources[source].url} is not laid "
                "out like the others of its tensor."
            )

    def _address_in(self, copy: Copy) -> int:
        """Return the target address of the last byte of a copy's first element."""
        steps, last = self._steps, copy.write_at + DTYPES[copy.dtype].size - 1
        assert steps is not None
        block = np.flatnonzero((steps.block_step == copy.tag) & (steps.block_at <= last))[-1]
        return int(steps.blocks.start[block] + last - steps.block_at[block])


def _packed(copies: list[Copy], most: int) -> tuple[list[Rows], list[Copy], int] | None:
    """Return the rows that copies need, the copies as they read those end to end, and the bytes.

    There is no point in that unless it makes fewer than `most`.
    """
    places: dict[Rows, int] = {}
    packed, total = [], 0
    for copy in copies:
        span = (copy.columns - 1) * copy.read_column + copy.width
        rows = Rows(copy.read_at, copy.rows, copy.read_row, span)
        if rows not in places:
            places[rows], total = total, total + copy.rows * span
        packed.append(copy._replace(read_at=places[rows], read_row=span))
    return (list(places), packed, total) if total < most else None


def _follow_each_other(copies: list[Copy]) -> bool:
    """Whether the copies of a read are one run of bytes, in the source and where they go."""
    read_at, write_at = copies[0].read_at, copies[0].write_at
    for copy in copies:
        if not (copy.read_at == read_at and copy.write_at == write_at and _is_verbatim(copy)):
            return False
        read_at, write_at = read_at + copy.rows * copy.width, write_at + copy.rows * copy.width
    return True


def _is_verbatim(copy: Copy) -> bool:
    """Whether the bytes lie in the target as in the source, and can be read straight there."""
    packed = copy.rows == 1 or copy.read_row == copy.write_row == copy.width
    return packed and copy.columns == 1 and copy.stored == copy.dtype


def _reads(reads: Reads | None) -> Callable[[int], list[_Read]]:
    """Return what lists the reads of a step."""
    if reads is None:
        return lambda step: []
    firsts, starts, stops = reads.first.tolist(), reads.start.tolist(), reads.stop.tolist()
    sources = reads.copies.source[reads.first[:-1]].tolist()
    steps = reads.copies.tag[reads.first[:-1]].tolist()
    ranges = list(zip(sources, starts, stops, reads.by_rows.tolist(), strict=True))

    def of_step(step: int) -> list[_Read]:
        first, stop = bisect_left(steps, step), bisect_right(steps, step)
        base = firsts[first]
        copies = list(map(Copy._make, reads.copies.table[:, base : firsts[stop]].T.tolist()))
        return [
            (*ranges[n], copies[firsts[n] - base : firsts[n + 1] - base])
            for n in range(first, stop)
        ]

    return of_step

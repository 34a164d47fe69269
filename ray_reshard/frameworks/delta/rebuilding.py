"""The source of a delta's tensors: a base in any layout, with a chain of changes applied to it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import BITS, Array, Shape, Tile, ints, row_major_strides
from ray_reshard.core.box import Box
from ray_reshard.core.computed import is_computed, sources_of
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import (
    BaseError,
    DamagedCheckpointError,
    MispredictedError,
    ReshardError,
)
from ray_reshard.core.rebuilt import BlockCache, Rebuilt, Record
from ray_reshard.core.sources import ZEROS, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import KIB, MIB
from ray_reshard.frameworks.delta import blocks
from ray_reshard.frameworks.delta.blocks import Kind

MOST_NESTING = 16
_PLANES, _HASH = int(Kind.PLANES), 5
_CAST_BETWEEN = {"float32", "bfloat16", "float16"}
_LONGEST_READ = 4 * MIB
# Rows that are this close are read with the bytes between them.
_LOCAL_GAP, _REMOTE_GAP = 64 * KIB, MIB


def fitted(old: Tensor, shape: Shape, dtype: DType) -> Tensor | None:
    """Return a tensor of the base as the step's is compared with it, or None if it cannot be.

    Rows may have been added or removed, as in a vocabulary. The result keeps its own dtype.
    """
    pieces = old.pieces
    if old.dtype != dtype and not {old.dtype.name, dtype.name} <= _CAST_BETWEEN:
        return None
    if is_computed(old).any() or (pieces.stored != old.dtype.code).any():
        return None
    if pieces.replica.any():  # Replicas may differ, so every reader must take the same one.
        old = replace(old, pieces=pieces.take(pieces.replica == 0))
    if old.shape == shape:
        return old
    if not (1 < old.ndim == len(shape) and old.shape[1:] == shape[1:]):
        return None
    return remap.pad(remap.narrow(old, 0, 0, min(old.shape[0], shape[0])), 0, shape[0])


@dataclass(frozen=True, slots=True, eq=False)
class BaseTensor:
    """A tensor with sources of its own, of which any range of elements can be read.

    A task needs a block of it at a time, in any order. To plan those copies as those of a target
    are planned would take longer than to make them.
    """

    tensor: Tensor
    sources: tuple[Source, ...]
    start: int | None
    """Its offset in its one source, if it lies there in row-major order."""

    @staticmethod
    def of(tensor: Tensor, sources: Sequence[Source]) -> "BaseTensor":
        numbers, pieces = sorted(sources_of([tensor])), tensor.pieces.copy()
        pieces.source[:] = np.where(
            pieces.source == ZEROS, ZEROS, np.searchsorted(numbers, pieces.source)
        )
        start = None
        if len(pieces) == len(numbers) == 1:
            usual = row_major_strides(tensor.shape, tensor.dtype.size)
            strides = zip(tensor.shape, pieces.strides[0].tolist(), usual, strict=True)
            if all(length == 1 or found == wanted for length, found, wanted in strides):
                start = int(pieces.offset[0])
        return BaseTensor(replace(tensor, pieces=pieces), (*(sources[n] for n in numbers),), start)

    def read(self, first: int, into: Array, cache: BlockCache) -> None:
        """Fill a row with the bits of the elements from `first` on."""
        if self.start is not None:
            cache.read(
                self.sources[0], self.start + first * into.itemsize, into.view(np.uint8).data
            )
            return
        reads: list[Callable[[], None]] = []
        for box in _boxes_of_range(self.tensor.shape, first, first + len(into)):
            out, into = into[: box.size].reshape(box.shape), into[box.size :]
            pieces = self.tensor.pieces.clipped(ints(box.start), ints(box.stop)).without_empty()
            starts, stops = (pieces.start - box.start).tolist(), (pieces.stop - box.start).tolist()
            places = zip(pieces.source.tolist(), pieces.offset.tolist(), strict=True)
            for (number, offset), start, stop, strides in zip(
                places, starts, stops, pieces.strides.tolist(), strict=True
            ):
                box_of_piece: Any = (*map(slice, start, stop), ...)
                part = out[box_of_piece]
                if number == ZEROS:
                    part[...] = 0
                else:
                    reads += _reads(self.sources[number], offset, strides, part, cache)
        cache.together(reads, any(source.remote for source in self.sources))


def _boxes_of_range(shape: Shape, first: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that make up a range of elements in row-major order."""
    strides = row_major_strides(shape)
    while first < stop:
        index = tuple(
            first // stride % length for stride, length in zip(strides, shape, strict=True)
        )
        axis = next(
            n for n, step in enumerate(strides) if first % step == 0 and first + step <= stop
        )
        count = min((stop - first) // strides[axis], shape[axis] - index[axis])
        yield Box(
            index, (*(at + 1 for at in index[:axis]), index[axis] + count, *shape[axis + 1 :])
        )
        first += count * strides[axis]


def _reads(
    source: Source, offset: int, strides: list[int], out: Array, cache: BlockCache
) -> Iterator[Callable[[], None]]:
    """Yield calls that fill `out`, none of which reads much that is not wanted."""
    reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    span = sum(reaches) + out.itemsize
    axis = max(range(out.ndim), key=lambda n: strides[n] * bool(reaches[n]), default=0)
    gap = strides[axis] - (span - reaches[axis]) if any(reaches) else 0
    if span <= _LONGEST_READ and gap <= (_REMOTE_GAP if source.remote else _LOCAL_GAP):
        yield partial(_copy, source, offset, span, strides, out, cache)
        return
    half = out.shape[axis] // 2
    low, high = np.split(out, [half], axis)
    yield from _reads(source, offset, strides, low, cache)
    yield from _reads(source, offset + half * strides[axis], strides, high, cache)


def _copy(
    source: Source, offset: int, span: int, strides: list[int], out: Array, cache: BlockCache
) -> None:
    cache.read(source, offset, data := np.empty(span, np.uint8).data)
    out[...] = np.ndarray(out.shape, out.dtype, data, 0, strides)


class Changes(NamedTuple):
    """What one delta stores of one tensor."""

    url: str
    base_url: str
    files: Sequence[Source]
    rows: Array
    """For each block: kind, file, offset, length, decoded length, hash, and the record's hash."""


class _BlockRecord(NamedTuple):
    kind: int
    plain: int
    record: Record


@dataclass(slots=True, eq=False)
class DeltaTensor(Rebuilt):
    """One tensor of a delta. `chain` begins with the changes to `base`, and ends with its own."""

    name: str
    url: str
    size: int
    version: str
    remote: bool
    block: int
    dtype: DType
    chain: tuple[Changes, ...]
    is_predicted: bool
    """Whether the places of the base's pieces were predicted, and so may be what is wrong."""
    base: BaseTensor | None = None
    beneath: Sequence[Source] = ()

    def upon(self, base: BaseTensor) -> "DeltaTensor":
        """Give a new tensor its base."""
        self.base, self.beneath = base, base.sources
        self.remote = self.remote or any(source.remote for source in base.sources)
        return self

    def after(self, earlier: "DeltaTensor") -> "DeltaTensor":
        """Put a new tensor at the end of a chain, so that all its links are applied in one pass."""
        self.base, self.beneath = earlier.base, earlier.beneath
        self.chain, self.remote = earlier.chain + self.chain, self.remote or earlier.remote
        return self

    def _plans(self, first: int, stop: int) -> list[tuple[bool, list[_BlockRecord]]]:
        """Return for each block whether it needs the base, and the records to apply in turn."""
        needs_base, records = (
            [True] * (stop - first),
            [list[_BlockRecord]() for _ in range(first, stop)],
        )
        for _, _, files, rows in self.chain:
            for n, (kind, file, offset, length, plain, _, _) in enumerate(
                rows[first:stop].tolist()
            ):
                if kind >= _PLANES:
                    needs_base[n], records[n] = False, []
                if length:
                    records[n].append(
                        _BlockRecord(kind, plain, Record(files[file], offset, length))
                    )
        return list(zip(needs_base, records, strict=True))

    def needs(self, first: int, stop: int) -> tuple[list[Record], int]:
        plans = self._plans(first, stop)
        starts = (n * self.block for n, (has_base, _) in enumerate(plans, first) if has_base)
        nbytes = sum(min(self.block, self.size - start) for start in starts)
        return [each.record for _, records in plans for each in records], nbytes

    def rebuild(self, first: int, into: memoryview, cache: BlockCache) -> None:
        elements, count = np.frombuffer(into, BITS[self.dtype.size]), self.block // self.dtype.size
        plans, done = self._plans(first, first + math.ceil(len(into) / self.block)), 0
        for needs_base, alike in groupby(plans, lambda plan: plan[0]):
            run = [records for _, records in alike]
            if needs_base:
                self._read_base(first + done, elements[done * count :][: len(run) * count], cache)
            for records in run:
                block, data = elements[done * count :][:count], cache.fetch([r[2] for r in records])
                steps = [(r.kind, r.plain, bytes_) for r, bytes_ in zip(records, data, strict=True)]
                expected = self.chain[-1].rows.item(first + done, _HASH)
                if not (blocks.decode(block, steps) and blocks.hash_of(block) == expected):
                    raise self._fault(first + done, block, needs_base, cache)
                done += 1

    def _read_base(self, first: int, into: Array, cache: BlockCache) -> None:
        assert self.base is not None
        stored, count = self.base.tensor.dtype, self.block // self.dtype.size
        if stored == self.dtype:
            self.base.read(first * count, into, cache)
            return
        for start in range(0, len(into), count):
            old = Tile.empty((1, min(count, len(into) - start)), stored)
            self.base.read(first * count + start, old.bits[0], cache)
            cast = blocks.as_dtype(old, self.dtype)
            into[start : start + count] = 0 if cast is None else cast[0]

    def _fault(
        self, number: int, block: Array, needs_base: bool, cache: BlockCache
    ) -> ReshardError:
        """Make a block again, link by link, and return the error for the first that is wrong."""
        rows = [changes.rows[number].tolist() for changes in self.chain]
        start = max((n for n, row in enumerate(rows) if row[0] >= _PLANES), default=0)
        if needs_base:
            self._read_base(number, block, cache)
        for place in range(start, len(rows)):
            changes, (kind, file, offset, length, plain, expected, stored) = (
                self.chain[place],
                rows[place],
            )
            record = Record(changes.files[file], offset, length)
            steps = [(kind, plain, data) for data in cache.fetch([record] if length else [])]
            is_intact = all(blocks.record_hash(data) == stored for _, _, data in steps)
            if not (is_intact and blocks.decode(block, steps)):
                break
            if blocks.hash_of(block) != expected:
                if kind >= _PLANES:
                    break
                return self._wrong_base(changes, number)
        return DamagedCheckpointError(
            f"The changes to tensor {self.name!r} at byte {offset:,} of {record.file.url} are "
            "damaged. Copy that delta again."
        )

    def _wrong_base(self, changes: Changes, number: int) -> ReshardError:
        if self.is_predicted:
            return MispredictedError(f"Tensor {self.name!r} of {changes.base_url} did not fit.")
        first, last = number * self.block, min((number + 1) * self.block, self.size) - 1
        return BaseError(
            f"{changes.base_url} is not the base that {changes.url} was written on: it differs for "
            f"tensor {self.name!r}, within bytes {first:,} to {last:,}. It has been replaced or "
            "damaged. Restore it, or name the right one with --base."
        )


def nesting_of(sources: Iterable[Source]) -> int:
    """Return how many rebuilt tensors lie within one another, where they could form no chain."""
    return max((1 + nesting_of(s.beneath) for s in sources if isinstance(s, Rebuilt)), default=0)

"""Tasks that encode tensors against a base, each into one object whose length it finds out."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import compress, groupby, pairwise
from typing import Protocol

import numpy as np
import xxhash

from ray_reshard.core.arrays import BITS, Array, Ints, Tile, expand, ints
from ray_reshard.core.dtypes import DTYPES, SIZE_BY_CODE
from ray_reshard.core.encoding import Encoder, Encoding
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.units import GIB, MIB
from ray_reshard.planner.buffers import LEAST_MEMORY, Buffers
from ray_reshard.planner.compressed import any_compressed, memory_for_chunks, stored_reads
from ray_reshard.planner.parts import SMALLEST_PART, Parts
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.segments import address, file_of, offset_of
from ray_reshard.planner.steps import Steps, in_steps, streams
from ray_reshard.planner.tasks import Pace, Planner, Task
from ray_reshard.runtime.decompression import DecodedChunks
from ray_reshard.runtime.filling import Filler
from ray_reshard.runtime.requests import Handles, Requests
from ray_reshard.runtime.task import Outcome, Workspace
from ray_reshard.storage import retries
from ray_reshard.storage.store import PartWriter, Store, Upload

# The bytes of tensors in one object. They depend on nothing but the tensors, as the files do.
_SHORTEST_OBJECT, _USUAL_OBJECT = 32 * MIB, 256 * MIB
_FEWEST_OBJECTS, _MOST_OBJECTS = 16, 4096
# The tensors are planned as if they lay in files of about this size.
_PLANNED_FILE = 1024 * GIB
_REMOTE_TASKS = 4
_REMOTE_STEP = 32 * MIB
# What an encoder allocates, in blocks.
_ENCODER_BLOCKS = 4

_NO_BASE = -1


class Output(Protocol):
    """Where the records of one object go."""

    def add(self, record: Sequence[bytes | Array]) -> None: ...

    def finish(self) -> list[str]:
        """Write what is left, and return a receipt for each part."""

    def close(self) -> None: ...


@dataclass(slots=True)
class IntoUpload:
    """Writes records to a file of the target, in parts of one size. Without one it drops them."""

    upload: Upload | None
    syncs: bool = False
    _waiting: bytearray = field(default_factory=bytearray)
    _receipts: list[str] = field(default_factory=list)
    _writer: PartWriter | None = None

    def add(self, record: Sequence[bytes | Array]) -> None:
        for piece in record if self.upload else ():
            data = memoryview(piece)  # type: ignore[arg-type]
            while len(self._waiting) + len(data) >= SMALLEST_PART:
                room = SMALLEST_PART - len(self._waiting)
                self._waiting += data[:room]
                data = data[room:]
                self._write()
            self._waiting += data

    def _write(self) -> None:
        assert self.upload is not None
        self._writer, part = self._writer or self.upload.open(), len(self._receipts)
        self._receipts.append(
            self._writer.write(part, part * SMALLEST_PART, memoryview(self._waiting))
        )
        self._waiting = bytearray()

    def finish(self) -> list[str]:
        if self._waiting:
            self._write()
        self.close()
        if self.upload and self.syncs:
            self.upload.sync()
        return self._receipts

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


@dataclass(slots=True)
class IntoStaging:
    """Keeps whole records in files of a run's own folder. The receipts are their names.

    A task may run twice at once, so each file gets a name of its own.
    """

    store: Store
    folder: str
    _waiting: bytearray = field(default_factory=bytearray)
    _names: list[str] = field(default_factory=list)

    def add(self, record: Sequence[bytes | Array]) -> None:
        for piece in record:
            self._waiting += memoryview(piece)  # type: ignore[arg-type]
        if len(self._waiting) >= SMALLEST_PART:
            self.finish()

    def finish(self) -> list[str]:
        if self._waiting:
            self._names.append(f"records-{os.urandom(8).hex()}")
            self.store.put(f"{self.folder}/{self._names[-1]}", bytes(self._waiting))
            self._waiting = bytearray()
        return self._names

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class Blocks:
    """Blocks in the order of their records. `new` and `old` are addresses in the planned files."""

    pair: Ints
    first: Ints
    count: Ints
    total: Ints
    """The elements of the whole tensor."""
    new: Ints
    new_dtype: Ints
    old: Ints
    old_dtype: Ints

    def take(self, which: slice) -> "Blocks":
        return Blocks(*(getattr(self, name)[which] for name in Blocks.__slots__))

    @property
    def nbytes(self) -> Ints:
        return self.count * SIZE_BY_CODE[self.new_dtype]

    def ranges(self) -> tuple[Parts, Ints]:
        """Return what must be read, and the place of the block that each range is for."""
        start = np.stack([self.new, self.old], axis=1).ravel()
        widths = SIZE_BY_CODE[np.stack([self.new_dtype, self.old_dtype], axis=1)]
        stop, rows = (
            start + (self.count[:, None] * widths).ravel(),
            np.flatnonzero(start != _NO_BASE),
        )
        return Parts(start[rows], stop[rows], rows, np.zeros((len(rows), 2))), rows // 2


@dataclass(frozen=True, slots=True)
class EncodedObject:
    """What one task returns."""

    number: int
    rows: Ints
    """For each block, the length of its record and then its notes."""
    receipts: list[str]
    outcome: Outcome
    """Its stretches are the records of each tensor."""
    retries: int


@dataclass(frozen=True, slots=True)
class EncodeJob:
    """Reads blocks of a step and of its base, and encodes them in their order."""

    number: int
    task: Task
    blocks: Blocks
    encoder: Encoder
    output: Callable[[], Output]
    check_finite: bool
    memory: int
    workspace: Workspace

    def __call__(self) -> EncodedObject:
        task, retried, rows, hashes = self.task, retries.count(), [], []
        with ExitStack() as stack:
            decoded = stack.enter_context(closing(DecodedChunks([task])))
            readers = stack.enter_context(closing(Handles(lambda n: decoded.open(task.sources[n]))))
            output = stack.enter_context(closing(self.output()))
            filler = Filler(
                task, readers, Requests(task.buffers, stack), check_finite=self.check_finite
            )
            for _, blocks in groupby(self._filled(filler, decoded), lambda block: block[0]):
                digest = xxhash.xxh3_64()
                for _, first, total, new, old in blocks:
                    record, notes = self.encoder(first, total, new, old)
                    output.add(record)
                    for piece in record:
                        digest.update(piece)  # type: ignore[arg-type]
                    rows.append((sum(map(len, record)), *notes))
                hashes.append(digest.intdigest())
            receipts = output.finish()
        table = ints(rows)
        lengths: Ints = np.add.reduceat(
            table[:, 0], np.flatnonzero(np.diff(self.blocks.pair, prepend=-1))
        )
        stops = address(self.number, 0) + lengths.cumsum()
        outcome = Outcome(
            np.stack([stops - lengths, stops])[:, lengths > 0],
            list(compress(hashes, lengths)),
            bytes_written=int(lengths.sum()),
            traffic=filler.traffic + decoded.traffic,
            overflowed=filler.overflowed,
            not_finite={at for at in filler.not_finite if file_of(at) % 2 == 0},
            errors=filler.results.errors,
        )
        return EncodedObject(self.number, table, receipts, outcome, retries.count() - retried)

    def _filled(
        self, filler: Filler, decoded: DecodedChunks
    ) -> Iterator[tuple[int, int, int, Tile, Tile | None]]:
        """Yield each block's pair, first element and tensor's size, and both of its rows."""
        steps, step_of = _steps(self.task, self.blocks)
        buffer, fill = self.workspace.buffer(steps.size), filler.of_steps(steps)
        places = dict(zip(steps.blocks.start.tolist(), steps.block_at.tolist(), strict=True))
        columns = (getattr(self.blocks, name).tolist() for name in Blocks.__slots__)

        def row_at(start: int, count: int, code: int) -> Tile:
            dtype = DTYPES[code]
            decoded.filled(file_of(start), offset_of(start) + count * dtype.size)
            return Tile(np.ndarray((1, count), BITS[dtype.size], buffer, places[start]), dtype)

        for step, blocks in groupby(
            zip(step_of.tolist(), *columns, strict=True), lambda row: row[0]
        ):
            fill(step, buffer)
            for _, pair, first, count, total, new, new_dtype, old, old_dtype in blocks:
                before = None if old == _NO_BASE else row_at(old, count, old_dtype)
                yield pair, first, total, row_at(new, count, new_dtype), before


def _steps(task: Task, blocks: Blocks) -> tuple[Steps, Ints]:
    """Between local files a step is about one block of each side, which then stays in the cache."""
    parts, block = blocks.ranges()
    sizes = np.bincount(block, parts.stop - parts.start).astype(np.int64)
    most = (
        min(task.buffers.step, max(int(sizes.max()), MIB)) if streams(task) else task.buffers.step
    )
    step_of, step, held = [], 0, 0
    for size in sizes.tolist():
        if held and held + size > most:
            step, held = step + 1, 0
        step_of.append(step)
        held += size
    return in_steps(task, parts, ints(step_of)[block]), ints(step_of)


class EncodingPlan:
    """The blocks of an encoding, divided into objects."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding, checkpoint = encoding, encoding.checkpoint
        images, ends, rows = list[FileImage](), [_PLANNED_FILE, 0], []
        for name, new, old in encoding.pairs:
            if max(ends) >= _PLANNED_FILE:  # Even files hold the step, and odd ones its base.
                images += [FileImage("step", []), FileImage("base", [])]
                ends = [0, 0]
            row = [new.size]
            for side, tensor in enumerate((new, old)):
                if tensor is None:
                    row += (_NO_BASE, 0)
                    continue
                # Every tensor is aligned, and so is each of its blocks.
                padding = bytes(-tensor.nbytes % 8)
                images[side - 2].segments.extend([Shard.whole(name, tensor), padding])
                row += (address(len(images) + side - 2, ends[side]), tensor.dtype.code)
                ends[side] += tensor.nbytes + len(padding)
            rows.append(row)
        self.planner = Planner(images, checkpoint.sources, checkpoint.predictions)
        self.blocks = _in_blocks(ints(rows).reshape(-1, 5), encoding.block)
        self.nbytes = int((sizes := self.blocks.nbytes).sum())
        goal = min(max(self.nbytes // _FEWEST_OBJECTS, _SHORTEST_OBJECT), _USUAL_OBJECT)
        group = (sizes.cumsum() - sizes) // max(goal, self.nbytes // _MOST_OBJECTS + 1)
        edges = [*np.flatnonzero(np.diff(group, prepend=-1)).tolist(), len(sizes)]
        self.objects = [self.blocks.take(slice(*edge)) for edge in pairwise(edges)]

    def pace(self, memory: int, cores: int) -> Pace:
        """`task_bytes` is the memory of one task, which holds at least a block of each side."""
        sources, block = self.planner.sources, self.encoding.block
        is_remote = any(source.remote for source in sources)
        tasks = max(_REMOTE_TASKS, cores) if is_remote and cores > 1 else cores
        own = _ENCODER_BLOCKS * block + SMALLEST_PART
        tasks = max(1, min(tasks, memory // (2 * own)))
        rest = max(memory - tasks * own, min(memory, max(block, LEAST_MEMORY)))
        decoded = memory_for_chunks(rest) if any_compressed(sources) else 0
        buffers = Buffers.within(
            rest - decoded,
            tasks,
            remote_source=is_remote,
            whole_parts=False,
            largest_part=0,
            demand=self.planner.demand,
        )
        tasks = max(1, min(tasks, (rest - decoded) // buffers.total))
        step = max(min(buffers.step, _REMOTE_STEP) if is_remote else buffers.step, 3 * block)
        buffers = replace(buffers, step=step, decoded=decoded // tasks)
        return Pace(buffers, buffers.total + own, tasks)

    def tasks(
        self, planner: Planner, buffers: Buffers, done: Collection[int] = ()
    ) -> Iterator[tuple[int, Task]]:
        """`planner` is the plan's own, once its reductions have been found."""
        unchecked = planner.unchecked()
        for number, blocks in enumerate(self.objects):
            if number not in done:
                yield number, planner.task(blocks.ranges()[0], buffers, unchecked)

    def traffic(self, buffers: Buffers) -> Traffic:
        """Count the reads, in place of making them."""
        traffic = Traffic()
        for number, task in self.tasks(self.planner, buffers):
            steps, _ = _steps(task, self.objects[number])
            traffic += steps.fill.all_traffic() + stored_reads(task)
        return traffic


def _in_blocks(tensors: Ints, block: int) -> Blocks:
    total, new, new_dtype, old, old_dtype = tensors.T
    each = block // SIZE_BY_CODE[new_dtype]
    pair, nth = expand(-(-total // each))
    first, new_dtype, old_dtype = nth * each[pair], new_dtype[pair], old_dtype[pair]
    return Blocks(
        pair,
        first,
        np.minimum(each[pair], total[pair] - first),
        total[pair],
        new[pair] + first * SIZE_BY_CODE[new_dtype],
        new_dtype,
        np.where(old[pair] == _NO_BASE, _NO_BASE, old[pair] + first * SIZE_BY_CODE[old_dtype]),
        old_dtype,
    )

"""Decoded chunks, kept from their first use to their last: in memory, or else in a file."""

import heapq
import os
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from ray_reshard.core.compressed import Compressed, Decoder, MemoryRoom, Patched
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.core.errors import StorageError
from ray_reshard.core.rebuilt import BlockCache, Rebuilt
from ray_reshard.core.sources import MemorySource, Reader, Source
from ray_reshard.core.units import MIB
from ray_reshard.planner.compressed import (
    any_chunks,
    chunks_behind,
    reaches,
    record_spans,
    request_size,
)
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.segments import file_of, offset_of
from ray_reshard.planner.tasks import Task

# A decoder's window and its buffers, beside one request.
_DECODER = 4 * MIB


class DecodedChunks:
    """Opens the sources of some tasks, which run one after the other and have like buffers."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        buffers = tasks[0].buffers
        self._request = request_size(buffers)
        self._room = buffers.decoded - buffers.lanes * (self._request + _DECODER)
        self._chunks: dict[Compressed, _Chunk] = {}
        # For each target file, a heap of where a chunk is last used. And each chunk's entries.
        self._last_uses: defaultdict[int, list[tuple[int, int, Compressed]]] = defaultdict(list)
        self._uses: Counter[Compressed] = Counter()
        self._lock, self._scratch = threading.Lock(), _Scratch()
        self._traffic, spans = Traffic(), dict[str, tuple[list[int], list[int]]]()
        for task in tasks:
            if any_chunks(task.sources):
                self._expect(task)
            for url, (starts, stops) in record_spans(task)[0].items():
                ranges = sorted(
                    {*zip(*spans.get(url, ((), ())), strict=True), *zip(starts, stops, strict=True)}
                )
                spans[url] = [start for start, _ in ranges], [stop for _, stop in ranges]
        for_blocks = buffers.decoded
        if self._chunks and any(isinstance(s, Rebuilt) for task in tasks for s in task.sources):
            for_blocks //= 2
            self._room -= for_blocks
        self._blocks = BlockCache(for_blocks, spans, self._chunks.get)  # type: ignore[arg-type]

    @property
    def traffic(self) -> Traffic:
        return self._traffic + Traffic(self._blocks.requests, self._blocks.nbytes)

    def _expect(self, task: Task) -> None:
        for source, reach in reaches(task).items():
            chunk = self._chunks.setdefault(source, _Chunk(self, source))
            chunk.reach = max(chunk.reach, reach)
        copies = task.copies
        last = copies.write_at + (copies.rows - 1) * copies.write_row
        last += (copies.columns - 1) * copies.write_column + SIZE_BY_CODE[copies.dtype]
        order = np.argsort(last)
        files, numbers = file_of(last[order]).tolist(), copies.source[order].tolist()
        stops = offset_of(last[order]).tolist()
        last_uses = dict(zip(zip(files, numbers, strict=True), stops, strict=True))
        behind = chunks_behind(task)
        for (file, number), stop in last_uses.items():
            for used in behind[number]:
                heapq.heappush(self._last_uses[file], (stop, id(used), used))
                self._uses[used] += 1

    def open(self, source: Source) -> Reader:
        if isinstance(source, Rebuilt):
            return self._blocks.reader(source)
        return self._chunks[source] if isinstance(source, Compressed) else source.open()

    def filled(self, file: int, stop: int) -> None:
        """Drop the chunks that are of no more use, once a target file is made up to an offset."""
        waiting = self._last_uses.get(file)
        while waiting and waiting[0][0] <= stop:
            source = heapq.heappop(waiting)[2]
            self._uses[source] -= 1
            if not self._uses[source]:
                chunk = self._chunks[source]
                if isinstance(chunk.place, memoryview):
                    self._room += chunk.reach
                elif chunk.place is not None:
                    self._scratch.free(chunk.place)
                chunk.place = None

    def decode(self, source: Compressed, reach: int) -> memoryview | int:
        """Return the bytes, or their offset in the scratch file."""
        place: memoryview | int
        with self._lock:
            if reach <= self._room:
                self._room -= reach
                place = np.empty(reach, dtype=np.uint8).data
            else:
                place = self._scratch.reserve(reach)
        if isinstance(source, Patched):
            room = (
                MemoryRoom(place)
                if isinstance(place, memoryview)
                else _InScratch(self._scratch, place)
            )
            traffic = Traffic(*source.make(room, self._request))
            with self._lock:
                self._traffic += traffic
            return place
        with closing(source.open(self._request)) as decoder:
            if isinstance(place, memoryview):
                decoder.read_into(0, place)
            else:
                self._scratch.fill(place, reach, decoder)
        if not isinstance(source.file, MemorySource):
            with self._lock:
                self._traffic += Traffic(decoder.stored.requests, decoder.stored.nbytes)
        return place

    def read_scratch(self, offset: int, buffer: memoryview) -> None:
        self._scratch.read_into(offset, buffer)

    def close(self) -> None:
        for chunk in self._chunks.values():
            chunk.place = None
        self._chunks.clear()
        self._scratch.close()


class _Chunk:
    def __init__(self, owner: DecodedChunks, source: Compressed) -> None:
        self._owner, self._source, self._lock = owner, source, threading.Lock()
        self.reach = 0
        self.place: memoryview | int | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            if self.place is None:
                self.place = self._owner.decode(self._source, self.reach)
            place = self.place
        if isinstance(place, memoryview):
            buffer[:] = place[offset : offset + len(buffer)]
        else:
            self._owner.read_scratch(place + offset, buffer)

    def close(self) -> None:
        pass


class _Scratch:
    """A temporary file with no name, so that not even a killed process leaves it behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._taken: dict[int, int] = {}

    def reserve(self, length: int) -> int:
        if self._file is None:
            with _explained():
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
        offset = 0
        for start, stop in sorted(self._taken.items()):
            if start - offset >= length:
                break
            offset = stop
        self._taken[offset] = offset + length
        return offset

    def free(self, offset: int) -> None:
        del self._taken[offset]

    def fill(self, offset: int, length: int, decoder: Decoder) -> None:
        buffer = np.empty(min(length, MIB), dtype=np.uint8).data
        for start in range(0, length, MIB):
            decoder.read_into(start, block := buffer[: length - start])
            self.write(offset + start, block)

    def write(self, offset: int, data: memoryview) -> None:
        assert self._file is not None
        with _explained():
            while len(data):
                count = os.pwrite(self._file.fileno(), data, offset)
                data, offset = data[count:], offset + count

    def read_into(self, offset: int, buffer: memoryview) -> None:
        assert self._file is not None
        with _explained():
            while len(buffer):
                count = os.preadv(self._file.fileno(), [buffer], offset)
                assert count, "read past what was decoded"
                buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclass(frozen=True, slots=True)
class _InScratch:
    """A chunk's place in the temporary file."""

    scratch: _Scratch
    start: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.scratch.read_into(self.start + offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self.scratch.write(self.start + offset, data)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            "A compressed chunk does not fit in --memory, and cannot be kept in a temporary file: "
            f"{error.strerror}. Raise --memory, or set TMPDIR to a folder with more room."
        ) from error

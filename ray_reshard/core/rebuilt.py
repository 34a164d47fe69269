"""Sources whose bytes are made from a base and from stored changes, one block at a time.

To every stage such a source is a file like any other, so a delta converts exactly as its step
does. A block is checked against its hash whenever it is made, which is why no part of one is ever
made alone.
"""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ray_reshard.core import stopping
from ray_reshard.core.sources import Reader, Source

R = TypeVar("R")

Spans = Mapping[str, tuple[list[int], list[int]]]
"""By a file's URL, the ascending starts and stops of the ranges that are fetched at once."""

_NONE: tuple[list[int], list[int]] = ([], [])
_FEWEST_BLOCKS = 4
_REQUESTS_AT_ONCE = 8


class Record(NamedTuple):
    """The stored changes to one block."""

    file: Source
    offset: int
    length: int


class Rebuilt(ABC):
    """The bytes of one tensor in row-major order, in blocks of `block` bytes. It is pickled."""

    __slots__ = ()

    url: str
    size: int
    version: str
    remote: bool
    block: int
    beneath: Sequence[Source]
    """What the base is read from."""

    @abstractmethod
    def needs(self, first: int, stop: int) -> tuple[list[Record], int]:
        """Return the records of a run of blocks, and how many bytes of the base they apply to."""

    @abstractmethod
    def rebuild(self, first: int, into: memoryview, cache: "BlockCache") -> None:
        """Fill a buffer with whole blocks, or raise if one is not as it was written."""

    def open(self) -> Reader:
        return BlockCache(0).reader(self)


@dataclass(slots=True)
class _Held:
    """Bytes that the first thread to need them makes, while others wait."""

    size: int
    data: memoryview | None = None
    served: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Recent:
    """Keeps what was used last, within so many bytes but for a few entries."""

    def __init__(self, room: int) -> None:
        self._room, self._lock = room, threading.Lock()
        self._held: OrderedDict[Hashable, _Held] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def part(
        self, key: Hashable, size: int, make: Callable[[memoryview], None], start: int, stop: int
    ) -> memoryview:
        """Return a range of an entry. One that has served all its bytes is not kept."""
        with self._lock:
            if (held := self._held.get(key)) is None:
                held = self._held[key] = _Held(size)
                self._room -= size
                while self._room < 0 and len(self._held) > _FEWEST_BLOCKS:
                    self._room += self._held.popitem(last=False)[1].size
            self._held.move_to_end(key)
            held.served += stop - start
            if held.served >= size:
                self._room += self._held.pop(key).size
        with held.lock:
            if held.data is None:
                make(data := np.empty(size, np.uint8).data)
                held.data = data
        return held.data[start:stop]


class BlockCache:
    """What one task holds of rebuilt sources: blocks that it has begun to use, and records.

    Records are small, so those that follow each other are fetched together, as `spans` say.
    Several threads may use it at once.
    """

    def __init__(
        self,
        room: int,
        spans: Spans | None = None,
        open_chunk: Callable[[Source], Reader | None] = lambda _: None,
    ) -> None:
        """`open_chunk` returns a reader for each source that the task decodes in another way."""
        self._blocks, self._windows = _Recent(room * 3 // 4), _Recent(room // 4)
        self._spans, self._open_chunk, self._lock = spans or {}, open_chunk, threading.Lock()
        self.requests = self.nbytes = 0

    def reader(self, source: Rebuilt) -> Reader:
        return _BlockReader(source, self)

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        """Fill a buffer from a source of any kind."""
        if isinstance(source, Rebuilt):
            self._read_blocks(source, offset, buffer)
        elif chunk := self._open_chunk(source):
            chunk.read_into(offset, buffer)
        else:
            with closing(source.open()) as reader:
                reader.read_into(offset, buffer)
            with self._lock:
                self.requests, self.nbytes = self.requests + 1, self.nbytes + len(buffer)

    def _read_blocks(self, source: Rebuilt, offset: int, buffer: memoryview) -> None:
        size, end = source.block, offset + len(buffer)
        while offset < end:
            stopping.check()
            number, start = divmod(offset, size)
            whole = (end if end == source.size else end // size * size) - offset
            if start == 0 and whole > 0:
                source.rebuild(number, buffer[:whole], self)
                count = whole
            else:
                length = min(size, source.size - number * size)
                count = min(length - start, end - offset)
                make = partial(source.rebuild, number, cache=self)
                key = (source, number)
                buffer[:count] = self._blocks.part(key, length, make, start, start + count)
            offset, buffer = offset + count, buffer[count:]

    def fetch(self, records: Sequence[Record]) -> list[memoryview]:
        """Return the bytes of records."""
        calls, is_slow = [], False
        for file, offset, length in records:
            start, stop, (starts, stops) = offset, offset + length, self._spans.get(file.url, _NONE)
            if (place := bisect_right(starts, offset) - 1) >= 0 and stop <= stops[place]:
                start, stop = starts[place], stops[place]
            key, make, at = (file.url, start, stop), partial(self.read, file, start), offset - start
            calls.append(partial(self._windows.part, key, stop - start, make, at, at + length))
            is_slow = is_slow or (file.remote and key not in self._windows)
        return self.together(calls, is_slow)

    @staticmethod
    def together(calls: Sequence[Callable[[], R]], are_remote: bool) -> list[R]:
        """Make calls: at once, where each is a round trip."""
        if not are_remote or len(calls) == 1:
            return [call() for call in calls]
        with stopping.Pool(_REQUESTS_AT_ONCE) as pool:
            return [future.result() for future in list(map(pool.submit, calls))]


@dataclass(frozen=True, slots=True)
class _BlockReader:
    source: Rebuilt
    cache: BlockCache

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.cache.read(self.source, offset, buffer)

    def close(self) -> None:
        pass

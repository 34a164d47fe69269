"""A source that is one compressed stream, and so can only be read from its start."""

import io
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.sources import Reader, Source
from ray_reshard.core.units import MIB


@dataclass(frozen=True, slots=True, eq=False)
class Compressed:
    """The `size` bytes that `codec` makes of `length` bytes at `offset` of a file."""

    file: Source
    offset: int
    length: int
    codec: str
    size: int
    tensor: str

    @property
    def url(self) -> str:
        return self.file.url

    @property
    def version(self) -> str:
        return f"{self.file.version} {self.offset} {self.length}"

    @property
    def remote(self) -> bool:
        return self.file.remote

    def open(self, request: int = MIB) -> "Decoder":
        return Decoder(self, request)


class Room(Protocol):
    """Where a task keeps the bytes of a chunk: in memory, or in a temporary file."""

    def read_into(self, offset: int, buffer: memoryview) -> None: ...

    def write(self, offset: int, data: memoryview) -> None: ...


@dataclass(frozen=True, slots=True)
class MemoryRoom:
    """A room in memory, which is a reader too."""

    data: memoryview

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]

    def write(self, offset: int, data: memoryview) -> None:
        self.data[offset : offset + len(data)] = data

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True, eq=False)
class Patched(Compressed, ABC):
    """A base with compressed changes applied. One checksum covers it, so it is only made whole."""

    @property
    @abstractmethod
    def stored(self) -> list[int]:
        """The lengths of the stored ranges that it is made from."""

    @abstractmethod
    def make(self, room: Room, request: int) -> tuple[int, int]:
        """Fill a room, or raise if the checksum differs. Return the requests and bytes read."""

    def open(self, request: int = MIB) -> Reader:  # type: ignore[override]
        self.make(room := MemoryRoom(memoryview(bytearray(self.size))), request)
        return room


class Decoder:
    """Reads the file `request` bytes at a time. A read that goes backwards starts again."""

    def __init__(self, source: Compressed, request: int) -> None:
        self._source, self._request = source, max(1, min(request, source.length))
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        import pyarrow

        self.stored = _Range(self._source)
        buffered = io.BufferedReader(self.stored, self._request)
        self._stream = pyarrow.CompressedInputStream(buffered, self._source.codec)
        self._position = 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            if offset < self._position:
                self.close()
                self._start()
            try:
                while self._position < offset:
                    self._fill(memoryview(bytearray(min(MIB, offset - self._position))))
                self._fill(buffer)
            except OSError as error:
                raise self._damaged(str(error)) from None

    def _fill(self, buffer: memoryview) -> None:
        size = self._source.size
        if self._stream.readinto(buffer) < len(buffer):
            raise self._damaged(f"it holds fewer than {size:,} bytes")
        self._position += len(buffer)
        if self._position == size and self._stream.read(1):
            raise self._damaged(f"it holds more than {size:,} bytes")

    def _damaged(self, cause: str) -> DamagedCheckpointError:
        source = self._source
        return DamagedCheckpointError(
            f"The compressed chunk of {source.tensor!r} at byte {source.offset:,} of {source.url} "
            f"is damaged: {cause}. Copy the file again, or convert an earlier checkpoint."
        )

    def close(self) -> None:
        self._stream.close()


class _Range(io.RawIOBase):
    """The stored bytes, with a count of what has been read."""

    def __init__(self, source: Compressed) -> None:
        self._source = source
        self.requests = self.nbytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        source = self._source
        wanted = memoryview(buffer)[: source.length - self.nbytes]
        if len(wanted):
            reader = source.file.open()
            try:
                reader.read_into(source.offset + self.nbytes, wanted)
            finally:
                reader.close()
            self.requests += 1
            self.nbytes += len(wanted)
        return len(wanted)

"""Where the bytes of pieces come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

ZEROS = -1
"""The source number of a piece that is all zeros."""

State = Mapping[str, Any]
"""A caller's arrays or tensors by name. It may be nested, and hold plain values too."""


class Reader(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer, or raise. Several threads may call this at once.

        One that also has `gather_into(rows, buffer)` is sent only the rows that are wanted.
        """

    def close(self) -> None: ...


class Rows(NamedTuple):
    """So many stretches of `length` bytes, each `stride` after the one before."""

    offset: int
    rows: int
    stride: int
    length: int


class Source(Protocol):
    """Bytes that can be read by range. Sources are pickled to workers."""

    @property
    def url(self) -> str:
        """What messages call it."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str:
        """A text that changes when the bytes do."""

    @property
    def remote(self) -> bool:
        """Whether a read is a round trip, so that reads should be few, large and concurrent."""

    def open(self) -> Reader: ...


@dataclass(frozen=True, slots=True, eq=False)
class MemorySource:
    """Bytes that the driver already holds."""

    url: str
    data: bytes | memoryview

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def version(self) -> str:
        import xxhash

        return xxhash.xxh3_64_hexdigest(self.data)

    @property
    def remote(self) -> bool:
        return False

    def open(self) -> "MemorySource":
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]

    def close(self) -> None:
        pass

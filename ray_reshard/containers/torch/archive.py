"""The zip archive of torch.save: finding the records of one, and laying out a new one."""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ray_reshard.containers.pickles.reader import load_bytes
from ray_reshard.core import limits
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.storage.store import StoredFile, refuse_pointer

T = TypeVar("T")

TYPED_STORAGES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
}
"""Newer dtypes have no storage class. A tensor names its dtype beside an untyped storage."""

FIRST_READ = 128 << 10
ALIGNMENT = 64
OVERFLOW = 0xFFFFFFFF
ZIP64_FIELD = 1

LOCAL, LOCAL_MARK = struct.Struct("<4s5H3I2H"), b"PK\x03\x04"
CENTRAL, CENTRAL_MARK = struct.Struct("<4s6H3I5H2I"), b"PK\x01\x02"
END, END_MARK = struct.Struct("<4s4H2IH"), b"PK\x05\x06"
END64, END64_MARK = struct.Struct("<4sQ2H2I4Q"), b"PK\x06\x06"
LOCATOR, LOCATOR_MARK = struct.Struct("<4sIQI"), b"PK\x06\x07"

_VERSION = 45
_SHORTEST_FILE = 100  # Of any format that torch.save has had.
_FIRST_DAY = 0x21  # 1 January 1980: equal input gives equal bytes.

_LONGEST_EXTRA = 28 + 4 + ALIGNMENT


def zip_segments(records: Iterable[tuple[str, bytes | T, int]]) -> list[bytes | T]:
    """Return a zip of records, each a name, a payload and its size.

    A payload that is not bytes yet gets a CRC of 0, as torch writes when told to skip them.
    """
    segments: list[bytes | T] = []
    directory: list[bytes] = []
    pending, position = b"", 0
    for name, payload, size in records:
        crc = zlib.crc32(payload) if isinstance(payload, bytes) else 0
        local, central = _headers(name.encode(), size, crc, position)
        directory.append(central)
        position += len(local) + size
        if isinstance(payload, bytes):
            pending += local + payload
        else:
            segments += (pending + local, payload)
            pending = b""
    listing = b"".join(directory)
    return [*segments, pending + listing + _end(len(directory), len(listing), position)]


def _headers(name: bytes, size: int, crc: int, position: int) -> tuple[bytes, bytes]:
    sizes = [size, size] if size >= OVERFLOW else []
    short = min(size, OVERFLOW)
    common = (_VERSION, 0, 0, 0, _FIRST_DAY, crc, short, short, len(name))
    extra = _zip64_field(sizes)
    padding = -(position + LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    local = LOCAL.pack(LOCAL_MARK, *common, len(extra)) + name + extra
    extra = _zip64_field([*sizes, position] if position >= OVERFLOW else sizes)
    central = CENTRAL.pack(
        CENTRAL_MARK, _VERSION, *common, len(extra), 0, 0, 0, 0, min(position, OVERFLOW)
    )
    return local, central + name + extra


def _zip64_field(values: list[int]) -> bytes:
    if not values:
        return b""
    return struct.pack(f"<HH{len(values)}Q", ZIP64_FIELD, 8 * len(values), *values)


def _end(count: int, size: int, offset: int) -> bytes:
    few = min(count, 0xFFFF)
    end = END.pack(END_MARK, 0, 0, few, few, min(size, OVERFLOW), min(offset, OVERFLOW), 0)
    if count < 0xFFFF and offset + size < OVERFLOW:
        return end
    wide = (END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, offset)
    return END64.pack(END64_MARK, *wide) + LOCATOR.pack(LOCATOR_MARK, 0, offset + size, 1) + end


@dataclass(frozen=True, slots=True)
class Record:
    """One file in the archive. `end` is where the next record, or the directory, starts."""

    header: int
    name_length: int
    size: int
    has_descriptor: bool
    end: int


class Records:
    """The named stretches of a torch.save file, in any format. Offsets count from `start`."""

    def __init__(self, file: StoredFile, start: int, size: int, label: str, head: bytes) -> None:
        self.file, self.start, self.size, self.label = file, start, size, label
        self.records: dict[str, Record] = {}
        self._head, self._tail, self._tail_start = head, b"", size

    def root(self) -> Any:
        """Return what was saved, with an inert Instance for each tensor and unknown object."""
        raise NotImplementedError

    def starts(self, names: Iterable[str]) -> dict[str, int]:
        """Return where the payloads of some records start."""
        raise NotImplementedError

    def read(self, offset: int, length: int) -> bytes:
        limits.require_at_most(length, limits.MAX_METADATA_BYTES, "bytes of metadata", self.label)
        if offset < 0 or offset + length > self.size:
            raise self.damaged("its directory points outside it")
        if offset + length <= len(self._head):
            return self._head[offset : offset + length]
        if self._tail and offset >= self._tail_start:
            return self._tail[offset - self._tail_start :][:length]
        return self.file.read(self.start + offset, length)

    def content(self, name: str) -> bytes:
        if name not in self.records:
            raise self.damaged(f"it has no record {name}")
        return self.read(self.starts([name])[name], self.records[name].size)

    def damaged(self, cause: str, *, short: bool = False) -> DamagedCheckpointError:
        unfinished = short and self.size == self.file.size
        return (IncompleteCheckpointError if unfinished else DamagedCheckpointError)(
            f"{self.label} is not a sound torch.save file: {cause}. "
            "Copy the file again, or use an earlier checkpoint."
        )


class Archive(Records):
    """The zip. A small one costs one request, and most others two."""

    def __init__(
        self,
        file: StoredFile,
        start: int = 0,
        size: int | None = None,
        *,
        label: str | None = None,
        head: bytes | None = None,
    ) -> None:
        reach, size = (FIRST_READ, file.size) if size is None else (4 << 10, size)
        head = file.read(start, min(reach, size)) if head is None else head
        super().__init__(file, start, size, label or file.url, head)
        self._require_zip()
        self._tail_start = max(0, self.size - reach)
        self._tail = self.read(self._tail_start, self.size - self._tail_start)
        try:
            self.records = self._read_directory()
        except struct.error:
            raise self.damaged("its directory is cut short") from None

    def root(self) -> Any:
        if "constants.pkl" in self.records:
            raise UnsupportedError(
                f"{self.label} is a TorchScript program. Load it with torch.jit.load, and save its "
                "state_dict() with torch.save."
            )
        if "byteorder" in self.records and self.content("byteorder") != b"little":
            raise UnsupportedError(
                f"{self.label} was not saved in little-endian byte order. Load it with torch.load "
                "on a little-endian machine, and save it again."
            )
        return load_bytes(self.content("data.pkl"), self.label)

    def starts(self, names: Iterable[str]) -> dict[str, int]:
        derived = {name: _aligned_start(self.records[name]) for name in names}
        starts = {name: start for name, start in derived.items() if start is not None}
        if unknown := [name for name in derived if name not in starts]:
            starts.update(zip(unknown, self.file.store.map(self._read_start, unknown), strict=True))
        return starts

    def _require_zip(self) -> None:
        refuse_pointer(self._head, self.label)
        if not self._head:
            raise self.damaged("it is empty", short=True)
        if not LOCAL_MARK.startswith(self._head[:4]):
            raise self.damaged("it does not start like one", short=self.size < _SHORTEST_FILE)

    def _read_start(self, name: str) -> int:
        record = self.records[name]
        mark, *_, name_length, extra_length = LOCAL.unpack(self.read(record.header, LOCAL.size))
        start: int = record.header + LOCAL.size + name_length + extra_length
        if mark != LOCAL_MARK or start + record.size > record.end:
            raise self.damaged(f"its record {name} is not where its directory says")
        return start

    def _find_directory(self) -> tuple[int, int]:
        at = self._tail.rfind(END_MARK)
        if at < 0 or at + END.size > len(self._tail):
            raise self.damaged("it lacks the end of a zip, so it is truncated", short=True)
        *_, size, offset, _ = END.unpack_from(self._tail, at)
        locator = at - LOCATOR.size
        if locator >= END64.size and self._tail.startswith(LOCATOR_MARK, locator):
            at = locator - END64.size
            *_, size, offset = END64.unpack_from(self._tail, at)
        if offset + size != self._tail_start + at:
            raise self.damaged(
                "its directory is not where its end says, so bytes are lost or added"
            )
        return offset, size

    def _read_directory(self) -> dict[str, Record]:
        offset, size = self._find_directory()
        directory, at, entries = self.read(offset, size), 0, []
        while at < size:
            mark, _, _, flags, method, _, _, _, packed, length, *sizes, _, _, _, header = (
                CENTRAL.unpack_from(directory, at)
            )
            if mark != CENTRAL_MARK:
                raise self.damaged("its directory is malformed")
            at += CENTRAL.size
            name, extra = directory[at : at + sizes[0]], directory[at + sizes[0] : at + sum(sizes)]
            at += sum(sizes)
            length, packed, header = _widened((length, packed, header), extra)
            if method != 0 or flags & 1:
                raise UnsupportedError(
                    f"{self.label} is a compressed or encrypted zip, which cannot be read by "
                    "range. Load it with torch.load, and save it again with torch.save."
                )
            if packed != length:
                raise self.damaged("a record has two sizes")
            entries.append((header, name, length, bool(flags & 8)))
        entries.sort()
        records = {}
        ends = [*(entry[0] for entry in entries), offset][1:]
        for (header, name, length, has_descriptor), end in zip(entries, ends, strict=True):
            inner_name = name.decode("utf-8", "replace").partition("/")[2]
            if inner_name in records or header + LOCAL.size + len(name) + length > end:
                raise self.damaged(f"its record {inner_name!r} overlaps or repeats another")
            records[inner_name] = Record(header, len(name), length, has_descriptor, end)
        return records


def _widened(fields: tuple[int, ...], extra: bytes) -> tuple[int, ...]:
    """Replace the fields that overflowed by their values in the zip64 extra field."""
    if OVERFLOW not in fields:
        return fields
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != ZIP64_FIELD:
        at += 4 + field[1]
    wide = list(struct.unpack_from(f"<{fields.count(OVERFLOW)}Q", extra, at + 4))
    return tuple(wide.pop(0) if value == OVERFLOW else value for value in fields)


def _aligned_start(record: Record) -> int | None:
    """Count back from the next record, which saves a request for each tensor.

    Only the local header has the padding's length. The answer is taken only if it is the one
    that torch's alignment gives as well; any other zip has its local headers read.
    """
    after_name = record.header + LOCAL.size + record.name_length
    for descriptor in (16, 24) if record.has_descriptor and record.size else (0,):
        start = record.end - descriptor - record.size
        if start % ALIGNMENT == 0 and 0 <= start - after_name < _LONGEST_EXTRA:
            return start
    return None

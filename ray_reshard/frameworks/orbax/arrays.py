"""From the chunks of a zarr array, in files or in an OCDBT database, to the pieces of a tensor.

tensorstore decodes the database's tree, from bytes that are handed to it. It opens no file, so
any store and its credentials will do, and no name in a checkpoint leads out of its folder.
"""

import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.compressed import Compressed
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.orbax import MANIFEST, metadata
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_ENTRY = struct.Struct("<QQ")
_NOT_STORED = (1 << 64) - 1
_CRC_BYTES = 4


@dataclass(frozen=True, slots=True)
class Value:
    """The bytes of one key: a range of a file."""

    file: Source
    offset: int
    length: int

    def part(self, offset: int, length: int) -> "Value":
        if not 0 <= offset <= offset + length <= self.length:
            raise IncompleteCheckpointError(
                f"{self.file.url} is shorter than its checkpoint says. Its save or copy was "
                "probably cut short. Copy the file again, or convert an earlier checkpoint."
            )
        return Value(self.file, self.offset + offset, length)

    def read(self) -> bytes:
        limits.require_at_most(self.length, limits.MAX_HEADER_BYTES, "bytes", self.file.url)
        buffer = bytearray(self.length)
        if buffer:
            with closing(self.file.open()) as reader:
                reader.read_into(self.offset, memoryview(buffer))
        return bytes(buffer)


def _whole(file: Source) -> Value:
    return Value(file, 0, file.size)


def plain_keys(folder: Folder, arrays: Iterable[str]) -> dict[str, Value]:
    def walk(name: str, depth: int = 0) -> Iterator[tuple[str, Value]]:
        inner = folder.subfolder(name)
        yield from ((f"{name}/{key}", _whole(file)) for key, file in inner.files.items())
        for key in inner.folders if depth < limits.MAX_DIMENSIONS else ():
            yield from walk(f"{name}/{key}", depth + 1)

    found = folder.store.map(lambda name: list(walk(name)), arrays)
    return {key: value for pairs in found for key, value in pairs}


class Database:
    """The newest version of an OCDBT database. `files` are those that it was found to use."""

    def __init__(self, folder: Folder) -> None:
        try:
            import tensorstore
        except ImportError:
            raise UnsupportedError(
                f"{folder.url} is an Orbax checkpoint in OCDBT, and reading that needs "
                "tensorstore. Install it with: pip install 'ray-reshard[orbax]'"
            ) from None
        self._tensorstore: Any = tensorstore
        self._folder = folder
        self._manifest = folder.file(MANIFEST, "the checkpoint's metadata")
        self.files: dict[str, StoredFile] = {MANIFEST: self._manifest}

    def keys(self) -> dict[str, Value]:
        versions = self._decode(_whole(self._manifest)).get("versions") or [{"root": {}}]
        root = versions[-1]["root"]
        level = [(b"", root["location"])] if "location" in root else []
        keys: dict[str, Value] = {}
        count = 0
        while level:
            values = self._locate([location for _, location in level])
            nodes = map(self._decode, values, (location for _, location in level))
            parents, level, stored = level, [], {}
            for (prefix, _), node, value in zip(parents, nodes, values, strict=True):
                count += len(node["entries"])
                limits.require_at_most(count, limits.MAX_TENSORS, "keys", self._manifest.url)
                for entry in node["entries"]:
                    key = (prefix + entry["key"]).decode(errors="replace")
                    if "location" in entry:
                        level.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                    elif "indirect_value" in entry:
                        stored[key] = entry["indirect_value"]
                    else:
                        keys[key] = _whole(MemorySource(value.file.url, entry["inline_value"]))
            keys.update(zip(stored, self._locate(list(stored.values())), strict=True))
        return keys

    def _locate(self, locations: list[str]) -> list[Value]:
        places = list(map(_parse, locations))
        names = list(dict.fromkeys(name for name, _, _ in places if name not in self.files))
        files = self._folder.store.map(lambda n: self._folder.file(n, self._manifest.url), names)
        self.files.update(zip(names, files, strict=True))
        return [_whole(self.files[name]).part(offset, length) for name, offset, length in places]

    def _decode(self, value: Value, location: str | None = None) -> Any:
        """Decode the manifest, or the node that came from a location."""
        memory = self._tensorstore.KvStore.open("memory://").result()
        name, node = MANIFEST, None
        if location is not None:
            name, node = _parse(location)[0], f"{location.rsplit(':', 2)[0]}:0:{value.length}"
        memory[name] = value.read()
        try:
            return self._tensorstore.ocdbt.dump(memory, node).result()
        except ValueError as error:
            cause = str(error).partition(" [")[0].rpartition(": ")[2]
            raise DamagedCheckpointError(
                f"{value.file.url} is damaged: {cause}. "
                "Copy the file again, or convert an earlier checkpoint."
            ) from None


def _parse(location: str) -> tuple[str, int, int]:
    """Return the file, offset and length of a location.

    A location is `kind:base path:relative path:offset:length`.
    """
    _, base, relative, offset, length = location.split(":")
    return unquote(base + relative), int(offset), int(length)


class Arrays:
    """The arrays of one tree. With `omits_zeros`, Orbax stored no chunk that is all zeros."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Folder,
        keys: Mapping[str, Value],
        omits_zeros: bool,
        *,
        in_files: bool = False,
    ) -> None:
        self._checkpoint, self._folder, self._keys = checkpoint, folder, keys
        self._omits_zeros, self._in_files = omits_zeros, in_files
        self._numbers: dict[int, int] = {}
        self.zero_filled: dict[str, None] = {}

    def number_of(self, file: Source) -> int:
        if id(file) not in self._numbers:
            self._numbers[id(file)] = self._checkpoint.add_source(file)
        return self._numbers[id(file)]

    def describe(self, name: str) -> tuple[str, bytes]:
        """Return the kind and the text of an array's metadata. Threads may call this."""
        for kind in (metadata.ZARR2, metadata.ZARR3):
            if value := self._keys.get(f"{name}/{kind}"):
                return kind, value.read()
        raise self._missing(name, "The metadata")

    def tensor(self, name: str, kind: str, text: bytes) -> Tensor:
        url = f"{self._folder.url}/{name}/{kind}"
        self.number_of(self._keys[f"{name}/{kind}"].file)
        array = metadata.parse(kind, text, url)
        limits.require_at_most(len(array.shape), limits.MAX_DIMENSIONS, "axes", url)
        if 0 in array.shape:
            return Tensor.zeros(array.shape, array.dtype)
        padded = map(operator.mul, _grid(array.shape, array.stored), array.stored)
        elements = math.prod(padded)
        limits.require_at_most(elements * array.dtype.size, limits.MAX_FILE_BYTES, "bytes", url)
        count = len(self._checkpoint.sources) + elements // math.prod(array.chunk)
        limits.require_at_most(count, limits.MAX_FILES, "chunks and files", self._folder.url)
        blocks = [
            (start, self._block(name, array, start, value))
            for start, value in self._chunks(name, array)
            if all(map(operator.lt, start, array.shape))
        ]
        # Chunks at the edge are stored at full size.
        return remap.crop(remap.assemble(array.shape, blocks), Box.of_shape(array.shape))

    def _chunks(self, name: str, array: metadata.ZarrArray) -> Iterator[tuple[Shape, Value | None]]:
        inner = list(_starts(array.stored, array.chunk))
        starts = list(_starts(array.shape, array.stored))
        keys = (array.key(tuple(map(operator.floordiv, s, array.stored))) for s in starts)
        values = [self._keys.get(f"{name}/{key}") for key in keys]
        if self._in_files and self._omits_zeros and array.fills_with_zeros and None in values:
            raise IncompleteCheckpointError(
                f"The chunk at {list(starts[values.index(None)])} of the array {name!r} is missing "
                f"from {self._folder.url}. This save has no files for chunks of zeros, so it may "
                "be zeros or lost. Copy the folder again. If it is whole, restore it with a "
                "current Orbax, and save it again."
            )
        each = self._folder.store.map if len(inner) > 1 else map
        contents = each(lambda value: _chunks_in(value, len(inner), array.indexed), values)
        for start, chunks in zip(starts, contents, strict=True):
            for within, chunk in zip(inner, chunks, strict=True):
                yield tuple(map(operator.add, start, within)), chunk

    def _block(
        self, name: str, array: metadata.ZarrArray, start: Shape, value: Value | None
    ) -> Tensor:
        if value is None:
            if not (self._omits_zeros and array.fills_with_zeros):
                raise self._missing(name, f"The chunk at {list(start)}")
            self.zero_filled[name] = None
            return Tensor.zeros(array.chunk, array.dtype)
        size = math.prod(array.chunk) * array.dtype.size
        number, offset = self.number_of(value.file), value.offset
        if array.codec is not None:
            source = Compressed(value.file, offset, value.length, array.codec, size, name)
            number, offset = self._checkpoint.add_source(source), 0
        elif value.length != size:
            error = IncompleteCheckpointError if value.length < size else DamagedCheckpointError
            raise error(
                f"A chunk of {name!r} in {value.file.url} has {value.length:,} bytes, but its "
                f"shape needs {size:,}. Copy the file again, or convert an earlier checkpoint."
            )
        return Tensor.stored(number, offset, array.chunk, array.dtype)

    def _missing(self, name: str, what: str) -> IncompleteCheckpointError:
        return IncompleteCheckpointError(
            f"{what} of the array {name!r} is missing from {self._folder.url}. The save or copy "
            "is incomplete: copy it again, or convert an earlier checkpoint."
        )


def _chunks_in(value: Value | None, count: int, indexed: bool) -> list[Value | None]:
    if value is None or not indexed:
        return [value] * count
    index_bytes = count * _ENTRY.size + _CRC_BYTES
    data = value.part(0, value.length - index_bytes)
    if count == 1:  # The usual case, which saves a request for each chunk.
        return [data if data.length else None]
    index = value.part(data.length, count * _ENTRY.size).read()
    return [
        None if offset == length == _NOT_STORED else data.part(offset, length)
        for offset, length in _ENTRY.iter_unpack(index)
    ]


def _grid(shape: Shape, chunk: Shape) -> Shape:
    return tuple(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def _starts(shape: Shape, chunk: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, itertools.repeat(0), shape, chunk))

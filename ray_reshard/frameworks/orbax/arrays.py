"""From the chunks of a zarr array to the pieces of a tensor."""

import itertools
import math
import operator
import struct
from collections.abc import Iterator, Mapping

from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.compressed import Compressed
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.orbax import zarr
from ray_reshard.frameworks.orbax.keys import Value
from ray_reshard.storage.folder import Folder

_ENTRY = struct.Struct("<QQ")
_NOT_STORED = (1 << 64) - 1
_CRC_BYTES = 4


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
        for kind in (zarr.ZARR2, zarr.ZARR3):
            if value := self._keys.get(f"{name}/{kind}"):
                return kind, value.read()
        raise self._missing(name, "The metadata")

    def tensor(self, name: str, kind: str, metadata: bytes) -> Tensor:
        url = f"{self._folder.url}/{name}/{kind}"
        self.number_of(self._keys[f"{name}/{kind}"].file)
        array = zarr.parse(kind, metadata, url)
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

    def _chunks(self, name: str, array: zarr.Array) -> Iterator[tuple[Shape, Value | None]]:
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

    def _block(self, name: str, array: zarr.Array, start: Shape, value: Value | None) -> Tensor:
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

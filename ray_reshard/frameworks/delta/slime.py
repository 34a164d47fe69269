"""slime's chains of deltas: a folder for each version, with one zstd frame for each changed tensor.

A frame and a checksum cover a whole tensor, so a task makes all of any tensor that it needs.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, cast

import numpy as np
import xxhash
import zstandard

from ray_reshard.containers.index import DeltaIndexError, weight_map
from ray_reshard.containers.options import Bases, ReadOptions
from ray_reshard.containers.safetensors import read_header
from ray_reshard.core import stopping
from ray_reshard.core.arrays import BITS, Array
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Chain, Checkpoint, Comparison
from ray_reshard.core.compressed import Compressed, Patched, Room
from ray_reshard.core.errors import BaseError, DamagedCheckpointError, UnsupportedError
from ray_reshard.core.rebuilt import BlockCache
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import MIB
from ray_reshard.frameworks.delta import SLIME_INDEX
from ray_reshard.frameworks.delta.reading import read_base
from ray_reshard.frameworks.delta.rebuilding import BaseTensor, fitted
from ray_reshard.storage.folder import Folder

_ENCODINGS, _CHECKSUMS = ("xor", "overwrite"), ("xxh3-128", "blake3", "adler32")
_STRETCH = MIB
_LARGEST_WINDOW = 32 * MIB


class _Version(NamedTuple):
    folder: Folder
    number: int
    base: int
    encoding: str
    checksum: str
    file_of: dict[str, str]


class _Frame(NamedTuple):
    """One version's changes to one tensor, and the checksum of the tensor after them."""

    stored: Compressed
    encoding: str
    algorithm: str
    checksum: str


def read(folder: Folder, stated: DeltaIndexError, options: ReadOptions) -> Checkpoint:
    if options.bases is None:
        raise stated
    bases, versions = options.bases(), [_version(folder, stated)]
    while isinstance(below := _before(versions[-1], bases), _Version):
        versions.append(below)
    base = read_base(below, versions[-1].folder.url, bases, optimizer=options.optimizer)
    base = replace(base, sources=[*base.sources], comparisons=[*base.comparisons])
    frames: dict[str, list[_Frame]] = {}
    for version in reversed(versions):
        for name, frame in _frames(version, base):
            frames.setdefault(name, []).append(frame)
    _require_known_base(versions[-1], below, base, frames)
    tensors = dict(base.tensors)
    for name, chain in frames.items():
        old = tensors[name]
        if (plain := fitted(old, old.shape, old.dtype)) is None:
            raise UnsupportedError(
                f"Tensor {name!r} of {base.url} is not stored as it is. Convert that base to hf."
            )
        last = chain[-1].stored
        source = _SlimeTensor(
            *(last.file, last.offset, last.length, "zstd", old.nbytes, name),
            *(BaseTensor.of(plain, base.sources), base.url, (*chain,)),
        )
        tensors[name] = replace(
            Tensor.stored(base.add_source(source), 0, old.shape, old.dtype), fusion=old.fusion
        )
    if frames and len(frames) < len(tensors):
        base.comparisons.append(_probe([tensors[name] for name in frames]))
    urls = (*(version.folder.url for version in versions[1:]), below, *base.bases)
    return replace(base, url=folder.url, tensors=tensors, chain=Chain("slime-delta", urls))


def _version(folder: Folder, stated: DeltaIndexError) -> _Version:
    metadata, url = stated.metadata, stated.url
    numbers = [str(metadata.get(key)) for key in ("version", "base_version")]
    if not all(re.fullmatch(r"[0-9]{1,18}", n) for n in numbers) or int(numbers[0]) <= int(
        numbers[1]
    ):
        raise UnsupportedError(
            f"{url} is the index of a delta, but its version and base_version are not two falling "
            "numbers, as slime's are. Have its own program rebuild the model."
        )
    known = {
        "delta_encoding": _ENCODINGS,
        "checksum_format": _CHECKSUMS,
        "compression_format": ("zstd",),
    }
    for key, choices in known.items():
        if metadata.get(key) not in choices:
            raise UnsupportedError(
                f"The {key} of {url} is {str(metadata.get(key))[:40]!r}, and not one of "
                f"{', '.join(choices)}. Have its own program rebuild the model."
            )
    return _Version(
        folder,
        int(numbers[0]),
        int(numbers[1]),
        metadata["delta_encoding"],
        metadata["checksum_format"],
        stated.file_of,
    )


def _url_of(number: int, beside: Folder) -> str:
    return f"{beside.url.rpartition('/')[0]}/weight_v{number:06}"


def _before(version: _Version, bases: Bases) -> _Version | str:
    """Return the version that one builds on, or else the URL of a whole checkpoint."""
    folder = bases.open(_url_of(version.base, version.folder))
    if (index := folder.files.get(SLIME_INDEX)) is not None:
        try:
            weight_map(index)
        except DeltaIndexError as stated:
            if (found := _version(folder, stated)).number == version.base:
                return found
            raise BaseError(
                f"{version.folder.url} builds on version {version.base}, but {folder.url} holds "
                f"version {found.number}. Restore the folders under their own names."
            ) from None
    if folder.names and (version.base or not bases.moved):
        return folder.url
    if (given := bases.moved or bases.given) is None:
        raise BaseError(
            f"{version.folder.url} is one of slime's deltas, and its base, {folder.url}, is not "
            "there. For version 0, name the run's --hf-checkpoint with --base."
        )
    return given


def _require_known_base(
    first: _Version, url: str, base: Checkpoint, frames: dict[str, list[_Frame]]
) -> None:
    """Tensors that no version changes have no checksum, so a gap in the chain could go unseen."""
    wanted = _url_of(first.base, first.folder)
    is_named_so = url.rpartition("/")[2] == wanted.rpartition("/")[2]
    if first.base and not is_named_so and len(frames) < len(base.tensors):
        raise BaseError(
            f"{first.folder.url} builds on {wanted}, which is missing, and nothing shows that "
            f"{url} is that version. Restore the missing version. If the base really is that "
            "version as a whole checkpoint, move or link it there."
        )


def _frames(version: _Version, base: Checkpoint) -> Iterator[tuple[str, _Frame]]:
    folder, index = version.folder, f"{version.folder.url}/{SLIME_INDEX}"
    files = {name: folder.file(name, index) for name in sorted(set(version.file_of.values()))}
    found = folder.store.map(lambda file: read_header(file, 0), files.values())
    headers = dict(zip(files, found, strict=True))
    base.sources.extend([*files.values(), *filter(None, [folder.files.get(SLIME_INDEX)])])
    listed = {(name, path) for path, header in headers.items() for name in header.tensors}
    for name, path in sorted(listed ^ version.file_of.items())[:1]:
        raise DamagedCheckpointError(
            f"{index} and {path} disagree on whether that file has {name!r}. Copy both again."
        )
    for name, path in version.file_of.items():
        stored, checksum = headers[path].tensors[name], headers[path].metadata.get(name)
        if (stored.ndim, stored.dtype.name) != (1, "uint8") or not stored.size or checksum is None:
            raise DamagedCheckpointError(
                f"{files[path].url} has no frame or no checksum for tensor {name!r}. Copy it again."
            )
        if name not in base.tensors or not base.tensors[name].size:
            raise BaseError(
                f"{folder.url} changes {name!r}, which {base.url} lacks. Name the Hugging Face "
                "checkpoint that the run started from with --base."
            )
        place = (files[path], int(stored.pieces.offset[0]), stored.size)
        frame = Compressed(*place, "zstd", base.tensors[name].nbytes, name)
        yield name, _Frame(frame, version.encoding, version.checksum, checksum)


def _probe(changed: list[Tensor]) -> Comparison:
    """Have a small changed tensor made in any case, so that another model is not taken as base."""
    tensor = min(changed, key=lambda each: (each.ndim < 2, each.nbytes))
    copy = replace(tensor, pieces=tensor.pieces.copy())
    return Comparison(copy, copy, "", boxes=(Box((0,) * copy.ndim, (1,) * copy.ndim),))


@dataclass(frozen=True, slots=True, eq=False)
class _SlimeTensor(Patched):
    """A tensor of the base with frames applied, one pass for each, in whatever room it is given."""

    base: BaseTensor
    base_url: str
    frames: tuple[_Frame, ...]

    @property
    def remote(self) -> bool:
        return self.file.remote or any(source.remote for source in self.base.sources)

    @property
    def stored(self) -> list[int]:
        return [self.size, *(frame.stored.length for frame in self.frames)]

    def make(self, room: Room, request: int) -> tuple[int, int]:
        cache = BlockCache(0)
        self._read_base(room, cache)
        for frame in self.frames:
            self._apply(frame, room, request, cache)
        if not self._has_checksum(self.frames[-1], room):
            self._read_base(room, cache)
            for frame in self.frames:
                self._apply(frame, room, request, cache)
                if not self._has_checksum(frame, room):
                    break
            raise BaseError(
                f"Tensor {self.tensor!r} fails its checksum in {frame.stored.url}. Either that "
                f"file is damaged, or a version is missing, or {self.base_url} is not the base of "
                "the chain. Name the checkpoint that the run started from with --base."
            )
        return cache.requests, cache.nbytes

    def _stretches(self, length: int = _STRETCH) -> Iterator[tuple[int, Array]]:
        buffer = np.empty(min(length, self.size), np.uint8)
        for start in range(0, self.size, length):
            stopping.check()
            yield start, buffer[: self.size - start]

    def _read_base(self, room: Room, cache: BlockCache) -> None:
        width = self.base.tensor.dtype.size
        for start, data in self._stretches(8 * _STRETCH if self.remote else _STRETCH):
            self.base.read(start // width, data.view(BITS[width]), cache)
            room.write(start, data.data)

    def _apply(self, frame: _Frame, room: Room, request: int, cache: BlockCache) -> None:
        with _Stream(frame.stored, request, cache) as stream:
            if frame.encoding == "xor":
                for start, data in self._stretches():
                    room.read_into(start, data.data)
                    data ^= stream.take(len(data))
                    room.write(start, data.data)
                stream.require_end()
                return
            (count,) = stream.take(4).view("<u4").tolist()
            if count > self.size:
                raise stream.damaged(f"it changes {count:,} bytes of {self.size:,}")
            # The new bytes follow all the positions, so a second reader keeps pace there.
            with _Stream(frame.stored, request, cache) as values:
                for done in range(0, 4 + 4 * count, _STRETCH):
                    values.take(min(_STRETCH, 4 + 4 * count - done))
                last = -1
                for done in range(0, count, _STRETCH // 4):
                    places = (
                        stream.take(4 * min(_STRETCH // 4, count - done))
                        .view("<u4")
                        .astype(np.int64)
                    )
                    if (np.diff(places, prepend=last) <= 0).any() or places[-1] >= self.size:
                        raise stream.damaged("its positions do not rise, or lie outside the tensor")
                    _overwrite(room, places, values.take(len(places)))
                    last = places[-1]
                values.require_end()

    def _has_checksum(self, frame: _Frame, room: Room) -> bool:
        digest = _hasher(frame.algorithm)
        for start, data in self._stretches():
            room.read_into(start, data.data)
            digest.update(data.data)
        return bool(digest.hexdigest() == frame.checksum.lower())


def _overwrite(room: Room, places: Array, values: Array) -> None:
    edges = np.flatnonzero(np.diff(places // _STRETCH)) + 1
    for some, new in zip(np.split(places, edges), np.split(values, edges), strict=True):
        start = int(some[0])
        room.read_into(start, (data := np.empty(some[-1] + 1 - start, np.uint8)).data)
        data[some - start] = new
        room.write(start, data.data)


class _Stream:
    """The decoded bytes of a frame. No more of them are ever made than are asked for."""

    def __init__(self, frame: Compressed, request: int, cache: BlockCache) -> None:
        self._frame, self._cache, self._position = frame, cache, 0
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._reader = decompressor.stream_reader(cast(IO[bytes], self), request, closefd=False)

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_: object) -> None:
        del self._reader  # It refers back to this, and has large buffers.

    def read(self, size: int) -> bytearray:
        """Return the next stored bytes, for the decompressor."""
        frame = self._frame
        data = bytearray(min(size, frame.length - self._position))
        if data:
            self._cache.read(frame.file, frame.offset + self._position, memoryview(data))
        self._position += len(data)
        return data

    def take(self, count: int) -> Array:
        data = np.empty(count, np.uint8)
        if self._fill(data) < count:
            raise self.damaged("it is shorter than the tensor")
        return data

    def require_end(self) -> None:
        if self._fill(np.empty(1, np.uint8)):
            raise self.damaged("it is longer than the tensor")

    def _fill(self, data: Array) -> int:
        filled = 0
        try:
            while filled < len(data) and (count := self._reader.readinto(data[filled:])):
                filled += count
        except zstandard.ZstdError as error:
            raise self.damaged(str(error)) from None
        return filled

    def damaged(self, cause: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"The frame of tensor {self._frame.tensor!r} in {self._frame.url} cannot be applied: "
            f"{cause}. Copy the file again, and check that --base names the same model."
        )


class _Adler32:
    def __init__(self) -> None:
        self._value = zlib.adler32(b"")

    def update(self, data: memoryview) -> None:
        self._value = zlib.adler32(data, self._value)

    def hexdigest(self) -> str:
        return self._value.to_bytes(4).hex()


def _hasher(algorithm: str) -> Any:
    if algorithm == "blake3":
        from blake3 import blake3

        return blake3()
    return _Adler32() if algorithm == "adler32" else xxhash.xxh3_128()

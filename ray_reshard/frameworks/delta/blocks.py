"""Encoding one block of a tensor against its base, and decoding it again."""

import threading
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np
import xxhash
import zstandard

from ray_reshard.core.arrays import Array, Tile
from ray_reshard.core.dtypes import DType
from ray_reshard.core.units import MIB
from ray_reshard.kernels import deltas

BLOCK = 2 * MIB
LARGEST_BLOCK = 16 * MIB


class Kind(IntEnum):
    """How a block is stored. The last two need no base."""

    SAME = 0
    CHANGES = 1
    DIFFERENCES = 2
    PLANES = 3
    RAW = 4


# Matches in these sections are chance, and cost both bytes and time. zstd looks for few with this.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=1
)
_SAMPLES = 1024
# Above this share of changed elements, their positions cost more time than they save bytes.
_MOST_CHANGED = 1 / 4
# Each link of a chain must be read for differences, and only the last for whole values. So
# differences are used only if they take less than this share of an element's bits.
_MOST_BITS = 0.6

_of_thread = threading.local()


def hash_of(data: bytes | memoryview | Array) -> int:
    """Return XXH3 as a signed number of 64 bits."""
    return int.from_bytes(xxhash.xxh3_64_digest(data), signed=True)  # type: ignore[arg-type]


def record_hash(data: bytes | memoryview | Array) -> int:
    return hash_of(data) % (1 << 32)


def as_dtype(old: Tile, dtype: DType) -> Array | None:
    """Return the bits of a block of the base in the step's dtype, or None if they do not fit."""
    if old.dtype == dtype:
        return old.bits
    from ray_reshard.kernels.casts import cast_into

    return cast.bits if cast_into(cast := Tile.empty(old.shape, dtype), old) else None


def encode(
    first: int, count: int, new: Tile, old: Tile | None
) -> tuple[Sequence[bytes | Array], Sequence[int]]:
    """Return a block's record. Its notes are the kind, the decoded length and the two hashes."""
    elements, before = new.bits[0], old and as_dtype(old, new.dtype)
    kind, sections = _sections(elements, None if before is None else before[0])
    plain = sum(map(len, sections))
    record: bytes | Array = _compressed(sections, plain) if plain else b""
    if len(record) >= elements.nbytes:
        kind, record, plain = Kind.RAW, elements.view(np.uint8), elements.nbytes
    return [record], (kind, plain, hash_of(elements), record_hash(record))


def _sections(new: Array, old: Array | None) -> tuple[Kind, Sequence[Array]]:
    """A sample decides between the kinds. Any choice is exact, and only its size differs."""
    if old is None:
        return Kind.PLANES, list(deltas.to_planes(new))
    stride = len(new) // _SAMPLES | 1
    sample = new[::stride] - old[::stride]
    if np.count_nonzero(sample) <= _MOST_CHANGED * len(sample):
        if not len(places := deltas.changed_places(new, old)):
            return Kind.SAME, []
        return Kind.CHANGES, deltas.list_changes(new, old, places)
    _, lengths = np.frexp(np.minimum(sample, -sample).astype(np.float64))
    if lengths.mean() + 2 < _MOST_BITS * 8 * new.itemsize:
        return Kind.DIFFERENCES, list(deltas.to_planes(new, old))
    return Kind.PLANES, list(deltas.to_planes(new))


def _compressed(sections: Iterable[Array], size: int) -> bytes:
    """Return one frame, in which each section has blocks, and so Huffman codes, of its own."""
    if not hasattr(_of_thread, "compressor"):
        _of_thread.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    stream, output = _of_thread.compressor.compressobj(size), list[bytes]()
    *others, last = filter(len, sections)
    for section in others:
        output += (stream.compress(section), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*output, stream.compress(last), stream.flush()])


def decode(elements: Array, records: Sequence[tuple[int, int, memoryview]]) -> bool:
    """Apply records, each with its kind and decoded length, and return whether all were sound.

    Lists of changes that follow each other are decoded and applied in one call each, since a
    chain has many, and each is short.
    """
    waiting, size = list[memoryview](), 0
    for kind, plain, data in records:
        if waiting and (kind != Kind.CHANGES or size + plain > elements.nbytes):
            if not _apply_lists(elements, waiting, size):
                return False
            waiting, size = [], 0
        if kind == Kind.CHANGES:
            waiting.append(data)
            size += plain
        elif kind == Kind.RAW:
            elements.view(np.uint8)[:] = data
        elif (planes := _decompressed(data, plain)) is None:
            return False
        else:
            planes = planes.reshape(elements.itemsize, -1)
            deltas.from_planes(elements, planes, adds=kind == Kind.DIFFERENCES)
    return not waiting or _apply_lists(elements, waiting, size)


def _apply_lists(elements: Array, frames: list[memoryview], size: int) -> bool:
    lists = _decompressed(b"".join(frames), size)
    return lists is not None and deltas.apply_changes(elements, lists, len(frames))


def _decompressed(frames: bytes | memoryview, size: int) -> Array | None:
    """Return so many bytes, whatever the frames claim to hold, or None if they have fewer."""
    if not hasattr(_of_thread, "decompressor"):
        _of_thread.decompressor = zstandard.ZstdDecompressor(max_window_size=LARGEST_BLOCK)
    plain, filled = np.empty(size, np.uint8), 0
    stream = _of_thread.decompressor.stream_reader(frames, len(frames), read_across_frames=True)
    try:
        while filled < size and (count := stream.readinto(plain[filled:])):
            filled += count
    except zstandard.ZstdError:
        return None
    return plain if filled == size else None

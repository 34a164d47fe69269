"""The header of a safetensors file: read with distrust, and written before any data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import msgspec

from ray_reshard.core import limits
from ray_reshard.core.dtypes import BY_SAFETENSORS
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.store import StoredFile, refuse_pointer

_FIRST_READ = 64 << 10
_METADATA = "__metadata__"

_Length = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_FILE_BYTES)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Length, ...]
    data_offsets: tuple[_Length, _Length]


_decode_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


@dataclass(frozen=True, slots=True)
class Header:
    """The header of a file. Its `tensors` are in the order of their bytes."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_header(file: StoredFile, source: int) -> Header:
    """Return the file's tensors, as pieces of source number `source`."""
    return parse_header(fetch_header(file), file, source)


def fetch_header(file: StoredFile) -> bytes:
    head = file.read(0, _FIRST_READ)
    refuse_pointer(head, file.url)
    length = int.from_bytes(head[:8], "little")
    if len(head) <= 8:
        raise _truncated(file, f"it has only {file.size} bytes")
    if length > limits.MAX_HEADER_BYTES:
        limit = f"{limits.MAX_HEADER_BYTES:,}"
        raise _damaged(file, f"its header claims {length:,} bytes, and the limit is {limit}")
    if 8 + length > file.size:
        raise _truncated(file, f"it ends inside its header of {length:,} bytes")
    return head[8 : 8 + length] + file.read(len(head), 8 + length - len(head))


def parse_header(text: bytes, file: StoredFile, source: int) -> Header:
    name = None
    try:
        raw = _decode_entries(text)
        metadata = msgspec.json.decode(raw.pop(_METADATA, b"null"), type=dict[str, str] | None)
        entries = []
        for name, entry_text in raw.items():
            entries.append((name, _decode_entry(entry_text)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        about = "its header" if name is None else f"the header entry of tensor {name!r}"
        raise _damaged(file, f"{about} is malformed ({error})") from None
    entries.sort(key=lambda item: item[1].data_offsets)
    base, position, previous = 8 + len(text), 0, "the header"
    tensors = {}
    for name, entry in entries:
        dtype = BY_SAFETENSORS.get(entry.dtype)
        if dtype is None:
            raise UnsupportedError(
                f"Tensor {name!r} in {file.url} has dtype {entry.dtype!r}. Only dtypes of a whole "
                f"number of bytes can be cut: {', '.join(BY_SAFETENSORS)}."
            )
        if len(entry.shape) > limits.MAX_DIMENSIONS:
            where = f"Tensor {name!r} in {file.url}"
            limits.require_at_most(len(entry.shape), limits.MAX_DIMENSIONS, "dimensions", where)
        (start, stop), size = entry.data_offsets, math.prod(entry.shape) * dtype.size
        if stop - start != size:
            raise _damaged(
                file,
                f"tensor {name!r} is {dtype} {list(entry.shape)}, which takes {size:,} bytes, "
                f"but its offsets span {stop - start:,}",
            )
        if base + stop > file.size:
            raise _truncated(
                file,
                f"tensor {name!r} ends at byte "
                f"{base + stop:,}, and the file has only {file.size:,}",
            )
        if start != position:
            fault = "overlap" if start < position else "leave a gap after"
            raise _damaged(file, f"the offsets of tensor {name!r} {fault} {previous}")
        tensors[name] = Tensor.stored(source, base + start, entry.shape, dtype)
        position, previous = stop, f"tensor {name!r}"
    if base + position != file.size:
        raise _damaged(file, f"{file.size - base - position:,} stray bytes follow {previous}")
    return Header(tensors, metadata or {})


def _damaged(file: StoredFile, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{file.url} is not a sound safetensors file: {cause}. "
        "Copy the file again, or use an earlier checkpoint."
    )


def _truncated(file: StoredFile, cause: str) -> IncompleteCheckpointError:
    return IncompleteCheckpointError(
        f"{file.url} is truncated, or its header is wrong: {cause}. "
        "Copy the file again, or use an earlier checkpoint."
    )


def file_image(
    name: str,
    shards: Sequence[Shard],
    metadata: Mapping[str, str] | None = None,
    *,
    marker: bool = False,
) -> FileImage:
    """Return a file of shards that are in the order of `Arrangement.shards_by_rank`."""
    entries: dict[str, object] = {_METADATA: {"format": "pt"} if metadata is None else metadata}
    position = 0
    for shard in shards:
        dtype, selection = shard.tensor.dtype, shard.selection
        stop = position + selection.size * dtype.size
        entries[shard.name] = _HeaderEntry(dtype.safetensors, selection.shape, (position, stop))
        position = stop
    if len(entries) != len(shards) + 1:
        raise UnsupportedError(
            f"Two tensors of {name} would have one name, or one is called {_METADATA!r}. Rename it."
        )
    text = msgspec.json.encode(entries)
    limits.require_at_most(len(text), limits.MAX_HEADER_BYTES, "bytes of header", name)
    return FileImage(name, [_framed(text), *shards], marker)


@lru_cache(maxsize=1)  # Neighbouring ranks mostly have one header, which is then held once.
def _framed(text: bytes) -> bytes:
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text

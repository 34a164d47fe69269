"""The two files that describe a delta and its base, as in docs/stored-formats.md."""

import math
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
import zstandard

from ray_reshard.core import limits
from ray_reshard.core.arrays import Array, ints
from ray_reshard.core.documents import parse_json
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import (
    BaseError,
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.tensor import Fusion
from ray_reshard.frameworks.delta import HEAD, INDEX
from ray_reshard.frameworks.delta.blocks import LARGEST_BLOCK, Kind
from ray_reshard.kernels.deltas import most_bytes_of_changes
from ray_reshard.sharding.spec import Count
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

FORMAT = "ray-reshard-delta"
VERSION = 1
ROW = np.dtype(
    [("kind", "u1"), ("length", "<u4"), ("plain", "<u4"), ("hash", "<i8"), ("record_hash", "<u4")]
)
"""What the index stores for each block."""

_MOST_BYTES, _ALWAYS_ALLOWED, _BEST_RATIO = 1 << 30, 64 << 20, 64
_SMALLEST_BLOCK = 64
# The hosts of these are the reader's own choice. Any other URL could get a delta's author its keys.
_FOLLOWED = re.compile(r"(s3|gc?s|az|abfss?)://[^/@]+(/.*)?|hf://.+|nodes:///.+", re.DOTALL)

_Number = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_FILE_BYTES)]
_Shape = Annotated[tuple[_Number, ...], msgspec.Meta(max_length=limits.MAX_DIMENSIONS)]


class _Stored(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    pass


class _Version(_Stored, kw_only=True):
    format: str
    version: int


class BaseRecord(_Stored, kw_only=True):
    """Where the base lies, and how it is looked at."""

    path: Annotated[str, msgspec.Meta(min_length=1)]
    id: str | None = None
    """That of the base, if it is a delta too."""
    view: str | None = None


class Head(_Version, kw_only=True):
    """The content of delta.json."""

    id: str
    """A hash of the step's tensors, which does not depend on the base."""
    index: str
    depth: _Number
    """How many deltas lie between the step and a whole one, this one included."""
    base: BaseRecord | None = None


class ArrayRecord(_Stored, kw_only=True, array_like=True):
    """The elements of one tensor, or of several that are tied."""

    dtype: str
    shape: _Shape
    base: str | None = None
    """The key of the base's tensor that it is compared with."""


class Step(_Stored, kw_only=True):
    """All that the source's reader knew. Tensors and other items are numbers of arrays."""

    format: str
    tensors: dict[str, _Number]
    opaque: dict[str, _Number] = {}
    trainer_files: dict[str, _Number] = {}
    fusions: dict[str, Fusion] = {}
    values: dict[str, Any] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    skipped: dict[str, str] = {}
    naming: str | None = None
    mesh: dict[str, Count] | None = None
    unread: str | None = None
    common: bytes | None = None


class WithoutOptimizer(_Stored, kw_only=True):
    """How the step reads for a target that does not train, if its optimizer lay apart."""

    hidden: list[str]
    skipped: dict[str, str]
    unread: str | None = None


class Contents(_Stored, kw_only=True):
    """The JSON of the index."""

    block: Annotated[int, msgspec.Meta(ge=_SMALLEST_BLOCK, le=LARGEST_BLOCK, multiple_of=8)]
    objects: list[_Number]
    """How many blocks each file of changes has."""
    arrays: list[ArrayRecord]
    step: Step
    without_optimizer: WithoutOptimizer | None = None
    inherited: dict[str, str] = {}
    """The hashes of the side files that are the base's."""


@dataclass(frozen=True, slots=True)
class Index:
    """A delta's index, proved to fit its files. Array n has the rows from `firsts[n]` on."""

    contents: Contents
    rows: Array
    firsts: list[int]
    objects: list[StoredFile]
    object: Array
    offset: Array


def object_name(number: int) -> str:
    return f"changes-{number:05}.delta"


def is_delta(folder: Folder) -> bool:
    return HEAD in folder.files and INDEX in folder.files


def read_head(file: StoredFile) -> Head:
    text = file.read_all(1 << 20)
    stamp = parse_json(text, _Version, file.url)
    if stamp.format != FORMAT or stamp.version < 1:
        raise _damaged(file, f"it is version {stamp.version} of {stamp.format[:40]!r}")
    if stamp.version > VERSION:
        raise UnsupportedError(
            f"{file.url} has format version {stamp.version}, and this ray-reshard reads up to "
            f"version {VERSION}. Upgrade ray-reshard."
        )
    return parse_json(text, Head, file.url)


def encode_index(contents: Contents, rows: Array) -> bytes:
    text = msgspec.json.encode(contents)
    plain = len(text).to_bytes(8, "little") + text + rows.tobytes()
    data = zstandard.ZstdCompressor(3).compress(plain)
    limits.require_at_most(len(plain), _most_bytes(data), "bytes", "The delta's index")
    return data


def _most_bytes(compressed: bytes) -> int:
    """Every block has a hash, so no large index compresses very well."""
    return min(_MOST_BYTES, max(_ALWAYS_ALLOWED, _BEST_RATIO * len(compressed)))


def read_index(folder: Folder, head: Head) -> Index:
    file = folder.file(INDEX, f"{folder.url}/{HEAD}")
    data = file.read_all(_MOST_BYTES)
    if xxhash.xxh3_128_hexdigest(data) != head.index:
        raise _damaged(file, f"it is not the index that {HEAD} was written with")
    try:
        # A frame that states its size yields no more than that.
        size = zstandard.frame_content_size(data)
        if not 8 <= size <= (most := _most_bytes(data)):
            raise ValueError(f"it claims to hold {size:,} bytes, and the limit is {most:,}")
        plain = memoryview(zstandard.ZstdDecompressor().decompress(data))
        end = 8 + int.from_bytes(plain[:8], "little")
        contents = msgspec.json.decode(plain[8:end], type=Contents)
        rows = np.frombuffer(plain[end:], ROW).copy()
        firsts = _checked_firsts(contents, rows)
    except (zstandard.ZstdError, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    objects = [folder.file(object_name(n), file.url) for n in range(len(contents.objects))]
    number = np.repeat(np.arange(len(objects)), contents.objects)
    ends = np.append(0, np.cumsum(rows["length"], dtype=np.int64))
    edges = ends[np.cumsum([0, *contents.objects])]
    for stored, length in zip(objects, np.diff(edges).tolist(), strict=True):
        if stored.size != length:
            raise (IncompleteCheckpointError if stored.size < length else DamagedCheckpointError)(
                f"{stored.url} has {stored.size:,} bytes, and {INDEX} says {length:,}. "
                "Copy the delta again."
            )
    return Index(contents, rows, firsts, objects, number, ends[:-1] - edges[number])


def _checked_firsts(contents: Contents, rows: Array) -> list[int]:
    """Return each array's first row, having checked all that decoding relies on."""
    arrays, step, block = contents.arrays, contents.step, contents.block
    if len(arrays) > limits.MAX_TENSORS or not {a.dtype for a in arrays} <= BY_NAME.keys():
        raise ValueError("it has too many arrays, or an unknown dtype")
    widths = [BY_NAME[array.dtype].size for array in arrays]
    sizes = [math.prod(array.shape) * width for array, width in zip(arrays, widths, strict=True)]
    counts = [-(-size // block) for size in sizes]
    if not sum(counts) == sum(contents.objects) == len(rows):
        raise ValueError("its blocks are not those of its arrays")
    numbers = [*step.tensors.values(), *step.opaque.values(), *step.trainer_files.values()]
    if max(numbers, default=-1) >= len(arrays):
        raise ValueError("it names an array that it lacks")
    firsts = np.cumsum([0, *counts])
    array = np.repeat(np.arange(len(arrays)), counts)
    size = np.minimum(block, ints(sizes)[array] - (np.arange(len(rows)) - firsts[array]) * block)
    kind, length, plain, width = rows["kind"], rows["length"], rows["plain"], ints(widths)[array]
    is_sound = np.select(
        [kind == Kind.SAME, kind == Kind.CHANGES, kind < Kind.RAW, kind == Kind.RAW],
        [
            length == 0,
            (length > 0) & (plain > 0) & (plain <= most_bytes_of_changes(size // width, width)),
            (length > 0) & (plain == size),
            length == size,
        ],
        default=False,
    )
    has_base = np.array([each.base is not None for each in arrays], bool)[array]
    if not (is_sound & (length <= size) & (has_base | (kind >= Kind.PLANES))).all():
        raise ValueError("the entry of a block is inconsistent")
    return list(firsts.tolist())


def _damaged(file: StoredFile, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{file.url} is damaged: {cause}. Copy the delta again.")


def path_to_base(delta_url: str, base_url: str) -> str:
    """Return what a delta records of its base's place: a relative path, wherever there is one.

    Links are resolved, since one such as `latest` will lead elsewhere tomorrow.
    """
    if os.path.isabs(base_url):
        # A file in the Hub's cache is a link to one that has no suffix.
        folder, name = os.path.split(base_url) if os.path.isfile(base_url) else (base_url, "")
        base_url = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        if os.path.isabs(delta_url):
            return os.path.relpath(base_url, os.path.realpath(delta_url))
        return base_url
    (root, path), (base_root, base_path) = _split(delta_url), _split(base_url)
    if root == base_root:
        return posixpath.relpath(base_path, path)
    if base_root.startswith(("abfs", "az://")):  # The name before an @ is a container.
        return base_root + base_path.partition("?")[0]
    # A password may hold a slash, as AWS's secret keys do.
    return re.sub(r"(?<=://)([^/]*:.*|[^/]+)@", "", base_url, count=1).partition("?")[0]


def base_url_of(delta_url: str, path: str) -> str:
    """Return the URL that a delta's record of its base stands for."""
    if "://" in path:
        if _FOLLOWED.fullmatch(path) or _split(path)[0] == _split(delta_url)[0]:
            return path
        raise BaseError(
            f"The base of {delta_url} is at {path[:200]!r}, and no server is contacted on a "
            "delta's word alone. If you trust that one, name it with --base."
        )
    if "\0" in path:
        raise BaseError(f"{delta_url}/{HEAD} has no sound path of a base. Name it with --base.")
    if os.path.isabs(path) or os.path.isabs(delta_url):
        start = os.path.realpath(delta_url) if os.path.isabs(delta_url) else "/"
        return os.path.normpath(os.path.join(start, path))
    root, inside = _split(delta_url)
    return root + posixpath.normpath(posixpath.join(inside, path)).rstrip("/")


def _split(url: str) -> tuple[str, str]:
    """Return a URL's bucket or host with its scheme, and its path from there."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", f"/{path}"

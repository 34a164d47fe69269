"""Orbax's metadata: the file that lists a tree's leaves, and each array's in zarr 2 or 3."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ray_reshard.core.arrays import Shape
from ray_reshard.core.documents import parse_json
from ray_reshard.core.dtypes import BY_NAME, DTYPES, DType
from ray_reshard.core.errors import DamagedCheckpointError

LIST_KEY, DICT_KEY = 1, 2
SCALAR, STRING = "scalar", "string"
EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": ()}
"""The kinds of leaves that store nothing."""

ZARR2, ZARR3 = ".zarray", "zarr.json"
_CODECS = ("zstd", "gzip")

_Shape = tuple[Annotated[int, msgspec.Meta(ge=0, le=1 << 48)], ...]
_ChunkShape = tuple[Annotated[int, msgspec.Meta(ge=1, le=1 << 48)], ...]


class LeafKey(msgspec.Struct):
    """One step of the path to a leaf."""

    key: str | int
    key_type: int


class Kind(msgspec.Struct):
    """What kind of value a leaf holds."""

    value_type: str
    skip_deserialize: bool = False


class Leaf(msgspec.Struct):
    """One leaf of a tree."""

    key_metadata: list[LeafKey]
    value_metadata: Kind

    @property
    def path(self) -> tuple[str | int, ...]:
        return tuple(
            int(k.key) if k.key_type == LIST_KEY and _is_index(str(k.key)) else k.key
            for k in self.key_metadata
        )

    @property
    def name(self) -> str:
        return ".".join(str(key.key) for key in self.key_metadata)


class Tree(msgspec.Struct):
    """The content of a tree's _METADATA file."""

    tree_metadata: dict[str, Leaf]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 19


class UnreadableError(Exception):
    """The array is sound, but stored in a way that is not read."""


@dataclass(frozen=True, slots=True)
class ZarrArray:
    """The metadata of one array.

    Each key holds a box of `stored` elements: one chunk, or several and then their index.
    """

    shape: Shape
    dtype: DType
    stored: Shape
    chunk: Shape
    codec: str | None
    indexed: bool
    prefix: tuple[str, ...]
    separator: str
    fills_with_zeros: bool

    def key(self, index: Shape) -> str:
        return self.separator.join([*self.prefix, *map(str, index)]) or "0"


class _Zarr2(msgspec.Struct):
    shape: _Shape
    chunks: _ChunkShape
    dtype: Any
    compressor: dict[str, Any] | None
    fill_value: Any = None
    order: str = "C"
    filters: list[Any] | None = None
    dimension_separator: Literal[".", "/"] = "."


class _Settings(msgspec.Struct):
    chunk_shape: _ChunkShape = ()
    separator: Literal[".", "/"] = "/"
    endian: str = "little"
    codecs: "tuple[_Named, ...]" = ()
    index_codecs: "tuple[_Named, ...]" = ()
    index_location: str = "end"


class _Named(msgspec.Struct):
    name: str
    configuration: _Settings = msgspec.field(default_factory=_Settings)


class _Zarr3(msgspec.Struct):
    shape: _Shape
    data_type: Any
    chunk_grid: _Named
    chunk_key_encoding: _Named
    codecs: tuple[_Named, ...]
    fill_value: Any = None


def zarr2_dtype(dtype: DType) -> str:
    return dtype.name if dtype.name.startswith(("bfloat", "float8")) else np.dtype(dtype.name).str


_ZARR2_DTYPES = {zarr2_dtype(dtype): dtype for dtype in DTYPES}


def parse(name: str, data: bytes, url: str) -> ZarrArray:
    array = _zarr2(data, url) if name == ZARR2 else _zarr3(data, url)
    lengths = {len(array.shape), len(array.stored), len(array.chunk)}
    if len(lengths) > 1 or any(a % b for a, b in zip(array.stored, array.chunk, strict=True)):
        raise DamagedCheckpointError(f"The chunks in {url} do not fit its shape. Copy it again.")
    _require(array.codec in (None, *_CODECS), f"it is compressed with {array.codec}")
    return array


def _zarr2(data: bytes, url: str) -> ZarrArray:
    spec = parse_json(data, _Zarr2, url)
    _require(str(spec.dtype) in _ZARR2_DTYPES, f"its dtype is {spec.dtype}")
    _require(spec.order == "C" and not spec.filters, "it has filters or is in Fortran order")
    return ZarrArray(
        *(spec.shape, _ZARR2_DTYPES[spec.dtype], spec.chunks, spec.chunks),
        codec=None if spec.compressor is None else str(spec.compressor.get("id")),
        indexed=False,
        prefix=(),
        separator=spec.dimension_separator,
        fills_with_zeros=spec.fill_value == 0,
    )


def _zarr3(data: bytes, url: str) -> ZarrArray:
    spec = parse_json(data, _Zarr3, url)
    _require(str(spec.data_type) in BY_NAME, f"its dtype is {spec.data_type}")
    grid, keys, codecs = spec.chunk_grid, spec.chunk_key_encoding, spec.codecs
    _require((grid.name, keys.name) == ("regular", "default"), "its chunks have an unusual grid")
    stored = chunk = grid.configuration.chunk_shape
    if indexed := _names(codecs) == ["sharding_indexed"]:
        shard = codecs[0].configuration
        is_usual = _names(shard.index_codecs) == ["bytes", "crc32c"]
        _require(is_usual and shard.index_location == "end", "its chunks have an unusual index")
        chunk, codecs = shard.chunk_shape, shard.codecs
    names = _names(codecs)
    _require(names[:1] == ["bytes"] and len(names) <= 2, f"its codecs are {', '.join(names)}")
    return ZarrArray(
        *(spec.shape, BY_NAME[spec.data_type], stored, chunk),
        codec=names[1] if names[1:] else None,
        indexed=indexed,
        prefix=("c",),
        separator=keys.configuration.separator,
        fills_with_zeros=spec.fill_value in (0, [0, 0]),
    )


def _names(codecs: tuple[_Named, ...]) -> list[str]:
    _require(all(c.configuration.endian == "little" for c in codecs), "it is big-endian")
    return [codec.name for codec in codecs]


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise UnreadableError(reason)

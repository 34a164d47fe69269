"""The .metadata file of a dynamic checkpoint: which file holds each piece of each tensor."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ray_reshard.containers.pickles import emitter
from ray_reshard.containers.pickles.objects import Global, Instance
from ray_reshard.containers.pickles.reader import load_bytes
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.frameworks.paddle.state_file import checked_shape
from ray_reshard.storage.store import StoredFile

_MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata"
_DTYPES = BY_NAME | {"uint16": BY_NAME["bfloat16"]}


@dataclass(frozen=True, slots=True)
class StoredBlock:
    """A box of a tensor. With `flat`, only that range of the box's elements is stored, as 1-D."""

    start: Shape
    shape: Shape
    file: str
    flat: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class TensorMetadata:
    """What the metadata says of one tensor.

    Old releases record no dtype. Replicas are blocks that differ only in their file.
    """

    shape: Shape
    dtype: DType | None
    blocks: list[StoredBlock]
    path: tuple[str, ...]


def decode(file: StoredFile) -> dict[str, TensorMetadata]:
    root = _fields(load_bytes(file.read_all(limits.MAX_METADATA_BYTES), file.url))
    pieces, storage = root.get("state_dict_metadata"), root.get("storage_metadata")
    if type(pieces) is not dict or type(storage) is not dict:
        raise _damaged(file.url, "it lacks state_dict_metadata or storage_metadata")
    if sum(len(listed) for listed in pieces.values() if type(listed) is list) > file.size:
        raise _damaged(file.url, "it lists the same pieces over and over")
    limits.require_at_most(len(storage), limits.MAX_PIECES, "pieces", file.url)
    stored: defaultdict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
    for index, file_name in storage.items():
        key = _fields(index).get("tensor_key")
        if type(key) is not str or type(file_name) is not str or key not in pieces:
            raise _damaged(file.url, "its storage_metadata has an entry for no listed tensor")
        stored[key].append((index.fields, file_name))
    mapping = root.get("flat_mapping")
    paths = mapping if type(mapping) is dict else {}
    entries = {}
    for key, described in pieces.items():
        if key not in stored:
            name = key if type(key) is str else "?"
            raise _damaged(file.url, f"it names no file for tensor {name!r}")
        where = f"Tensor {key!r} in {file.url}"
        if type(described) is not list or not described:
            raise _damaged(where, "it has no list of pieces")
        entries[key] = _entry(described, stored[key], _path(key, paths.get(key)), where)
    return entries


def _fields(value: object) -> dict[str, Any]:
    return value.fields if type(value) is Instance else {}


def _path(key: str, path: object) -> tuple[str, ...]:
    nested = type(path) is tuple and len(path) <= len(key) and all(type(p) is str for p in path)
    return path if isinstance(path, tuple) and nested and ".".join(path) == key else (key,)


def _entry(
    described: list[object],
    stored: list[tuple[dict[str, Any], str]],
    path: tuple[str, ...],
    where: str,
) -> TensorMetadata:
    shapes: dict[tuple[Shape, tuple[int, int] | None], Shape] = {}
    corners, global_shapes, dtypes = [], set(), set()
    for piece in map(_fields, described):
        start, shape = (
            checked_shape(piece.get(k), where) for k in ("global_offset", "local_shape")
        )
        place = (start, _flat_range(piece, where))
        shapes[place] = max(shape, shapes.get(place, shape), key=math.prod)
        corners.append(tuple(map(int.__add__, start, shape)))
        if piece.get("global_shape") is not None:
            global_shapes.add(checked_shape(piece["global_shape"], where))
        dtypes.add(_dtype(piece.get("dtype"), where))
    blocks = []
    for index, file_name in stored:
        start, flat = checked_shape(index.get("global_offset"), where), _flat_range(index, where)
        if (start, flat) not in shapes:
            raise _damaged(where, f"{file_name} is said to hold a piece that the tensor lacks")
        own = index.get("local_shape")
        shape = shapes[start, flat] if own is None else checked_shape(own, where)
        blocks.append(StoredBlock(start, shape, file_name, flat))
    lists = [*global_shapes, *shapes.values(), *(s for b in blocks for s in (b.start, b.shape))]
    if len(global_shapes) > 1 or len(dtypes) > 1 or len(set(map(len, lists + corners))) > 1:
        raise _damaged(where, "its pieces disagree on its shape or dtype")
    whole = global_shapes.pop() if global_shapes else tuple(map(max, zip(*corners, strict=True)))
    return TensorMetadata(whole, dtypes.pop(), blocks, path)


def _flat_range(piece: dict[str, Any], where: str) -> tuple[int, int] | None:
    if not piece.get("is_flattened"):
        return None
    match piece.get("flattened_range"):
        case (int(start), int(stop)) if 0 <= start <= stop <= limits.MAX_FILE_BYTES:
            return start, stop
    raise _damaged(where, "a flattened piece has no range")


def _dtype(name: object, where: str) -> DType | None:
    if name is None:
        return None
    if type(name) is not str:
        raise _damaged(where, "its dtype is garbled")
    if name not in _DTYPES:
        raise UnsupportedError(
            f"{where} has dtype {name[:40]!r}, which cannot be converted. Save it as another."
        )
    return _DTYPES[name]


def _damaged(where: str, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{where} is not sound Paddle metadata: {cause}. "
        "Copy the file again, or use an earlier checkpoint."
    )


def encode(entries: dict[str, TensorMetadata]) -> bytes:
    pieces: dict[str, list[Instance]] = {key: [] for key in entries}
    storage = {}
    for key, entry in entries.items():
        for block in entry.blocks:
            box = {
                "global_offset": block.start,
                "local_shape": block.shape,
                "is_flattened": False,
                "flattened_range": None,
            }
            of_tensor = {"dtype": str(entry.dtype), "global_shape": entry.shape}
            pieces[key].append(_object("LocalTensorMetadata", box | of_tensor))
            index = _object("LocalTensorIndex", box | {"tensor_key": key, "replica_id": None})
            storage[index] = block.file
    paths = {key: entry.path for key, entry in entries.items()}
    fields = {"state_dict_metadata": pieces, "storage_metadata": storage, "flat_mapping": paths}
    return emitter.dumps(_object("Metadata", fields))


def _object(kind: str, fields: dict[str, Any]) -> Instance:
    return Instance(Global(_MODULE, kind), state=fields, new=True)

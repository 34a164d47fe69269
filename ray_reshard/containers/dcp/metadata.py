"""The records in the `.metadata` of a distributed checkpoint, and how to encode one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_reshard.containers.pickles.emitter import Repeated, dumps
from ray_reshard.containers.pickles.objects import Global, Instance
from ray_reshard.containers.pickles.state import Path
from ray_reshard.core.arrays import Shape
from ray_reshard.core.dtypes import DType

NAME = ".metadata"
_MODULE = "torch.distributed.checkpoint.metadata"
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_SIZE = Global("torch", "Size")
_STRIDED = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Instance(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
_STORAGE_META = Instance(
    Global(_MODULE, "StorageMeta"),
    state={"checkpoint_id": None, "save_id": None, "load_id": None, "modules": []},
    new=True,
)


class Item(NamedTuple):
    """A stretch of a data file that is a torch.save file of its own."""

    file: str
    offset: int
    length: int


class TensorEntry(NamedTuple):
    """A tensor, with columns that have a row for each chunk. Tensors cut alike share the tuples."""

    dtype: DType
    shape: Shape
    starts: tuple[Shape, ...]
    shapes: tuple[Shape, ...]
    files: Sequence[str]
    offsets: Sequence[int]
    lengths: tuple[int, ...]


@dataclass(slots=True)
class Metadata:
    """The content of a .metadata file."""

    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    others: dict[str, Item] = field(default_factory=dict)
    paths: dict[str, Path] | None = None
    has_storage_meta: bool = False


def encode(metadata: Metadata) -> bytes:
    entries: dict[str, Instance] = {}
    stored = (
        ([name] * len(e.files), range(len(e.files)), e.starts, e.files, e.offsets, e.lengths)
        for name, e in metadata.tensors.items()
    )
    storage: dict[Any, Any] = {Repeated(storage_record, stored): None}
    for name, (dtype, shape, starts, shapes, *_) in metadata.tensors.items():
        boxes = [Repeated(chunk_record, [(starts, shapes)])]
        properties = _object("TensorProperties")
        properties.state = (Global("torch", dtype.name), _STRIDED, False, _CONTIGUOUS, False)
        entries[name] = _object(
            "TensorStorageMetadata", properties=properties, size=_size(shape), chunks=boxes
        )
    for name, item in metadata.others.items():
        entries[name] = _object("BytesStorageMetadata")
        storage.update([item_record(name, *item)])
    root = _object(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=metadata.paths,
        storage_data=storage,
        storage_meta=_STORAGE_META if metadata.has_storage_meta else None,
        version="1.0.0",
    )
    return dumps(root)


def chunk_record(start: Any, shape: Any) -> tuple[Instance]:
    """Return a chunk's item in its tensor's `chunks`."""
    return (_object("ChunkStorageMetadata", offsets=_size(start), sizes=_size(shape)),)


def storage_record(name: Any, number: Any, start: Any, *item: Any) -> tuple[Instance, Instance]:
    """Return a chunk's key and value in `storage_data`."""
    index = _object("MetadataIndex", fqn=name, index=number, offset=_size(start))
    return index, _storage_info(*item)


def item_record(name: Any, *item: Any) -> tuple[Instance, Instance]:
    """Return the key and value in `storage_data` of an item that is no tensor."""
    return _object("MetadataIndex", fqn=name, index=None), _storage_info(*item)


def _object(kind: str, **fields: Any) -> Instance:
    return Instance(Global(_MODULE, kind), state=fields or None, new=True)


def _size(shape: Shape) -> Instance:
    return Instance(_SIZE, (shape,))


def _storage_info(file: str, offset: int, length: int) -> Instance:
    fields = {"relative_path": file, "offset": offset, "length": length}
    return Instance(_STORAGE_INFO, state=fields, new=True)

"""The `.metadata` of a distributed checkpoint, as tables."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.formats.pickles.emitter import dumps
from ray_reshard.formats.pickles.objects import Global, Instance
from ray_reshard.formats.pickles.reader import load_bytes
from ray_reshard.formats.pickles.state import Path
from ray_reshard.formats.pytorch.expecting import count, counts, expecting, text
from ray_reshard.formats.pytorch.storages import dtype_of
from ray_reshard.storage.store import StoredFile

NAME = ".metadata"
_MODULE = "torch.distributed.checkpoint.metadata"
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_SIZE = Global("torch", "Size")
_STRIDED = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Instance(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))


class Item(NamedTuple):
    """A stretch of a data file that is a torch.save file of its own."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    start: Shape
    shape: Shape
    item: Item


class Entry(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: list[Chunk]


@dataclass(slots=True)
class Metadata:
    tensors: dict[str, Entry] = field(default_factory=dict)
    others: dict[str, Item] = field(default_factory=dict)
    paths: dict[str, Path] | None = None


def decode(file: StoredFile) -> Metadata:
    """Empty chunks are left out."""
    root = load_bytes(file.read_all(limits.MAX_METADATA_BYTES), file.url)
    metadata, budget = Metadata(), file.size
    with expecting("the metadata of a distributed checkpoint", file.url):
        items = _items(root.state["storage_data"], file.url)
        entries = root.state["state_dict_metadata"]
        metadata.paths = _paths(root.state.get("planner_data"))
        for name, entry in entries.items():
            if entry.kind.name == "BytesStorageMetadata":
                metadata.others[name] = _item_of(text(name), None, items, file.url)
            elif (budget := budget - len(entry.state["chunks"])) < 0:
                raise ValueError("it has more chunks than bytes")
            else:
                metadata.tensors[name] = _entry(text(name), entry.state, items, file.url)
    return metadata


_Items = dict[tuple[str, Shape | None], Item]


def _items(storage_data: dict[Instance, Instance], url: str) -> _Items:
    items: _Items = {}
    for index, info in storage_data.items():
        name, start, place = text(index.state["fqn"]), index.state.get("offset"), info.state
        if place.get("transform_descriptors"):
            raise UnsupportedError(
                f"Item {name!r} of {url} is compressed or encoded by a stream extension, so it "
                "cannot be read by range. Save the checkpoint again without `_extensions`."
            )
        items[name, None if start is None else counts(start)] = Item(
            text(place["relative_path"]), count(place["offset"]), count(place["length"])
        )
    return items


def _item_of(name: str, start: Shape | None, items: _Items, url: str) -> Item:
    if (name, start) not in items:
        what = f"{name!r}" if start is None else f"the chunk at {list(start)} of tensor {name!r}"
        raise DamagedCheckpointError(
            f"{url} lists {what}, but no file for it. Use an earlier checkpoint."
        )
    return items[name, start]


def _entry(name: str, state: dict[str, Any], items: _Items, url: str) -> Entry:
    properties = state["properties"].state
    dtype = dtype_of(properties[0] if type(properties) is tuple else properties["dtype"], name, url)
    shape = counts(state["size"])
    count(math.prod(filter(None, shape)))
    # A chunk that is listed twice is still stored once.
    boxes = {(counts(c.state["offsets"]), counts(c.state["sizes"])): None for c in state["chunks"]}
    if any(len(start) != len(shape) or len(sizes) != len(shape) for start, sizes in boxes):
        raise ValueError(f"a chunk of {name!r} has another number of dimensions than the tensor")
    chunks = [
        Chunk(start, sizes, _item_of(name, start, items, url))
        for start, sizes in boxes
        if 0 not in sizes
    ]
    return Entry(dtype, shape, chunks)


def _paths(planner_data: Any) -> dict[str, Path]:
    """Planners other than the default one keep what they like there."""
    if type(planner_data) is not dict:
        return {}
    return {
        name: path
        for name, path in planner_data.items()
        if type(name) is str
        and type(path) is tuple
        and 1 < len(path) <= limits.MAX_NESTING
        and all(type(key) in (str, int) for key in path)
    }


def encode(metadata: Metadata) -> bytes:
    entries: dict[str, Instance] = {}
    storage: dict[Instance, Instance] = {}
    for name, (dtype, shape, chunks) in metadata.tensors.items():
        boxes = []
        for number, (start, sizes, item) in enumerate(chunks):
            boxes.append(_object("ChunkStorageMetadata", offsets=_size(start), sizes=_size(sizes)))
            index = _object("MetadataIndex", fqn=name, index=number, offset=_size(start))
            storage[index] = _storage_info(item)
        properties = _object("TensorProperties")
        properties.state = (Global("torch", dtype.name), _STRIDED, False, _CONTIGUOUS, False)
        entries[name] = _object(
            "TensorStorageMetadata", properties=properties, size=_size(shape), chunks=boxes
        )
    for name, item in metadata.others.items():
        entries[name] = _object("BytesStorageMetadata")
        storage[_object("MetadataIndex", fqn=name, index=None)] = _storage_info(item)
    root = _object(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=metadata.paths,
        storage_data=storage,
        storage_meta=None,
        version="1.0.0",
    )
    return dumps(root)


def _object(kind: str, **fields: Any) -> Instance:
    return Instance(Global(_MODULE, kind), state=fields or None, new=True)


def _size(shape: Shape) -> Instance:
    return Instance(_SIZE, (shape,))


def _storage_info(item: Item) -> Instance:
    fields = {"relative_path": item.file, "offset": item.offset, "length": item.length}
    return Instance(_STORAGE_INFO, state=fields, new=True)

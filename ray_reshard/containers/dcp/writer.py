"""Writing a PyTorch distributed checkpoint."""

import operator
from array import array
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.dcp.metadata import Item, Metadata, TensorEntry
from ray_reshard.containers.pickles.state import paths_of, require_distinct
from ray_reshard.containers.torch.saving import frame, saved_value
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.dtypes import DType
from ray_reshard.core.shard import FileImage, Selection, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.arrangement import Arrangement

# A loading rank reads each chunk that it touches whole.
MAX_CHUNK_BYTES = 256 << 20

_SIZE = operator.attrgetter("size")
_Selections = tuple[tuple[int, Selection], ...]


def dcp_images(
    arrangement: Arrangement,
    *,
    prefix: str = "",
    planner_data: bool = True,
    padded: bool = True,
    storage_meta: bool = False,
    apart: bool = False,
) -> list[FileImage]:
    """Return the data files and then the metadata, each with `prefix` before its name.

    The checkpoint's `opaque` and `values` become items of bytes, the former as they are.
    With `padded`, a layout's padding becomes part of the global shape.
    `storage_meta` adds a record that torch does without, but slime's converter needs.
    With `apart`, what several ranks load goes into a file that is none's own.
    """
    checkpoint = arrangement.checkpoint
    others = dict.fromkeys([*checkpoint.opaque, *checkpoint.values])
    require_distinct([*checkpoint.tensors, *others])
    files = [_DataFile(f"__{rank}_0.distcp") for rank in range(arrangement.mesh.size)]
    shared = _DataFile("__0_1.distcp") if apart and len(files) > 1 else None
    metadata = Metadata(has_storage_meta=storage_meta)
    for name in others:
        if name in checkpoint.opaque:
            metadata.others[name] = (shared or files[0]).add(
                Shard.whole(name, checkpoint.opaque[name])
            )
        else:
            metadata.others[name] = (shared or files[0]).add(saved_value(checkpoint.values[name]))
    for name in checkpoint.tensors:
        selections = arrangement.selections(name)
        tensor = arrangement.padded(name) if padded else checkpoint.tensors[name]
        metadata.tensors[name] = _add_tensor(name, tensor, selections, files, shared)
    if planner_data:
        metadata.paths = paths_of([*checkpoint.tensors, *others], checkpoint.paths)
    return [
        *(
            FileImage(prefix + file.name, file.segments)
            for file in (*files, shared)
            if file and file.segments
        ),
        FileImage(prefix + dcp_metadata.NAME, [dcp_metadata.encode(metadata)], marker=True),
    ]


class _DataFile:
    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0
        self.segments: list[bytes | Shard] = []

    def add(self, segment: bytes | Shard) -> Item:
        start = self.size
        self.segments.append(segment)
        self.size += segment.nbytes if isinstance(segment, Shard) else len(segment)
        return Item(self.name, start, self.size - start)


class _Chunks(NamedTuple):
    """What the tensors of one shape, dtype and cut have in common, as columns."""

    starts: tuple[Shape, ...]
    shapes: tuple[Shape, ...]
    lengths: tuple[int, ...]
    holders: tuple[list[int], ...]
    heads: tuple[bytes, ...]
    selections: tuple[Selection, ...]
    tails: tuple[bytes, ...]


def _add_tensor(
    name: str,
    tensor: Tensor,
    selections: _Selections,
    files: list[_DataFile],
    shared: _DataFile | None,
) -> TensorEntry:
    """Store each box once, with whichever of its holders has the least so far."""
    chunks = _chunks(selections, tensor.shape, tensor.dtype)
    names, offsets = [], array("q")
    for length, ranks, head, selection, tail in zip(*chunks[2:], strict=True):
        file = (
            files[ranks[0]]
            if len(ranks) == 1
            else shared or min(map(files.__getitem__, ranks), key=_SIZE)
        )
        names.append(file.name)
        offsets.append(file.size)
        file.segments += (head, Shard(name, tensor, selection), tail)
        file.size += length
    starts, shapes, lengths = chunks[:3]
    return TensorEntry(tensor.dtype, tensor.shape, starts, shapes, names, offsets, lengths)


@lru_cache(maxsize=256)
def _chunks(selections: _Selections, shape: Shape, dtype: DType) -> _Chunks:
    rows = []
    for box, ranks in _boxes(selections, shape, dtype.size) or [(Box.of_shape(shape), [0])]:
        selection = Selection.of_box(box)
        head, tail = frame(dtype, selection.shape)
        length = len(head) + selection.size * dtype.size + len(tail)
        rows.append((box.start, selection.shape, length, ranks, head, selection, tail))
    return _Chunks(*zip(*rows, strict=True))


def _boxes(selections: _Selections, shape: Shape, item_size: int) -> list[tuple[Box, list[int]]]:
    holders: defaultdict[Box, list[int]] = defaultdict(list)
    for rank, selection in selections:
        for region in selection.regions:
            start, stop = region.box.start, tuple(map(min, region.box.stop, shape))
            if all(map(operator.lt, start, stop)):
                holders[Box(start, stop)].append(rank)
    most = MAX_CHUNK_BYTES // item_size
    return [(part, ranks) for box, ranks in holders.items() for part in box.runs(most)]

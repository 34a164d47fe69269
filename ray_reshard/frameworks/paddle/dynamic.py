"""The dynamic checkpoint, which Paddle's save_state_dict leaves and load_state_dict takes."""

import logging
import math
from collections import Counter, defaultdict
from dataclasses import replace

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import ReadOptions, WriteOptions
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UsageError,
    some_names,
)
from ray_reshard.core.shard import FileImage, Selection, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.hugging_face.files import read_file
from ray_reshard.frameworks.paddle import metadata
from ray_reshard.frameworks.paddle.metadata import StoredBlock, TensorMetadata
from ray_reshard.frameworks.paddle.state_file import (
    FLOAT8,
    file_image,
    read_state,
    require_storable,
)
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_STAND_INS = {BY_NAME["bfloat16"]: BY_NAME["uint16"]} | dict.fromkeys(FLOAT8, BY_NAME["int8"])


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    metadata_file = _metadata_file(folder, options.source_layout)
    entries = metadata.decode(metadata_file)
    names = sorted({block.file for entry in entries.values() for block in entry.blocks})
    parts = folder.store.map(_read_data, [folder.file(n, metadata_file.url) for n in names])
    checkpoint = Checkpoint("paddle", folder.url)
    stored = {name: adopt(checkpoint, part) for name, part in zip(names, parts, strict=True)}
    for key, entry in entries.items():
        checkpoint.tensors[key] = _assemble(key, entry, stored, metadata_file)
        if len(entry.path) > 1:
            checkpoint.paths[key] = entry.path
    for file_name, tensors in stored.items():
        for key in tensors.keys() - entries.keys():
            reason = f"{metadata_file.name} does not list it, but {file_name} does"
            checkpoint.skipped[key] = checkpoint.absent[key] = reason
    return checkpoint


def _metadata_file(folder: Folder, named: StoredFile | None) -> StoredFile:
    if named is not None:
        if not named.name.endswith(".metadata"):
            raise UsageError(
                f"{folder.url} is described by its .metadata file, and {named.url} is none. "
                "Drop --source-layout."
            )
        return named
    saves = {int(match[1]): file for match, file in folder.matching(r"(\d+)\.metadata")}
    if not saves:
        raise IncompleteCheckpointError(
            f"{folder.url} holds {some_names(folder.files)}, but no 0.metadata, which says how "
            "they belong together. Fetch that file, or use an earlier checkpoint."
        )
    newest = saves[max(saves)]
    if len(saves) > 1:
        log.info(
            "%s holds several saves. Reading the newest, %s; name another with --source-layout.",
            folder.url,
            newest.name,
        )
    return newest


def _read_data(file: StoredFile) -> Checkpoint:
    return read_file(file) if file.name.endswith(".safetensors") else read_state(file)


def _assemble(
    key: str, entry: TensorMetadata, stored: dict[str, dict[str, Tensor]], metadata_file: StoredFile
) -> Tensor:
    blocks: list[tuple[Shape, Tensor]] = []
    ranges: defaultdict[tuple[Shape, Shape], list[tuple[Shape, Tensor]]] = defaultdict(list)
    dtype = entry.dtype
    for block in entry.blocks:
        local = _local(key, block, stored[block.file].get(key), dtype, metadata_file)
        dtype = local.dtype
        if block.flat is None:
            blocks.append((block.start, local))
        else:
            ranges[block.start, block.shape].append(((block.flat[0],), local))
    for (start, shape), flat in ranges.items():
        joined = remap.assemble((math.prod(shape),), flat, replicas=True)
        blocks.append((start, remap.reshape(joined, shape)))
    return remap.assemble(entry.shape, blocks, replicas=True)


def _local(
    key: str,
    block: StoredBlock,
    local: Tensor | None,
    dtype: DType | None,
    metadata_file: StoredFile,
) -> Tensor:
    """Return the array that holds a block.

    Paddle keeps old metadata when it saves again into a folder, so each array is checked.
    """
    shape = block.shape if block.flat is None else (block.flat[1] - block.flat[0],)
    if local is not None and dtype is not None and _STAND_INS.get(dtype) is local.dtype:
        pieces = local.pieces.copy()
        pieces.stored[:] = dtype.code
        local = replace(local, dtype=dtype, pieces=pieces)
    inside = block.flat is None or block.flat[1] <= math.prod(block.shape)
    if local is not None and inside and local.shape == shape and dtype in (None, local.dtype):
        return local
    found = "missing" if local is None else f"{local.dtype} {list(local.shape)}"
    expected = list(block.shape) if block.flat is None else f"{block.flat} of {list(block.shape)}"
    raise DamagedCheckpointError(
        f"Tensor {key!r} is {found} in {block.file}, but {metadata_file.url} puts "
        f"{dtype or 'a piece of'} {expected} there. Check that the files are from one save."
    )


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    checkpoint, rank_count = arrangement.checkpoint, arrangement.mesh.size
    require_storable(checkpoint, float8=True)
    files: defaultdict[int, list[Shard]] = defaultdict(list, {r: [] for r in range(rank_count)})
    load = [0] * rank_count
    entries = {}
    for name in checkpoint.tensors:
        tensor, blocks = arrangement.padded(name), []
        held: Counter[int] = Counter()
        for box, ranks in _holders_by_box(arrangement, name).items():
            rank = min(ranks, key=load.__getitem__)
            # A file has one piece of a tensor, so a rank's further sections get further files.
            number = rank + held[rank] * rank_count
            shard = Shard(name, tensor, Selection.of_box(box))
            held[rank] += 1
            load[rank] += shard.nbytes
            files[number].append(shard)
            blocks.append(StoredBlock(box.start, box.shape, _file_name(number)))
        path = tuple(map(str, checkpoint.paths.get(name, ())))
        path = path if ".".join(path) == name else (name,)
        entries[name] = TensorMetadata(tensor.shape, tensor.dtype, blocks, path)
    return [
        *(file_image(_file_name(number), shards) for number, shards in sorted(files.items())),
        FileImage("0.metadata", [metadata.encode(entries)], marker=True),
    ]


def _file_name(number: int) -> str:
    return f"{number}_0.distcp"


def _holders_by_box(arrangement: Arrangement, name: str) -> dict[Box, list[int]]:
    """Return the ranks that hold each box of a tensor.

    Replicas are stored once, as Paddle stores them. An empty tensor is one empty box.
    """
    selections = arrangement.selections(name)
    holders: defaultdict[Box, list[int]] = defaultdict(list)
    for rank, selection in selections:
        for region in selection.regions:
            holders[region.box].append(rank)
    return holders or {Box.of_shape(arrangement.padded(name).shape): [selections[0][0]]}

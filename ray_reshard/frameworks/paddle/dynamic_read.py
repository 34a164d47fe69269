"""Reading what paddle.distributed.save_state_dict leaves."""

import logging
import math
from collections import defaultdict
from dataclasses import replace

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UsageError,
    some_names,
)
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.hugging_face.files import read_file
from ray_reshard.frameworks.paddle import metadata
from ray_reshard.frameworks.paddle.arrays import FLOAT8
from ray_reshard.frameworks.paddle.metadata import Block, Entry
from ray_reshard.frameworks.paddle.state_file import read_state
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
        log.warning(
            "%s holds several saves. Reading the newest, %s; name another with --source-layout.",
            folder.url,
            newest.name,
        )
    return newest


def _read_data(file: StoredFile) -> Checkpoint:
    return read_file(file) if file.name.endswith(".safetensors") else read_state(file)


def _assemble(
    key: str, entry: Entry, stored: dict[str, dict[str, Tensor]], metadata_file: StoredFile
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
    key: str, block: Block, local: Tensor | None, dtype: DType | None, metadata_file: StoredFile
) -> Tensor:
    """Paddle keeps old metadata when it saves again into a folder, so each array is checked."""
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

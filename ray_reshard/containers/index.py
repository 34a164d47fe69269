"""Hugging Face's index, which spreads whole tensors over numbered files."""

import json
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from ray_reshard.containers.merge import adopt
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, some_names
from ray_reshard.core.shard import Shard
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_ReadFile = Callable[[StoredFile], Checkpoint]
_COPY_AGAIN = "The files may be from different saves: copy the checkpoint again."


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: Any = None


class DeltaIndexError(UnsupportedError):
    """An index lists changes to tensors, and not tensors. A caller may read them as such."""

    def __init__(self, url: str, metadata: dict[str, Any], file_of: dict[str, str]) -> None:
        super().__init__(f"{url} is the index of a delta, which cannot be used here. Convert it.")
        self.url, self.metadata, self.file_of = url, metadata, file_of


def weight_map(index: StoredFile) -> dict[str, str]:
    stated = parse_json(index.read_all(), _Index, index.url)
    file_of = stated.weight_map
    if isinstance(stated.metadata, dict) and "delta_encoding" in stated.metadata:
        raise DeltaIndexError(index.url, stated.metadata, file_of)
    if not file_of:
        raise DamagedCheckpointError(f"{index.url} lists no tensor. Copy the file again.")
    return file_of


def read_parts(
    folder: Folder, names: list[str], named_by: str, read_file: _ReadFile, advice: str
) -> tuple[Checkpoint, dict[str, str]]:
    """Return the union of files, and the file of each tensor. `advice` is for one in two files."""
    parts = folder.store.map(read_file, [folder.file(name, named_by) for name in names])
    checkpoint = Checkpoint(parts[0].format, folder.url)
    found_in: dict[str, str] = {}
    for file_name, part in zip(names, parts, strict=True):
        for name, tensor in adopt(checkpoint, part).items():
            if name in found_in:
                raise DamagedCheckpointError(
                    f"Tensor {name!r} is in both {found_in[name]} and {file_name} of {folder.url}. "
                    f"{advice}"
                )
            found_in[name], checkpoint.tensors[name] = file_name, tensor
    return checkpoint, found_in


def read_indexed(
    folder: Folder, index: StoredFile, file_of: dict[str, str], read_file: _ReadFile
) -> Checkpoint:
    names = sorted(set(file_of.values()))
    checkpoint, found_in = read_parts(folder, names, index.url, read_file, _COPY_AGAIN)
    for name, file_name in file_of.items():
        if found_in.get(name) != file_name:
            raise DamagedCheckpointError(
                f"Tensor {name!r} is not in {folder.url}/{file_name}, where {index.name} puts it. "
                f"{_COPY_AGAIN}"
            )
    if unlisted := [name for name in found_in if name not in file_of]:
        log.warning("%s does not list %s, which its files hold.", index.url, some_names(unlisted))
    return checkpoint


def shard_groups(checkpoint: Checkpoint, most_bytes: int) -> list[list[Shard]]:
    """Return the whole tensors of each file. One that is too large has a file to itself."""
    groups: list[list[Shard]] = [[]]
    room = most_bytes
    for name, tensor in checkpoint.tensors.items():
        if tensor.nbytes > room and groups[-1]:
            groups.append([])
            room = most_bytes
        groups[-1].append(Shard.whole(name, tensor))
        room -= tensor.nbytes
    return groups


def index_text(files: dict[str, list[Shard]]) -> bytes:
    index = {
        "metadata": {"total_size": sum(s.nbytes for group in files.values() for s in group)},
        "weight_map": {shard.name: name for name, group in files.items() for shard in group},
    }
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"

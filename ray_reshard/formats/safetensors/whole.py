"""One safetensors file, or several with an index."""

import json

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import IncompleteCheckpointError, some_names
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.formats.entries import ReadOptions, WriteOptions
from ray_reshard.formats.index import read_indexed, refuse_lone_shard
from ray_reshard.formats.safetensors.header import file_image, read_header
from ray_reshard.layout.arrangement import Arrangement
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def read_file(file: StoredFile) -> Checkpoint:
    return Checkpoint("safetensors", file.url, [file], read_header(file, source=0).tensors)


def read_folder(folder: Folder, options: ReadOptions) -> Checkpoint:
    indexes = [file for _, file in folder.matching(r".*\.safetensors\.index\.json")]
    files = [file for _, file in folder.matching(r".*\.safetensors")]
    standard = [folder.files[name] for name in (_SINGLE, _INDEX) if name in folder.files]
    candidates = standard or indexes or files
    if candidates[0].name.endswith(".json") and len(candidates) == 1:
        return read_indexed(folder, candidates[0], read_file)
    if len(candidates) == 2 and standard:
        indexed = read_indexed(folder, folder.files[_INDEX], read_file)
        if indexed.sources == [folder.files[_SINGLE]]:
            return indexed
    if len(candidates) > 1:
        raise IncompleteCheckpointError(
            f"{folder.url} holds {some_names([file.name for file in candidates])}, and no single "
            "index or manifest.json says how they belong together. Name one file, restore "
            f"{_INDEX} or manifest.json, or describe files of ranks with --source-layout."
        )
    refuse_lone_shard(candidates[0], folder)
    return read_file(candidates[0])


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    groups: list[list[Shard]] = [[]]
    room = options.max_shard_size
    for name, tensor in arrangement.checkpoint.tensors.items():
        if tensor.nbytes > room and groups[-1]:
            groups.append([])
            room = options.max_shard_size
        groups[-1].append(Shard.whole(name, tensor))
        room -= tensor.nbytes
    for group in groups:
        group.sort(key=lambda shard: -shard.tensor.dtype.size)
    if len(groups) == 1:
        return [file_image(_SINGLE, groups[0], marker=True)]
    files = {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    index = {
        "metadata": {"total_size": sum(shard.nbytes for group in groups for shard in group)},
        "weight_map": {shard.name: name for name, group in files.items() for shard in group},
    }
    text = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
    return [*map(file_image, files, files.values()), FileImage(_INDEX, [text], marker=True)]

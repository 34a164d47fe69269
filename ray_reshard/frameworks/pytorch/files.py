"""Reading and writing torch.save files: one, several with an index, or one for each rank."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from ray_reshard.containers.index import index_text, shard_groups
from ray_reshard.containers.options import ReadOptions, WriteOptions
from ray_reshard.containers.pickles.state import flatten, nested, paths_of, require_distinct
from ray_reshard.containers.torch.saved import Saved, is_tensor
from ray_reshard.containers.torch.saving import saved_segments, tensor_call
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.native import manifest
from ray_reshard.frameworks.native.ranks import join_rank_files
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

SINGLE = "pytorch_model.bin"
INDEX = "pytorch_model.bin.index.json"
_ZERO_RANK_FILE = re.compile(r"zero_pp_rank_\d+_mp_rank_")


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05}.pt"


def read_file(file: StoredFile) -> Checkpoint:
    saved = Saved.open(file)
    flat = flatten(saved.root, file.url, is_tensor)
    if flat.skipped and not flat.tensors:
        name, reason = next(iter(flat.skipped.items()))
        raise UnsupportedError(
            f"{file.url} holds no tensors by name; of its entry {name!r}, {reason}. Objects are "
            "never unpickled. If it is a model, save its state_dict() instead."
        )
    tensors = {name: saved.tensor(value, name) for name, value in flat.tensors.items()}
    if "ds_version" in flat.values and _ZERO_RANK_FILE.search(file.name):
        raise UnsupportedError(
            f"{file.url} is one rank's file of DeepSpeed ZeRO, and holds placeholders or flat "
            "fragments in place of the weights. Name its folder."
        )
    return Checkpoint(
        "torch",
        file.url,
        [file],
        tensors,
        values=flat.values,
        skipped=flat.skipped,
        paths=flat.paths,
    )


def read_ranks(folder: Folder, options: ReadOptions) -> Checkpoint:
    return join_rank_files(folder, "torch", rank_file_name, _tensors_by_file)


def _tensors_by_file(folder: Folder, files: list[StoredFile]) -> list[dict[str, Tensor]]:
    return [part.tensors for part in folder.store.map(read_file, files)]


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    checkpoint = arrangement.checkpoint
    if arrangement.mesh.size > 1:
        images = [
            FileImage(rank_file_name(rank), _segments(shards, checkpoint.values, checkpoint))
            for rank, shards in enumerate(arrangement.shards_by_rank())
        ]
        return [*images, FileImage(manifest.NAME, [manifest.encode(arrangement)], marker=True)]
    groups = shard_groups(checkpoint, options.max_shard_size)
    paths = paths_of(checkpoint.tensors, checkpoint.paths)
    # Whoever reads an index expects flat state dicts, so nested state stays in one file.
    if len(groups) == 1 or any(len(path) > 1 for path in paths.values()):
        shards = [shard for group in groups for shard in group]
        return [FileImage(SINGLE, _segments(shards, checkpoint.values, checkpoint), marker=True)]
    files = {
        f"pytorch_model-{number:05}-of-{len(groups):05}.bin": group
        for number, group in enumerate(groups, 1)
    }
    images = [
        FileImage(name, _segments(group, {} if number else checkpoint.values, checkpoint))
        for number, (name, group) in enumerate(files.items())
    ]
    return [*images, FileImage(INDEX, [index_text(files)], marker=True)]


def _segments(
    shards: list[Shard], values: Mapping[str, Any], checkpoint: Checkpoint
) -> list[bytes | Shard]:
    keys: dict[Hashable, int] = {}
    storages: list[tuple[Shard, int]] = []
    leaves: dict[str, Any] = {}
    for shard in shards:
        key = keys.setdefault(_identity(shard, checkpoint), len(keys))
        if key == len(storages):
            storages.append((shard, shard.nbytes))
        leaves[shard.name] = tensor_call(key, shard.tensor.dtype, shard.selection)
    require_distinct([*(shard.name for shard in shards), *values])
    leaves |= values
    return saved_segments(nested(leaves, paths_of(leaves, checkpoint.paths)), storages)


def _identity(shard: Shard, checkpoint: Checkpoint) -> Hashable:
    """Tensors that were tied in a torch.save file stay tied. No others come to share memory."""
    pieces = shard.tensor.pieces
    if checkpoint.format != "torch" or len(pieces) != 1 or pieces.source[0] == ZEROS:
        return shard
    return pieces.table.tobytes(), shard.tensor.dtype, shard.selection

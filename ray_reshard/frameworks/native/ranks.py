"""Reading and writing the files of ranks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xxhash

from ray_reshard.containers.options import ReadOptions, WriteOptions
from ray_reshard.containers.safetensors import fetch_header, file_image, parse_header
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.native import manifest as manifests
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.join import join
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile


def _file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    ranks = enumerate(arrangement.shards_by_rank())
    return [
        *(file_image(_file_name(rank), shards) for rank, shards in ranks),
        FileImage(manifests.NAME, [manifests.encode(arrangement)], marker=True),
    ]


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    return join_rank_files(folder, "ranks", _file_name, _read_headers)


def join_rank_files(
    folder: Folder,
    format_name: str,
    file_name: Callable[[int], str],
    read_tensors: Callable[[Folder, list[StoredFile]], list[dict[str, Tensor]]],
) -> Checkpoint:
    """Read a manifest and the files of its ranks, whatever their own format."""
    manifest_file = folder.files[manifests.NAME]
    manifest, placements = manifests.decode(manifest_file)
    mesh = Mesh.of(manifest.mesh)
    files = [folder.file(file_name(rank), manifest_file.url) for rank in range(mesh.size)]
    stored = read_tensors(folder, files)
    checkpoint = Checkpoint(
        format_name,
        folder.url,
        [*files],
        values=manifest.values,
        paths=manifest.paths,
        naming=manifest.naming,
        mesh=mesh,
    )
    holders = [[rank for rank, _ in placement.holders()] for placement in placements]
    names_by_placement: list[set[str]] = [set() for _ in placements]
    source_of_rank = np.arange(mesh.size)
    for name, record in manifest.tensors.items():
        key, placement = record.stored_as or name, placements[record.placement]
        names_by_placement[record.placement].add(key)
        local = {r: stored[r][key] for r in holders[record.placement] if key in stored[r]}
        tensor = join(
            name,
            placement,
            local,
            lambda rank: files[rank].url,
            shape=record.shape,
            source_of_rank=source_of_rank,
        )
        if tensor.dtype.name != record.dtype:
            raise DamagedCheckpointError(
                f"Tensor {name!r} is {tensor.dtype} in {files[min(local)].url}, but {record.dtype} "
                f"in {manifests.NAME}. Check that the files are from one save."
            )
        checkpoint.tensors[name] = replace(tensor, fusion=record.fusion)
        checkpoint.placements[name] = placement
    _refuse_unlisted(files, stored, holders, names_by_placement)
    for name, record in manifest.tensors.items():
        if record.copy_of is not None:
            _drop_copy(checkpoint, name, record.copy_of)
    return checkpoint


def _read_headers(folder: Folder, files: list[StoredFile]) -> list[dict[str, Tensor]]:
    """Return the tensors of each rank's file.

    Thousands of ranks have a few distinct headers between them, and each is parsed once.
    """
    parsed: dict[tuple[int, int], dict[str, Tensor]] = {}

    def read_one(file: StoredFile) -> dict[str, Tensor]:
        text = fetch_header(file)
        key = (xxhash.xxh3_128_intdigest(text), file.size)
        if key not in parsed:
            parsed[key] = parse_header(text, file, source=0).tensors
        return parsed[key]

    return folder.store.map(read_one, files)


def _refuse_unlisted(
    files: list[StoredFile],
    stored: list[dict[str, Tensor]],
    holders: list[list[int]],
    names_by_placement: list[set[str]],
) -> None:
    listed: list[list[set[str]]] = [[] for _ in files]
    for ranks, names in zip(holders, names_by_placement, strict=True):
        for rank in ranks:
            listed[rank].append(names)
    for file, tensors, name_sets in zip(files, stored, listed, strict=True):
        if len(tensors) > sum(map(len, name_sets)):
            name = min(set(tensors).difference(*name_sets))
            raise DamagedCheckpointError(
                f"Tensor {name!r} is in {file.url}, but {manifests.NAME} does not put it there. "
                "Check that the files are from one save."
            )


def _drop_copy(checkpoint: Checkpoint, copy: str, original: str) -> None:
    problem = (
        f"Tensor {copy!r} in {checkpoint.url} is tied to {original!r}, but their values differ, so "
        f"neither can be dropped. To keep both, remove 'copy_of' from {manifests.NAME} and set "
        "tie_word_embeddings to false in config.json."
    )
    del checkpoint.placements[copy]
    tensors = checkpoint.tensors
    checkpoint.comparisons.append(Comparison(tensors[original], tensors.pop(copy), problem))

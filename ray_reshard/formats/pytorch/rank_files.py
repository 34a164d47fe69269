"""Reading what `--to torch` writes for several ranks: their files, and the native manifest."""

from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.mesh import Mesh
from ray_reshard.formats.entries import ReadOptions
from ray_reshard.formats.merge import adopt
from ray_reshard.formats.native import manifest as manifests
from ray_reshard.formats.native.ranks import _drop_copy, _refuse_unlisted
from ray_reshard.formats.pytorch.files import read_file
from ray_reshard.layout.join import join
from ray_reshard.storage.folder import Folder


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05}.pt"


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    described_by = folder.files[manifests.NAME]
    manifest, placements = manifests.decode(described_by)
    mesh = Mesh.of(manifest.mesh)
    checkpoint = Checkpoint("torch", folder.url, naming=manifest.naming, mesh=mesh)
    files = [folder.file(rank_file_name(rank), described_by.url) for rank in range(mesh.size)]
    stored = [adopt(checkpoint, part) for part in folder.store.map(read_file, files)]
    checkpoint.paths = manifest.paths
    holders = [[rank for rank, _ in placement.holders()] for placement in placements]
    listed: list[set[str]] = [set() for _ in placements]
    for name, record in manifest.tensors.items():
        key, number = record.stored_as or name, record.placement
        listed[number].add(key)
        local = {rank: stored[rank][key] for rank in holders[number] if key in stored[rank]}
        tensor = join(name, placements[number], local, lambda r: files[r].url, shape=record.shape)
        checkpoint.tensors[name] = replace(tensor, fusion=record.fusion)
        checkpoint.placements[name] = placements[number]
    _refuse_unlisted(files, stored, holders, listed)
    for name, record in manifest.tensors.items():
        if record.copy_of:
            _drop_copy(checkpoint, name, record.copy_of)
    return checkpoint

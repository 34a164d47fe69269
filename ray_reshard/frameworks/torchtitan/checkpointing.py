"""Reading the folders of the `torch_checkpointing` library, which torchtitan 0.4 can save with.

Each rank saves each item, such as the model or the optimizer, in a file of its own, and
`metadata.pkl` says how the tensors in those files are cut. The tensors get the names that they have
in torchtitan's DCP: those of the model stand alone, and the others follow their item's key.
"""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.pickles.reader import load_bytes
from ray_reshard.containers.pickles.state import flatten, plain_value
from ray_reshard.containers.safetensors import read_header
from ray_reshard.containers.torch.dtensors import LocalSpec, MeshCut, joined_shards, replicated
from ray_reshard.containers.torch.saved import Saved, count, expecting, is_tensor, unwrapped
from ray_reshard.core import limits, remap
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.optimizer import is_optimizers
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.torchtitan import METADATA
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_MODEL = "model"
_Count = Annotated[int, Meta(ge=0, le=limits.MAX_FILE_BYTES)]
_Shape = Annotated[tuple[_Count, ...], Meta(max_length=limits.MAX_DIMENSIONS)]
_Rank = Annotated[int, Meta(ge=0, lt=limits.MAX_RANKS)]


class _Placement(Struct):
    type: Literal["Shard", "StridedShard", "Replicate"]
    dim: int | None = None
    split_factor: _Count = 1


class _Mesh(Struct):
    mesh_shape: _Shape
    mesh_data: tuple[_Rank, ...]


class _Sharding(Struct):
    """A DTensor has a mesh and placements. Any other tensor lists its blocks."""

    global_shape: _Shape
    dtype: str
    mesh_spec: _Mesh | None = None
    placements: tuple[_Placement, ...] = ()
    global_offsets: tuple[_Shape, ...] = ()
    local_offsets: tuple[_Shape, ...] = ()
    local_sizes: tuple[_Shape, ...] = ()


class _Packed(Struct):
    type: Literal["DTensorShardingMetadata", "default_tensor_v1"]
    data: _Sharding


class _Group(Struct):
    """Ranks that describe a tensor alike."""

    sharding_metadata: _Packed
    ranks: tuple[_Rank, ...]


class _Layout(Struct):
    file_path: str
    serialization_format: dict[str, Any]


class _Item(Struct):
    nested_path_to_metadata: dict[str, list[_Group]]
    rank_to_layout_info: dict[_Rank, _Layout | None]


class _Metadata(Struct):
    version: Literal["2.0"]
    world_size: Annotated[int, Meta(ge=1, le=limits.MAX_RANKS)]
    metadata: dict[str, _Item]


_Held = dict[int, tuple[Tensor, StoredFile]]
"""Each rank's part of one tensor, with its file."""


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    described = _metadata(folder.files[METADATA])
    checkpoint = Checkpoint("torch_checkpointing", folder.url)
    # Items without tensors, such as the step and the data loader, are not in the metadata.
    others = {match[1] for match, _ in folder.matching(r"([\w-]+)_0\.pt")} - {*described.metadata}
    items = described.metadata | dict.fromkeys(sorted(others), _Item({}, {}))
    for key in sorted(items, key=lambda key: key != _MODEL):
        try:
            files = _files(folder, key, items[key], described.world_size)
        except IncompleteCheckpointError as error:
            # The weights are of use without the rest, whose files are often deleted.
            if key == _MODEL or _MODEL not in items or key == "ema":
                raise
            checkpoint.skipped[f"{key}_*"] = "some of its files are missing"
            if is_optimizers(key):
                checkpoint = checkpoint.with_training(
                    unread=str(error).rstrip("."), is_incomplete=True
                )
            continue
        _add_item(checkpoint, folder, key, items[key], files)
    return checkpoint


def _metadata(file: StoredFile) -> _Metadata:
    _, root = plain_value(load_bytes(file.read_all(limits.MAX_METADATA_BYTES), file.url), file.url)
    try:
        return msgspec.convert(root, _Metadata)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(
            f"{file.url} is not the metadata of torch_checkpointing in its version 2.0: "
            f"{str(error)[:200]}. Copy the file again, or if it is another program's, name the "
            "file with the weights."
        ) from None


def _files(folder: Folder, key: str, item: _Item, ranks: int) -> dict[int, StoredFile]:
    """Return the item's files. A rank that holds nothing of it need not have saved one."""
    groups = (group for groups in item.nested_path_to_metadata.values() for group in groups)
    needed = {rank for group in groups for rank in group.ranks} or {0}
    files = {}
    for rank in sorted({*needed, *range(ranks)}):
        layout = item.rank_to_layout_info.get(rank)
        name = layout.file_path if layout else f"{key}_{rank}.pt"
        if rank in needed or name in folder.files:
            files[rank] = folder.file(name, f"{folder.url}/{METADATA}")
    return files


def _add_item(
    checkpoint: Checkpoint, folder: Folder, key: str, item: _Item, files: dict[int, StoredFile]
) -> None:
    def part_of(rank: int) -> tuple[Checkpoint, set[str]]:
        layout = item.rank_to_layout_info.get(rank)
        return _read_file(files[rank], key, layout and layout.serialization_format.get("type"))

    held: defaultdict[str, _Held] = defaultdict(dict)
    sharded: set[str] = set()
    for rank, (part, dtensors) in zip(files, folder.store.map(part_of, list(files)), strict=True):
        sharded |= dtensors
        for name, tensor in adopt(checkpoint, part).items():
            held[name][rank] = tensor, files[rank]
    groups = {_name(key, path, folder): own for path, own in item.nested_path_to_metadata.items()}
    if wrong := (groups.keys() - held.keys()) | (sharded - groups.keys()):
        raise DamagedCheckpointError(
            f"{folder.url}/{METADATA} and the files of {key!r} disagree on {some_names(wrong)}. "
            "Check that they are from one save."
        )
    if twice := held.keys() & checkpoint.tensors.keys():
        raise UnsupportedError(f"Two items of {folder.url} have a tensor {some_names(twice)}.")
    for name, parts in held.items():
        with expecting(f"the shards of {name!r}", f"{folder.url}/{METADATA}"):
            checkpoint.tensors[name] = _whole(name, groups.get(name, []), parts, checkpoint)


def _name(key: str, path: str, folder: Folder) -> str:
    keys = parse_json(path.encode(), list[str | int], f"A name in {folder.url}/{METADATA}")
    return ".".join(map(str, keys if key == _MODEL and keys else [key, *keys]))


def _read_file(file: StoredFile, key: str, form: Any) -> tuple[Checkpoint, set[str]]:
    """Return one rank's own tensors and values, and the names of those that are DTensors."""
    part = Checkpoint("", file.url, [file])
    if form == "SafetensorsSerialization":
        prefix = "" if key == _MODEL else f"{key}."
        tensors = read_header(file, source=0).tensors
        return replace(part, tensors={prefix + name: t for name, t in tensors.items()}), set()
    saved = Saved.open(file)
    is_bare = type(saved.root) is dict and (key == _MODEL or not saved.root)
    flat = flatten(saved.root if is_bare else {key: saved.root}, file.url, is_tensor)
    dtensors = set()
    for name, value in flat.tensors.items():
        with expecting(f"tensor {name!r}", file.url):
            if (value := unwrapped(value)).kind.name == "DTensor":
                value = value.fields["_local_tensor"]
                dtensors.add(name)
        part.tensors[name] = saved.tensor(value, name)
    return replace(part, values=flat.values, skipped=flat.skipped, paths=flat.paths), dtensors


def _whole(name: str, groups: list[_Group], parts: _Held, checkpoint: Checkpoint) -> Tensor:
    """Join a tensor. Pipeline stages that both hold one describe it apart, and must agree."""
    kinds = {(tuple(d.global_shape), d.dtype) for d in (g.sharding_metadata.data for g in groups)}
    dtypes = {f"torch.{tensor.dtype.name}" for tensor, _ in parts.values()}
    if len(kinds) > 1 or len(dtypes | {dtype for _, dtype in kinds}) > 1:
        raise ValueError("its shape or dtype is not the same in every file")
    on_meshes = [group for group in groups if group.sharding_metadata.data.mesh_spec]
    copies = [_on_mesh(name, group.sharding_metadata.data, parts) for group in on_meshes]
    if len(on_meshes) < len(groups):
        copies.append(_of_blocks([group for group in groups if group not in on_meshes], parts))
    is_cut = any(p.dim is not None for g in on_meshes for p in g.sharding_metadata.data.placements)
    if not is_cut and len(on_meshes) == len(groups):
        # The library takes any plain tensor for a replica, without looking.
        copies = [tensor for tensor, _ in parts.values()]
    if len({copy.shape for copy in copies} | {shape for shape, _ in kinds}) > 1:
        raise ValueError("its shape is not the same in every file")
    return replicated(name, copies, checkpoint)


def _on_mesh(name: str, sharding: _Sharding, parts: _Held) -> Tensor:
    mesh, shape = sharding.mesh_spec, sharding.global_shape
    assert mesh is not None
    count(math.prod(filter(None, shape)))
    if all(placement.dim is None for placement in sharding.placements):
        return next(iter(parts.values()))[0]
    sizes = mesh.mesh_shape
    if (math.prod(sizes), len(sizes)) != (len(mesh.mesh_data), len(sharding.placements)):
        raise ValueError("its placements do not fit its mesh")
    if lacking := [rank for rank in mesh.mesh_data if rank not in parts]:
        raise ValueError(f"the file of rank {lacking[0]} lacks its shard")
    cuts = tuple(
        MeshCut(None if each.dim is None else range(len(shape))[each.dim], each.split_factor)
        for each in sharding.placements
    )
    specs = [LocalSpec(shape, cuts, at) for at in product(*map(range, sizes))]
    tensors, files = zip(*(parts[rank] for rank in mesh.mesh_data), strict=True)
    return joined_shards(name, list(tensors), specs, files)


def _of_blocks(groups: list[_Group], parts: _Held) -> Tensor:
    blocks = []
    for group in groups:
        data = group.sharding_metadata.data
        shape = data.global_shape
        count(math.prod(filter(None, shape)))
        boxes = list(zip(data.global_offsets, data.local_offsets, data.local_sizes, strict=True))
        for (local, _), (start, corner, sizes) in product((parts[r] for r in group.ranks), boxes):
            ends = [zip(at, sizes, strict=True) for at in (start, corner)]
            stop, local_stop = (tuple(map(sum, end)) for end in ends)
            limited = (*zip(stop, shape, strict=True), *zip(local_stop, local.shape, strict=True))
            if any(end > length for end, length in limited):
                raise ValueError("a block lies outside its tensor")
            blocks.append((start, remap.crop(local, Box(corner, local_stop))))
    return remap.assemble(shape, blocks, replicas=True)

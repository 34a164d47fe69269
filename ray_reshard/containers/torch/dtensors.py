"""Joining the torch.save files of ranks whose tensors are pickled DTensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.pickles.objects import Instance
from ray_reshard.containers.pickles.state import flatten
from ray_reshard.containers.torch.saved import Saved, count, counts, expecting, is_tensor, unwrapped
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.core.placement import part_range
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile


@dataclass(frozen=True, slots=True)
class MeshCut:
    """What one mesh axis does to a tensor. A strided cut comes after those of later axes."""

    dim: int | None = None
    split_factor: int = 1


@dataclass(frozen=True, slots=True)
class LocalSpec:
    shape: Shape
    cuts: tuple[MeshCut, ...]
    coordinates: Shape


def read_ranks(folder: Folder, files: Sequence[StoredFile], format_name: str) -> Checkpoint:
    checkpoint = Checkpoint(format_name, folder.url)
    held: defaultdict[str, list[tuple[Tensor, LocalSpec | None]]] = defaultdict(list)
    for part, specs in folder.store.map(_read_rank, files):
        for name, tensor in adopt(checkpoint, part).items():
            held[name].append((tensor, specs.get(name)))
    for name, shards in held.items():
        _require_alike(name, shards, files)
        tensors = [tensor for tensor, _ in shards]
        if placed := [spec for _, spec in shards if spec]:
            checkpoint.tensors[name] = joined_shards(name, tensors, placed, files)
        else:
            checkpoint.tensors[name] = replicated(name, tensors, checkpoint)
    return checkpoint


def _read_rank(file: StoredFile) -> tuple[Checkpoint, dict[str, LocalSpec]]:
    saved = Saved.open(file)
    flat = flatten(saved.root, file.url, is_tensor)
    part = Checkpoint("", file.url, [file], {}, flat.values, skipped=flat.skipped, paths=flat.paths)
    specs = {}
    for name, value in flat.tensors.items():
        with expecting(f"tensor {name!r}", file.url):
            value = unwrapped(value)
            if value.kind.name == "DTensor":
                fields = value.state[1] if type(value.state) is tuple else value.state
                specs[name] = _spec(counts(value.args[2]), fields["_spec"].fields, name, file.url)
                value = fields["_local_tensor"]
        part.tensors[name] = saved.tensor(value, name)
    return part, specs


def _spec(shape: Shape, fields: dict[str, Any], name: str, url: str) -> LocalSpec:
    coordinates = counts(fields["mesh"].fields["_coordinate_on_dim"])
    count(math.prod(filter(None, shape)))
    if len(fields["placements"]) != len(coordinates):
        raise ValueError("its placements do not fit its mesh")
    cuts = tuple(_cut(placement, len(shape), name, url) for placement in fields["placements"])
    orders = [counts(entry.args[1]) for entry in (fields.get("shard_order") or ())[: len(shape)]]
    strided = any(cut.split_factor > 1 for cut in cuts)
    if not strided and any(list(order) != sorted(order) for order in orders):
        raise _unsupported(name, url, "is cut by its mesh's axes out of their order")
    return LocalSpec(shape, cuts, coordinates)


def _cut(placement: Instance, ndim: int, name: str, url: str) -> MeshCut:
    if placement.kind.name == "Replicate":
        return MeshCut()
    if placement.kind.name not in ("Shard", "_StridedShard"):
        raise _unsupported(name, url, f"has the placement {placement.kind.name}")
    split_factor = count(placement.fields.get("split_factor", 1))
    return MeshCut(range(ndim)[int.__index__(placement.fields["dim"])], split_factor)


def _unsupported(name: str, url: str, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"DTensor {name!r} in {url} {problem}, so its shards cannot be joined as they are. "
        "Redistribute it to plain Shard or Replicate placements, and save again."
    )


def _require_alike(
    name: str, shards: list[tuple[Tensor, LocalSpec | None]], files: Sequence[StoredFile]
) -> None:
    kinds = {(t.dtype, (spec.shape, spec.cuts) if spec else t.shape) for t, spec in shards}
    if len(shards) != len(files) or len(kinds) > 1:
        raise DamagedCheckpointError(
            f"Tensor {name!r} does not have one dtype, shape and placement in all the files from "
            f"{files[0].url} to {files[-1].name}, or some lack it. Check that they are from one "
            "save. If they hold bare shards, describe those with --source-layout."
        )


def joined_shards(
    name: str, tensors: list[Tensor], specs: list[LocalSpec], files: Sequence[StoredFile]
) -> Tensor:
    """Return the global tensor of the ranks' DTensors.

    The mesh is pickled differently by each release of torch, but coordinates are not.
    """
    shape, cuts = specs[0].shape, specs[0].cuts
    sizes = [max(axis) + 1 for axis in zip(*(spec.coordinates for spec in specs), strict=True)]
    order = _cutting_order(cuts, sizes, name, files[0].url)
    blocks = []
    for tensor, spec, file in zip(tensors, specs, files, strict=True):
        box = Box.of_shape(shape)
        for axis, dim in order:
            start, stop = part_range(box.shape[dim], sizes[axis], spec.coordinates[axis], "chunk")
            box = box.with_range(dim, box.start[dim] + start, box.start[dim] + stop)
        if box.shape != tensor.shape and (box.size or tensor.size):
            raise DamagedCheckpointError(
                f"Tensor {name!r} is {list(tensor.shape)} in {file.url}, but that rank's shard of "
                f"{list(shape)} on a mesh of {sizes} would be {list(box.shape)}. Check that every "
                "rank's file is there, and that they are from one save."
            )
        blocks.append((box.start, tensor if box.size else Tensor.zeros(box.shape, tensor.dtype)))
    return remap.assemble(shape, blocks, replicas=True)


def _cutting_order(
    cuts: tuple[MeshCut, ...], sizes: list[int], name: str, url: str
) -> list[tuple[int, int]]:
    """Return each mesh axis that cuts, with its dimension. FSDP over TP cuts TP's shard."""
    order: list[tuple[int, int]] = []
    for axis, cut in reversed(list(enumerate(cuts))):
        if cut.dim is None:
            continue
        if cut.split_factor == 1:
            order.insert(0, (axis, cut.dim))
        elif cut.split_factor == math.prod(sizes[later] for later, dim in order if dim == cut.dim):
            order.append((axis, cut.dim))
        else:
            raise _unsupported(name, url, "has a strided shard that no later mesh axis explains")
    return order


def replicated(name: str, copies: list[Tensor], checkpoint: Checkpoint) -> Tensor:
    """Return a plain tensor that every rank holds.

    Nothing in the files says that plain tensors are copies, so that is checked.
    """
    tensor = copies[0]
    problem = (
        f"Tensor {name!r} in {checkpoint.url} is no DTensor, so it should be the same on every "
        "rank, but it is not. If the files hold bare shards, describe those with --source-layout; "
        "if it is a rank's own state, leave it out with --exclude."
    )
    checkpoint.comparisons.extend([Comparison(tensor, copy, problem) for copy in copies[1:]])
    return tensor

"""Finishing a checkpoint that was joined from bare files of ranks."""

import re
from collections import defaultdict
from dataclasses import replace

from ray_reshard.containers.merge import adopt
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.tensor import Fusion
from ray_reshard.frameworks.registry import file_reader
from ray_reshard.model.building import model_of
from ray_reshard.model.check import require_counted_experts
from ray_reshard.model.family import family_of
from ray_reshard.model.placing import Places
from ray_reshard.ops.apply import undo
from ray_reshard.ops.spec import parse_transforms
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_EXPERT = re.compile(r"experts\.\d+\.")


def read_bare(folder: Folder, layout: RuleLayout) -> Checkpoint:
    files = _files_by_rank(folder, layout)
    parts = folder.store.map(_read, files)
    checkpoint = Checkpoint(parts[0].format, folder.url, mesh=layout.mesh)
    ranks = [adopt(checkpoint, part) for part in parts]
    tensors, placements = layout.join_ranks(ranks, lambda r: files[r].url)
    return replace(checkpoint, tensors=tensors, placements=placements)


def _read(file: StoredFile) -> Checkpoint:
    reader = file_reader(file.name)
    assert reader is not None
    return reader.read(file)


def _files_by_rank(folder: Folder, layout: RuleLayout) -> list[StoredFile]:
    by_rank: defaultdict[int, list[StoredFile]] = defaultdict(list)
    for name, file in folder.files.items():
        numbers = re.findall(r"\d+", name.rpartition(".")[0])
        if numbers and file_reader(name) and not name.startswith("."):
            by_rank[int(numbers[-1])].append(file)
    for rank, files in sorted(by_rank.items()):
        if len(files) > 1:
            raise UnsupportedError(
                f"{some_names([file.name for file in files])} in {folder.url} are all rank {rank}: "
                "a file's rank is the last number in its name. Keep one file per rank there."
            )
    count = layout.mesh.size
    missing = [rank for rank in range(count) if rank not in by_rank]
    extra = [files[0].name for rank, files in sorted(by_rank.items()) if rank >= count]
    if missing or extra:
        faults = [f"has no file for rank {some_names(missing)}"] if missing else []
        faults += [f"also holds {some_names(extra)}"] if extra else []
        raise (DamagedCheckpointError if extra else IncompleteCheckpointError)(
            f"{layout.origin} describes ranks 0 to {count - 1}, but {folder.url} "
            f"{' and '.join(faults)}. A file's rank is the last number in its name. "
            "Fetch what is missing, or correct the mesh."
        )
    return [by_rank[rank][0] for rank in range(count)]


def undo_source_layout(checkpoint: Checkpoint, layout: RuleLayout) -> Checkpoint:
    """Apply the inverses of the transforms of the layout that describes the source."""
    comparisons = [*checkpoint.comparisons, *layout.replica_checks(checkpoint)]
    checkpoint = replace(checkpoint, comparisons=comparisons)
    if steps := parse_transforms(layout.spec.transforms, layout.origin):
        checkpoint = undo(_with_rank_order(checkpoint), steps, layout.origin)
        tensors = {
            name: replace(tensor, fusion=None)
            if tensor.fusion and not tensor.fusion.sizes
            else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        checkpoint = replace(checkpoint, tensors=tensors)
    has_experts = any(map(_EXPERT.search, checkpoint.tensors))
    if has_experts and (family := family_of(checkpoint.config)):
        model = model_of(family, checkpoint.config, checkpoint)
        require_counted_experts(Places.of(model, checkpoint))
    return checkpoint


def _with_rank_order(checkpoint: Checkpoint) -> Checkpoint:
    """Note on each tensor that was joined without sections how many shards lie end to end.

    If it turns out to be fused, each of them has its share of every branch.
    """
    tensors = dict(checkpoint.tensors)
    for name, placement in checkpoint.placements.items():
        if (axis := placement.main_cut) is not None and not placement.sections:
            parts = placement.mesh.parts(placement.shard[axis])
            tensors[name] = replace(tensors[name], fusion=Fusion(axis, (), (), parts))
    return replace(checkpoint, tensors=tensors)

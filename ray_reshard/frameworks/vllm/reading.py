"""From the ranks' files to a model's tensors. Their cuts follow from the config."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import CONFIG, Checkpoint, Comparison
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.tensor import Fusion, Tensor
from ray_reshard.discovery.side_files import read_config
from ray_reshard.frameworks.vllm import RANK_FILES, cuts
from ray_reshard.frameworks.vllm.cuts import Stages
from ray_reshard.frameworks.vllm.detection import DERIVED, release_of
from ray_reshard.frameworks.vllm.files import Ranks, file_name, read_ranks
from ray_reshard.frameworks.vllm.keys import FUSED, Release
from ray_reshard.frameworks.vllm.mapping import scale_of_one
from ray_reshard.mapping.parameters import from_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import required_family
from ray_reshard.model.structure import Block, Slot
from ray_reshard.ops.config import with_config
from ray_reshard.ops.spec import Fuse
from ray_reshard.sharding.join import join
from ray_reshard.storage import state
from ray_reshard.storage.folder import Folder

log = logging.getLogger(__name__)


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    config = options.config or read_config(folder.file(CONFIG, "vLLM's sharded_state"))
    family = options.family or required_family(config, folder.url, "vLLM's sharded_state")
    checkpoint = Checkpoint("vllm", folder.url)
    ranks = read_ranks(folder, checkpoint)
    is_ours = ranks.release is not None or _has_receipt(folder)
    release = release_of(ranks, model_of(family, config), options.release, is_ours=is_ours)
    stages = _stages_by_key(ranks)
    _require_last_stage(release, ranks, stages)
    for key in stages:
        if key.endswith(DERIVED):
            checkpoint.skipped[key] = "vLLM derives them from kv_b_proj"
        else:
            _add(checkpoint, release, ranks, key, stages[key])
    if not is_ours and any(key.endswith("w13_weight") for key in stages):
        log.warning(
            "The experts of %s are read in the order that vLLM loads. If it saved them while it "
            "ran FlashInfer's or AITER's kernels, their rows are in another order, which no file "
            "shows. Save with --moe-backend triton.",
            folder.url,
        )
    checkpoint = _as_the_familys(checkpoint, release, ranks.mesh, stages)
    return _without_towers_head(checkpoint, config) if release.has("nests_tower") else checkpoint


def _without_towers_head(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """transformers builds SigLIP's pooling head unless told not to, and vLLM never does."""
    tower = config.get("vision_config")
    if not isinstance(tower, dict) or not tower.get("vision_use_head", True):
        return checkpoint
    log.warning(
        "%s lacks the tower's pooling head, which vLLM does not build and the model does not use. "
        "So vision_config.vision_use_head is now false, as it must be in any --config.",
        checkpoint.url,
    )
    return with_config(checkpoint, config | {"vision_config": tower | {"vision_use_head": False}})


def _has_receipt(folder: Folder) -> bool:
    """Whether we wrote these very files."""
    is_there = state.FOLDER in folder.folders
    receipt = state.TargetState.read(folder.store, folder.url).receipt if is_there else None
    sizes = {match[0]: file.size for match, file in folder.matching(RANK_FILES)}
    return receipt is not None and sizes.items() <= receipt.files.items()


def _stages_by_key(ranks: Ranks) -> dict[str, Stages]:
    stages: dict[str, dict[int, None]] = {}
    for rank, tensors in enumerate(ranks.tensors):
        for key in tensors:
            stages.setdefault(key, {})[rank // ranks.mesh.axes["tp"]] = None
    return {key: tuple(held) for key, held in stages.items()}


def _require_last_stage(release: Release, ranks: Ranks, stages: dict[str, Stages]) -> None:
    blocks = (release.keys[key].block for key in stages if key in release.keys)
    held = {(block.layers, block.layer) for block in blocks if block.stage is None}
    for layers in {layers for layers, _ in held if layers} if "pp" in ranks.mesh.names else ():
        if (layers, layers.count - 1) not in held:
            raise IncompleteCheckpointError(
                f"No stage beside {ranks.file_of(0)} holds {layers.prefix}{layers.count - 1}, the "
                f"config's last layer. {file_name(ranks.mesh, ranks.mesh.size)} and any later "
                "ranks may be missing: fetch them, or give the right --config."
            )


def _add(checkpoint: Checkpoint, release: Release, ranks: Ranks, key: str, stages: Stages) -> None:
    local = {rank: tensors[key] for rank, tensors in enumerate(ranks.tensors) if key in tensors}
    held, tp = release.find(key), ranks.mesh.axes["tp"]
    slot = held.slot if held else None
    slot = cuts.side_by_side(slot, tp) if slot and key.endswith(cuts.SUMMED) else slot
    placement = _placement(key, slot, next(iter(local.values())), ranks, stages)
    tensor = join(key, placement, local, ranks.file_of)
    if slot is None:
        return _require_one(checkpoint, key, tensor)
    if slot.vocabulary and slot.shape:
        tensor = remap.narrow(tensor, 0, 0, slot.shape[0] or 0)
    if key.endswith(cuts.SUMMED):
        tensor, *others = remap.split(tensor, 1, [tensor.shape[1] // tp] * tp)
        problem = f"Tensor {key!r} of {checkpoint.url} is not zero on the ranks after the first."
        zeros = Tensor.zeros(tensor.shape, tensor.dtype)
        checkpoint.comparisons.extend(Comparison(other, zeros, problem) for other in others)
    checkpoint.tensors[key], checkpoint.placements[key] = tensor, placement
    return None


def _placement(
    key: str, slot: Slot | None, shard: Tensor, ranks: Ranks, stages: Stages
) -> Placement:
    """Hold one rank's shape against the config's. One that is too long shows a lost last rank."""
    mesh, url, tp = ranks.mesh, ranks.file_of(0), ranks.mesh.axes["tp"]
    if slot is None or slot.shape is None:
        return cuts.placed(mesh, slot, shard.ndim, stages, 1)
    if 0 in (shape := tuple(length or 0 for length in slot.shape)):
        raise UnsupportedError(
            f"The config for {url} does not give the shape of {key!r}, which says how its ranks "
            "fit together. Give the model's whole config.json with --config."
        )
    # vLLM pads the vocabulary further for LoRA.
    rows = shard.shape[0] * tp if slot.vocabulary and shard.ndim else 0
    placement = cuts.placed(mesh, slot, len(shape), stages, max(rows, 1))
    with suppress(CutError):
        if placement.selections(shape)[0][1].shape == shard.shape:
            return placement
    if slot.stacked and shard.shape[:1] != shape[:1]:
        raise UnsupportedError(
            f"Tensor {key!r} of {url} does not hold the config's {shape[0]} experts, so it was "
            "saved with expert parallelism. Convert the model that these files were made from."
        )
    next_file = file_name(cuts.mesh_of(tp + 1, mesh.size // tp), tp)
    raise IncompleteCheckpointError(
        f"Tensor {key!r} has shape {list(shard.shape)} on each of the {tp} ranks beside {url}, "
        f"which contradicts the config's {list(shape)}. {next_file} and any later "
        "ranks may be missing: fetch them, or give the right --config."
    )


def _require_one(checkpoint: Checkpoint, name: str, scale: Tensor) -> None:
    """These scales are vLLM's own, and can be left out only while they change nothing."""
    problem = (
        f"Tensor {name!r} of {checkpoint.url} is not a float32 1, so the KV cache was calibrated, "
        "and no other format has a place for that. Convert the model that these files came from."
    )
    one = scale_of_one(checkpoint, "a scale of 1")
    if (scale.shape, scale.dtype) != (one.shape, one.dtype):
        raise UnsupportedError(problem)
    checkpoint.comparisons.append(Comparison(scale, one, problem))


def _as_the_familys(
    checkpoint: Checkpoint, release: Release, mesh: Mesh, stages: dict[str, Stages]
) -> Checkpoint:
    """What the family too can hold fused stays so, with a record of its sections."""
    model = release.model
    fusions = {key: fusion for key in checkpoint.tensors if (fusion := _fusion(release, key))}
    tensors = {
        key: replace(tensor, fusion=fusions[key]) if key in fusions else tensor
        for key, tensor in checkpoint.tensors.items()
    }
    result = from_framework(release, replace(checkpoint, tensors=tensors), but=fusions)
    held: dict[Block, Stages] = {at.block: stages[k] for k in stages if (at := release.find(k))}
    place = cache(partial(cuts.placed, mesh, pad_to=cuts.PAD_TO))
    is_kept, placements = cache(release.is_kept), {}
    for name, tensor in result.tensors.items():
        if name in checkpoint.placements and tensor.shape == checkpoint.tensors[name].shape:
            placements[name] = checkpoint.placements[name]
        elif found := model.find(name):
            slot = None if is_kept(found.block) else found.slot
            placements[name] = place(slot, tensor.ndim, held[found.block])
    return replace(result, mesh=mesh, placements=placements)


def _fusion(release: Release, key: str) -> Fusion | None:
    place = release.model.places.get(key)
    if place is None or not place.slot.branches or key.split(".")[-2] not in FUSED:
        return None
    route = release.of(place.block)
    if route is None or not all(isinstance(step, Fuse) for step in route.steps):
        return None
    names = tuple(place.block.at + branch for branch in place.slot.branches)
    return Fusion(place.slot.output, names, tuple(share.size or 0 for share in place.slot.shares))
